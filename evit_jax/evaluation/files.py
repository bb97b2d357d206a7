"""Embedding files: `.npz`, Parquet, or `.npy` with a text file of ids beside it."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from evit_base.guard import check_output
from evit_base.locations import Location, bucket_path, locate, names_in, staged_folder
from evit_jax.errors import EvitError
from evit_jax.evaluation.formats import FORMAT_VERSION, METADATA_KEY, Rows, npy, npz, parquet
from evit_jax.evaluation.formats.npy import ids_path
from input_pipeline.archives import HEADER_ERRORS
from input_pipeline.shards import find_parts, refuse_incomplete
from input_pipeline.tables import as_text

__all__ = [
    "FORMAT_VERSION",
    "METADATA_KEY",
    "SUFFIXES",
    "Batch",
    "Embeddings",
    "check_embeddings_output",
    "file_format",
    "ids_path",
    "read_embeddings",
    "write_batches",
    "write_embeddings",
]

_FORMATS = {".npz": npz, ".npy": npy, ".parquet": parquet}
SUFFIXES = tuple(_FORMATS)
ROW_GROUP_ROWS = 4096

Batch = tuple[Sequence[str] | np.ndarray, np.ndarray]


class Embeddings(NamedTuple):
    """`ids` are strings, `embeddings` is float32 [images, dim], and `metadata` is what the writer noted."""

    ids: np.ndarray
    embeddings: np.ndarray
    metadata: dict[str, Any]


def file_format(path: Path) -> str:
    """The one of `SUFFIXES` that `path` ends in."""
    if path.suffix.lower() not in SUFFIXES:
        raise EvitError(f"{path}: an embeddings file's name must end in .npz, .npy or .parquet")
    return path.suffix.lower()


def check_embeddings_output(out: Location, inputs: Sequence[str | Path] = ()) -> None:
    """Refuses an output that cannot be written, or would replace anything but embeddings written here."""
    place = str(locate(out))
    path: Any = bucket_path(place) or Path(place)
    form = _FORMATS[file_format(path)]
    check_output(place, inputs, form.is_ours, "holds features or other data, not embeddings that evit wrote")
    if form is npy:
        # Ids bear no mark, so they are ours if the vectors beside them are.
        check_output(
            str(ids_path(path)),
            inputs,
            lambda _: path.exists() and npy.is_ours(path),
            f"was not written with {path.name}",
        )


def write_embeddings(
    path: str | Path,
    ids: Sequence[str] | np.ndarray,
    embeddings: np.ndarray,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes embeddings that are all in memory, in the format that the name's ending asks for."""
    write_batches(path, [(ids, embeddings)], metadata)


def write_batches(
    path: str | Path, batches: Iterable[Batch], metadata: Mapping[str, Any] | None = None
) -> int:
    """Writes `(ids, embeddings)` batches as they come, in flat memory, and returns the number of rows.

    The file appears only when all is written, and replaces only what `check_embeddings_output` allows.
    An `.npy` file has no room for `metadata`.
    """
    path, place = Path(path), locate(path)
    check_embeddings_output(place)
    form = _FORMATS[file_format(path)]
    remaining = (batch for batch in map(_plain_batch, batches) if batch[0])
    first = next(remaining, None)
    if first is None:
        raise EvitError(f"no image was embedded, so {place} is not written: give a file that can be read")
    note = json.dumps({**(metadata or {}), "version": FORMAT_VERSION})

    def all_rows() -> Iterator[Rows]:
        yield first
        yield from remaining
        if form is npy:
            npy.keep_unmarked(bucket_path(str(place)) or path)  # type: ignore[arg-type]

    rows = all_rows()
    with staged_folder(place.parent) as folder:
        return form.write(
            folder / path.name, _row_groups(rows) if form is parquet else rows, first[1].shape[1], note
        )


def read_embeddings(path: str | Path) -> Embeddings:
    """Reads a file of any of the three formats, whoever wrote it, and checks whatever checksums it has.

    An `.npy` with no ids beside it gets its row numbers as ids, and `numbered` in its metadata.
    """
    path = bucket_path(path) or Path(path)
    read = _FORMATS[file_format(path)].read
    if not path.exists():
        refuse_incomplete(path, find_parts(names_in(path.parent), path.name), "embed")
    try:
        ids, embeddings, note = read(path)
        metadata = dict(json.loads(note))
        version = int(metadata.get("version", FORMAT_VERSION))
        ids = as_text(ids)
    except EvitError:
        raise
    except (EOFError, *HEADER_ERRORS) as error:
        raise EvitError(
            f"{path} is cut, damaged, pickled or no {path.suffix} file: "
            "copy it again, or delete it and run evit embed"
        ) from error
    if version > FORMAT_VERSION:
        raise EvitError(
            f"{path} has embeddings format {version}, newer than {FORMAT_VERSION}: upgrade evit-jax"
        )
    if embeddings.ndim != 2 or embeddings.dtype.kind not in "fiu" or ids.shape != embeddings.shape[:1]:
        raise EvitError(
            f"{path} has ids of shape {ids.shape} and {embeddings.dtype} embeddings of shape "
            f"{embeddings.shape}: it needs one row of numbers for each id"
        )
    return Embeddings(ids, _single(embeddings), metadata)


def _single(embeddings: np.ndarray) -> np.ndarray:
    """To float32. A row that is too large or too small for that is scaled, and so keeps its direction."""
    if embeddings.dtype.kind == "f" and embeddings.itemsize > 4:
        peaks = np.maximum(embeddings.max(1, initial=0), -embeddings.min(1, initial=0))
        limits = np.finfo(np.float32)
        beyond = (peaks > limits.max) | (peaks < limits.tiny / limits.eps)
        if (beyond := beyond & np.isfinite(peaks) & (peaks > 0)).any():
            embeddings = embeddings / np.where(beyond, peaks, 1)[:, None]
    return embeddings.astype(np.float32, copy=False)


def _plain_batch(batch: Batch) -> Rows:
    ids, embeddings = [str(image) for image in batch[0]], np.ascontiguousarray(batch[1], "<f4")
    if embeddings.ndim != 2 or len(embeddings) != len(ids):
        raise EvitError(f"{len(ids)} ids need as many rows of embeddings, not shape {embeddings.shape}")
    return ids, embeddings


def _row_groups(batches: Iterable[Rows]) -> Iterator[Rows]:
    """Joins small batches: a Parquet writer keeps a record of every row group in memory."""
    ids: list[str] = []
    parts: list[np.ndarray] = []
    for more_ids, embeddings in batches:
        ids.extend(more_ids)
        parts.append(embeddings)
        if len(ids) >= ROW_GROUP_ROWS:
            yield ids, np.concatenate(parts)
            ids, parts = [], []
    if ids:
        yield ids, np.concatenate(parts)
