"""A job: what to run on a scheduler and with which resources, and once launched, how far each shard has come.

A job is known by what it writes. Its scheduler says what is queued or running. Slurm soon forgets a job that
has ended, so each task also leaves its exit status beside the job's record.
"""

import dataclasses
import fcntl
import hashlib
import itertools
import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from evit_base.errors import EvitError, Unreachable, printable_name
from evit_base.locations import is_remote
from evit_base.outputs import replace_file

#: The exit status of a failure that starting again cannot cure. Any other failure is tried again.
MISTAKE = 2
CORES_AN_ACCELERATOR = 4
#: What a stage knows of its output before it runs, such as how many `photos` that will hold.
Facts = dict[str, Any]

_RUN_FIELDS = "config data workdir init overrides profile datasets device trained_on"
_QUEUED = "name nodes accelerators cpus memory restarts after at_once"
OPTIONS = {
    "local": "nodes accelerators port at_once restarts",
    "slurm": f"{_QUEUED} tasks_per_node partition account time",
    "tpu": "name zone project image accelerator_type runtime restarts",
    "k8s": f"{_QUEUED} image namespace service_account volumes secrets port",
}
# These stand where nothing can be quoted, such as an #SBATCH line, and no valid value needs quoting.
_PLAIN_FIELDS = ("partition", "account", "time", "accelerator_type", "runtime")
_NAME = r"[a-z]([a-z0-9-]{0,50}[a-z0-9])?"


class Slice(NamedTuple):
    """A Cloud TPU: the name of its kind of `Device`, how many JAX sees, and the runtime that it needs."""

    device: str
    devices: int
    runtime: str


# The number in a type counts cores, and JAX joins the two of a v4 or v5p chip into one device.
_SLICES = {
    "v4": Slice("v4", 2, "tpu-ubuntu2204-base"),
    "v5litepod": Slice("v5e", 1, "v2-alpha-tpuv5-lite"),
    "v5p": Slice("v5p", 2, "v2-alpha-tpuv5"),
    "v6e": Slice("v6e", 1, "v2-alpha-tpuv6e"),
}


def tpu_slice(accelerator_type: str | None) -> Slice | None:
    """What a type such as `v4-32` stands for, if it is known."""
    match = re.fullmatch(r"(\w+)-(\d+)", accelerator_type or "")
    if not match or match[1] not in _SLICES:
        return None
    return _SLICES[match[1]]._replace(devices=max(int(match[2]) // _SLICES[match[1]].devices, 1))


@dataclass(frozen=True)
class Stage:
    """An `evit` command that is no training, such as `extract`.

    Attributes:
        words: The command and its arguments, as typed.
        inputs: The paths that it reads.
        output: The path that it writes, if any. Only such a command is run in shards.
        check: Refuses what the command must fail on. It is given the inputs that are still to be written.
        report: The page that a command with no `output` writes, if any.
    """

    words: Sequence[str]
    inputs: Sequence[str]
    output: str | None
    check: Callable[[Mapping[str, Facts]], Facts]
    report: str | None = None


@dataclass(frozen=True)
class Job:
    """One `evit train`, one `evit experiment` or one `stage`, for the scheduler `target`.

    `evit launch --help` describes each field. `datasets` holds every `--data` of an experiment.
    """

    target: str
    config: str = ""
    data: str = ""
    workdir: str = ""
    init: str | None = None
    overrides: Sequence[str] = ()
    profile: bool = False
    name: str | None = None
    nodes: int = 1
    accelerators: int = 0
    tasks_per_node: int | None = None
    cpus: int | None = None
    memory: int | None = None
    restarts: int | None = None
    port: int | None = None
    partition: str | None = None
    account: str | None = None
    time: str | None = None
    zone: str | None = None
    project: str | None = None
    accelerator_type: str | None = None
    runtime: str | None = None
    image: str | None = None
    namespace: str | None = None
    service_account: str | None = None
    volumes: Sequence[str] = ()
    datasets: Sequence[str] = ()
    device: str | None = None
    trained_on: bool = False
    stage: Stage | None = None
    shards: int = 1
    at_once: int | None = None
    after: Sequence[str] = ()
    secrets: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.target not in OPTIONS:
            raise EvitError(f"cannot launch on {self.target!r}: choose one of {', '.join(OPTIONS)}")
        for field in dataclasses.fields(self):
            value, option = getattr(self, field.name), "--" + field.name.replace("_", "-")
            least = 0 if field.name in ("accelerators", "restarts") else 1
            if type(value) is int and not least <= value < 65536:
                raise EvitError(f"{option} must be from {least} to 65535, not {value}")
            if field.name in _PLAIN_FIELDS and value and not re.fullmatch(r"[\w.,:+@/-]+", value):
                raise EvitError(f"{option} {value!r} is not valid: use letters, digits and . , : - _ only")
        if self.name is not None and not re.fullmatch(_NAME, self.name):
            raise EvitError(
                f"--name {self.name!r} is not valid: use up to 52 lower-case letters, digits and hyphens, "
                "starting with a letter"
            )
        if self.image and self.image.startswith("-"):
            raise EvitError(f"--image {self.image!r} is not valid: give a name such as REGISTRY/evit-jax:TAG")
        for option, mounts, form in (("volume", self.volumes, "CLAIM"), ("secret", self.secrets, "NAME")):
            for mount in mounts:
                if not re.fullmatch(r"[a-z0-9.-]+:/.*", mount):
                    raise EvitError(
                        f"--{option} {mount!r} is not valid: write {form}:/PATH, as in photos:/data"
                    )
        for earlier in self.after:
            if not re.fullmatch(r"\d+" if self.target == "slurm" else r"[a-z0-9][a-z0-9.-]*", earlier):
                raise EvitError(
                    f"--after {earlier!r} is not valid: give a Slurm job's number, or a Job's name"
                )
        if (
            self.target == "slurm"
            and self.accelerators
            and self.tasks_per_node not in (None, 1, self.accelerators)
        ):
            raise EvitError(
                "--tasks-per-node must be 1 or equal to --accelerators: leave it out for one a GPU"
            )
        self._check_stage(self.stage) if self.stage else self._check_run()

    def _check_run(self) -> None:
        if not (self.data and self.workdir):
            raise EvitError("a run needs --data and --workdir; any other command goes after --")
        if self.shards > 1 or self.at_once:
            raise EvitError("--shards and --at-once are for encrypt, extract and embed: a run takes --nodes")

    def _check_stage(self, stage: Stage) -> None:
        if self.target == "tpu":
            raise EvitError(f"{stage.words[0]} is not launched on a TPU: choose local, slurm or k8s")
        if any(getattr(self, name) for name in _RUN_FIELDS.split()):
            raise EvitError(
                f"--data, --workdir and the like are for a run: put {stage.words[0]}'s own after --"
            )
        if self.nodes > 1 or self.tasks_per_node:
            raise EvitError("a shard is one process on one node: give --shards, and --at-once for a limit")
        if self.shards > 1 and not stage.output:
            raise EvitError(f"{stage.words[0]} has no shards: leave out --shards")

    @property
    def shares_files(self) -> bool:
        """Whether the hosts see the submitting machine's files and its Python."""
        return self.target in ("local", "slurm")

    def outlasts_host(self, path: str) -> bool:
        """Whether `path` is on storage that the job's hosts share and do not own."""
        mounts = [mount.partition(":")[2] for mount in [*self.volumes, *self.secrets] if self.target == "k8s"]
        return (
            self.shares_files
            or is_remote(path)
            or any(map(PurePath(os.path.normpath(path)).is_relative_to, mounts))
        )

    @property
    def unused_options(self) -> list[str]:
        """The options that were given but have no meaning for `target`."""
        used = f"target stage shards {_RUN_FIELDS} {OPTIONS[self.target]}".split()
        return [
            "--" + {"volumes": "volume", "secrets": "secret"}.get(field.name, field.name).replace("_", "-")
            for field in dataclasses.fields(self)
            if field.name not in used and (value := getattr(self, field.name)) and value != field.default
        ]

    @property
    def tasks(self) -> int:
        """Slurm's tasks on each node."""
        return 1 if self.stage else self.tasks_per_node or self.accelerators or 1

    @property
    def tpu(self) -> Slice | None:
        """The TPU that the job creates, if its type is known."""
        return tpu_slice(self.accelerator_type) if self.target == "tpu" else None

    @property
    def output(self) -> str:
        """What the job writes, as `place` names it. A command that only prints is known by its words."""
        if self.stage and not self.stage.output:
            return f"{os.getcwd()}: {' '.join(self.stage.words)}"
        if self.target == "tpu" and self.name and not is_remote(self.workdir):
            # Each TPU has disks of its own.
            return f"{self.name}:{self.place(self.workdir)}"
        return self.place(self.stage.output or "" if self.stage else self.workdir)

    def place(self, path: str) -> str:
        """One name for every spelling of a path."""
        if is_remote(path):
            return path.rstrip("/")
        return os.path.realpath(path) if self.shares_files else os.path.normpath(path)

    @property
    def digest(self) -> int:
        """A number that differs from one output to the next, to keep jobs' names and ports apart."""
        return int.from_bytes(hashlib.sha256(self.output.encode(errors="replace")).digest()[:2])

    @property
    def job_name(self) -> str:
        """`name`, or one made from the command or the workdir that every scheduler accepts."""
        stem = self.stage.words[0] if self.stage else PurePath(self.workdir).name.lower()
        return self.name or re.sub(
            "-+", "-", f"evit-{re.sub('[^a-z0-9]+', '-', stem)[:30]}-{self.digest:04x}"
        )


RECORD_VERSION = 1
STATES = DONE, RUNNING, QUEUED, FAILED = "done", "running", "queued", "failed"
#: The targets that have no queue: `evit launch` runs their script, and returns when it ends.
FOLLOWED = ("local", "tpu")
_RECORD = "job.json"


@dataclass(frozen=True)
class Launched:
    """The last job that was launched to write `output`. `id` is Slurm's number for it, or else its name.

    An experiment on Slurm has a shard for each run and a last one for its tables, whose job is `id`.
    `arrays` gives the first shard of each of its jobs.
    """

    output: str
    target: str
    name: str
    id: str
    namespace: str | None
    command: list[str]
    folder: str
    shards: int
    facts: Facts
    arrays: dict[str, int] = dataclasses.field(default_factory=dict)

    def record(self) -> None:
        text = json.dumps({"version": RECORD_VERSION, **dataclasses.asdict(self)}, indent=2)
        replace_file(records_of(self.output) / _RECORD, text.encode() + b"\n")

    def note(self, shard: int, text: object) -> None:
        """Leaves what a shard's own task would: `running`, or its exit status."""
        replace_file(records_of(self.output) / str(shard), f"{text}\n".encode())

    def states(self) -> list[str]:
        """One of `STATES` for each shard. A Kubernetes Job that has been deleted has none."""
        if self.target == "k8s":
            return self._pod_states()
        # Asked first, since a task writes its note before it ends.
        active = self._slurm_states() if self.target == "slurm" else self._local_states()
        return [
            DONE if note == "0" else active.get(shard, FAILED) for shard, note in enumerate(self._notes())
        ]

    @property
    def can_be_asked(self) -> bool:
        """Whether this machine has its scheduler's client. If not, the job is no concern of the next."""
        return self.target in FOLLOWED or bool(
            shutil.which("squeue" if self.target == "slurm" else "kubectl")
        )

    @property
    def is_active(self) -> bool:
        """Whether any shard is running, or still to run."""
        return bool({RUNNING, QUEUED} & set(self.states()))

    def _notes(self) -> list[str]:
        return [_read(records_of(self.output) / str(shard)) for shard in range(self.shards)]

    def _local_states(self) -> dict[int, str]:
        """The script holds a lock for as long as it lives."""
        with open(records_of(self.output) / "lock", "a") as lock, suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return {}
        return {shard: note or QUEUED for shard, note in enumerate(self._notes()) if not note.isdecimal()}

    def _slurm_states(self) -> dict[int, str]:
        names, firsts = f"--name={self.name},{self.name}-tables", self.arrays or {self.id: 0}
        lines = ask("squeue", "--noheader", "--array", names, "--format=%F %K %T")
        return {
            firsts[job] + (int(task) if task.isdecimal() else 0): QUEUED if state == "PENDING" else RUNNING
            for job, task, state in map(str.split, lines.splitlines())
            if job in firsts
        }

    def _pod_states(self) -> list[str]:
        get = kubectl(self.namespace, "get", "--output=json", "--ignore-not-found")
        if not (found := ask(*get, "job", self.id)):
            return []
        status = json.loads(found).get("status", {})
        pods = json.loads(ask(*get, "pods", f"--selector=job-name={self.id}") or "{}").get("items", [])
        ended = any(
            each["type"] == "Failed" and each["status"] == "True" for each in status.get("conditions", [])
        )
        states = dict.fromkeys(range(self.shards), FAILED if ended else QUEUED)
        for pod in pods:
            if pod["status"]["phase"] == "Running" and not ended:
                states[int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])] = (
                    RUNNING
                )
        states |= dict.fromkeys(_numbers(status.get("failedIndexes", "")), FAILED)
        states |= dict.fromkeys(_numbers(status.get("completedIndexes", "")), DONE)
        return list(states.values())


def records_of(output: str) -> Path:
    """The folder that holds the record of the job that writes `output`, and a note from each of its tasks."""
    return _records() / hashlib.sha256(os.fsencode(output)).hexdigest()[:16]


def launched(output: str) -> Launched | None:
    """The last job that was launched to write `output`."""
    return _opened(records_of(output) / _RECORD)


def writer_of(path: str) -> Launched | None:
    """The job that is still to write `path`, or a folder that holds it."""
    # A URL loses a slash as it becomes a path.
    places = [path, *(str(parent).replace("gs:/", "gs://", 1) for parent in PurePath(path).parents)]
    return next((job for job in map(launched, places) if job and job.can_be_asked and job.is_active), None)


def status(outputs: Sequence[str] = ()) -> list[dict]:
    """The shards of each job, by state: of those that write `outputs`, or were launched from this folder."""
    jobs = []
    for output in outputs:
        if not (job := launched(output.rstrip("/")) or launched(os.path.realpath(output))):
            raise EvitError(f"nothing was launched from this account to write {output}: give a job's output")
        jobs.append(job)
    if not outputs:
        paths = sorted(_records().glob(f"*/{_RECORD}"), key=os.path.getmtime)
        jobs = [job for job in map(_opened, paths) if job and job.folder == os.getcwd()]
        if not jobs:
            raise EvitError("nothing was launched from this folder: give a job's output or workdir")
    return [
        {"command": job.command[0], "output": job.output, "target": job.target, "job": job.id}
        | {state: [shard for shard, each in enumerate(states) if each == state] for state in STATES}
        for job, states in ((job, job.states()) for job in jobs)
    ]


def describe(job: dict) -> str:
    """One line for an entry of `status`."""
    parts = [
        f"{len(job[state])} {state}" + f" ({ranges(job[state])})" * (state != DONE)
        for state in STATES
        if job[state]
    ]
    output = printable_name(job["output"].rpartition(f": {job['command']} ")[2])
    return f"{job['command']} {output} ({job['target']} {job['job']}): {', '.join(parts) or 'deleted'}"


def ranges(numbers: Iterable[int]) -> str:
    """Ascending numbers as Slurm and Kubernetes write them: 0-2,5."""
    runs = ([*run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0][1]}-{run[-1][1]}" if run[1:] else str(run[0][1]) for run in runs)


def kubectl(namespace: str | None, *arguments: str) -> list[str]:
    return ["kubectl", *([f"--namespace={namespace}"] if namespace else []), *arguments]


def ask(*command: str) -> str:
    """What a scheduler's client answers."""
    if not shutil.which(command[0]):
        raise EvitError(f"{command[0]} is not on PATH: run this where it is")
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise Unreachable(f"{command[0]} failed ({cause}): check that it reaches its cluster, and run again")
    return done.stdout.strip()


def _records() -> Path:
    import platformdirs

    return platformdirs.user_state_path("evit-jax") / "jobs"


def _opened(path: Path) -> Launched | None:
    """A record that cannot be understood is as good as none: the outputs themselves say what is done."""
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
        fields = json.loads(path.read_bytes())
        if fields.pop("version") == RECORD_VERSION:
            return Launched(**fields)
    return None


def _read(note: Path) -> str:
    with suppress(FileNotFoundError):
        return note.read_text().strip()
    return ""


def _numbers(text: str) -> list[int]:
    """The inverse of `ranges`."""
    ends = ([int(end) for end in part.split("-")] for part in text.split(",") if part)
    return [number for pair in ends for number in range(pair[0], pair[-1] + 1)]
