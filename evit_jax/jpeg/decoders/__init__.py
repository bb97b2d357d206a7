"""Reads the pictures that Pillow refuses or misreads. Nothing here is imported until one turns up.

Each module's `read(photo)` checks the limit on pixels from the header, and returns a loaded Pillow picture
whose EXIF holds its orientation. A new kind is one such module, and a line in `_MODULES`.
"""

from importlib import import_module

from PIL import Image

from evit_jax.jpeg.formats import kind_of_picture

_MODULES = {
    "JPEG": "jpeg",
    "PNG": "png",
    "TIFF": "tiff",
    "Photoshop": "photoshop",
    "JPEG XL": "jpeg_xl",
    "camera raw": "raw",
    **dict.fromkeys(("ICO", "PCX", "SGI", "Sun raster", "DDS", "Radiance HDR", None), "rare"),
}


def read(photo: bytes, margin: int) -> Image.Image | None:
    """The first frame, or None if there is no other decoder for its kind. Raises if that one fails too."""
    name = _MODULES.get(kind_of_picture(photo))
    # Only a JPEG shrinks as it loads.
    options = {"margin": margin} if name == "jpeg" else {}
    return import_module(f"{__name__}.{name}").read(photo, **options) if name else None
