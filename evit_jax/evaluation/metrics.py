"""Retrieval scores, from where in its ranking each query finds the rows of its own class."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from evit_base.errors import EvitError
from evit_jax.evaluation.ranking import Gallery, Rows, Vectors
from input_pipeline.tables import text_column

DEPTH = 100
HIT_DEPTHS = (1, 2, 4, 8)
BASIC_SCORES = ("map_at_100_hits", "map_at_100", "precision_at_1", "precision_at_10", "recall_at_100")
QueryScores = dict[str, Float[np.ndarray, " queries"]]
_SCORED_AT_ONCE = 64


class Measures(NamedTuple):
    """Each query's `scores`, and the mean `precision` at the rank where each `recall` is first reached."""

    scores: QueryScores
    recall: Float[np.ndarray, " points"]
    precision: Float[np.ndarray, " points"]


def measure(
    embeddings: Vectors,
    labels: ArrayLike,
    queries: Bool[np.ndarray, " rows"] | None = None,
    *,
    rerank: bool = False,
    points: int = 20,
    sample: int | None = None,
    shuffle_ties: bool = False,
    devices: Sequence[Any] | None = None,
) -> Measures:
    """Ranks by cosine. Ties go to the earlier row, and a query with no relevant row scores 0.

    Args:
        queries: Marks the rows that are ranked against the rest, which are the gallery. Without it, every
            row is ranked against the others.
        rerank: By diffusion over the gallery's neighbours, as `evit search --rerank` does.
        points: Of the precision-recall curve.
        sample: Scores only so many of the queries, those of `query_rows`, against the whole gallery.
        shuffle_ties: Breaks ties in a seeded random order, so that the order of the rows decides nothing.
        devices: JAX's devices to rank on. By default a large job takes every local accelerator.

    The scores are:
        map_at_100_hits: The PyTorch baseline's. Its list of 100 holds the query itself, so the precisions
            at the hits among the best 99 others are summed, and divided by those hits.
        map_at_100: Equation 17 of the paper: the precisions at the hits among the best 100 others,
            divided by R, the number of relevant rows.
        map, map_at_r: The same over the whole ranking, and over the best R.
        precision_at_1, precision_at_10: The share of hits among the best 1 or 10, or all if fewer.
        recall_at_100: The share of the relevant rows that are among the best 100.
        hit_at_1, hit_at_2, hit_at_4, hit_at_8: 1 if any of so many is a hit: metric learning's Recall@k.
    """
    shape, classes = np.shape(embeddings), np.unique(_column(labels), return_inverse=True)[1]
    if len(shape) != 2 or classes.shape != shape[:1]:
        raise EvitError(f"embeddings of shape {shape} need one label a row, not {classes.shape}")
    if len(classes) < 2:
        raise EvitError(f"ranking needs at least 2 labelled images, not {len(classes)}: give more")
    if queries is not None and (queries.all() or not queries.any()):
        raise EvitError("ranking needs at least one query row and one gallery row: mark some of each")
    held, rows = np.ones(len(classes), bool) if queries is None else ~queries, np.arange(len(classes))
    gallery = Gallery(embeddings, held, np.random.default_rng(0).permutation(rows) if shuffle_ties else rows)
    ranks = gallery.ranks(query_rows(len(classes), queries, sample), classes, rerank, devices)
    blocks, total, answered = [], np.zeros(points), 0
    while some := list(islice(ranks, _SCORED_AT_ONCE)):
        scores, curves = _scores(some, gallery.size - (queries is None), points)
        blocks.append(scores)
        total, answered = total + curves.sum(axis=0), answered + len(curves)
    scores = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    return Measures(scores, np.arange(1, points + 1) / points, total / max(answered, 1))


def query_rows(count: int, queries: Bool[np.ndarray, " rows"] | None, sample: int | None) -> Rows:
    """Those of `count` rows that `measure` scores: all the queries, or a seeded sample of them."""
    rows = np.arange(count) if queries is None else np.flatnonzero(queries)
    if sample is not None and sample < 1:
        raise EvitError(f"--queries is {sample}: give 1 or more")
    return rows if sample is None else np.sort(np.random.default_rng(0).permutation(rows)[:sample])


def retrieval_scores(embeddings: Vectors, labels: ArrayLike) -> dict[str, float]:
    """The mean of each of `query_scores`, with the numbers of `queries` and `classes`."""
    return mean_scores(query_scores(embeddings, labels), labels)


def mean_scores(scores: QueryScores, labels: ArrayLike) -> dict[str, float]:
    """The same from scores that are already known, and the queries' labels."""
    sizes = np.unique(_column(labels), return_counts=True)[1]
    means = {name: float(values.mean()) for name, values in scores.items()}
    return {**means, "queries": int(sizes.sum()), "classes": len(sizes)}


def query_scores(embeddings: Vectors, labels: ArrayLike) -> QueryScores:
    """The `BASIC_SCORES` of `measure`."""
    scores = measure(embeddings, labels).scores
    return {name: scores[name] for name in BASIC_SCORES}


def _column(labels: ArrayLike) -> np.ndarray:
    """NumPy would pad a list of names to its longest."""
    is_text = isinstance(labels, list | tuple) and all(isinstance(label, str) for label in labels)
    return text_column(cast(list[str], labels)) if is_text else np.asarray(labels)


def _scores(ranks: list[Rows], others: int, points: int) -> tuple[QueryScores, np.ndarray]:
    """Each query's scores, and the curve of each that has a hit, from its hits' ranks among `others`."""
    relevant, rank = np.array([len(each) for each in ranks]), np.concatenate(ranks)
    query = np.repeat(np.arange(len(ranks)), relevant)
    first = relevant.cumsum() - relevant
    precision = (np.arange(len(query)) - first[query] + 1) / (rank + 1)

    def within(depth: int | np.ndarray, values: float | np.ndarray = 1.0) -> np.ndarray:
        return np.bincount(query, (rank < depth) * values, len(ranks)).astype(float)

    divisor = np.maximum(relevant, 1)
    scores = {
        "map_at_100_hits": within(DEPTH - 1, precision) / np.maximum(within(DEPTH - 1), 1),
        "map_at_100": within(DEPTH, precision) / divisor,
        "precision_at_1": within(1),
        "precision_at_10": within(10) / min(10, others),
        "recall_at_100": within(DEPTH) / divisor,
        "map": within(others, precision) / divisor,
        "map_at_r": within(relevant[query], precision) / divisor,
        **{f"hit_at_{depth}": np.minimum(within(depth), 1) for depth in HIT_DEPTHS},
    }
    needed = -(-np.arange(1, points + 1) * relevant[:, None] // points)
    return scores, precision[(first[:, None] + needed - 1)[relevant > 0]]
