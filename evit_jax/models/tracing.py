"""Traces a model, for one image, into a program of JSON values that `models.replay` can run."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from evit_jax.models.model import Model
from evit_jax.models.replay import Step, replay
from evit_jax.models.trees import flattened, nested
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Features

logger = logging.getLogger(__name__)

# The primitives that only call another program, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
# Made-up images are harder on float32 than photos are, and a wrong rule is off by far more.
_TOLERANCE = 1e-4


def made_up_images(count: int) -> Features:
    """Always the same ones."""
    random = np.random.default_rng(0)
    lengths = random.binomial(10, random.uniform(0.05, 0.6, (count, 1, LENGTHS)), (count, BLOCKS, LENGTHS))
    return Features(lengths.astype(np.uint8), random.integers(0, 200, (count, HUFFMAN), np.int32))


def trace(model: Model, dim: int) -> dict[str, Any] | None:
    """The program, if on a trial image it gives what XLA does. It holds no weights.

    Its inputs are `lengths`, `huffman` and the model's `flattened` variables.
    """
    portable = dataclasses.replace(model, config=model.config.portable)
    inputs = flattened(model.variables) | made_up_images(1)._asdict()

    def embed(*values: jax.Array) -> jax.Array:
        named = dict(zip(inputs, values, strict=True))
        lengths, huffman = named.pop("lengths"), named.pop("huffman")
        return portable.embed(nested(named), lengths, huffman, dim)

    with jax.enable_x64(False), jax.default_matmul_precision("highest"):
        traced = jax.jit(embed).trace(*inputs.values())
        wanted = np.asarray(traced.lower().compile()(*inputs.values()))
    try:
        steps: list[Step] = []
        (result,) = _add_steps(steps, traced.jaxpr, list(inputs))
        program = json.loads(json.dumps({"steps": steps, "result": result}, default=_plain))
        gap = np.abs(replay(program, {name: np.asarray(inputs[name]) for name in inputs}) - wanted).max()
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        # Another version of JAX may use a primitive, or a form of one, for which there is no rule.
        logger.debug("NumPy cannot run this model: %r", error)
        return None
    return program if gap <= _TOLERANCE else None


def _add_steps(steps: list[Step], program: Any, inputs: Sequence[str]) -> list[str]:
    """Appends a jaxpr's equations, and returns the names of its outputs."""
    jaxpr = getattr(program, "jaxpr", program)

    def add(primitive: str, operands: list[str], params: Any, results: Sequence[Any]) -> list[str]:
        outputs, first = [f"{len(steps)}.{index}" for index in range(len(results))], results[0].aval
        steps.append(Step(primitive, operands, outputs, dict(params), first.shape, first.dtype.name))
        return outputs

    def constant(atom: Any, value: Any) -> str:
        return add("constant", [], {"values": np.asarray(value)}, [atom])[0]

    def name(atom: Any) -> str:
        return constant(atom, atom.val) if isinstance(atom, Literal) else names[atom]

    names = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, program.consts, strict=True):
        names[variable] = constant(variable, value)
    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive.name, list(map(name, equation.invars))
        if primitive in _CALLS:
            made = _add_steps(steps, equation.params[_CALLS[primitive]], operands)
        else:
            made = add(primitive, operands, equation.params, equation.outvars)
        names.update(zip(equation.outvars, made, strict=True))
    return list(map(name, jaxpr.outvars))


def _plain(value: Any) -> Any:
    """Parameters that are not numbers, such as shardings and precisions, concern only a compiler."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else None
