"""TIFFs of any depth, sample type and layout, through tifffile."""

import io
import math

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from evit_jax.jpeg import formats, loading, samples

_MODES: dict[int, str] = {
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


def _check(page: tifffile.TiffPage, photo: bytes) -> None:
    loading.check_pixels(page.imagewidth, page.imagelength * page.imagedepth, page.samplesperpixel)
    if page.photometric not in _MODES or not page.size or page.dtype is None or page.dtype.kind == "c":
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


def _picture(page: tifffile.TiffPage) -> Image.Image:
    mode, bits = _MODES[page.photometric], page.bitspersample
    # [planes, depth, height, width, interleaved], where the first or the last is 1.
    stored = page.asarray(squeeze=False, maxworkers=1)
    values = stored[0, 0] if len(stored) == 1 else np.moveaxis(stored[:, 0, ..., 0], 0, 2)
    if page.photometric == PHOTOMETRIC.MINISBLACK and values.shape[2] == 3 and not page.extrasamples:
        mode = "RGB"
    count = samples.CHANNELS[mode]
    extra = page.extrasamples[0] if page.extrasamples else EXTRASAMPLE.UNASSALPHA
    values = values[..., : count + (extra != EXTRASAMPLE.UNSPECIFIED)]
    if mode == "LAB":
        values, bits = _lab(values, page.photometric == PHOTOMETRIC.CIELAB), 8
    elif mode == "YCbCr" and page.compression == COMPRESSION.JPEG and len(stored) == 1:
        mode = "RGB"
    elif page.photometric == PHOTOMETRIC.PALETTE:
        palette = np.asarray(page.colormap).T
        # Old writers fill only the low byte.
        palette = samples.eight_bits(palette, 16 if palette.max() > 255 else 8)
        colours = [palette[values[..., 0].astype(np.uint16)]]
        alpha = [samples.eight_bits(values[..., 1:], bits)] if values.shape[2] > 1 else []
        values, mode, bits = np.dstack(colours + alpha), "RGB", 8
    return samples.picture(
        values,
        mode,
        bits if isinstance(bits, int) else None,
        profile=page.iccprofile,
        negative=page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE,
        premultiplied=extra == EXTRASAMPLE.ASSOCALPHA,
    )


def _read(page: tifffile.TiffPage, photo: bytes) -> Image.Image:
    _check(page, photo)
    orientation = int(page.tags.valueof(loading.ORIENTATION, 1))
    if page.is_subsampled and page.compression != COMPRESSION.JPEG and orientation == 1:
        # tifffile leaves subsampled colour to libtiff.
        return samples.picture(imagecodecs.tiff_decode(photo, asrgb=True), profile=page.iccprofile)
    image = _picture(page)
    image.getexif()[loading.ORIENTATION] = orientation
    return image


def read(photo: bytes) -> Image.Image:
    # The flags keep it from reading past the first page, for the sake of microscopes' formats.
    with tifffile.TiffFile(
        io.BytesIO(photo), is_ome=False, is_lsm=False, is_ndpi=False, is_scanimage=False
    ) as file:
        if not file.pages:
            raise ValueError("its directory is missing")
        page = file.pages.first
        try:
            return _read(page, photo)
        except formats.UnreadKind:
            if _MAKE not in page.tags and _DNG_VERSION not in page.tags:
                raise
    # Most cameras' raw files are TIFFs.
    from evit_jax.jpeg.decoders import raw

    return raw.read(photo)
