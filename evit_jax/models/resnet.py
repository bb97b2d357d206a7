"""ResNet-50 over the grid of blocks: the convolutional backbone of the paper's Table 7."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from evit_base.errors import EvitError
from evit_jax.models.encoder import EncoderConfig
from evit_jax.settings import setting
from input_pipeline.records import BLOCKS, LENGTHS

GRID = (16, 24)
Convolve = Callable[..., Array]


@dataclass(frozen=True)
class ResNetConfig(EncoderConfig):
    """A ResNet, for the ablations.

    A block is one pixel of 128 channels in a 16 x 24 picture, so the stem does not shrink it.
    A portrait photo's rows wrap, since features do not record orientation. GroupNorm stands in for
    BatchNorm, whose statistics would tie an image to its batch and let MoCo match on them.
    """

    kind: ClassVar[str] = "resnet"
    uses_positions: ClassVar[bool] = True
    width: int = setting(256, "Of the embedding.", above=0)
    stages: tuple[int, ...] = setting((3, 4, 6, 3), "The number of bottleneck units at each scale.", above=0)
    channels: int = setting(64, "The first stage's inner width, which doubles with each stage.", above=0)
    pixels: bool = setting(False, "The input is cipher pixels, from `evit baseline pixels`.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.stages:
            raise EvitError("model.stages is empty: give 1 or more")

    @property
    def signature(self) -> list[Any]:
        return [None] * 4

    @property
    def units(self) -> list[tuple[int, int]]:
        """The inner width and the stride of each unit."""
        return [
            (self.channels << stage, 2 if stage and not index else 1)
            for stage, count in enumerate(self.stages)
            for index in range(count)
        ]

    def build(self, dtype: Any = jnp.float32, remat: bool = False) -> nn.Module:
        return ResNet(self, dtype, remat)

    def training_flops(self) -> float:
        (rows, columns), outer = GRID, self.channels
        products = BLOCKS * 9 * LENGTHS * outer
        for inner, stride in self.units:
            products += rows * columns * outer * inner
            rows, columns = -(-rows // stride), -(-columns // stride)
            products += rows * columns * inner * (13 * inner + 4 * outer * (outer != 4 * inner))
            outer = 4 * inner
        return 2.0 * (products + outer * self.width)


def convolve_in_training(
    x: Array, kernel: Array, strides: tuple[int, int], padding: str, **options: Any
) -> Array:
    """On a CPU, a sum of matrix products: inside a loop, XLA's own gradient is many times slower there."""

    def by_products(x: Array, kernel: Array) -> Array:
        size = len(kernel)
        edges = jax.lax.padtype_to_pads(x.shape[1:3], (size, size), strides, padding)
        x = jnp.pad(x, ((0, 0), *edges, (0, 0)))
        rows, columns = x.shape[1] - size + 1, x.shape[2] - size + 1
        products = [
            x[:, top : top + rows : strides[0], left : left + columns : strides[1]] @ kernel[top, left]
            for top in range(size)
            for left in range(size)
        ]
        return sum(products[1:], products[0])

    plain = partial(jax.lax.conv_general_dilated, window_strides=strides, padding=padding, **options)
    return jax.lax.platform_dependent(x, kernel, cpu=by_products, default=plain)


def _normed_conv(
    convolve: Convolve, x: Array, channels: int, size: int, stride: int = 1, scale: float = 1.0
) -> Array:
    start = nn.initializers.he_normal()
    conv = partial(nn.Conv, use_bias=False, dtype=x.dtype, kernel_init=start, conv_general_dilated=convolve)
    norm = partial(nn.GroupNorm, epsilon=1e-5, dtype=x.dtype, scale_init=nn.initializers.constant(scale))
    return norm(math.gcd(32, channels))(conv(channels, (size, size), stride)(x))


class Bottleneck(nn.Module):
    inner: int
    stride: int
    convolve: Convolve

    @nn.compact
    def __call__(self, x: Float[Array, "batch rows columns channels"]) -> Array:
        layer = partial(_normed_conv, self.convolve)
        y = nn.relu(layer(x, self.inner, 1))
        y = nn.relu(layer(y, self.inner, 3, self.stride))
        # A branch that starts at zero lets a deep stack train from its first step.
        y = layer(y, 4 * self.inner, 1, scale=0.0)
        return nn.relu(y + (x if x.shape == y.shape else layer(x, 4 * self.inner, 1, self.stride)))


class ResNet(nn.Module):
    """Has no Huffman token and no dropout, so `keys` only tells it that it is training."""

    config: ResNetConfig
    dtype: Any = jnp.float32
    remat: bool = False

    @nn.compact
    def __call__(
        self, lengths: UInt8[Array, "batch 384 128"], huffman: Array, keys: Array | None = None
    ) -> Float[Array, "batch width"]:
        c, convolve = self.config, jax.lax.conv_general_dilated if keys is None else convolve_in_training
        x = lengths.astype(self.dtype).reshape(-1, *GRID, LENGTHS)
        x = nn.relu(_normed_conv(convolve, x / 64 - 2 if c.pixels else x, c.channels, 3))
        unit = nn.remat(Bottleneck) if self.remat else Bottleneck
        for index, (inner, stride) in enumerate(c.units):
            x = unit(inner, stride, convolve, name=f"unit_{index}")(x)
        return nn.Dense(c.width, name="output")(x.astype(jnp.float32).mean(axis=(1, 2)))
