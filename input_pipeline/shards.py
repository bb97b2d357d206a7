"""One job cut into shards for many machines, and whether the files that they leave are all there.

The name of a shard's file, or part, holds its run: a digest of what was read. So parts of different runs
never replace one another, and are never taken for one set. A new run keeps an earlier one's work for each
shard whose own input is unchanged.
"""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from evit_base.errors import DataError
from evit_base.locations import Location, is_remote, locate, names_in
from input_pipeline.records import Catalogue, Features, Tags

if TYPE_CHECKING:
    from etils import epath

MAX_SHARDS = 99_999

Item = TypeVar("Item")


@dataclass(frozen=True, order=True)
class Shard:
    """Part `index` of `count`, from 0. The default is the whole job."""

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count <= MAX_SHARDS:
            raise DataError(
                f"there is no shard {self}: give I/N, with I from 0 to N - 1 and N up to {MAX_SHARDS}"
            )

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """Reads `I/N`."""
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match:
            raise DataError(f"{text!r} is not a shard: give I/N, such as 0/4 for the first of four")
        return cls(int(match[1]), int(match[2]))

    @property
    def suffix(self) -> str:
        """`00001-of-00004`, for file names."""
        return f"{self.index:05d}-of-{self.count:05d}"

    def take(self, items: Sequence[Item]) -> Sequence[Item]:
        """This shard's run of `items`. The runs of all shards, joined in order, are `items`."""
        return items[len(items) * self.index // self.count : len(items) * (self.index + 1) // self.count]

    def divide(self, pieces: int) -> list["Shard"]:
        """This shard as `pieces` finer ones, which together `take` the same items."""
        return [Shard(self.index * pieces + piece, self.count * pieces) for piece in range(pieces)]

    def holds(self, name: str) -> bool:
        """Whether `name` falls to this shard. Unlike `take`, it does not depend on the other names."""
        digest = hashlib.blake2b(name.encode(errors="surrogateescape"), digest_size=8).digest()
        return int.from_bytes(digest) % self.count == self.index


def missing_shards(present: Collection[int], count: int) -> str:
    """Names the first few shards of `count` that are not `present`; empty if all are."""
    absent = (f"{index}/{count}" for index in range(count) if index not in present)
    named = list(itertools.islice(absent, 8))
    more = sum(1 for _ in absent)
    return ", ".join(named) + (f" and {more} more" if more else "")


RUN_PATTERN = "[0-9a-f]{12}"


def digest_of(*inputs: object) -> str:
    """A name that matches `RUN_PATTERN`, for values that JSON can write."""
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:12]


def with_sizes(ids: Iterable[str], path: Callable[[str], Path]) -> list[tuple[str, int]]:
    """Sizes stand in for contents, which only the shard that holds a file reads."""

    def size(image: str) -> int:
        try:
            return os.stat(path(image)).st_size
        except OSError:
            # Reading the file will fail too, and name it.
            return -1

    return [(image, size(image)) for image in ids]


def changed_since(output: Location, inputs: Iterable[Location]) -> bool:
    """Whether any of `inputs` is newer than `output`. That shows an edit which kept a file's size.

    A bucket's clock is not this machine's, so there a run's name must tell alone.
    """
    if is_remote(output):
        return False
    written = os.stat(output).st_mtime_ns
    for path in inputs:
        with suppress(OSError):
            # A copy may keep its source's time of modification, but never its time of change.
            found = os.stat(path)
            if max(found.st_mtime_ns, found.st_ctime_ns) >= written:
                return True
    return False


class Chunk(NamedTuple):
    """Some rows to be written. Each view is in the chunk of its photo, and `photos` counts from its start."""

    catalogue: Catalogue
    features: Features
    tags: Tags


class Finished(NamedTuple):
    """A sound `file` that holds a shard's work, and the `ids` in it. `shard` is all of them, once joined."""

    file: Location
    shard: Shard
    ids: np.ndarray


class PartSet(NamedTuple):
    """The `count` shards of the extraction named `run`."""

    run: str
    shard_count: int

    @property
    def shards(self) -> list[Shard]:
        return [Shard(index, self.shard_count) for index in range(self.shard_count)]


class Parts(NamedTuple):
    """The parts in `folder` whose names begin with `stem`."""

    folder: Location
    stem: str

    def path(self, run: str, shard: Shard) -> "epath.Path":
        return locate(self.folder) / f"{self.stem}-{run}-{shard.suffix}.npz"

    def found(self) -> dict[PartSet, set[int]]:
        """The shards that are present, for each set that has any."""
        pattern = re.compile(rf"{re.escape(self.stem)}-({RUN_PATTERN})-(\d{{5}})-of-(\d{{5}})\.npz")
        found: dict[PartSet, set[int]] = {}
        for name in names_in(self.folder):
            if (match := pattern.fullmatch(name)) and int(match[2]) < int(match[3]):
                found.setdefault(PartSet(match[1], int(match[3])), set()).add(int(match[2]))
        return found

    def join(self, parts: PartSet, write: Callable[[list], object], joined: Callable[[], str]) -> list[int]:
        """Once the set is whole, has `write` make one file of its paths, and deletes the parts of every run.

        Returns the shards that are present. `joined` gives the run that the one file is from.
        """
        found = self.found()
        if parts in found and len(found[parts]) < parts.shard_count:
            return sorted(found[parts])
        try:
            if parts.shard_count > 1:
                write([self.path(parts.run, shard) for shard in parts.shards])
        except FileNotFoundError:
            # Another shard may have ended at the same moment, and joined and removed them.
            if joined() != parts.run:
                raise
        for (run, count), present in found.items():
            for index in present:
                self.path(run, Shard(index, count)).unlink(missing_ok=True)
        return list(range(parts.shard_count))


def refuse_incomplete(path: Location, found: dict[PartSet, set[int]], command: str = "extract") -> None:
    """Raises, naming the missing shards, if any set in `found` lacks one."""
    incomplete = [parts for parts, present in found.items() if len(present) < parts.shard_count]
    if not incomplete:
        return
    parts = max(incomplete, key=lambda parts: len(found[parts]))
    inputs = "cipher files and labels" if command == "extract" else "source and options"
    advice = f", giving every shard the same N, {inputs}" if len(incomplete) > 1 else ""
    raise DataError(
        f"{path} is incomplete: shard {missing_shards(found[parts], parts.shard_count)} is missing; "
        f"run evit {command} with that --shard{advice}"
    )
