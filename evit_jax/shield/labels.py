"""Identities and attributes from a CSV file, for the rows of some embeddings."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evit_base.errors import DataError
from evit_jax.errors import EvitError
from evit_jax.shield.vectors import Vectors
from input_pipeline.labels import UNSAID, Labels, Meanings, classes_of, file_key, without_missing
from input_pipeline.tables import read_table, text_column

logger = logging.getLogger(__name__)

IDENTITY_COLUMNS = ("identity", "label")
ID_COLUMNS = ("file", "id")
_LIKE_IDS = re.compile(r"file|path|fname|(^|[ _-])id$|^(image|img|photo)([ _-]?(name|id))?$")


class Annotations(NamedTuple):
    """One string for each row of the embeddings, empty where nothing is known. `others` is by column."""

    identities: np.ndarray
    others: dict[str, np.ndarray]


def read_annotations(
    path: str | Path, vectors: Vectors, identity_column: str | None = None, meanings: Meanings = UNSAID
) -> Annotations:
    """Matches rows by the column `file` or `id`, or by another that holds the ids, or else in row order.

    Identities are in `identity_column`, by default `identity` or else `label`. A sealed index's photos
    may be named by their paths.
    """
    identity, columns = _read(path, identity_column)
    if vectors.photos and all(vectors.photos.files.keys().isdisjoint(cells) for cells in columns.values()):
        vectors = vectors._replace(ids=[vectors.photos.files[name][0] for name in vectors.ids])
    id_column = next((name for name in ID_COLUMNS if name in columns and name != identity), None)
    id_column = id_column or _column_of_ids(path, columns, identity, vectors)
    if not (count := len(columns[identity])):
        raise EvitError(f"{path} has a header and no rows: add a row for each embedding")
    classes = classes_of(columns[identity], lambda _: str(path), meanings)
    columns[identity] = [classes[cell] for cell in columns[identity]]
    rows = _rows_by_id(path, columns, id_column, vectors) if id_column else None
    if rows is None:
        if count != len(vectors.ids):
            raise EvitError(
                f"{path} has {count:,} rows and {vectors.name} has {len(vectors.ids):,}: "
                "give one row for each, in order, or ids in both (the column file)"
            )
        logger.info("matching %s to %s in row order", path, vectors.name)
        rows = np.arange(count)
    cells = {name: text_column([*column, ""])[rows] for name, column in columns.items() if name != id_column}
    if unlabelled := int((cells[identity] == "").sum()):
        logger.warning(
            "%d of %d rows have no %s in %s, and are left out", unlabelled, len(rows), identity, path
        )
    return Annotations(cells.pop(identity), {name: without_missing(column) for name, column in cells.items()})


def identity_groups(identities: np.ndarray) -> list[np.ndarray]:
    """The rows of each identity that has two or more, in the order of the identities' first rows."""
    groups: dict[str, list[int]] = {}
    for row, identity in enumerate(identities.tolist()):
        groups.setdefault(identity, []).append(row)
    return [np.array(rows) for identity, rows in groups.items() if identity != "" and len(rows) > 1]


def _read(path: str | Path, identity_column: str | None) -> tuple[str, dict[str, list[str]]]:
    names = (identity_column.strip().lower(),) if identity_column else IDENTITY_COLUMNS
    try:
        columns = read_table(path, [names])
    except DataError as error:
        if f"has no column {names[0]!r}" not in str(error):
            raise
        raise EvitError(
            f"{path} has no column {' or '.join(names)}: name its identities with --identity-column"
        ) from None
    return next(name for name in names if name in columns), columns


def _is_numbered(vectors: Vectors) -> bool:
    return vectors.ids == list(map(str, range(len(vectors.ids))))


def _column_of_ids(
    path: str | Path, columns: dict[str, list[str]], identity: str, vectors: Vectors
) -> str | None:
    """The column, of whatever name, in which most ids stand once. Warns of one that only seems to."""
    others = [name for name in columns if name != identity]
    distinct_rows = len(set(zip(*columns.values(), strict=True)))
    for name in () if _is_numbered(vectors) else others:
        files = list({file_key(cell) for cell in columns[name]})
        found = np.count_nonzero(Labels(str(path), files, [], {}).rows_of(vectors.ids) >= 0)
        if len(files) == distinct_rows and 2 * found > min(len(files), len(vectors.ids)):
            return name
    for name in filter(_LIKE_IDS.search, others):
        logger.warning(
            "the column %r of %s does not hold the ids of %s, such as %r, so the rows must be in their order",
            *(name, path, vectors.name, vectors.ids[0]),
        )
    return None


def _rows_by_id(
    path: str | Path, columns: dict[str, list[str]], id_column: str, vectors: Vectors
) -> np.ndarray | None:
    """The CSV's row for each embedding, or -1. None if row order is the only thing to go by."""
    files = [file_key(name) for name in columns[id_column]]
    # Ids such as 1..n beside rows numbered from 0 would otherwise match, each one row off.
    if _is_numbered(vectors) and not set(files) <= set(vectors.ids) and len(files) == len(vectors.ids):
        return None
    seen: dict[str, tuple[str, ...]] = {}
    for file, *cells in zip(
        files, *(cells for name, cells in columns.items() if name != id_column), strict=True
    ):
        if file and seen.setdefault(file, tuple(cells)) != tuple(cells):
            raise EvitError(f"{path} has two different rows for {file!r}: keep one")
    rows = Labels(str(path), files, [], {}).rows_of(vectors.ids)
    if (rows < 0).all():
        raise EvitError(
            f"the column {id_column} of {path} names no id of {vectors.name}, such as {vectors.ids[0]!r}: "
            "give the labels of these embeddings, or drop that column to match in row order"
        )
    return rows
