"""Paths that may be local or in a bucket."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from etils import epath

from input_pipeline.atomic import PARTIAL_PREFIX, partial_path, sync_folder
from input_pipeline.errors import DataError

Location = str | os.PathLike[str]


def locate(path: Location) -> epath.Path:
    """`path` for reading or writing, wherever it is. Refuses a URL that names no kind of bucket."""
    try:
        return epath.Path(path)
    except KeyError:
        raise DataError(f"{path} is an address that cannot be opened: give a local or gs:// path") from None


def is_remote(path: Location) -> bool:
    """Whether `path` is a URL such as `gs://bucket/features`."""
    return "://" in os.fspath(locate(path))


def names_in(folder: Location) -> list[str]:
    """What `folder` holds; nothing if it is not a folder."""
    path = locate(folder)
    return sorted(entry.name for entry in path.iterdir()) if path.is_dir() else []


@contextmanager
def published(target: Location, *, sweep: bool = True) -> Iterator[Path]:
    """Yields a local path to write, which replaces `target` when the block ends without an error.

    With `sweep`, what a killed writer of the same target left behind is removed first. Turn it off
    where several processes may write one target at once.
    """
    if is_remote(target):
        # An object appears in a bucket only when its upload is complete.
        with tempfile.TemporaryDirectory() as folder:
            yield (local := Path(folder, "upload"))
            with local.open("rb") as source, epath.Path(target).open("wb") as destination:
                shutil.copyfileobj(source, destination, 1 << 24)
        return
    path = Path(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    ending = "-" + path.name[-64:]
    for name in names_in(path.parent) if sweep else ():
        if name.startswith(PARTIAL_PREFIX) and name[len(partial_path(path).name) :] == ending:
            (path.parent / name).unlink(missing_ok=True)
    partial = path.with_name(partial_path(path).name + ending)
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, partial, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)
