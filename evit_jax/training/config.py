"""A run's settings, and how they are read from a recipe, a line of hardware and `--set` options."""

import difflib
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, get_type_hints

from evit_base.errors import EvitError
from evit_jax import shipped_folder
from evit_jax.models.compact import CompactConfig
from evit_jax.models.encoder import EncoderConfig, config_class
from evit_jax.objectives.arcface import ArcFaceConfig
from evit_jax.objectives.augment import AUGMENTATIONS, AugmentConfig
from evit_jax.objectives.distil import DistilConfig
from evit_jax.objectives.moco import MocoConfig
from evit_jax.objectives.objective import OBJECTIVES, ObjectiveConfig
from evit_jax.plugins import load_plugins
from evit_jax.settings import Section, Typed, checked_value, setting
from evit_jax.training.optimiser import OptimiserConfig
from input_pipeline.records import INPUT_MEMORY

Fields = dict[str, Any]

MAX_CONFIG_BYTES = 1 << 20
# What a resumed run may change. A teacher may move, since the digest of its vectors is compared.
FREE_FIELDS = (
    *("steps", "log_every", "peak_tflops", "checkpoint_every", "keep_checkpoints"),
    *("accumulate", "remat", "input_memory", "feed", "epochs", "distil.teacher"),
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
    """One run's settings.

    `plugin` is the section of an objective that is not built in. `corrected` names the fields whose values
    come from a recipe's `[corrected]` table, or that a plug-in takes from its base's section. A run that
    began without those values goes on without them.
    """

    objective: str = setting("arcface", "`moco`, `arcface`, `distil`, or the kind of a plug-in.")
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
        INPUT_MEMORY,
        "What a process may spend on rows: held for a CPU, or read ahead.",
        unit="MiB",
        late=True,
    )
    feed: Literal["auto", "devices", "stream"] = setting(
        "auto", "Where the training rows are kept. `auto` puts them on the devices if they fit.", late=True
    )
    epochs: float = setting(0.0, "If set, passes over the training photos, in place of `steps`.", late=True)
    distil: DistilConfig = field(default_factory=DistilConfig)
    corrected: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plugin is None and self.objective not in OBJECTIVES.built_in:
            base = _built_in_base(self.objective)
            given = vars(getattr(self, base)) if base else {}
            inherited = {name: given[name] for name in _inherited_fields(self.objective)}
            object.__setattr__(self, "plugin", OBJECTIVES[self.objective](**inherited))
        if self.plugin is not None and self.plugin.kind != self.objective:
            raise EvitError(
                f"plugin is a {self.plugin.kind} and objective is {self.objective}: change either"
            )

    @property
    def objective_config(self) -> ObjectiveConfig:
        """The section of the chosen objective."""
        return self.plugin or getattr(self, self.objective)

    @property
    def closing_step(self) -> int:
        """The steps that are taken before the encoder's closing phase, if it has one."""
        return round(self.steps * (1 - self.model.closing[0]))

    @property
    def supervised(self) -> bool:
        """Whether the run learns from labels."""
        return self.objective_config.supervised and self.model.learns

    @property
    def uncorrected(self) -> "Config":
        """What the same recipe and options gave before its corrections."""
        defaults = flat_fields(Config(self.objective))
        return config_from_fields(flat_fields(self) | {name: defaults[name] for name in self.corrected})


def _built_in_base(objective: str) -> str:
    """The built-in objective that this one is or builds on, if any. What its section sets holds for both."""
    bases = (kind for kind in OBJECTIVES.built_in if issubclass(OBJECTIVES[objective], OBJECTIVES[kind]))
    return next(bases, "")


def _inherited_fields(objective: str) -> list[str]:
    """The fields that an objective has from that base, and has not declared again."""
    base = _built_in_base(objective)
    theirs = fields(OBJECTIVES[base]) if base else ()
    return [each.name for each in fields(OBJECTIVES[objective]) if each in theirs]


def flat_fields(section: Any, prefix: str = "", *, late_defaults: bool = True) -> Fields:
    """Every field of a config under the dotted name that `--set` takes, as plain JSON values.

    Without `late_defaults`, a field marked `late` is left out while it has its default.
    """
    flat: Fields = {f"{prefix}kind": section.kind} if isinstance(section, EncoderConfig) else {}
    if isinstance(section, AugmentConfig) and (late_defaults or section.kind != AugmentConfig.kind):
        flat[f"{prefix}kind"] = section.kind
    for each in fields(section):
        value = getattr(section, each.name)
        if isinstance(value, Section):
            flat |= flat_fields(value, f"{value.section}.", late_defaults=late_defaults)
        elif each.name not in ("plugin", "corrected") and (
            late_defaults or not each.metadata.get("late") or value != each.default
        ):
            flat[prefix + each.name] = list(value) if isinstance(value, tuple) else value
    return flat


def read_config(source: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Reads the shipped config or TOML file `source`, and applies `overrides` such as `moco.momentum=0.9`.

    Either name may end in a line of hardware, as `vit-arcface-8gpu` does. A file's `base` names the config
    that it starts from: a shipped one, or a path relative to the file.
    """
    return config_from_fields(overlay(config_fields(source), parse_overrides(overrides)))


def config_fields(source: str | Path) -> Fields:
    """What a config and its bases set, by dotted name, and not yet checked."""
    flat = _composed(str(source), Path(), ())
    return {name: flat[name] for name in flat if not name.startswith("hardware.")}


def parse_overrides(overrides: Iterable[str]) -> Fields:
    """The same for `--set` options."""
    flat = {}
    for text in overrides:
        name, equals, value = text.partition("=")
        if not equals:
            raise EvitError(f"--set {text} has no value: write FIELD=VALUE, as in --set steps=100")
        flat[name.strip()] = Typed(value.strip().strip("\"'"))
    return flat


def config_from_fields(flat: Fields) -> Config:
    """The inverse of `flat_fields`. A field that is left out takes its default."""
    load_plugins()
    encoder = config_class(str(flat.get("model.kind", Config().model.kind)))
    augmentation = AUGMENTATIONS[str(flat.get("augment.kind", AugmentConfig.kind))]
    default = Config(str(flat.get("objective", Config.objective)), model=encoder(), augment=augmentation())
    known, base = flat_fields(default), _built_in_base(default.objective)
    for name in flat:
        if name.removeprefix("corrected.") not in known:
            raise EvitError(_unknown_field(name, list(known)))
    corrections = {
        name: value
        for name, value in _table(flat, "corrected").items()
        if name.startswith(f"{base}.") and name not in flat
    }
    flat = flat | corrections
    # A default that a plug-in declares again wins over a recipe, but not over `--set`.
    inherited = {
        f"{default.objective}.{name}": value
        for name, value in _table(flat, base).items()
        if name in _inherited_fields(default.objective) or isinstance(value, Typed)
    }
    config = _build(default, inherited | flat)
    built = flat_fields(config)
    taken = [name for name in inherited if name not in flat and built.get(name) != known.get(name)]
    return replace(config, corrected=(*corrections, *taken))


def overlay(under: Fields, over: Fields) -> Fields:
    """`over` wins, also over what `under` sets for some hardware.

    If it names another kind of model, or leaves a plug-in, the old fields of that one go.
    """
    kind, objective = under.get("model.kind", Config().model.kind), under.get("objective")
    gone = {*over}
    if over.get("model.kind", kind) != kind:
        gone.add("model")
    if over.get("objective", objective) != objective and str(objective) not in OBJECTIVES.built_in:
        gone.add(str(objective))
    if over.get("augment.kind", augmentation := under.get("augment.kind")) != augmentation:
        gone |= {name for name in under if name.startswith("augment.")} - set(flat_fields(Config()))
    if "steps" in over:
        gone.add("epochs")
    targets = {name: re.sub(r"^hardware\.\w+\.", "", name) for name in under}
    kept = [name for name, target in targets.items() if not {target, target.partition(".")[0]} & gone]
    return {name: under[name] for name in kept} | over


def shipped_recipes() -> dict[str, Path]:
    """The recipes that come with the package, by name."""
    paths = sorted(shipped_folder("configs").glob("*.toml"))
    return {path.stem: path for path in paths if path.stem != "hardware"}


def shipped_configs() -> list[str]:
    """Each recipe's name, alone and with each line of hardware."""
    endings = ["", *(f"-{hardware}" for hardware in _hardware_table())]
    return [recipe + ending for recipe in shipped_recipes() for ending in endings]


def read_toml(path: Path) -> Fields:
    """A small TOML file, or a message that says what is wrong with it."""
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise EvitError(f"{path} is over 1 MiB, too large for a config: give a TOML file or a shipped name")
    try:
        flatten(table := tomllib.loads(content.decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise EvitError(f"{path} is not UTF-8 text: save the config as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise EvitError(f"{path} is not valid TOML: {error}{_quoted_line(content, error)}") from None
    return table


def flatten(table: Fields, prefix: str = "") -> Fields:
    """Nested tables as one, with dotted names."""
    flat: Fields = {}
    for name, value in table.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _hardware_table() -> dict[str, Fields]:
    return read_toml(shipped_folder("configs") / "hardware.toml")


def _table(flat: Fields, title: str) -> Fields:
    return {name.removeprefix(f"{title}."): flat[name] for name in flat if name.startswith(f"{title}.")}


def _composed(name: str, folder: Path, children: tuple[Path, ...]) -> Fields:
    path, hardware = _locate(name, folder)
    if path.resolve() in children:
        raise EvitError(f"{path} is its own base: remove a base line to break the circle")
    flat = flatten(read_toml(path))
    if "stages" in flat:
        raise EvitError(f"{path} is an experiment: give it to evit experiment or evit launch")
    if not flat:
        raise EvitError(f'{path} sets nothing: start it with a line such as base = "compact-arcface"')
    lines = ["any", *_hardware_table()]
    for entry in flat:
        if entry.partition(".")[0] == "hardware" and not re.match(rf"hardware\.({'|'.join(lines)})\.", entry):
            raise EvitError(
                f"{path} sets {entry}: under [hardware], start a field with one of {', '.join(lines)}, as in "
                f"gpu.steps = 5000. To choose the hardware, end the name with it, as in {path.stem}-gpu"
            )
    if "base" in flat:
        base = checked_value("base", flat.pop("base"), str)
        flat = overlay(_composed(base, path.parent, (*children, path.resolve())), flat)
    return _on_hardware(flat, hardware) if hardware else flat


def _on_hardware(recipe: Fields, hardware: str) -> Fields:
    """The same images in that hardware's batches, unless the recipe's own `[hardware]` table says more."""
    plain = {name: recipe[name] for name in recipe if not name.startswith("hardware.")}
    config, line = config_from_fields(plain), _hardware_table()[hardware]
    scaled = {
        "steps": -(-config.steps * config.batch_size // line["batch_size"]),
        "optimiser.reference_batch": config.optimiser.reference_batch or config.batch_size,
    }
    if hasattr(config.objective_config, "queue_size"):
        section = config.objective
        if "queue_size" in _inherited_fields(section) and f"{section}.queue_size" not in plain:
            section = _built_in_base(section)
        scaled[f"{section}.queue_size"] = max(config.objective_config.queue_size, 4 * line["batch_size"])
    return plain | line | scaled | _table(recipe, "hardware.any") | _table(recipe, f"hardware.{hardware}")


def _locate(name: str, folder: Path) -> tuple[Path, str]:
    """The file, and the line of hardware that the name ends in, if any. Shipped names come first."""
    recipes, table = shipped_recipes(), _hardware_table()
    stem, _, ending = name.rpartition("-")
    readings = [(name, ""), (stem, ending)] if ending in table else [(name, "")]
    for recipe, hardware in readings:
        if recipe in recipes:
            return recipes[recipe], hardware
    for recipe, hardware in readings:
        for path in (folder / recipe, folder / f"{recipe}.toml"):
            if path.exists() and not path.is_dir():
                return path, hardware
    experiments = [path.stem for path in shipped_folder("configs").glob("experiments/*.toml")]
    if name in experiments:
        raise EvitError(f"{name} is an experiment: give it to evit experiment or evit launch")
    nearest = difflib.get_close_matches(name.removesuffix(".toml"), shipped_configs() + experiments, 1, 0.8)
    choices = f"give a TOML file or one of {', '.join(recipes)}, alone or with -{', -'.join(table)}"
    raise EvitError(f"there is no config {name}: {f'did you mean {nearest[0]}?' if nearest else choices}")


def _quoted_line(content: bytes, error: Exception) -> str:
    """The line that `error` names, with escapes for what an editor hides, such as a no-break space."""
    if not (place := re.search(r"\(at line (\d+),", str(error))):
        return ""
    line = content.decode("utf-8-sig").split("\n")[int(place[1]) - 1].removesuffix("\r")
    return f"; that line reads {line[:80]!r}"


def _unknown_field(name: str, known: list[str]) -> str:
    inside = [each for each in known if each.startswith(f"{name}.")]
    if inside:
        return f"{name} is a section of the config, not a field: set one of {', '.join(inside)}"
    leaf = name.rpartition(".")[2]

    def likeness(each: str) -> float:
        pairs = (name, each), (leaf, each.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return f"unknown config field {name!r}: the nearest is {max(known, key=likeness)}"


def _build(default: Any, flat: Fields) -> Any:
    annotations, values = get_type_hints(type(default)), {}
    for each in fields(default):
        name, value = f"{default.section}.{each.name}".lstrip("."), getattr(default, each.name)
        if isinstance(value, Section):
            values[each.name] = _build(value, flat)
        elif name in flat:
            values[each.name] = checked_value(name, flat[name], annotations[each.name])
    built = replace(default, **values)
    # A plug-in's own __post_init__ may not have checked the ranges.
    Section.__post_init__(built)
    return built
