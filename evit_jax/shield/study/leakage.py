"""What a classifier reads from stored templates, on identities that it has never seen."""

import numpy as np
from jaxtyping import Float
from sklearn.metrics import roc_auc_score
from sklearn.svm import SVC

from evit_jax.shield.study.population import Population

MOST_TRAINING_ROWS = 1000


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
