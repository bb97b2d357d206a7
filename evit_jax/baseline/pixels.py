"""Cipher pixels in place of features: the end-to-end input of the paper's Table 7."""

import io
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image
from tqdm import tqdm

from evit_base.text import printable_name
from evit_jax.baseline.stores import check_npz_target, write_store
from evit_jax.errors import EvitError
from evit_jax.features.plan import make_plan
from evit_jax.features.reading import log_sealed
from evit_jax.jpeg.header import SealedError, read_cipher_jpeg, read_scan
from input_pipeline.records import BLOCKS, HUFFMAN, Tags

logger = logging.getLogger(__name__)


def pixel_blocks(jpeg: bytes) -> UInt8[np.ndarray, "384 128"]:
    """What a viewer shows, block by block: 64 values of Y, then every other column of Cb and of Cr.

    That is the shape of a length sequence, which also keeps half of each chroma block.
    """
    read_scan(jpeg)
    with Image.open(io.BytesIO(jpeg)) as image:
        image.draft("YCbCr", None)
        pixels = np.asarray(image)
    blocks = pixels.reshape(len(pixels) // 8, 8, -1, 8, 3).transpose(4, 0, 2, 1, 3).reshape(3, BLOCKS, 64)
    return np.concatenate([blocks[0], blocks[1, :, ::2], blocks[2, :, ::2]], axis=1)


def extract_pixels(
    cipher: str | Path, out: str | Path, labels: str | Path | None = None, split_column: str | None = None
) -> tuple[int, int]:
    """Writes a features `.npz` whose `lengths` are `pixel_blocks`, and whose Huffman counts are zero.

    Returns how many photos were written, and how many files and folders could not be read. Sealed files are
    counted and passed over.
    """
    check_npz_target(out)
    plan, sealed, failed = make_plan(cipher, labels, split_column), 0, 0

    def fail(name: str, cause: object) -> None:
        nonlocal failed
        failed += 1
        logger.error("%s: %s", printable_name(name), cause)

    def images() -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        nonlocal sealed
        found = None
        for row, photo in enumerate(tqdm(plan.photos, disable=None)):
            try:
                found = pixel_blocks(read_cipher_jpeg(plan.files.path(photo)))
            except SealedError:
                sealed += 1
            except (EvitError, OSError) as error:
                fail(photo, getattr(error, "strerror", None) or error)
            else:
                yield row, found, np.zeros(HUFFMAN, np.int32)
        if found is None:
            raise EvitError(f"nothing in {cipher} could be read: give a folder that evit encrypt wrote")

    for failure in plan.files.failures():
        fail(*failure)
    written = write_store(out, plan.photos, images(), Tags("pixels"), plan.labels, plan.splits)
    log_sealed(sealed)
    return written, failed
