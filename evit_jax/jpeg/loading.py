"""Loads a picture with Pillow, within the limit on pixels.

`read` declines the files that Pillow would misread. `read_jpeg` and `read_png` repair those of their formats,
and `decoders` has the readers for the others. Each returns a loaded picture that still has its orientation.
"""

import ctypes
import io
import logging
import warnings
import zlib
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any, BinaryIO

from PIL import Image, JpegImagePlugin, UnidentifiedImageError

from evit_jax.jpeg import formats, samples
from evit_jax.jpeg.header import END_OF_IMAGE, LANDSCAPE, PORTRAIT

MAX_PIXELS = 250_000_000
# Quick shrinking aliases, so it stops at twice the rendition's size and leaves the rest to a filter.
MARGIN = 2
ORIENTATION = 0x0112
_BITS_PER_SAMPLE, _PHOTOSHOP_VERSION = 258, 1057

# Pillow has these settings only for the whole process. Its own limit is below ours, and its warnings
# are about odd metadata, which the original keeps as it is.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", module=r"PIL\.", category=UserWarning)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
for _library in ("PIL", "tifffile", "imagecodecs"):
    # Python prints the records of a logger that has no handler.
    logging.getLogger(_library).addHandler(logging.NullHandler())

_SCAN = bytes((0xFF, formats.START_OF_SCAN))
_TABLES = (0xC4, 0xCC, 0xDB, 0xDD, 0xF8)
_METADATA = (*range(0xE0, 0xF0), 0xFE)
# These say which colour model the samples are in.
_COLOUR_MODELS = (b"JFIF\0", b"Adobe", b"mrfx")
# Where Pillow looks for an orientation.
_ORIENTATION_MARKS = {"exif": b"Exif\0", "xmp": b"http://ns.adobe.com/xap/1.0/\0"}
_PROFILE = b"ICC_PROFILE\0"
# Two of Corel10K's photos have only three quarters of their rows, and the benchmark includes them.
_LEAST_INTACT = 0.7
_ARITHMETIC = (0xC9, 0xCA)
# Data for a scan that wants more, whichever restart marker it waits for.
_FILLER = b"".join(bytes(range(37, 254, 3)) + bytes((0xFF, restart)) for restart in (*range(0xD0, 0xD8),) * 2)

_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_VISIBLE_CHUNKS = (b"tRNS", b"eXIf")
# The colour profile, and the texts in which Pillow looks for an orientation. Each may be too large for it.
_COMPRESSED_CHUNKS = (b"iCCP", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")


def rendition_size(image: Image.Image) -> tuple[int, int]:
    """192x128, or 128x192 for a picture that is taller than wide."""
    return PORTRAIT if image.height > image.width else LANDSCAPE


def check_pixels(width: int, height: int, channels: int = 1) -> None:
    """Raises past the limit. Of channels, a picture at the limit may have five: CMYK and alpha."""
    if width * height * max(channels, 5) > 5 * MAX_PIXELS:
        raise Image.DecompressionBombError


@cache
def _decoders(heif: bool) -> tuple[str, ...]:
    Image.init()
    if heif:
        import pillow_heif

        pillow_heif.register_heif_opener()
    return tuple(name for name in formats.DECODERS if name in Image.OPEN)


def open_picture(file: BinaryIO) -> Image.Image:
    """Reads the header."""
    start = file.read(16)
    file.seek(0)
    is_heif = formats.kind_of_picture(start) == "HEIF"
    decoders = ("JPEG",) if start.startswith(b"\xff\xd8") else _decoders(is_heif)
    return Image.open(file, formats=decoders)


def _misreads_tiff(image: Any) -> bool:
    from PIL import TiffImagePlugin as tiff

    tags = image.tag_v2
    bits, colours = tags.get(tiff.BITSPERSAMPLE, (1,))[0], tags.get(tiff.PHOTOMETRIC_INTERPRETATION)
    # What is compressed goes through libtiff, which knows more layouts than Pillow's own code.
    plain = tags.get(tiff.COMPRESSION, 1) == 1
    return (
        bits in (12, 32)
        or tags.get(tiff.SAMPLEFORMAT, (1,))[0] != 1
        or (colours == 0 and bits > 8)
        or (colours == 3 and max(tags[tiff.COLORMAP]) < 256)
        or (colours == 6 and plain and tags.get(tiff.YCBCRSUBSAMPLING, (1, 1)) != (1, 1))
        or (tags.get(tiff.PLANAR_CONFIGURATION) == 2 and (plain or image.mode not in ("1", "L", "P", "RGB")))
    )


def _misreads_photoshop(image: Any, photo: bytes) -> bool:
    unmerged = any(key == _PHOTOSHOP_VERSION and data[4:5] == b"\0" for key, _, data in image.resources)
    # It takes any fourth channel for transparency, and loses its place in a file with any other spare one.
    return unmerged or image.mode not in ("L", "P", "RGB", "CMYK") or photo[13] != len(image.mode)


def _misreads(image: Any, photo: bytes) -> bool:
    """Whether Pillow, which has opened `photo` as `image`, may give wrong pixels and raise nothing."""
    if image.format == "JPEG":
        # Only a lossless one has no such tables. libjpeg takes its YCbCr for RGB.
        return not image.quantization
    if image.format == "TIFF":
        return _misreads_tiff(image)
    return image.format == "PSD" and _misreads_photoshop(image, photo)


@cache
def _silence_libtiff() -> None:
    """It prints each error, naming no file, besides returning it. Pillow silences only its warnings."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)


def load(image: Image.Image, photo: bytes, margin: int = MARGIN) -> Image.Image:
    """Decodes `photo`, which is open as `image`. A large JPEG shrinks as it loads."""
    check_pixels(*image.size)
    if image.format in ("JPEG", "MPO"):
        width, height = (margin * side for side in rendition_size(image))
        shrinks = image.width >= 2 * width and image.height >= 2 * height
        # libjpeg cannot shrink a lossless JPEG, and Pillow does not notice.
        if shrinks and not ((frame := formats.jpeg_frame(photo)) and frame.marker == formats.LOSSLESS):
            image.draft(None, (width, height))
    elif image.format == "TIFF":
        _silence_libtiff()
    image.load()
    return image


def _lost_low_bytes(image: Any, photo: bytes) -> bool:
    """Of 16-bit colour Pillow keeps the high bytes, and samples that hold 12 bits or fewer leave little."""
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return False
    bits = photo[24] if image.format == "PNG" else image.tag_v2[_BITS_PER_SAMPLE][0]
    return bits == 16 and all(high < 16 for _, high in image.getextrema()[:3])


def _may_be_cut(image: Image.Image, photo: bytes) -> bool:
    """Whether a loaded JPEG looks as if its data ran out, which libjpeg hides at a marker or in zeros.

    It leaves the last blocks grey, or the later scans of a progressive picture undone.
    """
    if image.format not in ("JPEG", "MPO"):
        return False
    corner = image.getpixel((image.width - 1, image.height - 1))
    return (
        set(corner if isinstance(corner, tuple) else (corner,)) <= {127, 128}
        or photo.endswith(bytes(16))
        or ("progressive" in image.info and not formats.has_every_scan(photo))
    )


def read(photo: bytes, margin: int = MARGIN) -> Image.Image | None:
    """The first frame, or None if Pillow is not to be trusted with it."""
    image = open_picture(io.BytesIO(photo))
    if _misreads(image, photo):
        return None
    return None if _lost_low_bytes(load(image, photo, margin), photo) or _may_be_cut(image, photo) else image


def _without_padding(scan: bytes) -> bytes:
    """An unfinished download or a failed card leaves zeros or ones, and zeros would decode as pixels."""
    scan = scan.rstrip(b"\xff")
    return scan[: len(scan.rstrip(b"\0")) + 8]


def _jpeg_essentials(photo: bytes) -> tuple[bytes, dict[str, bytes], bool]:
    """The stream up to the end of its last scan, without metadata; EXIF, XMP and profile; whether it ends.

    Viewers pass over whatever follows the last scan. libjpeg's bindings raise instead.
    """
    view = memoryview(photo)
    tables: list[memoryview] = []
    notes: dict[str, bytes] = {}
    parts, scan, framed = [memoryview(b"\xff\xd8")], None, False
    for marker, start, end in islice(formats.jpeg_segments(photo), formats.MAX_SEGMENTS):
        if scan is not None:
            parts.append(view[scan:start])
            scan = None
        if end > len(photo) or marker == END_OF_IMAGE[1]:
            return b"".join(parts), notes, marker == END_OF_IMAGE[1]
        body = photo[start + 4 : end]
        if marker == formats.START_OF_SCAN and body and len(body) == 4 + 2 * body[0]:
            parts += tables
            tables, scan = [], start
        elif marker in _METADATA:
            notes = {name: body for name, mark in _ORIENTATION_MARKS.items() if body.startswith(mark)} | notes
            if body.startswith(_PROFILE):
                notes["icc_profile"] = notes.get("icc_profile", b"") + body[len(_PROFILE) + 2 :]
            if len(parts) == 1 and body.startswith(_COLOUR_MODELS):
                tables.append(view[start:end])
        elif marker in _TABLES or (marker in formats.FRAMES and not framed):
            framed |= marker in formats.FRAMES
            tables.append(view[start:end])
        elif len(parts) > 1:
            break
    return b"".join((*parts, b"" if scan is None else _without_padding(photo[scan:]))), notes, False


def _decode_8_bit(stream: bytes, margin: int) -> Image.Image:
    opened = JpegImagePlugin.JpegImageFile(io.BytesIO(stream))
    # The arithmetic decoder cannot wait for more data.
    opened.decodermaxblock = len(stream)
    return load(opened, stream, margin)


def _decode_deep(stream: bytes, frame: formats.Frame) -> Image.Image:
    import imagecodecs

    if frame.marker == formats.JPEG_LS:
        return samples.picture(imagecodecs.jpegls_decode(stream), bits=frame.bits)
    if frame.marker == formats.LOSSLESS and frame.channels == 3:
        if frame.bits == 9:
            raise formats.UnreadKind("lossless JPEG in FFmpeg's own colours")
        if stream.startswith(b"JFIF", 6) or frame.first_sampling != 0x11:
            # libjpeg converts no colours of a lossless file.
            values = imagecodecs.jpeg8_decode(stream, colorspace="YCbCr", outcolorspace="YCbCr")
            return samples.picture(values, "YCbCr", frame.bits)
    values = imagecodecs.jpeg8_decode(stream)
    if frame.channels == 4:
        return samples.picture(values, "CMYK", frame.bits, negative=True)
    return samples.picture(values, bits=frame.bits)


def _decode_jpeg(stream: bytes, frame: formats.Frame, margin: int) -> Image.Image:
    if frame.bits == 8 and frame.marker not in (formats.LOSSLESS, formats.JPEG_LS):
        return _decode_8_bit(stream + END_OF_IMAGE, margin)
    return _decode_deep(stream + END_OF_IMAGE, frame)


def _is_cut(image: Image.Image, stream: bytes, frame: formats.Frame, ended: bool, margin: int) -> bool:
    """libjpeg makes up what is missing. A whole picture is the same whatever data follows it."""
    if frame.marker == formats.JPEG_LS:
        # Its own decoder raises.
        return False
    if frame.marker in _ARITHMETIC and ended:
        # Such a scan may rightly stop before its pixels do.
        return False
    if not formats.has_every_scan(stream):
        return True
    pixels, filled = image.tobytes(), _decode_jpeg(stream + _FILLER, frame, margin).tobytes()
    # One that ends as it should is as its writer left it, and counts while most of it is there.
    checked = int(len(pixels) * _LEAST_INTACT) if ended else len(pixels)
    return pixels[:checked] != filled[:checked]


def read_jpeg(photo: bytes, margin: int = MARGIN) -> Image.Image:
    """JPEGs that end badly, have odd metadata, or are deep, arithmetic-coded or JPEG-LS."""
    stream, notes, ended = _jpeg_essentials(photo)
    if (frame := formats.jpeg_frame(stream)) is None:
        raise ValueError("it ends before its pixels begin")
    check_pixels(frame.width, frame.height, frame.channels)
    try:
        image = _decode_jpeg(stream, frame, margin)
    except OSError:
        # What took the end marker's place may only have looked like one more scan.
        stream = stream[: stream.rfind(_SCAN)]
        if ended or _SCAN not in stream:
            raise
        image = _decode_jpeg(stream, frame, margin)
    if _is_cut(image, stream, frame, ended or photo.endswith(END_OF_IMAGE), margin):
        raise ValueError("it is cut short")
    image.info.update(notes.items())
    return image


def _png_essentials(photo: bytes, wanted: tuple[bytes, ...]) -> bytes:
    """The file without the optional chunks that are damaged, or have no bearing on the rendition."""
    view, start = memoryview(photo), 8
    kept = bytearray(view[:start])
    while (name := photo[start + 4 : start + 8]).isalpha() and name != b"IEND":
        end = start + 12 + int.from_bytes(view[start : start + 4])
        shown = name in _VISIBLE_CHUNKS + wanted or photo.startswith(wanted, start + 8)
        if name[:1].isupper() or (
            shown and zlib.crc32(view[start + 4 : end - 4]) == int.from_bytes(view[end - 4 : end])
        ):
            kept += view[start:end]
        start = end
    return bytes(kept)


def _load_png(stream: bytes) -> Image.Image:
    return load(Image.open(io.BytesIO(stream), formats=("PNG",)), stream)


def read_png(photo: bytes) -> Image.Image:
    """PNGs whose metadata is huge or damaged, or which fill few of their 16 bits."""
    try:
        image = _load_png(_png_essentials(photo, _COMPRESSED_CHUNKS))
    except (ValueError, SyntaxError, UnidentifiedImageError):
        image = _load_png(_png_essentials(photo, ()))
    if _lost_low_bytes(image, photo):
        import imagecodecs

        # libpng is stricter than Pillow about what follows the pixels.
        with suppress(imagecodecs.PngError):
            deep = samples.picture(imagecodecs.png_decode(_png_essentials(photo, ()) + _PNG_END))
            deep.info = {key: value for key, value in image.info.items() if key != "transparency"}
            return deep
    return image
