"""What a comparison measures: recognition, linkability, leakage of attributes, and inversion.

Half of the identities serve for all fitting, and the other half for all results. In a matrix of scores
each row is a probe, which never matches itself. An attacker knows the method and its key.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.svm import SVC

from evit_base.errors import EvitError
from evit_jax.shield.keys import HashSettings, PolyProtect
from evit_jax.shield.rivals import split_units
from evit_jax.shield.transforms import Annotations, identity_groups
from evit_jax.shield.vectors import Vectors, normalise
from input_pipeline.labels import split_of

logger = logging.getLogger(__name__)

Scores = Float[np.ndarray, "n n"]
Identities = Int[np.ndarray, " n"]

FEWEST_ROWS, MOST_ROWS, FEWEST_IDENTITIES, ROWS_AN_IDENTITY = 16, 10_000, 4, 10
CURVE_POINTS = 60
# For the classifiers that guess an attribute.
MOST_CLASSES, MOST_TRAINING_ROWS = 20, 1000
# For inversion: how many templates are attacked, and the steps of Gauss-Newton and of conjugate gradients.
TARGETS, NEWTON_STEPS, GRADIENT_STEPS = 100, 20, 15


@dataclass(frozen=True)
class Settings:
    """The options of `evaluate`.

    Attributes:
        identity_column: By default `identity`, or else `label`.
        attributes: By default each other column of a few classes, or of numbers.
        dim: The compressed size. By default 64, or the embeddings' own if that is less.
        window: PolyProtect's m.
        coefficient_range: Its C.
        epsilon: The budget of Laplace noise.
        rows: The most rows to fit on, and the most to test on. Time and memory grow with its square.
        encrypted_queries: How many searches are really run under each CKKS scheme.
    """

    identity_column: str | None = None
    attributes: Sequence[str] | None = None
    dim: int | None = None
    window: int = 5
    coefficient_range: int = 50
    epsilon: float = 0.1
    rows: int = 2000
    encrypted_queries: int = 4
    sweeps: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        self.hashing(0)
        if not (math.isfinite(self.epsilon) and self.epsilon >= 1e-6):
            raise EvitError(f"epsilon is {self.epsilon}: give a number of at least 1e-6")
        if not FEWEST_ROWS <= self.rows <= MOST_ROWS:
            raise EvitError(f"--rows is {self.rows}: choose from {FEWEST_ROWS} to {MOST_ROWS:,}")
        if self.encrypted_queries < 1:
            raise EvitError(f"--encrypted-queries is {self.encrypted_queries}: ask for at least 1")

    def hashing(self, overlap: int) -> HashSettings:
        return HashSettings(self.window, self.coefficient_range, overlap)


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
    fit, test = (_subsample(half, settings.rows, generator) for half in (shuffled[::2], shuffled[1::2]))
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


def _subsample(groups: list[np.ndarray], most: int, generator: np.random.Generator) -> list[np.ndarray]:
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


def rank_1(scores: Scores, identities: Identities) -> float:
    """The share of probes whose best match among all other rows has their identity. A tie is a miss."""
    same = identities[:, None] == identities[None, :]
    best_mate = scores.max(axis=1, where=same & ~np.eye(len(same), dtype=bool), initial=-np.inf)
    return float(np.mean(best_mate > scores.max(axis=1, where=~same, initial=-np.inf)))


def error_rates(scores: Scores, identities: Identities) -> dict:
    """The curve of false non-match rate against false match rate, and the rate at which they are equal."""
    mated, others = map(np.sort, _pairs(scores, identities))

    def rates(thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A pair matches when it scores above the threshold."""
        below = (np.searchsorted(side, thresholds, side="right") / len(side) for side in (others, mated))
        return 1 - next(below), next(below)

    allowed = np.geomspace(1, len(others), CURVE_POINTS).astype(int)
    fmr, fnmr = rates(others[np.maximum(len(others) - 1 - allowed, 0)])
    steps = rates(np.concatenate([mated, np.nextafter(mated, -np.inf)]))
    closest = np.argmin(np.abs(steps[0] - steps[1]))
    return {
        "eer": float(steps[0][closest] + steps[1][closest]) / 2,
        "fmr": fmr.tolist(),
        "fnmr": fnmr.tolist(),
    }


def linkability(scores: Scores, identities: Identities) -> float:
    """D_sys (Gomez-Barrero and others, 2018) of scores between templates made under different keys.

    It is 0 when a score says nothing of whether two templates share an identity, and 1 when it settles that.
    The estimate is from histograms, so chance alone gives a few hundredths.
    """
    mated, others = _pairs(scores, identities)
    # Identities that are easy to link show only in the far tail of the others' scores.
    tail = np.quantile(others[:: len(others) // 100_000 + 1], (0.1, 0.3, 0.5, 0.7, 0.9, 0.97, 0.99, 0.997))
    edges = np.union1d(np.quantile(mated, np.arange(1, 10) / 10), tail)
    same, different = (
        np.bincount(np.searchsorted(edges, side), minlength=len(edges) + 1) / len(side)
        for side in (mated, others)
    )
    return float(same @ (np.maximum(same - different, 0) / np.maximum(same + different, 1e-12)))


def _pairs(scores: Scores, identities: Identities) -> tuple[np.ndarray, np.ndarray]:
    same = identities[:, None] == identities[None, :]
    return scores[same & ~np.eye(len(same), dtype=bool)], scores[~same]


def attribute_leakage(templates: Float[np.ndarray, "n features"], population: Population) -> dict[str, dict]:
    """Balanced accuracy, AUC and accuracy for each attribute, beside what guessing would give.

    The attacker is the paper's, a support vector machine. It has a linear or an RBF kernel, whichever does
    better on a third of the fitting identities.
    """
    if not population.attributes:
        return {}
    count = min(population.fitting, MOST_TRAINING_ROWS)
    training = np.linspace(0, population.fitting - 1, count).astype(int)
    rows = np.concatenate([training, np.arange(population.fitting, len(templates))])
    kernels, fitting = _kernels(templates[rows], slice(count)), np.arange(len(rows)) < count
    held = population.identities[rows] % 3 == 0
    found = {}
    for name, column in population.attributes.items():
        values = column[rows]
        known = values != ""
        trials = [_attack(k, values, known & fitting & ~held, known & fitting & held) for k in kernels]
        best = int(np.argmax([trial["auc"] if trial else 0 for trial in trials]))
        if result := _attack(kernels[best], values, known & fitting, known & ~fitting):
            found[name] = result
    return found


def privacy_gain(original: float, protected: float) -> float:
    """The paper's PG = (1 - R_p) - (1 - R_o)."""
    return original - protected


def suppression_rate(original: float, protected: float) -> float:
    """The paper's SR = (A_o - A_p) / A_o."""
    return (original - protected) / original if original else 0.0


def _kernels(templates: Float[np.ndarray, "n features"], fit: slice) -> list[Float[np.ndarray, "n fitting"]]:
    spread = templates[fit].std(axis=0)
    standard = ((templates - templates[fit].mean(axis=0)) / np.where(spread > 0, spread, 1)).astype(
        np.float32
    )
    linear = standard @ standard[fit].T / standard.shape[1]
    squares = np.square(standard).mean(axis=1)
    return [linear, np.exp(2 * linear - squares[:, None] - squares[None, fit])]


def _attack(kernel: np.ndarray, values: np.ndarray, train: np.ndarray, test: np.ndarray) -> dict | None:
    """None if the two sets of rows do not share two classes."""
    classes = np.intersect1d(values[train], values[test])
    if len(classes) < 2:
        return None
    train, test = (np.flatnonzero(rows & np.isin(values, classes)) for rows in (train, test))
    machine = SVC(kernel="precomputed", class_weight="balanced", break_ties=True)
    machine.fit(kernel[np.ix_(train, train)], values[train])
    margins = machine.decision_function(kernel[np.ix_(test, train)])
    margins = np.stack([-margins, margins], axis=1) if len(classes) == 2 else margins
    truth = values[test][:, None] == classes[None, :]
    right = truth[np.arange(len(test)), margins.argmax(axis=1)]
    return {
        "balanced_accuracy": float(np.mean([right[members].mean() for members in truth.T])),
        "auc": float(roc_auc_score(truth, margins)),
        "accuracy": float(right.mean()),
        "chance": 1 / len(classes),
        "majority_rate": float(truth.mean(axis=0).max()),
        "rows": len(test),
    }


def target_rows(population: Population) -> np.ndarray:
    """The tested rows that are attacked, spread over the identities."""
    return np.unique(np.linspace(population.fitting, len(population.identities) - 1, TARGETS).astype(int))


def reconstruction(
    known: Float[np.ndarray, "fitting features"],
    targets: Float[np.ndarray, "targets features"],
    population: Population,
) -> dict[str, float]:
    """Maps what was recovered to the centred embedding, by ridge regression learned on the fitting rows.

    `cosine` is the mean against the true vector. `identified` is the share that then find their identity
    first among the other tested embeddings, unprotected.
    """
    centred, rows, identities = population.centred, target_rows(population), population.identities
    # The penalty grows with the features, since with more of them than rows it is all that averages noise.
    strength = known.var(axis=0).sum() * (1 if known.shape[1] > len(known) else 0.01) + 1e-12
    model = Ridge(strength).fit(known.astype(float), centred[population.fit])
    guesses = normalise(model.predict(targets).reshape(len(rows), -1))
    scores = guesses @ centred[population.test].T
    scores[np.arange(len(rows)), rows - population.fitting] = -np.inf
    return {
        "cosine": float(np.mean(np.sum(guesses * centred[rows], axis=1))),
        "identified": float(np.mean(identities[population.test][scores.argmax(axis=1)] == identities[rows])),
    }


def invert_hash(
    key: PolyProtect, hashes: Float[np.ndarray, "n length"], known: Float[np.ndarray, "fitting dim"]
) -> Float[np.ndarray, "n dim"]:
    """Damped Gauss-Newton for the vectors that give `hashes`, and are likeliest in a Gaussian of `known`."""
    mean, dim = known.mean(axis=0), known.shape[1]
    covariance = (np.cov(known, rowvar=False).reshape(dim, dim) + 1e-4 / dim * np.eye(dim)).astype(
        known.dtype
    )
    guesses, weights = np.tile(mean, (len(hashes), 1)), np.zeros(hashes.size, known.dtype)

    def step(slopes: csr_array, weights: np.ndarray) -> np.ndarray:
        return ((slopes.T @ weights).reshape(-1, dim) @ covariance).ravel()

    # The hash is trusted more at each step, so that early steps do not overshoot into its steep parts.
    for damping in (np.geomspace(1, 1e-4, NEWTON_STEPS) * hashes.var(axis=0).mean() + 1e-12).tolist():
        slopes = hash_jacobian(key, guesses)
        residuals = (hashes - key(guesses)).ravel() + slopes @ (guesses - mean).ravel()
        system = LinearOperator(
            (hashes.size,) * 2, lambda w, j=slopes, d=damping: j @ step(j, w) + d * w, dtype=known.dtype
        )
        weights = cg(system, residuals, weights, maxiter=GRADIENT_STEPS)[0]
        guesses = np.clip((guesses + mean + step(slopes, weights).reshape(-1, dim)) / 2, -1, 1)
    return guesses


def hash_jacobian(key: PolyProtect, vectors: Float[np.ndarray, "n dim"]) -> csr_array:
    """The derivative of all the hashes, flattened, by all the vectors. Each row has m entries at most."""
    # Numbering from 1 leaves 0 for the padding, whose column is dropped.
    columns = np.stack(key.positions(np.arange(1, vectors.size + 1).reshape(vectors.shape)), axis=2).ravel()
    starts = np.arange(0, len(columns) + 1, len(key.exponents))
    entries = np.stack(key.slopes(vectors), axis=2).ravel()
    return csr_array((entries, columns, starts), shape=(len(starts) - 1, vectors.size + 1))[:, 1:]


def unshuffle_units(
    templates: Float[np.ndarray, "n units size"], known: Float[np.ndarray, "fitting dim"]
) -> Float[np.ndarray, "n padded"]:
    """Puts each block where it is likeliest, given a Gaussian for each place fitted on `known`."""
    costs = []
    for blocks in split_units(known).astype(float).transpose(1, 0, 2):
        size = blocks.shape[1]
        covariance = np.cov(blocks, rowvar=False).reshape(size, size) + 0.01 * known.var() * np.eye(size)
        offsets = templates - blocks.mean(axis=0)
        costs.append(np.sum(offsets @ np.linalg.inv(covariance) * offsets, axis=2))
    orders = np.array([linear_sum_assignment(cost)[1] for cost in np.stack(costs, axis=1)])
    return np.take_along_axis(templates, orders[..., None], axis=1).reshape(len(templates), -1)
