"""Writes one picture in layouts that Pillow cannot write."""

import io
import itertools
import struct
import zlib

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

TYPES = ("u1", "u2", "u4", "i1", "i2", "i4", "f2", "f4", "f8")
MODELS = ("grey", "negative", "rgb", "grey+alpha", "rgb+alpha", "rgb+premultiplied", "rgb+spare", "cmyk")
LAYOUTS = {
    "plain": {},
    "zip": {"compression": "zlib", "rowsperstrip": 7},
    "tiled": {"tile": (32, 32)},
    "big": {"bigtiff": True, "compression": "lzw"},
}


def drawing(size=(60, 40)):
    """RGB whose channels differ and each span black to white, with no symmetry."""
    across, down = np.meshgrid(np.linspace(0, 1, size[0]), np.linspace(0, 1, size[1]))
    planes = np.dstack([across, down, np.hypot(across - 0.3, down - 0.2)])
    planes -= planes.min((0, 1))
    return np.round(255 * planes / planes.max((0, 1))).astype(np.uint8)


def saved(values, kind, **options):
    image = values if isinstance(values, Image.Image) else Image.fromarray(values)
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def deepen(values, dtype):
    """8-bit samples over the whole range of a type, or from 0 to 1."""
    if np.dtype(dtype).kind == "f":
        return (values / 255).astype(dtype)
    limits = np.iinfo(dtype)
    return (values.astype(np.int64) * ((limits.max - limits.min) // 255) + limits.min).astype(dtype)


def stored_and_shown(model, rgb):
    """The channels of a colour model, and the RGB that a viewer shows for them on white."""
    base, _, extra = model.partition("+")
    colours = rgb[..., 2:] if base in ("grey", "negative") else rgb
    shown, alpha = np.broadcast_to(colours, rgb.shape), rgb[::-1, :, 1:2]
    if extra in ("alpha", "premultiplied"):
        shown = shown * (alpha / 255) + 255 - alpha
    if extra == "premultiplied":
        colours = np.round(colours * (alpha / 255)).astype(np.uint8)
    if base in ("negative", "cmyk"):
        colours = 255 - colours
    if base == "cmyk":
        colours = np.dstack([colours, np.zeros_like(alpha)])
    return np.dstack([colours, alpha]) if extra else colours, shown


def tiff(values, **options):
    if values.ndim == 3:
        options.setdefault("photometric", "rgb")
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def tiffs(rgb, models=MODELS, types=TYPES, layouts=tuple(LAYOUTS)):
    """Each combination's name, file, and what it shows."""
    for model, dtype, layout, order, planar in itertools.product(models, types, layouts, "<>", (False, True)):
        stored, shown = stored_and_shown(model, rgb)
        if planar and stored.shape[2] == 1:
            continue
        base, _, extra = model.partition("+")
        values = deepen(stored, dtype)
        photo = tiff(
            np.moveaxis(values, 2, 0) if planar else values.squeeze(),
            photometric={"grey": "minisblack", "negative": "miniswhite", "cmyk": "separated"}.get(base, base),
            planarconfig=None if stored.shape[2] == 1 else "separate" if planar else "contig",
            extrasamples=[("spare", "premultiplied", "alpha").index(extra)] if extra else None,
            byteorder=order,
            **LAYOUTS[layout],
        )
        yield f"{model} {order}{dtype} {layout}{' planar' * planar}", photo, shown


def photoshop(stored, colours, bits=8, compression=0, version=1, resources=(), layer_count=0, palette=b""):
    """`stored` is 8-bit [height, width, channels]. The layers are only counted."""
    height, width, channels = stored.shape
    planes = np.moveaxis(stored, 2, 0).reshape(-1, width)
    rows = np.packbits(planes, axis=1) if bits == 1 else deepen(planes, {8: "u1", 16: ">u2", 32: ">f4"}[bits])
    data = rows.tobytes()
    if compression == 1:
        runs = [imagecodecs.packbits_encode(row.tobytes()) for row in rows]
        data = b"".join([len(run).to_bytes(2 * version) for run in runs] + runs)
    elif compression == 3 and bits == 32:
        by_byte = np.frombuffer(data, "u1").reshape(-1, width, 4).swapaxes(1, 2).reshape(len(rows), -1)
        data = np.diff(by_byte, prepend=np.uint8(0)).tobytes()
    elif compression == 3:
        data = np.diff(rows, prepend=np.uint8(0)).astype(rows.dtype).tobytes()

    def section(body, length_bytes=4):
        return len(body).to_bytes(length_bytes) + body

    blocks = [
        b"8BIM" + key.to_bytes(2) + b"\2ab\0" + section(body) + bytes(len(body) % 2)
        for key, body in resources
    ]
    layers = section(layer_count.to_bytes(2, signed=True), 4 * version) if layer_count else b""
    return b"".join(
        [
            b"8BPS" + struct.pack(">H6xHIIHH", version, channels, height, width, bits, colours),
            section(palette) + section(b"".join(blocks)) + section(layers, 4 * version),
            compression.to_bytes(2) + (zlib.compress(data) if compression > 1 else data),
        ]
    )


def dng(preview, orientation=1):
    """The sensor's data comes first, as in a raw that Pillow cannot open."""
    tags = [
        (271, "s", 0, "Maker"),
        (272, "s", 0, "Model"),
        (274, "H", 1, orientation),
        (33421, "H", 2, (2, 2)),
        (33422, "B", 4, (0, 1, 1, 2)),
        (50706, "B", 4, (1, 4, 0, 0)),
    ]
    with tifffile.TiffWriter(buffer := io.BytesIO()) as file:
        file.write(np.full((200, 300), 999, "u2"), photometric="cfa", extratags=tags, metadata=None)
        if preview is not None:
            file.write(preview, compression="jpeg", subfiletype=1, rowsperstrip=len(preview), metadata=None)
    return buffer.getvalue()
