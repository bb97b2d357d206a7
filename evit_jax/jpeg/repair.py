"""Reads the JPEGs and PNGs that Pillow refuses or misreads. It is imported only when one turns up.

Each reader checks the limit on pixels from the header, and returns a loaded picture with its orientation.
"""

import io
import zlib
from contextlib import suppress
from itertools import islice

from PIL import Image, JpegImagePlugin, UnidentifiedImageError

from evit_jax.jpeg import formats, loading, samples
from evit_jax.jpeg.header import END_OF_IMAGE

_SCAN = bytes((0xFF, formats.START_OF_SCAN))
_TABLES = (0xC4, 0xCC, 0xDB, 0xDD, 0xF8)
_METADATA = (*range(0xE0, 0xF0), 0xFE)
# These say which colour model the samples are in.
_COLOUR_MODELS = (b"JFIF\0", b"Adobe", b"mrfx")
# Where Pillow looks for an orientation.
_TURNING = {"exif": b"Exif\0", "xmp": b"http://ns.adobe.com/xap/1.0/\0"}
_PROFILE = b"ICC_PROFILE\0"
# Two of Corel10K's photos have only three quarters of their rows, and the benchmark includes them.
_ENOUGH = 0.7
_ARITHMETIC = (0xC9, 0xCA)
# Data for a scan that wants more, whichever restart marker it waits for.
_FILLER = b"".join(bytes(range(37, 254, 3)) + bytes((0xFF, restart)) for restart in (*range(0xD0, 0xD8),) * 2)

_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_SHOWN = (b"tRNS", b"eXIf")
# The colour profile, and the texts in which Pillow looks for an orientation. Each may be too large for it.
_COMPRESSED = (b"iCCP", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")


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
            notes = {name: body for name, mark in _TURNING.items() if body.startswith(mark)} | notes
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


def _ordinary(stream: bytes, margin: int) -> Image.Image:
    opened = JpegImagePlugin.JpegImageFile(io.BytesIO(stream))
    # The arithmetic decoder cannot wait for more data.
    opened.decodermaxblock = len(stream)
    return loading.load(opened, stream, margin)


def _deep(stream: bytes, frame: formats.Frame) -> Image.Image:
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


def _decode(stream: bytes, frame: formats.Frame, margin: int) -> Image.Image:
    if frame.bits == 8 and frame.marker not in (formats.LOSSLESS, formats.JPEG_LS):
        return _ordinary(stream + END_OF_IMAGE, margin)
    return _deep(stream + END_OF_IMAGE, frame)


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
    pixels, filled = image.tobytes(), _decode(stream + _FILLER, frame, margin).tobytes()
    # One that ends as it should is as its writer left it, and counts while most of it is there.
    checked = int(len(pixels) * _ENOUGH) if ended else len(pixels)
    return pixels[:checked] != filled[:checked]


def read_jpeg(photo: bytes, margin: int = loading.MARGIN) -> Image.Image:
    """JPEGs that end badly, have odd metadata, or are deep, arithmetic-coded or JPEG-LS."""
    stream, notes, ended = _jpeg_essentials(photo)
    if (frame := formats.jpeg_frame(stream)) is None:
        raise ValueError("it ends before its pixels begin")
    loading.check_pixels(frame.width, frame.height, frame.channels)
    try:
        image = _decode(stream, frame, margin)
    except OSError:
        # What took the end marker's place may only have looked like one more scan.
        stream = stream[: stream.rfind(_SCAN)]
        if ended or _SCAN not in stream:
            raise
        image = _decode(stream, frame, margin)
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
        shown = name in _SHOWN + wanted or photo.startswith(wanted, start + 8)
        if name[:1].isupper() or (
            shown and zlib.crc32(view[start + 4 : end - 4]) == int.from_bytes(view[end - 4 : end])
        ):
            kept += view[start:end]
        start = end
    return bytes(kept)


def _load_png(stream: bytes) -> Image.Image:
    return loading.load(Image.open(io.BytesIO(stream), formats=("PNG",)), stream)


def read_png(photo: bytes) -> Image.Image:
    """PNGs whose metadata is huge or damaged, or which fill few of their 16 bits."""
    try:
        image = _load_png(_png_essentials(photo, _COMPRESSED))
    except (ValueError, SyntaxError, UnidentifiedImageError):
        image = _load_png(_png_essentials(photo, ()))
    if loading.lost_low_bytes(image, photo):
        import imagecodecs

        # libpng is stricter than Pillow about what follows the pixels.
        with suppress(imagecodecs.PngError):
            deep = samples.picture(imagecodecs.png_decode(_png_essentials(photo, ()) + _PNG_END))
            deep.info = {key: value for key, value in image.info.items() if key != "transparency"}
            return deep
    return image
