"""A first pass over the source: how much there is to do, which names collide, and what the job is."""

import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from evit_jax.cipher.datasets import Dataset
from evit_jax.cipher.encryption import Encryption
from evit_jax.cipher.keys import canonical
from evit_jax.cipher.links import warn_of_link
from evit_jax.cipher.report import FAILED, Outcome, Report
from evit_jax.cipher.stored import kept_id
from evit_jax.jpeg.formats import is_named_as_picture
from input_pipeline.shards import Shard


class Survey(NamedTuple):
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


def survey(job: Encryption, shard: Shard, labelled: bool) -> Survey:
    identities, files, listing = array("q"), 0, 0
    for name in job.source.files():
        identities.append(_identity(job, name))
        files += _holds(shard, name)
        if shard.count > 1 and is_named_as_picture(name):
            listing ^= int.from_bytes(hashlib.sha256(canonical(name)).digest())
    ordered = np.frombuffer(identities, np.int64)
    ordered.sort()
    collisions = frozenset(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
    return Survey(files, collisions, _job_name(job, listing.to_bytes(32), labelled))


def survey_dataset(job: Encryption, dataset: Dataset, shard: Shard, labelled: bool) -> Survey:
    """A dataset's reader keeps its names apart, so none collide."""
    files = len(shard.take(range(sum(dataset.counts.values()) + len(dataset.counts))))
    return Survey(files, frozenset(), _job_name(job, canonical(repr(dataset.counts)), labelled))


def _job_name(job: Encryption, listing: bytes, labelled: bool) -> str:
    options = repr((replace(job.options, overwrite=False), labelled)).encode()
    options += b"all files" if job.source.all_files else b""
    return job.key.hash("shards", listing, options)[:16].hex()


def names_to_do(job: Encryption, shard: Shard, found: Survey, report: Report) -> Iterator[str]:
    """The shard's files. What is no file, or collides with another, goes straight to `report`."""
    for entry in chain(job.source.strays(), job.source.walk()):
        if not _holds(shard, entry if isinstance(entry, str) else entry.name):
            continue
        if isinstance(entry, Outcome):
            warn_of_link(job.source, entry)
            report.add(entry)
        elif _identity(job, entry) in found.collisions:
            cause = (
                f"its name collides with another file's, as both would be {job.id_of(entry)!r}: rename one"
            )
            report.add(Outcome(entry, FAILED, cause))
        else:
            yield entry
