"""Fills in a scheduler's template from `launch/`, and hands the result to that scheduler."""

import dataclasses
import hashlib
import itertools
import json
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from typing import Any

import jinja2

from evit_base.locations import is_remote
from evit_jax.errors import EvitError
from evit_jax.experiments.design import datasets_from, is_experiment, read_experiment, shipped_experiments
from evit_jax.experiments.devices import tpu_slice
from evit_jax.experiments.job import Job
from evit_jax.experiments.preflight import PACKAGED, check_experiment, check_run
from evit_jax.plugins import named_plugins
from evit_jax.shipped import shipped_folder
from evit_jax.training.config import config_fields, flat_fields, read_config, shipped_configs

logger = logging.getLogger(__name__)

_CLIENTS = {"local": "bash", "slurm": "sbatch", "tpu": "gcloud", "k8s": "kubectl"}


def render(job: Job) -> str:
    """The script or manifest that `submit` hands over. A job that must fail is refused here."""
    if job.target == "slurm" and job.accelerators and job.tasks_per_node not in (None, 1, job.accelerators):
        raise EvitError("--tasks-per-node must be 1 or equal to --accelerators: leave it out for one a GPU")
    waves = check_experiment(job) if is_experiment(job.config) else check_run(job)  # type: ignore[func-returns-value]
    for option in job.unused_options:
        logger.warning("warning: %s has no meaning for %s, so it is left out", option, job.target)
    if job.target == "tpu" and job.accelerator_type and not job.image:
        logger.warning("warning: a new TPU has no evit, so the run will fail there: give --image")
    if not job.outlasts_host(job.workdir):
        cure = "give a gs:// path" + " or one on a --volume" * (job.target == "k8s")
        logger.warning("warning: %s will be lost with its host: %s", job.workdir, cure)
    job = dataclasses.replace(job, workdir=_for_hosts(job, job.workdir))
    program = [sys.executable, "-m", "evit_jax"] if job.shares_files else ["evit"]
    command = [*program, *(_experiment_command(job) if waves else _train_command(job))]
    tpu, registry = tpu_slice(job.accelerator_type), (job.image or "").partition("/")[0]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped_folder("launch")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"words": shlex.join, "yaml": _yaml_text, "unexpanded": _unexpanded}
    templates.filters["ranges"] = _ranges
    return templates.get_template("k8s.yaml.j2" if job.target == "k8s" else f"{job.target}.sh.j2").render(
        job=job,
        name=job.job_name,
        port=job.port or 20000 + job.digest % 10000,
        train=command,
        waves=waves,
        # It ends a script within a script, so no argument may hold it.
        fence="END_" + hashlib.sha256(repr([command, _variables(job)]).encode()).hexdigest()[:16],
        variables=_variables(job),
        environments=[_local_environment(job, process) for process in range(job.nodes)],
        volumes=[volume.split(":", 1) for volume in job.volumes],
        runtime=job.runtime or (tpu.runtime if tpu else "tpu-ubuntu2204-base"),
        registry=registry if registry.endswith((".pkg.dev", "gcr.io")) else None,
        in_bucket=is_remote(job.workdir),
    )


def submit(job: Job) -> int:
    """Submits `job` and returns the client's exit status. `local` and `tpu` return when the run ends."""
    experiment = is_experiment(job.config)
    if not experiment:
        read_config(job.config, job.overrides)
    paths = datasets_from(job.datasets or [job.data]).values() if experiment else (job.data, job.init)
    for path in paths if job.shares_files else ():
        if path and path not in PACKAGED and not is_remote(path) and not os.path.exists(path):
            raise EvitError(f"{path} does not exist: correct the path before the job waits its turn")
    text = render(job)
    if not shutil.which(_CLIENTS[job.target]):
        raise EvitError(
            f"{_CLIENTS[job.target]} is not on PATH: run this where it is, or save what --dry-run prints"
        )
    if job.target == "k8s" or (job.target == "slurm" and not experiment):
        client = ["sbatch"] if job.target == "slurm" else ["kubectl", "apply", "-f", "-"]
        return subprocess.run(client, input=os.fsencode(text)).returncode
    with subprocess.Popen(["bash", "-c", text]) as script:
        # Ctrl-C reaches the script by itself. Either way, this process waits for the save.
        previous = {
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: script.terminate()),
            signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        }
        status = script.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status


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


def _variables(job: Job) -> dict[str, str]:
    """The environment of the job's hosts. `local` promises no GPUs, since it rehearses on a CPU too."""
    plugins = (_for_hosts(job, name) if name.endswith(".py") else name for name in named_plugins())
    gpus = f"gpu:{job.nodes * job.accelerators}" if job.accelerators and job.target != "local" else ""
    variables = {
        "EVIT_PLUGINS": ",".join(plugins),
        "EVIT_ACCELERATORS": "tpu" if job.target == "tpu" else gpus,
    }
    return {name: value for name, value in variables.items() if value}


def _from_shipped(job: Job) -> tuple[str, list[str]]:
    """For hosts that cannot read the config file: a shipped config, and `--set` for the rest."""
    config = read_config(job.config, job.overrides)
    base = next(
        name for name in (f"compact-{config.objective}", "compact-arcface") if name in shipped_configs()
    )
    kinds = [f"model.kind={config.model.kind}", f"objective={config.objective}"]
    shipped = flat_fields(read_config(base, kinds))
    changes = [f"{name}={value}" for name, value in flat_fields(config).items() if shipped[name] != value]
    return base, [*kinds, *changes]


def _ranges(numbers: list[int]) -> str:
    """Ascending numbers as `--array` takes them: 0-2,5."""
    runs = ([*run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0][1]}-{run[-1][1]}" if run[1:] else str(run[0][1]) for run in runs)


def _local_environment(job: Job, process: int) -> list[str]:
    """Gives one local process its own GPUs, or as many CPU devices on a machine without."""
    if not job.accelerators:
        return []
    own = slice(process * job.accelerators, (process + 1) * job.accelerators)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [str(gpu) for gpu in range(own.stop)] if visible is None else visible.split(",")
    return ["env", f"CUDA_VISIBLE_DEVICES={','.join(gpus[own])}", f"JAX_NUM_CPU_DEVICES={job.accelerators}"]


def _yaml_text(text: str) -> str:
    """A quoted string in ASCII. JSON's own escapes split large code points in a way that YAML rejects."""
    return re.sub(r"[^ -~]", lambda match: f"\\U{ord(match[0]):08x}", json.dumps(text, ensure_ascii=False))


def _unexpanded(text: str) -> str:
    """Kubernetes reads `$(NAME)` in a command as a variable and `$$` as one dollar; others stay."""
    return re.sub(r"\$(?=[$(])", "$$", text)
