"""Runs what is left of an experiment, and gathers its results."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from evit_base.locations import Location
from evit_base.text import printable
from evit_jax.experiments.design import Experiment, read_experiment
from evit_jax.experiments.results import Row, check_results, result_rows, write_results
from evit_jax.experiments.runs import Dataset, recorded, run_all
from evit_jax.experiments.scoring import summary
from evit_jax.experiments.trials import distinct_runs, expand, part
from evit_jax.training.hosts import is_leader, together
from input_pipeline.shards import Shard

logger = logging.getLogger(__name__)


class Results(NamedTuple):
    """The table's `rows`, how many of the runs asked for `failed`, and how many in all are `left`."""

    rows: list[Row]
    failed: int
    left: int


def run_experiment(
    experiment: Experiment | str | Path,
    data: Mapping[str, str | Path],
    workdir: Location,
    overrides: Sequence[str] = (),
    jobs: int = 1,
    *,
    shard: Shard | None = None,
    depth: int | None = None,
    train: bool = True,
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
    """
    experiment = experiment if isinstance(experiment, Experiment) else read_experiment(experiment)
    with together():
        if is_leader():
            check_results(workdir)
        trials = expand(experiment, {name: Dataset.open(path) for name, path in data.items()}, overrides)
    runs = distinct_runs(trials)
    own = part(runs, shard or Shard(), depth)
    labels = {trial.run.name: trial.label for trial in trials if trial.run}
    for run, result in run_all(own if train else [], workdir, jobs, inits=False):
        logger.info("%s (%s): %s", printable(labels[run.name]), run.name, summary(result))
    results = {run.name: end for run in runs if (end := recorded(run, workdir))}
    rows, left = result_rows(trials, results), len(runs) - len(results)
    with together():
        if is_leader() and not (left and len(own) < len(runs)):
            write_results(workdir, experiment.title, rows)
    return Results(rows, sum(isinstance(results.get(run.name), str) for run in own), left)
