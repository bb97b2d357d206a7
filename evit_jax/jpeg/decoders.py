"""Reads the other pictures that Pillow refuses or misreads. It is imported only when one turns up.

Each reader checks the limit on pixels from the header, and returns a loaded picture with its orientation.
"""

import io
import math
import re
import struct
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress

import imagecodecs
import numpy as np
import rawpy
import tifffile
from PIL import IcoImagePlugin, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from evit_jax.jpeg import formats, loading

_TIFF_MODES: dict[int, str] = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.PALETTE: "L",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
    PHOTOMETRIC.ICCLAB: "LAB",
}
# In the others each tile is a picture with a size of its own, which could be far past the limit.
_COMPRESSIONS = "NONE LZW ADOBE_DEFLATE DEFLATE PACKBITS LZMA ZSTD CCITTRLE CCITTFAX3 CCITTFAX4 WEBP JPEG"
_MAKE, _DNG_VERSION = 271, 50706

_BITMAP, _INDEXED = 0, 2
# Duotone is stored as grey, and of a multichannel picture viewers show the first.
_PSD_MODES = {_BITMAP: "L", 1: "L", _INDEXED: "L", 3: "RGB", 4: "CMYK", 7: "L", 8: "L", 9: "LAB"}
_PSD_TYPES = {1: "u1", 8: "u1", 16: ">u2", 32: ">f4"}
_RAW, _RUNS, _ZIP, _PREDICTED = range(4)
_PROFILE, _ALPHA_IDS, _VERSION = 1039, 1053, 1057

_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))
_JXL_HEADER_BYTES = 4096
_ALPHA, _SPOT, _CFA = 0, 2, 5
_GREY, _XYB, _CUSTOM, _LINEAR = 1, 2, 2, 8

_PLUGINS = {"PCX": "PCX", "SGI": "SGI", "Sun raster": "SUN", "DDS": "DDS"}
# TGA has no signature. These are its sound kinds of palette, of picture, and of pixel.
_TGA = re.compile(rb".(?:\0[\x02\x03\x0a\x0b]|\x01[\x01\x09]).{13}[\x01\x08\x10\x18\x20][\0-\x3f]", re.DOTALL)
_RADIANCE_SIZE = re.compile(rb"\n\n-Y (\d{1,9}) \+X (\d{1,9})\n")


def _check_page(page: tifffile.TiffPage, photo: bytes) -> None:
    loading.check_pixels(page.imagewidth, page.imagelength * page.imagedepth, page.samplesperpixel)
    if page.photometric not in _TIFF_MODES or not page.size or page.dtype is None or page.dtype.kind == "c":
        raise formats.UnreadKind("TIFF with rare colours or samples")
    if (compression := getattr(page.compression, "name", "a private")) not in _COMPRESSIONS.split():
        raise formats.UnreadKind(f"TIFF with {compression} compression")
    loading.check_pixels(page.tilewidth, page.tilelength * page.tiledepth, page.samplesperpixel)
    # tifffile would leave the missing parts black.
    if len(page.dataoffsets) < math.prod(page.chunked) or not any(page.databytecounts):
        raise ValueError("parts of it are missing")
    for start, size in zip(page.dataoffsets, page.databytecounts, strict=False):
        if start + size > len(photo):
            raise ValueError("it is cut short")
        if page.compression == COMPRESSION.JPEG and (
            frame := formats.jpeg_frame(photo[start : start + size])
        ):
            loading.check_pixels(frame.width, frame.height, frame.channels)


@np.errstate(all="ignore")
def _lab(values: np.ndarray, signed: bool) -> np.ndarray:
    """To 8 bits, with neutral at 128."""
    if values.dtype.kind == "f":
        return np.clip(
            values[..., :3] * np.array([2.55, 1, 1], np.float32) + (0.5, 128.5, 128.5), 0, 255
        ).astype(np.uint8)
    values = (values >> 8 * (values.itemsize - 1)).astype(np.uint8)
    values[..., 1:3] ^= 128 * signed
    return values


def _page_picture(page: tifffile.TiffPage) -> Image.Image:
    mode, bits = _TIFF_MODES[page.photometric], page.bitspersample
    # [planes, depth, height, width, interleaved], where the first or the last is 1.
    stored = page.asarray(squeeze=False, maxworkers=1)
    values = stored[0, 0] if len(stored) == 1 else np.moveaxis(stored[:, 0, ..., 0], 0, 2)
    if page.photometric == PHOTOMETRIC.MINISBLACK and values.shape[2] == 3 and not page.extrasamples:
        mode = "RGB"
    count = loading.CHANNELS[mode]
    extra = page.extrasamples[0] if page.extrasamples else EXTRASAMPLE.UNASSALPHA
    values = values[..., : count + (extra != EXTRASAMPLE.UNSPECIFIED)]
    if mode == "LAB":
        values, bits = _lab(values, page.photometric == PHOTOMETRIC.CIELAB), 8
    elif mode == "YCbCr" and page.compression == COMPRESSION.JPEG and len(stored) == 1:
        mode = "RGB"
    elif page.photometric == PHOTOMETRIC.PALETTE:
        palette = np.asarray(page.colormap).T
        # Old writers fill only the low byte.
        palette = loading.eight_bits(palette, 16 if palette.max() > 255 else 8)
        colours = [palette[values[..., 0].astype(np.uint16)]]
        alpha = [loading.eight_bits(values[..., 1:], bits)] if values.shape[2] > 1 else []
        values, mode, bits = np.dstack(colours + alpha), "RGB", 8
    return loading.picture(
        values,
        mode,
        bits if isinstance(bits, int) else None,
        profile=page.iccprofile,
        negative=page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE,
        premultiplied=extra == EXTRASAMPLE.ASSOCALPHA,
    )


def _read_page(page: tifffile.TiffPage, photo: bytes) -> Image.Image:
    _check_page(page, photo)
    orientation = int(page.tags.valueof(loading.ORIENTATION, 1))
    if page.is_subsampled and page.compression != COMPRESSION.JPEG and orientation == 1:
        # tifffile leaves subsampled colour to libtiff.
        return loading.picture(imagecodecs.tiff_decode(photo, asrgb=True), profile=page.iccprofile)
    image = _page_picture(page)
    image.getexif()[loading.ORIENTATION] = orientation
    return image


def _read_tiff(photo: bytes) -> Image.Image:
    """TIFFs of any depth, sample type and layout, through tifffile."""
    # The flags keep it from reading past the first page, for the sake of microscopes' formats.
    with tifffile.TiffFile(
        io.BytesIO(photo), is_ome=False, is_lsm=False, is_ndpi=False, is_scanimage=False
    ) as file:
        if not file.pages:
            raise ValueError("its directory is missing")
        page = file.pages.first
        try:
            return _read_page(page, photo)
        except formats.UnreadKind:
            if _MAKE not in page.tags and _DNG_VERSION not in page.tags:
                raise
    # Most cameras' raw files are TIFFs.
    return _read_raw(photo)


def _split(data: memoryview, length_bytes: int = 4) -> tuple[memoryview, memoryview]:
    """A section that begins with its length, and what follows it."""
    end = length_bytes + int.from_bytes(data[:length_bytes])
    if end > len(data):
        raise ValueError("it is cut short")
    return data[length_bytes:end], data[end:]


def _resources(section: memoryview) -> dict[int, memoryview]:
    found = {}
    while len(section) >= 12:
        key = int.from_bytes(section[4:6])
        found[key], section = _split(section[6 + (section[6] + 2 & ~1) :])
        section = section[len(found[key]) % 2 :]
    return found


def _has_transparency(layers: memoryview, length_bytes: int, resources: dict[int, memoryview]) -> bool:
    """Whether the first spare channel is transparency, and not a saved selection or an ink."""
    if count := int.from_bytes(_split(layers, length_bytes)[0][:2] if layers else b"", signed=True):
        return count < 0
    return not any(resources.get(_ALPHA_IDS, b"")[:4])


def _unpack(data: memoryview, rows: int, all_rows: int, row_bytes: int, version: int) -> memoryview | bytes:
    """The first `rows` of the channels, which lie one after another."""
    compression, data = int.from_bytes(data[:2]), data[2:]
    if compression == _RUNS:
        lengths = np.frombuffer(data, f">u{2 * version}", all_rows)
        runs = data[lengths.nbytes :][: int(lengths[:rows].sum())]
        return memoryview(imagecodecs.packbits_decode(bytes(runs), out=rows * row_bytes))
    if compression in (_ZIP, _PREDICTED):
        return zlib.decompressobj().decompress(data, rows * row_bytes)
    if compression != _RAW:
        raise ValueError("unknown compression")
    return data[: rows * row_bytes]


def _read_photoshop(photo: bytes) -> Image.Image:
    """The merged picture at the end of a PSD or PSB file, at 1, 8, 16 or 32 bits. Layers are never read."""
    version, channels, height, width, bits, colours = struct.unpack_from(">H6xHIIHH", photo, 4)
    loading.check_pixels(width, height)
    if colours not in _PSD_MODES or bits not in _PSD_TYPES or not width * height:
        raise ValueError("bad header")
    palette, rest = _split(memoryview(photo)[26:])
    section, rest = _split(rest)
    layers, rest = _split(rest, 4 * version)
    resources, mode = _resources(section), _PSD_MODES[colours]
    if resources.get(_VERSION, b"")[4:5] == b"\0":
        raise formats.UnreadKind("Photoshop file that was saved without Maximize Compatibility")
    count = loading.CHANNELS[mode]
    used = min(
        channels, count + (colours in (1, 3, 4, 9) and _has_transparency(layers, 4 * version, resources))
    )
    row_bytes = (width * bits + 7) // 8
    data = _unpack(rest, used * height, channels * height, row_bytes, version)
    if len(data) < used * height * row_bytes:
        raise ValueError("it is cut short")
    rows = np.frombuffer(data, _PSD_TYPES[bits]).reshape(used * height, -1)
    if rest[1] == _PREDICTED:
        rows = (imagecodecs.floatpred_decode if bits == 32 else imagecodecs.delta_decode)(rows, axis=-1)
    if bits == 1:
        rows = np.unpackbits(rows, axis=1, count=width)
    values = np.moveaxis(rows.reshape(used, height, width), 0, 2)
    profile = bytes(resources.get(_PROFILE, b""))
    if colours == _INDEXED:
        values, mode = np.frombuffer(palette, np.uint8, 768).reshape(3, 256).T[values[..., 0]], "RGB"
    return loading.picture(values, mode, bits, negative=colours == _BITMAP or mode == "CMYK", profile=profile)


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
        return photo[2:_JXL_HEADER_BYTES]
    start, found = 0, b""
    while start < len(photo) and len(found) < _JXL_HEADER_BYTES:
        size, name, body = int.from_bytes(photo[start : start + 4]), photo[start + 4 : start + 8], start + 8
        if size == 1:
            size, body = int.from_bytes(photo[body : body + 8]), body + 8
        start = start + size if size >= 8 else len(photo)
        if name in (b"jxlc", b"jxlp"):
            found += photo[body + 4 * (name == b"jxlp") : min(start, body + _JXL_HEADER_BYTES)]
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


def _read_jpeg_xl(photo: bytes) -> Image.Image:
    """JPEG XL, through libjxl.

    Its binding tells neither the size beforehand nor what the samples mean, so the header is read here.
    """
    if b"jbrd" in photo[:_JXL_HEADER_BYTES]:
        # Made from a JPEG, which can be had back with its colour profile. The binding gives no other's.
        loading.check_pixels(*_Bits(_codestream(photo)).size())
        with suppress(imagecodecs.JpegxlError, ValueError):
            return loading.read_jpeg(bytes(imagecodecs.jpegxl_decode_jpeg(photo, numthreads=1)))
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
    return loading.picture(values, bits=bits, linear=linear, premultiplied=bool(extras) and extras[0][1])


# The warning is of OpenMP, which LibRaw uses only to develop the sensor's data.
warnings.filterwarnings("ignore", "rawpy is being used in a process created by multiprocessing")


def _read_raw(photo: bytes) -> Image.Image:
    """The JPEG preview in a camera's raw file, which LibRaw finds. It is what viewers show first."""
    try:
        with rawpy.imread(io.BytesIO(photo)) as raw:
            preview = raw.extract_thumb()
    except rawpy.LibRawError:
        preview = None
    if preview is None or not isinstance(preview.data, bytes):
        raise formats.UnreadKind("camera raw in which no preview was found")
    # LibRaw gives a preview that has no EXIF one with the camera's orientation.
    return loading.read_jpeg(preview.data)


def _radiance(photo: bytes) -> Image.Image:
    if not (size := _RADIANCE_SIZE.match(photo, photo.find(b"\n\n"))):
        raise formats.UnreadKind("Radiance HDR that is stored turned")
    loading.check_pixels(int(size[2]), int(size[1]))
    return loading.picture(imagecodecs.rgbe_decode(photo), linear=True)


def _read_rare(photo: bytes) -> Image.Image | None:
    """Formats of icons, games and old programs, whose decoders are tried only on files that look the part."""
    kind, file = formats.kind_of_picture(photo), io.BytesIO(photo)
    if kind == "Radiance HDR":
        return _radiance(photo)
    if kind == "ICO":
        # The largest icon. Opening the file would decode it before its size is known.
        return loading.load(IcoImagePlugin.IcoFile(file).frame(0), photo)
    if kind is None and not _TGA.match(photo):
        return None
    return loading.load(Image.open(file, formats=(_PLUGINS[kind] if kind else "TGA",)), photo)


_READERS: dict[str | None, Callable[[bytes], Image.Image | None]] = {
    "TIFF": _read_tiff,
    "Photoshop": _read_photoshop,
    "JPEG XL": _read_jpeg_xl,
    "camera raw": _read_raw,
    **dict.fromkeys(("ICO", *_PLUGINS, "Radiance HDR", None), _read_rare),
}


def read(photo: bytes) -> Image.Image | None:
    """The first frame, or None if there is no other decoder for its kind. Raises if that one fails too."""
    reader = _READERS.get(formats.kind_of_picture(photo))
    return reader(photo) if reader else None
