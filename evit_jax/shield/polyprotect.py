"""PolyProtect (Hahn and Marcel, 2022), and the paper's polynomial for dividing its hashes under encryption.

It is a keyed polynomial over sliding windows of an embedding. Idiap lists the patents US 11,514,918 and
EP 3719679 for it, so nothing uses it unless asked.
"""

import functools
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.polynomial import Polynomial, chebyshev

from evit_jax.errors import EvitError
from evit_jax.shield.ckks import POLYNOMIAL_DEGREE

MAX_WINDOW = 16
MAX_COEFFICIENT = 10_000

# Later hashes will be a little longer or shorter than any in the sample.
MARGIN = 1.25
QUANTILES = 64
# The regression follows the sample's pairs. Points over the whole range, at this weight, keep its ends tame.
RANGE_WEIGHT = 0.3


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class InverseRoot:
    """1 / (|p| |q|) for hashes whose squared norms lie between `low` and `high`. Outside, it explodes.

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
