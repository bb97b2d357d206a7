"""The folder that holds a run, and what makes two runs the same: the config, the data and the first model."""

import fcntl
import hashlib
import json
import logging
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

import numpy as np
from etils import epath

from evit_base.errors import EvitError
from evit_base.locations import is_remote, locate
from evit_base.outputs import check_writable, replace_file, start_of
from evit_jax import __version__
from evit_jax.evaluation.provenance import NAME as PROVENANCE
from evit_jax.models.checkpoint import saved_steps
from evit_jax.models.encoder import config_class
from evit_jax.models.model import Model
from evit_jax.models.saved import save_model
from evit_jax.training.cluster import from_leader, is_leader, together
from evit_jax.training.config import FREE_FIELDS, Config, flat_fields
from input_pipeline.records import FeatureStore

logger = logging.getLogger(__name__)

Identity = dict[str, Any]

FORMAT = "evit-run"
VERSION = 1
_MORE = {
    "optimiser": "the optimiser= that it was given is missing, added or of other shapes",
    "arrays": "the objective's arrays, such as a teacher's vectors, differ",
}
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def identify(
    config: Config,
    store: FeatureStore,
    init: Model | None,
    optimiser: str | None = None,
    arrays: str | None = None,
) -> Identity:
    """Describes a run in plain JSON values. It holds no path, so data and workdir may move.

    `optimiser` and `arrays` are digests of a caller's own optimiser and of the objective's own arrays.
    """
    catalogue = store.catalogue
    data = {
        "images": len(catalogue.ids),
        **vars(store.tags),
        "ids": _digest(catalogue.ids),
        "labels": _digest(catalogue.labels),
        "splits": _digest(catalogue.splits),
        "features": store.fingerprint,
    }
    own = {"optimiser": optimiser, "arrays": arrays}
    return {"config": flat_fields(config), "data": data, "init": init.fingerprint if init else None} | own


def differences(old: Identity, new: Identity, free: tuple[str, ...] = FREE_FIELDS) -> list[str]:
    """How `new` departs from `old`, in words, apart from the config fields in `free`."""
    # A field that was added since the run began had its default then.
    before = flat_fields(Config(model=config_class(old["config"]["model.kind"])())) | old["config"]
    found = [
        f"{name} is {value} and was {before[name]}"
        for name, value in new["config"].items()
        if name not in free and before.get(name, value) != value
    ]
    # Each entry is covered by those after it, so the first that differs says the most.
    for name, value in new["data"].items():
        if old["data"][name] != value:
            plain = name in ("images", "scheme", "quality")
            detail = f"{name}: {value}, not {old['data'][name]}" if plain else f"other {name}"
            found.append(f"the dataset differs ({detail})")
            break
    if new["init"] not in (None, old["init"]):
        found.append("--init is not the model that the run began from")
    for name, words in _MORE.items():
        if old.get(name) != new.get(name):
            found.append(words)
    return found


def labelled_as(store: FeatureStore, began_labels: str) -> FeatureStore:
    """`store`, but with `-1` and the like as classes for a run that an earlier release began so."""
    stored = store.as_stored()
    is_same = stored.catalogue.labels is store.catalogue.labels
    return stored if not is_same and _digest(stored.catalogue.labels) == began_labels else store


def _digest(column: np.ndarray | None) -> str | None:
    if column is None:
        return None
    return hashlib.sha256("\0".join(column.tolist()).encode(errors="surrogatepass")).hexdigest()[:16]


class Workdir:
    """A run's files, locally or under `gs://`. Only the leading host opens them."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = locate(path if is_remote(path) else os.path.abspath(path))
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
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

    def as_started(self, config: Config) -> Config:
        """`config`, less its recipe's corrections if the run here began without them. Every host calls it."""
        earlier = False
        with together():
            if is_leader() and config.corrected and (saved_steps(self.checkpoints) or self.has_model):
                # A record that cannot be understood is for `check` to explain.
                with suppress(EvitError, FileNotFoundError, KeyError, TypeError):
                    began = flat_fields(Config()) | self._read(self._record)["config"]
                    plain = flat_fields(config.uncorrected)
                    earlier = all(began[name] == plain[name] for name in config.corrected)
        if not from_leader(np.array(earlier)):
            return config
        logger.info(
            "this run began without %s, and goes on as it began: a new workdir gets the corrected recipe",
            " and ".join(config.corrected),
        )
        return config.uncorrected

    @property
    def began_labels(self) -> str:
        """The digest of the labels that the run here has results from; empty if there is no such run."""
        # A record that cannot be understood is for `check` to explain.
        with suppress(EvitError, OSError, KeyError, TypeError):
            if saved_steps(self.checkpoints) or self.has_model:
                return str(self._read(self._record)["data"]["labels"])
        return ""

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
    def steps_left(self) -> int:
        """How far the recorded run is from the steps that it was last asked to take."""
        # A run may have a model before its first checkpoint, and a finished one may have lost them.
        done = saved_steps(self.checkpoints) or [int(line["step"]) for line in self.log()]
        if not done or not self._record.exists():
            return 0
        return max(0, self._read(self._record).get("config", {}).get("steps", 0) - max(done))

    def log(self) -> list[dict[str, float]]:
        """The whole lines of `metrics.jsonl`. A kill can cut one short."""
        lines = []
        for text in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with suppress(ValueError, KeyError, TypeError):
                if (line := json.loads(text))["step"] >= 0:
                    lines.append(line)
        return lines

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
