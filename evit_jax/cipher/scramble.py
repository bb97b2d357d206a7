"""The paper's cipher on a scan's VLIs, and the shuffle of its MCUs."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20

from evit_jax.cipher.keys import subkey
from evit_jax.jpeg.header import MAX_JPEG_BYTES
from evit_jax.jpeg.walker import Scan, fisher_yates

_STREAMS = ("dc/y", "ac/y", "dc/cb", "ac/cb", "dc/cr", "ac/cr")
# 383 are used, and each is rejected less than once in ten million.
_DRAWS = 512
_ZEROS = memoryview(bytes(2 * MAX_JPEG_BYTES))


def _keystream(image_key: bytes, label: str) -> CipherContext:
    return Cipher(ChaCha20(subkey(image_key, label), bytes(16)), None).encryptor()


def _xor(scan: Scan, image_key: bytes) -> Scan:
    def fill(stream: int, buffer: np.ndarray) -> None:
        _keystream(image_key, _STREAMS[stream]).update_into(_ZEROS[: len(buffer)], buffer.data)

    return scan.xor(fill)


def mcu_order(image_key: bytes) -> np.ndarray:
    """Under `shuffled`, the cipher's MCU `n` is the rendition's MCU `mcu_order(image_key)[n]`."""
    draws = _keystream(image_key, "shuffle").update(_ZEROS[: 4 * _DRAWS])
    return fisher_yates(np.frombuffer(draws, ">u4").astype(np.int64))


def scramble(plain: bytes, image_key: bytes, scheme: str) -> bytes:
    """Encrypts a rendition's entropy-coded bytes."""
    scan = _xor(Scan.unstuff(plain), image_key)
    return (scan.reorder(mcu_order(image_key)) if scheme == "shuffled" else scan).stuff()


def unscramble(cipher: bytes, image_key: bytes, scheme: str) -> bytes:
    """The inverse of `scramble`."""
    scan = Scan.unstuff(cipher)
    if scheme == "shuffled":
        scan = scan.reorder(np.argsort(mcu_order(image_key)))
    return _xor(scan, image_key).stuff()
