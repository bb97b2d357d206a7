"""Writes features as a TFDS dataset of ArrayRecord shards, whole or one shard of several."""

import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath

from input_pipeline import catalogues, tfds_format
from input_pipeline.archives import write_arrays
from input_pipeline.atomic import PARTIAL_PREFIX
from input_pipeline.errors import DataError
from input_pipeline.locations import Location, is_remote, names_in, published
from input_pipeline.parts import Chunk, PartSet, find_parts, part_name
from input_pipeline.records import Catalogue, Tags
from input_pipeline.shards import Shard
from input_pipeline.tfds_format import CATALOGUE, FEATURES, INFO, OWN_FILE
from input_pipeline.tfds_store import committed_parts, read_part

# A group of one record is what makes random access cheap.
_OPTIONS = "group_size:1,zstd:1"


def check_target(out: Location) -> None:
    """Refuses a folder that holds other things and no features."""
    if epath.Path(out).exists() and not epath.Path(out).is_dir():
        raise DataError(f"{out} is a file: give a folder for a TFDS dataset, or a name that ends in .npz")
    names = names_in(out)
    if INFO in names and committed_parts(out):
        return
    visible = [name for name in names if not name.startswith(".") and name != "lost+found"]
    if visible and not any(OWN_FILE.search(name) for name in names):
        raise DataError(f"{out} holds other files ({visible[0]}) and no features: give a new or empty folder")


def write(out: Location, chunks: Iterable[Chunk], capacity: int, run: str, shard: Shard) -> list[int]:
    """Writes `chunks` as one shard. The last shard to end switches the dataset over to the new files.

    Returns the shards that are present.
    """
    folder = epath.Path(out)
    made = not is_remote(out) and not folder.exists()
    try:
        with published(folder / tfds_format.records_name(run, shard)) as local:
            arrays = _write_records(out, local, chunks)
    except BaseException:
        if made and shard.count == 1:
            with suppress(OSError):
                folder.rmdir()
        raise
    with (
        published(folder / part_name(CATALOGUE, run, shard)) as local,
        zipfile.ZipFile(local, "w") as archive,
    ):
        write_arrays(archive, arrays)
    parts = PartSet(run, shard.count)
    present = find_parts(names_in(folder), CATALOGUE).get(parts, set())
    if len(present) == shard.count:
        _commit(folder, parts)
    return sorted(present)


def _write_records(out: Location, path: Path, chunks: Iterable[Chunk]) -> dict[str, np.ndarray]:
    """Returns the arrays of the shard's catalogue."""
    described: list[tuple[Catalogue, Tags]] = []
    checksums = [np.empty(0, "<u4")]
    path.touch()
    try:
        writer = ArrayRecordWriter(str(path), _OPTIONS)
        try:
            for catalogue, features, tags in chunks:
                ids, blank = catalogue.ids.tolist(), np.full(len(catalogue.ids), "")
                labels, splits = (
                    (blank if column is None else column).tolist()
                    for column in (catalogue.labels, catalogue.splits)
                )
                for row, photo in enumerate(catalogue.photos.tolist()):
                    texts = ids[row], labels[row], splits[row], ids[photo]
                    writer.write(tfds_format.serialise(texts, features.lengths[row], features.huffman[row]))
                described.append((catalogue, tags))
                checksums.append(catalogues.row_checksums(features))
        finally:
            writer.close()
    except RuntimeError as error:
        raise DataError(f"cannot write {out}: {str(error).splitlines()[0]}") from error
    joined = catalogues.join(out, described) if described else catalogues.EMPTY
    return {**catalogues.to_arrays(*joined), "checksums": np.concatenate(checksums)}


def _commit(folder: epath.Path, parts: PartSet) -> None:
    counts, tagged = [], []
    for shard in parts.shards:
        count, tags = read_part(folder, parts.run, shard)
        counts.append(count)
        tagged += [tags] if count else []
    catalogues.common_tags(folder, tagged)
    size = sum((folder / tfds_format.records_name(parts.run, shard)).stat().length for shard in parts.shards)
    for name, text in (
        (FEATURES, tfds_format.features_json()),
        (INFO, tfds_format.info_json(parts.run, counts, size)),
    ):
        with published(folder / name, sweep=False) as local:
            local.write_text(text + "\n")
    for name in names_in(folder):
        match = OWN_FILE.search(name) if name.startswith(PARTIAL_PREFIX) else OWN_FILE.match(name)
        if match and PartSet(match[1], int(match[2])) != parts:
            (folder / name).unlink(missing_ok=True)
