"""The owner's keys, and all that is done with them: CKKS encryption, sealing of ids, and PolyProtect.

PolyProtect (Hahn and Marcel, 2022) is a keyed polynomial over sliding windows of an embedding. Idiap lists
the patents US 11,514,918 and EP 3719679 for it, so nothing uses it unless asked.
"""

import dataclasses
import functools
import hashlib
import json
import logging
import os
import random
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import _sealapi_cpp as seal
import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from jaxtyping import Float
from numpy.polynomial import Polynomial, chebyshev

from evit_base.errors import EvitError
from evit_base.outputs import atomic_file, check_writable
from evit_jax.shield.files import Reader, Writer, open_envelope
from evit_jax.shield.matching import (
    HASH_DEPTH,
    POLYNOMIAL_DEGREE,
    ROTATION_STEPS,
    SCHEMES,
    Ciphertext,
    Circuit,
    Ring,
    binary_factors,
    computed,
    read_scheme,
    to_bytes,
)
from evit_jax.shield.vectors import Vectors, load_vectors, name_rows, normalise

logger = logging.getLogger(__name__)

MAX_WINDOW = 16
MAX_COEFFICIENT = 10_000

# For `InverseRoot`. Later hashes will be a little longer or shorter than any in the sample.
MARGIN = 1.25
QUANTILES = 64
# The regression follows the sample's pairs. Points over the whole range, at this weight, keep its ends tame.
RANGE_WEIGHT = 0.3

POLYPROTECT_SCHEMES = {None: "unit", "clear": "unit", "exact": "exact", "paper": "paper"}
NONCE_BYTES = 12
# Below this norm a hash, scaled for encryption, would drown in CKKS's noise.
SMALLEST_HASH = 0.05


@dataclasses.dataclass(frozen=True)
class HashSettings:
    """The paper's m (`window`), C (`coefficient_range`) and overlap."""

    window: int = 5
    coefficient_range: int = 50
    overlap: int = 4

    def __post_init__(self) -> None:
        if not 2 <= self.window <= MAX_WINDOW:
            raise EvitError(f"PolyProtect's window is {self.window}: choose from 2 to {MAX_WINDOW}")
        if not 0 <= self.overlap < self.window:
            raise EvitError(f"the overlap is {self.overlap}: choose from 0 to {self.window - 1}")
        least = -(-self.window // 2)
        if not least <= self.coefficient_range <= MAX_COEFFICIENT:
            raise EvitError(
                f"the coefficient range is {self.coefficient_range}: choose from {least} to {MAX_COEFFICIENT}"
            )

    def draw(self, source: random.Random) -> "PolyProtect":
        """A key. Pass `secrets.SystemRandom()` for one that is to stay secret."""
        candidates = [*range(-self.coefficient_range, 0), *range(1, self.coefficient_range + 1)]
        exponents = source.sample(range(1, self.window + 1), self.window)
        return PolyProtect(tuple(source.sample(candidates, self.window)), tuple(exponents), self.overlap)


@dataclasses.dataclass(frozen=True)
class PolyProtect:
    """One key. With stride s = m - overlap, p_j = sum over i of c_i * v[j * s + i] ^ e_i."""

    coefficients: tuple[int, ...]
    exponents: tuple[int, ...]
    overlap: int

    @property
    def stride(self) -> int:
        return len(self.exponents) - self.overlap

    def length(self, dim: int) -> int:
        """The number of windows, of which the last is padded with zeros."""
        return max(-(-(dim - len(self.exponents)) // self.stride), 0) + 1

    def positions(self, vectors: Float[np.ndarray, "n dim"]) -> list[Float[np.ndarray, "n length"]]:
        """For each place i in a window, v[j * s + i] of every window j."""
        span = (self.length(vectors.shape[1]) - 1) * self.stride + 1
        padded = np.pad(vectors, ((0, 0), (0, span + len(self.exponents) - 1 - vectors.shape[1])))
        return [padded[:, i : i + span : self.stride] for i in range(len(self.exponents))]

    def combine(self, positions: Sequence[Float[np.ndarray, "n length"]]) -> Float[np.ndarray, "n length"]:
        terms = zip(self.coefficients, positions, self.exponents, strict=True)
        return functools.reduce(np.add, (c * _power(values, e) for c, values, e in terms))

    def __call__(self, vectors: Float[np.ndarray, "n dim"]) -> Float[np.ndarray, "n length"]:
        return self.combine(self.positions(vectors))

    def slopes(self, vectors: Float[np.ndarray, "n dim"]) -> list[Float[np.ndarray, "n length"]]:
        """The hash's derivative by each of `positions`."""
        terms = zip(self.coefficients, self.positions(vectors), self.exponents, strict=True)
        return [c * e * _power(values, e - 1) for c, values, e in terms]


def _power(values: np.ndarray, exponent: int) -> np.ndarray:
    """NumPy's `**` is many times slower on negative numbers."""
    result = np.ones_like(values)
    for _ in range(exponent):
        result *= values
    return result


@dataclasses.dataclass(frozen=True)
class InverseRoot:
    """The paper's polynomial for 1 / (|p| |q|), with which the host divides hashes under encryption.

    It holds for hashes whose squared norms lie between `low` and `high`, and diverges outside that range.
    Hashes are first multiplied by `gain`, which centres |p|^2 |q|^2 = 1 + t on 1, where CKKS is precise.
    `coefficients` are those of a polynomial in t, lowest first. The errors are relative to a score: the mean
    over the sample's pairs, and the worst in the range.
    """

    low: float
    high: float
    gain: float
    coefficients: Sequence[float]
    mean_error: float
    worst_error: float

    @classmethod
    def fit(cls, hashes: Float[np.ndarray, "n length"]) -> "InverseRoot":
        """Least squares on the relative error."""
        squares = np.square(hashes, dtype=np.float64).sum(axis=1)
        low, high = float(squares.min() / MARGIN), float(squares.max() * MARGIN)
        middle = (low**2 + high**2) / 2
        typical = np.quantile(squares, (np.arange(QUANTILES) + 0.5) / QUANTILES)
        pairs = np.outer(typical, typical).ravel() / middle - 1
        t = np.concatenate([pairs, chebyshev.chebpts2(512) * (high**2 / middle - 1)])
        weights = np.where(np.arange(len(t)) < len(pairs), 1, RANGE_WEIGHT) * np.sqrt(1 + t)
        polynomial = Polynomial.fit(t, (1 + t) ** -0.5, POLYNOMIAL_DEGREE, w=weights).convert()
        errors = np.abs(polynomial(t) * np.sqrt(1 + t) - 1)
        mean, worst = float(errors[: len(pairs)].mean()), float(errors.max())
        return cls(low, high, middle**-0.25, np.real(polynomial.coef).tolist(), mean, worst)

    def covers(self, hashes: Float[np.ndarray, "n length"]) -> np.ndarray:
        squares = np.square(hashes).sum(axis=1)
        return (self.low <= squares) & (squares <= self.high)

    def cosine(
        self, queries: Float[np.ndarray, "q length"], items: Float[np.ndarray, "n length"]
    ) -> Float[np.ndarray, "q n"]:
        """What the host computes under encryption, in the clear."""
        queries, items = queries * self.gain, items * self.gain
        products = np.outer(np.square(queries).sum(axis=1), np.square(items).sum(axis=1))
        return queries @ items.T * Polynomial(self.coefficients)(products - 1)


class Cipher:
    """Encryption and decryption under the secret key."""

    def __init__(self, ring: Ring, secret_key: Any) -> None:
        self.ring = ring
        self._encryptor = seal.Encryptor(ring.context, secret_key)
        self._decryptor = seal.Decryptor(ring.context, secret_key)

    def encrypt(self, values: list[float], depth: int = 0) -> Ciphertext:
        return computed(self._encryptor.encrypt_symmetric, self.ring.encode(values, depth))

    def encrypt_to_bytes(self, values: list[float]) -> bytes:
        """Half the size of `encrypt`'s result, since a seed stands for the random half."""
        return to_bytes(self._encryptor.encrypt_symmetric(self.ring.encode(values, 0)))

    def decrypt(self, ciphertext: Ciphertext) -> list[float]:
        plain = seal.Plaintext()
        self._decryptor.decrypt(ciphertext, plain)
        return self.ring.encoder.decode_double(plain)


def _new_keys(ring: Ring) -> tuple[bytes, bytes, bytes]:
    """A secret key, its relinearisation keys and its rotation keys."""
    generator = seal.KeyGenerator(ring.context)
    elements = [pow(3, step, 2 * ring.degree) for step in ROTATION_STEPS]
    return (
        to_bytes(generator.secret_key()),
        to_bytes(generator.create_relin_keys()),
        to_bytes(generator.create_galois_keys(elements)),
    )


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
    secret_key, relin_keys, galois_keys = _new_keys(scheme.ring)
    with atomic_file(folder / "public") as public, atomic_file(folder / "secret", mode=0o600) as secret:
        Writer(public, "public", {**header, "polynomial": polynomial}).write(relin_keys, galois_keys)
        public.flush()
        frames = (seed, secret_key, relin_keys) if scheme.depth else (seed, secret_key)
        Writer(secret, "secret", header | private).write(*frames)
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
            self.name, self.fingerprint = str(path), reader.field("key", str)
            self.scheme = read_scheme(reader)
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
