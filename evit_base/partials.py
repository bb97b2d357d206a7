"""The hidden files that outputs are written in, and the sweeping of those that a killed run left.

A writer holds a lock on its partial file, which the system lets go when the writer dies, however it dies.
"""

import fcntl
import os
import re
import secrets
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_PREFIX = ".evit-partial-"

_NAME = re.compile(rf"{re.escape(PARTIAL_PREFIX)}([0-9a-f]{{6}})[0-9a-f]{{10}}(-.+)?", re.DOTALL)
_HOST = f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"[:6]
_DAY = 24 * 3600
# Listing a larger folder for every file written to it would take time that grows with the square.
_LARGE_FOLDER = 256
_swept_large: set[str] = set()


@contextmanager
def claimed(target: Path, mode: int = 0o666) -> Iterator[Path]:
    """A new empty file beside `target`, which no sweep takes during the block. Write it in place."""
    while True:
        partial = target.with_name(f"{PARTIAL_PREFIX}{_HOST}{secrets.token_hex(5)}{_ending(target)}")
        try:
            descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(target)) from None
        try:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # A sweep may have come between the making and the locking.
            if partial.exists():
                yield partial
                return
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        finally:
            os.close(descriptor)


def sweep_beside(target: Path) -> None:
    """Removes the partial files beside `target` whose writers are dead. Without locks, it removes none.

    Some shared disks keep each host's locks apart, so another host's file for another output is given a day.
    """
    if (folder := os.path.abspath(target.parent)) in _swept_large:
        return
    try:
        names = os.listdir(folder)
    except OSError:
        return
    if len(names) > _LARGE_FOLDER:
        _swept_large.add(folder)
    for match in filter(None, map(_NAME.fullmatch, names)):
        path = os.path.join(folder, match[0])
        with suppress(OSError):
            if (
                match[1] == _HOST
                or match[2] == _ending(target)
                or time.time() - os.lstat(path).st_mtime > _DAY
            ):
                remove_unless_held(path)


def remove_unless_held(path: str | Path) -> None:
    """Removes one partial file, if its writer is dead."""
    with suppress(OSError):
        # NFS grants this lock only to a writer.
        descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(path)
        finally:
            os.close(descriptor)


def _ending(target: Path) -> str:
    return f"-{target.name[-48:]}"
