"""A connection to an index's database: its transactions, its errors and its settings."""

import errno
import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self

from evit_jax.errors import EvitError
from evit_jax.search.schema import FORMAT_VERSION, KEYLESS_VERSION, format_of, migrate

_BUSY_SECONDS = 60
_LOG_BYTES = 16 << 20


class Transactions:
    """One connection. Threads take turns at it, by calling its methods inside `reading` or `writing`.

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
            if KEYLESS_VERSION <= (version := self._version()) <= FORMAT_VERSION:
                self._execute("PRAGMA journal_mode = WAL")
        if version > FORMAT_VERSION:
            self.close()
            raise EvitError(
                f"{path} has index format {version}, and this release reads {FORMAT_VERSION}: "
                "upgrade evit-jax"
            )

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
            migrate(self._connection)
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
                message = f"damaged ({error}); restore it from a backup, or make a new index"
                raise OSError(errno.EIO, message, str(self.path)) from error
            raise OSError(errno.EIO, str(error), str(self.path)) from error

    def _version(self) -> int:
        """Asked each time, because another connection may have migrated the database."""
        return format_of(self._connection)

    def empty_log(self) -> None:
        """Leaves no deleted row in the write-ahead log, unless a long read holds on to that."""
        with self._explained(), closing(sqlite3.connect(self.path, timeout=1)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def setting(self, name: str) -> Any:
        row = self._execute("SELECT value FROM settings WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else None

    def set(self, name: str, value: Any) -> None:
        self._execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))
