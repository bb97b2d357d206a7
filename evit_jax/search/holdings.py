"""Changes the files of an index folder, keeping the database, the store and the trash in step."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock

from evit_jax.search.database import Database, Entry
from evit_jax.search.inventory import PAGE, Inventory
from evit_jax.search.protocol import ConflictError, FileState, Trashed
from evit_jax.search.soundness import state_of
from evit_jax.search.store import Store, stored_path


class Holdings(Inventory):
    """Any number of threads and processes may change one folder at once."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # A second connection, so that no search waits while a write reaches the disk.
        self._writer = Database(self._reader.path)
        self._store: Store | None = None
        self._opening_store = Lock()

    def close(self) -> None:
        super().close()
        self._writer.close()
        if self._store:
            self._store.close()
        self._store = None

    def upgrade(self) -> None:
        """Brings an old database to the present format now, as any change would. A read-only one stays."""
        if not self._writer.frozen:
            with self._writer.writing():
                pass

    def open_store(self) -> Store:
        """The store of files. Opening it clears up after a crash."""
        with self._opening_store:
            self._store = self._store or Store(self.path, self._holds)
            return self._store

    def _holds(self, name: str) -> bool:
        with self._reader.reading() as database:
            return database.holds(name)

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
                if self._is_worth_keeping(entry, heir, trash):
                    self._keep(database, entry, entry.stored)
                else:
                    names.append(entry.stored)
            store.note(names)
            database.delete(old)
            yield database, len(old)

    def _is_worth_keeping(self, entry: Entry, heir: Entry | None, trash: bool) -> bool:
        """An original that gives way to a rendition always is, and a file that gives way to itself never."""
        if heir and heir.search_only and not state_of(entry, self.file_of(entry)).search_only:
            return True
        return trash and not (heir and heir.sha256 and heir.sha256 == entry.sha256)

    def _keep(self, database: Database, entry: Entry, name: str) -> None:
        with suppress(FileNotFoundError):
            size, key = (path := stored_path(self.path, name)).stat().st_size, state_of(entry, path).key
            now = datetime.now(UTC).isoformat(timespec="seconds")
            database.insert_trashed(Trashed(name, entry.id, entry.version, size, entry.sha256, key, now))

    def empty_trash(self) -> int:
        """Deletes the files in the trash for good, and counts them."""
        store, count = self.open_store(), 0
        while True:
            with store.change() as names, self._writer.writing() as database:
                names += [item.name for item in database.trashed("", PAGE)]
                store.note(names)
                database.delete_trashed(names)
            count += len(names)
            if len(names) < PAGE:
                self._writer.empty_log()
                return count


def _check_version(entry: Entry | None, heir: Entry | None, expected: str | None) -> None:
    """A request that was carried out, and is sent again because its answer was lost, is no conflict."""
    if expected is not None and (entry.version if entry else "") not in (
        expected,
        heir.version if heir else "",
    ):
        raise ConflictError("the file under this id has changed meanwhile: run the command again")
