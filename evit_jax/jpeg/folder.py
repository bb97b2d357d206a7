"""What can be read from a cipher folder, or a server's, without a key: ids, headers and records."""

import errno
import hashlib
import logging
import os
import re
import secrets
import sqlite3
import unicodedata
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from evit_base.errors import EvitError, printable_name
from evit_base.locations import sha256_of
from evit_jax.jpeg.header import (
    HEADER_BYTES,
    SEALED_CAUSE,
    TAG_BYTES,
    SealedError,
    check_markers,
    is_cipher,
    read_cipher_jpeg,
    read_file_header,
    read_header,
)
from input_pipeline.shards import missing_shards

logger = logging.getLogger(__name__)

MAX_ID_BYTES = 4096

# Control characters would act on a terminal, and surrogates stand for bytes that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

DATABASE, IMAGES = "index.sqlite", "images"
_TABLES = ("images", "sealed_files")
_BUSY_SECONDS = 60

Unreadable = list[tuple[str, OSError]]

LABELS = "labels.csv"
VIEWS = "evit-views"
SHARDS = ".evit-shards"
ORIGINS = ".evit-origins"
DELETED = ".evit-deleted"
CHECKSUMS = ".evit-checksums"
#: The id of the sealed copy of labels.csv. It is a cipher file, but no photo, so no listing has it.
SEALED_LABELS = ".evit-labels"
#: Holds the SHA-256 that labels.csv had when it last equalled that copy.
LABELS_AGREED = ".evit-labels-agreed"
LOST_AND_FOUND = "lost+found"
# Our bookkeeping and partial files, and the resource forks that macOS leaves on other file systems.
IGNORED_PREFIXES = (".evit-", "._")

_VIEW_ID = re.compile(rf"{VIEWS}/[0-9]+/(.+)", re.DOTALL)
_ENTRY = np.dtype([("id", ">u8"), ("nonce", "u1", 32), ("kind", "u1"), ("value", "V32"), ("crc", ">u4")])
# An entry's value is a SHA-256 from a server, one from the key's holder, or the nonce of an earlier form.
_CLAIMED, _VERIFIED, _EARLIER_FORM = range(3)
_MARKER = re.compile(r"([0-9]{1,5})-of-([1-9][0-9]{0,4})")

Facts = dict[str, str | int | float | bool]
_RENDITION_FACTS = ("quality", "width", "height", "jpeg_bytes")


def check_id(image_id: str) -> str:
    """Returns `image_id` if it is a relative path that stays below any folder that it is joined to."""
    if _UNPRINTABLE.search(image_id):
        raise EvitError("an id must be UTF-8 text without control characters: rename the file")
    if len(image_id.encode()) > MAX_ID_BYTES:
        raise EvitError(f"an id has at most {MAX_ID_BYTES} bytes: use a shorter one")
    if {"", ".", ".."} & set(re.split(r"[/\\]", image_id)):
        raise EvitError("an id must be a relative path with no empty, '.' or '..' part, such as trip/1.jpg")
    return image_id


def refuse_address(path: str | os.PathLike[str]) -> None:
    """Raises if `path` is a URL, even one that has lost a slash by being made a Path."""
    if match := re.match(r"(?i)(https?|gs|s3):/+(?:[^/]*@)?(.*)", os.fspath(path)):
        url = printable_name(f"{match[1]}://{match[2]}")
        if match[1].lower() in ("gs", "s3"):
            raise EvitError(
                f"{url}: cipher files are read from a local folder; copy them, or mount the bucket"
            )
        raise EvitError(
            f"{url} is a server's address, where cipher files were expected: "
            f"give their folder, or fetch them with evit pull {url} CIPHER"
        )


def server_folder(folder: Path) -> Path | None:
    """The index that `folder` is, or whose store it is."""
    if os.path.isfile(folder / DATABASE):
        return folder
    real = folder.resolve()
    return real.parent if real.name == IMAGES and os.path.isfile(real.parent / DATABASE) else None


def served_files(index: Path) -> dict[str, str]:
    """The path of each file that the index would serve, by id. It writes nothing, and holds no server up."""
    database = index.absolute() / DATABASE
    # With no log there is no server, and any other way of reading would leave a log behind.
    mode = "mode=ro" if os.path.exists(f"{database}-wal") else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?{mode}", _BUSY_SECONDS, uri=True)) as connection:
            connection.execute("BEGIN")
            names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
            query = " UNION ALL ".join(
                f"SELECT id, folder, stored FROM {table} WHERE stored IS NOT NULL OR folder IS NOT NULL"
                for table in _TABLES
                if table in names or table == _TABLES[0]
            )
            return {
                image_id: f"{index}/{IMAGES}/{stored[:2]}/{stored}.jpg"
                if stored
                else f"{os.fsdecode(folder)}/{image_id}"
                for image_id, folder, stored in connection.execute(query)
            }
    except sqlite3.DatabaseError as error:
        raise OSError(errno.EIO, str(error), str(database)) from error


def view_id(photo_id: str, number: int) -> str:
    """The id of a photo's view. Views are numbered from 0."""
    return f"{VIEWS}/{number}/{photo_id}"


def photo_of(image_id: str) -> str | None:
    """The id of the photo that a view was made from; None for a photo."""
    match = _VIEW_ID.fullmatch(image_id)
    return match[1] if match else None


def _is_candidate(entry: os.DirEntry[str]) -> bool:
    if not entry.is_file():
        return False
    if entry.name.lower().endswith((".jpg", ".jpeg")):
        return True
    with open(entry.path, "rb") as file:
        return is_cipher(file.read(HEADER_BYTES))


def iter_cipher_ids(folder: str | Path, unreadable: Unreadable | None = None) -> Generator[str, None, None]:
    """`cipher_ids` in the file system's order, without holding them all.

    What cannot be looked into raises, unless there is an `unreadable` to add it to.
    """

    def note(name: str, error: OSError) -> None:
        if unreadable is None or not name:
            raise error
        unreadable.append((name, error))

    pending = [""]
    while pending:
        prefix = pending.pop()
        try:
            with os.scandir(os.path.join(folder, prefix) if prefix else folder) as entries:
                for entry in entries:
                    if entry.name.startswith(IGNORED_PREFIXES):
                        continue
                    try:
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(f"{prefix}{entry.name}/")
                        elif _is_candidate(entry):
                            yield prefix + entry.name
                    except OSError as error:
                        note(prefix + entry.name, error)
        except OSError as error:
            note(prefix.removesuffix("/"), error)


def cipher_ids(folder: str | Path) -> list[str]:
    """The sorted ids in a tree, views included: files named as JPEGs, and others that begin as ours do."""
    return sorted(iter_cipher_ids(folder))


@dataclass(frozen=True)
class CipherFiles:
    """The cipher files at a path: a cipher folder, the file `only` in one, or a server's folder.

    Attributes:
        served: For a server's folder, the path of each file, by the id that its database gives it.
        unreadable: What `ids` could not look into, by its path in `folder`. It may hide cipher files.
    """

    folder: Path
    only: str | None = None
    served: Mapping[str, str] | None = field(default=None, repr=False, compare=False)
    unreadable: Unreadable = field(default_factory=list, repr=False, compare=False)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        refuse_address(path)
        path = Path(path)
        if path.is_file():
            return cls(path.parent, path.name)
        if not path.is_dir():
            raise EvitError(f"{path}: no such cipher file or folder; check the path")
        if (index := server_folder(path)) is None:
            return cls(path)
        try:
            return cls(index, served=served_files(index))
        except OSError as error:
            # Originals must stay within reach of decrypt, which needs no ids.
            if path != index:
                logger.warning(
                    "%s: %s; so the files are read without their ids", error.filename, error.strerror
                )
                return cls(path)
            raise EvitError(
                f"{error.filename}: {error.strerror}; restore it from a backup, "
                f"or get the photos back with evit decrypt {index / IMAGES} OUT"
            ) from None

    def ids(self) -> Iterator[str]:
        """In no set order, views included."""
        if self.only is not None:
            return iter([self.only])
        self.unreadable.clear()
        if self.served is None:
            return iter_cipher_ids(self.folder, self.unreadable)
        return (image_id for image_id in self.served if image_id != SEALED_LABELS)

    def path(self, image_id: str) -> Path:
        """Where the file of one of `ids` is."""
        return self.folder / image_id if self.served is None else Path(self.served[image_id])

    def holds(self, image_id: str) -> bool:
        return os.path.isfile(self.folder / image_id) if self.served is None else image_id in self.served

    @property
    def is_whole(self) -> bool:
        """Whether `ids` has seen every file, so that one which it did not yield is gone."""
        return all(name == LOST_AND_FOUND for name, _ in self.unreadable)

    def failures(self) -> list[tuple[str, EvitError]]:
        """`unreadable`, for the caller to name as failed. The file system's own folder is only logged."""
        failures = []
        for name, error in self.unreadable:
            cause = f"cannot be read ({error.strerror}), so "
            if name == LOST_AND_FOUND:
                logger.warning("%s: %sit is passed over; it is the file system's own", name, cause)
            else:
                cure = "any cipher files there are left out: get the right to read it, and run again"
                failures.append((name, EvitError(cause + cure)))
        return failures


def as_files(folder: str | Path | CipherFiles) -> CipherFiles:
    """`folder`, which if it is a path holds each file under its id."""
    return folder if isinstance(folder, CipherFiles) else CipherFiles(Path(folder))


def refuse_only_sealed(folder: str | Path | CipherFiles, ids: Iterable[str]) -> None:
    """Raises if some of these photos are sealed and none is keyless. It reads up to the first that is."""
    files, sealed = as_files(folder), []
    for image_id in ids:
        with suppress(EvitError, OSError), open(files.path(image_id), "rb", buffering=0) as file:
            if not read_file_header(file).is_sealed:
                return
            sealed.append(image_id)
    if len(sealed) == 1:
        raise SealedError(f"{printable_name(str(files.path(sealed[0])))} is sealed, {SEALED_CAUSE}")
    if sealed:
        raise SealedError(f"all {len(sealed):,} cipher files in {files.folder} are sealed, {SEALED_CAUSE}")


def label_file(folder: str | Path) -> Path | None:
    """The folder's labels, if it has any. They list photos only: a view inherits its photo's row.

    Raises if a pull has brought them sealed, for without their splits the test photos would be trained on.
    """
    if (path := Path(folder, LABELS)).is_file():
        return path
    if Path(folder, SEALED_LABELS).is_file() and not agreed_labels(folder):
        raise EvitError(
            f"the labels and splits of {folder} are still sealed: open them with evit pull --key or "
            f"evit decrypt, or delete its {SEALED_LABELS} to do without"
        )
    return None


def agreed_labels(folder: str | Path) -> list[str]:
    """The SHA-256 that labels.csv had when it last equalled its sealed copy, if it ever did."""
    with suppress(FileNotFoundError):
        return Path(folder, LABELS_AGREED).read_text("ascii", "replace").split()
    return []


def has_unsealed_labels(folder: str | Path) -> bool:
    """Whether labels.csv is new or edited since a key last sealed it, so that a push cannot back it up."""
    return (path := Path(folder, LABELS)).is_file() and sha256_of(path) not in agreed_labels(folder)


def short_id(image_id: str) -> int:
    """The eight bytes that stand for an id in a folder's records."""
    name = unicodedata.normalize("NFC", image_id).encode("utf-8", "surrogateescape")
    return int.from_bytes(hashlib.sha256(name).digest()[:8])


def deletion_mark(folder: str | Path, image_id: str) -> Path:
    """The empty file which says that an id was deleted on purpose, and not lost. It outlives the trash."""
    return Path(folder, DELETED, f"{short_id(image_id):016x}")


class Checksums:
    """The SHA-256 that each version of a folder's files had when it was sound. It takes no key.

    An entry stays true whatever becomes of its file, so none is ever changed. Each writer appends to a file
    of its own, and needs no lock. Answers come from the entries as they were at the first question.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = folder
        self._own = Path(folder, CHECKSUMS, f"1-{secrets.token_hex(8)}")

    @cached_property
    def _entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The entries, their ids in order, and the rows that have those."""
        packed = bytearray()
        for path in self._own.parent.glob("1-*"):
            data = path.read_bytes()
            packed += data[: len(data) - len(data) % _ENTRY.itemsize]
        entries = np.frombuffer(packed, _ENTRY)
        rows = np.argsort(ids := entries["id"].astype(np.uint64))
        return entries, ids[rows], rows

    def _values(self, image_id: str, nonce: bytes, kind: int) -> Iterator[bytes]:
        entries, ids, rows = self._entries
        short = np.uint64(short_id(image_id))
        for entry in entries[rows[ids.searchsorted(short) : ids.searchsorted(short, "right")]]:
            # The nonce itself may have rotted. Those of two versions hardly ever share eight bytes.
            is_version = np.count_nonzero(entry["nonce"] == np.frombuffer(nonce, np.uint8)) >= 8
            if is_version and entry["kind"] == kind and zlib.crc32(entry.tobytes()[:-4]) == entry["crc"]:
                yield entry["value"].tobytes()

    def _append(self, image_id: str, nonce: bytes, kind: int, value: bytes) -> None:
        entry = short_id(image_id).to_bytes(8) + nonce + bytes([kind]) + value
        if not self._own.exists():
            self._own.parent.mkdir(exist_ok=True)
        with self._own.open("ab", buffering=0) as file:
            file.write(entry + zlib.crc32(entry).to_bytes(4))

    def expected(self, image_id: str, nonce: bytes, *, verified: bool = False) -> str | None:
        """The SHA-256, in hex, of the file with this id and this nonce in its header, if it is known.

        One that was recorded with the key wins, and with `verified` no other will do.
        """
        kinds = (_VERIFIED,) if verified else (_VERIFIED, _CLAIMED)
        return next((value.hex() for kind in kinds for value in self._values(image_id, nonce, kind)), None)

    def add(self, image_id: str, nonce: bytes, sha256: str, *, verified: bool = True) -> None:
        """Records a file. Call it before the file gets its name, so that a kill leaves none out.

        Args:
            verified: A key has made or opened the file, so it is not only a server that calls it sound.
        """
        self._append(image_id, nonce, _VERIFIED if verified else _CLAIMED, bytes.fromhex(sha256))

    def add_earlier_form(self, image_id: str, nonce: bytes, earlier: bytes) -> None:
        """Records that a file replaces one of the very same original, as under another scheme."""
        self._append(image_id, nonce, _EARLIER_FORM, earlier)

    def earlier_forms(self, image_id: str, nonce: bytes) -> set[str]:
        """The versions that a file has so replaced, directly or not: each nonce's first half, in hex."""
        found, pending = {nonce}, [nonce]
        while pending:
            pending += (new := set(self._values(image_id, pending.pop(), _EARLIER_FORM)) - found)
            found |= new
        return {earlier[:16].hex() for earlier in found - {nonce}}


def shard_marker(folder: str | Path, index: int, count: int) -> Path:
    """The file that is empty while a shard runs, and names its job once it is done."""
    return Path(folder, SHARDS, f"{index}-of-{count}")


def shard_jobs(folder: str | Path) -> dict[int, dict[int, str]]:
    """The content of every marker, by number of shards and then by shard."""
    jobs: dict[int, dict[int, str]] = {}
    for marker in Path(folder, SHARDS).glob("*"):
        if match := _MARKER.fullmatch(marker.name):
            jobs.setdefault(int(match[2]), {})[int(match[1])] = marker.read_text("ascii", "replace")
    return jobs


def check_complete(folder: str | Path) -> None:
    """Raises if `encrypt --shard` has written here and some shard is missing, unfinished or different."""
    for count, jobs in shard_jobs(folder).items():
        if missing := missing_shards({index for index, job in jobs.items() if job}, count):
            raise EvitError(
                f"{folder} is incomplete: shard {missing} is missing or unfinished; "
                "run evit encrypt with that --shard"
            )
        if odd := missing_shards({index for index, job in jobs.items() if job == jobs[0]}, count):
            raise EvitError(
                f"{folder} is incomplete: shard {odd} ran on other photos, key or options than "
                f"shard 0/{count}; run every shard with the same command"
            )


def inspect_file(path: str | Path) -> Facts:
    """The header's fields, and a summary of the features. Only a key can tell whether the file is genuine.

    A sealed file has no rendition, and so none of the facts about one.
    """
    refuse_address(path)
    if not Path(path).is_file():
        raise EvitError(f"{path}: not a file; give one cipher file")
    try:
        header = read_header(jpeg := read_cipher_jpeg(path))
        check_markers(header, jpeg)
        features = {} if header.is_sealed else _feature_facts(jpeg)
    except EvitError as error:
        raise EvitError(f"{path}: {error}") from None
    facts: Facts = {
        "version": header.version,
        "scheme": header.scheme,
        "quality": header.quality,
        "width": header.size[0],
        "height": header.size[1],
        "search_only": header.search_only,
        "is_view": header.is_view,
        "key_fingerprint": header.fingerprint.hex(),
        "nonce": header.nonce.hex(),
        "file_bytes": Path(path).stat().st_size,
        "jpeg_bytes": header.jpeg_length,
        "padded_record_bytes": header.record_seal_length - TAG_BYTES,
        "padded_original_bytes": max(header.original_seal_length - TAG_BYTES, 0),
    }
    if header.is_sealed:
        return {name: value for name, value in facts.items() if name not in _RENDITION_FACTS}
    return facts | features


def _feature_facts(jpeg: bytes) -> Facts:
    # Numba takes half a second to load, which a sealed file can do without.
    from evit_jax.jpeg.walker import read_features

    lengths, huffman = read_features(jpeg)
    return {
        "blocks": len(lengths),
        "huffman_codes": int(huffman.sum()),
        "mean_luma_vli_bits": round(float(lengths[:, :64].mean()), 3),
        "mean_chroma_vli_bits": round(float(lengths[:, 64:].mean()), 3),
    }
