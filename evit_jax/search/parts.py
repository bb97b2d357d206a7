"""A sealed index as a server sees it: opaque parts named by their SHA-256, and their manifest."""

import hashlib
import json
import re
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock

from evit_base.errors import EvitError
from evit_base.outputs import PARTIAL_PREFIX, atomic_file, replace_file, start_of
from evit_jax.search.protocol import ConflictError

FORMAT, VERSION = "evit-sealed-index", 1
MANIFEST, PARTS = "manifest", "parts"
# The folder, in a server's own, that holds the sealed index.
SERVED = "sealed"
MAX_PART_BYTES, MAX_MANIFEST_BYTES = 64 << 20, 256 << 20
DIGEST = "[0-9a-f]{64}"
_MARK_DIGITS = 16
_SIGNATURE = f'{{"format":"{FORMAT}",'.encode()


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def files_digest(versions: Mapping[str, str]) -> str:
    """Stands for a set of cipher files, given their versions by id."""
    return digest_of(json.dumps(sorted(versions.items()), separators=(",", ":")).encode())


def _is_hex(text: object, digits: int) -> bool:
    return isinstance(text, str) and len(text) == digits and re.fullmatch("[0-9a-f]*", text) is not None


class ManifestHeader(NamedTuple):
    """A manifest's first line, which needs no key to read, and which its seal vouches for.

    Attributes:
        key: The fingerprint of the owner's key.
        id: The index's own, drawn at random.
        earlier: The start of the SHA-256 of each manifest that came before, oldest first.
        parts: The SHA-256 of every batch and thumbnail pack.
        files: The `files_digest` of what was indexed.
    """

    key: str
    id: str
    earlier: list[str]
    parts: list[str]
    files: str = ""

    @property
    def counter(self) -> int:
        return len(self.earlier) + 1

    def after(self, digest: str) -> Self:
        """The header of the next manifest, if this one's has that SHA-256."""
        return self._replace(earlier=[*self.earlier, digest[:_MARK_DIGITS]])

    def follows(self, counter: int, digest: str) -> bool:
        """Whether this manifest grew from the one with that counter and SHA-256."""
        return self.earlier[counter - 1 : counter] == [digest[:_MARK_DIGITS]]

    def line(self) -> bytes:
        fields = {"format": FORMAT, "version": VERSION, "counter": self.counter} | self._asdict()
        return json.dumps(fields, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def read(cls, manifest: bytes) -> Self:
        line = manifest[: manifest.find(b"\n") + 1]
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            fields = json.loads(line)
            if fields["format"] == FORMAT and fields["version"] > VERSION:
                raise EvitError("its sealed index is of a newer format than this program's: upgrade evit-jax")
            header = cls(
                fields["key"], fields["id"], list(fields["earlier"]), list(fields["parts"]), fields["files"]
            )
            if (
                header.line() == line
                and _is_hex(header.key, 16)
                and _is_hex(header.id, 32)
                and all(_is_hex(mark, _MARK_DIGITS) for mark in header.earlier)
                and all(_is_hex(part, 64) for part in (*header.parts, header.files))
            ):
                return header
        raise EvitError("its manifest is damaged: restore the index from a copy, or make a new one")


class PartStore:
    """The folder of a sealed index. Any number of threads and processes may use one at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def manifest(self) -> bytes | None:
        return _read(self.folder / MANIFEST, MAX_MANIFEST_BYTES)

    def digest(self) -> str | None:
        """The manifest's SHA-256, if there is one."""
        return None if (manifest := self.manifest()) is None else digest_of(manifest)

    def part(self, digest: str) -> bytes | None:
        """None if it is absent or damaged."""
        data = _read(self.folder / PARTS / digest, MAX_PART_BYTES)
        return data if data is not None and digest_of(data) == digest else None

    def missing(self, digests: Iterable[str]) -> list[str]:
        return [digest for digest in digests if self.part(digest) is None]

    def put(self, part: bytes, *, durable: bool = True) -> str:
        """Stores a part, and returns its SHA-256."""
        with atomic_file(self.folder / PARTS / (digest := digest_of(part)), durable=durable) as file:
            file.write(part)
        return digest

    def commit(self, manifest: bytes, replaces: str | None, grace: float = 0) -> None:
        """Puts a manifest in place, if the present one has the SHA-256 `replaces`, and drops unlisted parts.

        Those that no manifest has listed yet stay for `grace` seconds, since they may be another upload's.
        """
        wanted, listed = set(ManifestHeader.read(manifest).parts), set()
        self.folder.mkdir(exist_ok=True)
        with FileLock(self.folder / ".evit-committing"):
            present = self.manifest()
            digest = None if present is None else digest_of(present)
            if present != manifest and digest != replaces:
                raise ConflictError("the sealed index has changed meanwhile: run the command again")
            if wanted - {path.name for path in (self.folder / PARTS).glob("*")}:
                raise EvitError("some of the manifest's parts are not here: upload them first")
            with suppress(EvitError):
                listed = set(ManifestHeader.read(present or b"").parts)
            replace_file(self.folder / MANIFEST, manifest)
            self.prune(wanted, grace, listed)

    def prune(self, wanted: Collection[str], grace: float = 0, outdated: Collection[str] = ()) -> None:
        """Deletes partial files and the parts that are not `wanted`, and never a file of another kind.

        Those that were written in the last `grace` seconds stay, unless they are `outdated`.
        """
        for path in (self.folder / PARTS).glob("*"):
            if path.name not in wanted and (_is_hex(path.name, 64) or path.name.startswith(PARTIAL_PREFIX)):
                with suppress(FileNotFoundError):
                    if path.name in outdated or not grace or time.time() - path.stat().st_mtime > grace:
                        path.unlink()


def is_sealed_index(path: str | Path, parts: Iterable[str] | None = None) -> bool:
    """Whether a folder is a sealed index, or what is left of one. Other programs use its files' names too.

    A manifest that is lost, or is damaged at its very start, shows nothing. The folder must then hold one of
    `parts` or, if none are expected, any part that has its own SHA-256 for a name.
    """
    store = PartStore(Path(path))
    if (manifest := store.folder / MANIFEST).is_file() and start_of(manifest).startswith(_SIGNATURE):
        return True
    held = {part.name for part in (store.folder / PARTS).glob("?" * 64) if part.is_file()}
    return any(store.part(name) is not None for name in held) if parts is None else not held.isdisjoint(parts)


def _read(path: Path, limit: int) -> bytes | None:
    try:
        return path.read_bytes() if path.stat().st_size <= limit else b""
    except (FileNotFoundError, NotADirectoryError):
        return None
