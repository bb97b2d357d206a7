"""All that is said of some runs' scores: as JSON values, as text, or as a page with the paper's figures."""

from __future__ import annotations

import io
import json
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from evit_base.errors import EvitError, require_extra
from evit_jax.evaluation.evaluate import Run, short_names
from evit_jax.evaluation.metrics import QueryScores

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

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


LOG_NAME = "metrics.jsonl"
CLASS_SCORES = ("map_at_100_hits", "map_at_100")
MAP_CLASSES = 10
MAP_IMAGES_PER_CLASS = 30
# In inches. Any wider, and its words cannot be read once a phone has shrunk it.
_WIDTH = 4.8
_LEGEND_LETTERS = 56
_MOST_NAMED_CLASSES = 32
_LONGEST_LABEL = 20
_MARKERS = "osD^vP*Xph"

Curve = tuple[np.ndarray, np.ndarray]


def write_report(
    path: str | Path, runs: Sequence[Run], workdirs: Sequence[str | Path] = (), resample: Resample = "queries"
) -> None:
    """Writes scores, precision-recall curves, per-class mAP, t-SNE maps and training curves.

    A run has one colour in all the figures.

    Args:
        path: The page. It holds its own pictures.
        runs: From `evaluate.load_runs`, and so all of the same images.
        workdirs: Whose training curves to draw. By default, those that the runs were embedded from.
        resample: What the intervals and tests draw.
    """
    require_extra("plots", "matplotlib", "sklearn")
    from evit_jax.evaluation.pages import figure_uri, write_page

    logs = {name: read_log(folder) for name, folder in _named_workdirs(runs, workdirs).items()}
    colour_order = list(dict.fromkeys([*(run.name for run in runs), *logs]))
    quantities = dict.fromkeys(quantity for log in logs.values() for quantity in log)
    classes, sizes, class_scores = _class_scores(runs)
    curves = {run.name: run.measures[1:] for run in runs}
    labelled = np.flatnonzero(runs[0].labels != "")
    rows = labelled[map_rows(runs[0].labels[labelled])]

    def training_uri(quantity: str) -> str:
        logged = {name: log[quantity] for name, log in logs.items() if quantity in log}
        return figure_uri(training_figure(quantity, logged, colour_order))

    with warnings.catch_warnings():
        # The plots' font lacks many scripts; the page's tables give every name as text.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        write_page(
            path,
            "Retrieval report",
            files(__package__).joinpath("templates", "report.html").read_text("utf-8"),
            runs=runs,
            classes=classes,
            sizes=sizes,
            class_scores=class_scores,
            resample=resample,
            uncertainty={name: uncertainty_cells(each) for name, each in summarise(runs, resample).items()},
            precision_recall=figure_uri(precision_recall_figure(curves)),
            class_plots={
                score: figure_uri(class_figure(classes, class_scores[score], score)) for score in CLASS_SCORES
            },
            map_images=len(rows),
            maps={run.name: figure_uri(map_figure(run.embeddings[rows], run.labels[rows])) for run in runs},
            training={quantity: training_uri(quantity) for quantity in quantities},
        )


def read_log(workdir: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The steps and values of each number in a workdir's `metrics.jsonl`, the loss first."""
    path = workdir / LOG_NAME
    if not path.is_file():
        raise EvitError(f"{workdir} has no {LOG_NAME}: give the --workdir of a training run")
    series: dict[str, dict[int, float]] = defaultdict(dict, loss={})
    with io.StringIO(path.read_bytes().decode("utf-8-sig", "replace"), None) as lines:
        for number, line in enumerate(lines, 1):
            try:
                record = dict(json.loads(line))
                step = int(record.pop("step"))
            except (ValueError, TypeError, KeyError) as error:
                # A run that is still going may be halfway through its last line.
                if not line.strip() or not line.endswith("\n"):
                    continue
                raise EvitError(f"{path}, line {number}: not a JSON object with a step; remove it") from error
            for quantity, value in record.items():
                if type(value) in (int, float) and math.isfinite(value):
                    series[quantity][step] = value
    return {
        quantity: (np.array(sorted(values)), np.array([values[step] for step in sorted(values)]))
        for quantity, values in series.items()
        if values
    }


def _named_workdirs(runs: Sequence[Run], given: Sequence[str | Path]) -> dict[str, Path]:
    """A workdir goes by the name of the run that was embedded from it, or else by its own."""
    known = {run.workdir: run.name for run in reversed(runs) if run.workdir}
    if not given:
        return {name: folder for folder, name in reversed(known.items()) if (folder / LOG_NAME).is_file()}
    folders = list(dict.fromkeys(Path(folder).resolve() for folder in given))
    names = short_names(folders)
    return {known.get(folder, f"{name}/"): folder for folder, name in zip(folders, names, strict=True)}


def _class_scores(runs: Sequence[Run]) -> tuple[list[str], np.ndarray, dict[str, dict[str, np.ndarray]]]:
    """The classes, best first in the first run; their sizes; and their means, by score and then by run."""
    classes, sizes, _ = runs[0].class_scores()
    means = {run.name: run.class_scores()[2] for run in runs}
    order = np.argsort(-means[runs[0].name][CLASS_SCORES[0]], kind="stable")
    scores = {score: {name: means[name][score][order] for name in means} for score in CLASS_SCORES}
    return [classes[row] for row in order], sizes[order], scores


def precision_recall_figure(curves: Mapping[str, Curve]) -> Figure:
    figure, axes = _figure(3.6)
    for recall, precision in curves.values():
        axes.plot(recall, precision)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    _legend(axes, list(curves))
    return figure


def class_figure(classes: Sequence[str], scores: Mapping[str, np.ndarray], score_name: str) -> Figure:
    """A dot for each class and run, with the classes in the order given."""
    figure, axes = _figure(3.6)
    for number, values in enumerate(scores.values()):
        axes.plot(np.arange(1, len(classes) + 1), values, _MARKERS[number % len(_MARKERS)], ms=4, alpha=0.85)
    axes.set(ylabel=score_name, ylim=(-0.02, 1.02))
    if len(classes) <= _MOST_NAMED_CLASSES:
        names = [_short(name) for name in classes]
        axes.set_xticks(np.arange(1, len(classes) + 1), names, rotation=90, size=8, parse_math=False)
    else:
        axes.set_xlabel("Class, by its row in the table below")
    _legend(axes, list(scores))
    return figure


def map_rows(labels: np.ndarray) -> np.ndarray:
    """A seeded choice of up to 30 rows from each of up to 10 classes, the fullest classes first."""
    generator = np.random.default_rng(0)
    classes, sizes = np.unique(labels, return_counts=True)
    shuffled = generator.permutation(len(classes))
    fullest = shuffled[np.argsort(-np.minimum(sizes[shuffled], MAP_IMAGES_PER_CLASS), kind="stable")]
    members = (np.flatnonzero(labels == label) for label in classes[fullest[:MAP_CLASSES]])
    return np.concatenate([generator.permutation(rows)[:MAP_IMAGES_PER_CLASS] for rows in members])


def map_figure(embeddings: np.ndarray, labels: np.ndarray) -> Figure:
    """A t-SNE map of the embeddings, with a colour and a marker for each label."""
    from matplotlib import colormaps
    from sklearn.manifold import TSNE

    perplexity = min(30, max(1, (len(labels) - 1) / 3))
    # Starting from principal components divides by their spread, which a collapsed model lacks.
    tsne = TSNE(perplexity=perplexity, metric="cosine", method="exact", init="random", random_state=0)
    points = tsne.fit_transform(embeddings)
    figure, axes = _figure(3.6)
    classes = np.unique(labels)
    for label, marker, colour in zip(classes, _MARKERS, colormaps["tab10"](np.arange(10)), strict=False):
        axes.plot(*points[labels == label].T, marker, color=colour, ms=4.5, alpha=0.85)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="#d8dde6")
    _legend(axes, [_short(label) for label in classes])
    return figure


def training_figure(quantity: str, curves: Mapping[str, Curve], runs: Sequence[str]) -> Figure:
    """`quantity` against the step. `runs` lists every run, with or without a curve, to fix the colours."""
    figure, axes = _figure(3)
    for name, (steps, values) in curves.items():
        axes.plot(steps, values, ".-" if len(steps) < 30 else "-", color=f"C{runs.index(name)}")
    axes.set_xlabel("Step")
    axes.set_ylabel(quantity, parse_math=False)
    axes.locator_params("x", nbins=5, integer=True)
    _legend(axes, list(curves))
    return figure


def _figure(height: float) -> tuple[Figure, Axes]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e9ef")
    return figure, axes


def _legend(axes: Axes, names: Sequence[str]) -> None:
    """Below the plot, in as many columns as fit. The figure grows to hold it."""
    lines = ["\n".join(textwrap.wrap(name, _LEGEND_LETTERS)) for name in names]
    columns = max(1, _LEGEND_LETTERS // (max(map(len, names)) + 7))
    figure = axes.get_figure(root=True)
    assert figure
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(names) / columns))
    legend = figure.legend(
        axes.lines, lines, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )
    for text in legend.get_texts():
        # Matplotlib would read a name with dollar signs as a formula.
        text.set_parse_math(False)


def _short(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"
