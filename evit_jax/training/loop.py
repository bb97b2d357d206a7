"""The training loop: steps, validation, saving and stopping."""

import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from evit_base.errors import NO_ROOM, EvitError, printable_name
from evit_jax.evaluation.metrics import retrieval_scores
from evit_jax.models.compilation import cached_compilation
from evit_jax.models.embedder import Embedder
from evit_jax.training.cluster import StopSignal, abandon, is_leader, shared_out, stop_requests, together
from evit_jax.training.config import Config, read_config
from evit_jax.training.feed import feed
from evit_jax.training.log import Monitor, Profiler
from evit_jax.training.parallel import Progress
from evit_jax.training.run import Data, Init, Run, fit_only, open_run
from evit_jax.training.step import TrainState
from evit_jax.training.workdir import Workdir

logger = logging.getLogger(__name__)

Callback = Callable[[int, dict[str, float]], object]

# One dispatch runs while the next is queued, so a signal is answered within twice this time.
DISPATCH_SECONDS = 0.5
SCORES = ("map_at_100_hits", "map_at_100")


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
    optimiser: optax.GradientTransformation | None = None,
    callback: Callback | None = None,
) -> Outcome:
    """Trains, or resumes the run in `workdir`, and leaves the best model in `workdir/model`.

    On several hosts, each calls `cluster.join` and then this, with the same arguments.

    Args:
        config: A config from `read_config`, or the name or path of one.
        data: Features from `evit extract`: their path, or an open store.
        workdir: A local or `gs://` folder.
        init: A model to start from, or its folder, its finished workdir, or a checkpoint's folder.
        profile: Writes a trace of a few steps, for TensorBoard or Perfetto.
        devices: The devices to train on; all of them by default.
        optimiser: Takes the place of the config's. The run resumes only with one of the same shapes.
        callback: Is given the step and the other numbers of each line of the log, on the leading host.
    """
    config = config if isinstance(config, Config) else read_config(config)
    folder, outcome = Workdir(workdir), Outcome(0)
    with _explained_failures(), cached_compilation(), ExitStack() as stack:
        config = folder.as_started(config)
        if config.model.learns:
            stop_signal = stack.enter_context(stop_requests())
            run, state = open_run(config, data, folder, init, devices, optimiser, stack)
            outcome = _take_steps(run, state, stop_signal, profile, callback, stack)
        else:
            fit_only(config, data, folder, init)
    if outcome.signal:
        logger.info("stopped and saved at step %d: run the same command to resume", outcome.step)
    elif is_leader():
        best = f" (the best on validation, from step {folder.best['step']})" if folder.best else ""
        logger.info("the model is in %s%s", printable_name(str(folder.model)), best)
    return outcome


def _take_steps(
    run: Run,
    state: TrainState,
    stop_signal: StopSignal,
    profile: bool,
    callback: Callback | None,
    stack: ExitStack,
) -> Outcome:
    config, parallel, step = run.config, run.parallel, int(state.step)
    if step >= config.steps:
        logger.info("already trained to step %d: raise steps to go on", step)
        return Outcome(step)
    if step:
        logger.info("resuming from step %d", step)
    state, validator, pace = parallel.copies(state), Validator(run), Pace(step)
    fed, served = stack.enter_context(closing(feed(run.examples, run.store, parallel, step))), step
    monitor = stack.enter_context(closing(Monitor(config, parallel.devices, step, run.logbook)))
    traces = run.workdir.tensorboard if is_leader() else None
    profiler = stack.enter_context(closing(Profiler(traces, range(step, config.steps * profile))))

    def finished(dispatched: Progress) -> tuple[int, dict[str, float]]:
        progress = parallel.fetch(dispatched)
        pace.note(int(progress.step), int(progress.count))
        return int(progress.step), _checked_metrics(progress, state.own_optimiser)

    def call_back(step: int, line: dict[str, float]) -> None:
        if callback and line:
            callback(step, line)

    running = None
    while True:
        if step == served:
            with monitor.waiting():
                rows, served = next(fed)
        profiler.before(step, state)
        step = min(step + pace.count, served, _next_event(config, step, profiler.bounds))
        limits = parallel.copies(np.array([step, pace.wish], np.int32))
        state, dispatched = parallel.steps(state, rows, limits)
        # Each dispatch is read only once the next is queued, so the devices never wait for the host.
        if running:
            earlier, metrics = finished(running)
            call_back(earlier, monitor.record(earlier, metrics, {}))
        running, stop = dispatched, stop_signal()
        ending = bool(stop) or step == config.steps
        saving = ending or step % config.checkpoint_every == 0
        if saving or step in validator.steps:
            (_, metrics), running = finished(running), None
            with monitor.paused():
                fetched = _checked_state(parallel.fetch(state))
                scores = validator(fetched) if step in validator.steps else {}
            line = monitor.record(step, metrics, scores)
            with monitor.paused():
                _keep(run, fetched, scores, saving, ending)
            # After the save, which a callback that raises must not cost.
            call_back(step, line)
            pace.resume()
        if ending:
            return Outcome(step, stop if step < config.steps else 0)


def _next_event(config: Config, step: int, others: Sequence[int]) -> int:
    """The first step after `step` that is logged, saved, or one of `others`. Validated ones are logged."""
    regular = (step - step % every + every for every in (config.log_every, config.checkpoint_every))
    return min(*regular, *(other for other in others if other > step))


class Pace:
    """How many steps a dispatch takes: the `count` that hosts have agreed on, and this one's `wish`."""

    def __init__(self, step: int) -> None:
        self.count = self.wish = 1
        self._step, self._steps, self._seconds, self._since = step, 0.0, 0.0, time.perf_counter()

    def note(self, step: int, count: int) -> None:
        """A dispatch has ended at `step`. Each counts for half as much as the next, so compiling fades."""
        now = time.perf_counter()
        self._steps = self._steps / 2 + step - self._step
        self._seconds = self._seconds / 2 + now - self._since
        self.count, self.wish = count, max(1, int(DISPATCH_SECONDS * self._steps / self._seconds))
        self._step, self._since = step, now

    def resume(self) -> None:
        """The time since the last dispatch ended was not spent on steps."""
        self._since = time.perf_counter()


class Validator:
    """Ranks the held-out photos against each other. Every host calls it, and embeds its own share.

    Attributes:
        steps: When it is due: at evenly spaced logged steps, and at the last. A short run gets fewer, so
            that it never embeds more photos between two than it trains on.
    """

    def __init__(self, run: Run) -> None:
        config, photos = run.config, len(run.held_out)
        count = photos and max(
            1, min(config.validation.evaluations, config.steps * config.batch_size // photos)
        )
        lines = (math.ceil(config.steps * part / (count * config.log_every)) for part in range(1, count + 1))
        self.steps = {min(line * config.log_every, config.steps) for line in lines}
        self._run = run
        self._embedder: Embedder | None = None

    def __call__(self, state: TrainState) -> dict[str, float]:
        store, rows, model = self._run.store, self._run.held_out, self._run.model(state)
        self._embedder = self._embedder or Embedder(model)
        self._embedder.set_variables(model.variables)
        embeddings = shared_out(partial(self._embedder.embed_rows, store), rows)
        scores = retrieval_scores(embeddings, np.asarray(store.catalogue.labels)[rows])
        return {f"validation_{name}": scores[name] for name in SCORES}


def _keep(run: Run, state: TrainState, scores: dict[str, float], saving: bool, ending: bool) -> None:
    """The checkpoint comes last, so whatever a kill cuts short is done again after it."""
    with together():
        if run.logbook and run.checkpoints:
            run.logbook.sync()
            run.workdir.offer(run.model(state), int(state.step), scores, run.metric)
            if saving:
                run.checkpoints.save(state)
            if ending:
                run.checkpoints.wait()


def _checked_metrics(progress: Progress, own_optimiser: bool) -> dict[str, float]:
    metrics = {name: float(value) for name, value in progress.metrics.items()}
    if not math.isfinite(metrics["loss"]):
        raise _diverged(progress.step, f"loss ({metrics['loss']})", own_optimiser)
    if not (own_optimiser or math.isfinite(metrics["gradient_norm"])):
        raise _diverged(progress.step, "gradients of the loss", own_optimiser)
    return metrics


def _checked_state(state: TrainState) -> TrainState:
    """A step's loss is from before its update, so it cannot vouch for the weights."""
    if not state.is_finite:
        raise _diverged(state.step, "weights", state.own_optimiser)
    return state


def _diverged(step: Any, what: str, own_optimiser: bool) -> EvitError:
    cure = "your optimiser's rate" if own_optimiser else "optimiser.learning_rate or set optimiser.clip"
    return EvitError(
        f"non-finite {what} at step {step}, so the run stopped and earlier checkpoints are kept: "
        f"lower {cure}, in a new --workdir"
    )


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
            cures = "raise accumulate, or set remat=true or feed=stream"
            raise EvitError(f"a step does not fit in memory: {cures}") from error
        if re.search("Gloo .* failed|NCCL operation .* failed", str(error)):
            abandon(f"lost another host ({str(error).splitlines()[0][:200]}): start them all again to resume")
        raise
