"""Where a cipher folder keeps the files that it has given up, until its trash is emptied."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from evit_base.atomic import published, sync_folder

TRASH = ".evit-trash"


class Item(NamedTuple):
    """A file in a trash, which lies at `stamp/id` in it."""

    stamp: str
    id: str
    path: Path

    @property
    def time(self) -> str:
        """When it was put there, in ISO 8601."""
        return re.sub(r"T(\d\d)(\d\d)(\d\d)Z.*", r"T\1:\2:\3+00:00", self.stamp)


class Trash:
    """All that one of these is given lies together, in `batch`, a cipher folder named for the time."""

    def __init__(self, folder: str | Path) -> None:
        self.folder, self.path = Path(folder), Path(folder, TRASH)
        self.batch = self.path / f"{datetime.now(UTC):%Y-%m-%dT%H%M%SZ}-{secrets.token_hex(3)}"

    def put(self, image_id: str) -> None:
        """Moves a file of the folder here, and removes the sub-folders that it leaves empty."""
        target = self.batch / image_id
        target.parent.mkdir(parents=True, exist_ok=True)
        (self.folder / image_id).rename(target)
        for parent in Path(image_id).parents[:-1]:
            try:
                (self.folder / parent).rmdir()
            except OSError:
                break

    def keep(self, image_id: str) -> None:
        """`put` for a file that is about to be replaced: it also stays, so its id is never left empty."""
        file, target = os.path.realpath(self.folder / image_id), self.batch / image_id
        if target.exists():
            Trash(self.folder).keep(image_id)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(file, target)
        except OSError:
            # The file system has no hard links, as on memory cards.
            with published(target) as partial:
                shutil.copyfile(file, partial)
        sync_folder(target.parent)

    def items(self) -> Iterator[Item]:
        """Oldest first."""
        for batch in sorted(self.path.iterdir()) if self.path.is_dir() else ():
            for folder, _, names in sorted(os.walk(batch, onerror=_raise)):
                for path in (Path(folder, name) for name in sorted(names)):
                    yield Item(batch.name, path.relative_to(batch).as_posix(), path)

    def empty(self) -> int:
        """Deletes its files for good, and counts them."""
        count = sum(1 for _ in self.items())
        if self.path.exists():
            shutil.rmtree(self.path)
        return count


def _raise(error: OSError) -> None:
    if not isinstance(error, NotADirectoryError):
        raise error
