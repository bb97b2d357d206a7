"""Writes a folder's cipher files again under another key, reads each one back, and deletes the old."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from evit_base.errors import EvitError, printable_name
from evit_base.outputs import check_writable, store, writing_into
from evit_base.versions import TRASH
from evit_base.workers import Workers
from evit_jax.cipher.codec import Record, check_path, reseal
from evit_jax.cipher.keys import OwnerKey, WrongKeyError
from evit_jax.cipher.report import DONE, Outcome, Report, attempt_each
from evit_jax.cipher.sources import is_desktop_file
from evit_jax.cipher.stored import (
    Archive,
    check_place,
    decrypt_file,
    header_of,
    opaque_id,
    read_record,
    write_cipher_file,
)
from evit_jax.jpeg.folder import IGNORED_PREFIXES, LABELS, LOST_AND_FOUND, Checksums
from evit_jax.jpeg.header import DamagedError, Header, read_file_header

REKEYED, ALREADY_DONE = "rekeyed", "already done"
_BOOKKEEPING = ".evit-"


class Change(NamedTuple):
    """What became of one file: its new id, and its header before and after."""

    id: str
    before: Header
    after: Header


class _Old(NamedTuple):
    path: Path
    key: OwnerKey
    header: Header
    record: Record
    new_id: str


@dataclass(frozen=True)
class _Job:
    archive: Archive
    out: str
    old_key: OwnerKey
    new_key: OwnerKey
    checksums: Checksums | None

    def _old(self, image_id: str) -> _Old:
        """A file that is under the new key already is carried over as it is."""
        path, key = self.archive.path(image_id), self.old_key
        try:
            header, record = read_record(path, key)
        except WrongKeyError:
            try:
                header, record = read_record(path, key := self.new_key)
            except WrongKeyError:
                raise WrongKeyError(
                    "under neither key: move to another folder, and rekey that with its own key"
                ) from None
        check_place(key, image_id, record)
        *folders, name = check_path(image_id).split("/")
        if image_id == LABELS or any(part.startswith(IGNORED_PREFIXES) for part in (*folders, name)):
            raise EvitError("its id is reserved in a cipher folder: decrypt it, and encrypt it again")
        if name == opaque_id(key, record.path):
            name = opaque_id(self.new_key, record.path)
        return _Old(path, key, header, record, "/".join([*folders, name]))

    def _write(self, old: _Old, *, replacing: bool) -> None:
        parts = reseal(old.path.read_bytes(), old.key, self.new_key)
        if self.checksums:
            write_cipher_file(self.checksums, old.new_id, parts, replacing=replacing)
        else:
            store(self.out, parts, f"{self.out}/{old.new_id}", replacing=replacing)

    def write(self, image_id: str) -> Outcome:
        """Skips a file that is there already, since `check` reads it back all the same."""
        old = self._old(image_id)
        if os.path.lexists(f"{self.out}/{old.new_id}"):
            return Outcome(image_id, DONE, ALREADY_DONE)
        self._write(old, replacing=False)
        return Outcome(image_id, DONE, REKEYED)

    def check(self, image_id: str) -> Outcome:
        """Reads a new file back, and writes it again if a crash has damaged it."""
        old = self._old(image_id)
        try:
            return Outcome(image_id, DONE, "", self._read_back(old))
        except DamagedError:
            self._write(old, replacing=True)
        return Outcome(image_id, DONE, REKEYED, self._read_back(old))

    def _read_back(self, old: _Old) -> Change:
        target = f"{self.out}/{old.new_id}"
        _drop_page_cache(target)
        header, record = read_record(target, self.new_key)
        if (header.settings, record) != (old.header.settings, old.record):
            raise EvitError(
                f"{printable_name(target)} holds another version of {printable_name(old.record.path)}: "
                "move the one that you do not want out of its folder, and run again"
            )
        decrypt_file(target, self.new_key)
        return Change(old.new_id, old.header, header)


def _drop_page_cache(path: str) -> None:
    """So that the next read is of the disk's bytes, where the system lets us ask for that."""
    with suppress(AttributeError, OSError), open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def rekey_files(
    archive: Archive, out: Path, old_key: OwnerKey, new_key: OwnerKey, report: Report, workers: Workers
) -> dict[str, Change]:
    """Returns each file whose new form is on disk in `out` and verifies, by its old id.

    The others are failures in `report`. No file in `out` is replaced, unless it is damaged.
    """
    # A trash holds nothing but the files that were given up.
    checksums = None if out.parent.name == TRASH else Checksums(out)
    job, total = _Job(archive, str(out), old_key, new_key, checksums), archive.count(report)
    notes, changes = {}, {}
    with writing_into(out), attempt_each(job.write, archive.ids(), total, "rekeying", workers) as written:
        for outcome in written:
            if outcome.state == DONE:
                notes[outcome.name] = outcome.note
            else:
                report.add(outcome)
    with writing_into(out), attempt_each(job.check, notes, len(notes), "verifying", workers) as checked:
        for outcome in checked:
            report.add(outcome._replace(note=outcome.note or notes[outcome.name]))
            if outcome.state == DONE:
                changes[outcome.name] = outcome.value
    return changes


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
        if header := header_of(archive.path(image_id)):
            found.add(header.fingerprint)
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
        if name == LABELS or is_desktop_file(name):
            continue
        # A link could lead into the old folder, and be cut with it.
        if path.is_file() and not path.is_symlink():
            try:
                with path.open("rb") as file:
                    if read_file_header(file).fingerprint == new_key.fingerprint:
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


def other_files(folder: Path, ours: Collection[str]) -> list[str]:
    """What else a cipher folder holds."""
    return sorted(name for name in _names(folder) if name not in ours)


def delete_old_files(folder: Path, changes: Mapping[str, Change], also: Collection[Path]) -> None:
    """Deletes the files that were rekeyed, those in `also`, our bookkeeping, and the folders so emptied.

    The cipher files go last, so that a run which is killed here can be run again.
    """
    for image_id, change in changes.items():
        if header_of(folder / image_id) != change.before:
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
