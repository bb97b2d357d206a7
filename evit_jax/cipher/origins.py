"""A cipher folder's sealed record of which source each file came from. docs/format.md has its bytes."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from evit_base.atomic import replace_file
from evit_jax.cipher.keys import ZERO_NONCE, OwnerKey, canonical
from evit_jax.cipher.unrendered import Unrendered
from evit_jax.errors import EvitError

logger = logging.getLogger(__name__)

ORIGINS = ".evit-origins"
VERSION = 1
#: One file of a source: short hashes of its id and its original, and what tells it from a copy.
ENTRY = np.dtype([("id", "u8"), ("content", "u8"), ("stamp", "u8"), ("is_picture", "?")])

_STORED_ENTRY = ENTRY.newbyteorder(">")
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


def short_id(image_id: str) -> int:
    return short_digest(hashlib.sha256(canonical(image_id)).digest())


def short_digest(digest: bytes) -> int:
    return int.from_bytes(digest[:8])


def by_id(entries: np.ndarray) -> np.ndarray:
    return entries[np.argsort(entries["id"])]


def place_of(root: str) -> bytes:
    return hashlib.sha256(canonical(root)).digest()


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
