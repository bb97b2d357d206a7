"""What a cipher folder has in common with an index or a server, which tells an edit from a conflict."""

import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from evit_base.atomic import replace_file
from evit_jax.errors import EvitError

logger = logging.getLogger(__name__)

PUSHED = ".evit-pushed"
_FORMAT, _VERSION = "evit-pushed", 1


class Record:
    """The version of each file when this folder and one index last agreed on it.

    Args:
        server: What the index calls its store, which outlasts a change of address.

    Attributes:
        versions: By id. Change it through `note`.
        exists: Whether the folder had this record when it was opened.
    """

    def __init__(self, folder: Path, server: str) -> None:
        self._path = folder / PUSHED / f"{hashlib.sha256(server.encode()).hexdigest()[:32]}.json"
        self.exists = self._path.is_file()
        self.versions: dict[str, str] = read_record(self._path)
        self._changes: dict[str, str | None] = {}

    def note(self, image_id: str, version: str | None) -> None:
        """None says that the index's file is no longer this folder's concern."""
        if self.versions.get(image_id) != version:
            self._changes[image_id] = version
            _apply(self.versions, {image_id: version})

    def save(self) -> None:
        """Keeps what another run has noted meanwhile. A folder that cannot be written only gets a warning."""
        if not self._changes:
            return
        try:
            self._path.parent.mkdir(exist_ok=True)
            with FileLock(self._path.with_name("lock")):
                write_record(self._path, _apply(read_record(self._path), self._changes))
        except OSError as error:
            logger.warning(
                "warning: cannot write %s (%s), so the next run cannot tell an edit from a stale copy: "
                "make the folder writable",
                self._path,
                error.strerror,
            )


def _apply(versions: dict[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    for image_id, version in changes.items():
        if version is None:
            versions.pop(image_id, None)
        else:
            versions[image_id] = version
    return versions


def read_record(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        fields = json.loads(path.read_bytes())
        newer, files = fields["version"] > _VERSION, dict(fields["files"])
    except (ValueError, KeyError, TypeError):
        raise EvitError(f"{path}, a record of what this folder has sent, is damaged: delete it") from None
    if newer:
        raise EvitError(f"{path} is of a newer format than this program's: upgrade evit-jax")
    return files


def write_record(path: Path, files: Mapping[str, Any]) -> None:
    fields = {"format": _FORMAT, "version": _VERSION, "files": files}
    replace_file(path, json.dumps(fields, separators=(",", ":"), sort_keys=True).encode())
