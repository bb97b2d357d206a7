"""The sealed index's manifest, batches and thumbnail packs. docs/format.md is the specification."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from jaxtyping import Float, Int8, UInt8

from evit_base.errors import EvitError
from evit_jax.cipher.codec import padme
from evit_jax.cipher.keys import ZERO_NONCE, OwnerKey, WrongKeyError
from evit_jax.search.parts import ManifestHeader, files_digest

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
