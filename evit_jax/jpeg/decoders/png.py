"""PNGs whose metadata is huge or damaged, or which are cut short."""

import io
import zlib

from PIL import Image

from evit_jax.jpeg import loading

_SHOWN = (b"tRNS", b"eXIf")


def _essentials(photo: bytes) -> bytes:
    """The file without the optional chunks that are damaged, or have no bearing on the rendition."""
    view, start = memoryview(photo), 8
    kept = bytearray(view[:start])
    while (name := photo[start + 4 : start + 8]).isalpha() and name != b"IEND":
        end = start + 12 + int.from_bytes(view[start : start + 4])
        if name[:1].isupper() or (
            name in _SHOWN and zlib.crc32(view[start + 4 : end - 4]) == int.from_bytes(view[end - 4 : end])
        ):
            kept += view[start:end]
        start = end
    return bytes(kept)


def read(photo: bytes) -> Image.Image:
    stream = _essentials(photo)
    image = Image.open(io.BytesIO(stream), formats=("PNG",))
    try:
        return loading.load(image, stream)
    except OSError as error:
        # Viewers show the rows that came, but an interlaced picture would be full of holes.
        if "truncated" not in str(error).lower() or image.info.get("interlace"):
            raise
    # No tile is left to load.
    image.tile = []
    *_, rows = image.getbbox(alpha_only=False) or (0,)
    if rows <= image.height // 4:
        raise ValueError("most of it is cut off")
    return image
