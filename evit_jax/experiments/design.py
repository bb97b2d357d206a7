"""An experiment's file: stages, datasets, seeds and a grid. docs/experiments.md describes it."""

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evit_jax.errors import EvitError
from evit_jax.shipped import shipped_folder
from evit_jax.training.config import flatten, read_toml, shipped_configs


@dataclass(frozen=True)
class Stage:
    """Trains `config`, or the one for each dataset, then embeds and scores the test photos.

    Attributes:
        init: An earlier stage, whose model this one starts from.
        table: The title of the table that it goes in.
        data: Reads the features given as `DATASET-data` in place of the dataset's own.
    """

    name: str
    config: str | dict[str, str]
    init: str = ""
    set: dict[str, Any] = field(default_factory=dict)
    grid: dict[str, list[Any]] = field(default_factory=dict)
    table: str = ""
    data: str = ""

    def config_for(self, dataset: str) -> str:
        if isinstance(self.config, str):
            return self.config
        if dataset not in self.config:
            raise EvitError(f"the stage {self.name} has no config for the dataset {dataset}: add one")
        return self.config[dataset]


@dataclass(frozen=True)
class Experiment:
    """Every stage, on every dataset, at every point of the grid, with every seed."""

    stages: Sequence[Stage]
    title: str = "Experiment"
    datasets: Sequence[str] = ()
    seeds: Sequence[int] = ()
    set: dict[str, Any] = field(default_factory=dict)
    grid: dict[str, list[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = [stage.name for stage in self.stages]
        if not names:
            raise EvitError("the experiment has no stage: add [[stages]], with a name and a config")
        for number, stage in enumerate(self.stages):
            if stage.name in names[:number]:
                raise EvitError(f"two stages are named {stage.name!r}: give each a name of its own")
            if stage.init and stage.init not in names[:number]:
                raise EvitError(f"the stage {stage.name} starts from {stage.init!r}: name an earlier stage")
        for grid in (self.grid, *(stage.grid for stage in self.stages)):
            if empty := [name for name, values in grid.items() if not values]:
                raise EvitError(f"the grid has no value for {empty[0]}: list some, or leave it out")

    @property
    def inline(self) -> str:
        """Text that `read_experiment` takes in place of a file's name."""
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))


# What each key must hold, and the words for it.
_KINDS: dict[str, tuple[Any, Any, str]] = {
    **dict.fromkeys(("title", "name", "init", "table", "data"), (str, str, "text in quotes")),
    **dict.fromkeys(("set", "grid"), (dict, str, "a table of config fields")),
    "config": (str | dict, str, "a config's name, or a table of them by dataset"),
    "datasets": (list, str, 'a list such as ["a", "b"]'),
    "seeds": (list, int, "a list such as [0, 1, 2]"),
    "stages": (list, dict, "written as [[stages]]"),
}


def shipped_experiments() -> dict[str, Path]:
    """The experiments that come with the package, by name."""
    return {path.stem: path for path in sorted(shipped_folder("configs").glob("experiments/*.toml"))}


def is_experiment(source: str) -> bool:
    """Whether `source` names an experiment rather than a config."""
    if source in shipped_experiments() or source in shipped_configs():
        return source in shipped_experiments()
    return (path := _file(source)) is not None and "stages" in read_toml(path)


def read_experiment(source: str | Path) -> Experiment:
    """Reads a shipped experiment, a TOML file, or the text of `Experiment.inline`."""
    path = shipped_experiments().get(str(source)) or _file(str(source))
    try:
        table = read_toml(path) if path else json.loads(str(source))
    except json.JSONDecodeError:
        shipped = ", ".join(shipped_experiments())
        raise EvitError(f"there is no experiment {source}: give a TOML file or one of {shipped}") from None
    fields = _checked(Experiment, table, str(path or "the experiment"))
    stages = [_checked(Stage, stage, f"stage {number}") for number, stage in enumerate(fields["stages"], 1)]
    for stage in stages if path else ():
        stage["config"] = _beside(path.parent, stage["config"])  # type: ignore[union-attr]
    fields["stages"] = [Stage(**stage) for stage in stages]
    return Experiment(**fields)


def datasets_from(options: Sequence[str]) -> dict[str, str]:
    """Reads `[NAME=]FEATURES` options. Features without a name are called `test`."""
    pairs = list(map(_named, options))
    if len(dict(pairs)) < len(pairs):
        raise EvitError("two datasets have one name: write --data a=FEATURES --data b=FEATURES")
    return dict(pairs)


def _named(option: str) -> tuple[str, str]:
    """A path such as `lr=0.1/features.npz` is taken whole, if that is the only way in which it exists."""
    name, sign, path = option.partition("=")
    whole = not sign or "/" in name or (os.path.exists(option) and not os.path.exists(path))
    return ("test", option) if whole else (name, path)


def _file(source: str) -> Path | None:
    paths = () if source.startswith("{") else (Path(source), Path(f"{source}.toml"))
    return next((path for path in paths if path.is_file()), None)


def _beside(folder: Path, config: Any) -> Any:
    if isinstance(config, dict):
        return {dataset: _beside(folder, each) for dataset, each in config.items()}
    return config if config in shipped_configs() or not _file(str(folder / config)) else str(folder / config)


def _checked(kind: type, table: Any, place: str) -> dict[str, Any]:
    known = {each.name: each for each in dataclasses.fields(kind)}
    if not isinstance(table, dict):
        raise EvitError(f"{place} is no experiment: give a TOML file with [[stages]]")
    for name, value in table.items():
        if name not in known:
            raise EvitError(
                f"{place} has the key {name!r}: use {', '.join(known)}; config fields go under set"
            )
        container, item, words = _KINDS[name]
        items = value.values() if name == "config" and isinstance(value, dict) else value
        if not isinstance(value, container) or any(type(each) is not item for each in items):
            raise EvitError(f"in {place}, {name} must be {words}, not {value!r}")
    for name, each in known.items():
        if name not in table and each.default is each.default_factory:
            raise EvitError(f"{place} has no {name}: add it, {_KINDS[name][2]}")
    grid = {name: v if isinstance(v, list) else [v] for name, v in flatten(table.get("grid", {})).items()}
    return table | {"set": flatten(table.get("set", {})), "grid": grid}
