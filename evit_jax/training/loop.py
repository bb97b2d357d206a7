"""The training loop."""

import logging
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from evit_base.errors import NO_ROOM
from evit_base.text import printable_name
from evit_jax.errors import EvitError
from evit_jax.models.compilation import cached_compilation
from evit_jax.models.encoder import ENCODERS
from evit_jax.objectives.step import TrainState
from evit_jax.training.cluster import abandon
from evit_jax.training.config import Config, read_config
from evit_jax.training.data.feed import device_batches, thin_batches
from evit_jax.training.fitting import fit_only
from evit_jax.training.hosts import is_leader, together
from evit_jax.training.preemption import StopSignal, stop_requests
from evit_jax.training.record.monitor import Monitor, diverged
from evit_jax.training.record.speed import Speedometer
from evit_jax.training.record.tracing import Profiler
from evit_jax.training.run import Data, Init, Run, open_run
from evit_jax.training.state import state_model
from evit_jax.training.workdir import Workdir

logger = logging.getLogger(__name__)

# Metrics are read this many steps late, so the devices always have work queued. A longer queue would
# only delay the answer to SIGTERM.
STEPS_AHEAD = 2


class Outcome(NamedTuple):
    """The `step` that is saved, and the `signal` that stopped the run there, or 0 if it is finished."""

    step: int
    signal: int = 0


def train(
    config: Config | str | Path,
    data: Data,
    workdir: str | os.PathLike,
    init: Init = None,
    *,
    profile: bool = False,
    devices: Sequence[Any] | None = None,
) -> Outcome:
    """Trains, or resumes the run in `workdir`, and leaves the best model in `workdir/model`.

    On several hosts, each calls `cluster.join` and then this, with the same arguments.

    Args:
        config: A config from `read_config`, or the name or path of one.
        data: Features from `evit extract`: their path, or an open store.
        workdir: A local or `gs://` folder.
        init: A model to start from, or its workdir or folder.
        profile: Writes a trace of a few steps, for TensorBoard or Perfetto.
        devices: The devices to train on; all of them by default.
    """
    config = config if isinstance(config, Config) else read_config(config)
    ENCODERS.check(config.model)
    folder = Workdir(workdir)
    with _explained_failures(), ExitStack() as stack:
        stack.enter_context(cached_compilation())
        config = folder.as_started(config)
        if not config.model.learns:
            fit_only(config, data, folder, init)
            outcome = Outcome(0)
        else:
            stop_signal = stack.enter_context(stop_requests())
            outcome = _go_on(*open_run(config, data, folder, init, devices, stack), stop_signal, profile)
    if outcome.signal:
        logger.info("stopped and saved at step %d: run the same command to resume", outcome.step)
    elif is_leader():
        best = f" (the best on validation, from step {folder.best['step']})" if folder.best else ""
        logger.info("the model is in %s%s", printable_name(str(folder.model)), best)
    return outcome


@contextmanager
def _explained_failures() -> Iterator[None]:
    """Puts into words the failures of a disk or a device that are no fault of the code."""
    try:
        yield
    except EvitError:
        raise
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        # Still the system's error, which an experiment or a scheduler takes for one that may pass.
        words = f"{error.strerror}: make room, and run the same command to resume"
        raise OSError(error.errno, words, error.filename) from error
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise EvitError("a step does not fit in memory: raise accumulate, or set remat=true") from error
        if re.search("Gloo .* failed|NCCL operation .* failed", str(error)):
            abandon(f"lost another host ({str(error).splitlines()[0][:200]}): start them all again to resume")
        raise


def _go_on(run: Run, state: TrainState, stop_signal: StopSignal, profile: bool) -> Outcome:
    start = int(state.step)
    if start >= run.config.steps:
        logger.info("already trained to step %d: raise steps to go on", start)
        return Outcome(start)
    if start:
        logger.info("resuming from step %d", start)
    steps = range(start + 1, run.config.steps + 1)
    with closing(
        Profiler(run.workdir.tensorboard, steps if profile and is_leader() else range(0))
    ) as profiler:
        return _take_steps(run, run.parallel.place_state(state), steps, stop_signal, profiler)


def _take_steps(
    run: Run, state: TrainState, steps: range, stop_signal: StopSignal, profiler: Profiler
) -> Outcome:
    config, parallel = run.config, run.parallel
    speed = Speedometer(config, parallel.devices, steps.start - 1)
    monitor = Monitor(config, steps.start - 1, speed, run.logbook)
    reader = thin_batches(run.examples, run.store, range(steps.start - 1, config.steps))
    running: deque[tuple[int, jax.Array]] = deque()

    def finish_oldest() -> tuple[int, dict[str, float]]:
        step, packed = running.popleft()
        metrics = parallel.fetch_metrics(packed)
        monitor.check(step, metrics)
        return step, metrics

    with closing(monitor), closing(reader), closing(device_batches(reader, len(steps), parallel)) as batches:
        for step in steps:
            profiler.before(step, state)
            with speed.waiting():
                batch = next(batches)
            state, packed = parallel.step(state, batch)
            running.append((step, packed))
            stop = stop_signal(step)
            saving = stop or step == config.steps or step % config.checkpoint_every == 0
            pausing = saving or step in run.validation_steps
            while len(running) > (1 if pausing else STEPS_AHEAD):
                monitor.record(*finish_oldest(), {})
            if pausing:
                _, metrics = finish_oldest()
                with speed.paused():
                    fetched = parallel.fetch_state(state)
                    scores = _score(run, fetched)
                monitor.record(step, metrics, scores)
                with speed.paused():
                    _keep(run, fetched, scores, bool(saving), bool(stop) or step == config.steps)
            if stop and step < config.steps:
                return Outcome(step, stop)
    return Outcome(config.steps)


def _score(run: Run, state: TrainState) -> dict[str, float]:
    """The validation scores, if they are due. A step's loss is from before its update, so that is checked."""
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
        raise diverged(int(state.step), "weights")
    if int(state.step) not in run.validation_steps:
        return {}
    return run.validator(state_model(run.config, state, run.store.tags, run.vote))


def _keep(run: Run, state: TrainState, scores: dict[str, float], saving: bool, last: bool) -> None:
    """The checkpoint comes last, so whatever a kill cuts short is done again after it."""
    with together():
        if run.logbook and run.checkpoints:
            run.logbook.sync()
            model = state_model(run.config, state, run.store.tags, run.vote)
            run.workdir.offer(model, int(state.step), scores, f"validation_{run.config.validation.metric}")
            if saving:
                run.checkpoints.save(state)
            if last:
                run.checkpoints.wait()
