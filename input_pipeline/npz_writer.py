"""Writes an `.npz` of features chunk by chunk, whole or as one shard of several."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from etils import epath

from evit_base.atomic import published
from evit_base.errors import DataError, EvitError
from evit_base.guard import check_output, start_of
from evit_base.locations import Location, locate, names_in
from input_pipeline import catalogues
from input_pipeline.archives import array_names, open_member, read_arrays, write_arrays
from input_pipeline.npz_store import ArrayStore, read_npz
from input_pipeline.parts import Chunk, PartSet, find_parts, part_name
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Catalogue, Tags
from input_pipeline.shards import Shard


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
    parts = PartSet(run, shard.count)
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
    catalogues.common_tags(out, [chunk.tags for chunk in _whole(stores)])
    _write_chunks(out, _whole(stores), sum(len(store.catalogue.ids) for store in stores), parts.run)


def _whole(stores: Sequence[ArrayStore]) -> Iterator[Chunk]:
    return (
        Chunk(store.catalogue, store.features, store.tags) for store in stores if len(store.catalogue.ids)
    )


def _write_chunks(target: Location, chunks: Iterable[Chunk], capacity: int, run: str) -> None:
    described: list[tuple[Catalogue, Tags]] = []
    with published(target) as path, tempfile.TemporaryFile(dir=path.parent) as huffman:

        def add_rest(archive: zipfile.ZipFile) -> None:
            huffman.seek(0)
            with open_member(archive, "huffman", (count, HUFFMAN), "<i4") as member:
                shutil.copyfileobj(huffman, member)
            write_arrays(archive, {**catalogues.to_arrays(catalogue, tags), "run": np.array(run)})

        with zipfile.ZipFile(path, "w") as archive:
            with open_member(archive, "lengths", (capacity, BLOCKS, LENGTHS), "|u1") as member:
                for chunk in chunks:
                    member.write(np.ascontiguousarray(chunk.features.lengths, np.uint8).data)
                    huffman.write(np.ascontiguousarray(chunk.features.huffman, "<i4").data)
                    described.append((chunk.catalogue, chunk.tags))
            catalogue, tags = catalogues.join(target, described)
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
