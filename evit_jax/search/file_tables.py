"""What the database knows of files: each id's entry, and the trash."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from evit_jax.jpeg.header import Header
from evit_jax.search.protocol import Trashed, version_of
from evit_jax.search.schema import FACTS, FORMAT_VERSION, KEYLESS_VERSION, SEALED_VERSION
from evit_jax.search.transactions import Transactions


class Entry(NamedTuple):
    """One image. An entry that an older format recorded has none of the last four.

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
        """Its values for `COLUMNS`."""
        folder = os.fsencode(self.folder) if self.folder else None
        return self.id, self.version, folder, self.stored, *(getattr(self, name) for name in FACTS)

    @classmethod
    def from_row(cls, row: Sequence[Any]) -> Self:
        fields = dict(zip(_NAMES, row, strict=False))
        if fields["folder"]:
            fields["folder"] = Path(os.fsdecode(fields["folder"]))
        if fields.get("search_only") is not None:
            fields["search_only"] = bool(fields["search_only"])
        return cls(**fields)


_NAMES = Entry._fields
COLUMNS, MARKS, _OLD_COLUMNS = ", ".join(_NAMES), ", ".join("?" * len(_NAMES)), ", ".join(_NAMES[:4])


class FileTables(Transactions):
    """Reads every format, and writes the present one."""

    def _tables(self) -> tuple[str, ...]:
        return ("images",) if self._version() == KEYLESS_VERSION else ("images", "sealed_files")

    def _is_old(self) -> bool:
        return self._version() < FORMAT_VERSION

    def _files(self, condition: str, ending: str = "", **values: Any) -> list[Entry]:
        """The entries, keyless and sealed, that meet `condition`."""
        columns = _OLD_COLUMNS if self._is_old() else COLUMNS
        selects = (f"SELECT {columns} FROM {table} WHERE {condition}" for table in self._tables())
        return [*map(Entry.from_row, self._execute(f"{' UNION ALL '.join(selects)} {ending}", values))]

    def entry(self, image_id: str) -> Entry | None:
        return next(iter(self._files("id = :id", id=image_id)), None)

    def entries(self, after: str, limit: int) -> list[Entry]:
        """The next `limit` entries in the order of their ids."""
        return self._files("id > :after", "ORDER BY id LIMIT :limit", after=after, limit=limit)

    def holds(self, stored: str) -> bool:
        """Whether the file called `stored` is an image's, or is in the trash."""
        return bool(self._files("stored = :stored", stored=stored) or self.in_trash(stored))

    def count_sealed(self) -> int:
        if self._version() < SEALED_VERSION:
            return 0
        condition = "" if self._is_old() else "WHERE NOT waiting"
        return int(self._execute(f"SELECT count(*) FROM sealed_files {condition}").fetchone()[0])

    def insert_sealed(self, entry: Entry) -> None:
        self._execute(f"INSERT INTO sealed_files ({COLUMNS}) VALUES ({MARKS})", entry.row())

    def relocate(self, ids: Iterable[str], folder: Path) -> None:
        rows = [(os.fsencode(folder), image_id) for image_id in ids]
        for table in self._tables():
            self._execute_many(f"UPDATE {table} SET folder = ? WHERE id = ? AND stored IS NULL", rows)

    def complete(self, entries: Iterable[Entry]) -> None:
        """Records the digests and other facts of entries that have no digest, unless they have changed."""
        facts = ", ".join(f"{name} = :{name}" for name in FACTS)
        rows = [dict(zip(_NAMES, entry.row(), strict=True)) for entry in entries]
        same = "id = :id AND version = :version AND stored IS :stored AND sha256 IS NULL"
        for table in self._tables():
            self._execute_many(f"UPDATE {table} SET {facts} WHERE {same}", rows)

    def delete(self, ids: Iterable[str]) -> None:
        rows = [(image_id,) for image_id in ids]
        for table in self._tables():
            self._execute_many(f"DELETE FROM {table} WHERE id = ?", rows)

    def _trash(self, ending: str, *values: Any) -> list[Trashed]:
        query = f"SELECT {', '.join(Trashed._fields)} FROM trash {ending}"
        return [] if self._is_old() else [*map(Trashed._make, self._execute(query, values))]

    def trashed(self, after: str, limit: int) -> list[Trashed]:
        """The next `limit` files of the trash in the order of their names."""
        return self._trash("WHERE name > ? ORDER BY name LIMIT ?", after, limit)

    def in_trash(self, name: str) -> bool:
        return bool(self._trash("WHERE name = ?", name))

    def count_trash(self) -> int:
        return 0 if self._is_old() else int(self._execute("SELECT count(*) FROM trash").fetchone()[0])

    def insert_trashed(self, item: Trashed) -> None:
        self._execute(f"INSERT INTO trash ({', '.join(item._fields)}) VALUES (?, ?, ?, ?, ?, ?, ?)", item)

    def delete_trashed(self, names: Iterable[str]) -> None:
        self._execute_many("DELETE FROM trash WHERE name = ?", [(name,) for name in names])
