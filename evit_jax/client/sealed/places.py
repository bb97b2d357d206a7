"""Where a sealed index lies, in a folder or on a server, and what this machine has seen there.

Neither is trusted. The notes show when an index goes back or goes away, and keep keyless queries from a
server that has held anything sealed.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import platformdirs

from evit_base.atomic import atomic_file, replace_file
from evit_base.locations import cache_folder
from evit_jax.client.connection import Connection, ServerError
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import check_id
from evit_jax.jpeg.header import MAX_CIPHER_BYTES
from evit_jax.search import parts
from evit_jax.search.parts import MANIFEST, PARTS, SERVED, Outline, PartStore, digest_of
from evit_jax.search.store import FileStore

_NOTE_VERSION = 1
_SEALED_FILES = ".only-sealed"


class Seen(NamedTuple):
    """An index's id, and a manifest's counter and SHA-256."""

    id: str
    counter: int
    digest: str

    @classmethod
    def of(cls, manifest: bytes) -> Self:
        outline = Outline.read(manifest)
        return cls(outline.id, outline.counter, digest_of(manifest))

    def objection(self, manifest: bytes) -> str | None:
        """Why `manifest` is neither this one nor a later one of the same line, if it is not."""
        outline = Outline.read(manifest)
        if outline.id != self.id:
            return "is another index than"
        if outline.counter < self.counter:
            return f"is at update {outline.counter}, which is older than update {self.counter} of"
        if digest_of(manifest) != self.digest and not outline.follows(self.counter, self.digest):
            return "has had other updates than"
        return None


def place_name(place: str) -> str:
    """A file name for a URL or a real path."""
    return digest_of(os.fsencode(place))[:32]


class Notes:
    """What this machine knows of a place. A server's `info` adds its store's id, which no address changes."""

    def __init__(self, place: str, info: Mapping[str, Any] | None = None) -> None:
        names = [place, f"store {info['store']!a}"] if info and info.get("store") else [place]
        self._folders = [platformdirs.user_state_path("evit-jax") / "seen" / place_name(n) for n in names]

    @property
    def had_index(self) -> bool:
        """Whether there has been a sealed index here, under any key."""
        return any(map(os.path.isdir, self._folders))

    @property
    def had_sealed(self) -> bool:
        """Whether there has been a sealed index here, or a sealed folder has been pushed."""
        return self.had_index or any(os.path.exists(f"{folder}{_SEALED_FILES}") for folder in self._folders)

    def _write(self, suffix: str, note: bytes = b"") -> None:
        for path in (Path(f"{folder}{suffix}") for folder in self._folders):
            try:
                if not path.is_file() or path.read_bytes() != note:
                    replace_file(path, note)
            except OSError as error:
                raise EvitError(
                    f"cannot write {path} ({error.strerror}), without which a rollback would go unnoticed: "
                    "set XDG_STATE_HOME to a folder that can be written"
                ) from None

    def note_index(self) -> None:
        self._write("/expected")

    def note_files(self) -> None:
        self._write(_SEALED_FILES)

    def remember(self, manifest: bytes) -> None:
        note = json.dumps({"version": _NOTE_VERSION} | Seen.of(manifest)._asdict())
        self._write(f"/{Outline.read(manifest).key}.json", note.encode())

    def recall(self, fingerprint: str) -> Iterator[Seen]:
        """The last manifest under this key, by each of the place's names."""
        for path in filter(os.path.isfile, (folder / f"{fingerprint}.json" for folder in self._folders)):
            try:
                fields = json.loads(path.read_bytes())
                yield Seen(str(fields["id"]), int(fields["counter"]), str(fields["digest"]))
            except (ValueError, KeyError, TypeError):
                raise EvitError(
                    f"{path}, the note of the last index seen, is damaged: pass --new-index"
                ) from None

    def check(self, manifest: bytes) -> None:
        """Raises unless a manifest follows the last one seen here."""
        for seen in self.recall(Outline.read(manifest).key):
            if objection := seen.objection(manifest):
                raise EvitError(
                    f"its sealed index {objection} the one that this machine saw there, so it may have been "
                    "rolled back or swapped: put the latest back, or pass --new-index to accept this one"
                )


def note_sealed(url: str, info: Mapping[str, Any]) -> None:
    """Records that a sealed folder goes to this server, which then gets no keyless query unasked."""
    Notes(url, info).note_files()


class Folder:
    """What `evit index` wrote, or the folder of a server that it was pushed to. `name` is its real path."""

    def __init__(self, path: str | Path) -> None:
        self.name = os.path.realpath(path)
        self._served = Path(self.name, SERVED, MANIFEST).is_file()
        self.store, self.notes = PartStore(Path(self.name, SERVED if self._served else "")), Notes(self.name)
        self.has_index = (self.store.folder / MANIFEST).is_file()

    def manifest(self) -> bytes | None:
        return self.store.manifest()

    def part(self, digest: str) -> bytes:
        if (part := self.store.part(digest)) is None:
            raise EvitError(f"{self.name}: its part {digest} is missing or damaged: mend it with evit index")
        return part

    def file(self, image_id: str, folders: Sequence[str]) -> bytes:
        """What lies where the cipher file should. `folders` are the manifest's."""
        if self._served:
            with FileStore(Path(self.name)) as store:
                if store.entry(image_id):
                    return store.fetch(image_id)
        for path in (Path(self.name, folder, check_id(image_id)) for folder in folders):
            if path.is_file() and path.stat().st_size <= MAX_CIPHER_BYTES:
                return path.read_bytes()
        raise EvitError(f"its cipher file is not in {folders[-1]}: restore it, or run evit index where it is")


class Server:
    """An `evit serve`. What is fetched of the index is cached, still sealed."""

    def __init__(self, connection: Connection) -> None:
        self.name, self.connection = connection.url, connection
        self._cache = PartStore(cache_folder() / "sealed" / place_name(self.name))

    @cached_property
    def info(self) -> dict[str, Any]:
        """What it announces. A sealed index is noted at once, so that it cannot later be denied."""
        if (info := self.connection.info()).get("sealed_index") is not None:
            Notes(self.name, info).note_index()
        return info

    @property
    def notes(self) -> Notes:
        return Notes(self.name, self.info)

    @property
    def has_index(self) -> bool:
        """Whether it has a sealed index, or should have."""
        return self.notes.had_index

    def manifest(self) -> bytes | None:
        if (digest := self.info.get("sealed_index")) is None:
            return None
        if (cached := self._cache.manifest()) and digest_of(cached) == digest:
            return cached
        return self.connection.request("GET", "/sealed/manifest", limit=parts.MAX_MANIFEST_BYTES)

    def cache(self, manifest: bytes) -> None:
        """Keeps a manifest that has passed every check, and drops the cached parts that it does not list."""
        if self._cache.manifest() == manifest:
            return
        with suppress(OSError):
            with atomic_file(self._cache.folder / MANIFEST, durable=False) as file:
                file.write(manifest)
            wanted = set(Outline.read(manifest).parts)
            for path in (self._cache.folder / PARTS).glob("[0-9a-f]*"):
                if path.name not in wanted:
                    path.unlink(missing_ok=True)

    def part(self, digest: str) -> bytes:
        if (part := self._cache.part(digest)) is None:
            part = self.download(digest)
            with suppress(OSError):
                self._cache.put(part, durable=False)
        return part

    def download(self, digest: str) -> bytes:
        """`part`, past the cache."""
        part = None
        try:
            part = self.connection.request("GET", f"/sealed/parts/{digest}", limit=parts.MAX_PART_BYTES)
        except ServerError as error:
            if error.status != 404:
                raise
        if part is None or digest_of(part) != digest:
            raise EvitError(
                f"{self.name} has lost or changed a part of its sealed index: unless the index was being "
                "updated just now, mend it with evit push --index"
            )
        return part

    def file(self, image_id: str, folders: Sequence[str]) -> bytes:
        return self.connection.fetch(image_id)


Place = Folder | Server


def is_url(place: str | Path) -> bool:
    """Raises for an address that lacks its scheme."""
    if re.fullmatch(r"[\w.-]+:\d+/?", str(place)) and not os.path.exists(place):
        raise EvitError(f"there is no folder {place}: start a server's address with http:// or https://")
    return "://" in str(place)


@contextmanager
def open_place(place: str | Path, token: str | None = None, ca_file: Path | None = None) -> Iterator[Place]:
    if is_url(place):
        with Connection(str(place), token, ca_file) as connection:
            yield Server(connection)
    else:
        yield Folder(place)
