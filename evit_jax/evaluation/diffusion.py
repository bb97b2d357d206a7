"""Re-ranking: a query's likeness spreads along the links between the gallery's nearest neighbours.

Only the links among a query's nearest `CANDIDATES` are followed, so the work does not grow with the
gallery. Weights go by rank and not by cosine, so one setting serves any model. The settings were chosen
on validation classes: see docs/reranking.md.
"""

from collections.abc import Callable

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
_ITERATIONS = 10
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
    solution, residual, direction = np.zeros_like(source), source, source
    size = start = residual @ residual
    for _ in range(_ITERATIONS):
        if size <= 1e-20 * start:
            break
        image = direction - passed_on * graph(direction)
        step = size / (direction @ image)
        solution, residual = solution + step * direction, residual - step * image
        previous, size = size, residual @ residual
        direction = residual + size / previous * direction
    return solution
