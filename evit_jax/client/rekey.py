"""Changes the key of a cipher folder and its sealed index, without the originals.

Each file is written again under the new key and read back. Only then may the old ones be deleted.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from tqdm import tqdm

from evit_base.errors import EvitError, printable_name
from evit_base.outputs import PARTIAL_PREFIX, check_writable, store, writing_into
from evit_base.versions import TRASH, Trash
from evit_base.workers import Workers
from evit_jax.cipher.codec import Record, check_path, reseal
from evit_jax.cipher.keys import Key, OwnerKey, WrongKeyError
from evit_jax.cipher.label_file import carry_labels, read_label_rows
from evit_jax.cipher.report import DONE, Outcome, Report, attempt_each, counted
from evit_jax.cipher.sources import is_desktop_file
from evit_jax.cipher.stored import (
    Archive,
    carry_origins,
    check_place,
    decrypt_file,
    header_of,
    opaque_id,
    read_record,
    sync_labels,
    write_cipher_file,
)
from evit_jax.client.sealed.index import checked_manifest
from evit_jax.client.sealed.storage import (
    Folder,
    Manifest,
    Row,
    Sealer,
    check_index_folder,
    open_batch,
    open_pack,
)
from evit_jax.client.sealed.update import Writer, locked
from evit_jax.jpeg.folder import (
    DELETED,
    IGNORED_PREFIXES,
    LABELS,
    LABELS_AGREED,
    LOST_AND_FOUND,
    SEALED_LABELS,
    Checksums,
    deletion_mark,
    photo_of,
    server_folder,
)
from evit_jax.jpeg.header import DamagedError, Header, read_file_header
from evit_jax.search.protocol import digest_of, version_of
from evit_jax.search.store import MANIFEST, PARTS, PartStore
from evit_jax.search.sync import carry_records

logger = logging.getLogger(__name__)

REKEYED, ALREADY_DONE = "rekeyed", "already done"
_BOOKKEEPING = ".evit-"
_MOST_NAMED = 10


#: From the id and version of each old file to those of the new.
Renamed = Mapping[tuple[str, str], tuple[str, str]]


@dataclass
class RekeyReport:
    """What a change of key did.

    Attributes:
        files: The tally of cipher files. Each failure has been logged.
        new_ids: The new id of each file that was written and verified, by its old id.
        new_index: Where the sealed index went.
        unindexed: How many of those files the old index lacked, so that the new one does too.
        deleted: Whether the old files were deleted.
        remaining: What is known to be still under the old key on this machine, in words.
    """

    files: Report = field(default_factory=Report)
    new_ids: dict[str, str] = field(default_factory=dict)
    new_index: Path | None = None
    unindexed: int = 0
    deleted: bool = False
    remaining: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.files.ok


def rekey(
    cipher: str | Path,
    new: str | Path,
    key: Key,
    new_key: Key,
    *,
    index: str | Path | None = None,
    new_index: str | Path | None = None,
    names: Iterable[str] = (),
    delete: bool = False,
    workers: Workers | None = None,
) -> RekeyReport:
    """Writes every file of `cipher` into `new` under `new_key`, trash and all, and verifies it.

    Nothing plain reaches the disk, and what is done is skipped. A bad file is logged and the rest are
    done: see the report's `ok`.

    Args:
        cipher: A cipher folder, or a server's folder.
        index: Its sealed index, which is carried over with no embedding.
        new_index: Where that goes; by default, the name of `new` with `.index` added.
        names: Classes' names, for labels that are neither folders nor numbers.
        delete: If every file was carried over, deletes the old ones and `index` for good.
    """
    if not isinstance(key, OwnerKey) or not isinstance(new_key, OwnerKey):
        raise EvitError("a share file only decrypts: give an owner's key as both the old key and the new")
    archive, places = _open(cipher, new, index, new_index, delete)
    old, new, report = archive.folder, Path(new), RekeyReport(new_index=places.get("--new-index"))
    _check_keys(archive, key, new_key)
    _check_new_folder(new, new_key)
    list(read_label_rows(new))
    ids = set(archive.ids())
    sealed = report.new_index and _IndexRekeying(places["--index"], report.new_index, key, new_key, new, ids)
    forgotten = [
        path
        for path in _indexes_beside(old, key, ids)
        if not sealed or path.resolve() != sealed.old.resolve()
    ]
    if forgotten and not sealed:
        cure = f"give it as --index {quote(str(forgotten[0]))}"
        if delete:
            raise EvitError(f"{forgotten[0]} is this folder's sealed index: {cure}, or remove it first")
        logger.warning("warning: %s is this folder's sealed index: to carry it over, %s", forgotten[0], cure)

    change = _KeyChange(key, new_key, list(names), workers or Workers())
    changes = _rekey_files(archive, new, key, new_key, report.files, change.workers)
    report.files.log()
    report.new_ids = {image: each.id for image, each in changes.items()}
    renamed = _versions(changes)
    if sealed and changes:
        report.unindexed = len({image for image, _ in renamed.values()} - sealed.run(renamed))
    if has_labels := change.labels(archive, old, new, report.new_ids):
        sync_labels(new, new_key)
        before, after = (
            archive.holds(SEALED_LABELS) and header_of(archive.path(SEALED_LABELS)),
            header_of(new / SEALED_LABELS),
        )
        if before and after:
            renamed |= _versions({SEALED_LABELS: _Change(SEALED_LABELS, before, after)})
    elif delete and archive.holds(SEALED_LABELS):
        # Labels that are the owner's own are not carried, and the sealed copy may be their only one.
        sync_labels(old, key)
    if changes:
        carry_origins(old, new, key, new_key, report.new_ids)
        _carry_records(old, new, renamed)
    trash = change.trash(old, new, report.new_ids)

    labels = [LABELS] if has_labels else []
    left = [os.path.relpath(item.path, old) for item in Trash(old).items() if item.path not in trash]
    if archive.served is None:
        _name_strangers(old, [*_other_files(old, {*ids, *labels}), *left])
    report.deleted = delete and report.ok
    if report.deleted:
        if sealed:
            sealed.delete_old()
        _delete_old_files(old, changes, [*trash, *(old / name for name in labels)])
    else:
        report.remaining += [f"{counted(len(changes), 'file')} in {old}"] if changes else []
        report.remaining += [] if report.ok else ["perhaps those that failed"]
        report.remaining += [f"{counted(len(trash), 'file')} in its trash"] if trash else []
        forgotten += [sealed.old] if sealed and sealed.old.exists() else []
    report.remaining += [f"perhaps what could not be carried over of {old / TRASH}"] if left else []
    report.remaining += [f"the sealed index {path}" for path in forgotten]
    return report


class _Change(NamedTuple):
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

    def _read_back(self, old: _Old) -> _Change:
        target = f"{self.out}/{old.new_id}"
        _drop_page_cache(target)
        header, record = read_record(target, self.new_key)
        if (header.settings, record) != (old.header.settings, old.record):
            raise EvitError(
                f"{printable_name(target)} holds another version of {printable_name(old.record.path)}: "
                "move the one that you do not want out of its folder, and run again"
            )
        decrypt_file(target, self.new_key)
        return _Change(old.new_id, old.header, header)


def _drop_page_cache(path: str) -> None:
    """So that the next read is of the disk's bytes, where the system lets us ask for that."""
    with suppress(AttributeError, OSError), open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _rekey_files(
    archive: Archive, out: Path, old_key: OwnerKey, new_key: OwnerKey, report: Report, workers: Workers
) -> dict[str, _Change]:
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


def _check_keys(archive: Archive, old_key: OwnerKey, new_key: OwnerKey) -> None:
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


def _check_apart(folders: Mapping[str, Path]) -> None:
    """Raises if one of these folders, each by its name in the command, lies in another."""
    real = {name: Path(os.path.realpath(folder)) for name, folder in folders.items()}
    for inner, outer in ((a, b) for b in real for a in real if a != b):
        if real[inner].is_relative_to(real[outer]):
            raise EvitError(
                f"{inner} ({folders[inner]}) is, or lies inside, {outer} ({folders[outer]}): "
                "give folders that are side by side"
            )


def _check_new_folder(new: Path, new_key: OwnerKey) -> None:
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


def _other_files(folder: Path, ours: Collection[str]) -> list[str]:
    """What else a cipher folder holds."""
    return sorted(name for name in _names(folder) if name not in ours)


def _delete_old_files(folder: Path, changes: Mapping[str, _Change], also: Collection[Path]) -> None:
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


def _versions(changes: Mapping[str, _Change]) -> dict[tuple[str, str], tuple[str, str]]:
    """From the id and version of each old file that a server may hold to those of the new."""
    return {
        (image, version_of(change.before)): (change.id, version_of(change.after))
        for image, change in changes.items()
        if not photo_of(image) and change.before != change.after
    }


@dataclass
class _KeyChange:
    key: OwnerKey
    new_key: OwnerKey
    names: list[str]
    workers: Workers

    def labels(self, source: Archive, old: Path, new: Path, new_ids: Mapping[str, str]) -> bool:
        """`carry_labels`, from the later of the labels.csv and its sealed copy in `source`, which stay."""
        with tempfile.TemporaryDirectory() as scratch:
            for name in filter(source.holds, (LABELS, SEALED_LABELS, LABELS_AGREED)):
                shutil.copyfile(source.path(name), Path(scratch, name))
            try:
                sync_labels(scratch, self.key)
            except EvitError as error:
                raise EvitError(str(error).replace(scratch, str(source.folder))) from None
            return carry_labels(old, new, self.key, self.new_key, new_ids, self.names, Path(scratch))

    def trash(self, old: Path, new: Path, new_ids: Mapping[str, str]) -> set[Path]:
        """Writes what it can of one folder's trash into the other's, and returns those of its files."""
        carried: set[Path] = set()
        for stamp in sorted({item.stamp for item in Trash(old).items()}):
            batch, target, changes = Archive(old / TRASH / stamp), new / TRASH / stamp, {}
            if any(batch.ids()):
                changes = _rekey_files(batch, target, self.key, self.new_key, Report(), self.workers)
            carried.update(map(batch.path, changes))
            with suppress(EvitError):
                if self.labels(
                    batch, old, target, {**new_ids, **{i: each.id for i, each in changes.items()}}
                ):
                    carried.update(map(batch.path, filter(batch.holds, (LABELS, SEALED_LABELS))))
        return carried


def _carry_records(old: Path, new: Path, renamed: Renamed) -> None:
    # Before there were marks, only the trash told of a deletion.
    pruned = {item.id for item in Trash(old).items() if not os.path.lexists(old / item.id)}
    carry_records(old, new, renamed, lambda image: image in pruned or deletion_mark(old, image).exists())
    if (old / DELETED).is_dir():
        shutil.copytree(old / DELETED, new / DELETED, dirs_exist_ok=True)


def _open(
    cipher: str | Path, new: str | Path, index: str | Path | None, new_index: str | Path | None, delete: bool
) -> tuple[Archive, dict[str, Path]]:
    """The old files, and each folder by its name in the command."""
    archive = Archive.open(cipher)
    if archive.only is not None:
        raise EvitError(f"{cipher} is one file: give the cipher folder")
    if new_index is not None and index is None:
        raise EvitError("--new-index says where --index goes: give the sealed index as --index too")
    if index is not None and new_index is None:
        new_index = f"{os.path.normpath(new) if Path(new).name else os.path.abspath(new)}.index"
    given = {"NEW": new, "--index": index, "--new-index": new_index}
    for name, place in given.items():
        if "://" in str(place):
            raise EvitError(f"{name} ({place}) must be a folder here: see evit pull and evit push")
    places = {"CIPHER": archive.folder} | {name: Path(place) for name, place in given.items() if place}
    apart = {name: place for name, place in places.items() if name != "--index" or not server_folder(place)}
    _check_apart(apart)
    for place in (archive.folder, index) if delete else ():
        if place and server_folder(Path(place)):
            raise EvitError(f"{place} is a server's folder: drop --delete, and use evit push --delete")
        if place:
            check_writable(place)
    return archive, places


def _name_strangers(folder: Path, names: Sequence[str]) -> None:
    if names:
        shown = ", ".join(map(printable_name, names[:_MOST_NAMED]))
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        logger.warning(
            "warning: %s also holds what rekey neither carries nor deletes: %s", folder, shown + more
        )


def _indexes_beside(folder: Path, key: OwnerKey, ids: set[str]) -> list[Path]:
    """The sealed indexes under `key`, beside a cipher folder or in the current one, with any of `ids`."""
    found: dict[str, Path] = {}
    for parent in (Path(), Path(os.path.normpath(folder / os.pardir))):
        for index in sorted(parent.glob("*")):
            with suppress(EvitError, OSError):
                sealed = PartStore(index).manifest()
                if sealed and not ids.isdisjoint(Manifest.open(sealed, key).versions()):
                    found.setdefault(os.path.realpath(index), index)
    return list(found.values())


class _IndexRekeying:
    """Seals an index again under another key, with no model. Making one checks both, before any write.

    Args:
        folder: The new cipher folder.
        ids: Those of the old one.
    """

    def __init__(
        self, old: Path, new: Path, old_key: OwnerKey, new_key: OwnerKey, folder: Path, ids: set[str]
    ) -> None:
        self.old, self.new, self._key, self._folder = old, check_index_folder(new, ()), new_key, folder
        self._place, self._from = Folder(old), None
        if (sealed := self._place.manifest()) is not None:
            self._from = checked_manifest(self._place, sealed, old_key)
            self._sealer = Sealer(old_key, self._from.header.id)
            if ids.isdisjoint(self._from.versions()):
                raise EvitError(
                    f"{old} has none of these cipher files: give --index the index of this folder"
                )
        self._open()

    def _open(self) -> Writer:
        """The old index may be gone if there is a new one, as after a run that was killed while deleting."""
        old, real = self._from, os.path.realpath(self._folder)
        if (sealed := PartStore(self.new).manifest()) is not None:
            manifest = checked_manifest(Folder(self.new), sealed, self._key)
            folders = [os.path.realpath(self.new / path) for path in manifest.folders]
            if real in folders and manifest.revision == (old or manifest).revision:
                return Writer(self.new, self._key, manifest, digest_of(sealed))
            raise EvitError(f"{self.new} is another index: give --new-index a new or empty folder")
        if old is None:
            raise EvitError(
                f"{self.old} is not a sealed index: give --index what evit index --key wrote; "
                "a keyless index is made again with evit index"
            )
        manifest = Manifest.new(self._key, old.model, old.revision, old.dim, old.reads_words)
        folders = [os.path.relpath(real, os.path.realpath(self.new)), real]
        return Writer(self.new, self._key, replace(manifest, folders=folders))

    def run(self, renamed: Renamed) -> set[str]:
        """Carries over what the new index lacks of these files, reads it back, and returns all of its ids.

        A photo stays behind if its file has changed since it was indexed, or its part is damaged.
        """
        with locked(self.new):
            writer = self._open()
            held = writer.manifest.versions()
            stale = {image for image, version in renamed.values() if held.get(image, version) != version}
            writer.remove(writer.damaged() | stale)
            writer.commit()
            if self._from:
                held = writer.manifest.versions()
                lacking = {old: new for old, new in renamed.items() if new[0] not in held}
                writer.pass_over(
                    dict(lacking[old] for old in self._from.unsearchable.items() if old in lacking)
                )
                for rows, thumbnails in self._packs(self._from, lacking):
                    pack = writer.pack(thumbnails)
                    writer.add([row._replace(pack=pack) for row in rows])
            writer.commit()
            writer.sweep()
            if (written := self._open()).damaged():
                raise EvitError(
                    f"{self.new} does not read back as it was written: check the disk, and run again"
                )
        return set(written.manifest.versions())

    def _packs(self, old: Manifest, renamed: Renamed) -> Iterator[tuple[list[Row], dict[str, bytes]]]:
        """The rows and thumbnails of each pack, with their new ids and versions."""
        for batch in tqdm(old.batches, "rekeying the index", unit="batch", disable=None, leave=False):
            try:
                rows = open_batch(self._sealer, self._place.part(batch.digest), batch, old.dim).rows()
            except EvitError:
                continue
            for pack, group in groupby((row for row in rows if row[:2] in renamed), lambda row: row.pack):
                try:
                    thumbnails = open_pack(self._sealer, self._place.part(pack))
                except EvitError:
                    continue
                moved = {row.id: Row._make((*renamed[row[:2]], *row[2:])) for row in group}
                yield list(moved.values()), {row.id: thumbnails[image] for image, row in moved.items()}

    def delete_old(self) -> None:
        """Whatever else its folder holds stays. The manifest goes last, so that a killed run can go on."""
        if self._from is None:
            return
        with locked(self.old):
            PartStore(self.old).prune(())
            for path in (*self.old.rglob(f"{PARTIAL_PREFIX}*"), self.old / MANIFEST):
                path.unlink()
        for path in self.old.glob(".evit-*"):
            path.unlink()
        for folder in (self.old / PARTS, self.old):
            with suppress(OSError):
                folder.rmdir()
