"""What would make a score mislead, and is refused or warned of."""

import logging
from pathlib import Path

import numpy as np

from evit_base.text import printable
from evit_jax.errors import EvitError
from evit_jax.evaluation.provenance import read_provenance
from evit_jax.evaluation.ranking import Vectors, unit_rows

logger = logging.getLogger(__name__)

# Public datasets hold a few copies under two labels, which move no score.
_TIED_SHARE = 0.05


def check_vectors(path: Path, ids: np.ndarray, vectors: Vectors, labels: np.ndarray) -> None:
    """Refuses zeros, and warns of equal vectors: either would be scored by the order of the rows."""
    if len(empty := ids[~vectors.any(axis=1)]):
        raise EvitError(f"{path} has a vector of zeros for {empty[0]}, which ranks nothing: embed it again")
    if not len(vectors):
        return
    rows = np.ascontiguousarray(unit_rows(vectors))
    _, first, groups = np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], True, True)
    tied = np.isin(groups, groups[labels != labels[first[groups]]])
    if tied.mean() > _TIED_SHARE:
        logger.warning(
            "warning: in %s, %d of %d photos, such as %s, have the very vector of another class's photo, so "
            "the order of the rows decides their scores: see whether the model has collapsed",
            *(printable(str(path)), tied.sum(), len(tied), printable(str(ids[tied][0]))),
        )


def count_trained_on(name: str, ids: np.ndarray, workdir: Path | None) -> int:
    """How many of `ids` the model in `workdir` has learned from. Any is warned of."""
    seen = ids[read_provenance(workdir).covers(ids.tolist())] if workdir else ids[:0]
    if len(seen):
        logger.warning(
            "warning: the model of %s was trained on %d of the %d photos scored, such as %s, so its scores "
            "are too high: hold test photos out with evit split",
            *(printable(name), len(seen), len(ids), printable(str(seen[0]))),
        )
    return len(seen)


def warn_of_lone_images(labels: np.ndarray, queries: np.ndarray | None) -> None:
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    lone = sizes[classes] == 1 if queries is None else ~np.isin(classes[queries], classes[~queries])
    if lone.any() and len(labels) > 1:
        what = (
            "images are alone in their class" if queries is None else "queries have no match in the gallery"
        )
        logger.warning("warning: %d of %d %s, and score 0", lone.sum(), len(lone), what)
