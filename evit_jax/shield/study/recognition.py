"""How well a matrix of scores tells identities apart. Each row is a probe, and never matches itself."""

import numpy as np
from jaxtyping import Float, Int

Scores = Float[np.ndarray, "n n"]
Identities = Int[np.ndarray, " n"]

CURVE_POINTS = 60


def rank_1(scores: Scores, identities: Identities) -> float:
    """The share of probes whose best match among all other rows has their identity. A tie is a miss."""
    same = identities[:, None] == identities[None, :]
    best_mate = scores.max(axis=1, where=same & ~np.eye(len(same), dtype=bool), initial=-np.inf)
    return float(np.mean(best_mate > scores.max(axis=1, where=~same, initial=-np.inf)))


def error_rates(scores: Scores, identities: Identities) -> dict:
    """The curve of false non-match rate against false match rate, and the rate at which they are equal."""
    mated, others = map(np.sort, _pairs(scores, identities))

    def rates(thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A pair matches when it scores above the threshold."""
        below = (np.searchsorted(side, thresholds, side="right") / len(side) for side in (others, mated))
        return 1 - next(below), next(below)

    allowed = np.geomspace(1, len(others), CURVE_POINTS).astype(int)
    fmr, fnmr = rates(others[np.maximum(len(others) - 1 - allowed, 0)])
    steps = rates(np.concatenate([mated, np.nextafter(mated, -np.inf)]))
    closest = np.argmin(np.abs(steps[0] - steps[1]))
    return {
        "eer": float(steps[0][closest] + steps[1][closest]) / 2,
        "fmr": fmr.tolist(),
        "fnmr": fnmr.tolist(),
    }


def linkability(scores: Scores, identities: Identities) -> float:
    """D_sys (Gomez-Barrero and others, 2018) of scores between templates made under different keys.

    It is 0 when a score says nothing of whether two templates share an identity, and 1 when it settles that.
    The estimate is from histograms, so chance alone gives a few hundredths.
    """
    mated, others = _pairs(scores, identities)
    # Identities that are easy to link show only in the far tail of the others' scores.
    tail = np.quantile(others[:: len(others) // 100_000 + 1], (0.1, 0.3, 0.5, 0.7, 0.9, 0.97, 0.99, 0.997))
    edges = np.union1d(np.quantile(mated, np.arange(1, 10) / 10), tail)
    same, different = (
        np.bincount(np.searchsorted(edges, side), minlength=len(edges) + 1) / len(side)
        for side in (mated, others)
    )
    return float(same @ (np.maximum(same - different, 0) / np.maximum(same + different, 1e-12)))


def _pairs(scores: Scores, identities: Identities) -> tuple[np.ndarray, np.ndarray]:
    same = identities[:, None] == identities[None, :]
    return scores[same & ~np.eye(len(same), dtype=bool)], scores[~same]
