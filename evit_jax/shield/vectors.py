"""Embeddings as the shield takes them: checked, normalised, projected, and packed into ciphertexts' slots."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from jaxtyping import Float, Int

from evit_base.errors import EvitError
from evit_base.outputs import PRIVATE, atomic_file
from evit_jax.evaluation.files import read_embeddings
from evit_jax.shield.files import MAX_DIM, BlockLayout

logger = logging.getLogger(__name__)

MAX_ID_LENGTH = 512
ORIGIN_PARTS = ("model", "projection", "hash")

PROJECTION_VERSION = 1
METADATA_KEY = "evit_projection"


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


@dataclass(frozen=True)
class Projection:
    """A linear map to smaller embeddings: (unit vector - `mean`) @ `weights`.

    Each prefix of its output is an embedding too. `origin` is that of the embeddings that it was fitted on.
    """

    mean: Float[np.ndarray, " wide"]
    weights: Float[np.ndarray, "wide dim"]
    origin: dict[str, str]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.mean.tobytes() + self.weights.tobytes()).hexdigest()[:16]

    def apply(self, vectors: Vectors, dim: int | None = None) -> Vectors:
        """Unit vectors of the first `dim` outputs, by default all of them."""
        wide, most = self.weights.shape
        if vectors.dim != wide:
            raise EvitError(
                f"{vectors.name} has {vectors.dim} dimensions and the projection takes {wide}: "
                "use a projection fitted on embeddings like these"
            )
        if dim is not None and not 1 <= dim <= most:
            raise EvitError(
                f"the projection gives at most {most} dimensions, not {dim}: choose from 1 to {most}"
            )
        if any(vectors.origin.get(part, value) != value for part, value in self.origin.items()):
            raise EvitError(f"{vectors.name} is from another model than the projection: fit a new one on it")
        metadata = vectors.origin | {"projection": self.fingerprint}
        # The rows stay as they are, and so does which of them the model was trained on.
        metadata |= {name: value for name, value in vectors.metadata.items() if name == "trained_on"}
        return as_vectors(
            (vectors.unit - self.mean) @ self.weights[:, :dim], vectors.ids, metadata, vectors.name
        )

    def save(self, path: str | Path) -> None:
        """Only its owner may read the file: a projection shows what the embeddings were mostly of."""
        note = json.dumps(
            {"version": PROJECTION_VERSION, "origin": self.origin, "fingerprint": self.fingerprint}
        )
        arrays = {"mean": self.mean, "weights": np.ascontiguousarray(self.weights)}
        with atomic_file(Path(path), mode=PRIVATE) as file:
            file.write(safetensors.numpy.save(arrays, {METADATA_KEY: note}))


def check_dim(vectors: Vectors, dim: int) -> None:
    if not 1 <= dim <= vectors.dim:
        raise EvitError(
            f"{vectors.name} has {vectors.dim} dimensions, so it cannot give {dim}: "
            f"choose from 1 to {vectors.dim}"
        )


def principal_projection(vectors: Vectors, dim: int) -> Projection:
    """Keeps the `dim` directions in which the vectors are longest, and needs no labels.

    It neither centres nor whitens. Words lie in another cone than photos, so words less the photos' mean
    would all point away from that mean, and find much the same photos.
    """
    check_dim(vectors, dim)
    if len(vectors.ids) < 2 * dim:
        logger.warning(
            "warning: %d dimensions are fitted on only %d rows, so they will suit later additions badly",
            *(dim, len(vectors.ids)),
        )
    energies, directions = np.linalg.eigh((vectors.unit.T @ vectors.unit).astype(np.float64))
    kept = 100 * energies[-dim:].sum() / energies.sum()
    logger.info("%d of %d dimensions keep %.1f%% of the squared length", dim, vectors.dim, kept)
    weights = np.ascontiguousarray(directions[:, ::-1][:, :dim], np.float32)
    return Projection(np.zeros(vectors.dim, np.float32), weights, vectors.origin)


def load_projection(path: str | Path) -> Projection:
    Path(path).open("rb").close()
    damaged = EvitError(
        f"{path} is cut, damaged or not a projection: make it again with evit shield compress"
    )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            note = json.loads(file.metadata()[METADATA_KEY])
            if note["version"] > PROJECTION_VERSION:
                raise EvitError(
                    f"{path} has projection format {note['version']}, newer than {PROJECTION_VERSION}: "
                    "upgrade evit-jax"
                )
            projection = Projection(file.get_tensor("mean"), file.get_tensor("weights"), note["origin"])
            intact = note["fingerprint"] == projection.fingerprint
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise damaged from error
    if not intact:
        raise damaged
    return projection


def tile_query(vector: Float[np.ndarray, " length"], slots: int) -> Float[np.ndarray, " slots"]:
    """Slot i holds number i mod width, so a rotation by j puts number i + j there."""
    width = BlockLayout(slots, len(vector), 1).width
    return np.tile(np.pad(vector, (0, width - len(vector))), slots // width)


def pack_block(
    vectors: Float[np.ndarray, "items length"], slots: int
) -> Iterator[Float[np.ndarray, " slots"]]:
    """Yields a block's diagonals, in the order in which the host needs them."""
    layout = BlockLayout(slots, vectors.shape[1], len(vectors))
    padded = _blank(layout)
    padded[: layout.items, : layout.length] = vectors
    for places in _places(layout):
        yield padded[places]


def unpack_block(diagonals: Iterable[list[float]], layout: BlockLayout) -> Float[np.ndarray, "items length"]:
    """Undoes `pack_block`."""
    padded = _blank(layout)
    for places, diagonal in zip(_places(layout), diagonals, strict=True):
        padded[places] = diagonal
    return padded[: layout.items, : layout.length]


def item_parts(slots: list[float], layout: BlockLayout) -> Float[np.ndarray, "parts items"]:
    """Sorts the slots of a result by item. An item's parts sum to its dot product."""
    runs = np.reshape(slots, (-1, layout.width // layout.diagonals, layout.diagonals))
    return runs.transpose(1, 0, 2).reshape(runs.shape[1], -1)[:, : layout.items]


def _blank(layout: BlockLayout) -> Float[np.ndarray, "capacity width"]:
    return np.zeros((layout.slots // layout.width * layout.diagonals, layout.width))


def _places(layout: BlockLayout) -> Iterator[tuple[Int[np.ndarray, " slots"], Int[np.ndarray, " slots"]]]:
    """The item and the number that each slot holds, for one diagonal after another.

    The host rotates the query by baby steps and its running sum by giant steps, the farthest first. Each
    diagonal is stored rotated back by the giant steps that it will still take.
    """
    slot = np.arange(layout.slots)
    item = slot // layout.width * layout.diagonals + slot % layout.diagonals
    for giant in reversed(range(layout.giant_steps)):
        rotated = np.roll(item, giant * layout.baby_steps)
        for baby in range(layout.baby_steps):
            yield rotated, (slot + baby) % layout.width
