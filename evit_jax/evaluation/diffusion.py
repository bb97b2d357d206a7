"""Re-ranking: a query's likeness spreads along the links between the gallery's nearest neighbours.

Only the links among a query's nearest `CANDIDATES` are followed, so a query's work does not grow with the
gallery. Weights go by rank and not by cosine, so one setting serves any model. The settings were chosen
on validation classes: see docs/evaluation.md.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

LINKS = 20
CANDIDATES = 1000
# A link's weight falls to a quarter at this rank, and a link that is not returned keeps `ONE_WAY` of it.
FALL, ONE_WAY = 2.5, 0.1
# The share that is passed on at each hop, in the first spreading and in the second.
PASSED_ON = (0.97, 0.88)
# Photos with many links gather much from anywhere: a score is divided by their weight to this power.
POPULARITY = 0.42
SEEDS = 2
COSINE_SHARE = 0.05
COPY = 1 - 1e-5
# A photo's links are sought in so many clusters of about this size, so their cost is linear in the gallery.
CLUSTERS_SEARCHED, CLUSTER_SIZE = 12, 512
_ITERATIONS = 10
_PAIRS_AT_ONCE = 1 << 21
Graph = Callable[[np.ndarray], np.ndarray]


def rescored(
    cosines: Float[np.ndarray, " candidates"], links: Int[np.ndarray, "candidates links"]
) -> Float[np.ndarray, " candidates"]:
    """New scores, from -1 to 1, for the photos nearest to a query.

    The score of any other photo is `COSINE_SHARE` times its cosine, which is below all of these.

    Args:
        cosines: With the query. A photo at `COPY` or more keeps its cosine, and so comes first.
        links: The places among these of each one's nearest others, best first; -1 for one that is elsewhere.
    """
    graph, weights = _graph(links)
    seeds, nearest = np.zeros(len(cosines)), np.argsort(-cosines, kind="stable")[:SEEDS]
    seeds[nearest] = _falling(len(nearest))
    # The root lets the whole of the query's cluster, and not its centre alone, seed the second spreading.
    cluster = np.sqrt(_spread(graph, seeds, PASSED_ON[0]).clip(0))
    gathered = _spread(graph, cluster, PASSED_ON[1]).clip(0) / weights**POPULARITY
    scores = (0.99 - COSINE_SHARE) * gathered / gathered.max() + COSINE_SHARE * cosines
    return np.where(cosines >= COPY, cosines, scores).clip(-1, 1)


def among(candidates: np.ndarray, links: np.ndarray) -> np.ndarray:
    """The place in `candidates` of each of `links`, or -1. A link of -1 stays."""
    places = np.full(max(candidates.max(), links.max(initial=0)) + 2, -1, np.int32)
    places[candidates] = np.arange(len(candidates))
    return places[links]


def nearest_links(vectors: Float[np.ndarray, "rows dim"]) -> Int[np.ndarray, "rows links"]:
    """Each row's nearest others by distance, best first. In a large gallery, a few are missed."""
    count, bias = min(LINKS, len(vectors) - 1), -np.einsum("nd,nd->n", vectors, vectors) / 2
    links, scores = np.full((len(vectors), count), -1), np.full((len(vectors), count), -np.inf, np.float32)
    for members, seekers in _clusters(vectors):
        own, size = vectors[members], _PAIRS_AT_ONCE // len(members) + 1
        for rows in np.split(seekers, range(size, len(seekers), size)):
            found = np.where(rows[:, None] == members, -np.inf, vectors[rows] @ own.T + bias[members])
            found = np.hstack([scores[rows], found])
            best = np.argpartition(-found, count, axis=1)[:, :count]
            kept = np.take_along_axis(links[rows], np.minimum(best, count - 1), axis=1)
            links[rows] = np.where(best < count, kept, members[np.maximum(best - count, 0)])
            scores[rows] = np.take_along_axis(found, best, axis=1)
    links[np.isinf(scores)] = -1
    return np.take_along_axis(links, np.lexsort((links, -scores)), axis=1)


def _clusters(vectors: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows of each cluster, and the rows that seek their links in it. A small gallery is one."""
    if (count := len(vectors) // CLUSTER_SIZE) <= CLUSTERS_SEARCHED:
        return [(np.arange(len(vectors)),) * 2]
    import faiss

    means: Any = faiss.Kmeans(vectors.shape[1], count, niter=8, seed=0, max_points_per_centroid=64)
    means.train(vectors)
    nearest = means.index.search(vectors, CLUSTERS_SEARCHED)[1]

    def grouped(clusters: np.ndarray) -> list[np.ndarray]:
        rows = np.argsort(clusters, axis=None, kind="stable") // clusters.shape[1]
        return np.split(rows, np.bincount(clusters.ravel(), minlength=count).cumsum()[:-1])

    return [pair for pair in zip(grouped(nearest[:, :1]), grouped(nearest), strict=True) if len(pair[0])]


def _falling(count: int) -> np.ndarray:
    return (1 + np.arange(count) / FALL) ** -2


def _graph(links: np.ndarray) -> tuple[Graph, np.ndarray]:
    """The product with the symmetric, normalised graph, and each photo's whole weight.

    An edge weighs the lesser of its two directions, plus `ONE_WAY` of the greater.
    """
    count, inside = len(links), links >= 0
    source, rank = np.nonzero(inside)
    target, falling = links[inside], np.append(0, _falling(LINKS))
    ranks = np.zeros(count * count, np.uint8)
    ranks[source * count + target] = rank + 1
    # By the ranks of a link and of the one back. An edge with both is shared between them.
    table = np.minimum.outer(falling, falling) + ONE_WAY * np.maximum.outer(falling, falling)
    table[:, 1:] /= 2
    half = table[rank + 1, ranks[target * count + source]]
    lost = ONE_WAY * ~inside @ falling[1 : links.shape[1] + 1]
    weights = np.bincount(source, half, count) + np.bincount(target, half, count) + lost + 1e-9
    scale, starts = weights**-0.5, np.append(0, inside.sum(axis=1).cumsum())
    # Importing it would cost every search that does not re-rank a tenth of its time.
    import scipy.sparse

    forth = scipy.sparse.csr_array((half * scale[source] * scale[target], target, starts), (count, count))
    back = forth.T
    return lambda values: forth @ values + back @ values, weights


def _spread(graph: Graph, source: np.ndarray, passed_on: float) -> np.ndarray:
    """Solves (I - passed_on * graph) x = source nearly, by a few steps of conjugate gradients."""
    from scipy.sparse.linalg import LinearOperator, cg

    system = LinearOperator((len(source),) * 2, lambda x: x - passed_on * graph(x), dtype=source.dtype)
    return cg(system, source, rtol=1e-10, maxiter=_ITERATIONS)[0]
