import numpy as np
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import normalize

from evit_jax.models.posterior import cast_votes, fit_vote


def opposite_pairs(seed, count=400):
    """Each of two classes lies at both ends of an axis, so no linear rule tells them apart."""
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=count)
    points = 4 * np.eye(2, 6)[labels] * random.choice([-1, 1], (count, 1)) + random.normal(0, 0.5, (count, 6))
    return points.astype(np.float32), labels


def test_the_vote_is_kernel_ridge_regression_and_learns_a_curved_boundary():
    (points, labels), (fresh, truth) = opposite_pairs(0), opposite_pairs(1)
    fitted = fit_vote(points, np.arange(len(points)), labels, 2)
    votes = np.asarray(cast_votes(fitted, fresh))
    peer = KernelRidge(0.02, kernel="rbf", gamma=0.5)
    peer.fit(normalize(points @ fitted["metric"]).astype(float), np.eye(2)[labels] - 0.5)
    np.testing.assert_allclose(votes, peer.predict(normalize(fresh @ fitted["metric"])), atol=5e-3)
    assert np.mean(votes.argmax(axis=1) == truth) > 0.9


def test_copies_of_one_photo_under_two_labels_split_the_vote():
    points = np.ones((200, 6), np.float32)
    fitted = fit_vote(points, np.arange(200), np.arange(200) % 2, 2)
    np.testing.assert_allclose(cast_votes(fitted, points[:1]), 0, atol=1e-2)
