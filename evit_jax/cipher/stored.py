"""Cipher files on disk: their names, and reading no more of one than a job needs."""

import gzip
import hashlib
import os
import re
import unicodedata
from pathlib import Path

from evit_base.atomic import replace_file
from evit_base.staging import store
from evit_base.text import printable_name
from evit_base.trash import Trash
from evit_base.versions import Copy, Verdict, decide
from evit_jax.cipher.codec import Decrypted, Record, decrypt_bytes, open_record, seal_original
from evit_jax.cipher.keys import Key, OwnerKey, WrongKeyError, canonical
from evit_jax.cipher.report import FAILED, Outcome, Report
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import (
    LABELS,
    LABELS_AGREED,
    SEALED_LABELS,
    Checksums,
    CipherFiles,
    agreed_labels,
    check_complete,
)
from evit_jax.jpeg.header import Header, check_length, read_file_header, read_header


def opaque_id(key: OwnerKey, path: str) -> str:
    """The default id of the photo at a relative `path`."""
    return key.hash("name", canonical(path))[:16].hex() + ".jpg"


def kept_id(path: str) -> str:
    """The id under `--keep-names`."""
    return unicodedata.normalize("NFC", path if path.endswith(".jpg") else path + ".jpg")


def check_place(key: Key, image_id: str, record: Record) -> None:
    """Raises if a cipher file lies under the opaque id of another photo, as when a server swaps two."""
    name = os.path.basename(image_id)
    if isinstance(key, OwnerKey) and re.fullmatch(r"[0-9a-f]{32}\.jpg", name):
        own = opaque_id(key, record.path)
        if name not in (own, os.path.basename(kept_id(record.path))):
            raise EvitError(f"it holds {printable_name(record.path)}, whose id is {own}: give it that name")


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


def sync_labels(folder: str | Path, key: OwnerKey) -> None:
    """Brings a folder's labels.csv and its sealed copy in step: one that is missing or behind is written."""
    plain, sealed, agreed = Path(folder, LABELS), Path(folder, SEALED_LABELS), agreed_labels(folder)
    ours = plain.read_bytes() if plain.is_file() else None
    try:
        theirs = gzip.decompress(decrypt_file(sealed, key).data) if sealed.exists() else None
    except EvitError as error:
        if ours is None or isinstance(error, WrongKeyError):
            raise EvitError(f"{sealed}, the copy of {LABELS}, cannot be opened: {error}") from None
        Trash(folder).keep(SEALED_LABELS)
        theirs = None
    copies = [None if data is None else Copy(hashlib.sha256(data).hexdigest()) for data in (ours, theirs)]
    verdict = decide(copies[0], copies[1], agreed)
    if verdict.is_conflict:
        raise EvitError(
            f"{plain} and its sealed copy {sealed} have both changed: move away the one that you do not want"
        )
    if ours is not None and verdict is Verdict.OURS:
        packed = gzip.compress(ours, compresslevel=1, mtime=0)
        parts = seal_original(key, Record.of(packed, f"{LABELS}.gz"), packed)
        write_cipher_file(Checksums(folder), SEALED_LABELS, parts, replacing=True)
    elif theirs is not None and verdict is Verdict.THEIRS:
        replace_file(plain, theirs)
    if (winner := copies[verdict is Verdict.THEIRS]) and [winner.version] != agreed:
        replace_file(Path(folder, LABELS_AGREED), winner.version.encode())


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
