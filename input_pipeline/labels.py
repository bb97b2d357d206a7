"""Label files: the columns `file` and `label`, and any number of split columns."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from evit_base.errors import DataError
from evit_base.locations import Location
from input_pipeline.tables import Table, parse_table, read_table, text_column, write_table

SPLITS = ("train", "validation", "test", "query", "gallery")
ADVICE = "write train, validation, test, query or gallery"

#: Words that are seldom anything but a split.
PLAIN_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
WORDS = {
    **PLAIN_WORDS,
    **dict.fromkeys(("trn", "trainval"), "train"),
    "vld": "validation",
    "tst": "test",
    **dict.fromkeys(("query", "queries", "probe"), "query"),
    "gallery": "gallery",
}


def split_of(word: str) -> str:
    """The split that `word` means, in any letter case; empty if it means none."""
    return WORDS.get(word.lower(), "")


def split_within(name: str) -> str:
    """The split that the last such word of a name means, as in `cats-train-0003.tar`; empty if none does."""
    return next(filter(None, map(split_of, reversed(re.findall("[A-Za-z]+", name)))), "")


__all__ = [
    "Labels",
    "file_key",
    "labels_in",
    "merge_labels",
    "read_labels",
    "read_table",
    "warn_of_lookalikes",
    "write_table",
]

logger = logging.getLogger(__name__)

_WHOLE = re.compile(r"^\+?(-?\d+)(?:[.,]0+)?$")
_LEADING_ZEROS = re.compile(r"(?<![\d.,])0+(?=\d)")
_GAPS = re.compile(r"(?<=\w)[\s_-]+(?=\w)")
_LEADING_DOT = re.compile(r"^(\./)+")


def file_key(name: str) -> str:
    """`name` as label files are matched: NFC, trimmed, with slashes and without a leading `./`."""
    return _LEADING_DOT.sub("", unicodedata.normalize("NFC", name).strip().replace("\\", "/"))


@dataclass(frozen=True)
class Labels:
    """A label file, with one entry for each file that it names.

    Attributes:
        source: Where it was read from, for messages.
        files: Distinct names, as `file_key` gives them.
        labels: Empty for an unlabelled file.
        split_columns: `train`, `validation`, `test`, `query`, `gallery` or empty, by column name. If a
            column was asked for, it is the only one.
    """

    source: str
    files: list[str]
    labels: list[str]
    split_columns: dict[str, list[str]]

    @property
    def split_is_ambiguous(self) -> bool:
        """Whether there are several split columns, and none is simply named `split`."""
        return len(self.split_columns) > 1 and "split" not in self.split_columns

    @property
    def splits(self) -> list[str] | None:
        """The one split column, or None if there is none. Raises if a choice has to be made."""
        if self.split_is_ambiguous:
            names = ", ".join(self.split_columns)
            raise DataError(f"{self.source} has several splits ({names}): choose one with --split-column")
        return self.split_columns.get("split", next(iter(self.split_columns.values()), None))

    def rows_of(self, names: Iterable[str]) -> np.ndarray:
        """The entry for each path or id in `names`, or -1 where there is none.

        An entry that matches no name exactly may still match one in another letter case, or with the
        `.jpg` that a kept name gains.
        """
        keys = [file_key(name) for name in names]
        unused = {file: row for row, file in enumerate(self.files)}
        rows = np.fromiter((unused.get(key, -1) for key in keys), np.int64, len(keys))
        for key in keys:
            unused.pop(key, None)
        folded: dict[str, int] = {}
        for file, row in unused.items():
            folded[file.casefold()] = -1 if file.casefold() in folded else row
        for position in np.flatnonzero(rows < 0) if folded else ():
            key = keys[position].casefold()
            rows[position] = folded.get(key, folded.get(key.removesuffix(".jpg"), -1))
        return rows

    def select(self, names: Iterable[str]) -> tuple[np.ndarray, np.ndarray | None]:
        """The label and the split of each of `names`; both are empty for a name with no entry."""
        rows, splits = self.rows_of(names), self.splits
        labels = text_column([*self.labels, ""])[rows]
        return labels, None if splits is None else np.array([*splits, ""])[rows]


def read_labels(path: Location, split_column: str | None = None) -> Labels:
    """Reads a label file. With no `split_column`, keeps every column that holds splits."""
    return labels_in(path, parse_table(path, ("file", "label")), split_column)


def labels_in(path: Location, table: Table, split_column: str | None = None) -> Labels:
    """`read_labels`, for a file that is parsed already."""
    files, labels = table.columns["file"], table.columns["label"]
    if not files:
        raise DataError(f"{path} has a header and no rows: add a row for each file")
    if "" in files:
        raise DataError(
            f"{path}, line {table.lines[files.index('')]}: no file is named; add it or drop the row"
        )
    splits = split_columns(path, table, split_column)
    warn_of_lookalikes(path, labels)
    return _distinct(Labels(str(path), [file_key(file) for file in files], labels, splits), table.lines)


def merge_labels(parts: Sequence[Labels]) -> Labels:
    """Joins label files, such as those of the shards of one run. Equal labels are one class."""
    if len(parts) == 1:
        return parts[0]
    names = dict.fromkeys(name for part in parts for name in part.split_columns)
    splits = {
        name: [split for part in parts for split in part.split_columns.get(name, [""] * len(part.files))]
        for name in names
    }
    files = [file for part in parts for file in part.files]
    labels = [label for part in parts for label in part.labels]
    return _distinct(Labels(f"{parts[0].source} (with {len(parts) - 1} more)", files, labels, splits), None)


def warn_of_lookalikes(path: Location, labels: Iterable[str]) -> None:
    """Points out labels that are probably one, such as `Cat` and `cat`, or `1`, `01` and `1.0`."""
    seen: dict[str, str] = {}
    pairs = []
    for label in dict.fromkeys(labels):
        loose = _WHOLE.sub(r"\1", unicodedata.normalize("NFKC", label).casefold().rstrip("."))
        if (other := seen.setdefault(_GAPS.sub(" ", _LEADING_ZEROS.sub("", loose)), label)) != label:
            pairs.append((other[:80], label[:80]))
    if pairs:
        more = f", as are {len(pairs) - 1:,} more such pairs" if pairs[1:] else ""
        logger.warning(
            "%s: the labels %r and %r look alike, but are two classes%s: if they are one, spell them alike",
            *(path, *pairs[0], more),
        )


def _distinct(labels: Labels, lines: Sequence[int] | None) -> Labels:
    """Drops rows that repeat another, and refuses those that contradict one."""
    first: dict[str, int] = {}
    columns = {"label": labels.labels, **labels.split_columns}
    for row, file in enumerate(labels.files):
        if (earlier := first.setdefault(file, row)) == row:
            continue
        for name, cells in columns.items():
            if cells[earlier] != cells[row]:
                place = f", lines {lines[earlier]} and {lines[row]}" if lines else ""
                raise DataError(
                    f"{labels.source}{place}: {file} has {name} {cells[earlier]!r} and {cells[row]!r}; "
                    "keep one of the rows"
                )
    if len(first) == len(labels.files):
        return labels
    kept = {name: [cells[row] for row in first.values()] for name, cells in columns.items()}
    return Labels(labels.source, list(first), kept.pop("label"), kept)


# `is_valid` is left out, since it may as well say that the row is sound.
_FLAG = re.compile(
    r"(?:(?:is|in|for)[ _.-]?)?(?!valid\b)([a-z]+?)(?:[ _.-]?(?:set|split|image|img|data))?\??"
)
_TRUTH = {
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n", ""), False),
}
_SUGGESTIVE = re.compile(r"split|partition|subset|h[eo]ld.?out|(?<![a-z])(k?fold|set|eval)(?![a-z])")
_MOST_PARTS = 10


def split_columns(path: Location, table: Table, chosen: str | None) -> dict[str, list[str]]:
    """Each row's split, by column: the `chosen` column, or else all that hold splits.

    Short words, `query` and `gallery` in a column of any name, and columns of yes and no, count
    unasked only in a file with no plainer split.
    """
    others = [name for name in table.columns if name not in ("file", "label")]
    if chosen is not None:
        if (name := chosen.strip().lower()) not in others:
            choice = f"choose one of {', '.join(others)}" if others else "add it, or drop --split-column"
            raise DataError(f"{path} has no split column {chosen!r}: {choice}")
        return {name: _from_flags(table, _flags(table, [name])) or _from_words(path, table, name)}
    filled = {name: cells for name in others if any(cells := table.columns[name])}
    used = [name for name, cells in filled.items() if _is_plain(name, cells)] or [
        name for name, cells in filled.items() if all(map(split_of, filter(None, cells)))
    ]
    found = {name: _from_words(path, table, name) for name in used}
    if not found and (splits := _from_flags(table, flags := _flags(table, list(filled)))):
        logger.info("%s: the split is taken from %s", path, " and ".join(flags))
        found, used = {"split": splits}, list(flags)
    for name, cells in filled.items():
        if name not in used and _may_be_split(name, cells):
            logger.warning(
                "%s: the column %r is not read as a split%s: if it is one, put split in its name and %s",
                *(path, name, "" if found else ", so every row is both train and test", ADVICE),
            )
    return found


def _is_plain(name: str, cells: list[str]) -> bool:
    """A column with a misspelt cell still counts: passing over it would train on its test rows."""
    words = [cell.lower() for cell in cells if cell]
    known = sum(word in PLAIN_WORDS for word in words)
    named = "split" in name and (known > 0 or all(map(split_of, words)))
    return 2 * known > len(words) or name == "split" or named


def _may_be_split(name: str, cells: list[str]) -> bool:
    values = set(cells)
    hinted = _SUGGESTIVE.search(name) or split_within(name) or any(map(split_within, values))
    return len(values) <= _MOST_PARTS and bool(hinted)


def _from_words(path: Location, table: Table, name: str) -> list[str]:
    for line, cell in zip(table.lines, table.columns[name], strict=True):
        if cell and not split_of(cell):
            raise DataError(f"{path}, line {line}: {name} is {cell[:80]!r}; {ADVICE}")
    return list(map(split_of, table.columns[name]))


def _flags(table: Table, names: list[str]) -> dict[str, str]:
    """The columns of yes and no, such as `is_test`, each with the split that yes means."""
    return {
        name: split
        for name in names
        if (match := _FLAG.fullmatch(name))
        and (split := split_of(match[1]))
        and all(cell.lower() in _TRUTH for cell in table.columns[name])
    }


def _from_flags(table: Table, flags: dict[str, str]) -> list[str] | None:
    """None if there are no flags, or a row has two."""
    flagged = set(flags.values())
    if flagged == {"query"}:
        otherwise = "gallery"
    elif "train" in flagged:
        otherwise = "" if flagged & {"test", "query"} else "test"
    else:
        otherwise = "train"
    splits = []
    for cells in zip(*(table.columns[name] for name in flags), strict=True):
        raised = {split for split, cell in zip(flags.values(), cells, strict=True) if _TRUTH[cell.lower()]}
        if len(raised) > 1:
            return None
        splits.append(raised.pop() if raised else otherwise)
    return splits or None
