"""Opens a run: checks its inputs, claims the workdir, and finds the state to go on from."""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from evit_base.text import printable_name
from evit_jax.errors import EvitError
from evit_jax.evaluation.provenance import workdir_of, write_provenance
from evit_jax.models.encoder import Variables
from evit_jax.models.model import Model, check_positions
from evit_jax.models.saved import load_model
from evit_jax.objectives.step import TrainState
from evit_jax.training.checkpoints import Checkpoints, mend_model
from evit_jax.training.config import Config
from evit_jax.training.data.examples import Examples, fit_statistics, training_examples
from evit_jax.training.data.holdout import photos_in, split_photos
from evit_jax.training.data.summaries import training_vote, with_summaries
from evit_jax.training.hosts import from_leader, gather_text, is_leader, together
from evit_jax.training.parallel import Parallel, make_parallel
from evit_jax.training.record.logbook import Logbook
from evit_jax.training.state import initial_state, state_model, state_shapes, with_architecture
from evit_jax.training.validation import Validator, validation_steps
from evit_jax.training.workdir import Identity, Workdir, differences, identify
from input_pipeline.records import INPUT_MEMORY, FeatureStore
from input_pipeline.store import open_features

logger = logging.getLogger(__name__)

Data = str | os.PathLike | FeatureStore
Init = str | os.PathLike | Model | None


@dataclass(frozen=True)
class Run:
    """What the loop works with. Only the leading host has `checkpoints` and a `logbook`."""

    config: Config
    store: FeatureStore
    examples: Examples
    parallel: Parallel
    validator: Validator
    validation_steps: set[int]
    workdir: Workdir
    checkpoints: Checkpoints | None
    logbook: Logbook | None
    vote: Variables | None


class Inputs(NamedTuple):
    """A run's data and starting model, found to suit its config."""

    config: Config
    store: FeatureStore
    init: Model | None
    examples: Examples
    validation_rows: np.ndarray


def open_store(data: Data, memory: int = INPUT_MEMORY) -> FeatureStore:
    """Opens `data` if it is a path."""
    return open_features(os.fspath(data), memory) if isinstance(data, str | os.PathLike) else data


def checked_inputs(config: Config, data: Data, init: Init) -> Inputs:
    """Makes every check of the data and of `init`. It writes nothing, and needs no accelerator."""
    store = open_store(data, config.input_memory)
    if not config.model.learns:
        if init is not None:
            raise EvitError(f"the {config.model.kind} is fitted from the data alone: leave out --init")
        examples = training_examples(config, store, photos_in(store.catalogue, "train"))
        return Inputs(config, store, None, examples, np.empty(0, int))
    model = _starting_model(init, store)
    config = with_architecture(config, model) if model else config
    check_positions(config.model, store.tags)
    split = split_photos(store.catalogue, config.validation, config.seed)
    return Inputs(config, store, model, training_examples(config, store, split.train), split.validation)


def open_run(
    config: Config, data: Data, workdir: Workdir, init: Init, devices: Sequence[Any] | None, stack: ExitStack
) -> tuple[Run, TrainState]:
    """Returns the run and its state, the same on every host. `stack` closes what is opened."""
    with together():
        if is_leader():
            workdir.check_writable()
        config, store, model, examples, held_out = checked_inputs(config, data, init)
        parallel = make_parallel(config, devices)
        identity = identify(config, store, model)
    _check_hosts_agree(identity)
    cautions = config.goal.cautions(config, len(examples.rows) > len(examples.labels))
    cautions += config.goal.size_cautions(config, len(examples.labels)) + start_cautions(init)
    for caution in cautions * is_leader():
        logger.warning("warning: %s", caution)

    checkpoints = logbook = None
    with together():
        if is_leader():
            stack.enter_context(workdir.held())
            workdir.claim(identity)
            checkpoints = stack.enter_context(Checkpoints(workdir.checkpoints, config.keep_checkpoints))
            # A resumed run keeps what its starting model was trained on, whether or not that is given again.
            start = workdir.path if checkpoints.latest else init
            write_provenance(workdir.path, store, examples.rows, data, start)
    with together():
        if checkpoints and not checkpoints.latest:
            statistics = (
                None if model and "statistics" in model.variables else fit_statistics(examples, store)
            )
            state = initial_state(config, len(examples.classes), statistics, model)
        else:
            shapes = state_shapes(config, len(examples.classes))
            state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
            state = checkpoints.restore(state) if checkpoints else state
        if is_leader():
            logbook = Logbook(workdir, int(state.step))
            stack.callback(logbook.sync)

    counts = len(examples.labels), len(examples.rows) - len(examples.labels), len(held_out)
    hardware = f"{len(parallel.devices)} x {parallel.devices[0].device_kind}"
    logger.info("%d training photos, %d views, %d validation photos; %s", *counts, hardware)
    validation = Validator(store, held_out), validation_steps(config, len(held_out))
    state = from_leader(state)
    with together():
        if state.step < config.steps:
            examples = with_summaries(examples, store, state.statistics)
        fit_vote = cache(partial(training_vote, examples, store, state.statistics))

        def model_of(kept: TrainState) -> Model:
            return state_model(config, kept, store.tags, fit_vote())

        if checkpoints and state.step:
            metric = f"validation_{config.validation.metric}"
            mend_model(workdir, checkpoints, state, model_of, metric)
        vote = fit_vote() if state.step < config.steps else None
    return Run(config, store, examples, parallel, *validation, workdir, checkpoints, logbook, vote), state


def _starting_model(init: Init, store: FeatureStore) -> Model | None:
    if init is None:
        return None
    model = init if isinstance(init, Model) else load_model(os.fspath(init))
    model.check_features(store.tags)
    model.try_out()
    return model


def start_cautions(init: Init) -> list[str]:
    """Says so if `init` names a run that has not ended."""
    # A checkpoint that is named by its step is what was meant.
    if not (folder := workdir_of(init)) or Path(str(init)).parent.name == "checkpoints":
        return []
    if not (left := Workdir(folder).steps_left):
        return []
    name = printable_name(str(folder))
    return [f"the run in {name} has {left:,} steps left, so --init starts from an unfinished model"]


def _check_hosts_agree(identity: Identity) -> None:
    leader, *others = map(json.loads, gather_text(json.dumps(identity)))
    for host, other in enumerate(others, 1):
        if changes := differences(leader, other, free=()):
            raise EvitError(
                f"host {host} was given another run than host 0 ({'; '.join(changes)}): "
                "start every host with the same config and data"
            )
