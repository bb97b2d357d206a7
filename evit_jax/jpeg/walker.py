"""Walks a scan from one Huffman code to the next, without decoding the picture.

The compiled loops release the GIL, and stay in bounds on any bytes. They share one file because Numba's cache
does not notice a change to a function in another. An unstuffed scan is an array of big-endian 32-bit words,
followed by `SLACK` zero words. Indices are unsigned, which spares Numba a test for negative ones.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numba import njit, uint64

from evit_jax.jpeg.header import AC_SYMBOLS, DC_SYMBOLS, HUFFMAN_TABLES, DamagedError, read_scan

MCUS = 384
# A block is at most 1,660 bits, so the walks need test for the end only once a block.
SLACK = 64
OK, MARKER, BAD_CODE, LONG_BLOCK, SHORT_SCAN, LEFT_OVER = range(6)

_kernel = njit(cache=True, nogil=True)
_step = njit(forceinline=True)
# Inside a kernel these are machine integers, which neither `int` nor NumPy's types describe.
Word = Any

_CAUSES = {
    MARKER: "a marker inside the scan",
    BAD_CODE: "an unknown Huffman code",
    LONG_BLOCK: "a block of more than 64 coefficients",
    SHORT_SCAN: "the scan ends early",
    LEFT_OVER: "bits after the last block",
}
# A DC VLI has at most 11 bits, and the walk looks two words ahead.
_DC_STREAM_BYTES = MCUS * 11 // 8 + 8
_FEATURE_ORDER = np.array(
    [256 * stream + symbol for stream in range(6) for symbol in (AC_SYMBOLS if stream % 2 else DC_SYMBOLS)]
)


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
    return entries.reshape(-1, 2048)


DECODING = _decoding_table()


@_step
def _refill(words: np.ndarray, window: Word, held: Word, word: Word) -> tuple[Word, Word, Word]:
    """Tops up the `held` bits at the top of `window` to 32 or more.

    Or-ing in the same word twice is harmless, so this needs no branch, which would be mispredicted
    once in every few symbols.
    """
    window |= (uint64(words[word]) << uint64(32)) >> held
    return window, held | uint64(32), word + ((held >> uint64(5)) ^ uint64(1))


@_step
def _next_symbol(
    words: np.ndarray, decoding: np.ndarray, table: Word, window: Word, held: Word, word: Word
) -> tuple[Word, Word, Word, Word, Word]:
    """Returns the symbol and the bits that it took (0 for a bad code), then the reader's new state.

    A short code and its VLI take at most 21 bits, which leaves the 10 that the next look-up needs.
    So that look-up, whose latency sets the pace, does not wait for the refill.
    """
    entry = uint64(decoding[table, window >> uint64(54)])
    window, held, word = _refill(words, window, held, word)
    if entry != 0:
        taken = entry & uint64(63)
        window, held = window << taken, held - taken
    else:
        entry = uint64(decoding[table, uint64(1024) + ((window >> uint64(48)) & uint64(1023))])
        taken = entry & uint64(63)
        window, held, word = _refill(words, window << taken, held - taken, word)
    return entry >> uint64(8), taken, window, held, word


@_step
def _append(output: np.ndarray, tail: Word, position: Word, count: Word, bits: Word) -> tuple[Word, Word]:
    """Writes `count` (at most 32) `bits`. Returns the last 64 bits written, and the new position.

    It always stores the last complete word, one place up, so as to need no branch; see `_close`.
    """
    tail, position = tail << count | bits, position + count
    output[position >> uint64(5)] = tail >> (position & uint64(31))
    return tail, position


@_step
def _close(output: np.ndarray, tail: Word, position: Word) -> np.ndarray:
    """The words that `_append` wrote."""
    _append(output, tail, position, uint64(32), uint64(0))
    return output[1:]


@_step
def _take(words: np.ndarray, position: Word, count: Word) -> Word:
    """The `count` (at most 32) bits at `position`."""
    word = position >> uint64(5)
    pair = uint64(words[word]) << uint64(32) | uint64(words[word + uint64(1)])
    return pair << (position & uint64(31)) >> uint64(1) >> (uint64(63) - count)


@_step
def _block_status(position: Word, bits: Word, taken: Word, index: Word) -> int:
    """Judges a block by where it ended, the bits that its last symbol took, and its last index."""
    if position > uint64(bits):
        return SHORT_SCAN
    if taken == 0:
        return BAD_CODE
    return LONG_BLOCK if index > uint64(63) else OK


@_step
def _ending(words: np.ndarray, position: Word, bits: Word) -> int:
    """After the last block there may be only the ones that fill its byte."""
    spare = bits - position
    if spare > 7 or _take(words, position, spare) + uint64(1) != uint64(1) << spare:
        return LEFT_OVER
    return OK


@_kernel
def swap_bytes(words: np.ndarray) -> np.ndarray:
    """Turns big-endian words into this machine's, or back, in place. For little-endian machines."""
    for index in range(len(words)):
        value = words[index]
        words[index] = value >> 24 | (value >> 8) & 0xFF00 | (value << 8) & 0xFF0000 | value << 24
    return words


@_kernel
def _unstuff(scan: np.ndarray) -> tuple[int, np.ndarray, Word]:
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
    return status, swap_bytes(octets.view(np.uint32)), np.int64(written) * 8


@_kernel
def _stuff(words: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `unstuff`."""
    octets = swap_bytes(words.copy()).view(np.uint8)
    scan = np.zeros(bits // 4, np.uint8)
    written = uint64(0)
    for index in range(bits // 8):
        octet = octets[uint64(index)]
        scan[written] = octet
        written += uint64(1) + uint64(octet == 0xFF)
    return scan[:written]


@_kernel
def _measure(
    words: np.ndarray, bits: int, decoding: np.ndarray, lengths: np.ndarray, counts: np.ndarray
) -> tuple[int, np.ndarray]:
    """Fills `lengths` [MCUS, 128] and adds to `counts` [6, 256], by stream and symbol.

    Returns a status, and the bit at which each MCU starts, with the end of the last.
    """
    starts = np.zeros(MCUS + 1, np.uint64)
    window, held, word = _refill(words, uint64(0), uint64(0), uint64(0))
    position = uint64(0)
    block = np.zeros(80, np.uint8)
    for mcu in range(MCUS):
        for component in range(3):
            table = uint64(2 if component else 0)
            symbol, taken, window, held, word = _next_symbol(words, decoding, table, window, held, word)
            if taken == 0:
                return BAD_CODE, starts
            block[:] = 0
            block[0] = symbol
            counts[2 * component, symbol] += 1
            table += uint64(1)
            stream, index = uint64(2 * component + 1), uint64(0)
            while index < uint64(63):
                symbol, taken, window, held, word = _next_symbol(words, decoding, table, window, held, word)
                counts[stream, symbol] += 1
                if symbol == 0:
                    break
                index += (symbol >> uint64(4)) + uint64(1)
                block[index] = symbol & uint64(15)
            position = (word << uint64(5)) - held
            status = _block_status(position, bits, taken, index)
            if status != OK:
                return status, starts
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
    mask, starts = np.zeros(len(words) + 1, np.uint32), np.zeros(MCUS + 1, np.uint64)
    window, held, word = _refill(words, uint64(0), uint64(0), uint64(0))
    tail, position = uint64(0), uint64(0)
    for mcu in range(MCUS):
        for component in range(3):
            table, cursor = uint64(2 if component else 0), cursors[2 * component]
            size, taken, window, held, word = _next_symbol(words, decoding, table, window, held, word)
            if taken == 0:
                return BAD_CODE, words, starts
            tail, position = _append(mask, tail, position, taken, _take(streams, cursor, size))
            cursors[2 * component] = cursor + size
            table, cursor, index = table + uint64(1), cursors[2 * component + 1], uint64(0)
            while index < uint64(63):
                symbol, taken, window, held, word = _next_symbol(words, decoding, table, window, held, word)
                size = symbol & uint64(15)
                tail, position = _append(mask, tail, position, taken, _take(streams, cursor, size))
                if symbol == 0:
                    break
                cursor += size
                index += (symbol >> uint64(4)) + uint64(1)
            cursors[2 * component + 1] = cursor
            status = _block_status(position, bits, taken, index)
            if status != OK:
                return status, words, starts
        starts[mcu + 1] = position
    return _ending(words, position, uint64(bits)), words ^ _close(mask, tail, position), starts


@_kernel
def _reorder(words: np.ndarray, starts: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Joins the MCUs in `order`, and fills the last byte with ones."""
    output = np.zeros(len(words) + 1, np.uint32)
    tail, written = uint64(0), uint64(0)
    for mcu in order:
        position, end = starts[mcu], starts[mcu + 1]
        while position < end:
            count = min(end - position, uint64(32))
            tail, written = _append(output, tail, written, count, _take(words, position, count))
            position += count
    spare = (uint64(8) - written) & uint64(7)
    tail, written = _append(output, tail, written, spare, (uint64(1) << spare) - uint64(1))
    return _close(output, tail, written)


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


def _check(status: int) -> None:
    if status != OK:
        raise DamagedError(_CAUSES[status])


class Scan(NamedTuple):
    """The unstuffed bits of 384 MCUs. `starts` has their bounds, once a walk has found them."""

    words: np.ndarray
    bits: int
    starts: np.ndarray | None = None

    @classmethod
    def unstuff(cls, stuffed: bytes) -> Self:
        status, words, bits = _unstuff(np.frombuffer(bytes(stuffed), np.uint8))
        _check(status)
        return cls(words, bits)

    def stuff(self) -> bytes:
        return _stuff(self.words, self.bits).tobytes()

    def measure(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The length sequences, the Huffman counts and the MCUs' bounds."""
        lengths, counts = np.empty((MCUS, 128), np.uint8), np.zeros((6, 256), np.int32)
        status, starts = _measure(self.words, self.bits, DECODING, lengths, counts)
        _check(status)
        return lengths, counts.take(_FEATURE_ORDER), starts

    def xor(self, fill: Callable[[int, np.ndarray], object]) -> Self:
        """XORs the VLIs with six streams: DC then AC, of Y, Cb and Cr.

        `fill(stream, buffer)` writes the first bytes of one stream.
        """
        bounds = [0, *itertools.accumulate((_DC_STREAM_BYTES, self.words.nbytes) * 3)]
        streams = np.empty(bounds[-1], np.uint8)
        for stream, (start, end) in enumerate(itertools.pairwise(bounds)):
            fill(stream, streams[start:end])
        joined, cursors = swap_bytes(streams.view(np.uint32)), 8 * np.array(bounds, np.uint64)
        status, words, starts = xor_vlis(self.words, self.bits, DECODING, joined, cursors)
        _check(status)
        return type(self)(words, self.bits, starts)

    def reorder(self, order: np.ndarray) -> Self:
        """The scan whose MCU `n` is this one's MCU `order[n]`, for a permutation `order`."""
        starts = self.measure()[2] if self.starts is None else self.starts
        return type(self)(_reorder(self.words, starts, order), self.bits)


def read_features(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The features of a cipher file or its JPEG part. Anything else raises EvitError.

    Returns:
        lengths: uint8 [384, 128]. For each block, the VLI lengths in zig-zag order: 64 of Y, then the
            first 32 of Cb and of Cr. The first of each is the DC difference's.
        huffman: int32 [522]. For Y, Cb and Cr in turn, how often each of the 12 DC sizes occurs, then
            each AC symbol at `run * 10 + size - 1`, end-of-block at 160 and sixteen-zeros at 161.
    """
    lengths, huffman, _ = Scan.unstuff(read_scan(data)[1]).measure()
    return lengths, huffman
