"""CKKS through Microsoft SEAL: arithmetic with exact scales, the three schemes, and the public key."""

import functools
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

# This is TenSEAL's binding that `tenseal.sealapi` re-exports. Going through the package would also load
# NumPy and a second copy of SEAL, which takes the host about as long as a search.
import _sealapi_cpp as seal

from evit_base.errors import EvitError
from evit_jax.shield.files import Reader, open_envelope

Ciphertext: TypeAlias = Any

# Every rotation is composed of these. More keys would be quicker to use and slower to send and load.
ROTATION_STEPS = (16, 4, 1)

HASH_DEPTH = 3
POLYNOMIAL_DEGREE = 8


class Parameters(NamedTuple):
    """The ring's degree, and its primes' sizes: one that stays, one for each multiplication, one for keys."""

    degree: int
    prime_bits: tuple[int, ...]


class Ring:
    """One set of parameters, which SEAL checks for 128-bit security.

    A ciphertext's depth is the number of primes that it has used up. All ciphertexts of one depth have one
    scale, so sums are exact although the primes are only close to a power of two.
    """

    def __init__(self, parameters: Parameters) -> None:
        settings = seal.EncryptionParameters(seal.SCHEME_TYPE.CKKS)
        settings.set_poly_modulus_degree(parameters.degree)
        primes = seal.CoeffModulus.Create(parameters.degree, list(parameters.prime_bits))
        settings.set_coeff_modulus(primes)
        self.context = seal.SEALContext(settings, True, seal.SEC_LEVEL_TYPE.TC128)
        self.encoder, self.evaluator = seal.CKKSEncoder(self.context), seal.Evaluator(self.context)
        self.degree, self.slots = parameters.degree, parameters.degree // 2
        self.primes = [prime.value() for prime in reversed(primes[1:-1])]
        self.last_depth = len(self.primes)
        level = self.context.first_context_data()
        self.levels, self.scales = [level.parms_id()], [2.0 ** parameters.prime_bits[1]]
        for prime in self.primes:
            level = level.next_context_data()
            self.levels.append(level.parms_id())
            self.scales.append(self.scales[-1] ** 2 / prime)

    def depth(self, ciphertext: Ciphertext) -> int:
        return self.levels.index(ciphertext.parms_id())

    def encode(self, values: list[float] | float, depth: int, scale: float | None = None) -> Any:
        plain = seal.Plaintext()
        self.encoder.encode(values, self.levels[depth], scale or self.scales[depth], plain)
        return plain

    def load(self, kind: str, data: bytes) -> Any:
        """Makes the SEAL object of the class named `kind` from what `to_bytes` gave."""
        value = getattr(seal, kind)()
        with _nameless_file() as file:
            file.write(data)
            file.seek(0)
            value.load(self.context, f"/dev/fd/{file.fileno()}")
        return value

    def read(self, reader: Reader, kind: str) -> Any:
        """Loads the next frame. A checksum is no signature, so SEAL may still refuse it."""
        frame = reader.read()
        try:
            return self.load(kind, frame)
        except (ValueError, RuntimeError) as error:
            raise reader.damaged() from error

    def read_ciphertext(self, reader: Reader, depth: int) -> Ciphertext:
        ciphertext = self.read(reader, "Ciphertext")
        form = (ciphertext.size(), ciphertext.parms_id(), ciphertext.is_ntt_form(), ciphertext.scale)
        if form != (2, self.levels[depth], True, self.scales[depth]) or ciphertext.is_transparent():
            raise reader.damaged()
        return ciphertext


class Circuit:
    """Arithmetic on ciphertexts, slot by slot, with evaluation keys alone. It never changes its arguments."""

    def __init__(self, ring: Ring, relin_keys: Any, galois_keys: Any = None) -> None:
        self.ring, self._seal = ring, ring.evaluator
        self._relin_keys, self._galois_keys = relin_keys, galois_keys

    def add(self, first: Ciphertext | None, second: Ciphertext) -> Ciphertext:
        """The sum of two ciphertexts of one depth. None starts a running total."""
        return second if first is None else _result(self._seal.add, first, second)

    def add_number(self, ciphertext: Ciphertext, number: float) -> Ciphertext:
        plain = self.ring.encode(float(number), self.ring.depth(ciphertext))
        return _result(self._seal.add_plain, ciphertext, plain)

    def times_number(self, ciphertext: Ciphertext, number: float, depth: int) -> Ciphertext:
        """The product with a number, at any `depth` beyond the ciphertext's own."""
        ring = self.ring
        product = _result(self._seal.mod_switch_to, ciphertext, ring.levels[depth - 1])
        scale = ring.scales[depth] * ring.primes[depth - 1] / product.scale
        self._seal.multiply_plain_inplace(product, ring.encode(float(number), depth - 1, scale))
        return self.rescale(product)

    def lower(self, ciphertext: Ciphertext, depth: int) -> Ciphertext:
        return ciphertext if self.ring.depth(ciphertext) == depth else self.times_number(ciphertext, 1, depth)

    def multiply(self, first: Ciphertext, second: Ciphertext) -> Ciphertext:
        depth = max(self.ring.depth(first), self.ring.depth(second))
        return self.rescale(self.sum_products([(self.lower(first, depth), self.lower(second, depth))]))

    def sum_products(self, pairs: Iterable[tuple[Ciphertext, Ciphertext]]) -> Ciphertext:
        """A sum of products at one depth, relinearised once. It still needs `rescale`."""
        products = (_result(self._seal.multiply, first, second) for first, second in pairs)
        total = next(products)
        for product in products:
            self._seal.add_inplace(total, product)
        self._seal.relinearize_inplace(total, self._relin_keys)
        return total

    def rescale(self, ciphertext: Ciphertext) -> Ciphertext:
        rescaled = _result(self._seal.rescale_to_next, ciphertext)
        # The two differ by floating-point rounding at most, and SEAL adds only equal scales.
        rescaled.scale = self.ring.scales[self.ring.depth(rescaled)]
        return rescaled

    def squares(self, ciphertext: Ciphertext, exponent: int) -> list[Ciphertext]:
        """x, x^2, x^4 and so on, as far as x^`exponent` needs."""
        powers = [ciphertext]
        while 2 ** len(powers) <= exponent:
            powers.append(self.multiply(powers[-1], powers[-1]))
        return powers

    def term(self, number: float, factors: Sequence[Ciphertext], depth: int) -> Ciphertext:
        """`number` times `factors`, shallowest first, ending at `depth`.

        Each product is made as late as it can be, because deeper ciphertexts are smaller and quicker.
        """
        product = self.times_number(factors[0], number, depth - len(factors) + 1)
        return functools.reduce(self.multiply, factors[1:], product)

    def rotate(self, ciphertext: Ciphertext, slots: int) -> Ciphertext:
        """Moves slot i + `slots` to slot i."""
        for step in ROTATION_STEPS:
            times, slots = divmod(slots, step)
            for _ in range(times):
                ciphertext = _result(self._seal.rotate_vector, ciphertext, step, self._galois_keys)
        return ciphertext

    def fold(self, ciphertext: Ciphertext, stride: int, width: int) -> Ciphertext:
        """Puts in slot i the sum of slots i, i + `stride`, ... below i + `width`. Both are powers of two."""
        while stride < width:
            ciphertext = self.add(ciphertext, self.rotate(ciphertext, stride))
            stride *= 2
        return ciphertext


class Cipher:
    """Encryption and decryption under the secret key."""

    def __init__(self, ring: Ring, secret_key: Any) -> None:
        self.ring = ring
        self._encryptor = seal.Encryptor(ring.context, secret_key)
        self._decryptor = seal.Decryptor(ring.context, secret_key)

    def encrypt(self, values: list[float], depth: int = 0) -> Ciphertext:
        return _result(self._encryptor.encrypt_symmetric, self.ring.encode(values, depth))

    def encrypt_to_bytes(self, values: list[float]) -> bytes:
        """Half the size of `encrypt`'s result, since a seed stands for the random half."""
        return to_bytes(self._encryptor.encrypt_symmetric(self.ring.encode(values, 0)))

    def decrypt(self, ciphertext: Ciphertext) -> list[float]:
        plain = seal.Plaintext()
        self._decryptor.decrypt(ciphertext, plain)
        return self.ring.encoder.decode_double(plain)


def new_keys(ring: Ring) -> tuple[bytes, bytes, bytes]:
    """A secret key, its relinearisation keys and its rotation keys."""
    generator = seal.KeyGenerator(ring.context)
    elements = [pow(3, step, 2 * ring.degree) for step in ROTATION_STEPS]
    return (
        to_bytes(generator.secret_key()),
        to_bytes(generator.create_relin_keys()),
        to_bytes(generator.create_galois_keys(elements)),
    )


def binary_factors(squares: Sequence[Ciphertext], exponent: int) -> list[Ciphertext]:
    """Those of `Circuit.squares` whose product is x^`exponent`."""
    return [square for bit, square in enumerate(squares) if exponent >> bit & 1]


def to_bytes(value: Any) -> bytes:
    with _nameless_file() as file:
        value.save(f"/dev/fd/{file.fileno()}")
        file.seek(0)
        return file.read()


def _result(operation: Any, *arguments: Any) -> Ciphertext:
    result = seal.Ciphertext()
    operation(*arguments, result)
    return result


@contextmanager
def _nameless_file() -> Iterator[IO[bytes]]:
    """The binding saves and loads by path only. On Linux this keeps secret keys off the disk."""
    with (
        open(os.memfd_create("evit"), "w+b") if sys.platform == "linux" else tempfile.TemporaryFile() as file
    ):
        yield file


class Scheme(NamedTuple):
    """`depth` is that of stored ciphertexts, and `answer_parts` how many make up one block's scores.

    Queries are multiplied by `query_gain`, which lifts them clear of the noise that rotations add.
    """

    name: str
    parameters: Parameters
    depth: int
    answer_parts: int
    query_gain: float = 1.0

    @property
    def ring(self) -> Ring:
        return _ring(self.parameters)


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        # Unit vectors, whose dot product is their cosine.
        Scheme("unit", Parameters(8192, (60, 40, 60)), 0, 1, query_gain=256.0),
        # Hashed under encryption. The host returns the dot product and both squared norms.
        Scheme("exact", Parameters(16384, (60, *[40] * 4, 60)), HASH_DEPTH, 3),
        # Hashed under encryption. The host divides by the norms with a polynomial.
        Scheme("paper", Parameters(16384, (50, *[36] * 9, 60)), HASH_DEPTH, 1),
    )
}

_ring = functools.cache(Ring)


class PublicKey(NamedTuple):
    """All that the host holds. It can compute on ciphertexts, and neither make nor open them.

    `polynomial` has the coefficients of 1 / sqrt(1 + t), lowest first, in the `paper` scheme.
    """

    name: str
    fingerprint: str
    scheme: Scheme
    circuit: Circuit
    polynomial: tuple[float, ...]


def read_scheme(reader: Reader) -> Scheme:
    if (name := reader.field("scheme", str)) not in SCHEMES:
        raise EvitError(f"{reader.name} uses the unknown scheme {name!r}: upgrade evit-jax")
    return SCHEMES[name]


def load_public(path: str | Path) -> PublicKey:
    """Reads the file `public` that `generate_keys` wrote."""
    path = Path(path)
    if path.is_dir():
        raise EvitError(f"{path} is a folder: name the public key itself, {path / 'public'}")
    with open_envelope(path, "public") as reader:
        scheme = read_scheme(reader)
        ring = scheme.ring
        circuit = Circuit(ring, ring.read(reader, "RelinKeys"), ring.read(reader, "GaloisKeys"))
        reader.finish()
    polynomial = tuple(reader.field("polynomial", list))
    return PublicKey(str(path), reader.field("key", str), scheme, circuit, polynomial)
