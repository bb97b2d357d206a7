"""Opens a sealed index, and ranks its photos on this machine."""

import fnmatch
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image
from tqdm import tqdm

from evit_base.text import printable, printable_name
from evit_base.workers import Workers
from evit_jax.cipher.codec import decrypt_bytes
from evit_jax.cipher.keys import Key, OwnerKey
from evit_jax.client.connection import ServerError
from evit_jax.client.results import Card
from evit_jax.client.sealed.copies import (
    SIDE,
    THRESHOLD,
    edges,
    groups_of_copies,
    lifted,
    query_sketches,
    turned,
)
from evit_jax.client.sealed.format import Batch, Boxes, Columns, Manifest, open_batch, open_pack, quantised
from evit_jax.client.sealed.places import Folder, Place, Server, open_place
from evit_jax.errors import EvitError
from evit_jax.evaluation.pages import image_uri
from evit_jax.jpeg.folder import CipherFiles, server_folder
from evit_jax.jpeg.header import is_cipher, read_header
from evit_jax.jpeg.rendition import decode
from evit_jax.models.pretrained import Pretrained, load_pretrained
from evit_jax.search.protocol import Hit, check_k, unit_query, version_of

Vector = Float[np.ndarray, " dim"]
_PACKS_HELD = 128
_COPIES_AMONG = 1000
_PHOTOS_ONLY = "This index's model reads no words: search with a photo, or make an index with --model siglip."


def _folded(path: str) -> str:
    """A path as it is compared: as it is shown, with one form of each accent, and in no letter case."""
    return unicodedata.normalize("NFC", printable(path)).casefold()


def _span(text: str) -> tuple[np.datetime64, np.datetime64]:
    """The first moment of a year, month or day, and of the next."""
    with suppress(ValueError):
        if re.fullmatch(r"[0-9]{4}(-[0-9]{2}){0,2}", text) and date.fromisoformat(f"{text}-01-01"[:10]):
            start = np.datetime64(text)
            return start, start + 1
    raise EvitError(f"{text!r} is not a date: give one like 2024, 2024-06 or 2024-06-30")


@dataclass(frozen=True)
class Filter:
    """Which photos a search may return.

    Attributes:
        since: From the start of this year, month or day, as in 2024, 2024-06 or 2024-06-30.
        until: To the end of this one.
        path: A photo or a folder, from the top of the archive; or a pattern, whose `*` also matches `/`.
        anywhere: Lets `path` match any part of a photo's, unless it starts with `/`.
    """

    since: str | None = None
    until: str | None = None
    path: str | None = None
    anywhere: bool = False

    def __post_init__(self) -> None:
        spans = [_span(text) for text in (self.since, self.until) if text]
        if len(spans) == 2 and spans[0][0] >= spans[1][1]:
            raise EvitError(f"no day is from {self.since} and until {self.until}: swap the two")

    def pattern(self) -> re.Pattern[str]:
        """A name such as `[2019] Rome` matches as it stands, and as a pattern."""
        wanted = _folded(self.path or "")
        if self.anywhere and not wanted.startswith(("/", "./")):
            return re.compile(f"(?s:.*){re.escape(wanted)}|{fnmatch.translate(f'*{wanted}*')}")
        if (wanted := wanted.removeprefix("./").strip("/")) in ("", "."):
            return re.compile("")
        globs = map(fnmatch.translate, (wanted, f"{wanted}/*"))
        return re.compile("|".join((rf"{re.escape(wanted)}(?:/|\Z)", *globs)))


def _at_least(scores: np.ndarray, rows: np.ndarray, k: int) -> np.ndarray:
    """The `k` best of `rows` and their ties, in order."""
    if k < len(rows):
        rows = rows[scores[rows] >= np.partition(scores[rows], -k)[-k]]
    return rows[np.argsort(-scores[rows], stable=True)]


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
        self.why_no_words = "" if manifest.reads_words else _PHOTOS_ONLY
        self.ids = [image_id for batch in manifest.batches for image_id in batch.ids]
        self.cipher_folders = [Path(place.name, folder) for folder in manifest.folders]
        self._rows = {image_id: row for row, image_id in enumerate(self.ids)}
        self._starts = np.cumsum([0, *(len(batch.ids) for batch in manifest.batches)])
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

    @cached_property
    def _batches(self) -> list[Columns]:
        def fetch(batch: Batch) -> Columns:
            return open_batch(self._boxes, self._place.part(batch.digest), batch, self.dim)

        opened = Workers().map(fetch, self.manifest.batches, total := len(self.manifest.batches))
        return list(tqdm(opened, "fetching the index", total, disable=None, leave=False, delay=1))

    @cached_property
    def paths(self) -> list[str]:
        return [path for batch in self._batches for path in batch.paths]

    @cached_property
    def dates(self) -> list[str]:
        """When each photo was taken, or else last changed, in ISO form and with no time zone."""
        return [day for batch in self._batches for day in batch.dates]

    @cached_property
    def sketches(self) -> UInt8[np.ndarray, "n 16 16"]:
        return np.concatenate(
            [np.zeros((0, SIDE, SIDE), np.uint8), *(batch.sketches for batch in self._batches)]
        )

    @cached_property
    def _versions(self) -> dict[str, str]:
        return self.manifest.versions()

    @cached_property
    def _moments(self) -> np.ndarray:
        return np.array(self.dates, "datetime64[s]")

    @cached_property
    def _folded_paths(self) -> list[str]:
        return list(map(_folded, self.paths))

    @cached_property
    def _squares(self) -> Float[np.ndarray, " n"]:
        return np.concatenate([np.zeros(0), *(np.einsum("nd,nd->n", each, each) for each in self._pieces())])

    def _pieces(self) -> Iterator[Float[np.ndarray, "few dim"]]:
        """Vectors stay bytes, and become floats only so many at a time as fit the processor's cache."""
        for batch in self._batches:
            for start in range(0, len(batch.ids), 128):
                yield batch.vectors[start : start + 128].astype(np.float32)

    def vectors(self) -> Float[np.ndarray, "n dim"]:
        """Every photo's unit vector."""
        pieces = [np.zeros((0, self.dim), np.int8), *(batch.vectors for batch in self._batches)]
        return np.concatenate(pieces) / np.sqrt(self._squares, dtype=np.float32)[:, None]

    def row(self, image_id: str) -> int:
        if image_id not in self._rows:
            raise EvitError(f"the index has no photo {printable_name(image_id)}: run evit index again")
        return self._rows[image_id]

    def describe(self, image_id: str) -> dict[str, str]:
        """A photo's id, path and date."""
        row = self.row(image_id)
        return {"id": image_id, "path": self.paths[row], "date": self.dates[row]}

    def _locate(self, image_id: str) -> tuple[Columns, int]:
        number = np.searchsorted(self._starts, row := self.row(image_id), "right") - 1
        return self._batches[number], row - self._starts[number]

    def vector_of(self, image_id: str) -> Vector:
        batch, row = self._locate(image_id)
        vector = batch.vectors[row].astype(np.float32)
        return vector / np.linalg.norm(vector)

    def _allowed(self, where: Filter | None) -> np.ndarray:
        keep = np.ones(len(self.ids), bool)
        if where and where.since:
            keep &= self._moments >= _span(where.since)[0]
        if where and where.until:
            keep &= self._moments < _span(where.until)[1]
        if where and where.path:
            keep &= np.fromiter(map(where.pattern().match, self._folded_paths), bool, len(keep))
        return np.flatnonzero(keep)

    def _ranked(self, query: Vector, k: int, where: Filter | None, sketches: np.ndarray | None) -> list[Hit]:
        check_k(k)
        if not len(rows := self._allowed(where)):
            return []
        query = query.astype(np.float32)
        # Sums of whole numbers are exact, so an equal vector scores 1 and no other does.
        products = np.concatenate([piece @ query for piece in self._pieces()])
        scores = (products / np.sqrt(self._squares * float(query @ query))).clip(-1, 1)
        if sketches is not None:
            near = _at_least(scores, rows, _COPIES_AMONG)[:_COPIES_AMONG]
            likeness = np.einsum("tqe,ne->tqn", edges(turned(sketches)), edges(self.sketches[near]))
            scores[near] = lifted(scores[near], likeness.max(axis=(0, 1)))
        rows = _at_least(scores, rows, k)
        if sketches is not None:
            gaps = np.abs(self.sketches[rows] - sketches[0].astype(np.int16)).sum(axis=(1, 2))
            rows = rows[np.lexsort((gaps, -scores[rows]))]
        return [Hit(self.ids[row], float(scores[row])) for row in rows[:k]]

    def nearest(
        self, vector: Vector, k: int = 10, where: Filter | None = None, sketches: np.ndarray | None = None
    ) -> list[Hit]:
        """The `k` photos with the highest cosine to a unit vector, once that is rounded as theirs were.

        Given the query's `sketches`, its copies among the best thousand are lifted towards a score of 1, and
        a tie goes to the closer sketch.
        """
        return self._ranked(quantised(unit_query(vector, self.dim)[None])[0], k, where, sketches)

    def by_words(self, words: str, k: int = 10, where: Filter | None = None) -> list[Hit]:
        if self.why_no_words:
            raise EvitError(self.why_no_words)
        return self._ranked(self.encoder.embed_words([words])[0], k, where, None)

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

    def newest(self, where: Filter | None = None) -> list[str]:
        """Every id that passes the filter, latest date first."""
        by_path = sorted(self._allowed(where).tolist(), key=self.paths.__getitem__)
        return [self.ids[row] for row in sorted(by_path, key=self.dates.__getitem__, reverse=True)]

    def duplicates(self, threshold: float = THRESHOLD, where: Filter | None = None) -> list[list[str]]:
        """The ids of each group of two or more photos, the largest group first, and in each by path.

        Two photos are in one group if they score `threshold` or more, or if others link them so.
        """
        if not 0 < threshold <= 1:
            raise EvitError(f"--threshold is {threshold}: give a score above 0 and up to 1, as {THRESHOLD}")
        rows = self._allowed(where)
        groups = groups_of_copies(self.vectors()[rows], self.sketches[rows], threshold)
        found = [sorted(rows[group], key=self.paths.__getitem__) for group in groups]
        found.sort(key=lambda group: (-len(group), self.paths[group[0]]))
        return [[self.ids[row] for row in group] for group in found]

    def thumbnail(self, image_id: str) -> bytes:
        """A small JPEG."""
        batch, row = self._locate(image_id)
        return self._pack(batch.packs[row])[image_id]

    def card(self, image_id: str) -> Card:
        """Made from the thumbnail, so it fetches no original."""
        row = self.row(image_id)
        card = Card(printable(self.paths[row]), self.dates[row])
        try:
            return card._replace(picture=image_uri(self.thumbnail(image_id)))
        except ServerError:
            raise
        except EvitError as error:
            return card._replace(error=printable(str(error)))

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


def encoder_of(name: str, revision: str, model: str | Path | None = None) -> Pretrained:
    """The model that an index records by `name` and `revision`. `model` says where else its weights are."""
    if model is None and os.path.isabs(name) and not os.path.isdir(name):
        raise EvitError(f"the index's model was in {name}: give that folder's copy as --model")
    encoder = load_pretrained(name if model is None else model)
    if encoder.revision != revision:
        raise EvitError(
            f"the index was made with other weights ({name}, revision {revision[:12]}) "
            f"than those of {encoder.name}: give those as --model, or make a new index"
        )
    return encoder


def query_picture(photo: bytes, key: Key | None, name: str) -> Image.Image:
    """Decodes a plain photo, or that in a cipher file which `key` opens."""
    try:
        if is_cipher(photo):
            if key is None:
                raise EvitError("it is a cipher file: give its key as --key")
            photo = decrypt_bytes(photo, key).data
        return decode(photo)
    except EvitError as error:
        raise EvitError(f"{name}: {error}") from None


def owner_key(key: Key | None) -> OwnerKey:
    if not isinstance(key, OwnerKey):
        cause = "a share file does not open a sealed index" if key else "a sealed index opens only with a key"
        raise EvitError(f"{cause}: give the owner's as --key")
    return key


def checked_manifest(place: Place, sealed: bytes, key: OwnerKey, *, new_index: bool = False) -> Manifest:
    """Opens a manifest, and holds it to what this machine last saw at that place."""
    try:
        manifest = Manifest.open(sealed, key)
        if not new_index:
            place.notes.check(sealed)
        place.notes.remember(sealed)
    except EvitError as error:
        raise type(error)(f"{printable_name(place.name)}: {error}") from None
    return manifest


def read_sealed(place: Place, key: Key | None, model: str | Path | None, new_index: bool) -> SealedIndex:
    """`open_sealed`, at a place that is open already."""
    if (sealed := place.manifest()) is None and place.notes.had_index:
        raise EvitError(
            f"{place.name} no longer shows the sealed index that this machine saw there: "
            "put it back with evit index or evit push --index; --keyless searches without it, and leaks"
        )
    if sealed is None:
        raise EvitError(
            f"{place.name} holds no sealed index: make one with evit index --key, "
            "and send it to a server with evit push --index"
        )
    manifest = checked_manifest(place, sealed, key := owner_key(key), new_index=new_index)
    if isinstance(place, Server):
        place.cache(sealed)
    return SealedIndex(place, manifest, key, model)


@contextmanager
def open_sealed(
    place: str | Path,
    key: Key | None,
    *,
    model: str | Path | None = None,
    token: str | None = None,
    ca_file: Path | None = None,
    new_index: bool = False,
) -> Iterator[SealedIndex]:
    """Opens the sealed index in a folder, or at a server's URL.

    Args:
        key: The owner's.
        model: Where the index's model is, if it was a folder and has moved.
        token: For a server.
        ca_file: A certificate to trust.
        new_index: Accepts an index that does not follow the one that this machine last saw there.
    """
    with open_place(place, token, ca_file) as opened:
        yield read_sealed(opened, key, model, new_index)
