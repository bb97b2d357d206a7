"""The two splits of Corel10K that the EViT paper reports, from the names of its images."""

import re
from pathlib import Path

import numpy as np

from evit_base.errors import DataError
from evit_base.outputs import atomic_file
from input_pipeline.splitting import check_earlier_split
from input_pipeline.tables import write_table

CLASSES = PHOTOS_A_CLASS = 100
_TRAINED = 70
_SEED = 2020
_NAME = re.compile(r"(?:[0-9]+_)?([0-9]+)\.jpe?g", re.IGNORECASE)


def split_corel10k(images: str | Path, out: str | Path) -> None:
    """Writes `file,label,split_a,split_b` for a folder of `N.jpg` or `CLASS_N.jpg`, with N from 1 or 0.

    Split a trains on classes 0 to 69. Split b trains on 70 photos of each class: those that
    scikit-learn's stratified `train_test_split` draws with `random_state=2020`.
    """
    files = _in_order(Path(images))
    labels = np.repeat(np.arange(CLASSES), PHOTOS_A_CLASS)
    # scikit-learn permutes each class in turn with this generator, whose stream NumPy has frozen.
    random = np.random.RandomState(_SEED)
    places = np.concatenate([random.permutation(PHOTOS_A_CLASS).argsort() for _ in range(CLASSES)])
    splits = {
        name: np.where(rank < _TRAINED, "train", "test").tolist()
        for name, rank in (("split_a", labels), ("split_b", places))
    }
    columns = {"file": files, "label": labels.astype(str).tolist()}
    check_earlier_split(out, columns, list(splits))
    with atomic_file(out) as file:
        write_table(file, columns | splits)


def _in_order(images: Path) -> list[str]:
    if not images.is_dir():
        raise DataError(f"{images} is not a folder: give the one that holds Corel10K's images")
    files: dict[int, str] = {}
    for path in sorted(images.rglob("*")):
        name = path.relative_to(images).as_posix()
        if (match := _NAME.fullmatch(path.name)) and files.setdefault(int(match[1]), name) != name:
            raise DataError(f"{images} has both {files[int(match[1])]} and {name}: keep one for each number")
    numbers = range(first := int(0 not in files), first + CLASSES * PHOTOS_A_CLASS)
    if odd := set(files).symmetric_difference(numbers):
        raise DataError(
            f"{images} has {len(files):,} numbered images, and number {min(odd)} is "
            f"{'one too many' if min(odd) in files else 'missing'}: give Corel10K's 10,000, "
            "named N.jpg or CLASS_N.jpg"
        )
    return [files[number] for number in numbers]
