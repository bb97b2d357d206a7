"""What a label or a split word means, whichever source it comes from, and the reader of label files.

What can be read in two ways is refused, and `Meanings` says which was meant.
"""

import itertools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from evit_base.errors import DataError
from evit_base.locations import Location
from input_pipeline.tables import Table, parse_table, text_column

logger = logging.getLogger(__name__)

SPLITS = ("train", "validation", "test", "query", "gallery")
ADVICE = "write train, validation, test, query or gallery"
#: As the split column, it says that no column is one.
NO_COLUMN = "none"
#: A column with more values than this is no split, unless it is named or chosen as one.
MOST_PARTS = 20
#: The name of a column that numbers the classes, beside one that names them.
CLASS_NUMBERS = re.compile(r"(class|label)[ _]?(id|idx|index|number)|wnid|synset")

# Words that are seldom anything but a split.
_PLAIN_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORDS = {
    **_PLAIN_WORDS,
    **dict.fromkeys(("trn", "trainval"), "train"),
    "vld": "validation",
    "tst": "test",
    **dict.fromkeys(("query", "queries", "probe"), "query"),
    "gallery": "gallery",
}
# These name a split, and leave open which.
_VAGUE_WORDS = ("holdout", "heldout", "eval", "evaluation", "minival", "restval", "testdev", "traintest")
_FILLER = re.compile(r"(?:data)?(?:sets?|splits?|images?|imgs?|photos|pictures|jpe?gs?|png)?")
_WORD = re.compile(r"(?i:h[eo]ld[ _-]?out|trainval)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+")

_NO_VALUE = re.compile(
    r"(?i:#N/?[AV]|#(?:VALUE|REF|NAME|NUM|NULL|DIV/0)[!?]|[<(](?:NA|null|none|blank)[>)]|N/A|n\.a\.|_?unlabell?ed)"
    r"|\\N|NULL|null|-?(?:nan|NaN|NAN)|NaT"
)
_PERHAPS_NO_VALUE = re.compile(r"(?i:na|nan|null|none|nil|unknown|undefined|missing)|[-\u2013\u2014?.]+")
_USUAL_NEGATIVES = ("-1", "-99", "-100", "-999", "-9999")
_NUMBER = re.compile(r"[+-]?[0-9]+(?:[.,][0-9]+)?")
# As pandas, spreadsheets and NumPy write a whole number. `1.000` may be a thousand.
_FLOAT = re.compile(r"[+-]?[0-9]{1,30}(?:[.,]00?|\.0{4,}|(?:\.[0-9]+)?[eE][+-][0-9]{2})")


def tidy(text: str) -> str:
    """`text` trimmed and in NFC, with a whole number such as `3.0` as `3`."""
    text = unicodedata.normalize("NFC", text).strip().strip("\ufeff\u200b\0")
    number = text.replace("\u2212", "-")
    if _FLOAT.fullmatch(number) and (value := Decimal(number.replace(",", "."))) == int(value):
        return str(int(value))
    return number if _NUMBER.fullmatch(number) else text


@dataclass(frozen=True)
class Meanings:
    """What the owner says that a source's columns and words mean.

    Attributes:
        label_column: The column or field that holds the labels, if it is not the usual one.
        split_column: The one column to take the split from, or `none`.
        missing: Further words that mean no label.
        real: Words that are classes, though they look like no label or like a split's folder.
        lookalikes: `merge` or `keep` labels such as `Cat` and `cat`.
        splits: The split, or an empty string for none, that each of these words means. The empty word
            stands for a photo that names no split.
    """

    label_column: str | None = None
    split_column: str | None = None
    missing: Collection[str] = ()
    real: Collection[str] = ()
    lookalikes: str | None = None
    splits: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for word, split in self.splits.items():
            if split and not split_of(split):
                raise DataError(f"{word!r} cannot mean {split!r}, which is no split: {ADVICE}")
        if self.lookalikes not in (None, "merge", "keep"):
            raise DataError(f"lookalikes is {self.lookalikes!r}: choose merge or keep")
        tidied = {
            "label_column": self.label_column and tidy(self.label_column).lower(),
            "split_column": self.split_column and tidy(self.split_column).lower(),
            "missing": frozenset(
                map(tidy, [self.missing] if isinstance(self.missing, str) else self.missing)
            ),
            "real": frozenset(map(tidy, [self.real] if isinstance(self.real, str) else self.real)),
            "splits": {tidy(word).lower(): split_of(split) for word, split in self.splits.items()},
        }
        vars(self).update(tidied)
        if both := set(self.missing) & set(self.real):
            raise DataError(f"{min(both)!r} is given both as a missing and as a real label: drop one")


UNSAID = Meanings()


def classes_of(
    labels: Iterable[str],
    where: Callable[[str], str],
    meanings: Meanings = UNSAID,
    declared: Collection[str] = (),
) -> dict[str, str]:
    """The class of each of a source's `labels`, which is empty for one that means no label.

    Args:
        where: The place of a label in the source, for messages.
        declared: Names from a dataset's own list of classes. Each is a class, however it is spelled.
    """
    texts = {label: tidy(label) for label in dict.fromkeys(labels)}
    spelled = {text: label for label, text in reversed(texts.items())}
    known = {*meanings.real, *declared}
    missing, doubtful = _no_labels({*spelled} - {"", *meanings.missing}, known)
    if doubtful:
        first, *others = sorted(doubtful)
        raise DataError(
            f"{where(spelled[first])}: the label {first!r} may be a class or mean no label"
            f"{f', as may {_listed(others)}' if others else ''}: "
            "say which, with --real-label or --missing-label"
        )
    if words := [text for text in missing if not (_NO_VALUE.fullmatch(text) or _is_negative(text))]:
        place = where(spelled[min(words)])
        logger.info("%s: read %s as no label (--real-label makes a class)", place, _listed(words))
    classes = {text: "" if text in missing or text in meanings.missing else text for text in spelled}
    alike: dict[str, list[str]] = {}
    for text in filter(None, classes.values()) if meanings.lookalikes != "keep" else ():
        alike.setdefault(_loosely(text), []).append(text)
    for group in alike.values():
        if len(group) > 1 and not known.issuperset(group):
            first, second, *_ = sorted(group, key=lambda text: (text not in known, len(text), text))
            if not meanings.lookalikes:
                raise DataError(lookalike_message(where(spelled[second]), first, second))
            classes |= {text: first for text in group if text not in known}
    return {label: classes[text] for label, text in texts.items()}


def check_one_number(source: str, numbered: Iterable[tuple[str, str, str]], meanings: Meanings) -> None:
    """Refuses a name that two classes may share. `numbered` has a label, a column and its number there."""
    first: dict[tuple[str, str], str] = {}
    for label, column, cell in numbered if not meanings.label_column else ():
        number = tidy(cell)
        if label and number and (other := first.setdefault((label, column), number)) != number:
            raise DataError(
                f"{source}: the label {label[:80]!r} has {column} {other[:40]!r} and {number[:40]!r}, so "
                f"it may be one class or two: choose with --label-column label or --label-column {column}"
            )


def lookalike_message(place: str, first: str, second: str) -> str:
    return (
        f"{place}: the labels {first[:80]!r} and {second[:80]!r} may be one class or two: "
        "say which, with --lookalikes merge or --lookalikes keep"
    )


def without_missing(labels: np.ndarray, real: Collection[str] = ()) -> np.ndarray:
    """`labels`, with those emptied that surely mean no label. For what is stored, and must open."""
    texts = {label: tidy(label) for label in set(labels.tolist())}
    missing = _no_labels({*texts.values()} - {""}, real)[0]
    if not missing:
        return labels
    return text_column(["" if texts[label] in missing else label for label in labels.tolist()])


def may_mean_no_label(label: str) -> bool:
    """Whether it could, in some company."""
    text = tidy(label)
    return bool(_NO_VALUE.fullmatch(text) or _PERHAPS_NO_VALUE.fullmatch(text) or _is_negative(text))


def _no_labels(texts: set[str], known: Collection[str]) -> tuple[set[str], set[str]]:
    """Those that surely mean no label beside the others, and those that may."""
    suspects = {text for text in texts if text not in known and may_mean_no_label(text)}
    classes, negatives = texts - suspects, set(filter(_is_negative, suspects))
    missing = set(filter(_NO_VALUE.fullmatch, suspects))
    # Classes run from -3 to 3, or are -1 and +1, as often as a file has a mark of its own for none.
    is_scale = any(_is_negative(text) and text not in _USUAL_NEGATIVES for text in texts)
    if not is_scale and not (negatives == {"-1"} and classes in ({"1"}, {"+1"})):
        missing |= negatives
    if all(map(_NUMBER.fullmatch, classes)):
        missing |= suspects - negatives
    elif not any(text.isupper() and len(text) < 6 for text in classes):
        # Beside codes such as EU, it is North America or Namibia.
        missing |= suspects & {"NA"}
    return missing, suspects - missing


def _is_negative(text: str) -> bool:
    return text.startswith("-") and bool(_NUMBER.fullmatch(text))


def _loosely(text: str) -> str:
    """What is left of a label without its letter case, its leading zeros and its choice of gaps."""
    text = unicodedata.normalize("NFKC", text).casefold().rstrip(".") or text
    text = re.sub(r"^\+?(-?\d+)(?:[.,]0+)?$", r"\1", text)
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", re.sub(r"(?<![\d.,])0+(?=\d)", "", text))


def _listed(words: Iterable[str]) -> str:
    shown = [repr(word[:40]) for word in sorted(words)]
    return ", ".join(shown[:5]) + (f" and {len(shown) - 5:,} more" if shown[5:] else "")


def split_of(word: str) -> str:
    """The split that `word` means, in any letter case; empty if it means none."""
    return _WORDS.get(word.lower(), "")


def words_in(name: str) -> tuple[list[str], list[str]]:
    """The words of a name that speak of a split, and its other words but for those like `set` or `images`.

    So `cats-TestImages-03.tar` has `test`, and `cats` and `tar`.
    """
    of_splits, others = [], []
    for word in (re.sub("[ _-]", "", found.lower()) for found in _WORD.findall(name)):
        stems = (stem for stem in (*_WORDS, *_VAGUE_WORDS) if word.startswith(stem))
        if stem := next((stem for stem in stems if _FILLER.fullmatch(word, len(stem))), None):
            of_splits.append(stem)
        elif not _FILLER.fullmatch(word):
            others.append(word)
    return of_splits, others


def split_in(place: str, names: Sequence[str], meanings: Meanings = UNSAID) -> str:
    """The split that the `names` along a path give, outermost first; empty if they give none."""
    words = [words_in(name)[0] for name in names]
    for name in reversed(names):
        for word in (name.lower(), *reversed(_WORD.findall(name))):
            if word and word.lower() in meanings.splits:
                return meanings.splits[word.lower()]
    *outer, splits = [set(map(split_of, each)) for each in words if each] or [set[str]()]
    # A folder such as `train_val` leaves the choice to the names inside it.
    splits = splits.union(*(each for each in outer if len(each) == 1 or not splits <= each))
    if splits & {"query", "gallery"}:
        splits.discard("test")
    if "train" not in splits and splits != {""}:
        splits.discard("")
    if len(splits) > 1 or "" in splits:
        found = list(dict.fromkeys(word for each in words for word in each))
        raise DataError(
            f"{place} names {'several splits' if found[1:] else 'no split that is known'} "
            f"({', '.join(found)}): rename it, or say what holds, as in --split-word {found[-1]}=test"
        )
    return splits.pop() if splits else meanings.splits.get("", "")


# `is_valid` is left out, since it may as well say that the row is sound.
_FLAG = re.compile(
    r"(?:(?:is|in|for)[ _.-]?)?(?!valid\b)([a-z]+?)(?:[ _.-]?(?:set|split|image|img|data))?\??"
)
_YES, _NO = ("1", "true", "t", "yes", "y", "x"), ("0", "false", "f", "no", "n")
_SPLIT_NAME = re.compile(r"split|partition|subset|h[eo]ld.?out|(?<![a-z])(k?fold|set|eval)(?![a-z])")
_CLASS_NAME = re.compile("class|label|categor|name")


class SplitColumn(NamedTuple):
    """The `columns` that together give a split: one of words, or several of yes and no.

    Attributes:
        flags: For those of yes and no, the split that each one's yes means.
        marked: Those of them that never say no, so that an empty cell does.
    """

    columns: tuple[str, ...]
    flags: tuple[str, ...] = ()
    marked: tuple[str, ...] = ()

    def read(self, place: str, cells: Sequence[str], meanings: Meanings) -> str:
        """The split of the row at `place`, which has these `cells`."""
        if not self.flags:
            if (split := _split_of_cell(cells[0], meanings)) is None:
                raise DataError(
                    f"{place}: {self.columns[0]} is {cells[0][:80]!r}; {ADVICE}, or say what it means with "
                    f"--split-word WORD=SPLIT (--split-column {NO_COLUMN}, if this is no split)"
                )
            return split
        answers = [tidy(cell).lower() for cell in cells]
        raised = {split for split, answer in zip(self.flags, answers, strict=True) if answer in _YES}
        if raised & {"query", "gallery"}:
            raised.discard("test")
        if len(raised) > 1:
            raise DataError(
                f"{place}: the columns {', '.join(self.columns)} put it in {' and '.join(sorted(raised))}: "
                "keep one yes, or choose a column with --split-column"
            )
        if raised:
            return raised.pop()
        pairs = zip(self.columns, answers, strict=True)
        if not all(answer in _NO or (not answer and name in self.marked) for name, answer in pairs):
            return ""
        if "train" in self.flags:
            return "" if {"test", "query"} & {*self.flags} else "test"
        return "gallery" if {*self.flags} == {"query"} else "train"


def is_named_as_split(column: str) -> bool:
    return bool(_SPLIT_NAME.search(column))


def find_splits(
    source: str, values: Mapping[str, Counter[str]], meanings: Meanings, *, is_divided: bool = False
) -> dict[str, SplitColumn]:
    """The splits among a table's columns, by name, from how often each column has each of its `values`.

    With no split every row would train, so a column that may be one is then refused.

    Args:
        is_divided: Whether the rows' paths hold some of them out already.
    """
    if (chosen := meanings.split_column) is not None:
        if chosen in values:
            return {chosen: _flags(values, [chosen], meanings) or SplitColumn((chosen,))}
        if chosen == NO_COLUMN:
            return {}
        choice = f"choose one of {', '.join(values)}" if values else "add it, or drop --split-column"
        raise DataError(f"{source} has no split column {chosen!r}: {choice}")
    filled = {name: cells for name, cells in values.items() if not all(map(_is_blank, cells))}
    found = {name: SplitColumn((name,)) for name in filled if _holds_words(name, filled[name], meanings)}
    used = set(found)
    if "split" not in found and (flags := _flags(filled, [*filled], meanings)):
        logger.info("%s: a split is taken from %s", source, " and ".join(flags.columns))
        found[flags.columns[0] if found else "split"] = flags
        used.update(flags.columns)
    for name, cells in filled.items() if "split" not in used else ():
        if name not in used and _may_be_split(name, cells) and ("split" in name or not (found or is_divided)):
            raise DataError(
                f"{source}: the column {name!r} may be a split, and holds {_listed(filter(None, cells))}: "
                f"say what those mean with --split-word WORD=SPLIT, or give --split-column {NO_COLUMN}"
            )
    return found


def _is_blank(cell: str) -> bool:
    return cell in ("", "NA", "None") or bool(_NO_VALUE.fullmatch(cell))


def _split_of_cell(cell: str, meanings: Meanings) -> str | None:
    """None for a word that is not known."""
    if (word := tidy(cell).lower()) in meanings.splits:
        return meanings.splits[word]
    return "" if _is_blank(cell) else split_of(word) or None


def _holds_words(name: str, cells: Counter[str], meanings: Meanings) -> bool:
    """A column with a misspelt cell still counts: passing over it would train on its test rows."""
    plain = sum(count for cell, count in cells.items() if cell.lower() in _PLAIN_WORDS)
    if len(cells) > MOST_PARTS and not plain:
        return name == "split"
    words = {cell: count for cell, count in cells.items() if not _is_blank(cell)}
    if name == "split" or ("split" in name and plain) or 2 * plain > sum(words.values()):
        return True
    is_known = all(_split_of_cell(cell, meanings) is not None for cell in words)
    return is_known and (all(map(split_of, words)) or _may_be_split(name, cells))


def _may_be_split(name: str, cells: Counter[str]) -> bool:
    if len(cells) > MOST_PARTS:
        return False
    if is_named_as_split(name) or (words_in(name)[0] and len(cells) <= 3):
        return True
    # A note such as `test shot` on a few rows is no split, and `PublicTest` beside `Training` is.
    found = {cell: words_in(cell) for cell in cells if len(cell) <= 40}
    hinted = [cell for cell, (of_splits, _) in found.items() if of_splits]
    if {*hinted} <= {"train", "Train"} and (len(cells) > 3 or _CLASS_NAME.search(name)):
        # A vehicle, among the names of classes.
        return False
    return (
        any(not found[cell][1] for cell in hinted) or 2 * sum(map(cells.__getitem__, hinted)) > cells.total()
    )


def _flags(values: Mapping[str, Counter[str]], names: list[str], meanings: Meanings) -> SplitColumn | None:
    """Those of `names` that hold yes and no, as `is_test` does, unless the owner gave those a meaning."""
    flags, marked = {}, []
    for name in names:
        if (match := _FLAG.fullmatch(name)) and (split := split_of(match[1])):
            answers = {tidy(cell).lower() for cell in values[name] if not _is_blank(cell)}
            if answers <= {*_YES, *_NO} and not (answers and answers <= meanings.splits.keys()):
                flags[name] = split
                marked += [name] * answers.isdisjoint(_NO)
    return SplitColumn(tuple(flags), tuple(flags.values()), tuple(marked)) if flags else None


def file_key(name: str) -> str:
    """`name` as label files are matched: NFC, trimmed, with slashes and without a leading `./`."""
    key = unicodedata.normalize("NFC", name).strip().replace("\\", "/")
    return re.sub(r"^(\./)+", "", key) if key.startswith("./") else key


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

    def __fspath__(self) -> str:
        return self.source

    __str__ = __fspath__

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
        keys, entries = list(map(file_key, names)), dict(zip(self.files, itertools.count()))
        rows = np.fromiter(map(entries.get, keys, itertools.repeat(-1)), np.int64, len(keys))
        unused = np.flatnonzero(np.bincount(rows + 1, minlength=len(self.files) + 1)[1:] == 0)
        folded: dict[str, int] = {}
        for row in unused.tolist() if (rows < 0).any() else ():
            file = self.files[row].casefold()
            folded[file] = -1 if file in folded else row
        for position in np.flatnonzero(rows < 0) if folded else ():
            key = keys[position].casefold()
            rows[position] = folded.get(key, folded.get(key.removesuffix(".jpg"), -1))
        return rows

    def select(self, names: Iterable[str]) -> tuple[np.ndarray, np.ndarray | None]:
        """The label and the split of each of `names`; both are empty for a name with no entry."""
        rows, splits = self.rows_of(names), self.splits
        labels = text_column([*self.labels, ""])[rows]
        return labels, None if splits is None else np.array([*splits, ""])[rows]


#: A label file, or what `read_labels` made of it.
LabelFile = Location | Labels


def read_labels(
    path: LabelFile, split_column: str | None = None, meanings: Meanings = UNSAID, *, needs_split: bool = True
) -> Labels:
    """Reads a label file. With no `split_column`, keeps every column that holds splits.

    What it returns may stand for the file wherever a function takes one.

    Args:
        needs_split: Without it, a file with no split may lack the chosen column, which is another source's.
    """
    if isinstance(path, Labels):
        return path
    meanings = replace(meanings, split_column=split_column or meanings.split_column)
    table = parse_table(path, ("file", meanings.label_column or "label"))
    if not needs_split and meanings.split_column not in (None, NO_COLUMN, *table.columns):
        unsplit = labels_in(path, table, replace(meanings, split_column=None))
        if not unsplit.split_columns:
            return unsplit
    return labels_in(path, table, meanings)


def labels_in(path: Location, table: Table, meanings: Meanings = UNSAID) -> Labels:
    """`read_labels`, for a file that is parsed already."""
    columns = dict(table.columns)
    files, labels = columns.pop("file"), columns.pop(meanings.label_column or "label", None)
    if labels is None:
        raise DataError(f"{path}: the column file cannot hold the labels too: give another --label-column")
    if not files:
        raise DataError(f"{path} has a header and no rows: add a row for each file")
    if "" in files:
        raise DataError(
            f"{path}, line {table.lines[files.index('')]}: no file is named; add it or drop the row"
        )
    columns.pop("label", None)
    splits = {}
    counts = {name: Counter(cells) for name, cells in columns.items()}
    for name, column in find_splits(str(path), counts, meanings).items():
        read: dict[tuple[str, ...], str] = {}
        rows = list(zip(*(columns[each] for each in column.columns), strict=True))
        for line, cells in zip(table.lines, rows, strict=True):
            if cells not in read:
                read[cells] = column.read(f"{path}, line {line}", cells, meanings)
        splits[name] = [read[cells] for cells in rows]
    classes = classes_of(labels, lambda label: f"{path}, line {table.lines[labels.index(label)]}", meanings)
    numbered = (
        (classes[label], name, cell)
        for name in filter(CLASS_NUMBERS.fullmatch, columns)
        for label, cell in zip(labels, columns[name], strict=True)
    )
    check_one_number(str(path), numbered, meanings)
    found = Labels(str(path), list(map(file_key, files)), [classes[label] for label in labels], splits)
    return _distinct(found, table.lines)


def _distinct(labels: Labels, lines: Sequence[int]) -> Labels:
    """Drops rows that repeat another, and refuses those that contradict one."""
    if len(set(labels.files)) == len(labels.files):
        return labels
    first: dict[str, int] = {}
    columns = {"label": labels.labels, **labels.split_columns}
    for row, file in enumerate(labels.files):
        if (earlier := first.setdefault(file, row)) == row:
            continue
        for name, cells in columns.items():
            if cells[earlier] != cells[row]:
                raise DataError(
                    f"{labels.source}, lines {lines[earlier]} and {lines[row]}: {file} has {name} "
                    f"{cells[earlier]!r} and {cells[row]!r}; keep one of the rows"
                )
    kept = {name: [cells[row] for row in first.values()] for name, cells in columns.items()}
    return Labels(labels.source, list(first), kept.pop("label"), kept)
