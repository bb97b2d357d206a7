"""Opens features, whichever way they are stored, and reads and writes those in one `.npz` file.

An `.npz` needs only NumPy. The other kind of store is in `tfds_store`.
"""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from evit_base.errors import DataError, EvitError
from evit_base.locations import Location, locate, names_in
from evit_base.outputs import atomic_path, check_output, start_of
from input_pipeline import records
from input_pipeline.records import (
    BLOCKS,
    HUFFMAN,
    INPUT_MEMORY,
    LENGTHS,
    Catalogue,
    Features,
    FeatureStore,
    Tags,
)
from input_pipeline.shards import Chunk, Finished, Parts, PartSet, Shard, refuse_incomplete
from input_pipeline.tables import array_names, drop_pages, open_member, read_arrays, read_header, write_arrays
from input_pipeline.tfds_store import INFO, OWN_FILE, TfdsStore


def is_feature_store(path: Location) -> bool:
    """Whether `path` is meant as features, whole or not, rather than as cipher files."""
    if locate(path).is_dir():
        return any(name == INFO or OWN_FILE.match(name) for name in names_in(path))
    return locate(path).suffix.lower() == ".npz"


def open_features(path: Location, memory: int = INPUT_MEMORY) -> FeatureStore:
    """Opens an `.npz` file or a TFDS folder, locally or under `gs://`, unless a shard is missing.

    Batches that are read ahead take up to `memory` MiB.
    """
    store = TfdsStore(path) if locate(path).is_dir() else _joined_npz(path)
    store.memory = memory
    return store


def _joined_npz(path: Location) -> FeatureStore:
    location = locate(path)
    if found := _parts(path).found():
        # A shard that ran again after its set was joined leaves a part, which adds nothing.
        joined = _run_of(path) if location.exists() else None
        if unjoined := {parts: present for parts, present in found.items() if parts.run != joined}:
            refuse_incomplete(path, unjoined)
            raise DataError(
                f"the shards of {path} were not joined: run evit extract with any one --shard again"
            )
    if not location.exists():
        raise DataError(f"{path} does not exist: make features with evit extract")
    return read_npz(path)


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
    arrays = read_arrays(path, records.SMALL_MEMBERS, mapped=Features._fields)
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


def check_npz_target(out: Location, inputs: Iterable[str | Path] = ()) -> None:
    """Refuses to replace anything but features that were written here."""
    if not os.fspath(out).lower().endswith(".npz"):
        raise DataError(f"{out} is not an .npz: give the output a name that ends in .npz")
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


def write_npz(out: Location, catalogue: Catalogue, features: Features, tags: Tags) -> None:
    """Writes features that are all in memory."""
    _write(out, [Chunk(catalogue, features, tags)], len(catalogue.ids), "")


def write_chunks(out: Location, chunks: Iterable[Chunk], capacity: int, run: str, shard: Shard) -> list[int]:
    """Writes `chunks`, of at most `capacity` rows in all. The last shard to end joins the parts into `out`.

    Returns the shards that are present.
    """
    _write(locate(out) if shard.count == 1 else _parts(out).path(run, shard), chunks, capacity, run)
    return complete_npz(out, run, shard)


def finished_npz(out: Location, run: str, shard: Shard) -> Finished | None:
    """The file that holds this shard of `run` already, if every byte of it is sound."""
    for file, held in ((_parts(out).path(run, shard), shard), (locate(out), Shard())):
        with suppress(DataError, FileNotFoundError):
            if _run_of(file) == run:
                return Finished(file, held, read_npz(file).catalogue.ids)
    return None


def complete_npz(out: Location, run: str, shard: Shard) -> list[int]:
    """Joins the parts of `run` once all are there. Returns the shards that are present."""

    def join(paths: list[Location]) -> None:
        stores = [store for store in map(read_npz, paths) if len(store.catalogue.ids)]
        records.common_tags(out, [store.tags for store in stores])
        chunks = [Chunk(store.catalogue, store.features, store.tags) for store in stores]
        _write(locate(out), chunks, sum(len(store.catalogue.ids) for store in stores), run)

    return _parts(out).join(PartSet(run, shard.count), join, lambda: _run_of(out))


def _parts(out: Location) -> Parts:
    return Parts(locate(out).parent, locate(out).stem)


def _run_of(path: Location) -> str:
    """The extraction that wrote the file; empty if something else did."""
    return str(read_arrays(path, ["run"]).get("run", ""))


def _write(target: Location, chunks: Iterable[Chunk], capacity: int, run: str) -> None:
    """Uncompressed, so that the file can be mapped."""
    described: list[tuple[Catalogue, Tags]] = []
    with atomic_path(target) as path, tempfile.TemporaryFile(dir=path.parent) as huffman:
        with _lengths_member(path, capacity) as member:
            for chunk in chunks:
                member.write(np.ascontiguousarray(chunk.features.lengths, np.uint8).data)
                huffman.write(np.ascontiguousarray(chunk.features.huffman, "<i4").data)
                described.append((chunk.catalogue, chunk.tags))
        catalogue, tags = records.join(target, described)
        if (count := len(catalogue.ids)) < capacity:
            # An array's shape precedes its bytes, so a file in which rows were passed over is written again.
            with tempfile.TemporaryFile(dir=path.parent) as lengths:
                with zipfile.ZipFile(path) as archive, archive.open("lengths.npy") as member:
                    read_header(member, 2**63)
                    shutil.copyfileobj(member, lengths, 1 << 20)
                lengths.seek(0)
                with _lengths_member(path, count) as member:
                    shutil.copyfileobj(lengths, member, 1 << 20)
        huffman.seek(0)
        with zipfile.ZipFile(path, "a") as archive:
            with open_member(archive, "huffman", (count, HUFFMAN), "<i4") as member:
                shutil.copyfileobj(huffman, member)
            write_arrays(archive, {**records.to_arrays(catalogue, tags), "run": np.array(run)})


@contextmanager
def _lengths_member(path: Path, rows: int) -> Iterator[IO[bytes]]:
    """Starts the file anew."""
    shape = rows, BLOCKS, LENGTHS
    with zipfile.ZipFile(path, "w") as archive, open_member(archive, "lengths", shape, "|u1") as member:
        yield member
