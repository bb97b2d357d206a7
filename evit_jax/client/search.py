"""Searches an index, on this machine or behind a server, with a photo or a cipher file."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from evit_jax.cipher.codec import encrypt_query
from evit_jax.cipher.keys import Key, OwnerKey
from evit_jax.errors import EvitError
from evit_jax.jpeg.header import (
    DEFAULT_QUALITY,
    DEFAULT_SCHEME,
    HEADER_BYTES,
    MAX_CIPHER_BYTES,
    is_cipher,
    read_scan,
)
from evit_jax.jpeg.rendition import check_file_size
from evit_jax.search.parts import SERVED, is_sealed_index
from evit_jax.search.protocol import Hit, check_k
from input_pipeline.records import Tags

if TYPE_CHECKING:
    from evit_jax.client.sealed.index import SealedIndex

_GIVE = "give the path of one photo or cipher file"


class Searchable(Protocol):
    """What a local index and a server both do."""

    @property
    def query_tags(self) -> Tags: ...

    def search(self, cipher: bytes, k: int = 10, *, rerank: bool = False) -> list[Hit]: ...

    def fetch(self, image_id: str) -> bytes: ...


@contextmanager
def open_index(
    index: str | Path,
    *,
    model: str | Path | None = None,
    token: str | None = None,
    ca_file: Path | None = None,
    allow_paper: bool = False,
    keyless: bool = False,
) -> Iterator[Searchable]:
    """Opens a keyless index: a folder, or a server's URL. Only a folder loads JAX.

    A folder must have been made with `model`, if that is given. A server at which this machine has seen
    a sealed index is refused, unless `keyless`. For the other options see `Connection` and `RemoteIndex`.
    """
    if _is_server(index):
        from evit_jax.client.connection import Connection
        from evit_jax.client.remote import RemoteIndex
        from evit_jax.client.sealed.memory import is_sealed_place

        if model is not None:
            raise EvitError("a server searches with its own model: leave --model out")
        with Connection(str(index), token, ca_file) as connection:
            if is_sealed_place(connection.url) and not keyless:
                raise EvitError(
                    f"{connection.url} has held a sealed index or only sealed files, and a keyless query "
                    "would tell it of your photo: search its sealed index with the owner's --key, "
                    "or pass --keyless to accept that"
                )
            yield RemoteIndex(connection, allow_paper=allow_paper)
    elif is_sealed_index(index):
        raise EvitError(
            f"{index} is a sealed index, which has no keyless search: give the owner's key as --key"
        )
    else:
        from evit_jax.search.index import Index

        with Index.open(index, model) as opened:
            opened.tidy()
            yield opened


@contextmanager
def open_either(
    index: str | Path,
    key: Key | None,
    *,
    sealed: bool = False,
    keyless: bool = False,
    model: str | Path | None = None,
    token: str | None = None,
    ca_file: Path | None = None,
    allow_paper: bool = False,
    new_index: bool = False,
) -> Iterator["SealedIndex | Searchable"]:
    """`open_sealed` or `open_index`. With the owner's key a sealed index wins, unless `keyless`.

    With `sealed`, nothing else will do.
    """
    is_server = _is_server(index)
    is_folder_of_one = not is_server and is_sealed_index(index)
    may_serve_one = isinstance(key, OwnerKey) and (is_server or is_sealed_index(Path(index, SERVED)))
    if sealed or (not keyless and (may_serve_one or is_folder_of_one)):
        from evit_jax.client.sealed.memory import has_seen
        from evit_jax.client.sealed.opening import read_sealed
        from evit_jax.client.sealed.places import open_place

        with open_place(index, token, ca_file) as place:
            manifest = place.manifest()
            if sealed or is_folder_of_one or manifest is not None or (is_server and has_seen(place.name)):
                yield read_sealed(place, manifest, key, model, new_index)
                return
    with open_index(
        index,
        model=model,
        token=token,
        ca_file=ca_file,
        allow_paper=allow_paper,
        keyless=keyless,
    ) as opened:
        yield opened


def _is_server(index: str | Path) -> bool:
    """A folder's search is spared the loading of the HTTP client and the sealed one."""
    if os.path.isdir(index):
        return False
    from evit_jax.client.sealed.places import is_url

    return is_url(index)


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


def search_with(
    index: Searchable, query: bytes, k: int = 10, name: str = "the query", *, rerank: bool = False
) -> list[Hit]:
    """Searches an open index. A photo is encrypted here first; only a cipher JPEG is handed on."""
    check_k(k)
    tags = None if is_cipher(query) else index.query_tags
    try:
        if tags:
            query = encrypt_query(query, tags.scheme or DEFAULT_SCHEME, tags.quality or DEFAULT_QUALITY)
        header, _ = read_scan(query)
    except EvitError as error:
        raise EvitError(f"{name}: {error}") from None
    # An index of the caller's own need not know of re-ranking.
    return index.search(query[: header.jpeg_length], k, **({"rerank": True} if rerank else {}))


def search(
    index: str | Path,
    query: str | Path,
    k: int = 10,
    *,
    token: str | None = None,
    ca_file: Path | None = None,
    allow_paper: bool = False,
    rerank: bool = False,
) -> list[Hit]:
    """The `k` images of a folder or a server that are most like the file `query`, best first."""
    data = read_query(query)
    with open_index(index, token=token, ca_file=ca_file, allow_paper=allow_paper) as opened:
        return search_with(opened, data, k, str(query), rerank=rerank)
