"""Each training photo's nearest others by histogram, which MoCo uses as extra positives."""

import numpy as np

from evit_jax.models.histogram import HistogramConfig, root_histograms
from evit_jax.models.whitening import fit_whitening
from input_pipeline.records import FeatureStore

# Photos are compared within groups of this size, so that the time grows in proportion to their number.
GROUP = 16384
CHUNK = 1024


def histogram_neighbours(store: FeatureStore, rows: np.ndarray, count: int) -> np.ndarray:
    """[len(rows), 1 + count] positions in `rows`: each photo's own, then its nearest."""
    count = min(count, len(rows) // 20)
    found = np.tile(np.arange(len(rows))[:, None], 1 + count)
    if count:
        for group in np.array_split(np.arange(len(rows)), -(-len(rows) // GROUP)):
            found[group, 1:] = group[_nearest(_describe(store, rows[group]), count)]
    return found


def _describe(store: FeatureStore, rows: np.ndarray) -> np.ndarray:
    chunks = store.stream(rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK))
    histograms = np.concatenate([root_histograms(features.lengths) for features in chunks])
    whitening = fit_whitening(histograms, HistogramConfig.width, HistogramConfig.power)
    vectors = (histograms - whitening["mean"]) @ whitening["matrix"]
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _nearest(vectors: np.ndarray, count: int) -> np.ndarray:
    found = []
    for start in range(0, len(vectors), CHUNK):
        distances = -vectors[start : start + CHUNK] @ vectors.T
        np.fill_diagonal(distances[:, start:], np.inf)
        found.append(np.sort(np.argpartition(distances, count, axis=1)[:, :count], axis=1))
    return np.concatenate(found)
