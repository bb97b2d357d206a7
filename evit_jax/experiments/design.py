"""An experiment's file, of stages, datasets, seeds and a grid, and the runs that it asks for."""

import dataclasses
import hashlib
import itertools
import json
import logging
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from evit_base.errors import EvitError
from evit_base.locations import Location, names_in, sha256_of
from evit_jax import shipped_folder
from evit_jax.evaluation.evaluate import catalogue_labels, scored_entries
from evit_jax.objectives.objective import OBJECTIVES
from evit_jax.training.config import (
    FREE_FIELDS,
    Config,
    config_fields,
    config_from_fields,
    flat_fields,
    flatten,
    overlay,
    parse_overrides,
    read_toml,
    shipped_configs,
)
from input_pipeline.records import INPUT_MEMORY, FeatureStore, Tags
from input_pipeline.shards import Shard
from input_pipeline.store import open_features

logger = logging.getLogger(__name__)

MAX_RUNS = 10_000
# A resumed run may change these, but they are part of a folder's name.
_NAMING = ("steps", "accumulate", "remat", "epochs", "distil.teacher")
Fields = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    """Trains `config`, or the one for each dataset, then embeds and scores the test photos.

    Attributes:
        init: An earlier stage, whose model this one starts from.
        table: The title of the table that it goes in.
        data: Reads the features given as `DATASET-data` in place of the dataset's own.
        teacher: An earlier stage, whose vectors of the training photos are this one's `distil.teacher`.
        published: By dataset, a score to print beside ours, or one for each of this stage's `rows`.
        datasets: If given, the only ones that it is run on.
    """

    name: str
    config: str | dict[str, str]
    init: str = ""
    set: dict[str, Any] = field(default_factory=dict)
    grid: dict[str, list[Any]] = field(default_factory=dict)
    table: str = ""
    data: str = ""
    teacher: str = ""
    published: dict[str, float | list[float]] = field(default_factory=dict)
    datasets: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.init and self.teacher not in ("", self.init):
            raise EvitError(f"the stage {self.name} has one stage as init and another as teacher: keep one")
        # Counted, since a grid that is too large to list has yet to be refused.
        rows = math.prod(len(values) for name, values in self.grid.items() if name != "seed")
        for dataset in self.published:
            if len(scores := self._published(dataset)) != rows or {*map(type, scores)} - {int, float}:
                raise EvitError(
                    f"in the stage {self.name}, published.{dataset} must be one number for each point of "
                    f"its grid, which has {rows}"
                )

    @property
    def earlier(self) -> str:
        """The stage that it follows, if any."""
        return self.init or self.teacher

    @property
    def rows(self) -> list[Fields]:
        """The points of its grid that get a row in the table. A row holds all its seeds."""
        return list(grid_points({name: values for name, values in self.grid.items() if name != "seed"}))

    def _published(self, dataset: str) -> list[float]:
        scores = self.published[dataset]
        return scores if isinstance(scores, list) else [scores]

    def published_for(self, dataset: str, point: Fields) -> float | None:
        if dataset not in self.published:
            return None
        return self._published(dataset)[self.rows.index({name: point[name] for name in self.rows[0]})]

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
            if stage.earlier and stage.earlier not in names[:number]:
                raise EvitError(f"the stage {stage.name} follows {stage.earlier!r}: name an earlier stage")
        for grid in (self.grid, *(stage.grid for stage in self.stages)):
            if empty := [name for name, values in grid.items() if not values]:
                raise EvitError(f"the grid has no value for {empty[0]}: list some, or leave it out")

    def only(self, names: Collection[str]) -> "Experiment":
        """With just these stages, and those that they follow."""
        wanted = set(names)
        for stage in reversed(self.stages):
            wanted |= {stage.earlier} if stage.name in wanted else set()
        return dataclasses.replace(self, stages=[stage for stage in self.stages if stage.name in wanted])

    @property
    def inline(self) -> str:
        """Text that `read_experiment` takes in place of a file's name."""
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))


# What each key must hold, and the words for it.
_KINDS: dict[str, tuple[Any, Any, str]] = {
    **dict.fromkeys(("title", "name", "init", "teacher", "table", "data"), (str, str, "text in quotes")),
    **dict.fromkeys(("set", "grid"), (dict, str, "a table of config fields")),
    "config": (str | dict, str, "a config's name, or a table of them by dataset"),
    "published": (dict, str, "scores by dataset, such as { a = 0.466, b = 0.295 }"),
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


@dataclass(frozen=True)
class Dataset:
    """A feature store, known by its content. Unless it is `split`, its test rows are its training rows.

    A run is scored on photos that it has learned from only with `trained_on`.
    """

    path: str
    fingerprint: str
    tags: Tags
    split: bool = True
    trained_on: bool = False

    @classmethod
    def open(cls, path: str | Path, trained_on: bool = False) -> "Dataset":
        """Refuses features that no run could be scored on, before any is trained."""
        return cls.of(path, open_features(str(path)), trained_on)

    @classmethod
    def of(cls, path: str | Path, store: FeatureStore, trained_on: bool = False) -> "Dataset":
        """The same, for a store that is open."""
        try:
            count = len(scored_entries(catalogue_labels(store.catalogue))[0])
        except EvitError:
            count = 0
        if count < 2:
            raise EvitError(f"{path} has no labelled test rows: extract it with --labels and --split-column")
        if not (split := store.catalogue.splits is not None) and not trained_on:
            raise EvitError(
                f"{path} has no split, so each run would be scored on the photos that it trained on: "
                "hold test photos out with evit split and extract it again, or pass --trained-on"
            )
        return cls(str(path), store.fingerprint, store.tags, split, trained_on)

    def reopen(self, memory: int = INPUT_MEMORY) -> FeatureStore:
        """The store, unless another has taken its place."""
        if (store := open_features(self.path, memory)).fingerprint != self.fingerprint:
            raise EvitError(
                f"{self.path} has been replaced since the experiment began: put it back, or run the command "
                "again to start over on the new features"
            )
        return store


@dataclass(frozen=True)
class Run:
    """One training run, which may start from the model of `init`, and be taught by that of `teacher`."""

    config: Config
    data: Dataset
    init: "Run | None" = None
    teacher: "Run | None" = None

    @cached_property
    def name(self) -> str:
        """Its folder, which differs with whatever changes the result. Equal runs are done once."""
        fields = flat_fields(self.config, late_defaults=False)
        decisive = {name: fields[name] for name in fields if name in _NAMING or name not in FREE_FIELDS}
        if self.teacher:
            decisive["distil.teacher"] = self.teacher.name
        elif self.config.objective == "distil" and os.path.isfile(teacher := self.config.distil.teacher):
            decisive["distil.teacher"] = _file_digest(teacher, os.stat(teacher))
        text = json.dumps([decisive, self.data.fingerprint, self.init and self.init.name], sort_keys=True)
        digest = hashlib.sha256(text.encode()).hexdigest()[:10]
        return f"{self.config.model.kind}-{self.config.objective}-{digest}"

    @property
    def ancestors(self) -> list["Run"]:
        """The runs that lead to this one, first to last."""
        earlier = self.init or self.teacher
        return [*earlier.ancestors, earlier] if earlier else []


@cache
def _file_digest(path: str, state: os.stat_result) -> str:
    """Reads a file once, until its `state` changes."""
    return sha256_of(path)


class Trial(NamedTuple):
    """One stage on one dataset, with one seed, at one `point` of the experiment's grid and of the stage's.

    It has no `run` if its features are not given. `earlier` is the trial that it follows.
    """

    stage: Stage
    dataset: str
    point: Fields
    config: Config
    run: Run | None
    earlier: "Trial | None"

    @property
    def settings(self) -> dict[str, str]:
        """What tells it from others, but for the seed. An earlier stage's grid has that stage's name."""
        fixed = {"seed", *(name for name, values in self.stage.grid.items() if len(values) == 1)}
        used = {*self.stage.grid}.union(
            *(_used(self.point, flat_fields(trial.config)) for trial in [*self.ancestors, self])
        )
        own = {name: str(value) for name, value in self.point.items() if name in used - fixed}
        earlier = {
            f"{trial.stage.name}: {name}": str(trial.point[name])
            for trial in self.ancestors
            for name, values in trial.stage.grid.items()
            if len(values) > 1 and name != "seed"
        }
        return {"stage": self.stage.name, "dataset": self.dataset} | earlier | own

    @property
    def ancestors(self) -> list["Trial"]:
        return [*self.earlier.ancestors, self.earlier] if self.earlier else []

    @property
    def origin(self) -> "Trial":
        """The trial that gives its model the architecture: itself, or the first of those it starts from."""
        return self.earlier.origin if self.earlier and self.stage.init else self

    @property
    def label(self) -> str:
        stage, dataset, *others = self.settings.items()
        return ", ".join([stage[1], dataset[1], *map("=".join, others), f"seed {self.config.seed}"])


def expand(
    experiment: Experiment,
    data: Mapping[str, Dataset],
    overrides: Sequence[str] = (),
    workdir: Location | None = None,
) -> list[Trial]:
    """Every trial, by stage. A mistake in any config is refused here.

    A grid wins over `overrides`, those over a stage's `set`, and that over the experiment's.
    A `workdir` that was begun before a recipe was corrected goes on with the recipe as it was.
    """
    trials = _trials(experiment, data, overrides, corrected=True)
    if workdir is not None and any(trial.config.corrected for trial in trials):
        former = _trials(experiment, data, overrides, corrected=False)
        names = {run.name for run in distinct_runs(former)} - {run.name for run in distinct_runs(trials)}
        if names & set(names_in(workdir)):
            logger.info("this folder goes on with the recipes that it began with: a new one gets today's")
            return former
    return trials


def _trials(
    experiment: Experiment, data: Mapping[str, Dataset], overrides: Sequence[str], corrected: bool
) -> list[Trial]:
    datasets, given = _dataset_names(experiment, data), parse_overrides(overrides)
    grid = experiment.grid | (
        {"seed": list(experiment.seeds)} if experiment.seeds and "seed" not in given else {}
    )
    _check_size(experiment, len(datasets) * math.prod(map(len, grid.values())))
    unused, by_stage = (
        experiment.set | given | {name: grid[name][0] for name in grid},
        dict[str, list[Trial]](),
    )
    for stage in experiment.stages:
        starts: Sequence[tuple[str, Fields, Trial | None]] = (
            [(trial.dataset, trial.point, trial) for trial in by_stage[stage.earlier]]
            if stage.earlier
            else [(dataset, point, None) for dataset in datasets for point in grid_points(grid)]
        )
        starts = [start for start in starts if start[0] in (stage.datasets or datasets)]
        by_stage[stage.name] = []
        for (dataset, start, earlier), own in itertools.product(starts, grid_points(stage.grid)):
            point = {name: start[name] for name in grid}
            config = _config(stage.config_for(dataset), experiment.set, stage.set, given, point, own)
            config = config if corrected else config.uncorrected
            if earlier:
                _check_start(stage, config, earlier)
            fields = flat_fields(config)
            unused = {name: unused[name] for name in unused if name not in fields}
            features = data.get(f"{dataset}-{stage.data}" if stage.data else dataset)
            before, run = earlier and earlier.run, None
            if features and (before or not earlier):
                run = Run(config, features, before if stage.init else None, before if stage.teacher else None)
            by_stage[stage.name].append(Trial(stage, dataset, point | own, config, run, earlier))
    # This names a field that no stage's model has.
    config_from_fields(flat_fields(config) | unused)
    return [trial for trials in by_stage.values() for trial in trials]


def distinct_runs(trials: Sequence[Trial]) -> list[Run]:
    return list({trial.run.name: trial.run for trial in trials if trial.run}.values())


def part(runs: Sequence[Run], shard: Shard, depth: int | None = None) -> list[Run]:
    """A shard of the runs that have `depth` before them, or else of the first ones with all that follow."""
    chosen = shard.take([run for run in runs if len(run.ancestors) == (depth or 0)])
    if depth is not None:
        return list(chosen)
    first = {run.name for run in chosen}
    return [run for run in runs if [*run.ancestors, run][0].name in first]


def _dataset_names(experiment: Experiment, data: Mapping[str, Dataset]) -> list[str]:
    variants = {f"{name}-{stage.data}" for name in data for stage in experiment.stages if stage.data}
    names = [name for name in data if name not in variants]
    if not names or (experiment.datasets and not set(names) <= set(experiment.datasets)):
        wanted = " ".join(f"--data {name}=FEATURES" for name in experiment.datasets or ["NAME"])
        raise EvitError(
            f"the experiment's datasets are not {', '.join(names) or 'given'}: give any of {wanted}"
        )
    return names


def _check_start(stage: Stage, config: Config, earlier: Trial) -> None:
    """A run takes its architecture from the model that it starts from, whatever its own stage asks for."""
    if stage.teacher and config.objective != "distil":
        raise EvitError(f"the stage {stage.name} has a teacher: give it a config whose objective is distil")
    if not config.model.learns:
        key = "init" if stage.init else "teacher"
        raise EvitError(f"the stage {stage.name} is fitted from the data alone: leave out its {key}")
    first = earlier.origin
    for name, value in first.config.model.architecture.items() if stage.init else ():
        if f"model.{name}" in stage.set | stage.grid and getattr(config.model, name, value) != value:
            raise EvitError(
                f"the stage {stage.name} cannot change model.{name} of the model that it starts from: "
                f"set it in the stage {first.stage.name}"
            )


def _check_size(experiment: Experiment, first: int) -> None:
    counts = {"": first}
    for stage in experiment.stages:
        counts[stage.name] = counts[stage.earlier] * math.prod(map(len, stage.grid.values()))
    if (total := sum(counts.values()) - first) > MAX_RUNS:
        raise EvitError(f"the experiment has {total:,} runs, over the limit of {MAX_RUNS:,}: shrink its grid")


def grid_points(grid: dict[str, list[Any]]) -> Iterator[Fields]:
    return (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))


def _used(point: Fields, fields: Fields) -> Fields:
    """Without what a config of these `fields` lacks, or has only for another objective."""
    idle = set(OBJECTIVES.built_in) - {fields["objective"]}
    return {name: point[name] for name in point if name in fields and name.partition(".")[0] not in idle}


def _config(
    source: str, shared: Fields, own: Fields, given: Fields, point: Fields, own_point: Fields
) -> Config:
    """What is set for all stages reaches only those that have the field, or for the grid, that use it."""
    layers = [shared, own, given, point, own_point]
    # For hosts without the file, `launch` puts its fields here.
    base = json.loads(source) if source.startswith("{") else config_fields(source)
    kinds = {
        name: value
        for layer in [base, *layers]
        for name, value in layer.items()
        if name in ("model.kind", "objective")
    }
    known = flat_fields(config_from_fields(kinds))
    layers[0], layers[2] = (
        {name: layer[name] for name in layer if name in known} for layer in (shared, given)
    )
    layers[3] = _used(point, known)
    return config_from_fields(overlay(base, {name: layer[name] for layer in layers for name in layer}))
