"""One photo, encrypted under every scheme and measured."""

import hashlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from evit_jax.audit import measures
from evit_jax.audit.outlines import detail, is_flat, likeness, outline
from evit_jax.cipher.codec import Record, padme, seal, seal_original
from evit_jax.cipher.keys import OwnerKey
from evit_jax.cipher.scramble import mcu_order, unscramble
from evit_jax.jpeg.header import SCHEMES, read_header, read_scan
from evit_jax.jpeg.rendition import Rendition, decode, render, resize
from evit_jax.jpeg.walker import read_features


class Encrypted(NamedTuple):
    """The JPEG part of a cipher file, its features, and the figures measured on it."""

    jpeg: bytes
    lengths: np.ndarray
    huffman: np.ndarray
    figures: dict[str, float]


class Specimen(NamedTuple):
    """`picture` is the decoded photo, `schemes` has its keyless files, and `sealed_bytes` is its sealed size.

    `order`, the secret of the shuffle, and `digest`, the original's SHA-256, are kept only to score attacks.
    """

    name: str
    picture: Image.Image
    plain: Rendition
    order: np.ndarray
    schemes: dict[str, Encrypted]
    sealed_bytes: int = 0
    digest: bytes = b""
    flat: bool = False


def examine(name: str, photo: bytes, key: OwnerKey, quality: int) -> Specimen:
    """Encrypts `photo` as `evit encrypt` does, then again with one pixel changed, and with one key bit."""
    picture = decode(photo)
    small = resize(picture)
    plain, record, touched = render(small, quality), Record.of(photo, name), np.array(small)
    touched[len(touched) // 2, touched.shape[1] // 2] ^= 1
    changed = render(Image.fromarray(touched), quality)
    changed_record = record._replace(digest=hashlib.sha256(touched.data).digest())
    near_key = OwnerKey(bytes([key.secret[0] ^ 1]) + key.secret[1:])
    plain_rgb, plain_ycc = (measures.pixels(plain.jpeg(), mode) for mode in ("RGB", "YCbCr"))
    truth = detail(Image.fromarray(plain_rgb))

    # Nothing that is measured depends on the original's seal but for its length, so an empty one stands in.
    schemes, padded = {}, padme(len(photo))
    for scheme in SCHEMES:
        parts = seal(key, plain, record, b"", scheme)
        header, scan = read_scan(jpeg := parts[0])
        rgb = measures.pixels(jpeg, "RGB")
        other_pixel = measures.pixels(seal(key, changed, changed_record, b"", scheme)[0], "RGB")
        other_key = measures.pixels(seal(near_key, plain, record, b"", scheme)[0], "RGB")
        # `decrypt` would refuse this key, so the seals are passed over.
        wrong_key = near_key.image_key(header._replace(fingerprint=near_key.fingerprint))
        garbled = plain._replace(scan=unscramble(scan, wrong_key, scheme)).jpeg()
        lengths, huffman = read_features(jpeg)
        figures = {
            "psnr_db": measures.psnr(plain_ycc, measures.pixels(jpeg, "YCbCr")),
            "npcr_percent": measures.npcr(rgb, other_pixel),
            "uaci_percent": measures.uaci(rgb, other_pixel),
            "histogram_overlap": measures.histogram_overlap(plain_rgb, rgb),
            "key_npcr_percent": measures.npcr(rgb, other_key),
            "key_uaci_percent": measures.uaci(rgb, other_key),
            "wrong_key_psnr_db": measures.psnr(plain_ycc, measures.pixels(garbled, "YCbCr")),
            "original_bytes": len(photo),
            "rendition_bytes": len(plain.jpeg()),
            "cipher_jpeg_bytes": len(jpeg),
            "cipher_file_bytes": sum(map(len, parts)) + padded,
            "outline_likeness": likeness(outline(lengths, plain.portrait), truth),
        }
        schemes[scheme] = Encrypted(jpeg, lengths, huffman, figures)
    order = mcu_order(key.image_key(read_header(schemes["shuffled"].jpeg)))
    sealed = sum(map(len, seal_original(key, record, b""))) + padded
    return Specimen(name, picture, plain, order, schemes, sealed, record.digest, is_flat(truth))
