"""Seeded splits of a label file."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from evit_base.errors import DataError
from evit_base.locations import locate
from evit_base.outputs import check_output, replace_file
from input_pipeline.labels import UNSAID, Labels, Meanings, file_key, labels_in
from input_pipeline.tables import parse_table, read_table, with_column

UNITS = ("photos", "classes")


def split_labels(
    labels: str | Path,
    out: str | Path,
    *,
    by: str = "photos",
    test: float = 0.3,
    validation: float = 0.0,
    seed: int = 0,
    column: str = "split",
    meanings: Meanings = UNSAID,
) -> Counter[str]:
    """Writes the label file again with one more column, and returns how many photos each split has.

    All else stays as it was written. The split follows from the seed, the names and the labels, whatever
    the order of the rows. An unlabelled photo gets none.

    Args:
        by: `photos` holds out a share of every class, and `classes` a share of the classes, whole.
    """
    if by not in UNITS:
        raise DataError(f"a split cannot be by {by!r}: choose photos or classes")
    if not (test >= 0 and validation >= 0 and 0 < test + validation < 1):
        raise DataError(
            f"--test is {test} and --validation {validation}: give shares, such as 0.3, "
            "whose sum is above 0 and below 1"
        )
    if not re.fullmatch(r"\w[\w .-]*", column := column.strip()):
        raise DataError(f"--column is {column!r}: give a name of letters, digits and underscores")
    content, label_column = locate(labels).read_bytes(), meanings.label_column or "label"
    table = parse_table(labels, ("file", label_column), content)
    if column.lower() in table.columns:
        raise DataError(f"{labels} has a column {column!r} already: give another name with --column")
    own = table._replace(columns={name: table.columns[name] for name in ("file", label_column)})
    known, shares = labels_in(labels, own, meanings), {"test": test, "validation": validation}
    files = list(map(file_key, table.columns["file"]))
    splits = _assign(known, dict(zip(files, table.columns[label_column], strict=True)), by, shares, seed)
    counts = Counter(splits.get(file, "") for file in known.files)
    if empty := [split for split, share in shares.items() if share and not counts[split]]:
        raise DataError(
            f"{labels} has too few labelled {by} for a {empty[0]} split: add more, raise --{empty[0]}, "
            "or change --by"
        )
    check_earlier_split(out, table.columns, [column.lower()], [labels])
    replace_file(out, with_column(labels, content, table, column, [splits.get(file, "") for file in files]))
    return counts


def check_earlier_split(
    out: str | Path, columns: Mapping[str, list[str]], added: Sequence[str], inputs: Iterable[str | Path] = ()
) -> None:
    """Refuses to replace any file but one that has these `columns`, and the `added` ones."""

    def is_ours(path: Path) -> bool:
        try:
            there = read_table(path, [*columns, *added])
        except DataError:
            return False
        return {name: cells for name, cells in there.items() if name not in added} == columns

    check_output(out, inputs, is_ours, "is not an earlier split of these labels")


def _assign(
    labels: Labels, written: Mapping[str, str], by: str, shares: Mapping[str, float], seed: int
) -> dict[str, str]:
    """The split of each labelled file. The seed goes with the labels as they are `written`, by file."""
    members: dict[str, list[str]] = {}
    for file, label in zip(labels.files, labels.labels, strict=True):
        if label:
            members.setdefault(label, []).append(file)
    classes = {min(map(written.__getitem__, files)): files for files in members.values()}
    order = _shuffled(classes, seed)
    if by == "photos":
        return _deal([_shuffled(classes[label], seed) for label in order], shares)
    return {file: split for label, split in _deal([order], shares).items() for file in classes[label]}


def _shuffled(names: Iterable[str], seed: int) -> list[str]:
    """Ordered by a hash, which unlike NumPy's generators will be the same in every release."""
    return sorted(names, key=lambda name: hashlib.sha256(f"{seed}/{name}".encode()).digest())


def _deal(groups: list[list[str]], shares: Mapping[str, float]) -> dict[str, str]:
    """Gives each split its share of every group, and keeps one of each to train on.

    What rounding takes from one group goes to the next, so that many small groups add up rightly.
    """
    splits: dict[str, str] = {}
    owed = dict.fromkeys(shares, 0.0)
    for group in groups:
        dealt: list[str] = []
        for split, share in shares.items():
            wanted = owed[split] + share * len(group)
            count = max(round(wanted), 0)
            owed[split] = wanted - count
            dealt += [split] * count
        dealt = dealt[: len(group) - 1]
        splits.update(zip(group, dealt + ["train"] * (len(group) - len(dealt)), strict=True))
    return splits
