"""Searches a gallery that a server hosts: query, match and reveal in one step."""

import io
from pathlib import Path

from tqdm import tqdm

from evit_jax.client.connection import Connection, ServerError
from evit_jax.errors import EvitError
from evit_jax.shield.envelope import Reader
from evit_jax.shield.keys import OwnerKeys, load_keys
from evit_jax.shield.queries import write_queries
from evit_jax.shield.scores import Answer, check_k, read_answers
from evit_jax.shield.vectors import Vectors, load_vectors

# Keeps a request near a megabyte, and its answer within seconds.
QUERIES_A_REQUEST = {"unit": 8, "exact": 2, "paper": 1}
MAX_ANSWER_BYTES = 1 << 30


def search(
    url: str,
    embeddings: str | Path | Vectors,
    keys: str | Path | OwnerKeys,
    k: int = 10,
    *,
    token: str | None = None,
    ca_file: Path | None = None,
) -> list[Answer]:
    """The `k` best matches of each embedding. Only ciphertexts leave this machine."""
    check_k(k)
    vectors, keys = load_vectors(embeddings), load_keys(keys)
    # Refuses a vector that cannot be hashed before any is sent.
    keys.inputs(vectors)
    answers: list[Answer] = []
    size = QUERIES_A_REQUEST[keys.scheme.name]
    with (
        Connection(url, token, ca_file) as server,
        tqdm(total=len(vectors.ids), unit="query", disable=None) as bar,
    ):
        for start in range(0, len(vectors.ids), size):
            part = vectors._replace(
                ids=vectors.ids[start : start + size], unit=vectors.unit[start : start + size]
            )
            write_queries(request := io.BytesIO(), part, keys, progress=False)
            try:
                body = server.request(
                    "POST", "/shield/match", content=request.getvalue(), limit=MAX_ANSWER_BYTES
                )
            except ServerError as error:
                if error.status == 404:
                    raise EvitError(f"{server.url} hosts no gallery: start it with --shield") from error
                raise
            found = list(
                read_answers(Reader(io.BytesIO(body), "scores", f"the answer of {server.url}"), keys, k)
            )
            if [answer.query for answer in found] != part.ids:
                raise server.nonsense("it is for other queries")
            answers += found
            bar.update(len(found))
    return answers
