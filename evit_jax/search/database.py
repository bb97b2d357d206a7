"""The truth about an index: every id, its vector and where its file is, in SQLite."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evit_jax.search.file_tables import COLUMNS, MARKS, Entry, FileTables
from evit_jax.search.schema import FORMAT_VERSION, serialised

__all__ = ["FORMAT_VERSION", "Database", "Entry", "Position", "Space"]

_CHUNK_ROWS = 8192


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


class Database(FileTables):
    """The files' tables, and their vectors."""

    serialised = staticmethod(serialised)

    def space(self) -> Space:
        return Space(self.setting("model"), self.setting("dim"))

    def has_vector(self, image_id: str) -> bool:
        return self._execute("SELECT 1 FROM images WHERE id = ?", (image_id,)).fetchone() is not None

    def insert(self, entries: Sequence[Entry], vectors: np.ndarray) -> None:
        rows = ((*entry.row(), blob) for entry, blob in zip(entries, _blobs(vectors), strict=True))
        self._execute_many(f"INSERT INTO images ({COLUMNS}, vector) VALUES ({MARKS}, ?)", rows)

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

    def prepare(self, space: Space | None) -> None:
        """Makes `space` the next, keeping what an earlier try has embedded for it."""
        if self.setting("next") != (space and list(space)):
            self._execute("DELETE FROM next_vectors")
            self.set("next", space)

    def unprepared(self, after: int, limit: int) -> dict[int, Entry]:
        """The next images that have no vector of the next space, by serial number."""
        query = f"""SELECT serial, {COLUMNS} FROM images WHERE serial > ?
            AND serial NOT IN (SELECT serial FROM next_vectors) ORDER BY serial LIMIT ?"""
        return {row[0]: Entry.from_row(row[1:]) for row in self._execute(query, (after, limit))}

    def insert_next(self, serials: Sequence[int], vectors: np.ndarray) -> None:
        """Passes over images that have gone meanwhile."""
        query = "INSERT INTO next_vectors SELECT serial, ? FROM images WHERE serial = ?"
        self._execute_many(query, zip(_blobs(vectors), serials, strict=True))

    def count_next(self) -> int:
        return int(self._execute("SELECT count(*) FROM next_vectors").fetchone()[0])

    def switch(self) -> None:
        """Moves to the next space. An image with no vector there keeps its entry, and waits for one."""
        left = "FROM images WHERE serial NOT IN (SELECT serial FROM next_vectors)"
        self._execute(f"INSERT INTO sealed_files ({COLUMNS}, waiting) SELECT {COLUMNS}, 1 {left}")
        self._execute(f"DELETE {left}")
        self._execute(
            "UPDATE images SET vector = (SELECT vector FROM next_vectors WHERE serial = images.serial)"
        )
        for name, value in (Space(*self.setting("next"))._asdict() | {"snapshot": None}).items():
            self.set(name, value)
        self.prepare(None)

    def waiting(self) -> list[Entry]:
        """The keyless files that `switch` left with no vector."""
        return [*map(Entry.from_row, self._execute(f"SELECT {COLUMNS} FROM sealed_files WHERE waiting"))]


def _blobs(vectors: np.ndarray) -> Iterator[bytes]:
    return (vector.tobytes() for vector in vectors.astype("<f4", copy=False))


def _stack(blobs: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(blobs), "<f4").reshape(len(blobs), -1)
