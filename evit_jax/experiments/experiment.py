"""Trains an experiment's runs, several at a time, and tabulates their scores over seeds.

Run again, it does only what is left.
"""

import json
import logging
import os
import signal
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from evit_base.errors import EvitError, explained, may_pass, printable
from evit_base.locations import Location, locate
from evit_base.outputs import atomic_file, check_page, check_replaceable, replace_file
from evit_base.workers import process_pool, run_task
from evit_jax.evaluation.evaluate import catalogue_labels, checked_run, embed_rows, scored_entries
from evit_jax.evaluation.files import write_batches
from evit_jax.evaluation.pages import render_page
from evit_jax.evaluation.provenance import write_provenance
from evit_jax.experiments.design import (
    Dataset,
    Experiment,
    Run,
    Trial,
    distinct_runs,
    expand,
    part,
    read_experiment,
)
from evit_jax.models.saved import load_model
from evit_jax.training.cluster import from_leader, is_leader, stop_requests, together
from evit_jax.training.data import photos_in
from evit_jax.training.loop import train
from evit_jax.training.run import Data
from evit_jax.training.workdir import Workdir
from input_pipeline.shards import Shard
from input_pipeline.tables import write_table

logger = logging.getLogger(__name__)

SCORES_FILE, FAILURE_FILE, TEACHER_FILE = "scores.json", "failure.txt", "teacher.npz"
SCORES_VERSION = 1
_POLL_SECONDS = 0.1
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


class Results(NamedTuple):
    """The table's `rows`, how many of the runs asked for `failed`, and how many in all are `left`."""

    rows: list[Row]
    failed: int
    left: int


def run_experiment(
    experiment: Experiment | str | Path,
    data: Mapping[str, str | Path | Dataset],
    workdir: Location,
    overrides: Sequence[str] = (),
    jobs: int = 1,
    *,
    shard: Shard | None = None,
    depth: int | None = None,
    train: bool = True,
    trained_on: bool = False,
) -> Results:
    """Does the runs that `workdir` lacks, going on after one that fails, and writes the tables there.

    On several hosts, each calls `cluster.join` and then this, and all work on one run at a time.

    Args:
        experiment: From `read_experiment`, or the name or path of one.
        data: Labelled features, by the dataset's name.
        overrides: `--set` options for every run.
        jobs: Runs at a time, in as many processes, which share the devices.
        shard: Does only a `part` of the runs, with `depth`. The last part to end writes the tables.
        train: Without it, only writes the tables of what is done.
        trained_on: Scores runs on photos that they trained on, as features with no split need.
    """
    experiment = experiment if isinstance(experiment, Experiment) else read_experiment(experiment)
    with together():
        if is_leader():
            check_results(workdir)
        datasets = {
            name: each if isinstance(each, Dataset) else Dataset.open(each, trained_on)
            for name, each in data.items()
        }
        trials = expand(experiment, datasets, overrides, workdir)
    runs = distinct_runs(trials)
    own = part(runs, shard or Shard(), depth)
    labels = {trial.run.name: trial.label for trial in trials if trial.run}
    for run, result in run_all(own if train else [], workdir, jobs):
        logger.info("%s (%s): %s", printable(labels[run.name]), run.name, summary(result))
    results = {run.name: end for run in runs if (end := recorded(run, workdir))}
    rows, left = result_rows(trials, results), len(runs) - len(results)
    with together():
        if is_leader() and not (left and len(own) < len(runs)):
            write_results(workdir, experiment.title, rows)
    return Results(rows, sum(isinstance(results.get(run.name), str) for run in own), left)


class Stopped(KeyboardInterrupt):
    """A run was saved and stopped for a `signal`."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = number


def run_all(runs: Sequence[Run], workdir: Location, jobs: int = 1) -> Iterator[tuple[Run, Scores | str]]:
    """Yields each run as it ends, with its scores or with the reason why it failed.

    With `jobs` above 1, that many processes share the devices.
    """
    if jobs < 1:
        raise EvitError(f"--jobs is {jobs}: give 1 or more")
    left = {run.name: run for run in runs}
    if jobs == 1:
        return ((run, _attempt(run, locate(workdir))) for run in left.values())
    if _is_on_tpu(os.environ):
        raise EvitError(f"--jobs is {jobs}, but processes cannot share a TPU: leave out --jobs")
    return _in_processes(left, os.fspath(workdir), jobs)


def _is_on_tpu(environment: Mapping[str, str]) -> bool:
    """Asking JAX would take the TPU. It sets `TPU_ML_PLATFORM` as it is imported, if it sees the chips."""
    if platforms := environment.get("JAX_PLATFORMS"):
        return platforms.startswith("tpu")
    is_promised = environment.get("EVIT_ACCELERATORS", "").startswith("tpu")
    return is_promised or any(name in environment for name in ("TPU_ML_PLATFORM", "TPU_WORKER_HOSTNAMES"))


def _in_processes(left: dict[str, Run], workdir: str, jobs: int) -> Iterator[tuple[Run, Scores | str]]:
    """A signal or an error is passed on to each run as SIGTERM, and waits until all have saved."""
    # JAX would otherwise give most of a GPU's memory to the first process.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    running: dict[Future[Scores | str], tuple[Run, Executor]] = {}
    with stop_requests() as requested, ExitStack() as stack:
        # A pool each, because a pool that loses one process ends all its others.
        idle = [stack.enter_context(process_pool(1, _attempt_aloud)) for _ in range(min(jobs, len(left)))]
        process_ids = {pool: pool.submit(os.getpid) for pool in idle}
        try:
            while (left or running) and not requested():
                unfinished = {*left, *(run.name for run, _ in running.values())}
                ready = [
                    name for name, run in left.items() if unfinished.isdisjoint(e.name for e in run.ancestors)
                ]
                for name in ready[: len(idle)]:
                    run, pool = left.pop(name), idle.pop()
                    running[pool.submit(run_task, run, workdir)] = run, pool
                for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                    run, pool = running.pop(future)
                    idle.append(pool)
                    if not (requested() and future.exception()):
                        yield run, future.result()
        finally:
            for future, (_, pool) in running.items():
                with suppress(BrokenExecutor, ProcessLookupError):
                    if (process_id := process_ids[pool].result()) and not future.done():
                        os.kill(process_id, signal.SIGTERM)
            wait(running)
        if number := requested():
            logger.info("stopped, with each run saved: run the same command to resume")
            raise Stopped(number)


def recorded(run: Run, workdir: Location) -> Scores | str | None:
    """The run's scores, or why it last failed, or None if it has not ended."""
    folder = locate(workdir) / run.name
    try:
        if (folder / SCORES_FILE).exists():
            return read_scores(folder / SCORES_FILE)
    except EvitError as error:
        return str(error)
    return (folder / FAILURE_FILE).read_text().strip() if (folder / FAILURE_FILE).exists() else None


def _attempt_aloud(run: Run, workdir: str) -> Scores | str:
    logging.basicConfig(format="%(message)s")
    return _attempt(run, locate(workdir))


def _attempt(run: Run, workdir: epath.Path) -> Scores | str:
    """The leading host alone decides and writes. An outage is no failure of the run, so it is raised."""
    folder = workdir / run.name
    with together():
        done = is_leader() and (folder / SCORES_FILE).exists()
        if is_leader() and not done:
            Workdir(folder).check_writable()
        if is_leader() and not done and (folder / FAILURE_FILE).exists():
            (folder / FAILURE_FILE).unlink(missing_ok=True)
    if not from_leader(np.array(done)):
        try:
            scores = _train_and_score(run, workdir)
            name, content = SCORES_FILE, json.dumps({"version": SCORES_VERSION, **scores})
        except Exception as error:
            # Hosts are still in step only after the errors that they tell each other of.
            if may_pass(error) and (isinstance(error, OSError) or jax.process_count() > 1):
                raise
            if may_pass(error):
                logger.exception("%s met an error", run.name)
            name, content = FAILURE_FILE, printable(explained(error) or repr(error))
        with together():
            if is_leader():
                replace_file(folder / name, content.encode() + b"\n")
    return recorded(run, workdir) or "only host 0 sees the workdir"


def _train_and_score(run: Run, workdir: epath.Path) -> Scores:
    with together():
        if run.ancestors and not (workdir / run.ancestors[-1].name / SCORES_FILE).exists():
            raise EvitError(f"the run that it {'starts' if run.init else 'learns'} from failed")
        store, start, used = run.data.reopen(run.config.input_memory), time.monotonic(), time.process_time()
    _train(run, store, workdir)
    seconds = time.monotonic() - start
    with together():
        scores = _score(run, Workdir(workdir / run.name)) if is_leader() else {}
    return scores | {"seconds": seconds, "cpu_seconds": time.process_time() - used}


def _train(run: Run, data: Data, workdir: epath.Path) -> None:
    """A run that has its scores is not visited again, so this is where an earlier run's model is mended."""
    config, folder = run.config, workdir / run.name
    for earlier in run.ancestors[-1:]:
        with together():
            spoiled = is_leader() and not _opens(workdir / earlier.name)
        if from_leader(np.array(spoiled)):
            _train(earlier, earlier.data.path, workdir)
    if run.teacher:
        config = replace(config, distil=replace(config.distil, teacher=str(folder / TEACHER_FILE)))
        with together():
            # A resumed run must meet the very same vectors, which another device would not give.
            if is_leader() and not (folder / TEACHER_FILE).exists():
                store = run.teacher.data.reopen(config.input_memory)
                taught = embed_rows(workdir / run.teacher.name, store, photos_in(store.catalogue, "train"))
                folder.mkdir(parents=True, exist_ok=True)
                write_batches(folder / TEACHER_FILE, [taught[:3]])
    with stop_requests() as requested:
        train(config, data, folder, workdir / run.init.name if run.init else None)
        # A run that is stopped in its last step is finished, but the runs after it must not begin.
        if number := requested():
            raise Stopped(number)


def _opens(model: epath.Path) -> bool:
    try:
        load_model(model)
    except EvitError:
        return False
    return True


def read_scores(path: Path) -> Scores:
    """The scores that a finished run left."""
    try:
        scores = dict(json.loads(path.read_bytes()))
        version = int(scores.pop("version"))
    except (ValueError, TypeError, KeyError) as error:
        raise EvitError(f"{path} is damaged: delete it to score the run again") from error
    if version > SCORES_VERSION:
        raise EvitError(f"{path} has scores format {version}: upgrade evit-jax to read it")
    return scores


def _score(run: Run, workdir: Workdir) -> Scores:
    """Embeds the test rows into the workdir, and ranks them."""
    # Features that were overwritten where they lie would have changed under the run.
    store, model = run.data.reopen(run.config.input_memory), load_model(workdir.path)
    write_provenance(workdir.path, store, np.empty(0, int), run.data.path, workdir.path)
    rows, queries = scored_entries(catalogue_labels(store.catalogue))
    embedded, labels = embed_rows(workdir.path, store, rows), np.asarray(store.catalogue.labels)[rows]
    scored = checked_run(run.name, embedded, labels, queries, run.data.trained_on)
    note = {"model": model.fingerprint, "workdir": "."}
    write_batches(workdir.path / "test-embeddings.npz", [embedded[:3]], note)
    scores = scored.scores | {"trained_on": scored.trained_on}
    scores |= {name: score for name, score in workdir.best.items() if name != "step"}
    if losses := [line["loss"] for line in workdir.log()]:
        scores |= {"first_loss": losses[0], "last_loss": losses[-1]}
    return scores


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
