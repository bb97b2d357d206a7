"""The tables of an index's database, as the steps that lead from one format to the next."""

import json
import sqlite3
from typing import Any

KEYLESS_VERSION, SEALED_VERSION, FORMAT_VERSION = 1, 2, 3
FACTS = {"size": "INTEGER", "sha256": "TEXT", "search_only": "INTEGER", "key": "TEXT"}

_STEPS = {
    # Serial numbers are never reused, so "all that has happened since" is two range scans.
    KEYLESS_VERSION: [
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
    SEALED_VERSION: [
        """CREATE TABLE sealed_files (
            id TEXT PRIMARY KEY, version TEXT NOT NULL, folder BLOB, stored TEXT UNIQUE
        ) WITHOUT ROWID""",
    ],
    FORMAT_VERSION: [
        *(
            f"ALTER TABLE {table} ADD COLUMN {name} {kind}"
            for table in ("images", "sealed_files")
            for name, kind in FACTS.items()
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
}


def format_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def migrate(connection: sqlite3.Connection) -> None:
    """Brings a database to the present format, as part of the open transaction. No row is rewritten."""
    for version in range(format_of(connection) + 1, FORMAT_VERSION + 1):
        for statement in _STEPS[version]:
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {version}")


def serialised(settings: dict[str, Any]) -> bytes:
    """The bytes of a database that has `settings` and no image."""
    connection = sqlite3.connect(":memory:", isolation_level=None)
    connection.execute("PRAGMA page_size = 8192")
    migrate(connection)
    rows = [(name, json.dumps(value)) for name, value in settings.items()]
    connection.executemany("INSERT INTO settings VALUES (?, ?)", rows)
    data = connection.serialize()
    connection.close()
    return data
