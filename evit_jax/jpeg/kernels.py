"""The compiled loops over a scan's bits. They release the GIL, and stay in bounds on any bytes.

They share one file because Numba's cache does not notice a change to a function in another.
An unstuffed scan is an array of big-endian 32-bit words, followed by `SLACK` zero words.
Indices are unsigned, which spares Numba a test for negative ones.
"""

import numpy as np
from numba import njit, uint64

from evit_jax.jpeg.tables import HUFFMAN_TABLES

MCUS = 384
# A block is at most 1,660 bits, so the walks need test for the end only once a block.
SLACK = 64
OK, MARKER, BAD_CODE, LONG_BLOCK, SHORT_SCAN, LEFT_OVER = range(6)

_kernel = njit(cache=True, nogil=True)


def _decoding_table() -> np.ndarray:
    """Entries are `symbol << 8 | bits of code and VLI`, or 0 for no code.

    Each Huffman table gets 2,048, few enough for the first-level cache: 1,024 by the next 10 bits,
    then 1,024 for the longer codes, which all begin with six ones, by the 10 bits after those.
    """
    entries = np.zeros((len(HUFFMAN_TABLES), 2, 1024), np.uint16)
    for halves, table in zip(entries, HUFFMAN_TABLES, strict=True):
        for symbol, code, length in table.codes():
            spare = (10 if length <= 10 else 16) - length
            first = (code << spare) & 1023
            halves[int(length > 10), first : first + (1 << spare)] = symbol << 8 | length + (symbol & 15)
    return entries.ravel()


DECODING = _decoding_table()


@njit(inline="always")
def _next_symbol(
    words: np.ndarray, decoding: np.ndarray, table: int, window: int, held: int, word: int
) -> tuple[int, int, int, int, int]:
    """Returns the symbol and the bits that it took (0 for a bad code), then the reader's new state.

    `window` has `held` bits at its top. Or-ing in the next word twice is harmless, so the refill
    needs no branch, which would be mispredicted once in every few symbols.
    """
    window |= (uint64(words[word]) << uint64(32)) >> held
    word += (held >> uint64(5)) ^ uint64(1)
    held |= uint64(32)
    entry = uint64(decoding[table + (window >> uint64(54))])
    if entry == 0:
        entry = uint64(decoding[table + uint64(1024) + ((window >> uint64(48)) & uint64(1023))])
    taken = entry & uint64(63)
    return entry >> uint64(8), taken, window << taken, held - taken, word


@njit(inline="always")
def _peek(words: np.ndarray, position: int) -> int:
    """At least 32 bits from `position` on, at the top of 64."""
    word = position >> uint64(5)
    pair = uint64(words[word]) << uint64(32) | uint64(words[word + uint64(1)])
    return pair << (position & uint64(31))


@njit(inline="always")
def _flip(words: np.ndarray, position: int, count: int, bits: int) -> None:
    """XORs `bits` into the `count` bits (1 to 32) at `position`."""
    word = position >> uint64(5)
    pair = bits << (uint64(64) - (position & uint64(31)) - count)
    words[word] ^= pair >> uint64(32)
    words[word + uint64(1)] ^= pair


@njit(inline="always")
def _ending(words: np.ndarray, position: int, bits: int) -> int:
    """After the last block there may be only the ones that fill its byte."""
    spare = bits - position
    if spare > 7 or (spare and ~_peek(words, position) >> (uint64(64) - spare)):
        return LEFT_OVER
    return OK


@_kernel
def to_words(octets: np.ndarray) -> np.ndarray:
    """Big-endian words of bytes whose number is a multiple of four."""
    words = np.empty(len(octets) // 4, np.uint32)
    native = octets.view(np.uint32)
    for index in range(len(words)):
        value = native[index]
        words[index] = value >> 24 | (value >> 8) & 0xFF00 | (value << 8) & 0xFF0000 | value << 24
    return words


@_kernel
def unstuff(scan: np.ndarray) -> tuple[int, np.ndarray, int]:
    """Drops the zero after each 0xFF. Returns a status, the words, and the number of bits."""
    octets = np.zeros(4 * (len(scan) // 4 + 1 + SLACK), np.uint8)
    read, written, end, one = uint64(0), uint64(0), uint64(len(scan)), uint64(1)
    status = OK
    while read < end:
        octet = scan[read]
        octets[written] = octet
        read += one
        written += one
        if octet == 0xFF:
            if read == end or scan[read] != 0:
                status = MARKER
                break
            read += one
    return status, to_words(octets), np.int64(written) * 8


@_kernel
def stuff(words: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `unstuff`."""
    octets = to_words(words.view(np.uint8)).view(np.uint8)
    scan = np.zeros(bits // 4, np.uint8)
    written = uint64(0)
    for index in range(bits // 8):
        octet = octets[uint64(index)]
        scan[written] = octet
        written += uint64(1) + uint64(octet == 0xFF)
    return scan[:written]


@_kernel
def measure(
    words: np.ndarray, bits: int, decoding: np.ndarray, lengths: np.ndarray, counts: np.ndarray
) -> tuple[int, np.ndarray]:
    """Fills `lengths` [MCUS, 128] and adds to `counts` [6, 256], by stream and symbol.

    Returns a status, and the bit at which each MCU starts, with the end of the last.
    """
    starts = np.zeros(MCUS + 1, np.uint64)
    window, held, word, position = uint64(0), uint64(0), uint64(0), uint64(0)
    block = np.zeros(80, np.uint8)
    for mcu in range(MCUS):
        for component in range(3):
            table = uint64(4096 if component else 0)
            symbol, taken, window, held, word = _next_symbol(words, decoding, table, window, held, word)
            if taken == 0:
                return BAD_CODE, starts
            block[:] = 0
            block[0] = symbol
            counts[2 * component, symbol] += 1
            table += uint64(2048)
            stream, index = uint64(2 * component + 1), uint64(0)
            while index < uint64(63):
                symbol, taken, window, held, word = _next_symbol(words, decoding, table, window, held, word)
                counts[stream, symbol] += 1
                if symbol == 0:
                    break
                index += (symbol >> uint64(4)) + uint64(1)
                block[index] = symbol & uint64(15)
            position = (word << uint64(5)) - held
            if position > uint64(bits):
                return SHORT_SCAN, starts
            if taken == 0:
                return BAD_CODE, starts
            if index > uint64(63):
                return LONG_BLOCK, starts
            first = uint64(32 + 32 * component if component else 0)
            for column in range(32 if component else 64):
                lengths[mcu, first + uint64(column)] = block[column]
        starts[mcu + 1] = position
    return _ending(words, position, uint64(bits)), starts


@_kernel
def xor_vlis(
    words: np.ndarray, bits: int, decoding: np.ndarray, streams: np.ndarray, cursors: np.ndarray
) -> tuple[int, np.ndarray, np.ndarray]:
    """XORs each VLI with the next bits of its stream: DC then AC, of Y, Cb and Cr.

    `cursors` says at which bit of `streams` each begins; every stream must be able to run for as
    long as `words`. Returns a status, the new words, and the starts as `measure` does.
    """
    result, starts = words.copy(), np.zeros(MCUS + 1, np.uint64)
    window, held, word, position = uint64(0), uint64(0), uint64(0), uint64(0)
    for mcu in range(MCUS):
        for component in range(3):
            table = uint64(4096 if component else 0)
            size, taken, window, held, word = _next_symbol(words, decoding, table, window, held, word)
            if taken == 0:
                return BAD_CODE, result, starts
            cursor = cursors[2 * component]
            _flip(result, position, taken, _peek(streams, cursor) >> uint64(1) >> (uint64(63) - size))
            cursors[2 * component] = cursor + size
            position += taken
            table += uint64(2048)
            cursor, index = cursors[2 * component + 1], uint64(0)
            while index < uint64(63):
                symbol, taken, window, held, word = _next_symbol(words, decoding, table, window, held, word)
                if symbol == 0:
                    position += taken
                    break
                size = symbol & uint64(15)
                _flip(result, position, taken, _peek(streams, cursor) >> uint64(1) >> (uint64(63) - size))
                cursor += size
                position += taken
                index += (symbol >> uint64(4)) + uint64(1)
            cursors[2 * component + 1] = cursor
            if position > uint64(bits):
                return SHORT_SCAN, result, starts
            if taken == 0:
                return BAD_CODE, result, starts
            if index > uint64(63):
                return LONG_BLOCK, result, starts
        starts[mcu + 1] = position
    return _ending(words, position, uint64(bits)), result, starts


@_kernel
def reorder(words: np.ndarray, starts: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Joins the MCUs in `order`, and fills the last byte with ones."""
    result = np.zeros_like(words)
    written = uint64(0)
    for mcu in order:
        position, end = starts[mcu], starts[mcu + 1]
        while position < end:
            count = min(end - position, uint64(32))
            _flip(result, written, count, _peek(words, position) >> (uint64(64) - count))
            position += count
            written += count
    spare = (uint64(8) - written) & uint64(7)
    if spare:
        _flip(result, written, spare, (uint64(1) << spare) - uint64(1))
    return result


@_kernel
def fisher_yates(draws: np.ndarray) -> np.ndarray:
    """A permutation of the MCUs from uniform 32-bit `draws`, rejecting those that would bias it."""
    order = np.arange(MCUS)
    last = MCUS - 1
    for draw in draws:
        choices = last + 1
        if draw < (1 << 32) - (1 << 32) % choices:
            other = draw % choices
            order[last], order[other] = order[other], order[last]
            last -= 1
            if last == 0:
                return order
    raise ValueError("too few draws")
