"""Turns an experiment into its runs."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from evit_jax.errors import EvitError
from evit_jax.experiments.design import Experiment, Stage
from evit_jax.experiments.runs import Dataset, Run
from evit_jax.objectives.objective import OBJECTIVES
from evit_jax.training.config import (
    Config,
    config_fields,
    config_from_fields,
    flat_fields,
    overlay,
    parse_overrides,
)
from input_pipeline.shards import Shard

MAX_RUNS = 10_000
Fields = dict[str, Any]


class Trial(NamedTuple):
    """One stage on one dataset, with one seed, at one `point` of the experiment's grid and of the stage's.

    It has no `run` if its features are not given. `init` is the trial that it starts from.
    """

    stage: Stage
    dataset: str
    point: Fields
    config: Config
    run: Run | None
    init: "Trial | None"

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
        return [*self.init.ancestors, self.init] if self.init else []

    @property
    def label(self) -> str:
        stage, dataset, *others = self.settings.items()
        return ", ".join([stage[1], dataset[1], *map("=".join, others), f"seed {self.config.seed}"])


def expand(experiment: Experiment, data: Mapping[str, Dataset], overrides: Sequence[str] = ()) -> list[Trial]:
    """Every trial, by stage. A mistake in any config is refused here.

    A grid wins over `overrides`, those over a stage's `set`, and that over the experiment's.
    """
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
            [(init.dataset, init.point, init) for init in by_stage[stage.init]]
            if stage.init
            else [(dataset, point, None) for dataset in datasets for point in grid_points(grid)]
        )
        by_stage[stage.name] = []
        for (dataset, earlier, init), own in itertools.product(starts, grid_points(stage.grid)):
            point = {name: earlier[name] for name in grid}
            config = _config(stage.config_for(dataset), experiment.set, stage.set, given, point, own)
            if init:
                _check_start(stage, config, init)
            fields = flat_fields(config)
            unused = {name: unused[name] for name in unused if name not in fields}
            features = data.get(f"{dataset}-{stage.data}" if stage.data else dataset)
            run = Run(config, features, init and init.run) if features and (not init or init.run) else None
            by_stage[stage.name].append(Trial(stage, dataset, point | own, config, run, init))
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


def _check_start(stage: Stage, config: Config, init: Trial) -> None:
    """A run takes its architecture from the model that it starts from, whatever its own stage asks for."""
    if not config.model.learns:
        raise EvitError(f"the stage {stage.name} is fitted from the data alone: leave out its init")
    first = [*init.ancestors, init][0]
    for name, value in first.config.model.architecture.items():
        if f"model.{name}" in stage.set | stage.grid and getattr(config.model, name, value) != value:
            raise EvitError(
                f"the stage {stage.name} cannot change model.{name} of the model that it starts from: "
                f"set it in the stage {first.stage.name}"
            )


def _check_size(experiment: Experiment, first: int) -> None:
    counts = {"": first}
    for stage in experiment.stages:
        counts[stage.name] = counts[stage.init] * math.prod(map(len, stage.grid.values()))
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
