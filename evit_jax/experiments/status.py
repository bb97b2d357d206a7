"""What this user has launched, and how far each shard has come.

A job is known by what it writes. Its scheduler says what is queued or running. Slurm soon forgets a job that
has ended, so each task also leaves its exit status beside the job's record.
"""

import dataclasses
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

import platformdirs

from evit_base.errors import EvitError, Unreachable, printable_name
from evit_base.outputs import replace_file
from evit_jax.experiments.job import Facts

VERSION = 1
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
        text = json.dumps({"version": VERSION, **dataclasses.asdict(self)}, indent=2)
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
    return platformdirs.user_state_path("evit-jax") / "jobs"


def _opened(path: Path) -> Launched | None:
    """A record that cannot be understood is as good as none: the outputs themselves say what is done."""
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
        fields = json.loads(path.read_bytes())
        if fields.pop("version") == VERSION:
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
