"""A server given as cipher files: its folder, whose database has each file's id, or its address."""

import errno
import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path

from evit_base.text import printable_name
from evit_jax.errors import EvitError

DATABASE, IMAGES = "index.sqlite", "images"
_TABLES = ("images", "sealed_files")
_BUSY_SECONDS = 60


def refuse_address(path: str | os.PathLike[str]) -> None:
    """Raises if `path` is a URL, even one that has lost a slash by being made a Path."""
    if match := re.match(r"(?i)(https?|gs|s3):/+(?:[^/]*@)?(.*)", os.fspath(path)):
        url = printable_name(f"{match[1]}://{match[2]}")
        if match[1].lower() in ("gs", "s3"):
            raise EvitError(
                f"{url}: cipher files are read from a local folder; copy them, or mount the bucket"
            )
        raise EvitError(
            f"{url} is a server's address, where cipher files were expected: "
            f"give their folder, or fetch them with evit pull {url} CIPHER"
        )


def server_folder(folder: Path) -> Path | None:
    """The index that `folder` is, or whose store it is."""
    if os.path.isfile(folder / DATABASE):
        return folder
    real = folder.resolve()
    return real.parent if real.name == IMAGES and os.path.isfile(real.parent / DATABASE) else None


def served_files(index: Path) -> dict[str, str]:
    """The path of each file that the index would serve, by id. It writes nothing, and holds no server up."""
    database = index.absolute() / DATABASE
    # With no log there is no server, and any other way of reading would leave a log behind.
    mode = "mode=ro" if os.path.exists(f"{database}-wal") else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?{mode}", _BUSY_SECONDS, uri=True)) as connection:
            connection.execute("BEGIN")
            names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
            query = " UNION ALL ".join(
                f"SELECT id, folder, stored FROM {table} WHERE stored IS NOT NULL OR folder IS NOT NULL"
                for table in _TABLES
                if table in names or table == _TABLES[0]
            )
            return {
                image_id: f"{index}/{IMAGES}/{stored[:2]}/{stored}.jpg"
                if stored
                else f"{os.fsdecode(folder)}/{image_id}"
                for image_id, folder, stored in connection.execute(query)
            }
    except sqlite3.DatabaseError as error:
        raise OSError(errno.EIO, str(error), str(database)) from error
