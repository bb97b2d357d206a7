"""The hardware that a run can be planned for, and a step compiled and sized for it, though it is not here."""

import importlib.util
import itertools
import json
import math
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.extend.core import Literal, jaxprs_in_params

from evit_base.errors import EvitError
from evit_jax.objectives.objective import Batch
from evit_jax.training.config import Config, config_from_fields, flat_fields
from evit_jax.training.data import Examples
from evit_jax.training.feed import Storage, fed_shapes
from evit_jax.training.log import PEAK_TFLOPS
from evit_jax.training.parallel import Parallel
from evit_jax.training.run import state_shapes

GIB = 1 << 30
# JAX takes this share of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
GPU_SHARE = 0.75


class Device(NamedTuple):
    """One JAX device. `tflops` is its dense bfloat16 peak, and the last two are for XLA's GPU compiler."""

    name: str
    platform: str
    memory: float
    tflops: float
    generation: int = 0
    cores: int = 0

    @property
    def usable_memory(self) -> int:
        return int(self.memory * (GPU_SHARE if self.platform == "cuda" else 1))


DEVICES = {
    device.name: device
    for device in (
        Device("a100", "cuda", 40 * GIB, PEAK_TFLOPS["A100"], 8, 108),
        Device("a100-80gb", "cuda", 80 * GIB, PEAK_TFLOPS["A100"], 8, 108),
        Device("h100", "cuda", 80 * GIB, PEAK_TFLOPS["H100"], 9, 132),
        Device("h200", "cuda", 141e9, PEAK_TFLOPS["H200"], 9, 132),
        Device("v4", "tpu", 32 * GIB, PEAK_TFLOPS["TPU v4"]),
        Device("v5e", "tpu", 16 * GIB, PEAK_TFLOPS["TPU v5 lite"]),
        Device("v5p", "tpu", 95 * GIB, PEAK_TFLOPS["TPU v5"]),
        Device("v6e", "tpu", 32 * GIB, PEAK_TFLOPS["TPU v6 lite"]),
    )
}


def find_device(name: str) -> Device:
    """One of `DEVICES`, or `cpu` for this machine, whose peak is left to be measured."""
    if name.lower() == "cpu":
        return Device("cpu", "cpu", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0)
    if name.lower() not in DEVICES:
        raise EvitError(f"--device {name} is not known: choose cpu or one of {', '.join(DEVICES)}")
    return DEVICES[name.lower()]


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


# These read and write whole arrays in memory.
_KERNELS = ("dot_", "conv_", "custom_partitioning", "sort", "scatter", "scan", "while", "cond", "select_and")
_REDUCTIONS = ("reduce_", "arg", "cum")
# XLA stores these results too, rather than compute them a second time.
_DEAR = ("tanh", "exp", "erf", "logistic", "log")
_VIEWS = ("reshape", "squeeze", "transpose", "stop_gradient", "name", "copy")


@dataclass(eq=False)
class _Array:
    size: int
    stored: bool
    dear: bool = False


@dataclass
class _Operation:
    inputs: list[_Array]
    outputs: list[_Array]
    kernel: bool
    scratch: int = 0


def estimated_memory(step: jax.stages.Traced, platform: str) -> int:
    """Bytes on one device, for a step that writes its new state over the old, where XLA cannot compile.

    It follows the arrays from their making to their last use. Like XLA, it keeps no result of a cheap
    operation that only other cheap operations read, but keeps what that result is computed from.
    """
    program = step.jaxpr.jaxpr
    return sum(map(_size, program.invars)) + _peak(program, platform)


def _size(variable: Any) -> int:
    shape = variable.aval
    return math.prod(shape.shape) * shape.dtype.itemsize if hasattr(shape, "shape") else 0


def _peak(program: Any, platform: str) -> int:
    """The most that is held at once, beside the program's inputs and outputs."""
    operations: list[_Operation] = []
    results = _inline(program, [_Array(0, True) for _ in program.invars], platform, operations)
    for result in results:
        result.size, result.stored = 0, True
    # The times at which each array is read. One that is not stored is computed anew at each, from its inputs.
    uses: dict[_Array, set[int]] = {result: {len(operations)} for result in results}
    for time, operation in reversed(list(enumerate(operations))):
        times: set[int] = set()
        for array in uses.keys() & operation.outputs:
            array.stored |= array.dear and len(uses[array]) > 1
            times |= {time} if array.stored else uses[array]
        operation.scratch *= bool(times)
        for array in operation.inputs if times else ():
            array.stored |= operation.kernel
            uses[array] = {min(both := times | uses.get(array, set())), max(both)}
    changes: dict[int, int] = defaultdict(int)
    for time, operation in enumerate(operations):
        kept = [(a.size, max(uses[a])) for a in operation.outputs if a.stored and a in uses]
        for size, end in [*kept, (operation.scratch, time)]:
            changes[time] += size
            changes[end + 1] -= size
    return max(itertools.accumulate(changes[time] for time in sorted(changes)), default=0)


def _inline(program: Any, inputs: list[_Array], platform: str, operations: list[_Operation]) -> list[_Array]:
    """Adds the program's operations, and those of the functions that it calls. Returns its results."""
    arrays = dict(zip(program.invars, inputs, strict=True))

    def read(variables: list[Any]) -> list[_Array]:
        return [
            _Array(0, True) if isinstance(v, Literal) else arrays.get(v) or _Array(0, True) for v in variables
        ]

    for equation in program.eqns:
        name, given = equation.primitive.name, read(equation.invars)
        inner, kernel = (
            list(_programs(equation, platform)),
            name.startswith(_KERNELS) and "convert" not in name,
        )
        if len(inner) == 1 and (name == "cond" or not kernel):
            outputs = _inline(inner[0], given[len(given) - len(inner[0].invars) :], platform, operations)
        elif name in _VIEWS:
            outputs = given[:1]
        else:
            stored = kernel or name.startswith(_REDUCTIONS)
            outputs = [_Array(_size(variable), stored, name in _DEAR) for variable in equation.outvars]
            scratch = max((_peak(each, platform) for each in inner), default=0)
            operations.append(_Operation(given, outputs, kernel, scratch))
        arrays.update(zip(equation.outvars, outputs, strict=True))
    return read(program.outvars)


def _programs(equation: Any, platform: str) -> Iterator[Any]:
    """The programs inside an operation, without the branches for other hardware."""
    if platforms := equation.params.get("branches_platforms"):
        branch = next(n for n, names in enumerate(platforms) if names is None or platform in names)
        return iter([equation.params["branches"][branch].jaxpr])
    return jaxprs_in_params(equation.params)


if __name__ == "__main__":
    _fields, _name, _count, _shape, _storage = json.load(sys.stdin)
    _card = absent_cards(find_device(_name), 1)[0]
    _step = one_device_step(config_from_fields(_fields), _count, Shape(*_shape), _storage, _card)
    print(memory_of(_step.lower().compile()))
