"""What a feature store holds, and how it is read."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from evit_base.workers import read_ahead, usable_cores

BLOCKS = 384
LENGTHS = 128
HUFFMAN = 522
ROW_BYTES = BLOCKS * LENGTHS + 4 * HUFFMAN
# MiB, for the batches that are on their way.
INPUT_MEMORY = 2048
BATCHES_AHEAD = 2
_MOST_READERS = 8


class Features(NamedTuple):
    """`lengths` is uint8 [images, BLOCKS, LENGTHS] and `huffman` is int32 [images, HUFFMAN]."""

    lengths: np.ndarray
    huffman: np.ndarray

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Features":
        return cls(np.empty((*shape, BLOCKS, LENGTHS), np.uint8), np.empty((*shape, HUFFMAN), np.int32))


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

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of the catalogue and the features, the same wherever the store is moved."""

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
