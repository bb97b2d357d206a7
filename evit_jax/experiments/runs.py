"""Trains many runs, several at a time, and scores each on its test rows. Run again, it does what is left."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jax
import numpy as np
from etils import epath

from evit_base.atomic import replace_file
from evit_base.errors import explained, may_pass
from evit_base.locations import Location, locate
from evit_base.text import printable
from evit_base.workers import process_pool, run_task
from evit_jax.errors import EvitError
from evit_jax.evaluation.provenance import write_provenance
from evit_jax.experiments.scoring import VERSION, Scores, read_scores, score_run, scored_rows
from evit_jax.models.saved import load_model
from evit_jax.training.config import FREE_FIELDS, Config, flat_fields
from evit_jax.training.hosts import from_leader, is_leader, together
from evit_jax.training.loop import train
from evit_jax.training.preemption import stop_requests
from evit_jax.training.run import Data
from evit_jax.training.workdir import Workdir
from input_pipeline.records import FeatureStore, Tags
from input_pipeline.store import open_features

logger = logging.getLogger(__name__)

SCORES_FILE, FAILURE_FILE = "scores.json", "failure.txt"
# A resumed run may change these, but they are part of a folder's name.
_NAMING = ("steps", "accumulate", "remat")


@dataclass(frozen=True)
class Dataset:
    """A feature store, known by its content. Unless it is `split`, its test rows are its training rows."""

    path: str
    fingerprint: str
    tags: Tags
    split: bool = True

    @classmethod
    def open(cls, path: str | Path) -> "Dataset":
        """Refuses features that no run could be scored on, before any is trained."""
        return cls.of(path, open_features(str(path)))

    @classmethod
    def of(cls, path: str | Path, store: FeatureStore) -> "Dataset":
        """The same, for a store that is open."""
        if len(scored_rows(store.catalogue)[0]) < 2:
            raise EvitError(f"{path} has no labelled test rows: extract it with --labels and --split-column")
        if not (split := store.catalogue.splits is not None):
            logger.warning(
                "warning: %s has no split, so each run is scored on the photos that it trained on: "
                "extract it with --split-column",
                printable(str(path)),
            )
        return cls(str(path), store.fingerprint, store.tags, split)


@dataclass(frozen=True)
class Run:
    """One training run, which starts from the model of `init` if there is one."""

    config: Config
    data: Dataset
    init: "Run | None" = None

    @cached_property
    def name(self) -> str:
        """Its folder, which differs with whatever changes the result. Equal runs are done once."""
        fields = flat_fields(self.config, late_defaults=False)
        decisive = {name: fields[name] for name in fields if name in _NAMING or name not in FREE_FIELDS}
        text = json.dumps([decisive, self.data.fingerprint, self.init and self.init.name], sort_keys=True)
        digest = hashlib.sha256(text.encode()).hexdigest()[:10]
        return f"{self.config.model.kind}-{self.config.objective}-{digest}"

    @property
    def ancestors(self) -> list["Run"]:
        """The runs that lead to this one, first to last."""
        return [*self.init.ancestors, self.init] if self.init else []


class Stopped(KeyboardInterrupt):
    """A run was saved and stopped for a `signal`."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def run_all(
    runs: Sequence[Run], workdir: Location, jobs: int = 1, *, inits: bool = True
) -> Iterator[tuple[Run, Scores | str]]:
    """Yields each distinct run as it ends, with its scores or with the reason why it failed.

    `inits` adds the runs that these start from. With `jobs` above 1, that many processes share the devices.
    """
    if jobs < 1:
        raise EvitError(f"--jobs is {jobs}: give 1 or more")
    left = {each.name: each for run in runs for each in [*run.ancestors * inits, run]}
    if jobs == 1:
        yield from ((run, _attempt(run, locate(workdir))) for run in left.values())
        return
    # JAX would otherwise give most of a GPU's memory to the first process.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    running: dict[Future[Scores | str], Run] = {}
    with process_pool(jobs, _attempt_aloud) as pool:
        while left or running:
            unfinished = {*left, *(run.name for run in running.values())}
            ready = [name for name, run in left.items() if not run.init or run.init.name not in unfinished]
            for name in ready[: jobs - len(running)]:
                run = left.pop(name)
                running[pool.submit(run_task, run, os.fspath(workdir))] = run
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()


def recorded(run: Run, workdir: Location) -> Scores | str | None:
    """The run's scores, or why it last failed, or None if it has not ended."""
    folder = locate(workdir) / run.name
    try:
        if (folder / SCORES_FILE).exists():
            return read_scores(folder / SCORES_FILE)
    except EvitError as error:
        return str(error)
    return (folder / FAILURE_FILE).read_text().strip() if (folder / FAILURE_FILE).exists() else None


def _attempt_aloud(run: Run, workdir: str) -> Scores | str:
    logging.basicConfig(format="%(message)s")
    return _attempt(run, locate(workdir))


def _attempt(run: Run, workdir: epath.Path) -> Scores | str:
    """The leading host alone decides and writes. An outage is no failure of the run, so it is raised."""
    folder = workdir / run.name
    with together():
        done = is_leader() and (folder / SCORES_FILE).exists()
        if is_leader() and not done:
            Workdir(folder).check_writable()
        if is_leader() and not done and (folder / FAILURE_FILE).exists():
            (folder / FAILURE_FILE).unlink(missing_ok=True)
    if not from_leader(np.array(done)):
        try:
            scores = _train_and_score(run, workdir)
            name, content = SCORES_FILE, json.dumps({"version": VERSION, **scores})
        except Exception as error:
            # Hosts are still in step only after the errors that they tell each other of.
            if may_pass(error) and (isinstance(error, OSError) or jax.process_count() > 1):
                raise
            if may_pass(error):
                logger.exception("%s met an error", run.name)
            name, content = FAILURE_FILE, printable(explained(error) or repr(error))
        with together():
            if is_leader():
                replace_file(folder / name, content.encode() + b"\n")
    return recorded(run, workdir) or "only host 0 sees the workdir"


def _train_and_score(run: Run, workdir: epath.Path) -> Scores:
    folder, init = workdir / run.name, workdir / run.init.name if run.init else None
    with together():
        if init and not (init / SCORES_FILE).exists():
            raise EvitError("the run that it starts from failed")
        store, start = open_features(run.data.path, run.config.input_memory), time.monotonic()
    _train(run, store, workdir)
    seconds = time.monotonic() - start
    with together():
        if is_leader():
            write_provenance(folder, (), run.data.path, folder)
        return score_run(store, Workdir(folder)) | {"seconds": seconds} if is_leader() else {}


def _train(run: Run, data: Data, workdir: epath.Path) -> None:
    """A run that has its scores is not visited again, so this is where a starting model is mended."""
    init = workdir / run.init.name if run.init else None
    with together():
        spoiled = is_leader() and init is not None and not _opens(init)
    if run.init and from_leader(np.array(spoiled)):
        _train(run.init, run.init.data.path, workdir)
    with stop_requests() as requested:
        # A run that is stopped in its last step is finished, but the runs after it must not begin.
        if signal := requested(train(run.config, data, workdir / run.name, init).step):
            raise Stopped(signal)


def _opens(model: epath.Path) -> bool:
    try:
        load_model(model)
    except EvitError:
        return False
    return True
