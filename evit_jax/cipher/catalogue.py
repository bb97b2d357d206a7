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
from input_pipeline.labels import file_key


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


def _find(archive: Archive, key: OwnerKey, name: str) -> str | None:
    """The id that `name` is, or stands for, as it is written or else as label files are read."""
    if not name:
        raise EvitError("an id is empty: fill it in, or drop its row")
    ids = (image for path in (name, file_key(name)) for image in (path, opaque_id(key, path), kept_id(path)))
    return next(filter(archive.holds, ids), None)


def _search(archive: Archive, key: OwnerKey, names: list[str]) -> list[str]:
    """The ids for names in another letter case, which takes every file's record."""
    outcomes = (attempt(partial(_path_of, archive, key), image_id) for image_id in archive.ids())
    wanted: dict[str, set[str]] = {file_key(name).casefold(): set() for name in names}
    for outcome in outcomes:
        for name in (outcome.name, outcome.value) if outcome.state == DONE else ():
            wanted.get(file_key(name).casefold(), set()).add(outcome.name)
    for name in names:
        if len(ids := wanted[file_key(name).casefold()]) != 1:
            cause = f"has {len(ids)} images like" if ids else "has no image"
            raise EvitError(
                f"{archive.folder} {cause} {printable_name(name)}: give an id or a path from evit list"
            )
    return [image_id for ids in wanted.values() for image_id in ids]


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
    found = {name: _find(archive, key, name) for name in names}
    ids = [image_id for image_id in (*found.values(), archive.only) if image_id]
    if unknown := [name for name, image_id in found.items() if image_id is None]:
        ids += _search(archive, key, unknown)
    if not ids:
        raise EvitError("no image was chosen: name the ids or paths to share")
    for image_id in ids:
        try:
            header, record = read_record(path := archive.path(image_id), key)
            check_place(key, image_id, record)
            if image_id != archive.only:
                _check_chosen(key, os.path.relpath(archive.folder / image_id, archive.folder), record)
        except EvitError as error:
            raise EvitError(f"{printable_name(str(path))}: {error}") from None
        keys[header.nonce] = key.image_key(header)
    return SharedKeys(keys)
