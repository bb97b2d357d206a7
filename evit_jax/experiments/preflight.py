"""What `launch` finds out before it submits: that a job can run, and what an experiment has left to do."""

import logging
import os
from collections.abc import Callable
from typing import NamedTuple

from evit_base.guard import check_writable
from evit_base.locations import is_remote
from evit_jax.errors import EvitError
from evit_jax.experiments.design import Dataset, datasets_from, distinct_runs, expand, read_experiment
from evit_jax.experiments.devices import DEVICES, find_device, tpu_slice
from evit_jax.experiments.experiment import recorded
from evit_jax.experiments.job import Job
from evit_jax.experiments.plan import check, check_memory
from evit_jax.experiments.results import check_results
from evit_jax.models.saved import model_files
from evit_jax.training.config import Config, read_config
from evit_jax.training.run import Data, with_architecture_of
from evit_jax.training.workdir import Workdir
from input_pipeline.records import Tags
from input_pipeline.store import is_feature_store, open_features

logger = logging.getLogger(__name__)

PACKAGED = ("default", "histogram")


class Wave(NamedTuple):
    """An experiment's `runs` that have equally many before them, and the numbers of those that are `left`."""

    runs: int
    left: list[int]


def check_run(job: Job) -> None:
    """Refuses one `evit train` that must fail."""
    config = read_config(job.config, job.overrides)
    data, init = (path if path and _visible(job, path) else None for path in (job.data, job.init))
    # With a starting model that cannot be seen, the run's architecture is not known.
    workdir = job.workdir if job.shares_files and not is_remote(job.workdir) and init == job.init else None
    _check_workdir(job, lambda path: Workdir(path).check_writable())
    _check(job, config, data, init, workdir)


def check_experiment(job: Job) -> list[Wave]:
    """Refuses an experiment in which a run must fail."""
    if job.init or job.profile:
        raise EvitError("--init and --profile are for a single run: give an experiment's stages an init")
    _check_workdir(job, check_results)
    paths = datasets_from(job.datasets or [job.data])
    stores = {path: open_features(path) for path in dict.fromkeys(paths.values()) if _visible(job, path)}
    data = {
        name: Dataset.of(path, stores[path], job.trained_on)
        if path in stores
        else Dataset(path, path, Tags())
        for name, path in paths.items()
    }
    trials = expand(read_experiment(job.config), data, job.overrides)
    # Seeds differ in nothing that is checked.
    for trial in {(t.stage.table, *t.settings.items()): t for t in trials if t.run}.values():
        config = trial.config
        try:
            for earlier in trial.ancestors[:1]:
                config = with_architecture_of(config, earlier.config.model)
            _check(job, config, stores.get(trial.run.data.path), None, None)  # type: ignore[union-attr]
        except EvitError as error:
            raise EvitError(f"{trial.label}: {error}") from error
    runs, waves = distinct_runs(trials), []
    seen = job.shares_files and not is_remote(job.workdir)
    for depth in range(1 + max(len(run.ancestors) for run in runs)):
        results = [seen and recorded(run, job.workdir) for run in runs if len(run.ancestors) == depth]
        waves.append(Wave(len(results), [n for n, each in enumerate(results) if not isinstance(each, dict)]))
    return waves


def _check_workdir(job: Job, check_outputs: Callable[[str], None]) -> None:
    if not job.shares_files or is_remote(job.workdir):
        return
    Workdir(job.workdir).check_is_folder()
    try:
        check_writable(job.workdir)
    except EvitError as error:
        if job.target == "local":
            raise
        # A cluster's nodes may have disks, and rights, that this machine has not.
        logger.warning("warning: seen from here, %s", error)
    else:
        check_outputs(job.workdir)


def _check(job: Job, config: Config, data: Data | None, init: str | None, workdir: str | None) -> None:
    tpu = tpu_slice(job.accelerator_type) if job.target == "tpu" else None
    tasks = job.tasks_per_node if job.target == "slurm" else None
    count = tpu.devices if tpu else 1 if job.target == "tpu" else job.nodes * (job.accelerators or tasks or 1)
    device = find_device(job.device) if job.device else DEVICES[tpu.device] if tpu else None
    run = check(config, data, init, count, workdir)
    if device:
        check_memory(run, device, count)


def _visible(job: Job, path: str) -> bool:
    """A bucket is not opened: that takes credentials, which only the job's hosts may have."""
    if path in PACKAGED:
        return True
    here = not is_remote(path) and os.path.exists(path)
    # A path in a container may name something else on this machine.
    if here and (job.shares_files or is_feature_store(path) or model_files(path)):
        if not job.outlasts_host(path):
            logger.warning("warning: %s is not sent to the job's hosts: put it where they can read it", path)
        return True
    cure = "evit plan opens buckets" if is_remote(path) else "it must exist where the job runs"
    logger.warning("warning: cannot see %s from here, so it is not checked: %s", path, cure)
    return False
