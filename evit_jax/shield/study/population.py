"""The rows of a comparison: half of the identities for all fitting, and the other half for all results."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from evit_jax.errors import EvitError
from evit_jax.shield.labels import Annotations, identity_groups
from evit_jax.shield.study.settings import Settings
from evit_jax.shield.vectors import Vectors, normalise
from input_pipeline.labels import split_of

logger = logging.getLogger(__name__)

FEWEST_IDENTITIES = 4
MOST_CLASSES = 20
ROWS_AN_IDENTITY = 10


class Population(NamedTuple):
    """The first `fitting` rows are the system builder's and the attacker's. The rest are tested.

    An attribute's value is empty where it is unknown.
    """

    vectors: Vectors
    identities: Int[np.ndarray, " n"]
    attributes: dict[str, np.ndarray]
    fitting: int

    @property
    def fit(self) -> slice:
        return slice(self.fitting)

    @property
    def test(self) -> slice:
        return slice(self.fitting, None)

    @property
    def centred(self) -> Float[np.ndarray, "n dim"]:
        """Without the mean that embeddings often share, which would swamp a hash or a reconstruction."""
        return normalise(self.vectors.unit - self.vectors.unit[self.fit].mean(axis=0))


def draw_population(vectors: Vectors, annotations: Annotations, settings: Settings) -> Population:
    groups = identity_groups(annotations.identities)
    if len(groups) < FEWEST_IDENTITIES:
        raise EvitError(
            f"the labels give {len(groups)} identities with 2 or more rows, and a comparison needs "
            f"{FEWEST_IDENTITIES}: add more, or check --identity-column"
        )
    generator = np.random.default_rng(settings.seed)
    shuffled = [groups[index] for index in generator.permutation(len(groups))]
    fit, test = (_thin(half, settings.rows, generator) for half in (shuffled[::2], shuffled[1::2]))
    rows = np.concatenate(fit + test)
    identities = np.repeat(np.arange(len(fit + test)), [len(group) for group in fit + test])
    chosen = vectors._replace(ids=[vectors.ids[row] for row in rows], unit=vectors.unit[rows])
    population = Population(chosen, identities, {}, sum(map(len, fit)))
    if not population.centred.any(axis=1).all() or np.ptp(chosen.unit[population.fit], axis=0).max() < 1e-6:
        raise EvitError(f"the vectors of {vectors.name} are all alike: check the model that made them")
    for name, cells in _attribute_columns(annotations, settings.attributes).items():
        values = _classes(cells[rows], population.fit)
        seen = [set(values[part]) - {""} for part in (population.fit, population.test)]
        if (
            2 <= len(shared := seen[0] & seen[1]) <= MOST_CLASSES
            and len(seen[0] | seen[1]) <= 2 * MOST_CLASSES
        ):
            population.attributes[name] = np.where(np.isin(values, list(shared)), values, "")
        elif settings.attributes:
            raise EvitError(
                f"the attribute {name} has {len(shared)} values in both halves of the identities: "
                f"it needs numbers, or from 2 to {MOST_CLASSES} classes"
            )
        else:
            logger.info("passing over the column %s, which has too few or too many classes", name)
    return population


def _thin(groups: list[np.ndarray], most: int, generator: np.random.Generator) -> list[np.ndarray]:
    """At most `most` rows: first fewer of each identity, and then fewer identities."""
    if sum(map(len, groups)) <= most:
        return groups
    each = min(max(ROWS_AN_IDENTITY, most // len(groups)), most // 2)
    groups = [generator.permutation(group)[:each] for group in groups]
    return groups[: np.searchsorted(np.cumsum([len(group) for group in groups]), most, side="right")]


def _attribute_columns(annotations: Annotations, names: Sequence[str] | None) -> dict[str, np.ndarray]:
    columns = annotations.others
    if names is None:
        return {name: cells for name, cells in columns.items() if not all(map(split_of, set(cells) - {""}))}
    for name in names:
        if name.lower() not in columns:
            raise EvitError(
                f"the labels have no attribute {name!r}: choose from {', '.join(columns) or 'none'}"
            )
    return {name.lower(): columns[name.lower()] for name in names}


def _classes(cells: np.ndarray, fit: slice) -> np.ndarray:
    """Letter case makes no difference. Many different numbers, such as ages, are cut at their quartiles."""
    cells = np.char.lower(cells)
    if len(set(cells)) <= MOST_CLASSES:
        return cells
    try:
        numbers = np.array([cell.replace(",", ".") or "nan" for cell in cells], float)
    except ValueError:
        return cells
    known = np.isfinite(numbers)
    if not known[fit].any():
        return cells
    quartile = np.digitize(numbers, np.quantile(numbers[fit][known[fit]], (0.25, 0.5, 0.75))) + 1
    return np.where(known, np.char.add("quartile ", quartile.astype(str)), "")
