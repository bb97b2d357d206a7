"""The paper's encoder: a Vision Transformer over blocks, whose class token is the Huffman token."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from evit_jax.errors import EvitError
from evit_jax.models.attention import attend
from evit_jax.models.dropout import dropout, site_seeds
from evit_jax.models.encoder import EncoderConfig
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS

TOKENS = BLOCKS + 1
LayerNorm = partial(nn.LayerNorm, epsilon=1e-5)
Dense = partial(nn.Dense, kernel_init=nn.initializers.xavier_uniform())


class LayerDropout(NamedTuple):
    """The rate at each place in a layer."""

    attention: float
    projection: float
    hidden: float
    output: float


@dataclass(frozen=True)
class ViTConfig(EncoderConfig):
    """The defaults are the paper's.

    Attributes:
        huffman_token: Without it, token 0 is a learned constant, as in a plain ViT.
        huffman_width: The hidden width of the Huffman token's MLP.
        dropout_layout: `vit` drops after the positions and after every dense layer but qkv. `baseline`
            drops attention weights too, twice after the projection, and not after the MLP.
        attention: `auto` is cuDNN's fused kernel where it applies: on a GPU of the Ampere generation or
            later, in bfloat16, without attention dropout. `xla` never uses it.
        pixels: The input is cipher pixels, from `evit baseline pixels`, in place of code lengths.
    """

    kind: ClassVar[str] = "vit"
    uses_positions: ClassVar[bool] = True
    width: int = 256
    depth: int = 6
    heads: int = 8
    mlp: int = 2048
    huffman_token: bool = True
    huffman_width: int = 512
    huffman_activation: Literal["relu", "gelu"] = "relu"
    dropout: float = 0.1
    dropout_layout: Literal["vit", "baseline"] = "vit"
    attention: Literal["auto", "xla"] = "auto"
    pixels: bool = False

    def __post_init__(self) -> None:
        for name in ("width", "depth", "heads", "mlp", "huffman_width"):
            if getattr(self, name) < 1:
                raise EvitError(f"model.{name} must be 1 or more, not {getattr(self, name)}")
        if self.width % self.heads:
            raise EvitError(f"{self.heads} heads do not divide a width of {self.width}: change either")
        if not 0 <= self.dropout < 1:
            raise EvitError(f"model.dropout must be at least 0 and below 1, not {self.dropout}")

    @property
    def layer_dropout(self) -> LayerDropout:
        rate = self.dropout
        if self.dropout_layout == "vit":
            return LayerDropout(0.0, rate, rate, rate)
        # Two masks in a row are one mask that keeps what both keep.
        return LayerDropout(rate, 1 - (1 - rate) ** 2, rate, 0.0)

    def build(self, dtype: Any = jnp.float32, remat: bool = False) -> nn.Module:
        return ViT(self, dtype, remat)

    def training_flops(self) -> float:
        """Counts what is computed, so the last layer has one query."""
        queries = (self.depth - 1) * TOKENS + 1
        per_query = 2 * self.width * (self.width + self.mlp + TOKENS)
        keys_and_values = self.depth * TOKENS * 2 * self.width**2
        return 2.0 * (BLOCKS * LENGTHS * self.width + queries * per_query + keys_and_values)


class HuffmanToken(nn.Module):
    """Equation 11, on raw counts. Always in float32: bfloat16 would round the counts."""

    config: ViTConfig

    @nn.compact
    def __call__(self, huffman: Array) -> Float[Array, "batch width"]:
        c = self.config
        activation = nn.relu if c.huffman_activation == "relu" else nn.gelu
        hidden = _torch_dense(HUFFMAN, c.huffman_width, "hidden")(huffman.astype(jnp.float32))
        return _torch_dense(c.huffman_width, c.width, "output")(activation(LayerNorm(name="norm")(hidden)))


def _torch_dense(inputs: int, outputs: int, name: str) -> nn.Dense:
    """A dense layer that starts as PyTorch's does: all uniform within 1 / sqrt(inputs)."""

    def uniform(key: Array, shape: Any, dtype: Any = jnp.float32) -> Array:
        return jax.random.uniform(key, shape, dtype, -(inputs**-0.5), inputs**-0.5)

    return nn.Dense(outputs, kernel_init=uniform, bias_init=uniform, name=name)


class Layer(nn.Module):
    """Equations 12 and 13, for the first `queries` tokens."""

    config: ViTConfig
    dtype: Any
    queries: int

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"], seeds: Array | None) -> Array:
        c, rates = self.config, self.config.layer_dropout
        dense, norm = partial(Dense, dtype=self.dtype), partial(LayerNorm, dtype=self.dtype)
        seed = dict.fromkeys(rates._fields) if seeds is None else dict(zip(rates._fields, seeds, strict=True))
        qkv = dense(3 * c.width, use_bias=False, name="qkv")(norm(name="attention_norm")(x))
        query, key, value = jnp.split(qkv, 3, axis=-1)
        x, query = x[:, : self.queries], query[:, : self.queries]
        y = attend(
            query, key, value, c.heads, rates.attention, seed["attention"], may_fuse=c.attention == "auto"
        )
        x += dropout(dense(c.width, name="projection")(y), rates.projection, seed["projection"])
        y = nn.gelu(dense(c.mlp, name="hidden")(norm(name="mlp_norm")(x)), approximate=True)
        y = dense(c.width, name="output")(dropout(y, rates.hidden, seed["hidden"]))
        return x + dropout(y, rates.output, seed["output"])


class ViT(nn.Module):
    """The output is token 0, so the last layer computes no other."""

    config: ViTConfig
    dtype: Any = jnp.float32
    remat: bool = False

    def __call__(
        self, lengths: UInt8[Array, "batch 384 128"], huffman: Array, keys: Array | None = None
    ) -> Float[Array, "batch width"]:
        if keys is not None or self.is_initializing():
            return self.encode(lengths, huffman, keys)
        encode = partial(self.clone().apply, self.variables, method="encode")

        def in_turn(*batch: Array) -> Array:
            """One image's activations stay in a CPU's cache; a batch's do not."""
            return jax.lax.map(lambda image: encode(image[0][None], image[1][None])[0], batch)

        return jax.lax.platform_dependent(lengths, huffman, cpu=in_turn, default=encode)

    @nn.compact
    def encode(self, lengths: Array, huffman: Array, keys: Array | None = None) -> Array:
        c = self.config
        seeds = [None] * (c.depth + 1) if keys is None else site_seeds(keys, (c.depth + 1, 4))
        blocks = lengths.astype(self.dtype)
        blocks = Dense(c.width, dtype=self.dtype, name="blocks")(blocks / 64 - 2 if c.pixels else blocks)
        if c.huffman_token:
            token = HuffmanToken(c, name="huffman_token")(huffman)
        else:
            token = jnp.broadcast_to(
                self.param("class_token", nn.initializers.ones, (c.width,)), blocks[:, 0].shape
            )
        positions = self.param("positions", nn.initializers.normal(1.0), (TOKENS, c.width))
        x = jnp.concatenate([token[:, None].astype(self.dtype), blocks], axis=1)
        first = seeds[-1]
        x = dropout(x + positions[None].astype(self.dtype), c.dropout, None if first is None else first[0])
        layer = nn.remat(Layer) if self.remat else Layer
        for index in range(c.depth):
            queries = TOKENS if index < c.depth - 1 else 1
            x = layer(c, self.dtype, queries, name=f"layer_{index}")(x, seeds[index])
        return LayerNorm(name="norm")(x[:, 0].astype(jnp.float32))
