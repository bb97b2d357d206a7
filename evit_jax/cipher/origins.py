"""A cipher folder's sealed record of which source each file came from. docs/format.md has its bytes."""

import hashlib
import logging
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from evit_base.atomic import replace_file
from evit_jax.cipher.keys import ZERO_NONCE, OwnerKey, canonical
from evit_jax.cipher.stored import Unrendered
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import ORIGINS, short_id

logger = logging.getLogger(__name__)

VERSION = 1
#: One file of a source: short hashes of its id and its original, and what tells it from a copy.
ENTRY = np.dtype([("id", "u8"), ("content", "u8"), ("stamp", "u8"), ("is_picture", "?")])

_STORED_ENTRY = ENTRY.newbyteorder(">")
_PACKED_ENTRY = struct.Struct("=3Q?")
assert _PACKED_ENTRY.size == ENTRY.itemsize
_SIGNATURE = b"EViT origins\0"
_HASH_BYTES = 32


class Origin(NamedTuple):
    """One source: a folder, or one of the cards that were mounted there.

    Attributes:
        place: The SHA-256 of its real path.
        serial: Tells the sources at one place apart.
        entries: Of type `ENTRY`.
    """

    place: bytes
    serial: str
    entries: np.ndarray


def short_digest(digest: bytes) -> int:
    return int.from_bytes(digest[:8])


def by_id(entries: np.ndarray) -> np.ndarray:
    return entries[np.argsort(entries["id"])]


def _prefix(key: OwnerKey, place: bytes | None) -> str:
    at = "" if place is None else f"{key.hash('origins/place', place)[:8].hex()}-"
    return f"{key.fingerprint.hex()}-{at}"


def _cipher(key: OwnerKey, nonce: bytes) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(key.hash("origins/seal", nonce))


def write_origin(folder: str | Path, key: OwnerKey, origin: Origin) -> None:
    """As in a cipher file, the seal's key follows from all that it seals."""
    plain = origin.place + by_id(origin.entries).astype(_STORED_ENTRY).tobytes()
    nonce = key.hash("origins/nonce", plain)
    header = _SIGNATURE + bytes([VERSION]) + nonce
    path = Path(folder, ORIGINS, _prefix(key, origin.place) + origin.serial)
    replace_file(path, header + _cipher(key, nonce).encrypt(ZERO_NONCE, plain, header))


def _read(path: Path, key: OwnerKey) -> Origin:
    data, start = path.read_bytes(), len(_SIGNATURE) + 1
    header, sealed = data[: start + _HASH_BYTES], data[start + _HASH_BYTES :]
    if data.startswith(_SIGNATURE) and data[start - 1 : start] > bytes([VERSION]):
        raise EvitError(f"{path}: this record of a source is newer than this program: upgrade evit-jax")
    try:
        plain = _cipher(key, header[start:]).decrypt(ZERO_NONCE, sealed, header)
    except InvalidTag:
        raise EvitError(
            f"{path}: this record of a source is damaged: delete it, then encrypt each source again"
        ) from None
    entries = np.frombuffer(plain, _STORED_ENTRY, offset=_HASH_BYTES).astype(ENTRY)
    return Origin(plain[:_HASH_BYTES], path.name.rpartition("-")[2], entries)


def read_origins(
    folder: str | Path, key: OwnerKey, place: bytes | None = None, *, strict: bool = False
) -> list[Origin]:
    """The sources recorded under this key, or those at `place`.

    Args:
        strict: Raise at a damaged record, rather than warn and leave it out.
    """
    origins = []
    for path in sorted(Path(folder, ORIGINS).glob(f"{_prefix(key, place)}*")):
        try:
            origins.append(_read(path, key))
        except EvitError as error:
            if strict:
                raise
            logger.warning("warning: %s", error)
    return origins


def carry_origins(
    old_folder: str | Path,
    new_folder: str | Path,
    old_key: OwnerKey,
    new_key: OwnerKey,
    new_ids: Mapping[str, str],
) -> None:
    """Gives a folder under a new key the old one's record of sources, and its marks of unrendered files.

    Args:
        new_ids: Each file's new id, by its old one. Other files are forgotten.
    """
    Unrendered(old_folder, old_key).carry(Unrendered(new_folder, new_key), new_ids)
    origins = read_origins(old_folder, old_key)
    renamed = {short_id(old): short_id(new) for old, new in new_ids.items()} if origins else {}
    for origin in origins:
        entries = origin.entries[[old in renamed for old in origin.entries["id"].tolist()]]
        entries["id"] = [renamed[old] for old in entries["id"].tolist()]
        write_origin(new_folder, new_key, origin._replace(entries=entries))


class Recorded:
    """The originals that a folder's sources were last known to have."""

    def __init__(self, folder: str | Path, key: OwnerKey) -> None:
        pairs = [origin.entries["id"] ^ origin.entries["content"] for origin in read_origins(folder, key)]
        self._pairs = np.sort(np.concatenate([np.empty(0, np.uint64), *pairs]))

    def has(self, image_id: str, digest: bytes) -> bool:
        pair = np.uint64(short_id(image_id) ^ short_digest(digest))
        return bool(self._pairs.searchsorted(pair) < self._pairs.searchsorted(pair, "right"))


class SeenFiles:
    """The files that one run finds backed up, at a few bytes each. They tell which source it was given."""

    def __init__(self) -> None:
        self._packed = bytearray()

    def add(self, image_id: str, digest: bytes, stamp: int, is_picture: bool) -> None:
        self._packed += _PACKED_ENTRY.pack(short_id(image_id), short_digest(digest), stamp, is_picture)

    @property
    def entries(self) -> np.ndarray:
        return np.frombuffer(self._packed, ENTRY)

    def record(self, folder: str, key: OwnerKey, root: str) -> Origin | None:
        """Adds them to the record of the source at `root`, or starts one. Returns it, if there were any."""
        if not len(seen := self.entries):
            return None
        place = hashlib.sha256(canonical(root)).digest()
        likeness = [(_likeness(known.entries, seen), known) for known in read_origins(folder, key, place)]
        score, own = max(likeness, key=lambda pair: pair[0], default=((0, 0), None))
        if own is None or not any(score):
            serial = key.hash("origins/serial", place, by_id(seen).tobytes())
            own = Origin(place, serial[:8].hex(), seen[:0])
        earlier = own.entries[~np.isin(own.entries["id"], seen["id"])]
        entries = np.concatenate([earlier, seen])
        if not np.array_equal(by_id(entries), own.entries):
            write_origin(folder, key, own._replace(entries=entries))
        return own._replace(entries=entries)


def _likeness(recorded: np.ndarray, seen: np.ndarray) -> tuple[int, int]:
    """Zeros, unless these are the files of one source at two times.

    Two cards may well hold copies of some photos, and the same files of their camera's. So it takes the very
    picture that was recorded; or every recorded file; or most of the recorded files and pictures, and no new
    picture, since a card that has both lost and gained some could as well be another.
    """
    pictures = [recorded, seen]
    if recorded["is_picture"].any():
        pictures = [each[each["is_picture"]] for each in pictures]
    very_same = np.isin(*(each["id"] ^ each["content"] ^ each["stamp"] for each in pictures)).sum()
    common, has_all, has_most = _overlap(recorded, seen)
    common_pictures, _, has_most_pictures = _overlap(*pictures)
    has_no_new = np.isin(pictures[1]["content"], recorded["content"]).all()
    is_same = has_all or (has_most and has_most_pictures and common_pictures > 1 and has_no_new)
    return int(very_same), common if is_same else 0


def _overlap(recorded: np.ndarray, seen: np.ndarray) -> tuple[int, bool, bool]:
    """How many contents both have, whether that is all of those recorded, and whether most of either's."""
    before, now = np.unique(recorded["content"]), np.unique(seen["content"])
    common = len(np.intersect1d(before, now, assume_unique=True))
    return common, common == len(before), 2 * common > max(len(before), len(now))
