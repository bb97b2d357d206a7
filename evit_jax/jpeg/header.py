"""The part of a cipher file that anyone can read. docs/format.md is its specification.

Every keyless file has the example tables of the JPEG standard (ITU-T T.81, annex K).
"""

import os
import struct
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

from evit_base.errors import EvitError

END_OF_BLOCK = 0x00
SIXTEEN_ZEROS = 0xF0
DC_SYMBOLS = bytes(range(12))
# In the order of the Huffman features.
AC_SYMBOLS = bytes(
    [*(run << 4 | size for run in range(16) for size in range(1, 11)), END_OF_BLOCK, SIXTEEN_ZEROS]
)

# At quality 50, in zig-zag order.
_LUMA_QUANTISERS = bytes.fromhex(
    "100b0c0e0c0a100e0d0e1211101318281a181616183123251d283a333d3c3933"
    "383740485c4e404457453738506d51575f626768673e4d71797064785c656763"
)
_CHROMA_QUANTISERS = bytes.fromhex("1112121815182f1a1a2f63423842").ljust(64, b"\x63")

# Of files with a rendition, and of sealed files.
VERSION, SEALED_VERSION = 1, 2
# The schemes that can be searched with no key.
SCHEMES = ("paper", "shuffled")
SEALED = "sealed"
ALL_SCHEMES = (*SCHEMES, SEALED)
SEALED_CAUSE = (
    "so there is nothing to read without a key: for keyless files, encrypt into another folder with "
    "--scheme shuffled; or make a sealed index with evit index CIPHER INDEX --key KEY --model siglip"
)
# Of keyless files, where those are asked for with no scheme.
DEFAULT_SCHEME = "shuffled"
DEFAULT_QUALITY = 100
LANDSCAPE, PORTRAIT = (192, 128), (128, 192)
END_OF_IMAGE = b"\xff\xd9"
_APP9, _SIGNATURE = 0xE9, b"EViT\0"
_FIELDS = struct.Struct(">4B8s32s3I")
_SEARCH_ONLY, _VIEW, _PORTRAIT = 1, 2, 4
TAG_BYTES = 16
RECORD_STEP = 256
MAX_RECORD_BYTES = 17 * RECORD_STEP
MAX_ORIGINAL_BYTES = 512 << 20
# Above the longest scan that the tables can code, even were every byte stuffed.
MAX_JPEG_BYTES = 512 << 10
MAX_CIPHER_BYTES = MAX_JPEG_BYTES + MAX_RECORD_BYTES + MAX_ORIGINAL_BYTES + 2 * TAG_BYTES


class HuffmanTable(NamedTuple):
    """`counts[n]` codes have n + 1 bits. `symbols` are in the order of their codes."""

    counts: bytes
    symbols: bytes

    def codes(self) -> list[tuple[int, int, int]]:
        """Each symbol, its code, and the code's length in bits."""
        lengths = [length for length, count in enumerate(self.counts, 1) for _ in range(count)]
        codes, aligned = [], 0
        for symbol, length in zip(self.symbols, lengths, strict=True):
            codes.append((symbol, aligned >> (16 - length), length))
            aligned += 1 << (16 - length)
        return codes


def _ac_table(counts: str, short_symbols: str) -> HuffmanTable:
    """The symbols with 16-bit codes are all the others, ascending."""
    short = bytes.fromhex(short_symbols)
    return HuffmanTable(bytes.fromhex(counts), short + bytes(sorted(set(AC_SYMBOLS) - set(short))))


LUMA_DC = HuffmanTable(bytes.fromhex("00010501010101010100000000000000"), DC_SYMBOLS)
CHROMA_DC = HuffmanTable(bytes.fromhex("00030101010101010101010000000000"), DC_SYMBOLS)
LUMA_AC = _ac_table(
    "0002010303020403050504040000017d",
    "01020300041105122131410613516107227114328191a1082342b1c11552d1f02433627282",
)
CHROMA_AC = _ac_table(
    "00020102040403040705040400010277",
    "000102031104052131061241510761711322328108144291a1b1c109233352f0156272d10a162434e125f1",
)
HUFFMAN_TABLES = (LUMA_DC, LUMA_AC, CHROMA_DC, CHROMA_AC)


def segment(marker: int, body: bytes) -> bytes:
    """A JPEG marker segment."""
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def _quantisers(base: bytes, quality: int) -> bytes:
    percent = 5000 // quality if quality < 50 else 200 - 2 * quality
    return bytes(min(max((step * percent + 50) // 100, 1), 255) for step in base)


@cache
def frame_segments(quality: int, width: int, height: int) -> bytes:
    """Everything from the quantisers to the start of the scan, for a baseline 4:4:4 picture."""
    frame = b"\x08" + height.to_bytes(2) + width.to_bytes(2) + bytes.fromhex("03 011100 021101 031101")
    return b"".join(
        [
            segment(0xDB, b"\x00" + _quantisers(_LUMA_QUANTISERS, quality)),
            segment(0xDB, b"\x01" + _quantisers(_CHROMA_QUANTISERS, quality)),
            segment(0xC0, frame),
            *(
                segment(0xC4, bytes([slot]) + table.counts + table.symbols)
                for slot, table in zip((0x00, 0x10, 0x01, 0x11), HUFFMAN_TABLES, strict=True)
            ),
            segment(0xDA, bytes.fromhex("03 0100 0211 0311 003f00")),
        ]
    )


JFIF = b"\xff\xd8" + segment(0xE0, b"JFIF\0\x01\x01\0\0\x01\0\x01\0\0")
_FIELDS_START = len(JFIF) + 4 + len(_SIGNATURE)

HEADER_BYTES = _FIELDS_START + _FIELDS.size
SCAN_START = HEADER_BYTES + len(frame_segments(100, *LANDSCAPE))


class DamagedError(EvitError):
    """A cipher file was cut or changed."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"damaged cipher file ({cause}): restore it from a copy, or encrypt its photo again")


class SealedError(EvitError):
    """A sealed file was given to a job that has no key."""


class Header(NamedTuple):
    """The public fields of a cipher file. The lengths, in bytes, are of its three parts in turn.

    A sealed file has no rendition: its quality is 0, it has no flags, and its JPEG part is the header alone.
    """

    scheme: str
    quality: int
    search_only: bool
    is_view: bool
    portrait: bool
    fingerprint: bytes
    nonce: bytes = bytes(32)
    jpeg_length: int = 0
    record_seal_length: int = 0
    original_seal_length: int = 0

    @property
    def is_sealed(self) -> bool:
        return self.scheme == SEALED

    @property
    def version(self) -> int:
        """Of the format."""
        return SEALED_VERSION if self.is_sealed else VERSION

    @property
    def size(self) -> tuple[int, int]:
        """The rendition's width and height."""
        return PORTRAIT if self.portrait else LANDSCAPE

    @property
    def file_length(self) -> int:
        return self.jpeg_length + self.record_seal_length + self.original_seal_length

    @property
    def settings(self) -> bytes:
        """The version, scheme, flags and quality, as they are stored."""
        flags = self.search_only * _SEARCH_ONLY | self.is_view * _VIEW | self.portrait * _PORTRAIT
        return bytes([self.version, ALL_SCHEMES.index(self.scheme), flags, self.quality])

    def pack(self) -> bytes:
        """The `SCAN_START` bytes before the scan, or the `HEADER_BYTES` of a sealed file."""
        lengths = self.jpeg_length, self.record_seal_length, self.original_seal_length
        fields = _FIELDS.pack(*self.settings, self.fingerprint, self.nonce, *lengths)
        start = JFIF + segment(_APP9, _SIGNATURE + fields)
        return start if self.is_sealed else start + frame_segments(self.quality, *self.size)


def sealed_header(fingerprint: bytes) -> Header:
    """The header of a sealed file, but for its nonce and the lengths of its seals."""
    return Header(SEALED, 0, False, False, False, fingerprint, jpeg_length=HEADER_BYTES)


def is_cipher(data: bytes) -> bool:
    """Whether `data` starts as a cipher file of any version does."""
    return data.startswith(JFIF + bytes([0xFF, _APP9])) and data.startswith(_SIGNATURE, len(JFIF) + 4)


def read_header(data: bytes) -> Header:
    """Parses the first `HEADER_BYTES` bytes of a cipher file, or raises EvitError."""
    data = bytes(data[:HEADER_BYTES])
    if not is_cipher(data):
        if len(data) < _FIELDS_START and JFIF.startswith(data[: len(JFIF)]):
            raise DamagedError("cut short" if data else "empty")
        if data.startswith(b"\xff\xd8\xff"):
            raise EvitError("a plain JPEG, not a cipher file: encrypt it first with evit encrypt")
        raise EvitError("not a JPEG, so not a cipher file: cipher files are made by evit encrypt")
    if len(data) > _FIELDS_START and (version := data[_FIELDS_START]) > SEALED_VERSION:
        raise EvitError(
            f"cipher format version {version} is newer than version {SEALED_VERSION}: upgrade evit-jax"
        )
    if len(data) < HEADER_BYTES:
        raise DamagedError("cut short")
    version, scheme, flags, quality, *rest = _FIELDS.unpack_from(data, _FIELDS_START)
    if scheme >= len(ALL_SCHEMES) or flags > 7:
        raise DamagedError("a header field is out of range")
    switches = bool(flags & _SEARCH_ONLY), bool(flags & _VIEW), bool(flags & _PORTRAIT)
    header = Header(ALL_SCHEMES[scheme], quality, *switches, *rest)
    if header.is_sealed:
        rendition_fits = (flags, quality, header.jpeg_length) == (0, 0, HEADER_BYTES)
    else:
        shortest = SCAN_START + len(END_OF_IMAGE) + 1
        rendition_fits = 1 <= quality <= 100 and shortest <= header.jpeg_length <= MAX_JPEG_BYTES
    record, original = header.record_seal_length - TAG_BYTES, header.original_seal_length - TAG_BYTES
    if not (
        version == header.version
        and rendition_fits
        and record in range(RECORD_STEP, MAX_RECORD_BYTES + 1, RECORD_STEP)
        and (header.original_seal_length == 0 if header.search_only else 0 <= original <= MAX_ORIGINAL_BYTES)
        and (header.search_only or not header.is_view)
    ):
        raise DamagedError("a header field is out of range")
    return header


def check_length(header: Header, length: int) -> None:
    """Raises unless `length` is that of the whole file which `header` begins."""
    if length != header.file_length:
        cause = "cut short" if length < header.file_length else "too long"
        raise DamagedError(f"{cause}: {length:,} bytes instead of {header.file_length:,}")


def check_markers(header: Header, data: bytes) -> None:
    """Raises unless `data` holds the JPEG part, with the markers and tables that its `header` implies."""
    if len(data) < header.jpeg_length:
        raise DamagedError("cut short")
    start, end = header.pack(), b"" if header.is_sealed else END_OF_IMAGE
    if data[: len(start)] != start or data[header.jpeg_length - len(end) : header.jpeg_length] != end:
        raise DamagedError("its JPEG markers were changed")


def refuse_sealed(header: Header) -> None:
    """Raises SealedError if the file has no rendition."""
    if header.is_sealed:
        raise SealedError(f"this file is sealed, {SEALED_CAUSE}")


def read_scan(data: bytes) -> tuple[Header, bytes]:
    """The header and the entropy-coded bytes of a cipher file, or of its JPEG part alone."""
    header = read_header(data)
    refuse_sealed(header)
    check_markers(header, data)
    return header, data[SCAN_START : header.jpeg_length - len(END_OF_IMAGE)]


def read_file_header(file: BinaryIO) -> Header:
    """The header of an open cipher file, which is left at its start."""
    return read_header(os.pread(file.fileno(), HEADER_BYTES, 0))


def read_cipher_jpeg(path: str | Path) -> bytes:
    """Reads the JPEG part of a cipher file, which is all that search needs.

    The file must be whole, or be that part alone. A sealed file must be whole, and gives its header.
    """
    with open(path, "rb", buffering=0) as file:
        header = read_file_header(file)
        if (length := os.fstat(file.fileno()).st_size) != header.jpeg_length or header.is_sealed:
            check_length(header, length)
        return file.read(header.jpeg_length)
