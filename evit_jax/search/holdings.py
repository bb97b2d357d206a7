"""The files of an index folder: the database's entries, the store and the trash, kept in step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock
from typing import BinaryIO, Literal, Self, TypeVar

from evit_jax.errors import EvitError
from evit_jax.jpeg.served import DATABASE
from evit_jax.search.database import Database, Entry
from evit_jax.search.protocol import ConflictError, FileState, Trashed
from evit_jax.search.soundness import open_sound, state_of
from evit_jax.search.store import Store, stored_path

_PAGE = 1024
_Row = TypeVar("_Row", Entry, Trashed)


class Holdings:
    """Any number of threads and processes may use one folder at once. It needs no model.

    Attributes:
        path: The folder.
    """

    def __init__(self, path: Path) -> None:
        if not (path / DATABASE).is_file():
            target = "INDEX" if path.exists() else path
            raise EvitError(f"{path} holds no index: make one with `evit index CIPHER {target}`")
        self.path = path
        # Two connections, so that no search waits while a write reaches the disk.
        self._reader, self._writer = Database(path / DATABASE), Database(path / DATABASE)
        self._store: Store | None = None
        self._opening_store = Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
        if self._store:
            self._store.close()
        self._store = None

    def upgrade(self) -> None:
        """Brings an old database to the present format now, as any change would. A read-only one stays."""
        if not self._writer.frozen:
            with self._writer.writing():
                pass

    @property
    def store_id(self) -> str | None:
        """Drawn once, at random, so a client knows these files at any address. An old format has none."""
        with self._reader.reading() as database:
            return database.setting("store")

    @property
    def trash_files(self) -> int:
        with self._reader.reading() as database:
            return database.count_trash()

    def open_store(self) -> Store:
        """The store of files. Opening it clears up after a crash."""
        with self._opening_store:
            self._store = self._store or Store(self.path, self._holds)
            return self._store

    def _holds(self, name: str) -> bool:
        with self._reader.reading() as database:
            return database.holds(name)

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
                page = read(database, after, _PAGE)
            yield from page
            if len(page) < _PAGE:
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

    def check_files(self, digests: Mapping[str, str], *, read: bool = False) -> list[FileState]:
        """The files that it has of these ids, each of which is given the SHA-256 of another copy, or "".

        With `read` each is hashed. An entry that has no digest gains one where the two copies agree.
        """
        states, agreed = [], []
        for entry in filter(None, map(self.entry, digests)):
            entry, state = self._examine(entry, read=read)
            if state.found and state.found == digests[entry.id] and not (state.sha256 or self._writer.frozen):
                state = state._replace(sha256=state.found)
                agreed.append(Entry(entry.id, entry.version, None, entry.stored, *state[2:6]))
            states.append(state)
        if agreed:
            with self._writer.writing() as database:
                database.complete(agreed)
        return states

    def _examine(self, entry: Entry, *, read: bool) -> tuple[Entry, FileState]:
        state = state_of(entry, self.file_of(entry), read=read)
        if state.found == "" and (now := self.entry(entry.id)) and now != entry:
            return self._examine(now, read=read)
        return entry, state

    def missing(self, versions: Mapping[str, str]) -> dict[str, Literal["absent", "different"]]:
        """Those of the ids whose files, at these versions, the index lacks. Only headers are read."""
        held = {state.id: state for state in self.check_files(versions)}
        return {
            image_id: "different" if state and state.version != version else "absent"
            for image_id, version in versions.items()
            if not (state := held.get(image_id)) or state.version != version or state.found == ""
        }

    def relocate(self, ids: Sequence[str], folder: Path) -> None:
        """Records that the images' files are now in `folder`."""
        with self._writer.writing() as database:
            database.relocate(ids, folder)

    def delete(self, ids: Sequence[str], *, version: str | None = None, trash: bool = False) -> int:
        """Forgets the images and counts them. Files that the store holds are deleted, or go to the `trash`.

        With `version`, an image that has another raises ConflictError.
        """
        with self._dropping(dict.fromkeys(ids), version, trash) as (_, deleted):
            return deleted

    @contextmanager
    def _dropping(
        self, heirs: Mapping[str, Entry | None], version: str | None, trash: bool
    ) -> Iterator[tuple[Database, int]]:
        """Deletes the entries of some ids, in the transaction in which the caller adds their `heirs`."""
        store = self.open_store()
        with store.change() as names, self._writer.writing() as database:
            old = {entry.id: entry for entry in map(database.entry, heirs) if entry}
            for image_id, heir in heirs.items():
                entry = old.get(image_id)
                _check_version(entry, heir, version)
                if not (entry and entry.stored):
                    continue
                # A file that gives way to its own bytes is not worth keeping.
                if trash and not (heir and heir.sha256 and heir.sha256 == entry.sha256):
                    self._keep(database, entry, entry.stored)
                else:
                    names.append(entry.stored)
            store.note(names)
            database.delete(old)
            yield database, len(old)

    def _keep(self, database: Database, entry: Entry, name: str) -> None:
        with suppress(FileNotFoundError):
            size, key = (path := stored_path(self.path, name)).stat().st_size, state_of(entry, path).key
            now = datetime.now(UTC).isoformat(timespec="seconds")
            database.insert_trashed(Trashed(name, entry.id, entry.version, size, entry.sha256, key, now))

    def open_trashed(self, name: str) -> BinaryIO:
        """A file in the trash, open for reading."""
        with self._reader.reading() as database, suppress(FileNotFoundError):
            if database.in_trash(name):
                return stored_path(self.path, name).open("rb")
        raise EvitError("the trash has no file of this name")

    def empty_trash(self) -> int:
        """Deletes the files in the trash for good, and counts them."""
        store, count = self.open_store(), 0
        while True:
            with store.change() as names, self._writer.writing() as database:
                names += [item.name for item in database.trashed("", _PAGE)]
                store.note(names)
                database.delete_trashed(names)
            count += len(names)
            if len(names) < _PAGE:
                self._writer.empty_log()
                return count


def _check_version(entry: Entry | None, heir: Entry | None, expected: str | None) -> None:
    """A request that was carried out, and is sent again because its answer was lost, is no conflict."""
    if expected is not None and (entry.version if entry else "") not in (
        expected,
        heir.version if heir else "",
    ):
        raise ConflictError("the file under this id has changed meanwhile: run the command again")
