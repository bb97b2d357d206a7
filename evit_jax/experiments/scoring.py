"""A finished run's scores on its test rows."""

import json
from pathlib import Path

import numpy as np

from evit_jax.errors import EvitError
from evit_jax.evaluation.embedder import Embedder
from evit_jax.evaluation.evaluate import Run as Scored
from evit_jax.evaluation.files import write_embeddings
from evit_jax.evaluation.selection import catalogue_labels, scored_entries
from evit_jax.models.saved import load_model
from evit_jax.training.workdir import Workdir
from input_pipeline.records import Catalogue, FeatureStore

VERSION = 1
Scores = dict[str, float]


def read_scores(path: Path) -> Scores:
    """The scores that a finished run left."""
    try:
        scores = dict(json.loads(path.read_bytes()))
        version = int(scores.pop("version"))
    except (ValueError, TypeError, KeyError) as error:
        raise EvitError(f"{path} is damaged: delete it to score the run again") from error
    if version > VERSION:
        raise EvitError(f"{path} has scores format {version}: upgrade evit-jax to read it")
    return scores


def score_run(store: FeatureStore, workdir: Workdir) -> Scores:
    """Embeds the test rows into the workdir, and ranks them."""
    (rows, queries), model = scored_rows(store.catalogue), load_model(workdir.path)
    embeddings = Embedder(model).embed_rows(store, rows)
    note = {"model": model.fingerprint, "workdir": "."}
    write_embeddings(workdir.path / "test-embeddings.npz", store.catalogue.ids[rows], embeddings, note)
    scores = Scored("", embeddings, np.asarray(store.catalogue.labels)[rows], queries=queries).scores
    scores |= {name: score for name, score in workdir.best.items() if name != "step"}
    if losses := [line["loss"] for line in workdir.log()]:
        scores |= {"first_loss": losses[0], "last_loss": losses[-1]}
    return scores


def scored_rows(catalogue: Catalogue) -> tuple[np.ndarray, np.ndarray | None]:
    """`scored_entries`, or no rows if there are none to score."""
    try:
        return scored_entries(catalogue_labels(catalogue))
    except EvitError:
        return np.empty(0, int), None


def summary(result: Scores | str) -> str:
    """A run's result in one line."""
    if isinstance(result, str):
        return f"failed: {result}"
    losses = (
        f"; loss {result['first_loss']:.2f} to {result['last_loss']:.2f}" if "last_loss" in result else ""
    )
    scores = f"{result['map_at_100_hits']:.3f} hits, {result['map_at_100']:.3f} strict"
    return f"{scores}{losses} in {result['seconds']:.0f} s"
