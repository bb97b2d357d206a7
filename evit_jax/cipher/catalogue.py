"""Reads a cipher folder's records, to list its photos or to share some of them."""

import os
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

from evit_base.text import printable_name
from evit_base.workers import Workers
from evit_jax.cipher.codec import Record
from evit_jax.cipher.keys import Key, OwnerKey, SharedKeys
from evit_jax.cipher.report import DONE, SKIPPED, VIEWS, Outcome, Report, attempt, progress
from evit_jax.cipher.stored import Archive, check_place, kept_id, opaque_id, read_record
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import photo_of


def _path_of(archive: Archive, key: Key, image_id: str) -> Outcome:
    if photo_of(image_id) is None:
        header, record = read_record(archive.path(image_id), key)
        check_place(key, image_id, record)
        if not header.is_view:
            return Outcome(image_id, DONE, "listed", record.path)
    return Outcome(image_id, SKIPPED, VIEWS)


def list_photos(
    cipher: str | Path, key: Key, workers: Workers | None = None
) -> tuple[dict[str, str], Report]:
    """Each photo's path by its id, in id order. A bad file is logged and left out: see the report's `ok`."""
    archive, report, paths = Archive.open(cipher), Report(), {}
    total, work = archive.count(report), partial(attempt, partial(_path_of, archive, key))
    with closing((workers or Workers()).map(work, archive.ids(), total)) as outcomes:
        for outcome in progress(outcomes, total, "listing"):
            report.add(outcome)
            if outcome.state == DONE:
                paths[outcome.name] = outcome.value
    report.settle_locked(key)
    return dict(sorted(paths.items())), report


def _find(archive: Archive, key: OwnerKey, name: str) -> Path:
    if not name:
        raise EvitError("an id is empty: fill it in, or drop its row")
    for image_id in (name, opaque_id(key, name), kept_id(name)):
        if len(Path(image_id).name.encode(errors="replace")) < 256 and (archive.folder / image_id).is_file():
            return archive.folder / image_id
    raise EvitError(
        f"{archive.folder} has no image {printable_name(name)}: give an id or a path from evit list"
    )


def _check_chosen(key: OwnerKey, image_id: str, record: Record) -> None:
    """Whoever kept the folder could put any photo under a chosen path, and a share cannot be revoked."""
    is_opaque = os.path.basename(image_id) == opaque_id(key, record.path)
    if not is_opaque and kept_id(photo_of(image_id) or image_id) != kept_id(record.path):
        raise EvitError(
            f"it holds {printable_name(record.path)}, not the photo that was named: "
            "if you do mean to share that, give this file in place of the folder"
        )


def share_images(cipher: str | Path, key: OwnerKey, names: Iterable[str] = ()) -> SharedKeys:
    """The keys of chosen images, for `save_key`. They open those images' files whole, EXIF and path too.

    Args:
        cipher: A cipher folder, or the one cipher file to share.
        names: Ids, or photos' relative paths as `list_photos` gives them.
    """
    archive, keys = Archive.open(cipher), {}
    paths = [_find(archive, key, name) for name in names] + ([Path(cipher)] if archive.only else [])
    if not paths:
        raise EvitError("no image was chosen: name the ids or paths to share")
    for path in paths:
        try:
            header, record = read_record(path, key)
            check_place(key, path.name, record)
            if path.name != archive.only:
                _check_chosen(key, os.path.relpath(path, archive.folder), record)
        except EvitError as error:
            raise EvitError(f"{printable_name(str(path))}: {error}") from None
        keys[header.nonce] = key.image_key(header)
    return SharedKeys(keys)
