"""Features in memory, or in one `.npz` file, which is written whole or in shards. Needs only NumPy."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from etils import epath

from evit_base.errors import DataError, EvitError
from evit_base.locations import Location, locate, names_in
from evit_base.outputs import atomic_file, atomic_path, check_output, start_of
from input_pipeline import records
from input_pipeline.archives import array_names, drop_pages, open_member, read_arrays, write_arrays
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Catalogue, Features, FeatureStore, Tags
from input_pipeline.shards import Chunk, Finished, PartSet, Shard, find_parts, part_name

SMALL_MEMBERS = (
    "format_version",
    "ids",
    "labels",
    "long_labels",
    "real_labels",
    "splits",
    "photos",
    "scheme",
    "quality",
)


class ArrayStore(FeatureStore):
    """A `FeatureStore` over arrays, which may be mapped from a file."""

    def __init__(self, catalogue: Catalogue, features: Features, tags: Tags) -> None:
        self.catalogue, self.features, self.tags = catalogue, features, tags

    @cached_property
    def checksums(self) -> np.ndarray:
        return records.row_checksums(self.features)

    def read(self, rows: np.ndarray) -> Features:
        rows = np.asarray(rows, np.int64)
        features = Features.empty(rows.shape)
        # This checks the rows, which `take` does only through a second copy.
        features.huffman[...] = self.features.huffman[rows]
        np.take(self.features.lengths, rows, 0, features.lengths, "wrap")
        # Keeps the memory of a pass over a mapped file flat.
        for array in self.features:
            drop_pages(array)
        return features


def read_npz(path: Location) -> ArrayStore:
    """Opens a features file. A bare one, of `lengths` and `huffman` alone, has empty tags."""
    arrays = read_arrays(path, SMALL_MEMBERS, mapped=Features._fields)
    try:
        records.check_version(path, arrays)
        lengths = _checked(path, arrays, "lengths", (BLOCKS, LENGTHS), np.uint8)
        huffman = _checked(path, arrays, "huffman", (HUFFMAN,), np.int32)
        if len(lengths) != len(huffman):
            raise DataError(f"{path} has lengths for {len(lengths)} images and huffman for {len(huffman)}")
        catalogue, tags = records.from_arrays(path, arrays, len(lengths))
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        raise DataError(f"{path} is not a features file ({error}): make one with evit extract") from None
    store = ArrayStore(catalogue, Features(lengths, huffman), tags)
    store.empty_missing_labels(arrays.get("real_labels", ()))
    return store


def write_npz(path: Location, catalogue: Catalogue, features: Features, tags: Tags) -> None:
    """Writes a features file, uncompressed so that it can be mapped."""
    arrays = {
        "lengths": np.asarray(features.lengths, np.uint8),
        "huffman": np.asarray(features.huffman, "<i4"),
        **records.to_arrays(catalogue, tags),
    }
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        write_arrays(archive, arrays)


def _checked(
    path: Location, arrays: dict[str, np.ndarray], name: str, shape: tuple[int, ...], dtype: type[np.integer]
) -> np.ndarray:
    if name not in arrays:
        raise DataError(
            f"{path} has no array {name!r}, so it is not a features file: make one with evit extract"
        )
    array = arrays[name]
    if array.shape[1:] != shape:
        raise DataError(
            f"{path}: {name} has shape {list(array.shape)}; it must be [N, {str(list(shape))[1:]}"
        )
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    if not np.array_equal(converted, array) or (converted < 0).any():
        raise DataError(
            f"{path}: {name} must hold whole numbers from 0 to {np.iinfo(dtype).max}, and does not"
        )
    return converted


def check_target(out: Location, inputs: Iterable[str | Path] = ()) -> None:
    """Refuses to replace anything but features that were written here."""
    try:
        check_output(os.fspath(locate(out)), inputs, _is_ours, "is not a features file that evit wrote")
    except EvitError as error:
        raise DataError(str(error)) from None


def _is_ours(path: Path) -> bool:
    try:
        return {"lengths", "huffman", "format_version"} <= array_names(path)
    except DataError:
        # A cut file keeps its first member's name, and extracting again is how it is mended.
        return b"lengths.npy" in (start := start_of(path))[:64] and b", %d, %d)" % (BLOCKS, LENGTHS) in start


def write(out: Location, chunks: Iterable[Chunk], capacity: int, run: str, shard: Shard) -> list[int]:
    """Writes `chunks`, of at most `capacity` rows in all. The last shard to end joins the parts into `out`.

    Returns the shards that are present.
    """
    path = locate(out)
    target = path if shard.count == 1 else path.parent / part_name(path.stem, run, shard)
    _write_chunks(target, chunks, capacity, run)
    return complete(out, run, shard)


def finished(out: Location, run: str, shard: Shard) -> Finished | None:
    """The file that holds this shard of `run` already, if every byte of it is sound."""
    path = locate(out)
    for file, held in ((path.parent / part_name(path.stem, run, shard), shard), (path, Shard())):
        with suppress(DataError, FileNotFoundError):
            if run_of(file) == run:
                return Finished(file, held, read_npz(file).catalogue.ids)
    return None


def complete(out: Location, run: str, shard: Shard) -> list[int]:
    """Joins the parts of `run` once all are there, and deletes them. Returns the shards that are present."""
    path, parts = locate(out), PartSet(run, shard.count)
    found = find_parts(names_in(path.parent), path.stem)
    if shard.count > 1:
        if parts in found and len(found[parts]) < shard.count:
            return sorted(found[parts])
        _join_parts(path, parts)
    for others, present in found.items():
        for index in present:
            name = part_name(path.stem, others.run, Shard(index, others.shard_count))
            (path.parent / name).unlink(missing_ok=True)
    return list(range(shard.count))


def run_of(path: Location) -> str:
    """The extraction that wrote the file; empty if something else did."""
    return str(read_arrays(path, ["run"]).get("run", ""))


def _join_parts(out: epath.Path, parts: PartSet) -> None:
    paths = [out.parent / part_name(out.stem, parts.run, shard) for shard in parts.shards]
    try:
        stores = [read_npz(path) for path in paths]
    except FileNotFoundError:
        # Another shard ended at the same moment, and has joined and removed them.
        if run_of(out) == parts.run:
            return
        raise
    records.common_tags(out, [chunk.tags for chunk in _whole(stores)])
    _write_chunks(out, _whole(stores), sum(len(store.catalogue.ids) for store in stores), parts.run)


def _whole(stores: Sequence[ArrayStore]) -> Iterator[Chunk]:
    return (
        Chunk(store.catalogue, store.features, store.tags) for store in stores if len(store.catalogue.ids)
    )


def _write_chunks(target: Location, chunks: Iterable[Chunk], capacity: int, run: str) -> None:
    described: list[tuple[Catalogue, Tags]] = []
    with atomic_path(target) as path, tempfile.TemporaryFile(dir=path.parent) as huffman:

        def add_rest(archive: zipfile.ZipFile) -> None:
            huffman.seek(0)
            with open_member(archive, "huffman", (count, HUFFMAN), "<i4") as member:
                shutil.copyfileobj(huffman, member)
            write_arrays(archive, {**records.to_arrays(catalogue, tags), "run": np.array(run)})

        with zipfile.ZipFile(path, "w") as archive:
            with open_member(archive, "lengths", (capacity, BLOCKS, LENGTHS), "|u1") as member:
                for chunk in chunks:
                    member.write(np.ascontiguousarray(chunk.features.lengths, np.uint8).data)
                    huffman.write(np.ascontiguousarray(chunk.features.huffman, "<i4").data)
                    described.append((chunk.catalogue, chunk.tags))
            catalogue, tags = records.join(target, described)
            if (count := len(catalogue.ids)) == capacity:
                add_rest(archive)
                return
        # An array's shape precedes its bytes, so a file in which rows were passed over is written again.
        with tempfile.TemporaryFile(dir=path.parent) as lengths:
            with zipfile.ZipFile(path) as archive, archive.open("lengths.npy") as member:
                np.lib.format.read_magic(member)
                np.lib.format.read_array_header_1_0(member)
                shutil.copyfileobj(member, lengths, 1 << 20)
            lengths.seek(0)
            with zipfile.ZipFile(path, "w") as archive:
                with open_member(archive, "lengths", (count, BLOCKS, LENGTHS), "|u1") as member:
                    shutil.copyfileobj(lengths, member, 1 << 20)
                add_rest(archive)
