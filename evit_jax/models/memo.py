"""Remembers on disk what only JAX can work out about a model, so that the next process need not import it.

An entry is JSON, and answers one question about one state of the code. Losing it costs only time.
"""

import hashlib
import importlib.metadata
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from evit_base.atomic import atomic_file
from evit_base.copies import cache_folder
from evit_jax import __version__, settings
from input_pipeline import records

MOST_BYTES = 32 << 20
_BLOCK_BYTES = 4096
_LIBRARIES = "jax", "flax", "numpy"


def _code() -> str:
    """A digest of everything but the model itself that an answer depends on."""
    digest = hashlib.sha256(__version__.encode())
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            digest.update(f" {library} {importlib.metadata.version(library)}".encode())
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    for path in (*sources, Path(settings.__file__), Path(records.__file__)):
        with suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()


_CODE = _code()


def remembered(question: Any, work_out: Callable[[], Any]) -> Any:
    """What `work_out` gives, as JSON gives it back. `question` is JSON too, and holds all that decides it."""
    name = hashlib.sha256(json.dumps([_CODE, question], sort_keys=True).encode()).hexdigest()
    path = cache_folder() / "models" / name
    with suppress(OSError):
        checksum, _, answer = path.read_bytes().partition(b"\n")
        if checksum == _checksum(name, answer):
            with suppress(OSError):
                os.utime(path)
            return json.loads(answer)
    answer = json.dumps(work_out(), separators=(",", ":")).encode()
    # After an upgrade under a running process, the answer may be that of either version.
    if _code() == _CODE:
        with suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with atomic_file(path, durable=False) as file:
                file.write(_checksum(name, answer) + b"\n" + answer)
            _trim(path.parent)
    return json.loads(answer)


def _checksum(name: str, answer: bytes) -> bytes:
    return hashlib.sha256(name.encode() + answer).hexdigest().encode()


def _trim(folder: Path) -> None:
    """Removes the entries that were used longest ago, down to `MOST_BYTES`."""
    entries, total = [(path.stat(), path) for path in folder.glob("[!.]*")], 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (total := total + max(status.st_size, _BLOCK_BYTES)) > MOST_BYTES:
            path.unlink(missing_ok=True)
