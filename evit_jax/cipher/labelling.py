"""Finds each photo's label and splits: in a label file, in its folders, or in its dataset."""

import logging
import posixpath
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from evit_base.text import printable_name
from evit_jax.cipher.datasets import Dataset
from evit_jax.cipher.encryption import Encryption
from evit_jax.cipher.label_file import LabelRow, check_replaceable, write_label_file
from evit_jax.cipher.report import counted
from evit_jax.cipher.sources import is_meant_as_photo
from evit_jax.errors import EvitError
from input_pipeline.labels import Labels, read_labels, split_of, warn_of_lookalikes

logger = logging.getLogger(__name__)

FOLDERS = "folders"


def _is_photo(name: str) -> bool:
    return is_meant_as_photo(name) and "/._" not in f"/{name}"


def _from_folders(names: list[str], short_names: list[str]) -> Labels:
    """A dataset's file counts as the folder of a member that has no folder in it."""
    folders = {
        name: posixpath.dirname(short) or posixpath.dirname(name)
        for name, short in zip(names, short_names, strict=True)
        if "/" in name
    }
    if not folders:
        raise EvitError(
            "--labels folders found no photo in a subfolder: make one for each label, or give a CSV"
        )
    with_photos = {folder for name, folder in folders.items() if _is_photo(name)} or {*folders.values()}
    layout = FolderLayout(with_photos)
    meanings = {folder: layout.meaning(folder) for folder in {*folders.values()}}
    warn_of_lookalikes("the folders", sorted(meanings[folder][0] for folder in with_photos))
    labels, splits = ([meanings[folder][part] for folder in folders.values()] for part in (0, 1))
    if layout.has_splits and (outside := [folder for folder in with_photos if not meanings[folder][1]]):
        _warn_of_no_split(min(outside))
    return Labels("the folders", list(folders), labels, {"split": splits} if layout.has_splits else {})


def _warn_of_no_split(example: str) -> None:
    logger.warning(
        "some photos, such as those in %s, are in no split, and will be neither trained nor tested on",
        printable_name(example),
    )


def _from_table(path: Path, names: list[str], short_names: list[str], is_whole: bool) -> Labels:
    if path.is_dir() or not path.exists():
        raise EvitError(f"{path}: no such labels file; give a CSV file, or the word {FOLDERS}")
    table = read_labels(path)
    rows = table.rows_of(names)
    if short_names is not names:
        rows = np.where(rows < 0, table.rows_of(short_names), rows)
    pairs = [(name, row) for name, row in zip(names, rows.tolist(), strict=True) if row >= 0]
    used = {row for _, row in pairs}
    if not used:
        example = f", such as {printable_name(names[0])}" if names else ""
        raise EvitError(
            f"{path} names none of the photos (its first is {printable_name(table.files[0])}): "
            f"give paths relative to the source folder{example}"
        )
    if is_whole and (unused := len(table.files) - len(used)):
        first = next(file for row, file in enumerate(table.files) if row not in used)
        logger.warning(
            "%s: no file was found for %s, such as %s", path, counted(unused, "row"), printable_name(first)
        )
    splits = {name: [cells[row] for _, row in pairs] for name, cells in table.split_columns.items()}
    return Labels(str(path), [name for name, _ in pairs], [table.labels[row] for _, row in pairs], splits)


def match_labels(job: Encryption, source: str | Path, dataset: Dataset | None = None) -> Labels:
    """The labels of the source's files, by their exact paths, from a CSV file or from `FOLDERS`.

    A member of a `dataset` also goes by its name in its file.
    """
    check_replaceable(job)
    if dataset is None:
        names = short_names = list(job.source.files())
    else:
        members = [(file, member.name) for file, member in dataset.labels()]
        names, short_names = list(map("/".join, members)), [name for _, name in members]
    if source == FOLDERS:
        labels = _from_folders(names, short_names)
    else:
        labels = _from_table(Path(source), names, short_names, job.source.only is None)
    known = set(labels.files)
    if bare := [name for name in names if name not in known and _is_photo(name)]:
        logger.warning("no label for %s, such as %s", counted(len(bare), "photo"), printable_name(min(bare)))
    return labels


def own_rows(dataset: Dataset) -> Iterator[LabelRow]:
    """A dataset's own labels and splits, as they are read."""
    classes: dict[str, None] = {}
    example_by_split: dict[str, str] = {}
    for file, (name, _, label, split, _) in dataset.labels():
        if label or split:
            classes[label] = None
            example_by_split.setdefault(split, file)
            yield f"{file}/{name}", {"label": label, **({"split": split} if split else {})}
    warn_of_lookalikes("the dataset", classes)
    if not any(classes):
        logger.warning("the dataset has no labels of its own: to give it some, use --labels")
    if "" in example_by_split and len(example_by_split) > 1:
        _warn_of_no_split(example_by_split[""])


def rows_of(labels: Labels) -> Iterator[LabelRow]:
    """The rows of what `match_labels` gives."""
    columns: dict[str, Sequence[str]] = {"label": labels.labels, **labels.split_columns}
    for row, name in enumerate(labels.files):
        yield name, {column: cells[row] for column, cells in columns.items()}


def write_labels(job: Encryption, labels: Labels, failed: Container[str]) -> None:
    """Writes a row for each labelled photo that has a cipher file. Rows from earlier runs stay."""
    write_label_file(job, rows_of(labels), failed)


# A lone `gallery` or `training` is as likely someone's album.
_ENOUGH_ALONE = ("train", "val", "validation", "test")


class FolderLayout:
    """What the folders of one tree mean.

    A folder is a split if a sibling is another split, or if it has no sibling and holds classes. So
    `train/` beside `car/` is a class of vehicles.
    """

    def __init__(self, folders: Iterable[str]) -> None:
        """`folders` are the relative paths, with slashes, of those that hold photos."""
        self._children: dict[tuple[str, ...], set[str]] = {}
        for folder in set(folders) - {""}:
            parts = tuple(folder.split("/"))
            for depth, part in enumerate(parts):
                self._children.setdefault(parts[:depth], set()).add(part)
        #: For each folder whose subfolders are splits, whether they hold classes.
        self._parents: dict[tuple[str, ...], bool] = {}
        for parent, children in self._children.items():
            splits = [child for child in children if split_of(child)]
            has_classes = any((*parent, child) in self._children for child in splits)
            alone = len(children) == len(splits) == 1 and splits[0].lower() in _ENOUGH_ALONE
            if len(set(map(split_of, splits))) > 1 and not (has_classes or parent):
                logger.warning(
                    "the folders %s are taken as labels: for splits, put a folder for each class in them",
                    " and ".join(sorted(splits)),
                )
            elif len(set(map(split_of, splits))) > 1 or (alone and has_classes and self._is_trunk(parent)):
                self._parents[parent] = has_classes

    def _is_trunk(self, folder: tuple[str, ...]) -> bool:
        return all(len(self._children[folder[:depth]]) == 1 for depth in range(len(folder)))

    @property
    def has_splits(self) -> bool:
        return bool(self._parents)

    def meaning(self, folder: str) -> tuple[str, str]:
        """The label and the split of a photo in `folder`. One beside the classes' folders has no label."""
        parts = tuple(folder.split("/"))
        for depth, part in enumerate(parts):
            if parts[:depth] in self._parents and (split := split_of(part)):
                bare = self._parents[parts[:depth]] and depth == len(parts) - 1
                return "" if bare else sys.intern("/".join(parts[:depth] + parts[depth + 1 :])), split
        return sys.intern(folder), ""
