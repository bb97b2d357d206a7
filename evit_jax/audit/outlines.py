"""Pictures that anyone can draw from a cipher file's code lengths."""

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from evit_jax.jpeg.header import LANDSCAPE, PORTRAIT

_PLAIN_DETAIL, _FLAT_SHARE = np.log1p(1.5), 0.25


def grid_shape(portrait: bool) -> tuple[int, int]:
    """The rows and columns of blocks."""
    width, height = PORTRAIT if portrait else LANDSCAPE
    return height // 8, width // 8


def outline(lengths: UInt8[np.ndarray, "blocks 128"], portrait: bool) -> Float[np.ndarray, "rows columns"]:
    """The sum of each block's AC lengths of luma, in the order given."""
    return lengths[:, 1:64].sum(axis=1, dtype=np.float32).reshape(grid_shape(portrait))


def detail(picture: Image.Image) -> Float[np.ndarray, "rows columns"]:
    """What an outline is compared with: the log of the contrast inside each block of the plain picture."""
    blocks = np.asarray(picture.convert("L"), np.float32).reshape(picture.height // 8, 8, -1, 8)
    return np.log1p(blocks.std(axis=(1, 3)))


def is_flat(details: np.ndarray) -> bool:
    """Whether much of a picture is of one plain colour or another, as in a screenshot or a document."""
    return bool(np.mean(details < _PLAIN_DETAIL) >= _FLAT_SHARE)


def likeness(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation of two maps: 1 for the same shapes, and about 0 for unrelated ones or a flat one."""
    first, second = (values.ravel() - values.mean(dtype=np.float64) for values in (first, second))
    scale = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / scale) if scale > 1e-6 else 0.0


def best_mirror(drawn: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """`drawn`, mirrored whichever way is most like `truth`. A mirrored outline gives away just as much."""
    return max((drawn, drawn[::-1], drawn[:, ::-1], drawn[::-1, ::-1]), key=lambda one: likeness(one, truth))
