"""Who does the matching: a server, or this machine. Neither is trusted."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from evit_base.atomic import atomic_file
from evit_base.locations import cache_folder
from evit_jax.client.connection import Connection, ServerError
from evit_jax.client.sealed.places import is_url, place_name
from evit_jax.errors import EvitError
from evit_jax.shield.ckks import load_public
from evit_jax.shield.enrolment import Legend, legend_of, open_legend
from evit_jax.shield.files import Gallery, Reader, open_gallery
from evit_jax.shield.keys import OwnerKeys
from evit_jax.shield.matching import write_scores

MAX_ANSWER_BYTES = 1 << 30


class Host(Protocol):
    """An open gallery. `numbers` is its items times their dimensions, which sets the time of a query."""

    @property
    def name(self) -> str: ...

    @property
    def legend(self) -> Legend: ...

    @property
    def numbers(self) -> int: ...

    def match(self, queries: bytes) -> bytes:
        """A file of scores, for a file of queries."""


class _Folder(NamedTuple):
    name: str
    legend: Legend
    numbers: int
    gallery: Gallery
    public: Path

    def match(self, queries: bytes) -> bytes:
        if not self.public.exists():
            raise EvitError(f"there is no public key at {self.public}: put the host's copy beside the secret")
        reader = Reader(io.BytesIO(queries), "queries", "the query")
        write_scores(scores := io.BytesIO(), self.gallery, reader, load_public(self.public))
        return scores.getvalue()


class _Server:
    def __init__(self, connection: Connection, keys: OwnerKeys) -> None:
        self.name, self._connection = connection.url, connection
        try:
            answer = connection.json("GET", "/shield")
        except ServerError as error:
            if error.status == 404:
                raise EvitError(f"{self.name} hosts no gallery: start it with --shield") from error
            raise
        match answer:
            case {"items": int(items), "dim": int(dim)}:
                self.numbers = items * dim
            case _:
                raise connection.nonsense("it does not describe a gallery")
        self.legend = self._legend(str(answer["legend"]), keys) if answer.get("legend") else Legend()

    def _legend(self, name: str, keys: OwnerKeys) -> Legend:
        """Fetched once for each change to the gallery, and cached, still sealed."""
        cached = cache_folder() / "legends" / place_name(self.name)
        with suppress(OSError, EvitError):
            return open_legend(cached.read_bytes(), keys, self.name, name)
        sealed = self._connection.request("GET", "/shield/legend", limit=MAX_ANSWER_BYTES)
        legend = open_legend(sealed, keys, self.name)
        with suppress(OSError), atomic_file(cached, durable=False) as file:
            file.write(sealed)
        return legend

    def match(self, queries: bytes) -> bytes:
        return self._connection.request("POST", "/shield/match", content=queries, limit=MAX_ANSWER_BYTES)


@contextmanager
def open_host(
    gallery: str | Path, keys: OwnerKeys, *, token: str | None = None, ca_file: Path | None = None
) -> Iterator[Host]:
    """Opens a server's URL, or a gallery's folder, for which the public key lies beside the secret."""
    if is_url(gallery):
        with Connection(str(gallery), token, ca_file) as connection:
            yield _Server(connection, keys)
    else:
        with open_gallery(Path(gallery), keys.fingerprint, keys.name) as opened:
            numbers = opened.manifest.items * opened.manifest.space.dim
            public = Path(keys.name).with_name("public")
            yield _Folder(opened.name, legend_of(opened, keys), numbers, opened, public)
