"""Searches one model's vectors, by cosine or re-ranked, while other threads and processes change them."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np

from evit_jax.errors import EvitError
from evit_jax.evaluation import diffusion
from evit_jax.search.database import Database, Position, Space
from evit_jax.search.neighbours import Neighbours
from evit_jax.search.protocol import Hit, check_k, unit_query

logger = logging.getLogger(__name__)

# After more arrivals than this, starting afresh is cheaper than finding whose neighbours they are.
_MOST_ARRIVALS = 256
_LINKED_IN_A_TURN = 64
# So many of a re-ranking's candidates get exact cosines, which a large collection's rounded vectors lack.
_EXACT = 32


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
        reach: The cosine to the last of them, which an arrival must beat. NaN where the links are not known.
    """

    def __init__(self) -> None:
        self.links, self.reach = np.empty((0, diffusion.LINKS), np.int32), np.empty(0, np.float32)
        self._position = Position()

    def catch_up(self, database: Database, neighbours: Neighbours) -> None:
        """Forgets the links that additions and deletions have changed. `neighbours` must be up to date."""
        before, now = self._position, neighbours.position
        if now == before:
            return
        if (more := now.added + 1 - len(self.reach)) > 0:
            more += len(self.reach) // 8
            self.links = np.pad(self.links, ((0, more), (0, 0)), constant_values=-1)
            self.reach = np.pad(self.reach, (0, more), constant_values=np.nan)
        if now.added - before.added > _MOST_ARRIVALS:
            self.reach[:] = np.nan
        else:
            if len(removed := database.removed_since(before)):
                self.reach[np.isin(self.links, removed).any(axis=1)] = np.nan
            for _, vectors in database.added_since(before):
                cosines, serials = neighbours.search(vectors, diffusion.CANDIDATES)
                self.reach[serials[(serials >= 0) & (cosines >= self.reach[serials] - 1e-6)]] = np.nan
        self._position = now

    def unknown(self, serials: np.ndarray) -> np.ndarray:
        """Those of `serials` whose links are still to be found."""
        return serials[np.isnan(self.reach[serials])]

    def find(self, serials: np.ndarray, database: Database, neighbours: Neighbours) -> None:
        """Finds the links of those of `serials` that are unknown and not deleted."""
        serials, vectors = database.vectors_by_serial(self.unknown(serials).tolist())
        if not len(serials):
            return
        cosines, found = neighbours.search(vectors, diffusion.LINKS + 1)
        # An image is not always its own first result: it may tie with a duplicate.
        others = np.argsort(found == serials[:, None], axis=1, kind="stable")[:, : diffusion.LINKS]
        self.links[serials] = np.take_along_axis(found, others, axis=1)
        self.reach[serials] = cosines[:, -1]


class Mirror:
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
                cosines, serials = neighbours.nearest(database, query, max(k, _EXACT), diffusion.CANDIDATES)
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
