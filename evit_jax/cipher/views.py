"""The random change that turns a photo into one of its training views."""

import io

import numpy as np
from PIL import Image, ImageEnhance

_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


def make_view(image: Image.Image, draws: np.random.Generator, number: int) -> Image.Image:
    """Crops, rescales and mostly compresses an RGB picture, as happens to a photo that is passed around.

    The result depends on the arguments alone. `number` counts a photo's views from 0: the odd ones are
    mirrored, and every third is recoloured, so that a few views already cover each change.
    """
    width, height = image.size * draws.uniform(0.8, 1.0, 2)
    left, top = draws.uniform(0, image.width - width), draws.uniform(0, image.height - height)
    scale = draws.uniform(0.6, 1.5) * min(1, 512 / max(image.size))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    view = image.resize(
        size, _FILTERS[draws.integers(len(_FILTERS))], (left, top, left + width, top + height)
    )
    if number % 2 == 1:
        view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if number % 3 == 2:
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            view = enhancer(view).enhance(draws.uniform(0.9, 1.1))
    if draws.random() < 0.8:
        buffer = io.BytesIO()
        view.save(buffer, "JPEG", quality=int(draws.integers(55, 96)))
        view = Image.open(buffer).convert("RGB")
    return view
