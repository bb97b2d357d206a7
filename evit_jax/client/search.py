"""Opens an index of either kind, in a folder or on a server, and decides whether a keyless query may go."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from evit_base.errors import EvitError
from evit_jax.cipher.codec import decrypt_bytes, encrypt_query
from evit_jax.cipher.keys import Key, OwnerKey
from evit_jax.client.connection import ServerError
from evit_jax.client.results import Card, card_of, date_of, open_photo
from evit_jax.client.sealed.index import Filter, SealedIndex, read_sealed
from evit_jax.client.sealed.storage import Folder, Server, open_place
from evit_jax.jpeg.folder import MAX_ID_BYTES, check_id
from evit_jax.jpeg.header import (
    DEFAULT_QUALITY,
    DEFAULT_SCHEME,
    HEADER_BYTES,
    MAX_CIPHER_BYTES,
    is_cipher,
    read_scan,
)
from evit_jax.jpeg.rendition import check_file_size
from evit_jax.search.protocol import MAX_K, Hit, check_k
from evit_jax.search.store import is_sealed_index
from input_pipeline.records import Tags

_GIVE = "give the path of one photo or cipher file"
_BYTES_A_HIT = 2 * MAX_ID_BYTES + 128
# A server may show so many files as proof, since one or two may have rotted.
_PROOFS = 3


class Ranker(Protocol):
    """What `search.index.Index` and a server both do with cipher files."""

    @property
    def query_tags(self) -> Tags: ...

    def search(self, cipher: bytes, k: int = 10, *, rerank: bool = False) -> list[Hit]: ...

    def fetch(self, image_id: str) -> bytes: ...


class RemoteIndex:
    """A server's keyless index. Every answer is checked before it is used. `open_index` has the options."""

    def __init__(self, server: Server, key: Key | None, *, keyless: bool, allow_paper: bool) -> None:
        self._server, self._connection, self._key = server, server.connection, key
        self._keyless, self._allow_paper = keyless, allow_paper
        self._admit()

    def _admit(self) -> None:
        """A keyless query tells of its photo, so unasked it goes only where photos are kept keyless."""
        info = self._server.info
        if not info["images"] and info.get("sealed_files"):
            raise EvitError(
                f"{self._server.name} holds only sealed files, so no keyless query was sent: give the "
                "owner's key as --key, once evit push --index has sent their index"
            )
        if self._keyless:
            return
        if self._server.history.had_sealed:
            cause, cure = (
                "has held a sealed index or sealed files",
                "search its sealed index with the owner's --key",
            )
        elif not isinstance(self._key, OwnerKey) and info.get("sealed_files"):
            cause, cure = "holds sealed files", "give the key of its keyless files as --key"
        elif isinstance(self._key, OwnerKey) and info["images"] and not self._shows_ours:
            cause, cure = "shows no keyless file under your key", "check the address and the key"
        else:
            return
        raise EvitError(
            f"{self._server.name} {cause}, and a keyless query would tell it of your photo: {cure}, "
            "or pass --keyless to accept that"
        )

    @cached_property
    def _shows_ours(self) -> bool:
        """Whether it hands over a keyless file that verifies under the owner's key, which it cannot forge."""
        assert isinstance(self._key, OwnerKey)
        params = {"keyless": True, "key": self._key.fingerprint.hex(), "limit": _PROOFS}
        files = self._connection.json("GET", "/files", params=params)
        for file in files[:_PROOFS] if isinstance(files, list) else ():
            try:
                if not decrypt_bytes(self.fetch(str(file["id"])), self._key).header.is_sealed:
                    return True
            except (EvitError, LookupError, TypeError) as error:
                if is_outage(error):
                    raise
        return False

    @property
    def query_tags(self) -> Tags:
        """A model that ignores block order ranks a shuffled query alike, so that is what it gets."""
        if not self._server.info.get("uses_positions"):
            return Tags("shuffled", self._server.info["quality"])
        if not self._allow_paper:
            raise EvitError(
                "this server's model needs the paper scheme, which shows the server your query's outlines: "
                "add --allow-paper to accept that"
            )
        return Tags("paper", self._server.info["quality"])

    def search(self, cipher: bytes, k: int = 10, *, rerank: bool = False) -> list[Hit]:
        """Without `rerank`, the server's own default holds. A server with nothing to rank gets no query."""
        # What it holds may have changed since the last query.
        self._server = Server(self._connection)
        self._admit()
        if not (images := self._server.info["images"]):
            return []
        if min(k, images) > MAX_K:
            raise EvitError(f"a server returns at most {MAX_K} results: give a smaller -k")
        k = min(k, MAX_K)
        params = {"k": k} | ({"rerank": True} if rerank else {})
        answer = self._connection.json(
            "POST", "/search", content=cipher, params=params, limit=k * _BYTES_A_HIT
        )
        if not isinstance(answer, list) or len(answer) > k:
            raise self._connection.nonsense(f"it is not a list of at most {k} results")
        hits = [self._hit(result) for result in answer]
        if len({hit.id for hit in hits}) < len(hits):
            raise self._connection.nonsense("it repeats an id")
        return sorted(hits, key=lambda hit: -hit.score)

    def _hit(self, result: object) -> Hit:
        match result:
            case {"id": str(image_id), "score": int(score) | float(score)} if abs(score) <= 1:
                try:
                    return Hit(check_id(image_id), float(score))
                except EvitError:
                    raise self._connection.nonsense("it has an id that no index allows") from None
        raise self._connection.nonsense("a result is not an id with a score from -1 to 1")

    def fetch(self, image_id: str) -> bytes:
        return self._connection.fetch(image_id)


def is_outage(error: Exception) -> bool:
    """Whether the server is to blame, and not one file, so that the next request would fail too."""
    return isinstance(error, ServerError) and error.status in (None, 401, 502, 503, 504)


class KeylessIndex:
    """A keyless index, with the methods of `SealedIndex`. It has no paths or pictures but the files' own."""

    why_no_words = "A keyless index is searched with a photo. For words and filters, make a sealed one."

    def __init__(self, ranker: Ranker, key: Key | None = None, *, rerank: bool = False) -> None:
        self._ranker, self.key, self._rerank, self.fetch = ranker, key, rerank, ranker.fetch

    def by_photo(
        self, photo: bytes, k: int = 10, where: Filter | None = None, name: str = "the query"
    ) -> list[Hit]:
        """A photo is encrypted here first, under a key used once. Only a cipher JPEG is handed on."""
        check_k(k)
        if where:
            raise EvitError(self.why_no_words)
        tags = None if is_cipher(photo) else self._ranker.query_tags
        try:
            if tags:
                photo = encrypt_query(photo, tags.scheme or DEFAULT_SCHEME, tags.quality or DEFAULT_QUALITY)
            header, _ = read_scan(photo)
        except EvitError as error:
            raise EvitError(f"{name}: {error}") from None
        return self._ranker.search(photo[: header.jpeg_length], k, rerank=self._rerank)

    def by_words(self, words: str, k: int = 10, where: Filter | None = None) -> list[Hit]:
        raise EvitError(self.why_no_words)

    def newest(self, where: Filter | None = None) -> list[str]:
        raise EvitError(self.why_no_words)

    def like(self, image_id: str, k: int = 10, where: Filter | None = None) -> list[Hit]:
        cipher = self.fetch(image_id)
        if self.key:
            open_photo(image_id, cipher, self.key)
        return self.by_photo(cipher, k, where)

    def card(self, image_id: str) -> Card:
        if not self.key:
            raise EvitError("a photo is shown only with its key: give --key")
        photo = open_photo(image_id, self.fetch(image_id), self.key)
        return card_of(photo.path, photo.data, date_of(photo))


@contextmanager
def open_index(
    index: str | Path,
    key: Key | None = None,
    *,
    sealed: bool = False,
    keyless: bool = False,
    rerank: bool = False,
    model: str | Path | None = None,
    token: str | None = None,
    ca_file: Path | None = None,
    allow_paper: bool = False,
    new_index: bool = False,
) -> Iterator[SealedIndex | KeylessIndex]:
    """Opens the index in a folder, or at a server's URL. With the owner's key, a sealed one wins.

    Args:
        key: The owner's, or a share file's keys.
        sealed: Takes a sealed index or fails.
        keyless: Takes the keyless index, and queries a server that docs/sealed.md says would be refused.
        rerank: Ranks a keyless index by diffusion.
        model: A keyless folder must have been made with it. For a sealed index, as for `open_sealed`.
        token: For a server.
        ca_file: A certificate to trust.
        allow_paper: Lets a server ask for queries under the `paper` scheme, which shows it their outlines.
        new_index: Accepts a sealed index that does not follow the one that this machine last saw there.
    """
    with open_place(index, token, ca_file) as place:
        only_sealed = sealed or (isinstance(place, Folder) and is_sealed_index(index))
        if only_sealed and keyless:
            raise EvitError("a sealed index has no keyless search: leave --keyless out")
        if only_sealed or (isinstance(key, OwnerKey) and not keyless and place.has_index):
            if rerank:
                raise EvitError("a sealed index is not re-ranked: leave --rerank out")
            yield read_sealed(place, key, model, new_index)
        elif isinstance(place, Server):
            if model is not None:
                raise EvitError("a server searches with its own model: leave --model out")
            remote = RemoteIndex(place, key, keyless=keyless, allow_paper=allow_paper)
            yield KeylessIndex(remote, key, rerank=rerank)
        else:
            from evit_jax.search.index import Index

            with Index.open(index, model) as opened:
                opened.tidy()
                yield KeylessIndex(opened, key, rerank=rerank)


def read_query(query: str | Path) -> bytes:
    """The bytes of a photo or a cipher file, which may come through a pipe."""
    name = os.fspath(query)
    if os.path.isdir(name):
        raise IsADirectoryError(errno.EISDIR, f"the query is a folder: {_GIVE}", name)
    if not os.path.exists(name) and (address := re.match(r"(\w{2,}):/+(?:[^/]*@)?([^?]*)", name)):
        cause = f"the query is an address, and is never downloaded: {_GIVE} on this machine"
        raise FileNotFoundError(errno.ENOENT, cause, f"{address[1]}://{address[2]}")
    try:
        file = open(name, "rb")  # noqa: SIM115
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}, so there is no query: {_GIVE}", name) from None
    with file:
        size = os.fstat(file.fileno()).st_size
        head = file.read(HEADER_BYTES)
        try:
            if not is_cipher(head):
                check_file_size(size)
        except EvitError as error:
            raise EvitError(f"{query}: {error}") from None
        return head + file.read(MAX_CIPHER_BYTES)


def search(
    index: str | Path, query: str | Path, k: int = 10, *, key: Key | None = None, **options: Any
) -> list[Hit]:
    """The `k` photos that are most like the file `query`, best first. `open_index` has the options."""
    photo = read_query(query)
    with open_index(index, key, **options) as opened:
        return opened.by_photo(photo, k, name=str(query))
