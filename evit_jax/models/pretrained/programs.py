"""Compiles a module for some devices, and keeps the program for this process and for the next."""

import threading
from typing import Any

import flax.linen as nn
import jax
from jax.sharding import Mesh, PartitionSpec

from evit_jax.models.compilation import cached_compilation
from evit_jax.models.pretrained.towers import Params

WHOLE, SPLIT = PartitionSpec(), PartitionSpec("rows")

_programs: dict[tuple, jax.stages.Compiled] = {}
_lock = threading.Lock()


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
