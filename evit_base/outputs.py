"""Writes outputs safely, on a disk or in a bucket: one file, or a batch of them.

Before the work starts, the `check_` functions keep a command from writing over its input or a file of another
kind. The output then appears whole or not at all, because it is first written under a hidden name. A writer
locks that file, or for a batch its folder, and the system releases the lock when the writer dies. So a later
run can tell what a killed one left, and remove it.
"""

import ctypes
import fcntl
import os
import re
import secrets
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from evit_base.errors import DataError, EvitError
from evit_base.locations import Location, bucket_path, locate

_EDGE_BYTES = 4096
_DEVICE_FOLDERS = Path("/dev"), Path("/dev/fd")
# Every page that we write has this in its content security policy.
_PAGE_MARK = b"default-src 'none'; img-src data:"

PARTIAL_PREFIX = ".evit-partial-"

_PARTIAL_NAME = re.compile(rf"{re.escape(PARTIAL_PREFIX)}([0-9a-f]{{6}})[0-9a-f]{{10}}(-.+)?", re.DOTALL)
_HOST = f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"[:6]
_DAY = 24 * 3600
# Listing a larger folder for every file written to it would take time that grows with the square.
_LARGE_FOLDER = 256
_swept_large: set[str] = set()

#: The `mode` of a file that only its owner can read. The folders that are made for one are private too.
PRIVATE = 0o600


def check_output(
    out: str | Path,
    inputs: Iterable[str | Path] = (),
    is_ours: Callable[[Path], bool] = lambda _: False,
    otherwise: str = "is not empty",
) -> None:
    """Refuses an output that cannot be written, is no plain file, or is one of `inputs` under whatever name.

    Args:
        is_ours: Says whether a file that is there, and not empty, is an output of this kind.
        otherwise: Ends the sentence "it exists and ..." for a file that is not.
    """
    path: Any = bucket_path(out) or Path(out)
    if path.is_dir():
        raise EvitError(f"{out} is a folder: name a new file, or give a path inside it")
    if not bucket_path(out):
        # /dev/stdout may lead to a plain file, but it is the link that would be replaced.
        if path.parent in _DEVICE_FOLDERS or (path.exists() and not path.is_file()):
            raise EvitError(f"{out} is a device or a pipe, which cannot be written whole: name a file")
        check_writable(path.parent)
    if not path.exists():
        return
    if any(_is_same_file(path, source) for source in inputs):
        raise EvitError(f"{out} is also an input, and would be lost: name another file to write")
    if locate(path).stat().length and not is_ours(path):
        raise EvitError(f"{out} exists and {otherwise}: name a new file, or first give that one another name")


def check_writable(folder: Location) -> None:
    """Refuses a folder, there or still to be made, in which no file can be made. A bucket is not asked."""
    if "://" in os.fspath(folder) or Path(folder).parts[:1] == ("gs:",):
        return
    nearest = next((place for place in (Path(folder), *Path(folder).parents) if os.path.exists(place)), None)
    if nearest and not nearest.is_dir():
        raise EvitError(f"{nearest} is a file, where a folder is needed: choose another place for the output")
    if nearest and not os.access(nearest, os.W_OK | os.X_OK):
        raise EvitError(
            f"the folder {nearest.absolute()} is read-only: make it writable, or put the output elsewhere"
        )


def check_replaceable(out: str | Path, mark: bytes, kind: str) -> None:
    """`check_output` for a `kind` of file that has `mark` near its start."""
    check_output(out, (), lambda path: mark.lower() in start_of(path).lower(), f"is not {kind}")


def check_page(out: str | Path, inputs: Iterable[str | Path] = ()) -> None:
    """`check_output` for an HTML page, which replaces one of ours and no other."""
    check_output(out, inputs, lambda path: _PAGE_MARK in start_of(path), "is not a page that evit wrote")


def start_of(path: Path) -> bytes:
    """Enough of a file to tell its kind."""
    with path.open("rb") as file:
        return file.read(_EDGE_BYTES)


def end_of(path: Path) -> bytes:
    """`start_of`, for the formats that describe themselves last."""
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _EDGE_BYTES, 0))
        return file.read()


def _is_same_file(path: Path, other: str | Path) -> bool:
    if bucket_path(other) or bucket_path(path):
        return str(path) == str(other)
    return os.path.exists(other) and path.samefile(other)


def _lock(descriptor: int, *, shared: bool = False, wait: bool = True) -> bool:
    """Locks an open file or folder until it is closed. False if it is held, or its disk has no locks."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True


@contextmanager
def partial_beside(target: Path, mode: int = 0o666) -> Iterator[Path]:
    """A new empty file beside `target`, which no sweep takes during the block. Write it in place."""
    while True:
        partial = target.with_name(f"{PARTIAL_PREFIX}{_HOST}{secrets.token_hex(5)}{_ending(target)}")
        try:
            descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(target)) from None
        try:
            _lock(descriptor)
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
    for match in filter(None, map(_PARTIAL_NAME.fullmatch, names)):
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
            if _lock(descriptor, wait=False):
                os.unlink(path)
        finally:
            os.close(descriptor)


def _ending(target: Path) -> str:
    return f"-{target.name[-48:]}"


def make_folder(folder: Location, mode: int = 0o666) -> None:
    """Makes a folder for files of this `mode`, and any that are missing above it."""
    path = Path(folder)
    if not path.parent.exists():
        make_folder(path.parent, mode)
    path.mkdir(0o700 if mode == PRIVATE else 0o777, exist_ok=True)


@contextmanager
def atomic_path(target: Location, *, durable: bool = True, mode: int = 0o666) -> Iterator[Path]:
    """Yields an empty local file to write in place. It replaces `target` if the block ends well.

    It first removes what killed writers left in the folder, and nothing of one that is alive.

    Args:
        durable: Waits for the disk, so that the file outlives a power cut as well as a killed process.
    """
    if "://" in os.fspath(target):
        # An object appears in a bucket only when its upload is complete.
        with tempfile.TemporaryDirectory() as folder:
            (local := Path(folder, "upload")).touch()
            yield local
            if remote := bucket_path(target):
                remote.upload(local)
            else:
                locate(local).copy(locate(target), overwrite=True)
        return
    path = Path(target)
    if path.parts[:1] == ("gs:",):
        raise DataError(f"{path.name} cannot be written to a bucket by this command: give a local path")
    make_folder(path.parent, mode)
    sweep_beside(path)
    with partial_beside(path, mode) as partial:
        try:
            yield partial
            (replace_durably if durable else Path.replace)(partial, path)
        except OSError as error:
            if error.errno and error.filename in (None, partial, str(partial)):
                raise OSError(error.errno, error.strerror, str(path)) from error
            raise
    if durable:
        sync_folder(path.parent)


@contextmanager
def atomic_file(path: Location, *, durable: bool = True, mode: int = 0o666) -> Iterator[BinaryIO]:
    """`atomic_path`, as an open file."""
    with atomic_path(path, durable=durable, mode=mode) as partial, partial.open("r+b") as file:
        yield file


def replace_file(path: Location, content: bytes, mode: int = 0o666) -> None:
    """`atomic_path`, for bytes that are at hand."""
    with atomic_file(path, mode=mode) as file:
        file.write(content)


def replace_durably(partial: Location, target: Location) -> None:
    """Puts a finished file in another's place. It waits for the disk first, lest a power cut take both."""
    sync_folder(partial)
    Path(partial).replace(target)


def sync_folder(folder: Location) -> None:
    """Waits until the names in a folder, or the bytes of a file, are on disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sweep_batch(folder: Path, descriptor: int) -> None:
    """Removes partial files, unless another run holds the folder or its file system has no locks."""
    if _lock(descriptor, wait=False):
        with suppress(OSError), os.scandir(folder) as entries:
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
        _sweep_batch(folder, descriptor)
        _lock(descriptor, shared=True)
        yield
        # One wait for the whole batch: one for each small file would take longer than encrypting it.
        _wait_for_disk(folder, descriptor)
    finally:
        _sweep_batch(folder, descriptor)
        if is_new and _lock(descriptor, wait=False):
            with suppress(OSError):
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
            replace_durably(partial, target)
        named = replacing or publish(partial, target)
    finally:
        if not named:
            Path(partial).unlink(missing_ok=True)
    return named


@contextmanager
def locked_folder(folder: Path, on_wait: Callable[[], object], *, shared: bool = False) -> Iterator[None]:
    """Makes `folder`, and holds it alone, or `shared` with others that share. Without locks, none waits."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            if not _lock(descriptor, shared=shared, wait=False):
                on_wait()
                _lock(descriptor, shared=shared)
            # The run before may have failed, and removed the folder that it had made.
            if folder.exists() and os.path.samestat(folder.stat(), os.fstat(descriptor)):
                yield
                return
        finally:
            os.close(descriptor)
