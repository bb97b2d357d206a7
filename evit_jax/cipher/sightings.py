"""Notes the files that a run finds backed up, and tells by them which source it was given."""

import struct

import numpy as np

from evit_jax.cipher.encryption import Encryption, Stored
from evit_jax.cipher.origins import (
    ENTRY,
    Origin,
    by_id,
    place_of,
    read_origins,
    short_digest,
    short_id,
    write_origin,
)

_ENTRY = struct.Struct("=3Q?")
assert _ENTRY.size == ENTRY.itemsize


class Sightings:
    """One run's files, at a few bytes each."""

    def __init__(self) -> None:
        self._packed = bytearray()

    def add(self, file: Stored) -> None:
        self._packed += _ENTRY.pack(short_id(file.id), short_digest(file.digest), file.stamp, file.is_picture)

    @property
    def entries(self) -> np.ndarray:
        return np.frombuffer(self._packed, ENTRY)

    def record(self, job: Encryption) -> Origin | None:
        """Adds them to their source's record, or starts one. Returns it, unless there were none."""
        if not len(seen := self.entries):
            return None
        place = place_of(job.source.root)
        likeness = [
            (_likeness(known.entries, seen), known) for known in read_origins(job.out, job.key, place)
        ]
        score, own = max(likeness, key=lambda pair: pair[0], default=((0, 0), None))
        if own is None or not any(score):
            serial = job.key.hash("origins/serial", place, by_id(seen).tobytes())
            own = Origin(place, serial[:8].hex(), seen[:0])
        earlier = own.entries[~np.isin(own.entries["id"], seen["id"])]
        entries = np.concatenate([earlier, seen])
        if not np.array_equal(by_id(entries), own.entries):
            write_origin(job.out, job.key, own._replace(entries=entries))
        return own._replace(entries=entries)


def _likeness(recorded: np.ndarray, seen: np.ndarray) -> tuple[int, int]:
    """Zeros, unless these are the files of one source at two times.

    Two cards may well hold a copy of one photo, or the same files of their camera's. So pictures decide,
    where there are some, and either one is the very file that was recorded, or most are in common.
    """
    if recorded["is_picture"].any():
        recorded, seen = recorded[recorded["is_picture"]], seen[seen["is_picture"]]
    very_same = np.isin(*(each["id"] ^ each["content"] ^ each["stamp"] for each in (recorded, seen))).sum()
    before, now = np.unique(recorded["content"]), np.unique(seen["content"])
    common = len(np.intersect1d(before, now, assume_unique=True))
    return int(very_same), common if 2 * common > min(len(before), len(now)) else 0
