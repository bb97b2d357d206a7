"""Checks every seal of a cipher folder, and compares it with the photos. It writes nothing."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

from evit_base.text import printable_name
from evit_base.workers import Workers
from evit_jax.cipher.datasets import find_dataset
from evit_jax.cipher.exclusions import warn_of_idle
from evit_jax.cipher.keys import Key, canonical
from evit_jax.cipher.links import check_link
from evit_jax.cipher.losses import cures_of_a_clash
from evit_jax.cipher.report import DONE, FAILED, Outcome, Report, attempt, progress
from evit_jax.cipher.sources import Photo, Source
from evit_jax.cipher.stored import Archive, check_place, decrypt_file
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import photo_of

logger = logging.getLogger(__name__)

VERIFIED, VIEWS_VERIFIED = "verified", "training views verified"
SEARCH_ONLY = "verified but search-only (no original is stored)"
MATCHING, ONLY_STORED = "equal to the source", "no longer in the source"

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


def _digest(source: Source, file: tuple[str, bool]) -> Outcome:
    """A file that is stored is compared, picture or not."""
    name, is_stored = file
    return attempt(lambda _: _digest_of(source.take(name, wanted=is_stored)), name)


def _digest_of(found: Photo | Outcome) -> Outcome:
    if isinstance(found, Outcome):
        return found
    return Outcome(found.name, DONE, "", (hashlib.sha256(found.data).digest(), found.mtime_ns))


def _judged(found: Outcome, held: list[tuple[bytes, bool, int]] | None) -> Outcome:
    digest, mtime_ns = found.value
    if held is None:
        cause = "missing: no sound cipher file holds it; run evit encrypt"
    elif any(equal := [is_whole for other, is_whole, _ in held if other == digest]):
        return Outcome(found.name, DONE, MATCHING)
    elif equal:
        cause = "not backed up: its cipher file is search-only; run evit encrypt without --search-only"
    else:
        cures = cures_of_a_clash(stored_is_newer=any(time > mtime_ns for _, _, time in held))
        cause = f"changed: it differs from its cipher file; {cures}"
    return Outcome(found.name, FAILED, cause)


def _compare(source: Source, stored: Held, report: Report, workers: Workers) -> None:
    unseen = set(stored)

    def files() -> Iterator[tuple[str, bool]]:
        for entry in chain(source.strays(), source.walk()):
            if isinstance(entry, Outcome):
                unseen.discard(canonical(entry.name))
                report.add(check_link(source, entry))
            else:
                yield entry, canonical(entry) in stored

    if dataset := find_dataset(source):
        total, outcomes = sum(dataset.counts.values()), (_digest_of(found) for found in dataset.photos())
    else:
        total = sum(1 for _ in source.files())
        outcomes = workers.map(partial(_digest, source), files(), total)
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
    """Opens every cipher file in memory. With `source`, also fails each photo whose original is not there.

    Every problem is logged: see the report's `ok`.

    Args:
        exclude: Patterns of the source's files and folders to skip, as in `encrypt_tree`.
        all_files: Also fail for files that are no pictures. Those that are stored are always compared.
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
    report.settle_locked(key)
    # Under a wrong key every photo would be called missing.
    if photos and (report.done or not report.locked):
        _compare(photos, stored, report, workers)
    report.log(
        "; skipped files were not compared, and may not be backed up" if photos and report.skipped else ""
    )
    return report
