"""An encoder as an ONNX file, translated from its traced program and tried before it is handed over."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper

from evit_jax import __version__
from evit_jax.errors import EvitError
from evit_jax.evaluation.onnx_graph import Graph, carrier
from evit_jax.evaluation.onnx_rules import translate
from evit_jax.models.model import Model, made_up_images

VERSION = 1
OUTPUT = "embeddings"
# Protocol buffers end at 2 GiB, and the graph needs a little of that.
MAX_WEIGHT_BYTES = 2_000_000_000
# Made-up images are harder on float32 than photos are, and a wrong translation is off by far more.
_TRIAL_TOLERANCE = 1e-3


def to_onnx(
    function: Callable[..., jax.Array], inputs: Mapping[str, jax.ShapeDtypeStruct]
) -> onnx.ModelProto:
    """Translates a `jax.vmap` over the first axis of `inputs`, whose size is symbolic."""
    program = jax.make_jaxpr(function)(*inputs.values())
    graph = Graph(next(iter(inputs)))
    carried = [graph.cast(name, carrier(each.dtype)) for name, each in inputs.items()]
    (result,), (made,) = translate(graph, program, carried), program.out_avals
    described = [_describe(name, each) for name, each in inputs.items()]
    return graph.finish(graph.cast(result, made.dtype), described, _describe(OUTPUT, made))


def _describe(name: str, array: Any) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in array.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def onnx_bytes(
    model: Model, embed: Callable[..., jax.Array], inputs: Mapping[str, jax.ShapeDtypeStruct], producer: str
) -> bytes:
    """The file for `model`, whose function is `embed`. It names `producer` near its start."""
    if sum(array.nbytes for array in jax.tree.leaves(model.variables)) > MAX_WEIGHT_BYTES:
        raise EvitError("this model is over the limit of 2 GB for an ONNX file: export to a .stablehlo")
    proto = to_onnx(embed, inputs)
    proto.producer_name, proto.producer_version = producer, __version__
    facts = {"version": VERSION, "model": model.fingerprint, **vars(model.tags)}
    helper.set_model_props(proto, {"evit_encoder": json.dumps(facts)})
    content = proto.SerializeToString()
    _try_out(content, embed)
    return content


def _try_out(content: bytes, embed: Callable[..., jax.Array]) -> None:
    """A plug-in's encoder may use the primitives in ways that none of ours does."""
    images = made_up_images(2)
    with jax.default_matmul_precision("highest"):
        wanted = np.asarray(jax.jit(embed)(*images))
    if not np.isfinite(wanted).all():
        raise EvitError("this model gives NaN or infinity: copy or train it again")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        (found,) = session.run(None, images._asdict())
    except Exception as error:
        # The runtime's errors have no base class of their own.
        cause = str(error).partition("\n")[0][:200]
        raise EvitError(f"ONNX Runtime cannot run this encoder ({cause}): export to a .stablehlo") from error
    if not (gap := np.abs(found - wanted).max()) <= _TRIAL_TOLERANCE:
        raise EvitError(f"as ONNX, this encoder's vectors are off by {gap:.1e}: export to a .stablehlo")
