"""Retrieval scores. Every row is a query, ranked against the other rows by cosine similarity."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from evit_jax.errors import EvitError

DEPTH = 100
BLOCK_SIMILARITIES = 1 << 22
CURVE_QUERIES = 3000


def retrieval_scores(embeddings: Float[np.ndarray, "rows dim"], labels: ArrayLike) -> dict[str, float]:
    """The mean of each of `query_scores`, with the numbers of `queries` and `classes`."""
    return mean_scores(query_scores(embeddings, labels), labels)


def mean_scores(scores: dict[str, Float[np.ndarray, " rows"]], labels: ArrayLike) -> dict[str, float]:
    """`retrieval_scores` from `query_scores` that are already known."""
    sizes = np.unique(np.asarray(labels), return_counts=True)[1]
    means = {name: float(values.mean()) for name, values in scores.items()}
    return {**means, "queries": int(sizes.sum()), "classes": len(sizes)}


def query_scores(
    embeddings: Float[np.ndarray, "rows dim"], labels: ArrayLike
) -> dict[str, Float[np.ndarray, " rows"]]:
    """Each query's scores. Ties go to the earlier row, and a query alone in its class scores 0.

    Returns:
        map_at_100_hits: The PyTorch baseline's score. Its list of 100 holds the query itself, so the
            precisions at the hits among the best 99 others are summed, and divided by those hits.
        map_at_100: Equation 17 of the paper: the precisions at the hits among the best 100 others,
            divided by the number of other rows with the query's label.
        precision_at_1, precision_at_10: The share of hits among the best 1 or 10, or all if fewer.
        recall_at_100: The share of the other rows with the query's label that are among the best 100.
    """
    vectors, classes = _checked(embeddings, labels)
    relevant = np.bincount(classes)[classes] - 1
    depth = min(DEPTH, len(vectors) - 1)
    blocks = [
        _scores(classes[_best(similarities, depth)] == classes[queries, None], relevant[queries])
        for queries, similarities in _similarity_blocks(vectors, np.arange(len(vectors)))
    ]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def precision_recall_curve(
    embeddings: Float[np.ndarray, "rows dim"], labels: ArrayLike, points: int = 20
) -> tuple[Float[np.ndarray, " points"], Float[np.ndarray, " points"]]:
    """Evenly spaced recalls up to 1, and the mean precision at the rank where each is first reached.

    This sorts whole rankings, so above `CURVE_QUERIES` queries it takes a seeded sample of them.
    """
    vectors, classes = _checked(embeddings, labels)
    answerable = np.flatnonzero(np.bincount(classes)[classes] > 1)
    sample = np.random.default_rng(0).permutation(answerable)[:CURVE_QUERIES]
    levels = np.arange(1, points + 1)
    total = np.zeros(points)
    for queries, similarities in _similarity_blocks(vectors, sample):
        for query, row in zip(queries, similarities, strict=True):
            others = np.argsort(-row, kind="stable")[:-1]
            hit_ranks = np.flatnonzero(classes[others] == classes[query]) + 1
            hits_needed = -(-levels * len(hit_ranks) // points)
            total += hits_needed / hit_ranks[hits_needed - 1]
    return levels / points, total / max(len(sample), 1)


def _checked(
    embeddings: Float[np.ndarray, "rows dim"], labels: ArrayLike
) -> tuple[Float[np.ndarray, "rows dim"], Int[np.ndarray, " rows"]]:
    """Unit vectors, and a class number for each."""
    vectors = np.asarray(embeddings, np.float32)
    classes = np.unique(np.asarray(labels), return_inverse=True)[1]
    if vectors.ndim != 2 or classes.shape != vectors.shape[:1]:
        raise EvitError(f"embeddings of shape {vectors.shape} need one label a row, not {classes.shape}")
    if len(vectors) < 2:
        raise EvitError(f"ranking needs at least 2 labelled images, not {len(vectors)}: give more")
    if not np.isfinite(vectors).all():
        raise EvitError("the embeddings hold NaN or infinity: train the model again at a lower learning rate")
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1), classes


def _similarity_blocks(
    vectors: Float[np.ndarray, "rows dim"], queries: Int[np.ndarray, " queries"]
) -> Iterator[tuple[Int[np.ndarray, " block"], Float[np.ndarray, "block rows"]]]:
    """A few queries at a time. Each is put last in its own ranking by index: a duplicate may tie with it."""
    size = max(16, BLOCK_SIMILARITIES // len(vectors))
    for start in range(0, len(queries), size):
        block = queries[start : start + size]
        similarities = vectors[block] @ vectors.T
        similarities[np.arange(len(block)), block] = -np.inf
        yield block, similarities


def _best(similarities: Float[np.ndarray, "block rows"], depth: int) -> Int[np.ndarray, "block depth"]:
    """The first `depth` columns of a stable descending sort, without sorting the rest."""
    cutoff = np.partition(similarities, -depth, axis=1)[:, -depth]
    chosen = similarities >= cutoff[:, None]
    surplus = np.count_nonzero(chosen, axis=1) - depth
    for query in np.flatnonzero(surplus):
        tied = np.flatnonzero(similarities[query] == cutoff[query])
        chosen[query, tied[-surplus[query] :]] = False
    columns = np.flatnonzero(chosen).reshape(-1, depth) % similarities.shape[1]
    order = np.argsort(-np.take_along_axis(similarities, columns, axis=1), axis=1, kind="stable")
    return np.take_along_axis(columns, order, axis=1)


def _scores(
    hits: Bool[np.ndarray, "block depth"], relevant: Int[np.ndarray, " block"]
) -> dict[str, Float[np.ndarray, " block"]]:
    precisions = hits * hits.cumsum(axis=1) / np.arange(1, hits.shape[1] + 1)[None, :]
    baseline = np.s_[:, : DEPTH - 1]
    return {
        "map_at_100_hits": precisions[baseline].sum(axis=1) / np.maximum(hits[baseline].sum(axis=1), 1),
        "map_at_100": precisions.sum(axis=1) / np.maximum(relevant, 1),
        "precision_at_1": hits[:, :1].mean(axis=1),
        "precision_at_10": hits[:, :10].mean(axis=1),
        "recall_at_100": hits.sum(axis=1) / np.maximum(relevant, 1),
    }
