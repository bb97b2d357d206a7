"""One photo to one cipher file and back, in memory. docs/format.md is the specification.

The walker is imported where it is used: Numba takes half a second to load, and sealed files do not need it.
"""

import hashlib
import struct
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20

from evit_base.errors import EvitError
from evit_jax.cipher.keys import ZERO_NONCE, Key, OwnerKey, subkey
from evit_jax.jpeg.header import (
    ALL_SCHEMES,
    DEFAULT_QUALITY,
    DEFAULT_SCHEME,
    END_OF_IMAGE,
    MAX_JPEG_BYTES,
    MAX_RECORD_BYTES,
    RECORD_STEP,
    SCAN_START,
    SEALED,
    TAG_BYTES,
    DamagedError,
    Header,
    check_length,
    check_markers,
    read_header,
    read_scan,
    sealed_header,
)
from evit_jax.jpeg.rendition import Rendition, check_file_size, decode, render

_STREAMS = ("dc/y", "ac/y", "dc/cb", "ac/cb", "dc/cr", "ac/cr")
# 383 are used, and each is rejected less than once in ten million.
_DRAWS = 512
_ZEROS = memoryview(bytes(2 * MAX_JPEG_BYTES))

MAX_PATH_BYTES = 4096
_RECORD = struct.Struct(">qIQ32sH")
assert _RECORD.size + MAX_PATH_BYTES <= MAX_RECORD_BYTES


def _keystream(image_key: bytes, label: str) -> CipherContext:
    return Cipher(ChaCha20(subkey(image_key, label), bytes(16)), None).encryptor()


def _fill(image_key: bytes, stream: int, buffer: np.ndarray) -> None:
    _keystream(image_key, _STREAMS[stream]).update_into(_ZEROS[: len(buffer)], buffer.data)


def mcu_order(image_key: bytes) -> np.ndarray:
    """Under `shuffled`, the cipher's MCU `n` is the rendition's MCU `mcu_order(image_key)[n]`."""
    from evit_jax.jpeg.walker import fisher_yates

    draws = _keystream(image_key, "shuffle").update(_ZEROS[: 4 * _DRAWS])
    return fisher_yates(np.frombuffer(draws, ">u4").astype(np.int64))


def scramble(plain: bytes, image_key: bytes, scheme: str) -> bytes:
    """The paper's cipher on the VLIs of a rendition's scan, and under `shuffled` the shuffle of its MCUs."""
    from evit_jax.jpeg.walker import Scan

    scan = Scan.unstuff(plain).xor(partial(_fill, image_key))
    return (scan.reorder(mcu_order(image_key)) if scheme == "shuffled" else scan).stuff()


def unscramble(cipher: bytes, image_key: bytes, scheme: str) -> bytes:
    """The inverse of `scramble`."""
    from evit_jax.jpeg.walker import Scan

    scan = Scan.unstuff(cipher)
    if scheme == "shuffled":
        scan = scan.reorder(np.argsort(mcu_order(image_key)))
    return scan.xor(partial(_fill, image_key)).stuff()


class Record(NamedTuple):
    """What the first seal says of the original: relative path, modification time, size and SHA-256."""

    path: str
    mtime_ns: int
    size: int
    digest: bytes

    @classmethod
    def of(cls, photo: bytes, path: str, mtime_ns: int = 0) -> Self:
        return cls(path, mtime_ns, len(photo), hashlib.sha256(photo).digest())

    def pack(self) -> bytes:
        """Padded, to hide the path's length."""
        path = self.path.encode("utf-8", "surrogateescape")
        if len(path) > MAX_PATH_BYTES:
            raise EvitError(f"its path is over the limit of {MAX_PATH_BYTES:,} bytes: shorten it")
        packed = _RECORD.pack(*divmod(self.mtime_ns, 10**9), self.size, self.digest, len(path)) + path
        return packed + bytes(-len(packed) % RECORD_STEP)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        seconds, nanoseconds, size, digest, length = _RECORD.unpack_from(packed)
        path = packed[_RECORD.size :][: min(length, MAX_PATH_BYTES)].decode("utf-8", "surrogateescape")
        record = cls(path, seconds * 10**9 + nanoseconds, size, digest)
        if nanoseconds >= 10**9 or record.pack() != packed:
            raise DamagedError("a malformed record")
        return record


class Decrypted(NamedTuple):
    """A cipher file's content.

    Attributes:
        path: Relative, with slashes, and with no part that leads out of a folder.
        data: The original file; from a search-only cipher file, the rendition as a JPEG.
    """

    path: str
    data: bytes
    record: Record
    header: Header


def padme(length: int) -> int:
    """The length after Padmé padding, which adds at most 12% and hides the low bits."""
    exponent = max(length.bit_length() - 1, 0)
    mask = (1 << (exponent - exponent.bit_length())) - 1
    return (length + mask) & ~mask


def check_settings(scheme: str, quality: int, search_only: bool = False) -> None:
    """Raises unless the format can hold these settings. A sealed file has no use for the quality."""
    if scheme not in ALL_SCHEMES:
        raise EvitError(f"unknown scheme {scheme!r}: choose shuffled, paper or sealed")
    if scheme == SEALED and search_only:
        raise EvitError("a sealed file holds only its original: drop --search-only, or choose another scheme")
    if quality not in range(1, 101):
        raise EvitError(f"quality {quality} is out of range: choose from 1 to 100")


def _nonce(key: OwnerKey, header: Header, plain_scan: bytes, record: bytes) -> bytes:
    """Covers all that is encrypted under it, so a keystream is reused only for the very same file."""
    return key.hash("nonce", header.settings, header.fingerprint, plain_scan, record)


def _aead(image_key: bytes, label: str) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(subkey(image_key, f"seal/{label}"))


def _check_nonce(key: Key, header: Header, plain_scan: bytes, record: Record) -> None:
    """Whoever was given this image's key can make seals that verify, but not a nonce that does."""
    if isinstance(key, OwnerKey) and _nonce(key, header, plain_scan, record.pack()) != header.nonce:
        raise DamagedError("sealed again by a holder of its shared key")


def _parts(
    header: Header, after_header: bytes, record: bytes, original: bytes | None, image_key: bytes
) -> list[bytes]:
    header = header._replace(
        record_seal_length=len(record) + TAG_BYTES,
        original_seal_length=0 if original is None else padme(len(original)) + TAG_BYTES,
    )
    jpeg = header.pack() + after_header
    first = _aead(image_key, "record").encrypt(ZERO_NONCE, record, jpeg)
    if original is None:
        return [jpeg, first]
    padded = original.ljust(padme(len(original)), b"\0")
    return [jpeg, first, _aead(image_key, "original").encrypt(ZERO_NONCE, padded, first)]


def seal_original(key: OwnerKey, record: Record, original: bytes) -> list[bytes]:
    """The parts of a sealed file, in order. `original` is not decoded, so it can be any bytes."""
    check_file_size(len(original))
    header, packed = sealed_header(key.fingerprint), record.pack()
    header = header._replace(nonce=_nonce(key, header, b"", packed))
    return _parts(header, b"", packed, original, key.image_key(header))


def seal(
    key: OwnerKey,
    rendition: Rendition,
    record: Record,
    original: bytes | None,
    scheme: str,
    *,
    is_view: bool = False,
) -> list[bytes]:
    """The parts of a cipher file with a rendition, in order. With no `original` it is search-only."""
    packed = record.pack()
    header = Header(scheme, rendition.quality, original is None, is_view, rendition.portrait, key.fingerprint)
    header = header._replace(nonce=_nonce(key, header, rendition.scan, packed))
    image_key = key.image_key(header)
    scan = scramble(rendition.scan, image_key, scheme)
    header = header._replace(jpeg_length=SCAN_START + len(scan) + len(END_OF_IMAGE))
    return _parts(header, scan + END_OF_IMAGE, packed, original, image_key)


def encrypt_bytes(
    photo: bytes,
    key: OwnerKey,
    path: str = "photo.jpg",
    *,
    mtime_ns: int = 0,
    scheme: str | None = None,
    quality: int = DEFAULT_QUALITY,
    search_only: bool = False,
) -> bytes:
    """The cipher file of a photo. `path` and `mtime_ns` are what decryption restores.

    It is sealed, unless `scheme` or `search_only` asks for a keyless file.
    """
    if scheme is None:
        scheme = DEFAULT_SCHEME if search_only else SEALED
    check_settings(scheme, quality, search_only)
    if scheme == SEALED:
        return b"".join(seal_original(key, Record.of(photo, path, mtime_ns), photo))
    rendition, record = render(decode(photo), quality), Record.of(photo, path, mtime_ns)
    return b"".join(seal(key, rendition, record, None if search_only else photo, scheme))


def encrypt_query(photo: bytes, scheme: str = DEFAULT_SCHEME, quality: int = DEFAULT_QUALITY) -> bytes:
    """A search-only cipher file under a fresh key, which is then forgotten."""
    return encrypt_bytes(photo, OwnerKey.generate(), scheme=scheme, quality=quality, search_only=True)


def open_record(data: bytes, key: Key) -> Record:
    """Opens the first seal, which vouches for the JPEG part too. `data` may end after that seal."""
    header = read_header(data)
    check_markers(header, data)
    cipher, view = _aead(key.image_key(header), "record"), memoryview(data)
    first = view[header.jpeg_length :][: header.record_seal_length]
    try:
        record = Record.unpack(cipher.decrypt(ZERO_NONCE, first, view[: header.jpeg_length]))
    except InvalidTag:
        raise DamagedError("the first seal does not verify") from None
    # With a rendition this check needs the plain scan, so it waits for `decrypt_bytes`.
    if header.is_sealed:
        _check_nonce(key, header, b"", record)
    return record


def _open_original(data: bytes, header: Header, record: Record, image_key: bytes) -> bytes:
    seals = memoryview(data)[header.jpeg_length :]
    first, second = seals[: header.record_seal_length], seals[header.record_seal_length :]
    try:
        padded = _aead(image_key, "original").decrypt(ZERO_NONCE, second, first)
    except InvalidTag:
        raise DamagedError("the second seal does not verify") from None
    original = padded[: record.size]
    if (
        len(padded) != padme(record.size)
        or padded.count(0, record.size) != len(padded) - record.size
        or hashlib.sha256(original).digest() != record.digest
    ):
        raise DamagedError("the original does not match its record")
    return original


def check_path(path: str) -> str:
    """Returns `path` if it is relative and cannot climb."""
    if "\0" in path or any(part in ("", ".", "..") for part in path.split("/")):
        raise EvitError(
            f"its sealed path {path!r} could lead out of the output folder: do not trust this file"
        )
    return path


def _open(data: bytes, key: Key) -> tuple[Header, Record, Rendition | None, bytes]:
    """Verifies a whole cipher file. A sealed one has no rendition, and a search-only one no original."""
    header = read_header(data)
    check_length(header, len(data))
    record, image_key, rendition = open_record(data, key), key.image_key(header), None
    if not header.is_sealed:
        scan = unscramble(read_scan(data)[1], image_key, header.scheme)
        _check_nonce(key, header, scan, record)
        rendition = Rendition(scan, header.quality, header.portrait)
    check_path(record.path)
    original = b"" if header.search_only else _open_original(data, header, record, image_key)
    return header, record, rendition, original


def decrypt_bytes(data: bytes, key: Key) -> Decrypted:
    """Verifies a whole cipher file and opens it. Raises WrongKeyError, or another EvitError."""
    header, record, rendition, original = _open(data, key)
    if rendition is None or not header.search_only:
        return Decrypted(record.path, original, record, header)
    suffix = "" if record.path.lower().endswith((".jpg", ".jpeg")) else ".jpg"
    return Decrypted(record.path + suffix, rendition.jpeg(), record, header)


def reseal(data: bytes, old_key: OwnerKey, new_key: OwnerKey) -> list[bytes]:
    """The parts of a cipher file under another key, once it verifies. No picture is decoded."""
    header, record, rendition, original = _open(data, old_key)
    if rendition is None:
        return seal_original(new_key, record, original)
    kept = None if header.search_only else original
    return seal(new_key, rendition, record, kept, header.scheme, is_view=header.is_view)
