"""The parts that `embed --shard` leaves beside its output, and their joining."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from etils import epath

from evit_base.atomic import replace_file
from evit_base.locations import borrowed, locate, names_in
from evit_jax.evaluation.files import ROW_GROUP_ROWS, Batch, check_embeddings_output, write_batches
from input_pipeline.archives import drop_pages, read_arrays
from input_pipeline.shards import PartSet, Shard, find_parts, missing_shards, part_name


def write_part(out: str | Path, run: str, shard: Shard, batches: Iterator[Batch]) -> int:
    """Writes one shard's embeddings, and counts them. A shard without any leaves an empty file."""
    check_embeddings_output(out)
    part = _part(out, run, shard)
    if (first := next(batches, None)) is None:
        replace_file(part, b"")
        return 0
    return write_batches(part, itertools.chain([first], batches))


def join_parts(out: str | Path, parts: PartSet, metadata: Mapping[str, Any]) -> str:
    """Once all parts are there, makes `out` of them and deletes them. Until then, names those missing."""
    folder, name = locate(out).parent, locate(out).name

    def present() -> set[int]:
        return find_parts(names_in(folder), name).get(parts, set())

    # If none is there, not even ours, another shard ended at the same moment and has joined them.
    if len(found := present()) < parts.shard_count:
        return missing_shards(found, parts.shard_count) if found else ""
    try:
        write_batches(
            out, itertools.chain(*(_read(_part(out, parts.run, s)) for s in parts.shards)), metadata
        )
    except FileNotFoundError:
        if len(present()) == parts.shard_count:
            raise
    for others, indexes in find_parts(names_in(folder), name).items():
        for index in indexes:
            _part(out, others.run, Shard(index, others.shard_count)).unlink(missing_ok=True)
    return ""


def _part(out: str | Path, run: str, shard: Shard) -> epath.Path:
    return locate(out).parent / part_name(locate(out).name, run, shard)


def _read(part: epath.Path) -> Iterator[Batch]:
    if not part.stat().length:
        return
    with borrowed(part) as local:
        arrays = read_arrays(local, (), mapped=("ids", "embeddings"))
    for start in range(0, len(arrays["ids"]), ROW_GROUP_ROWS):
        rows = slice(start, start + ROW_GROUP_ROWS)
        yield arrays["ids"][rows], arrays["embeddings"][rows]
        drop_pages(arrays["embeddings"])
