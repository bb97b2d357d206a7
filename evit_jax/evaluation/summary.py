"""All that is said of some runs' scores, as plain JSON values or as text."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from evit_jax.evaluation.evaluate import Run
from evit_jax.evaluation.metrics import QueryScores

Resample = Literal["queries", "classes"]
Summaries = dict[str, dict[str, Any]]
DRAWS = 2000
_NUMBERS_AT_ONCE = 1 << 21


class Comparison(NamedTuple):
    """One run's mean less another's, its 95% interval, and the chance `p` of as much if they were alike."""

    difference: float
    interval: tuple[float, float]
    p: float


def intervals(scores: QueryScores, groups: np.ndarray) -> dict[str, tuple[float, float]]:
    """The 95% percentile bootstrap interval of each mean. The queries of one group are drawn together."""
    sums, sizes = _by_group(scores, groups)

    def resampled(random: np.random.Generator, draws: int) -> np.ndarray:
        times = random.multinomial(len(sizes), np.full(len(sizes), 1 / len(sizes)), draws)
        return times @ sums / (times @ sizes)[:, None]

    low, high = np.quantile(_drawn(resampled, len(sizes)), [0.025, 0.975], axis=0).tolist()
    return dict(zip(scores, zip(low, high, strict=True), strict=True))


def compare(scores: QueryScores, others: QueryScores, groups: np.ndarray) -> dict[str, Comparison]:
    """A two-sided paired permutation test of each score: each group's two results are swapped at random."""
    differences = {name: scores[name] - others[name] for name in scores}
    sums, bounds = _by_group(differences, groups)[0], intervals(differences, groups)
    swapped = _drawn(lambda random, draws: random.choice([-1.0, 1.0], (draws, len(sums))) @ sums, len(sums))
    as_large = np.count_nonzero(np.abs(swapped) >= np.abs(sums.sum(axis=0)) - 1e-9, axis=0)
    return {
        name: Comparison(float(differences[name].mean()), bounds[name], (count + 1) / (DRAWS + 1))
        for name, count in zip(scores, as_large.tolist(), strict=True)
    }


def _by_group(scores: QueryScores, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return np.column_stack([np.bincount(members, values) for values in scores.values()]), sizes


def _drawn(draw: Callable[[np.random.Generator, int], np.ndarray], groups: int) -> np.ndarray:
    """`DRAWS` seeded rows, in bounded memory."""
    random, size = np.random.default_rng(0), max(1, _NUMBERS_AT_ONCE // groups)
    return np.concatenate([draw(random, min(size, DRAWS - start)) for start in range(0, DRAWS, size)])


def summarise(runs: Sequence[Run], resample: Resample = "queries") -> Summaries:
    """By run: its scores, their `intervals`, `per_class` and `precision_recall`.

    Each run after the first is also compared `against` the first. With `classes`, the intervals and tests
    allow for the choice of classes too.
    """
    first, labels, summaries = runs[0], runs[0].query_labels, {}
    groups = labels if resample == "classes" else np.arange(len(labels))
    for run in runs:
        classes, sizes, means = run.class_scores()
        summary: dict[str, Any] = {
            **run.scores,
            "trained_on": run.trained_on,
            "intervals": intervals(run.query_scores, groups),
            "per_class": {
                label: {"queries": int(sizes[row]), **{name: float(means[name][row]) for name in means}}
                for row, label in enumerate(classes)
            },
            "precision_recall": {
                "recall": run.measures.recall.tolist(),
                "precision": run.measures.precision.tolist(),
            },
        }
        if run is not first:
            tests = compare(run.query_scores, first.query_scores, groups)
            summary["against"] = {"run": first.name, **{name: tests[name]._asdict() for name in tests}}
        summaries[run.name] = summary
    return summaries


def score_table(runs: Sequence[Run], summaries: Summaries | None = None) -> str:
    """A column for each run. With `summaries`, also its interval and its test against the first."""
    columns = [["", *runs[0].scores]]
    for run in runs:
        cells = (f"{value:{'d' if isinstance(value, int) else '.4f'}}" for value in run.scores.values())
        columns.append([run.name, *cells])
        for heading, by_score in uncertainty_cells(summaries[run.name] if summaries else {}).items():
            columns.append([heading, *(by_score.get(name, "") for name in run.scores)])
    widths = [max(7, *map(len, column)) for column in columns[1:]]
    lines = ([f"{name:15}", *map(str.rjust, cells, widths)] for name, *cells in zip(*columns, strict=True))
    return "\n".join("  ".join(line).rstrip() for line in lines)


def uncertainty_cells(summary: dict[str, Any]) -> dict[str, dict[str, str]]:
    """One run's intervals and tests in words, by heading and then by score."""
    bounds, tests = summary.get("intervals", {}), summary.get("against", {})
    cells = {
        "95% interval": {name: f"{low:.4f} to {high:.4f}" for name, (low, high) in bounds.items()},
        "less the first": {name: f"{tests[name]['difference']:+.4f}" for name in bounds if tests},
        "p": {name: f"{tests[name]['p']:.4f}" for name in bounds if tests},
    }
    return {heading: by_score for heading, by_score in cells.items() if by_score}
