"""A cipher folder on disk, as the key's holder sees it.

It has the files under their ids, a sealed copy of the labels, the marks of files that lack a rendition, and a
sealed record of which source each file came from. docs/format.md has the bytes of each.
"""

import gzip
import hashlib
import logging
import os
import re
import struct
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from evit_base.errors import EvitError, printable_name
from evit_base.outputs import replace_file, store
from evit_base.versions import Copy, Trash, Verdict, decide
from evit_jax.cipher.codec import Decrypted, Record, decrypt_bytes, open_record, seal_original
from evit_jax.cipher.keys import ZERO_NONCE, Key, OwnerKey, WrongKeyError, canonical
from evit_jax.cipher.report import DONE, FAILED, Outcome, Report, attempt
from evit_jax.jpeg.folder import (
    IGNORED_PREFIXES,
    LABELS,
    LABELS_AGREED,
    ORIGINS,
    SEALED_LABELS,
    VIEWS,
    Checksums,
    CipherFiles,
    agreed_labels,
    check_complete,
    check_id,
    iter_cipher_ids,
    short_id,
)
from evit_jax.jpeg.header import Header, check_length, read_file_header, read_header

logger = logging.getLogger(__name__)

_MAX_NAME_BYTES = 255
# Of a path's 4,096, the rest are for the cipher folder, and the views' or the trash's folders in it.
_MAX_KEPT_BYTES = 3072

UNRENDERED = ".evit-unrendered"

ORIGINS_VERSION = 1
#: One file of a source: short hashes of its id and its original, and what tells it from a copy.
ENTRY = np.dtype([("id", "u8"), ("content", "u8"), ("stamp", "u8"), ("is_picture", "?")])

_STORED_ENTRY = ENTRY.newbyteorder(">")
_PACKED_ENTRY = struct.Struct("=3Q?")
assert _PACKED_ENTRY.size == ENTRY.itemsize
_ORIGINS_SIGNATURE = b"EViT origins\0"
_HASH_BYTES = 32


def opaque_id(key: OwnerKey, path: str) -> str:
    """The default id of the photo at a relative `path`."""
    return key.hash("name", canonical(path))[:16].hex() + ".jpg"


def kept_id(path: str) -> str:
    """The id under `--keep-names`."""
    return unicodedata.normalize("NFC", path if path.endswith(".jpg") else path + ".jpg")


def _is_usable_id(image_id: str, parts: list[str]) -> bool:
    try:
        encoded = check_id(image_id).encode()
    except EvitError:
        return False
    longest = max(map(len, encoded.split(b"/")))
    return parts[0] != LABELS and len(encoded) <= _MAX_KEPT_BYTES and longest <= _MAX_NAME_BYTES


def id_keeping_name(folder: str, key: OwnerKey, path: str) -> str:
    """`kept_id`, or the opaque id if that is unfit, unless an earlier release has stored a file under it."""
    parts = (image_id := kept_id(path)).split("/")
    is_reserved = parts[0] == VIEWS or any(part.startswith(IGNORED_PREFIXES) for part in parts)
    if not is_reserved and (_is_usable_id(image_id, parts) or os.path.isfile(f"{folder}/{image_id}")):
        return image_id
    return opaque_id(key, path)


def check_place(key: Key, image_id: str, record: Record) -> None:
    """Raises if a cipher file lies under the opaque id of another photo, as when a server swaps two."""
    name = os.path.basename(image_id)
    if isinstance(key, OwnerKey) and re.fullmatch(r"[0-9a-f]{32}\.jpg", name):
        own = opaque_id(key, record.path)
        if name not in (own, os.path.basename(kept_id(record.path))):
            raise EvitError(f"it holds {printable_name(record.path)}, whose id is {own}: give it that name")


def header_of(path: str | Path) -> Header | None:
    """None if there is no cipher file whose header can be read."""
    with suppress(OSError, EvitError), open(path, "rb", buffering=0) as file:
        return read_file_header(file)
    return None


def headers_in(folder: str | Path) -> Iterator[tuple[str, Header]]:
    """Each id of a cipher folder with its header, where that can be read."""
    with suppress(OSError):
        for image_id in iter_cipher_ids(folder, []):
            if header := header_of(f"{folder}/{image_id}"):
                yield image_id, header


def read_record(path: str | Path, key: Key) -> tuple[Header, Record]:
    """Opens a cipher file's first seal, without reading the original."""
    with open(path, "rb") as file:
        header = read_file_header(file)
        check_length(header, os.fstat(file.fileno()).st_size)
        return header, open_record(file.read(header.jpeg_length + header.record_seal_length), key)


def decrypt_file(path: str | Path, key: Key) -> Decrypted:
    """`decrypt_bytes` of a file, which is read only if its header and length are right."""
    with open(path, "rb") as file:
        header = read_file_header(file)
        check_length(header, os.fstat(file.fileno()).st_size)
        key.image_key(header)
        return decrypt_bytes(file.read(header.file_length), key)


def decrypt_photo(files: CipherFiles, image_id: str, key: Key) -> Decrypted:
    """`decrypt_file` of one of `files`. It raises unless the photo belongs under that id."""
    photo = decrypt_file(files.path(image_id), key)
    check_place(key, image_id, photo.record)
    return photo


def write_cipher_file(checksums: Checksums, image_id: str, parts: list[bytes], *, replacing: bool) -> bool:
    """Writes a file into the folder of `checksums`, and records it there.

    Returns False if, unless `replacing`, another run took the id first.
    """
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    checksums.add(image_id, read_header(parts[0]).nonce, digest.hexdigest())
    return store(str(checksums.folder), parts, f"{checksums.folder}/{image_id}", replacing=replacing)


def erase_keyless_copies(trash: Trash, key: OwnerKey) -> int:
    """Erases each keyless file of a trash whose very original its folder holds sealed, and counts the rest.

    A pull leaves such files there, since without a key it cannot tell.
    """
    left = 0
    for item in trash.items():
        if (header := header_of(item.path)) and not header.is_sealed:
            with suppress(EvitError, OSError):
                current = decrypt_file(trash.folder / item.id, key)
                if (
                    current.header.is_sealed
                    and current.record.digest == read_record(item.path, key)[1].digest
                ):
                    item.path.unlink()
            left += item.path.exists()
    return left


def sync_labels(folder: str | Path, key: OwnerKey) -> None:
    """Brings a folder's labels.csv and its sealed copy in step: one that is missing or behind is written."""
    plain, sealed, agreed = Path(folder, LABELS), Path(folder, SEALED_LABELS), agreed_labels(folder)
    ours = plain.read_bytes() if plain.is_file() else None
    try:
        held = decrypt_file(sealed, key) if sealed.exists() else None
    except EvitError as error:
        if ours is None or isinstance(error, WrongKeyError):
            raise EvitError(f"{sealed}, the copy of {LABELS}, cannot be opened: {error}") from None
        Trash(folder).keep(SEALED_LABELS)
        held = None
    theirs = gzip.decompress(held.data) if held else None
    copies = [None if data is None else Copy(hashlib.sha256(data).hexdigest()) for data in (ours, theirs)]
    verdict = decide(copies[0], copies[1], agreed)
    if verdict.is_conflict:
        raise EvitError(
            f"{plain} and its sealed copy {sealed} have both changed: move away the one that you do not want"
        )
    if ours is not None and verdict is Verdict.OURS:
        packed = gzip.compress(ours, compresslevel=1, mtime=0)
        # Labels that return to an earlier state, as after a prune, must not pass for a stale copy. So the
        # record's time counts the changes that did not lengthen them.
        changes = held.record.mtime_ns + (len(ours) <= len(theirs)) if held and theirs else 0
        parts = seal_original(key, Record.of(packed, f"{LABELS}.gz", changes), packed)
        write_cipher_file(Checksums(folder), SEALED_LABELS, parts, replacing=True)
    elif theirs is not None and verdict is Verdict.THEIRS:
        replace_file(plain, theirs)
    if (winner := copies[verdict is Verdict.THEIRS]) and [winner.version] != agreed:
        replace_file(Path(folder, LABELS_AGREED), winner.version.encode())


def try_sync_labels(folder: str | Path, key: OwnerKey, report: Report) -> None:
    """`sync_labels` in a batch, where trouble with the labels is one failure, and holds no photo up."""

    def work(name: str) -> Outcome:
        sync_labels(folder, key)
        return Outcome(name, DONE, "")

    if (outcome := attempt(work, LABELS)).state != DONE and LABELS not in report.failed:
        report.add(outcome)


class Archive(CipherFiles):
    """Cipher files, for a batch that keeps a report."""

    def count(self, report: Report) -> int:
        """The number of ids. Raises if there are none.

        An incomplete set of shards, or a folder that cannot be read, is a failure in `report`, not an
        error: what is there must stay recoverable.
        """
        if self.only is None:
            try:
                check_complete(self.folder)
            except EvitError as error:
                report.add(Outcome(str(self.folder), FAILED, str(error).removeprefix(f"{self.folder} is ")))
        total = sum(1 for _ in self.ids())
        for name, failure in self.failures():
            report.add(Outcome(name, FAILED, str(failure)))
        if not total:
            raise EvitError(f"{self.folder} holds no cipher files: give a folder that evit encrypt wrote")
        return total


class Unrendered(NamedTuple):
    """Marks the files that were sealed for want of a rendition, which alone may get one unasked.

    Their bytes are those of a file that was sealed on purpose, and that one must never become keyless.
    Each mark is an empty file, so that workers and shards need no lock.
    """

    folder: str | Path
    key: OwnerKey

    def _mark(self, image_id: str) -> str:
        return f"{self.folder}/{UNRENDERED}/{self.key.hash('unrendered/1', canonical(image_id))[:16].hex()}"

    def has(self, image_id: str) -> bool:
        return os.path.exists(self._mark(image_id))

    def add(self, image_id: str) -> None:
        Path(self.folder, UNRENDERED).mkdir(exist_ok=True)
        Path(self._mark(image_id)).touch()

    def discard(self, image_id: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._mark(image_id))

    def carry(self, new: "Unrendered", new_ids: Mapping[str, str]) -> None:
        """Marks the same files in a folder under another key."""
        if Path(self.folder, UNRENDERED).is_dir():
            for image_id in filter(self.has, new_ids):
                new.add(new_ids[image_id])


class Origin(NamedTuple):
    """The record of one source, by which `--prune` knows its files: a folder, or a card mounted there.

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


def _by_id(entries: np.ndarray) -> np.ndarray:
    return entries[np.argsort(entries["id"])]


def _origin_prefix(key: OwnerKey, place: bytes | None) -> str:
    at = "" if place is None else f"{key.hash('origins/place', place)[:8].hex()}-"
    return f"{key.fingerprint.hex()}-{at}"


def _origin_aead(key: OwnerKey, nonce: bytes) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(key.hash("origins/seal", nonce))


def write_origin(folder: str | Path, key: OwnerKey, origin: Origin) -> None:
    """As in a cipher file, the seal's key follows from all that it seals."""
    plain = origin.place + _by_id(origin.entries).astype(_STORED_ENTRY).tobytes()
    nonce = key.hash("origins/nonce", plain)
    header = _ORIGINS_SIGNATURE + bytes([ORIGINS_VERSION]) + nonce
    path = Path(folder, ORIGINS, _origin_prefix(key, origin.place) + origin.serial)
    replace_file(path, header + _origin_aead(key, nonce).encrypt(ZERO_NONCE, plain, header))


def _read_origin(path: Path, key: OwnerKey) -> Origin:
    data, start = path.read_bytes(), len(_ORIGINS_SIGNATURE) + 1
    header, sealed = data[: start + _HASH_BYTES], data[start + _HASH_BYTES :]
    if data.startswith(_ORIGINS_SIGNATURE) and data[start - 1 : start] > bytes([ORIGINS_VERSION]):
        raise EvitError(f"{path}: this record of a source is newer than this program: upgrade evit-jax")
    try:
        plain = _origin_aead(key, header[start:]).decrypt(ZERO_NONCE, sealed, header)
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
    for path in sorted(Path(folder, ORIGINS).glob(f"{_origin_prefix(key, place)}*")):
        try:
            origins.append(_read_origin(path, key))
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


class KnownVersions:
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
        scored = [(_similarity(known.entries, seen), known) for known in read_origins(folder, key, place)]
        score, own = max(scored, key=lambda pair: pair[0], default=((0, 0), None))
        if own is None or not any(score):
            serial = key.hash("origins/serial", place, _by_id(seen).tobytes())
            own = Origin(place, serial[:8].hex(), seen[:0])
        earlier = own.entries[~np.isin(own.entries["id"], seen["id"])]
        entries = np.concatenate([earlier, seen])
        if not np.array_equal(_by_id(entries), own.entries):
            write_origin(folder, key, own._replace(entries=entries))
        return own._replace(entries=entries)


def _similarity(recorded: np.ndarray, seen: np.ndarray) -> tuple[int, int]:
    """Zeros, unless these are the files of one source at two times.

    Two cards may well hold copies of some photos, and the same files of their camera's. So it takes the very
    picture that was recorded; or every recorded file; or most of the recorded files and pictures, and no new
    picture, since a card that has both lost and gained some could as well be another.
    """
    pictures = [recorded, seen]
    if recorded["is_picture"].any():
        pictures = [each[each["is_picture"]] for each in pictures]
    identical = np.isin(*(each["id"] ^ each["content"] ^ each["stamp"] for each in pictures)).sum()
    common, has_all, has_most = _overlap(recorded, seen)
    common_pictures, _, has_most_pictures = _overlap(*pictures)
    has_no_new = np.isin(pictures[1]["content"], recorded["content"]).all()
    is_same = has_all or (has_most and has_most_pictures and common_pictures > 1 and has_no_new)
    return int(identical), common if is_same else 0


def _overlap(recorded: np.ndarray, seen: np.ndarray) -> tuple[int, bool, bool]:
    """How many contents both have, whether that is all of those recorded, and whether most of either's."""
    before, now = np.unique(recorded["content"]), np.unique(seen["content"])
    common = len(np.intersect1d(before, now, assume_unique=True))
    return common, common == len(before), 2 * common > max(len(before), len(now))
