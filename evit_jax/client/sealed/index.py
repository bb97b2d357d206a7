"""Ranks a sealed index's photos, on this machine."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
from jaxtyping import Float, UInt8
from tqdm import tqdm

from evit_base.text import printable_name
from evit_base.workers import Workers
from evit_jax.cipher.keys import OwnerKey
from evit_jax.client.sealed.boxes import Boxes
from evit_jax.client.sealed.contents import Batch, Columns, Manifest, open_batch, open_pack
from evit_jax.client.sealed.filters import Filter, folded
from evit_jax.client.sealed.places import Folder, Place
from evit_jax.client.sealed.queries import encoder_of, query_picture
from evit_jax.client.sealed.sketches import SIDE, edges, lifted, query_sketches, turned
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import CipherFiles
from evit_jax.jpeg.header import read_header
from evit_jax.jpeg.served import server_folder
from evit_jax.models.pretrained import Pretrained
from evit_jax.search.protocol import Hit, check_k, unit_query, version_of

Vector = Float[np.ndarray, " dim"]
_PACKS_HELD = 128
_COPIES_AMONG = 1000


def _best(scores: np.ndarray, rows: np.ndarray, k: int) -> np.ndarray:
    """The `k` best of `rows`, in order. Ties go to the earlier."""
    if k < len(rows):
        rows = rows[scores[rows] >= np.partition(scores[rows], -k)[-k]]
    return rows[np.argsort(-scores[rows], stable=True)][:k]


class SealedIndex:
    """A sealed index, open in memory. Any number of threads may use one at once.

    Batches are fetched and checked when a vector, path or date is first needed, and thumbnails one pack
    at a time.

    Attributes:
        ids: Those of the photos, a row each.
        model_name: What `load_pretrained` took.
        revision: The SHA-256 of its weights.
        cipher_folders: Where the files that were indexed may be, on the machine that indexed them.
    """

    def __init__(
        self, place: Place, manifest: Manifest, key: OwnerKey, model: str | Path | None = None
    ) -> None:
        self.manifest, self._place, self.key, self._model = manifest, place, key, model
        self.model_name, self.revision = manifest.model, manifest.revision
        self.dim, self.reads_words = manifest.dim, manifest.reads_words
        self.ids = [image_id for batch in manifest.batches for image_id in batch.ids]
        self.cipher_folders = [Path(place.name, folder) for folder in manifest.folders]
        self._boxes = Boxes(key, manifest.outline.id)
        self._pack = lru_cache(_PACKS_HELD)(lambda digest: open_pack(self._boxes, place.part(digest)))

    @cached_property
    def encoder(self) -> Pretrained:
        return encoder_of(self.model_name, self.revision, self._model)

    @cached_property
    def _stores(self) -> list[CipherFiles]:
        """A server's folder, if that is what was indexed. Its files do not lie under their ids."""
        folders = (
            {folder.resolve() for folder in self.cipher_folders} if isinstance(self._place, Folder) else ()
        )
        return [CipherFiles.open(folder) for folder in folders if server_folder(folder)]

    def _open(self, batch: Batch) -> Columns:
        return open_batch(self._boxes, self._place.part(batch.digest), batch, self.dim)

    @cached_property
    def _batches(self) -> list[Columns]:
        total = len(self.manifest.batches)
        opened = Workers().map(self._open, self.manifest.batches, total)
        return list(
            tqdm(opened, "fetching the index", total, unit="batch", disable=None, leave=False, delay=1)
        )

    @cached_property
    def paths(self) -> list[str]:
        return list(chain.from_iterable(batch.paths for batch in self._batches))

    @cached_property
    def dates(self) -> list[str]:
        """When each photo was taken, or else last changed, in ISO form and with no time zone."""
        return list(chain.from_iterable(batch.dates for batch in self._batches))

    @cached_property
    def sketches(self) -> UInt8[np.ndarray, "n 16 16"]:
        return np.concatenate(
            [np.zeros((0, SIDE, SIDE), np.uint8), *(batch.sketches for batch in self._batches)]
        )

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {image_id: row for row, image_id in enumerate(self.ids)}

    @cached_property
    def _versions(self) -> dict[str, str]:
        return self.manifest.versions()

    @cached_property
    def _moments(self) -> np.ndarray:
        return np.array(self.dates, "datetime64[s]")

    @cached_property
    def _folded_paths(self) -> list[str]:
        return list(map(folded, self.paths))

    @cached_property
    def _lengths(self) -> Float[np.ndarray, " n"]:
        squares = [np.einsum("nd,nd->n", piece, piece) for piece in self._pieces()]
        return np.sqrt(np.concatenate([np.zeros(0, np.float32), *squares]))

    def _pieces(self) -> Iterator[Float[np.ndarray, "few dim"]]:
        """Vectors stay bytes, and become floats only so many at a time as fit the processor's cache."""
        for batch in self._batches:
            for start in range(0, len(batch.ids), 128):
                yield batch.vectors[start : start + 128].astype(np.float32)

    def vectors(self) -> Float[np.ndarray, "n dim"]:
        """Every photo's unit vector."""
        pieces = [np.zeros((0, self.dim), np.int8), *(batch.vectors for batch in self._batches)]
        return np.concatenate(pieces) / self._lengths[:, None]

    def row(self, image_id: str) -> int:
        if image_id not in self._rows:
            raise EvitError(f"the index has no photo {printable_name(image_id)}: run evit index again")
        return self._rows[image_id]

    def describe(self, image_id: str) -> dict[str, str]:
        """A photo's id, path and date."""
        row = self.row(image_id)
        return {"id": image_id, "path": self.paths[row], "date": self.dates[row]}

    def _locate(self, image_id: str) -> tuple[Columns, int]:
        row = self.row(image_id)
        for batch in self._batches:
            if row < len(batch.ids):
                break
            row -= len(batch.ids)
        return batch, row

    def vector_of(self, image_id: str) -> Vector:
        batch, row = self._locate(image_id)
        vector = batch.vectors[row].astype(np.float32)
        return vector / np.linalg.norm(vector)

    def words_vector(self, words: str) -> Vector:
        if not self.reads_words:
            raise EvitError(
                f"this index's model, {self.model_name}, reads no words: search with a photo, "
                "or make an index with --model siglip"
            )
        return self.encoder.embed_words([words])[0]

    def allowed(self, where: Filter | None) -> np.ndarray:
        """The rows that pass a filter."""
        keep = np.ones(len(self.ids), bool)
        if where and (where.since or where.until):
            keep &= where.by_date(self._moments)
        if where and where.path:
            keep &= where.by_path(self._folded_paths)
        return np.flatnonzero(keep)

    def nearest(
        self, vector: Vector, k: int = 10, where: Filter | None = None, sketches: np.ndarray | None = None
    ) -> list[Hit]:
        """The `k` photos with the highest cosine to a unit vector, best first. The search is exact.

        Given the query's `sketches`, its copies among the best thousand are lifted towards a score of 1.
        """
        check_k(k)
        query = unit_query(vector, self.dim)
        if not len(rows := self.allowed(where)):
            return []
        scores = (np.concatenate([piece @ query for piece in self._pieces()]) / self._lengths).clip(-1, 1)
        if sketches is not None:
            near = _best(scores, rows, _COPIES_AMONG)
            likeness = np.einsum("tqe,ne->tqn", edges(turned(sketches)), edges(self.sketches[near]))
            scores[near] = lifted(scores[near], likeness.max(axis=(0, 1)))
        return [Hit(self.ids[row], float(scores[row])) for row in _best(scores, rows, k)]

    def by_words(self, words: str, k: int = 10, where: Filter | None = None) -> list[Hit]:
        return self.nearest(self.words_vector(words), k, where)

    def by_photo(
        self, photo: bytes, k: int = 10, where: Filter | None = None, name: str = "the query"
    ) -> list[Hit]:
        """Searches with a plain photo, or with a cipher file that the key opens. Its copies come first."""
        picture = query_picture(photo, self.key, name)
        vector = self.encoder.embed_pixels(self.encoder.prepare(picture)[None])[0]
        return self.nearest(vector, k, where, query_sketches(picture))

    def like(self, image_id: str, k: int = 10, where: Filter | None = None) -> list[Hit]:
        """Searches with one of the index's own photos, which needs no model."""
        return self.nearest(self.vector_of(image_id), k, where, self.sketches[[self.row(image_id)]])

    def thumbnail(self, image_id: str) -> bytes:
        """A small JPEG."""
        batch, row = self._locate(image_id)
        return self._pack(batch.packs[row])[image_id]

    def fetch(self, image_id: str) -> bytes:
        """The cipher file, if it claims the version that was indexed. Decrypting it proves the claim."""
        if image_id not in self._versions:
            self.row(image_id)
        store = next((files for files in self._stores if files.holds(image_id)), None)
        data = (
            store.path(image_id).read_bytes() if store else self._place.file(image_id, self.manifest.folders)
        )
        if version_of(read_header(data)) != self._versions[image_id]:
            raise EvitError(
                "its cipher file is not the one that was indexed, so it may have been swapped or rolled "
                "back: if you changed the photo, run evit index and evit push --index again"
            )
        return data
