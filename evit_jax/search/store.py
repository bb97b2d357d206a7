"""What a server keeps on disk: cipher files, in step with its database, and a sealed index's parts.

It needs no model and no key.
"""

import errno
import fcntl
import hashlib
import heapq
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from threading import Lock
from typing import BinaryIO, Literal, Self, TypeVar

from filelock import FileLock

from evit_base.errors import EvitError
from evit_base.outputs import PARTIAL_PREFIX, atomic_file, replace_file, start_of, sync_folder
from evit_jax.jpeg.folder import DATABASE, IMAGES
from evit_jax.jpeg.header import Header, check_length, read_file_header
from evit_jax.search.database import Database, Entry
from evit_jax.search.protocol import (
    DIGEST,
    MANIFEST_FORMAT,
    MAX_MANIFEST_BYTES,
    MAX_PART_BYTES,
    ConflictError,
    DamagedManifestError,
    FileState,
    ManifestHeader,
    Trashed,
    digest_of,
    new_deletion,
    version_of,
)

PAGE = 1024
# Deleting an image writes to the database, so uploads must stop while there is still room for that.
RESERVED_BYTES = 256 << 10

MANIFEST, PARTS = "manifest", "parts"
# The folder, in a server's own, that holds the sealed index.
SERVED = "sealed"
_SIGNATURE = f'{{"format":"{MANIFEST_FORMAT}",'.encode()

_Row = TypeVar("_Row", Entry, FileState, Trashed)
_GONE = errno.ENOENT, errno.ENOTDIR, errno.EISDIR
# Faults of one file, which another try would meet again. Any other, such as too many open files, may pass.
_UNREADABLE = errno.EIO, errno.EACCES, errno.EBADMSG, errno.ELOOP
_REPAIR = "evit push, or evit index --copy, repairs it from a folder that has a sound copy"


class CorruptFileError(EvitError):
    """A file that an index holds is no longer what arrived."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the index's copy is damaged ({cause}): {_REPAIR}")


def stored_path(index: Path, name: str) -> Path:
    """Where the file called `name` is, in the index folder `index`."""
    return index / IMAGES / name[:2] / f"{name}.jpg"


class Disk:
    """Adds and drops stored files, so that a crash leaves none behind and loses none.

    A file's name is random, so no id ever reaches the file system, and a replacement never overwrites
    the file that the database still points to. Before a file is added or dropped, a note of its name goes
    into `pending/`. Settling a note asks whether the file is `wanted` and deletes it if not; after a crash,
    the notes that are left are settled in the same way. No other file is ever deleted. A file in the trash
    is still wanted, and stays where it is, so one commit moves it there.
    """

    def __init__(self, index: Path, wanted: Callable[[str], bool]) -> None:
        self._index, self._pending, self._wanted = index, index / "pending", wanted
        self._pending.mkdir(exist_ok=True)
        self._lock = os.open(self._pending, os.O_RDONLY)
        self._gate, self._changes = Lock(), 0
        self.clear_up()

    def close(self) -> None:
        os.close(self._lock)

    def clear_up(self) -> None:
        """Settles the notes that killed processes have left, unless they could be a living writer's."""
        with self._gate:
            if self._changes:
                return
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.settle({path.stem for path in self._pending.iterdir()})
            except BlockingIOError:
                pass
            finally:
                fcntl.flock(self._lock, fcntl.LOCK_SH)

    @contextmanager
    def change(self) -> Iterator[list[str]]:
        """Yields a list, for the names that are to be settled when the block ends."""
        names: list[str] = []
        with self._gate:
            self._changes += 1
        try:
            yield names
        finally:
            try:
                self.settle(names)
            finally:
                with self._gate:
                    self._changes -= 1

    @contextmanager
    def new_file(self) -> Iterator[tuple[str, BinaryIO]]:
        """Yields a fresh name and a file to fill and `keep`. It stays only if the database then wants it."""
        with self.change() as names:
            names.append(name := secrets.token_hex(16))
            with (self._pending / f"{name}.part").open("x+b") as file:
                yield name, file

    def keep(self, name: str, file: BinaryIO) -> None:
        """Moves a new file to its place, and waits for the disk."""
        file.flush()
        os.fsync(file.fileno())
        if shutil.disk_usage(self._pending).free < RESERVED_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._index))
        self.note([name])
        path = stored_path(self._index, name)
        for folder in (path.parent.parent, path.parent):
            if not folder.is_dir():
                folder.mkdir(exist_ok=True)
                sync_folder(folder.parent)
        (self._pending / f"{name}.part").rename(path)
        sync_folder(path.parent)

    def note(self, names: Iterable[str]) -> None:
        for name in names:
            (self._pending / name).touch()

    def settle(self, names: Iterable[str]) -> None:
        for name in names:
            if not self._wanted(name):
                stored_path(self._index, name).unlink(missing_ok=True)
            (self._pending / f"{name}.part").unlink(missing_ok=True)
            (self._pending / name).unlink(missing_ok=True)


class FileStore:
    """An index's files, recorded deletions and trash. Any number of threads and processes may use one.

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
        self._disk: Disk | None = None
        self._opening_disk = Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
        if self._disk:
            self._disk.close()
        self._disk = None

    def upgrade(self) -> None:
        """Brings an old database to the present format now, as any change would. A read-only one stays."""
        if not self._writer.frozen:
            with self._writer.writing():
                pass

    def open_disk(self) -> Disk:
        """Opening it clears up after a crash."""
        with self._opening_disk:
            self._disk = self._disk or Disk(self.path, self._holds)
            return self._disk

    def _holds(self, name: str) -> bool:
        with self._reader.reading() as database:
            return database.holds(name)

    @property
    def store_id(self) -> str | None:
        """Drawn once, at random, so a client knows these files at any address. An old format has none."""
        with self._reader.reading() as database:
            return database.setting("store")

    @property
    def sealed_files(self) -> int:
        """How many sealed files it holds."""
        with self._reader.reading() as database:
            return database.count_sealed()

    @property
    def trash_files(self) -> int:
        with self._reader.reading() as database:
            return database.count_trash()

    def has_vector(self, image_id: str) -> bool:
        with self._reader.reading() as database:
            return database.has_vector(image_id)

    def entry(self, image_id: str) -> Entry | None:
        with self._reader.reading() as database:
            return database.entry(image_id)

    def entries(self, after: str = "", *, key: str | None = None, keyless: bool = False) -> Iterator[Entry]:
        """Every entry whose id sorts after `after`, in order. For the filters see `Database.entries`."""
        return self._paged(partial(Database.entries, key=key, keyless=keyless), after)

    def files(
        self, after: str = "", *, key: str | None = None, keyless: bool = False, deleted: bool = False
    ) -> Iterator[FileState]:
        """`entries`, with what each file's header and length show. `deleted` adds the recorded deletions."""
        states = (
            self._examine(entry, read=False)[1] for entry in self.entries(after, key=key, keyless=keyless)
        )
        deletions = self._paged(Database.deletions, after) if deleted else iter(())
        return heapq.merge(states, deletions, key=lambda state: state.id)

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
        """The image's cipher file, open for reading. One that fails its digest raises CorruptFileError."""
        entry = self.entry(image_id)
        while entry:
            try:
                return self.open_entry(entry)
            except EvitError:
                # It may have been replaced between the look-up and the opening.
                if entry == (entry := self.entry(image_id)):
                    raise
        raise EvitError("the index has no image with this id")

    def open_entry(self, entry: Entry) -> BinaryIO:
        """`open_file`, for just this version."""
        file, _, found = _open(entry, self.file_of(entry), read=bool(entry.sha256))
        if found != entry.sha256:
            file.close()
            raise CorruptFileError("its SHA-256 is not the one that it arrived with")
        return file

    def fetch(self, image_id: str) -> bytes:
        """The image's whole cipher file."""
        with self.open_file(image_id) as file:
            return file.read()

    def open_trashed(self, name: str) -> BinaryIO:
        """A file in the trash, open for reading."""
        with self._reader.reading() as database, suppress(FileNotFoundError):
            if database.in_trash(name):
                return stored_path(self.path, name).open("rb")
        raise EvitError("the trash has no file of this name")

    def download(self, item: Trashed, target: str) -> None:
        """Copies a file out of the trash."""
        with self.open_trashed(item.name) as file, open(target, "wb") as out:
            shutil.copyfileobj(file, out)

    def _state(self, entry: Entry, *, read: bool = False) -> FileState:
        """Reads the file's header, and with `read` the whole of it."""
        try:
            file, header, found = _open(entry, self.file_of(entry), read=read)
        except EvitError:
            # With no header to tell, a file that may be sealed counts as sealed.
            found, sealed = "", not self.has_vector(entry.id)
        else:
            file.close()
            entry, sealed = entry.described(header) if entry.size is None else entry, header.is_sealed
        facts = entry.size, entry.sha256, entry.search_only, entry.key
        return FileState(entry.id, entry.version, *facts, found, bool(entry.stored), sealed)

    def _examine(self, entry: Entry, *, read: bool) -> tuple[Entry, FileState]:
        state = self._state(entry, read=read)
        if state.found == "" and (now := self.entry(entry.id)) and now != entry:
            return self._examine(now, read=read)
        return entry, state

    def missing(self, versions: Mapping[str, str]) -> dict[str, Literal["absent", "different"]]:
        """Those of the ids whose files, at these versions, the index lacks. Only headers are read."""
        held = {state.id: state for state in self.check_files(dict.fromkeys(versions, ""))}
        return {
            image_id: "different" if state and state.version != version else "absent"
            for image_id, version in versions.items()
            if not (state := held.get(image_id)) or state.version != version or state.found == ""
        }

    def check_files(
        self, digests: Mapping[str, str], *, read: bool = False, deleted: bool = False
    ) -> list[FileState]:
        """The files that it has of these ids, each of which is given the SHA-256 of another copy, or "".

        With `read` each is hashed, and an entry that has no digest gains one where the two copies agree.
        `deleted` adds the recorded deletions.
        """
        states, agreed = [], []
        for image_id, digest in digests.items():
            with self._reader.reading() as database:
                entry, deletion = database.entry(image_id), deleted and database.deletion(image_id)
            if entry:
                entry, state = self._examine(entry, read=read)
                if state.found and state.found == digest and not (state.sha256 or self._writer.frozen):
                    state = state._replace(sha256=digest)
                    agreed.append(Entry(entry.id, entry.version, None, entry.stored, *state[2:6]))
                states.append(state)
            elif deletion:
                states.append(deletion)
        if agreed:
            with self._writer.writing() as database:
                database.complete(agreed)
        return states

    def relocate(self, ids: Sequence[str], folder: Path) -> None:
        """Records that the images' files are now in `folder`."""
        with self._writer.writing() as database:
            database.relocate(ids, folder)

    def delete(
        self, ids: Sequence[str], *, version: str | None = None, trash: bool = False, deletion: str = ""
    ) -> int:
        """Deletes the images and counts them. Each deletion is recorded, so that no stale copy undoes it.

        Args:
            version: An image that has another raises ConflictError.
            trash: Keeps the files that the store holds, until the trash is emptied.
            deletion: The version to record, from `new_deletion`, if the caller must know it beforehand.
        """
        with self._replacing(dict.fromkeys(ids), version, trash) as (database, old):
            for entry in old:
                database.insert_deletion(entry.id, deletion or new_deletion(entry.version))
        return len(old)

    def forget(self, ids: Sequence[str]) -> int:
        """`delete` into the trash, with no record, so that any folder can bring the images back."""
        with self._replacing(dict.fromkeys(ids), None, True) as (_, old):
            return len(old)

    @contextmanager
    def _replacing(
        self, replacements: Mapping[str, Entry | None], version: str | None, trash: bool
    ) -> Iterator[tuple[Database, list[Entry]]]:
        """Removes and yields the entries of some ids, in the transaction that adds their `replacements`."""
        disk, old = self.open_disk(), []
        with disk.change() as names, self._writer.writing() as database:
            for image_id, replacement in replacements.items():
                entry = database.entry(image_id)
                if version is not None:
                    _check_version(entry, database.deletion(image_id), replacement, version)
                if entry:
                    old.append(entry)
                    if entry.stored and not self._put_in_trash(database, entry, replacement, trash):
                        names.append(entry.stored)
            disk.note(names)
            database.remove(
                {entry.id for entry in old} | {image for image in replacements if replacements[image]}
            )
            yield database, old

    def _put_in_trash(self, database: Database, entry: Entry, replacement: Entry | None, trash: bool) -> bool:
        """An original that gives way to a rendition always goes there, and the same bytes never do."""
        state, name = self._state(entry), entry.stored or ""
        is_same_file = replacement and replacement.sha256 and replacement.sha256 == entry.sha256
        if (trash and not is_same_file) or (
            replacement and replacement.search_only and not state.search_only
        ):
            with suppress(FileNotFoundError):
                size, now = stored_path(self.path, name).stat().st_size, datetime.now(UTC)
                facts = size, entry.sha256, state.key, now.isoformat(timespec="seconds")
                database.insert_trashed(Trashed(name, entry.id, entry.version, *facts))
                return True
        return False

    def empty_trash(self, only: tuple[str, str] | None = None) -> int:
        """Deletes the files in the trash for good, or `only` those of one id and version, and counts them."""
        disk, count = self.open_disk(), 0
        while True:
            with disk.change() as names, self._writer.writing() as database:
                names += [
                    item.name for item in (database.trashed_as(*only) if only else database.trashed("", PAGE))
                ]
                disk.note(names)
                database.delete_trashed(names)
            count += len(names)
            if len(names) < PAGE:
                self._writer.empty_log()
                return count


def _check_version(
    entry: Entry | None, deletion: FileState | None, replacement: Entry | None, expected: str
) -> None:
    """A request that was carried out, and is sent again because its answer was lost, is no conflict."""
    held = {entry.version} if entry else {"", deletion.version if deletion else ""}
    if held.isdisjoint((expected, replacement.version if replacement else "")):
        raise ConflictError("the file under this id has changed meanwhile: run the command again")


def _open(entry: Entry, path: Path | None, *, read: bool) -> tuple[BinaryIO, Header, str | None]:
    """The file, its header and, with `read`, its SHA-256. Raises if it is lost, or is not the entry's."""
    if path is None:
        raise _gone(entry)
    try:
        with ExitStack() as stack:
            header = read_file_header(file := stack.enter_context(path.open("rb")))
            check_length(header, os.fstat(file.fileno()).st_size)
            if version_of(header) == entry.version:
                found = hashlib.file_digest(file, "sha256").hexdigest() if read else None
                file.seek(0)
                stack.pop_all()
                return file, header, found
    except EvitError:
        pass
    except OSError as error:
        if error.errno in _GONE:
            raise _gone(entry) from None
        if error.errno in _UNREADABLE:
            raise CorruptFileError(f"it cannot be read: {error.strerror}") from None
        raise
    raise CorruptFileError("its header or its length has changed") if entry.stored else _gone(entry)


def _gone(entry: Entry) -> EvitError:
    if entry.stored:
        return EvitError(f"the index's copy is lost: {_REPAIR}")
    return EvitError(
        "its file has gone or changed since it was indexed: run evit index on the cipher "
        "folder where that now is, or push it again"
    )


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
            with suppress(DamagedManifestError):
                listed = set(ManifestHeader.read(present or b"").parts)
            replace_file(self.folder / MANIFEST, manifest)
            self.prune(wanted, grace, listed)

    def prune(self, wanted: Collection[str], grace: float = 0, outdated: Collection[str] = ()) -> None:
        """Deletes partial files and the parts that are not `wanted`, and never a file of another kind.

        Those that were written in the last `grace` seconds stay, unless they are `outdated`.
        """
        for path in (self.folder / PARTS).glob("*"):
            is_ours = re.fullmatch(DIGEST, path.name) or path.name.startswith(PARTIAL_PREFIX)
            if is_ours and path.name not in wanted:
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
