"""Who does the matching: a server, or this machine. Neither is trusted."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from evit_base.errors import EvitError
from evit_base.locations import cache_folder
from evit_base.outputs import atomic_file
from evit_jax.client.connection import Connection, ServerError
from evit_jax.client.sealed.storage import is_url, place_name
from evit_jax.shield.enrolment import Legend, legend_of, open_legend
from evit_jax.shield.files import Gallery, Reader, open_gallery
from evit_jax.shield.keys import OwnerKeys
from evit_jax.shield.matching import load_public, write_scores

MAX_ANSWER_BYTES = 1 << 30


class Host(NamedTuple):
    """An open gallery.

    Attributes:
        size: Its items times their dimensions, which sets the time of a query.
        match: Gives a file of scores for a file of queries.
    """

    name: str
    legend: Legend
    size: int
    match: Callable[[bytes], bytes]


@contextmanager
def open_host(
    gallery: str | Path, keys: OwnerKeys, *, token: str | None = None, ca_file: Path | None = None
) -> Iterator[Host]:
    """Opens a server's URL, or a gallery's folder, for which the public key lies beside the secret."""
    if is_url(gallery):
        with Connection(str(gallery), token, ca_file) as connection:
            yield _server(connection, keys)
    else:
        with open_gallery(Path(gallery), keys.fingerprint, keys.name) as opened:
            size = opened.manifest.items * opened.manifest.space.dim
            match = partial(_match_here, opened, Path(keys.name).with_name("public"))
            yield Host(opened.name, legend_of(opened, keys), size, match)


def _match_here(gallery: Gallery, public: Path, queries: bytes) -> bytes:
    if not public.exists():
        raise EvitError(f"there is no public key at {public}: put the host's copy beside the secret")
    reader = Reader(io.BytesIO(queries), "queries", "the query")
    write_scores(scores := io.BytesIO(), gallery, reader, load_public(public))
    return scores.getvalue()


def _server(connection: Connection, keys: OwnerKeys) -> Host:
    def send(queries: bytes) -> bytes:
        return connection.request("POST", "/shield/match", content=queries, limit=MAX_ANSWER_BYTES)

    try:
        answer = connection.json("GET", "/shield")
    except ServerError as error:
        if error.status == 404:
            raise EvitError(f"{connection.url} hosts no gallery: start it with --shield") from error
        raise
    match answer:
        case {"items": int(items), "dim": int(dim)}:
            legend = _legend(connection, str(answer["legend"]), keys) if answer.get("legend") else Legend()
            return Host(connection.url, legend, items * dim, send)
    raise connection.nonsense("it does not describe a gallery")


def _legend(connection: Connection, name: str, keys: OwnerKeys) -> Legend:
    """Fetched once for each change to the gallery, and cached, still sealed."""
    cached = cache_folder() / "legends" / place_name(connection.url)
    with suppress(OSError, EvitError):
        return open_legend(cached.read_bytes(), keys, connection.url, name)
    sealed = connection.request("GET", "/shield/legend", limit=MAX_ANSWER_BYTES)
    legend = open_legend(sealed, keys, connection.url)
    with suppress(OSError), atomic_file(cached, durable=False) as file:
        file.write(sealed)
    return legend
