"""Reads a TFDS dataset of features by row. Only `stream` needs TensorFlow."""

import threading
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, lru_cache

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader

from evit_base.copies import local_copy
from evit_base.errors import DataError
from evit_base.locations import Location, locate, names_in
from input_pipeline import catalogues, tfds_format
from input_pipeline.archives import read_arrays
from input_pipeline.npz_store import SMALL_MEMBERS
from input_pipeline.parts import PartSet, find_parts, part_name, refuse_incomplete
from input_pipeline.records import INPUT_MEMORY, Features
from input_pipeline.row_cache import RowCache
from input_pipeline.shards import Shard
from input_pipeline.tfds_format import CATALOGUE, INFO, MAX_OPEN_FILES, records_name

# Rows come in no order, so reading ahead would be wasted.
_OPTIONS = "readahead_buffer_size:0"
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


class TfdsStore:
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
        self._bytes_in_flight = (memory << 20) // 4
        self._cache = RowCache(self.read, len(self._checksums), 3 * self._bytes_in_flight)

    @cached_property
    def fingerprint(self) -> str:
        return catalogues.fingerprint(self.catalogue, self.tags, self._checksums)

    def read(self, rows: np.ndarray) -> Features:
        return self._parse(self.records(rows))

    def _parse(self, records: list[bytes]) -> Features:
        try:
            return tfds_format.parse(records)
        except ValueError as error:
            raise DataError(f"{self._folder} is damaged ({error}): extract it again") from None

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Features]:
        from input_pipeline import tf_data

        return tf_data.fetched(self._cache.read, batches, self._bytes_in_flight)

    def records(self, rows: np.ndarray) -> list[bytes]:
        """The serialised `tf.train.Example` of each row."""
        wanted, places = np.unique(np.asarray(rows, np.int64), return_inverse=True)
        if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < self._starts[-1]:
            raise IndexError(f"{self._folder} has rows 0 to {self._starts[-1] - 1}")
        bounds = np.searchsorted(wanted, self._starts)
        found: list[bytes] = []
        for file in np.flatnonzero(np.diff(bounds)).tolist():
            own = wanted[bounds[file] : bounds[file + 1]] - self._starts[file]
            try:
                with self._locks[file]:
                    found += self._reader(file).read(own.tolist())
            except RuntimeError as error:
                raise self._damaged(file) from error
        return [found[place] for place in places.tolist()]

    def _open(self, file: int) -> ArrayRecordReader:
        path = local_copy(self._folder / self._files[file])
        # ArrayRecord would not tell a file that may not be read from a damaged one.
        locate(path).open("rb").close()
        reader = ArrayRecordReader(str(path), _OPTIONS, file_reader_buffer_size=_BUFFER_BYTES)
        if not reader.ok() or reader.num_records() != self._starts[file + 1] - self._starts[file]:
            raise self._damaged(file)
        # ArrayRecord checks each record against its own hash, but cannot tell that a whole file is another's.
        if reader.num_records():
            first = catalogues.row_checksums(self._parse(reader.read([0])))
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
