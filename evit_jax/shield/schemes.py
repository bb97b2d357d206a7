"""The ways to search under encryption, and the public key file, which names one."""

import functools
from pathlib import Path
from typing import NamedTuple

from evit_jax.errors import EvitError
from evit_jax.shield.ckks import Circuit, Parameters, Ring
from evit_jax.shield.envelope import Reader, open_envelope

HASH_DEPTH = 3
POLYNOMIAL_DEGREE = 8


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
