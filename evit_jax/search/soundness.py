"""Whether an entry's file is still the one that arrived."""

import errno
import hashlib
import os
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from evit_jax.errors import EvitError
from evit_jax.jpeg.header import Header, check_length, read_file_header
from evit_jax.search.file_tables import Entry
from evit_jax.search.protocol import FileState, version_of

_GONE = errno.ENOENT, errno.ENOTDIR, errno.EISDIR
# Faults of one file, which another try would meet again. Any other, such as too many open files, may pass.
_UNREADABLE = errno.EIO, errno.EACCES, errno.EBADMSG, errno.ELOOP
_REPAIR = "evit push, or evit index --copy, repairs it from a folder that has a sound copy"


class RottenError(EvitError):
    """A file that an index holds is no longer what arrived."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the index's copy is damaged ({cause}): {_REPAIR}")


def sha256_of(file: BinaryIO) -> str:
    """Reads an open file through in pieces, and leaves it at its start."""
    digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    file.seek(0)
    return digest


def open_sound(entry: Entry, path: Path | None) -> BinaryIO:
    """The entry's file, which lies at `path`. Raises EvitError if it is lost, or fails its digest."""
    file, _, found = _open(entry, path, read=bool(entry.sha256))
    if found != entry.sha256:
        file.close()
        raise RottenError("its SHA-256 is not the one that it arrived with")
    return file


def state_of(entry: Entry, path: Path | None, *, read: bool = False) -> FileState:
    """Reads the file's header, and with `read` the whole of it."""
    found: str | None = ""
    try:
        file, header, found = _open(entry, path, read=read)
    except EvitError:
        pass
    else:
        file.close()
        entry = entry.described(header) if entry.size is None else entry
    fields = entry.id, entry.version, entry.size, entry.sha256, entry.search_only, entry.key
    return FileState(*fields, found, bool(entry.stored))


def _open(entry: Entry, path: Path | None, *, read: bool) -> tuple[BinaryIO, Header, str | None]:
    if path is None:
        raise _gone(entry)
    try:
        with ExitStack() as stack:
            header = read_file_header(file := stack.enter_context(path.open("rb")))
            check_length(header, os.fstat(file.fileno()).st_size)
            if version_of(header) == entry.version:
                found = sha256_of(file) if read else None
                stack.pop_all()
                return file, header, found
    except EvitError:
        pass
    except OSError as error:
        if error.errno in _GONE:
            raise _gone(entry) from None
        if error.errno in _UNREADABLE:
            raise RottenError(f"it cannot be read: {error.strerror}") from None
        raise
    raise RottenError("its header or its length has changed") if entry.stored else _gone(entry)


def _gone(entry: Entry) -> EvitError:
    if entry.stored:
        return EvitError(f"the index's copy is lost: {_REPAIR}")
    return EvitError(
        "its file has gone or changed since it was indexed: run evit index on the cipher "
        "folder where that now is, or push it again"
    )
