"""The compact encoder: a Huffman token that attends to an unordered set of blocks."""

from dataclasses import dataclass
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from evit_jax.models.encoder import EncoderConfig, Variables
from evit_jax.models.whitening import empty_whitening, fit_whitening, whiten
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Features

HUFFMAN_COMPONENTS = 96


@dataclass(frozen=True)
class CompactConfig(EncoderConfig):
    kind: ClassVar[str] = "compact"
    width: int = 256
    depth: int = 2
    heads: int = 4
    mlp: int = 512
    blocks: int = 64
    huffman_token: bool = True
    huffman_noise: float = 1.0
    matryoshka: tuple[int, ...] = (64, 128)

    @property
    def dims(self) -> tuple[int, ...]:
        return (*sorted({dim for dim in self.matryoshka if dim < self.width}), self.width)

    def build(self, dtype: Any = jnp.float32, remat: bool = False) -> nn.Module:
        return CompactEncoder(self, dtype)

    def fit_statistics(self, sample: Features) -> Variables:
        return {
            "lengths": fit_whitening(sample.lengths[:, ::16].reshape(-1, LENGTHS), LENGTHS),
            "huffman": fit_whitening(np.sqrt(sample.huffman), HUFFMAN_COMPONENTS),
        }

    def training_flops(self) -> float:
        return 2.0 * self.blocks * self.width * (LENGTHS + self.width)


def _root(x: Array) -> Array:
    return jnp.sqrt(x + 1e-4)


class CompactEncoder(nn.Module):
    config: CompactConfig
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, lengths: UInt8[Array, "batch 384 128"], huffman: Array, keys: Array | None = None
    ) -> Float[Array, "batch width"]:
        c = self.config
        white = self.variable("statistics", "lengths", empty_whitening, LENGTHS, LENGTHS).value
        counts = self.variable("statistics", "huffman", empty_whitening, HUFFMAN, HUFFMAN_COMPONENTS).value
        h = whiten(counts, jnp.sqrt(huffman.astype(jnp.float32)))
        if keys is not None:
            stride = BLOCKS // c.blocks
            picks = jax.vmap(lambda k: jax.random.randint(k, (c.blocks,), 0, stride))(keys)
            lengths = jnp.take_along_axis(
                lengths, (picks + stride * jnp.arange(c.blocks)[None])[..., None], 1
            )
            h += c.huffman_noise * jax.vmap(
                lambda k: jax.random.normal(jax.random.fold_in(k, 1), h.shape[1:])
            )(keys)
        x = whiten(white, lengths.reshape(-1, LENGTHS).astype(jnp.float32))
        for _ in range(2):
            x = nn.relu(nn.Dense(c.width, dtype=self.dtype)(x))
        x = x.reshape(len(lengths), -1, c.width)
        token = nn.LayerNorm()(_root(x.mean(1)))
        if c.huffman_token:
            token += 0.3 * nn.Dense(c.width)(nn.relu(nn.LayerNorm()(nn.Dense(c.width)(h))))
        for _ in range(c.depth):
            query = nn.DenseGeneral((c.heads, c.width))(nn.LayerNorm()(token))
            weights = nn.softmax(jnp.einsum("bhw,bnw->bhn", query, x) / c.width**0.5)
            pooled = jnp.einsum("bhn,bnw->bhw", weights, x).reshape(len(x), -1)
            token += nn.Dense(c.width)(nn.LayerNorm()(_root(pooled)))
            token += nn.Dense(c.width)(nn.relu(nn.Dense(c.mlp)(nn.LayerNorm()(token))))
        return nn.LayerNorm()(token).astype(jnp.float32)
