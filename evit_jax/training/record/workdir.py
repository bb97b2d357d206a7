"""The folder that holds a run. Only the leading host opens it."""

import fcntl
import json
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from etils import epath

from evit_base.atomic import replace_file
from evit_base.guard import check_writable, start_of
from evit_base.locations import is_remote, locate
from evit_jax import __version__
from evit_jax.errors import EvitError
from evit_jax.evaluation.provenance import NAME as PROVENANCE
from evit_jax.models.checkpoint import saved_steps
from evit_jax.models.model import Model
from evit_jax.models.saved import save_model
from evit_jax.training.record.identity import Identity, differences

FORMAT = "evit-run"
VERSION = 1
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class Workdir:
    """A run's files, locally or under `gs://`."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = locate(path if is_remote(path) else os.path.abspath(path))
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.compilation_cache = self.path / "compilation-cache"
        self._record = self.path / "run.json"
        self._best = self.path / "best.json"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Makes the folder, and keeps a second run out of it. The lock ends with the process."""
        if is_remote(self.path):
            yield
            return
        self.check_writable()
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / ".lock", "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise EvitError(
                    f"another run is using {self.path}: stop it, or use another workdir"
                ) from None
            except OSError:
                pass  # Some cluster file systems are mounted without locks, and training works there too.
            yield

    def check_writable(self) -> None:
        """Refuses a place where the run could not be saved."""
        self.check_is_folder()
        for folder in (self.path, self.checkpoints, self.model, self.tensorboard):
            check_writable(folder)

    def check_is_folder(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise EvitError(f"{self.path} is a file: give a folder as --workdir")

    def check(self, identity: Identity) -> Identity:
        """What `claim` would record. Refuses the run if the folder holds the results of a different one."""
        self.check_is_folder()
        saved = bool(saved_steps(self.checkpoints))
        if self._record.exists() and (saved or self.has_model):
            return {**identity, "init": self._check_same(identity, resuming=saved)["init"]}
        # The record is written first, and vouches for all the rest.
        if not (self._record.is_file() and FORMAT.encode() in start_of(self._record)):
            provenance = self.path / PROVENANCE
            for path in (self._record, self.model, self.checkpoints, self.metrics, self._best, provenance):
                if path.exists():
                    raise EvitError(f"{path} was not written by evit train: use an empty --workdir")
        return identity

    def claim(self, identity: Identity) -> None:
        """Records the run, if it passes `check`."""
        identity = self.check(identity)
        versions = {"evit-jax": __version__, "python": platform.python_version()}
        versions |= {name: version(name) for name in _LIBRARIES}
        record = {"format": FORMAT, "version": VERSION, **identity, "versions": versions}
        replace_file(self._record, json.dumps(record, indent=2).encode() + b"\n")

    @property
    def has_model(self) -> bool:
        """Whether a whole model has been saved."""
        return (self.model / "model.json").exists()

    @property
    def best(self) -> dict[str, Any]:
        """The kept model's `step` and validation scores; empty if no model has been scored."""
        return self._read(self._best) if self._best.exists() and self.has_model else {}

    @property
    def steps(self) -> int:
        """How many the recorded run was last asked to take."""
        return self._read(self._record).get("config", {}).get("steps", 0) if self._record.exists() else 0

    def offer(self, model: Model, step: int, scores: dict[str, float], metric: str) -> None:
        """Keeps `model` if no better one is kept. Any model with scores beats one without."""
        if scores.get(metric, -math.inf) >= self.best.get(metric, -math.inf):
            self.keep(model, step, scores)

    def keep(self, model: Model, step: int, scores: dict[str, float]) -> None:
        """Makes `model` the run's own, whatever is there."""
        # In this order, a kill between the two leaves a score that the repeated step beats again.
        save_model(model, self.model)
        self.note_best(step, scores)

    def note_best(self, step: int, scores: dict[str, float]) -> None:
        """Records the kept model's scores, or that it has none."""
        if scores:
            replace_file(self._best, json.dumps({"step": step, **scores}).encode() + b"\n")
        else:
            self._best.unlink(missing_ok=True)

    def _check_same(self, identity: Identity, resuming: bool) -> Identity:
        record = self._read(self._record)
        try:
            if record["version"] > VERSION:
                raise EvitError(
                    f"{self.path} has workdir format {record['version']}: upgrade evit-jax to resume it"
                )
            changes = differences(record, identity)
        except (KeyError, TypeError) as error:
            raise EvitError(f"{self._record} is not a record of a run: use another --workdir") from error
        if record["init"] and not identity["init"] and not resuming:
            changes.append("--init is missing")
        if changes:
            raise EvitError(
                f"{self.path} holds a different run: {'; '.join(changes)}. Undo the change to resume it, "
                "or use a new --workdir"
            )
        return record

    @staticmethod
    def _read(path: epath.Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise EvitError(f"{path} is damaged ({error}): restore it, or use a new --workdir") from error
