"""Cipher files on disk: their ids, reading no more of one than a job needs, and writing them."""

import gzip
import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evit_base.atomic import replace_file, store
from evit_base.text import printable_name
from evit_base.trash import Trash
from evit_base.versions import Copy, Verdict, decide
from evit_jax.cipher.codec import Decrypted, Record, decrypt_bytes, open_record, seal_original
from evit_jax.cipher.keys import Key, OwnerKey, WrongKeyError, canonical
from evit_jax.cipher.report import DONE, FAILED, Outcome, Report, attempt
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import (
    LABELS,
    LABELS_AGREED,
    PASSED_OVER,
    SEALED_LABELS,
    VIEWS,
    Checksums,
    CipherFiles,
    agreed_labels,
    check_complete,
    check_id,
    iter_cipher_ids,
)
from evit_jax.jpeg.header import Header, check_length, read_file_header, read_header

_MAX_NAME_BYTES = 255
# Of a path's 4,096, the rest are for the cipher folder, and the views' or the trash's folders in it.
_MAX_KEPT_BYTES = 3072

UNRENDERED = ".evit-unrendered"


def opaque_id(key: OwnerKey, path: str) -> str:
    """The default id of the photo at a relative `path`."""
    return key.hash("name", canonical(path))[:16].hex() + ".jpg"


def kept_id(path: str) -> str:
    """The id under `--keep-names`."""
    return unicodedata.normalize("NFC", path if path.endswith(".jpg") else path + ".jpg")


def _is_fit(image_id: str, parts: list[str]) -> bool:
    try:
        encoded = check_id(image_id).encode()
    except EvitError:
        return False
    longest = max(map(len, encoded.split(b"/")))
    return parts[0] != LABELS and len(encoded) <= _MAX_KEPT_BYTES and longest <= _MAX_NAME_BYTES


def id_keeping_name(folder: str, key: OwnerKey, path: str) -> str:
    """`kept_id`, or the opaque id if that is unfit, unless an earlier release has stored a file under it."""
    parts = (image_id := kept_id(path)).split("/")
    is_reserved = parts[0] == VIEWS or any(part.startswith(PASSED_OVER) for part in parts)
    if not is_reserved and (_is_fit(image_id, parts) or os.path.isfile(f"{folder}/{image_id}")):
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


def write_cipher_file(checksums: Checksums, image_id: str, parts: list[bytes], *, replacing: bool) -> bool:
    """Writes a file into the folder of `checksums`, and records it there.

    Returns False if, unless `replacing`, another run took the id first.
    """
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    checksums.add(image_id, read_header(parts[0]).nonce, digest.hexdigest())
    return store(str(checksums.folder), parts, f"{checksums.folder}/{image_id}", replacing=replacing)


def erase_keyless_twins(trash: Trash, key: OwnerKey) -> int:
    """Erases each keyless file of a trash whose very original its folder holds sealed, and counts the rest.

    A pull leaves such files there, since without a key it cannot tell.
    """
    left = 0
    for item in trash.items():
        if (header := header_of(item.path)) and not header.is_sealed:
            with suppress(EvitError, OSError):
                heir = decrypt_file(trash.folder / item.id, key)
                if heir.header.is_sealed and heir.record.digest == read_record(item.path, key)[1].digest:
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
