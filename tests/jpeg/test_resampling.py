import numpy as np
import pytest
from PIL import Image

from evit_jax.jpeg import rendition, resampling

EDGES = [
    (192, 128),
    (128, 192),
    (187, 126),
    (192, 77),
    (16, 1023),
    (1023, 16),
    (1, 1),
    (1, 190),
    (5, 900),
    (1600, 20),
]


@pytest.mark.parametrize("count", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_the_pixels_are_pillows(count):
    draws = np.random.default_rng(count)
    for width, height in [*EDGES, *draws.integers(1, (1024, 400), (count, 2)).tolist()]:
        # Noise that is often black or white overshoots both ways, and so is clipped.
        image = Image.fromarray(
            draws.integers(-128, 384, (height, width, 3), np.int16).clip(0, 255).astype(np.uint8)
        )
        assert resampling.resize(image).convert("RGB").tobytes() == rendition.resize(image).tobytes(), (
            image.size
        )
