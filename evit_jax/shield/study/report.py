"""Shows a comparison: one self-contained page, its plots as files, and its figures as JSON."""

import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from evit_base.errors import printable
from evit_base.outputs import check_output, check_page, replace_file, start_of
from evit_jax.evaluation.pages import image_uri, write_page

_RESULTS_START = re.compile(rb'\{\s*"version": \d+,\s*"embeddings": ".*",\s*"dim": \d+,\s*"settings"')
_PAGE = """
{% macro show(table) %}
<h2>{{ table.title }}</h2>
<table>
<tr>{% for cell in table.head %}
<th{% if not loop.first %} class="number"{% endif %}>{{ cell }}</th>
{% endfor %}</tr>
{% for row in table.rows %}
<tr>{% for cell in row %}<td{% if not loop.first %} class="number"{% endif %}>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table>
<p class="note">{{ table.note }}</p>
{% endmacro %}
<p>Every figure is of {{ tested.rows }} rows of {{ tested.identities }} identities. The projection and the
attackers were fitted on {{ fitting.rows }} rows of {{ fitting.identities }} others. Compression is from
{{ dim }} to {{ settings.dim }} dimensions, PolyProtect has m = {{ settings.window }} and
C = {{ settings.coefficient_range }}, and Laplace noise has epsilon = {{ settings.epsilon }}.
The recommended protection is {{ recommended }}.</p>
{{ show(main) }}
<h2>False matches and false non-matches</h2>
<img src="{{ images['fmr-fnmr'] }}" width="520"
     alt="False non-match rate against false match rate, for each protection">
{% for table in leakage %}{{ show(table) }}{% else %}
<h2>Leakage</h2>
<p>The labels have no attribute column, so no leakage was measured.</p>
{% endfor %}
{% if sweeps %}
<h2>Sweeps</h2>
<p class="note">Leakage is balanced accuracy. PolyProtect is on compressed embeddings, with a shared key.</p>
<div class="panels">
{% for parameter in sweeps %}
<img src="{{ images['sweep-' + parameter] }}" alt="Rank-1, inversion and leakage against {{ parameter }}">
{% endfor %}
</div>
{% endif %}
{% for table in rest %}{{ show(table) }}{% endfor %}
"""

_LINES = ("-", "--", ":")


class Table(NamedTuple):
    title: str
    note: str
    head: list[str]
    rows: list[list[str]]

    def text(self) -> str:
        lines = [self.head, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
        return "\n".join([self.title, *map("  ".join, aligned)])


def check_report(folder: str | Path, images: Iterable[str] = ("fmr-fnmr",)) -> None:
    """Refuses a folder in which a report would replace anything but an earlier one."""
    results, otherwise = Path(folder, "results.json"), "is not part of a report of evit shield evaluate"
    check_output(results, (), lambda path: bool(_RESULTS_START.match(start_of(path))), otherwise)
    check_page(Path(folder, "report.html"))

    def is_our_plot(path: Path) -> bool:
        return results.exists() and b"Matplotlib" in start_of(path)

    for name in images:
        check_output(Path(folder, f"{name}.png"), (), is_our_plot, otherwise)


def write_report(results: dict[str, Any], folder: str | Path) -> Path:
    """Writes `report.html`, `results.json` and a PNG file of each plot, and returns the page's path."""
    folder, images = Path(folder), {}
    figures = {"fmr-fnmr": error_curves(results["protections"])}
    figures |= {f"sweep-{name}": sweep_plot(name, series) for name, series in results["sweeps"].items()}
    check_report(folder, figures)
    files = {"results.json": json.dumps(results, indent=1).encode()}
    for name, figure in figures.items():
        figure.savefig(png := io.BytesIO(), format="png", dpi=144)
        files[f"{name}.png"], images[name] = png.getvalue(), image_uri(png.getvalue())
    for name, data in files.items():
        replace_file(folder / name, data)
    write_page(
        folder / "report.html",
        f"Protections for {results['embeddings']}",
        _PAGE,
        main=main_table(results),
        leakage=leakage_tables(results),
        rest=[encryption_table(results), time_table(results)],
        images=images,
        **results,
    )
    return folder / "report.html"


def summary(results: dict[str, Any]) -> str:
    """The tables of recognition and leakage, as text."""
    shown = [main_table(results), *leakage_tables(results)]
    return "\n\n".join(table._replace(title=printable(table.title)).text() for table in shown)


def main_table(results: dict[str, Any]) -> Table:
    rows = [
        [
            name,
            *_cells(found, ".1%", "rank_1", "rank_1_worst_key", "eer"),
            *_cells(found, ".2f", "linkability"),
            *_cells(found.get("inversion", {}), ".2f", "cosine"),
            *_cells(found.get("inversion", {}), ".0%", "identified"),
        ]
        for name, found in results["protections"].items()
    ]
    note = (
        "Rank-1 is leave-one-out identification, and EER the rate at which false matches and false "
        "non-matches are equal. PolyProtect has one key for all unless the row says otherwise. Rank-1, "
        "leakage and inversion are then means over m keys; EER and the rows under CKKS are for the first. "
        "Hashing a query with the true identity's key presumes the answer. Linkability (D_sys) is 0 when "
        "templates under different keys cannot be linked, and 1 when they always can. Inversion is with "
        "the PolyProtect key known: the cosine of the recovered and the true centred embedding, and how "
        "often the recovered one finds its identity."
    )
    head = ["Protection", "Rank-1", "Worst key", "EER", "Linkability", "Inverted cosine", "Identified"]
    return Table("Recognition, linkability and inversion", note, head, rows)


def leakage_tables(results: dict[str, Any]) -> list[Table]:
    tables = []
    for attribute, baseline in results["protections"]["None"]["attributes"].items():
        rows = [
            [
                name,
                *_cells(leak, ".1%", "balanced_accuracy"),
                *_cells(leak, ".3f", "auc"),
                *_cells(leak, ".1%", "accuracy", "majority_rate"),
                *_cells(leak, ".3f", "privacy_gain", "suppression_rate"),
            ]
            for name, found in results["protections"].items()
            if (leak := found.get("attributes", {}).get(attribute))
        ]
        note = (
            f"Guessing gives a balanced accuracy of {baseline['chance']:.1%} and an AUC of 0.5. Privacy "
            "Gain and Suppression Rate are of balanced accuracy. The CKKS row is the paper's classifier on "
            "the bytes of a sample of ciphertexts: a check for blunders, and no evidence of security."
        )
        head = ["Protection", "Balanced", "AUC", "Accuracy", "Majority", "Privacy Gain", "Suppression Rate"]
        tables.append(Table(f"Leakage of {attribute}", note, head, rows))
    return tables


def encryption_table(results: dict[str, Any]) -> Table:
    rows = [
        [
            name,
            str(found["encrypted_queries"]),
            *_cells(found, ".1e", "largest_error", "polynomial_error"),
            *_cells(found, "d", "refused"),
        ]
        for name, found in results["protections"].items()
        if "largest_error" in found
    ]
    note = (
        "Above, accuracy under CKKS is from each scheme's formula, computed in the clear. The tested rows "
        "were also really enrolled and searched. CKKS error is the largest gap between a revealed score "
        "and the formula's, and polynomial error that between the paper's formula and the cosine. A "
        "refused row lies outside the polynomial's range, and counts as a miss."
    )
    head = ["Protection", "Queries run", "CKKS error", "Polynomial error", "Refused rows"]
    return Table("Encrypted runs", note, head, rows)


def time_table(results: dict[str, Any]) -> Table:
    rows = [
        [stage, f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}"] for stage, ms in results["milliseconds"].items()
    ]
    note = "From this one run. Times are for one embedding, of a batch, unless the row says otherwise."
    return Table("Time of each stage", note, ["Stage", "Milliseconds"], rows)


def _cells(values: dict[str, Any], style: str, *names: str) -> list[str]:
    return ["-" if values.get(name) is None else format(values[name], style) for name in names]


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
