"""Cipher pixels in place of features: the end-to-end input of the paper's Table 7."""

import io
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image
from tqdm import tqdm

from evit_jax.baseline.features import CHUNK, check_npz_target
from evit_jax.errors import EvitError
from evit_jax.features.plan import make_plan
from evit_jax.jpeg.header import read_cipher_jpeg, read_scan
from input_pipeline import npz_writer
from input_pipeline.parts import Chunk
from input_pipeline.records import BLOCKS, HUFFMAN, Catalogue, Features, Tags
from input_pipeline.shards import Shard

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

    Returns how many photos were written, and how many could not be read.
    """
    check_npz_target(out)
    plan, written = make_plan(cipher, labels, split_column), 0

    def chunks() -> Iterator[Chunk]:
        nonlocal written
        for start in tqdm(range(0, len(plan.photos), CHUNK), disable=None):
            found = {}
            for row, photo in enumerate(plan.photos[start : start + CHUNK], start):
                try:
                    found[row] = pixel_blocks(read_cipher_jpeg(Path(plan.folder, photo)))
                except (EvitError, OSError) as error:
                    logger.error("%s: %s", photo, error)
            if rows := list(found):
                written += len(rows)
                ids = np.array([plan.photos[row] for row in rows])
                names, splits = (None if c is None else c[rows] for c in (plan.labels, plan.splits))
                features = Features(np.stack(list(found.values())), np.zeros((len(rows), HUFFMAN), np.int32))
                yield Chunk(Catalogue(ids, names, splits, np.arange(len(rows))), features, Tags("pixels"))
        if not written:
            raise EvitError(f"nothing in {cipher} could be read: give a folder that evit encrypt wrote")

    npz_writer.write(str(out), chunks(), len(plan.photos), "", Shard())
    return written, len(plan.photos) - written
