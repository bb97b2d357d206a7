"""What a cipher folder has in common with each server, so that an edit can be told from a conflict."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from evit_base.atomic import replace_file
from evit_jax.errors import EvitError

logger = logging.getLogger(__name__)

PUSHED = ".evit-pushed"
_REKEYED = "rekeyed.json"
_FORMAT, _VERSION = "evit-pushed", 1


class Successor(NamedTuple):
    """The file `id`, with that SHA-256, was verified to hold what an old file held at `old_version`."""

    old_version: str
    id: str
    version: str
    sha256: str


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Record:
    """The version of each file when this folder and one server last agreed on it.

    Args:
        server: What the server calls its store, which outlasts a change of address.

    Attributes:
        versions: By id. Change it through `note`.
        exists: Whether the folder had a record of this server when it was opened.
    """

    def __init__(self, folder: Path, server: str) -> None:
        self._path = folder / PUSHED / f"{hashlib.sha256(server.encode()).hexdigest()[:32]}.json"
        self.exists = self._path.is_file()
        self.versions: dict[str, str] = _read(self._path)
        self._changes: dict[str, str | None] = {}

    def note(self, image_id: str, version: str | None) -> None:
        """None says that the server's file is no longer this folder's concern."""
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
                _write(self._path, _apply(_read(self._path), self._changes))
        except OSError as error:
            logger.warning(
                "warning: cannot write %s (%s), so the next push cannot tell an edit from a stale copy: "
                "make the folder writable",
                self._path,
                error.strerror,
            )


def successors(folder: Path) -> dict[str, Successor]:
    """What `evit rekey` made of each old file, by its old id."""
    path = folder / PUSHED / _REKEYED
    try:
        return {old: Successor(*fields) for old, fields in _read(path).items()}
    except TypeError:
        raise _damaged(path) from None


def carry_records(
    old_folder: str | Path, new_folder: str | Path, renamed: Mapping[tuple[str, str], tuple[str, str]]
) -> None:
    """Makes a folder under a new key answer for the old one's files on every server.

    Args:
        renamed: From the id and version of each old file to those of the new, which has been verified.
    """
    old, new = Path(old_folder), Path(new_folder)
    digests = {image_id: sha256_of(new / image_id) for image_id, _ in renamed.values()}
    heirs = {(image_id, heir.old_version): heir[1:3] for image_id, heir in successors(old).items()}
    heirs = {first: renamed[second] for first, second in heirs.items() if second in renamed} | dict(renamed)
    fresh = {first[0]: Successor(first[1], *last, digests[last[0]]) for first, last in heirs.items()}
    _write(new / PUSHED / _REKEYED, successors(new) | fresh)
    for path in set((old / PUSHED).glob("*.json")) - {old / PUSHED / _REKEYED}:
        # A file that stayed behind is not the new folder's to delete.
        ours = {i: v for i, v in _read(path).items() if i in fresh or not os.path.lexists(old / i)}
        _write(new / PUSHED / path.name, ours | _read(new / PUSHED / path.name))


def _apply(versions: dict[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    for image_id, version in changes.items():
        if version is None:
            versions.pop(image_id, None)
        else:
            versions[image_id] = version
    return versions


def _damaged(path: Path) -> EvitError:
    return EvitError(f"{path}, a record of what was pushed, is damaged: delete it, and push --ignore-existing")


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        fields = json.loads(path.read_bytes())
        newer, files = fields["version"] > _VERSION, dict(fields["files"])
    except (ValueError, KeyError, TypeError):
        raise _damaged(path) from None
    if newer:
        raise EvitError(f"{path} is of a newer format than this program's: upgrade evit-jax")
    return files


def _write(path: Path, files: Mapping[str, Any]) -> None:
    fields = {"format": _FORMAT, "version": _VERSION, "files": files}
    replace_file(path, json.dumps(fields, separators=(",", ":"), sort_keys=True).encode())
