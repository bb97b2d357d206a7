"""Which of two copies of a file gives way, if either. It takes no key, and so goes by digests and records."""

import hashlib
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, Self

from evit_jax.jpeg.header import Header
from evit_jax.search.protocol import ConflictError, FileState, is_garbled, version_of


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


class Past(NamedTuple):
    """Whether the folder has a record of the server, and the last two versions of a file that it names."""

    is_known: bool
    agreed: str | None
    before: str | None


class Step(Enum):
    """What happens to the copy at the receiving end."""

    KEEP = auto()
    ADD = auto()
    # As ADD, of a file that the receiving end once had.
    RETURN = auto()
    REPAIR = auto()
    UPDATE = auto()
    # As UPDATE, but no record shows that what gives way is an earlier version of the same photo.
    DISPLACE = auto()
    # The receiving end has changed the file since the two last agreed.
    AHEAD = auto()


def push_step(ours: Copy, theirs: FileState | None, past: Past, *, overwrite: bool, has_trash: bool) -> Step:
    """Raises ConflictError where the server's copy may be the only one of something."""
    if theirs is None:
        return Step.RETURN if past.agreed == ours.version else Step.ADD
    if theirs.version == ours.version:
        return _push_same(ours, theirs, overwrite)
    if is_garbled(ours.version, theirs.version):
        cause = "our header or the server's is damaged: if evit verify fails ours, evit pull mends it"
    elif ours.search_only and not theirs.search_only:
        cause = "ours is search-only, and the server's holds an original: encrypt it without --search-only"
    elif past.agreed == theirs.version:
        return Step.UPDATE
    elif not past.is_known and has_trash:
        return Step.DISPLACE
    elif past.before == theirs.version:
        cause = "the server has gone back to an earlier version: pull into a new folder to see it"
    elif past.agreed == ours.version:
        cause = "the server's has been replaced since this folder sent it: pull into a new folder to see it"
    else:
        cause = "the server has another photo or edit of this name: pull into a new folder to see it"
    if overwrite:
        return Step.DISPLACE
    raise ConflictError(f"{cause}, or pass --overwrite to replace the server's")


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


def pull_step(ours: Copy | None, theirs: FileState, past: Past, *, overwrite: bool) -> Step:
    """`push_step` the other way. `ours` is None for a file that cannot be read as a cipher file."""
    if ours is None or ours.version == theirs.version or is_garbled(ours.version, theirs.version):
        if ours and ours.version == theirs.version and theirs.sha256 in (None, ours.sha256):
            # With no digest to go by, only fetching the file shows whether the two differ.
            return Step.REPAIR if overwrite and not theirs.sha256 else Step.KEEP
        if past.agreed == theirs.version or overwrite:
            return Step.REPAIR
        cause = (
            "our file is not the server's, and one is damaged: if evit verify passes ours, push --overwrite"
        )
    elif overwrite:
        return Step.DISPLACE
    elif ours.search_only and not theirs.search_only:
        cause = "ours is search-only, and the server's holds an original: pull into a new folder"
    elif past.agreed == theirs.version:
        return Step.AHEAD
    elif theirs.search_only and not ours.search_only:
        cause = "the server's is search-only, and ours holds an original: push --overwrite"
    elif past.before == theirs.version:
        cause = "the server has gone back to an earlier version: push --overwrite"
    elif past.agreed == ours.version:
        return Step.UPDATE
    else:
        cause = "this folder has another photo or edit of this name: pull into a new folder"
    raise ConflictError(f"{cause}, or pass --overwrite to put ours in the trash")
