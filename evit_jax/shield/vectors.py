"""Embeddings: checked, brought to unit length, and laid out in the slots of ciphertexts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from evit_jax.errors import EvitError
from evit_jax.evaluation.files import read_embeddings
from evit_jax.shield.files import MAX_DIM, Geometry

MAX_ID_LENGTH = 512
ORIGIN_PARTS = ("model", "projection", "hash")


class Photos(NamedTuple):
    """What a sealed index knows of its vectors' photos.

    Attributes:
        model: What `load_pretrained` takes.
        revision: The SHA-256 of its weights.
        place: The index's URL or real path.
        folders: Where its cipher files were, as its manifest says.
        files: Each photo's path and its cipher file's version, by id.
    """

    model: str
    revision: str
    reads_words: bool
    place: str
    folders: list[str]
    files: dict[str, list[str]]


class Vectors(NamedTuple):
    """`metadata` is what the file's writer noted, and `name` is what messages call the embeddings.

    Those of a sealed index have `photos`.
    """

    ids: list[str]
    unit: Float[np.ndarray, "n dim"]
    metadata: Mapping[str, Any]
    name: str
    photos: Photos | None = None

    @property
    def dim(self) -> int:
        return self.unit.shape[1]

    @property
    def origin(self) -> dict[str, str]:
        """The fingerprints, where known, of what made them. Scores across two origins mean nothing."""
        return {part: str(self.metadata[part]) for part in ORIGIN_PARTS if self.metadata.get(part)}

    def check_distinct(self) -> None:
        repeated, times = Counter(self.ids).most_common(1)[0]
        if times > 1:
            raise EvitError(f"{self.name} has the id {repeated!r} {times} times: give each row its own id")


def load_vectors(source: str | Path | Vectors) -> Vectors:
    """Reads a file as `read_embeddings` does, and checks it as `as_vectors` does."""
    if isinstance(source, Vectors):
        return source
    ids, embeddings, metadata = read_embeddings(source)
    return as_vectors(embeddings, ids.tolist(), metadata, str(source))


def as_vectors(
    embeddings: Float[np.ndarray, "n dim"],
    ids: Sequence[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    name: str = "the embeddings",
) -> Vectors:
    """Normalises the rows, and refuses any that has no direction. Without `ids`, rows are numbered from 0."""
    if embeddings.ndim != 2 or not embeddings.size:
        raise EvitError(f"{name} has the shape {embeddings.shape}: give at least one row of numbers")
    if embeddings.shape[1] > MAX_DIM:
        raise EvitError(
            f"{name} has {embeddings.shape[1]} dimensions, and the limit is {MAX_DIM}: reduce them"
        )
    ids = list(map(str, range(len(embeddings)) if ids is None else ids))
    if len(ids) != len(embeddings):
        raise EvitError(f"{name} has {len(ids)} ids for {len(embeddings)} rows: give one id a row")
    if len(longest := max(ids, key=len)) > MAX_ID_LENGTH:
        raise EvitError(f"{name}: the id {longest[:40]!r}... is over {MAX_ID_LENGTH} characters: shorten it")
    peaks = np.abs(embeddings).max(axis=1)
    for fault, bad in (("non-finite (NaN or infinite)", ~np.isfinite(peaks)), ("zero", peaks == 0)):
        if bad.any():
            raise EvitError(f"{name} has a {fault} vector at {name_rows(ids, bad)}: remove or embed it again")
    # Squares of very large or very small float32 numbers would leave the range.
    scaled = (embeddings / peaks[:, None]).astype(np.float32, copy=False)
    return Vectors(ids, normalise(scaled), metadata or {}, name)


def name_rows(ids: Sequence[str], chosen: np.ndarray) -> str:
    """The first row of a mask, and how many others there are, for a message."""
    rows = np.flatnonzero(chosen)
    more = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
    return f"id {ids[rows[0]]!r} (row {rows[0]}){more}"


def normalise(vectors: Float[np.ndarray, "n dim"]) -> Float[np.ndarray, "n dim"]:
    norms = np.sqrt(np.einsum("nd,nd->n", vectors, vectors))
    return vectors / np.maximum(norms, np.finfo(vectors.dtype).tiny)[:, None]


def tile_query(vector: Float[np.ndarray, " length"], slots: int) -> Float[np.ndarray, " slots"]:
    """Slot i holds number i mod width, so a rotation by j puts number i + j there."""
    width = Geometry(slots, len(vector), 1).width
    return np.tile(np.pad(vector, (0, width - len(vector))), slots // width)


def pack_block(
    vectors: Float[np.ndarray, "items length"], slots: int
) -> Iterator[Float[np.ndarray, " slots"]]:
    """Yields a block's diagonals, in the order in which the host needs them."""
    geometry = Geometry(slots, vectors.shape[1], len(vectors))
    padded = _blank(geometry)
    padded[: geometry.items, : geometry.length] = vectors
    for places in _places(geometry):
        yield padded[places]


def unpack_block(diagonals: Iterable[list[float]], geometry: Geometry) -> Float[np.ndarray, "items length"]:
    """Undoes `pack_block`."""
    padded = _blank(geometry)
    for places, diagonal in zip(_places(geometry), diagonals, strict=True):
        padded[places] = diagonal
    return padded[: geometry.items, : geometry.length]


def item_parts(slots: list[float], geometry: Geometry) -> Float[np.ndarray, "parts items"]:
    """Sorts the slots of a result by item. An item's parts sum to its dot product."""
    runs = np.reshape(slots, (-1, geometry.width // geometry.diagonals, geometry.diagonals))
    return runs.transpose(1, 0, 2).reshape(runs.shape[1], -1)[:, : geometry.items]


def _blank(geometry: Geometry) -> Float[np.ndarray, "capacity width"]:
    return np.zeros((geometry.slots // geometry.width * geometry.diagonals, geometry.width))


def _places(geometry: Geometry) -> Iterator[tuple[Int[np.ndarray, " slots"], Int[np.ndarray, " slots"]]]:
    """The item and the number that each slot holds, for one diagonal after another.

    The host rotates the query by baby steps and its running sum by giant steps, the farthest first. Each
    diagonal is stored rotated back by the giant steps that it will still take.
    """
    slot = np.arange(geometry.slots)
    item = slot // geometry.width * geometry.diagonals + slot % geometry.diagonals
    for giant in reversed(range(geometry.giant_steps)):
        rotated = np.roll(item, giant * geometry.baby_steps)
        for baby in range(geometry.baby_steps):
            yield rotated, (slot + baby) % geometry.width
