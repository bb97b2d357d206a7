"""Augmentation of the features, on the device: the paper's two, and the base of a plug-in's."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt8

from evit_jax.plugins import Kinds
from evit_jax.settings import Section, setting

AUGMENTATIONS = Kinds("augmentation", "evit_jax.objectives", paper="augment")


@dataclass(frozen=True)
class AugmentConfig(Section):
    """The paper's two augmentations. `augment.kind` names a plug-in that adds its own."""

    section: ClassVar[str] = "augment"
    kind: ClassVar[str] = "paper"
    swap: float = setting(0.0, "The chance that an image has two blocks swapped.", most=1)
    splice: float = setting(0.0, "The chance that its sequence is cut and spliced.", most=1)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        AUGMENTATIONS.add(cls)

    def alter(
        self, lengths: UInt8[Array, "batch 384 128"], huffman: Array, keys: Array
    ) -> tuple[Array, Array]:
        """A plug-in's augmentation, before the paper's. `keys` holds a random key for each image."""
        return lengths, huffman

    @property
    def reorders(self) -> bool:
        return bool(self.swap or self.splice)

    def reorder(self, lengths: UInt8[Array, "batch blocks 128"], keys: Array) -> Array:
        """Swaps two random blocks, then rotates the sequence at a random block, each with its own chance."""
        blocks = lengths.shape[1]

        def places(key: Array) -> Array:
            chance_key, place_key = jax.random.split(key)
            swap, splice = jax.random.uniform(chance_key, (2,)) < jnp.array([self.swap, self.splice])
            first, second, cut = jax.random.randint(place_key, (3,), 0, blocks)
            order = (jnp.arange(blocks) + splice * cut) % blocks
            swapped = jnp.where(order == first, second, jnp.where(order == second, first, order))
            return jnp.where(swap, swapped, order)

        return jax.vmap(lambda image, key: image[places(key)])(lengths, keys) if self.reorders else lengths


AUGMENTATIONS.add(AugmentConfig)
