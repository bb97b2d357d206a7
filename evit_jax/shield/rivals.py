"""The protections that the paper compares with PolyProtect. They are here to be measured, not deployed."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import linear_sum_assignment

from evit_base.errors import EvitError
from evit_jax.shield.vectors import normalise

NEGATIVE_FEATURES = 4096
NEGATIVE_BINS = 3
UNIT_SIZE = 16
MOST_UNITS = 8


def laplace_noise(
    unit: Float[np.ndarray, "n dim"], epsilon: float, sensitivity: str, generator: np.random.Generator
) -> Float[np.ndarray, "n dim"]:
    """Adds noise of scale sensitivity / epsilon to unit vectors.

    The sensitivity `paper` is 2, their largest L2 distance. The mechanism needs their largest L1 distance,
    2 * sqrt(dim), which is `l1`: only that earns the stated epsilon.
    """
    if sensitivity not in ("paper", "l1"):
        raise EvitError(f"there is no sensitivity {sensitivity!r}: choose paper or l1")
    if not 0 < epsilon < np.inf:
        raise EvitError(f"epsilon is {epsilon}: give a positive number")
    distance = 2 * np.sqrt(unit.shape[1]) if sensitivity == "l1" else 2
    return unit + generator.laplace(0, distance / epsilon, unit.shape)


@dataclass(frozen=True)
class NegativeRecognition:
    """Negative face recognition (Terhörst and others): stores, for each feature, a bin that it is not in."""

    expansion: Float[np.ndarray, "dim features"]
    edges: Float[np.ndarray, "edges features"]

    @classmethod
    def fit(cls, sample: Float[np.ndarray, "n dim"], generator: np.random.Generator) -> "NegativeRecognition":
        """Draws the tanh features, and cuts each at its quantiles, which standardises it too."""
        expansion = generator.standard_normal((sample.shape[1], NEGATIVE_FEATURES), np.float32)
        shares = np.arange(1, NEGATIVE_BINS) / NEGATIVE_BINS
        return cls(expansion, np.quantile(np.tanh(sample @ expansion), shares, axis=0))

    def positive(self, vectors: Float[np.ndarray, "n dim"]) -> Int[np.ndarray, "n features"]:
        """The bins of a probe."""
        features = np.tanh(vectors @ self.expansion)
        return np.asarray((features[None] > self.edges[:, None]).sum(axis=0, dtype=np.int8))

    def negative(
        self, vectors: Float[np.ndarray, "n dim"], generator: np.random.Generator
    ) -> Int[np.ndarray, "n features"]:
        """The bins that are stored."""
        bins = self.positive(vectors)
        return (bins + generator.integers(1, NEGATIVE_BINS, bins.shape, np.int8)) % NEGATIVE_BINS


def disagreement(
    probes: Int[np.ndarray, "q features"], stored: Int[np.ndarray, "n features"]
) -> Float[np.ndarray, "q n"]:
    """Negative recognition's score: the share of features in which a probe differs from what is stored."""
    same = sum(
        (probes == b).astype(np.float32) @ (stored == b).astype(np.float32).T for b in range(NEGATIVE_BINS)
    )
    return 1 - np.asarray(same) / probes.shape[1]


def split_units(vectors: Float[np.ndarray, "n dim"]) -> Float[np.ndarray, "n units size"]:
    """Blocks of 16 numbers, but always from 2 to 8 blocks. The last is padded with zeros."""
    count, dim = vectors.shape
    units = int(np.clip(dim // UNIT_SIZE, 2, MOST_UNITS))
    return np.pad(vectors, ((0, 0), (0, -dim % units))).reshape(count, units, -1)


def shuffle_units(
    vectors: Float[np.ndarray, "n dim"], generator: np.random.Generator
) -> Float[np.ndarray, "n units size"]:
    """Minimum information units (Terhörst and others): each template's blocks in an order of its own."""
    units = split_units(vectors)
    return np.take_along_axis(units, generator.random(units.shape[:2]).argsort(axis=1)[..., None], axis=1)


def match_units(templates: Float[np.ndarray, "n units size"]) -> Float[np.ndarray, "n n"]:
    """The cosine of every two templates, once the Hungarian method has paired their blocks."""
    count, units, size = templates.shape
    blocks = normalise(templates.reshape(count, -1)).reshape(-1, size).astype(np.float64)
    scores = np.zeros((count, count))
    for row in range(count):
        later = blocks[row * units :]
        dots = (later @ later[:units].T).reshape(-1, units, units)
        pairing = np.array([linear_sum_assignment(cost)[1] for cost in -dots])
        best = np.take_along_axis(dots, pairing[..., None], axis=2).sum(axis=(1, 2))
        scores[row, row:] = scores[row:, row] = best
    return scores
