"""Shows a comparison: one self-contained page, its plots as files, and its figures as JSON."""

import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evit_base.atomic import replace_file
from evit_base.guard import check_output, check_page, start_of
from evit_base.text import printable
from evit_jax.evaluation.pages import image_uri, write_page
from evit_jax.shield.study import plots, tables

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
    figures = {"fmr-fnmr": plots.error_curves(results["protections"])}
    figures |= {f"sweep-{name}": plots.sweep_plot(name, series) for name, series in results["sweeps"].items()}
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
        main=tables.main_table(results),
        leakage=tables.leakage_tables(results),
        rest=[tables.encryption_table(results), tables.time_table(results)],
        images=images,
        **results,
    )
    return folder / "report.html"


def summary(results: dict[str, Any]) -> str:
    """The tables of recognition and leakage, as text."""
    shown = [tables.main_table(results), *tables.leakage_tables(results)]
    return "\n\n".join(table._replace(title=printable(table.title)).text() for table in shown)
