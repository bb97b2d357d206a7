"""The merged picture at the end of a PSD or PSB file, at 1, 8, 16 or 32 bits. Layers are never read."""

import struct
import zlib

import imagecodecs
import numpy as np
from PIL import Image

from evit_jax.jpeg import formats, loading, samples

_BITMAP, _INDEXED = 0, 2
# Duotone is stored as grey, and of a multichannel picture viewers show the first.
_MODES = {_BITMAP: "L", 1: "L", _INDEXED: "L", 3: "RGB", 4: "CMYK", 7: "L", 8: "L", 9: "LAB"}
_TYPES = {1: "u1", 8: "u1", 16: ">u2", 32: ">f4"}
_RAW, _RUNS, _ZIP, _PREDICTED = range(4)
_PROFILE, _ALPHA_IDS, _VERSION = 1039, 1053, 1057


def _split(data: memoryview, length_bytes: int = 4) -> tuple[memoryview, memoryview]:
    """A section that begins with its length, and what follows it."""
    end = length_bytes + int.from_bytes(data[:length_bytes])
    if end > len(data):
        raise ValueError("it is cut short")
    return data[length_bytes:end], data[end:]


def _resources(section: memoryview) -> dict[int, memoryview]:
    found = {}
    while len(section) >= 12:
        key = int.from_bytes(section[4:6])
        found[key], section = _split(section[6 + (section[6] + 2 & ~1) :])
        section = section[len(found[key]) % 2 :]
    return found


def _has_transparency(layers: memoryview, length_bytes: int, resources: dict[int, memoryview]) -> bool:
    """Whether the first spare channel is transparency, and not a saved selection or an ink."""
    if count := int.from_bytes(_split(layers, length_bytes)[0][:2] if layers else b"", signed=True):
        return count < 0
    return not any(resources.get(_ALPHA_IDS, b"")[:4])


def _unpack(data: memoryview, rows: int, all_rows: int, row_bytes: int, version: int) -> memoryview | bytes:
    """The first `rows` of the channels, which lie one after another."""
    compression, data = int.from_bytes(data[:2]), data[2:]
    if compression == _RUNS:
        lengths = np.frombuffer(data, f">u{2 * version}", all_rows)
        runs = data[lengths.nbytes :][: int(lengths[:rows].sum())]
        return memoryview(imagecodecs.packbits_decode(bytes(runs), out=rows * row_bytes))
    if compression in (_ZIP, _PREDICTED):
        return zlib.decompressobj().decompress(data, rows * row_bytes)
    if compression != _RAW:
        raise ValueError("unknown compression")
    return data[: rows * row_bytes]


def read(photo: bytes) -> Image.Image:
    version, channels, height, width, bits, colours = struct.unpack_from(">H6xHIIHH", photo, 4)
    loading.check_pixels(width, height)
    if colours not in _MODES or bits not in _TYPES or not width * height:
        raise ValueError("bad header")
    palette, rest = _split(memoryview(photo)[26:])
    section, rest = _split(rest)
    layers, rest = _split(rest, 4 * version)
    resources, mode = _resources(section), _MODES[colours]
    if resources.get(_VERSION, b"")[4:5] == b"\0":
        raise formats.UnreadKind("Photoshop file that was saved without Maximize Compatibility")
    count = samples.CHANNELS[mode]
    used = min(
        channels, count + (colours in (1, 3, 4, 9) and _has_transparency(layers, 4 * version, resources))
    )
    row_bytes = (width * bits + 7) // 8
    data = _unpack(rest, used * height, channels * height, row_bytes, version)
    if len(data) < used * height * row_bytes:
        raise ValueError("it is cut short")
    rows = np.frombuffer(data, _TYPES[bits]).reshape(used * height, -1)
    if rest[1] == _PREDICTED:
        rows = (imagecodecs.floatpred_decode if bits == 32 else imagecodecs.delta_decode)(rows, axis=-1)
    if bits == 1:
        rows = np.unpackbits(rows, axis=1, count=width)
    values = np.moveaxis(rows.reshape(used, height, width), 0, 2)
    profile = bytes(resources.get(_PROFILE, b""))
    if colours == _INDEXED:
        values, mode = np.frombuffer(palette, np.uint8, 768).reshape(3, 256).T[values[..., 0]], "RGB"
    return samples.picture(values, mode, bits, negative=colours == _BITMAP or mode == "CMYK", profile=profile)
