"""What an encoder draws at random in training: noise, blocks and dropout, each from an example's own key."""

import math
from typing import Generic, NamedTuple, TypeVar

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int16, UInt8, UInt32

from input_pipeline.records import BLOCKS

T = TypeVar("T")


def noise(keys: Array, use: int, size: int) -> Float[Array, "batch size"]:
    """Standard normal noise. Each `use` gets other numbers."""
    return jax.vmap(lambda key: jax.random.normal(jax.random.fold_in(key, use), (size,)))(keys)


def spread_places(keys: Array, count: int) -> Int[Array, "batch count"]:
    """One random place from each of `count` equal stretches of the blocks."""
    edges = np.arange(count + 1) * BLOCKS // count
    return jax.vmap(lambda key: jax.random.randint(key, (count,), edges[:-1], edges[1:]))(keys)


def ranked_blocks(lengths: UInt8[Array, "batch 384 128"]) -> Int16[Array, "batch 384"]:
    """The places of each image's blocks, from its flattest to its busiest."""
    sums = jnp.sum(lengths, axis=2, dtype=jnp.int32)
    # With its place in the low digits, a block is sorted as one number.
    return (jnp.sort(sums * BLOCKS + jnp.arange(BLOCKS)[None], stable=False) % BLOCKS).astype(jnp.int16)


def varied_places(ranks: Int[Array, "batch 384"], keys: Array, count: int) -> Int[Array, "batch count"]:
    """The places of `count` random blocks, spread over `ranked_blocks`.

    Such a sample stands for the whole image better than one that is drawn blindly.
    """
    own_keys = jax.vmap(lambda key: jax.random.fold_in(key, 2))(keys)
    return jnp.take_along_axis(ranks, spread_places(own_keys, count), axis=1).astype(jnp.int32)


def blocks_at(
    lengths: UInt8[Array, "batch 384 128"], places: Int[Array, "batch count"]
) -> UInt8[Array, "batch count 128"]:
    """Each image's blocks at its own places."""
    return jax.vmap(lambda image, own: image[own])(lengths, places)


@flax.struct.dataclass
class Dropout:
    """Zeroes a share `rate` of the elements and scales up the rest. Without `seeds` it does nothing.

    JAX's own generator costs more than the matrix products that surround it. So the mask is a hash of the
    example's seed and the element's place, which the compiler fuses into whatever reads it.
    """

    rate: float = flax.struct.field(pytree_node=False, default=0.0)
    seeds: UInt32[Array, " batch"] | None = None

    @property
    def active(self) -> bool:
        return self.seeds is not None and self.rate > 0

    def __call__(self, x: Float[Array, "batch *rest"], part: int = 0) -> Float[Array, "batch *rest"]:
        """If `x` is one of several equal parts of each example, `part` gives it the mask of its place."""
        if self.seeds is None or not self.rate:
            return x
        size = math.prod(x.shape[1:])
        places = (part * size + jnp.arange(size, dtype=jnp.uint32)).reshape(1, *x.shape[1:])
        bits = places * jnp.uint32(0x9E3779B1) + self.seeds.reshape(-1, *[1] * (x.ndim - 1))
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x7FEB352D)
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B)
        return jnp.where(bits >= jnp.uint32(self.rate * 2**32), x * (1 / (1 - self.rate)), 0)


class LayerDropout(NamedTuple, Generic[T]):
    """A rate, or a `Dropout`, for each place in a Transformer layer."""

    attention: T
    projection: T
    hidden: T
    output: T


def dropouts(
    keys: Array | None, input_rate: float, rates: LayerDropout[float], depth: int
) -> tuple[Dropout, list[LayerDropout[Dropout]]]:
    """Independent dropout for a Transformer's input and for each of its layers. Without keys it is off."""
    if keys is None:
        return Dropout(), [LayerDropout(*[Dropout()] * len(rates))] * depth
    seeds = jax.vmap(lambda key: jax.random.bits(key, (depth + 1, len(rates)), jnp.uint32), out_axes=-1)(keys)
    return Dropout(input_rate, seeds[-1, 0]), [LayerDropout(*map(Dropout, rates, own)) for own in seeds[:-1]]
