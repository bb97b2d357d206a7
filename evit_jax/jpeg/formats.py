"""Recognises picture formats and thumbnail caches, and explains why a picture cannot be decoded."""

import re
import struct
from collections.abc import Iterator
from itertools import islice, product
from typing import NamedTuple

from PIL import UnidentifiedImageError

from evit_jax.jpeg.header import END_OF_IMAGE, is_cipher

# Pillow's others either decode no pixels, run Ghostscript, or take almost any bytes for a picture.
DECODERS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "TIFF", "WEBP", "AVIF", "HEIF", "JPEG2000", "PSD", "QOI")
SIGNATURE_BYTES = 128
START_OF_SCAN, LOSSLESS, JPEG_LS = 0xDA, 0xC3, 0xF7
FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC} | {JPEG_LS}
MAX_SEGMENTS = 20_000
_PROGRESSIVE = (0xC2, 0xCA)

_RAW_SUFFIXES = (
    "3fr arw cr2 cr3 crw dcr dng erf fff iiq k25 kdc mef mos mrw nef nrw orf ori pef raf raw rw2 rwl sr2 srf "
    "srw x3f"
)
_COMMON_SUFFIXES = (
    "jpg jpeg jpe jfif mpo png apng gif bmp pbm pgm ppm pnm tif tiff webp heic heif hif avif jp2 j2k jxl"
)
# Not .hdr, .pam, .pfm or .pcd, which other kinds of file bear too.
_RARE_SUFFIXES = (
    "avifs btf dds dib dpx exr hdp heics icns ico insp j2c jls jpf jps jpx jxr kra ora pcx psb psd qoi sgi "
    "tga wdp xcf"
)
_SUFFIXES = tuple(f".{suffix}" for suffix in f"{_COMMON_SUFFIXES} {_RARE_SUFFIXES} {_RAW_SUFFIXES}".split())
# The first that matches names the kind. Canon's videos have the brand of its raws, so the codec tells.
_SIGNATURES = {
    "JPEG": rb"\s*\xff\xd8\0*\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "GIF": rb"GIF8[79]a",
    "HEIF": rb"....ftyp(?:he[iv][cxms]|mif1|msf1)",
    "AVIF": rb"....ftypavi[fs]",
    "WebP": rb"RIFF....WEBP",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "camera raw": rb"FUJIFILMCCD-RAW|IIR[OS]\x08\0|MMOR\0\0|IIU\0|II\*\0\x10\0\0\0CR|II....HEAPCCDR"
    rb"|\0MRM|FOVb|....ftypcrx .*CanonCR3",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "Photoshop": rb"8BPS\0[\x01\x02]",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\0\0\0\x0cjP  .{12}(?!mjp2)|\xff\x4f\xff\x51",
    "QOI": rb"qoif.{8}[\x03\x04]",
    "ICO": rb"\0\0\x01\0[^\0]\0...[\0\xff][\0\x01]\0[\0\x01\x04\x08\x10\x18\x20]\0",
    "PCX": rb"\x0a[\0\x02-\x05]\x01[\x01\x02\x04\x08]",
    "SGI": rb"\x01\xda[\0\x01][\x01\x02]\0[\x01-\x03]",
    "Sun raster": rb"\x59\xa6\x6a\x95",
    "DDS": rb"DDS \x7c\0\0\0",
    "Radiance HDR": rb"#\?(?:RADIANCE|RGBE)\n",
    "OpenEXR": rb"v/1\x01",
    "JPEG XR": rb"II\xbc[\0\x01]",
    "GIMP": rb"gimp xcf ",
    "ICNS": rb"icns[\0-\x1f]",
    "DPX": rb"(?:SDPX|XPDS)....V\d",
    "PAM": rb"P7\n(?:#.*\n)?(?:WIDTH|HEIGHT) ",
    "PFM": rb"PF\n\d+ \d+\n-?\d",
}
_SIGNATURE = re.compile(b"|".join(b"(%b)" % pattern for pattern in _SIGNATURES.values()), re.DOTALL)
_KINDS = tuple(_SIGNATURES)
_UNREAD_KINDS = ("OpenEXR", "JPEG XR", "GIMP", "ICNS", "DPX", "PAM", "PFM")
_UNREAD_FRAMES = {
    0xCB: "lossless JPEG with arithmetic coding",
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF), "hierarchical JPEG"),
}
# Starts and restarts are passed over. Within a scan FF00 is data, and in JPEG-LS so is FF before a low byte.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_END_OF_SCAN = re.compile(rb"\xff[\x01-\xcf\xd8-\xfe]")

CACHES = "in thumbnail caches"

# Only names that a program gives to what it can make again belong here. A folder called `thumbnails`, a
# recycle bin, a snapshot or Picasa's `.picasaoriginals` may hold someone's only copy.
_CACHE_NAMES = (
    # Synology, QNAP, Western Digital, Buffalo and Netatalk
    r"@eaDir|\.@__thumb|\.wdmc|\.webaxs/thumbnail|\.AppleDouble",
    # freedesktop and Android, Shotwell, Geeqie, and xv and the GIMP
    r"\.thumbnails|\.sh_thumbnails|\.cache/thumbnails|\.cache/shotwell/thumbs|\.cache/geeqie/thumbnails",
    r"\.xvpics",
    # Lightroom, Capture One, Bridge and Apple's Photos
    r"[^/]+\.lrdata|CaptureOne/Cache|\.BridgeCacheT?|[^/]+\.photoslibrary/resources/derivatives",
    # Windows, Canon's ZoomBrowser and Paint Shop Pro
    r"(?:eh)?thumbs(?:_vista)?\.db(?::encryptable)?|thumbcache_\w+\.db|ZbThumbnail\.info|pspbrwse\.jbf",
)
_CACHE = re.compile(rf"/(?:{'|'.join(_CACHE_NAMES)})/", re.IGNORECASE)


class UnreadKind(Exception):
    """A picture that seems intact, but that no decoder reads. The message names its format."""


class Frame(NamedTuple):
    """The start of a JPEG's frame header."""

    marker: int
    bits: int
    height: int
    width: int
    channels: int
    first_sampling: int


def is_named_as_picture(name: str) -> bool:
    """Whether the owner would take a file of this name for a photo."""
    return name.lower().endswith(_SUFFIXES)


def kind_of_picture(start: bytes) -> str | None:
    """The format whose signature is in a file's first SIGNATURE_BYTES."""
    match = _SIGNATURE.match(start, 0, SIGNATURE_BYTES)
    return _KINDS[match.lastindex - 1] if match and match.lastindex else None


def jpeg_segments(photo: bytes) -> Iterator[tuple[int, int, int]]:
    """Each marker of a JPEG after the first, with where its segment starts and claims to end."""
    position, marker, is_ls = 2, 0, False
    while match := (_END_OF_SCAN if marker == START_OF_SCAN and not is_ls else _MARKER).search(
        photo, position
    ):
        marker = match[0][1]
        is_ls |= marker == JPEG_LS
        position = match.end() + int.from_bytes(photo[match.end() : match.end() + 2])
        yield marker, match.start(), position


def jpeg_frame(photo: bytes) -> Frame | None:
    for marker, start, _ in jpeg_segments(photo):
        if marker in FRAMES and start + 12 <= len(photo):
            return Frame(marker, *struct.unpack_from(">BHHBxB", photo, start + 4))
        if marker == START_OF_SCAN:
            break
    return None


def has_every_scan(photo: bytes) -> bool:
    """Whether a JPEG's scan headers promise every channel in full. It says nothing of the scans' data."""
    frame, coefficients = jpeg_frame(photo), set[tuple[int, int]]()
    if frame is None:
        return False
    for marker, start, end in islice(jpeg_segments(photo), MAX_SEGMENTS):
        if marker == END_OF_IMAGE[1] or end > len(photo):
            break
        if marker == START_OF_SCAN and end >= start + 10:
            first, last, bits = photo[end - 3 : end] if frame.marker in _PROGRESSIVE else (0, 63, 0)
            if not bits & 15:
                coefficients.update(product(photo[start + 5 : end - 3 : 2][:4], range(first, last + 1)))
    return len(coefficients) >= 64 * frame.channels


def _unread(photo: bytes, kind: str | None) -> str | None:
    if kind == "JPEG" and (frame := jpeg_frame(photo)):
        return _UNREAD_FRAMES.get(frame.marker) if frame.height else "JPEG with its height after the scan"
    return kind if kind in _UNREAD_KINDS else None


def explain(photo: bytes, error: Exception) -> str:
    """One line on why decoding `photo` raised `error`, and how to get a picture that can be searched."""
    if is_cipher(photo):
        return "a cipher file, not a picture: give the photo, which evit decrypt restores"
    if not photo:
        return "an empty file, not an image: restore it from another copy"
    kind = kind_of_picture(photo)
    if unread := str(error) if isinstance(error, UnreadKind) else _unread(photo, kind):
        return (
            f"no decoder at hand reads this kind of picture ({unread}): save a copy as PNG or ordinary JPEG"
        )
    unidentified = isinstance(error, UnidentifiedImageError)
    if unidentified and kind is None:
        return "not an image that any decoder at hand reads: if a viewer opens it, save a copy as PNG or JPEG"
    cause = "bad header" if unidentified else " ".join(str(error).split())[:100] or type(error).__name__
    return f"a damaged or unsupported picture ({cause}): restore it, or save a copy from a viewer"


def in_cache(path: str) -> bool:
    """Whether a path is a cache or lies in one. It is relative, so a cache that is itself given is read."""
    return _CACHE.search(f"/{path}/") is not None
