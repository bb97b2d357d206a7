"""Writes the cipher folder's labels.csv, which holds no name or word of the owner's, in flat memory."""

import itertools
import json
import os
import re
import sqlite3
from collections.abc import Container, Iterable, Iterator
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path

from evit_base.atomic import atomic_file
from evit_base.trash import Trash
from evit_jax.cipher.encryption import Encryption
from evit_jax.cipher.keys import OwnerKey, canonical
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import LABELS
from input_pipeline.tables import open_table, write_rows

#: A photo's path or id, and its cells by column.
LabelRow = tuple[str, dict[str, str]]

# The letter keeps a spreadsheet from reading a label as a number.
_OPAQUE = re.compile(r"(c[0-9a-f]{16})?")


def opaque_label(key: OwnerKey, label: str) -> str:
    """What the server sees for `label`. An empty label stays empty."""
    return label and "c" + key.hash("label", canonical(label))[:8].hex()


def read_label_rows(folder: str | Path) -> Iterator[LabelRow]:
    """Each file's cells, if the folder has a labels.csv. Raises if that is the owner's own."""
    if not (path := Path(folder, LABELS)).exists():
        return
    with open_table(path, ("file", "label")) as (names, rows):
        for _, row in rows:
            cells = dict(zip(names, row, strict=True))
            if not _OPAQUE.fullmatch(cells["label"]):
                raise EvitError(
                    f"{path} was not written by evit encrypt, and would be replaced: move it elsewhere"
                )
            yield cells.pop("file"), cells


def check_replaceable(job: Encryption) -> None:
    """Raises if the folder holds a labels.csv of the owner's own."""
    for _ in read_label_rows(job.out):
        pass


def write_label_file(job: Encryption, rows: Iterable[LabelRow], failed: Container[str]) -> None:
    """Writes a row for each of these photos that has a cipher file, unless that lacks its rendition.

    Rows from earlier runs stay.
    """
    hide = lru_cache(4096)(partial(opaque_label, job.key))
    new = (
        (job.id_of(name), cells | {"label": hide(cells["label"])})
        for name, cells in rows
        if name not in failed
    )
    columns = {"label": ""}
    # A database with no name sorts on disk, and is gone once closed.
    with closing(sqlite3.connect("")) as table:
        table.execute("CREATE TABLE rows (file TEXT PRIMARY KEY, cells TEXT) WITHOUT ROWID")
        for file, cells in itertools.chain(new, read_label_rows(job.out)):
            if os.path.exists(f"{job.out}/{file}") and not job.unrendered.has(file):
                added = table.execute("INSERT OR IGNORE INTO rows VALUES (?, ?)", (file, json.dumps(cells)))
                columns |= dict.fromkeys(cells if added.rowcount else (), "")
        if table.total_changes:
            ordered = table.execute("SELECT file, cells FROM rows ORDER BY file")
            lines = ([file, *(columns | json.loads(cells)).values()] for file, cells in ordered)
            with atomic_file(Path(job.out, LABELS)) as out:
                write_rows(out, itertools.chain([["file", *columns]], lines))


def trash_rows(job: Encryption, ids: Container[str], trash: Trash) -> None:
    """Drops the rows of these ids. The trash gets the label file as it was."""
    if not (gone := next((cells for file, cells in read_label_rows(job.out) if file in ids), None)):
        return
    kept = ([file, *cells.values()] for file, cells in read_label_rows(job.out) if file not in ids)
    with atomic_file(Path(job.out, LABELS)) as out:
        write_rows(out, itertools.chain([["file", *gone]], kept))
        trash.put(LABELS)
