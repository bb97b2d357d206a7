"""What to run on a scheduler, and with which resources."""

import dataclasses
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from evit_base.locations import is_remote
from evit_jax.errors import EvitError

_RUN_FIELDS = "target config data workdir init overrides profile datasets device trained_on"
OPTIONS = {
    "local": "nodes accelerators port",
    "slurm": "name nodes accelerators tasks_per_node cpus memory partition account time restarts",
    "tpu": "name zone project image accelerator_type runtime restarts",
    "k8s": "name nodes accelerators cpus memory image namespace service_account volumes port restarts",
}
# These stand where nothing can be quoted, such as an #SBATCH line, and no valid value needs quoting.
_PLAIN_FIELDS = ("partition", "account", "time", "accelerator_type", "runtime")
_NAME = r"[a-z]([a-z0-9-]{0,50}[a-z0-9])?"


@dataclass(frozen=True)
class Job:
    """One `evit train` or `evit experiment`, for the scheduler `target`.

    `evit launch --help` describes each field. `datasets` holds every `--data` of an experiment.
    """

    target: str
    config: str
    data: str
    workdir: str
    init: str | None = None
    overrides: Sequence[str] = ()
    profile: bool = False
    name: str | None = None
    nodes: int = 1
    accelerators: int = 0
    tasks_per_node: int | None = None
    cpus: int | None = None
    memory: int | None = None
    restarts: int = 20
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
        for volume in self.volumes:
            if not re.fullmatch(r"[a-z0-9.-]+:/.*", volume):
                raise EvitError(f"--volume {volume!r} is not valid: write CLAIM:/PATH, as in photos:/data")

    @property
    def shares_files(self) -> bool:
        """Whether the hosts see the submitting machine's files and its Python."""
        return self.target in ("local", "slurm")

    def outlasts_host(self, path: str) -> bool:
        """Whether `path` is on storage that the job's hosts share and do not own."""
        mounts = [volume.partition(":")[2] for volume in self.volumes if self.target == "k8s"]
        return self.shares_files or is_remote(path) or any(map(PurePath(path).is_relative_to, mounts))

    @property
    def unused_options(self) -> list[str]:
        """The options that were given but have no meaning for `target`."""
        used = f"{_RUN_FIELDS} {OPTIONS[self.target]}".split()
        return [
            "--volume" if field.name == "volumes" else "--" + field.name.replace("_", "-")
            for field in dataclasses.fields(self)
            if field.name not in used and (value := getattr(self, field.name)) and value != field.default
        ]

    @property
    def digest(self) -> int:
        """A number that differs from one workdir to the next, to keep runs' names and ports apart."""
        return int.from_bytes(hashlib.sha256(self.workdir.encode(errors="replace")).digest()[:2])

    @property
    def job_name(self) -> str:
        """`name`, or one made from the workdir that every scheduler accepts."""
        stem = re.sub(r"[^a-z0-9]+", "-", PurePath(self.workdir).name.lower())[:30]
        return self.name or re.sub("-+", "-", f"evit-{stem}-{self.digest:04x}")
