"""The owner's last step: decrypting scores and ranking them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from evit_base.errors import EvitError
from evit_jax.search.protocol import Hit, check_k
from evit_jax.shield.enrolment import digest_of_ids
from evit_jax.shield.files import MAX_DIM, BlockLayout, Reader, open_envelope
from evit_jax.shield.keys import OwnerKeys, load_keys
from evit_jax.shield.vectors import item_parts

# Later digits would show CKKS's noise, from which a host could work out the secret key.
DECIMALS = 6
# No cosine is this large, even by the paper's polynomial, and nearly every garbled one is.
LARGEST_SCORE = 2.0


class Answer(NamedTuple):
    """A query's id and its matches, best first."""

    query: str
    matches: list[Hit]


def reveal(scores: str | Path, keys: str | Path | OwnerKeys, k: int = 10) -> list[Answer]:
    """The `k` best matches of each query in a file that `match` wrote, in the queries' order."""
    keys = load_keys(keys)
    with open_envelope(Path(scores), "scores") as reader:
        return list(read_answers(reader, keys, k))


def read_answers(reader: Reader, keys: OwnerKeys, k: int, id_digest: str = "") -> Iterator[Answer]:
    """Keeps only the best `k` so far. With a legend's `id_digest`, every item must be scored once."""
    check_k(k)
    reader.check_key(keys.fingerprint, keys.name)
    count, size, length = reader.count("queries"), reader.count("pass"), reader.count("length", MAX_DIM)
    for start in range(0, count, size):
        answers = [Answer(keys.unseal("query", reader), []) for _ in range(min(size, count - start))]
        scored: list[str] = []
        for _ in range(reader.count("blocks")):
            ids = keys.unseal("ids", reader)
            scored += ids if id_digest else ()
            for answer in answers:
                scores = _cosines(reader, keys, BlockLayout(keys.scheme.ring.slots, length, len(ids)))
                best = np.argsort(-scores, kind="stable")[:k]
                answer.matches.extend(Hit(ids[item], float(scores[item])) for item in best)
                answer.matches.sort(key=lambda match: -match.score)
                del answer.matches[k:]
        if id_digest and digest_of_ids(scored) != id_digest:
            raise EvitError(
                f"{reader.name} leaves out or adds items: unless the gallery was being changed just now, "
                "copy all of it to its host again"
            )
        yield from answers
    reader.finish()


def _cosines(reader: Reader, keys: OwnerKeys, layout: BlockLayout) -> Float[np.ndarray, " items"]:
    ring = keys.scheme.ring
    dots, *squares = (
        keys.cipher.decrypt(ring.read_ciphertext(reader, ring.last_depth))
        for _ in range(keys.scheme.answer_parts)
    )
    parts = item_parts(dots, layout) / keys.scheme.query_gain
    # In the paper's scheme the host has summed the parts already, into the first.
    scores = parts[0] if keys.scheme.name == "paper" else parts.sum(axis=0)
    if squares:
        products = item_parts(squares[0], layout).sum(axis=0) * sum(squares[1][: layout.width])
        with np.errstate(all="ignore"):
            scores = scores / np.sqrt(products)
    if not (np.abs(scores) < LARGEST_SCORE).all():
        raise EvitError(
            f"{reader.name} does not decrypt to cosines: the host computed them wrongly; ask again"
        )
    return scores.round(DECIMALS) + 0.0
