"""The one rule for which of two copies of a file wins, and the trash that keeps the other."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from evit_base.outputs import atomic_path, sync_folder

TRASH = ".evit-trash"


class Copy(NamedTuple):
    """What one side has under an id.

    Attributes:
        version: Is the same for two copies only if they hold the same thing.
        deleted: This is no file, but the record that one was deleted. Each deletion has a version of its own.
        damaged: The bytes are no longer those of `version`.
    """

    version: str
    sealed: bool = False
    search_only: bool = False
    deleted: bool = False
    damaged: bool = False


class Verdict(Enum):
    """Which copy wins. All but the first three are conflicts, which only the user may settle."""

    EQUAL = auto()
    OURS = auto()
    THEIRS = auto()
    OURS_WENT_BACK = auto()
    THEIRS_WENT_BACK = auto()
    UNRELATED = auto()
    #: The copy that would win is damaged, or both are.
    DAMAGED = auto()
    #: The copy that would win is search-only, and the other holds an original.
    DROPS_ORIGINAL = auto()
    #: The copy that would win is keyless, and the other is sealed.
    UNSEALS = auto()

    @property
    def is_conflict(self) -> bool:
        return self not in (Verdict.EQUAL, Verdict.OURS, Verdict.THEIRS)


def decide(ours: Copy | None, theirs: Copy | None, agreed: Sequence[str]) -> Verdict:
    """Says which copy should be on both sides.

    Args:
        ours: None if this side lacks the file and has recorded no deletion.
        theirs: Likewise.
        agreed: The versions that both sides have held at once, oldest first.
    """
    verdict = _by_version(ours, theirs, agreed)
    if verdict not in (Verdict.OURS, Verdict.THEIRS):
        return verdict
    winner, loser = (ours, theirs) if verdict is Verdict.OURS else (theirs, ours)
    assert winner is not None
    if winner.damaged:
        return Verdict.DAMAGED
    if loser is None or loser.deleted or winner.deleted:
        return verdict
    if winner.search_only and not loser.search_only:
        return Verdict.DROPS_ORIGINAL
    return Verdict.UNSEALS if loser.sealed and not winner.sealed else verdict


def _by_version(ours: Copy | None, theirs: Copy | None, agreed: Sequence[str]) -> Verdict:
    if all(copy is None or copy.deleted for copy in (ours, theirs)):
        return Verdict.EQUAL
    if ours is None or theirs is None:
        return Verdict.OURS if ours else Verdict.THEIRS
    if ours.version == theirs.version:
        return Verdict.THEIRS if ours.damaged else Verdict.OURS if theirs.damaged else Verdict.EQUAL
    if agreed and theirs.version == agreed[-1]:
        return Verdict.OURS_WENT_BACK if ours.version in agreed else Verdict.OURS
    if agreed and ours.version == agreed[-1]:
        return Verdict.THEIRS_WENT_BACK if theirs.version in agreed else Verdict.THEIRS
    return Verdict.UNRELATED


class Item(NamedTuple):
    """A file in a trash, which lies at `stamp/id` in it."""

    stamp: str
    id: str
    path: Path

    @property
    def time(self) -> str:
        """When it was put there, in ISO 8601."""
        return re.sub(r"T(\d\d)(\d\d)(\d\d)Z.*", r"T\1:\2:\3+00:00", self.stamp)


class Trash:
    """The trash of a cipher folder. What one instance is given goes into `batch`, named for the time."""

    def __init__(self, folder: str | Path) -> None:
        self.folder, self.path = Path(folder), Path(folder, TRASH)
        self.batch = self.path / f"{datetime.now(UTC):%Y-%m-%dT%H%M%SZ}-{secrets.token_hex(3)}"

    def put(self, image_id: str) -> None:
        """Moves a file of the folder here, and removes the sub-folders that it leaves empty."""
        target = self.batch / image_id
        target.parent.mkdir(parents=True, exist_ok=True)
        (self.folder / image_id).rename(target)
        for parent in Path(image_id).parents[:-1]:
            try:
                (self.folder / parent).rmdir()
            except OSError:
                break

    def keep(self, image_id: str) -> None:
        """`put` for a file that is about to be replaced: it also stays, so its id is never left empty."""
        file, target = os.path.realpath(self.folder / image_id), self.batch / image_id
        if target.exists():
            Trash(self.folder).keep(image_id)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(file, target)
        except OSError:
            # The file system has no hard links, as on memory cards.
            with atomic_path(target) as partial:
                shutil.copyfile(file, partial)
        sync_folder(target.parent)

    def items(self) -> Iterator[Item]:
        """Oldest first."""
        for batch in sorted(self.path.iterdir()) if self.path.is_dir() else ():
            for folder, _, names in sorted(os.walk(batch, onerror=_raise)):
                for path in (Path(folder, name) for name in sorted(names)):
                    yield Item(batch.name, path.relative_to(batch).as_posix(), path)

    def empty(self) -> int:
        """Deletes its files for good, and counts them."""
        count = sum(1 for _ in self.items())
        if self.path.exists():
            shutil.rmtree(self.path)
        return count


def _raise(error: OSError) -> None:
    if not isinstance(error, NotADirectoryError):
        raise error
