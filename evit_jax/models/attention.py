"""Multi-head softmax attention, in the form that is fastest on each kind of hardware."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from evit_jax.models.dropout import dropout


def attend(
    query: Float[Array, "batch queries width"],
    key: Float[Array, "batch tokens width"],
    value: Float[Array, "batch tokens width"],
    heads: int,
    rate: float = 0.0,
    seeds: Array | None = None,
    *,
    may_fuse: bool = False,
) -> Float[Array, "batch queries width"]:
    """Given `seeds`, drops a share `rate` of the weights, which cuDNN's fused kernel cannot do."""
    split = [array.reshape(*array.shape[:2], heads, -1) for array in (query, key, value)]
    if may_fuse and (seeds is None or not rate) and _cudnn_fits(split[0]):
        # cuDNN takes an odd number of tokens as long as there is neither mask nor bias.
        pooled = jax.nn.dot_product_attention(split[0], split[1], split[2], implementation="cudnn")
    else:
        pooled = _pool(*(array.swapaxes(1, 2) for array in split), rate=rate, seeds=seeds).swapaxes(1, 2)
    return pooled.reshape(query.shape)


def attend_by_head(
    query: Float[Array, "1 queries width"],
    key: Float[Array, "1 tokens width"],
    value: Float[Array, "1 tokens width"],
    heads: int,
) -> Float[Array, "1 queries width"]:
    """`attend` for one image on a CPU: a head's weights fit a core's cache, and heads run side by side."""
    split = (jnp.split(array[0], heads, axis=-1) for array in (query, key, value))
    return jnp.concatenate(list(map(_pool, *split)), axis=-1)[None]


def _pool(query: Array, key: Array, value: Array, *, rate: float = 0.0, seeds: Array | None = None) -> Array:
    logits = ((query * query.shape[-1] ** -0.5) @ key.mT).astype(jnp.float32)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    # Dividing after the product saves a pass over the tokens x tokens weights, in both directions.
    pooled = dropout(weights.astype(value.dtype), rate, seeds) @ value
    return (pooled / weights.sum(axis=-1, keepdims=True)).astype(value.dtype)


def _cudnn_fits(query: Array) -> bool:
    _, queries, _, size = query.shape
    if query.dtype != jnp.bfloat16 or queries == 1 or size % 8 or size > 128:
        return False
    device = jax.local_devices()[0]
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
