"""The owner's queries: one ciphertext each."""

from pathlib import Path
from typing import IO

from tqdm import tqdm

from evit_base.outputs import atomic_file
from evit_jax.shield.files import Space, Writer, check_output
from evit_jax.shield.keys import OwnerKeys, load_keys
from evit_jax.shield.vectors import Vectors, load_vectors, tile_query


def encrypt_queries(embeddings: str | Path | Vectors, out: str | Path, keys: str | Path | OwnerKeys) -> int:
    """Writes every row of `embeddings`, encrypted, to the file `out`, and returns how many there are."""
    check_output(Path(out), "queries")
    vectors, keys = load_vectors(embeddings), load_keys(keys)
    with atomic_file(Path(out)) as file:
        write_queries(file, vectors, keys)
    return len(vectors.ids)


def write_queries(file: IO[bytes], vectors: Vectors, keys: OwnerKeys, progress: bool = True) -> None:
    """Each query is two frames: its sealed id, which comes back with its scores, and its ciphertext."""
    inputs, slots = keys.inputs(vectors), keys.scheme.ring.slots
    space = Space(vectors.dim, keys.length(vectors.dim), vectors.origin)
    writer = Writer(
        file, "queries", {"key": keys.fingerprint, **space._asdict(), "queries": len(vectors.ids)}
    )
    for row, name in enumerate(tqdm(vectors.ids, unit="query", disable=None if progress else True)):
        writer.write(keys.seal("query", name))
        writer.write(
            keys.encrypt([tile_query(array[row], slots) * keys.scheme.query_gain for array in inputs])
        )
