"""What `launch` finds out about a run or an experiment: that it can run, what is left, and its command."""

import dataclasses
import itertools
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from evit_base.errors import EvitError
from evit_base.locations import is_remote
from evit_base.outputs import check_writable
from evit_jax.experiments.compiler import DEVICES, find_device
from evit_jax.experiments.design import (
    Dataset,
    datasets_from,
    distinct_runs,
    expand,
    is_experiment,
    read_experiment,
    shipped_experiments,
)
from evit_jax.experiments.experiment import check_results, recorded
from evit_jax.experiments.job import Facts, Job
from evit_jax.experiments.plan import check, check_memory
from evit_jax.models.saved import model_files
from evit_jax.objectives.augment import AugmentConfig
from evit_jax.training.config import Config, config_fields, flat_fields, read_config, shipped_configs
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


def inputs_of(job: Job) -> list[str]:
    """The paths of the job's features and starting model."""
    if is_experiment(job.config):
        return list(datasets_from(job.datasets or [job.data]).values())
    read_config(job.config, job.overrides)
    return [job.data, *([job.init] if job.init and job.init not in PACKAGED else [])]


def check_run(job: Job, awaited: Mapping[str, Facts], needed: Sequence[str]) -> tuple[list[str], list[Wave]]:
    """Refuses a job that must fail. Returns `evit`'s arguments, and an experiment's waves.

    Args:
        awaited: The inputs that other jobs are still to write.
        needed: Those that must otherwise be here, if the job's hosts share this machine's files.
    """
    for path in needed if job.shares_files else ():
        if path not in awaited and not is_remote(path) and not os.path.exists(path):
            raise EvitError(f"{path} does not exist: correct the path before the job waits its turn")
    placed = dataclasses.replace(job, workdir=_for_hosts(job, job.workdir))
    if is_experiment(job.config):
        waves = _check_experiment(job, awaited)
        return _experiment_command(placed), waves
    _check_training(job, awaited)
    return _train_command(placed), []


def _check_training(job: Job, awaited: Mapping[str, Facts]) -> None:
    config = read_config(job.config, job.overrides)
    data, init = (
        path if path and path not in awaited and _visible(job, path) else None
        for path in (job.data, job.init)
    )
    # With a starting model that cannot be seen, the run's architecture is not known.
    workdir = job.workdir if job.shares_files and not is_remote(job.workdir) and init == job.init else None
    _check_workdir(job, lambda path: Workdir(path).check_writable())
    _check(job, config, data, init, workdir, awaited.get(job.data, {}).get("photos"))


def _check_experiment(job: Job, awaited: Mapping[str, Facts]) -> list[Wave]:
    if job.init or job.profile:
        raise EvitError("--init and --profile are for a single run: give an experiment's stages an init")
    _check_workdir(job, check_results)
    paths = datasets_from(job.datasets or [job.data])
    here = [path for path in dict.fromkeys(paths.values()) if path not in awaited and _visible(job, path)]
    stores = {path: open_features(path) for path in here}
    data = {
        name: Dataset.of(path, stores[path], job.trained_on)
        if path in stores
        else Dataset(path, path, Tags())
        for name, path in paths.items()
    }
    seen = job.shares_files and not is_remote(job.workdir)
    trials = expand(read_experiment(job.config), data, job.overrides, job.workdir if seen else None)
    # Seeds differ in nothing that is checked.
    for trial in {(t.stage.table, *t.settings.items()): t for t in trials if t.run}.values():
        config = trial.config
        try:
            if trial.stage.init:
                config = with_architecture_of(config, trial.origin.config.model)
            # A teacher's vectors do not exist yet, so its student is checked without data.
            store = None if trial.stage.teacher else stores.get(trial.run.data.path)  # type: ignore[union-attr]
            _check(job, config, store, None, None)
        except EvitError as error:
            raise EvitError(f"{trial.label}: {error}") from error
    runs, waves = distinct_runs(trials), []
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


def _check(
    job: Job,
    config: Config,
    data: Data | None,
    init: str | None,
    workdir: str | None,
    photos: int | None = None,
) -> None:
    tpu, tasks = job.tpu, job.tasks_per_node if job.target == "slurm" else None
    count = tpu.devices if tpu else 1 if job.target == "tpu" else job.nodes * (job.accelerators or tasks or 1)
    device = find_device(job.device) if job.device else DEVICES[tpu.device] if tpu else None
    run = check(config, data, init, count, workdir, photos)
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


def _train_command(job: Job) -> list[str]:
    config, overrides = _for_hosts(job, job.config), job.overrides
    if not job.shares_files and config not in shipped_configs():
        config, overrides = _from_shipped(job)
    options = [("--data", _for_hosts(job, job.data)), ("--workdir", job.workdir)]
    options += [("--init", _for_hosts(job, job.init))] if job.init else []
    options += [("--set", override) for override in overrides]
    return ["train", config, *itertools.chain(*options), *["--profile"] * job.profile]


def _experiment_command(job: Job) -> list[str]:
    """Hosts that cannot read the file, or the configs that it names, get their content."""
    source = job.config if job.config in shipped_experiments() else _for_hosts(job, job.config)
    if not job.shares_files and source not in shipped_experiments():
        experiment = read_experiment(source)
        stages = [
            dataclasses.replace(stage, config=_spelled_out(stage.config)) for stage in experiment.stages
        ]
        source = dataclasses.replace(experiment, stages=stages).inline
    data = datasets_from(job.datasets or [job.data])
    options = [f"--data={name}={_for_hosts(job, path)}" for name, path in data.items()]
    return [
        "experiment",
        source,
        *options,
        f"--workdir={job.workdir}",
        *(f"--set={s}" for s in job.overrides),
        *["--trained-on"] * job.trained_on,
    ]


def _spelled_out(config: str | dict[str, str]) -> Any:
    if isinstance(config, dict):
        return {dataset: _spelled_out(each) for dataset, each in config.items()}
    return config if config in shipped_configs() else json.dumps(config_fields(config))


def _for_hosts(job: Job, path: str) -> str:
    """A path that holds from any folder, if the hosts share this machine's files."""
    named = path in (shipped_configs() if path == job.config else PACKAGED if path == job.init else ())
    return os.path.abspath(path) if job.shares_files and not named and not is_remote(path) else path


def _from_shipped(job: Job) -> tuple[str, list[str]]:
    """For hosts that cannot read the config file: a shipped config, and `--set` for the rest."""
    config = read_config(job.config, job.overrides)
    base = next(
        name for name in (f"compact-{config.objective}", "compact-arcface") if name in shipped_configs()
    )
    kinds = [f"model.kind={config.model.kind}", f"objective={config.objective}"]
    kinds += [f"augment.kind={config.augment.kind}"] * (config.augment.kind != AugmentConfig.kind)
    shipped = flat_fields(read_config(base, kinds))
    changes = [f"{name}={value}" for name, value in flat_fields(config).items() if shipped[name] != value]
    return base, [*kinds, *changes]
