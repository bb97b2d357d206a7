"""Lists and hands out the files of an index folder, and changes nothing."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal, Self, TypeVar

from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import DATABASE
from evit_jax.search.database import Database, Entry
from evit_jax.search.protocol import FileState, Trashed
from evit_jax.search.soundness import open_sound, state_of
from evit_jax.search.store import stored_path

PAGE = 1024
_Row = TypeVar("_Row", Entry, Trashed)


class Inventory:
    """It needs no model, and any number of threads may use one at once.

    Attributes:
        path: The folder.
    """

    def __init__(self, path: Path) -> None:
        if not (path / DATABASE).is_file():
            target = "INDEX" if path.exists() else path
            raise EvitError(f"{path} holds no index: make one with `evit index CIPHER {target}`")
        self.path = path
        self._reader = Database(path / DATABASE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._reader.close()

    @property
    def store_id(self) -> str | None:
        """Drawn once, at random, so a client knows these files at any address. An old format has none."""
        with self._reader.reading() as database:
            return database.setting("store")

    @property
    def trash_files(self) -> int:
        with self._reader.reading() as database:
            return database.count_trash()

    def entry(self, image_id: str) -> Entry | None:
        with self._reader.reading() as database:
            return database.entry(image_id)

    def entries(self, after: str = "") -> Iterator[Entry]:
        """Every entry whose id sorts after `after`, in order, those of sealed files too."""
        return self._paged(Database.entries, after)

    def trashed(self, after: str = "") -> Iterator[Trashed]:
        """Every file in the trash whose name sorts after `after`, in order."""
        return self._paged(Database.trashed, after)

    def _paged(self, read: Callable[[Database, str, int], list[_Row]], after: str) -> Iterator[_Row]:
        while True:
            with self._reader.reading() as database:
                page = read(database, after, PAGE)
            yield from page
            if len(page) < PAGE:
                return
            after = page[-1][0]

    def file_of(self, entry: Entry) -> Path | None:
        """Where the entry's cipher file should be: in the store, or in the folder that was indexed."""
        if entry.stored:
            return stored_path(self.path, entry.stored)
        return entry.folder / entry.id if entry.folder else None

    def open_file(self, image_id: str) -> BinaryIO:
        """The image's cipher file, open for reading. One that fails its digest raises RottenError."""
        entry = self.entry(image_id)
        while entry:
            try:
                return open_sound(entry, self.file_of(entry))
            except EvitError:
                # It may have been replaced between the look-up and the opening.
                if entry == (entry := self.entry(image_id)):
                    raise
        raise EvitError("the index has no image with this id")

    def fetch(self, image_id: str) -> bytes:
        """The image's whole cipher file."""
        with self.open_file(image_id) as file:
            return file.read()

    def files(self, after: str = "") -> Iterator[FileState]:
        """`entries`, with what the header and the length of each file show."""
        return (self._examine(entry, read=False)[1] for entry in self.entries(after))

    def _examine(self, entry: Entry, *, read: bool) -> tuple[Entry, FileState]:
        state = state_of(entry, self.file_of(entry), read=read)
        if state.found == "" and (now := self.entry(entry.id)) and now != entry:
            return self._examine(now, read=read)
        return entry, state

    def missing(self, versions: Mapping[str, str]) -> dict[str, Literal["absent", "different"]]:
        """Those of the ids whose files, at these versions, the index lacks. Only headers are read."""
        held = {e.id: self._examine(e, read=False)[1] for e in filter(None, map(self.entry, versions))}
        return {
            image_id: "different" if state and state.version != version else "absent"
            for image_id, version in versions.items()
            if not (state := held.get(image_id)) or state.version != version or state.found == ""
        }

    def open_trashed(self, name: str) -> BinaryIO:
        """A file in the trash, open for reading."""
        with self._reader.reading() as database, suppress(FileNotFoundError):
            if database.in_trash(name):
                return stored_path(self.path, name).open("rb")
        raise EvitError("the trash has no file of this name")
