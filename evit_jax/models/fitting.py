"""What is fitted to training photos in closed form: principal-component whitening, and nearest neighbours."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# Up to this many photos are all compared with each other.
GROUP = 16384
_CHUNK = 1024
_CELLS_SEARCHED = 16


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
    """Applies what `fit_whitening` found.

    A weak component is a small difference of large numbers, so a TPU must not multiply these in bfloat16.
    """
    return jnp.dot(x - whitening["mean"][None], whitening["matrix"], precision="highest")


def nearest(
    vectors: Float[np.ndarray, "count width"], count: int, queries: np.ndarray | None = None
) -> np.ndarray:
    """For each vector, or those at `queries`, the positions of the `count` others nearest by cosine.

    They are in ascending order. Among more than `GROUP` vectors, a few are missed for a near one.
    """
    vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    queries = np.arange(len(vectors)) if queries is None else queries
    if len(vectors) > GROUP:
        return _in_cells(np.asarray(vectors, np.float32), count, queries)
    found = []
    for own in np.split(queries, range(_CHUNK, len(queries), _CHUNK)):
        distances = -vectors[own] @ vectors.T
        distances[np.arange(len(own)), own] = np.inf
        found.append(np.sort(np.argpartition(distances, count, axis=1)[:, :count], axis=1))
    return np.concatenate(found)


def _in_cells(vectors: np.ndarray, count: int, queries: np.ndarray) -> np.ndarray:
    """Clusters the vectors, from a fixed seed, and looks only in the clusters nearest to each query."""
    import faiss

    cells = int(len(vectors) ** 0.5)
    index: Any = faiss.index_factory(vectors.shape[1], f"IVF{cells},Flat", faiss.METRIC_INNER_PRODUCT)
    index.train(vectors)
    index.add(vectors)
    index.nprobe = _CELLS_SEARCHED
    found = index.search(vectors[queries], count + 1)[1]
    found = np.where(found < 0, queries[:, None], found)
    others = np.argsort(found == queries[:, None], axis=1, kind="stable")[:, :count]
    return np.sort(np.take_along_axis(found, others, axis=1), axis=1)
