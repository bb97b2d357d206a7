"""The truth about an index, in SQLite: every id, its vector, where its file is, and what was deleted."""

import errno
import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from evit_base.errors import EvitError
from evit_jax.jpeg.folder import SEALED_LABELS
from evit_jax.jpeg.header import Header
from evit_jax.search.protocol import DELETED, FileState, Trashed, version_of

FORMAT_VERSION = 4
_BUSY_SECONDS = 60
_LOG_BYTES = 16 << 20
_CHUNK_ROWS = 8192

# The statements that lead to each format from the one before.
_MIGRATIONS = {
    # Serial numbers are never reused, so "all that has happened since" is two range scans.
    1: [
        "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
        """CREATE TABLE images (
            serial INTEGER PRIMARY KEY AUTOINCREMENT,
            id TEXT NOT NULL UNIQUE,
            version TEXT NOT NULL,
            folder BLOB,
            stored TEXT,
            vector BLOB NOT NULL
        )""",
        "CREATE UNIQUE INDEX images_stored ON images (stored) WHERE stored IS NOT NULL",
        "CREATE TABLE removals (serial INTEGER PRIMARY KEY AUTOINCREMENT, image INTEGER NOT NULL)",
        """CREATE TRIGGER note_removal AFTER DELETE ON images
        BEGIN INSERT INTO removals (image) VALUES (old.serial); END""",
    ],
    # The files that have no vector. An id is in one of the two tables at most.
    2: [
        """CREATE TABLE sealed_files (
            id TEXT PRIMARY KEY, version TEXT NOT NULL, folder BLOB, stored TEXT UNIQUE
        ) WITHOUT ROWID""",
    ],
    3: [
        *(
            f"ALTER TABLE {table} ADD COLUMN {column}"
            for table in ("images", "sealed_files")
            for column in ("size INTEGER", "sha256 TEXT", "search_only INTEGER", "key TEXT")
        ),
        # Marks a keyless file that could not be read when the model changed.
        "ALTER TABLE sealed_files ADD COLUMN waiting INTEGER NOT NULL DEFAULT 0",
        """CREATE TABLE trash (
            name TEXT PRIMARY KEY, id TEXT NOT NULL, version TEXT NOT NULL,
            size INTEGER, sha256 TEXT, key TEXT, time TEXT NOT NULL
        ) WITHOUT ROWID""",
        # What the next model has embedded so far.
        "CREATE TABLE next_vectors (serial INTEGER PRIMARY KEY, vector BLOB NOT NULL)",
        """CREATE TRIGGER drop_next_vector AFTER DELETE ON images
        BEGIN DELETE FROM next_vectors WHERE serial = old.serial; END""",
        "INSERT INTO settings VALUES ('store', json_quote(lower(hex(randomblob(16)))))",
    ],
    # An id that has a row here has no file. Until this format, only the trash told of a deletion.
    4: [
        "CREATE TABLE deletions (id TEXT PRIMARY KEY, version TEXT NOT NULL) WITHOUT ROWID",
        f"""INSERT OR IGNORE INTO deletions SELECT id, '{DELETED}' || version || '-' || name
        FROM trash WHERE id NOT IN (SELECT id FROM images UNION ALL SELECT id FROM sealed_files)""",
        "CREATE INDEX trash_id ON trash (id)",
    ],
}


class Entry(NamedTuple):
    """One file. An entry that format 1 or 2 recorded has no size, digest, `search_only` or key.

    Attributes:
        id: Its name.
        version: Differs between two cipher files, so that an update can tell what is new.
        folder: The cipher folder that has its file, unless the index holds that itself.
        stored: The name of its file in the index's own store.
        size: Of the whole file, in bytes.
        sha256: Of the file as it arrived.
        search_only: Whether the file holds a rendition and no original.
        key: The fingerprint of the owner's key, in hex.
    """

    id: str
    version: str = ""
    folder: Path | None = None
    stored: str | None = None
    size: int | None = None
    sha256: str | None = None
    search_only: bool | None = None
    key: str | None = None

    def described(self, header: Header) -> Self:
        """With all that its file's header tells."""
        return self._replace(
            version=version_of(header),
            size=header.file_length,
            search_only=header.search_only,
            key=header.fingerprint.hex(),
        )

    def row(self) -> tuple[Any, ...]:
        return self.id, self.version, os.fsencode(self.folder) if self.folder else None, *self[3:]

    @classmethod
    def from_row(cls, row: Sequence[Any]) -> Self:
        entry = cls(*row)
        return entry._replace(
            folder=Path(os.fsdecode(row[2])) if row[2] else None,
            search_only=None if entry.search_only is None else bool(entry.search_only),
        )


_COLUMNS, _MARKS = ", ".join(Entry._fields), ", ".join("?" * len(Entry._fields))
_OLD_COLUMNS = "id, version, folder, stored, NULL AS size, NULL AS sha256, NULL AS search_only, NULL AS key"


class Space(NamedTuple):
    """What makes vectors comparable: the fingerprint of their model, and their width."""

    model: str
    dim: int


class Position(NamedTuple):
    """A moment in the database's history: the last serial numbers given out."""

    added: int = 0
    removed: int = 0

    @property
    def size(self) -> int:
        """How many images there were: each removal undoes one addition."""
        return self.added - self.removed


class Database:
    """One connection. Threads take turns at it, by calling its methods inside `reading` or `writing`.

    It reads every format as it is, and writes the present one.

    Attributes:
        frozen: Whether the folder is read-only.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self.frozen = not os.access(path.parent, os.W_OK)
        # Reading a write-ahead log means making a file beside it, which a read-only folder forbids.
        immutable = self.frozen and not Path(f"{path}-wal").exists()
        with self._explained():
            self._connection = sqlite3.connect(
                f"{path.absolute().as_uri()}?{'immutable=1' if immutable else 'mode=rw'}",
                uri=True,
                timeout=_BUSY_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
            self._execute, self._execute_many = self._connection.execute, self._connection.executemany
            self._execute("PRAGMA synchronous = FULL")
            self._execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
            self._execute("PRAGMA secure_delete = ON")
            if (version := self._format()) <= FORMAT_VERSION:
                # Fails, before anything is written, for another program's database of the same name.
                self._execute("SELECT * FROM settings, images, removals LIMIT 0")
                self._execute("PRAGMA journal_mode = WAL")
        if version > FORMAT_VERSION:
            self.close()
            raise EvitError(
                f"{path} has index format {version}, and this release reads {FORMAT_VERSION}: "
                "upgrade evit-jax"
            )

    @staticmethod
    def serialised(settings: dict[str, Any]) -> bytes:
        """The bytes of a database that has `settings` and no image."""
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
            connection.execute("PRAGMA page_size = 8192")
            _migrate(connection, 0)
            rows = [(name, json.dumps(value)) for name, value in settings.items()]
            connection.executemany("INSERT INTO settings VALUES (?, ?)", rows)
            return connection.serialize()

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @contextmanager
    def reading(self) -> Iterator[Self]:
        """A block that sees one moment of the database, and holds no writer up."""
        with self._lock, self._explained(), self._connection:
            self._execute("BEGIN")
            yield self

    @contextmanager
    def writing(self) -> Iterator[Self]:
        """A block whose changes are all on disk when it ends, or are all undone. It migrates first."""
        with self._lock, self._explained(), self._connection:
            self._execute("BEGIN IMMEDIATE")
            _migrate(self._connection, self._format())
            yield self

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0)
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path)) from error
            if code & 0xFF in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                message = f"damaged, or no index's ({error}); restore it from a backup, or make a new index"
                raise OSError(errno.EIO, message, str(self.path)) from error
            raise OSError(errno.EIO, str(error), str(self.path)) from error

    def _number(self, query: str, *values: Any) -> int:
        return int(self._execute(query, values).fetchone()[0])

    def _format(self) -> int:
        """Asked each time, because another connection may have migrated the database."""
        return self._number("PRAGMA user_version")

    def empty_log(self) -> None:
        """Leaves no deleted row in the write-ahead log, unless a long read holds on to that."""
        with self._explained(), closing(sqlite3.connect(self.path, timeout=1)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def setting(self, name: str) -> Any:
        row = self._execute("SELECT value FROM settings WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else None

    def set(self, name: str, value: Any) -> None:
        self._execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    # Files.

    def _entries(
        self, condition: str, ending: str = "", *, keyless: bool = False, **values: Any
    ) -> list[Entry]:
        version = self._format()
        columns = _COLUMNS if version >= 3 else _OLD_COLUMNS
        tables = ("images",) if keyless or version < 2 else ("images", "sealed_files")
        query = " UNION ALL ".join(f"SELECT {columns} FROM {table} WHERE {condition}" for table in tables)
        return [*map(Entry.from_row, self._execute(f"{query} {ending}", values))]

    def entry(self, image_id: str) -> Entry | None:
        return next(iter(self._entries("id = :id", id=image_id)), None)

    def entries(
        self, after: str, limit: int, *, key: str | None = None, keyless: bool = False
    ) -> list[Entry]:
        """The next entries in the order of their ids: those that may be under `key`, or have a vector."""
        condition = "id > :after" + ("" if key is None else " AND ifnull(key, :key) = :key")
        return self._entries(
            condition, "ORDER BY id LIMIT :limit", keyless=keyless, after=after, limit=limit, key=key
        )

    def holds(self, stored: str) -> bool:
        """Whether the file called `stored` is an image's, or is in the trash."""
        return bool(self._entries("stored = :stored", stored=stored) or self.in_trash(stored))

    def count_sealed(self) -> int:
        """A keyless folder's labels travel as a sealed file, which is left out."""
        if (version := self._format()) < 2:
            return 0
        condition = "id != ?" + (" AND NOT waiting" if version >= 3 else "")
        return self._number(f"SELECT count(*) FROM sealed_files WHERE {condition}", SEALED_LABELS)

    def insert_sealed(self, entry: Entry) -> None:
        self._execute(f"INSERT INTO sealed_files ({_COLUMNS}) VALUES ({_MARKS})", entry.row())

    def relocate(self, ids: Iterable[str], folder: Path) -> None:
        rows = [(os.fsencode(folder), image_id) for image_id in ids]
        for table in ("images", "sealed_files"):
            self._execute_many(f"UPDATE {table} SET folder = ? WHERE id = ? AND stored IS NULL", rows)

    def complete(self, entries: Iterable[Entry]) -> None:
        """Records the digests and other facts of entries that have no digest, unless they have changed."""
        facts = "size = :size, sha256 = :sha256, search_only = :search_only, key = :key"
        same = "id = :id AND version = :version AND stored IS :stored AND sha256 IS NULL"
        rows = [entry._asdict() for entry in entries]
        for table in ("images", "sealed_files"):
            self._execute_many(f"UPDATE {table} SET {facts} WHERE {same}", rows)

    def remove(self, ids: Iterable[str]) -> None:
        """Forgets all that these ids have: a file, or a recorded deletion."""
        rows = [(image_id,) for image_id in ids]
        for table in ("images", "sealed_files", "deletions"):
            self._execute_many(f"DELETE FROM {table} WHERE id = ?", rows)

    # Recorded deletions.

    def _deletions(self, ending: str, *values: Any) -> list[FileState]:
        query = f"SELECT id, version FROM deletions {ending}"
        return [FileState(*row) for row in self._execute(query, values)] if self._format() >= 4 else []

    def deletion(self, image_id: str) -> FileState | None:
        return next(iter(self._deletions("WHERE id = ?", image_id)), None)

    def deletions(self, after: str, limit: int) -> list[FileState]:
        return self._deletions("WHERE id > ? ORDER BY id LIMIT ?", after, limit)

    def insert_deletion(self, image_id: str, version: str) -> None:
        self._execute("INSERT INTO deletions VALUES (?, ?)", (image_id, version))

    # The trash.

    def _trash(self, ending: str, *values: Any) -> list[Trashed]:
        query = f"SELECT {', '.join(Trashed._fields)} FROM trash {ending}"
        return [*map(Trashed._make, self._execute(query, values))] if self._format() >= 3 else []

    def trashed(self, after: str, limit: int) -> list[Trashed]:
        """The next `limit` files of the trash in the order of their names."""
        return self._trash("WHERE name > ? ORDER BY name LIMIT ?", after, limit)

    def trashed_as(self, image_id: str, version: str) -> list[Trashed]:
        return self._trash("WHERE id = ? AND version = ?", image_id, version)

    def in_trash(self, name: str) -> bool:
        return bool(self._trash("WHERE name = ?", name))

    def count_trash(self) -> int:
        return self._number("SELECT count(*) FROM trash") if self._format() >= 3 else 0

    def insert_trashed(self, item: Trashed) -> None:
        self._execute(f"INSERT INTO trash ({', '.join(item._fields)}) VALUES (?, ?, ?, ?, ?, ?, ?)", item)

    def delete_trashed(self, names: Iterable[str]) -> None:
        self._execute_many("DELETE FROM trash WHERE name = ?", [(name,) for name in names])

    # Vectors.

    def space(self) -> Space:
        return Space(self.setting("model"), self.setting("dim"))

    def has_vector(self, image_id: str) -> bool:
        return self._execute("SELECT 1 FROM images WHERE id = ?", (image_id,)).fetchone() is not None

    def insert(self, entries: Sequence[Entry], vectors: np.ndarray) -> None:
        rows = ((*entry.row(), blob) for entry, blob in zip(entries, _blobs(vectors), strict=True))
        self._execute_many(f"INSERT INTO images ({_COLUMNS}, vector) VALUES ({_MARKS}, ?)", rows)

    def position(self) -> Position:
        last = dict(self._execute("SELECT name, seq FROM sqlite_sequence"))
        return Position(last.get("images", 0), last.get("removals", 0))

    def removed_since(self, position: Position) -> np.ndarray:
        """The serial numbers of images that were there at `position` and are gone."""
        query = "SELECT image FROM removals WHERE serial > ? AND image <= ?"
        return np.fromiter((row[0] for row in self._execute(query, (position.removed, position.added))), int)

    def added_since(self, position: Position) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Serial numbers and vectors, in chunks."""
        cursor = self._execute("SELECT serial, vector FROM images WHERE serial > ?", (position.added,))
        while rows := cursor.fetchmany(_CHUNK_ROWS):
            serials, blobs = zip(*rows, strict=True)
            yield np.array(serials, np.int64), _stack(blobs)

    def serials(self) -> np.ndarray:
        """Of every image, in any order."""
        return np.fromiter((row[0] for row in self._execute("SELECT serial FROM images")), np.int64)

    def vectors(self, serials: list[int]) -> tuple[list[str], np.ndarray]:
        """The ids and vectors of one or more images, in the order given."""
        query = "SELECT images.id, vector FROM json_each(?) AS j JOIN images ON serial = value ORDER BY j.key"
        ids, blobs = zip(*self._execute(query, (json.dumps(serials),)), strict=True)
        return list(ids), _stack(blobs)

    def vectors_by_serial(self, serials: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Those of `serials` that are there, and their vectors."""
        query = "SELECT serial, vector FROM json_each(?) JOIN images ON serial = value"
        rows = self._execute(query, (json.dumps(serials),)).fetchall()
        found = np.array([serial for serial, _ in rows], np.int64)
        return found, _stack([blob for _, blob in rows]) if rows else np.empty((0, 0), np.float32)

    # A change of model.

    def prepare(self, space: Space | None) -> None:
        """Makes `space` the next, keeping what an earlier try has embedded for it."""
        if self.setting("next") != (space and list(space)):
            self._execute("DELETE FROM next_vectors")
            self.set("next", space)

    def unprepared(self, after: int, limit: int) -> dict[int, Entry]:
        """The next images that have no vector of the next space, by serial number."""
        query = f"""SELECT serial, {_COLUMNS} FROM images WHERE serial > ?
            AND serial NOT IN (SELECT serial FROM next_vectors) ORDER BY serial LIMIT ?"""
        return {row[0]: Entry.from_row(row[1:]) for row in self._execute(query, (after, limit))}

    def insert_next(self, serials: Sequence[int], vectors: np.ndarray) -> None:
        """Passes over images that have gone meanwhile."""
        query = "INSERT INTO next_vectors SELECT serial, ? FROM images WHERE serial = ?"
        self._execute_many(query, zip(_blobs(vectors), serials, strict=True))

    def count_next(self) -> int:
        return self._number("SELECT count(*) FROM next_vectors")

    def switch(self) -> None:
        """Moves to the next space. An image with no vector there keeps its entry, and waits for one."""
        left = "FROM images WHERE serial NOT IN (SELECT serial FROM next_vectors)"
        self._execute(f"INSERT INTO sealed_files ({_COLUMNS}, waiting) SELECT {_COLUMNS}, 1 {left}")
        self._execute(f"DELETE {left}")
        self._execute(
            "UPDATE images SET vector = (SELECT vector FROM next_vectors WHERE serial = images.serial)"
        )
        for name, value in (Space(*self.setting("next"))._asdict() | {"snapshot": None}).items():
            self.set(name, value)
        self.prepare(None)

    def waiting(self) -> list[Entry]:
        """The keyless files that `switch` left with no vector."""
        return [*map(Entry.from_row, self._execute(f"SELECT {_COLUMNS} FROM sealed_files WHERE waiting"))]


def _migrate(connection: sqlite3.Connection, present: int) -> None:
    """Brings a database to the latest format, as part of the open transaction. No row is rewritten."""
    for version in range(present + 1, FORMAT_VERSION + 1):
        for statement in _MIGRATIONS[version]:
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {version}")


def _blobs(vectors: np.ndarray) -> Iterator[bytes]:
    return (vector.tobytes() for vector in vectors.astype("<f4", copy=False))


def _stack(blobs: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(blobs), "<f4").reshape(len(blobs), -1)
