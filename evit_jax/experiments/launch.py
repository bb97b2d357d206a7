"""Fills in a scheduler's template from `launch/`, and hands the result to that scheduler."""

import dataclasses
import fcntl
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
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jinja2

from evit_base.errors import EvitError
from evit_base.locations import is_remote
from evit_jax import shipped_folder
from evit_jax.experiments.job import (
    CORES_AN_ACCELERATOR,
    DONE,
    FOLLOWED,
    MISTAKE,
    RUNNING,
    Facts,
    Job,
    Launched,
    Stage,
    ask,
    kubectl,
    launched,
    ranges,
    records_of,
    writer_of,
)
from evit_jax.plugins import named_plugins

logger = logging.getLogger(__name__)

_CLIENTS = {"local": "bash", "slurm": "sbatch", "tpu": "gcloud", "k8s": "kubectl"}
# A container's image may take minutes longer to reach one host than another.
_JOIN_SECONDS = 900


class _Checked(NamedTuple):
    """A `job` with all that it waits for, and `evit`'s arguments. Only an experiment has `waves`."""

    job: Job
    command: list[str]
    waves: Sequence[Any]
    facts: Facts


def render(job: Job) -> str:
    """The script or manifest that `submit` hands over. A job that must fail is refused here.

    What an edit of that text could put right, such as a path that no volume holds, only gets a warning.
    """
    checked = _checked(job, submitting=False)
    return _filled(checked._replace(job=_with_resources(checked.job)) if job.target == "slurm" else checked)


def submit(job: Job) -> int:
    """Submits `job` and returns the client's exit status. `local` and `tpu` return when the job ends.

    On Slurm and Kubernetes, the job waits for those that are still to write its inputs.
    """
    checked = _checked(job, submitting=True)
    job, command, waves, facts = checked
    if not shutil.which(_CLIENTS[job.target]):
        raise EvitError(
            f"{_CLIENTS[job.target]} is not on PATH: run this where it is, or save what --dry-run prints"
        )
    pods = waves[0].runs if waves and job.nodes == 1 else job.nodes
    firsts = _first_shards(waves if job.target == "slurm" else ())
    shards = pods if job.target == "k8s" and not job.stage else firsts[-1] + job.shards
    place = job.output, job.target, job.job_name, job.job_name, job.namespace
    record = Launched(*place, command, os.getcwd(), shards, facts)
    if (earlier := launched(job.output)) and earlier.can_be_asked and not _make_way(earlier, record):
        return 0
    shutil.rmtree(records_of(job.output), ignore_errors=True)
    if job.target == "slurm":
        checked = checked._replace(job=_with_resources(job, _largest_node(job)))
    text = _filled(checked)
    if job.target in FOLLOWED:
        return _follow(text, record, is_run=not job.stage)
    is_arrays = job.target == "slurm" and bool(waves)
    client = ["sbatch"] if job.target == "slurm" else ["kubectl", "apply", "-f", "-"]
    client, given = (["bash", "-c", text], "") if is_arrays else (client, text)
    done = subprocess.run(client, input=os.fsencode(given), stdout=subprocess.PIPE)
    print(answer := os.fsdecode(done.stdout), end="")
    if done.returncode:
        return done.returncode
    if job.target == "slurm" and (numbers := re.findall(r"^\D*(\d+)", answer, re.MULTILINE)):
        record = dataclasses.replace(record, id=numbers[-1] if is_arrays else numbers[0])
    if is_arrays:
        submitted = [first for first, wave in zip(firsts, waves, strict=False) if wave.left] + firsts[-1:]
        record = dataclasses.replace(record, arrays=dict(zip(numbers, submitted, strict=True)))
        for first, wave in zip(firsts, waves, strict=False):
            for run in set(range(wave.runs)).difference(wave.left):
                record.note(first + run, 0)
    record.record()
    return 0


def _first_shards(waves: Sequence[Any]) -> list[int]:
    """Where each wave of an experiment begins in its record, and then the place of its tables."""
    return list(itertools.accumulate((wave.runs for wave in waves), initial=0))


def _checked(job: Job, *, submitting: bool) -> _Checked:
    def doubt(message: str) -> None:
        if submitting:
            raise EvitError(message)
        logger.warning("warning: %s", message)

    if stage := job.stage:
        job, awaited = _chained(job, stage.inputs)
        facts = _check_stage(job, stage, awaited, submitting)
        checked = _Checked(job, list(stage.words), (), facts)
    else:
        # Only a run needs JAX.
        from evit_jax.experiments import preflight

        job, awaited = _chained(job, inputs := preflight.inputs_of(job))
        command, waves = preflight.check_run(job, awaited, inputs if submitting else ())
        checked = _Checked(job, command, waves, {})
    for option in job.unused_options:
        logger.warning("warning: %s has no meaning for %s, so it is left out", option, job.target)
    if job.target == "tpu" and job.accelerator_type and not job.image:
        doubt("a new TPU has no evit, so the run would fail there: give --image")
    output = (job.stage.output or job.stage.report) if job.stage else job.workdir
    if output and not job.outlasts_host(output) and (job.target == "k8s" or job.accelerator_type):
        cure = "give a gs:// path" + " or one on a --volume" * (job.target == "k8s")
        cure = "give a path on a --volume" if job.stage and job.stage.report else cure
        doubt(f"{output} will be lost with its host: {cure}")
    return checked


def _chained(job: Job, inputs: Sequence[str]) -> tuple[Job, dict[str, Facts]]:
    """`job`, after the jobs that are still to write its inputs, and what is known of each such input."""
    after, awaited = list(job.after), {}
    for path in inputs:
        if (writer := writer_of(job.place(path))) and writer.output != job.output:
            if job.target in FOLLOWED or (writer.target, writer.namespace) != (job.target, job.namespace):
                raise EvitError(
                    f"{path} is still being written by the {writer.target} job {writer.id}: wait for it"
                )
            logger.info("it starts once job %s has written %s", writer.id, writer.output)
            after.append(writer.id)
            awaited[path] = writer.facts
        elif job.after and job.target == "slurm" and not is_remote(path) and not os.path.exists(path):
            awaited[path] = {}
    return dataclasses.replace(job, after=list(dict.fromkeys(after))), awaited


def _check_stage(job: Job, stage: Stage, awaited: Mapping[str, Facts], submitting: bool) -> Facts:
    for path in stage.inputs:
        if not job.outlasts_host(path):
            raise EvitError(
                f"{path} is not sent to the pods: give a path on a --volume, or a key in a --secret"
            )
    for name in [secret.partition(":")[0] for secret in job.secrets if job.target == "k8s" and submitting]:
        if not ask(*kubectl(job.namespace, "get", "secret", name, "--ignore-not-found", "--output=name")):
            raise EvitError(f"there is no secret {name}: make it with kubectl create secret")
    # A pod's paths can be checked only if this machine has them too.
    visible = job.shares_files or all(path in awaited or os.path.exists(path) for path in stage.inputs)
    return stage.check(awaited) if visible else {}


def _make_way(earlier: Launched, job: Launched) -> bool:
    """Clears away the last job for the same output, unless it is this very job and still under way."""
    states, count = earlier.states(), earlier.shards
    # Elsewhere the stage's own check has seen the files.
    is_stage = job.target == "k8s" and job.command[0] not in ("train", "experiment")
    if is_stage and count != job.shards and DONE in states and set(states) != {DONE}:
        raise EvitError(f"{job.output} is partly written, in {count} shards: give --shards {count} again")
    if earlier.is_active:
        same = ("target", "namespace", "command", "folder", "shards")
        if job.target in FOLLOWED or any(getattr(earlier, name) != getattr(job, name) for name in same):
            raise EvitError(
                f"the {earlier.target} job {earlier.id} is still writing {job.output}, in {earlier.shards} "
                f"shard{'s' * (earlier.shards > 1)}: wait for it, or cancel it"
            )
        logger.info(
            "job %s is under way with the same command, so nothing is submitted: to change its image or "
            "resources, cancel it first",
            earlier.id,
        )
        return False
    if earlier.target == "k8s":
        # A Job that has ended cannot be started again.
        ask(
            *kubectl(
                earlier.namespace, "delete", "job", earlier.id, f"{earlier.id}-gate", "--ignore-not-found"
            )
        )
    return True


def _largest_node(job: Job) -> tuple[int, int] | None:
    """The cores and MiB of the largest node that the job could get, if Slurm says."""
    with suppress(EvitError):
        lines = ask("sinfo", "--noheader", "--exact", "--format=%P %c %m")
        wanted = job.partition.split(",") if job.partition else None
        return max(
            (
                (int(cores), int(memory))
                for partition, cores, memory in re.findall(r"^(\S+) (\d+)\S* (\d+)", lines, re.MULTILINE)
                if (partition.rstrip("*") in wanted if wanted else partition.endswith("*"))
            ),
            default=None,
        )
    return None


def _with_resources(job: Job, node: tuple[int, int] | None = None) -> Job:
    """Left to itself, Slurm gives a task one core. These defaults ask for no more than a `node` has."""
    is_shard = bool(job.stage and job.stage.output)
    cpus = CORES_AN_ACCELERATOR * job.accelerators // job.tasks or (4 if is_shard else 8)
    cpus = job.cpus or (max(1, min(cpus, node[0] // job.tasks)) if node else cpus)
    memory = max(4, cpus * job.tasks * (2 if is_shard else 4))
    # A cluster that does not account for memory reports 1 MiB, and is then asked for none.
    memory = job.memory or (min(memory, node[1] >> 10) if node else memory)
    return dataclasses.replace(job, cpus=cpus, memory=memory or None)


def _filled(checked: _Checked) -> str:
    job, command, waves, _ = checked
    program = [sys.executable, "-m", "evit_jax"] if job.shares_files else ["evit"]
    command = [*program, *command, "--mistake-status", str(MISTAKE)]
    command += [] if job.shares_files or job.stage else ["--join-timeout", str(_JOIN_SECONDS)]
    registry = (job.image or "").partition("/")[0]
    processes = min(job.at_once or 1, job.shards) if job.stage else job.nodes
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped_folder("launch")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "words": shlex.join,
        "yaml": _yaml_text,
        "unexpanded": _unexpanded,
        "ranges": ranges,
    }
    return templates.get_template("k8s.yaml.j2" if job.target == "k8s" else f"{job.target}.sh.j2").render(
        job=job,
        name=job.job_name,
        port=job.port or 20000 + job.digest % 10000,
        command=command,
        sharded=bool(job.stage and job.stage.output),
        waves=waves,
        firsts=_first_shards(waves),
        mistake=MISTAKE,
        restarts=(2 if job.target == "local" else 20) if job.restarts is None else job.restarts,
        folder=os.getcwd(),
        notes=str(records_of(job.output)),
        # It tells one command from another, and can end a script within a script, since no argument holds it.
        digest=hashlib.sha256(repr([command, _variables(job)]).encode()).hexdigest()[:16],
        variables=_variables(job),
        environments=[_local_environment(job, process) for process in range(processes)],
        volumes=[volume.split(":", 1) for volume in job.volumes],
        secrets=[secret.split(":", 1) for secret in job.secrets],
        runtime=job.runtime or (job.tpu.runtime if job.tpu else "tpu-ubuntu2204-base"),
        registry=registry if registry.endswith((".pkg.dev", "gcr.io")) else None,
        in_bucket=is_remote(job.output),
    )


def _follow(script: str, record: Launched, *, is_run: bool) -> int:
    """Runs a script to its end. Ctrl-C reaches it by itself, and either signal lets it save first.

    A stage's script leaves its shards' notes itself.
    """
    record.record()
    with open(records_of(record.output) / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_run:
            record.note(0, RUNNING)
        with subprocess.Popen(["bash", "-c", script], pass_fds=[lock.fileno()]) as shell:
            previous = {
                signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: shell.terminate()),
                signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
            }
            status = shell.wait()
            for number, handler in previous.items():
                signal.signal(number, handler)
        status = status if status >= 0 else 128 - status
        if is_run:
            record.note(0, status)
    return status


def _variables(job: Job) -> dict[str, str]:
    """The environment of the job's hosts. `local` promises no GPUs, since it rehearses on a CPU too."""
    plugins = (job.place(name) if name.endswith(".py") else name for name in named_plugins())
    gpus = f"gpu:{job.nodes * job.accelerators}" if job.accelerators and job.target != "local" else ""
    variables = {
        "EVIT_PLUGINS": ",".join(plugins),
        "EVIT_ACCELERATORS": "tpu" if job.target == "tpu" else gpus,
    }
    return {name: value for name, value in variables.items() if value}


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
