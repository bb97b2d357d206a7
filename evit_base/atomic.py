"""Outputs that appear whole or not at all, on a disk or in a bucket."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from evit_base.errors import DataError
from evit_base.locations import Location, bucket_path, locate
from evit_base.partials import PARTIAL_PREFIX, claimed, sweep_beside

#: The `mode` of a file that only its owner can read. The folders that are made for one are private too.
PRIVATE = 0o600


def make_folder(folder: Location, mode: int = 0o666) -> None:
    """Makes a folder for files of this `mode`, and any that are missing above it."""
    path = Path(folder)
    if not path.parent.exists():
        make_folder(path.parent, mode)
    path.mkdir(0o700 if mode == PRIVATE else 0o777, exist_ok=True)


def partial_path(path: Path) -> Path:
    """A fresh hidden name beside `path`. Folder scans pass over such names."""
    return path.with_name(PARTIAL_PREFIX + secrets.token_hex(8))


@contextmanager
def published(
    target: Location, *, sweep: bool = True, durable: bool = True, mode: int = 0o666
) -> Iterator[Path]:
    """Yields an empty local file to write in place. It replaces `target` if the block ends well.

    Args:
        sweep: First removes what killed writers left in the folder, and nothing of one that is alive.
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
    if sweep:
        sweep_beside(path)
    with claimed(path, mode) as partial:
        try:
            yield partial
            (replace if durable else Path.replace)(partial, path)
        except OSError as error:
            if error.errno and error.filename in (None, partial, str(partial)):
                raise OSError(error.errno, error.strerror, str(path)) from error
            raise
    if durable:
        sync_folder(path.parent)


@contextmanager
def atomic_file(path: Location, *, durable: bool = True, mode: int = 0o666) -> Iterator[BinaryIO]:
    """`published`, as an open file."""
    with published(path, durable=durable, mode=mode) as partial, partial.open("r+b") as file:
        yield file


def replace_file(path: Location, content: bytes, mode: int = 0o666) -> None:
    """`published`, for bytes that are at hand."""
    with atomic_file(path, mode=mode) as file:
        file.write(content)


def replace(partial: Location, target: Location) -> None:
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
