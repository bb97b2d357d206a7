"""Finds a vector's nearest others, by cosine or re-ranked, while other threads and processes change them.

`Neighbours` is a copy of the database's vectors in FAISS, and can be thrown away at any time. It compares by
distance and not by inner product: between unit vectors the two give one order, but only a distance keeps
its precision among near-copies. `Graph` holds the links for re-ranking, and `Searcher` keeps both current.
"""

import logging
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import faiss
import numpy as np
from tqdm import tqdm

from evit_base.errors import EvitError
from evit_base.outputs import atomic_file
from evit_jax.evaluation import diffusion
from evit_jax.search.database import Database, Position, Space
from evit_jax.search.protocol import Hit, check_k, unit_query

logger = logging.getLogger(__name__)

EXACT_LIMIT = 50_000
SNAPSHOT = "vectors.faiss"
# Above the 0.95 that is promised, because 1,000 stored vectors only estimate what queries will get.
TARGET_RECALL = 0.975
_PROBE_QUERIES, _NEIGHBOURS, _SAMPLES_A_LIST, _MIN_PROBES = 1000, 10, 48, 8
_MOST_SOUGHT = 100
_READ_AT_ONCE = 8192
# FAISS files a vector by matrix products in float32, which may be this far out in a squared distance.
_FILING_ERROR = 1e-5

# After more additions than this, starting afresh is cheaper than finding whose neighbours they are.
_MOST_ADDITIONS = 256
_LINKED_IN_A_TURN = 64
# So many of a re-ranking's candidates get exact cosines, which a large collection's rounded vectors lack.
_RESCORED = 32


@contextmanager
def _one_thread() -> Iterator[None]:
    """OpenMP's workers spin after a job and starve XLA's, which made a query three times slower.

    The setting belongs to the calling thread, so a rebuild in another still has every core.
    """
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(threads)


def build_inverted(database: Database, dim: int) -> faiss.IndexIVF:
    """Indexes every vector, at a byte a number, probing as many lists as `TARGET_RECALL` takes."""
    count = database.position().size
    lists = max(1, min(2 * int(count**0.5), count // _SAMPLES_A_LIST))
    sample = _sample(database, count, min(count, lists * _SAMPLES_A_LIST + _PROBE_QUERIES))
    held_out = min(_PROBE_QUERIES, len(sample) // 8)
    queries = sample[:held_out].copy()

    index = faiss.IndexIVFScalarQuantizer(
        faiss.IndexFlatL2(dim), dim, lists, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_L2, False
    )
    index.cp.min_points_per_centroid, index.cp.spherical = 1, True
    # Room on both sides of each coordinate's range, for later photos that are unlike the sample.
    index.sq.rangestat_arg = 0.25
    index.train(sample[held_out:])
    del sample

    nearest = faiss.ResultHeap(held_out, _NEIGHBOURS + 1, keep_max=True)
    with tqdm(total=count, desc="arranging", unit="image", disable=None, leave=False) as progress:
        for serials, vectors in database.added_since(Position()):
            homes = index.quantizer.assign(vectors, 1).ravel()
            index.add_core(len(serials), faiss.swig_ptr(vectors), *map(faiss.swig_ptr, (serials, homes)))
            scores, rows = faiss.knn(queries, vectors, _NEIGHBOURS + 1, faiss.METRIC_INNER_PRODUCT)
            nearest.add_result(scores, homes[rows])
            progress.update(len(serials))
    nearest.finalize()
    # Each query's best match is itself, which any setting finds. `nearest.I` has the lists of the others.
    visiting_order = index.quantizer.assign(queries, lists)
    turns = np.take_along_axis(np.argsort(visiting_order, axis=1), nearest.I[:, 1:], axis=1)
    index.nprobe = max(int(np.quantile(turns, TARGET_RECALL, method="higher")) + 1, _MIN_PROBES)
    return index


def _sample(database: Database, count: int, size: int) -> np.ndarray:
    generator = np.random.default_rng(0)
    chosen = generator.permutation(count) < size
    parts, start = [], 0
    for _, vectors in database.added_since(Position()):
        parts.append(vectors[chosen[start : start + len(vectors)]])
        start += len(vectors)
    sample = np.concatenate(parts)
    generator.shuffle(sample)
    return sample


@dataclass
class Neighbours:
    """A FAISS index whose labels are the database's serial numbers. One thread at a time may use it.

    Attributes:
        index: Exact up to `EXACT_LIMIT` vectors, an inverted file beyond.
        position: The moment of the database that it mirrors.
        built_at: The moment at which its lists were chosen.
        saved_at: The moment that its snapshot mirrors, if it has one.
    """

    index: faiss.Index
    position: Position
    built_at: Position
    saved_at: Position | None = None

    @classmethod
    def of(cls, database: Database) -> Self:
        """From the snapshot if that is sound and still suits the collection, and otherwise built anew."""
        neighbours = cls.load(database)
        if neighbours and not neighbours.outgrown(database.position()):
            return neighbours
        del neighbours
        return cls.build(database)

    @classmethod
    def build(cls, database: Database) -> Self:
        dim, position = database.setting("dim"), database.position()
        if position.size > EXACT_LIMIT:
            return cls(build_inverted(database, dim), position, position)
        neighbours = cls(faiss.IndexIDMap(faiss.IndexFlatL2(dim)), Position(), position)
        neighbours.catch_up(database)
        return neighbours

    @classmethod
    def load(cls, database: Database) -> Self | None:
        """The snapshot beside the database, or None unless it is the very one that the database records."""
        record, path = database.setting("snapshot"), database.path.with_name(SNAPSHOT)
        if not record or record.get("metric") != "l2" or not path.is_file():
            return None
        with path.open("rb") as file:
            checksum = 0
            while chunk := file.read(1 << 20):
                checksum = zlib.crc32(chunk, checksum)
            if checksum != record["crc32"]:
                return None
            file.seek(0)
            index = faiss.read_index(faiss.PyCallbackIOReader(file.read))  # type: ignore[attr-defined]
        position = Position(*record["position"])
        return cls(index, position, Position(*record["built_at"]), position)

    def save(self, folder: Path) -> dict[str, object]:
        """Writes the snapshot, and returns what the database must record for `load` to accept it."""
        # Even if the disk is full, so that a server does not try again and again.
        self.saved_at = self.position
        checksum = 0
        with atomic_file(folder / SNAPSHOT, durable=False) as file:
            failures: list[OSError] = []

            def write(chunk: bytes) -> int:
                nonlocal checksum
                checksum = zlib.crc32(chunk, checksum)
                # An exception cannot cross FAISS's C++ frames with its errno.
                try:
                    file.write(b"" if failures else chunk)
                except OSError as error:
                    failures.append(error)
                return len(chunk)

            faiss.write_index(self.index, faiss.PyCallbackIOWriter(write))  # type: ignore[attr-defined]
            if failures:
                raise failures[0]
        return {"metric": "l2", "crc32": checksum, "position": self.position, "built_at": self.built_at}

    @property
    def exact(self) -> bool:
        return not isinstance(self.index, faiss.IndexIVF)

    @property
    def worth_saving(self) -> bool:
        """Whether a new snapshot would spare the next process much work."""
        if self.exact or self.saved_at is None:
            return not self.exact
        return sum(self.position) - sum(self.saved_at) > self.position.size // 20

    def outgrown(self, now: Position) -> bool:
        """Whether the collection has changed so much that choosing the lists again would pay."""
        if now.size <= EXACT_LIMIT:
            return not self.exact and now.size <= EXACT_LIMIT // 2
        additions = now.added - self.built_at.added
        return self.exact or additions > self.built_at.size or now.size < self.built_at.size // 4

    @_one_thread()
    def catch_up(self, database: Database) -> None:
        """Applies what any process has added, replaced or deleted since `position`."""
        now = database.position()
        if now == self.position:
            return
        if len(removed := database.removed_since(self.position)):
            self.index.remove_ids(faiss.IDSelectorBatch(removed))
        for serials, vectors in database.added_since(self.position):
            self.index.add_with_ids(vectors, serials)
            # If the next chunk cannot be read, another try must not add this one again.
            self.position = Position(int(serials[-1]), now.removed)
        self.position = now

    @cached_property
    def _rounding(self) -> tuple[np.ndarray | float, np.ndarray | float, float]:
        """The least and greatest value that each coordinate can hold, and how far rounding moves a vector."""
        if not isinstance(self.index, faiss.IndexIVFScalarQuantizer):
            return -np.inf, np.inf, 0
        least, span = faiss.vector_to_array(self.index.sq.trained).reshape(2, -1)
        return least, least + span, float(np.linalg.norm(span / 255 / 2))

    @_one_thread()
    def nearest(
        self, database: Database, query: np.ndarray, k: int, count: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cosines and serial numbers of the best `k` and their ties, and of others up to `count`.

        Rounding moves a vector only so far. Every candidate that might be among the best `k` for all that is
        scored again from the database, however many there are. The others keep their rounded cosines.
        """
        if not (k := min(k, self.index.ntotal)):
            return np.empty(0), np.empty(0, np.int64)
        least, greatest, moved = self._rounding
        # Stored vectors are clipped too, and clipping both never takes two further apart.
        clipped, wanted, widening = query.clip(least, greatest)[None], max(4 * k + 100, count), 1
        while True:
            parameters = self._probes(max(k, min(count, _MOST_SOUGHT)), widening, query)
            (squares,), (serials,) = self.index.search(
                clipped, min(wanted, self.index.ntotal), params=parameters
            )
            # FAISS pads with -1 when the lists that it visited hold too few vectors.
            distances, serials = np.sqrt(squares[serials >= 0], dtype=float), serials[serials >= 0]
            if len(serials) < k:
                widening *= 4
                continue
            best = _distances(database, query, serials[:k])
            doubtful = np.count_nonzero(distances <= best.max() * (1 + 1e-5) + moved + 1e-7)
            if doubtful < wanted:
                break
            wanted *= 32
        distances[:k], distances[k:doubtful] = best, _distances(database, query, serials[k:doubtful])
        order = np.argsort(distances, stable=True)
        order = order[: max(count, np.count_nonzero(distances <= distances[order[k - 1]]))]
        return _cosines(distances[order] ** 2), serials[order]

    @_one_thread()
    def search(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The cosines and serial numbers of each query's nearest, or nearly those. -1 fills the rest."""
        squares, serials = self.index.search(queries, count, params=self._probes(min(count, _MOST_SOUGHT)))
        return _cosines(squares), serials

    def _probes(
        self, k: int, widening: int = 1, query: np.ndarray | None = None
    ) -> faiss.SearchParametersIVF | None:
        if not isinstance(self.index, faiss.IndexIVF):
            return None
        # The number of probes was measured for ten neighbours; more of them lie further afield.
        probes = int(self.index.nprobe * max(1, k / _NEIGHBOURS) ** 0.5 * widening)
        if query is not None:
            # The query's own vector may have been filed in any list whose centre is as near as the nearest.
            (squares,), _ = self.index.quantizer.search(query[None], self.index.nlist)
            probes = max(probes, int(np.count_nonzero(squares <= squares[0] + _FILING_ERROR)))
        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = min(probes, self.index.nlist)
        return parameters


def _distances(database: Database, query: np.ndarray, serials: np.ndarray) -> np.ndarray:
    distances = np.empty(len(serials))
    for start in range(0, len(serials), _READ_AT_ONCE):
        some = slice(start, start + _READ_AT_ONCE)
        distances[some] = np.linalg.norm(database.vectors(serials[some].tolist())[1] - query, axis=1)
    return distances


def _cosines(squared_distances: np.ndarray) -> np.ndarray:
    return (1 - squared_distances / 2).clip(-1)


class ModelChangedError(EvitError):
    """The index has moved to another model since these vectors were made."""


def check_space(database: Database, space: Space) -> None:
    """Call it in the transaction that reads or adds vectors, so that two models' are never mixed."""
    if database.space() != space:
        raise ModelChangedError(f"{database.path.parent} has changed its model meanwhile: run this again")


class Graph:
    """Each image's nearest others by serial number, found when first needed. For one thread at a time.

    Attributes:
        links: Of each image, best first, with -1 where there are too few others.
        cutoff: The cosine to the last of them, which a new image must beat. NaN where links are unknown.
    """

    def __init__(self) -> None:
        self.links, self.cutoff = np.empty((0, diffusion.LINKS), np.int32), np.empty(0, np.float32)
        self._position = Position()

    def catch_up(self, database: Database, neighbours: Neighbours) -> None:
        """Forgets the links that additions and deletions have changed. `neighbours` must be up to date."""
        before, now = self._position, neighbours.position
        if now == before:
            return
        if (more := now.added + 1 - len(self.cutoff)) > 0:
            more += len(self.cutoff) // 8
            self.links = np.pad(self.links, ((0, more), (0, 0)), constant_values=-1)
            self.cutoff = np.pad(self.cutoff, (0, more), constant_values=np.nan)
        if now.added - before.added > _MOST_ADDITIONS:
            self.cutoff[:] = np.nan
        else:
            if len(removed := database.removed_since(before)):
                self.cutoff[np.isin(self.links, removed).any(axis=1)] = np.nan
            for _, vectors in database.added_since(before):
                cosines, serials = neighbours.search(vectors, diffusion.CANDIDATES)
                self.cutoff[serials[(serials >= 0) & (cosines >= self.cutoff[serials] - 1e-6)]] = np.nan
        self._position = now

    def unknown(self, serials: np.ndarray) -> np.ndarray:
        """Those of `serials` whose links are still to be found."""
        return serials[np.isnan(self.cutoff[serials])]

    def find(self, serials: np.ndarray, database: Database, neighbours: Neighbours) -> None:
        """Finds the links of those of `serials` that are unknown and not deleted."""
        serials, vectors = database.vectors_by_serial(self.unknown(serials).tolist())
        if not len(serials):
            return
        cosines, found = neighbours.search(vectors, diffusion.LINKS + 1)
        # An image is not always its own first result: it may tie with a duplicate.
        others = np.argsort(found == serials[:, None], axis=1, kind="stable")[:, : diffusion.LINKS]
        self.links[serials] = np.take_along_axis(found, others, axis=1)
        self.cutoff[serials] = cosines[:, -1]


class Searcher:
    """Searches one model's vectors. The reader's transactions are the lock of FAISS and of the links."""

    def __init__(self, reader: Database, writer: Database, space: Space) -> None:
        self.space, self._reader, self._writer = space, reader, writer
        self._neighbours: Neighbours | None = None
        self._graph = Graph()

    def release(self) -> None:
        """Gives its memory back."""
        self._neighbours = None

    def nearest(self, vector: np.ndarray, k: int, *, rerank: bool) -> list[Hit]:
        check_k(k)
        query = unit_query(vector, self.space.dim)
        if rerank:
            return self._reranked(query, k)
        with self._reader.reading() as database:
            return _best(database, *self._caught_up(database).nearest(database, query, k), k)

    def _caught_up(self, database: Database) -> Neighbours:
        check_space(database, self.space)
        self._neighbours = self._neighbours or Neighbours.of(database)
        self._neighbours.catch_up(database)
        return self._neighbours

    def tidy(self) -> None:
        with self._reader.reading() as database:
            outgrown = self._neighbours and self._neighbours.outgrown(database.position())
        fresh = None
        if outgrown:
            with closing(Database(self._reader.path)) as own, own.reading():
                check_space(own, self.space)
                fresh = Neighbours.of(own)
        with self._reader.reading() as database:
            self._neighbours = fresh or self._neighbours
            neighbours = self._caught_up(database)
        if neighbours.worth_saving:
            self._save(neighbours)

    def _save(self, neighbours: Neighbours) -> None:
        folder = self._reader.path.parent
        try:
            with self._reader.reading():
                record = neighbours.save(folder)
            with self._writer.writing() as database:
                check_space(database, self.space)
                database.set("snapshot", record)
        except OSError as error:
            logger.warning("warning: %s: %s; the index is sound, but opens slowly", folder, error.strerror)

    def _reranked(self, query: np.ndarray, k: int) -> list[Hit]:
        """Many missing links are found in turns of their own, so that other searches need not wait."""
        tried, near = False, slice(diffusion.CANDIDATES)
        while True:
            with self._turn() as (database, neighbours):
                cosines, serials = neighbours.nearest(
                    database, query, max(k, _RESCORED), diffusion.CANDIDATES
                )
                if not len(serials):
                    return []
                unknown = self._graph.unknown(serials[near])
                if tried or len(unknown) <= _LINKED_IN_A_TURN:
                    self._graph.find(unknown, database, neighbours)
                    scores = diffusion.COSINE_SHARE * cosines
                    links = diffusion.among(serials[near], self._graph.links[serials[near]])
                    scores[near] = diffusion.rescored(cosines[near], links)
                    return _best(database, scores, serials, k)
            self._find(unknown)
            tried = True

    def link(self, images: int) -> bool:
        """Finds the links of up to so many images, and says whether any are left."""
        with self._turn() as (database, _):
            unknown = self._graph.unknown(database.serials())
        self._find(unknown[:images])
        return len(unknown) > images

    @contextmanager
    def _turn(self) -> Iterator[tuple[Database, Neighbours]]:
        with self._reader.reading() as database:
            self._graph.catch_up(database, neighbours := self._caught_up(database))
            yield database, neighbours

    def _find(self, serials: np.ndarray) -> None:
        for start in range(0, len(serials), _LINKED_IN_A_TURN):
            # Python's locks are not fair: without a pause, this thread would take the next turn too.
            time.sleep(1e-4)
            with self._turn() as turn:
                self._graph.find(serials[start : start + _LINKED_IN_A_TURN], *turn)


def _best(database: Database, scores: np.ndarray, serials: np.ndarray, k: int) -> list[Hit]:
    """The best `k`, in order. Ties go to the earlier id."""
    if not len(serials):
        return []
    best = scores >= np.sort(scores)[-k:][0]
    hits = map(Hit, database.vectors(serials[best].tolist())[0], scores[best].tolist())
    return sorted(hits, key=lambda hit: (-hit.score, hit.id))[:k]
