"""Retrieval scores, from where in its ranking each query finds the rows of its own class.

The ranks are exact, and found in bounded memory. A product in float32 and a sort, on the CPU or on
accelerators, put nearly every row in its place. The rows that rounding could have swapped with a relevant one
are then compared again in float64.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple, cast

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from evit_base.errors import EvitError
from evit_base.workers import read_ahead, usable_cores
from evit_jax.evaluation import diffusion
from input_pipeline.tables import text_column

DEPTH = 100
HIT_DEPTHS = (1, 2, 4, 8)
BASIC_SCORES = ("map_at_100_hits", "map_at_100", "precision_at_1", "precision_at_10", "recall_at_100")
Vectors = Float[np.ndarray, "rows dim"]
Rows = Int[np.ndarray, " count"]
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


# Among more rows than this, near-ties abound deep in a ranking, where their order moves no score. They are
# then settled only if they could move a rank by a thousandth of itself, as any among the first 1,000 could.
LARGE, SLACK = 1 << 15, 1e-3
# Fewer pairs of a query and a row are ranked before JAX could start.
PAIRS_FOR_DEVICES = 1 << 28
_PIECE = 1 << 17


class _Screened(NamedTuple):
    """One query's ranking in float32, around each of its relevant rows.

    Attributes:
        levels: Their falling scores, between the same plus and minus the margin of rounding.
        above: How many rows of the gallery score more than each level.
        best: Gives the best rows in order: so many, and any that tie with the last.
    """

    levels: Float[np.ndarray, "3 relevant"]
    above: Int[np.ndarray, "3 relevant"]
    best: Callable[[int], Rows]


class Gallery:
    """Rows to be ranked by cosine.

    Args:
        embeddings: Of the gallery and of the queries. They may have any length.
        held: Marks the rows of the gallery.
        tie_order: Of rows that tie, the one with the lower number here comes first.
    """

    def __init__(self, embeddings: Vectors, held: Bool[np.ndarray, " rows"], tie_order: Rows) -> None:
        self.vectors, self.lengths = _with_lengths(embeddings)
        self.held, self.tie_order, self.size = held, tie_order, int(held.sum())
        count, self.dim = self.vectors.shape
        is_zero = np.isinf(self.lengths)
        # A row of zeros has a cosine of 0 with everything, as if it were this much further away.
        self._further = is_zero.astype(np.float32)
        sample = self._units(np.arange(0, count, count // 512 + 1))
        self._centre = np.median(sample, axis=0)
        is_spread = np.median(np.square(sample - self._centre).sum(axis=1)) > 0.1
        is_tame = np.all(is_zero | (np.abs(np.log10(self.lengths)) < 6))
        self._scale = self._bias = None
        if count > LARGE and is_spread and is_tame and self.vectors.dtype == np.float32:
            # A score is the cosine. Centring would take a second copy, and helps only vectors that are alike.
            self._table, self._centre, self._longest = self.vectors, np.zeros(self.dim), 1.0
            if np.abs(self.lengths - 1).max() > 2**-22:
                self._scale = (1 / self.lengths).astype(np.float32)
        else:
            # A score is half the centred query's squared length, less half its squared distance to the row.
            self._table = self._centred(np.arange(count))
            squares = np.einsum("nd,nd->n", self._table, self._table)
            self._bias, self._longest = -(squares + self._further) / 2, float(squares.max()) ** 0.5

    def ranks(
        self, queries: Rows, classes: Rows, rerank: bool = False, devices: Sequence[Any] | None = None
    ) -> Iterator[Rows]:
        """For each query, the rising places, from 0, of the gallery's other rows of its class.

        Args:
            queries: Rows. One that is in the gallery is left out of its own ranking.
            classes: A number from 0 for each row.
            rerank: By diffusion.
            devices: JAX's devices to rank on. By default a large job takes every local accelerator.
        """
        held = np.flatnonzero(self.held)
        members = held[np.argsort(classes[held], kind="stable")]
        starts = np.searchsorted(classes[members], np.arange(classes.max() + 2))

        def relevant(query: int) -> Rows:
            rows = members[starts[classes[query]] : starts[classes[query] + 1]]
            return rows[rows != query]

        def settled(query: int, screen: Callable[[], _Screened]) -> Rows:
            return self._settled(query, screen(), classes, links)

        links = self._links() if rerank else None
        if devices is None and len(queries) * self.size > PAIRS_FOR_DEVICES:
            import jax

            # XLA sorts far more slowly than NumPy on a CPU.
            devices = [device for device in jax.local_devices() if device.platform != "cpu"]
        # A block's scores take three eighths of the vectors' memory.
        size = max(16, 3 * self.dim // 8)
        blocks = np.split(queries, range(size, len(queries), size))
        screens = (
            self._on_devices(blocks, relevant, int(np.diff(starts).max()), devices)
            if devices
            else self._on_cpu(blocks, relevant)
        )
        with ThreadPoolExecutor(usable_cores()) as pool:
            for block, screened in zip(blocks, screens, strict=True):
                yield from (pool.map if self.size > LARGE else map)(settled, block.tolist(), screened)

    def _units(self, rows: Rows) -> Vectors:
        units = self.vectors[rows].astype(np.float64)
        units *= 1 / self.lengths[rows, None]
        return units

    def _centred(self, rows: Rows) -> Vectors:
        centred = np.empty((len(rows), self.dim), np.float32)
        for piece in _pieces(len(rows), self.dim):
            centred[piece] = self._units(rows[piece]) - self._centre
        return centred

    def _levels(self, scores: Any, query: Any, xp: Any) -> Any:
        """Rounding errs in proportion to the lengths multiplied, and with the root of the terms summed."""
        square = (query * query).sum()
        reach = xp.minimum(square**0.5 + abs(square - 2 * scores) ** 0.5, self._longest)
        margin = (self.dim**0.5 + 4) * 2**-23 * (square**0.5 * reach + reach * reach / 2 + abs(scores))
        return xp.stack([scores + margin, scores, scores - margin - 1e-37])

    def _on_cpu(self, blocks: list[Rows], relevant: Callable[[int], Rows]) -> Iterator[list[Callable]]:
        def screen(row: int, query: np.ndarray, scores: np.ndarray) -> _Screened:
            if self._scale is not None:
                scores *= self._scale
            if self._bias is not None:
                scores += self._bias
            scores[outside] = scores[row] = -np.inf
            levels = self._levels(-np.sort(-scores[relevant(row)]), query, np)
            # What lies below every level need not be sorted.
            needed = max(int(np.count_nonzero(scores > levels.min(initial=np.inf))), diffusion.CANDIDATES)
            rising = (
                np.partition(scores, -needed)[-needed:] if 3 * needed < 2 * len(scores) else scores.copy()
            )
            rising.sort()

            def best(count: int) -> Rows:
                rows = np.flatnonzero(scores >= rising[-count])
                return rows[np.argsort(-scores[rows])]

            return _Screened(levels, len(rising) - np.searchsorted(rising, levels, "right"), best)

        outside = np.flatnonzero(~self.held)
        products = np.empty((len(blocks[0]), len(self._table)), np.float32)
        for block in blocks:
            queries = self._centred(block)
            scores = np.matmul(queries, self._table.T, out=products[: len(block)])
            yield [partial(screen, *each) for each in zip(block.tolist(), queries, scores, strict=True)]

    def _on_devices(
        self, blocks: list[Rows], relevant: Callable[[int], Rows], widest: int, devices: Sequence[Any]
    ) -> Iterator[list[Callable]]:
        """The devices take turns at blocks. Only counts come back, and the best rows if they are needed."""
        import jax
        import jax.numpy as jnp

        @jax.jit
        @partial(jax.vmap, in_axes=(None, 0, 0, 0))
        def screen(arrays: Any, row: Any, query: Any, wanted: Any) -> Any:
            table, scale, bias = arrays
            scores = (jnp.dot(table, query, precision="highest") * scale + bias).at[row].set(-jnp.inf)
            levels = self._levels(-jnp.sort(-scores[wanted]), query, jnp)
            negated, order = jax.lax.sort_key_val(-scores, jnp.arange(len(scores)), is_stable=False)
            return levels, jnp.searchsorted(negated, -levels), order

        def screened(levels: np.ndarray, above: np.ndarray, order: Any, place: int) -> _Screened:
            def best(count: int) -> Rows:
                # Few lengths, because each is compiled.
                return np.array(order[place, : 1 << (2 * count - 1).bit_length()])[:count]

            return _Screened(levels, above, best)

        def run(job: tuple[Rows, Any]) -> list[Callable]:
            rows, arrays = np.resize(job[0], len(blocks[0])), job[1]
            wanted = [relevant(row) for row in rows]
            # Padding names the query itself, which comes last.
            padded = np.repeat(rows[:, None], widest, axis=1)
            padded[np.arange(widest) < np.array([[len(each)] for each in wanted])] = np.concatenate(wanted)
            levels, above, order = screen(arrays, rows, self._centred(rows), padded)
            levels, above = jax.device_get((levels, above))
            return [
                partial(screened, levels[place, :, : len(own)], above[place, :, : len(own)], order, place)
                for place, own in enumerate(wanted[: len(job[0])])
            ]

        scale = np.float32(1) if self._scale is None else self._scale
        bias = np.where(self.held, 0 if self._bias is None else self._bias, -np.inf).astype(np.float32)
        copies = [jax.device_put((self._table, scale, bias), device) for device in devices]
        return read_ahead(run, zip(blocks, cycle(copies)), len(devices), ThreadPoolExecutor(len(devices)))

    def _settled(self, query: int, screened: _Screened, classes: Rows, links: np.ndarray | None) -> Rows:
        levels, above, best = screened
        # Only the rows of other classes matter: relevant rows may swap among themselves.
        fewest, misses, most = above - np.searchsorted(-levels[1], -levels)
        ranks = misses + np.arange(len(misses))
        doubtful = most - fewest > (SLACK * ranks if self.size > LARGE else 0)
        starts, ends = above[0, doubtful], above[2, doubtful]
        # A query that is in the gallery is one of its own candidates.
        candidates = 0 if links is None else min(diffusion.CANDIDATES, self.size) - int(self.held[query])
        if not (depth := max(ends.max(initial=0), candidates)):
            return ranks
        head = best(int(depth))
        edges = np.bincount(starts, minlength=len(head) + 1) - np.bincount(ends, minlength=len(head) + 1)
        unsure = np.flatnonzero(edges.cumsum())
        head[unsure] = self._in_order(query, head[unsure])[0]
        if links is not None:
            head[:candidates] = self._diffused(query, head[:candidates], links)
        found = np.flatnonzero(classes[head] == classes[query])
        rest = np.maximum(ranks[len(found) :], len(head) + np.arange(len(ranks) - len(found)))
        return np.concatenate([found, rest])

    def _in_order(self, query: int, rows: Rows) -> tuple[Rows, Float[np.ndarray, " count"]]:
        """With their squared distances as unit vectors, which keep more digits than cosines near 1 do."""
        own, distances = self._units(np.array([query])), self._further[rows].astype(np.float64)
        for piece in _pieces(len(rows), self.dim):
            gaps = self._units(rows[piece])
            gaps -= own
            distances[piece] += np.einsum("nd,nd->n", gaps, gaps)
        order = np.argsort(distances)
        rows, distances = rows[order], distances[order]
        # Distances that differ only by the order of a sum are ties.
        ties = np.cumsum(np.diff(distances, prepend=0) > 2**-48 * distances)
        return rows[np.lexsort((self.tie_order[rows], ties))], distances

    def _links(self) -> Int[np.ndarray, "rows links"]:
        held = np.flatnonzero(self.held)
        found = diffusion.nearest_links(self._centred(held))
        links = np.full((len(self.held), found.shape[1]), -1, np.int32)
        links[held] = np.where(found < 0, -1, held[found])
        return links

    def _diffused(self, query: int, rows: Rows, links: np.ndarray) -> Rows:
        rows, distances = self._in_order(query, np.append(rows, query) if self.held[query] else rows)
        scores = diffusion.rescored(1 - distances / 2, diffusion.among(rows, links[rows]))
        rows = rows[np.argsort(-scores, kind="stable")]
        return rows[rows != query]


def tied_rows(embeddings: Vectors, classes: np.ndarray) -> Bool[np.ndarray, " rows"]:
    """Marks each row that has the very direction of a row of another class."""
    vectors, lengths = _with_lengths(embeddings)
    weights = np.random.default_rng(0).integers(1, 1 << 63, vectors.shape[1], np.uint64) | np.uint64(1)
    digests = np.empty(len(vectors), np.uint64)
    for piece in _pieces(*vectors.shape):
        bits = (vectors[piece] / lengths[piece, None] + 0.0).view(np.uint64)
        digests[piece] = (bits ^ bits >> np.uint64(32)) @ weights
    _, first, groups = np.unique(digests, return_index=True, return_inverse=True)
    return np.isin(groups, groups[classes != classes[first[groups]]])


def _with_lengths(embeddings: Vectors) -> tuple[Vectors, Float[np.ndarray, " rows"]]:
    """The rows as floats, and their lengths in float64. That of zeros is infinite, so that it divides."""
    vectors = np.asarray(embeddings)
    if vectors.dtype != np.float32:
        vectors = vectors.astype(np.float64)
        # A power of two changes no digit, and keeps the squares within range.
        vectors = np.ldexp(vectors, -np.frexp(np.abs(vectors).max(axis=1, keepdims=True, initial=0))[1])
    lengths = np.sqrt(np.einsum("nd,nd->n", vectors, vectors, dtype=np.float64))
    if not np.isfinite(lengths).all():
        raise EvitError("the embeddings hold NaN or infinity: train the model again at a lower learning rate")
    if not lengths.any():
        raise EvitError("the embeddings are all zero, so they rank nothing: embed the photos again")
    return vectors, np.where(lengths > 0, lengths, np.inf)


def _pieces(rows: int, dim: int) -> Iterator[slice]:
    """Runs of rows that stay in the processor's cache."""
    size = _PIECE // dim + 1
    return (slice(start, start + size) for start in range(0, rows, size))
