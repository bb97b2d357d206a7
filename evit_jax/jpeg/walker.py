"""Walks a scan from one Huffman code to the next, without decoding the picture."""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from evit_jax.jpeg import kernels
from evit_jax.jpeg.header import DamagedError, read_scan
from evit_jax.jpeg.kernel_cache import load_lightly
from evit_jax.jpeg.tables import AC_SYMBOLS, DC_SYMBOLS

load_lightly(kernels)

_CAUSES = {
    kernels.MARKER: "a marker inside the scan",
    kernels.BAD_CODE: "an unknown Huffman code",
    kernels.LONG_BLOCK: "a block of more than 64 coefficients",
    kernels.SHORT_SCAN: "the scan ends early",
    kernels.LEFT_OVER: "bits after the last block",
}
# A DC VLI has at most 11 bits, and the walk looks two words ahead.
_DC_STREAM_BYTES = kernels.MCUS * 11 // 8 + 8
_FEATURE_ORDER = np.array(
    [256 * stream + symbol for stream in range(6) for symbol in (AC_SYMBOLS if stream % 2 else DC_SYMBOLS)]
)


def _check(status: int) -> None:
    if status != kernels.OK:
        raise DamagedError(_CAUSES[status])


class Scan(NamedTuple):
    """The unstuffed bits of 384 MCUs. `starts` has their bounds, once a walk has found them."""

    words: np.ndarray
    bits: int
    starts: np.ndarray | None = None

    @classmethod
    def unstuff(cls, stuffed: bytes) -> Self:
        status, words, bits = kernels.unstuff(np.frombuffer(bytes(stuffed), np.uint8))
        _check(status)
        return cls(words, bits)

    def stuff(self) -> bytes:
        return kernels.stuff(self.words, self.bits).tobytes()

    def measure(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The length sequences, the Huffman counts and the MCUs' bounds."""
        lengths, counts = np.empty((kernels.MCUS, 128), np.uint8), np.zeros((6, 256), np.int32)
        status, starts = kernels.measure(self.words, self.bits, kernels.DECODING, lengths, counts)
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
        joined, cursors = kernels.swap_bytes(streams.view(np.uint32)), 8 * np.array(bounds, np.uint64)
        status, words, starts = kernels.xor_vlis(self.words, self.bits, kernels.DECODING, joined, cursors)
        _check(status)
        return type(self)(words, self.bits, starts)

    def reorder(self, order: np.ndarray) -> Self:
        """The scan whose MCU `n` is this one's MCU `order[n]`, for a permutation `order`."""
        starts = self.measure()[2] if self.starts is None else self.starts
        return type(self)(kernels.reorder(self.words, starts, order), self.bits)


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
