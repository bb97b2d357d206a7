"""What an extraction covers: the photos, their views and their labels. Every shard makes the same plan."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evit_base.locations import Location
from evit_jax.errors import EvitError
from evit_jax.features.source import list_files
from evit_jax.jpeg.folder import CipherFiles, label_files, photo_of
from input_pipeline.labels import Labels, merge_labels, read_labels

logger = logging.getLogger(__name__)

_GROUP_SIZE = 32


@dataclass(frozen=True)
class Plan:
    """`labels` and `splits` go with `photos`, which are sorted ids; `views` are by the id of their photo.

    `listing` finds the files where they are not simply under their ids in `folder`.
    """

    folder: Path
    photos: list[str]
    views: dict[str, list[str]]
    labels: np.ndarray | None
    splits: np.ndarray | None
    listing: CipherFiles | None = None

    @property
    def files(self) -> CipherFiles:
        return self.listing or CipherFiles(self.folder)

    def groups(self, photos: Sequence[str]) -> Iterator[list[str]]:
        """The ids to read for `photos`, a few at a time, each photo followed by all of its views."""
        group: list[str] = []
        for photo in photos:
            group += [photo, *self.views.get(photo, ())]
            if len(group) >= _GROUP_SIZE:
                yield group
                group = []
        if group:
            yield group

    def count(self, photos: Sequence[str]) -> int:
        """How many rows `photos` and their views make."""
        return len(photos) + sum(len(self.views.get(photo, ())) for photo in photos)

    def run_name(self, shards: int) -> str:
        """A digest that differs with the files, the labels and the number of shards.

        Sizes stand in for contents, which only the shard that holds a file reads.
        """
        digest = hashlib.blake2b(f"{shards}/".encode(), digest_size=6)
        files = self.files
        for group in self.groups(self.photos):
            text = "".join(f"{image}\0{_size(files.path(image))}\0" for image in group)
            digest.update(os.fsencode(text))
        for column in (self.labels, self.splits):
            digest.update(b"-" if column is None else "\0".join(column).encode())
        return digest.hexdigest()


def make_plan(cipher: Location, labels: Location | None, split_column: str | None) -> Plan:
    """Lists `cipher` and matches its photos with `labels`, which default to those in the folder."""
    files, ids = list_files(cipher, keyless=True)
    photos: list[str] = []
    views: dict[str, list[str]] = {}
    for image in ids:
        if photo := photo_of(image):
            views.setdefault(photo, []).append(image)
        else:
            photos.append(image)
    photos.sort()
    if orphans := sorted(set(views).difference(photos)):
        logger.warning("left out the views of %d photos that are gone, such as %s", len(orphans), orphans[0])
    table = _own_labels(Path(cipher), split_column) if labels is None else read_labels(labels, split_column)
    if table is None:
        return Plan(files.folder, photos, views, None, None, files)
    chosen, splits = table.select(photos)
    _report_matches(table, photos, chosen, splits)
    return Plan(files.folder, photos, views, chosen, splits, files)


def _own_labels(cipher: Path, split_column: str | None) -> Labels | None:
    files = label_files(cipher) if cipher.is_dir() else []
    if not files:
        if split_column:
            raise EvitError(f"{cipher} has no labels.csv to take {split_column} from: give one with --labels")
        return None
    table = merge_labels([read_labels(file, split_column) for file in files])
    if table.split_is_ambiguous:
        # The user asked for no labels, and needs none to embed or index.
        logger.warning(
            "labels left out, because %s has several splits (%s): to train, choose one with --split-column",
            *(table.source, ", ".join(table.split_columns)),
        )
        return None
    return table


def _report_matches(table: Labels, photos: list[str], labels: np.ndarray, splits: np.ndarray | None) -> None:
    known = labels != "" if splits is None else (labels != "") | (splits != "")
    if not known.any():
        raise EvitError(
            f"{table.source} labels none of the cipher files: it names files like {table.files[0]}, and "
            f"their ids are like {photos[0]}; use the labels.csv that evit encrypt --labels writes"
        )
    if not known.all():
        logger.warning(
            "%d of %d photos have no label in %s, such as %s",
            *((~known).sum(), len(photos), table.source, photos[int(known.argmin())]),
        )


def _size(path: Path) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        # Reading the file will fail too, and name it.
        return -1
