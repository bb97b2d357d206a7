"""Runs the ablations of the paper's Tables 4 to 7. The scores are on test rows, and choose nothing."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from evit_base.errors import EvitError
from evit_jax.experiments.design import Dataset, Run, Stage, expand, read_experiment
from evit_jax.experiments.experiment import Scores, markdown, run_all, summary

logger = logging.getLogger(__name__)


class Cell(NamedTuple):
    """One entry of a table. Without a `run` it cannot be filled, and `note` says why."""

    table: int
    row: str
    column: str
    run: Run | None
    scores: Scores | None = None
    note: str = ""


def plan(
    data: Mapping[str, str | Path],
    pixels: Mapping[str, str | Path] | None = None,
    tables: Sequence[int] = (4, 5, 6, 7),
    size: Literal["small", "paper"] = "small",
    overrides: Sequence[str] = (),
    trained_on: bool = False,
    workdir: str | Path | None = None,
) -> list[Cell]:
    """Every cell of `tables`, with the run that fills it.

    Args:
        data: Labelled features for each column, by the column's name.
        pixels: The output of `extract_pixels` for any of those columns, which Table 7 needs.
        size: The small ViT in short runs, or the paper's own model and settings.
        overrides: `--set` options for every run. A row's own switches win over them.
        trained_on: Allows features with no split, whose runs are scored on their training photos.
        workdir: Where the sweep may have begun already.
    """
    if unknown := set(pixels or {}) - set(data):
        raise EvitError(f"--pixels names the column {min(unknown)!r}, and no --data does: use the same NAME=")
    stores = {name: Dataset.open(path, trained_on) for name, path in data.items()}
    stores |= {f"{name}-pixels": Dataset.open(path, trained_on) for name, path in (pixels or {}).items()}
    for name, store in stores.items():
        if (name not in data) != (store.tags.scheme == "pixels"):
            raise EvitError(f"{store.path}: give features to --data, and cipher pixels to --pixels")
    cells, experiment = [], read_experiment("ablations-paper" if size == "paper" else "ablations")
    # Here a column may have any name, and gets every table.
    experiment = replace(experiment, stages=[replace(stage, datasets=()) for stage in experiment.stages])
    for trial in expand(experiment, stores, overrides, workdir):
        run, note = trial.run, "" if trial.run else "needs --pixels"
        if run and run.config.model.uses_positions and run.data.tags.scheme == "shuffled":
            run, note = None, "needs --scheme paper"
        if (table := _table_of(trial.stage)) in tables:
            cells.append(Cell(table, _row_label(trial.stage, trial.point), trial.dataset, run, note=note))
    return cells


def _table_of(stage: Stage) -> int:
    return int(stage.table.removeprefix("Table ").partition(".")[0])


def _row_label(stage: Stage, point: dict[str, Any]) -> str:
    """The paper's name for one point of a stage's grid."""
    names = {"model.depth": "L = {}", "arcface.scale": "s = {}", "arcface.margin": "margin {}"}
    label = ", ".join(names[name].format(point[name]) for name in names if name in point) or stage.name
    return f"{label}, seed {point['seed']}" if "seed" in point else label


def sweep(cells: Sequence[Cell], workdir: str | Path, jobs: int = 1) -> list[Cell]:
    """Does the runs of `plan` that `workdir` lacks. A cell whose run failed has no scores."""
    results = {}
    for run, result in run_all([cell.run for cell in cells if cell.run], workdir, jobs):
        results[run.name] = result
        rows = [f"table {c.table}, {c.row} ({c.column})" for c in cells if c.run and c.run.name == run.name]
        logger.info("%s: %s", rows[0] if rows else run.name, summary(result))

    def filled(cell: Cell) -> Cell:
        result = results[cell.run.name] if cell.run else cell.note
        if isinstance(result, str):
            return cell._replace(note="failed" if cell.run else result)
        return cell._replace(scores=result)

    return [filled(cell) for cell in cells]


def format_tables(cells: Sequence[Cell]) -> str:
    """The tables in Markdown. A cell that is still to be run shows its run's folder."""
    titles = {_table_of(stage): stage.table for stage in read_experiment("ablations").stages}
    sections = []
    for table in dict.fromkeys(cell.table for cell in cells):
        own = [cell for cell in cells if cell.table == table]
        lines = [["", *dict.fromkeys(cell.column for cell in own)]]
        for row in dict.fromkeys(cell.row for cell in own):
            lines.append([row, *(_text(cell) for cell in own if cell.row == row)])
        sections.append(f"{titles[table]}: mAP@100, lenient / strict\n\n{markdown(lines)}")
    return "\n\n".join(sections)


def _text(cell: Cell) -> str:
    if cell.scores:
        return f"{cell.scores['map_at_100_hits']:.3f} / {cell.scores['map_at_100']:.3f}"
    return cell.run.name if cell.run and not cell.note else cell.note
