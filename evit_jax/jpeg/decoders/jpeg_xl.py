"""JPEG XL, through libjxl.

Its binding tells neither the size beforehand nor what the samples mean, so the header is read here.
"""

from contextlib import suppress

import imagecodecs
from PIL import Image

from evit_jax.jpeg import formats, loading, samples
from evit_jax.jpeg.decoders import jpeg

_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))
_HEADER_BYTES = 4096
_ALPHA, _SPOT, _BLACK, _CFA = 0, 2, 4, 5
_GREY, _XYB, _CUSTOM, _LINEAR = 1, 2, 2, 8


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._rest = int.from_bytes(data, "little")

    def take(self, count: int = 1) -> int:
        value, self._rest = self._rest & (1 << count) - 1, self._rest >> count
        return value

    def number(self, *forms: tuple[int, int]) -> int:
        """Two bits choose one of four forms, each a count of bits and an offset."""
        count, offset = forms[self.take(2)]
        return self.take(count) + offset

    def choice(self) -> int:
        return self.number((0, 0), (0, 1), (4, 2), (6, 18))

    def size(self) -> tuple[int, int]:
        small = self.take()

        def side() -> int:
            return 8 * (self.take(5) + 1) if small else self.number((9, 1), (13, 1), (18, 1), (30, 1))

        height, ratio = side(), self.take(3)
        return height * _RATIOS[ratio - 1][0] // _RATIOS[ratio - 1][1] if ratio else side(), height

    def depth(self) -> int | None:
        """The bits of a whole number, or None for a float."""
        if not self.take():
            return self.number((0, 8), (0, 10), (0, 12), (6, 1))
        self.number((0, 32), (0, 16), (0, 24), (6, 1))
        self.take(4)
        return None


def _codestream(photo: bytes) -> bytes:
    """Its start, after the signature. In a container it is one box, or is spread over several."""
    if photo.startswith(b"\xff"):
        return photo[2:_HEADER_BYTES]
    start, found = 0, b""
    while start < len(photo) and len(found) < _HEADER_BYTES:
        size, name, body = int.from_bytes(photo[start : start + 4]), photo[start + 4 : start + 8], start + 8
        if size == 1:
            size, body = int.from_bytes(photo[body : body + 8]), body + 8
        start = start + size if size >= 8 else len(photo)
        if name in (b"jxlc", b"jxlp"):
            found += photo[body + 4 * (name == b"jxlp") : min(start, body + _HEADER_BYTES)]
    return found[2:]


def _skip_extra_fields(header: _Bits) -> None:
    """Orientation, intrinsic size, preview and animation."""
    header.take(3)
    if header.take():
        header.size()
    if header.take():
        forms = (
            ((0, 16), (0, 32), (5, 1), (9, 33)) if header.take() else ((6, 1), (8, 65), (10, 321), (12, 1345))
        )
        header.number(*forms)
        if not header.take(3):
            header.number(*forms)
    if header.take():
        header.number((0, 100), (0, 1000), (10, 1), (30, 1))
        header.number((0, 1), (0, 1001), (8, 1), (10, 1))
        header.number((0, 0), (3, 0), (16, 0), (32, 0))
        header.take()


def _extra_channel(header: _Bits) -> tuple[int, bool]:
    """Its kind, and whether the colours are multiplied by it."""
    if header.take():
        return _ALPHA, False
    kind = header.choice()
    header.depth()
    header.number((0, 0), (0, 3), (0, 4), (3, 1))
    header.take(8 * header.number((0, 0), (4, 0), (5, 16), (10, 48)))
    if kind == _CFA:
        header.number((0, 1), (2, 0), (4, 3), (8, 19))
    header.take(64 * (kind == _SPOT))
    return kind, kind == _ALPHA and bool(header.take())


def _comes_linear(header: _Bits, floats: bool) -> bool:
    """Whether floats are linear light. So is whatever libjxl makes of a lossy picture with an ICC profile."""
    lossy = header.take()
    if header.take():
        return False
    if header.take():
        return bool(lossy)
    space = header.choice()
    for coordinates in {_XYB: (), _GREY: (2,)}.get(space, (2, 6)):
        for _ in range(coordinates * (header.choice() == _CUSTOM)):
            header.number((19, 0), (19, 0), (20, 0), (21, 0))
    # A gamma is stored in ten-millionths.
    return floats and (header.take(24) > 9_000_000 if header.take() else header.choice() == _LINEAR)


def read(photo: bytes) -> Image.Image:
    if b"jbrd" in photo[:_HEADER_BYTES]:
        # Made from a JPEG, which can be had back with its colour profile. The binding gives no other's.
        loading.check_pixels(*_Bits(_codestream(photo)).size())
        with suppress(imagecodecs.JpegxlError, ValueError):
            return jpeg.read(bytes(imagecodecs.jpegxl_decode_jpeg(photo)))
    header = _Bits(_codestream(photo))
    width, height = header.size()
    bits: int | None = 8
    extras, linear = [], False
    if not header.take():
        if header.take():
            _skip_extra_fields(header)
        bits = header.depth()
        header.take()
        extras = [_extra_channel(header) for _ in range(header.number((0, 0), (0, 1), (4, 2), (12, 1)))]
        linear = _comes_linear(header, bits is None)
    loading.check_pixels(width, height, 3 + len(extras))
    if [kind for kind, _ in extras] not in ([], [_ALPHA]):
        raise formats.UnreadKind("JPEG XL with inks or spare channels")
    values = imagecodecs.jpegxl_decode(photo, index=0, numthreads=1)
    return samples.picture(values, bits=bits, linear=linear, premultiplied=bool(extras) and extras[0][1])
