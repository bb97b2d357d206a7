"""Keeps the import paths of earlier releases working."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and the module or modules that now hold its names. One that still exists gives up
# only some, and says `__getattr__ = forward(__name__)`.
MOVED: dict[str, str | tuple[str, ...]] = {
    "evit_jax.baseline.runs": "evit_jax.experiments.runs",
    "evit_jax.cipher.formats": "evit_jax.jpeg.formats",
    "evit_jax.cipher.pool": "evit_base.workers",
    "evit_jax.cipher.rendition": "evit_jax.jpeg.rendition",
    "evit_jax.cipher.staging": "evit_base.staging",
    "evit_jax.client.demo": "evit_jax.demo.run",
    "evit_jax.client.demo_photos": "evit_jax.demo.photos",
    "evit_jax.client.demo_picture": "evit_jax.demo.picture",
    "evit_jax.evaluation.outputs": ("evit_base.guard", "evit_jax.models.saved"),
    "evit_jax.models.attention": "evit_jax.models.vit.attention",
    "evit_jax.models.dropout": "evit_jax.models.vit.dropout",
    "evit_jax.models.kinds": "evit_jax.models.encoder",
    "evit_jax.models.metric": "evit_jax.models.compact.metric",
    "evit_jax.models.summary": "evit_jax.models.compact.summary",
    "evit_jax.models.vote": "evit_jax.models.compact.vote",
    "evit_jax.search.ids": "evit_base.text",
    "evit_jax.search.routes": "evit_jax.search.file_routes",
    "evit_jax.training.augment": "evit_jax.objectives.augment",
    "evit_jax.training.checkpoints": "evit_jax.training.record.checkpoints",
    "evit_jax.training.config_reader": "evit_jax.training.config.reader",
    "evit_jax.training.config_values": "evit_jax.training.config.values",
    "evit_jax.training.events": "evit_jax.training.record.events",
    "evit_jax.training.examples": "evit_jax.training.data.examples",
    "evit_jax.training.feed": "evit_jax.training.data.feed",
    "evit_jax.training.histogram": "evit_jax.training.fitting",
    "evit_jax.training.holdout": "evit_jax.training.data.holdout",
    "evit_jax.training.identity": "evit_jax.training.record.identity",
    "evit_jax.training.launch": "evit_jax.experiments.launch",
    "evit_jax.training.launch_job": "evit_jax.experiments.job",
    "evit_jax.training.logbook": "evit_jax.training.record.logbook",
    "evit_jax.training.losses": ("evit_jax.objectives.moco", "evit_jax.objectives.arcface"),
    "evit_jax.training.monitor": "evit_jax.training.record.monitor",
    "evit_jax.training.optimiser": "evit_jax.objectives.optimiser",
    "evit_jax.training.settings": (
        "evit_jax.objectives.optimiser",
        "evit_jax.objectives.moco",
        "evit_jax.objectives.arcface",
        "evit_jax.objectives.augment",
    ),
    "evit_jax.training.speed": "evit_jax.training.record.speed",
    "evit_jax.training.state": ("evit_jax.objectives.step", "evit_jax.objectives.moco"),
    "evit_jax.training.steps": (
        "evit_jax.training.parallel",
        "evit_jax.objectives.moco",
        "evit_jax.objectives.arcface",
        "evit_jax.objectives.step",
    ),
    "evit_jax.training.summaries": ("evit_jax.training.data.summaries", "evit_jax.models.compact"),
    "evit_jax.training.tracing": ("evit_jax.training.record.tracing", "evit_jax.models.compilation"),
    "evit_jax.training.workdir": "evit_jax.training.record.workdir",
    "input_pipeline.atomic": "evit_base.atomic",
    "input_pipeline.errors": "evit_base.errors",
    "input_pipeline.locations": ("evit_base.locations", "evit_base.atomic"),
}


def forward(module: str) -> Callable[[str], Any]:
    """A `__getattr__` that finds the old names of `module` where they now are."""

    def find(name: str) -> Any:
        homes = MOVED[module]
        modules = [*map(importlib.import_module, [homes] if isinstance(homes, str) else homes)]
        if name == "__all__" and not sys.modules[module].__spec__.origin:  # type: ignore[union-attr]
            return [each for home in modules for each in vars(home) if not each.startswith("_")]
        for home in modules:
            if name in vars(home) and not name.startswith("__"):
                return vars(home)[name]
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class _Importer:
    """Stands last on `sys.meta_path`, so it is asked only for modules that have no file."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if isinstance(home := MOVED[module.__name__], str):
            sys.modules[module.__name__] = importlib.import_module(home)
        else:
            vars(module)["__getattr__"] = forward(module.__name__)


sys.meta_path.append(_Importer())
