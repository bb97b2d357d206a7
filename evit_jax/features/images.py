"""Features of plain pictures in memory. The cipher keeps code lengths, so nothing is encrypted."""

from pathlib import Path

import numpy as np
from PIL import Image

from evit_base.errors import EvitError
from evit_jax.jpeg.header import is_cipher, read_header, refuse_sealed
from evit_jax.jpeg.rendition import check_file_size, decode, render, upright
from evit_jax.jpeg.walker import Scan
from input_pipeline.records import Features

Picture = Image.Image | np.ndarray | bytes | str | Path


def picture_features(picture: Picture, quality: int) -> Features:
    """A batch of one: what `evit extract` would read from its cipher file, up to the order of the blocks."""
    lengths, huffman, _ = Scan.unstuff(render(_pixels(picture), quality).scan).measure()
    return Features(lengths[None], huffman[None])


def _pixels(picture: Picture) -> Image.Image:
    if isinstance(picture, str | Path):
        check_file_size(Path(picture).stat().st_size)
        picture = Path(picture).read_bytes()
    if isinstance(picture, bytes):
        if is_cipher(picture):
            refuse_sealed(read_header(picture))
        return decode(picture)
    if isinstance(picture, Image.Image):
        return upright(picture)
    array = np.asarray(picture)
    if (
        array.dtype != np.uint8
        or array.ndim < 2
        or array.shape[2:] not in ((), (1,), (3,), (4,))
        or not array.size
    ):
        raise EvitError(
            f"an array of {array.dtype} {list(array.shape)} is no picture: give uint8 [height, width], "
            "or [height, width, 3 or 4]"
        )
    return upright(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))
