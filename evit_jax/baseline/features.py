"""The baseline's `.npy` feature files, in and out.

It keeps them as two matrices, or as two folders with one file for each image. Neither has room for our
tags, so an export puts them in `evit.json`.
"""

import io
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import numpy as np
from numpy.lib import format as npy
from tqdm import tqdm

from evit_base.errors import EvitError
from evit_base.locations import is_remote
from evit_base.outputs import (
    PARTIAL_PREFIX,
    atomic_file,
    check_replaceable,
    partial_beside,
    replace_file,
    sweep_beside,
)
from evit_jax.baseline.extract import (
    CHUNK,
    is_counted_otherwise,
    label_columns,
    write_store,
)
from input_pipeline.labels import LabelFile
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Features, Tags, row_checksums
from input_pipeline.store import check_npz_target, is_feature_store, open_features
from input_pipeline.tables import HEADER_ERRORS, write_table

logger = logging.getLogger(__name__)

Layout = Literal["matrices", "folders"]


NAMES = ("difffeature_matrix", "huffman_feature")
SHAPES = ((BLOCKS, LENGTHS), (HUFFMAN,))
DTYPES: tuple[type[np.integer], ...] = (np.uint8, np.int32)

ORIGIN = "evit.json"
FORMAT = "evit-exported-features"
VERSION = 1


def baseline_folder(source: str | Path) -> Path | None:
    """The folder that holds the baseline's features, if `source` is that folder or one of its two entries."""
    source = Path(source)
    if source.name.removesuffix(".npy") in NAMES and source.exists():
        return source.parent
    found = any((source / f"{name}{suffix}").exists() for name in NAMES for suffix in ("", ".npy"))
    return source if found else None


def convert_features(
    source: str | Path,
    out: str | Path,
    labels: LabelFile | None = None,
    split_column: str | None = None,
    layout: Layout = "matrices",
) -> int:
    """`export_features` if `source` is one of our stores, and otherwise `import_features`."""
    if not is_feature_store(str(source)):
        return import_features(source, out, labels, split_column)
    if labels or split_column:
        raise EvitError("the baseline's files hold no labels: drop --labels and --split-column")
    return export_features(source, out, layout)


def import_features(
    source: str | Path, out: str | Path, labels: LabelFile | None = None, split_column: str | None = None
) -> int:
    """Writes the baseline's features as an `.npz`, and returns their number.

    Those that `export_features` wrote get their own tags back, and any others are tagged as the baseline's.
    Ids are row numbers, from 0, for matrices, and file stems for folders.
    """
    folder = baseline_folder(source)
    if folder is None:
        raise EvitError(f"{source} holds neither {NAMES[0]}.npy nor a folder {NAMES[0]}: give their folder")
    check_npz_target(out)
    matrices = (folder / f"{NAMES[0]}.npy").exists() or not (folder / NAMES[0]).is_dir()
    ids, batches = (
        _read_matrices(folder) if matrices and Path(source) != folder / NAMES[0] else _read_folders(folder)
    )
    if not ids:
        raise EvitError(f"the features in {folder} hold no image")
    (tags, checksums), foreign = _read_origin(folder), False

    def images() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        nonlocal foreign
        for features in batches:
            if checksums is None:
                foreign |= is_counted_otherwise(features.huffman)
            elif not checksums.issuperset(row_checksums(features).tolist()):
                raise EvitError(
                    f"{folder / ORIGIN} was written for other features than those beside it: "
                    "convert ours again, or remove it if these are the baseline's own"
                )
            yield from zip(*features, strict=True)

    columns = label_columns(ids, labels, split_column)
    rows = ((row, *image) for row, image in enumerate(tqdm(images(), total=len(ids), disable=None)))
    write_store(out, ids, rows, tags, *columns)
    if foreign:
        logger.warning(
            "warning: these are now tagged as the baseline's, but have counts that it never makes: "
            "if they came from evit, put their evit.json beside them, or use the store that they came from"
        )
    return len(ids)


def _mapped(path: Path, shape: tuple[int, ...], many: bool) -> np.ndarray:
    """[images, *shape]. Axes of length one make no difference."""
    if not path.is_file():
        raise EvitError(f"{path} is missing: the baseline's features need both {' and '.join(NAMES)}")
    try:
        array = npy.open_memmap(path, "r")
    except (*HEADER_ERRORS, EOFError) as error:
        raise EvitError(f"{path} is cut short, or is not an .npy file of numbers: copy it again") from error
    if tuple(size for size in array.shape[many:] if size != 1) != shape:
        wanted = ", ".join(["N"] * many + [str(size) for size in shape])
        raise EvitError(f"{path} has shape {list(array.shape)}, and the baseline's features have [{wanted}]")
    return array.reshape(-1, *shape)


def _whole(path: Path, array: np.ndarray, dtype: type[np.integer]) -> np.ndarray:
    limit = np.iinfo(dtype).max
    if (
        array.dtype.kind not in "iuf"
        or not ((array >= 0) & (array <= limit) & (array == array.round())).all()
    ):
        raise EvitError(f"{path} must hold whole numbers from 0 to {limit}: give raw, unscaled features")
    return array.astype(dtype)


def _read_matrices(folder: Path) -> tuple[list[str], Iterator[Features]]:
    paths = [folder / f"{name}.npy" for name in NAMES]
    arrays = [_mapped(path, shape, many=True) for path, shape in zip(paths, SHAPES, strict=True)]
    count = len(arrays[0])
    if len(arrays[1]) != count:
        raise EvitError(f"{paths[0]} has {count} images and {paths[1]} has {len(arrays[1])}: give a pair")
    batches = (
        Features(*map(_whole, paths, [array[start : start + CHUNK] for array in arrays], DTYPES))
        for start in range(0, count, CHUNK)
    )
    return [str(row) for row in range(count)], batches


def _stems(folder: Path) -> Iterator[str]:
    """A glob would pass over a folder that cannot be read."""
    names = os.listdir(folder) if folder.exists() else []
    return (name.removesuffix(".npy") for name in names if name.endswith(".npy") and name[0] != ".")


def _read_folders(folder: Path) -> tuple[list[str], Iterator[Features]]:
    stems = [set(_stems(folder / name)) for name in NAMES]
    if lone := stems[0] ^ stems[1]:
        raise EvitError(f"{min(lone)}.npy is in only one of {' and '.join(NAMES)}: each image needs both")
    # In the order of their numbers, 2 before 10, as the rows of the baseline's matrices are.
    ids = sorted(stems[0], key=lambda stem: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), stem), stem))

    def read(chosen: list[str], name: str, shape: tuple[int, ...], dtype: type[np.integer]) -> np.ndarray:
        paths = (folder / name / f"{stem}.npy" for stem in chosen)
        return np.concatenate([_whole(p, _mapped(p, shape, many=False), dtype) for p in paths])

    chunks = ([ids[start : start + CHUNK]] * 2 for start in range(0, len(ids), CHUNK))
    return ids, (Features(*map(read, chunk, NAMES, SHAPES, DTYPES)) for chunk in chunks)


def export_features(source: str | Path, folder: str | Path, layout: Layout = "matrices") -> int:
    """Writes a store's photos in one of the baseline's layouts, and returns their number.

    `rows.csv` gives each row's or file's id, label and split, and serves as `--labels` on the way back.
    `evit.json` keeps the store's tags.
    """
    if is_remote(folder):
        raise EvitError(f"{folder} is in a bucket, which the baseline cannot read: name a local folder")
    store, folder = open_features(str(source)), Path(folder)
    if folder.suffix == ".npz" or folder.is_file():
        raise EvitError(f"{source} is in evit's format already: name a folder for the baseline's files")
    if baseline_folder(folder) or (folder / "rows.csv").exists():
        raise EvitError(f"{folder} holds the baseline's features already: remove them, or name a new folder")
    check_replaceable(folder / ORIGIN, FORMAT.encode(), "ours")
    if store.tags.scheme != "baseline":
        logger.warning("warning: the baseline counts differently, so its own checkpoints do not fit these")
    catalogue, rows = store.catalogue, store.catalogue.photo_rows
    # Percent signs turn an id with folders in it into one name, inside the folder and like no other.
    stems = [
        re.sub(r"^\.", "%2E", quote(name, safe=" ", errors="surrogateescape")) for name in catalogue.ids[rows]
    ]
    files = stems if layout == "folders" else [str(row) for row in range(len(rows))]
    if len(set(files)) < len(files):
        raise EvitError(
            f"{source} repeats an id, so its images cannot each have a file: use --layout matrices"
        )
    with ExitStack() as stack:
        chunks = tqdm(store.in_batches(rows, CHUNK), total=-(-len(rows) // CHUNK), disable=None)
        batches = _recorded(folder, store.tags, (features for _, features in chunks))
        (_write_folders if layout == "folders" else _write_matrices)(stack, folder, files, batches)
        columns = {"id": catalogue.ids, "label": catalogue.labels, "split": catalogue.splits}
        known = {name: column[rows].tolist() for name, column in columns.items() if column is not None}
        write_table(stack.enter_context(atomic_file(folder / "rows.csv")), {"file": files, **known})
    return len(rows)


def _write_matrices(stack: ExitStack, folder: Path, names: list[str], batches: Iterator[Features]) -> None:
    """One file for each of `NAMES`, with a row for each image. They appear as `stack` closes."""
    files = [stack.enter_context(atomic_file(folder / f"{name}.npy")) for name in NAMES]
    for file, shape, dtype in zip(files, SHAPES, DTYPES, strict=True):
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (len(names), *shape)}
        npy.write_array_header_1_0(file, header)
    for features in batches:
        for file, array in zip(files, features, strict=True):
            file.write(array.tobytes())


def _write_folders(stack: ExitStack, folder: Path, stems: list[str], batches: Iterator[Features]) -> None:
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
    stack.callback((lock := stack.enter_context(partial_beside(folder / NAMES[0]))).unlink)
    staging = Path(f"{lock}.files")
    stack.callback(shutil.rmtree, staging, ignore_errors=True)
    for name in NAMES:
        (staging / name).mkdir(parents=True)
    return staging


def _recorded(folder: Path, tags: Tags, batches: Iterator[Features]) -> Iterator[Features]:
    """Passes `batches` on, and writes their origin after the last: so before the files that hold them."""
    checksums: list[int] = []
    for features in batches:
        checksums += row_checksums(features).tolist()
        yield features
    record = {"format": FORMAT, "version": VERSION, "tags": vars(tags), "checksums": checksums}
    replace_file(folder / ORIGIN, json.dumps(record).encode() + b"\n")


def _read_origin(folder: Path) -> tuple[Tags, frozenset[int] | None]:
    """The features' tags and, if we wrote them, the checksums that keep those tags from passing to others.

    Images may have been dropped or reordered since, but not changed.
    """
    if not (path := folder / ORIGIN).exists():
        return Tags("baseline"), None
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != FORMAT:
            raise ValueError(record["format"])
        if record["version"] > VERSION:
            raise EvitError(f"{path} has format {record['version']}: upgrade evit-jax to read it")
        tags = Tags(**record["tags"])
        if not isinstance(tags.scheme, str | None) or not isinstance(tags.quality, int | None):
            raise TypeError(tags)
        return tags, frozenset(record["checksums"])
    except EvitError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise EvitError(
            f"{path} is damaged: convert our features again, or remove it if these are the baseline's own"
        ) from error
