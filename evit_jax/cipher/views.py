"""The random change that turns a photo into one of its training views."""

import io

import numpy as np
from PIL import Image, ImageEnhance

_FILTERS = (
    Image.Resampling.BILINEAR,
    Image.Resampling.BICUBIC,
    Image.Resampling.LANCZOS,
    Image.Resampling.HAMMING,
    Image.Resampling.BOX,
)


def make_view(image: Image.Image, draws: np.random.Generator, number: int) -> Image.Image:
    """Crops, flips, rescales, recolours and sometimes compresses an RGB picture.

    The result depends on the arguments alone. `number` counts a photo's views from 0; the even ones
    are mirrored, so that a few views already cover both directions.
    """
    width, height = image.size * draws.uniform(0.7, 1.0, 2)
    left, top = draws.uniform(0, image.width - width), draws.uniform(0, image.height - height)
    scale = draws.uniform(160, 384) / max(width, height)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    view = image.resize(
        size, _FILTERS[draws.integers(len(_FILTERS))], (left, top, left + width, top + height)
    )
    if number % 2 == 0:
        view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        view = enhancer(view).enhance(draws.uniform(0.85, 1.15))
    if draws.random() < 0.5:
        buffer = io.BytesIO()
        view.save(buffer, "JPEG", quality=int(draws.integers(50, 96)))
        view = Image.open(buffer).convert("RGB")
    return view
