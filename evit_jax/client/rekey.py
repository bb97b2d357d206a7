"""Changes the key of a cipher folder and its sealed index, without the originals."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from shlex import quote

from tqdm import tqdm

from evit_base.errors import EvitError, printable_name
from evit_base.outputs import PARTIAL_PREFIX, check_writable
from evit_base.versions import TRASH, Trash
from evit_base.workers import Workers
from evit_jax.cipher.keys import Key, OwnerKey
from evit_jax.cipher.label_file import carry_labels, read_label_rows
from evit_jax.cipher.rekey import (
    Change,
    check_apart,
    check_keys,
    check_new_folder,
    delete_old_files,
    other_files,
    rekey_files,
)
from evit_jax.cipher.report import Report, counted
from evit_jax.cipher.stored import Archive, carry_origins, header_of, sync_labels
from evit_jax.client.sealed.format import Manifest, Row, Sealer, open_batch, open_pack
from evit_jax.client.sealed.index import checked_manifest
from evit_jax.client.sealed.places import Folder, check_index_folder
from evit_jax.client.sealed.update import Writer, locked
from evit_jax.jpeg.folder import (
    DELETED,
    LABELS,
    LABELS_AGREED,
    SEALED_LABELS,
    deletion_mark,
    photo_of,
    server_folder,
)
from evit_jax.search.parts import MANIFEST, PARTS, PartStore, digest_of
from evit_jax.search.protocol import version_of
from evit_jax.search.sync import carry_records

logger = logging.getLogger(__name__)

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
    check_keys(archive, key, new_key)
    check_new_folder(new, new_key)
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
    changes = rekey_files(archive, new, key, new_key, report.files, change.workers)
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
            renamed |= _versions({SEALED_LABELS: Change(SEALED_LABELS, before, after)})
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
        _name_strangers(old, [*other_files(old, {*ids, *labels}), *left])
    report.deleted = delete and report.ok
    if report.deleted:
        if sealed:
            sealed.delete_old()
        delete_old_files(old, changes, [*trash, *(old / name for name in labels)])
    else:
        report.remaining += [f"{counted(len(changes), 'file')} in {old}"] if changes else []
        report.remaining += [] if report.ok else ["perhaps those that failed"]
        report.remaining += [f"{counted(len(trash), 'file')} in its trash"] if trash else []
        forgotten += [sealed.old] if sealed and sealed.old.exists() else []
    report.remaining += [f"perhaps what could not be carried over of {old / TRASH}"] if left else []
    report.remaining += [f"the sealed index {path}" for path in forgotten]
    return report


def _versions(changes: Mapping[str, Change]) -> dict[tuple[str, str], tuple[str, str]]:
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
                changes = rekey_files(batch, target, self.key, self.new_key, Report(), self.workers)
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
    check_apart(apart)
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
