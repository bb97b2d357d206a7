"""Searches one model's vectors, through a copy in FAISS that follows the database."""

import logging
from contextlib import closing

import numpy as np

from evit_jax.errors import EvitError
from evit_jax.search.database import Database, Space
from evit_jax.search.hits import Hit, check_k, unit_query
from evit_jax.search.neighbours import Neighbours
from evit_jax.search.reranking import Reranker

logger = logging.getLogger(__name__)


class ModelChangedError(EvitError):
    """The index has moved to another model since these vectors were made."""


def check_space(database: Database, space: Space) -> None:
    """Call it in the transaction that reads or adds vectors, so that two models' are never mixed."""
    if database.space() != space:
        raise ModelChangedError(f"{database.path.parent} has changed its model meanwhile: run this again")


class Mirror:
    """FAISS is only touched inside the reader's transactions, which therefore serve as its lock."""

    def __init__(self, reader: Database, writer: Database, space: Space) -> None:
        self.space, self._reader, self._writer = space, reader, writer
        self._neighbours: Neighbours | None = None
        self.reranker = Reranker(reader, self._caught_up)

    def release(self) -> None:
        """Gives its memory back."""
        self._neighbours = None

    def nearest(self, vector: np.ndarray, k: int, *, rerank: bool) -> list[Hit]:
        check_k(k)
        query = unit_query(vector, self.space.dim)
        if rerank:
            return self.reranker.nearest(query, k)
        with self._reader.reading() as database:
            if not (serials := self._caught_up(database).candidates(query, k)):
                return []
            ids, vectors = database.vectors(serials)
        # Not a matrix product, for which BLAS would wake threads that then spin.
        scores = np.einsum("nd,d->n", vectors, query).clip(-1, 1).tolist()
        return sorted(map(Hit, ids, scores), key=lambda hit: (-hit.score, hit.id))[:k]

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
