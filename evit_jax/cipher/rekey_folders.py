"""The two folders of a change of key: what the new one may hold, and clearing the old one out."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from evit_base.guard import check_writable
from evit_base.text import printable_name
from evit_base.trash import TRASH, Trash
from evit_jax.cipher.keys import OwnerKey
from evit_jax.cipher.rekey import Change
from evit_jax.cipher.stored import Archive
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import LABELS, LOST_AND_FOUND
from evit_jax.jpeg.header import DamagedError, Header, read_file_header

_BOOKKEEPING = ".evit-"
_DESKTOPS_OWN = ("._", ".DS_Store", "Thumbs.db", "desktop.ini")


def _header(path: Path) -> Header:
    with path.open("rb", buffering=0) as file:
        return read_file_header(file)


def _is_under(key: OwnerKey, path: Path) -> bool:
    with suppress(EvitError, OSError):
        return _header(path).fingerprint == key.fingerprint
    return False


def _names(folder: Path) -> Iterator[str]:
    """The path of all that is no folder, but for our own bookkeeping at the top."""
    for parent, folders, files in os.walk(folder):
        prefix = Path(parent).relative_to(folder).as_posix()
        if prefix == ".":
            folders[:] = [name for name in folders if not name.startswith((_BOOKKEEPING, LOST_AND_FOUND))]
            files = [name for name in files if not name.startswith(_BOOKKEEPING)]
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        yield from (name if prefix == "." else f"{prefix}/{name}" for name in (*files, *links))


def check_keys(archive: Archive, old_key: OwnerKey, new_key: OwnerKey) -> None:
    """Raises unless the keys differ, and some file is under the old one."""
    if old_key == new_key:
        raise EvitError("--key and --new-key are the same key: make another with evit keygen")
    found = set()
    for image_id in archive.ids():
        with suppress(EvitError, OSError):
            found.add(_header(archive.path(image_id)).fingerprint)
        if old_key.fingerprint in found:
            return
    if new_key.fingerprint in found:
        raise EvitError(
            f"{archive.folder} is under the key given as --new-key: swap --key and --new-key, or the folders"
        )
    if found:
        raise EvitError(
            f"wrong key: {archive.folder} is encrypted under key {min(found).hex()}, "
            f"not {old_key.fingerprint.hex()}; pass that key's file as --key"
        )
    raise EvitError(f"{archive.folder} holds no cipher files: give a folder that evit encrypt wrote")


def check_apart(folders: Mapping[str, Path]) -> None:
    """Raises if one of these folders, each by its name in the command, lies in another."""
    real = {name: Path(os.path.realpath(folder)) for name, folder in folders.items()}
    for inner, outer in ((a, b) for b in real for a in real if a != b):
        if real[inner].is_relative_to(real[outer]):
            raise EvitError(
                f"{inner} ({folders[inner]}) is, or lies inside, {outer} ({folders[outer]}): "
                "give folders that are side by side"
            )


def check_new_folder(new: Path, new_key: OwnerKey) -> None:
    """Raises unless `new` holds nothing, or only what a cipher folder under the new key does."""
    check_writable(new)
    for name in _names(new):
        path = new / name
        if name == LABELS or path.name.startswith(_DESKTOPS_OWN):
            continue
        # A link could lead into the old folder, and be cut with it.
        if path.is_file() and not path.is_symlink():
            try:
                if _header(path).fingerprint == new_key.fingerprint:
                    continue
            except DamagedError:
                if name.endswith(".jpg"):
                    continue
            except EvitError:
                pass
        raise EvitError(
            f"{new} holds {printable_name(name)}, which is no cipher file under the new key: "
            "move that away, or give a new or empty folder"
        )


def strangers(folder: Path, ours: Collection[str]) -> list[str]:
    """What else a cipher folder holds."""
    return sorted(name for name in _names(folder) if name not in ours)


def old_trash(folder: Path, old_key: OwnerKey) -> tuple[list[Path], list[Path]]:
    """The files in a folder's trash that are under the old key, and the rest."""
    ours: list[Path] = []
    others: list[Path] = []
    for item in Trash(folder).items():
        (ours if item.id == LABELS or _is_under(old_key, item.path) else others).append(item.path)
    return ours, others


def clear_out(folder: Path, changes: Mapping[str, Change], also: Collection[Path]) -> None:
    """Deletes the files that were rekeyed, those in `also`, our bookkeeping, and the folders so emptied.

    The cipher files go last, so that a run which is killed here can be run again.
    """
    for image_id, change in changes.items():
        if _header(folder / image_id) != change.before:
            raise EvitError(f"{printable_name(str(folder / image_id))} has changed meanwhile: run again")
    for path in folder.glob(f"{_BOOKKEEPING}*"):
        if path.name != TRASH:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    emptied: set[Path] = set()
    for path in (*also, *(folder / image_id for image_id in changes)):
        path.unlink(missing_ok=True)
        if path.parent not in emptied:
            emptied.update(folder / parent for parent in path.relative_to(folder).parents)
    for path in sorted(emptied | {folder / TRASH}, reverse=True):
        with suppress(OSError):
            path.rmdir()
