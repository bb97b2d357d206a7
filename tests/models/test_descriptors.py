import jax
import numpy as np

from evit_jax.models.compact import LEAD, fit_metric, fit_summary, log_covariance, summarise
from evit_jax.models.encoder import in_chunks
from evit_jax.models.fitting import fit_whitening, nearest
from evit_jax.models.histogram import root_histograms


def test_the_histogram_matches_plain_counting():
    lengths = np.random.default_rng(0).integers(0, 12, (3, 384, 128), dtype=np.uint8)
    lengths[0] = 2
    counts = np.stack([(np.minimum(lengths, 9) == length).sum(axis=1) for length in range(10)], axis=1)
    np.testing.assert_allclose(root_histograms(lengths), np.sqrt(counts / 384).reshape(3, -1), atol=1e-6)


def test_the_matrix_logarithm_matches_an_eigendecomposition():
    blocks = np.random.default_rng(0).normal(size=(2, 384, 5)) * [2, 1, 0.7, 0.5, 0.4] + 0.3
    for image, found in zip(blocks, jax.jit(log_covariance)(blocks), strict=True):
        padded = np.hstack([image, np.ones((384, 1))])
        values, axes = np.linalg.eigh(padded.T @ padded / 384)
        exact = (axes * np.log2(values)) @ axes.T
        matrix = np.zeros((6, 6))
        matrix[np.triu_indices(6)] = found
        np.testing.assert_allclose(np.triu(matrix, 1), np.triu(exact, 1), atol=0.03)
        assert np.ptp(np.diag(matrix) * 2**0.5 - np.diag(exact)) < 0.1


def test_the_logarithm_stays_finite_on_blocks_far_from_any_training_set():
    blocks = np.random.default_rng(0).normal(size=(2, 384, 5)) * np.array([1e3, 0])[:, None, None]
    assert np.isfinite(jax.jit(log_covariance)(blocks)).all()


def test_whitening_decorrelates():
    random = np.random.default_rng(0)
    samples = random.normal(size=(5000, 4)) @ random.normal(size=(4, 4)) + 7
    fitted = fit_whitening(samples, 3)
    np.testing.assert_allclose(
        np.cov(((samples - fitted["mean"]) @ fitted["matrix"]).T), np.eye(3), atol=0.02
    )


def test_fitting_returns_the_summaries_that_the_model_computes(features):
    fitted, summaries = fit_summary(features.lengths[:21], 8)
    np.testing.assert_allclose(in_chunks(summarise, fitted, features.lengths[:21]), summaries, atol=1e-3)


def test_nearest_never_returns_the_vector_itself():
    angles = np.array([0.0, 0.1, 0.3, 2.0, 2.1])
    found = nearest(np.stack([np.cos(angles), np.sin(angles)], axis=1), 1)
    assert found.ravel().tolist() == [1, 0, 1, 4, 3]


def test_the_metric_prefers_what_separates_classes_to_what_varies_most():
    random, classes = np.random.default_rng(0), np.arange(400) % 2
    summaries = random.normal(size=(400, 3)) * [1.1, 0.1, 0.1] + np.outer(classes - 0.5, [0, 2, 0])
    projected = summaries @ fit_metric(summaries, np.arange(400), classes, 1, 0.0)
    assert abs(np.corrcoef(projected[:, 0], classes)[0, 1]) > 0.95


def test_only_the_later_columns_ignore_what_views_change():
    random = np.random.default_rng(0)
    photos = random.normal(size=(2000, 100))
    change = random.normal(size=(2000, 100)) * (np.arange(100) < 10)
    places = np.tile(np.arange(2000), 2)

    def moved(weight):
        matrix = fit_metric(np.vstack([photos, photos + change]), places, places % 50, 96, weight)
        return np.square(change @ matrix).sum(axis=0) / np.square(photos @ matrix).sum(axis=0)

    np.testing.assert_allclose(moved(5.0)[:LEAD], moved(0.0)[:LEAD], rtol=1e-3)
    assert moved(5.0)[LEAD:].mean() < moved(0.0)[LEAD:].mean() / 5
