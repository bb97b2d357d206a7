"""Attention, the dense product and the layer norm, each in the form that is fastest on each kind of hardware.

The form is chosen when the program is lowered, so any of them can be traced on any machine.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from evit_base.errors import EvitError
from evit_jax.models.sampling import Dropout

logger = logging.getLogger(__name__)

# What `attention` is: a function of the queries, the keys, the values, the heads and the weights' dropout.
Attend = Callable[[Array, Array, Array, int, Dropout], Array]


def attention_weights(
    query: Float[Array, "batch queries width"], key: Float[Array, "batch tokens width"], heads: int
) -> Float[Array, "batch heads queries tokens"]:
    """How much each query attends to each token, in each head: softmax(q k / sqrt(the head's width))."""
    scores = _scores(_split(query, heads), _split(key, heads))
    return scores / scores.sum(axis=-1, keepdims=True)


def attention(
    query: Float[Array, "batch queries width"],
    key: Float[Array, "batch tokens width"],
    value: Float[Array, "batch tokens width"],
    heads: int,
    drop: Dropout,
) -> Float[Array, "batch queries width"]:
    """Each head's mean of the values under its `attention_weights`."""
    pooled = _pool(_split(query, heads), _split(key, heads), _split(value, heads), drop)
    return pooled.swapaxes(1, 2).reshape(query.shape)


def _split(x: Float[Array, "batch tokens width"], heads: int) -> Float[Array, "batch heads tokens part"]:
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _scores(query: Array, key: Array, product: Callable[..., Array] = jnp.matmul) -> Array:
    """The weights, before they are divided by their sum."""
    logits = product(query * query.shape[-1] ** -0.5, key.mT).astype(jnp.float32)
    return jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))


def _pool(
    query: Array,
    key: Array,
    value: Array,
    drop: Callable[[Array], Array],
    product: Callable[..., Array] = jnp.matmul,
) -> Array:
    # Dividing after the product saves a pass over the tokens x tokens scores, in both directions.
    scores = _scores(query, key, product)
    pooled = product(drop(scores.astype(value.dtype)), value)
    return (pooled / scores.sum(axis=-1, keepdims=True)).astype(value.dtype)


def fast_attention(
    query: Array,
    key: Array,
    value: Array,
    heads: int,
    drop: Dropout,
    *,
    tokens: int,
    cudnn: bool,
    insist: bool,
    by_head: bool,
) -> Array:
    """`attention` in the form that suits the hardware. A lone query needs none but the plain one.

    Args:
        tokens: How many keys count. Any after them are padding, to which nothing attends.
        cudnn: On CUDA, uses cuDNN's kernel if it can do the job.
        insist: Uses that kernel on any hardware, or says why it cannot.
        by_head: On a CPU, takes a lone image one head at a time.
    """

    def unfused(form: Attend) -> Callable[..., Array]:
        return lambda q, k, v: form(q, k[:, :tokens], v[:, :tokens], heads, drop)

    forms: dict[str, Callable[..., Array]] = {}
    if query.shape[1] > 1 and cudnn:
        fused = partial(_fused, heads=heads, tokens=tokens)
        obstacle = cudnn_obstacle(key, heads, tokens, drop.active)
        if insist and obstacle:
            raise EvitError(f"cuDNN's attention {obstacle}: change that, or set model.attention=auto")
        if insist:
            return fused(query, key, value)
        forms = {} if obstacle else {"cuda": fused}
    if query.shape[1] > 1 and by_head and len(query) == 1:
        forms["cpu"] = unfused(_by_head)
    if not forms:
        return unfused(attention)(query, key, value)
    return jax.lax.platform_dependent(query, key, value, default=unfused(attention), **forms)


def _by_head(query: Array, key: Array, value: Array, heads: int, drop: Dropout) -> Array:
    """One head of one image fits a core's cache, and separate heads run side by side."""
    product = jnp.matmul if drop.seeds is None else _product

    def pool(head: int, query: Array, key: Array, value: Array) -> Array:
        return _pool(query, key, value, lambda scores: drop(scores[None], head)[0], product)

    parts = (jnp.split(array[0], heads, axis=-1) for array in (query, key, value))
    return jnp.concatenate(list(map(pool, range(heads), *parts)), axis=-1)[None]


def _fused(query: Array, key: Array, value: Array, heads: int, tokens: int) -> Array:
    """JAX refuses to differentiate the kernel at an odd length, so it is padded. `tokens` keys count."""
    even = [jnp.pad(array, ((0, 0), (0, array.shape[1] % 2), (0, 0))) for array in (query, key, value)]
    pooled = jax.nn.dot_product_attention(
        *(array.reshape(*array.shape[:2], heads, -1) for array in even),
        key_value_seq_lengths=jnp.full(len(key), tokens, jnp.int32) if tokens < even[1].shape[1] else None,
        implementation="cudnn",
    )
    return pooled[:, : query.shape[1]].reshape(query.shape)


def cudnn_obstacle(x: Array | jax.ShapeDtypeStruct, heads: int, tokens: int, dropping: bool) -> str | None:
    """Why cuDNN cannot let the first `tokens` of `x` attend to each other, if it cannot."""
    if x.dtype != jnp.bfloat16:
        return f"needs dtype=bfloat16, not {x.dtype}"
    if dropping:
        return "cannot drop attention weights, as model.dropout_layout=baseline asks"
    shape = jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype)
    try:
        _both_kernels(heads, tokens).trace(shape)
    except (RuntimeError, ValueError, NotImplementedError) as error:
        return f"is refused by JAX ({_first_line(error)})"
    return _failure_on_card(shape, heads, tokens)


def _both_kernels(heads: int, tokens: int) -> jax.stages.Wrapped:
    return jax.jit(jax.grad(lambda x: _fused(x, x, x, heads, tokens).sum()))


@cache
def _failure_on_card(shape: jax.ShapeDtypeStruct, heads: int, tokens: int) -> str | None:
    """Compiles for this host's card, if it has one: JAX does not check the card's generation."""
    try:
        card = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cuda")[0])
    except RuntimeError:
        return None
    try:
        _both_kernels(heads, tokens).lower(shape.update(sharding=card)).compile()
    except (RuntimeError, ValueError) as error:
        failure = f"does not compile for this GPU ({_first_line(error)})"
        logger.info("cuDNN's attention %s", failure)
        return failure
    return None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]


def fast_dot_general(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    """A `dot_general` for `nn.Dense`, whose backward pass is quicker on a CPU.

    `jax.jvp` cannot differentiate it, so it is used only in training, and not under `model.batching=whole`.
    """
    return _product(x, kernel)


@jax.custom_vjp
def _product(x: Float[Array, "*rows inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
    return x @ kernel


def _product_gradients(factors: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    def plain(a: Array, b: Array) -> Array:
        return jnp.einsum("...i,...o->io", a, b)

    def on_cpu(a: Array, b: Array) -> Array:
        """XLA's quick CPU kernels refuse a transposed left factor, so one is really turned: `a`, or else `b`
        and the result, if that moves fewer numbers. Barriers keep the compiler from folding it back in.
        """
        barrier = jax.lax.optimization_barrier
        a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
        if a.size > b.size + a.shape[1] * b.shape[1]:
            return barrier(barrier(b.T) @ a).T
        return barrier(barrier(a.T) @ b)

    x, kernel = factors
    return gradient @ kernel.T, jax.lax.platform_dependent(x, gradient, cpu=on_cpu, default=plain)


_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _product_gradients)


class LayerNorm(nn.Module):
    """A layer norm that works on plain rows: under a batch axis of 1, a CPU sums ten times as slowly."""

    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        width = x.shape[-1]
        scale = self.param("scale", nn.initializers.ones, (width,))
        bias = self.param("bias", nn.initializers.zeros, (width,))
        rows = jax.nn.standardize(x.reshape(-1, width).astype(jnp.float32), epsilon=1e-5)
        return (rows * scale[None] + bias[None]).astype(self.dtype).reshape(x.shape)
