"""Loads a picture with Pillow, within the limit on pixels, and knows which files Pillow would misread."""

import contextlib
import ctypes
import io
import logging
import warnings
from functools import cache
from typing import Any, BinaryIO

from PIL import Image

from evit_jax.jpeg import formats
from evit_jax.jpeg.header import LANDSCAPE, PORTRAIT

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
    decoders = ("JPEG",) if start.startswith(b"\xff\xd8") else _decoders(formats.is_heif(start))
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
    with contextlib.suppress(OSError, AttributeError):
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


def lost_low_bytes(image: Any, photo: bytes) -> bool:
    """Of 16-bit colour Pillow keeps the high bytes, and samples that hold 12 bits or fewer leave little."""
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return False
    bits = photo[24] if image.format == "PNG" else image.tag_v2[_BITS_PER_SAMPLE][0]
    return bits == 16 and all(high < 16 for _, high in image.getextrema()[:3])


def may_be_cut(image: Image.Image, photo: bytes) -> bool:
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
    return None if lost_low_bytes(load(image, photo, margin), photo) or may_be_cut(image, photo) else image
