"""Checksums of model files. That of a large file is remembered until the file changes."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from evit_base.atomic import atomic_file
from evit_base.locations import cache_folder

LARGE_BYTES = 8 << 20


def checksum(path: Path) -> str:
    """The SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        if stat.st_size < LARGE_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        state = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
        note = cache_folder() / "checksums" / name
        with suppress(OSError):
            if found := re.fullmatch(f"{state} ([0-9a-f]{{64}})", note.read_text("latin-1")):
                return found[1]
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError), atomic_file(note, durable=False) as memory:
        memory.write(f"{state} {digest}".encode())
    return digest


def revision(checksums: Mapping[str, str]) -> str:
    """One checksum for several files: what `sha256sum FILES | sha256sum` gives, with FILES in order."""
    lines = "".join(f"{checksums[name]}  {name}\n" for name in sorted(checksums))
    return hashlib.sha256(lines.encode()).hexdigest()
