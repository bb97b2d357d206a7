"""Writes the `.npz` of features that several of the baseline's commands make."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from evit_jax.errors import EvitError
from evit_jax.jpeg.formats import is_named_as_picture
from input_pipeline import npz_store
from input_pipeline.labels import read_labels
from input_pipeline.records import Catalogue, Features, Tags
from input_pipeline.shards import Chunk, Shard
from input_pipeline.tables import id_column

logger = logging.getLogger(__name__)

CHUNK = 256


def check_npz_target(out: str | Path) -> None:
    """Refuses any other name, and a file that is not features."""
    if Path(out).suffix.lower() != ".npz":
        raise EvitError(f"{out} is not an .npz: give the output a name that ends in .npz")
    npz_store.check_target(str(out))


def label_columns(
    ids: Sequence[str], labels: str | Path | None, split_column: str | None
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The label and the split of each id. The CSV may add an extension to an id, or leave a picture's out."""
    if labels is None:
        if split_column:
            raise EvitError("--split-column names a column of the labels file: give --labels too")
        return None, None
    table = read_labels(str(labels), split_column)
    longer = {Path(file).stem: file for file in table.files}
    names = [
        name if row >= 0 else longer.get(name, name.rpartition(".")[0] if is_named_as_picture(name) else name)
        for name, row in zip(ids, table.rows_of(ids), strict=True)
    ]
    missing = int((table.rows_of(names) < 0).sum())
    if missing == len(ids):
        raise EvitError(
            f"{labels} names none of these images: its file column must hold ids such as {ids[0]}"
        )
    if missing:
        logger.warning("warning: %s has no row for %d of the %d images", labels, missing, len(ids))
    return table.select(names)


def write_store(
    out: str | Path,
    ids: Sequence[str],
    images: Iterable[tuple[int, np.ndarray, np.ndarray]],
    tags: Tags,
    labels: np.ndarray | None,
    splits: np.ndarray | None,
) -> int:
    """Writes `images`, `CHUNK` at a time, and returns their number.

    Each is its row in `ids`, its lengths and its Huffman counts. Rows that do not come are left out.
    """
    remaining, written = iter(images), 0

    def chunks() -> Iterator[Chunk]:
        nonlocal written
        while some := list(itertools.islice(remaining, CHUNK)):
            rows, lengths, huffman = map(np.stack, zip(*some, strict=True))
            own_labels, own_splits = (None if column is None else column[rows] for column in (labels, splits))
            own_ids, photos = id_column([ids[row] for row in rows]), np.arange(len(rows))
            written += len(rows)
            yield Chunk(Catalogue(own_ids, own_labels, own_splits, photos), Features(lengths, huffman), tags)

    npz_store.write(str(out), chunks(), len(ids), "", Shard())
    return written
