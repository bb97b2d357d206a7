"""`gs://` paths. All traffic goes through gcsfs, whose failures become Python's own, in plain words."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, Self

from etils.epath.gpath import PosixGPath
from etils.epath.stat_utils import StatResult

from evit_base.errors import DataError


@cache
def _file_system() -> Any:
    try:
        from gcsfs.core import GCSFileSystem
    except ImportError:
        raise DataError("gs:// paths need gcsfs: install it with pip install 'evit-jax[gcs]'") from None
    # It logs a traceback for each error that it raises.
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
    # Other hosts write here too, so no listing is remembered.
    return GCSFileSystem(use_listings_cache=False)


class BucketPath(PosixGPath):
    """A refusal raises `PermissionError`, and an outage that outlasts gcsfs's retries `ConnectionError`.

    Neither ever passes for a missing or damaged file.
    """

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        """The file system, for a block whose errors are translated."""
        files = _file_system()
        from gcsfs.retry import RETRIABLE_EXCEPTIONS, HttpError

        try:
            yield files
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "there is no such object or bucket", str(self)) from None
        except Exception as error:
            code = 403 if str(error).startswith("Forbidden") else getattr(error, "code", 0)
            if code in (401, 403):
                words = f"the bucket denies access ({code}): log in, or grant this account access to it"
                raise PermissionError(errno.EACCES, words, str(self)) from error
            outages: tuple[type, ...] = HttpError, TimeoutError, *RETRIABLE_EXCEPTIONS
            if not issubclass(type(error), outages):
                raise
            words = f"the bucket is unavailable ({code or type(error).__name__}): run again later"
            raise ConnectionError(errno.EIO, words, str(self)) from error

    def info(self) -> dict[str, Any]:  # type: ignore[override]
        """The object's metadata, or nothing if it is not there."""
        with suppress(FileNotFoundError), self._connection() as files:
            return files.info(str(self))
        return {}

    def exists(self) -> bool:  # type: ignore[override]
        return bool(self.info())

    def is_dir(self) -> bool:  # type: ignore[override]
        return self.info().get("type") == "directory"

    def stat(self) -> StatResult:  # type: ignore[override]
        with self._connection() as files:
            info = files.info(str(self))
        return StatResult(info["type"] == "directory", info["size"], 0, None, None, None)

    def iterdir(self) -> Iterator[Self]:
        with self._connection() as files:
            own, names = str(self).removeprefix("gs://"), files.ls(str(self))
        return (self / name.rstrip("/").rpartition("/")[2] for name in names if name.rstrip("/") != own)

    def mkdir(self, *_: Any, **__: Any) -> None:
        """A bucket has no folders to make."""

    @contextmanager
    def open(self, mode: str = "r", **options: Any) -> Iterator[IO]:  # type: ignore[override]
        with self._connection() as files, files.open(str(self), mode, **options) as file:
            yield file

    def read_bytes(self) -> bytes:
        with self._connection() as files:
            return files.cat_file(str(self))

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok), self._connection() as files:
            files.rm_file(str(self))

    def files(self) -> list[Self]:
        """This object, or every one below this folder."""
        with self._connection() as files:
            return [type(self)(f"gs://{name}") for name in files.find(str(self)) if not name.endswith("/")]

    def download(self, local: Path) -> None:
        local.parent.mkdir(parents=True, exist_ok=True)
        with self._connection() as files:
            files.get_file(str(self), os.fspath(local))

    def upload(self, local: Path) -> None:
        """Copies a file here, or all that a folder holds. An object appears only once it is whole."""
        if not local.is_dir():
            with self._connection() as files:
                files.put_file(os.fspath(local), str(self), consistency="md5")
        for entry in sorted(local.iterdir()) if local.is_dir() else ():
            (self / entry.name).upload(entry)
