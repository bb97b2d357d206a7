"""Finds a vector's nearest others, through a copy in FAISS that follows the database.

The copy can be thrown away at any time. It compares by distance and not by inner product: between unit
vectors the two give one order, but only a distance keeps its precision among near-copies.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import faiss
import numpy as np
from tqdm import tqdm

from evit_base.atomic import atomic_file
from evit_jax.search.database import Database, Position

EXACT_LIMIT = 50_000
SNAPSHOT = "vectors.faiss"
# Above the 0.95 that is promised, because 1,000 stored vectors only estimate what queries will get.
TARGET_RECALL = 0.975
_PROBE_QUERIES, _NEIGHBOURS, _SAMPLES_A_LIST, _MIN_PROBES = 1000, 10, 48, 8
_MOST_SOUGHT = 100
_READ_AT_ONCE = 8192
# FAISS files a vector by matrix products in float32, which may be this far out in a squared distance.
_FILING_ERROR = 1e-5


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
        arrivals = now.added - self.built_at.added
        return self.exact or arrivals > self.built_at.size or now.size < self.built_at.size // 4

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
            effort = self._effort(max(k, min(count, _MOST_SOUGHT)), widening, query)
            (squares,), (serials,) = self.index.search(clipped, min(wanted, self.index.ntotal), params=effort)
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
        squares, serials = self.index.search(queries, count, params=self._effort(min(count, _MOST_SOUGHT)))
        return _cosines(squares), serials

    def _effort(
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
        effort = faiss.SearchParametersIVF()
        effort.nprobe = min(probes, self.index.nlist)
        return effort


def _distances(database: Database, query: np.ndarray, serials: np.ndarray) -> np.ndarray:
    distances = np.empty(len(serials))
    for start in range(0, len(serials), _READ_AT_ONCE):
        some = slice(start, start + _READ_AT_ONCE)
        distances[some] = np.linalg.norm(database.vectors(serials[some].tolist())[1] - query, axis=1)
    return distances


def _cosines(squared_distances: np.ndarray) -> np.ndarray:
    return (1 - squared_distances / 2).clip(-1)
