"""The report's figures. Each takes one entry for each run, by name, and gives a run the same colour."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE

MAP_CLASSES = 10
MAP_IMAGES_PER_CLASS = 30
# In inches. Any wider, and its words cannot be read once a phone has shrunk it.
_WIDTH = 4.8
_LEGEND_LETTERS = 56
_MOST_NAMED_CLASSES = 32
_LONGEST_LABEL = 20
_MARKERS = "osD^vP*Xph"

Curve = tuple[np.ndarray, np.ndarray]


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
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    _legend(axes, list(curves))
    return figure


def _figure(height: float) -> tuple[Figure, Axes]:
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
