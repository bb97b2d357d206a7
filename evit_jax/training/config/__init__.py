"""One experiment's settings."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal

from evit_jax.errors import EvitError
from evit_jax.models.compact import CompactConfig
from evit_jax.models.encoder import EncoderConfig
from evit_jax.objectives.arcface import ArcFaceConfig
from evit_jax.objectives.augment import AugmentConfig
from evit_jax.objectives.moco import MocoConfig
from evit_jax.objectives.objective import OBJECTIVES, ObjectiveConfig
from evit_jax.objectives.optimiser import OptimiserConfig
from evit_jax.settings import Section, setting
from input_pipeline.records import INPUT_MEMORY

# What a resumed run may change.
FREE_FIELDS = (
    *("steps", "log_every", "peak_tflops", "checkpoint_every", "keep_checkpoints"),
    *("accumulate", "remat", "input_memory"),
)


@dataclass(frozen=True)
class ValidationConfig(Section):
    """How the best model is chosen."""

    section: ClassVar[str] = "validation"
    fraction: float = setting(
        0.1, "Held out if the data has no validation rows. 0 turns validation off.", below=1
    )
    by: Literal["images", "classes"] = setting("images", "What that is a fraction of.")
    evaluations: int = setting(10, "How many times a run is scored, at most.", above=0)
    metric: Literal["map_at_100_hits", "map_at_100"] = setting("map_at_100_hits", "Chooses the best model.")


@dataclass(frozen=True)
class Config(Section):
    """One experiment. `plugin` is the section of an objective that is not built in."""

    objective: str = setting("arcface", "`moco`, `arcface`, or the kind of a plug-in.")
    steps: int = setting(1000, "The warm-up, the decay and the validations are spread over them.", above=0)
    batch_size: int = setting(
        128, "Over all devices: a multiple of their number times `accumulate`.", above=0
    )
    seed: int = setting(0, "Fixes the weights, the batches, the augmentation and the validation cut.")
    parallel: Literal["shard_map", "pmap"] = setting("shard_map", "Two wrappers around one step.")
    dtype: Literal["float32", "bfloat16"] = setting("float32", "Of activations. Weights stay in float32.")
    accumulate: int = setting(1, "Takes a step in parts, in less memory and with the same result.", above=0)
    remat: bool = setting(False, "Recomputes activations in the backward pass instead of keeping them.")
    log_every: int = setting(50, "Steps between lines of the log.", above=0)
    peak_tflops: float = setting(0.0, "One device's peak, for the log. 0 looks it up, or measures it.")
    checkpoint_every: int = setting(1000, "Steps between saves.", above=0)
    keep_checkpoints: int = setting(2, "How many of the newest stay.", above=0)
    model: EncoderConfig = field(default_factory=CompactConfig)
    optimiser: OptimiserConfig = field(default_factory=OptimiserConfig)
    moco: MocoConfig = field(default_factory=MocoConfig)
    arcface: ArcFaceConfig = field(default_factory=ArcFaceConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    plugin: ObjectiveConfig | None = None
    input_memory: int = setting(
        INPUT_MEMORY, "What a process may spend on batches read ahead.", unit="MiB", late=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plugin is None and self.objective not in OBJECTIVES.built_in:
            object.__setattr__(self, "plugin", OBJECTIVES[self.objective]())
        if self.plugin is not None and self.plugin.kind != self.objective:
            raise EvitError(
                f"plugin is a {self.plugin.kind} and objective is {self.objective}: change either"
            )

    @property
    def goal(self) -> ObjectiveConfig:
        """The section of the chosen objective."""
        return self.plugin or getattr(self, self.objective)

    @property
    def closing_step(self) -> int:
        """The steps that are taken before the encoder's closing phase, if it has one."""
        return round(self.steps * (1 - self.model.closing[0]))

    @property
    def supervised(self) -> bool:
        """Whether the run learns from labels."""
        return self.goal.supervised and self.model.learns


def flat_fields(section: Any, prefix: str = "", *, late_defaults: bool = True) -> dict[str, Any]:
    """Every field of a config under the dotted name that `--set` takes, as plain JSON values.

    Without `late_defaults`, a field marked `late` is left out while it has its default.
    """
    flat: dict[str, Any] = {f"{prefix}kind": section.kind} if isinstance(section, EncoderConfig) else {}
    for each in fields(section):
        value = getattr(section, each.name)
        if isinstance(value, Section):
            flat |= flat_fields(value, f"{value.section}.", late_defaults=late_defaults)
        elif each.name != "plugin" and (
            late_defaults or not each.metadata.get("late") or value != each.default
        ):
            flat[prefix + each.name] = list(value) if isinstance(value, tuple) else value
    return flat
