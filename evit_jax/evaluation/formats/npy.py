"""Embeddings as an `.npy` file, with a text file of ids beside it.

A second, tiny array follows the vectors, and holds their CRC-32 and that of the ids. `np.load` stops before
it, and `np.save` drops it, so a file that someone rewrites on purpose carries no stale checksum.
"""

import io
import itertools
import json
import logging
import os
import shutil
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from evit_base.atomic import atomic_file, published
from evit_base.guard import end_of
from evit_base.locations import local_copy
from evit_base.text import printable_name
from evit_jax.errors import EvitError
from evit_jax.evaluation.formats import FORMAT_VERSION, METADATA_KEY, Rows
from input_pipeline.archives import HEADER_ERRORS, read_array, read_header
from input_pipeline.tables import id_column

logger = logging.getLogger(__name__)

# The first field holds the format's version.
_CHECKSUMS = np.dtype([(METADATA_KEY, "<u4"), ("embeddings", "<u4"), ("ids", "<u4")])


def ids_path(path: Path) -> Path:
    """Where the ids of an `.npy` file are, one a line: `photos.ids.txt` for `photos.npy`."""
    return path.with_suffix(".ids.txt")


def write(path: Path, batches: Iterable[Rows], dim: int, note: str) -> int:
    # The vectors appear first: should the run be killed just then, their checksum disowns the old ids.
    with atomic_file(ids_path(path)) as names, atomic_file(path) as file:
        rows = of_vectors = of_ids = 0
        header = {"descr": "<f4", "fortran_order": False}
        np.lib.format.write_array_header_1_0(file, {**header, "shape": (rows, dim)})
        for ids, embeddings in batches:
            if broken := [image for image in ids if "\n" in image or "\r" in image]:
                raise EvitError(f"the id {broken[0]!r} has a line break: write .npz or .parquet instead")
            names.write(lines := _lines(ids))
            file.write(embeddings.data)
            of_vectors, of_ids = zlib.crc32(embeddings.data, of_vectors), zlib.crc32(lines, of_ids)
            rows += len(ids)
        np.save(last := io.BytesIO(), np.array((FORMAT_VERSION, of_vectors, of_ids), _CHECKSUMS))
        file.write(last.getvalue())
        # NumPy pads the header so that the first axis can grow in place.
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, {**header, "shape": (rows, dim)})
        names.flush()
    return rows


def read(path: Path) -> tuple[np.ndarray, np.ndarray, str]:
    with open(local_copy(path), "rb") as file:
        embeddings = read_array(file, size := os.fstat(file.fileno()).st_size)
        checksums = _checksums(file, size - file.tell())
    note = {}
    if checksums:
        version, of_vectors, of_ids = checksums
        if version > FORMAT_VERSION:
            note["version"] = version
        elif embeddings.dtype != "<f4" or zlib.crc32(np.ascontiguousarray(embeddings).data) != of_vectors:
            raise ValueError("the checksum differs")
    if not ids_path(path).exists():
        return np.arange(len(embeddings)), embeddings, json.dumps(note | {"numbered": True})
    ids = _read_ids(ids_path(path))
    if checksums and not note and zlib.crc32(_lines(ids)) != of_ids:
        raise EvitError(
            f"{ids_path(path)} is damaged, or not the ids that were written with {path.name}: run evit embed "
            "again, or if you changed them, save the array again with np.save"
        )
    if embeddings.ndim == 2 and len(ids) != len(embeddings):
        raise EvitError(
            f"{ids_path(path)} has {len(ids):,} ids and {path.name} has {len(embeddings):,} rows: "
            "it needs one row of numbers for each id"
        )
    return id_column(ids), embeddings, json.dumps(note)


def is_ours(path: Path) -> bool:
    """A file of an earlier release has no mark. It is known by its unit vectors, and its ids beside it."""
    if _is_marked(path):
        return True
    with suppress(EOFError, *HEADER_ERRORS), path.open("rb") as file:
        # A cut file is still ours.
        (rows, dim), fortran, dtype = read_header(file, 2**63)
        first = np.frombuffer(file.read(min(4 * dim, 1 << 20)), "<f4").astype(float)
        is_unit = dtype == "<f4" and not fortran and abs(first @ first - 1) < 0.05
        return is_unit and ids_path(path).exists() and len(_read_ids(ids_path(path))) == rows
    return False


def keep_unmarked(path: Path) -> None:
    """Copies a pair without our mark to a free name, since another program's may look just the same."""
    if not path.exists() or _is_marked(path):
        return
    names = (path.with_suffix(f".old{number or ''}.npy") for number in itertools.count())
    kept = next(name for name in names if not name.exists() and not ids_path(name).exists())
    for old, new in ((ids_path(path), ids_path(kept)), (path, kept)):
        with published(new) as local:
            shutil.copyfile(local_copy(old), local)
    logger.warning(
        "warning: %s may be another program's, so it is kept as %s with its ids: delete both if not needed",
        *map(printable_name, (str(path), kept.name)),
    )


def _is_marked(path: Path) -> bool:
    return METADATA_KEY.encode() in end_of(path)


def _checksums(file: IO[bytes], left: int) -> tuple[int, int, int] | None:
    """What follows the vectors. Raises if that is no array, as when damage has made their shape smaller."""
    if left and read_header(file, left)[::2] == ((), _CHECKSUMS):
        return np.frombuffer(file.read(_CHECKSUMS.itemsize), _CHECKSUMS).tolist()[0]
    return None


def _lines(ids: list[str]) -> bytes:
    return ("\n".join(ids) + "\n").encode(errors="surrogateescape")


def _read_ids(path: Path) -> list[str]:
    data = Path(local_copy(path)).read_bytes()
    with suppress(UnicodeError):
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape").read()
        if "\0" not in text:
            ids = text.split("\n")
            while ids and not ids[-1].strip():
                ids.pop()
            return ids
    raise EvitError(f"{path} is damaged, or is not UTF-8 or UTF-16 text: save it as UTF-8")
