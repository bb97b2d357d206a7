"""What a run needs, and whether it will start, found without starting it."""

import logging
import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import jax

from evit_base.errors import EvitError
from evit_base.workers import usable_cores
from evit_jax.experiments.compiler import (
    GIB,
    Device,
    Shape,
    compiled_memory,
    estimated_memory,
    find_device,
    one_device_step,
)
from evit_jax.experiments.job import CORES_AN_ACCELERATOR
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
MAX_PHOTOS, ASSUMED_PHOTO_KB, SAMPLED_QUERIES = 100_000_000, 100, 10_000
# For one photo, from the benchmarks of each stage: its bytes, besides the original's, and its core-seconds.
CIPHER_BYTES, FEATURE_BYTES, ID_BYTES = 36_000, 52_000, 150
ENCRYPTING, DECODING_A_KB, EXTRACTING, READING_A_ROW, SUMMARISING = 2e-3, 2e-5, 7e-4, 1e-4, 1e-3


@dataclass(frozen=True)
class Checked:
    """A run that passed `check`. Without data, `shape` is assumed, and `photos` may be None."""

    config: Config
    shape: Shape
    photos: int | None
    parameters: int


@dataclass(frozen=True)
class Cost:
    """What one stage writes, and the hours that it takes, summed over its cores and its accelerators."""

    disk_bytes: int
    core_hours: float
    accelerator_hours: float = 0.0


@dataclass(frozen=True)
class Plan:
    """What `evit plan` prints.

    Memory is one device's, with the `rows_bytes` of the training rows that it holds, and `memory_from` is
    `compiler` or `estimate`. `feed` is `devices`, `packed` (two lengths a byte) or `stream`.
    A plan for a number of photos has the `stages` that take them to a score.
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
    stages: dict[str, Cost]


def check(
    config: Config,
    data: Data | None = None,
    init: Init = None,
    devices: int = 1,
    workdir: str | None = None,
    photos: int | None = None,
) -> Checked:
    """Raises what `train` would raise before its first step, as far as the things given can show.

    Without `data`, a number of `photos` stands in for it.
    """
    folder = Workdir(workdir) if workdir else None
    config = folder.as_started(config) if folder else config
    check_finished(init, folder)
    if data is None:
        config = with_architecture(config, load_model(str(init))) if init is not None else config
        config = with_epochs(config, photos or ASSUMED_PHOTOS)
        rows, has_views = photos or ASSUMED_PHOTOS, None
        # Beyond a few million rows, only the first axis of a shape still changes.
        few = Shape.of(assumed_examples(config, min(rows, 1 << 22), ASSUMED_CLASSES))
        arrays = {name: ((rows, *shape[1:]), dtype) for name, (shape, dtype) in few.arrays.items()}
        shape = few._replace(rows=rows, arrays=arrays)
    else:
        config, _, _, examples, _ = inputs = checked_inputs(
            config, data, init, folder.began_labels if folder else ""
        )
        shape, photos, has_views = Shape.of(examples), examples.photos, examples.has_views
        if folder:
            folder.check(inputs.identity())
    if not config.model.learns:
        return Checked(config, shape, photos, 0)
    check_batch(config, devices)
    # Making a state, even as shapes, runs the objective's own checks.
    state_shapes(config, shape.classes)
    weights = jax.tree.leaves(variable_shapes(config.model.saved).get("params"))
    warn_of_settings(config, has_views, photos or sys.maxsize)
    if photos and (seen := config.steps * config.batch_size) < photos:
        logger.warning(
            "warning: %s steps of %d are %.2g of an epoch of %s photos, so some are never seen: "
            "--set epochs=N gives the run as many passes as you want",
            *(f"{config.steps:,}", config.batch_size, math.floor(1000 * seen / photos) / 1000, f"{photos:,}"),
        )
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
    photos: int | None = None,
    photo_kb: float = ASSUMED_PHOTO_KB,
) -> Plan:
    """Checks a run on `accelerators` devices in all, and sizes it. `estimate` saves waiting for XLA.

    In place of `data`, a number of `photos` of `photo_kb` each sizes every stage, before any has run.
    """
    if accelerators < 1:
        raise EvitError(f"--accelerators is {accelerators}: give 1 or more")
    if photos is not None and data is not None:
        raise EvitError("--photos stands in for features that are not there yet: give it or --data, not both")
    if photos is not None and not 2 <= photos <= MAX_PHOTOS:
        raise EvitError(f"--photos is {photos:,}: give from 2 to {MAX_PHOTOS:,}")
    if not 0 < photo_kb < math.inf:
        raise EvitError(f"--photo-kb is {photo_kb}: give the mean size of a photo's file, such as 110")
    hardware, run = find_device(device), check(config, data, init, accelerators, photos=photos)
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
        stages=_stages(run, hardware, accelerators, steps * seconds, photo_kb) if photos else {},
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
    lines = [*fields, "", *(f"{name:17}{text}" for name, text in rows.items())]
    if plan.stages:
        lines += ["", f"{'Stage':10}{'Disk, GB':>12}{'Core-hours':>14}{'Accelerator-hours':>20}"]
    for name, cost in plan.stages.items():
        lines.append(
            f"{name:10}{cost.disk_bytes / 1e9:12,.2f}{cost.core_hours:14,.3f}{cost.accelerator_hours:20,.3f}"
        )
    return "\n".join(lines)


def _stages(run: Checked, device: Device, count: int, training: float, photo_kb: float) -> dict[str, Cost]:
    """From photos to a score, on a run that takes `training` seconds. Start-up is left out."""
    config, photos, on_cpu = run.config, run.shape.rows, device.platform == "cpu"
    cores = usable_cores() if on_cpu else CORES_AN_ACCELERATOR

    def on_devices(disk_bytes: int, seconds: float, reading: float) -> Cost:
        """`seconds` of one accelerator or of this CPU, and the core-seconds of `reading` their input."""
        seconds = seconds + reading / cores if on_cpu else max(seconds, reading / cores)
        return Cost(disk_bytes, seconds * cores / 3600, 0.0 if on_cpu else seconds / 3600)

    # Embedding and ranking are in float32.
    rate = _flop_rate(replace(config, dtype="float32"), device)
    state = state_shapes(config, run.shape.classes) if config.model.learns else ()
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    workdir = (config.keep_checkpoints + 1) * state_bytes + 4 * photos * run.shape.summary_width
    width, reading = config.model.width, photos * READING_A_ROW
    # A summary is no part of a step's operations. An accelerator makes a million of them in seconds.
    summaries = photos * SUMMARISING * on_cpu
    in_embedding = summaries if config.model.summary_width else 0
    in_training = summaries if config.objective_config.neighbours else in_embedding
    flops = photos * config.model.saved.training_flops()
    return {
        "encrypt": Cost(
            round(photos * (CIPHER_BYTES + 1000 * photo_kb)),
            photos * (ENCRYPTING + DECODING_A_KB * photo_kb) / 3600,
        ),
        "extract": Cost(photos * FEATURE_BYTES, photos * EXTRACTING / 3600),
        "train": on_devices(workdir, training * (1 if on_cpu else count), reading + in_training),
        "embed": on_devices(photos * (4 * width + ID_BYTES), flops / rate, reading + in_embedding),
        "evaluate": on_devices(0, 2 * min(photos, SAMPLED_QUERIES) * photos * width / rate, 0),
    }


def _storage(run: Checked, device: Device, count: int) -> Storage:
    room = room_for_rows(run.config, device.platform, device.usable_memory, count)
    return choose_storage(run.config, run.shape.table, room) if run.config.model.learns else "stream"


def _estimate(run: Checked, device: Device, count: int) -> int:
    if not run.config.model.learns:
        return 0
    step = one_device_step(run.config, count, run.shape, _storage(run, device, count))
    return estimated_memory(step, device.platform)


def _flop_rate(config: Config, device: Device) -> float:
    """The operations a second that are assumed of one accelerator, or of this CPU."""
    if device.platform == "cpu":
        return CPU_SHARE * peak_flops(config, jax.devices("cpu")[:1])
    # A GPU multiplies float32 at half the rate of bfloat16. A TPU rounds it to bfloat16.
    halved = (device.platform, config.dtype) == ("cuda", "float32")
    return ACCELERATOR_SHARE * 1e12 * (config.peak_tflops or device.tflops / (2 if halved else 1))


def _step_seconds(run: Checked, device: Device, count: int) -> tuple[float, str]:
    config, left_out = run.config, "no time to start, validate or save"
    rate = _flop_rate(config, device)
    if device.platform == "cpu":
        peak = f"{rate / CPU_SHARE / 1e9:.0f} GFLOP/s"
        return step_flops(
            config
        ) / rate, f"{CPU_SHARE:.0%} of the {peak} of a matrix product here, and {left_out}"
    tflops, computing = rate / ACCELERATOR_SHARE / 1e12, step_flops(config) / (rate * count)
    if _storage(run, device, count) != "stream":
        return computing, f"{ACCELERATOR_SHARE:.0%} of {tflops:.0f} TFLOP/s for each device, and {left_out}"
    reading = config.batch_size * run.shape.sources / (READING * count)
    words = f"{ACCELERATOR_SHARE:.0%} of {tflops:.0f} TFLOP/s and {READING:,} images a second for each device"
    limit = "reading" if reading > computing else "arithmetic"
    return max(computing, reading), f"{words} ({limit} sets the pace), and {left_out}"
