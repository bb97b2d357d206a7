"""Vectors with ids: an index's files, and FAISS, kept in step. It knows no model."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import RLock

import numpy as np

from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import DATABASE, check_id
from evit_jax.search.database import Database, Entry, Space
from evit_jax.search.holdings import Holdings
from evit_jax.search.mirror import Mirror, ModelChangedError, check_space
from evit_jax.search.neighbours import SNAPSHOT
from evit_jax.search.protocol import Hit
from input_pipeline.records import Tags

__all__ = ["DATABASE", "Collection", "check_quality"]


class Collection(Holdings):
    """The vectors of an index folder. Any number of threads and processes may use one at once.

    Attributes:
        path: The folder.
        fingerprint: That of the model which made the vectors.
        dim: Their width.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._following = RLock()
        try:
            self._move_to(self._space())
        except BaseException:
            super().close()
            raise

    def close(self) -> None:
        super().close()
        self._mirror.release()

    def follow(self) -> None:
        """Takes up a change of model that was made since the index was opened.

        Until then, `add` and `nearest` raise ModelChangedError rather than mix two models' vectors.
        """
        with self._following:
            if (space := self._space()) != self._mirror.space:
                self._move_to(space)

    def _space(self) -> Space:
        with self._reader.reading() as database:
            return database.space()

    def _move_to(self, space: Space) -> None:
        try:
            self._adopt(space)
        except EvitError:
            # The model may have changed between the reading of its name and that of its files.
            if (now := self._space()) == space:
                raise
            self._move_to(now)

    def _adopt(self, space: Space) -> None:
        self.fingerprint, self.dim = space
        self._mirror = Mirror(self._reader, self._writer, space)

    def __len__(self) -> int:
        """The images that can be searched, which sealed files are not."""
        with self._reader.reading() as database:
            return database.position().size

    def __bool__(self) -> bool:
        return True

    @property
    def sealed_files(self) -> int:
        """How many sealed files it holds."""
        with self._reader.reading() as database:
            return database.count_sealed()

    @property
    def tags(self) -> Tags:
        """The scheme and quality of the first image added; both are None while there is none."""
        with self._reader.reading() as database:
            return _tags(database)

    def has_vector(self, image_id: str) -> bool:
        with self._reader.reading() as database:
            return database.has_vector(image_id)

    def add(
        self,
        entries: Sequence[Entry],
        vectors: np.ndarray,
        fingerprint: str,
        tags: Tags,
        *,
        trash: bool = False,
    ) -> int:
        """Adds unit vectors, replacing those with the same ids. Returns how many it replaced.

        `fingerprint` is that of the model which made them, and `tags` are those of their files.
        Stored files that give way are deleted, or go to the `trash`.
        """
        if fingerprint != self.fingerprint:
            raise EvitError(f"these vectors come from another model than {self.path}'s: make a new index")
        return self._add(entries, vectors, Space(fingerprint, self.dim), tags, None, trash)

    def _add(
        self,
        entries: Sequence[Entry],
        vectors: np.ndarray,
        space: Space,
        tags: Tags,
        replaces: str | None,
        trash: bool,
    ) -> int:
        check_vectors(vectors, len(entries), space.dim)
        heirs = {check_id(entry.id): entry for entry in entries}
        if len(heirs) < len(entries):
            raise EvitError("two of these vectors have the same id: give each its own")
        with self._dropping(heirs, replaces, trash) as (database, replaced):
            insert(database, entries, vectors, space, tags)
        return replaced

    def add_sealed(self, entry: Entry, *, replaces: str | None = None, trash: bool = False) -> bool:
        """Adds a file that has no vector, and returns whether it replaced another. See `Index.put`."""
        had_vector = self.has_vector(check_id(entry.id))
        with self._dropping({entry.id: entry}, replaces, trash) as (database, replaced):
            database.insert_sealed(entry)
        if had_vector:
            self.erase_deleted()
        return bool(replaced)

    def erase_deleted(self) -> None:
        """Drops the copies of deleted vectors that the folder would otherwise keep for a while."""
        (self.path / SNAPSHOT).unlink(missing_ok=True)
        self._writer.empty_log()

    def nearest(self, vector: np.ndarray, k: int = 10, *, rerank: bool = False) -> list[Hit]:
        """The `k` images with the highest cosine to a unit vector, best first; all, if there are fewer.

        With `rerank`, scores come from diffusion over the images' own nearest neighbours.
        """
        return self._mirror.nearest(vector, k, rerank=rerank)

    def link(self, images: int) -> bool:
        """Readies up to so many more images for re-ranking, and says whether any are left.

        Results never depend on this being called: a query finds the links that it lacks.
        """
        with suppress(ModelChangedError):
            return self._mirror.link(images)
        return True

    def tidy(self) -> None:
        """Readies FAISS, rebuilds it if the collection has outgrown it, and saves it if that pays.

        Results never depend on this being called, only speed. Searches go on during a rebuild.
        """
        if self._store:
            self._store.clear_up()
        with suppress(ModelChangedError):
            self._mirror.tidy()


def _tags(database: Database) -> Tags:
    return Tags(**database.setting("tags")) if database.position().size else Tags()


def insert(
    database: Database, entries: Sequence[Entry], vectors: np.ndarray, space: Space, tags: Tags
) -> None:
    """Adds vectors in an open transaction, unless they could not be compared with the others."""
    check_space(database, space)
    check_quality(held := _tags(database), tags)
    if held == Tags():
        database.set("tags", vars(tags))
    database.insert(entries, vectors)


def check_vectors(vectors: np.ndarray, count: int, dim: int) -> None:
    if vectors.shape != (count, dim):
        raise EvitError(f"the index needs {dim} numbers for each id, not an array of {vectors.shape}")
    if not np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-2):
        raise EvitError("the index takes only finite vectors of unit length: check the model's weights")


def check_quality(held: Tags, tags: Tags) -> None:
    """Refuses to compare files of two qualities, whose code lengths differ whatever they show."""
    if held.quality is not None and tags.quality != held.quality:
        raise EvitError(
            f"the index holds files of quality {held.quality} and this has quality {tags.quality}: "
            f"encrypt with --quality {held.quality}"
        )
