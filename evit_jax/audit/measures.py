"""The paper's measures of a cipher image. Pictures are uint8 arrays of one shape."""

import io

import numpy as np
from PIL import Image

# A mid-grey picture has no VLIs, so its cipher image equals it.
_MAX_PSNR = 100


def pixels(jpeg: bytes, mode: str) -> np.ndarray:
    """Decodes to `RGB`, or to the `YCbCr` that the file holds."""
    image = Image.open(io.BytesIO(jpeg))
    image.draft(mode, None)
    return np.asarray(image)


def psnr(first: np.ndarray, second: np.ndarray) -> float:
    """Peak signal-to-noise ratio in decibels, over all channels."""
    error = float(np.square(first.astype(np.float32) - second).mean())
    return min(float(10 * np.log10(255**2 / error)), _MAX_PSNR) if error else _MAX_PSNR


def npcr(first: np.ndarray, second: np.ndarray) -> float:
    """Equation 19: the percentage of values that differ."""
    return 100 * np.count_nonzero(first != second) / first.size


def uaci(first: np.ndarray, second: np.ndarray) -> float:
    """Equation 20: the mean difference, as a percentage of 255."""
    return 100 * float(np.abs(first.astype(np.int16) - second).mean()) / 255


def colour_histograms(picture: np.ndarray) -> np.ndarray:
    """The share of pixels at each of 256 values, for each of three channels."""
    return np.reshape(Image.fromarray(picture).histogram(), (3, 256)) / picture[..., 0].size


def histogram_overlap(first: np.ndarray, second: np.ndarray) -> float:
    """The area that two pictures' colour histograms share, from 0 to 1."""
    return float(np.minimum(colour_histograms(first), colour_histograms(second)).sum(axis=1).mean())
