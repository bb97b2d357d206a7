"""Paths that may be local or in a bucket, and local stand-ins for libraries that know only disks."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from evit_base.errors import DataError

if TYPE_CHECKING:
    from etils import epath

    from evit_base.bucket import BucketPath

Location = str | os.PathLike[str]


def locate(path: Location) -> "epath.Path":
    """`path` for reading or writing, wherever it is. Refuses a URL that names no kind of bucket."""
    from etils import epath

    if re.match(r"(?!gs:)\w+://", os.fspath(path)):
        raise DataError(f"{path} is an address that cannot be opened: give a local or gs:// path")
    return bucket_path(path) or epath.Path(path)


def bucket_path(path: Location) -> "BucketPath | None":
    """`path` if it is under `gs://`."""
    if not os.fspath(path).startswith("gs://"):
        return None
    from evit_base.bucket import BucketPath

    return BucketPath(os.fspath(path))


def is_remote(path: Location) -> bool:
    """Whether `path` is a URL such as `gs://bucket/features`."""
    return "://" in os.fspath(locate(path))


def names_in(folder: Location) -> list[str]:
    """What `folder` holds; nothing if it is not a folder."""
    path = locate(folder)
    return sorted(entry.name for entry in path.iterdir()) if path.is_dir() else []


def sha256_of(path: str | Path) -> str:
    """Of a local file, in hexadecimal."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Where this machine keeps copies. It can be deleted whenever nothing is running."""
    import platformdirs

    return platformdirs.user_cache_path("evit-jax")


def local_copy(path: Location) -> Location:
    """The file on a disk. A bucket's is fetched once for all processes, and again only if it changes."""
    if not (remote := bucket_path(path)):
        return path
    from filelock import FileLock

    folder = cache_folder() / "copies" / hashlib.sha256(str(remote).encode()).hexdigest()[:32]
    info = remote.info()
    copy = folder / f"{info.get('generation')}-{info.get('size')}{remote.suffix}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not copy.exists():
            for outdated in folder.glob("*"):
                outdated.unlink()
            remote.download(partial := folder / "partial")
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(copy)
    return copy


@contextmanager
def temporary_copy(path: Location) -> Iterator[Path]:
    """The file or folder on a disk, for the length of the block."""
    if not (remote := bucket_path(path)):
        yield Path(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in remote.files():
            file.download(Path(folder, *file.parts[len(remote.parts) - 1 :]))
        yield Path(folder, remote.name)


@contextmanager
def staged_folder(path: Location) -> Iterator[Path]:
    """A folder on a disk to write in. For a bucket's, its files are uploaded if the block ends well."""
    if not (remote := bucket_path(path)):
        yield Path(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
        remote.upload(Path(folder))
