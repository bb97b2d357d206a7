"""Encrypts whole trees and datasets, alone or as one of several shards, and prunes what has left them."""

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

from evit_base.errors import EvitError, printable_name
from evit_base.outputs import check_writable, replace_file, writing_into
from evit_base.versions import Trash
from evit_base.workers import PROCESS_THRESHOLD, Workers
from evit_jax.cipher.codec import Record
from evit_jax.cipher.datasets import Dataset, find_dataset, is_dataset_file
from evit_jax.cipher.decryption import decrypt_tree
from evit_jax.cipher.encryption import ALREADY_DONE, STALE_CURE, Encryption, Options, WritePlan
from evit_jax.cipher.keys import OwnerKey, canonical
from evit_jax.cipher.label_file import LabelRow, check_replaceable, trash_rows, write_label_file
from evit_jax.cipher.labelling import match_labels, own_rows, rows_of
from evit_jax.cipher.report import DONE, FAILED, Outcome, Report, attempt, counted, progress
from evit_jax.cipher.sources import Source, check_link, is_cipher_folder, warn_of_unused
from evit_jax.cipher.stored import (
    Archive,
    Origin,
    SeenFiles,
    erase_keyless_copies,
    headers_in,
    kept_id,
    read_origins,
    read_record,
    short_digest,
    try_sync_labels,
    write_origin,
)
from evit_jax.jpeg.folder import (
    LABELS,
    SEALED_LABELS,
    deletion_mark,
    photo_of,
    shard_jobs,
    shard_marker,
    short_id,
)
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

PRUNED = "moved to the trash"

_GONE = "gone"
_UNRECORDED = "of no recorded source"
_FOREIGN = "of other sources, or of other cards at this path"
_EXCLUDED = "excluded or skipped"
_WHOLE = "with originals, which --search-only never prunes"


class _Listing(NamedTuple):
    """What one shard needs to know of the whole source.

    Attributes:
        files: How many files fall to the shard.
        collisions: The hashes of the ids that several files would get.
        name: Equal for shards that were given the same photos' names, key and options.
    """

    files: int
    collisions: frozenset[int]
    name: str


def _id_hash(job: Encryption, name: str) -> int:
    """Eight bytes stand for an id, so that a million names fit in a few megabytes."""
    return hash(job.id_of(name) if job.options.keep_names else canonical(name))


def _in_shard(shard: Shard, name: str) -> bool:
    return shard.count == 1 or shard.holds(kept_id(name))


def _list_source(job: Encryption, shard: Shard, labelled: bool) -> _Listing:
    hashes, files, listing = array("q"), 0, 0
    for name in job.source.files():
        hashes.append(_id_hash(job, name))
        files += _in_shard(shard, name)
        if shard.count > 1 and is_named_as_picture(name):
            listing ^= int.from_bytes(hashlib.sha256(canonical(name)).digest())
    ordered = np.frombuffer(hashes, np.int64)
    ordered.sort()
    collisions = frozenset(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
    return _Listing(files, collisions, _job_name(job, listing.to_bytes(32), labelled))


def _list_dataset(job: Encryption, dataset: Dataset, shard: Shard, labelled: bool) -> _Listing:
    """A dataset's reader keeps its names apart, so none collide."""
    name = _job_name(job, canonical(repr(dataset.counts)), labelled)
    return _Listing(len(dataset.positions(shard)), frozenset(), name)


def _job_name(job: Encryption, listing: bytes, labelled: bool) -> str:
    options = job.options
    kinds = job.settings, options.keep_names, options.search_only, options.views, labelled
    return job.key.hash("shards", listing, repr(kinds).encode())[:16].hex()


def _names_to_do(job: Encryption, shard: Shard, found: _Listing, report: Report) -> Iterator[str]:
    """The shard's files. What is no file, or collides with another, goes straight to `report`."""
    for entry in chain(job.source.plain_files_in_output(), job.source.walk()):
        if not _in_shard(shard, entry if isinstance(entry, str) else entry.name):
            continue
        if isinstance(entry, Outcome):
            report.add(check_link(job.source, entry))
        elif _id_hash(job, entry) in found.collisions:
            cause = f"its name collides with another's, as both would be {job.id_of(entry)!r}: rename one"
            report.add(Outcome(entry, FAILED, cause))
        else:
            yield entry


def _mark_shard(out: Path, shard: Shard, job_name: str) -> None:
    replace_file(shard_marker(out, shard.index, shard.count), job_name.encode())


def _finish_shard(out: Path, shard: Shard, job_name: str) -> bool:
    """Records that this shard is done, and returns whether all of its set are."""
    if shard.count > 1:
        _mark_shard(out, shard, job_name)
    sets = shard_jobs(out)
    if shard.count > 1 and list(sets.pop(shard.count).values()) != [job_name] * shard.count:
        return False
    # A complete run has done whatever an abandoned set of another size left undone.
    for count, jobs in sets.items():
        for index in jobs:
            shard_marker(out, index, count).unlink(missing_ok=True)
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


def _log_replacement(name: str, write: WritePlan) -> None:
    line = f"{printable_name(name)}: replaced a cipher file that {write.loss}, which is now in the trash"
    if write.is_stale:
        cure = f"if that undid an edit, decrypt it from the trash; after a pull, {STALE_CURE}"
        logger.warning("warning: %s; the source's file is the older: %s", line, cure)
    else:
        logger.info("%s", line)


def _log_outcomes(
    job: Encryption, outcomes: Generator[Outcome, None, None], total: int, report: Report
) -> tuple[SeenFiles, int]:
    """Logs what became of each file. Returns those that are stored, and how many went to the trash."""
    seen, losses, renamed, example = SeenFiles(), 0, 0, ""
    with closing(outcomes):
        for outcome in progress(outcomes, total, "encrypting"):
            report.add(check_link(job.source, outcome))
            if (stored := outcome.value) and stored.write and stored.write.loss:
                losses += 1
                _log_replacement(outcome.name, stored.write)
            if outcome.state != DONE:
                continue
            seen.add(stored.id, stored.digest, stored.stamp, stored.is_picture)
            if cause := stored.unsearchable:
                name = printable_name(outcome.name)
                logger.warning("warning: %s is backed up whole, but not searchable: %s", name, cause)
            if job.options.keep_names and outcome.note != ALREADY_DONE and stored.id != kept_id(outcome.name):
                renamed, example = renamed + 1, example or printable_name(outcome.name)
    if renamed:
        cause = "its name is reserved, too long or unfit for an id; evit decrypt restores it all the same"
        logger.warning(
            "warning: an opaque id for %s, such as %s: %s", counted(renamed, "file"), example, cause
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
    if labelled and (path := Path(job.out, LABELS)).is_file():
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


def _prepare(
    source: Source, src: str | Path, out: Path, key: OwnerKey, options: Options, shard: Shard
) -> tuple[Dataset | None, Encryption]:
    """Checks the source and the cipher folder, and writes nothing."""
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
    dataset = find_dataset(source)
    return dataset, Encryption(replace(source, all_files=not options.search_only), str(out), key, options)


def _has_origin(job: Encryption, dataset: Dataset | None, shard: Shard) -> bool:
    """Whether a run records its source. The others see a part of one, or cannot tell one from another."""
    return job.source.only is None and shard.count == 1 and dataset is None


def _check_pruning(job: Encryption, has_origin: bool, prune: bool, yes: bool) -> None:
    """Raises, before any work, if the run could not be trusted to prune."""
    if yes and not prune:
        raise EvitError("--yes confirms --prune: give both, or neither")
    if prune and not has_origin:
        raise EvitError(
            "--prune must see a whole folder of photos, and a shard, a single file or a dataset is not one: "
            "run it on the folder with no --shard, or encrypt into a new cipher folder"
        )
    if prune:
        check_replaceable(job)
        read_origins(job.out, job.key, strict=True)


def _entries(origin: Origin) -> list[tuple[int, int]]:
    return origin.entries[["id", "content"]].tolist()


class _PruneRule:
    """Says of each cipher file that a run did not meet whether it goes, or why it stays."""

    def __init__(self, job: Encryption, own: Origin, report: Report) -> None:
        self._job = job
        self._own = dict(_entries(own))
        self._others: dict[int, list[int]] = {}
        for origin in read_origins(job.out, job.key, strict=True):
            for short, content in _entries(origin) if origin[:2] != own[:2] else ():
                self._others.setdefault(short, []).append(content)
        self._present = {hash(canonical(name)) for name in _source_names(job.source, report)}

    def __call__(self, image_id: str) -> Outcome:
        if (short := short_id(image_id)) not in self._own:
            return Outcome(image_id, DONE, _FOREIGN if short in self._others else _UNRECORDED)
        header, record = read_record(Path(self._job.out, image_id), self._job.key)
        return Outcome(image_id, DONE, self._reason(short, record, header.search_only), record.path)

    def _reason(self, short: int, record: Record, search_only: bool) -> str:
        job, content = self._job, self._own[short]
        # A folder above may now be a link, or a broken one, as to a disk that is not mounted.
        paths = accumulate(record.path.split("/"), "{}/{}".format)
        if job.source.skip_reason(record.path) or any(hash(canonical(p)) in self._present for p in paths):
            return _EXCLUDED
        if content != short_digest(record.digest) or content in self._others.get(short, ()):
            return _FOREIGN
        # A file that was only moved would be left with no backup.
        return _WHOLE if job.options.search_only and not search_only else _GONE


def _source_names(source: Source, report: Report) -> Iterator[str]:
    for entry in source.walk():
        if isinstance(entry, Outcome) and entry.state == FAILED:
            report.add(entry)
        yield entry if isinstance(entry, str) else entry.name


def _unseen_files(job: Encryption, own: Origin, seen: SeenFiles, report: Report) -> dict[str, list[Outcome]]:
    """The cipher files that the run did not meet, by the reason why each goes or stays."""
    archive, met = Archive(Path(job.out)), set(seen.entries["id"].tolist())
    archive.count(report)
    rule, by_reason = _PruneRule(job, own, report), dict[str, list[Outcome]]()
    for image_id in archive.ids():
        if photo_of(image_id) is None and short_id(image_id) not in met:
            outcome = attempt(rule, image_id)
            if outcome.state == DONE:
                by_reason.setdefault(outcome.note, []).append(outcome)
            else:
                report.add(outcome)
    return by_reason


def _move_to_trash(job: Encryption, ids: list[str]) -> None:
    """A photo's own file goes last, so that a run which is killed leaves nothing that the next overlooks."""
    for folder in {Path(job.out, image_id).parent for image_id in ids}:
        check_writable(folder)
    trash = Trash(job.out)
    trash_rows(job, set(ids), trash)
    for image_id in ids:
        for view in list(job.views_of(image_id)):
            trash.put(view)
        (mark := deletion_mark(job.out, image_id)).parent.mkdir(exist_ok=True)
        mark.touch()
        trash.put(image_id)
        job.unrendered.discard(image_id)


def _prune(job: Encryption, own: Origin | None, seen: SeenFiles, report: Report, *, yes: bool) -> None:
    """Lists the cipher files whose photos have left the source and, with `yes`, moves them to the trash.

    Args:
        own: The source's record, which already holds what this run has `seen`.
    """
    by_reason = _unseen_files(job, own, seen, report) if own and report.ok else {}
    if own is None or not report.ok:
        logger.warning("nothing is pruned after a failure: put it right, or --exclude it, and run again")
        return
    gone = sorted(by_reason.pop(_GONE, []), key=lambda outcome: outcome.value)
    # A file that another source has too is left to that source alone.
    forgotten = {short_id(outcome.name) for outcome in gone + by_reason.get(_FOREIGN, []) if outcome.value}
    if yes and forgotten:
        with writing_into(Path(job.out)):
            _move_to_trash(job, [outcome.name for outcome in gone])
            entries = own.entries[[short not in forgotten for short in own.entries["id"].tolist()]]
            write_origin(job.out, job.key, own._replace(entries=entries))
    for outcome in gone:
        result = PRUNED if yes else "would go to the trash"
        logger.warning(
            "%s: gone from the source; %s %s", *map(printable_name, (outcome.value, outcome.name)), result
        )
    if by_reason:
        left = "; ".join(f"{counted(len(files), 'file')} {why}" for why, files in sorted(by_reason.items()))
        logger.warning("--prune leaves %s", left)
    if not gone:
        logger.info("nothing to prune")
    elif yes:
        report.done[PRUNED] = len(gone)
    else:
        logger.warning("%s would go to the trash: run again with --yes", counted(len(gone), "file"))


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
    source, shard = Source.open(src, out, globs=exclude, all_files=all_files), Shard(0, shards)
    dataset, job = _prepare(source, src, Path(out), key, options, shard)
    _check_pruning(job, _has_origin(job, dataset, shard), prune, yes)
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
    options, source = options or Options(), Source.open(src, out, globs=exclude, all_files=all_files)
    dataset, job = _prepare(source, src, out, key, options, shard)
    _check_pruning(job, has_origin := _has_origin(job, dataset, shard), prune, yes)
    if (out / SEALED_LABELS).exists():
        try_sync_labels(out, key, report)
    rows = _label_rows(job, dataset, labels, own_labels, meanings, shard)
    if dataset is None:
        found = _list_source(job, shard, rows is not None)
        outcomes = workers.map_runs(job, _names_to_do(job, shard, found, report), found.files)
    else:
        found = _list_dataset(job, dataset, shard, rows is not None)
        # Members wait for the workers with their bytes, and a larger total would mean a longer queue.
        total = min(found.files + len(dataset.others), PROCESS_THRESHOLD)
        outcomes = workers.map_runs(job, dataset.files(shard), total)
    is_new = next(headers_in(out), None) is None
    with writing_into(out):
        if shard.count > 1:
            _mark_shard(out, shard, "")
        seen, losses = _log_outcomes(job, outcomes, found.files, report)
        if shard.count == 1 and not report.done and not report.failed:
            raise EvitError(f"{src} holds no photos, {report.summary()}: give a folder with photos in it")
        origin = seen.record(job.out, key, source.root) if has_origin else None
        complete = (source.only is not None and shard.count == 1) or _finish_shard(out, shard, found.name)
        if rows is not None and complete and (report.done or shard.count > 1):
            write_label_file(job, rows, report.failed, meanings)
    if prune:
        # Only now, with the new files on disk, may those that they were moved from go.
        _prune(job, origin, seen, report, yes=yes)
    try_sync_labels(out, key, report)
    if is_new and options.scheme is None and job.settings.is_sealed and report.done:
        logger.info(_SEALED_BY_DEFAULT, out)
    if report.done:
        trashed = erase_keyless_copies(job.trash, key) if job.settings.is_sealed else 0
        is_whole = complete and report.ok and source.only is None
        _warn_of_leaks(job, trashed, labelled=rows is not None, whole=is_whole)
    if shard.count == 1:
        warn_of_unused(source.exclusions, report.skipped)
    _log_summary(job, dataset, report, losses)
    return report
