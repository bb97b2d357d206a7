"""A sealed index as it is stored: its manifest, batches and thumbnail packs, in a folder or on a server.

docs/format.md is the specification. Neither place is trusted. What this machine has seen there shows when an
index is rolled back or hidden, and keeps keyless queries from a server that has held anything sealed.
"""

import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import platformdirs
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from jaxtyping import Float, Int8, UInt8

from evit_base.errors import EvitError, printable_name
from evit_base.locations import cache_folder
from evit_base.outputs import atomic_file, check_writable, replace_file
from evit_jax.cipher.codec import padme
from evit_jax.cipher.keys import ZERO_NONCE, OwnerKey, WrongKeyError
from evit_jax.client.connection import Connection, ServerError
from evit_jax.jpeg.folder import LOST_AND_FOUND, check_id, server_folder
from evit_jax.jpeg.header import MAX_CIPHER_BYTES, read_header
from evit_jax.search.protocol import (
    MAX_MANIFEST_BYTES,
    MAX_PART_BYTES,
    ManifestHeader,
    digest_of,
    files_digest,
    version_of,
)
from evit_jax.search.store import MANIFEST, PARTS, SERVED, FileStore, PartStore, is_sealed_index

Kind = Literal["manifest", "batch", "thumbnails"]
#: A tiny grey picture of a photo, by which its copies are told from photos that are merely alike.
Sketch = UInt8[np.ndarray, "16 16"]
SKETCH_SIDE = 16
_SALT_BYTES = 32
# The size of a lone thumbnail would tell of its picture.
_LEAST_PACK_BYTES = 32 << 10


class Sealer(NamedTuple):
    """Seals the files of the index with this `id`: some JSON and some bytes, each under its own key."""

    key: OwnerKey
    id: str

    def _cipher(self, salt: bytes) -> ChaCha20Poly1305:
        return ChaCha20Poly1305(self.key.hash("index", salt))

    def _context(self, kind: Kind, public: bytes) -> bytes:
        return f"{kind} {self.id}\n".encode() + public

    def seal(self, kind: Kind, fields: Any, data: bytes = b"", public: bytes = b"", least: int = 0) -> bytes:
        """`public` is vouched for, and neither hidden nor stored. `least` is a floor for the padding."""
        plain = json.dumps(fields, separators=(",", ":")).encode() + b"\n" + data
        salt, padded = secrets.token_bytes(_SALT_BYTES), plain.ljust(padme(max(len(plain), least)), b"\0")
        return salt + self._cipher(salt).encrypt(ZERO_NONCE, padded, self._context(kind, public))

    def open(self, kind: Kind, box: bytes, public: bytes = b"") -> tuple[Any, memoryview]:
        """The fields, and the data with its padding."""
        cipher, sealed = self._cipher(box[:_SALT_BYTES]), memoryview(box)[_SALT_BYTES:]
        try:
            plain = cipher.decrypt(ZERO_NONCE, sealed, self._context(kind, public))
        except InvalidTag:
            raise EvitError(
                f"its {kind} was damaged or changed: restore the index from a copy, or make a new one"
            ) from None
        end = plain.index(b"\n")
        return json.loads(plain[:end]), memoryview(plain)[end + 1 :]


class Row(NamedTuple):
    """One photo. `pack` is the SHA-256 of the part that holds its thumbnail."""

    id: str
    version: str
    path: str
    date: str
    pack: str
    vector: Int8[np.ndarray, " dim"]
    sketch: Sketch


class Batch(NamedTuple):
    """A batch's entry in the manifest: its SHA-256, its packs', and its rows' ids and versions."""

    digest: str
    packs: list[str]
    ids: list[str]
    versions: list[str]


@dataclass(frozen=True)
class Manifest:
    """An index's table of contents.

    Attributes:
        model: What `load_pretrained` takes.
        revision: The SHA-256 of its weights.
        folders: Where the cipher files were: from the index, and from the root.
        unsearchable: The version of each sound file that holds no picture that we can decode, by id.
    """

    header: ManifestHeader
    model: str
    revision: str
    dim: int
    reads_words: bool
    folders: list[str] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    unsearchable: dict[str, str] = field(default_factory=dict)

    @classmethod
    def new(cls, key: OwnerKey, model: str, revision: str, dim: int, reads_words: bool) -> Self:
        return cls(
            ManifestHeader(key.fingerprint.hex(), secrets.token_hex(16), [], []),
            model,
            revision,
            dim,
            reads_words,
        )

    def versions(self) -> dict[str, str]:
        """Every file's version, by id."""
        rows = (pair for batch in self.batches for pair in zip(batch.ids, batch.versions, strict=True))
        return dict(rows) | self.unsearchable

    def seal(self, key: OwnerKey) -> bytes:
        parts = sorted(part for batch in self.batches for part in (batch.digest, *batch.packs))
        line = self.header._replace(parts=parts, files=files_digest(self.versions())).line()
        fields = vars(self) | {"batches": [batch._asdict() for batch in self.batches]}
        del fields["header"]
        return line + Sealer(key, self.header.id).seal("manifest", fields, public=line)

    @classmethod
    def open(cls, sealed: bytes, key: OwnerKey) -> Self:
        header = ManifestHeader.read(sealed)
        if header.key != key.fingerprint.hex():
            raise WrongKeyError(
                f"wrong key: its sealed index is under key {header.key}, not {key.fingerprint.hex()}; "
                "pass that key's file as --key, or --keyless for a server's keyless search"
            )
        line = header.line()
        fields, _ = Sealer(key, header.id).open("manifest", sealed[len(line) :], line)
        return cls(header, **fields | {"batches": [Batch(**batch) for batch in fields["batches"]]})


def quantised(vectors: Float[np.ndarray, "n dim"]) -> Int8[np.ndarray, "n dim"]:
    """Each vector with its largest value at 127. A cosine needs no scale, so none is kept."""
    return np.rint(vectors * (127 / np.abs(vectors).max(axis=1, keepdims=True))).astype(np.int8)


def seal_batch(sealer: Sealer, rows: Sequence[Row]) -> tuple[bytes, list[str]]:
    """The part, and the packs that it numbers."""
    numbers = {pack: number for number, pack in enumerate(dict.fromkeys(row.pack for row in rows))}
    fields = {
        "paths": [row.path for row in rows],
        "dates": [row.date for row in rows],
        "packs": [numbers[row.pack] for row in rows],
    }
    data = b"".join([*(row.vector.tobytes() for row in rows), *(row.sketch.tobytes() for row in rows)])
    return sealer.seal("batch", fields, data), list(numbers)


class Columns(NamedTuple):
    """A batch's content, with the fields of `Row`."""

    ids: list[str]
    versions: list[str]
    paths: list[str]
    dates: list[str]
    packs: list[str]
    vectors: Int8[np.ndarray, "n dim"]
    sketches: UInt8[np.ndarray, "n 16 16"]

    def rows(self) -> list[Row]:
        return [Row(*values) for values in zip(*self, strict=True)]


def open_batch(sealer: Sealer, part: bytes, batch: Batch, dim: int) -> Columns:
    fields, data = sealer.open("batch", part)
    vectors = np.frombuffer(data, np.int8, len(batch.ids) * dim).reshape(-1, dim)
    sketches = np.frombuffer(data, np.uint8, len(batch.ids) * SKETCH_SIDE**2, vectors.size).reshape(
        -1, SKETCH_SIDE, SKETCH_SIDE
    )
    packs = [batch.packs[number] for number in fields["packs"]]
    return Columns(batch.ids, batch.versions, fields["paths"], fields["dates"], packs, vectors, sketches)


def seal_pack(sealer: Sealer, thumbnails: Mapping[str, bytes]) -> bytes:
    lengths = [[image_id, len(jpeg)] for image_id, jpeg in thumbnails.items()]
    return sealer.seal("thumbnails", lengths, b"".join(thumbnails.values()), least=_LEAST_PACK_BYTES)


def open_pack(sealer: Sealer, part: bytes) -> dict[str, bytes]:
    """Thumbnails by id."""
    (lengths, data), thumbnails = sealer.open("thumbnails", part), {}
    for image_id, length in lengths:
        thumbnails[image_id], data = bytes(data[:length]), data[length:]
    return thumbnails


_NOTE_VERSION = 1
_SEALED_FILES = ".only-sealed"


class ManifestVersion(NamedTuple):
    """An index's id, and a manifest's counter and SHA-256."""

    id: str
    counter: int
    digest: str

    @classmethod
    def of(cls, manifest: bytes) -> Self:
        header = ManifestHeader.read(manifest)
        return cls(header.id, header.counter, digest_of(manifest))

    def objection(self, manifest: bytes) -> str | None:
        """Why `manifest` is neither this one nor a later one of the same line, if it is not."""
        header = ManifestHeader.read(manifest)
        if header.id != self.id:
            return "is another index than"
        if header.counter < self.counter:
            return f"is at update {header.counter}, which is older than update {self.counter} of"
        if digest_of(manifest) != self.digest and not header.follows(self.counter, self.digest):
            return "has had other updates than"
        return None


def place_name(place: str) -> str:
    """A file name for a URL or a real path."""
    return digest_of(os.fsencode(place))[:32]


class History:
    """What this machine knows of a place. A server's `info` adds its store's id, which no address changes."""

    def __init__(self, place: str, info: Mapping[str, Any] | None = None) -> None:
        names = [place, f"store {info['store']!a}"] if info and info.get("store") else [place]
        self._folders = [platformdirs.user_state_path("evit-jax") / "seen" / place_name(n) for n in names]

    @property
    def had_index(self) -> bool:
        """Whether there has been a sealed index here, under any key."""
        return any(map(os.path.isdir, self._folders))

    @property
    def had_sealed(self) -> bool:
        """Whether there has been a sealed index here, or a sealed folder has been pushed."""
        return self.had_index or any(os.path.exists(f"{folder}{_SEALED_FILES}") for folder in self._folders)

    def _write(self, suffix: str, note: bytes = b"") -> None:
        for path in (Path(f"{folder}{suffix}") for folder in self._folders):
            try:
                if not path.is_file() or path.read_bytes() != note:
                    replace_file(path, note)
            except OSError as error:
                raise EvitError(
                    f"cannot write {path} ({error.strerror}), without which a rollback would go unnoticed: "
                    "set XDG_STATE_HOME to a folder that can be written"
                ) from None

    def note_index(self) -> None:
        self._write("/expected")

    def note_files(self) -> None:
        """Records that a sealed folder goes to this server, which then gets no keyless query unasked."""
        self._write(_SEALED_FILES)

    def remember(self, manifest: bytes) -> None:
        note = json.dumps({"version": _NOTE_VERSION} | ManifestVersion.of(manifest)._asdict())
        self._write(f"/{ManifestHeader.read(manifest).key}.json", note.encode())

    def recall(self, fingerprint: str) -> Iterator[ManifestVersion]:
        """The last manifest under this key, by each of the place's names."""
        for path in filter(os.path.isfile, (folder / f"{fingerprint}.json" for folder in self._folders)):
            try:
                fields = json.loads(path.read_bytes())
                yield ManifestVersion(str(fields["id"]), int(fields["counter"]), str(fields["digest"]))
            except (ValueError, KeyError, TypeError):
                raise EvitError(
                    f"{path}, the note of the last index seen, is damaged: pass --new-index"
                ) from None

    def check(self, manifest: bytes) -> None:
        """Raises unless a manifest follows the last one seen here."""
        for seen in self.recall(ManifestHeader.read(manifest).key):
            if objection := seen.objection(manifest):
                raise EvitError(
                    f"its sealed index {objection} the one that this machine saw there, so it may have been "
                    "rolled back or swapped: put the latest back, or pass --new-index to accept this one"
                )


class Folder:
    """What `evit index` wrote, or the folder of a server that it was pushed to. `name` is its real path."""

    def __init__(self, path: str | Path) -> None:
        self.name = os.path.realpath(path)
        self._served = Path(self.name, SERVED, MANIFEST).is_file()
        self.store = PartStore(Path(self.name, SERVED if self._served else ""))
        self.history = History(self.name)
        self.has_index = (self.store.folder / MANIFEST).is_file()

    def manifest(self) -> bytes | None:
        return self.store.manifest()

    def part(self, digest: str) -> bytes:
        if (part := self.store.part(digest)) is None:
            raise EvitError(f"{self.name}: its part {digest} is missing or damaged: mend it with evit index")
        return part

    def file(self, image_id: str, folders: Sequence[str]) -> bytes:
        """What lies where the cipher file should. `folders` are the manifest's, and may be a server's."""
        for folder in (Path(self.name, each) for each in (["", *folders] if self._served else folders)):
            if served := server_folder(folder):
                with FileStore(served) as store:
                    if store.entry(image_id):
                        return store.fetch(image_id)
            elif (path := folder / check_id(image_id)).is_file() and path.stat().st_size <= MAX_CIPHER_BYTES:
                return path.read_bytes()
        raise EvitError(f"its cipher file is not in {folders[-1]}: restore it, or run evit index where it is")


class Server:
    """An `evit serve`. What is fetched of the index is cached, still sealed."""

    def __init__(self, connection: Connection) -> None:
        self.name, self.connection = connection.url, connection
        self._cache = PartStore(cache_folder() / "sealed" / place_name(self.name))

    @cached_property
    def info(self) -> dict[str, Any]:
        """What it announces. A sealed index is noted at once, so that it cannot later be denied."""
        if (info := self.connection.info()).get("sealed_index") is not None:
            History(self.name, info).note_index()
        return info

    @property
    def history(self) -> History:
        return History(self.name, self.info)

    @property
    def has_index(self) -> bool:
        """Whether it has a sealed index, or should have."""
        return self.history.had_index

    def manifest(self) -> bytes | None:
        if (digest := self.info.get("sealed_index")) is None:
            return None
        if (cached := self._cache.manifest()) and digest_of(cached) == digest:
            return cached
        return self.connection.request("GET", "/sealed/manifest", limit=MAX_MANIFEST_BYTES)

    def cache(self, manifest: bytes) -> None:
        """Keeps a manifest that has passed every check, and drops the cached parts that it does not list."""
        if self._cache.manifest() == manifest:
            return
        with suppress(OSError):
            with atomic_file(self._cache.folder / MANIFEST, durable=False) as file:
                file.write(manifest)
            self._cache.prune(set(ManifestHeader.read(manifest).parts))

    def part(self, digest: str) -> bytes:
        if (part := self._cache.part(digest)) is None:
            part = self.download(digest)
            with suppress(OSError):
                self._cache.put(part, durable=False)
        return part

    def download(self, digest: str) -> bytes:
        """`part`, past the cache."""
        part = None
        try:
            part = self.connection.request("GET", f"/sealed/parts/{digest}", limit=MAX_PART_BYTES)
        except ServerError as error:
            if error.status != 404:
                raise
        if part is None or digest_of(part) != digest:
            raise EvitError(
                f"{self.name} has lost or changed a part of its sealed index: unless the index was being "
                "updated just now, mend it with evit push --index"
            )
        return part

    def file(self, image_id: str, folders: Sequence[str]) -> bytes:
        return self.connection.fetch(image_id)


Place = Folder | Server


def is_url(place: str | Path) -> bool:
    """Raises for an address that lacks its scheme."""
    if re.fullmatch(r"[\w.-]+:\d+/?", str(place)) and not os.path.exists(place):
        raise EvitError(f"there is no folder {place}: start a server's address with http:// or https://")
    return "://" in str(place)


@contextmanager
def open_place(place: str | Path, token: str | None = None, ca_file: Path | None = None) -> Iterator[Place]:
    if is_url(place):
        with Connection(str(place), token, ca_file) as connection:
            yield Server(connection)
    else:
        yield Folder(place)


def manifest_header(place: Place, manifest: bytes, *, check: bool = False) -> ManifestHeader:
    """A manifest's first line. With `check`, it must follow the last one that this machine saw there."""
    try:
        if check:
            place.history.check(manifest)
        return ManifestHeader.read(manifest)
    except EvitError as error:
        raise EvitError(f"{printable_name(place.name)}: {error}") from None


def fetch_version(place: Place, image_id: str, folders: Sequence[str], version: str, command: str) -> bytes:
    """A cipher file, if it claims this `version`. `command` is what would make its place expect another."""
    data = place.file(image_id, folders)
    if version_of(read_header(data)) != version:
        raise EvitError(
            "its cipher file is not the one that was indexed, so it may have been swapped or rolled "
            f"back: if you changed the photo, run evit index and {command} again"
        )
    return data


def check_index_folder(index: str | Path, parts: Iterable[str] | None = None) -> Path:
    """Raises unless `index` can be written, and holds nothing or `is_sealed_index` with these `parts`."""
    if "://" in str(index):
        raise EvitError(f"{index} is no folder: make the index here, and send it with evit push --index")
    if (index := Path(index)).is_file():
        raise EvitError(f"{index} is a file, and an index is a folder: give a new name")
    names = {path.name for folder in (index, index / PARTS) for path in folder.glob("[!.]*")}
    if names - {PARTS, LOST_AND_FOUND} and not is_sealed_index(index, parts):
        raise EvitError(f"{index} is not a sealed index and holds other files: give a new or empty folder")
    check_writable(index)
    return index
