"""The paper's augmentations of a length sequence, run on the device."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt8

from evit_jax.training.settings import AugmentConfig


def augment(
    config: AugmentConfig, lengths: UInt8[Array, "batch blocks 128"], keys: Array
) -> UInt8[Array, "batch blocks 128"]:
    """Swaps two random blocks, then rotates the sequence at a random block, each with its own chance."""
    if not (config.swap or config.splice):
        return lengths
    blocks = lengths.shape[1]

    def reorder(key: Array) -> Array:
        chance_key, place_key = jax.random.split(key)
        swap, splice = jax.random.uniform(chance_key, (2,)) < jnp.array([config.swap, config.splice])
        first, second, cut = jax.random.randint(place_key, (3,), 0, blocks)
        order = (jnp.arange(blocks) + splice * cut) % blocks
        swapped = jnp.where(order == first, second, jnp.where(order == second, first, order))
        return jnp.where(swap, swapped, order)

    return jax.vmap(lambda image, key: image[reorder(key)])(lengths, keys)
