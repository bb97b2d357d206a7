"""Pillow's bicubic resize, to the bit, in loops that the compiler turns into vector instructions.

Pillow works on one sample at a time, which for a small photo takes longer than decoding it.
"""

import sys
from functools import lru_cache

import numpy as np
from numba import njit
from PIL import Image

from evit_jax.jpeg import rendition
from evit_jax.jpeg.kernel_cache import load_lightly

_FRACTION_BITS = 22
# From this length on, Pillow may first shrink a side by a whole factor.
_LONG_SIDE = 1024


@lru_cache(256)
def _taps(length: int, new_length: int) -> tuple[np.ndarray, np.ndarray]:
    """For each new row, the first old one that it draws on, and the fixed-point weights from there on."""
    scale = length / new_length
    stretch = max(scale, 1.0)
    centres = (np.arange(new_length)[:, None] + 0.5) * scale
    first = np.maximum((centres - 2 * stretch + 0.5).astype(int), 0)
    end = np.minimum((centres + 2 * stretch + 0.5).astype(int), length)
    rows = first + np.arange((end - first).max())
    x = np.abs((rows - centres + 0.5) * (1 / stretch))
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
    weights *= (x < 2) & (rows < end)
    # A running sum adds in Pillow's order, and so rounds as it does.
    weights /= weights.cumsum(axis=1)[:, -1:]
    return first.ravel(), (weights * (1 << _FRACTION_BITS) + np.copysign(0.5, weights)).astype(np.int32)


@njit(cache=True, nogil=True)
def _turned_and_resampled(pixels: np.ndarray, first: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """From uint32 [height, width] to [new width, height]: whole rows are what can be added quickly."""
    height, width = pixels.shape
    turned = np.empty((width, height), np.uint32)
    for x in range(width):
        for y in range(height):
            turned[x, y] = pixels[y, x]
    rows, sums = turned.view(np.uint8), np.empty(4 * height, np.int32)
    resampled = np.empty((len(first), 4 * height), np.uint8)
    for new in range(len(first)):
        sums[:] = 1 << (_FRACTION_BITS - 1)
        for tap in range(min(weights.shape[1], width - first[new])):
            row, weight = rows[first[new] + tap], weights[new, tap]
            for at in range(len(sums)):
                sums[at] += row[at] * weight
        row = resampled[new]
        for at in range(len(sums)):
            row[at] = min(max(sums[at] >> _FRACTION_BITS, 0), 255)
    return resampled.view(np.uint32)


load_lightly(sys.modules[__name__])


def resize(image: Image.Image) -> Image.Image:
    """The same pixels as `rendition.resize` gives an RGB picture, though perhaps padded, as RGBX."""
    size = rendition.rendition_size(image)
    # Where the height shrinks most, which side comes first depends on Pillow's version.
    shrinks_in_height = image.height - size[1] > max(image.width - size[0], 0)
    if shrinks_in_height or max(image.size) >= _LONG_SIDE:
        return rendition.resize(image)
    pixels = np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint32).reshape(image.height, -1)
    for length, new_length in zip(image.size, size, strict=True):
        pixels = _turned_and_resampled(pixels, *_taps(length, new_length))
    return Image.frombuffer("RGBX", size, pixels, "raw", "RGBX", 0, 1)
