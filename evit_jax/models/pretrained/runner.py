"""Runs a tower over any number of inputs, on every local device."""

import threading
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float

from evit_jax.models.compilation import cached_compilation
from evit_jax.models.pretrained.towers import Params, Stage

# On a CPU, larger batches are slower: their buffers outgrow the allocator's pool and are paged in anew.
PER_CPU = 2
PER_ACCELERATOR = 64
# More would only take memory.
_MOST_USUAL_BATCHES = 16


WHOLE, SPLIT = PartitionSpec(), PartitionSpec("rows")

_programs: dict[tuple, jax.stages.Compiled] = {}
_lock = threading.Lock()


def batch_size(wanted: int | None) -> int:
    """The rows of a full batch, which is shared evenly among the devices."""
    devices = jax.local_devices()
    usual = PER_CPU if devices[0].platform == "cpu" else PER_ACCELERATOR
    return (usual if wanted is None else min(-(-wanted // len(devices)), _MOST_USUAL_BATCHES * usual)) * len(
        devices
    )


class Runner:
    """Several threads may call it at once. `dtype` is that of the factors of each dense layer."""

    def __init__(self, stages: list[Stage], batch_size: int, dtype: str) -> None:
        def cast(path: Any, array: np.ndarray) -> np.ndarray:
            return array.astype(jnp.dtype(dtype), copy=False) if path[-1].key == "weight" else array

        devices = np.array(jax.local_devices())
        self._one, self._all = Mesh(devices[:1], ("rows",)), Mesh(devices, ("rows",))
        self._modules, self._batch_size, self._dtype = [stage.module for stage in stages], batch_size, dtype
        params = jax.tree.map_with_path(cast, [stage.params for stage in stages])
        self._params = {self._one: jax.device_put(params, NamedSharding(self._one, WHOLE))}
        self._lock = threading.Lock()

    def __call__(self, inputs: np.ndarray) -> Float[np.ndarray, "rows dim"]:
        results: list[jax.Array] = []
        for start in range(0, len(inputs), self._batch_size):
            results.append(self._start(inputs[start : start + self._batch_size]))
            # The devices work on one batch while the next is copied in; a longer queue only holds memory.
            jax.block_until_ready(results[-2:-1])
        return np.concatenate(results)[: len(inputs)]

    def _start(self, batch: np.ndarray) -> jax.Array:
        """Pads a short batch to a power of two for each device, so that few shapes are compiled."""
        mesh = self._one if len(batch) == 1 else self._all
        with self._lock:
            if mesh not in self._params:
                self._params[mesh] = jax.device_put(self._params[self._one], NamedSharding(mesh, WHOLE))
        size = min(mesh.size << ((len(batch) - 1) // mesh.size).bit_length(), self._batch_size)
        x = jax.device_put(batch[np.minimum(np.arange(size), len(batch) - 1)], NamedSharding(mesh, SPLIT))
        for module, params in zip(self._modules, self._params[mesh], strict=True):
            x = run(module, mesh, self._dtype, params, x)
        return x


def jitted(module: nn.Module, mesh: Mesh) -> jax.stages.Wrapped:
    """A function of the module's parameters and its input, whose rows are shared among the devices."""

    def stage(params: Params, x: jax.Array) -> Any:
        # Left to itself, an accelerator rounds float32 factors to 11 bits or fewer.
        with jax.default_matmul_precision("highest"):
            return module.apply({"params": params}, x)

    return jax.jit(jax.shard_map(stage, mesh=mesh, in_specs=(WHOLE, SPLIT), out_specs=SPLIT, check_vma=False))


def run(module: nn.Module, mesh: Mesh, dtype: str, params: Params, x: jax.Array) -> jax.Array:
    """Equal modules share one program, so a tower compiles one layer and not twelve."""
    key = module, mesh, dtype, x.shape
    with _lock:
        if key not in _programs:
            with cached_compilation(quick_ones=True):
                _programs[key] = jitted(module, mesh).lower(params, x).compile()
    return _programs[key](params, x)
