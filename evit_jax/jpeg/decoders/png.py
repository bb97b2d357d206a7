"""PNGs whose metadata is huge or damaged, or which fill few of their 16 bits."""

import io
import zlib
from contextlib import suppress

from PIL import Image, UnidentifiedImageError

from evit_jax.jpeg import loading, samples

_END = b"\0\0\0\0IEND\xaeB`\x82"
_SHOWN = (b"tRNS", b"eXIf")
# The colour profile, and the texts in which Pillow looks for an orientation. Each may be too large for it.
_COMPRESSED = (b"iCCP", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")


def _essentials(photo: bytes, wanted: tuple[bytes, ...]) -> bytes:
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


def _load(stream: bytes) -> Image.Image:
    return loading.load(Image.open(io.BytesIO(stream), formats=("PNG",)), stream)


def read(photo: bytes) -> Image.Image:
    try:
        image = _load(_essentials(photo, _COMPRESSED))
    except (ValueError, SyntaxError, UnidentifiedImageError):
        image = _load(_essentials(photo, ()))
    if loading.lost_low_bytes(image, photo):
        import imagecodecs

        # libpng is stricter than Pillow about what follows the pixels.
        with suppress(imagecodecs.PngError):
            deep = samples.picture(imagecodecs.png_decode(_essentials(photo, ()) + _END))
            deep.info = {key: value for key, value in image.info.items() if key != "transparency"}
            return deep
    return image
