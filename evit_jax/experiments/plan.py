"""What a run needs, and whether it will start, found without starting it."""

import logging
import sys
from dataclasses import dataclass
from typing import Any

import jax

from evit_jax.errors import EvitError
from evit_jax.experiments.compiler import Shape, compiled_memory, one_device_step
from evit_jax.experiments.devices import GIB, Device, find_device
from evit_jax.experiments.estimate import estimated_memory
from evit_jax.models.encoder import variable_shapes
from evit_jax.models.saved import load_model
from evit_jax.training.config import Config, flat_fields
from evit_jax.training.data import assumed_examples
from evit_jax.training.feed import Storage, choose_storage, room_for_rows, table_bytes
from evit_jax.training.log import duration, peak_flops, step_flops
from evit_jax.training.parallel import check_batch
from evit_jax.training.run import (
    Data,
    Init,
    check_finished,
    checked_inputs,
    state_shapes,
    warn_of_settings,
    with_architecture,
    with_epochs,
)
from evit_jax.training.workdir import Workdir

logger = logging.getLogger(__name__)

# The size of Corel10K's split b, for a plan without data.
ASSUMED_PHOTOS, ASSUMED_CLASSES = 7000, 100
# How far an estimate of memory may be from the compiler's figure.
ESTIMATE_ERROR = 0.3
# The share of the peak that is assumed: of the makers' figure, and of a matrix product timed on this CPU.
ACCELERATOR_SHARE, CPU_SHARE = 0.3, 0.4
# Images a second that a host is assumed to stream to each accelerator.
READING = 12_000


@dataclass(frozen=True)
class Checked:
    """A run that passed `check`. Without data, `photos` is None and `shape` is assumed."""

    config: Config
    shape: Shape
    photos: int | None
    parameters: int


@dataclass(frozen=True)
class Plan:
    """What `evit plan` prints.

    Memory is one device's, with the `rows_bytes` of the training rows that it holds, and `memory_from` is
    `compiler` or `estimate`. `feed` is `devices`, `packed` (two lengths a byte) or `stream`.
    """

    config: dict[str, Any]
    device: str
    accelerators: int
    parameters: int
    photos: int | None
    epochs: float
    learning_rate: float
    memory_bytes: int
    memory_from: str
    device_bytes: int
    fits: bool
    hours: float
    assumptions: str
    feed: str
    rows_bytes: int


def check(
    config: Config, data: Data | None = None, init: Init = None, devices: int = 1, workdir: str | None = None
) -> Checked:
    """Raises what `train` would raise before its first step, as far as the things given can show."""
    folder = Workdir(workdir) if workdir else None
    config = folder.as_started(config) if folder else config
    check_finished(init, folder)
    if data is None:
        config = with_architecture(config, load_model(str(init))) if init is not None else config
        config = with_epochs(config, ASSUMED_PHOTOS)
        examples, photos, has_views = assumed_examples(config, ASSUMED_PHOTOS, ASSUMED_CLASSES), None, None
    else:
        config, _, _, examples, _ = inputs = checked_inputs(config, data, init)
        photos, has_views = examples.photos, examples.has_views
        if folder:
            folder.check(inputs.identity())
    shape = Shape.of(examples)
    if not config.model.learns:
        return Checked(config, shape, photos, 0)
    check_batch(config, devices)
    # Making a state, even as shapes, runs the objective's own checks.
    state_shapes(config, shape.classes)
    weights = jax.tree.leaves(variable_shapes(config.model.saved).get("params"))
    warn_of_settings(config, has_views, photos or sys.maxsize)
    return Checked(config, shape, photos, sum(leaf.size for leaf in weights))


def check_memory(run: Checked, device: Device, count: int) -> None:
    """Refuses a step that cannot fit even if the estimate errs, and warns of one that may not."""
    needed = _estimate(run, device, count)
    usable = f"{device.usable_memory / GIB:.1f} on each {device.name}"
    words = f"a step needs about {needed / GIB:.1f} GiB, of {usable}"
    if needed / (1 + ESTIMATE_ERROR) > device.memory:
        raise EvitError(f"{words}: raise accumulate, or set remat=true")
    if needed / (1 - ESTIMATE_ERROR) > device.usable_memory:
        logger.warning("warning: %s, so it may not fit: see evit plan", words)


def plan(
    config: Config,
    data: Data | None = None,
    device: str = "cpu",
    accelerators: int = 1,
    init: Init = None,
    *,
    estimate: bool = False,
) -> Plan:
    """Checks a run on `accelerators` devices in all, and sizes it. `estimate` saves waiting for XLA."""
    if accelerators < 1:
        raise EvitError(f"--accelerators is {accelerators}: give 1 or more")
    hardware, run = find_device(device), check(config, data, init, accelerators)
    config, steps = run.config, run.config.steps * run.config.model.learns
    storage, compiled = _storage(run, hardware, accelerators), None
    if steps and not estimate:
        compiled = compiled_memory(config, hardware, accelerators, run.shape, storage)
    memory = compiled or _estimate(run, hardware, accelerators)
    seconds, assumptions = _step_seconds(run, hardware, accelerators)
    return Plan(
        config=flat_fields(config),
        device=hardware.name,
        accelerators=accelerators,
        parameters=run.parameters,
        photos=run.photos,
        epochs=steps * config.batch_size / (run.photos or ASSUMED_PHOTOS),
        learning_rate=config.optimiser.peak_rate(config.batch_size),
        memory_bytes=memory,
        memory_from="compiler" if compiled else "estimate",
        device_bytes=hardware.usable_memory,
        # A machine's CPU devices share its memory.
        fits=memory * (accelerators if hardware.platform == "cpu" else 1) <= hardware.usable_memory,
        hours=steps * seconds / 3600,
        assumptions=assumptions,
        feed=storage,
        rows_bytes=table_bytes(run.shape.table, storage),
    )


def describe(plan: Plan) -> str:
    """The plan as text, after its config."""
    data = (
        f"{plan.photos:,} training photos"
        if plan.photos
        else f"{ASSUMED_PHOTOS:,} photos, assumed without --data"
    )
    source = (
        "from XLA's compiler"
        if plan.memory_from == "compiler"
        else "an estimate, not compiled for this device"
    )
    verdict = "yes" if plan.fits else "no: raise accumulate or --accelerators, or set remat=true"
    held = f"{plan.rows_bytes / GIB:,.2f} GiB on each device"
    feeds = {"devices": held, "packed": f"{held}, at two lengths a byte", "stream": "streamed from the host"}
    rows = {
        "Devices": f"{plan.accelerators} x {plan.device}",
        "Parameters": f"{plan.parameters:,}",
        "Epochs": f"{plan.epochs:,.1f} of {data}",
        "Learning rate": f"{plan.learning_rate:.3g} at its peak, for a batch of {plan.config['batch_size']}",
        "Training rows": feeds[plan.feed],
        "Memory a device": f"{plan.memory_bytes / GIB:,.2f} GiB of {plan.device_bytes / GIB:.1f}, {source}",
        "Fits": verdict,
        "Hours": f"{plan.hours:,.2f} ({duration(3600 * plan.hours)}), assuming {plan.assumptions}",
    }
    fields = [f"{name} = {value}" for name, value in plan.config.items()]
    return "\n".join([*fields, "", *(f"{name:17}{text}" for name, text in rows.items())])


def _storage(run: Checked, device: Device, count: int) -> Storage:
    room = room_for_rows(run.config, device.platform, device.usable_memory, count)
    return choose_storage(run.config, run.shape.table, room) if run.config.model.learns else "stream"


def _estimate(run: Checked, device: Device, count: int) -> int:
    if not run.config.model.learns:
        return 0
    step = one_device_step(run.config, count, run.shape, _storage(run, device, count))
    return estimated_memory(step, device.platform)


def _step_seconds(run: Checked, device: Device, count: int) -> tuple[float, str]:
    config, left_out = run.config, "no time to start, validate or save"
    if device.platform == "cpu":
        peak = peak_flops(config, jax.devices("cpu")[:1])
        words = f"{CPU_SHARE:.0%} of the {peak / 1e9:.0f} GFLOP/s of a matrix product here, and {left_out}"
        return step_flops(config) / (CPU_SHARE * peak), words
    # A GPU multiplies float32 at half the rate of bfloat16. A TPU rounds it to bfloat16.
    tflops = config.peak_tflops or device.tflops / (
        2 if (device.platform, config.dtype) == ("cuda", "float32") else 1
    )
    computing = step_flops(config) / (ACCELERATOR_SHARE * tflops * 1e12 * count)
    if _storage(run, device, count) != "stream":
        return computing, f"{ACCELERATOR_SHARE:.0%} of {tflops:.0f} TFLOP/s for each device, and {left_out}"
    reading = config.batch_size * run.shape.sources / (READING * count)
    words = f"{ACCELERATOR_SHARE:.0%} of {tflops:.0f} TFLOP/s and {READING:,} images a second for each device"
    limit = "reading" if reading > computing else "arithmetic"
    return max(computing, reading), f"{words} ({limit} sets the pace), and {left_out}"
