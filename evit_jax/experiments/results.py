"""An experiment's tables: the mean and deviation over seeds, as text, CSV and a page."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from evit_base.errors import printable
from evit_base.locations import Location, locate
from evit_base.outputs import atomic_file, check_page, check_replaceable, replace_file
from evit_jax.evaluation.pages import render_page
from evit_jax.experiments.design import Trial
from evit_jax.training.workdir import Workdir
from input_pipeline.tables import write_table

SCORES = {"validation_map_at_100_hits": "validation", "map_at_100_hits": "lenient", "map_at_100": "strict"}
Scores = dict[str, float]


class Row(NamedTuple):
    """The seeds of one trial. `scores` are of those that are done, and `notes` of the others."""

    table: str
    settings: dict[str, str]
    scores: list[Scores]
    notes: list[str]
    folders: list[str]
    published: float | None = None

    def spread(self, score: str) -> tuple[float | None, float | None]:
        """The mean and the sample standard deviation, where there are enough seeds for them."""
        values = [each[score] for each in self.scores if score in each]
        return statistics.fmean(values) if values else None, statistics.stdev(values) if values[1:] else None


def result_rows(trials: Sequence[Trial], results: Mapping[str, Scores | str]) -> list[Row]:
    """Gathers `results`, which are by run name. A row's settings are those that differ within its table."""
    groups: dict[tuple, list[Trial]] = {}
    for trial in trials:
        groups.setdefault((trial.stage.table, *trial.settings.items()), []).append(trial)
    rows = []
    for (table, *_), seeds in groups.items():
        runs = {trial.run.name: results.get(trial.run.name, "not run yet") for trial in seeds if trial.run}
        notes = [each for each in runs.values() if isinstance(each, str)]
        scores = [each for each in runs.values() if not isinstance(each, str)]
        absent = [f"needs --data {seeds[0].dataset}-{seeds[0].stage.data or '...'}=FEATURES"] * (not runs)
        unsplit = any(trial.run and not trial.run.data.split for trial in seeds)
        seen = ["scored on its training photos"] * (unsplit or any(each.get("trained_on") for each in scores))
        published = seeds[0].stage.published_for(seeds[0].dataset, seeds[0].point)
        rows.append(Row(table, seeds[0].settings, scores, notes + absent + seen, list(runs), published))
    values: dict[tuple[str, str], set[str]] = {}
    for row in rows:
        for name, value in row.settings.items():
            values.setdefault((row.table, name), set()).add(value)
    return [
        row._replace(settings={n: v for n, v in row.settings.items() if len(values[row.table, n]) > 1})
        for row in rows
    ]


def summary(result: Scores | str) -> str:
    """A run's result in one line."""
    if isinstance(result, str):
        return f"failed: {result}"
    losses = (
        f"; loss {result['first_loss']:.2f} to {result['last_loss']:.2f}" if "last_loss" in result else ""
    )
    scores = f"{result['map_at_100_hits']:.3f} lenient, {result['map_at_100']:.3f} strict"
    return f"{scores}{losses} in {result['seconds']:.0f} s"


def as_text(rows: Sequence[Row]) -> str:
    """The tables in Markdown."""
    tables = [f"{printable(title)}\n\n".lstrip() + markdown(lines) for title, lines in _tables(rows).items()]
    return "\n\n".join(tables)


def markdown(lines: Sequence[Sequence[str]]) -> str:
    """One table, whose first line is its header."""
    cells = [[printable(cell).replace("|", "\\|") for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def check_results(workdir: Location) -> None:
    """Refuses a workdir in which `write_results` would fail, or would replace anything but earlier tables."""
    (folder := Workdir(workdir)).check_is_folder()
    check_replaceable(folder.path / "results.csv", b",note,folders", "an experiment's table")
    check_replaceable(folder.path / "results.txt", b"| seeds |", "an experiment's table")
    check_page(folder.path / "report.html")


def write_results(workdir: Location, title: str, rows: Sequence[Row]) -> None:
    """Writes `results.txt`, `results.csv` and `report.html`."""
    folder, names = locate(workdir), dict.fromkeys(name for row in rows for name in row.settings)
    columns: dict[str, list[Any]] = (
        {"table": [row.table for row in rows]} if any(r.table for r in rows) else {}
    )
    columns |= {name: [row.settings.get(name, "") for row in rows] for name in names}
    columns["seeds"] = [len(row.scores) for row in rows]
    for score in _scores_in(rows):
        columns[f"{score}_mean"], columns[f"{score}_std"] = map(
            list, zip(*(r.spread(score) for r in rows), strict=True)
        )
    if _has_published(rows):
        columns["published"] = [row.published for row in rows]
    columns |= {"note": [_note(row) for row in rows], "folders": [" ".join(row.folders) for row in rows]}
    with atomic_file(folder / "results.csv") as file:
        write_table(file, columns)
    replace_file(folder / "results.txt", as_text(rows).encode() + b"\n")
    body = files(__package__).joinpath("report.html").read_text("utf-8")
    page = render_page(
        title, body, tables=_tables(rows), rows=rows, numbers=["seeds", *SCORES.values(), "published"]
    )
    replace_file(folder / "report.html", page.encode(errors="replace"))


def _scores_in(rows: Sequence[Row]) -> list[str]:
    return [
        s for s in SCORES if not s.startswith("validation") or any(r.spread(s)[0] is not None for r in rows)
    ]


def _has_published(rows: Sequence[Row]) -> bool:
    return any(row.published is not None for row in rows)


def _note(row: Row) -> str:
    return "; ".join(f"{n} seeds: {note}" if n > 1 else note for note, n in Counter(row.notes).items())


def _tables(rows: Sequence[Row]) -> dict[str, list[list[str]]]:
    tables = {}
    for title in dict.fromkeys(row.table for row in rows):
        own = [row for row in rows if row.table == title]
        names, scores = dict.fromkeys(name for row in own for name in row.settings), _scores_in(own)
        last = ["published"] * _has_published(own) + ["note"] * any(row.notes for row in own)
        tables[title] = [[*names, "seeds", *(SCORES[score] for score in scores), *last]]
        for row in own:
            spreads = (" ± ".join(f"{n:.3f}" for n in row.spread(score) if n is not None) for score in scores)
            settings = (row.settings.get(name, "") for name in names)
            texts = {"published": "" if row.published is None else f"{row.published:.3f}", "note": _note(row)}
            tables[title].append([*settings, str(len(row.scores)), *spreads, *(texts[name] for name in last)])
    return tables
