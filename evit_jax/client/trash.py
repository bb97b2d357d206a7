"""The trash of a cipher folder, of an index's folder or of a server, seen in one way."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from evit_base.atomic import publish, stage, writing_into
from evit_base.trash import Trash
from evit_jax.client.connection import Connection
from evit_jax.client.sealed.places import is_url
from evit_jax.client.store import RemoteStore, concerns_one_file
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import server_folder
from evit_jax.search.bad_files import BadFiles
from evit_jax.search.protocol import Trashed


class Bin(Protocol):
    """An item's `name` and `id` together are its own."""

    def trashed(self) -> Iterator[Trashed]: ...

    def download(self, item: Trashed, target: str) -> None: ...

    def empty_trash(self) -> int:
        """Deletes its files for good, and counts them."""


class _OfFolder:
    def __init__(self, folder: Path) -> None:
        self._trash = Trash(folder)
        self.empty_trash = self._trash.empty

    def trashed(self) -> Iterator[Trashed]:
        for item in self._trash.items():
            yield Trashed(item.stamp, item.id, "", item.path.lstat().st_size, None, None, item.time)

    def download(self, item: Trashed, target: str) -> None:
        shutil.copyfile(self._trash.path / item.name / item.id, target)


class _OfIndex:
    def __init__(self, folder: Path) -> None:
        from evit_jax.search.holdings import Holdings

        self.holdings = Holdings(folder)
        self.trashed, self.empty_trash = self.holdings.trashed, self.holdings.empty_trash

    def download(self, item: Trashed, target: str) -> None:
        with self.holdings.open_trashed(item.name) as file, open(target, "wb") as out:
            shutil.copyfileobj(file, out)


@contextmanager
def open_trash(place: str | Path, *, token: str | None = None, ca_file: Path | None = None) -> Iterator[Bin]:
    """`place` is a cipher folder, an index's folder or a URL, for which the token must be read-write."""
    if is_url(place):
        with Connection(str(place), token, ca_file) as connection:
            (server := RemoteStore(connection)).require("a trash")
            yield server
    elif not Path(place).is_dir():
        raise EvitError(f"{place} is no folder: give a cipher folder, an index or a server's address")
    elif folder := server_folder(Path(place)):
        index = _OfIndex(folder)
        try:
            yield index
        finally:
            index.holdings.close()
    else:
        yield _OfFolder(Path(place))


def save_trash(trash: Bin, out: str | Path) -> tuple[int, int]:
    """Copies each file to `out/NAME/ID`, unless it is there. Counts those that are, and those that failed."""
    out, saved, failures = Path(out), 0, BadFiles()
    failures.release()
    with writing_into(out):
        for item in trash.trashed():
            try:
                if not os.path.lexists(target := out / item.name / item.id):
                    trash.download(item, staged := stage(out, ()))
                    publish(staged, str(target))
                saved += 1
            except Exception as error:
                if not concerns_one_file(error):
                    raise
                failures(item.id, error)
    return saved, failures.count
