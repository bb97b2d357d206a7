"""Finds each photo's label and splits: in a label file, in its folders, or in its dataset."""

import itertools
import json
import logging
import posixpath
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import IO

import numpy as np

from evit_base.errors import DataError, printable_name
from evit_jax.cipher.dataset_formats import TfdsReader
from evit_jax.cipher.datasets import Dataset
from evit_jax.cipher.label_file import LabelRow
from evit_jax.cipher.report import counted
from evit_jax.cipher.sources import Source, has_photo_name
from evit_jax.jpeg.rendition import is_picture
from input_pipeline.labels import (
    CLASS_NUMBERS,
    MOST_PARTS,
    NO_COLUMN,
    UNSAID,
    Labels,
    Meanings,
    SplitColumn,
    check_one_number,
    classes_of,
    find_splits,
    read_labels,
    split_in,
    split_of,
    words_in,
)

logger = logging.getLogger(__name__)

FOLDERS = "folders"

_HIDDEN = re.compile(
    r"\..*|__MACOSX|__pycache__|\$RECYCLE\.BIN|RECYCLER|System Volume Information|lost\+found"
    r"|[#@](recycle|snapshot|Recently-Snapshot)",
    re.I,
)
_CONTAINER = re.compile(r"(jpe?g|png)?[ _-]?(images?|imgs?|photos|pictures|data)?", re.I)
_ANNOTATIONS = re.compile(
    r"(annotation|mask|trimap|label)s?|seg(mim|ments|mentation\w*)?|gt|ground.?truth", re.I
)
_PART = re.compile(r"train(ing)?([ _-]?(set|data))?|(fold|split|partition|subset)[ _-]?\d+", re.I)
_LIST = re.compile(r"([^.]+)\.(txt|lst|csv|tsv|json|jsonl|mat|pkl)", re.I)
_SHARD = re.compile(r"\d-of-\d|(?<![a-z])(shard|part|chunk|data)s?[ _.-]?\d", re.I)
# A lone `gallery`, `training` or `valid` is as likely someone's album or class.
_ALBUMS = {"training", "valid", "dev", "gallery", "probe", "queries", "trn", "tst", "vld"}
_MOST_FIELDS = 256

Folder = tuple[str, ...]


class _Layout:
    """What the folders of one tree mean.

    A folder is a split if a sibling is another split, or if it is the only way into the tree. So `train/`
    beside `car/` is a class of vehicles.
    """

    def __init__(self, folders: Iterable[str], meanings: Meanings) -> None:
        """`folders` are the relative paths, with slashes, of those that hold photos."""
        self._meanings = meanings
        self._children: dict[Folder, set[str]] = {}
        for parts in (tuple(folder.split("/")) for folder in folders if folder):
            for depth, part in enumerate(parts if not any(map(_HIDDEN.fullmatch, parts)) else ()):
                self._children.setdefault(parts[:depth], set()).add(part)
        for children in self._children.values():
            if any(map(_CONTAINER.fullmatch, children)):
                children -= set(filter(_ANNOTATIONS.fullmatch, children)) - set(meanings.real)
        #: A folder such as `images` is a class if it ever has a sibling.
        self._classes = {
            child for children in self._children.values() if len(children) > 1 for child in children
        }
        self._splits: set[Folder] = set()
        for parent in sorted(self._children, key=len):
            self._splits |= {(*parent, child) for child in self._splits_in(parent)}
        # One class may have `train/` alone, where the others have `test/` too.
        beside = {(len(split), split[-1]) for split in self._splits if not self._is_trunk(split[:-1])}
        for parent, children in self._children.items():
            self._splits |= {(*parent, child) for child in children if (len(parent) + 1, child) in beside}

    def _splits_in(self, parent: Folder) -> set[str]:
        children, said = self._children[parent], self._meanings.splits
        words = {child: words_in(child) for child in children if child not in self._meanings.real}
        kinds: dict[Folder, dict[str, Folder]] = {}
        for child, (of_splits, others) in words.items():
            if of_splits:
                splits = tuple(split_of(word) or word for word in of_splits)
                kinds.setdefault(tuple(others), {})[child] = splits
        # `cars_train` and `cars_test` are splits, and `bullet_train` and `test_tube` are classes.
        named = {
            child: splits
            for others, kind in kinds.items()
            if not others or len({*kind.values()}) > 1
            for child, splits in kind.items()
        }
        outer = [parent[depth - 1] for depth in range(1, len(parent) + 1) if parent[:depth] in self._splits]
        is_open = self._is_trunk(parent) or bool(outer)
        if len(children) == 1:
            child = next(iter(children))
            is_first = not outer and child in named and not _ALBUMS & {*words[child][0]}
            found = children if (is_first and is_open) or child in outer else set()
        else:
            named |= {child: (said[child.lower()],) for child in words if child.lower() in said}
            has_classes = any((*parent, child) in self._children for child in named)
            is_among_classes = is_open and not has_classes and len(named) < len(children)
            found = set(named) if len({*named.values()}) > 1 and not is_among_classes else set()
        return found | {child for child in words if child.lower() in said and not (outer and split_of(child))}

    @property
    def is_divided(self) -> bool:
        """Whether the tree has several splits, or may have."""
        return len({split[-1] for split in self._splits}) > 1 or bool(self._parts)

    @cached_property
    def _parts(self) -> list[tuple[str, str]]:
        """Folders such as `train` or `fold1`, in no split, each with a sibling that has its classes."""
        parts = []
        for folder, children in self._children.items() if not self._splits else ():
            if folder and _PART.fullmatch(folder[-1]) and folder[-1] not in self._meanings.real:
                classes = {child for child in children if not _CONTAINER.fullmatch(child)}
                for sibling in sorted(self._children[folder[:-1]] - {folder[-1]}):
                    if classes & self._children.get((*folder[:-1], sibling), set()):
                        parts.append((folder[-1], sibling))
        return sorted(parts)

    def _is_trunk(self, folder: Folder) -> bool:
        """Whether every photo of the tree lies below this folder."""
        return all(len(self._children[folder[:depth]]) == 1 for depth in range(len(folder)))

    def meaning(self, folder: str, outer: Sequence[str] = ()) -> tuple[str, str] | None:
        """The label and the split of a photo in `folder`, or None where photos are no examples.

        `outer` are the names that lead to the tree, if they may name a split too.
        """
        parts = tuple(filter(None, folder.split("/")))
        if not all(part in self._children.get(parts[:depth], ()) for depth, part in enumerate(parts)):
            return None
        splits, kept, is_class = [], [], False
        for depth, part in enumerate(parts, 1):
            is_trunk, is_real = self._is_trunk(parts[:depth]), part in self._meanings.real
            is_container = _CONTAINER.fullmatch(part) and part not in self._classes and not is_real
            if parts[:depth] in self._splits:
                splits.append(part)
                # A folder above the splits is a class only if it has peers.
                is_class = is_class and not self._is_trunk(parts[: depth - 1])
            elif is_trunk:
                kept.append(part)
                is_class = is_real or not _CONTAINER.fullmatch(re.split("[ _-]", part)[-1])
            elif not is_container:
                kept.append(part)
                is_class = True
        if parts in self._splits and self._has_classes(parts[:-1]):
            is_class = False
        place = printable_name("/".join([*outer, *parts]))
        split = split_in(place, [*outer, *splits], self._meanings)
        if self._parts and not split:
            part, sibling = (printable_name(name) for name in self._parts[0])
            raise DataError(
                f"{part} and {sibling} hold folders of the same names, so they may be splits: "
                f"say which with --split-word FOLDER=SPLIT, or give --real-label {part}"
            )
        if split == "train" or not (split or self._splits):
            self._check_not_held_out(place, kept)
        return "/".join(kept) * is_class, split

    def split(self, folder: str, outer: Sequence[str] = ()) -> str:
        return (self.meaning(folder, outer) or ("", ""))[1]

    def _has_classes(self, parent: Folder) -> bool:
        """Whether any of the splits in `parent` holds folders of classes."""
        splits = (folder for child in self._children[parent] if (folder := (*parent, child)) in self._splits)
        return any(
            not _CONTAINER.fullmatch(name) for split in splits for name in self._children.get(split, ())
        )

    def _check_not_held_out(self, place: str, parts: Iterable[str]) -> None:
        for part in parts:
            of_splits, others = words_in(part)
            is_held_out = any(split_of(word) != "train" for word in set(of_splits) - _ALBUMS)
            if is_held_out and not others and part not in self._meanings.real:
                raise DataError(
                    f"{place}: the folder {part!r} may be a class or a split, and its photos would be "
                    "trained on: say which, with --real-label or --split-word FOLDER=SPLIT"
                )


def _begins_as_picture(source: Source, name: str) -> bool:
    with suppress(OSError), Path(source.root, name).open("rb") as file:
        return is_picture(file)
    return False


def _check_no_lists(names: Iterable[str]) -> None:
    """CUB keeps its split in lists, and Stanford Online Products its classes too."""
    splits: dict[tuple[str, ...], set[str]] = {}
    for name in sorted(names):
        folder, base = posixpath.split(name)
        if match := _LIST.fullmatch(base):
            of_splits, others = words_in(match[1])
            siblings = splits.setdefault((folder, *others), set())
            siblings.update(filter(None, map(split_of, of_splits)))
            is_named = re.search("split|partition", base, re.I) and (of_splits or not others)
            if len(siblings) > 1 or is_named or base.startswith("gnd_"):
                raise DataError(
                    f"{printable_name(name)} suggests that the split and the classes are in lists, and not "
                    "in the folders: give them as a label file, or go by the folders with "
                    f"--split-column {NO_COLUMN}"
                )


def folder_labels(places: Mapping[str, tuple[str, Folder]], meanings: Meanings) -> Labels:
    """`places` has each photo's folder, and the names outside the tree that may give its split."""
    shown = {place for name, place in places.items() if has_photo_name(name)} or {*places.values()}
    layout = _Layout({folder for folder, _ in shown}, meanings)
    found = {place: meaning for place in sorted({*places.values()}) if (meaning := layout.meaning(*place))}
    # What all classes share is no part of what tells them apart.
    shared = posixpath.commonpath([posixpath.dirname(label) for label, _ in found.values() if label] or [""])
    own = {label: label.removeprefix(shared).lstrip("/") for label, _ in found.values()}
    classes = classes_of(own.values(), lambda label: printable_name(posixpath.join(shared, label)), meanings)
    names = {label: classes[name] and posixpath.join(shared, classes[name]) for label, name in own.items()}
    has_splits = any(split for _, split in found.values())
    if not has_splits and not any(names.values()):
        raise DataError(
            "--labels folders found no photo in a subfolder that names a class: "
            "make one for each label, or give a CSV"
        )
    outside = [place[0] for place, (label, split) in found.items() if label and not split]
    if has_splits and outside:
        if not any(label and split for label, split in found.values()):
            raise DataError(
                f"the splits' folders hold no classes, and {printable_name(outside[0])} is in no split: "
                "name its split with --split-word FOLDER=SPLIT, or give a label file"
            )
        _warn_of_no_split(outside[0])
    # A row with nothing in it undoes what an earlier run took a hidden folder for.
    files = [name for name, (folder, _) in places.items() if folder or has_splits]
    meant = [found.get(places[name], ("", "")) for name in files]
    splits = {"split": [split for _, split in meant]} if has_splits else {}
    return Labels("the folders", files, [names.get(label, "") for label, _ in meant], splits)


def _warn_of_no_split(example: str) -> None:
    logger.warning(
        "some photos, such as those in %s, are in no split, and will be neither trained nor tested on: "
        "--split-word gives them one",
        printable_name(example),
    )


def _place_in(dataset: Dataset, file: str, member: str) -> tuple[str, Folder]:
    """A member with no folder has its file for one, as in ImageNet, unless that file is a shard."""
    above, base = posixpath.split(file)
    of_splits, others = words_in(stem := base.partition(".")[0])
    if folder := posixpath.dirname(member):
        return folder, tuple(dataset.split_names(file))
    if _SHARD.search(base) or (of_splits and (not others or stem[-1].isdigit())):
        return above, tuple(dataset.split_names(file))
    return file, ()


def _from_table(table: Labels, names: list[str], short_names: list[str], is_whole: bool) -> Labels:
    rows = table.rows_of(names)
    if short_names is not names:
        by_short = np.where(rows < 0, table.rows_of(short_names), -1)
        if (shared := np.flatnonzero(np.bincount(by_short[by_short >= 0]) > 1)).size:
            first, second = (printable_name(names[at]) for at in np.flatnonzero(by_short == shared[0])[:2])
            raise DataError(
                f"{table} has one row for both {first} and {second}: name each by that whole path"
            )
        rows = np.maximum(rows, by_short)
    pairs = [(name, row) for name, row in zip(names, rows.tolist(), strict=True) if row >= 0]
    used = {row for _, row in pairs}
    if not used:
        example = f", such as {printable_name(names[0])}" if names else ""
        raise DataError(
            f"{table} names none of the photos (its first is {printable_name(table.files[0])}): "
            f"give paths relative to the source folder{example}"
        )
    if is_whole and (unused := len(table.files) - len(used)):
        first = next(file for row, file in enumerate(table.files) if row not in used)
        logger.warning(
            "%s: no file was found for %s, such as %s", table, counted(unused, "row"), printable_name(first)
        )
    splits = {name: [cells[row] for _, row in pairs] for name, cells in table.split_columns.items()}
    return Labels(table.source, [name for name, _ in pairs], [table.labels[row] for _, row in pairs], splits)


def _with_splits(labels: Labels, splits: Mapping[str, Mapping[str, str]]) -> Labels:
    """`labels`, with these `splits` by photo and column in place of its own, if they give any."""
    if not any(any(cells.values()) for cells in splits.values()):
        return labels
    if bare := [name for name, cells in splits.items() if not any(cells.values())]:
        _warn_of_no_split(posixpath.dirname(bare[0]) or ".")
    logger.info("the splits are the source's own: --split-column %s leaves them out", NO_COLUMN)
    rows = dict.fromkeys(splits, "") | dict(zip(labels.files, labels.labels, strict=True))
    names = dict.fromkeys(name for cells in splits.values() for name in cells)
    columns = {name: [splits.get(file, {}).get(name, "") for file in rows] for name in names}
    return Labels(labels.source, list(rows), list(rows.values()), columns)


def _folder_splits(names: Iterable[str], meanings: Meanings) -> dict[str, dict[str, str]]:
    """Each photo's split, in a tree that is divided into several."""
    folders = {name: posixpath.dirname(name) for name in names if has_photo_name(name)}
    if not (layout := _Layout({*folders.values()}, meanings)).is_divided:
        return {}
    splits = {folder: layout.split(folder) for folder in {*folders.values()}}
    return {name: {"split": splits[folder]} for name, folder in folders.items()}


def _dataset_splits(dataset: Dataset, meanings: Meanings, by_path: bool = True) -> dict[str, dict[str, str]]:
    """Each photo's own splits: those of its fields, or else `by_path` that of its path."""
    with tempfile.TemporaryFile("w+") as spool:
        summary = _Summary(dataset, meanings, spool, labelled=False)
        columns = _split_columns(dataset, summary, meanings)
        if not (columns or by_path):
            return {}
        splits_of = _split_reader(dataset, summary, columns, meanings)
        return {f"{file}/{name}": splits_of(file, name, fields) for file, name, _, fields in summary}


def match_labels(
    source: Source, labels: str | Path, meanings: Meanings = UNSAID, dataset: Dataset | None = None
) -> Labels:
    """The labels of the source's photos, by their exact paths, from a CSV file or from `FOLDERS`.

    A member of a `dataset` also goes by its name in its file. A CSV file with no split leaves the photos
    in those of their dataset or their folders.
    """
    if dataset is None:
        names = short_names = list(source.files())
    else:
        members = [(file, member.name) for file, member in dataset.members()]
        names, short_names = list(map("/".join, members)), [name for _, name in members]
    keeps_splits = meanings.split_column != NO_COLUMN
    if labels != FOLDERS:
        if Path(labels).is_dir() or not Path(labels).exists():
            raise DataError(f"{labels}: no such labels file; give a CSV file, or the word {FOLDERS}")
        table = read_labels(Path(labels), None, meanings, needs_split=dataset is None)
        found = _from_table(table, names, short_names, source.only is None)
        if keeps_splits and not found.split_columns:
            own = _dataset_splits(dataset, meanings) if dataset else _folder_splits(names, meanings)
            found = _with_splits(found, own)
    else:
        if dataset is None:
            photos = (name for name in names if has_photo_name(name) or _begins_as_picture(source, name))
            places = {name: (posixpath.dirname(name), Folder()) for name in photos}
        else:
            places = {f"{file}/{name}": _place_in(dataset, file, name) for file, name in members}
        found = folder_labels(places, meanings)
        if keeps_splits and dataset:
            found = _with_splits(found, _dataset_splits(dataset, meanings, by_path=False))
        if keeps_splits and not found.split_columns:
            _check_no_lists(names)
    # A gallery's photos need none.
    known = {name for name, cells in rows_of(found) if cells["label"] or "gallery" in cells.values()}
    if bare := [name for name in names if name not in known and has_photo_name(name)]:
        logger.warning("no label for %s, such as %s", counted(len(bare), "photo"), printable_name(min(bare)))
    return found


def rows_of(labels: Labels) -> Iterator[LabelRow]:
    """The rows of what `match_labels` gives."""
    columns: dict[str, Sequence[str]] = {"label": labels.labels, **labels.split_columns}
    for row, name in enumerate(labels.files):
        yield name, {column: cells[row] for column, cells in columns.items()}


class _Summary:
    """What a dataset says of its photos, which is read once and kept in a temporary file.

    Attributes:
        examples: For each label, the first photo that has it.
        declared: The labels that are names from the dataset's list of classes.
        values: How often each field has each value, but for fields with too many to be a split.
        numbered: Each label that is not declared, with a field of class numbers and a number in that.
        places: Each file, with each folder in it.
        orphans: The labels that belong to no photo, by the stem of their name.
    """

    def __init__(self, dataset: Dataset, meanings: Meanings, spool: IO[str], labelled: bool = True) -> None:
        self.examples: dict[str, str] = {}
        self.declared: set[str] = set()
        self.values: dict[str, Counter[str]] = {}
        self.numbered: set[tuple[str, str, str]] = set()
        self.places: set[tuple[str, str]] = set()
        self.orphans: dict[str, str] = {}
        self._spool, self._too_varied = spool, set[str]()
        self._always_counted = "split", meanings.split_column
        for file, member in dataset.members(meanings, labelled):
            if member.is_orphan:
                self.orphans[_stem(member.name)] = f"{file}/{member.name}"
            if member.fields is None:
                continue
            if member.label not in self.examples:
                self.examples[member.label] = printable_name(f"{file}/{member.name}")
            if member.is_declared:
                self.declared.add(member.label)
            else:
                names = filter(CLASS_NUMBERS.fullmatch, member.fields)
                self.numbered.update((member.label, name, member.fields[name]) for name in names)
            self.places.add((file, posixpath.dirname(member.name)))
            fields = {field: text for field, text in member.fields.items() if self._count(field, text)}
            spool.write(json.dumps([file, member.name, member.label, fields]) + "\n")

    def _count(self, field: str, text: str) -> bool:
        """Returns whether the field may still be a split."""
        has_room = field in self.values or len(self.values) < _MOST_FIELDS
        if (field in self._too_varied or not has_room) and field not in self._always_counted:
            return False
        self.values.setdefault(field, Counter())[text] += 1
        if len(self.values[field]) > MOST_PARTS and field not in self._always_counted:
            self._too_varied.add(field)
            del self.values[field]
        return True

    def __iter__(self) -> Iterator[tuple[str, str, str, dict[str, str]]]:
        """Each photo's file, name, label and fields."""
        self._spool.seek(0)
        return map(json.loads, self._spool)


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0].casefold()


def own_rows(dataset: Dataset, meanings: Meanings, *, check_now: bool) -> Iterator[LabelRow]:
    """A dataset's own labels and splits. Whatever is wrong with them raises before the first, or else now."""
    rows = _own_rows(dataset, meanings)
    return itertools.chain(list(itertools.islice(rows, 1)), rows) if check_now else rows


def _own_rows(dataset: Dataset, meanings: Meanings) -> Iterator[LabelRow]:
    with tempfile.TemporaryFile("w+") as spool:
        summary = _Summary(dataset, meanings, spool)
        classes = classes_of(summary.examples, summary.examples.__getitem__, meanings, summary.declared)
        numbered = ((classes[label], name, number) for label, name, number in sorted(summary.numbered))
        check_one_number("the dataset", numbered, meanings)
        splits_of = _split_reader(dataset, summary, _split_columns(dataset, summary, meanings), meanings)
        example_by_kind: dict[bool, str] = {}
        for file, name, label, fields in summary:
            example_by_kind.setdefault(any(splits_of(file, name, fields).values()), file)
            if not label and (orphan := summary.orphans.get(_stem(name))):
                raise DataError(
                    f"{printable_name(orphan)} is beside no photo, and {printable_name(f'{file}/{name}')} "
                    "has no label: put them in one folder of one tar, or use --labels or --no-labels"
                )
        if not any(classes.values()):
            logger.warning(
                "the dataset has no labels of its own: give it some with --labels or --label-column"
            )
        if len(example_by_kind) > 1:
            _warn_of_no_split(example_by_kind[False])
        for file, name, label, fields in summary:
            splits = splits_of(file, name, fields) if True in example_by_kind else {}
            if label or splits:
                yield f"{file}/{name}", {"label": classes[label], **splits}


def _is_held_out(dataset: Dataset, file: str) -> bool:
    splits = {split_of(word) for name in dataset.split_names(file) for word in words_in(name)[0]}
    return bool(splits) and "train" not in splits


def _split_columns(dataset: Dataset, summary: _Summary, meanings: Meanings) -> dict[str, SplitColumn]:
    is_divided = any(_is_held_out(dataset, file) for file in dataset.readers)
    return find_splits("the dataset", summary.values, meanings, is_divided=is_divided)


def _split_reader(
    dataset: Dataset, summary: _Summary, columns: Mapping[str, SplitColumn], meanings: Meanings
) -> Callable[[str, str, Mapping[str, str]], dict[str, str]]:
    """Gives a photo's splits by column: those of its fields, or else that of its path."""
    layout = _Layout({folder for _, folder in summary.places}, meanings)
    # The source's own name is the user's, so it must be a split and no more.
    root = Path(dataset.source.root).resolve().name
    outermost = [root] if split_of(root) and root.lower() not in _ALBUMS - {"training", "valid"} else []

    @cache
    def split_at(file: str, folder: str) -> str:
        names = dataset.split_names(file)
        split = layout.split(folder, names)
        return layout.split(folder, [*outermost, *names]) if split in ("", "train") else split

    held_out = {file for file in dataset.readers if _is_held_out(dataset, file)}
    listed = {reader.split for reader in dataset.readers.values() if isinstance(reader, TfdsReader)}
    if len(listed) > 1 and not columns and not any(split_in(name, [name], meanings) for name in listed):
        raise DataError(
            f"the dataset's splits are {', '.join(sorted(listed))}: "
            "say what those mean with --split-word WORD=SPLIT"
        )

    def splits_of(file: str, name: str, fields: Mapping[str, str]) -> dict[str, str]:
        splits, folder = {}, posixpath.dirname(name)
        for title, column in columns.items():
            if fields.keys().isdisjoint(column.columns) and not column.marked:
                splits[title] = split_at(file, folder)
                continue
            place = printable_name(f"{file}/{name}")
            splits[title] = column.read(place, [fields.get(each, "") for each in column.columns], meanings)
            if splits[title] == "train" and not meanings.split_column and file in held_out:
                raise DataError(
                    f"{place} is in train by its {title}, and held out by its path: go by the first with "
                    f"--split-column {column.columns[0]}, or by the second with --split-column {NO_COLUMN}"
                )
        return splits or {"split": split_at(file, folder)}

    return splits_of
