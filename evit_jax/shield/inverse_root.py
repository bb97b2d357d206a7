"""The paper's stand-in for division under encryption: a polynomial for 1 / sqrt(x)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.polynomial import Polynomial, chebyshev

from evit_jax.shield.schemes import POLYNOMIAL_DEGREE

# Later hashes will be a little longer or shorter than any in the sample.
MARGIN = 1.25
QUANTILES = 64
# The regression follows the sample's pairs. Points over the whole range, at this weight, keep its ends tame.
RANGE_WEIGHT = 0.3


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
