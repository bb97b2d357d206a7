"""Writes decrypted photos inside a folder, and over nothing that differs unless asked."""

import hashlib
import os
import re
import unicodedata
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from evit_base.atomic import PRIVATE, publish, replace, stage, writing_into
from evit_base.guard import start_of
from evit_base.text import printable_name
from evit_base.workers import Workers
from evit_jax.cipher.codec import Decrypted, check_path
from evit_jax.cipher.keys import Key, OwnerKey
from evit_jax.cipher.report import DONE, FAILED, SKIPPED, VIEWS, Outcome, Report, attempt, progress
from evit_jax.cipher.stored import Archive, check_place, decrypt_file, opaque_id, try_sync_labels
from evit_jax.errors import EvitError
from evit_jax.jpeg import folder
from evit_jax.jpeg.header import is_cipher

DECRYPTED, ALREADY_THERE = "decrypted", "already there"
RENDITIONS = "decrypted to small renditions (search-only files hold no original)"
RENDITIONS_THERE = "already there as small renditions (search-only files hold no original)"


class Staged(NamedTuple):
    """A decrypted photo on its way to `path`. `partial` is None if it is there already."""

    path: str
    partial: str | None
    digest: bytes
    is_rendition: bool


def _holds(target: str, digest: bytes) -> bool:
    if not os.path.isfile(target):
        return False
    with open(target, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest() == digest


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
                replace(staged.partial, target)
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


def _displacement(archive: Archive, key: Key, image_id: str, photo: Decrypted) -> str:
    """What is wrong, if a photo lies under another's id besides its own, as when a server swaps two."""
    path = photo.record.path
    if isinstance(key, OwnerKey) and archive.only is None and archive.holds(opaque_id(key, path)):
        try:
            check_place(key, image_id, photo.record)
        except EvitError:
            return f"it holds {printable_name(path)}, so its own photo may be lost: restore it from a copy"
    return ""


def _stage(archive: Archive, key: Key, out: str, image_id: str) -> Outcome:
    if folder.photo_of(image_id) is None:
        photo = decrypt_file(archive.path(image_id), key)
        if not photo.header.is_view:
            return Outcome(
                image_id, DONE, _displacement(archive, key, image_id, photo), stage_photo(photo, out)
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
    work = partial(attempt, partial(_stage, archive, key, real))
    with (
        writing_into(Path(out), PRIVATE),
        closing((workers or Workers()).map(work, archive.ids(), total)) as outcomes,
    ):
        for outcome in progress(outcomes, total, "decrypting"):
            is_staged = outcome.state == DONE
            report.add(
                attempt(partial(_finish, restoration, outcome), outcome.name) if is_staged else outcome
            )
    # A pull with no key brings only the sealed copy of a folder's labels.csv.
    has_labels = os.path.isfile(f"{src}/{folder.SEALED_LABELS}") and os.access(src, os.W_OK)
    if has_labels and isinstance(key, OwnerKey) and report.done:
        try_sync_labels(src, key, report)
    report.settle_locked(key)
    if not report.done and report.ok:
        raise EvitError(f"{src} holds only training views: give the folder with the photos' cipher files")
    report.log()
    return report
