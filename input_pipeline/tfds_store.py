"""Reads a TFDS dataset of features by row. Only `stream` needs TensorFlow."""

import threading
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader
from etils import epath

from input_pipeline import catalogues, tfds_format
from input_pipeline.archives import read_arrays
from input_pipeline.errors import DataError
from input_pipeline.locations import Location, names_in
from input_pipeline.npz_store import SMALL_MEMBERS
from input_pipeline.parts import PartSet, find_parts, part_name, refuse_incomplete
from input_pipeline.records import Features, Tags
from input_pipeline.shards import Shard
from input_pipeline.tfds_format import CATALOGUE, INFO

# Rows come in no order, so reading ahead would be wasted.
_OPTIONS = "readahead_buffer_size:0"
_BUFFER_BYTES = 1 << 15
# Under the usual limit of 1,024 open files.
_OPEN_SHARDS = 512


def committed_parts(folder: Location) -> PartSet | None:
    """The shards that the dataset's description names."""
    info = epath.Path(folder) / INFO
    return tfds_format.parts_named_in(info.read_bytes()) if info.exists() else None


def read_part(folder: Location, run: str, shard: Shard) -> tuple[int, Tags]:
    """How many rows a shard has, and how they were made."""
    path = epath.Path(folder) / part_name(CATALOGUE, run, shard)
    arrays = read_arrays(path, ("scheme", "quality", "checksums"))
    return len(arrays["checksums"]), catalogues.tags_in(arrays)


class TfdsStore:
    """A `FeatureStore` over a folder that `tfds_writer` wrote."""

    def __init__(self, folder: Location) -> None:
        self._folder = epath.Path(folder)
        self._parts = _whole_set(folder)
        described, checksums = [], []
        for shard in self._parts.shards:
            path = self._folder / part_name(CATALOGUE, self._parts.run, shard)
            arrays = read_arrays(path, (*SMALL_MEMBERS, "checksums"))
            catalogues.check_version(folder, arrays)
            checksums.append(arrays["checksums"])
            described.append(catalogues.from_arrays(path, arrays, len(checksums[-1])))
        self.catalogue, self.tags = catalogues.join(folder, described)
        self._checksums = np.concatenate(checksums)
        self._starts = np.cumsum([0, *map(len, checksums)])
        self._reader = lru_cache(_OPEN_SHARDS)(self._open)
        self._lock = threading.Lock()

    @cached_property
    def fingerprint(self) -> str:
        return catalogues.fingerprint(self.catalogue, self.tags, self._checksums)

    def read(self, rows: np.ndarray) -> Features:
        records = self.records(rows)
        try:
            return tfds_format.parse(records)
        except ValueError as error:
            raise DataError(f"{self._folder} is damaged ({error}): extract it again") from None

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Features]:
        from input_pipeline import tf_data

        return tf_data.parsed(self.records(rows) for rows in batches)

    def records(self, rows: np.ndarray) -> list[bytes]:
        """The serialised `tf.train.Example` of each row."""
        rows = np.asarray(rows, np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < self._starts[-1]:
            raise IndexError(f"{self._folder} has rows 0 to {self._starts[-1] - 1}")
        shards = np.searchsorted(self._starts, rows, side="right") - 1
        records = [b""] * len(rows)
        for shard in np.unique(shards).tolist():
            places = np.flatnonzero(shards == shard)
            wanted, back = np.unique(rows[places] - self._starts[shard], return_inverse=True)
            try:
                with self._lock:
                    found = self._reader(shard).read(wanted.tolist())
            except RuntimeError as error:
                raise self._damaged(shard) from error
            for place, position in zip(places.tolist(), back.tolist(), strict=True):
                records[place] = found[position]
        return records

    def _path(self, shard: int) -> epath.Path:
        return self._folder / tfds_format.records_name(self._parts.run, Shard(shard, self._parts.shard_count))

    def _open(self, shard: int) -> ArrayRecordReader:
        reader = ArrayRecordReader(str(self._path(shard)), _OPTIONS, file_reader_buffer_size=_BUFFER_BYTES)
        if not reader.ok() or reader.num_records() != self._starts[shard + 1] - self._starts[shard]:
            raise self._damaged(shard)
        return reader

    def _damaged(self, shard: int) -> DataError:
        return DataError(f"{self._path(shard)} is cut short or damaged: copy or extract it again")


def _whole_set(folder: Location) -> PartSet:
    """Refuses a folder in which any extraction is unfinished, rather than read older features unnoticed."""
    names = set(names_in(folder))
    found = find_parts(names, CATALOGUE)
    if committed := committed_parts(folder):
        found.setdefault(committed, set())
    for parts, present in found.items():
        present -= {
            shard.index for shard in parts.shards if tfds_format.records_name(parts.run, shard) not in names
        }
    refuse_incomplete(folder, found)
    if not committed and len(found) != 1:
        raise DataError(f"{folder} is not a features folder: make one with evit extract")
    return committed or next(iter(found))
