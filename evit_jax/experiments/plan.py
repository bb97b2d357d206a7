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
from evit_jax.objectives.optimiser import peak_learning_rate
from evit_jax.training.config import Config, flat_fields
from evit_jax.training.data.summaries import caches_summaries, neighbour_count
from evit_jax.training.parallel import check_batch, step_flops
from evit_jax.training.record.speed import duration, peak_flops
from evit_jax.training.run import Data, Init, checked_inputs, start_cautions
from evit_jax.training.state import state_shapes, with_architecture
from evit_jax.training.workdir import Workdir, identify

logger = logging.getLogger(__name__)

# The size of Corel10K's split b, for a plan without data.
ASSUMED_PHOTOS, ASSUMED_CLASSES = 7000, 100
# How far an estimate of memory may be from the compiler's figure.
ESTIMATE_ERROR = 0.3
# The share of the peak that is assumed: of the makers' figure, and of a matrix product timed on this CPU.
ACCELERATOR_SHARE, CPU_SHARE = 0.3, 0.4
# Images a second that a host is assumed to feed each accelerator: the rate measured on two cores.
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
    """What `evit plan` prints. Memory is one device's, and `memory_from` is `compiler` or `estimate`."""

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


def check(
    config: Config, data: Data | None = None, init: Init = None, devices: int = 1, workdir: str | None = None
) -> Checked:
    """Raises what `train` would raise before its first step, as far as the things given can show."""
    photos, has_views = None, None
    config = Workdir(workdir).as_started(config) if workdir else config
    if data is None:
        if init is not None:
            config = with_architecture(config, load_model(str(init)))
        rows = ASSUMED_PHOTOS
        shape = Shape(
            ASSUMED_CLASSES, 1 + bool(neighbour_count(config, rows)), caches_summaries(config, rows, rows)
        )
    else:
        config, store, model, examples, _ = checked_inputs(config, data, init)
        photos, rows = len(examples.labels), len(examples.rows)
        has_views = rows > photos
        sources = 2 if config.goal.views > 1 and neighbour_count(config, photos) else examples.sources
        shape = Shape(
            len(examples.classes), sources, caches_summaries(config, len(store.catalogue.ids), rows)
        )
        if workdir:
            Workdir(workdir).check(identify(config, store, model))
    if not config.model.learns:
        return Checked(config, shape, photos, 0)
    check_batch(config, devices)
    # Making a state, even as shapes, runs the objective's own checks.
    state_shapes(config, shape.classes)
    weights = jax.tree.leaves(variable_shapes(config.model.saved).get("params"))
    cautions = config.goal.cautions(config, has_views) + start_cautions(init)
    for caution in cautions + config.goal.size_cautions(config, photos or sys.maxsize):
        logger.warning("warning: %s", caution)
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
    compiled = compiled_memory(config, hardware, accelerators, run.shape) if steps and not estimate else None
    memory = compiled or _estimate(run, hardware, accelerators)
    seconds, assumptions = _step_seconds(run, hardware, accelerators)
    return Plan(
        config=flat_fields(config),
        device=hardware.name,
        accelerators=accelerators,
        parameters=run.parameters,
        photos=run.photos,
        epochs=steps * config.batch_size / (run.photos or ASSUMED_PHOTOS),
        learning_rate=peak_learning_rate(config),
        memory_bytes=memory,
        memory_from="compiler" if compiled else "estimate",
        device_bytes=hardware.usable_memory,
        # A machine's CPU devices share its memory.
        fits=memory * (accelerators if hardware.platform == "cpu" else 1) <= hardware.usable_memory,
        hours=steps * seconds / 3600,
        assumptions=assumptions,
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
    rows = {
        "Devices": f"{plan.accelerators} x {plan.device}",
        "Parameters": f"{plan.parameters:,}",
        "Epochs": f"{plan.epochs:,.1f} of {data}",
        "Learning rate": f"{plan.learning_rate:.3g} at its peak, for a batch of {plan.config['batch_size']}",
        "Memory a device": f"{plan.memory_bytes / GIB:,.2f} GiB of {plan.device_bytes / GIB:.1f}, {source}",
        "Fits": verdict,
        "Hours": f"{plan.hours:,.2f} ({duration(3600 * plan.hours)}), assuming {plan.assumptions}",
    }
    fields = [f"{name} = {value}" for name, value in plan.config.items()]
    return "\n".join([*fields, "", *(f"{name:17}{text}" for name, text in rows.items())])


def _estimate(run: Checked, device: Device, count: int) -> int:
    if not run.config.model.learns:
        return 0
    return estimated_memory(one_device_step(run.config, count, run.shape), device.platform)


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
    reading = config.batch_size * run.shape.sources / (READING * count)
    words = f"{ACCELERATOR_SHARE:.0%} of {tflops:.0f} TFLOP/s and {READING:,} images a second for each device"
    limit = "reading" if reading > computing else "arithmetic"
    return max(computing, reading), f"{words} ({limit} sets the pace), and {left_out}"
