"""Writes features in the baseline's two layouts."""

import io
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from evit_base.atomic import atomic_file
from evit_base.partials import PARTIAL_PREFIX, claimed, sweep_beside
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Features

NAMES = ("difffeature_matrix", "huffman_feature")
SHAPES = ((BLOCKS, LENGTHS), (HUFFMAN,))
DTYPES: tuple[type[np.integer], ...] = (np.uint8, np.int32)


def write_matrices(stack: ExitStack, folder: Path, names: list[str], batches: Iterator[Features]) -> None:
    """One file for each of `NAMES`, with a row for each image. They appear as `stack` closes."""
    files = [stack.enter_context(atomic_file(folder / f"{name}.npy")) for name in NAMES]
    for file, shape, dtype in zip(files, SHAPES, DTYPES, strict=True):
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (len(names), *shape)}
        npy.write_array_header_1_0(file, header)
    for features in batches:
        for file, array in zip(files, features, strict=True):
            file.write(array.tobytes())


def write_folders(stack: ExitStack, folder: Path, stems: list[str], batches: Iterator[Features]) -> None:
    """One folder for each of `NAMES`, with a file for each image."""
    staging = _staging(stack, folder)
    images = chain.from_iterable(zip(*features, strict=True) for features in batches)
    for stem, (lengths, huffman) in zip(stems, images, strict=True):
        for name, array in zip(NAMES, (lengths[None], huffman), strict=True):
            np.save(content := io.BytesIO(), array)
            try:
                (staging / name / f"{stem}.npy").write_bytes(content.getvalue())
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(folder / name / f"{stem}.npy")) from error
    for name in NAMES:
        (staging / name).rename(folder / name)


def _staging(stack: ExitStack, folder: Path) -> Path:
    """A hidden folder, named after a partial file. When that is swept as a dead run's, this goes too."""
    folder.mkdir(parents=True, exist_ok=True)
    sweep_beside(folder / NAMES[0])
    for left in folder.glob(f"{PARTIAL_PREFIX}*.files"):
        if not left.with_suffix("").exists():
            shutil.rmtree(left, ignore_errors=True)
    stack.callback((lock := stack.enter_context(claimed(folder / NAMES[0]))).unlink)
    staging = Path(f"{lock}.files")
    stack.callback(shutil.rmtree, staging, ignore_errors=True)
    for name in NAMES:
        (staging / name).mkdir(parents=True)
    return staging
