"""Scores embedding files and trained models against labels."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from evit_base.locations import bucket_path, is_remote, locate
from evit_jax.errors import EvitError
from evit_jax.evaluation.cautions import check_vectors, count_trained_on, warn_of_lone_images
from evit_jax.evaluation.files import Embeddings, ids_path, read_embeddings
from evit_jax.evaluation.metrics import Measures, mean_scores, measure
from evit_jax.evaluation.provenance import read_provenance, workdir_of
from evit_jax.evaluation.selection import catalogue_labels, scored_entries
from evit_jax.jpeg.folder import iter_cipher_ids, refuse_only_sealed
from input_pipeline.labels import Labels, read_labels
from input_pipeline.records import FeatureStore
from input_pipeline.store import open_features
from input_pipeline.tables import text_column

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Run:
    """The rows of one embeddings file that are scored, in the label file's order.

    Attributes:
        name: The shortest end of the file's path that tells it from the runs beside it.
        workdir: The training run whose model made the file, if it says.
        queries, rerank: As `metrics.measure` takes them.
        trained_on: How many of the rows that model was trained on.
    """

    name: str
    embeddings: np.ndarray
    labels: np.ndarray
    workdir: Path | None = None
    queries: np.ndarray | None = None
    rerank: bool = False
    trained_on: int = 0

    @cached_property
    def measures(self) -> Measures:
        return measure(self.embeddings, self.labels, self.queries, rerank=self.rerank)

    @property
    def query_scores(self) -> dict[str, np.ndarray]:
        return self.measures.scores

    @property
    def query_labels(self) -> np.ndarray:
        return self.labels if self.queries is None else self.labels[self.queries]

    @property
    def scores(self) -> dict[str, float]:
        return mean_scores(self.query_scores, self.query_labels)

    def class_scores(self) -> tuple[list[str], np.ndarray, dict[str, np.ndarray]]:
        """The queries' classes, the number of queries in each, and each score's mean for each."""
        classes, members, sizes = np.unique(self.query_labels, return_inverse=True, return_counts=True)
        means = {name: np.bincount(members, values) / sizes for name, values in self.query_scores.items()}
        return classes.tolist(), sizes, means


def evaluate(
    embeddings: str | Path,
    labels: str | Path | None = None,
    split_column: str | None = None,
    split: str | None = None,
    *,
    data: str | Path | None = None,
    rerank: bool = False,
) -> dict[str, float]:
    """The mean of each score of `metrics.measure`, with the numbers of `queries` and `classes`.

    `load_runs` describes the arguments, and gives what `summary.summarise` needs for intervals and classes.
    """
    return load_runs([embeddings], labels, split_column, split, data=data, rerank=rerank)[0].scores


def load_runs(
    paths: Sequence[str | Path],
    labels: str | Path | Labels | None = None,
    split_column: str | None = None,
    split: str | None = None,
    *,
    data: str | Path | None = None,
    rerank: bool = False,
) -> list[Run]:
    """Joins each embeddings file to the labels. A row that one lacks is left out of all, with a warning.

    Args:
        paths: Embeddings files, or the folders of trained models, which embed `data`.
        labels: A label file. Without one, the labels and the split are those of `data`.
        split: The rows to rank against each other. Without it, `query` rows are ranked against `gallery`
            rows if there are any, and otherwise it is `test`. With no split column every row is a test row.
        data: Features. For a workdir, the default is those that it was trained on.
        rerank: By diffusion over the gallery's neighbours.
    """
    for folder in filter(os.path.isdir, [*paths, data] if data else paths):
        with suppress(OSError):
            refuse_only_sealed(folder, iter_cipher_ids(folder))
    paths_once = list(
        dict.fromkeys(locate(path) if is_remote(path) else Path(path).resolve() for path in paths)
    )
    models = [path for path in paths_once if path.is_dir()]
    store = _features(data, models[0]) if models else open_features(data) if data else None
    table = _table(labels, split_column, store)
    wanted, queries = scored_entries(table, split)
    files = [
        _embedded(path, store, table, wanted) if store and path in models else read_embeddings(path)
        for path in paths_once
    ]
    rows = np.stack(
        [_rows_of(wanted, table, file, path) for file, path in zip(files, paths_once, strict=True)]
    )
    present = (rows >= 0).all(axis=0)
    classes = text_column([table.labels[entry] for entry in wanted[present]])
    queries = None if queries is None else queries[present]
    warn_of_lone_images(classes, queries)
    runs = []
    for name, path, file, own in zip(short_names(paths_once), paths_once, files, rows, strict=True):
        ids, vectors = file.ids[own[present]], file.embeddings[own[present]]
        check_vectors(path, ids, vectors, classes)
        noted = file.metadata.get("workdir")
        workdir = workdir_of(path) if path in models else noted and (path.parent / str(noted)).resolve()
        seen = count_trained_on(name, ids, workdir or None)
        runs.append(Run(name, vectors, classes, workdir or None, queries, rerank, seen))
    return runs


def short_names(paths: Sequence[Path]) -> list[str]:
    """The last parts of distinct paths: as few as tell them all apart."""
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = [Path(*path.parts[-depth:]).as_posix() for path in paths]
        if len(set(names)) == len(names):
            break
    return names


def _features(data: str | Path | None, model: Path) -> FeatureStore:
    if not (place := data or read_provenance(workdir_of(model)).features):
        raise EvitError(f"{model} is a folder: for a model, give the features to embed as --data")
    if not data and not (bucket_path(place) or os.path.exists(place)):
        raise EvitError(f"the features that {model} was trained on have left {place}: give them as --data")
    return open_features(place)


def _table(
    labels: str | Path | Labels | None, split_column: str | None, store: FeatureStore | None
) -> Labels:
    if labels is not None:
        return labels if isinstance(labels, Labels) else read_labels(labels, split_column)
    if store is None or store.catalogue.labels is None or split_column:
        raise EvitError("this needs a label file: give --labels, such as the cipher folder's labels.csv")
    return catalogue_labels(store.catalogue)


def _embedded(model: Path, store: FeatureStore, table: Labels, wanted: np.ndarray) -> Embeddings:
    from evit_jax.evaluation.embedder import Embedder
    from evit_jax.models.saved import load_model

    embedder = Embedder(load_model(model))
    embedder.model.check_features(store.tags)
    rows = np.flatnonzero(np.isin(table.rows_of(store.catalogue.ids.tolist()), wanted))
    vectors = embedder.embed_rows(store, rows) if len(rows) else np.empty((0, embedder.dim), np.float32)
    return Embeddings(store.catalogue.ids[rows], vectors, {})


def _rows_of(entries: np.ndarray, table: Labels, file: Embeddings, path: Path) -> np.ndarray:
    """The row of `file` for each of the label file's `entries`, or -1."""
    entry_of_row = table.rows_of(file.ids.tolist())
    known = np.flatnonzero(entry_of_row >= 0)
    repeated = entries[np.bincount(entry_of_row[known], minlength=len(table.files))[entries] > 1]
    if len(repeated):
        raise EvitError(f"{path} holds {table.files[repeated[0]]} more than once: keep one row for each id")
    row_of_entry = np.full(len(table.files), -1)
    row_of_entry[entry_of_row[known]] = known
    rows = row_of_entry[entries]
    missing = entries[rows < 0]
    if len(missing) == len(entries):
        if file.metadata.get("numbered"):
            raise EvitError(f"{path} has no ids beside it: write one id a line to {ids_path(path)}")
        raise EvitError(
            f"{path} has none of the rows to score in {table.source}, such as {table.files[missing[0]]}: "
            "give the labels.csv in the cipher folder that was embedded, which names files by id "
            "(for plain photos, labels that name them by their paths in the folder)"
        )
    if len(missing):
        logger.warning(
            "warning: %d of %d rows, such as %s, have no embedding in %s and are not scored",
            *(len(missing), len(entries), table.files[missing[0]], path),
        )
    return rows
