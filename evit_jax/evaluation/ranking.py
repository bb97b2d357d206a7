"""Ranks a gallery for each query, a few queries at a time."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from evit_jax.errors import EvitError
from evit_jax.evaluation import diffusion

Vectors = Float[np.ndarray, "rows dim"]


def unit_rows(embeddings: Vectors) -> Vectors:
    """Float32 rows of unit length, however small or large they were. A row of zeros stays."""
    if (vectors := np.asarray(embeddings)).dtype != np.float64:
        vectors = vectors.astype(np.float32, copy=False)
    if not np.isfinite(vectors).all():
        raise EvitError("the embeddings hold NaN or infinity: train the model again at a lower learning rate")
    if not vectors.any():
        raise EvitError("the embeddings are all zero, so they rank nothing: embed the photos again")
    # A power of two changes no digit, and keeps the squares within float32's range.
    vectors = np.ldexp(vectors, -np.frexp(np.abs(vectors).max(axis=1, keepdims=True))[1])
    vectors = vectors.astype(np.float32, copy=False)
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1)


def similarity_blocks(
    gallery: Vectors, queries: Vectors | None, rerank: bool, most: int
) -> Iterator[tuple[slice, Float[np.ndarray, "block rows"]]]:
    """Some queries, and their similarities to the gallery: about `most` in all.

    Without `queries` each row of the gallery is one, and is put last in its own ranking by its place, since
    a duplicate may tie with it.
    """
    links = _links(gallery, most) if rerank else None
    asked, size = gallery if queries is None else queries, max(16, most // len(gallery))
    for start in range(0, len(asked), size):
        block = slice(start, start + size)
        similarities = asked[block] @ gallery.T
        if links is not None:
            for row in similarities:
                _rerank(row, links)
        if queries is None:
            np.fill_diagonal(similarities[:, start:], -np.inf)
        yield block, similarities


def ranked(
    similarities: Float[np.ndarray, "block rows"], marks: Bool[np.ndarray, "block rows"]
) -> np.ndarray:
    """Each row of `marks` in the order of falling similarity. Ties go to the earlier column.

    It sorts whole numbers that hold the similarity, the column and the mark: a stable argsort is far slower.
    """
    bits = (np.float32(0) - similarities).view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64)
    keys <<= 32
    keys |= np.arange(similarities.shape[1]) << 1
    keys |= marks
    keys.sort(axis=1)
    keys &= 1
    return keys.astype(bool)


def _links(gallery: Vectors, most: int) -> Int[np.ndarray, "rows links"]:
    count, parts = min(diffusion.LINKS, len(gallery) - 1), []
    for _, similarities in similarity_blocks(gallery, None, False, most):
        best = np.sort(np.argpartition(-similarities, count, axis=1)[:, :count], axis=1)
        order = np.argsort(-np.take_along_axis(similarities, best, axis=1), axis=1, kind="stable")
        parts.append(np.take_along_axis(best, order, axis=1))
    return np.concatenate(parts)


def _rerank(cosines: Float[np.ndarray, " rows"], links: np.ndarray) -> None:
    count = min(diffusion.CANDIDATES, len(cosines))
    candidates = np.sort(np.argpartition(-cosines, count - 1)[:count])
    scores = diffusion.rescored(cosines[candidates], diffusion.among(candidates, links[candidates]))
    cosines *= diffusion.COSINE_SHARE
    cosines[candidates] = scores
