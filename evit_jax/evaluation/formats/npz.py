"""Embeddings as the arrays `ids` and `embeddings` of an `.npz`, which has a CRC-32 for each."""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from evit_base.atomic import atomic_file
from evit_base.errors import DataError
from evit_base.guard import start_of
from evit_base.locations import local_copy
from evit_jax.errors import EvitError
from evit_jax.evaluation.formats import METADATA_KEY, Rows
from input_pipeline.archives import array_names, open_member, read_arrays, write_arrays, write_text

_ARRAYS = {"ids", "embeddings", METADATA_KEY}


def write(path: Path, batches: Iterable[Rows], dim: int, note: str) -> int:
    # A member's header holds its shape and the longest id, which are known only at the end.
    # They wait beside the output, because the system's temporary folder is often in memory.
    with (
        atomic_file(path) as file,
        tempfile.TemporaryFile(dir=path.parent) as vectors,
        tempfile.TemporaryFile(dir=path.parent) as names,
    ):
        rows, longest = 0, 1
        for ids, embeddings in batches:
            vectors.write(embeddings.tobytes())
            names.write(json.dumps(ids).encode() + b"\n")
            rows, longest = rows + len(ids), max(longest, *map(len, ids))
        vectors.seek(0)
        names.seek(0)
        with zipfile.ZipFile(file, "w") as archive:
            write_text(archive, "ids", map(json.loads, names), rows, longest)
            with open_member(archive, "embeddings", (rows, dim), "<f4") as member:
                shutil.copyfileobj(vectors, member)
            write_arrays(archive, {METADATA_KEY: np.array(note)})
    return rows


def read(path: Path) -> tuple[np.ndarray, np.ndarray, str]:
    try:
        arrays = read_arrays(local_copy(path), _ARRAYS)
    except DataError as error:
        raise ValueError(error) from None
    if "ids" not in arrays or "embeddings" not in arrays:
        raise EvitError(f"{path} lacks the arrays ids and embeddings: make them with evit embed")
    return arrays["ids"], arrays["embeddings"], str(arrays.get(METADATA_KEY, "{}"))


def is_ours(path: Path) -> bool:
    try:
        return array_names(path) == _ARRAYS
    except DataError:
        # A cut file keeps its first member's name, and embedding again is how it is mended.
        return b"ids.npy" in start_of(path)[:64]
