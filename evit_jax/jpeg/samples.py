"""From [height, width] or [height, width, channels] of any depth to Pillow's pictures of 8 bits in sRGB."""

import io
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from PIL import ImageCms

CHANNELS = {"L": 1, "RGB": 3, "YCbCr": 3, "LAB": 3, "CMYK": 4}
_PROFILE_SPACES = {b"GRAY": "L", b"RGB ": "RGB", b"CMYK": "CMYK"}
_SAMPLED = 1 << 20
_BAND = 1 << 22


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
