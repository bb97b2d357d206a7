"""Runs the per-device step on every device, many times a dispatch: under `shard_map`, or under `pmap`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from evit_base.errors import EvitError
from evit_jax.objectives.objective import AXIS, Batch, Metrics
from evit_jax.training.config import Config
from evit_jax.training.step import TrainState

Tree = TypeVar("Tree")


class Progress(NamedTuple):
    """The `step` that a dispatch reached, that step's `metrics`, and the `count` that all hosts agree on."""

    step: Any
    metrics: Any
    count: Any


def device_step(config: Config, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    """The objective's step, under the encoder's config for this phase of the run."""
    share, closing = config.model.closing
    if not share:
        return _step_in_parts(config, state, batch)
    phases = partial(_step_in_parts, config), partial(_step_in_parts, replace(config, model=closing))
    return jax.lax.cond(state.step < config.closing_step, *phases, state, batch)


def _step_in_parts(config: Config, state: TrainState, batch: Batch) -> Any:
    """A CPU takes the step in parts that suit its cache."""
    step, count = config.objective_config.step, len(batch.labels)
    most = config.model.cpu_batch or count
    parts = next(n for n in range(config.accumulate, count + 1) if count % n == 0 and count <= n * most)
    if parts == config.accumulate:
        return step(config, state, batch)
    in_turn = partial(step, replace(config, accumulate=parts))
    return jax.lax.platform_dependent(state, batch, cpu=in_turn, default=partial(step, config))


def _many_steps(config: Config, state: TrainState, rows: Any, limits: Any) -> tuple[TrainState, Progress]:
    """Takes steps on `rows.batch(config, step)` up to a last one, or to one whose numbers are not finite.

    `limits` holds that last step, and how many steps this host would like a later dispatch to take. Hosts
    differ in their clocks, and agreeing here costs them no wait.
    """
    last, count = limits
    # Jitted, it is traced once for the shapes and the loop.
    step = jax.jit(lambda state, rows: device_step(config, state, rows.batch(config, state.step)))

    def unfinished(carried: tuple[TrainState, Metrics]) -> jax.Array:
        state, metrics = carried
        # A caller's optimiser may skip such gradients. If it does not, the next loss shows it.
        usable = state.own_optimiser | jnp.isfinite(metrics["gradient_norm"])
        return (state.step < last) & jnp.isfinite(metrics["loss"]) & usable

    zeros = jax.tree.map(jnp.zeros_like, step.eval_shape(state, rows)[1])
    state, metrics = jax.lax.while_loop(unfinished, lambda carried: step(carried[0], rows), (state, zeros))
    return state, Progress(state.step, metrics, jax.lax.pmin(count, AXIS))


class Parallel:
    """The devices of a run. An array that is placed on them has a first axis, with an entry for each.

    Both functions consume the state that they are given, and return before the devices finish.

    Attributes:
        step: `(state, batch) -> (state, metrics)`.
        steps: `(state, rows, limits) -> (state, Progress)`.
    """

    def __init__(self, config: Config, devices: Sequence[Any] | None = None) -> None:
        # Each host's devices stand together, so that its share of the batch is one run of examples.
        self.devices = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
        self.local_devices = [each for each in self.devices if each.process_index == jax.process_index()]
        check_batch(config, len(self.devices))
        self._pmap = config.parallel == "pmap"
        self._mesh = Mesh(np.array(self.local_devices if self._pmap else self.devices), (AXIS,))
        self.sharding = NamedSharding(self._mesh, PartitionSpec(AXIS))
        self.step = self.on_each_device(partial(device_step, config))
        self.steps = self.on_each_device(partial(_many_steps, config))

    def on_each_device(self, function: Callable[..., Any]) -> Any:
        """Compiles a per-device function of placed arrays, which may write over its first argument."""
        if self._pmap:
            return jax.pmap(function, AXIS, devices=self.devices, donate_argnums=0)

        def on_one(*arguments: Any) -> Any:
            results = function(*jax.tree.map(lambda array: array.squeeze(0), arguments))
            return jax.tree.map(lambda array: array.reshape(1, *array.shape), results)

        # The step averages its gradients itself, which `check_vma` would do a second time.
        split = PartitionSpec(AXIS)
        mapped = jax.shard_map(on_one, mesh=self._mesh, in_specs=split, out_specs=split, check_vma=False)
        # Merging the products for queries, keys and values would cost a copy of each, to part them again.
        return jax.jit(mapped, donate_argnums=0, compiler_options={"xla_gpu_dot_merger_threshold_mb": 0})

    def copies(self, tree: Tree) -> Tree:
        """Puts a copy of NumPy arrays on each of this host's devices."""
        return self._placed(
            tree, lambda array: np.repeat(np.asarray(array)[None], len(self.local_devices), 0)
        )

    def shares(self, tree: Tree) -> Tree:
        """Splits NumPy arrays over this host's devices, along their first axis."""
        return self._placed(tree, lambda array: array.reshape(len(self.local_devices), -1, *array.shape[1:]))

    def fetch(self, tree: Tree) -> Tree:
        """Waits for arrays that are the same on every device, and copies them into NumPy's."""
        return jax.tree.map(lambda leaf: np.array(leaf.addressable_data(0)).reshape(leaf.shape[1:]), tree)

    def _placed(self, tree: Tree, stacked: Callable[[Any], np.ndarray]) -> Tree:
        return jax.make_array_from_process_local_data(self.sharding, jax.tree.map(stacked, tree))


def check_batch(config: Config, devices: int) -> None:
    """Refuses a batch that cannot be cut into equal parts for this many devices."""
    parts = devices * config.accumulate
    if config.batch_size % parts:
        each = f" with accumulate={config.accumulate}" if config.accumulate > 1 else ""
        raise EvitError(
            f"batch_size={config.batch_size} cannot be split over {devices} device{'s' * (devices > 1)}"
            f"{each}: set batch_size to a multiple of {parts}"
        )
