"""Opens a sealed index, and ranks its photos on this machine.

A pretrained model sees a grey, turned or screenshot copy as only one of many similar photos. So each photo
also has a tiny grey sketch. A copy's sketch has the same edges, and that lifts its score above the others'.
"""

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

from evit_base.errors import EvitError, printable, printable_name
from evit_base.workers import Workers
from evit_jax.cipher.codec import decrypt_bytes
from evit_jax.cipher.keys import Key, OwnerKey
from evit_jax.client.connection import ServerError
from evit_jax.client.results import Card
from evit_jax.client.sealed.storage import (
    SKETCH_SIDE,
    Batch,
    Columns,
    Manifest,
    Place,
    Sealer,
    Server,
    Sketch,
    fetch_version,
    open_batch,
    open_pack,
    open_place,
    quantised,
)
from evit_jax.evaluation.pages import image_uri
from evit_jax.jpeg.header import is_cipher
from evit_jax.jpeg.rendition import decode
from evit_jax.models.pretrained import Pretrained, load_pretrained
from evit_jax.search.protocol import Hit, check_k, unit_query

# The default score for duplicates. A sure copy reaches it at a cosine of 0.5, and other photos seldom do.
THRESHOLD = 0.985
Box = tuple[float, float, float, float]

# Two sketches whose edges correlate by the first may be of one photo, and by the second surely are.
_MAYBE, _SURELY = 0.85, 0.97
# What is left of a sure copy's distance from a cosine of 1. It keeps the model's order among copies.
_LEFT = 0.03
# Left out on each side, where scans have borders and a frame is found only roughly.
_MARGIN = 0.04
_BACKGROUNDS, _FRAMES, _LEAST_SHARE = 3, 3, 0.02
_TILE, _SKETCHED = 2048, 6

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
        self._sealer = Sealer(key, manifest.header.id)
        self._pack = lru_cache(_PACKS_HELD)(lambda digest: open_pack(self._sealer, place.part(digest)))

    @cached_property
    def encoder(self) -> Pretrained:
        return encoder_of(self.model_name, self.revision, self._model)

    @cached_property
    def _batches(self) -> list[Columns]:
        def fetch(batch: Batch) -> Columns:
            return open_batch(self._sealer, self._place.part(batch.digest), batch, self.dim)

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
            [np.zeros((0, SKETCH_SIDE, SKETCH_SIDE), np.uint8), *(batch.sketches for batch in self._batches)]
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
            likeness = np.einsum("tqe,ne->tqn", _edges(_orientations(sketches)), _edges(self.sketches[near]))
            scores[near] = _lift_copies(scores[near], likeness.max(axis=(0, 1)))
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
        groups = _groups_of_copies(self.vectors()[rows], self.sketches[rows], threshold)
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
        version = self._versions[image_id]
        return fetch_version(self._place, image_id, self.manifest.folders, version, "evit push --index")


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
            place.history.check(sealed)
        place.history.remember(sealed)
    except EvitError as error:
        raise type(error)(f"{printable_name(place.name)}: {error}") from None
    return manifest


def read_sealed(place: Place, key: Key | None, model: str | Path | None, new_index: bool) -> SealedIndex:
    """`open_sealed`, at a place that is open already."""
    if (sealed := place.manifest()) is None and place.history.had_index:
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


def sketch_of(picture: Image.Image, box: Box | None = None) -> Sketch:
    left, top, right, bottom = box or (0, 0, *picture.size)
    across, down = _MARGIN * (right - left), _MARGIN * (bottom - top)
    inner = left + across, top + down, right - across, bottom - down
    return np.asarray(
        picture.convert("L").resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BILINEAR, inner)
    )


def _frames(picture: Image.Image) -> Iterator[Box]:
    """Where a photo may lie in a screenshot: the large patches that stand out from a plain background."""
    from scipy import ndimage

    small = picture.convert("L")
    small.thumbnail((640, 640))
    grey, scale = np.asarray(small).astype(np.int16), picture.width / small.width
    counts = np.bincount(grey.ravel(), minlength=256)
    for background in np.argsort(-counts)[:_BACKGROUNDS]:
        if counts[background] < _LEAST_SHARE * grey.size:
            return
        # Opening rubs out text and thin lines, which would join the photo to what is around it.
        patches, _ = ndimage.label(ndimage.grey_opening(np.abs(grey - background) > 4, size=(5, 5)))
        sizes, places = np.bincount(patches.ravel())[1:], ndimage.find_objects(patches)
        for patch in np.argsort(-sizes)[:_FRAMES]:
            rows, columns = places[patch]
            if sizes[patch] >= _LEAST_SHARE * grey.size:
                bottom = min(rows.stop * scale, picture.height)
                yield columns.start * scale, rows.start * scale, columns.stop * scale, bottom


def query_sketches(picture: Image.Image) -> UInt8[np.ndarray, "n 16 16"]:
    """The sketch of a picture, and of each photo that it may frame."""
    return np.stack([sketch_of(picture, box) for box in (None, *_frames(picture))])


def _orientations(sketches: UInt8[np.ndarray, "n 16 16"]) -> UInt8[np.ndarray, "8 n 16 16"]:
    """In every quarter turn, mirrored and not."""
    sides = sketches, sketches[..., ::-1]
    return np.stack([np.rot90(side, turns, (-2, -1)) for side in sides for turns in range(4)])


def _edges(sketches: UInt8[np.ndarray, "*n 16 16"]) -> Float[np.ndarray, "*n 480"]:
    """Unit vectors whose product is a correlation. They shrink for a sketch too plain to tell anything."""
    levels, shape = sketches.astype(np.float32), (*sketches.shape[:-2], SKETCH_SIDE * (SKETCH_SIDE - 1))
    steps = np.concatenate([np.diff(levels, axis=axis).reshape(shape) for axis in (-2, -1)], axis=-1)
    # The root keeps one strong edge, such as a horizon, from deciding alone.
    steps = steps / np.sqrt(np.abs(steps) + 2)
    return steps / np.maximum(np.linalg.norm(steps, axis=-1, keepdims=True), 8)


def _lift_copies(
    cosines: Float[np.ndarray, " n"], likeness: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    """Scores, given how the pairs' edges correlate. They are the cosines themselves, but for copies."""
    return cosines + (1 - cosines) * np.interp(likeness, [_MAYBE, _SURELY], [0, 1 - _LEFT])


def _pair_scores(vectors: np.ndarray, sketches: np.ndarray, these: slice, those: slice) -> np.ndarray:
    """The cosines of a tile of pairs, with the copies among each row's best few lifted."""
    scores = vectors[these] @ vectors[those].T
    count, rows = min(_SKETCHED, scores.shape[1]), np.arange(len(scores))
    mine, theirs = _edges(_orientations(sketches[these])), _edges(sketches[those])
    for columns in np.argpartition(scores, -count, axis=1)[:, -count:].T:
        likeness = np.einsum("tne,ne->tn", mine, theirs[columns]).max(axis=0)
        scores[rows, columns] = _lift_copies(scores[rows, columns], likeness)
    return scores


def _groups_of_copies(
    vectors: Float[np.ndarray, "n dim"], sketches: UInt8[np.ndarray, "n 16 16"], threshold: float
) -> list[list[int]]:
    """The rows that scores of `threshold` or more link together. Every pair is compared, in flat memory."""
    from scipy.sparse import coo_array, csgraph

    groups = np.arange(count := len(vectors))
    tiles = [(top, left) for top in range(0, count, _TILE) for left in range(top, count, _TILE)]
    for top, left in tqdm(tiles, "comparing", disable=None, leave=False, delay=1):
        scores = _pair_scores(vectors, sketches, slice(top, top + _TILE), slice(left, left + _TILE))
        # Rounding can leave equal vectors just short of 1.
        first, second = np.nonzero(scores >= threshold - 1e-5)
        if len(first):
            ends = groups[top + first], groups[left + second]
            links = coo_array((np.ones(len(first), bool), ends), (count, count))
            groups = csgraph.connected_components(links, directed=False)[1][groups]
    members: dict[int, list[int]] = {}
    for row in np.flatnonzero(np.bincount(groups)[groups] > 1):
        members.setdefault(groups[row], []).append(int(row))
    return list(members.values())
