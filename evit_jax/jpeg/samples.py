"""From [height, width] or [height, width, channels] of any depth to Pillow's pictures of 8 bits."""

import io

import numpy as np
from PIL import Image

CHANNELS = {"L": 1, "RGB": 3, "YCbCr": 3, "LAB": 3, "CMYK": 4}
_SAMPLED = 1 << 20
_BAND = 1 << 22


def _float_range(values: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Black and white are 0 and 1 by convention. Highlights pass 1, and sharpening undershoots 0."""
    if low >= 0 and high <= 1:
        return 0, 1
    step = int((values.size / _SAMPLED) ** 0.5) + 1
    some = np.nan_to_num(values[::step, ::step].astype(np.float64), posinf=0, neginf=0)
    lit, sizes = some[some > 0], np.abs(some[some != 0])
    # Some writers swap the bytes, which scatters the exponents.
    if sizes.size and np.quantile(sizes, 0.9) > 1e12 * max(1, np.quantile(sizes, 0.1)):
        raise ValueError("its floats make no sense")
    if lit.size and np.quantile(some, 0.01) >= -0.1:
        middle, bright = np.quantile(lit, (0.5, 0.99))
        if middle <= 1:
            return 0, 1
        if bright <= 16:
            return 0, min(high, 1.5 * float(bright))
    return (0, 255) if low >= 0 and high <= 255 else (low, high)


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
    """Scales samples of `bits` bits, by default their type's. `linear` light gets the curve of sRGB."""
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
        return _scale(values, *_float_range(values, float(low), float(high)), linear)
    low, high = int(values.min()), int(values.max())
    used = next((used for used in (8, 15 if bits == 16 else 16) if high < 1 << used), None)
    if values.dtype.kind == "u" and high >> bits - 1:
        used = bits
    return _scale(values, low, high) if low < 0 or used is None else (values >> used - 8).astype(np.uint8)


@np.errstate(all="ignore")
def _opacity(values: np.ndarray, bits: int | None) -> np.ndarray:
    return _scale(values, 0, 1) if values.dtype.kind == "f" and values.max() < 2 else eight_bits(values, bits)


def is_linear(profile: bytes | None) -> bool:
    """Whether an ICC profile says that samples are in proportion to light, as editors' floats are."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile or b""))
        grey = Image.new("L", (1, 1), 128).convert("L" if source.profile.xcolor_space == "GRAY" else "RGB")
        shown = ImageCms.profileToProfile(grey, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except (OSError, ImageCms.PyCMSError):
        return False
    # Half of full light is 188 in sRGB.
    return bool(np.asarray(shown).min() > 180)


def picture(
    values: np.ndarray,
    mode: str | None = None,
    bits: int | None = None,
    *,
    linear: bool = False,
    negative: bool = False,
    premultiplied: bool = False,
) -> Image.Image:
    """A picture of Pillow's `mode`, by default grey or RGB. A channel after the mode's own is its alpha."""
    values = np.atleast_3d(values)
    mode = mode or ("L" if values.shape[2] < 3 else "RGB")
    count = CHANNELS[mode]
    if values.shape[2] < count:
        raise ValueError("too few channels")
    colours = eight_bits(values[..., :count], bits, linear)
    planes = [Image.fromarray(plane) for plane in np.moveaxis(~colours if negative else colours, 2, 0)]
    image = Image.merge(mode, planes)
    if values.shape[2] == count:
        return image
    alpha = Image.fromarray(_opacity(values[..., count], bits))
    return Image.merge("RGBa" if premultiplied else "RGBA", (*image.convert("RGB").split(), alpha)).convert(
        "RGBA"
    )
