"""Which number goes in which slot."""

from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Float, Int

from evit_jax.shield.geometry import Geometry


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
