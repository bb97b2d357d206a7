"""What the page asks of an index, answered for each of the two kinds. Nothing here touches a disk."""

from abc import ABC, abstractmethod
from typing import Any

from evit_base.text import printable
from evit_jax.cipher.codec import Decrypted, decrypt_bytes
from evit_jax.cipher.keys import Key
from evit_jax.cipher.stored import check_place
from evit_jax.client.connection import ServerError
from evit_jax.client.results import Fetching
from evit_jax.client.results_page import card_of
from evit_jax.client.sealed.filters import Filter
from evit_jax.client.sealed.index import SealedIndex
from evit_jax.client.search import Searchable, search_with
from evit_jax.errors import EvitError
from evit_jax.evaluation.pages import image_uri
from evit_jax.jpeg.header import is_cipher
from evit_jax.search.protocol import Hit

MAX_RESULTS = 300

_KEYLESS = "A keyless index is searched with a photo. For words and filters, make a sealed one with siglip."
_PHOTOS_ONLY = "This index's model reads no words, so search with a photo. For words, make one with siglip."


def is_outage(error: Exception) -> bool:
    """Whether the server is to blame, and not one file, so that the next request would fail too."""
    return isinstance(error, ServerError) and error.status in (None, 401, 502, 503, 504)


class Library(ABC):
    """An open index with its key. Searches give at most `MAX_RESULTS` hits, best first."""

    def __init__(self, index: Fetching, key: Key) -> None:
        self._fetch, self._key = index.fetch, key

    @abstractmethod
    def about(self) -> dict[str, Any]:
        """`sealed`; `no_words`, the reason if it reads none; and a sealed index's `photos` and `model`."""

    @abstractmethod
    def newest(self, where: Filter | None) -> list[str]:
        """Every id that passes the filter, latest date first."""

    @abstractmethod
    def by_words(self, words: str, where: Filter | None) -> list[Hit]: ...

    @abstractmethod
    def by_photo(self, photo: bytes, where: Filter | None) -> list[Hit]: ...

    @abstractmethod
    def like(self, image_id: str, where: Filter | None) -> list[Hit]: ...

    @abstractmethod
    def card(self, image_id: str) -> dict[str, str]:
        """The photo's `path`, its `date` if known, and its `picture` or the `error` that stands for it."""

    def original(self, image_id: str) -> Decrypted:
        return self._open(image_id, self._fetch(image_id))

    def preview(self, name: str, query: bytes) -> str:
        """A query's picture. A cipher file that the key does not open has none, but may still be a query."""
        if is_cipher(query):
            try:
                query = decrypt_bytes(query, self._key).data
            except EvitError:
                return ""
        card = card_of(name, query)
        if not card.picture:
            raise EvitError(f"{name}: {card.note}")
        return card.picture

    def _open(self, image_id: str, cipher: bytes) -> Decrypted:
        photo = decrypt_bytes(cipher, self._key)
        check_place(self._key, image_id, photo.record)
        return photo


class SealedLibrary(Library):
    """Ranks here, and fetches only thumbnails until an original is asked for."""

    def __init__(self, index: SealedIndex, key: Key) -> None:
        super().__init__(index, key)
        self._index = index

    def about(self) -> dict[str, Any]:
        return {
            "sealed": True,
            "no_words": "" if self._index.reads_words else _PHOTOS_ONLY,
            "photos": len(self._index.ids),
            "model": printable(self._index.model_name.rpartition("/")[2]),
        }

    def newest(self, where: Filter | None) -> list[str]:
        by_path = sorted(self._index.allowed(where).tolist(), key=self._index.paths.__getitem__)
        by_date = sorted(by_path, key=self._index.dates.__getitem__, reverse=True)
        return [self._index.ids[row] for row in by_date]

    def by_words(self, words: str, where: Filter | None) -> list[Hit]:
        return self._index.by_words(words, MAX_RESULTS, where)

    def by_photo(self, photo: bytes, where: Filter | None) -> list[Hit]:
        return self._index.by_photo(photo, MAX_RESULTS, where)

    def like(self, image_id: str, where: Filter | None) -> list[Hit]:
        return self._index.like(image_id, MAX_RESULTS, where)

    def card(self, image_id: str) -> dict[str, str]:
        row = self._index.row(image_id)
        facts = {"path": printable(self._index.paths[row]), "date": self._index.dates[row]}
        try:
            return facts | {"picture": image_uri(self._index.thumbnail(image_id))}
        except EvitError as error:
            if is_outage(error):
                raise
            return facts | {"error": printable(str(error))}


class KeylessLibrary(Library):
    """Asks the index to rank, and decrypts each file that is shown, since it has no other path or picture."""

    def __init__(self, index: Searchable, key: Key) -> None:
        super().__init__(index, key)
        self._index = index

    def about(self) -> dict[str, Any]:
        return {"sealed": False, "no_words": _KEYLESS}

    def newest(self, where: Filter | None) -> list[str]:
        raise EvitError(_KEYLESS)

    def by_words(self, words: str, where: Filter | None) -> list[Hit]:
        raise EvitError(_KEYLESS)

    def by_photo(self, photo: bytes, where: Filter | None) -> list[Hit]:
        if where:
            raise EvitError(_KEYLESS)
        return search_with(self._index, photo, MAX_RESULTS)

    def like(self, image_id: str, where: Filter | None) -> list[Hit]:
        cipher = self._fetch(image_id)
        self._open(image_id, cipher)
        return self.by_photo(cipher, where)

    def card(self, image_id: str) -> dict[str, str]:
        photo = self.original(image_id)
        card = card_of(photo.path, photo.data)
        return {"path": card.name} | ({"picture": card.picture} if card.picture else {"error": card.note})
