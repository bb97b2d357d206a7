"""Reads a cipher folder with its key, for `evit decrypt`, `verify`, `list` and `share`."""

import hashlib
import logging
import os
import re
import unicodedata
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from evit_base.errors import EvitError, printable_name
from evit_base.locations import sha256_of
from evit_base.outputs import PRIVATE, publish, replace_durably, stage, start_of, writing_into
from evit_base.workers import Workers
from evit_jax.cipher.codec import Decrypted, Record, check_path
from evit_jax.cipher.datasets import find_dataset
from evit_jax.cipher.encryption import conflict_advice
from evit_jax.cipher.keys import Key, OwnerKey, SharedKeys, canonical
from evit_jax.cipher.report import (
    DONE,
    FAILED,
    SKIPPED,
    VIEWS,
    Outcome,
    Report,
    attempt,
    attempt_each,
    progress,
)
from evit_jax.cipher.sources import Photo, Source, check_link, warn_of_unused
from evit_jax.cipher.stored import (
    Archive,
    check_place,
    decrypt_file,
    decrypt_photo,
    kept_id,
    opaque_id,
    read_record,
    try_sync_labels,
)
from evit_jax.jpeg.folder import SEALED_LABELS, photo_of
from evit_jax.jpeg.header import is_cipher
from input_pipeline.labels import file_key
from input_pipeline.shards import Shard

logger = logging.getLogger(__name__)

DECRYPTED, ALREADY_THERE = "decrypted", "already there"
RENDITIONS = "decrypted to small renditions (search-only files hold no original)"
RENDITIONS_THERE = "already there as small renditions (search-only files hold no original)"

VERIFIED, VIEWS_VERIFIED = "verified", "training views verified"
SEARCH_ONLY = "verified but search-only (no original is stored)"
MATCHING, ONLY_STORED = "equal to the source", "no longer in the source"

# A dataset's members of these kinds describe its pictures. Any other may be an only copy of something.
_ANNOTATIONS = ("._*", ".DS_Store", ".cls", ".csv", ".json", ".md", ".txt", ".xml")
_LEFT_IN_DATASET = (
    "not backed up: it is no picture, and lies in a dataset's file; pass --all-files, or --exclude it"
)

#: By path, the digest in each cipher file, whether that file holds the original too, and the photo's time.
_Contents = dict[bytes, list[tuple[bytes, bool, int]]]


class Staged(NamedTuple):
    """A decrypted photo on its way to `path`. `partial` is None if it is there already."""

    path: str
    partial: str | None
    digest: bytes
    is_rendition: bool


def _holds(target: str, digest: bytes) -> bool:
    return os.path.isfile(target) and sha256_of(target) == digest.hex()


def stage_photo(photo: Decrypted, out: str) -> Staged:
    """The part of the work that may run in parallel. `out` is a real path, with no links."""
    target = os.path.join(out, check_path(photo.path))
    parent = os.path.dirname(target)
    if parent != out and not Path(os.path.realpath(parent)).is_relative_to(out):
        raise EvitError(
            f"a link would lead {printable_name(photo.path)} out of the output folder: remove the link"
        )
    is_rendition = photo.header.search_only
    digest = hashlib.sha256(photo.data).digest() if is_rendition else photo.record.digest
    if is_rendition and _holds(target, photo.record.digest):
        return Staged(photo.path, None, photo.record.digest, False)
    if _holds(target, digest):
        return Staged(photo.path, None, digest, is_rendition)
    return Staged(photo.path, stage(out, [photo.data], photo.record.mtime_ns, PRIVATE), digest, is_rendition)


@dataclass
class Restoration:
    """Names staged photos one at a time, so that two with the same path cannot race."""

    out: str
    overwrite: bool
    _claimed: dict[int, list[str]] = field(default_factory=dict)

    def finish(self, staged: Staged) -> str:
        """Returns what became of the photo, or raises."""
        target = os.path.join(self.out, staged.path)
        repeated, there = self._claim(target), RENDITIONS_THERE if staged.is_rendition else ALREADY_THERE
        if staged.partial is None:
            if repeated and not _holds(target, staged.digest):
                self._check_replaceable(target, staged, repeated)
            return there
        try:
            if not publish(staged.partial, target):
                if _holds(target, staged.digest):
                    return there
                self._check_replaceable(target, staged, repeated)
                replace_durably(staged.partial, target)
        finally:
            Path(staged.partial).unlink(missing_ok=True)
        return RENDITIONS if staged.is_rendition else DECRYPTED

    def _claim(self, target: str) -> bool:
        """Whether this run has been to that file, perhaps under a name that the disk takes for the same."""
        if not self.overwrite:
            return False
        earlier = self._claimed.setdefault(hash(unicodedata.normalize("NFC", target).casefold()), [])
        repeated = os.path.exists(target) and any(
            os.path.exists(name) and os.path.samefile(name, target) for name in earlier
        )
        earlier += [] if repeated else [target]
        return repeated

    def _check_replaceable(self, target: str, staged: Staged, repeated: bool) -> None:
        name = printable_name(target)
        obstacle = f"a different file is at {name}"
        if os.path.isdir(target):
            raise EvitError(f"a folder is at {name}: move it, or choose another output folder")
        if repeated:
            raise EvitError(f"{obstacle}, from another of these cipher files: decrypt this one elsewhere")
        if staged.is_rendition:
            raise EvitError(f"{obstacle}, and a rendition never replaces one: choose another output folder")
        start = start_of(Path(target)) if os.path.isfile(target) else b""
        if is_cipher(start):
            raise EvitError(f"{name} is a cipher file: choose another output folder")
        if re.match(rb'\s*\{\s*"format": ?"evit-key"', start):
            raise EvitError(f"{name} is a key file, which is never overwritten: choose another output folder")
        if not self.overwrite:
            raise EvitError(f"{obstacle}: choose another output folder, or pass --overwrite to replace it")


def _misplacement(archive: Archive, key: Key, image_id: str, photo: Decrypted) -> str:
    """What is wrong, if a photo lies under another's id besides its own, as when a server swaps two."""
    path = photo.record.path
    if isinstance(key, OwnerKey) and archive.only is None and archive.holds(opaque_id(key, path)):
        try:
            check_place(key, image_id, photo.record)
        except EvitError:
            return f"it holds {printable_name(path)}, so its own photo may be lost: restore it from a copy"
    return ""


def _stage(archive: Archive, key: Key, out: str, image_id: str) -> Outcome:
    if photo_of(image_id) is None:
        photo = decrypt_file(archive.path(image_id), key)
        if not photo.header.is_view:
            return Outcome(
                image_id, DONE, _misplacement(archive, key, image_id, photo), stage_photo(photo, out)
            )
    if archive.only is not None:
        raise EvitError("a training view, which holds no photo: decrypt the photo's own cipher file")
    return Outcome(image_id, SKIPPED, VIEWS)


def _finish(restoration: Restoration, staged: Outcome, image_id: str) -> Outcome:
    note = restoration.finish(staged.value)
    return Outcome(image_id, FAILED if staged.note else DONE, staged.note or note)


def decrypt_tree(
    src: str | Path, out: str | Path, key: Key, *, overwrite: bool = False, workers: Workers | None = None
) -> Report:
    """Restores the originals of a cipher file or tree, with their times, at their paths under `out`.

    Only their owner can read them. Nothing is written until it verifies, and a different file is
    replaced only with `overwrite`. A bad file is logged and the rest are done: see the report's `ok`.
    """
    archive, report, real = Archive.open(src), Report(), os.path.realpath(out)
    total, restoration = archive.count(report), Restoration(real, overwrite)
    if archive.only is None and Path(real).is_relative_to(archive.folder.resolve()):
        raise EvitError(
            f"plain photos would land inside the cipher folder {src}: choose another output folder"
        )
    work = partial(_stage, archive, key, real)
    with (
        writing_into(Path(out), PRIVATE),
        attempt_each(work, archive.ids(), total, "decrypting", workers) as outcomes,
    ):
        for outcome in outcomes:
            if outcome.state == DONE:
                outcome = attempt(partial(_finish, restoration, outcome), outcome.name)
            report.add(outcome)
    # A pull with no key brings only the sealed copy of a folder's labels.csv.
    has_labels = os.path.isfile(f"{src}/{SEALED_LABELS}") and os.access(src, os.W_OK)
    if has_labels and isinstance(key, OwnerKey) and report.done:
        try_sync_labels(src, key, report)
    report.settle_locked(key)
    if not report.done and report.ok:
        raise EvitError(f"{src} holds only training views: give the folder with the photos' cipher files")
    report.log()
    return report


def _check_file(archive: Archive, key: Key, image_id: str) -> Outcome:
    photo = decrypt_photo(archive, image_id, key)
    if photo.header.is_view:
        return Outcome(image_id, DONE, VIEWS_VERIFIED)
    if own := photo_of(image_id):
        raise EvitError(
            f"a photo among the training views, which decrypt skips: move it to {printable_name(own)}"
        )
    held = photo.record.digest, not photo.header.search_only, photo.record.mtime_ns
    return Outcome(image_id, DONE, VERIFIED if held[1] else SEARCH_ONLY, (canonical(photo.record.path), held))


def _digest(source: Source, file: str | Photo | Outcome) -> Outcome:
    if isinstance(file, str):
        return attempt(lambda name: _digest(source, source.read(name)), file)
    if isinstance(file, Outcome):
        is_left_out = file.state == SKIPPED and file.note.startswith(".") and file.note not in _ANNOTATIONS
        return file._replace(state=FAILED, note=_LEFT_IN_DATASET) if is_left_out else file
    return Outcome(file.name, DONE, "", (hashlib.sha256(file.data).digest(), file.mtime_ns))


def _compared(found: Outcome, held: list[tuple[bytes, bool, int]] | None) -> Outcome:
    digest, mtime_ns = found.value
    if held is None:
        cause = "missing: no sound cipher file holds it; run evit encrypt"
    elif any(equal := [is_whole for other, is_whole, _ in held if other == digest]):
        return Outcome(found.name, DONE, MATCHING)
    elif equal:
        cause = "not backed up: its cipher file is search-only; run evit encrypt without --search-only"
    else:
        cures = conflict_advice(is_stale=any(time > mtime_ns for _, _, time in held))
        cause = f"changed: it differs from its cipher file; {cures}"
    return Outcome(found.name, FAILED, cause)


def _compare(source: Source, stored: _Contents, report: Report, workers: Workers) -> None:
    unseen, dataset, source = set(stored), find_dataset(source), replace(source, all_files=True)
    if dataset:
        total = sum(dataset.counts.values())
        outcomes = (_digest(source, file) for file in dataset.files(Shard()))
    else:
        total = sum(1 for _ in source.files())
        outcomes = workers.map(
            partial(_digest, source), chain(source.plain_files_in_output(), source.walk()), max(total, 1)
        )
    with closing(outcomes):
        for outcome in progress(outcomes, total, "comparing"):
            unseen.discard(path := canonical(outcome.name))
            is_read = outcome.state == DONE
            report.add(_compared(outcome, stored.get(path)) if is_read else check_link(source, outcome))
    for path in sorted(unseen) if source.only is None else ():
        name = path.decode("utf-8", "surrogateescape")
        logger.warning("%s: missing from the source; only its cipher file is left", printable_name(name))
        report.add(Outcome(name, DONE, ONLY_STORED))
    warn_of_unused(source.exclusions, report.skipped)


def verify_tree(
    cipher: str | Path,
    key: Key,
    source: str | Path | None = None,
    workers: Workers | None = None,
    *,
    exclude: Iterable[str] = (),
    all_files: bool = False,
) -> Report:
    """Opens every cipher file in memory. With `source`, also fails each file whose original is not there.

    It writes nothing. Every problem is logged: see the report's `ok`.

    Args:
        exclude: Patterns of the source's files and folders to skip, as in `encrypt_tree`.
        all_files: Compare a dataset's files as they are, and not the pictures in them.
    """
    if source is None and (exclude or all_files):
        raise EvitError("--exclude and --all-files choose among the photos: give those with --source")
    archive, report, workers = Archive.open(cipher), Report(), workers or Workers()
    photos = None if source is None else Source.open(source, cipher, globs=exclude, all_files=all_files)
    total, work = archive.count(report), partial(_check_file, archive, key)
    stored: _Contents = {}
    with attempt_each(work, archive.ids(), total, "verifying", workers) as outcomes:
        for outcome in outcomes:
            report.add(outcome)
            if photos and outcome.value:
                stored.setdefault(outcome.value[0], []).append(outcome.value[1])
    if isinstance(key, OwnerKey) and report.done and archive.only is None and archive.holds(SEALED_LABELS):
        labels = attempt(work, SEALED_LABELS)
        if labels.state != DONE:
            report.add(labels)
    report.settle_locked(key)
    # Under a wrong key every photo would be called missing.
    if photos and (report.done or not report.locked):
        _compare(photos, stored, report, workers)
    report.log()
    return report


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
    total, work = archive.count(report), partial(_path_of, archive, key)
    with attempt_each(work, archive.ids(), total, "listing", workers) as outcomes:
        for outcome in outcomes:
            report.add(outcome)
            if outcome.state == DONE:
                paths[outcome.name] = outcome.value
    report.settle_locked(key)
    return dict(sorted(paths.items())), report


def _find_id(archive: Archive, key: OwnerKey, name: str) -> str | None:
    """The id that `name` is, or stands for, as it is written or else as label files are read."""
    if not name:
        raise EvitError("an id is empty: fill it in, or drop its row")
    ids = (image for path in (name, file_key(name)) for image in (path, opaque_id(key, path), kept_id(path)))
    return next(filter(archive.holds, ids), None)


def _find_ignoring_case(archive: Archive, key: OwnerKey, names: list[str]) -> list[str]:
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
    found = {name: _find_id(archive, key, name) for name in names}
    ids = [image_id for image_id in (*found.values(), archive.only) if image_id]
    if unknown := [name for name, image_id in found.items() if image_id is None]:
        ids += _find_ignoring_case(archive, key, unknown)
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
