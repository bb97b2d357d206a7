"""One experiment's settings."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

from evit_jax.models.compact import CompactConfig
from evit_jax.models.encoder import EncoderConfig
from evit_jax.training.settings import ArcFaceConfig, AugmentConfig, MocoConfig, OptimiserConfig

# What a resumed run may change.
FREE_FIELDS = ("steps", "log_every", "peak_tflops", "checkpoint_every", "keep_checkpoints")


@dataclass(frozen=True)
class ValidationConfig:
    """How the best model is chosen.

    Attributes:
        fraction: The share of the training photos, or of their classes, that is held out when the data
            has no validation rows. Zero turns validation off, with such rows or without.
        evaluations: How many times a run is scored, at most.
        metric: The score that chooses the best model.
    """

    fraction: float = 0.1
    by: Literal["images", "classes"] = "images"
    evaluations: int = 10
    metric: Literal["map_at_100_hits", "map_at_100"] = "map_at_100_hits"


@dataclass(frozen=True)
class Config:
    """One experiment.

    Attributes:
        batch_size: Examples in one step, over all devices of all hosts.
        accumulate: A step is taken in this many parts, in less memory and with the same result.
        remat: Recomputes activations in the backward pass instead of keeping them.
        peak_tflops: One device's peak, for the log's share of it. Zero looks it up, or measures it.
    """

    objective: Literal["moco", "arcface"] = "arcface"
    steps: int = 1000
    batch_size: int = 128
    seed: int = 0
    parallel: Literal["shard_map", "pmap"] = "shard_map"
    dtype: Literal["float32", "bfloat16"] = "float32"
    accumulate: int = 1
    remat: bool = False
    log_every: int = 50
    peak_tflops: float = 0.0
    checkpoint_every: int = 1000
    keep_checkpoints: int = 2
    model: EncoderConfig = field(default_factory=CompactConfig)
    optimiser: OptimiserConfig = field(default_factory=OptimiserConfig)
    moco: MocoConfig = field(default_factory=MocoConfig)
    arcface: ArcFaceConfig = field(default_factory=ArcFaceConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)


def flat_fields(section: Any, prefix: str = "") -> dict[str, Any]:
    """Every field of a config under the dotted name that `--set` takes, as plain JSON values."""
    flat: dict[str, Any] = {f"{prefix}kind": section.kind} if isinstance(section, EncoderConfig) else {}
    for name in (each.name for each in fields(section)):
        value = getattr(section, name)
        if is_dataclass(value):
            flat |= flat_fields(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = list(value) if isinstance(value, tuple) else value
    return flat
