"""Where a sealed index lies: in a folder, or on a server. Neither is trusted."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from evit_base.atomic import atomic_file
from evit_base.copies import cache_folder
from evit_jax.client.connection import Connection, ServerError
from evit_jax.client.remote import RemoteIndex
from evit_jax.client.sealed.memory import place_name
from evit_jax.errors import EvitError
from evit_jax.jpeg.header import MAX_CIPHER_BYTES
from evit_jax.jpeg.ids import check_id
from evit_jax.search.parts import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    MAX_PART_BYTES,
    PARTS,
    SERVED,
    Outline,
    PartStore,
    digest_of,
)


class Place(Protocol):
    """`name` is a URL or a real path."""

    name: str

    def manifest(self) -> bytes | None: ...

    def adopt(self, manifest: bytes) -> None:
        """Is told of a manifest that has passed every check."""

    def part(self, digest: str) -> bytes:
        """The bytes that have this SHA-256."""

    def file(self, image_id: str, folders: Sequence[str]) -> bytes:
        """What lies where the cipher file should. `folders` are the manifest's."""


class Folder:
    """What `evit index` wrote, or the folder of a server that it was pushed to."""

    def __init__(self, path: str | Path) -> None:
        self.name = os.path.realpath(path)
        self._served = Path(self.name, SERVED, MANIFEST).is_file()
        self._store = PartStore(Path(self.name, SERVED if self._served else ""))

    def manifest(self) -> bytes | None:
        return self._store.manifest()

    def adopt(self, manifest: bytes) -> None:
        pass

    def part(self, digest: str) -> bytes:
        if (part := self._store.part(digest)) is None:
            raise EvitError(
                f"{self._store.folder / PARTS / digest} is missing or damaged: mend it with evit index"
            )
        return part

    def file(self, image_id: str, folders: Sequence[str]) -> bytes:
        if self._served:
            from evit_jax.search.inventory import Inventory

            with closing(Inventory(Path(self.name))) as inventory:
                if inventory.entry(image_id):
                    return inventory.fetch(image_id)
        for path in (Path(self.name, folder, check_id(image_id)) for folder in folders):
            if path.is_file() and path.stat().st_size <= MAX_CIPHER_BYTES:
                return path.read_bytes()
        raise EvitError(f"its cipher file is not in {folders[-1]}: restore it, or run evit index where it is")


class Server:
    """An `evit serve`. What is fetched of the index is cached, still sealed."""

    def __init__(self, connection: Connection) -> None:
        self.name, self.connection = connection.url, connection
        self._cache = PartStore(cache_folder() / "sealed" / place_name(self.name))

    def manifest(self) -> bytes | None:
        if (digest := RemoteIndex(self.connection).info.get("sealed_index")) is None:
            return None
        if (cached := self._cache.manifest()) and digest_of(cached) == digest:
            return cached
        return self.connection.request("GET", "/sealed/manifest", limit=MAX_MANIFEST_BYTES)

    def adopt(self, manifest: bytes) -> None:
        if self._cache.manifest() != manifest:
            with suppress(OSError):
                self._replace_cached(manifest)

    def _replace_cached(self, manifest: bytes) -> None:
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
            part = self.connection.request("GET", f"/sealed/parts/{digest}", limit=MAX_PART_BYTES)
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
        return RemoteIndex(self.connection).fetch(image_id)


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
