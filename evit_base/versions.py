"""The one rule for which of two copies of a file wins: for `encrypt`, `push`, `pull` and `index`."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple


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
