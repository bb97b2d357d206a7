"""Changes the key of a cipher folder and its sealed index, without the originals."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from shlex import quote

from evit_base.guard import check_writable
from evit_base.text import printable_name
from evit_base.trash import TRASH
from evit_base.workers import Workers
from evit_jax.cipher import rekey_folders as folders
from evit_jax.cipher.keys import Key, OwnerKey
from evit_jax.cipher.label_file import carry_labels, read_label_rows
from evit_jax.cipher.origins import carry_origins
from evit_jax.cipher.rekey import rekey_files
from evit_jax.cipher.report import Report, counted
from evit_jax.cipher.stored import Archive
from evit_jax.client.sealed.update import IndexRekeying, indexes_beside
from evit_jax.client.successors import carry_records
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import LABELS, photo_of, server_folder
from evit_jax.search.protocol import version_of

logger = logging.getLogger(__name__)

_MOST_NAMED = 10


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
    """Writes every file of `cipher` into `new` under `new_key`, and verifies it. What is done is skipped.

    Nothing plain reaches the disk. A bad file is logged and the rest are done: see the report's `ok`.

    Args:
        cipher: A cipher folder, or a server's folder.
        index: Its sealed index, which is carried over with no embedding.
        new_index: Where that goes; by default, the name of `new` with `.index` added.
        names: Classes' names, for labels that are neither folders nor numbers.
        delete: If every file was carried over, deletes the old ones, their trash and `index` for good.
    """
    if not isinstance(key, OwnerKey) or not isinstance(new_key, OwnerKey):
        raise EvitError("a share file only decrypts: give an owner's key as both the old key and the new")
    archive, places = _open(cipher, new, index, new_index, delete)
    old, new, report = archive.folder, Path(new), RekeyReport(new_index=places.get("--new-index"))
    folders.check_keys(archive, key, new_key)
    folders.check_new_folder(new, new_key)
    list(read_label_rows(new))
    ids = set(archive.ids())
    sealed = report.new_index and IndexRekeying(places["--index"], report.new_index, key, new_key, new, ids)
    forgotten = [
        path for path in indexes_beside(old, key, ids) if not sealed or path.resolve() != sealed.old.resolve()
    ]
    if forgotten and not sealed:
        cure = f"give it as --index {quote(str(forgotten[0]))}"
        if delete:
            raise EvitError(f"{forgotten[0]} is this folder's sealed index: {cure}, or remove it first")
        logger.warning("warning: %s is this folder's sealed index: to carry it over, %s", forgotten[0], cure)

    changes = rekey_files(archive, new, key, new_key, report.files, workers or Workers())
    report.files.log()
    report.new_ids = {image: change.id for image, change in changes.items()}
    renamed = {
        (image, version_of(change.before)): (change.id, version_of(change.after))
        for image, change in changes.items()
        if not photo_of(image) and change.before != change.after
    }
    labels = [LABELS] if carry_labels(old, new, key, new_key, report.new_ids, names) else []
    if changes:
        carry_origins(old, new, key, new_key, report.new_ids)
        carry_records(old, new, renamed)
    if sealed and changes:
        report.unindexed = len({image for image, _ in renamed.values()} - sealed.run(renamed))

    trash, others = folders.old_trash(old, key)
    if archive.served is None:
        _name_strangers(old, folders.strangers(old, {*ids, *labels}))
    report.deleted = delete and report.ok
    if report.deleted:
        _name_strangers(old, [os.path.relpath(path, old) for path in others])
        if sealed:
            sealed.delete_old()
        folders.clear_out(old, changes, [*trash, *(old / name for name in labels)])
        if (old / TRASH).exists() and not others:
            report.remaining.append(f"what cannot be read in {old / TRASH}")
    else:
        report.remaining += [f"{counted(len(changes), 'file')} in {old}"] if changes else []
        report.remaining += [] if report.ok else ["perhaps those that failed"]
        report.remaining += [f"{counted(len(trash), 'file')} in its trash, not carried over"] if trash else []
        forgotten += [sealed.old] if sealed and sealed.old.exists() else []
    report.remaining += [f"the sealed index {path}" for path in forgotten]
    return report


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
    folders.check_apart(apart)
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
