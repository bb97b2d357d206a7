"""Cipher files to a feature store. No key is needed."""

import bisect
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tqdm import tqdm

from evit_jax.errors import EvitError
from evit_jax.features.plan import Plan, make_plan
from evit_jax.features.reading import Batch, Failures, read_groups, read_many
from evit_jax.jpeg.folder import photo_of
from input_pipeline import npz_writer
from input_pipeline.locations import Location, is_remote
from input_pipeline.parts import Chunk
from input_pipeline.records import Catalogue, Features
from input_pipeline.shards import Shard, missing_shards

__all__ = ["Extracted", "extract", "read_many"]

logger = logging.getLogger(__name__)


@dataclass
class Extracted:
    """What one call wrote. `missing` names the shards still to come, and is empty once the store is whole."""

    photos: int = 0
    views: int = 0
    failed: list[str] = field(default_factory=list)
    missing: str = ""


def extract(
    cipher: Location,
    out: Location,
    labels: Location | None = None,
    split_column: str | None = None,
    shard: Shard | None = None,
) -> Extracted:
    """Writes the features of a cipher file or folder.

    Earlier features at `out` are replaced at once, when all of the new ones are written. A file that
    cannot be read is logged and left out, with its views.

    Args:
        cipher: What `evit encrypt` wrote.
        out: A folder for a TFDS dataset, or a file that ends in `.npz`. May be under `gs://`.
        labels: A label file whose `file` column holds ids. By default, the one in `cipher`.
        split_column: Which of its split columns to keep, if it has several.
        shard: The part of the job to do. All parts are given the same other arguments.
    """
    shard = shard or Shard()
    if str(out).lower().endswith(".npz"):
        check_target, write = npz_writer.check_target, npz_writer.write
    else:
        from input_pipeline import tfds_writer

        check_target, write = tfds_writer.check_target, tfds_writer.write
        if not is_remote(out) and Path(out).resolve().is_relative_to(Path(cipher).resolve()):
            raise EvitError(f"{out} is inside the cipher folder: put the features beside it")
    check_target(out)
    plan = make_plan(cipher, labels, split_column)
    photos = shard.take(plan.photos)
    count = len(photos) + sum(len(plan.views.get(photo, ())) for photo in photos)
    done = Extracted()
    present = write(out, _chunks(plan, photos, count, done), count, plan.run_name(), shard)
    done.missing = missing_shards(set(present), shard.count)
    return done


def _chunks(plan: Plan, photos: Sequence[str], count: int, done: Extracted) -> Iterator[Chunk]:
    def report(image: str, error: EvitError) -> None:
        logger.error("%s: %s", image, error)
        done.failed.append(image)

    failures = Failures(report)
    batches = read_groups(plan.folder, plan.groups(photos), failures)
    if len(photos) < len(plan.photos):
        # A shard of bad files must still be written, or its set could never be whole.
        failures.release()
    with tqdm(total=count, unit="file", disable=None, leave=False) as progress:
        for batch in failures.watch(batches):
            chunk = _with_labels(plan, batch)
            done.photos += (own := len(chunk.catalogue.photo_rows))
            done.views += len(chunk.catalogue.ids) - own
            progress.update(len(batch.ids))
            if own:
                yield chunk
    if not done.photos and len(photos) == len(plan.photos):
        raise EvitError(f"no photo in {plan.folder} could be read: encrypt them again")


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
    return Chunk(Catalogue(np.array(ids, str), labels, splits, photos), features, tags)
