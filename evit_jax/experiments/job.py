"""What to run on a scheduler, and with which resources."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from evit_base.errors import EvitError
from evit_base.locations import is_remote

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
