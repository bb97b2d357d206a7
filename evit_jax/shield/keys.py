"""The owner's keys, and all that is done with them."""

import dataclasses
import hashlib
import json
import logging
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from jaxtyping import Float

from evit_base.atomic import atomic_file
from evit_base.guard import check_writable
from evit_jax.errors import EvitError
from evit_jax.shield.ckks import (
    HASH_DEPTH,
    SCHEMES,
    Cipher,
    Circuit,
    binary_factors,
    new_keys,
    read_scheme,
    to_bytes,
)
from evit_jax.shield.files import Reader, Writer, open_envelope
from evit_jax.shield.polyprotect import HashSettings, InverseRoot, PolyProtect
from evit_jax.shield.vectors import Vectors, load_vectors, name_rows, normalise

logger = logging.getLogger(__name__)

POLYPROTECT_SCHEMES = {None: "unit", "clear": "unit", "exact": "exact", "paper": "paper"}
NONCE_BYTES = 12
# Below this norm a hash, scaled for encryption, would drown in CKKS's noise.
SMALLEST_HASH = 0.05


def generate_keys(
    folder: str | Path,
    polyprotect: str | None = None,
    settings: HashSettings | PolyProtect | None = None,
    sample: str | Path | Vectors | None = None,
) -> str:
    """Writes `secret` (mode 0600) and `public` in `folder`, never overwriting, and returns their fingerprint.

    `polyprotect` adds that hash: `clear` before encryption, `exact` under it, or `paper` under it with the
    polynomial for the cosine, which is fitted to the embeddings `sample`. `settings` say how to draw its key,
    or are the key.
    """
    folder = Path(folder)
    if polyprotect not in POLYPROTECT_SCHEMES:
        raise EvitError(f"PolyProtect has no variant {polyprotect!r}: choose clear, exact or paper")
    if (polyprotect == "paper") != (sample is not None):
        raise EvitError("--polyprotect paper and --fit EMBEDDINGS, a sample for its polynomial, go together")
    if settings and not polyprotect:
        raise EvitError("these settings are PolyProtect's: add --polyprotect clear, exact or paper")
    check_writable(folder)
    for path in (folder / "secret", folder / "public"):
        if os.path.lexists(path):
            raise EvitError(f"{path} already exists, and keys are never overwritten: choose another folder")
    scheme = SCHEMES[POLYPROTECT_SCHEMES[polyprotect]]
    private: dict[str, Any] = {}
    polynomial: list[float] = []
    if polyprotect:
        settings = settings or HashSettings()
        hashing = settings.draw(secrets.SystemRandom()) if isinstance(settings, HashSettings) else settings
        if scheme.depth and len(hashing.exponents) >= 2**HASH_DEPTH:
            raise EvitError(
                f"under encryption the window is at most {2**HASH_DEPTH - 1}: choose a smaller one"
            )
        private["polyprotect"] = dataclasses.asdict(hashing)
        if sample is not None:
            root = InverseRoot.fit(hashing(load_vectors(sample).unit))
            private["inverse_root"], polynomial = dataclasses.asdict(root), list(root.coefficients)
            errors = 100 * root.mean_error, 100 * root.worst_error
            logger.info(
                "this key's polynomial is off by %.3g%% of a score on average, and %.3g%% at most", *errors
            )

    seed = secrets.token_bytes(32)
    header = {"key": _subkey(seed, b"fingerprint")[:8].hex(), "scheme": scheme.name}
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    secret_key, relin_keys, galois_keys = new_keys(scheme.ring)
    with atomic_file(folder / "public") as public, atomic_file(folder / "secret", mode=0o600) as secret:
        _write(Writer(public, "public", {**header, "polynomial": polynomial}), relin_keys, galois_keys)
        public.flush()
        frames = (seed, secret_key, relin_keys) if scheme.depth else (seed, secret_key)
        _write(Writer(secret, "secret", header | private), *frames)
        # Of two runs at once, only one can claim the name.
        (folder / "secret").touch(0o600, exist_ok=False)
    return header["key"]


class OwnerKeys:
    """The file `secret` of a folder that `generate_keys` wrote."""

    def __init__(self, folder: str | Path) -> None:
        path = Path(folder) / "secret" if Path(folder).is_dir() else Path(folder)
        if not path.exists():
            raise EvitError(f"there is no secret key at {path}: give the folder made by evit shield keygen")
        with open_envelope(path, "secret") as reader:
            self.name, self.fingerprint, self.scheme = (
                str(path),
                reader.field("key", str),
                read_scheme(reader),
            )
            ring, seed = self.scheme.ring, reader.read()
            self.cipher = Cipher(ring, ring.read(reader, "SecretKey"))
            self._circuit = Circuit(ring, ring.read(reader, "RelinKeys") if self.scheme.depth else None)
            reader.finish()
        self._sealer, self._digest_key = ChaCha20Poly1305(_subkey(seed, b"seal")), _subkey(seed, b"digest")
        hashing, root = reader.header.get("polyprotect"), reader.header.get("inverse_root")
        self.polyprotect = PolyProtect(**hashing) if hashing else None
        self.inverse_root = InverseRoot(**root) if root else None

    def length(self, dim: int) -> int:
        """How many numbers stand for an embedding of `dim` dimensions."""
        return self.polyprotect.length(dim) if self.polyprotect else dim

    def inputs(self, vectors: Vectors) -> Sequence[Float[np.ndarray, "n length"]]:
        """What is packed for `encrypt`: the unit vectors, or one array for each place in a hash's window."""
        if not self.polyprotect:
            return [vectors.unit]
        hashes = self.polyprotect(vectors.unit)
        if self.inverse_root and not (covered := self.inverse_root.covers(hashes)).all():
            raise EvitError(
                f"{vectors.name}: {name_rows(vectors.ids, ~covered)} would hash outside the range of this "
                "key's polynomial: make keys with --polyprotect exact, or --fit a larger sample"
            )
        if (faint := np.linalg.norm(hashes, axis=1) * self._gain(self.polyprotect) < SMALLEST_HASH).any():
            raise EvitError(f"{vectors.name}: {name_rows(vectors.ids, faint)} would hash to zero: remove it")
        return self.polyprotect.positions(vectors.unit) if self.scheme.depth else [normalise(hashes)]

    def encrypt(self, packed: Sequence[Float[np.ndarray, " slots"]]) -> bytes:
        """One stored ciphertext, from the same slots of each of `inputs`."""
        if not (self.polyprotect and self.scheme.depth):
            return self.cipher.encrypt_to_bytes(packed[0].tolist())
        circuit, gain, total = self._circuit, self._gain(self.polyprotect), None
        terms = zip(self.polyprotect.coefficients, packed, self.polyprotect.exponents, strict=True)
        for coefficient, slots, exponent in terms:
            # A low power needs fewer primes, so it starts with fewer.
            start = self.cipher.encrypt(slots.tolist(), HASH_DEPTH - exponent.bit_length())
            factors = binary_factors(circuit.squares(start, exponent), exponent)
            total = circuit.add(total, circuit.term(coefficient * gain, factors, HASH_DEPTH))
        return to_bytes(total)

    def stored_numbers(self, inputs: Sequence[np.ndarray]) -> Float[np.ndarray, "n length"]:
        """What `encrypt` would store for `inputs`, computed in the clear."""
        if not (self.polyprotect and self.scheme.depth):
            return inputs[0]
        return self.polyprotect.combine(inputs) * self._gain(self.polyprotect)

    def encrypt_again(self, slots: Float[np.ndarray, " slots"]) -> bytes:
        """One stored ciphertext, from numbers that were decrypted from others."""
        if self.scheme.depth:
            return to_bytes(self.cipher.encrypt(slots.tolist(), self.scheme.depth))
        return self.cipher.encrypt_to_bytes(slots.tolist())

    def digests(self, rows: Iterable[np.ndarray]) -> Iterator[str]:
        """Tells whether a vector is the one enrolled, without decrypting the gallery."""
        for row in rows:
            yield hashlib.blake2b(
                row.astype("<f4").tobytes(), key=self._digest_key, digest_size=8
            ).hexdigest()

    def seal(self, purpose: str, value: Any) -> bytes:
        """Encrypts and authenticates a JSON value, such as ids, which the host carries but cannot read."""
        return self.seal_text(purpose, json.dumps(value))

    def seal_text(self, purpose: str, text: str) -> bytes:
        nonce = secrets.token_bytes(NONCE_BYTES)
        return nonce + self._sealer.encrypt(nonce, text.encode(), purpose.encode())

    def unseal(self, purpose: str, reader: Reader, frames: int = 1) -> Any:
        """Opens what `seal` made, which fills the next `frames`."""
        frame = b"".join(reader.read() for _ in range(frames))
        try:
            return json.loads(
                self._sealer.decrypt(frame[:NONCE_BYTES], frame[NONCE_BYTES:], purpose.encode())
            )
        except (InvalidTag, ValueError) as error:
            raise reader.damaged() from error

    def _gain(self, hashing: PolyProtect) -> float:
        """Brings hashes to a norm near 8, far from noise and overflow. The linear term mostly sets it."""
        if self.inverse_root:
            return self.inverse_root.gain
        linear = abs(hashing.coefficients[hashing.exponents.index(1)])
        return 8 / max(linear, max(map(abs, hashing.coefficients)) / 8)


def load_keys(keys: str | Path | OwnerKeys) -> OwnerKeys:
    return keys if isinstance(keys, OwnerKeys) else OwnerKeys(keys)


def _subkey(seed: bytes, label: bytes) -> bytes:
    return hashlib.blake2b(b"evit shield " + label, key=seed, digest_size=32).digest()


def _write(writer: Writer, *frames: bytes) -> None:
    for frame in frames:
        writer.write(frame)
