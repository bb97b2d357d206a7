"""Encrypts whole trees."""

import logging
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from evit_base.atomic import replace_file
from evit_base.staging import writing_into
from evit_base.text import printable_name
from evit_base.workers import PROCESS_THRESHOLD, Workers
from evit_jax.cipher.datasets import Dataset, find_dataset, is_dataset_file
from evit_jax.cipher.decryption import decrypt_tree
from evit_jax.cipher.encryption import ALREADY_DONE, Encryption, Options
from evit_jax.cipher.exclusions import warn_of_idle
from evit_jax.cipher.keys import OwnerKey
from evit_jax.cipher.label_file import LabelRow, check_replaceable, write_label_file
from evit_jax.cipher.labelling import match_labels, own_rows, rows_of
from evit_jax.cipher.leaks import warn_of_leaks, warn_of_unsealed
from evit_jax.cipher.links import warn_of_link
from evit_jax.cipher.lockstep import in_lockstep
from evit_jax.cipher.losses import announce, name_loss
from evit_jax.cipher.pruning import check_prunable, prune_source
from evit_jax.cipher.report import DONE, Outcome, Report, counted, progress
from evit_jax.cipher.sightings import Sightings
from evit_jax.cipher.sources import Source
from evit_jax.cipher.stored import kept_id, sync_labels
from evit_jax.cipher.survey import names_to_do, survey, survey_dataset
from evit_jax.errors import EvitError
from evit_jax.jpeg import folder
from input_pipeline.shards import Shard

__all__ = ["Options", "Report", "Workers", "decrypt_tree", "encrypt_tree"]

logger = logging.getLogger(__name__)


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
    job: Encryption, dataset: Dataset | None, labels: str | Path | None, own_labels: bool
) -> Iterator[LabelRow] | None:
    """Whatever is wrong with the labels raises now. A dataset's own are read when they are written."""
    if labels is not None:
        return rows_of(match_labels(job, labels, dataset))
    if dataset is None or not own_labels:
        return None
    check_replaceable(job)
    return own_rows(dataset)


def _check_job(job: Encryption, src: str | Path, shard: Shard) -> None:
    source = job.source
    if source.only is None and Path(source.root).is_relative_to(os.path.realpath(job.out)):
        raise EvitError(
            f"the plain photos would lie inside the cipher folder {job.out}: choose another output folder"
        )
    if shard.count == 1 and next(source.walk(), None) is None:
        raise EvitError(f"{src} holds no files: give a photo, or a folder with photos in it")
    if source.all_files and job.options.search_only:
        raise EvitError("--search-only keeps no originals, and other files have nothing else: drop one flag")


def _tally(
    job: Encryption, outcomes: Generator[Outcome, None, None], total: int, report: Report
) -> tuple[Sightings, int]:
    """Logs what became of each file. Returns those that are stored, and how many went to the trash."""
    seen, losses, unkept, example = Sightings(), 0, 0, ""
    with closing(outcomes):
        for outcome in progress(outcomes, total, "encrypting"):
            report.add(outcome)
            if (stored := outcome.value) and stored.loss:
                losses += 1
                name_loss(outcome.name, stored.loss)
            if outcome.state != DONE:
                warn_of_link(job.source, outcome)
                continue
            seen.add(stored)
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


def _remarks(job: Encryption, dataset: Dataset | None, report: Report) -> Iterator[str]:
    if report.skipped:
        yield "skipped files are not encrypted and not backed up"
    if dataset is not None:
        yield "of a dataset, only the pictures are backed up"
    elif any(is_dataset_file(kind) for kind in report.skipped if kind.startswith(".")):
        yield "tar and Parquet files are read only when given alone, or in a folder with no photos"
    if job.options.search_only and report.done:
        yield "search-only files hold no originals"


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
    exclude: Iterable[str] = (),
    all_files: bool = False,
    prune: bool = False,
    yes: bool = False,
) -> Report:
    """Encrypts a photo, or those of a tree or a dataset, into the folder `out`. What is done is skipped.

    A bad file is logged and the rest are done: see the report's `ok`. EvitError is for mistakes that
    concern the whole run. A picture that cannot be decoded is sealed whole, and is no failure.

    Args:
        src: A photo or a folder of them; or a tar or Parquet file, a folder of those, or a TFDS dataset.
        labels: A CSV file, or the string "folders" to label each photo by the folder that it is in.
        shard: Do only this part. The shard that completes the set writes the labels.
        own_labels: Whether, with no `labels`, a dataset's own labels and splits are written.
        exclude: Patterns of files and folders to skip, besides thumbnail caches.
        all_files: Also seal what is no picture. A dataset's files are then sealed as they are.
        prune: Log the cipher files whose photos have left this source.
        yes: With `prune`, move them to the folder's trash.
    """
    out, shard, report, workers = Path(out), shard or Shard(), Report(), workers or Workers()
    source = Source.open(src, out, globs=exclude, all_files=all_files)
    job = Encryption(source, str(out), key, options or Options())
    _check_job(job, src, shard)
    dataset = find_dataset(source)
    # The others see a part of a source, or cannot tell one from another.
    is_recorded = source.only is None and shard.count == 1 and dataset is None
    if prune:
        check_prunable(job, is_recorded)
    elif yes:
        raise EvitError("--yes confirms --prune: give both, or neither")
    sync_labels(out, key)
    rows = _label_rows(job, dataset, labels, own_labels)
    work = partial(in_lockstep, job.steps)
    if dataset is None:
        found = survey(job, shard, rows is not None)
        outcomes = workers.map_runs(work, names_to_do(job, shard, found, report), found.files)
    else:
        found = survey_dataset(job, dataset, shard, rows is not None)
        # Members wait for the workers with their bytes, and a larger total would mean a longer queue.
        total = min(found.files + len(dataset.others), PROCESS_THRESHOLD)
        outcomes = workers.map_runs(work, dataset.photos(shard), total)
    warn_of_leaks(job)
    with writing_into(out):
        if shard.count > 1:
            _mark(out, shard, "")
        seen, losses = _tally(job, outcomes, found.files, report)
        if shard.count == 1 and not report.done and not report.failed:
            raise EvitError(f"{src} holds no photos, {report.summary()}: give a folder with photos in it")
        origin = seen.record(job) if is_recorded else None
        complete = (source.only is not None and shard.count == 1) or _finish_shard(out, shard, found.name)
        if rows is not None and complete and (report.done or shard.count > 1):
            write_label_file(job, rows, report.failed)
    if prune:
        # Only now, with the new files on disk, may those that they were moved from go.
        prune_source(job, origin, seen, report, yes=yes)
    sync_labels(out, key)
    warn_of_unsealed(job, whole=complete and report.ok and source.only is None)
    if shard.count == 1:
        warn_of_idle(source.exclusions, report.skipped)
    report.log("".join(f"; {remark}" for remark in _remarks(job, dataset, report)))
    if losses:
        announce(job.trash, losses)
    return report
