"""Translates a traced encoder into ONNX's standard operators. Any that keeps to `RULES` can be exported.

A rule takes the graph, an equation and the names of its inputs, and returns the names of its outputs.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import Literal
from onnx import helper, numpy_helper

from evit_base.errors import EvitError
from evit_jax import __version__
from evit_jax.models.model import Model, made_up_images

# The first with the bitwise operators. The IR version is that of its release, so older runtimes load it.
OPSET, IR_VERSION = 18, 8
VERSION = 1
OUTPUT = "embeddings"
# Protocol buffers end at 2 GiB, and the graph needs a little of that.
MAX_WEIGHT_BYTES = 2_000_000_000
# Made-up images are harder on float32 than photos are, and a wrong translation is off by far more.
_TRIAL_TOLERANCE = 1e-3

Equation = Any
Rule = Callable[..., str | list[str]]


class NotExportable(EvitError):
    """The encoder does something that has no translation."""

    def __init__(self, what: str) -> None:
        super().__init__(f"this encoder uses {what}, which evit cannot write as ONNX: export to a .stablehlo")


def carrier(dtype: Any) -> np.dtype:
    """The type that holds a JAX value. Runtimes lack most operators for integers other than int64."""
    if dtype in (np.bool_, np.float32):
        return np.dtype(dtype)
    if dtype in (np.int8, np.int16, np.int32, np.uint8, np.uint16, np.uint32):
        return np.dtype(np.int64)
    raise NotExportable(f"{dtype} values")


class Graph:
    """Values are known by name. What is asked for twice is made once.

    Args:
        batched: An input whose first dimension is the batch.
    """

    def __init__(self, batched: str) -> None:
        self._batched = batched
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._names: dict[object, str] = {}

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        key = operator, inputs, repr(attributes)
        if key not in self._names:
            name = self._names[key] = f"{operator}_{len(self._nodes)}"
            self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return self._names[key]

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        array = np.asarray(value, dtype)
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._names:
            name = self._names[key] = f"constant_{len(self._constants)}"
            self._constants.append(numpy_helper.from_array(array, name))
        return self._names[key]

    def cast(self, x: str, dtype: Any) -> str:
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def wrap(self, x: str, dtype: Any) -> str:
        """Overflows as `dtype` would, if it is carried in a wider type."""
        return x if carrier(dtype) == dtype else self.cast(self.cast(x, dtype), carrier(dtype))

    def reshape(self, x: str, shape: Sequence[Any]) -> str:
        return self.node("Reshape", x, self.constant([s if isinstance(s, int) else -1 for s in shape]))

    def transpose(self, x: str, order: Sequence[int]) -> str:
        return x if list(order) == sorted(order) else self.node("Transpose", x, perm=list(map(int, order)))

    def expand(self, x: str, shape: Sequence[Any]) -> str:
        """Broadcasts. A size that is not a number is the batch."""
        if all(isinstance(size, int) for size in shape):
            return self.node("Expand", x, self.constant(shape))
        batch = self.node("Shape", self._batched, end=1)
        sizes = (self.constant([size]) if isinstance(size, int) else batch for size in shape)
        return self.node("Expand", x, self.node("Concat", *sizes, axis=0))

    def finish(
        self, result: str, inputs: Sequence[onnx.ValueInfoProto], output: onnx.ValueInfoProto
    ) -> onnx.ModelProto:
        """The model that gives `result` as `output`, without whatever that does not need."""
        nodes, needed = [helper.make_node("Identity", [result], [output.name], output.name)], {result}
        for node in reversed(self._nodes):
            if node.name in needed:
                nodes.append(node)
                needed.update(node.input)
        constants = [constant for constant in self._constants if constant.name in needed]
        graph = helper.make_graph(nodes[::-1], "encoder", inputs, [output], constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def translate(graph: Graph, program: Any, inputs: Sequence[str]) -> list[str]:
    """Adds a jaxpr, closed or not, to `graph`, and returns its outputs."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    names = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, constants, strict=True):
        names[variable] = graph.constant(value, carrier(variable.aval.dtype))

    def name(atom: Any) -> str:
        dtype = atom.aval.dtype
        return graph.constant(atom.val, carrier(dtype)) if isinstance(atom, Literal) else names[atom]

    for equation in jaxpr.eqns:
        if equation.primitive.name not in RULES:
            raise NotExportable(f"JAX's {equation.primitive.name}")
        made = RULES[equation.primitive.name](graph, equation, *map(name, equation.invars))
        names.update(zip(equation.outvars, [made] if isinstance(made, str) else made, strict=True))
    return list(map(name, jaxpr.outvars))


def _shape(equation: Equation, operand: int = 0) -> tuple[Any, ...]:
    return equation.invars[operand].aval.shape


def _result(equation: Equation) -> Any:
    return equation.outvars[0].aval


def _plain(operator: str) -> Rule:
    return lambda graph, equation, *inputs: graph.node(operator, *inputs)


def _arithmetic(operator: str) -> Rule:
    return lambda graph, equation, *inputs: graph.wrap(graph.node(operator, *inputs), _result(equation).dtype)


def _logical(operator: str) -> Rule:
    def rule(graph: Graph, equation: Equation, *inputs: str) -> str:
        dtype = _result(equation).dtype
        return graph.wrap(graph.node(operator if dtype == np.bool_ else f"Bitwise{operator}", *inputs), dtype)

    return rule


def _shift(direction: str) -> Rule:
    def rule(graph: Graph, equation: Equation, x: str, places: str) -> str:
        if (dtype := _result(equation).dtype).kind != "u":
            raise NotExportable("a shift of signed integers")
        # JAX gives zero for a shift past the end, which ONNX leaves undefined.
        places = graph.node("Min", places, graph.constant(8 * dtype.itemsize))
        unsigned = graph.cast(x, np.uint64), graph.cast(places, np.uint64)
        return graph.cast(graph.cast(graph.node("BitShift", *unsigned, direction=direction), dtype), np.int64)

    return rule


def _reduction(operator: str) -> Rule:
    def rule(graph: Graph, equation: Equation, x: str) -> str:
        axes = graph.constant(equation.params["axes"])
        reduced = graph.node(operator, x, axes, keepdims=0, noop_with_empty_axes=1)
        return graph.wrap(reduced, _result(equation).dtype)

    return rule


def _call(parameter: str) -> Rule:
    return lambda graph, equation, *inputs: translate(graph, equation.params[parameter], inputs)


def _power(graph: Graph, equation: Equation, x: str) -> str:
    exponent, dtype = equation.params.get("y", 2), _result(equation).dtype
    product = x if exponent else graph.expand(graph.constant(1, carrier(dtype)), _shape(equation))
    for _ in range(abs(exponent) - 1):
        product = graph.wrap(graph.node("Mul", product, x), dtype)
    return graph.node("Reciprocal", product) if exponent < 0 else product


def _convert(graph: Graph, equation: Equation, x: str) -> str:
    old, new = equation.invars[0].aval.dtype, _result(equation).dtype
    x = x if carrier(old) == carrier(new) else graph.cast(x, carrier(new))
    return x if np.can_cast(old, new) else graph.wrap(x, new)


def _select(graph: Graph, equation: Equation, which: str, *cases: str) -> str:
    if equation.invars[0].aval.dtype != np.bool_:
        raise NotExportable("a selection by number")
    return graph.node("Where", which, cases[-1], cases[0])


def _reshape(graph: Graph, equation: Equation, x: str) -> str:
    return graph.reshape(graph.transpose(x, equation.params["dimensions"] or ()), _result(equation).shape)


def _broadcast(graph: Graph, equation: Equation, x: str) -> str:
    shape = _result(equation).shape
    kept = dict(zip(equation.params["broadcast_dimensions"], _shape(equation), strict=True))
    aligned = tuple(kept.get(axis, 1) for axis in range(len(shape)))
    x = graph.reshape(x, aligned)
    return x if aligned == shape else graph.expand(x, shape)


def _iota(graph: Graph, equation: Equation) -> str:
    result, axis = _result(equation), equation.params["dimension"]
    counting = np.arange(result.shape[axis]).reshape(-1, *[1] * (result.ndim - axis - 1))
    return graph.expand(graph.constant(counting, carrier(result.dtype)), result.shape)


def _cut(graph: Graph, x: str, cuts: Sequence[tuple[int, int, int, int]]) -> str:
    """Each cut is a start, an end, an axis and a step."""
    return graph.node("Slice", x, *map(graph.constant, zip(*cuts, strict=True))) if cuts else x


def _slice(graph: Graph, equation: Equation, x: str) -> str:
    given, shape = equation.params, _shape(equation)
    steps = given["strides"] or [1] * len(shape)
    cuts = zip(given["start_indices"], given["limit_indices"], range(len(shape)), steps, strict=True)
    return _cut(graph, x, [cut for cut in cuts if _result(equation).shape[cut[2]] != shape[cut[2]]])


def _split(graph: Graph, equation: Equation, x: str) -> list[str]:
    bounds = itertools.pairwise([0, *itertools.accumulate(equation.params["sizes"])])
    return [_cut(graph, x, [(start, end, equation.params["axis"], 1)]) for start, end in bounds]


def _stack(graph: Graph, equation: Equation, *parts: str) -> str:
    axis = equation.params["axis"]
    return graph.node(
        "Concat", *(graph.node("Unsqueeze", x, graph.constant([axis])) for x in parts), axis=axis
    )


def _pad(graph: Graph, equation: Equation, x: str, value: str) -> str:
    before, after, between = zip(*equation.params["padding_config"], strict=True)
    if any(between):
        raise NotExportable("padding between elements")
    return graph.node("Pad", x, graph.constant(before + after), value)


def _gather(graph: Graph, equation: Equation, x: str, indices: str) -> str:
    """Indexing along one axis, which is all that ONNX's Gather does."""
    numbers, shape, result = equation.params["dimension_numbers"], _shape(equation), _result(equation)
    axis = numbers.start_index_map[0]
    if (
        not numbers.start_index_map == numbers.collapsed_slice_dims == (axis,)
        or numbers.operand_batching_dims
        or equation.params["slice_sizes"] != (*shape[:axis], 1, *shape[axis + 1 :])
        or equation.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    ):
        raise NotExportable("a general form of JAX's gather")
    indices = graph.reshape(indices, _shape(equation, 1)[:-1])
    indices = graph.node("Clip", indices, graph.constant(0), graph.constant(shape[axis] - 1))
    sliced = numbers.offset_dims
    places = [*sliced[:axis], *(d for d in range(result.ndim) if d not in sliced), *sliced[axis:]]
    return graph.transpose(graph.node("Gather", x, indices, axis=axis), np.argsort(places).tolist())


def _product(graph: Graph, equation: Equation, *operands: str) -> str:
    """As a stack of matrix products, which runtimes do faster than Einsum."""
    contracted, stacked = equation.params["dimension_numbers"]
    result, matrices = _result(equation), []
    for side, x in enumerate(operands):
        aval, inner, stack = equation.invars[side].aval, contracted[side], stacked[side]
        outer = [axis for axis in range(aval.ndim) if axis not in (*inner, *stack)]
        groups = [[axis] for axis in stack] + ([inner, outer] if side else [outer, inner])
        x = x if carrier(aval.dtype) == carrier(result.dtype) else graph.cast(x, carrier(result.dtype))
        x = graph.transpose(x, [axis for group in groups for axis in group])
        matrices.append(graph.reshape(x, [math.prod(aval.shape[axis] for axis in group) for group in groups]))
    return graph.wrap(graph.reshape(graph.node("MatMul", *matrices), result.shape), result.dtype)


def _convolve(graph: Graph, equation: Equation, x: str, kernel: str) -> str:
    given = equation.params
    if set(given["lhs_dilation"]) != {1} or given["batch_group_count"] != 1:
        raise NotExportable("a transposed or batch-grouped convolution")
    image_axes, kernel_axes, result_axes = given["dimension_numbers"]
    convolved = graph.node(
        "Conv",
        graph.transpose(x, image_axes),
        graph.transpose(kernel, kernel_axes),
        strides=given["window_strides"],
        dilations=given["rhs_dilation"],
        group=given["feature_group_count"],
        pads=[int(pad) for side in zip(*given["padding"], strict=True) for pad in side],
    )
    return graph.transpose(convolved, np.argsort(result_axes).tolist())


RULES: dict[str, Rule] = {
    **{name: _arithmetic(name.title()) for name in ("abs", "add", "div", "mul", "neg", "sub")},
    **{name: _plain(name.title()) for name in ("erf", "exp", "log", "max", "min", "pow", "sqrt", "tanh")},
    **{name: _logical(name.title()) for name in ("and", "not", "or", "xor")},
    **{f"reduce_{name}": _reduction(f"Reduce{name.title()}") for name in ("max", "min", "sum")},
    **dict.fromkeys(("copy", "stop_gradient"), lambda graph, equation, x: x),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), _call("call_jaxpr")),
    **dict.fromkeys(("jit", "remat2"), _call("jaxpr")),
    **dict.fromkeys(("integer_pow", "square"), _power),
    "logistic": _plain("Sigmoid"),
    "rsqrt": lambda graph, equation, x: graph.node("Reciprocal", graph.node("Sqrt", x)),
    "eq": _plain("Equal"),
    "ne": lambda graph, equation, x, y: graph.node("Not", graph.node("Equal", x, y)),
    "lt": _plain("Less"),
    "le": _plain("LessOrEqual"),
    "gt": _plain("Greater"),
    "ge": _plain("GreaterOrEqual"),
    "shift_left": _shift("LEFT"),
    "shift_right_logical": _shift("RIGHT"),
    "convert_element_type": _convert,
    "select_n": _select,
    "reshape": _reshape,
    "squeeze": lambda graph, equation, x: graph.reshape(x, _result(equation).shape),
    "transpose": lambda graph, equation, x: graph.transpose(x, equation.params["permutation"]),
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "slice": _slice,
    "split": _split,
    "concatenate": lambda graph, equation, *xs: graph.node("Concat", *xs, axis=equation.params["dimension"]),
    "stack": _stack,
    "pad": _pad,
    "gather": _gather,
    "dot_general": _product,
    "conv_general_dilated": _convolve,
}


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
    import onnxruntime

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
