import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from evit_jax.objectives.arcface import arcface_loss
from evit_jax.objectives.distil import cosine_loss
from evit_jax.objectives.moco import info_nce


def cosine(a, b):
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))


def test_info_nce_matches_a_plain_loop():
    random = np.random.default_rng(0)
    queries, positives, negatives = (random.normal(size=(count, 8)) for count in (5, 5, 7))
    excluded = random.random((5, 7)) < 0.3
    expected = []
    for query, positive, skip in zip(queries, positives, excluded, strict=True):
        near = math.exp(cosine(query, positive) / 0.1)
        far = sum(math.exp(cosine(query, negative) / 0.1) for negative in negatives[~skip])
        expected.append(-math.log(near / (near + far)))
    found = info_nce(*map(jnp.asarray, (queries, positives, negatives)), 0.1, jnp.asarray(excluded))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_cosine_loss_matches_a_plain_loop():
    embeddings, targets = np.random.default_rng(2).normal(size=(2, 5, 8))
    expected = [1 - cosine(*pair) for pair in zip(embeddings, targets, strict=True)]
    np.testing.assert_allclose(
        cosine_loss(jnp.asarray(embeddings), jnp.asarray(targets)), expected, atol=1e-6
    )


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_arcface_matches_a_plain_loop(smoothing):
    random = np.random.default_rng(1)
    embeddings, centres = random.normal(size=(6, 8)), random.normal(size=(4, 8))
    labels = np.array([0, 1, 2, 3, 0, 1])
    embeddings[0] = 0.05 * embeddings[0] - centres[0]
    assert math.acos(cosine(embeddings[0], centres[0])) > math.pi - 0.4
    expected = []
    for embedding, label in zip(embeddings, labels, strict=True):
        logits = [cosine(embedding, centre) for centre in centres]
        widened = math.acos(logits[label]) + 0.4
        logits[label] = math.cos(widened) if widened < math.pi else logits[label] - 0.4 * math.sin(0.4)
        total = math.log(sum(math.exp(32 * logit) for logit in logits))
        surprises = [total - 32 * logit for logit in logits]
        expected.append((1 - smoothing) * surprises[label] + smoothing * np.mean(surprises))
    found = arcface_loss(*map(jnp.asarray, (embeddings, centres, labels)), 32.0, 0.4, smoothing)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("length", [1.0, -1.0, 0.0], ids=["cosine 1", "cosine -1", "zero vector"])
def test_arcface_gradients_are_finite_at_the_extremes(length):
    centres, labels = jnp.eye(3), jnp.arange(3)

    def loss(embeddings, centres):
        return arcface_loss(embeddings, centres, labels, label_smoothing=0.1).sum()

    for gradient in jax.grad(loss, argnums=(0, 1))(length * centres, centres):
        assert np.isfinite(gradient).all()
