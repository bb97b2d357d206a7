"""The JAX code and the PyTorch twin behind one interface, for timing them."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import numpy as np

from evit_jax.models.model import Model
from evit_jax.objectives.objective import Batch
from evit_jax.training.config import Config
from evit_jax.training.log import step_flops
from evit_jax.training.parallel import Parallel
from evit_jax.training.run import initial_state, state_model
from evit_jax.training.step import TrainState
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Tags

Job = Literal["moco", "arcface", "embed"]
Runner = Callable[[int], Any]
JOBS: tuple[Job, ...] = ("moco", "arcface", "embed")
CONTENDERS = ("jax", "twin", "twin-best")


def random_batch(size: int) -> Batch:
    """Two sources for each example, with values in the range of real ones, and a label of its own."""
    random = np.random.default_rng(0)
    return Batch(
        random.integers(0, 9, (size, 2, BLOCKS, LENGTHS), np.uint8),
        random.integers(0, 1000, (size, 2, HUFFMAN), np.int32),
        np.arange(size, dtype=np.int32),
        np.arange(size, dtype=np.int32)[:, None],
    )


def job_config(config: Config, job: Job) -> Config:
    """`config` with the job's objective, and a queue long enough for its batch."""
    moco = dataclasses.replace(config.moco, queue_size=max(config.moco.queue_size, 2 * config.batch_size))
    return dataclasses.replace(config, objective="moco" if job == "moco" else "arcface", moco=moco)


def image_flops(config: Config, job: Job) -> float:
    """What the JAX code computes for one image. The twin does more, since its last layer has all tokens."""
    if job == "embed":
        return config.model.saved.training_flops()
    return step_flops(job_config(config, job)) / config.batch_size


def prepare(contender: str, job: Job, config: Config, device: str = "cpu") -> Runner:
    """Returns `run(count)`, which does `job` on `count` batches and waits for the last.

    The batch is on the device already. `device` is PyTorch's; JAX uses its first. Compiling is done here.
    """
    config = job_config(config, job)
    batch, state = random_batch(config.batch_size), initial_state(config, max(100, config.batch_size))
    model = state_model(config, state, Tags())
    if contender != "jax":
        return _twin(job, config, model, batch, best=contender == "twin-best", device=device)
    return _jax_embedding(config, model, batch) if job == "embed" else _jax_training(config, state, batch)


def images_per_second(run: Runner, batch_size: int, count: int = 1) -> float:
    """Times `count` batches."""
    start = time.perf_counter()
    run(count)
    return count * batch_size / (time.perf_counter() - start)


def _jax_training(config: Config, state: TrainState, batch: Batch) -> Runner:
    parallel = Parallel(config, jax.local_devices()[:1])
    state, batch = parallel.copies(state), parallel.shares(batch)
    step = parallel.step.lower(state, batch).compile()

    def run(count: int) -> Any:
        nonlocal state
        for _ in range(count):
            state, metrics = step(state, batch)
        return jax.block_until_ready((state, metrics))

    return run


def _jax_embedding(config: Config, model: Model, batch: Batch) -> Runner:
    inputs = jax.device_put((model.variables, batch.lengths[:, 0], batch.huffman[:, 0]))
    embed = jax.jit(partial(model.embed, dtype=config.dtype)).lower(*inputs).compile()
    return lambda count: jax.block_until_ready([embed(*inputs) for _ in range(count)])


def _twin(job: Job, config: Config, model: Model, batch: Batch, *, best: bool, device: str) -> Runner:
    from evit_jax.baseline.twin_steps import Twin

    twin = Twin(config, model, best=best, device=device)
    if job == "embed":
        once = partial(twin.embed, twin.tensor(batch.lengths[:, 0]), twin.tensor(batch.huffman[:, 0]))
    else:
        once = partial(twin.step, *twin.tensors(batch))
    if best:
        once()
    return lambda count: [once() for _ in range(count)][-1].cpu()
