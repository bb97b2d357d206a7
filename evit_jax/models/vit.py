"""The paper's encoder: a Vision Transformer over a photo's blocks, whose class token is the Huffman token.

These are its equations 11 to 13. `vit_recipe.py` has the config, and what we add to train them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from evit_jax.models.kernels import Attend, LayerNorm, attention, attention_weights
from evit_jax.models.sampling import LayerDropout, dropouts
from input_pipeline.records import BLOCKS

TOKENS = BLOCKS + 1
XAVIER = nn.initializers.xavier_uniform()
DotGeneral = Callable[..., Array]


class HuffmanToken(nn.Module):
    """Equation 11: FC(activation(LN(FC(counts))))."""

    width: int = 256
    hidden: int = 512
    activation: Callable[[Array], Array] = nn.relu
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, counts: Int[Array, "batch 522"]) -> Float[Array, "batch width"]:
        x = self.first_layer(counts.astype(jnp.float32))
        x = self.activation(LayerNorm(name="norm")(x))
        return _torch_dense(self.hidden, self.width, dtype=self.dtype, name="output")(x)

    @nn.nowrap
    def first_layer(self, counts: Float[Array, "batch counts"]) -> Float[Array, "batch hidden"]:
        """Counts run into the thousands, and an accelerator would round them unless told not to."""
        return _torch_dense(counts.shape[1], self.hidden, precision="highest", name="hidden")(counts)


class Layer(nn.Module):
    """Equations 12 and 13. Only the first `queries` tokens are computed, from all of them."""

    heads: int
    mlp: int
    queries: int
    attend: Attend
    dot_general: DotGeneral
    branch_init: nn.initializers.Initializer

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch tokens width"], drop: LayerDropout
    ) -> Float[Array, "batch queries width"]:
        width, dense = x.shape[2], partial(nn.Dense, dtype=x.dtype, dot_general=self.dot_general)

        # Equation 12: x + MSA(LN(x)).
        y = LayerNorm(dtype=x.dtype, name="attention_norm")(x)
        query, key, value = QueryKeyValue(self.dot_general, name="qkv")(y[:, : self.queries], y)
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "attention", attention_weights(query, key, self.heads))
        y = self.attend(query, key, value, self.heads, drop.attention)
        y = dense(width, kernel_init=self.branch_init, name="projection")(y)
        x = _add(x[:, : self.queries], drop.projection(y))

        # Equation 13: x + MLP(LN(x)).
        y = LayerNorm(dtype=x.dtype, name="mlp_norm")(x)
        y = nn.gelu(dense(self.mlp, kernel_init=XAVIER, name="hidden")(y))
        y = dense(width, kernel_init=self.branch_init, name="output")(drop.hidden(y))
        return _add(x, drop.output(y))


class QueryKeyValue(nn.Module):
    """One matrix, as in the authors' code, used in three parts: cutting up one product would copy it."""

    dot_general: DotGeneral

    @nn.compact
    def __call__(self, asking: Array, asked: Array) -> tuple[Array, Array, Array]:
        kernel = self.param("kernel", XAVIER, (asked.shape[2], 3 * asked.shape[2]))
        to_query, to_key, to_value = jnp.split(kernel.astype(asked.dtype), 3, axis=1)
        dot = partial(self.dot_general, dimension_numbers=(([2], [0]), ([], [])))
        return dot(asking, to_query), dot(asked, to_key), dot(asked, to_value)


class ViT(nn.Module):
    """The defaults are the paper's.

    Attributes:
        huffman_token: Makes token 0. Without it that is a learned constant, as in a plain ViT.
        positions: Without them the order of the blocks does not matter, and their table stays zero.
        dropout: The rate on the first layer's input. `layer_dropout` has the rates inside each layer.
        attend, dot_general: Attention, and the layers' product. `kernels.py` has quicker forms of both.
        branch_init: Starts the last matrix of each residual branch.
        remat: Recomputes each layer in the backward pass, to save memory.
    """

    width: int = 256
    depth: int = 6
    heads: int = 8
    mlp: int = 2048
    huffman_token: HuffmanToken | None = HuffmanToken()
    positions: bool = True
    dropout: float = 0.1
    layer_dropout: LayerDropout[float] = LayerDropout(attention=0.0, projection=0.1, hidden=0.1, output=0.1)
    attend: Attend = attention
    dot_general: DotGeneral = jax.lax.dot_general
    branch_init: nn.initializers.Initializer = XAVIER
    dtype: Any = jnp.float32
    remat: bool = False

    @nn.compact
    def __call__(
        self,
        lengths: Array,
        huffman: Int[Array, "batch 522"],
        keys: Array | None = None,
        places: Int[Array, "batch blocks"] | None = None,
    ) -> Float[Array, "batch width"]:
        """Encodes `lengths`, [batch, blocks, 128].

        `keys`, one for each image, turn dropout on. `places` says where the blocks stand in their images,
        unless they are all 384 in order.
        """
        drop_input, drop_in_layer = dropouts(keys, self.dropout, self.layer_dropout, self.depth)

        # The tokens: the Huffman token, then one for each block, each with its position.
        dense = partial(nn.Dense, dtype=self.dtype, dot_general=self.dot_general)
        blocks = dense(self.width, kernel_init=XAVIER, name="blocks")(lengths)
        if self.huffman_token:
            first = self.huffman_token(huffman)
        else:
            first = jnp.tile(self.param("class_token", nn.initializers.ones, (self.width,)), (len(blocks), 1))
        x = jnp.concatenate([first[:, None].astype(self.dtype), blocks], axis=1)
        start = nn.initializers.normal(1.0) if self.positions else nn.initializers.zeros
        table = self.param("positions", start, (TOKENS, self.width))
        if self.positions:
            shown = table[None] if places is None else table[jnp.pad(places + 1, ((0, 0), (1, 0)))]
            x += shown.astype(self.dtype)
        x = drop_input(x)

        # The result is token 0, so the last layer computes no other, unless someone is looking.
        layer = nn.remat(Layer) if self.remat else Layer
        for index, drop in enumerate(drop_in_layer):
            whole = index < self.depth - 1 or self.is_mutable_collection("intermediates")
            sizes = self.heads, self.mlp, x.shape[1] if whole else 1
            x = layer(*sizes, self.attend, self.dot_general, self.branch_init, name=f"layer_{index}")(x, drop)
        return LayerNorm(name="norm")(x)[:, 0]


def _add(x: Array, branch: Array) -> Array:
    """In float32, or cuBLAS would add in place, to a copy of `x`: the backward pass needs `x` too."""
    return (x.astype(jnp.float32) + branch).astype(x.dtype)


def _torch_dense(inputs: int, outputs: int, **options: Any) -> nn.Dense:
    """A dense layer that starts as PyTorch's does: all uniform within 1 / sqrt(inputs)."""

    def uniform(key: Array, shape: Any, dtype: Any = jnp.float32) -> Array:
        return jax.random.uniform(key, shape, dtype, -(inputs**-0.5), inputs**-0.5)

    return nn.Dense(outputs, kernel_init=uniform, bias_init=uniform, **options)
