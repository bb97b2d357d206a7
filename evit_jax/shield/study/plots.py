"""A comparison's figures as plots."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

_LINES = ("-", "--", ":")


def error_curves(protections: dict[str, dict]) -> Figure:
    """False non-match rate against false match rate."""
    figure = Figure(figsize=(5, 7.5), layout="constrained")
    axes = figure.add_subplot()
    for number, (name, found) in enumerate(protections.items()):
        points = [point for point in zip(found["fmr"], found["fnmr"], strict=True) if point[0] > 0]
        x, y = [fmr for fmr, _ in points], [fnmr for _, fnmr in points]
        axes.plot(x, y, _LINES[number // 10], color=f"C{number}", label=name)
    axes.set(xscale="log", xlabel="False match rate", ylabel="False non-match rate", ylim=(-0.02, 1.02))
    axes.set_xlim(right=1)
    axes.grid(color="#e6e9ef")
    figure.legend(loc="outside lower center", frameon=False, fontsize=8)
    return figure


def sweep_plot(parameter: str, series: dict[str, list[dict[str, Any]]]) -> Figure:
    """A colour for each measure, and a kind of line for each series."""
    figure = Figure(figsize=(5, 4.2), layout="constrained")
    axes = figure.add_subplot()
    for (name, points), line in zip(series.items(), _LINES, strict=False):
        values = [point["value"] for point in points]
        measures = {
            "Rank-1": [point["rank_1"] for point in points],
            "Inverted cosine": [point["inversion"]["cosine"] for point in points],
        }
        for attribute in points[0]["attributes"]:
            accuracies = [point["attributes"][attribute]["balanced_accuracy"] for point in points]
            measures[f"Leakage of {attribute[:20]}"] = accuracies
        for number, (measure, heights) in enumerate(measures.items()):
            label = f"{measure}, {name}" if len(series) > 1 else measure
            axes.plot(values, heights, line, marker="o", ms=4, color=f"C{number}", label=label)
    if parameter in ("dimension", "C", "epsilon"):
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks(values, [f"{value:g}" for value in values])
    axes.set(xlabel=parameter, ylim=(-0.05, 1.05))
    axes.grid(color="#e6e9ef")
    for text in figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=7.5).get_texts():
        # Matplotlib would read a column's name with dollar signs as a formula.
        text.set_parse_math(False)
    return figure
