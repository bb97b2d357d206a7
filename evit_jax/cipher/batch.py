"""Encrypts whole trees and datasets, alone or as one of several shards."""

import hashlib
import logging
import os
from array import array
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evit_base.atomic import replace_file, writing_into
from evit_base.text import printable_name
from evit_base.workers import PROCESS_THRESHOLD, Workers
from evit_jax.cipher.datasets import Dataset, find_dataset, is_dataset_file
from evit_jax.cipher.decryption import decrypt_tree
from evit_jax.cipher.encryption import ALREADY_DONE, Encryption
from evit_jax.cipher.keys import OwnerKey, canonical
from evit_jax.cipher.label_file import LabelRow, check_replaceable, write_label_file
from evit_jax.cipher.labelling import match_labels, own_rows, rows_of
from evit_jax.cipher.options import Options
from evit_jax.cipher.origins import SeenFiles
from evit_jax.cipher.pruning import check_prunable, prune_source
from evit_jax.cipher.replacement import STALE_CURE, Write
from evit_jax.cipher.report import DONE, FAILED, SKIPPED, Outcome, Report, counted, progress
from evit_jax.cipher.sources import Photo, Source, check_link, is_cipher_folder, warn_of_idle
from evit_jax.cipher.stored import erase_keyless_twins, headers_in, kept_id, try_sync_labels
from evit_jax.errors import EvitError
from evit_jax.jpeg import folder
from evit_jax.jpeg.formats import is_named_as_picture
from evit_jax.jpeg.header import SEALED
from input_pipeline.labels import UNSAID, Meanings
from input_pipeline.shards import Shard

logger = logging.getLogger(__name__)

__all__ = ["Options", "Report", "Workers", "decrypt_tree", "encrypt_tree"]

_SEALED_BY_DEFAULT = (
    "%s is new, so it is sealed; for keyless files, which a server can search and train on, "
    "encrypt into another folder with --scheme shuffled"
)
# What TFDS writes beside its records is a part of the dataset.
_DESCRIPTIONS = ("features.json", ".labels.txt")


class _Survey(NamedTuple):
    """What one shard needs to know of the whole source.

    Attributes:
        files: How many files fall to the shard.
        collisions: The hashes of the ids that several files would get.
        name: Equal for shards that were given the same photos' names, key and options.
    """

    files: int
    collisions: frozenset[int]
    name: str


def _identity(job: Encryption, name: str) -> int:
    """Eight bytes stand for an id, so that a million names fit in a few megabytes."""
    return hash(job.id_of(name) if job.options.keep_names else canonical(name))


def _holds(shard: Shard, name: str) -> bool:
    return shard.count == 1 or shard.holds(kept_id(name))


def _survey(job: Encryption, shard: Shard, labelled: bool) -> _Survey:
    identities, files, listing = array("q"), 0, 0
    for name in job.source.files():
        identities.append(_identity(job, name))
        files += _holds(shard, name)
        if shard.count > 1 and is_named_as_picture(name):
            listing ^= int.from_bytes(hashlib.sha256(canonical(name)).digest())
    ordered = np.frombuffer(identities, np.int64)
    ordered.sort()
    collisions = frozenset(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
    return _Survey(files, collisions, _job_name(job, listing.to_bytes(32), labelled))


def _survey_dataset(job: Encryption, dataset: Dataset, shard: Shard, labelled: bool) -> _Survey:
    """A dataset's reader keeps its names apart, so none collide."""
    files = len(shard.take(range(sum(dataset.counts.values()) + len(dataset.counts))))
    return _Survey(files, frozenset(), _job_name(job, canonical(repr(dataset.counts)), labelled))


def _job_name(job: Encryption, listing: bytes, labelled: bool) -> str:
    options = job.options
    kinds = job.settings, options.keep_names, options.search_only, options.views, labelled
    return job.key.hash("shards", listing, repr(kinds).encode())[:16].hex()


def _names_to_do(job: Encryption, shard: Shard, found: _Survey, report: Report) -> Iterator[str]:
    """The shard's files. What is no file, or collides with another, goes straight to `report`."""
    for entry in chain(job.source.strays(), job.source.walk()):
        if not _holds(shard, entry if isinstance(entry, str) else entry.name):
            continue
        if isinstance(entry, Outcome):
            report.add(check_link(job.source, entry))
        elif _identity(job, entry) in found.collisions:
            cause = (
                f"its name collides with another file's, as both would be {job.id_of(entry)!r}: rename one"
            )
            report.add(Outcome(entry, FAILED, cause))
        else:
            yield entry


def _mark(out: Path, shard: Shard, job_name: str) -> None:
    replace_file(folder.shard_marker(out, shard.index, shard.count), job_name.encode())


def _finish_shard(out: Path, shard: Shard, job_name: str) -> bool:
    """Records that this shard is done, and returns whether all of its set are."""
    if shard.count > 1:
        _mark(out, shard, job_name)
    sets = folder.shard_jobs(out)
    if shard.count > 1 and list(sets.pop(shard.count).values()) != [job_name] * shard.count:
        return False
    # A complete run has done whatever an abandoned set of another size left undone.
    for count, jobs in sets.items():
        for index in jobs:
            folder.shard_marker(out, index, count).unlink(missing_ok=True)
    return True


def _label_rows(
    job: Encryption,
    dataset: Dataset | None,
    labels: str | Path | None,
    own_labels: bool,
    meanings: Meanings,
    shard: Shard,
) -> Iterator[LabelRow] | None:
    """Whatever is wrong with the labels raises now. Of a dataset's own, the first shard sees to that."""
    if labels is None and (dataset is None or not own_labels):
        return None
    check_replaceable(job)
    if labels is not None:
        return rows_of(match_labels(job.source, labels, meanings, dataset))
    return own_rows(dataset, meanings, check_now=shard.index == 0) if dataset else None


def _check_source(source: Source, src: str | Path, out: Path, options: Options, shard: Shard) -> None:
    if source.only is None and Path(source.root).is_relative_to(os.path.realpath(out)):
        raise EvitError(
            f"the plain photos would lie inside the cipher folder {out}: choose another output folder"
        )
    if source.only is None and is_cipher_folder(source.root):
        raise EvitError(
            f"{src} is a cipher folder already: give the photos, or use evit rekey to change its key"
        )
    if shard.count == 1 and next(source.walk(), None) is None:
        raise EvitError(f"{src} holds no files: give a photo, or a folder with photos in it")
    if source.all_files and options.search_only:
        raise EvitError("--search-only keeps no originals, and other files have nothing else: drop one flag")


def dataset_files(dataset: Dataset, shard: Shard) -> Iterator[str | Photo | Outcome]:
    """A shard's part of a dataset's members, and the paths of the files that are to be taken as they are.

    Those are the files that lie beside the dataset's own and, without shards, any that held no picture.
    """
    source = dataset.source
    loose = {name for name in source.files() if not name.endswith(_DESCRIPTIONS)} - dataset.readers.keys()
    # The skipped members of each file that has given no picture yet.
    is_whole = shard.count == 1 and source.only is None
    held: dict[str, list[Outcome]] = {name: [] for name in dataset.readers if is_whole}
    for file in dataset.photos(shard):
        inside = next(filter(held.__contains__, accumulate(file.name.split("/"), "{}/{}".format)), "")
        if not (isinstance(file, Outcome) and file.state == SKIPPED and not source.passes_over(file.name)):
            yield from held.pop(inside, ())
            yield file
        elif inside:
            held[inside].append(file)
        else:
            yield file.name if file.name in loose else file
    yield from held


def _name_loss(name: str, write: Write) -> None:
    line = f"{printable_name(name)}: replaced a cipher file that {write.loss}, which is now in the trash"
    if write.is_stale:
        cure = f"if that undid an edit, decrypt it from the trash; after a pull, {STALE_CURE}"
        logger.warning("warning: %s; the source's file is the older: %s", line, cure)
    else:
        logger.info("%s", line)


def _tally(
    job: Encryption, outcomes: Generator[Outcome, None, None], total: int, report: Report
) -> tuple[SeenFiles, int]:
    """Logs what became of each file. Returns those that are stored, and how many went to the trash."""
    seen, losses, unkept, example = SeenFiles(), 0, 0, ""
    with closing(outcomes):
        for outcome in progress(outcomes, total, "encrypting"):
            report.add(check_link(job.source, outcome))
            if (stored := outcome.value) and stored.write and stored.write.loss:
                losses += 1
                _name_loss(outcome.name, stored.write)
            if outcome.state != DONE:
                continue
            seen.add(stored.id, stored.digest, stored.stamp, stored.is_picture)
            if cause := stored.unsearchable:
                name = printable_name(outcome.name)
                logger.warning("warning: %s is backed up whole, but not searchable: %s", name, cause)
            if job.options.keep_names and outcome.note != ALREADY_DONE and stored.id != kept_id(outcome.name):
                unkept, example = unkept + 1, example or printable_name(outcome.name)
    if unkept:
        cause = "its name is reserved, too long or unfit for an id; evit decrypt restores it all the same"
        logger.warning(
            "warning: an opaque id for %s, such as %s: %s", counted(unkept, "file"), example, cause
        )
    return seen, losses


def _warn_of_leaks(job: Encryption, trashed: int, *, labelled: bool, whole: bool) -> None:
    """Of what a folder shows beyond what its scheme may suggest.

    Args:
        trashed: How many keyless files its trash holds.
        whole: A whole source is done.
    """
    if job.settings.scheme == "paper":
        logger.warning("warning: the paper scheme shows anyone each photo's outlines; use it only to compare")
    if job.settings.scheme != SEALED:
        return
    if job.options.keep_names:
        logger.warning("warning: --keep-names shows the server each photo's name and folder, sealed or not")
    if labelled and (path := Path(job.out, folder.LABELS)).is_file():
        logger.warning(
            "warning: --labels, or a dataset's own, tell whoever gets %s which photos are of one kind, "
            "and their splits: evit push sends only a sealed copy, and so should you",
            path,
        )
    if trashed:
        logger.warning(
            "warning: the trash leaks what is pictured in %s until you run evit trash %s --empty --yes",
            *(counted(trashed, "keyless file"), job.out),
        )
    if whole and (left := [image_id for image_id, header in headers_in(job.out) if not header.is_sealed]):
        logger.warning(
            "warning: %s counts as sealed, but also holds %s, such as %s, from which a server can tell what "
            "is pictured: --scheme sealed --overwrite seals those whose photos are in the source, and "
            "--scheme shuffled goes on without sealing",
            *(job.out, counted(len(left), "keyless file"), printable_name(min(left))),
        )


def _log_summary(job: Encryption, dataset: Dataset | None, report: Report, losses: int) -> None:
    remarks = {
        "skipped files are not encrypted and not backed up": report.skipped,
        "of a dataset's own files only the pictures are backed up, unless you pass --all-files": dataset,
        "tar and Parquet files are read only when given alone, or in a folder with no photos": not dataset
        and any(is_dataset_file(kind) for kind in report.skipped if kind.startswith(".")),
        "search-only files hold no originals": job.options.search_only and report.done,
    }
    report.log("".join(f"; {remark}" for remark, applies in remarks.items() if applies))
    if losses:
        logger.info(
            "%s went to the trash: evit decrypt %s OUT gets photos back, "
            "and evit trash %s --empty --yes deletes them for good",
            counted(losses, "replaced file"),
            *(printable_name(str(path)) for path in (job.trash.batch, job.trash.folder)),
        )


def _opened(
    src: str | Path,
    out: Path,
    key: OwnerKey,
    options: Options,
    shard: Shard,
    exclude: Iterable[str],
    all_files: bool,
    prune: bool,
    yes: bool,
) -> tuple[Source, Dataset | None, Encryption, bool]:
    """A run's source, dataset and fixed parts, and whether its origin is recorded. It writes nothing."""
    source = Source.open(src, out, globs=exclude, all_files=all_files)
    _check_source(source, src, out, options, shard)
    dataset = find_dataset(source)
    job = Encryption(replace(source, all_files=not options.search_only), str(out), key, options)
    # The others see a part of a source, or cannot tell one from another.
    is_recorded = source.only is None and shard.count == 1 and dataset is None
    if prune:
        check_prunable(job, is_recorded)
    elif yes:
        raise EvitError("--yes confirms --prune: give both, or neither")
    return source, dataset, job, is_recorded


def check_tree(
    src: str | Path,
    out: str | Path,
    key: OwnerKey,
    options: Options,
    *,
    shards: int,
    labels: str | Path | None,
    own_labels: bool,
    meanings: Meanings,
    exclude: Iterable[str],
    all_files: bool,
    prune: bool,
    yes: bool,
) -> tuple[int, bool]:
    """Raises what every shard of `encrypt_tree` would. Returns the files' count, and if they are sealed."""
    _, dataset, job, _ = _opened(
        src, Path(out), key, options, Shard(0, shards), exclude, all_files, prune, yes
    )
    _label_rows(job, dataset, labels, own_labels, meanings, Shard())
    if not (files := sum(1 for _ in job.source.files())):
        raise EvitError(f"{src} holds no files: give a photo, or a folder with photos in it")
    return files, job.settings.is_sealed


def encrypt_tree(
    src: str | Path,
    out: str | Path,
    key: OwnerKey,
    options: Options | None = None,
    *,
    labels: str | Path | None = None,
    shard: Shard | None = None,
    workers: Workers | None = None,
    own_labels: bool = True,
    meanings: Meanings = UNSAID,
    exclude: Iterable[str] = (),
    all_files: bool = False,
    prune: bool = False,
    yes: bool = False,
) -> Report:
    """Encrypts a file, every file of a tree, or a dataset's photos into the folder `out`.

    A new folder is sealed unless `options` asks for keyless files, and what is done is skipped. A bad file
    is logged and the rest are done: see the report's `ok`. EvitError is for mistakes that concern the whole
    run. A file that has no picture to decode is sealed under any scheme, and is no failure.

    Args:
        src: A photo or a folder of them; or a tar or Parquet file, a folder of those, or a TFDS dataset.
        labels: A CSV file, or the string "folders" to label each photo by the folder that it is in.
        shard: Do only this part. The shard that completes the set writes the labels.
        own_labels: Whether, with no `labels`, a dataset's own labels and splits are written.
        meanings: What the labels and split words mean, where they can be read in two ways.
        exclude: Patterns of files and folders to skip, besides thumbnail caches.
        all_files: Seal a dataset's files as they are, and not the pictures in them.
        prune: Log the cipher files whose photos have left this source.
        yes: With `prune`, move them to the folder's trash.
    """
    out, shard, report, workers = Path(out), shard or Shard(), Report(), workers or Workers()
    options = options or Options()
    source, dataset, job, is_recorded = _opened(src, out, key, options, shard, exclude, all_files, prune, yes)
    if (out / folder.SEALED_LABELS).exists():
        try_sync_labels(out, key, report)
    rows = _label_rows(job, dataset, labels, own_labels, meanings, shard)
    if dataset is None:
        found = _survey(job, shard, rows is not None)
        outcomes = workers.map_runs(job, _names_to_do(job, shard, found, report), found.files)
    else:
        found = _survey_dataset(job, dataset, shard, rows is not None)
        # Members wait for the workers with their bytes, and a larger total would mean a longer queue.
        total = min(found.files + len(dataset.others), PROCESS_THRESHOLD)
        outcomes = workers.map_runs(job, dataset_files(dataset, shard), total)
    is_new = next(headers_in(out), None) is None
    with writing_into(out):
        if shard.count > 1:
            _mark(out, shard, "")
        seen, losses = _tally(job, outcomes, found.files, report)
        if shard.count == 1 and not report.done and not report.failed:
            raise EvitError(f"{src} holds no photos, {report.summary()}: give a folder with photos in it")
        origin = seen.record(job.out, key, source.root) if is_recorded else None
        complete = (source.only is not None and shard.count == 1) or _finish_shard(out, shard, found.name)
        if rows is not None and complete and (report.done or shard.count > 1):
            write_label_file(job, rows, report.failed, meanings)
    if prune:
        # Only now, with the new files on disk, may those that they were moved from go.
        prune_source(job, origin, seen, report, yes=yes)
    try_sync_labels(out, key, report)
    if is_new and options.scheme is None and job.settings.is_sealed and report.done:
        logger.info(_SEALED_BY_DEFAULT, out)
    if report.done:
        trashed = erase_keyless_twins(job.trash, key) if job.settings.is_sealed else 0
        is_whole = complete and report.ok and source.only is None
        _warn_of_leaks(job, trashed, labelled=rows is not None, whole=is_whole)
    if shard.count == 1:
        warn_of_idle(source.exclusions, report.skipped)
    _log_summary(job, dataset, report, losses)
    return report
