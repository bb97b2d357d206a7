"""From one embeddings file to another, in the clear: compressing with a projection, and hashing.

Given identities, a projection is fitted with a loss that is summed over its prefixes (Kusupati and others,
2022). Only that fit loads JAX.
"""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from evit_base.errors import DataError, EvitError
from evit_base.outputs import check_writable
from evit_jax.evaluation.files import check_embeddings_output, write_embeddings
from evit_jax.shield.keys import OwnerKeys, load_keys
from evit_jax.shield.vectors import (
    Projection,
    Vectors,
    as_vectors,
    check_dim,
    load_projection,
    load_vectors,
    principal_projection,
)
from input_pipeline.labels import UNSAID, Labels, Meanings, classes_of, file_key, without_missing
from input_pipeline.tables import read_table, text_column

if TYPE_CHECKING:
    from jaxtyping import Array

logger = logging.getLogger(__name__)

DEFAULT_DIM = 64

IDENTITY_COLUMNS = ("identity", "label")
ID_COLUMNS = ("file", "id")
_LIKE_IDS = re.compile(r"file|path|fname|(^|[ _-])id$|^(image|img|photo)([ _-]?(name|id))?$")

BATCH_IDENTITIES = 64
ROWS_AN_IDENTITY = 4
TEMPERATURE = 0.1
LEARNING_RATE = 0.01
MOST_STEPS = 300
CHECK_EVERY = 10
HELD_OUT_BATCHES = 8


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


class Annotations(NamedTuple):
    """One string for each row of the embeddings, empty where nothing is known. `others` is by column."""

    identities: np.ndarray
    others: dict[str, np.ndarray]


def read_annotations(
    path: str | Path, vectors: Vectors, identity_column: str | None = None, meanings: Meanings = UNSAID
) -> Annotations:
    """Matches rows by the column `file` or `id`, or by another that holds the ids, or else in row order.

    Identities are in `identity_column`, by default `identity` or else `label`. A sealed index's photos
    may be named by their paths.
    """
    identity, columns = _read(path, identity_column)
    if vectors.photos and all(vectors.photos.files.keys().isdisjoint(cells) for cells in columns.values()):
        vectors = vectors._replace(ids=[vectors.photos.files[name][0] for name in vectors.ids])
    id_column = next((name for name in ID_COLUMNS if name in columns and name != identity), None)
    id_column = id_column or _column_of_ids(path, columns, identity, vectors)
    if not (count := len(columns[identity])):
        raise EvitError(f"{path} has a header and no rows: add a row for each embedding")
    classes = classes_of(columns[identity], lambda _: str(path), meanings)
    columns[identity] = [classes[cell] for cell in columns[identity]]
    rows = _rows_by_id(path, columns, id_column, vectors) if id_column else None
    if rows is None:
        if count != len(vectors.ids):
            raise EvitError(
                f"{path} has {count:,} rows and {vectors.name} has {len(vectors.ids):,}: "
                "give one row for each, in order, or ids in both (the column file)"
            )
        logger.info("matching %s to %s in row order", path, vectors.name)
        rows = np.arange(count)
    cells = {name: text_column([*column, ""])[rows] for name, column in columns.items() if name != id_column}
    if unlabelled := int((cells[identity] == "").sum()):
        logger.warning(
            "%d of %d rows have no %s in %s, and are left out", unlabelled, len(rows), identity, path
        )
    return Annotations(cells.pop(identity), {name: without_missing(column) for name, column in cells.items()})


def identity_groups(identities: np.ndarray) -> list[np.ndarray]:
    """The rows of each identity that has two or more, in the order of the identities' first rows."""
    groups: dict[str, list[int]] = {}
    for row, identity in enumerate(identities.tolist()):
        groups.setdefault(identity, []).append(row)
    return [np.array(rows) for identity, rows in groups.items() if identity != "" and len(rows) > 1]


def _read(path: str | Path, identity_column: str | None) -> tuple[str, dict[str, list[str]]]:
    names = (identity_column.strip().lower(),) if identity_column else IDENTITY_COLUMNS
    try:
        columns = read_table(path, [names])
    except DataError as error:
        if f"has no column {names[0]!r}" not in str(error):
            raise
        raise EvitError(
            f"{path} has no column {' or '.join(names)}: name its identities with --identity-column"
        ) from None
    return next(name for name in names if name in columns), columns


def _is_numbered(vectors: Vectors) -> bool:
    return vectors.ids == list(map(str, range(len(vectors.ids))))


def _column_of_ids(
    path: str | Path, columns: dict[str, list[str]], identity: str, vectors: Vectors
) -> str | None:
    """The column, of whatever name, in which most ids stand once. Refuses one that only seems to."""
    others, unmatched = [name for name in columns if name != identity], []
    distinct_rows = len(set(zip(*columns.values(), strict=True)))
    for name in () if _is_numbered(vectors) else others:
        files = list({file_key(cell) for cell in columns[name]})
        found = np.count_nonzero(Labels(str(path), files, [], {}).rows_of(vectors.ids) >= 0)
        if len(files) == distinct_rows and 2 * found > min(len(files), len(vectors.ids)):
            return name
        if len(files) == distinct_rows and _LIKE_IDS.search(name):
            unmatched.append(name)
    if unmatched:
        raise _no_ids(path, unmatched[0], vectors)
    return None


def _no_ids(path: str | Path, column: str, vectors: Vectors) -> EvitError:
    return EvitError(
        f"the column {column} of {path} does not name the ids of {vectors.name}, such as {vectors.ids[0]!r}: "
        "give the labels of these embeddings, or drop that column to match in row order"
    )


def _rows_by_id(
    path: str | Path, columns: dict[str, list[str]], id_column: str, vectors: Vectors
) -> np.ndarray | None:
    """The CSV's row for each embedding, or -1. None if row order is the only thing to go by."""
    files = [file_key(name) for name in columns[id_column]]
    # Ids such as 1..n beside rows numbered from 0 would otherwise match, each one row off.
    if _is_numbered(vectors) and not set(files) <= set(vectors.ids) and len(files) == len(vectors.ids):
        return None
    seen: dict[str, tuple[str, ...]] = {}
    for file, *cells in zip(
        files, *(cells for name, cells in columns.items() if name != id_column), strict=True
    ):
        if file and seen.setdefault(file, tuple(cells)) != tuple(cells):
            raise EvitError(f"{path} has two different rows for {file!r}: keep one")
    rows = Labels(str(path), files, [], {}).rows_of(vectors.ids)
    if (rows < 0).all():
        raise _no_ids(path, id_column, vectors)
    return rows


def prefixes(dim: int) -> list[int]:
    """8, 16, 32 and so on, and `dim` itself."""
    return [*(2**power for power in range(3, (dim - 1).bit_length())), dim]


def matryoshka_loss(
    weights: 'Float[Array, "wide dim"]', centred: 'Float[Array, "batch wide"]', rows: 'Int[Array, " batch"]'
) -> 'Float[Array, ""]':
    """The sum over prefixes of -log P(a row's soft nearest neighbour has its identity).

    Each run of `ROWS_AN_IDENTITY` is one identity. `rows` tells a row that was drawn twice from a neighbour.
    There are no class weights, so the same loss can be measured on identities that are held out.
    """
    import jax.numpy as jnp
    import optax

    identity = jnp.arange(len(rows)) // ROWS_AN_IDENTITY
    others = rows[:, None] != rows[None, :]
    positives = others & (identity[:, None] == identity[None, :])
    projected, total = centred @ weights, jnp.zeros(())
    for size in prefixes(weights.shape[1]):
        unit = projected[:, :size] / optax.safe_norm(projected[:, :size], 1e-12, axis=1, keepdims=True)
        # Cosines are bounded, so the exponential cannot overflow.
        similarity = jnp.exp(unit @ unit.T / TEMPERATURE)
        total += jnp.mean(jnp.log((similarity * others).sum(axis=1) / (similarity * positives).sum(axis=1)))
    return total


def fit_projection(vectors: Vectors, groups: Sequence[np.ndarray], dim: int, seed: int = 0) -> Projection:
    """Trains from principal components on `groups`, the rows of each identity.

    Training soon fits these identities at the cost of all others. So a first run finds the number of steps
    that is best for a held-out quarter of them, and a second trains that long on all.
    """
    import jax
    import optax

    check_dim(vectors, dim)
    if len(groups) < 2:
        raise EvitError("fitting needs at least 2 identities with 2 or more rows each: check the labels")
    generator, optimiser, loss = np.random.default_rng(seed), optax.scale_by_adam(), jax.jit(matryoshka_loss)

    @jax.jit
    def step(weights: jax.Array, state: Any, *batch: jax.Array) -> tuple[jax.Array, Any]:
        direction, state = optimiser.update(jax.grad(matryoshka_loss)(weights, *batch), state)
        # Adam moves every entry alike, and a unit column's entries shrink as it grows longer.
        return weights - LEARNING_RATE / len(weights) ** 0.5 * direction, state

    def train(
        groups: Sequence[np.ndarray], steps: int, validation: Sequence[np.ndarray] = ()
    ) -> tuple[Projection, list[float]]:
        """The projection after `steps`, and the loss on `validation` every `CHECK_EVERY` steps."""
        known = vectors.unit[np.concatenate(groups)]
        mean = known.mean(axis=0)
        known -= mean
        weights = jax.numpy.asarray(np.linalg.eigh(known.T @ known)[1][:, ::-1][:, :dim])
        state, losses = optimiser.init(weights), []
        for number in range(steps):
            if validation and number % CHECK_EVERY == 0:
                losses.append(sum(float(loss(weights, vectors.unit[r] - mean, r)) for r in validation))
            rows = _batch(groups, generator)
            weights, state = step(weights, state, vectors.unit[rows] - mean, rows)
        return Projection(mean, np.asarray(weights), vectors.origin), losses

    shuffled = [groups[index] for index in generator.permutation(len(groups))]
    held = max(2, len(groups) // 4)
    # Two or three identities leave none to hold out, and keep their principal components.
    steps = 0
    if len(groups) >= 4:
        validation = [_batch(shuffled[:held], generator) for _ in range(HELD_OUT_BATCHES)]
        steps = CHECK_EVERY * int(np.argmin(train(shuffled[held:], MOST_STEPS, validation)[1]))
    return train(shuffled, steps)[0]


def _batch(groups: Sequence[np.ndarray], generator: np.random.Generator) -> Int[np.ndarray, " batch"]:
    chosen = generator.choice(len(groups), min(len(groups), BATCH_IDENTITIES), replace=False)
    drawn = (
        generator.choice(groups[i], min(len(groups[i]), ROWS_AN_IDENTITY), replace=False) for i in chosen
    )
    return np.concatenate([np.resize(rows, ROWS_AN_IDENTITY) for rows in drawn])
