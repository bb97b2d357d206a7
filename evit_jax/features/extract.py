"""Cipher files to a feature store. No key is needed."""

import bisect
import logging
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from evit_base.errors import EvitError, printable_name
from evit_base.locations import Location, is_remote
from evit_base.workers import process_pool, run_task, usable_cores
from evit_jax.features.source import (
    Batch,
    Failure,
    list_files,
    log_sealed,
    read_groups,
    refuse_mixed,
    unreadable,
)
from evit_jax.jpeg.folder import CipherFiles, label_file, photo_of
from evit_jax.jpeg.header import SealedError
from input_pipeline import tfds_store
from input_pipeline.labels import NO_COLUMN, LabelFile, Labels, read_labels
from input_pipeline.records import Catalogue, Features
from input_pipeline.shards import Chunk, Finished, Shard, changed_since, digest_of, missing_shards, with_sizes
from input_pipeline.store import check_npz_target, complete_npz, finished_npz, write_chunks
from input_pipeline.tables import id_column

logger = logging.getLogger(__name__)

_GROUP_SIZE = 32

Result = TypeVar("Result")
#: Takes the number of files just done.
Advance = Callable[[int], object]


@dataclass(frozen=True)
class Plan:
    """What an extraction covers. Every shard makes the same plan.

    `labels` and `splits` go with `photos`, which are sorted ids; `views` are by the id of their photo.
    """

    files: CipherFiles
    photos: list[str]
    views: dict[str, list[str]]
    labels: np.ndarray | None
    splits: np.ndarray | None

    def groups(self, photos: Sequence[str]) -> Iterator[list[str]]:
        """The ids to read for `photos`, a few at a time, each photo followed by all of its views."""
        group: list[str] = []
        for photo in photos:
            group += [photo, *self.views.get(photo, ())]
            if len(group) >= _GROUP_SIZE:
                yield group
                group = []
        if group:
            yield group

    def count(self, photos: Sequence[str]) -> int:
        """How many rows `photos` and their views make."""
        return len(photos) + sum(len(self.views.get(photo, ())) for photo in photos)

    def source(self, shard: Shard, layout: object) -> str:
        """A digest of one shard's files, labels and splits, and of the `layout` that it is written in."""
        groups = self.groups(shard.take(self.photos))
        own = shard.take(range(len(self.photos)))
        cells = [None if each is None else each[own].tolist() for each in (self.labels, self.splits)]
        return digest_of(layout, [digest_of(with_sizes(group, self.files.path)) for group in groups], cells)


def make_plan(cipher: Location, labels: LabelFile | None, split_column: str | None) -> Plan:
    """Lists `cipher` and matches its photos with `labels`. The folder's own give what those leave out."""
    files, ids = list_files(cipher, keyless=True)
    photos: list[str] = []
    views: dict[str, list[str]] = {}
    for image in ids:
        if photo := photo_of(image):
            views.setdefault(photo, []).append(image)
        else:
            photos.append(image)
    photos.sort()
    if orphans := sorted(set(views).difference(photos)):
        logger.warning("left out the views of %d photos that are gone, such as %s", len(orphans), orphans[0])
    table = None if labels is None else read_labels(labels, split_column, needs_split=False)
    has_none = (split_column or "").lower() == NO_COLUMN
    own = None if table and (table.split_columns or has_none) else _own_labels(Path(cipher), split_column)
    if not (table := table or own):
        return Plan(files, photos, views, None, None)
    chosen = splits = None
    if table is not own or not table.split_is_ambiguous:
        chosen, splits = table.select(photos)
        _report_matches(table, photos, chosen, splits)
    if own and own.split_is_ambiguous:
        # No labels are needed to embed or index. With no split at all, the test photos would train.
        logger.warning(
            "%s has several splits (%s), so no photo is in any: to train, choose one with --split-column",
            *(own.source, ", ".join(own.split_columns)),
        )
        splits = np.full(len(photos), "") if splits is None else splits
    elif own and own.split_columns and splits is None:
        logger.info("the splits are those of %s: --split-column %s leaves them out", own, NO_COLUMN)
        splits = own.select(photos)[1]
    return Plan(files, photos, views, chosen, splits)


def _own_labels(cipher: Path, split_column: str | None) -> Labels | None:
    if (path := label_file(cipher)) is None:
        if split_column:
            raise EvitError(
                f"{cipher} has no labels.csv to take {split_column} from: give --labels that have it"
            )
        return None
    return read_labels(path, split_column)


def _report_matches(table: Labels, photos: list[str], labels: np.ndarray, splits: np.ndarray | None) -> None:
    known = labels != "" if splits is None else (labels != "") | (splits != "")
    if not known.any():
        raise EvitError(
            f"{table.source} labels none of the cipher files: it names files like {table.files[0]}, and "
            f"their ids are like {photos[0]}; use the labels.csv that evit encrypt --labels writes"
        )
    if not known.all():
        logger.warning(
            "%d of %d photos have no label in %s, such as %s",
            *((~known).sum(), len(photos), table.source, photos[int(known.argmin())]),
        )


def _fork_map(
    task: Callable[[int, Advance], Result], count: int, processes: int, advance: Advance
) -> list[Result]:
    """`task(number, advance)` for each number below `count`. If one raises, the others stop too.

    ArrayRecord holds the interpreter's lock while it compresses, so threads cannot share that work. A forked
    process starts with the walker already loaded, which would take a fresh one a second.
    """
    context = multiprocessing.get_context("fork")
    done, stopping = context.RawArray("q", count), context.RawValue("b", 0)

    def counted(number: int) -> Result:
        def add(files: int) -> None:
            if stopping.value:
                raise EvitError("stopped")
            done[number] += files

        return task(number, add)

    shown = 0
    with process_pool(processes, counted, fork=True) as pool:
        try:
            pending = set(futures := [pool.submit(run_task, number) for number in range(count)])
            while pending:
                ended, pending = wait(pending, 0.2, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                advance((total := sum(done)) - shown)
                shown = total
            return [future.result() for future in futures]
        finally:
            stopping.value = 1


@dataclass
class Extracted:
    """What one call wrote. `missing` names the shards still to come, and is empty once the store is whole.

    A shard that was `skipped` had been written before.
    """

    photos: int = 0
    views: int = 0
    failed: list[Failure] = field(default_factory=list)
    missing: str = ""
    sealed: int = 0
    skipped: bool = False

    def leave_out(self, image: str, error: EvitError | OSError) -> None:
        if isinstance(error, SealedError):
            self.sealed += 1
        else:
            self.failed.append((image, EvitError(getattr(error, "strerror", None) or str(error))))

    def report(self, files: CipherFiles) -> None:
        """Names what was left out, with the folders of `files` that could not be read."""
        self.failed += files.failures()
        for image, error in self.failed:
            logger.error("%s: %s", printable_name(image), error)
        log_sealed(self.sealed)


def extract(
    cipher: Location,
    out: Location,
    labels: LabelFile | None = None,
    split_column: str | None = None,
    shard: Shard | None = None,
    *,
    fork: bool = False,
    compress: bool = False,
) -> Extracted:
    """Writes the features of a cipher file or folder.

    Earlier features at `out` are replaced at once, when all of the new ones are written. A file or folder
    that cannot be read is logged and left out, with its views. Sealed files are counted and passed over.

    Args:
        cipher: What `evit encrypt` wrote, or a server's folder.
        out: A folder for a TFDS dataset, or a file that ends in `.npz`. May be under `gs://`.
        labels: A label file whose `file` column holds ids. By default, the one in `cipher`.
        split_column: Which of its split columns to keep, if it has several.
        shard: The part of the job to do. All parts are given the same other arguments. One that is
            written already is checked and skipped, unless its cipher files or its labels have changed.
            An `.npz` is one file, so all of its shards are written again if any has changed.
        fork: Whether a large TFDS dataset may be written by forked processes, on every core. Only
            for a process that has started no threads, as JAX, TensorFlow and ArrayRecord do.
        compress: Whether a TFDS dataset's records are compressed. An `.npz` never is.
    """
    check_output(cipher, out, labels)
    plan, part, is_npz = make_plan(cipher, labels, split_column), shard or Shard(), _is_npz(out)
    finished, complete = (
        (finished_npz, complete_npz) if is_npz else (tfds_store.finished, tfds_store.complete)
    )
    files = tfds_store.files_per_shard(plan.count(plan.photos), part.count)
    layout = None if is_npz else (files, compress)
    sources = [plan.source(each, layout) for each in Shard().divide(part.count)]
    run, source = digest_of(sources), sources[part.index]
    holder = None
    if shard:
        holder = run if is_npz else tfds_store.run_holding(out, run, shard, source)
    earlier = finished(out, holder, part) if holder else None
    done = earlier and _unchanged(plan, earlier)
    if holder and earlier and done and (holder == run or tfds_store.take_over(out, holder, run, part)):
        # The shard that was to complete the set may have been killed just before.
        present = range(part.count) if earlier.shard != part else complete(out, run, part)
        done.missing = missing_shards(set(present), part.count)
    else:
        with tqdm(total=plan.count(part.take(plan.photos)), unit="file", disable=None, leave=False) as bar:
            if is_npz:
                done = _to_npz(plan, out, run, part, bar.update)
            else:
                # ArrayRecord has started threads if it has checked this shard.
                may_fork = fork and not holder
                done = _to_tfds(plan, out, run, part, bar.update, may_fork, compress, source)
    done.report(plan.files)
    return done


def check_output(cipher: Location, out: Location, labels: LabelFile | None = None) -> None:
    """Refuses an `out` that cannot be written, or holds anything but features."""
    if _is_npz(out):
        check_npz_target(out, [os.fspath(path) for path in (cipher, labels) if path])
    elif not is_remote(out) and Path(out).resolve() == Path(cipher).resolve():
        raise EvitError(f"{out} is the cipher folder itself: give another place for the features")
    else:
        tfds_store.check_target(out)


def _is_npz(out: Location) -> bool:
    return str(out).lower().endswith(".npz")


def _unchanged(plan: Plan, earlier: Finished) -> Extracted | None:
    """What an earlier call did, unless a file is newer, or one that it left out can now be read."""
    planned = [image for group in plan.groups(earlier.shard.take(plan.photos)) for image in group]
    if changed_since(earlier.file, map(plan.files.path, planned)):
        return None
    stored = set(earlier.ids.tolist())
    views = sum(bool(photo_of(image)) for image in stored)
    done = Extracted(len(stored) - views, views, skipped=True)
    # The views of a photo that cannot be read are left out with it.
    absent = [image for image in planned if image not in stored]
    groups = [[image] for image in absent if not photo_of(image) or photo_of(image) in stored]
    return None if any(batch.ids for batch in read_groups(plan.files, groups, done.leave_out, 1)) else done


def _to_npz(plan: Plan, out: Location, run: str, shard: Shard, advance: Advance) -> Extracted:
    done, photos = Extracted(), shard.take(plan.photos)

    def chunks() -> Iterator[Chunk]:
        yield from _chunks(plan, photos, done, advance, usable_cores())
        _require_photos(done, shard)

    present = write_chunks(out, chunks(), plan.count(photos), run, shard)
    done.missing = missing_shards(set(present), shard.count)
    return done


def _to_tfds(
    plan: Plan,
    out: Location,
    run: str,
    shard: Shard,
    advance: Advance,
    fork: bool,
    compress: bool,
    source: str,
) -> Extracted:
    files = shard.divide(tfds_store.files_per_shard(plan.count(plan.photos), shard.count))
    # A bucket's client has threads of its own.
    processes = min(usable_cores(), len(files)) if fork and not is_remote(out) else 1
    threads = 1 if processes > 1 else usable_cores()

    def write(number: int, advance: Advance) -> tuple[tfds_store.Written, Extracted]:
        tally = Extracted()
        chunks = _chunks(plan, files[number].take(plan.photos), tally, advance, threads)
        return tfds_store.write_records(out, run, files[number], chunks, compress), tally

    with tfds_store.undone_on_error(out, run, shard, len(files)):
        if processes > 1:
            # Loads the walker once for all of the workers.
            list(read_groups(plan.files, [plan.photos[:1]], lambda *_: None, 1))
            results = _fork_map(write, len(files), processes, advance)
        else:
            results = [write(number, advance) for number in range(len(files))]
        written, tallies = zip(*results, strict=True)
        done = Extracted(
            sum(tally.photos for tally in tallies),
            sum(tally.views for tally in tallies),
            [failure for tally in tallies for failure in tally.failed],
            sealed=sum(tally.sealed for tally in tallies),
        )
        _require_photos(done, shard)
        refuse_mixed(plan.files.folder, [(f.first_id, f.tags) for f in written if len(f.checksums)])
        done.missing = missing_shards(set(tfds_store.finish(out, run, shard, written, source)), shard.count)
    return done


def _require_photos(done: Extracted, shard: Shard) -> None:
    # A shard of bad files must still be written, or its set could never be whole.
    if not done.photos and shard.count == 1:
        raise unreadable(done.failed)


def _chunks(
    plan: Plan, photos: Sequence[str], tally: Extracted, advance: Advance, threads: int
) -> Iterator[Chunk]:
    groups = plan.groups(photos)
    for batch in read_groups(plan.files, groups, tally.leave_out, threads):
        chunk = _with_labels(plan, batch)
        tally.photos += (own := len(chunk.catalogue.photo_rows))
        tally.views += len(chunk.catalogue.ids) - own
        advance(len(batch.ids))
        if own:
            yield chunk


def _with_labels(plan: Plan, batch: Batch) -> Chunk:
    """Gives each view its photo's row, label and split. Drops the views of a photo that could not be read."""
    ids, features, tags = batch
    owners = [photo_of(image) or image for image in ids]
    if len(kept := [row for row, owner in enumerate(owners) if owner in ids]) < len(ids):
        return _with_labels(
            plan, Batch([ids[row] for row in kept], Features(*(array[kept] for array in features)), tags)
        )
    entries = [bisect.bisect_left(plan.photos, owner) for owner in owners]
    labels, splits = (None if column is None else column[entries] for column in (plan.labels, plan.splits))
    photos = np.array([ids.index(owner) for owner in owners], np.int64)
    return Chunk(Catalogue(id_column(ids), labels, splits, photos), features, tags)
