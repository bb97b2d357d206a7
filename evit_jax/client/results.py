"""Decrypts the results of a search, and draws them for a page."""

import io
import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, Protocol

from PIL import ExifTags, Image
from tqdm import tqdm

from evit_base.errors import EvitError, printable, printable_name
from evit_base.outputs import PRIVATE, check_page, replace_file, writing_into
from evit_jax.cipher.codec import Decrypted, decrypt_bytes
from evit_jax.cipher.decryption import Restoration, stage_photo
from evit_jax.cipher.keys import Key, SharedKeys, WrongKeyError
from evit_jax.cipher.stored import check_place
from evit_jax.client.connection import ServerError
from evit_jax.evaluation.pages import image_uri, render_page
from evit_jax.jpeg.header import LANDSCAPE, is_cipher
from evit_jax.jpeg.rendition import decode
from evit_jax.search.protocol import Hit

logger = logging.getLogger(__name__)

CARD_SIDE = 480
_BODY = """
<style>
.frame { display: grid; place-items: center; height: 12rem; background: #eef1f5; border-radius: .3rem; }
.frame img { max-height: 12rem; }
.frame p { margin: .75rem; overflow: auto; max-height: 10rem; }
figcaption { margin-top: .3rem; }
.name { display: block; color: #1c2330; unicode-bidi: isolate; white-space: pre-wrap; }
</style>
{% macro figure(card, rank=none, score=none) %}
<figure>
<div class="frame">
{% if card.picture %}<img src="{{ card.picture }}" alt="{{ card.path }}">
{% else %}<p class="note">{{ card.error }}</p>
{% endif %}
</div>
<figcaption><span class="name">{{ card.path }}</span>
{% if rank %}{{ rank }}. score {{ "%.3f" | format(score) }}{% endif %}</figcaption>
</figure>
{% endmacro %}
<p class="note">This page holds decrypted pictures. Keep it as private as the photos.</p>
<h2>Query</h2>
{% if query.picture or query.error %}<div class="grid" id="query">{{ figure(query) }}</div>
{% else %}<p class="name" id="query">{{ query.path }}</p>
{% endif %}
<h2>Results</h2>
<div class="grid" id="results">
{% for hit, card in results %}{{ figure(card, loop.index, hit.score) }}
{% else %}<p>No photo was found.</p>{% endfor %}
</div>
"""


class Fetching(Protocol):
    """Any index, as a source of cipher files."""

    def fetch(self, image_id: str) -> bytes: ...


class Card(NamedTuple):
    """A photo as a page shows it. `picture` is a data URI, and `error` says why there is none."""

    path: str
    date: str = ""
    picture: str = ""
    error: str = ""


@dataclass
class Opened:
    """What became of each result, by id.

    Attributes:
        paths: The original relative path of each that was decrypted.
        unshared: Those that a share file has no key for, which is to be expected.
        failed: Those that could not be fetched, decrypted or saved.
        renditions: Those that were saved as small renditions, because their files hold no original.
    """

    paths: dict[str, str] = field(default_factory=dict)
    unshared: list[str] = field(default_factory=list)
    failed: dict[str, Exception] = field(default_factory=dict)
    renditions: list[str] = field(default_factory=list)


def open_results(
    index: Fetching,
    hits: Sequence[Hit],
    key: Key,
    *,
    save: Path | None = None,
    overwrite: bool = False,
    html: Path | None = None,
    query: tuple[str, bytes] = ("", b""),
) -> Opened:
    """Decrypts the hits one at a time. Those that fail are logged, and the rest are done.

    Only their owner can read the files that it writes.

    Args:
        index: Where they were found.
        hits: Best first.
        key: The owner's key, or a share file's keys.
        save: A folder for the originals, at their paths. A rendition is announced, and replaces nothing.
        overwrite: Whether they may replace different files there.
        html: A file for a page of them.
        query: The name and bytes of the query, for the top of that page. With no bytes, the name is words.
    """
    if html:
        check_page(html)
    opened, cards = Opened(), []
    saved = Restoration(os.path.realpath(save), overwrite) if save else None
    with writing_into(Path(save), PRIVATE) if save else nullcontext():
        for hit in tqdm(hits, unit="file", disable=None, leave=False, delay=1):
            try:
                photo = open_photo(hit.id, index.fetch(hit.id), key)
                if saved and _save(photo, saved):
                    opened.renditions.append(hit.id)
            except (EvitError, OSError) as error:
                if isinstance(error, ServerError) and error.status is None:
                    raise
                if isinstance(error, WrongKeyError) and isinstance(key, SharedKeys):
                    opened.unshared.append(hit.id)
                else:
                    opened.failed[hit.id] = error
                cards.append(Card(hit.id, error=str(error)))
            else:
                opened.paths[hit.id] = photo.path
                if html:
                    cards.append(card_of(photo.path, photo.data))
    _report(opened, len(hits))
    if html:
        write_results_page(html, query_card(*query, key), hits, cards)
    return opened


def _save(photo: Decrypted, saved: Restoration) -> bool:
    """Returns whether its name now holds a rendition, and not an original that was there before."""
    saved.finish(stage_photo(photo, saved.out))
    return photo.header.search_only and Path(saved.out, photo.path).read_bytes() == photo.data


def _report(opened: Opened, count: int) -> None:
    errors = list(opened.failed.values())
    if errors and len(errors) == count and all(isinstance(error, WrongKeyError) for error in errors):
        raise errors[0]
    if opened.unshared and len(opened.unshared) == count:
        raise EvitError(
            "none of the results is among the images shared with you: ask the owner to share them"
        )
    for image_id, error in opened.failed.items():
        logger.error("%s: %s", image_id, printable(str(error)))
    for image_id in opened.renditions:
        logger.warning(
            "warning: %s is saved as a small rendition, NOT the original: its cipher file is search-only",
            printable_name(opened.paths[image_id]),
        )
    for image_id in opened.unshared:
        logger.info("%s: not shared with you, so it stays encrypted", image_id)


def open_photo(image_id: str, cipher: bytes, key: Key) -> Decrypted:
    """Raises unless the file verifies, and belongs under that id."""
    photo = decrypt_bytes(cipher, key)
    check_place(key, image_id, photo.record)
    return photo


def date_of(photo: Decrypted) -> str:
    """When the camera says that a photo was taken, or else when its file was last changed."""
    # Pillow raises nearly every built-in exception on broken EXIF, and cameras with no clock write zeros.
    with suppress(Exception):
        exif = Image.open(io.BytesIO(photo.data)).getexif().get_ifd(ExifTags.IFD.Exif)
        return datetime.strptime(exif[ExifTags.Base.DateTimeOriginal][:19], "%Y:%m:%d %H:%M:%S").isoformat()
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromtimestamp(photo.record.mtime_ns // 10**9).isoformat()
    return datetime.min.isoformat()


def small_jpeg(picture: Image.Image, side: int, quality: int = 85) -> bytes:
    """The picture drawn again, so that a page never carries a file's own bytes or metadata."""
    small, jpeg = picture.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.info = {}
    small.save(jpeg, "JPEG", quality=quality, optimize=True)
    return jpeg.getvalue()


def card_of(path: str, photo: bytes, date: str = "", side: int = CARD_SIDE) -> Card:
    """Its picture has at most `side` pixels a side."""
    try:
        picture = decode(photo, margin=side // max(LANDSCAPE))
        return Card(printable(path), date, image_uri(small_jpeg(picture, side)))
    except EvitError as error:
        return Card(printable(path), date, error=printable(str(error)))


def query_card(name: str, query: bytes, key: Key) -> Card:
    """With no bytes, the name is words. A cipher file that the key does not open may still be a query."""
    if is_cipher(query):
        try:
            name, query = decrypt_bytes(query, key)[:2]
        except EvitError:
            return Card(printable(name), error="a cipher file that this key does not open")
    return card_of(name, query) if query else Card(printable(name))


def write_results_page(path: Path, query: Card, hits: Sequence[Hit], cards: Sequence[Card]) -> None:
    page = render_page("Search results", _BODY, query=query, results=list(zip(hits, cards, strict=True)))
    replace_file(path, page.encode(errors="replace"), PRIVATE)
