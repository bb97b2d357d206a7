"""What a feature store holds, how it is read, and the named arrays in which both kinds keep a catalogue."""

import copy
import hashlib
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from evit_base.errors import DataError
from evit_base.locations import Location
from evit_base.workers import read_ahead, usable_cores
from input_pipeline.labels import ADVICE, may_mean_no_label, split_of, without_missing
from input_pipeline.tables import as_text, join_columns, pack_labels, unpack_labels

BLOCKS = 384
LENGTHS = 128
HUFFMAN = 522
ROW_BYTES = BLOCKS * LENGTHS + 4 * HUFFMAN
# MiB, for the batches that are on their way.
INPUT_MEMORY = 2048
BATCHES_AHEAD = 2
_MOST_READERS = 8
_HUGE_PAGE = 2 << 20


class Features(NamedTuple):
    """`lengths` is uint8 [images, BLOCKS, LENGTHS] and `huffman` is int32 [images, HUFFMAN]."""

    lengths: np.ndarray
    huffman: np.ndarray

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Features":
        """Room for rows of `shape`. TensorFlow takes lengths that are so aligned without a copy."""
        size = math.prod(shape) * BLOCKS * LENGTHS
        # A batch that starts on a huge page takes a few page faults in place of hundreds.
        alignment = _HUGE_PAGE if size > _HUGE_PAGE else 64
        room = np.empty(size + alignment, np.uint8)
        lengths = room[-room.ctypes.data % alignment :][:size].reshape(*shape, BLOCKS, LENGTHS)
        return cls(lengths, np.empty((*shape, HUFFMAN), np.int32))


@dataclass(frozen=True)
class Tags:
    """How features were made. `scheme` is `shuffled`, `paper` or `baseline`; None means unknown."""

    scheme: str | None = None
    quality: int | None = None


@dataclass(frozen=True)
class Catalogue:
    """One entry for each row of a store.

    Attributes:
        ids: Strings.
        labels: Strings, empty for an unlabelled row; None if the store has no labels.
        splits: `train`, `validation`, `test`, `query`, `gallery`, or empty for a row in none; None if
            the store has no split, and then every row is both train and test.
        photos: For a view, the row of the photo that it was made from; for a photo, its own row.
    """

    ids: np.ndarray
    labels: np.ndarray | None
    splits: np.ndarray | None
    photos: np.ndarray

    @property
    def photo_rows(self) -> np.ndarray:
        """The rows that are not views."""
        return np.flatnonzero(self.photos == np.arange(len(self.photos)))

    @property
    def classes(self) -> list[str]:
        """The labels that occur, in sorted order."""
        return [] if self.labels is None else sorted(set(self.labels.tolist()) - {""})

    @property
    def class_numbers(self) -> np.ndarray:
        """Each row's place in `classes`, or -1 if it has no label."""
        places = {label: place for place, label in enumerate(self.classes)}
        labels = [""] * len(self.ids) if self.labels is None else self.labels.tolist()
        return np.array([places.get(label, -1) for label in labels], np.int32)


class FeatureStore(ABC):
    """Random access to the features of many images.

    Attributes:
        memory: The MiB that batches on their way may take.
    """

    catalogue: Catalogue
    tags: Tags
    memory: int = INPUT_MEMORY
    _stored: Catalogue | None = None

    @property
    @abstractmethod
    def checksums(self) -> np.ndarray:
        """The `row_checksums` of every row."""

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the stored catalogue and the features, the same in either kind of store."""
        catalogue = self._stored or self.catalogue
        digest = hashlib.blake2b(f"{self.tags.scheme},{self.tags.quality}".encode(), digest_size=16)
        for column in (catalogue.ids, catalogue.labels, catalogue.splits):
            text = "" if column is None else "\0".join(map(str, column))
            digest.update(text.encode(errors="surrogateescape") + b"\1")
        digest.update(np.asarray(catalogue.photos, "<i8").tobytes() + self.checksums.astype("<u4").tobytes())
        return digest.hexdigest()

    def empty_missing_labels(self, real: Iterable[object]) -> None:
        """Reads labels such as `-1` and `NA` as none, unless the store lists them as `real`."""
        if (labels := self.catalogue.labels) is not None:
            self._stored = self.catalogue
            self.catalogue = replace(self.catalogue, labels=without_missing(labels, set(map(str, real))))

    def as_stored(self) -> Self:
        """The same store with every label a class, as earlier releases read it."""
        store = copy.copy(self)
        store.catalogue = self._stored or self.catalogue
        return store

    @abstractmethod
    def read(self, rows: np.ndarray) -> Features:
        """The features of `rows`, in their order and shape. Several threads may read at once."""

    def readers(self, rows: int) -> int:
        """How many batches of so many rows to read at once: one a core, as far as `memory` holds them."""
        fitting = (self.memory << 20) // (ROW_BYTES * max(rows, 1)) - BATCHES_AHEAD
        return max(1, min(usable_cores(), _MOST_READERS, fitting))

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Features]:
        """`read` of each array of rows in turn, fetched ahead in the background."""
        batches = iter(batches)
        for first in batches:
            readers = self.readers(np.size(first))
            yield from read_ahead(
                self.read, chain([first], batches), readers + 1, ThreadPoolExecutor(readers)
            )

    def in_batches(self, rows: np.ndarray, size: int) -> Iterator[tuple[slice, Features]]:
        """Streams `rows`, `size` at a time. Each batch comes with its place among them."""
        places = [slice(start, start + size) for start in range(0, len(rows), size)]
        return zip(places, self.stream(rows[place] for place in places), strict=True)


FORMAT_VERSION = 1
#: The arrays that hold a catalogue and its tags.
SMALL_MEMBERS = (
    "format_version",
    "ids",
    "labels",
    "long_labels",
    "real_labels",
    "splits",
    "photos",
    "scheme",
    "quality",
)
_EMPTY = Catalogue(np.array([], str), None, None, np.array([], np.int64)), Tags()


def tag_arrays(tags: Tags) -> dict[str, np.ndarray]:
    """The format's version, and the tags that are known."""
    values = {"format_version": FORMAT_VERSION, **vars(tags)}
    return {name: np.asarray(value) for name, value in values.items() if value is not None}


def to_arrays(catalogue: Catalogue, tags: Tags) -> dict[str, np.ndarray]:
    """What is unknown or absent is left out."""
    arrays = {name: np.asarray(value) for name, value in vars(catalogue).items() if value is not None}
    for name in {"ids", "splits"} & set(arrays):
        arrays[name] = as_text(arrays[name])
    if "labels" in arrays:
        arrays |= label_arrays(list(map(str, arrays["labels"])))
    return {**tag_arrays(tags), **arrays}


def label_arrays(labels: Sequence[str]) -> dict[str, np.ndarray]:
    """With `real_labels`, if there are classes such as `NA` that would otherwise be read as no label."""
    real = sorted(filter(may_mean_no_label, set(labels)))
    return pack_labels(labels) | ({"real_labels": np.array(real, str)} if real else {})


def check_version(path: Location, arrays: Mapping[str, np.ndarray]) -> None:
    """Refuses a store written by a later release."""
    if (version := int(arrays.get("format_version", FORMAT_VERSION))) > FORMAT_VERSION:
        raise DataError(
            f"{path} has features format {version}; this release reads {FORMAT_VERSION}: upgrade evit-jax"
        )


def from_arrays(path: Location, arrays: Mapping[str, np.ndarray], count: int) -> tuple[Catalogue, Tags]:
    """Checks `arrays` against `count` rows. Where there are no ids, row numbers stand in."""
    columns = {name: arrays[name] for name in ("ids", "labels", "splits", "photos") if name in arrays}
    for name, column in columns.items():
        if column.shape != (count,):
            raise DataError(
                f"{path}: {name} has shape {list(column.shape)} for {count} images; give one for each"
            )
    rows = np.arange(count)
    photos = np.array(columns.pop("photos", rows))
    if photos.dtype.kind not in "iu" or not np.isin(photos, rows[photos == rows]).all():
        raise DataError(f"{path}: photos must give the row of a photo for each image; extract it again")
    text = {name: as_text(column) for name, column in columns.items()}
    if "splits" in text:
        words, places = np.unique(text["splits"], return_inverse=True)
        if unknown := [word for word in words.tolist() if word and not split_of(word)]:
            raise DataError(f"{path}: {unknown[0][:80]!r} is not a split; {ADVICE}")
        text["splits"] = np.array(list(map(split_of, words.tolist())), str)[places]
    if "labels" in text:
        text["labels"] = unpack_labels(text["labels"], arrays)
    ids = text["ids"] if "ids" in text else np.array([str(row) for row in range(count)], str)
    return Catalogue(ids, text.get("labels"), text.get("splits"), photos.astype(np.int64)), tags_in(arrays)


def tags_in(arrays: Mapping[str, np.ndarray]) -> Tags:
    return Tags(
        str(arrays["scheme"]) if "scheme" in arrays else None,
        int(arrays["quality"]) if "quality" in arrays else None,
    )


def common_tags(path: Location, tags: Sequence[Tags]) -> Tags:
    """Refuses shards that were made in different ways. `tags` are of those that hold any row."""
    if not tags:
        raise DataError(f"no shard of {path} holds an image: see what each of them reported")
    for other in tags:
        if other != tags[0]:
            raise DataError(
                f"the shards of {path} mix {describe(tags[0])} with {describe(other)}: "
                "encrypt all photos with the same --scheme and --quality"
            )
    return tags[0]


def join(path: Location, parts: Sequence[tuple[Catalogue, Tags]]) -> tuple[Catalogue, Tags]:
    """The catalogue of consecutive runs of rows."""
    if not any(len(catalogue.ids) for catalogue, _ in parts):
        return _EMPTY
    tags = common_tags(path, [tags for catalogue, tags in parts if len(catalogue.ids)])
    catalogues = [catalogue for catalogue, _ in parts if len(catalogue.ids)]
    if len(catalogues) == 1:
        return catalogues[0], tags
    starts = np.cumsum([0] + [len(catalogue.ids) for catalogue in catalogues[:-1]])

    def column(name: str) -> np.ndarray | None:
        values = [getattr(catalogue, name) for catalogue in catalogues]
        return None if values[0] is None else join_columns(values)

    ids = join_columns([catalogue.ids for catalogue in catalogues])
    photos = np.concatenate([part.photos + start for part, start in zip(catalogues, starts, strict=True)])
    return Catalogue(ids, column("labels"), column("splits"), photos), tags


def describe(tags: Tags) -> str:
    """`tags` in words, for messages."""
    return f"scheme {tags.scheme} at quality {tags.quality}"


def row_checksums(features: Features) -> np.ndarray:
    """A CRC-32 for each image, so that a fingerprint does not depend on how the rows were sharded."""
    rows = zip(*features, strict=True)
    sums = (
        zlib.crc32(np.ascontiguousarray(lengths).data, zlib.crc32(huffman.astype("<i4").tobytes()))
        for lengths, huffman in rows
    )
    return np.fromiter(sums, "<u4", len(features.lengths))
