"""The paper's stand-in for division under encryption: a polynomial for 1 / sqrt(x)."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.polynomial import Polynomial, chebyshev

from evit_jax.shield.schemes import POLYNOMIAL_DEGREE

# Later hashes will be a little longer or shorter than any in the sample.
MARGIN = 1.25


@dataclass(frozen=True)
class InverseRoot:
    """1 / (|p| |q|) for hashes whose squared norms lie between `low` and `high`. Outside, it explodes."""

    low: float
    high: float

    @classmethod
    def fit(cls, hashes: Float[np.ndarray, "n length"]) -> "InverseRoot":
        squares = np.square(hashes, dtype=np.float64).sum(axis=1)
        return cls(float(squares.min() / MARGIN), float(squares.max() * MARGIN))

    @property
    def gain(self) -> float:
        """Hashes times this have products of squared norms that lie evenly about 1, where CKKS is precise."""
        return ((self.low**2 + self.high**2) / 2) ** -0.25

    @property
    def polynomial(self) -> Polynomial:
        """1 / sqrt(1 + t), by least squares on the relative error."""
        t = self._grid()
        return Polynomial.fit(t, (1 + t) ** -0.5, POLYNOMIAL_DEGREE, w=(1 + t) ** 0.5).convert()

    @property
    def worst_error(self) -> float:
        """The largest relative error of a score."""
        t = self._grid()
        return float(np.abs(self.polynomial(t) * (1 + t) ** 0.5 - 1).max())

    def covers(self, hashes: Float[np.ndarray, "n length"]) -> np.ndarray:
        squares = np.square(hashes).sum(axis=1)
        return (self.low <= squares) & (squares <= self.high)

    def cosine(
        self, queries: Float[np.ndarray, "q length"], items: Float[np.ndarray, "n length"]
    ) -> Float[np.ndarray, "q n"]:
        """What the host computes under encryption, in the clear."""
        queries, items = queries * self.gain, items * self.gain
        products = np.outer(np.square(queries).sum(axis=1), np.square(items).sum(axis=1))
        return queries @ items.T * self.polynomial(products - 1)

    def _grid(self) -> np.ndarray:
        return chebyshev.chebpts2(512) * (self.high**2 * self.gain**4 - 1)
