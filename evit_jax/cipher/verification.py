"""Checks every seal of a cipher folder, and compares it with the photos. It writes nothing."""

import hashlib
import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from evit_base.text import printable_name
from evit_base.workers import Workers
from evit_jax.cipher.batch import dataset_files
from evit_jax.cipher.datasets import find_dataset
from evit_jax.cipher.keys import Key, OwnerKey, canonical
from evit_jax.cipher.replacement import cures_of_a_clash
from evit_jax.cipher.report import DONE, FAILED, SKIPPED, Outcome, Report, attempt, progress
from evit_jax.cipher.sources import Photo, Source, check_link, warn_of_idle
from evit_jax.cipher.stored import Archive, check_place, decrypt_file
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import SEALED_LABELS, photo_of
from input_pipeline.shards import Shard

logger = logging.getLogger(__name__)

VERIFIED, VIEWS_VERIFIED = "verified", "training views verified"
SEARCH_ONLY = "verified but search-only (no original is stored)"
MATCHING, ONLY_STORED = "equal to the source", "no longer in the source"

# A dataset's members of these kinds describe its pictures. Any other may be an only copy of something.
_ANNOTATIONS = ("._*", ".DS_Store", ".cls", ".csv", ".json", ".md", ".txt", ".xml")
_LEFT_IN_DATASET = (
    "not backed up: it is no picture, and lies in a dataset's file; pass --all-files, or --exclude it"
)

#: By path, the digest in each cipher file, whether that file holds the original too, and the photo's time.
Held = dict[bytes, list[tuple[bytes, bool, int]]]


def _check_file(archive: Archive, key: Key, image_id: str) -> Outcome:
    photo = decrypt_file(archive.path(image_id), key)
    check_place(key, image_id, photo.record)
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
        return attempt(lambda name: _digest(source, source.take(name)), file)
    if isinstance(file, Outcome):
        is_left_out = file.state == SKIPPED and file.note.startswith(".") and file.note not in _ANNOTATIONS
        return file._replace(state=FAILED, note=_LEFT_IN_DATASET) if is_left_out else file
    return Outcome(file.name, DONE, "", (hashlib.sha256(file.data).digest(), file.mtime_ns))


def _judged(found: Outcome, held: list[tuple[bytes, bool, int]] | None) -> Outcome:
    digest, mtime_ns = found.value
    if held is None:
        cause = "missing: no sound cipher file holds it; run evit encrypt"
    elif any(equal := [is_whole for other, is_whole, _ in held if other == digest]):
        return Outcome(found.name, DONE, MATCHING)
    elif equal:
        cause = "not backed up: its cipher file is search-only; run evit encrypt without --search-only"
    else:
        cures = cures_of_a_clash(is_stale=any(time > mtime_ns for _, _, time in held))
        cause = f"changed: it differs from its cipher file; {cures}"
    return Outcome(found.name, FAILED, cause)


def _compare(source: Source, stored: Held, report: Report, workers: Workers) -> None:
    unseen, dataset, source = set(stored), find_dataset(source), replace(source, all_files=True)
    if dataset:
        total = sum(dataset.counts.values())
        outcomes = (_digest(source, file) for file in dataset_files(dataset, Shard()))
    else:
        total = sum(1 for _ in source.files())
        outcomes = workers.map(partial(_digest, source), chain(source.strays(), source.walk()), max(total, 1))
    with closing(outcomes):
        for outcome in progress(outcomes, total, "comparing"):
            unseen.discard(path := canonical(outcome.name))
            is_read = outcome.state == DONE
            report.add(_judged(outcome, stored.get(path)) if is_read else check_link(source, outcome))
    for path in sorted(unseen) if source.only is None else ():
        name = path.decode("utf-8", "surrogateescape")
        logger.warning("%s: missing from the source; only its cipher file is left", printable_name(name))
        report.add(Outcome(name, DONE, ONLY_STORED))
    warn_of_idle(source.exclusions, report.skipped)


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

    Every problem is logged: see the report's `ok`.

    Args:
        exclude: Patterns of the source's files and folders to skip, as in `encrypt_tree`.
        all_files: Compare a dataset's files as they are, and not the pictures in them.
    """
    if source is None and (exclude or all_files):
        raise EvitError("--exclude and --all-files choose among the photos: give those with --source")
    archive, report, workers = Archive.open(cipher), Report(), workers or Workers()
    photos = None if source is None else Source.open(source, cipher, globs=exclude, all_files=all_files)
    total, work = archive.count(report), partial(attempt, partial(_check_file, archive, key))
    stored: Held = {}
    with closing(workers.map(work, archive.ids(), total)) as outcomes:
        for outcome in progress(outcomes, total, "verifying"):
            report.add(outcome)
            if photos and outcome.value:
                stored.setdefault(outcome.value[0], []).append(outcome.value[1])
    if isinstance(key, OwnerKey) and report.done and archive.only is None and archive.holds(SEALED_LABELS):
        labels = work(SEALED_LABELS)
        if labels.state != DONE:
            report.add(labels)
    report.settle_locked(key)
    # Under a wrong key every photo would be called missing.
    if photos and (report.done or not report.locked):
        _compare(photos, stored, report, workers)
    report.log()
    return report
