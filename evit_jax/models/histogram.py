"""The training-free descriptor: how many blocks have each length at each coefficient."""

from dataclasses import dataclass
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from evit_jax.models.encoder import EncoderConfig, Variables
from evit_jax.models.fitting import empty_whitening, fit_whitening, whiten
from evit_jax.settings import setting
from input_pipeline.records import BLOCKS, LENGTHS, Features

BINS = 10


def root_histogram(lengths: UInt8[Array, "batch blocks 128"]) -> Float[Array, "batch 1280"]:
    """Square roots of the share of blocks at each length, for each column. Longer codes count as 9."""
    # Three 10-bit counters share one word, so four sums over the blocks do the work of ten.
    clipped = jnp.minimum(lengths, BINS - 1).astype(jnp.uint32)
    counts = []
    for first in range(0, BINS, 3):
        slot = clipped - first
        packed = jnp.where(slot < 3, jnp.uint32(1) << (10 * slot), 0).sum(axis=1)
        counts += [(packed >> shift) & 1023 for shift in (0, 10, 20)]
    shares = jnp.stack(counts[:BINS], axis=1).astype(jnp.float32) / lengths.shape[1]
    return jnp.sqrt(shares).reshape(len(lengths), BINS * LENGTHS)


def root_histograms(lengths: np.ndarray, chunk: int = 256) -> np.ndarray:
    """`root_histogram` of any number of images, a chunk at a time."""
    compiled = jax.jit(root_histogram)
    return np.concatenate(
        [compiled(lengths[start : start + chunk]) for start in range(0, len(lengths), chunk)]
    )


@dataclass(frozen=True)
class HistogramConfig(EncoderConfig):
    """The training-free descriptor."""

    kind: ClassVar[str] = "histogram"
    learns: ClassVar[bool] = False
    width: int = setting(128, "Principal components kept.", above=0, most=BINS * LENGTHS)
    power: float = setting(0.35, "Each is divided by its variance to this power.", free=True)

    @property
    def signature(self) -> list[Any]:
        return [None] * 4

    def build(self, dtype: Any = jnp.float32, remat: bool = False) -> nn.Module:
        return HistogramEncoder(self)

    def fit_statistics(
        self, sample: Features, photos: np.ndarray | None = None, classes: np.ndarray | None = None
    ) -> Variables:
        return {"histogram": fit_whitening(root_histograms(sample.lengths), self.width, self.power)}

    def training_flops(self) -> float:
        return BINS * LENGTHS * (BLOCKS + 2 * self.width)


class HistogramEncoder(nn.Module):
    """Has statistics and no parameters."""

    config: HistogramConfig

    @nn.compact
    def __call__(self, lengths: Array, huffman: Array, keys: Array | None = None) -> Array:
        whitening = self.variable(
            "statistics", "histogram", empty_whitening, BINS * LENGTHS, self.config.width
        )
        return whiten(whitening.value, root_histogram(lengths))
