"""Keeps a command from writing over what it reads or a file of another kind, and from working in vain.

Every output passes here before the work starts.
"""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from evit_base.errors import EvitError
from evit_base.locations import Location, bucket_path, locate

_EDGE_BYTES = 4096
_DEVICE_FOLDERS = Path("/dev"), Path("/dev/fd")
# Our keys, shield files and private keys in PEM; then JPEG, PNG, GIF, TIFF and raw, WebP, Photoshop and HEIF.
_IRREPLACEABLE = re.compile(
    rb'\s*\{\s*"format": ?"evit-(key|share)"|EVITSHLD|-----BEGIN [A-Z ]*PRIVATE KEY'
    rb"|\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF|8BPS|....ftyp",
    re.DOTALL,
)
# Every page that we write has this in its content security policy.
_PAGE_MARK = b"default-src 'none'; img-src data:"


def check_output(
    out: str | Path,
    inputs: Iterable[str | Path] = (),
    is_ours: Callable[[Path], bool] | None = None,
    otherwise: str = "",
) -> None:
    """Refuses an output that cannot be written, is no plain file, or is one of `inputs` under whatever name.

    Args:
        is_ours: Says whether a file that is there, and not empty, is an output of this kind. Without
            it, only keys and photos are kept safe.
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
    if any(_same(path, source) for source in inputs):
        raise EvitError(f"{out} is also an input, and would be lost: name another file to write")
    if locate(path).stat().length and not (is_ours or _is_ordinary)(path):
        raise EvitError(
            f"{out} exists and {otherwise or 'is a key or a photo'}: "
            "name a new file, or first give that one another name"
        )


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


def check_replaceable(out: str | Path, endings: tuple[str, ...], mark: bytes, kind: str) -> None:
    """`check_output` for a `kind` of file that has `mark` near its start.

    A file without it passes only if it has one of `endings`, and is neither a key nor a photo.
    """

    def is_ours(path: Path) -> bool:
        return mark.lower() in start_of(path).lower() or (
            path.suffix.lower() in endings and _is_ordinary(path)
        )

    check_output(out, (), is_ours, f"is not {kind}")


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


def _is_ordinary(path: Path) -> bool:
    return not _IRREPLACEABLE.match(start_of(path))


def _same(path: Path, other: str | Path) -> bool:
    if bucket_path(other) or bucket_path(path):
        return str(path) == str(other)
    return os.path.exists(other) and path.samefile(other)
