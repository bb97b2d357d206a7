"""Principal-component whitening."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def fit_whitening(
    samples: Float[np.ndarray, "count features"], components: int, power: float = 0.5
) -> dict[str, np.ndarray]:
    """Finds the leading components, each divided by its variance to `power`.

    The result is scaled to a mean variance of one. A floor under the variances keeps components that
    a small sample leaves empty from being blown up.
    """
    mean = samples.mean(axis=0, dtype=np.float64)
    centred = samples - mean
    variances, axes = np.linalg.eigh(centred.T @ centred / len(samples))
    variances, axes = np.maximum(variances[::-1][:components], 0), axes[:, ::-1][:, :components]
    # An eigenvector's sign is arbitrary, and every host of a cluster must arrive at the same one.
    axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(components)])
    floor = variances.sum() * max(1e-5, 1 / len(samples) ** 1.5) + 1e-9
    scales = (variances + floor) ** -power
    scales /= np.sqrt(np.mean((variances + floor) * scales**2))
    return {"mean": mean.astype(np.float32), "matrix": (axes * scales).astype(np.float32)}


def empty_whitening(features: int, components: int) -> dict[str, np.ndarray]:
    """Arrays of the shapes that `fit_whitening` returns."""
    return {"mean": np.zeros(features, np.float32), "matrix": np.eye(features, components, dtype=np.float32)}


def whiten(
    whitening: Mapping[str, Array | np.ndarray], x: Float[Array, "batch features"]
) -> Float[Array, "batch components"]:
    """Applies what `fit_whitening` found. Weak components are small differences of large numbers, so even
    a TPU, which multiplies float32 as bfloat16 unless told, does this in full."""
    return jnp.dot(x - whitening["mean"][None], whitening["matrix"], precision="highest")
