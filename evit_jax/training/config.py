"""One experiment's settings."""

from dataclasses import dataclass, field
from typing import Literal

from evit_jax.models.compact import CompactConfig
from evit_jax.models.encoder import EncoderConfig
from evit_jax.training.settings import ArcFaceConfig, AugmentConfig, MocoConfig, OptimiserConfig


@dataclass(frozen=True)
class ValidationConfig:
    """The share of training photos, or of whole classes, held out when the data has no validation rows."""

    fraction: float = 0.1
    by: Literal["images", "classes"] = "images"


@dataclass(frozen=True)
class Config:
    """`batch_size` is global. A step is taken in `accumulate` parts, with the same result."""

    objective: Literal["moco", "arcface"] = "arcface"
    steps: int = 1000
    batch_size: int = 128
    seed: int = 0
    parallel: Literal["shard_map", "pmap"] = "shard_map"
    dtype: Literal["float32", "bfloat16"] = "float32"
    accumulate: int = 1
    remat: bool = False
    log_every: int = 50
    checkpoint_every: int = 1000
    model: EncoderConfig = field(default_factory=CompactConfig)
    optimiser: OptimiserConfig = field(default_factory=OptimiserConfig)
    moco: MocoConfig = field(default_factory=MocoConfig)
    arcface: ArcFaceConfig = field(default_factory=ArcFaceConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
