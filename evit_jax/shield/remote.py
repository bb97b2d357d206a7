"""Searches a gallery, on a server or in a folder: query, match and reveal in one step."""

import io
from pathlib import Path

from tqdm import tqdm

from evit_base.errors import EvitError
from evit_jax.search.protocol import check_k
from evit_jax.shield.files import Reader
from evit_jax.shield.hosts import Host, open_host
from evit_jax.shield.keys import OwnerKeys, load_keys
from evit_jax.shield.queries import write_queries
from evit_jax.shield.scores import Answer, read_answers
from evit_jax.shield.vectors import Vectors, load_vectors

# These keep a request near a megabyte, and its answer within a minute.
QUERIES_A_REQUEST = {"unit": 8, "exact": 2, "paper": 1}
_NUMBERS_A_REQUEST = 10**8


def search(
    url: str | Path,
    embeddings: str | Path | Vectors,
    keys: str | Path | OwnerKeys,
    k: int = 10,
    *,
    token: str | None = None,
    ca_file: Path | None = None,
) -> list[Answer]:
    """The `k` best matches of each embedding, at a URL or in a folder. Only ciphertexts are sent."""
    check_k(k)
    vectors, keys = load_vectors(embeddings), load_keys(keys)
    with open_host(url, keys, token=token, ca_file=ca_file) as host:
        return ask(host, vectors, keys, k)


def ask(host: Host, vectors: Vectors, keys: OwnerKeys, k: int = 10) -> list[Answer]:
    """`search`, of a gallery that is open."""
    check_k(k)
    vectors = host.legend.compress(vectors)
    # Refuses a vector that cannot be hashed before any is sent.
    keys.inputs(vectors)
    answers: list[Answer] = []
    size = max(1, min(QUERIES_A_REQUEST[keys.scheme.name], _NUMBERS_A_REQUEST // max(host.size, 1)))
    with tqdm(total=len(vectors.ids), unit="query", disable=None if len(vectors.ids) > size else True) as bar:
        for start in range(0, len(vectors.ids), size):
            part = vectors._replace(
                ids=vectors.ids[start : start + size], unit=vectors.unit[start : start + size]
            )
            write_queries(request := io.BytesIO(), part, keys, progress=False)
            scores = Reader(
                io.BytesIO(host.match(request.getvalue())), "scores", f"the answer of {host.name}"
            )
            found = list(read_answers(scores, keys, k, host.legend.id_digest))
            if [answer.query for answer in found] != part.ids:
                raise EvitError(f"{scores.name} is for other queries: check that it is an evit server")
            answers += found
            bar.update(len(found))
    return answers
