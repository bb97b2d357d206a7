"""Runs a traced JAX program with NumPy alone. For one image, that ends long before `import jax` would.

The rules know JAX's primitives and no encoder. Each takes a step and the values of its inputs.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Step(NamedTuple):
    """One primitive, as JSON values. `shape` and `dtype` are those of its first output."""

    primitive: str
    inputs: list[str]
    outputs: list[str]
    params: dict[str, Any]
    shape: list[int]
    dtype: str


def replay(program: Mapping[str, Any], inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """The value that `program`, which `models.tracing` made, names as its result."""
    steps, values = [Step(*step) for step in program["steps"]], dict(inputs)
    last_use = {name: step for step in steps for name in step.inputs if name != program["result"]}
    with np.errstate(all="ignore"):
        for step in steps:
            made = RULES[step.primitive](step, *(values[name] for name in step.inputs))
            for name, value in zip(step.outputs, made if isinstance(made, list) else [made], strict=True):
                values[name] = np.asarray(value, step.dtype)
            # Memory that is freed at once is used again, and need not be paged in.
            for name in step.inputs:
                if last_use.get(name) is step:
                    values.pop(name, None)
    return values[program["result"]]


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda step, *inputs: function(*inputs)


def _reduction(function: np.ufunc) -> Callable[..., Any]:
    return lambda step, x: function.reduce(x, tuple(step.params["axes"]))


def _power(step: Step, x: np.ndarray) -> np.ndarray:
    """By products, which are many times faster than NumPy's general power."""
    exponent = step.params["y"]
    return functools.reduce(np.multiply, [x] * exponent) if exponent > 0 else x**exponent


def _broadcast(step: Step, x: np.ndarray) -> np.ndarray:
    kept = dict(zip(step.params["broadcast_dimensions"], x.shape, strict=True))
    return np.broadcast_to(x.reshape([kept.get(axis, 1) for axis in range(len(step.shape))]), step.shape)


def _reshape(step: Step, x: np.ndarray) -> np.ndarray:
    return x.transpose(step.params["dimensions"] or range(x.ndim)).reshape(step.shape)


def _slice(step: Step, x: np.ndarray) -> np.ndarray:
    given = step.params
    return x[*map(slice, given["start_indices"], given["limit_indices"], given["strides"] or [1] * x.ndim)]


def _pad(step: Step, x: np.ndarray, value: np.ndarray) -> np.ndarray:
    padded, padding = np.full(step.shape, value), step.params["padding_config"]
    places = zip(padding, step.shape, strict=True)
    padded[*(slice(before, size - after, between + 1) for (before, after, between), size in places)] = x
    return padded


def _gather(step: Step, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Indexing along one axis."""
    _, _, (axis,), *_ = step.params["dimension_numbers"]
    return x.take(indices[..., 0], axis, mode="clip")


def _product(step: Step, *operands: np.ndarray) -> np.ndarray:
    """As a stack of matrix products."""
    matrices = []
    for side, (x, inner, stack) in enumerate(zip(operands, *step.params["dimension_numbers"], strict=True)):
        outer = [axis for axis in range(x.ndim) if axis not in (*inner, *stack)]
        groups = [stack, inner, outer] if side else [stack, outer, inner]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        matrices.append(x.transpose([axis for group in groups for axis in group]).reshape(sizes))
    return np.matmul(*matrices, dtype=step.dtype).reshape(step.shape)


def _convolve(step: Step, x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """In two dimensions, with neither dilation nor groups."""
    image_axes, kernel_axes, result_axes = step.params["dimension_numbers"]
    (down, across), kernel = step.params["window_strides"], kernel.transpose(kernel_axes)
    x = np.pad(x.transpose(image_axes), [(0, 0), (0, 0), *step.params["padding"]])
    windows = sliding_window_view(x, kernel.shape[2:], (2, 3))[:, :, ::down, ::across]
    convolved = np.tensordot(windows, kernel, ((4, 5, 1), (2, 3, 1)))
    return np.moveaxis(convolved, 3, 1).transpose(np.argsort(result_axes))


RULES: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(np, name)) for name in ("add", "exp", "sqrt", "square", "tanh")},
    **dict.fromkeys(("convert_element_type", "copy", "stop_gradient"), lambda step, x: x),
    "sub": _plain(np.subtract),
    "mul": _plain(np.multiply),
    "div": _plain(np.divide),
    "neg": _plain(np.negative),
    "max": _plain(np.maximum),
    "min": _plain(np.minimum),
    "lt": _plain(np.less),
    "and": _plain(np.bitwise_and),
    "shift_left": _plain(np.left_shift),
    "shift_right_logical": _plain(np.right_shift),
    "rsqrt": lambda step, x: 1 / np.sqrt(x),
    "integer_pow": _power,
    "select_n": lambda step, which, no, yes: np.where(which, yes, no),
    "reduce_max": _reduction(np.maximum),
    "reduce_sum": _reduction(np.add),
    "constant": lambda step: np.array(step.params["values"], step.dtype).reshape(step.shape),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda step, x: x.reshape(step.shape),
    "transpose": lambda step, x: x.transpose(step.params["permutation"]),
    "slice": _slice,
    "split": lambda step, x: np.split(
        x, np.cumsum(step.params["sizes"][:-1], dtype=int), step.params["axis"]
    ),
    "concatenate": lambda step, *parts: np.concatenate(parts, step.params["dimension"]),
    "stack": lambda step, *parts: np.stack(parts, step.params["axis"]),
    "pad": _pad,
    "gather": _gather,
    "dot_general": _product,
    "conv_general_dilated": _convolve,
}
