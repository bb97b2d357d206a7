"""An encoder of one layer, for tests that are about the loop. Its step compiles in a third of the time."""

from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn

from evit_jax.models.encoder import EncoderConfig


@dataclass(frozen=True)
class LinearConfig(EncoderConfig):
    kind: ClassVar[str] = "linear"
    width: int = 8

    def build(self, dtype=None, remat=False):
        return Linear(self.width)


class Linear(nn.Module):
    width: int

    @nn.compact
    def __call__(self, lengths, huffman, keys=None):
        return nn.Dense(self.width, kernel_init=nn.initializers.normal(0.1))(lengths[:, 0] - 4.0)
