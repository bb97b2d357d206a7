"""The parts of the compact encoder that are fitted in closed form, before the first training step.

The summary describes all of an image's blocks by their histogram and the logarithm of their covariance.
The metric is linear in the summary, and shrinks what varies between like photos. The vote is kernel ridge
regression from the summary to the class.

All three are fitted in float32 or better, and ask for that precision wherever JAX computes them: a TPU would
otherwise multiply in bfloat16.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float, UInt8

from evit_jax.models.encoder import Variables, in_chunks, unit
from evit_jax.models.histogram import BINS, root_histogram
from evit_jax.models.nearest import nearest
from evit_jax.models.whitening import empty_whitening, fit_whitening, whiten
from input_pipeline.records import LENGTHS

AXES = 48
COVARIANCES = (AXES + 1) * (AXES + 2) // 2
DESCRIPTOR = BINS * LENGTHS + COVARIANCES
POWER = 0.35
_KNEE = 3
_OCTAVES = 11

# Views cost some accuracy by kind, so the leading columns, which a short embedding keeps, ignore them.
LEAD = 64
_LEAD_SHARE = 0.3
_NEIGHBOURS = 5
_METRIC_RIDGE = 0.2

_VOTE_AXES = 160
_VOTE_RIDGE = 0.02


def lift(lengths: UInt8[Array, "*blocks 128"]) -> Float[Array, "*blocks 256"]:
    """Splits each length into its part below and its part above a knee: noise below, edges above."""
    return jnp.concatenate([jnp.minimum(lengths, _KNEE), jnp.maximum(lengths, _KNEE)], -1).astype(jnp.float32)


def log_covariance(blocks: Float[Array, "batch blocks axes"]) -> Float[Array, "batch entries"]:
    """The upper triangle of a smooth matrix logarithm of the blocks' second moments.

    For an eigenvalue w in (0, 1], the sum over k of 1 - (1 - w)^(2^k) is log2(w) plus a constant, and
    levels off below 2^-_OCTAVES. So matrix products suffice, which every accelerator runs well.
    """
    # With a constant beside the axes, the moments hold the mean too.
    blocks = jnp.pad(blocks, ((0, 0), (0, 0), (0, 1)), constant_values=1.0)
    size = blocks.shape[-1]
    moments = jnp.einsum("bni,bnj->bij", blocks, blocks) / blocks.shape[1]
    # The Frobenius norm bounds every eigenvalue.
    bound = jnp.maximum(4.0 * size, jnp.sqrt(jnp.sum(moments**2, axis=(1, 2), keepdims=True)))
    total = term = moments / bound
    for _ in range(_OCTAVES):
        term = 2 * term - term @ term
        total += term
    rows, columns = np.triu_indices(size)
    weights = np.where(rows == columns, 0.5**0.5, 1).astype(np.float32)
    return total.reshape(len(total), -1)[:, rows * size + columns] * weights[None]


def _describe(axes: Variables, lengths: UInt8[Array, "batch 384 128"]) -> Float[Array, "batch descriptor"]:
    blocks = whiten(axes, lift(lengths.reshape(-1, LENGTHS))).reshape(-1, lengths.shape[1], AXES)
    with jax.default_matmul_precision("highest"):
        return jnp.concatenate([root_histogram(lengths), log_covariance(blocks)], axis=1)


def summarise(fitted: Variables, lengths: UInt8[Array, "batch 384 128"]) -> Float[Array, "batch components"]:
    """The descriptor's principal components, partly whitened, with a mean variance of one."""
    return whiten(fitted["components"], _describe(fitted["axes"], lengths))


def empty_summary(components: int) -> Variables:
    """Arrays of the shapes that `fit_summary` returns."""
    return {"axes": empty_whitening(2 * LENGTHS, AXES), "components": empty_whitening(DESCRIPTOR, components)}


def fit_summary(lengths: np.ndarray, components: int) -> tuple[Variables, np.ndarray]:
    """Fits both projections to training images, and returns them with those images' summaries."""
    axes = fit_whitening(np.asarray(jax.jit(lift)(lengths[:, ::48])).reshape(-1, 2 * LENGTHS), AXES, POWER)
    descriptors = in_chunks(_describe, axes, lengths)
    mean = descriptors.mean(axis=0)
    descriptors -= mean
    # The histogram and the covariance get the same total variance.
    halves = np.split(descriptors.var(axis=0), [BINS * LENGTHS])
    balance = np.concatenate([np.full_like(half, (half.sum() + 1e-6) ** -0.5) for half in halves])
    descriptors *= balance
    # A randomised range finder: a full eigendecomposition would take longer than a short run.
    probes = np.random.default_rng(0).standard_normal((DESCRIPTOR, components + 128), np.float32)
    basis = np.linalg.qr(descriptors.T @ (descriptors @ probes) + 1e-4 * probes)[0]
    matrix = basis @ fit_whitening(descriptors @ basis, components, POWER)["matrix"]
    fitted = {"axes": axes, "components": {"mean": mean, "matrix": balance[:, None] * matrix}}
    return fitted, descriptors @ matrix


def fit_metric(
    summaries: Float[np.ndarray, "count components"],
    photos: np.ndarray,
    classes: np.ndarray | None,
    width: int,
    view_weight: float,
) -> Float[np.ndarray, "components width"]:
    """Whitens the scatter within classes, or without classes between neighbours, and between views.

    Args:
        summaries: Those of training photos and of views of them.
        photos: For each summary, the position of its photo's; its own position for a photo.
        classes: For each summary, its class.
        width: The columns returned, most telling first.
        view_weight: How much the scatter between a photo and its views counts beside the other.
    """
    # The ridge belongs in the descriptor's own scale, so the summary's whitening is undone first.
    scales = (summaries.var(axis=0) + 1e-6) ** (POWER / (1 - 2 * POWER))
    plain, is_photo = summaries * scales, photos == np.arange(len(photos))
    own = plain[is_photo]
    if classes is None:
        others = nearest(summaries[is_photo, :128], min(_NEIGHBOURS, len(own) - 1))
        scatter = _scatter((own[:, None] - own[others]).reshape(-1, own.shape[1]))
    else:
        _, members, sizes = np.unique(classes[is_photo], return_inverse=True, return_counts=True)
        sums = np.zeros((len(sizes), own.shape[1]), np.float32)
        np.add.at(sums, members, own)
        scatter = _scatter(own - (sums / sizes[:, None])[members])
    # Neighbours alone say little about the largest components, which are damped instead.
    matrix = _project(own, scatter, width, power=0.15 if classes is None else 0.0)
    if view_weight and width > LEAD and not is_photo.all():
        scatter += view_weight * _scatter(plain[~is_photo] - plain[photos[~is_photo]])
        parts = matrix[:, :LEAD], _project(plain, scatter, width - LEAD, power=0.0)
        shares = _LEAD_SHARE, 1 - _LEAD_SHARE
        matrix = np.hstack(
            [
                part * np.sqrt(share / ((own @ part).var(axis=0).sum() + 1e-12))
                for part, share in zip(parts, shares, strict=True)
            ]
        )
    return (scales[:, None] * matrix).astype(np.float32)


def _scatter(differences: np.ndarray) -> np.ndarray:
    """The differences' covariance, scaled to a mean variance of one."""
    return differences.T @ differences / (np.square(differences).sum() / differences.shape[1] + 1e-12)


def _project(samples: np.ndarray, scatter: np.ndarray, width: int, power: float) -> np.ndarray:
    """Whitens `scatter`, then keeps the principal components of `samples`."""
    variances, axes = np.linalg.eigh(scatter)
    # With few photos the scatter is mostly chance, so it is trusted less.
    shrink = axes / np.sqrt(np.maximum(variances, 0) + _METRIC_RIDGE + (len(scatter) / len(samples)) ** 2)
    matrix = shrink @ fit_whitening(samples @ shrink, min(width, len(shrink)), power)["matrix"]
    return np.pad(matrix, ((0, 0), (0, width - matrix.shape[1])))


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
