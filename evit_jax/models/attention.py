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
    if query.shape[0] == 1 and query.shape[1] > 1 and jax.default_backend() == "cpu":
        # One head of one image fits a core's cache, and separate heads run side by side.
        parts = zip(*(jnp.split(array[0], heads, axis=-1) for array in (query, key, value)), strict=True)
        pools = [_pool(*part, rate=rate, seeds=seeds, head=head) for head, part in enumerate(parts)]
        return jnp.concatenate(pools, axis=-1)[None]
    split = [array.reshape(*array.shape[:2], heads, -1) for array in (query, key, value)]
    if may_fuse and (seeds is None or not rate) and _cudnn_fits(split[0]):
        # cuDNN takes an odd number of tokens as long as there is neither mask nor bias.
        pooled = jax.nn.dot_product_attention(split[0], split[1], split[2], implementation="cudnn")
    else:
        pooled = _pool(*(array.swapaxes(1, 2) for array in split), rate=rate, seeds=seeds).swapaxes(1, 2)
    return pooled.reshape(query.shape)


def _pool(
    query: Array, key: Array, value: Array, *, rate: float, seeds: Array | None, head: int = 0
) -> Array:
    logits = ((query * query.shape[-1] ** -0.5) @ key.mT).astype(jnp.float32)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    # Dividing after the product saves a pass over the tokens x tokens weights, in both directions.
    batched = weights.astype(value.dtype)[None] if weights.ndim == 2 else weights.astype(value.dtype)
    pooled = dropout(batched, rate, seeds, head).reshape(weights.shape) @ value
    return (pooled / weights.sum(axis=-1, keepdims=True)).astype(value.dtype)


def _cudnn_fits(query: Array) -> bool:
    _, queries, _, size = query.shape
    if query.dtype != jnp.bfloat16 or queries == 1 or size % 8 or size > 128:
        return False
    device = jax.local_devices()[0]
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
