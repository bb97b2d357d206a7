"""Loads a picture with Pillow, within the limit on pixels, and brings samples of any depth to 8-bit sRGB.

`read` declines the files that Pillow would misread. `read_jpeg` and `read_png` repair those of their formats,
and `decoders` has the readers for the others. Each returns a loaded picture that still has its orientation.
An array of samples is [height, width] or [height, width, channels], and `picture` makes one a picture.
"""

import ctypes
import io
import logging
import warnings
import zlib
from contextlib import suppress
from functools import cache, lru_cache
from itertools import islice, product
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from PIL import Image, JpegImagePlugin, UnidentifiedImageError

from evit_jax.jpeg import formats
from evit_jax.jpeg.header import END_OF_IMAGE, LANDSCAPE, PORTRAIT

if TYPE_CHECKING:
    from PIL import ImageCms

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

CHANNELS = {"L": 1, "RGB": 3, "YCbCr": 3, "LAB": 3, "CMYK": 4}
_PROFILE_SPACES = {b"GRAY": "L", b"RGB ": "RGB", b"CMYK": "CMYK"}
_SAMPLED = 1 << 20
_BAND = 1 << 22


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
        return picture(imagecodecs.jpegls_decode(stream), bits=frame.bits)
    if frame.marker == formats.LOSSLESS and frame.channels == 3:
        if frame.bits == 9:
            raise formats.UnreadKind("lossless JPEG in FFmpeg's own colours")
        if stream.startswith(b"JFIF", 6) or frame.first_sampling != 0x11:
            # libjpeg converts no colours of a lossless file.
            values = imagecodecs.jpeg8_decode(stream, colorspace="YCbCr", outcolorspace="YCbCr")
            return picture(values, "YCbCr", frame.bits)
    values = imagecodecs.jpeg8_decode(stream)
    if frame.channels == 4:
        return picture(values, "CMYK", frame.bits, negative=True)
    return picture(values, bits=frame.bits)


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
            deep = picture(imagecodecs.png_decode(_png_essentials(photo, ()) + _PNG_END))
            deep.info = {key: value for key, value in image.info.items() if key != "transparency"}
            return deep
    return image


def _sample(values: np.ndarray) -> np.ndarray:
    step = int((values.size / _SAMPLED) ** 0.5) + 1
    some = values[::step, ::step].astype(np.float64)
    return some[np.isfinite(some)]


def _without_outliers(some: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """The least and the greatest but for hot pixels, and a mark for "no data", which may fill much."""
    inner = some[(some > low) & (some < high)]
    bottom, top = np.quantile(inner, (0.005, 0.995)) if inner.size else (0, 0)
    if not (reach := 4 * (top - bottom)):
        return low, high
    return (
        low if low >= bottom - reach else float(some[some >= bottom - reach].min()),
        high if high <= top + reach else float(some[some <= top + reach].max()),
    )


def _float_range(values: np.ndarray, low: float, high: float, linear: bool) -> tuple[float, float]:
    """Black and white are 0 and 1 by convention. Highlights pass 1, and sharpening undershoots 0."""
    some = np.empty(0) if low >= 0 and high <= 1 else _sample(values)
    sizes = np.abs(some[(some != 0) & (some > low) & (some < high)])
    # Some writers swap the bytes, which scatters the exponents.
    if sizes.size and np.quantile(sizes, 0.9) > 1e12 * max(1, np.quantile(sizes, 0.1)):
        raise ValueError("its floats make no sense")
    if low < 0 or high > 255:
        low, high = _without_outliers(some, low, high)
    # In linear light, this is what sRGB shows as a sixteenth.
    if low < high < (0.005 if linear else 1 / 16):
        return min(low, 0), high
    if low >= 0 and high <= 1:
        return 0, 1
    if (lit := some[some > 0]).size and np.quantile(some[some >= low], 0.01) >= -0.1:
        middle, bright = np.quantile(lit, (0.5, 0.99))
        if middle <= 1:
            return 0, 1
        if bright <= 16:
            return 0, min(high, 1.5 * float(bright))
    return (0, 255) if low >= 0 and high <= 255 else (low, high)


def _used_bits(values: np.ndarray, bits: int | None) -> int | None:
    """Cameras put 8, 10 or 12 bits in samples of 16. It shows in their four highest bits being spare."""
    if values.dtype.kind != "u" or not 8 < (whole := bits or 8 * values.itemsize) <= 16:
        return bits
    used = int(high := values.max()).bit_length()
    return max(used, 8) if used <= whole - 4 and values.min() < high else whole


def _scale(values: np.ndarray, black: float, white: float, linear: bool = False) -> np.ndarray:
    scale = 255 / ((white - black) or 1)
    result = np.empty(values.shape, np.uint8)
    rows = _BAND // values[0].size + 1
    for top in range(0, len(values), rows):
        band = np.nan_to_num(values[top : top + rows].astype(np.float32), posinf=white, neginf=black)
        if linear:
            light = np.clip((band - black) * (scale / 255), 0, 1)
            band = 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055) + 0.5
        else:
            band = band * scale + (0.5 - black * scale)
        result[top : top + rows] = np.clip(band, 0, 255)
    return result


@np.errstate(all="ignore")
def eight_bits(values: np.ndarray, bits: int | None = None, linear: bool = False) -> np.ndarray:
    """Scales samples of up to `bits` bits, by default their type's. `linear` light gets sRGB's curve."""
    return _from_bits(values, _used_bits(values, bits), linear)


def _from_bits(values: np.ndarray, bits: int | None, linear: bool = False) -> np.ndarray:
    bits = 1 if values.dtype == bool else bits or 8 * values.itemsize
    if values.dtype.kind in "ub" and bits <= 16:
        if linear or bits < 8:
            return _scale(values, 0, (1 << bits) - 1, linear)
        return (values >> bits - 8).astype(np.uint8)
    # The other types have no white that writers agree on, so the values must tell.
    if values.dtype.kind == "f":
        finite = np.isfinite(values)
        if not finite.any():
            raise ValueError("no pixel is a number")
        low, high = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
        return _scale(values, *_float_range(values, float(low), float(high), linear), linear)
    low, high = int(values.min()), int(values.max())
    if low < 0 or high > 255:
        low, high = map(int, _without_outliers(_sample(values), low, high))
    used, usual = max(high.bit_length(), 8), 15 if bits == 16 else 16
    if low < 0 or (used > usual and used != bits):
        return _scale(values, low, high)
    return (np.clip(values, low, high) >> (used if used <= 12 else max(used, usual)) - 8).astype(np.uint8)


@np.errstate(all="ignore")
def _opacity(values: np.ndarray, colours: np.ndarray, bits: int | None) -> np.ndarray:
    if values.dtype.kind == "f" and values.max() < 2:
        return _scale(values, 0, 1)
    if values.dtype.kind == "u" and values.itemsize == 2:
        # A faint alpha is taken for a narrow one only if the colours are as narrow.
        narrow = _used_bits(colours, bits) or 16
        bits = bits if int(values.max()) >> narrow else narrow
    return _from_bits(values, bits)


@lru_cache(16)
def _transform(profile: bytes, mode: str) -> "ImageCms.ImageCmsTransform | None":
    """From `mode` to sRGB. None if the profile is sRGB's own, is broken, or is for another mode."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        # Viewers show such a picture as if it had no profile.
        return None
    # The many editions of sRGB differ by rounding, which must not change a rendition.
    levels = np.array(list(product(range(0, 256, 51), repeat=3)), np.uint8)
    probe = Image.fromarray(levels[None]).convert(mode)
    shift = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(shift).max() > 2 else None


def profile_mode(profile: object, mode: str) -> str | None:
    """The mode in which an ICC profile changes a picture of `mode`, or None if it does not."""
    if not isinstance(profile, bytes):
        return None
    space = _PROFILE_SPACES.get(profile[16:20])
    own = mode if mode in ("CMYK", "LAB") else "L" if Image.getmodebase(mode) == "L" else "RGB"
    fits = space == own or (space, own) == ("RGB", "L")
    return space if space and fits and _transform(profile, space) else None


def to_srgb(image: Image.Image, profile: bytes, mode: str) -> Image.Image:
    """An opaque picture as its ICC profile shows it. `mode` is from `profile_mode`."""
    transform = _transform(profile, mode)
    assert transform is not None
    return transform.apply(image.convert(mode))


def _linear_to_srgb(profile: bytes | None) -> np.ndarray | None:
    """If a profile's samples are in proportion to light, as editors' floats are: its primaries in sRGB's."""
    from PIL import ImageCms

    if not profile or not (mode := profile_mode(profile, "L")):
        return None
    # Half of full light is 188 in sRGB.
    if np.asarray(to_srgb(Image.new("L", (1, 1), 128), profile, mode)).min() <= 180:
        return None
    own, srgb = (
        [each.red_colorant, each.green_colorant, each.blue_colorant]
        for each in (ImageCms.ImageCmsProfile(io.BytesIO(profile)).profile, ImageCms.createProfile("sRGB"))
    )
    if None in own:
        return np.eye(3, dtype=np.float32)
    own_xyz, srgb_xyz = (np.array([each[0] for each in colours if each]) for colours in (own, srgb))
    return (own_xyz @ np.linalg.inv(srgb_xyz)).astype(np.float32)


def picture(
    values: np.ndarray,
    mode: str | None = None,
    bits: int | None = None,
    *,
    linear: bool = False,
    negative: bool = False,
    premultiplied: bool = False,
    profile: bytes | None = None,
) -> Image.Image:
    """A picture of Pillow's `mode`, by default grey or RGB. A channel after the mode's own is its alpha."""
    values = np.atleast_3d(values)
    mode = mode or ("L" if values.shape[2] < 3 else "RGB")
    count = CHANNELS[mode]
    if values.shape[2] < count:
        raise ValueError("too few channels")
    colours = values[..., :count]
    # Eight bits of linear light would lose the shadows, so such a profile is applied to the floats.
    if values.dtype.kind == "f" and (primaries := _linear_to_srgb(profile)) is not None:
        with np.errstate(all="ignore"):
            colours = colours @ primaries if mode == "RGB" else colours
        linear, profile = True, None
    colours = eight_bits(colours, bits, linear)
    planes = [Image.fromarray(plane) for plane in np.moveaxis(~colours if negative else colours, 2, 0)]
    image = Image.merge(mode, planes)
    if profile and (space := profile_mode(profile, mode)):
        image = to_srgb(image, profile, space)
    if values.shape[2] == count:
        return image
    alpha = Image.fromarray(_opacity(values[..., count], values[..., :count], bits))
    return Image.merge("RGBa" if premultiplied else "RGBA", (*image.convert("RGB").split(), alpha)).convert(
        "RGBA"
    )
