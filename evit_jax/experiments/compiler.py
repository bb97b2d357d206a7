"""Traces and compiles a run's step for hardware that need not be here."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax

from evit_jax.experiments.devices import Device, find_device
from evit_jax.objectives.objective import Batch
from evit_jax.training.config import Config, config_from_fields, flat_fields
from evit_jax.training.data import Examples
from evit_jax.training.feed import Storage, fed_shapes
from evit_jax.training.parallel import Parallel
from evit_jax.training.run import state_shapes

# What XLA needs to know of a card. The limits that are written out are those of an H100, and bear on speed.
_CARD = """
platform_name: "CUDA"  device_description_str: "{0.name}"  dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {0.generation} }}  core_count: {0.cores}
  device_memory_size: {0.memory:.0f}  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
}}
"""


class Shape(NamedTuple):
    """What the data decides about a step, as JSON values. `arrays` has each one's shape and type."""

    classes: int
    rows: int
    sources: int
    summary_width: int
    arrays: dict[str, tuple[tuple[int, ...], str]]

    @classmethod
    def of(cls, examples: Examples) -> "Shape":
        arrays = {name: (array.shape, array.dtype.name) for name, array in examples.table.arrays.items()}
        return cls(
            len(examples.classes), len(examples.rows), examples.sources, examples.summary_width, arrays
        )

    @property
    def table(self) -> Batch:
        """The shapes of `Examples.table`."""
        numbers = jax.ShapeDtypeStruct((self.rows,), "int32")
        arrays = {name: jax.ShapeDtypeStruct(*described) for name, described in self.arrays.items()}
        summaries = jax.ShapeDtypeStruct((self.rows, self.summary_width), "float32")
        return Batch(None, None, numbers, numbers, arrays, None, summaries if self.summary_width else None)


def stand_in_for_cudnn() -> AbstractContextManager[Any]:
    """JAX asks for cuDNN's version while it traces, and for nothing else of the library."""
    return mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", return_value=91200)


def traced_step(
    config: Config, devices: Sequence[Any], shape: Shape, storage: Storage = "devices"
) -> jax.stages.Traced:
    """The loop of steps that one dispatch runs, to be lowered for any platform."""
    parallel = Parallel(replace(config, parallel="shard_map"), devices)
    rows = fed_shapes(config, shape.table, storage, config.batch_size // len(devices), shape.sources)
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(
            (len(devices), *leaf.shape), leaf.dtype, sharding=parallel.sharding
        ),
        (state_shapes(config, shape.classes), rows, jax.ShapeDtypeStruct((2,), "int32")),
    )
    with stand_in_for_cudnn():
        return parallel.steps.trace(*arguments)


def one_device_step(
    config: Config, count: int, shape: Shape, storage: Storage, device: Any = None
) -> jax.stages.Traced:
    """What each of `count` devices does, without its exchanges with the others."""
    share = replace(config, batch_size=config.batch_size // count)
    return traced_step(share, [device or jax.devices("cpu")[0]], shape, storage)


def cuda_plugin() -> Path | None:
    """The folder of JAX's CUDA plug-in, which holds XLA's compiler for GPUs, if it is installed."""
    specs = (importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (13, 12))
    return next((Path(spec.submodule_search_locations[0]) for spec in specs if spec), None)  # type: ignore[index]


def absent_cards(device: Device, count: int) -> list[Any]:
    """Devices to compile for. The process must have been started in `compiler_environment`."""
    from jax.experimental import topologies

    jax.devices()
    description = _CARD.format(device)
    return topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    ).devices


def compiler_environment() -> dict[str, str]:
    """The variables under which XLA compiles for a GPU without touching one."""
    # Triton's products are tuned by running them, which needs a card.
    flags = "--xla_gpu_enable_triton_gemm=false"
    if (plugin := cuda_plugin()) and (toolkit := plugin.parent / "nvidia/cu13").exists():
        flags += f" --xla_gpu_cuda_data_dir={toolkit}"
    return {
        "XLA_FLAGS": flags,
        "JAX_PLATFORMS": "cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",
        "JAX_ENABLE_COMPILATION_CACHE": "0",
    }


def compiled_memory(config: Config, device: Device, count: int, shape: Shape, storage: Storage) -> int | None:
    """The bytes that XLA gives one device's step, or None if it cannot compile for that device here."""
    if device.platform == "cpu":
        return memory_of(one_device_step(config, count, shape, storage).lower().compile())
    if device.platform != "cuda" or not cuda_plugin():
        return None
    request = json.dumps([flat_fields(config), device.name, count, shape, storage])
    command, environment = [sys.executable, "-m", __name__], os.environ | compiler_environment()
    done = subprocess.run(command, input=request, env=environment, capture_output=True, text=True)
    return None if done.returncode else int(done.stdout.split()[-1])


def memory_of(compiled: jax.stages.Compiled) -> int:
    """Inputs, outputs and temporaries, counting once what they share."""
    sizes: Any = compiled.memory_analysis()
    ends = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return ends + sizes.temp_size_in_bytes


if __name__ == "__main__":
    _fields, _name, _count, _shape, _storage = json.load(sys.stdin)
    _card = absent_cards(find_device(_name), 1)[0]
    _step = one_device_step(config_from_fields(_fields), _count, Shape(*_shape), _storage, _card)
    print(memory_of(_step.lower().compile()))
