"""Features as a TFDS dataset of ArrayRecord files: read by row, and written whole or in shards.

A shard is one or more files of records, which separate processes may write, and then its catalogue.
None of this needs TensorFlow. TFDS and ArrayRecord are imported on use, since an `.npz` needs neither.
"""

import json
import logging
import os
import re
import sys
import tempfile
import threading
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from evit_base.errors import NO_ROOM, DataError
from evit_base.locations import Location, is_remote, local_copy, locate, names_in
from evit_base.outputs import PARTIAL_PREFIX, atomic_path, check_writable, locked_folder
from input_pipeline import records
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Catalogue, Features, FeatureStore, Tags
from input_pipeline.shards import (
    RUN_PATTERN,
    Chunk,
    Finished,
    Parts,
    PartSet,
    Shard,
    refuse_incomplete,
)
from input_pipeline.tables import is_unpadded, read_arrays, write_arrays, write_text

INFO = "dataset_info.json"
FEATURES = "features.json"
CATALOGUE = "catalogue"
TEXT_FIELDS = ("id", "label", "split", "photo")
# Under the usual limit of 1,024 open files.
MAX_OPEN_FILES = 512
_NAME = "evit_features"

#: Matches the name of a file of records or of a catalogue, and gives its run.
OWN_FILE = re.compile(
    rf"(?:{_NAME}-train|{CATALOGUE})-({RUN_PATTERN})(?:\.array_record)?-\d{{5}}-of-\d{{5}}(?:\.npz)?$"
)


def catalogues(folder: Location) -> Parts:
    return Parts(folder, CATALOGUE)


def records_name(run: str, file: Shard) -> str:
    return f"{_NAME}-train-{run}.array_record-{file.suffix}"


def files_per_shard(rows: int, shards: int) -> int:
    """As many processes can write a shard as it has files. Every machine must arrive at the same number."""
    files = 1
    while files < 16 and 2 * files * shards <= min(rows // 1000, MAX_OPEN_FILES):
        files *= 2
    return files


@cache
def schema() -> Any:
    """What a record holds, as a `tfds.features.FeaturesDict`."""
    import tensorflow_datasets as tfds

    return tfds.features.FeaturesDict(
        {
            **{name: tfds.features.Text() for name in TEXT_FIELDS},
            "lengths": tfds.features.Tensor(shape=(BLOCKS, LENGTHS), dtype=np.uint8, encoding="bytes"),
            "huffman": tfds.features.Tensor(shape=(HUFFMAN,), dtype=np.int32, encoding="bytes"),
        }
    )


def describe(folder: Path, run: str, file_rows: list[int], size: int) -> None:
    """Has TFDS write `FEATURES` and `INFO`. The second names the run's files."""
    import tensorflow_datasets as tfds

    identity = tfds.core.DatasetIdentity(_NAME, tfds.core.Version("1.0.0"), str(folder), module_name="")
    info = tfds.core.DatasetInfo(builder=identity, features=schema())
    info.set_file_format("array_record")
    template = f"{{DATASET}}-{{SPLIT}}-{run}.{{FILEFORMAT}}-{{SHARD_X_OF_Y}}"
    names = tfds.core.ShardedFileTemplate(folder, template, _NAME, "train", "array_record")
    info.set_splits(tfds.core.SplitDict([tfds.core.SplitInfo("train", file_rows, size, names)]))
    info.write_to_directory(folder)


def run_named_in(info: bytes) -> str | None:
    """The run that a `dataset_info.json` names, or None if it is not one of ours."""
    try:
        described = json.loads(info)
        (split,) = described["splits"]
        (run,) = re.findall(RUN_PATTERN, split["filepathTemplate"])
        return run if described["name"] == _NAME else None
    except (ValueError, KeyError, TypeError):
        return None


# Rows come in no order, so reading ahead would be wasted.
_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
_BUFFER_BYTES = 1 << 16


def committed_run(folder: Location) -> str | None:
    """The run whose files the dataset's description names."""
    info = locate(folder) / INFO
    return run_named_in(info.read_bytes()) if info.exists() else None


def read_part(folder: Location, run: str, shard: Shard, names: Collection[str]) -> dict[str, np.ndarray]:
    """Some arrays of a shard's catalogue, and always `file_rows`: how many rows each of its files has."""
    path = catalogues(folder).path(run, shard)
    arrays = read_arrays(path, {*names, "format_version", "file_rows"})
    records.check_version(folder, arrays)
    if "file_rows" not in arrays:
        raise DataError(f"{path} is not a catalogue of features: extract them again")
    return arrays


class TfdsStore(FeatureStore):
    """A `FeatureStore` over a folder that `tfds_store` wrote."""

    def __init__(self, folder: Location) -> None:
        self._folder, names = locate(folder), set(names_in(folder))
        parts = _whole_set(folder)
        described, checksums, file_rows, present = [], [], [], set()
        real: list[str] = []
        self._files: list[str] = []
        for shard in parts.shards:
            arrays = read_part(folder, parts.run, shard, (*records.SMALL_MEMBERS, "checksums"))
            described.append(records.from_arrays(folder, arrays, int(arrays["file_rows"].sum())))
            checksums.append(arrays["checksums"])
            real.extend(arrays.get("real_labels", ()))
            file_rows += arrays["file_rows"].tolist()
            self._files += (
                own := [records_name(parts.run, f) for f in shard.divide(len(arrays["file_rows"]))]
            )
            if names.issuperset(own):
                present.add(shard.index)
        refuse_incomplete(folder, {parts: present})
        self.catalogue, self.tags = records.join(folder, described)
        self.empty_missing_labels(real)
        records.common_tags(folder, [self.tags] if len(self.catalogue.ids) else [])
        self._checksums = np.concatenate(checksums)
        self._starts = np.cumsum([0, *file_rows])
        self._reader = lru_cache(MAX_OPEN_FILES)(self._open)
        self._locks = [threading.Lock() for _ in self._files]

    @property
    def checksums(self) -> np.ndarray:
        return self._checksums

    def read(self, rows: np.ndarray) -> Features:
        rows = np.asarray(rows, np.int64)
        if rows.size and not 0 <= rows.min() <= rows.max() < self._starts[-1]:
            raise IndexError(f"{self._folder} has rows 0 to {self._starts[-1] - 1}")
        features = Features.empty(rows.shape)
        files = np.searchsorted(self._starts, rows.ravel(), "right") - 1
        numbers = rows.ravel() - self._starts[files]
        for file in dict.fromkeys(files.tolist()):
            places = np.flatnonzero(files == file)
            with self._locks[file]:
                self._fill(features, places.tolist(), self._reader(file), file, numbers[places].tolist())
        return features

    def _fill(
        self, features: Features, places: list[int], reader: Any, file: int, numbers: list[int]
    ) -> None:
        """Copies records of one file to `places` in `features`."""
        from google.protobuf.message import DecodeError
        from tensorflow_datasets.proto import tf_example_pb2

        # Unlike NumPy, a memoryview copies without handing the interpreter's lock to the other readers.
        lengths, huffman = (array.data.cast("B") for array in features)
        parts = ("lengths", lengths, BLOCKS * LENGTHS), ("huffman", huffman, 4 * HUFFMAN)
        try:
            # ArrayRecord would pass several records through a pool of threads, at twice the cost.
            for place, number in zip(places, numbers, strict=True):
                fields = tf_example_pb2.Example.FromString(reader.read([number])[0]).features.feature
                for name, target, size in parts:
                    target[place * size : (place + 1) * size] = fields[name].bytes_list.value[0]
        except (RuntimeError, DecodeError, IndexError, ValueError) as error:
            raise self._damaged(file) from error

    def _open(self, file: int) -> Any:
        from array_record.python.array_record_module import ArrayRecordReader

        path = local_copy(self._folder / self._files[file])
        # ArrayRecord would not tell a file that may not be read from a damaged one.
        locate(path).open("rb").close()
        reader = ArrayRecordReader(str(path), _OPTIONS, file_reader_buffer_size=_BUFFER_BYTES)
        if not reader.ok() or reader.num_records() != self._starts[file + 1] - self._starts[file]:
            raise self._damaged(file)
        # ArrayRecord checks each record against its own hash, but cannot tell that a whole file is another's.
        if reader.num_records():
            self._fill(first := Features.empty((1,)), [0], reader, file, [0])
            if records.row_checksums(first)[0] != self._checksums[self._starts[file]]:
                raise self._damaged(file)
        return reader

    def _damaged(self, file: int) -> DataError:
        return DataError(
            f"{self._folder / self._files[file]} is cut short or damaged: copy or extract it again"
        )


def _whole_set(folder: Location) -> PartSet:
    """Refuses a folder in which any set is unfinished, rather than read older features unnoticed."""
    found = catalogues(folder).found()
    refuse_incomplete(folder, found)
    run = committed_run(folder)
    sets = [parts for parts in found if run in (None, parts.run)]
    if found and not sets:
        raise DataError(f"{folder} is damaged: its {INFO} names files that are not there; extract it again")
    if len(sets) != 1:
        raise DataError(f"{folder} is not a features folder: make one with evit extract")
    return sets[0]


logger = logging.getLogger(__name__)

# A group of one record is what makes random access cheap.
_COMPRESSED, _UNCOMPRESSED = "group_size:1,zstd:1", "group_size:1,uncompressed"
_ENCODING = "utf-8", "surrogateescape"


class Written(NamedTuple):
    """What one file of records holds. `texts` has its ids and splits, in UTF-8 if padded."""

    texts: dict[str, np.ndarray]
    photos: np.ndarray
    tags: Tags
    checksums: np.ndarray
    labels: list[str] | None = None

    @property
    def first_id(self) -> str:
        return os.fsdecode(self.texts["ids"][0])


def check_target(out: Location) -> None:
    """Refuses a folder that holds other things and no features."""
    if locate(out).exists() and not locate(out).is_dir():
        raise DataError(f"{out} is a file: give a folder for a TFDS dataset, or a name that ends in .npz")
    check_writable(out)
    names = names_in(out)
    visible = [name for name in names if not name.startswith(".") and name != "lost+found"]
    if visible and not any(OWN_FILE.search(name) for name in names) and not committed_run(out):
        raise DataError(f"{out} holds other files ({visible[0]}) and no features: give a new or empty folder")


def write(
    out: Location, chunks: Iterable[Chunk], run: str, shard: Shard, compress: bool = False
) -> list[int]:
    """Writes `chunks` as a shard of one file. Returns the shards that are present."""
    with undone_on_error(out, run, shard, 1):
        return finish(out, run, shard, [write_records(out, run, shard, chunks, compress)])


@contextmanager
def undone_on_error(out: Location, run: str, shard: Shard, files: int) -> Iterator[None]:
    """Removes what the block wrote of a shard of `files` files, unless it came to be finished.

    A run ends by clearing out the files of all others, so it first waits for any other job in the folder.
    """
    folder = locate(out)
    made = not is_remote(out) and not folder.exists()

    def tell() -> None:
        logger.info("waiting for another evit extract to finish with %s", out)

    with nullcontext() if is_remote(out) else locked_folder(Path(out), tell, shared=shard.count > 1):
        try:
            yield
        except BaseException:
            with suppress(OSError):
                if not catalogues(out).path(run, shard).exists():
                    for file in shard.divide(files):
                        (folder / records_name(run, file)).unlink(missing_ok=True)
                    if made and shard.count == 1:
                        folder.rmdir()
            raise


def write_records(
    out: Location, run: str, file: Shard, chunks: Iterable[Chunk], compress: bool = False
) -> Written:
    """Writes one of the files into which `Shard.divide` cuts a shard."""
    from array_record.python.array_record_module import ArrayRecordWriter

    described: list[tuple[Catalogue, Tags]] = []
    checksums = [np.empty(0, "<u4")]
    with atomic_path(locate(out) / records_name(run, file)) as local:
        try:
            writer = ArrayRecordWriter(str(local), _COMPRESSED if compress else _UNCOMPRESSED)
            try:
                for chunk in chunks:
                    for record in _records(chunk):
                        writer.write(record)
                    described.append((chunk.catalogue, chunk.tags))
                    checksums.append(records.row_checksums(chunk.features))
            finally:
                writer.close()
        except RuntimeError as error:
            # ArrayRecord gives the system's error only in words, among its own.
            full = next((words for words in map(os.strerror, NO_ROOM) if words in str(error)), None)
            cause = f"{full}: make room, and run again" if full else str(error).splitlines()[0]
            raise DataError(f"cannot write {out}: {cause}") from error
    catalogue, tags = records.join(out, described)
    texts = {
        name: column if is_unpadded(column) else np.strings.encode(column, *_ENCODING)
        for name in ("ids", "splits")
        if (column := getattr(catalogue, name)) is not None
    }
    labels = None if catalogue.labels is None else [sys.intern(str(label)) for label in catalogue.labels]
    return Written(texts, catalogue.photos, tags, np.concatenate(checksums), labels)


def finish(out: Location, run: str, shard: Shard, files: Sequence[Written], source: str = "") -> list[int]:
    """Writes a shard's catalogue. The last shard to end switches the dataset over to the new files.

    Returns the shards that are present. `source` is a digest of this shard's own input.
    """
    with atomic_path(catalogues(out).path(run, shard)) as local, zipfile.ZipFile(local, "w") as archive:
        _write_catalogue(out, archive, files)
        write_arrays(archive, {"source": np.array(source)})
    return complete(out, run, shard)


def run_holding(out: Location, run: str, shard: Shard, source: str) -> str | None:
    """`run` if it has written this shard, or else an earlier one that wrote it from the same `source`."""
    for parts in sorted(catalogues(out).found(), key=lambda parts: parts.run != run):
        with suppress(DataError, FileNotFoundError):
            if str(read_part(out, parts.run, shard, ["source"]).get("source")) == source:
                return parts.run
    return None


def take_over(out: Location, earlier: str, run: str, shard: Shard) -> bool:
    """Gives a shard of an `earlier` run to `run` too, unless there are no hard links, as in a bucket."""
    if is_remote(out):
        return False
    with suppress(OSError, DataError):
        for file in shard.divide(len(read_part(out, earlier, shard, ())["file_rows"])):
            Path(out, records_name(run, file)).unlink(missing_ok=True)
            Path(out, records_name(run, file)).hardlink_to(Path(out, records_name(earlier, file)))
        os.link(*(catalogues(out).path(each, shard) for each in (earlier, run)))
        return True
    return False


def finished(out: Location, run: str, shard: Shard) -> Finished | None:
    """The catalogue of this shard of `run`, if it is there and every record that it counts is sound.

    It loads ArrayRecord only if there is a catalogue. A bucket has checked its objects itself.
    """
    folder = locate(out)
    with suppress(DataError, FileNotFoundError, RuntimeError):
        arrays = read_part(folder, run, shard, ["ids"])
        from array_record.python.array_record_module import ArrayRecordReader

        counts = arrays["file_rows"].tolist()
        for file, rows in zip(shard.divide(len(counts)), counts, strict=True):
            if not (path := folder / records_name(run, file)).exists():
                return None
            if not is_remote(out):
                with closing(ArrayRecordReader(str(path), _OPTIONS)) as reader:
                    if not reader.ok() or reader.num_records() != rows:
                        return None
                    for row in range(rows):
                        reader.read([row])
        return Finished(catalogues(out).path(run, shard), shard, arrays.get("ids", np.array([], str)))
    return None


def complete(out: Location, run: str, shard: Shard) -> list[int]:
    """Switches the dataset over to `run` if all of its shards are there. Returns those that are."""
    folder, parts = locate(out), PartSet(run, shard.count)
    present = catalogues(out).found().get(parts, set())
    if len(present) == shard.count:
        _commit(folder, parts)
    return sorted(present)


def _write_catalogue(out: Location, archive: zipfile.ZipFile, files: Sequence[Written]) -> None:
    """Text is written a file at a time: joined, it would be most of what grows with the number of rows."""
    counts, filled = [len(file.photos) for file in files], [file for file in files if len(file.photos)]
    for name in filled[0].texts if filled else ():
        columns = [file.texts[name] for file in filled]
        longest = max(max(map(len, column)) for column in columns)
        texts = (each if is_unpadded(each) else np.strings.decode(each, *_ENCODING) for each in columns)
        write_text(archive, name, texts, sum(counts), longest)
    tags = records.common_tags(out, [file.tags for file in filled]) if filled else Tags()
    starts = np.cumsum(counts) - counts
    arrays = {
        "photos": np.concatenate([file.photos + start for file, start in zip(files, starts, strict=True)]),
        "checksums": np.concatenate([file.checksums for file in files]),
        "file_rows": np.array(counts),
    }
    if labels := [label for file in filled for label in file.labels or ()]:
        arrays |= records.label_arrays(labels)
    write_arrays(archive, {**records.tag_arrays(tags), **arrays})


def _records(chunk: Chunk) -> Iterator[bytes]:
    catalogue, (lengths, huffman), _ = chunk
    ids = catalogue.ids.tolist()
    labels, splits = (
        [""] * len(ids) if column is None else column.tolist()
        for column in (catalogue.labels, catalogue.splits)
    )
    for row, photo in enumerate(catalogue.photos.tolist()):
        texts = (
            text.encode(errors="backslashreplace")
            for text in (ids[row], labels[row], splits[row], ids[photo])
        )
        fields = dict(zip(TEXT_FIELDS, texts, strict=True))
        yield schema().serialize_example({**fields, "lengths": lengths[row], "huffman": huffman[row]})


def _commit(folder: epath.Path, parts: PartSet) -> None:
    shards = [read_part(folder, parts.run, shard, ("scheme", "quality")) for shard in parts.shards]
    records.common_tags(folder, [records.tags_in(arrays) for arrays in shards if arrays["file_rows"].any()])
    counts = [count for arrays in shards for count in arrays["file_rows"].tolist()]
    size = sum((folder / records_name(parts.run, file)).stat().length for file in Shard().divide(len(counts)))
    with tempfile.TemporaryDirectory() as scratch:
        describe(Path(scratch), parts.run, counts, size)
        # Replacing the second switches to the new files at once.
        for name in (FEATURES, INFO):
            with atomic_path(folder / name) as local:
                local.write_bytes(Path(scratch, name).read_bytes())
    for name in names_in(folder):
        match = OWN_FILE.search(name) if name.startswith(PARTIAL_PREFIX) else OWN_FILE.match(name)
        if match and match[1] != parts.run:
            (folder / name).unlink(missing_ok=True)
