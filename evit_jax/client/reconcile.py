"""Which of two copies of a file gives way, if either. It takes no key, and so goes by digests and records."""

import hashlib
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, Self

from evit_jax.jpeg.header import Header
from evit_jax.search.protocol import ConflictError, FileState, version_of


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Copy(NamedTuple):
    """A file of the cipher folder. `sha256` is "" if it has not been read."""

    version: str
    search_only: bool
    sha256: str = ""

    @classmethod
    def of(cls, header: Header) -> Self:
        return cls(version_of(header), header.search_only)


class Step(Enum):
    """What happens to the copy at the receiving end."""

    KEEP = auto()
    ADD = auto()
    REPAIR = auto()
    UPDATE = auto()
    # As UPDATE, but no record shows that what gives way is an earlier version of the same photo.
    DISPLACE = auto()
    # The receiving end has changed the file since the two last agreed.
    AHEAD = auto()


def push_step(ours: Copy, theirs: FileState | None, agreed: str | None, *, overwrite: bool) -> Step:
    """Raises ConflictError where the server's copy may be the only one of something.

    Args:
        agreed: The version in the folder's record of this server; "" if that has none for this id, and
            None if there is no record.
    """
    if theirs is None:
        return Step.ADD
    if theirs.version == ours.version:
        return _push_same(ours, theirs, overwrite)
    if ours.search_only and not theirs.search_only:
        cause = "ours is search-only, and the server's holds an original: encrypt it without --search-only"
    elif agreed == theirs.version:
        return Step.UPDATE
    elif agreed is None:
        return Step.DISPLACE
    elif agreed == ours.version:
        cause = "the server's has been replaced since this folder sent it: evit pull fetches that one"
    else:
        cause = "the server has another photo or edit of this name: pull into a new folder to see it"
    if overwrite:
        return Step.DISPLACE
    raise ConflictError(f"{cause}, or pass --overwrite to replace it")


def _push_same(ours: Copy, theirs: FileState, overwrite: bool) -> Step:
    if theirs.found is None or (theirs.found == ours.sha256 and theirs.sha256 in (None, ours.sha256)):
        return Step.KEEP
    if theirs.sha256 == ours.sha256 or (theirs.sha256, theirs.found) == (None, "") or overwrite:
        return Step.REPAIR
    if theirs.sha256 == theirs.found:
        cause, cure = "our copy differs from the server's, which is as it arrived", "evit pull mends it"
    elif theirs.sha256 is None:
        cause, cure = "our copy or the server's is damaged", "evit pull --overwrite replaces it"
    else:
        cause, cure = "neither our copy nor the server's is what once arrived", "encrypt the photo again"
    raise ConflictError(f"{cause}: if evit verify passes ours, push --overwrite; if not, {cure}")


def pull_step(ours: Copy | None, theirs: FileState, agreed: str | None, *, overwrite: bool) -> Step:
    """`push_step` the other way. `ours` is None for a file that cannot be read as a cipher file."""
    if ours is None:
        if agreed == theirs.version or overwrite:
            return Step.REPAIR
        cause = "a damaged file, or one of another kind, is in its place: move that"
    elif ours.version == theirs.version:
        # With no digest to go by, only fetching the file shows whether the two differ.
        differs = overwrite if theirs.sha256 is None else theirs.sha256 != ours.sha256
        return Step.REPAIR if differs else Step.KEEP
    elif overwrite:
        return Step.DISPLACE
    elif agreed == theirs.version:
        return Step.AHEAD
    elif theirs.search_only and not ours.search_only:
        cause = "the server's is search-only, and ours holds an original: push --overwrite"
    elif agreed == ours.version:
        return Step.UPDATE
    else:
        cause = "this folder has another photo or edit of this name: pull into a new folder"
    raise ConflictError(f"{cause}, or pass --overwrite to put ours in the trash")
