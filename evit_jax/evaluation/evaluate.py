"""Scores embedding files and trained models against labels."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evit_base.errors import EvitError, printable
from evit_base.locations import bucket_path, is_remote, locate
from evit_jax.evaluation.files import ids_path, read_columns, read_embeddings
from evit_jax.evaluation.metrics import Measures, mean_scores, measure, query_rows, tied_rows
from evit_jax.evaluation.provenance import (
    COPY,
    TRAINED_ON,
    UNSEEN,
    features_fingerprint,
    read_provenance,
    workdir_of,
)
from evit_jax.jpeg.folder import iter_cipher_ids, photo_of, refuse_only_sealed
from input_pipeline.labels import Labels, file_key, read_labels
from input_pipeline.records import Catalogue, FeatureStore
from input_pipeline.store import open_features
from input_pipeline.tables import text_column

logger = logging.getLogger(__name__)

# Public datasets hold a few copies of a photo, under two labels or in two splits. They are part of the task.
_USUAL_COPIES = 0.05
_COLUMNS_MOVED_AT_ONCE = 16


class Embedded(NamedTuple):
    """Vectors by id, and what each photo is to their model, as `Provenance.marks` says."""

    ids: np.ndarray
    vectors: np.ndarray
    marks: np.ndarray
    workdir: Path | None = None
    is_numbered: bool = False


@dataclass(frozen=True, eq=False)
class Run:
    """The rows of one embeddings file that are scored, in the label file's order.

    Attributes:
        name: The shortest end of the file's path that tells it from the runs beside it.
        workdir: The training run whose model made the file, if it says.
        queries, rerank, sample, shuffle_ties: As `metrics.measure` takes them.
        trained_on: How many of the rows that model was trained on.
    """

    name: str
    embeddings: np.ndarray
    labels: np.ndarray
    workdir: Path | None = None
    queries: np.ndarray | None = None
    rerank: bool = False
    trained_on: int = 0
    sample: int | None = None
    shuffle_ties: bool = False

    @cached_property
    def measures(self) -> Measures:
        return measure(
            self.embeddings,
            self.labels,
            self.queries,
            rerank=self.rerank,
            sample=self.sample,
            shuffle_ties=self.shuffle_ties,
        )

    @property
    def query_scores(self) -> dict[str, np.ndarray]:
        return self.measures.scores

    @property
    def query_labels(self) -> np.ndarray:
        return self.labels[query_rows(len(self.labels), self.queries, self.sample)]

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
    queries: int | None = None,
    trained_on: bool = False,
) -> dict[str, float]:
    """The mean of each score of `metrics.measure`, with the numbers of `queries` and `classes`.

    `load_runs` describes the arguments, and gives what `summary.summarise` needs for intervals and classes.
    """
    (run,) = load_runs(
        [embeddings],
        labels,
        split_column,
        split,
        data=data,
        rerank=rerank,
        queries=queries,
        trained_on=trained_on,
    )
    return run.scores


def load_runs(
    paths: Sequence[str | Path],
    labels: str | Path | Labels | None = None,
    split_column: str | None = None,
    split: str | None = None,
    *,
    data: str | Path | None = None,
    rerank: bool = False,
    queries: int | None = None,
    trained_on: bool = False,
) -> list[Run]:
    """Joins each embeddings file to the labels. A row that one lacks is left out of all, with a warning.

    Args:
        paths: Embeddings files, or the folders of trained models, which embed `data`.
        labels: A label file. Without one, the labels and the split are those of `data`, or of a Parquet file.
        split: The rows to rank against each other. Without it, `query` rows are ranked against `gallery`
            rows if there are any, and otherwise it is `test`. With no split column every row is a test row.
        data: Features. For a workdir, the default is those that it was trained on.
        rerank: By diffusion over the gallery's neighbours.
        queries: Scores a seeded sample of so many queries, against the whole gallery.
        trained_on: Scores photos that a model was trained on, which are otherwise refused.
    """
    for folder in filter(os.path.isdir, [*paths, data] if data else paths):
        with suppress(OSError):
            refuse_only_sealed(folder, iter_cipher_ids(folder))
    places = list(dict.fromkeys(locate(path) if is_remote(path) else Path(path).resolve() for path in paths))
    models = [path for path in places if path.is_dir()]
    store = open_features(data) if data else _own_features(models[0]) if models else None
    table = _table(labels, split_column, store, places)
    wanted, is_query = scored_entries(table, split)
    files = [
        _embedded(path, store, table, wanted) if store and path in models else _read(path, store)
        for path in places
    ]
    rows = np.stack([_rows_of(wanted, table, file, path) for file, path in zip(files, places, strict=True)])
    present = (rows >= 0).all(axis=0)
    classes = text_column([table.labels[entry] for entry in wanted[present].tolist()])
    is_query = None if is_query is None else is_query[present]
    runs = [
        checked_run(name, _chosen(file, own[present]), classes, is_query, trained_on)
        for name, file, own in zip(short_names(places), files, rows, strict=True)
    ]
    _name_lone_queries(classes, is_query)
    return [replace(run, rerank=rerank, sample=queries) for run in runs]


def checked_run(
    name: str, embedded: Embedded, labels: np.ndarray, queries: np.ndarray | None, trained_on: bool
) -> Run:
    """A run of all the rows of `embedded`. It refuses what would give a score that is not what it claims."""
    ids, vectors, marks, workdir, _ = embedded
    if len(empty := ids[~vectors.any(axis=1)]):
        raise EvitError(f"{name} has a vector of zeros for {empty[0]}, which ranks nothing: embed it again")
    is_seen = marks != UNSEEN if (marks == COPY).sum() > _USUAL_COPIES * len(ids) else marks == TRAINED_ON
    if len(seen := ids[is_seen]):
        cause = printable(
            f"the model of {name} was trained on {len(seen):,} of the {len(ids):,} photos to score, such as "
            f"{seen[0]}, so its scores are too high"
        )
        if not trained_on:
            raise EvitError(
                f"{cause}: hold test photos out with evit split before you train, or pass --trained-on"
            )
        logger.info("%s", cause)
    tied = ids[tied_rows(vectors, labels)] if len(ids) else ids
    if shuffle_ties := len(tied) > _USUAL_COPIES * len(ids):
        logger.warning(
            "warning: in %s, %d of %d photos, such as %s, have the very vector of another class's photo, so "
            "ties are broken at random: see whether the model has collapsed",
            *(printable(name), len(tied), len(ids), printable(str(tied[0]))),
        )
    return Run(name, vectors, labels, workdir, queries, trained_on=len(seen), shuffle_ties=shuffle_ties)


def catalogue_labels(catalogue: Catalogue, source: str = "the features") -> Labels:
    """The labels and the split that features hold, with an entry for each row. A view's is in no split."""
    is_photo = catalogue.photos == np.arange(len(catalogue.ids))
    splits = np.where(is_photo, "test" if catalogue.splits is None else catalogue.splits, "").tolist()
    labels = [""] * len(splits) if catalogue.labels is None else catalogue.labels.tolist()
    return Labels(source, list(map(file_key, catalogue.ids.tolist())), labels, {"split": splits})


def scored_entries(table: Labels, split: str | None = None) -> tuple[np.ndarray, np.ndarray | None]:
    """The entries to score and, if some are ranked against a gallery of the others, a mark for each of those.

    A gallery's entries need no label: without one, they are distractors.
    """
    splits = table.splits or ["test"] * len(table.files)
    split = split or ("query" if "query" in splits else "test")
    entries = [
        entry
        for entry, (file, label, own) in enumerate(zip(table.files, table.labels, splits, strict=True))
        if ((label and own == split) or (split, own) == ("query", "gallery")) and photo_of(file) is None
    ]
    queries = np.array([splits[entry] == split for entry in entries], bool)
    if not queries.any():
        raise EvitError(f"{table.source} has no labelled {split} rows: mark some, or choose with --split")
    if split == "query" and queries.all():
        raise EvitError(f"{table.source} has query rows and no gallery rows: mark the photos to search among")
    return np.array(entries), queries if split == "query" else None


def embed_rows(model: Path, store: FeatureStore, rows: np.ndarray) -> Embedded:
    """Embeds some rows of `store` with the model in a folder."""
    from evit_jax.models.embedder import Embedder
    from evit_jax.models.saved import load_model

    embedder, record, ids = Embedder(load_model(model)), read_provenance(model, store), store.catalogue.ids
    embedder.model.check_features(store.tags)
    vectors, marks = np.empty((len(rows), embedder.dim), np.float32), np.empty(len(rows), np.uint8)
    for batch, features in store.in_batches(rows, embedder.batch_size):
        vectors[batch], marks[batch] = embedder(features), record.marks(ids[rows[batch]].tolist(), features)
    return Embedded(ids[rows], vectors, marks, workdir_of(model))


def short_names(paths: Sequence[Path]) -> list[str]:
    """The last parts of distinct paths: as few as tell them all apart."""
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = [Path(*path.parts[-depth:]).as_posix() for path in paths]
        if len(set(names)) == len(names):
            break
    return names


def _own_features(model: Path) -> FeatureStore:
    if not (place := read_provenance(workdir_of(model)).features):
        raise EvitError(f"{model} is a folder: for a model, give the features to embed as --data")
    if not (bucket_path(place) or os.path.exists(place)):
        raise EvitError(f"the features that {model} was trained on have left {place}: give them as --data")
    store = open_features(place)
    if features_fingerprint(model) != store.fingerprint:
        raise EvitError(
            f"{place} has been replaced since {model} was trained on it: give the features to score as --data"
        )
    return store


def _table(
    labels: str | Path | Labels | None,
    split_column: str | None,
    store: FeatureStore | None,
    files: list[Path],
) -> Labels:
    if labels is not None:
        return labels if isinstance(labels, Labels) else read_labels(labels, split_column)
    if store and store.catalogue.labels is not None and not split_column:
        return catalogue_labels(store.catalogue)
    for path in () if store or split_column else files:
        if "label" in (columns := read_columns(path)):
            splits = {"split": columns["split"]} if "split" in columns else {}
            return Labels(str(path), list(map(file_key, columns["id"])), columns["label"], splits)
    raise EvitError("this needs a label file: give --labels, such as the cipher folder's labels.csv")


def _embedded(model: Path, store: FeatureStore, table: Labels, wanted: np.ndarray) -> Embedded:
    return embed_rows(
        model, store, np.flatnonzero(np.isin(table.rows_of(store.catalogue.ids.tolist()), wanted))
    )


def _read(path: Path, store: FeatureStore | None) -> Embedded:
    file = read_embeddings(path, keep_doubles=True)
    noted = file.metadata.get("workdir")
    workdir = (path.parent / str(noted)).resolve() if noted else None
    if (marks := file.marks) is None:
        # The file is from an earlier release, or has been filtered since.
        marks = read_provenance(workdir, store).marks(file.ids.tolist())
    return Embedded(file.ids, file.embeddings, marks, workdir, bool(file.metadata.get("numbered")))


def _chosen(embedded: Embedded, rows: np.ndarray) -> Embedded:
    """Only `rows`, in their order. The vectors are moved where they lie, since they may fill the memory."""
    if np.array_equal(rows, np.arange(len(vectors := embedded.vectors))):
        return embedded
    for start in range(0, vectors.shape[1], _COLUMNS_MOVED_AT_ONCE):
        columns = vectors[:, start : start + _COLUMNS_MOVED_AT_ONCE]
        columns[: len(rows)] = columns[rows]
    kept = vectors[: len(rows)].copy() if 2 * len(rows) < len(vectors) else vectors[: len(rows)]
    return embedded._replace(ids=embedded.ids[rows], vectors=kept, marks=embedded.marks[rows])


def _name_lone_queries(labels: np.ndarray, queries: np.ndarray | None) -> None:
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    lone = sizes[classes] == 1 if queries is None else ~np.isin(classes[queries], classes[~queries])
    if lone.any() and len(labels) > 1:
        what = (
            "images are alone in their class" if queries is None else "queries have no match in the gallery"
        )
        logger.warning("warning: %d of %d %s, and score 0", lone.sum(), len(lone), what)


def _rows_of(entries: np.ndarray, table: Labels, file: Embedded, path: Path) -> np.ndarray:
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
        if file.is_numbered:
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
