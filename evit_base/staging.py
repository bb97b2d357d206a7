"""Writes a batch's files aside, so that each appears whole, and clears up after killed runs."""

import ctypes
import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evit_base.atomic import PARTIAL_PREFIX, make_folder, replace
from evit_base.errors import EvitError
from evit_base.guard import check_writable


def _sweep(folder: Path, descriptor: int) -> None:
    """Removes partial files, unless another run holds the folder or its file system has no locks."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(PARTIAL_PREFIX) and entry.name.endswith(".part"):
                    os.unlink(entry.path)


def _wait_for_disk(folder: Path, descriptor: int) -> None:
    """Waits for the folder's own file system. Only where there is no syncfs, as on macOS, for all of them."""
    if (syncfs := getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)) is None:
        os.sync()
    elif syncfs(descriptor):
        raise OSError(code := ctypes.get_errno(), os.strerror(code), str(folder))


@contextmanager
def writing_into(folder: Path, mode: int = 0o666) -> Iterator[None]:
    """Makes `folder` and holds it for a batch. When the block ends without error, all is on disk."""
    if re.match(r"(?i)(https?|gs|s3):/", str(folder)):
        raise EvitError(
            "the output is an address, and must be a local folder: write to one, then upload that"
        )
    if folder.exists() and not folder.is_dir():
        raise EvitError(f"{folder} is a file, and the output must be a folder: choose another name")
    check_writable(folder)
    is_new = not folder.exists()
    make_folder(folder, mode)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _sweep(folder, descriptor)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
        # One wait for the whole batch: one for each small file would take longer than encrypting it.
        _wait_for_disk(folder, descriptor)
    finally:
        _sweep(folder, descriptor)
        if is_new:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                folder.rmdir()
        os.close(descriptor)


def stage(folder: str | Path, parts: Iterable[bytes], mtime_ns: int | None = None, mode: int = 0o666) -> str:
    """Writes a hidden file in `folder`, and returns its path for `publish`."""
    partial = f"{folder}/{PARTIAL_PREFIX}{os.urandom(8).hex()}.part"
    try:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            for part in parts:
                written = os.write(descriptor, part)
                while written < len(part):
                    written += os.write(descriptor, memoryview(part)[written:])
        finally:
            os.close(descriptor)
        if mtime_ns is not None:
            os.utime(partial, ns=(mtime_ns, mtime_ns))
    except BaseException as error:
        with suppress(OSError):
            os.unlink(partial)
        if isinstance(error, OSError):
            error.filename = str(folder)
        raise
    return partial


def publish(partial: str, target: str) -> bool:
    """Gives a staged file its name. If that is taken, returns False and leaves the file staged."""
    try:
        os.link(partial, target)
    except FileExistsError:
        return False
    except OSError:
        # The folder is missing, or the file system has no hard links, as on memory cards.
        make_folder(os.path.dirname(target), os.stat(partial).st_mode & 0o666)
        if os.path.lexists(target):
            return False
        os.rename(partial, target)
    else:
        os.unlink(partial)
    return True


def store(folder: str, parts: Iterable[bytes], target: str, *, replacing: bool) -> bool:
    """Stages a file and names it. Returns False if, unless `replacing`, another run took the name first."""
    partial, named = stage(folder, parts), False
    try:
        if replacing:
            replace(partial, target)
        named = replacing or publish(partial, target)
    finally:
        if not named:
            Path(partial).unlink(missing_ok=True)
    return named
