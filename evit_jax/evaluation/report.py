"""One HTML page that compares runs, with the figures of the paper. A run has one colour in all of them."""

from __future__ import annotations

import io
import json
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from evit_base.errors import EvitError, require_extra
from evit_jax.evaluation.evaluate import Run, short_names
from evit_jax.evaluation.pages import figure_uri, write_page
from evit_jax.evaluation.summary import Resample, summarise, uncertainty_cells

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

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

    Args:
        path: The page. It holds its own pictures.
        runs: From `evaluate.load_runs`, and so all of the same images.
        workdirs: Whose training curves to draw. By default, those that the runs were embedded from.
        resample: What the intervals and tests draw.
    """
    require_extra("plots", "matplotlib", "sklearn")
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
