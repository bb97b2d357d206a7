"""From one embeddings file to another, in the clear: compressing with a projection, and hashing."""

from pathlib import Path

from evit_base.errors import EvitError
from evit_base.outputs import check_writable
from evit_jax.evaluation.files import check_embeddings_output, write_embeddings
from evit_jax.shield.keys import OwnerKeys, load_keys
from evit_jax.shield.vectors import Vectors, as_vectors, load_projection, load_vectors, principal_projection
from input_pipeline.labels import UNSAID, Meanings

DEFAULT_DIM = 64


def compress(
    embeddings: str | Path | Vectors,
    out: str | Path,
    *,
    labels: str | Path | None = None,
    projection: str | Path | None = None,
    dim: int | None = None,
    identity_column: str | None = None,
    meanings: Meanings = UNSAID,
    seed: int = 0,
) -> Path:
    """Writes smaller embeddings to `out`, and returns the path of the projection that made them.

    With `labels` it fits a projection of `dim` outputs (by default 64) and saves it as `projection`, by
    default `NAME.projection.safetensors` beside `out`. Without, it applies `projection`, or its first `dim`.
    With `dim` alone it fits a `principal_projection`, and saves it under the default name.
    """
    out = Path(out)
    check_embeddings_output(out, _files(embeddings, labels, projection))
    if labels is None and projection is None and dim is None:
        raise EvitError("give --labels CSV or --dim N to fit a projection, or --projection FILE to apply one")
    path = Path(projection or out.with_suffix(".projection.safetensors"))
    if path.resolve() == out.resolve():
        raise EvitError(f"{out} is named for both the embeddings and the projection: give each its own file")
    vectors = load_vectors(embeddings)
    if labels is None and projection is not None:
        compressed = load_projection(path).apply(vectors, dim)
    else:
        # A gallery made with the old projection could never be searched again.
        if path.exists():
            raise EvitError(f"{path} exists: apply it with --projection and no --labels, or name a new file")
        check_writable(path.parent)
        dim = min(DEFAULT_DIM, vectors.dim) if dim is None else dim
        if labels is None:
            fitted = principal_projection(vectors, dim)
        else:
            from evit_jax.shield.matryoshka import fit_projection, identity_groups, read_annotations

            groups = identity_groups(read_annotations(labels, vectors, identity_column, meanings).identities)
            fitted = fit_projection(vectors, groups, dim, seed)
        compressed = fitted.apply(vectors)
        fitted.save(path)
    write_embeddings(out, compressed.ids, compressed.unit, compressed.metadata)
    return path


def hash_embeddings(embeddings: str | Path | Vectors, out: str | Path, keys: str | Path | OwnerKeys) -> int:
    """Writes unencrypted PolyProtect templates, at unit length, and returns how many there are."""
    check_embeddings_output(out, _files(embeddings))
    vectors, keys = load_vectors(embeddings), load_keys(keys)
    if keys.polyprotect is None:
        raise EvitError(f"{keys.name} has no PolyProtect key: make keys with keygen --polyprotect clear")
    hashes = as_vectors(keys.polyprotect(vectors.unit), vectors.ids, name=f"the hash of {vectors.name}")
    write_embeddings(out, hashes.ids, hashes.unit, vectors.origin | {"hash": keys.fingerprint})
    return len(hashes.ids)


def _files(*sources: str | Path | Vectors | None) -> list[str | Path]:
    return [source for source in sources if isinstance(source, str | Path)]
