"""Writes features as a TFDS dataset of ArrayRecord files, whole or one shard of several.

A shard is one or more files of records, which separate processes may write, and then its catalogue.
"""

import logging
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath

from evit_base.atomic import PARTIAL_PREFIX, published
from evit_base.errors import NO_ROOM, DataError
from evit_base.guard import check_writable
from evit_base.locations import Location, is_remote, locate, names_in
from evit_base.turns import turn_in
from input_pipeline import catalogues, tfds_format
from input_pipeline.archives import write_arrays, write_text
from input_pipeline.parts import Chunk, PartSet, find_parts, part_name
from input_pipeline.records import Catalogue, Tags
from input_pipeline.shards import Shard
from input_pipeline.text_columns import is_unpadded, pack_labels
from input_pipeline.tfds_format import CATALOGUE, FEATURES, INFO, OWN_FILE, records_name
from input_pipeline.tfds_store import committed_run, read_part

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

    with nullcontext() if is_remote(out) else turn_in(Path(out), tell, shared=shard.count > 1):
        try:
            yield
        except BaseException:
            with suppress(OSError):
                if not (folder / part_name(CATALOGUE, run, shard)).exists():
                    for file in shard.divide(files):
                        (folder / records_name(run, file)).unlink(missing_ok=True)
                    if made and shard.count == 1:
                        folder.rmdir()
            raise


def write_records(
    out: Location, run: str, file: Shard, chunks: Iterable[Chunk], compress: bool = False
) -> Written:
    """Writes one of the files into which `Shard.divide` cuts a shard."""
    described: list[tuple[Catalogue, Tags]] = []
    checksums = [np.empty(0, "<u4")]
    with published(locate(out) / records_name(run, file)) as local:
        try:
            writer = ArrayRecordWriter(str(local), _COMPRESSED if compress else _UNCOMPRESSED)
            try:
                for chunk in chunks:
                    for record in _records(chunk):
                        writer.write(record)
                    described.append((chunk.catalogue, chunk.tags))
                    checksums.append(catalogues.row_checksums(chunk.features))
            finally:
                writer.close()
        except RuntimeError as error:
            # ArrayRecord gives the system's error only in words, among its own.
            full = next((words for words in map(os.strerror, NO_ROOM) if words in str(error)), None)
            cause = f"{full}: make room, and run again" if full else str(error).splitlines()[0]
            raise DataError(f"cannot write {out}: {cause}") from error
    catalogue, tags = catalogues.join(out, described)
    texts = {
        name: column if is_unpadded(column) else np.strings.encode(column, *_ENCODING)
        for name in ("ids", "splits")
        if (column := getattr(catalogue, name)) is not None
    }
    labels = None if catalogue.labels is None else [sys.intern(str(label)) for label in catalogue.labels]
    return Written(texts, catalogue.photos, tags, np.concatenate(checksums), labels)


def finish(out: Location, run: str, shard: Shard, files: Sequence[Written]) -> list[int]:
    """Writes a shard's catalogue. The last shard to end switches the dataset over to the new files.

    Returns the shards that are present.
    """
    folder = locate(out)
    target = folder / part_name(CATALOGUE, run, shard)
    with published(target) as local, zipfile.ZipFile(local, "w") as archive:
        _write_catalogue(out, archive, files)
    parts = PartSet(run, shard.count)
    present = find_parts(names_in(folder), CATALOGUE).get(parts, set())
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
    tags = catalogues.common_tags(out, [file.tags for file in filled]) if filled else Tags()
    starts = np.cumsum(counts) - counts
    arrays = {
        "photos": np.concatenate([file.photos + start for file, start in zip(files, starts, strict=True)]),
        "checksums": np.concatenate([file.checksums for file in files]),
        "file_rows": np.array(counts),
    }
    if labels := [label for file in filled for label in file.labels or ()]:
        arrays |= pack_labels(labels)
    write_arrays(archive, {**catalogues.tag_arrays(tags), **arrays})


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
        fields = dict(zip(tfds_format.TEXT_FIELDS, texts, strict=True))
        yield tfds_format.schema().serialize_example(
            {**fields, "lengths": lengths[row], "huffman": huffman[row]}
        )


def _commit(folder: epath.Path, parts: PartSet) -> None:
    shards = [read_part(folder, parts.run, shard, ("scheme", "quality")) for shard in parts.shards]
    catalogues.common_tags(
        folder, [catalogues.tags_in(arrays) for arrays in shards if arrays["file_rows"].any()]
    )
    counts = [count for arrays in shards for count in arrays["file_rows"].tolist()]
    size = sum((folder / records_name(parts.run, file)).stat().length for file in Shard().divide(len(counts)))
    with tempfile.TemporaryDirectory() as scratch:
        tfds_format.describe(Path(scratch), parts.run, counts, size)
        # Replacing the second switches to the new files at once.
        for name in (FEATURES, INFO):
            with published(folder / name) as local:
                local.write_bytes(Path(scratch, name).read_bytes())
    for name in names_in(folder):
        match = OWN_FILE.search(name) if name.startswith(PARTIAL_PREFIX) else OWN_FILE.match(name)
        if match and match[1] != parts.run:
            (folder / name).unlink(missing_ok=True)
