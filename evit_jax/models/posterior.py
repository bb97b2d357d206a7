"""Class probabilities as the embedding, for searching among the classes that a model was trained on.

They come from the cosines to ArcFace's centres and from the vote, which is kernel ridge regression from a
photo's summary to its class. A model keeps both in its `classes` collection.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from evit_jax.models.compact import CompactConfig, fit_metric, fit_summary, summarise
from evit_jax.models.encoder import EncoderConfig, Variables, unit

# With more classes, the voters hold too few photos of each.
VOTE_CLASSES = 1024
_VOTE_AXES = 160
_VOTE_RIDGE = 0.02


def posterior_embedding(
    config: EncoderConfig, variables: Variables, encoded: Float[Array, "batch width"], lengths: Array
) -> Float[Array, "batch width"]:
    """The vector that is searched, from the encoder's output for `lengths`."""
    classes = variables["classes"]
    encoded, centres = unit(encoded), unit(classes["centres"])
    scores = jnp.dot(encoded, centres.T, precision="highest")
    if vote := classes.get("vote"):
        if config.summary_width:
            # The compiler merges this summary with the encoder's own.
            summaries = config.summarise(variables["statistics"], lengths)
        else:
            summaries = summarise(vote["summary"], lengths)
        scores += vote["share"] * (cast_votes(vote, summaries) - scores)
    chances = jax.nn.softmax(config.posterior * scores)
    # Two photos' dot product is the chance that they share a class. What an unsure photo's probabilities
    # lack in length is made up by its own vector, which also orders photos within a class.
    doubt = jnp.sqrt(1.5 - jnp.sum(chances**2, axis=1, keepdims=True))
    return chances @ centres + 0.3 * doubt * encoded


def fit_own_summary(lengths: np.ndarray) -> tuple[Variables, np.ndarray]:
    """The summary that the vote keeps for an encoder that has none, and the summaries of `lengths`."""
    return fit_summary(lengths, CompactConfig.summary)


def fit_vote(
    summaries: Float[np.ndarray, "count components"], photos: np.ndarray, labels: np.ndarray, classes: int
) -> Variables:
    """Regresses one-hot labels on a Gaussian kernel, under the metric that shrinks each class.

    `photos` is as for `fit_metric`. Time is cubic in the count, and memory quadratic.
    """
    metric = fit_metric(summaries, photos, labels, min(_VOTE_AXES, summaries.shape[1]), view_weight=0.0)
    voters = np.asarray(unit(summaries @ metric))
    kernel = voters @ voters.T - 1
    np.exp(kernel, out=kernel)
    kernel[np.diag_indices(len(kernel))] += _VOTE_RIDGE
    targets = np.eye(classes, dtype=np.float32)[labels] - np.float32(1 / classes)
    factor = scipy.linalg.cho_factor(kernel.T, overwrite_a=True, check_finite=False)
    return {"metric": metric, "voters": voters, "weights": scipy.linalg.cho_solve(factor, targets)}


def cast_votes(
    fitted: Variables, summaries: Float[Array, "batch components"]
) -> Float[Array, "batch classes"]:
    """Near 1 for an image's class and near 0 for the others, where the voters agree."""
    # The weights are large and cancel, which an accelerator's short products would spoil.
    with jax.default_matmul_precision("highest"):
        return jnp.exp(unit(summaries @ fitted["metric"]) @ fitted["voters"].T - 1) @ fitted["weights"]
