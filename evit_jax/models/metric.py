"""A linear metric on summaries, fitted in closed form: it shrinks what varies between like photos."""

import numpy as np
from jaxtyping import Float

from evit_jax.models.summary import POWER
from evit_jax.models.whitening import fit_whitening

_NEIGHBOURS = 5
_CHUNK = 1024


def nearest(vectors: Float[np.ndarray, "count width"], count: int) -> np.ndarray:
    """For each vector, the positions of the `count` others nearest by cosine, in ascending order."""
    vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    found = []
    for start in range(0, len(vectors), _CHUNK):
        distances = -vectors[start : start + _CHUNK] @ vectors.T
        np.fill_diagonal(distances[:, start:], np.inf)
        found.append(np.sort(np.argpartition(distances, count, axis=1)[:, :count], axis=1))
    return np.concatenate(found)


def _scatter(differences: np.ndarray) -> np.ndarray:
    """The differences' covariance, scaled to a mean variance of one."""
    return differences.T @ differences / (np.square(differences).sum() / differences.shape[1] + 1e-12)


def fit_metric(
    summaries: Float[np.ndarray, "count components"],
    photos: np.ndarray,
    classes: np.ndarray | None,
    width: int,
    view_weight: float,
    ridge: float = 0.2,
    power: float = 0.15,
) -> Float[np.ndarray, "components width"]:
    """Whitens the scatter within classes, or without classes between neighbours, and between views.

    Args:
        summaries: Those of training photos and of views of them.
        photos: For each summary, the position of its photo's; its own position for a photo.
        classes: For each summary, a class number.
        width: The columns returned, most telling first.
        view_weight: How much the scatter between a photo and its views counts beside the other.
        ridge: Added to the scatter's variances, whose mean is one.
        power: The result's components are divided by their variances to this power.
    """
    # The ridge belongs in the descriptor's own scale, so the summary's whitening is undone first.
    scales = (summaries.var(axis=0) + 1e-6) ** (POWER / (1 - 2 * POWER))
    plain = summaries * scales
    is_photo = photos == np.arange(len(photos))
    own = plain[is_photo]
    if classes is None:
        others = nearest(summaries[is_photo, :128], min(_NEIGHBOURS, len(own) - 1))
        differences = (own[:, None] - own[others]).reshape(-1, own.shape[1])
    else:
        _, members, sizes = np.unique(classes[is_photo], return_inverse=True, return_counts=True)
        sums = np.zeros((len(sizes), own.shape[1]), np.float32)
        np.add.at(sums, members, own)
        differences = own - (sums / sizes[:, None])[members]
    scatter = _scatter(differences) + view_weight * _scatter(plain[~is_photo] - plain[photos[~is_photo]])
    variances, axes = np.linalg.eigh(scatter)
    # With few photos the scatter is mostly chance, so it is trusted less.
    shrink = axes / np.sqrt(np.maximum(variances, 0) + ridge + (own.shape[1] / len(own)) ** 2)
    ordering = fit_whitening(plain @ shrink, min(width, len(shrink)), power)["matrix"]
    matrix = scales[:, None] * (shrink @ ordering)
    return np.pad(matrix, ((0, 0), (0, width - matrix.shape[1]))).astype(np.float32)
