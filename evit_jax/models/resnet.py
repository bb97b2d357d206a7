"""ResNet-50 over the grid of blocks: the convolutional backbone of the paper's Table 7."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from evit_base.errors import EvitError
from evit_jax.models.encoder import EncoderConfig
from evit_jax.settings import setting
from input_pipeline.records import BLOCKS, LENGTHS

GRID = (16, 24)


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


def _normed_conv(x: Array, channels: int, size: int, stride: int = 1, scale: float = 1.0) -> Array:
    conv = partial(nn.Conv, use_bias=False, dtype=x.dtype, kernel_init=nn.initializers.he_normal())
    norm = partial(nn.GroupNorm, epsilon=1e-5, dtype=x.dtype, scale_init=nn.initializers.constant(scale))
    return norm(math.gcd(32, channels))(conv(channels, (size, size), stride)(x))


class Bottleneck(nn.Module):
    inner: int
    stride: int

    @nn.compact
    def __call__(self, x: Float[Array, "batch rows columns channels"]) -> Array:
        y = nn.relu(_normed_conv(x, self.inner, 1))
        y = nn.relu(_normed_conv(y, self.inner, 3, self.stride))
        # A branch that starts at zero lets a deep stack train from its first step.
        y = _normed_conv(y, 4 * self.inner, 1, scale=0.0)
        return nn.relu(y + (x if x.shape == y.shape else _normed_conv(x, 4 * self.inner, 1, self.stride)))


class ResNet(nn.Module):
    """Has no Huffman token and no dropout, so it uses neither `huffman` nor `keys`."""

    config: ResNetConfig
    dtype: Any = jnp.float32
    remat: bool = False

    @nn.compact
    def __call__(
        self, lengths: UInt8[Array, "batch 384 128"], huffman: Array, keys: Array | None = None
    ) -> Float[Array, "batch width"]:
        c = self.config
        x = lengths.astype(self.dtype).reshape(-1, *GRID, LENGTHS)
        x = nn.relu(_normed_conv(x / 64 - 2 if c.pixels else x, c.channels, 3))
        unit = nn.remat(Bottleneck) if self.remat else Bottleneck
        for index, (inner, stride) in enumerate(c.units):
            x = unit(inner, stride, name=f"unit_{index}")(x)
        return nn.Dense(c.width, name="output")(x.astype(jnp.float32).mean(axis=(1, 2)))
