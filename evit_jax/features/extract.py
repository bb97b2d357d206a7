"""Cipher files to a feature store. No key is needed."""

import bisect
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tqdm import tqdm

from evit_base.locations import Location, is_remote
from evit_base.text import printable_name
from evit_jax.errors import EvitError
from evit_jax.features import reading
from evit_jax.features.forking import Advance, fork_map
from evit_jax.features.plan import Plan, make_plan
from evit_jax.features.reading import Batch, Failure, read_many
from evit_jax.jpeg.folder import photo_of
from evit_jax.jpeg.header import SealedError
from input_pipeline import npz_store, tfds_store
from input_pipeline.records import Catalogue, Features
from input_pipeline.shards import Chunk, Shard, missing_shards
from input_pipeline.tables import id_column

__all__ = ["Extracted", "extract", "read_many"]

logger = logging.getLogger(__name__)


@dataclass
class Extracted:
    """What one call wrote. `missing` names the shards still to come, and is empty once the store is whole."""

    photos: int = 0
    views: int = 0
    failed: list[Failure] = field(default_factory=list)
    missing: str = ""
    sealed: int = 0

    def leave_out(self, image: str, error: EvitError) -> None:
        if isinstance(error, SealedError):
            self.sealed += 1
        else:
            self.failed.append((image, error))


def extract(
    cipher: Location,
    out: Location,
    labels: Location | None = None,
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
        shard: The part of the job to do. All parts are given the same other arguments.
        fork: Whether a large TFDS dataset may be written by forked processes, on every core. Only
            for a process that has started no threads, as JAX, TensorFlow and ArrayRecord do.
        compress: Whether a TFDS dataset's records are compressed. An `.npz` never is.
    """
    shard = shard or Shard()
    to_npz = str(out).lower().endswith(".npz")
    if to_npz:
        npz_store.check_target(out, [os.fspath(path) for path in (cipher, labels) if path])
    else:
        _check_folder(cipher, out)
    plan = make_plan(cipher, labels, split_column)
    with tqdm(total=plan.count(shard.take(plan.photos)), unit="file", disable=None, leave=False) as bar:
        if to_npz:
            done = _to_npz(plan, out, shard, bar.update)
        else:
            done = _to_tfds(plan, out, shard, bar.update, fork, compress)
    done.failed += plan.files.failures()
    for image, error in done.failed:
        logger.error("%s: %s", printable_name(image), error)
    reading.log_sealed(done.sealed)
    return done


def _check_folder(cipher: Location, out: Location) -> None:
    if not is_remote(out) and Path(out).resolve() == Path(cipher).resolve():
        raise EvitError(f"{out} is the cipher folder itself: give another place for the features")
    tfds_store.check_target(out)


def _to_npz(plan: Plan, out: Location, shard: Shard, advance: Advance) -> Extracted:
    done, photos = Extracted(), shard.take(plan.photos)

    def chunks() -> Iterator[Chunk]:
        yield from _chunks(plan, photos, done, advance, reading.usable_cores())
        _require_photos(done, shard)

    present = npz_store.write(out, chunks(), plan.count(photos), plan.run_name(shard.count), shard)
    done.missing = missing_shards(set(present), shard.count)
    return done


def _to_tfds(
    plan: Plan, out: Location, shard: Shard, advance: Advance, fork: bool, compress: bool
) -> Extracted:
    run = plan.run_name(shard.count)
    files = shard.divide(tfds_store.files_per_shard(plan.count(plan.photos), shard.count))
    # A bucket's client has threads of its own.
    processes = min(reading.usable_cores(), len(files)) if fork and not is_remote(out) else 1
    threads = 1 if processes > 1 else reading.usable_cores()

    def write(number: int, advance: Advance) -> tuple[tfds_store.Written, Extracted]:
        tally = Extracted()
        chunks = _chunks(plan, files[number].take(plan.photos), tally, advance, threads)
        return tfds_store.write_records(out, run, files[number], chunks, compress), tally

    with tfds_store.undone_on_error(out, run, shard, len(files)):
        if processes > 1:
            # Loads the walker once for all of the workers.
            list(reading.read_groups(plan.files, [plan.photos[:1]], lambda *_: None, 1))
            results = fork_map(write, len(files), processes, advance)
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
        reading.refuse_mixed(plan.folder, [(f.first_id, f.tags) for f in written if len(f.checksums)])
        done.missing = missing_shards(set(tfds_store.finish(out, run, shard, written)), shard.count)
    return done


def _require_photos(done: Extracted, shard: Shard) -> None:
    # A shard of bad files must still be written, or its set could never be whole.
    if not done.photos and shard.count == 1:
        raise reading.unreadable(done.failed)


def _chunks(
    plan: Plan, photos: Sequence[str], tally: Extracted, advance: Advance, threads: int
) -> Iterator[Chunk]:
    groups = plan.groups(photos)
    for batch in reading.read_groups(plan.files, groups, tally.leave_out, threads):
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
