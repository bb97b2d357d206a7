"""Decrypts whole trees."""

import os
from contextlib import closing
from functools import partial
from pathlib import Path

from evit_base.atomic import PRIVATE
from evit_base.staging import writing_into
from evit_base.workers import Workers
from evit_jax.cipher.keys import Key
from evit_jax.cipher.report import DONE, SKIPPED, VIEWS, Outcome, Report, attempt, progress
from evit_jax.cipher.restoration import Restoration, Staged, stage_photo
from evit_jax.cipher.stored import Archive, decrypt_file
from evit_jax.errors import EvitError
from evit_jax.jpeg import folder


def _stage(archive: Archive, key: Key, out: str, image_id: str) -> Outcome:
    if folder.photo_of(image_id) is None:
        photo = decrypt_file(archive.path(image_id), key)
        if not photo.header.is_view:
            return Outcome(image_id, DONE, "", stage_photo(photo, out))
    if archive.only is not None:
        raise EvitError("a training view, which holds no photo: decrypt the photo's own cipher file")
    return Outcome(image_id, SKIPPED, VIEWS)


def _finish(restoration: Restoration, staged: Staged, image_id: str) -> Outcome:
    return Outcome(image_id, DONE, restoration.finish(staged))


def decrypt_tree(
    src: str | Path, out: str | Path, key: Key, *, overwrite: bool = False, workers: Workers | None = None
) -> Report:
    """Restores the originals of a cipher file or tree, with their times, at their paths under `out`.

    Nothing is written until it verifies, and a different file is replaced only with `overwrite`.
    A bad file is logged and the rest are done: see the report's `ok`.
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
                attempt(partial(_finish, restoration, outcome.value), outcome.name) if is_staged else outcome
            )
    report.settle_locked(key)
    if not report.done and report.ok:
        raise EvitError(f"{src} holds only training views: give the folder with the photos' cipher files")
    report.log()
    return report
