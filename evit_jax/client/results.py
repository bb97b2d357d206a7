"""Fetches and decrypts the results of a search."""

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tqdm import tqdm

from evit_base.staging import writing_into
from evit_base.text import printable, printable_name
from evit_jax.cipher.codec import Decrypted, decrypt_bytes
from evit_jax.cipher.decryption import Restoration, stage_photo
from evit_jax.cipher.keys import Key, SharedKeys, WrongKeyError
from evit_jax.cipher.stored import check_place
from evit_jax.client.results_page import Card, card_of, write_results_page
from evit_jax.errors import EvitError
from evit_jax.jpeg.header import is_cipher
from evit_jax.search.protocol import Hit

if TYPE_CHECKING:
    from evit_jax.client.sealed.index import SealedIndex

logger = logging.getLogger(__name__)


class Fetching(Protocol):
    """Any index, as a source of cipher files."""

    def fetch(self, image_id: str) -> bytes: ...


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

    Args:
        index: Where they were found.
        hits: Best first.
        key: The owner's key, or a share file's keys.
        save: A folder for the originals, at their paths. A rendition is announced, and replaces nothing.
        overwrite: Whether they may replace different files there.
        html: A file for a page of them.
        query: The name and bytes of the query, for the top of that page. With no bytes, the name is words.
    """
    opened, cards = Opened(), []
    saved = Restoration(os.path.realpath(save), overwrite) if save else None
    with writing_into(Path(save)) if save else nullcontext():
        for hit in tqdm(hits, unit="file", disable=None, leave=False, delay=1):
            try:
                photo = decrypt_bytes(index.fetch(hit.id), key)
                check_place(key, hit.id, photo.record)
                if saved and _save(photo, saved):
                    opened.renditions.append(hit.id)
            except (EvitError, OSError) as error:
                from evit_jax.client.connection import ServerError

                if isinstance(error, ServerError) and error.status is None:
                    raise
                if isinstance(error, WrongKeyError) and isinstance(key, SharedKeys):
                    opened.unshared.append(hit.id)
                else:
                    opened.failed[hit.id] = error
                cards.append(Card(hit.id, hit.score, note=str(error)))
            else:
                opened.paths[hit.id] = photo.path
                if html:
                    cards.append(card_of(photo.path, photo.data, hit.score))
    _report(opened, len(hits))
    if html:
        write_results_page(html, _query_card(*query, key), cards)
    return opened


def show_thumbnails(index: "SealedIndex", hits: Sequence[Hit], html: Path, query: tuple[str, bytes]) -> None:
    """Writes the page of `open_results` from a sealed index's thumbnails, and so fetches no original."""
    cards = [card_of(index.describe(hit.id)["path"], index.thumbnail(hit.id), hit.score) for hit in hits]
    write_results_page(html, _query_card(*query, index.key), cards)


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


def _query_card(name: str, data: bytes, key: Key) -> Card:
    if not data:
        return Card(printable(name))
    if not is_cipher(data):
        return card_of(name, data)
    try:
        photo = decrypt_bytes(data, key)
    except EvitError:
        return Card(name, note="a cipher file that this key does not open")
    return card_of(photo.path, photo.data)
