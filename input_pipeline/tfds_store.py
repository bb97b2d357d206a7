"""Reads a TFDS dataset of features by row."""

import threading
from collections.abc import Collection
from functools import cached_property, lru_cache

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader
from google.protobuf.message import DecodeError
from tensorflow_datasets.proto import tf_example_pb2

from evit_base.copies import local_copy
from evit_base.errors import DataError
from evit_base.locations import Location, locate, names_in
from input_pipeline import catalogues, tfds_format
from input_pipeline.archives import read_arrays
from input_pipeline.npz_store import SMALL_MEMBERS
from input_pipeline.parts import PartSet, find_parts, part_name, refuse_incomplete
from input_pipeline.records import BLOCKS, HUFFMAN, INPUT_MEMORY, LENGTHS, Features, FeatureStore
from input_pipeline.shards import Shard
from input_pipeline.tfds_format import CATALOGUE, INFO, MAX_OPEN_FILES, records_name

# Rows come in no order, so reading ahead would be wasted.
_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
_BUFFER_BYTES = 1 << 12


def committed_run(folder: Location) -> str | None:
    """The run whose files the dataset's description names."""
    info = locate(folder) / INFO
    return tfds_format.run_named_in(info.read_bytes()) if info.exists() else None


def read_part(folder: Location, run: str, shard: Shard, names: Collection[str]) -> dict[str, np.ndarray]:
    """Some arrays of a shard's catalogue, and always `file_rows`: how many rows each of its files has."""
    path = locate(folder) / part_name(CATALOGUE, run, shard)
    arrays = read_arrays(path, {*names, "format_version", "file_rows"})
    catalogues.check_version(folder, arrays)
    if "file_rows" not in arrays:
        raise DataError(f"{path} is not a catalogue of features: extract them again")
    return arrays


class TfdsStore(FeatureStore):
    """A `FeatureStore` over a folder that `tfds_writer` wrote."""

    def __init__(self, folder: Location, memory: int = INPUT_MEMORY) -> None:
        self._folder, names = locate(folder), set(names_in(folder))
        parts = _whole_set(folder, names)
        described, checksums, file_rows, present = [], [], [], set()
        self._files: list[str] = []
        for shard in parts.shards:
            arrays = read_part(folder, parts.run, shard, (*SMALL_MEMBERS, "checksums"))
            described.append(catalogues.from_arrays(folder, arrays, int(arrays["file_rows"].sum())))
            checksums.append(arrays["checksums"])
            file_rows += arrays["file_rows"].tolist()
            self._files += (
                own := [records_name(parts.run, f) for f in shard.divide(len(arrays["file_rows"]))]
            )
            if names.issuperset(own):
                present.add(shard.index)
        refuse_incomplete(folder, {parts: present})
        self.catalogue, self.tags = catalogues.join(folder, described)
        catalogues.common_tags(folder, [self.tags] if len(self.catalogue.ids) else [])
        self._checksums = np.concatenate(checksums)
        self._starts = np.cumsum([0, *file_rows])
        self._reader = lru_cache(MAX_OPEN_FILES)(self._open)
        self._locks = [threading.Lock() for _ in self._files]
        self.memory = memory

    @cached_property
    def fingerprint(self) -> str:
        return catalogues.fingerprint(self.catalogue, self.tags, self._checksums)

    def read(self, rows: np.ndarray) -> Features:
        rows = np.asarray(rows, np.int64)
        if rows.size and not 0 <= rows.min() <= rows.max() < self._starts[-1]:
            raise IndexError(f"{self._folder} has rows 0 to {self._starts[-1] - 1}")
        features = Features.empty(rows.shape)
        files = np.searchsorted(self._starts, rows, "right") - 1
        # A record at a time is twice as fast as all at once: each is copied while it is in the core's cache.
        for place, file in np.ndenumerate(files):
            with self._locks[file]:
                row = self._row(self._reader(file), file, rows[place] - self._starts[file])
            features.lengths[place], features.huffman[place] = row
        return features

    def _row(self, reader: ArrayRecordReader, file: int, number: int) -> Features:
        try:
            fields = tf_example_pb2.Example.FromString(reader.read([number])[0]).features.feature
            lengths, huffman = (fields[name].bytes_list.value[0] for name in Features._fields)
            return Features(
                np.frombuffer(lengths, np.uint8).reshape(BLOCKS, LENGTHS),
                np.frombuffer(huffman, "<i4").reshape(HUFFMAN),
            )
        except (RuntimeError, DecodeError, IndexError, ValueError) as error:
            raise self._damaged(file) from error

    def _open(self, file: int) -> ArrayRecordReader:
        path = local_copy(self._folder / self._files[file])
        # ArrayRecord would not tell a file that may not be read from a damaged one.
        locate(path).open("rb").close()
        reader = ArrayRecordReader(str(path), _OPTIONS, file_reader_buffer_size=_BUFFER_BYTES)
        if not reader.ok() or reader.num_records() != self._starts[file + 1] - self._starts[file]:
            raise self._damaged(file)
        # ArrayRecord checks each record against its own hash, but cannot tell that a whole file is another's.
        if reader.num_records():
            first = catalogues.row_checksums(Features(*(part[None] for part in self._row(reader, file, 0))))
            if first[0] != self._checksums[self._starts[file]]:
                raise self._damaged(file)
        return reader

    def _damaged(self, file: int) -> DataError:
        return DataError(
            f"{self._folder / self._files[file]} is cut short or damaged: copy or extract it again"
        )


def _whole_set(folder: Location, names: set[str]) -> PartSet:
    """Refuses a folder in which any set is unfinished, rather than read older features unnoticed."""
    found = find_parts(names, CATALOGUE)
    refuse_incomplete(folder, found)
    run = committed_run(folder)
    sets = [parts for parts in found if run in (None, parts.run)]
    if found and not sets:
        raise DataError(f"{folder} is damaged: its {INFO} names files that are not there; extract it again")
    if len(sets) != 1:
        raise DataError(f"{folder} is not a features folder: make one with evit extract")
    return sets[0]
