"""The two losses, as pure functions that return one value for each example."""

import math

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from evit_jax.models.encoder import unit


def info_nce(
    queries: Float[Array, "batch width"],
    positives: Float[Array, "batch width"],
    negatives: Float[Array, "count width"],
    temperature: float,
    excluded: Bool[Array, "batch count"] | None = None,
) -> Float[Array, " batch"]:
    """MoCo's loss: -log(exp(q.k+ / t) / (exp(q.k+ / t) + sum of exp(q.k- / t))), on cosines.

    `excluded` marks the pairs of query and negative that do not count.
    """
    queries = unit(queries)
    positive = jnp.sum(queries * unit(positives), axis=-1) / temperature
    negative = queries @ unit(negatives).T / temperature
    if excluded is not None:
        negative = jnp.where(excluded, -1e9, negative)
    return jnp.logaddexp(positive, jax.nn.logsumexp(negative, axis=-1)) - positive


def arcface_logits(
    embeddings: Float[Array, "batch width"],
    centres: Float[Array, "classes width"],
    labels: Int[Array, " batch"],
    scale: float,
    margin: float,
) -> Float[Array, "batch classes"]:
    """s * cos(angle + m) for the true class and s * cos(angle) for the others.

    Past an angle of pi - m that would rise again, so there the logit is s * (cos - m * sin(m)).
    """
    cosine = unit(embeddings) @ unit(centres).T
    # The floor keeps the root's gradient finite at cosines of 1 and -1.
    sine = jnp.sqrt(jnp.maximum(1 - cosine**2, 1e-12))
    widened = cosine * math.cos(margin) - sine * math.sin(margin)
    widened = jnp.where(cosine > math.cos(math.pi - margin), widened, cosine - margin * math.sin(margin))
    return scale * jnp.where(jax.nn.one_hot(labels, len(centres), dtype=bool), widened, cosine)


def smoothed_cross_entropy(
    logits: Float[Array, "batch classes"], labels: Int[Array, " batch"], smoothing: float
) -> Float[Array, " batch"]:
    """Cross-entropy with `smoothing` of the target's mass spread over all classes."""
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), smoothing)
    return optax.softmax_cross_entropy(logits, targets)
