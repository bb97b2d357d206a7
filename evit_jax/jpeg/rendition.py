"""From a photo in any format to the small baseline JPEG that is scrambled."""

import io
import re
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from evit_base.errors import EvitError
from evit_jax.jpeg import formats, loading
from evit_jax.jpeg.header import END_OF_IMAGE, JFIF, LANDSCAPE, MAX_ORIGINAL_BYTES, PORTRAIT, frame_segments
from evit_jax.jpeg.loading import MARGIN, ORIENTATION, rendition_size

FILTER = Image.Resampling.BICUBIC
# The orientation's tag, in either byte order, unless it is followed by one short whose value is 1.
_MAY_TURN = re.compile(rb"\x01\x12(?!\0\x03\0\0\0\x01\0\x01)|\x12\x01(?!\x03\0\x01\0\0\0\x01\0)")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Rendition(NamedTuple):
    """The entropy-coded bytes of a 192x128 or 128x192 JPEG, and what it takes to decode them."""

    scan: bytes
    quality: int
    portrait: bool

    def jpeg(self) -> bytes:
        """A plain JPEG file with no metadata."""
        size = PORTRAIT if self.portrait else LANDSCAPE
        return JFIF + frame_segments(self.quality, *size) + self.scan + END_OF_IMAGE


def check_file_size(size: int) -> None:
    """Raises if a source file is past the limit."""
    if size > MAX_ORIGINAL_BYTES:
        raise EvitError(f"{size:,} bytes is over the limit of 512 MiB a file: save a smaller copy")


def is_picture(file: BinaryIO) -> bool:
    """Whether the file begins as a picture does. It reads little, and leaves the file at its start."""
    try:
        if formats.kind_of_picture(file.read(formats.SIGNATURE_BYTES)) is None:
            file.seek(0)
            loading.open_picture(file)
    except Image.DecompressionBombError:
        return True
    except Exception:
        return False
    finally:
        file.seek(0)
    return True


def _flatten(image: Image.Image) -> Image.Image:
    """To 8-bit grey or RGB, on white where it is transparent."""
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255. It holds a PGM's 16 bits in 32.
        values = np.asarray(image, np.uint16 if (image.format, image.mode) == ("PPM", "I") else None)
        return Image.fromarray(loading.eight_bits(values))
    if image.has_transparency_data:
        image = image.convert("LA") if image.mode == "La" else image
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    if image.mode in ("L", "RGB"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _upright_transpose(image: Image.Image) -> Image.Transpose | None:
    # Parsing a small photo's EXIF takes half as long as decoding it.
    if (
        image.format == "JPEG"
        and "xmp" not in image.info
        and not _MAY_TURN.search(image.info.get("exif", b""))
    ):
        return None
    try:
        return _UPRIGHT.get(image.getexif().get(ORIENTATION, 1))
    except Exception:
        # Viewers show a photo with broken EXIF as it is stored.
        return None


def _fallback(photo: bytes, margin: int) -> Image.Image | None:
    """For a file that Pillow refuses or misreads."""
    if (kind := formats.kind_of_picture(photo)) in ("JPEG", "PNG"):
        return loading.read_jpeg(photo, margin) if kind == "JPEG" else loading.read_png(photo)
    # Its libraries take time to load, which a JPEG or a PNG can do without.
    from evit_jax.jpeg import decoders

    return decoders.read(photo)


def _decode(photo: bytes, margin: int) -> Image.Image:
    failure: Exception | None = None
    try:
        if (image := loading.read(photo, margin)) is not None:
            return upright(image, margin)
    except (Image.DecompressionBombError, MemoryError):
        raise
    except Exception as error:
        # Its traceback would keep the half-read pixels in memory.
        failure = error.with_traceback(None)
    if (second := _fallback(photo, margin)) is None:
        raise failure or UnidentifiedImageError
    return upright(second, margin)


def upright(image: Image.Image, margin: int = MARGIN) -> Image.Image:
    """`decode`, for a picture that is open already."""
    image.load()
    # Read after loading: the TIFF decoder turns the picture itself, and then drops the tag.
    turn = _upright_transpose(image)
    profile = image.info.get("icc_profile", b"")
    space = loading.profile_mode(profile, image.mode)
    image = image if space == "CMYK" else _flatten(image)
    width, height = (margin * side for side in rendition_size(image))
    if (factor := min(image.width // width, image.height // height)) > 1:
        image = image.reduce(factor)
    if space:
        image = loading.to_srgb(image, profile, space)
    if turn is not None:
        image = image.transpose(turn)
    return image if image.mode == "RGB" else image.convert("RGB")


def decode(photo: bytes, margin: int = MARGIN) -> Image.Image:
    """The first frame of a photo, upright and in sRGB. A large one shrinks, at most to `margin` x 192x128."""
    check_file_size(len(photo))
    try:
        return _decode(photo, margin)
    except Image.DecompressionBombError:
        raise EvitError("over the limit of 250 megapixels: save a smaller copy") from None
    except MemoryError:
        raise EvitError("not enough memory to decode it: free some, or save a smaller copy") from None
    except Exception as error:
        # Decoders raise nearly every built-in exception on damaged files.
        raise EvitError(formats.explain(photo, error)) from error


def resize(image: Image.Image) -> Image.Image:
    """The pixels of the rendition, before they are compressed."""
    return image.resize(rendition_size(image), FILTER, reducing_gap=2 * MARGIN)


def render(image: Image.Image, quality: int) -> Rendition:
    """Resizes and compresses an RGB picture."""
    small = resize(image)
    small.info = {}
    buffer = io.BytesIO()
    small.save(buffer, "JPEG", quality=quality, subsampling=0)
    jpeg, segments = buffer.getvalue(), frame_segments(quality, *small.size)
    if not jpeg.startswith(segments, len(JFIF)):
        raise EvitError("this build of Pillow writes unusual JPEG tables: install its wheel from PyPI")
    return Rendition(jpeg[len(JFIF) + len(segments) : -len(END_OF_IMAGE)], quality, small.size == PORTRAIT)
