"""JPEGs that end badly, have odd metadata, or are deep, arithmetic-coded or JPEG-LS."""

import io
from itertools import islice

from PIL import Image, JpegImagePlugin

from evit_jax.jpeg import formats, loading, samples
from evit_jax.jpeg.header import END_OF_IMAGE

_SCAN = bytes((0xFF, formats.START_OF_SCAN))
_TABLES = (0xC4, 0xCC, 0xDB, 0xDD, 0xF8)
_METADATA = (*range(0xE0, 0xF0), 0xFE)
# These say which colour model the samples are in.
_COLOUR_MODELS = (b"JFIF\0", b"Adobe", b"mrfx")
# Where Pillow looks for an orientation.
_TURNING = {"exif": b"Exif\0", "xmp": b"http://ns.adobe.com/xap/1.0/\0"}
_MAX_SEGMENTS = 20_000


def _essentials(photo: bytes) -> tuple[bytes, dict[str, bytes], bool]:
    """The stream up to the end of its last scan, without metadata; its EXIF and XMP; whether it ends.

    Viewers show what they have when the data stops making sense. libjpeg's bindings raise instead.
    """
    view = memoryview(photo)
    tables: list[memoryview] = []
    notes: dict[str, bytes] = {}
    parts, scan, framed = [memoryview(b"\xff\xd8")], None, False
    for marker, start, end in islice(formats.jpeg_segments(photo), _MAX_SEGMENTS):
        if scan is not None:
            parts.append(view[scan:start])
            scan = None
        if end > len(photo) or marker == END_OF_IMAGE[1]:
            return b"".join((*parts, END_OF_IMAGE)), notes, marker == END_OF_IMAGE[1]
        body = photo[start + 4 : end]
        if marker == formats.START_OF_SCAN and body and len(body) == 4 + 2 * body[0]:
            parts += tables
            tables, scan = [], start
        elif marker in _METADATA:
            notes = {name: body for name, mark in _TURNING.items() if body.startswith(mark)} | notes
            if len(parts) == 1 and body.startswith(_COLOUR_MODELS):
                tables.append(view[start:end])
        elif marker in _TABLES or (marker in formats.FRAMES and not framed):
            framed |= marker in formats.FRAMES
            tables.append(view[start:end])
        elif len(parts) > 1:
            break
    return b"".join((*parts, b"" if scan is None else view[scan:], END_OF_IMAGE)), notes, False


def _ordinary(stream: bytes) -> Image.Image:
    opened = JpegImagePlugin.JpegImageFile(io.BytesIO(stream))
    # The arithmetic decoder cannot wait for more data.
    opened.decodermaxblock = len(stream)
    return loading.load(opened, stream)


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


def read(photo: bytes) -> Image.Image:
    stream, notes, ended = _essentials(photo)
    if (frame := formats.jpeg_frame(stream)) is None:
        raise ValueError("it ends before its pixels begin")
    loading.check_pixels(frame.width, frame.height, frame.channels)
    if frame.bits == 8 and frame.marker not in (formats.LOSSLESS, formats.JPEG_LS):
        try:
            image = _ordinary(stream)
        except OSError:
            before = stream[: stream.rfind(_SCAN)]
            if ended or _SCAN not in before:
                raise
            # What took the end marker's place only looked like one more scan.
            image = _ordinary(before + END_OF_IMAGE)
    else:
        image = _deep(stream, frame)
    if not ended:
        # libjpeg fills what is missing with grey.
        lower = image.crop((0, image.height // 4, *image.size)).split()
        if all(band.getextrema() in ((127, 127), (128, 128)) for band in lower):
            raise ValueError("most of it is cut off")
    image.info.update(notes.items())
    return image
