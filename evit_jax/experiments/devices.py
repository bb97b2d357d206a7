"""The hardware that a run can be planned for, as its makers describe it."""

import os
import re
from typing import NamedTuple

from evit_base.errors import EvitError
from evit_jax.training.log import PEAK_TFLOPS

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


class Slice(NamedTuple):
    """A Cloud TPU: the name of its kind of `Device`, how many JAX sees, and the runtime that it needs."""

    device: str
    devices: int
    runtime: str


# The number in a type counts cores, and JAX joins the two of a v4 or v5p chip into one device.
_SLICES = {
    "v4": Slice("v4", 2, "tpu-ubuntu2204-base"),
    "v5litepod": Slice("v5e", 1, "v2-alpha-tpuv5-lite"),
    "v5p": Slice("v5p", 2, "v2-alpha-tpuv5"),
    "v6e": Slice("v6e", 1, "v2-alpha-tpuv6e"),
}


def find_device(name: str) -> Device:
    """One of `DEVICES`, or `cpu` for this machine, whose peak is left to be measured."""
    if name.lower() == "cpu":
        return Device("cpu", "cpu", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0)
    if name.lower() not in DEVICES:
        raise EvitError(f"--device {name} is not known: choose cpu or one of {', '.join(DEVICES)}")
    return DEVICES[name.lower()]


def tpu_slice(accelerator_type: str | None) -> Slice | None:
    """What a type such as `v4-32` stands for, if it is known."""
    match = re.fullmatch(r"(\w+)-(\d+)", accelerator_type or "")
    if not match or match[1] not in _SLICES:
        return None
    return _SLICES[match[1]]._replace(devices=max(int(match[2]) // _SLICES[match[1]].devices, 1))
