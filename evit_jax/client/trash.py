"""The trash of a cipher folder, of an index's folder or of a server, seen in one way."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from evit_base.errors import EvitError
from evit_base.outputs import publish, stage, writing_into
from evit_base.versions import Trash
from evit_jax.client.connection import Connection, RemoteStore
from evit_jax.client.sealed.storage import is_url
from evit_jax.jpeg.folder import server_folder
from evit_jax.search.protocol import Trashed
from evit_jax.search.store import FileStore
from evit_jax.search.sync import BadFiles, attempt


class AnyTrash(Protocol):
    """An item's `name` and `id` together are its own."""

    def trashed(self) -> Iterator[Trashed]: ...

    def download(self, item: Trashed, target: str) -> None: ...

    def empty_trash(self) -> int:
        """Deletes its files for good, and counts them."""


class _FolderTrash(Trash):
    empty_trash = Trash.empty

    def trashed(self) -> Iterator[Trashed]:
        for item in self.items():
            yield Trashed(item.stamp, item.id, "", item.path.lstat().st_size, None, None, item.time)

    def download(self, item: Trashed, target: str) -> None:
        shutil.copyfile(self.path / item.name / item.id, target)


@contextmanager
def open_trash(
    place: str | Path, *, token: str | None = None, ca_file: Path | None = None
) -> Iterator[AnyTrash]:
    """`place` is a cipher folder, an index's folder or a URL, for which the token must be read-write."""
    if is_url(place):
        with Connection(str(place), token, ca_file) as connection:
            yield RemoteStore(connection)
    elif not Path(place).is_dir():
        raise EvitError(f"{place} is no folder: give a cipher folder, an index or a server's address")
    elif folder := server_folder(Path(place)):
        with FileStore(folder) as store:
            yield store
    else:
        yield _FolderTrash(place)


def save_trash(trash: AnyTrash, out: str | Path) -> tuple[int, int]:
    """Copies each file to `out/NAME/ID`, unless it is there. Counts those that are, and those that failed."""

    def save(item: Trashed) -> None:
        if not os.path.lexists(target := Path(out, item.name, item.id)):
            trash.download(item, staged := stage(out, ()))
            publish(staged, str(target))

    saved, failures = 0, BadFiles()
    failures.release()
    with writing_into(Path(out)):
        for item in trash.trashed():
            if error := attempt(save, item):
                failures(item.id, error)
            else:
                saved += 1
    return saved, failures.count
