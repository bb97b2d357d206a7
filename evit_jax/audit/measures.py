"""Encrypts a seeded sample of photos under every scheme, measures each, and keeps what the attacks need.

The measures are the paper's, of pictures that are uint8 arrays of one shape. An outline is what anyone can
draw from a cipher file's code lengths.
"""

import hashlib
import io
import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from evit_base.errors import EvitError, printable_name
from evit_base.workers import Workers
from evit_jax.audit.recognition import COPIES, FileDescriptors, describe, saved_as_jpeg
from evit_jax.cipher.codec import Record, mcu_order, padme, seal, seal_original, unscramble
from evit_jax.cipher.keys import OwnerKey
from evit_jax.cipher.report import DONE, Outcome, Report, attempt, progress
from evit_jax.cipher.sources import Source
from evit_jax.jpeg.header import LANDSCAPE, PORTRAIT, SCHEMES, read_header, read_scan
from evit_jax.jpeg.rendition import Rendition, decode, render, resize
from evit_jax.jpeg.walker import Scan, read_features
from input_pipeline.records import Features

# A mid-grey picture has no VLIs, so its cipher image equals it.
_MAX_PSNR = 100

_PLAIN_DETAIL, _FLAT_SHARE = np.log1p(1.5), 0.25

#: The first photos are the attacks' targets, and the next ones stand for the attacker's own.
MAX_TARGETS, MAX_OWN = 100, 1000
_CHUNK = 64


def pixels(jpeg: bytes, mode: str) -> np.ndarray:
    """Decodes to `RGB`, or to the `YCbCr` that the file holds."""
    image = Image.open(io.BytesIO(jpeg))
    image.draft(mode, None)
    return np.asarray(image)


def psnr(first: np.ndarray, second: np.ndarray) -> float:
    """Peak signal-to-noise ratio in decibels, over all channels."""
    error = float(np.square(first.astype(np.float32) - second).mean())
    return min(float(10 * np.log10(255**2 / error)), _MAX_PSNR) if error else _MAX_PSNR


def npcr(first: np.ndarray, second: np.ndarray) -> float:
    """Equation 19: the percentage of values that differ."""
    return 100 * np.count_nonzero(first != second) / first.size


def uaci(first: np.ndarray, second: np.ndarray) -> float:
    """Equation 20: the mean difference, as a percentage of 255."""
    return 100 * float(np.abs(first.astype(np.int16) - second).mean()) / 255


def colour_histograms(picture: np.ndarray) -> np.ndarray:
    """The share of pixels at each of 256 values, for each of three channels."""
    return np.reshape(Image.fromarray(picture).histogram(), (3, 256)) / picture[..., 0].size


def histogram_overlap(first: np.ndarray, second: np.ndarray) -> float:
    """The area that two pictures' colour histograms share, from 0 to 1."""
    return float(np.minimum(colour_histograms(first), colour_histograms(second)).sum(axis=1).mean())


def grid_shape(portrait: bool) -> tuple[int, int]:
    """The rows and columns of blocks."""
    width, height = PORTRAIT if portrait else LANDSCAPE
    return height // 8, width // 8


def outline(lengths: UInt8[np.ndarray, "blocks 128"], portrait: bool) -> Float[np.ndarray, "rows columns"]:
    """The sum of each block's AC lengths of luma, in the order given."""
    return lengths[:, 1:64].sum(axis=1, dtype=np.float32).reshape(grid_shape(portrait))


def detail(picture: Image.Image) -> Float[np.ndarray, "rows columns"]:
    """What an outline is compared with: the log of the contrast inside each block of the plain picture."""
    blocks = np.asarray(picture.convert("L"), np.float32).reshape(picture.height // 8, 8, -1, 8)
    return np.log1p(blocks.std(axis=(1, 3)))


def is_flat(details: np.ndarray) -> bool:
    """Whether much of a picture is of one plain colour or another, as in a screenshot or a document."""
    return bool(np.mean(details < _PLAIN_DETAIL) >= _FLAT_SHARE)


def likeness(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation of two maps: 1 for the same shapes, and about 0 for unrelated ones or a flat one."""
    first, second = (values.ravel() - values.mean(dtype=np.float64) for values in (first, second))
    scale = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / scale) if scale > 1e-6 else 0.0


def best_mirror(drawn: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """`drawn`, mirrored whichever way is most like `truth`. A mirrored outline gives away just as much."""
    return max((drawn, drawn[::-1], drawn[:, ::-1], drawn[::-1, ::-1]), key=lambda one: likeness(one, truth))


class Encrypted(NamedTuple):
    """The JPEG part of a cipher file, its features, and the figures measured on it."""

    jpeg: bytes
    lengths: np.ndarray
    huffman: np.ndarray
    figures: dict[str, float]


class Sample(NamedTuple):
    """`picture` is the decoded photo, `schemes` has its keyless files, and `sealed_bytes` is its sealed size.

    `order`, the secret of the shuffle, and `digest`, the original's SHA-256, are kept only to score attacks.
    """

    name: str
    picture: Image.Image
    plain: Rendition
    order: np.ndarray
    schemes: dict[str, Encrypted]
    sealed_bytes: int
    digest: bytes
    flat: bool


def examine(name: str, photo: bytes, key: OwnerKey, quality: int) -> Sample:
    """Encrypts `photo` as `evit encrypt` does, then again with one pixel changed, and with one key bit."""
    picture = decode(photo)
    small = resize(picture)
    plain, record, touched = render(small, quality), Record.of(photo, name), np.array(small)
    touched[len(touched) // 2, touched.shape[1] // 2] ^= 1
    changed = render(Image.fromarray(touched), quality)
    changed_record = record._replace(digest=hashlib.sha256(touched.data).digest())
    near_key = OwnerKey(bytes([key.secret[0] ^ 1]) + key.secret[1:])
    plain_rgb, plain_ycc = (pixels(plain.jpeg(), mode) for mode in ("RGB", "YCbCr"))
    truth = detail(Image.fromarray(plain_rgb))

    # Nothing that is measured depends on the original's seal but for its length, so an empty one stands in.
    schemes, padded = {}, padme(len(photo))
    for scheme in SCHEMES:
        parts = seal(key, plain, record, b"", scheme)
        header, scan = read_scan(jpeg := parts[0])
        rgb = pixels(jpeg, "RGB")
        other_pixel = pixels(seal(key, changed, changed_record, b"", scheme)[0], "RGB")
        other_key = pixels(seal(near_key, plain, record, b"", scheme)[0], "RGB")
        # `decrypt` would refuse this key, so the seals are passed over.
        wrong_key = near_key.image_key(header._replace(fingerprint=near_key.fingerprint))
        garbled = plain._replace(scan=unscramble(scan, wrong_key, scheme)).jpeg()
        lengths, huffman = read_features(jpeg)
        figures = {
            "psnr_db": psnr(plain_ycc, pixels(jpeg, "YCbCr")),
            "npcr_percent": npcr(rgb, other_pixel),
            "uaci_percent": uaci(rgb, other_pixel),
            "histogram_overlap": histogram_overlap(plain_rgb, rgb),
            "key_npcr_percent": npcr(rgb, other_key),
            "key_uaci_percent": uaci(rgb, other_key),
            "wrong_key_psnr_db": psnr(plain_ycc, pixels(garbled, "YCbCr")),
            "original_bytes": len(photo),
            "rendition_bytes": len(plain.jpeg()),
            "cipher_jpeg_bytes": len(jpeg),
            "cipher_file_bytes": sum(map(len, parts)) + padded,
            "outline_likeness": likeness(outline(lengths, plain.portrait), truth),
        }
        schemes[scheme] = Encrypted(jpeg, lengths, huffman, figures)
    order = mcu_order(key.image_key(read_header(schemes["shuffled"].jpeg)))
    sealed = sum(map(len, seal_original(key, record, b""))) + padded
    return Sample(name, picture, plain, order, schemes, sealed, record.digest, is_flat(truth))


def own_features(rendition: Rendition) -> tuple[np.ndarray, np.ndarray]:
    """What an attacker gets by encrypting a picture with its blocks in place: no key changes a length."""
    return Scan.unstuff(rendition.scan).measure()[:2]


def _copy_of(one: Sample, kind: str) -> tuple[np.ndarray, np.ndarray, int]:
    """The features and the size of an attacker's copy."""
    if kind == "same":
        # Whoever has the very file can seal it, and gets the same size under any key.
        return *own_features(one.plain), one.sealed_bytes
    picture = COPIES[kind](one.picture)
    return *own_features(render(picture, one.plain.quality)), len(saved_as_jpeg(picture))


def _compared(pair: tuple[Rendition, Rendition]) -> tuple[float, float]:
    ycc, rgb = ([pixels(one.jpeg(), mode) for one in pair] for mode in ("YCbCr", "RGB"))
    return psnr(*ycc), histogram_overlap(*rgb)


@dataclass
class Collection:
    """Lists have an entry for each photo, in a seeded order; `samples` and `copies` only for the first.

    Attributes:
        figures: By scheme.
        descriptors: By scheme, in chunks.
        copies: The descriptors of an attacker's copies, by scheme and kind of copy, in chunks.
        unrelated: The PSNR and the histogram overlap of pairs of different plain photos.
        sealed_bytes: The size of the photo's sealed file.
        digests: Equal for files of the very same photo.
        copy_bytes: The sizes of the attacker's copies, by kind of copy.
        flat: How many of the photos have large plain areas.
    """

    names: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    figures: dict[str, list[dict[str, float]]] = field(default_factory=lambda: defaultdict(list))
    descriptors: dict[str, list[FileDescriptors]] = field(default_factory=lambda: defaultdict(list))
    copies: dict[tuple[str, str], list[FileDescriptors]] = field(default_factory=lambda: defaultdict(list))
    unrelated: list[tuple[float, float]] = field(default_factory=list)
    sealed_bytes: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    copy_bytes: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    flat: int = 0

    @property
    def targets(self) -> int:
        return min(MAX_TARGETS, (len(self.names) + 1) // 2)

    def add(self, chunk: list[Sample]) -> None:
        self.names += [sample.name for sample in chunk]
        self.sealed_bytes += [sample.sealed_bytes for sample in chunk]
        self.digests += [sample.digest for sample in chunk]
        self.flat += sum(sample.flat for sample in chunk)
        for scheme in SCHEMES:
            encrypted = [sample.schemes[scheme] for sample in chunk]
            self.figures[scheme] += [one.figures for one in encrypted]
            features = Features(
                np.stack([e.lengths for e in encrypted]), np.stack([e.huffman for e in encrypted])
            )
            self.descriptors[scheme].append(describe(features, scheme))
        if kept := chunk[: MAX_TARGETS + MAX_OWN - len(self.samples)]:
            self.samples += kept
            self._add_copies(kept)
            self._add_unrelated(kept)

    def _add_copies(self, samples: list[Sample]) -> None:
        for kind in COPIES:
            copies = Workers().map(partial(_copy_of, kind=kind), samples, len(samples))
            lengths, huffman, sizes = zip(*copies, strict=True)
            self.copy_bytes[kind] += sizes
            features = Features(np.stack(lengths), np.stack(huffman))
            for scheme in SCHEMES:
                self.copies[scheme, kind].append(describe(features, scheme))

    def _add_unrelated(self, samples: list[Sample]) -> None:
        plain = [sample.plain for sample in samples]
        pairs = [pair for pair in itertools.pairwise(plain) if pair[0].portrait == pair[1].portrait]
        self.unrelated += Workers().map(_compared, pairs, len(pairs))


def collect(
    photos: str | Path, source: Source, names: list[str], limit: int, quality: int, seed: int, report: Report
) -> Collection:
    """Examines up to `limit` of the files `names`. The key follows from `seed`: it protects nothing."""
    draws = np.random.default_rng(seed)
    key, shuffled = OwnerKey(draws.bytes(32)), [names[index] for index in draws.permutation(len(names))]

    def work(name: str) -> Outcome:
        read = source.read(name)
        if isinstance(read, Outcome):
            return read
        return Outcome(name, DONE, "audited", examine(name, read.data, key, quality))

    def samples() -> Iterator[Sample]:
        total = min(limit, len(names))
        with closing(Workers().map(lambda name: attempt(work, name), shuffled, total)) as outcomes:
            for outcome in progress(outcomes, total, "audit"):
                report.add(outcome)
                if outcome.state == DONE:
                    yield outcome.value

    collection, wanted = Collection(), itertools.islice(samples(), limit)
    while chunk := list(itertools.islice(wanted, _CHUNK)):
        collection.add(chunk)
    if not collection.names:
        raise EvitError(f"{printable_name(str(photos))} holds no photo that can be read: give plain photos")
    return collection
