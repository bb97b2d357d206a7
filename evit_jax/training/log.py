"""What a run reports: its log, its speed beside what its devices can do, its progress, and a profile."""

import importlib
import json
import logging
import math
import os
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from tqdm import tqdm

from evit_base.errors import printable_name
from evit_base.locations import is_remote, staged_folder
from evit_base.outputs import replace_file
from evit_jax.models.checkpoint import first_words, plain_path
from evit_jax.training.config import Config
from evit_jax.training.workdir import Workdir

logger = logging.getLogger(__name__)

# How long the newest events, and a bucket's lines, may stay out of sight.
EVENT_SECONDS, UPLOAD_SECONDS = 5, 60
QUIET_SECONDS = 30
# At this spread, two embeddings have a cosine of 0.9975 on average.
COLLAPSED_SPREAD = 0.05
WARM_STEPS, TRACED_STEPS = 3, 5
# The makers' dense bfloat16 TFLOP/s for one JAX device. The first name found in the device's kind counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
}


class Logbook:
    """Continues `metrics.jsonl` and TensorBoard's events after step `start`, and drops any later lines.

    A bucket cannot append, so its files are written on a disk, and uploaded whole now and then.
    """

    def __init__(self, workdir: Workdir, start: int) -> None:
        self._tensorboard, self._bucket = _import_tensorboard(), is_remote(workdir.path)
        self._targets = workdir.metrics, workdir.tensorboard / f"events.out.tfevents.{time.time():.6f}.evit"
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory()) if self._bucket else None
            self._paths = [Path(folder, target.name) if folder else Path(target) for target in self._targets]
            earlier = (json.dumps(line) + "\n" for line in workdir.log() if line["step"] <= start)
            replace_file(self._paths[0], "".join(earlier).encode())
            replace_file(self._paths[1], b"")
            self._events = self._tensorboard.RecordWriter(str(self._paths[1]))
            stack.callback(self._close_events)
            self._add_event(file_version="brain.Event:2")
            # From this step on, TensorBoard drops the values of earlier files.
            self._add_event(step=start + 1, session_log={"status": "START"})
            self.sync()
            self.close = stack.pop_all().close

    def write(self, step: int, values: dict[str, float]) -> None:
        """Adds one line. JSON has only null for a number that is not finite."""
        line = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with _naming(self._paths[0]), self._paths[0].open("a") as file:
            file.write(json.dumps({"step": step, **line}) + "\n")
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._add_event(step=step, summary={"value": scalars})
        if time.monotonic() > self._synced + (UPLOAD_SECONDS if self._bucket else EVENT_SECONDS):
            # Training need not stop for an outage: the lines go up with the next.
            with suppress(ConnectionError):
                self.sync()

    def sync(self) -> None:
        """Makes the lines so far durable. A checkpoint must never be ahead of the log."""
        try:
            with _naming(self._paths[0]), self._paths[0].open("a") as file:
                os.fsync(file.fileno())
            with _naming(self._paths[1]):
                self._events.flush()
            for path, target in zip(self._paths, self._targets, strict=True) if self._bucket else ():
                replace_file(target, path.read_bytes())
        finally:
            self._synced = time.monotonic()

    def _add_event(self, **fields: Any) -> None:
        event = self._tensorboard.proto.event_pb2.Event(wall_time=time.time(), **fields)
        with _naming(self._paths[1]):
            self._events.write(event.SerializeToString())

    def _close_events(self) -> None:
        # Only what `sync` has already failed to write can be left.
        with suppress(OSError):
            self._events.close()


def _import_tensorboard() -> Any:
    """For one annotation, tensorboardX would load PyTorch: seconds, and a second set of CUDA libraries."""
    with ExitStack() as stack:
        if "torch" not in sys.modules:
            sys.modules["torch"] = None  # type: ignore[assignment]
            stack.callback(sys.modules.pop, "torch")
        return importlib.import_module("tensorboardX")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A failed write does not say which file it was to."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


class Monitor:
    """Logs the steps that it is shown, with the speed since the line before, and watches for collapse.

    Only the leading host has a `logbook`, and the others say nothing.
    """

    def __init__(self, config: Config, devices: Sequence[Any], start: int, logbook: Logbook | None) -> None:
        self._config, self._logbook = config, logbook
        self._peak = peak_flops(config, devices)
        self._bar = tqdm(total=config.steps, initial=start, unit="step", disable=None if logbook else True)
        self._step, self._since, self._waited = start, time.perf_counter(), 0.0
        self._collapsed, self._spoke = False, -math.inf

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Counts the block as time spent waiting for input."""
        start = time.perf_counter()
        yield
        self._waited += time.perf_counter() - start

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock during the block."""
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def record(self, step: int, metrics: dict[str, float], scores: dict[str, float]) -> dict[str, float]:
        """Takes note of a step that has just finished. If it is one to log, writes and returns its line."""
        config = self._config
        self._bar.update(step - self._bar.n)
        if not self._logbook or (step % config.log_every and step != config.steps):
            return {}
        line = metrics | self._rates(step) | scores
        self._logbook.write(step, line)
        self._watch_collapse(step, line["spread"])
        self._bar.set_postfix_str(f"loss {line['loss']:.4f}", refresh=False)
        if scores or (self._bar.disable and time.monotonic() > self._spoke + QUIET_SECONDS):
            self._spoke, pace = time.monotonic(), line["images_per_second"]
            words = [f"loss {line['loss']:.4f}", f"spread {line['spread']:.2f}", f"{pace:,.1f} images/s"]
            words += [f"{name} {score:.4f}" for name, score in scores.items()]
            if step < config.steps:
                words += [f"{duration(seconds_left(config, step, pace))} left"]
            self._bar.clear()
            logger.info("step %d of %d: %s", step, config.steps, ", ".join(words))
        return line

    def close(self) -> None:
        """Ends the progress bar."""
        self._bar.close()

    def _rates(self, step: int) -> dict[str, float]:
        now = time.perf_counter()
        seconds, steps = now - self._since, step - self._step
        rates = {
            "images_per_second": steps * self._config.batch_size / seconds,
            "peak_flops_share": steps * step_flops(self._config, self._step, step) / seconds / self._peak,
            "input_wait_share": self._waited / seconds,
        }
        self._step, self._since, self._waited = step, now, 0.0
        return rates

    def _watch_collapse(self, step: int, spread: float) -> None:
        # An untrained encoder maps all images close together, so the warm-up is not judged.
        settled = step > self._config.optimiser.warmup * self._config.steps and self._config.batch_size > 1
        collapsed = settled and spread < COLLAPSED_SPREAD
        if collapsed and not self._collapsed:
            self._bar.clear()
            logger.warning(
                "warning: the embeddings have collapsed to one point (spread %.3f at step %d): "
                "if that lasts, lower optimiser.learning_rate",
                *(spread, step),
            )
        self._collapsed = collapsed


def step_flops(config: Config, start: int = 0, stop: int | None = None) -> float:
    """Floating-point operations in the encoders, in the average step of a run or of a part of it."""
    stop = config.steps if stop is None else stop
    share = max(stop - max(start, config.closing_step), 0) / max(stop - start, 1)
    closing = config.model.closing[1]
    image = (1 - share) * config.model.training_flops() + share * closing.training_flops()
    return config.objective_config.passes * config.batch_size * image


def peak_flops(config: Config, devices: Sequence[Any]) -> float:
    """Operations a second over all `devices`: as configured, else as published, else as measured."""
    published = (peak for name, peak in PEAK_TFLOPS.items() if name in devices[0].device_kind)
    if tflops := config.peak_tflops or next(published, 0):
        return tflops * 1e12 * len(devices)
    if devices[0].platform == "cpu":
        # A host's CPU devices share its cores.
        return _product_flops(512, "float32") * jax.process_count()
    return _product_flops(4096, "bfloat16") * len(devices)


@cache
def _product_flops(size: int, dtype: str) -> float:
    matrix = jax.device_put(np.ones((size, size), jax.numpy.dtype(dtype)), jax.local_devices()[0])
    seconds = min(timeit.repeat(lambda: (matrix @ matrix).block_until_ready(), number=1, repeat=12))
    return 2 * size**3 / seconds


def seconds_left(config: Config, step: int, images_per_second: float) -> float:
    """At the pace of `step`, allowing for a closing phase's dearer steps."""
    flops = step_flops(config, step - 1, step)
    dearer = step_flops(config, step) / flops if flops else 1
    return (config.steps - step) * dearer * config.batch_size / images_per_second


def duration(seconds: float) -> str:
    """In the largest unit that gives a number over 2."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


class Profiler:
    """Traces a few of `steps`, counted from 0, into `folder`, after the first have compiled and settled.

    Attributes:
        bounds: The steps at which it must be called.
    """

    def __init__(self, folder: epath.Path | None, steps: range) -> None:
        traced = steps[: WARM_STEPS + TRACED_STEPS][-TRACED_STEPS:]
        self.bounds = (traced.start, traced.stop) if traced else ()
        self._folder, self._running, self._staging = folder, False, ExitStack()

    def before(self, step: int, state: object) -> None:
        """Call before each dispatch, with the state that it starts from."""
        if not self._folder or step not in self.bounds:
            return
        jax.block_until_ready(state)
        if self._running:
            self.close()
            return
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        local = self._staging.enter_context(staged_folder(self._folder))
        local.mkdir(parents=True, exist_ok=True)
        jax.profiler.start_trace(self._staging.enter_context(plain_path(local)), profiler_options=options)
        self._running = True

    def close(self) -> None:
        """Writes the trace, if one is being taken."""
        if not self._running:
            return
        self._running, name = False, printable_name(str(self._folder))
        try:
            with self._staging:
                jax.profiler.stop_trace()
            logger.info("wrote a trace under %s/plugins/profile", name)
        except RuntimeError as error:
            # The run matters more than its trace.
            logger.warning("warning: cannot write a trace in %s: %s", name, first_words(error))
