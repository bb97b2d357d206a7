"""Writes a folder's cipher files again under another key, in memory, and reads each one back."""

import os
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from evit_base.atomic import store, writing_into
from evit_base.text import printable_name
from evit_base.workers import Workers
from evit_jax.cipher.codec import Record, check_path, decrypt_bytes, seal, seal_original
from evit_jax.cipher.keys import OwnerKey, WrongKeyError
from evit_jax.cipher.report import DONE, Outcome, Report, attempt, progress
from evit_jax.cipher.stored import Archive, check_place, decrypt_file, opaque_id, read_record
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import LABELS, PASSED_OVER
from evit_jax.jpeg.header import DamagedError, Header, read_scan
from evit_jax.jpeg.rendition import Rendition

REKEYED, ALREADY_DONE = "rekeyed", "already done"


class Change(NamedTuple):
    """What became of one file: its new id, and its header before and after."""

    id: str
    before: Header
    after: Header


def reseal(data: bytes, old_key: OwnerKey, new_key: OwnerKey) -> list[bytes]:
    """The parts of a cipher file under another key, once it verifies. No picture is decoded."""
    _, original, record, header = decrypt_bytes(data, old_key)
    if header.is_sealed:
        return seal_original(new_key, record, original)
    # Numba takes half a second to load, which sealed files can do without.
    from evit_jax.cipher.scramble import unscramble

    scan = unscramble(read_scan(data)[1], old_key.image_key(header), header.scheme)
    rendition, kept = (
        Rendition(scan, header.quality, header.portrait),
        None if header.search_only else original,
    )
    return seal(new_key, rendition, record, kept, header.scheme, is_view=header.is_view)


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
        if image_id == LABELS or any(part.startswith(PASSED_OVER) for part in (*folders, name)):
            raise EvitError("its id is reserved in a cipher folder: decrypt it, and encrypt it again")
        if name == opaque_id(key, record.path):
            name = opaque_id(self.new_key, record.path)
        return _Old(path, key, header, record, "/".join([*folders, name]))

    def _write(self, old: _Old, *, replacing: bool) -> None:
        parts = reseal(old.path.read_bytes(), old.key, self.new_key)
        store(self.out, parts, f"{self.out}/{old.new_id}", replacing=replacing)

    def write(self, image_id: str) -> Outcome:
        """Leaves whatever is there for `check` to judge."""
        old = self._old(image_id)
        if os.path.lexists(f"{self.out}/{old.new_id}"):
            return Outcome(image_id, DONE, ALREADY_DONE)
        self._write(old, replacing=False)
        return Outcome(image_id, DONE, REKEYED)

    def check(self, image_id: str) -> Outcome:
        """Mends a new file that a crash has damaged."""
        old = self._old(image_id)
        try:
            return Outcome(image_id, DONE, "", self._read_back(old))
        except DamagedError:
            self._write(old, replacing=True)
        return Outcome(image_id, DONE, REKEYED, self._read_back(old))

    def _read_back(self, old: _Old) -> Change:
        target = f"{self.out}/{old.new_id}"
        _forget_cached(target)
        header, record = read_record(target, self.new_key)
        if (header.settings, record) != (old.header.settings, old.record):
            raise EvitError(
                f"{printable_name(target)} holds another version of {printable_name(old.record.path)}: "
                "move the one that you do not want out of its folder, and run again"
            )
        decrypt_file(target, self.new_key)
        return Change(old.new_id, old.header, header)


def _forget_cached(path: str) -> None:
    """So that the next read is of the disk's bytes, where the system lets us ask for that."""
    with suppress(AttributeError, OSError), open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def rekey_files(
    archive: Archive, out: Path, old_key: OwnerKey, new_key: OwnerKey, report: Report, workers: Workers
) -> dict[str, Change]:
    """Returns each file whose new form is on disk in `out` and verifies, by its old id.

    The others are failures in `report`. No file in `out` is replaced, unless it is damaged.
    """
    job, total = _Job(archive, str(out), old_key, new_key), archive.count(report)
    notes, changes = {}, {}
    with (
        writing_into(out),
        closing(workers.map(partial(attempt, job.write), archive.ids(), total)) as written,
    ):
        for outcome in progress(written, total, "rekeying"):
            if outcome.state == DONE:
                notes[outcome.name] = outcome.note
            else:
                report.add(outcome)
    with writing_into(out), closing(workers.map(partial(attempt, job.check), notes, len(notes))) as checked:
        for outcome in progress(checked, len(notes), "verifying"):
            report.add(outcome._replace(note=outcome.note or notes[outcome.name]))
            if outcome.state == DONE:
                changes[outcome.name] = outcome.value
    return changes
