"""The example tables of the JPEG standard (ITU-T T.81, annex K), which every cipher file uses."""

from functools import cache
from typing import NamedTuple

END_OF_BLOCK = 0x00
SIXTEEN_ZEROS = 0xF0
DC_SYMBOLS = bytes(range(12))
# In the order of the Huffman features.
AC_SYMBOLS = bytes(
    [*(run << 4 | size for run in range(16) for size in range(1, 11)), END_OF_BLOCK, SIXTEEN_ZEROS]
)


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

# At quality 50, in zig-zag order.
_LUMA_QUANTISERS = bytes.fromhex(
    "100b0c0e0c0a100e0d0e1211101318281a181616183123251d283a333d3c3933"
    "383740485c4e404457453738506d51575f626768673e4d71797064785c656763"
)
_CHROMA_QUANTISERS = bytes.fromhex("1112121815182f1a1a2f63423842").ljust(64, b"\x63")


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
