"""The cipher files that an index holds itself.

A file's name is random, so no id ever reaches the file system, and a replacement never overwrites
the file that the database still points to. Before a file is added or dropped, a note of its name goes
into `pending/`. Settling a note asks the database whether the file is wanted and deletes it if not;
after a crash, the notes that are left are settled in the same way. No other file is ever deleted.
A file in the trash is still wanted, and stays where it is, so one commit moves it there.
"""

import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import BinaryIO

from evit_base.atomic import sync_folder

# Deleting an image writes to the database, so uploads must stop while there is still room for that.
RESERVED_BYTES = 256 << 10


def stored_path(index: Path, name: str) -> Path:
    """Where the file called `name` is, in the index folder `index`."""
    return index / "images" / name[:2] / f"{name}.jpg"


class Store:
    """Adds and drops files. `wanted(name)` says whether the database points to one."""

    def __init__(self, index: Path, wanted: Callable[[str], bool]) -> None:
        self._index, self._pending, self._wanted = index, index / "pending", wanted
        self._pending.mkdir(exist_ok=True)
        self._lock = os.open(self._pending, os.O_RDONLY)
        self._gate, self._changes = Lock(), 0
        self.clear_up()

    def close(self) -> None:
        os.close(self._lock)

    def clear_up(self) -> None:
        """Settles the notes that killed processes have left, unless they could be a living writer's."""
        with self._gate:
            if self._changes:
                return
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.settle({path.stem for path in self._pending.iterdir()})
            except BlockingIOError:
                pass
            finally:
                fcntl.flock(self._lock, fcntl.LOCK_SH)

    @contextmanager
    def change(self) -> Iterator[list[str]]:
        """Yields a list, for the names that are to be settled when the block ends."""
        names: list[str] = []
        with self._gate:
            self._changes += 1
        try:
            yield names
        finally:
            try:
                self.settle(names)
            finally:
                with self._gate:
                    self._changes -= 1

    @contextmanager
    def arrival(self) -> Iterator[tuple[str, BinaryIO]]:
        """Yields a fresh name and a file to fill and `keep`. It stays only if the database then wants it."""
        with self.change() as names:
            names.append(name := secrets.token_hex(16))
            with (self._pending / f"{name}.part").open("x+b") as file:
                yield name, file

    def keep(self, name: str, file: BinaryIO) -> None:
        """Moves an arrival to its place, and waits for the disk."""
        file.flush()
        os.fsync(file.fileno())
        if shutil.disk_usage(self._pending).free < RESERVED_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._index))
        self.note([name])
        path = stored_path(self._index, name)
        for folder in (path.parent.parent, path.parent):
            if not folder.is_dir():
                folder.mkdir(exist_ok=True)
                sync_folder(folder.parent)
        (self._pending / f"{name}.part").rename(path)
        sync_folder(path.parent)

    def note(self, names: Iterable[str]) -> None:
        for name in names:
            (self._pending / name).touch()

    def settle(self, names: Iterable[str]) -> None:
        for name in names:
            if not self._wanted(name):
                stored_path(self._index, name).unlink(missing_ok=True)
            (self._pending / f"{name}.part").unlink(missing_ok=True)
            (self._pending / name).unlink(missing_ok=True)
