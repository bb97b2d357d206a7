"""Times the feature walker on one core, beside Pillow's decode and beside jpegio.

python -m benchmarks.walker CIPHER
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from evit_jax.jpeg.folder import cipher_ids
from evit_jax.jpeg.header import read_cipher_jpeg
from evit_jax.jpeg.walker import read_features

ZIG_ZAG = sorted(range(64), key=lambda n: (n // 8 + n % 8, n // 8 if (n // 8 + n % 8) % 2 else n % 8))
SIZES = np.frexp(np.arange(1 << 16).astype(np.int16).astype(float))[1].astype(np.uint8)


def through_jpegio(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The features computed from a JPEG's coefficients, with no loop over them in Python."""
    import jpegio

    jpeg = jpegio.read(str(path))
    planes = np.stack(jpeg.coef_arrays)
    blocks = planes.reshape(3, -1, 8, planes.shape[2] // 8, 8).swapaxes(2, 3).reshape(3, -1, 64)[..., ZIG_ZAG]
    blocks[..., 0] = np.diff(blocks[..., 0], prepend=0)
    # A cipher's DC values overflow 16 bits, and their differences are right modulo that.
    sizes = SIZES[blocks.astype(np.uint16)]
    counts = np.zeros((3, 174), np.int32)
    for row, plane in zip(counts, sizes, strict=True):
        row[:12] = np.bincount(plane[:, 0], minlength=12)
        marked = plane.copy()
        marked[:, 0] = 1
        coded = np.flatnonzero(marked)
        is_ac = coded[1:] & 63 > 0
        runs, ac_sizes = np.diff(coded)[is_ac] - 1, marked.ravel()[coded[1:][is_ac]]
        row[12:172] = np.bincount((runs & 15) * 10 + ac_sizes - 1, minlength=160)
        row[172:] = (plane[:, 63] == 0).sum(), (runs >> 4).sum()
    return np.concatenate([sizes[0], sizes[1, :, :32], sizes[2, :, :32]], axis=1), counts.ravel()


def through_walker(path: Path) -> tuple[np.ndarray, np.ndarray]:
    return read_features(read_cipher_jpeg(path))


def through_pillow(path: Path) -> None:
    with Image.open(path) as image:
        image.load()


def milliseconds(read: Callable[[Path], object], paths: list[Path]) -> float:
    start = time.perf_counter()
    for path in paths:
        read(path)
    return (time.perf_counter() - start) / len(paths) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cipher", type=Path)
    parser.add_argument("--files", type=int, default=1000)
    args = parser.parse_args()
    paths = [args.cipher / image_id for image_id in cipher_ids(args.cipher)[: args.files]]
    for path in paths:
        np.testing.assert_equal(through_walker(path), through_jpegio(path))
    print(f"the walker and jpegio agree on all {len(paths):,} files")
    readers = {"walker": through_walker, "Pillow's decode": through_pillow, "jpegio": through_jpegio}
    times = np.median([[milliseconds(read, paths) for read in readers.values()] for _ in range(3)], axis=0)
    for name, each in zip(readers, times, strict=True):
        print(f"{name:16} {each:.3f} ms a file, {each / times[0]:.1f}x the walker")


if __name__ == "__main__":
    main()
