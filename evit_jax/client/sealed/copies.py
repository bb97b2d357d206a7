"""Tells a copy from a photo that is merely alike, by a tiny grey sketch of each.

A pretrained model sees a grey, turned or screenshot copy as only one of many like photos. Their sketches
have the same edges, and that lifts the copy's score above the others'.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image
from tqdm import tqdm

SIDE = 16
# A sure copy scores this much if its cosine is 0.5. Other photos of one subject seldom do.
THRESHOLD = 0.985
Sketch = UInt8[np.ndarray, "16 16"]
Box = tuple[float, float, float, float]

# Two sketches whose edges correlate by the first may be of one photo, and by the second surely are.
_MAYBE, _SURELY = 0.85, 0.97
# What is left of a sure copy's distance from a cosine of 1. It keeps the model's order among copies.
_LEFT = 0.03
# Left out on each side, where scans have borders and a frame is found only roughly.
_MARGIN = 0.04
_GROUNDS, _FRAMES, _LEAST_SHARE = 3, 3, 0.02
_TILE, _SKETCHED = 2048, 6


def sketch_of(picture: Image.Image, box: Box | None = None) -> Sketch:
    left, top, right, bottom = box or (0, 0, *picture.size)
    across, down = _MARGIN * (right - left), _MARGIN * (bottom - top)
    inner = left + across, top + down, right - across, bottom - down
    return np.asarray(picture.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR, inner))


def _frames(picture: Image.Image) -> Iterator[Box]:
    """Where a photo may lie in a screenshot: the large patches that stand out from its plain grounds."""
    from scipy import ndimage

    small = picture.convert("L")
    small.thumbnail((640, 640))
    grey, scale = np.asarray(small).astype(np.int16), picture.width / small.width
    counts = np.bincount(grey.ravel(), minlength=256)
    for ground in np.argsort(-counts)[:_GROUNDS]:
        if counts[ground] < _LEAST_SHARE * grey.size:
            return
        # Opening rubs out text and thin lines, which would join the photo to what is around it.
        patches, _ = ndimage.label(ndimage.grey_opening(np.abs(grey - ground) > 4, size=(5, 5)))
        sizes, places = np.bincount(patches.ravel())[1:], ndimage.find_objects(patches)
        for patch in np.argsort(-sizes)[:_FRAMES]:
            rows, columns = places[patch]
            if sizes[patch] >= _LEAST_SHARE * grey.size:
                bottom = min(rows.stop * scale, picture.height)
                yield columns.start * scale, rows.start * scale, columns.stop * scale, bottom


def query_sketches(picture: Image.Image) -> UInt8[np.ndarray, "n 16 16"]:
    """The sketch of a picture, and of each photo that it may frame."""
    return np.stack([sketch_of(picture, box) for box in (None, *_frames(picture))])


def turned(sketches: UInt8[np.ndarray, "n 16 16"]) -> UInt8[np.ndarray, "8 n 16 16"]:
    """In every quarter turn, mirrored and not."""
    sides = sketches, sketches[..., ::-1]
    return np.stack([np.rot90(side, turns, (-2, -1)) for side in sides for turns in range(4)])


def edges(sketches: UInt8[np.ndarray, "*n 16 16"]) -> Float[np.ndarray, "*n 480"]:
    """Unit vectors whose product is a correlation. They shrink for a sketch too plain to tell anything."""
    levels, shape = sketches.astype(np.float32), (*sketches.shape[:-2], SIDE * (SIDE - 1))
    steps = np.concatenate([np.diff(levels, axis=axis).reshape(shape) for axis in (-2, -1)], axis=-1)
    # The root keeps one strong edge, such as a horizon, from deciding alone.
    steps = steps / np.sqrt(np.abs(steps) + 2)
    return steps / np.maximum(np.linalg.norm(steps, axis=-1, keepdims=True), 8)


def lifted(cosines: Float[np.ndarray, " n"], likeness: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Scores, given how the pairs' edges correlate. They are the cosines themselves, but for copies."""
    return cosines + (1 - cosines) * np.interp(likeness, [_MAYBE, _SURELY], [0, 1 - _LEFT])


def _scores(vectors: np.ndarray, sketches: np.ndarray, these: slice, those: slice) -> np.ndarray:
    """The cosines of a tile of pairs, with the copies among each row's best few lifted."""
    scores = vectors[these] @ vectors[those].T
    count, rows = min(_SKETCHED, scores.shape[1]), np.arange(len(scores))
    mine, theirs = edges(turned(sketches[these])), edges(sketches[those])
    for columns in np.argpartition(scores, -count, axis=1)[:, -count:].T:
        likeness = np.einsum("tne,ne->tn", mine, theirs[columns]).max(axis=0)
        scores[rows, columns] = lifted(scores[rows, columns], likeness)
    return scores


def groups_of_copies(
    vectors: Float[np.ndarray, "n dim"], sketches: UInt8[np.ndarray, "n 16 16"], threshold: float
) -> list[list[int]]:
    """The rows that scores of `threshold` or more link together. Every pair is compared, in flat memory."""
    from scipy.sparse import coo_array, csgraph

    groups = np.arange(count := len(vectors))
    tiles = [(top, left) for top in range(0, count, _TILE) for left in range(top, count, _TILE)]
    for top, left in tqdm(tiles, "comparing", disable=None, leave=False, delay=1):
        scores = _scores(vectors, sketches, slice(top, top + _TILE), slice(left, left + _TILE))
        # Rounding can leave equal vectors just short of 1.
        first, second = np.nonzero(scores >= threshold - 1e-5)
        if len(first):
            ends = groups[top + first], groups[left + second]
            links = coo_array((np.ones(len(first), bool), ends), (count, count))
            groups = csgraph.connected_components(links, directed=False)[1][groups]
    members: dict[int, list[int]] = {}
    for row in np.flatnonzero(np.bincount(groups)[groups] > 1):
        members.setdefault(groups[row], []).append(int(row))
    return list(members.values())
