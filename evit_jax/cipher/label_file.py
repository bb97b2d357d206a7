"""A cipher folder's labels.csv, which holds no name or word of the owner's, and its classes' names."""

import itertools
import json
import logging
import os
import re
import sqlite3
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path

from evit_base.errors import DataError, EvitError
from evit_base.outputs import atomic_file
from evit_base.versions import Trash
from evit_jax.cipher.dataset_formats import TableReader
from evit_jax.cipher.datasets import find_dataset, is_dataset_file
from evit_jax.cipher.encryption import Encryption
from evit_jax.cipher.keys import OwnerKey, canonical
from evit_jax.cipher.sources import Source
from evit_jax.cipher.stored import read_record
from evit_jax.jpeg.folder import LABELS
from input_pipeline.labels import NO_COLUMN, UNSAID, Labels, Meanings, lookalike_message, tidy, words_in
from input_pipeline.tables import open_table, read_table, write_rows

logger = logging.getLogger(__name__)

#: A photo's path or id, and its cells by column.
LabelRow = tuple[str, dict[str, str]]

# The letter keeps a spreadsheet from reading a label as a number.
_OPAQUE = re.compile(r"(c[0-9a-f]{16})?")
_NUMBERS_TRIED = 25_000
_NOT_OURS = "was not written by evit encrypt, and would be replaced: move it elsewhere"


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
                raise EvitError(f"{path} {_NOT_OURS}")
            yield cells.pop("file"), cells


def check_replaceable(job: Encryption) -> None:
    """Raises if the folder holds a labels.csv of the owner's own, even one whose labels are still blank."""
    rows = read_label_rows(job.out)
    if {bool(cells["label"]) or os.path.exists(f"{job.out}/{file}") for file, cells in rows} == {False}:
        raise EvitError(f"{Path(job.out, LABELS)} {_NOT_OURS}")


def write_label_file(
    job: Encryption, rows: Iterable[LabelRow], failed: Container[str], meanings: Meanings
) -> None:
    """Writes a row for each of these photos that has a cipher file, unless that lacks its rendition.

    Rows from earlier runs stay, and so do their splits if this run has none.
    """
    hidden: dict[str, str] = {}

    def hide(label: str) -> str:
        return hidden.get(label) or hidden.setdefault(label, opaque_label(job.key, label))

    new = (
        (job.id_of(name), cells | {"label": hide(cells["label"])})
        for name, cells in rows
        if name not in failed
    )
    columns, classes = {"label": ""}, set()
    # A database with no name sorts on disk, and is gone once closed.
    with closing(sqlite3.connect("")) as table:
        table.execute("CREATE TABLE rows (file TEXT PRIMARY KEY, cells TEXT) WITHOUT ROWID")
        for file, cells in itertools.chain(new, read_label_rows(job.out)):
            if not os.path.exists(f"{job.out}/{file}") or job.unrendered.has(file):
                continue
            if newer := table.execute("SELECT cells FROM rows WHERE file = ?", (file,)).fetchone():
                kept = json.loads(newer[0])
                cells = cells | kept if len(kept) == 1 and meanings.split_column != NO_COLUMN else kept
            table.execute("INSERT OR REPLACE INTO rows VALUES (?, ?)", (file, json.dumps(cells)))
            columns |= dict.fromkeys(cells, "")
            classes.add(cells["label"])
        joined = _earlier_spellings(job, hidden, classes - {"", *hidden.values()}, meanings)
        if table.total_changes:
            ordered = table.execute("SELECT file, cells FROM rows ORDER BY file")
            filled = ((file, *(columns | json.loads(cells)).values()) for file, cells in ordered)
            lines = ([file, joined.get(label, label), *splits] for file, label, *splits in filled)
            with atomic_file(Path(job.out, LABELS)) as out:
                write_rows(out, itertools.chain([["file", *columns]], lines))


def _earlier_spellings(
    job: Encryption, hidden: Mapping[str, str], earlier: Collection[str], meanings: Meanings
) -> dict[str, str]:
    """Those of the `earlier` runs' classes that this run's labels are to join, by those labels, all hidden.

    A hash shows no likeness, so the usual other spellings are tried.
    """
    joined = {}
    for label in filter(None, hidden) if earlier else ():
        gaps = {re.sub("[ _-]", gap, label) for gap in " _-"}
        others = {
            case(text) for text in gaps for case in (str, str.lower, str.upper, str.title, str.capitalize)
        }
        if label.isdecimal():
            others |= {f"{label}.0", *(label.lstrip("0").zfill(width) for width in range(1, 9))}
        for other in sorted(others):
            if (twin := opaque_label(job.key, other)) in earlier:
                if tidy(other) == label or meanings.lookalikes == "merge":
                    joined[hidden[label]] = twin
                elif not meanings.lookalikes:
                    raise EvitError(lookalike_message(f"{job.out} was labelled before", other, label))
    return joined


def trash_rows(job: Encryption, ids: Container[str], trash: Trash) -> None:
    """Drops the rows of these ids. The trash gets the label file as it was."""
    if not (gone := next((cells for file, cells in read_label_rows(job.out) if file in ids), None)):
        return
    kept = ([file, *cells.values()] for file, cells in read_label_rows(job.out) if file not in ids)
    with atomic_file(Path(job.out, LABELS)) as out:
        write_rows(out, itertools.chain([["file", *gone]], kept))
        trash.put(LABELS)


def class_names(
    key: OwnerKey, classes: Iterable[str], table: Labels | None = None, known: Iterable[str] = ()
) -> dict[str, str]:
    """The owner's name for each of `classes` that can be found.

    It tries the `known` names, whole numbers, and the folders in the sealed path of a photo of each class,
    if `table` is the label file of a cipher folder.
    """
    wanted = set(classes)
    guesses = itertools.chain(known, _folders(key, table) if table else (), map(str, range(_NUMBERS_TRIED)))
    names: dict[str, str] = {}
    for guess in itertools.takewhile(lambda _: len(names) < len(wanted), guesses):
        if (label := opaque_label(key, guess)) in wanted:
            names.setdefault(label, guess)
    return names


def read_names(path: str | Path) -> list[str]:
    """What may be a class's name: in a dataset, in a label file, or in a `.txt` file with one a line."""
    if os.path.isdir(path) or is_dataset_file(os.fspath(path)):
        if not (dataset := find_dataset(Source.open(path))):
            raise EvitError(f"{path} is no dataset: give your label file, or a .txt with one name a line")
        tables = (reader for reader in dataset.readers.values() if isinstance(reader, TableReader))
        names = {name for table in tables for listed in table.class_names.values() for name in listed}
        # What was ambiguous when it was encrypted still has the names that it lists.
        with suppress(DataError):
            names.update(member.label for _, member in dataset.members(UNSAID))
    elif Path(path).suffix.lower() == ".txt":
        data = Path(path).read_bytes()
        names = {line.strip() for line in data.decode(json.detect_encoding(data), "replace").splitlines()}
    else:
        columns = read_table(path, [("label", "file")])
        names = {cell for name, cells in columns.items() if name != "file" for cell in cells}
    return sorted({*names, *map(tidy, names)})


def _folders(key: OwnerKey, table: Labels) -> Iterator[str]:
    for file in dict(zip(table.labels, table.files, strict=True)).values():
        with suppress(EvitError, OSError):
            parts = read_record(Path(table.source).parent / file, key)[1].path.split("/")[:-1]
            # A label leaves out its split's folders, and those such as `images`.
            doubtful = [
                at for at, (splits, others) in enumerate(map(words_in, parts)) if splits or not others
            ][-6:]
            for dropped in itertools.product(*((None, at) for at in doubtful)):
                kept = [part for at, part in enumerate(parts) if at not in dropped]
                yield from ("/".join(kept[start:]) for start in range(len(kept)))


def carry_labels(
    old_folder: Path,
    new_folder: Path,
    old_key: OwnerKey,
    new_key: OwnerKey,
    new_ids: Mapping[str, str],
    known: Iterable[str],
    table_folder: Path,
) -> bool:
    """Returns whether `table_folder` has a labels.csv of ours, which the new one's now stands for.

    A label is a keyed hash, so its name must be guessed, from `known` and as `class_names` does. Failing
    that, the old label serves as the name until a later call finds the true one.
    """
    try:
        old = dict(read_label_rows(table_folder))
    except (EvitError, OSError):
        logger.warning(
            "warning: %s is not as evit encrypt wrote it, so it is not carried", old_folder / LABELS
        )
        return False
    classes = {cells["label"] for cells in old.values()} - {""}
    if not classes and new_ids.keys().isdisjoint(old):
        return False
    held = {file: cells["label"] for file, cells in old.items() if os.path.exists(old_folder / file)}
    table = Labels(str(old_folder / LABELS), list(held), list(held.values()), {})
    names = class_names(old_key, classes, table, known)
    nameless = {label: opaque_label(new_key, label) for label in {*classes, ""}}
    hidden = nameless | {label: opaque_label(new_key, name) for label, name in names.items()}
    rows, unnamed = dict(read_label_rows(new_folder)), set()
    for file, cells in old.items():
        if file in new_ids:
            row, label = rows.setdefault(new_ids[file], cells | {"label": ""}), cells["label"]
            if row["label"] in ("", nameless[label]):
                row["label"] = hidden[label]
                unnamed |= {label} - names.keys() - {""}
    if rows:
        columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
        lines = ([file, *(rows[file].get(column, "") for column in columns)] for file in sorted(rows))
        with atomic_file(new_folder / LABELS) as out:
            write_rows(out, [["file", *columns], *lines])
    if unnamed:
        logger.warning(
            "warning: found no name for %d of %d classes. They stay classes, but evit evaluate --key cannot "
            "name them, and photos labelled later would not join them: run again with --names YOUR_LABELS",
            *(len(unnamed), len(classes)),
        )
    return True
