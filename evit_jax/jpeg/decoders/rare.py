"""Formats of icons, games and old programs, whose decoders are tried only on files that look the part."""

import io
import re

from PIL import IcoImagePlugin, Image

from evit_jax.jpeg import formats, loading, samples

_PLUGINS = {"PCX": "PCX", "SGI": "SGI", "Sun raster": "SUN", "DDS": "DDS"}
# TGA has no signature. These are its sound kinds of palette, of picture, and of pixel.
_TGA = re.compile(rb".(?:\0[\x02\x03\x0a\x0b]|\x01[\x01\x09]).{13}[\x01\x08\x10\x18\x20][\0-\x3f]", re.DOTALL)
_RADIANCE_SIZE = re.compile(rb"\n\n-Y (\d{1,9}) \+X (\d{1,9})\n")


def _radiance(photo: bytes) -> Image.Image:
    import imagecodecs

    if not (size := _RADIANCE_SIZE.match(photo, photo.find(b"\n\n"))):
        raise formats.UnreadKind("Radiance HDR that is stored turned")
    loading.check_pixels(int(size[2]), int(size[1]))
    return samples.picture(imagecodecs.rgbe_decode(photo), linear=True)


def read(photo: bytes) -> Image.Image | None:
    kind, file = formats.kind_of_picture(photo), io.BytesIO(photo)
    if kind == "Radiance HDR":
        return _radiance(photo)
    if kind == "ICO":
        # The largest icon. Opening the file would decode it before its size is known.
        return loading.load(IcoImagePlugin.IcoFile(file).frame(0), photo)
    if kind is None and not _TGA.match(photo):
        return None
    return loading.load(Image.open(file, formats=(_PLUGINS[kind] if kind else "TGA",)), photo)
