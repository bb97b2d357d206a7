"""Opens a run: checks its inputs, claims the workdir, and makes or restores the state to go on from."""

import hashlib
import json
import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from evit_base.errors import EvitError, printable_name
from evit_jax.evaluation.provenance import workdir_of, write_provenance
from evit_jax.models.checkpoint import saved_steps
from evit_jax.models.encoder import ENCODERS, ONE_IMAGE, EncoderConfig, Variables
from evit_jax.models.model import Model, check_positions
from evit_jax.models.saved import load_model
from evit_jax.objectives.augment import AUGMENTATIONS
from evit_jax.training.checkpoints import Checkpoints, mend_model
from evit_jax.training.cluster import from_leader, gather_text, is_leader, together
from evit_jax.training.config import FREE_FIELDS, Config
from evit_jax.training.data import (
    Examples,
    fit_statistics,
    fit_vote,
    photos_in,
    prepared,
    split_photos,
    training_examples,
)
from evit_jax.training.log import Logbook
from evit_jax.training.optimiser import OwnOptimiser
from evit_jax.training.parallel import Parallel
from evit_jax.training.step import TrainState
from evit_jax.training.workdir import Identity, Workdir, differences, identify, labelled_as
from input_pipeline.records import FeatureStore, Tags
from input_pipeline.store import open_features

logger = logging.getLogger(__name__)

Data = str | os.PathLike | FeatureStore
Init = str | os.PathLike | Model | None
Optimiser: TypeAlias = optax.GradientTransformation | None


class Inputs(NamedTuple):
    """A run's data and starting model, found to suit its config. `held_out` are the rows that validate."""

    config: Config
    store: FeatureStore
    init: Model | None
    examples: Examples
    held_out: np.ndarray

    def identity(self, optimiser: str | None = None) -> Identity:
        return identify(self.config, self.store, self.init, optimiser, self.examples.digest)


@dataclass(frozen=True)
class Run:
    """What the loop works with. Only the leading host has `checkpoints` and a `logbook`."""

    config: Config
    store: FeatureStore
    examples: Examples
    held_out: np.ndarray
    parallel: Parallel
    workdir: Workdir
    checkpoints: Checkpoints | None
    logbook: Logbook | None
    vote: Callable[[], Variables | None]

    @property
    def metric(self) -> str:
        """The score that chooses the best model."""
        return f"validation_{self.config.validation.metric}"

    def model(self, state: TrainState) -> Model:
        return state_model(self.config, state, self.store.tags, self.vote()).with_classes(
            self.examples.classes
        )


def open_run(
    config: Config,
    data: Data,
    workdir: Workdir,
    init: Init,
    devices: Sequence[Any] | None,
    optimiser: Optimiser,
    stack: ExitStack,
) -> tuple[Run, TrainState]:
    """Returns the run and its state, the same on every host. `stack` closes what is opened."""
    began_labels = gather_text(workdir.began_labels if is_leader() else "")[0]
    with together():
        if is_leader():
            workdir.check_writable()
            check_finished(init, workdir)
        config, store, model, examples, held_out = inputs = checked_inputs(config, data, init, began_labels)
        parallel, classes = Parallel(config, devices), len(examples.classes)
        shapes = partial(state_shapes, config, classes, optimiser)
        identity = inputs.identity(None if optimiser is None else _digest(shapes().opt_state))
    _check_hosts_agree(identity)
    if is_leader():
        warn_of_settings(config, examples.has_views, examples.photos)

    checkpoints = logbook = None
    with together():
        if is_leader():
            stack.enter_context(workdir.held())
            workdir.claim(identity)
            checkpoints = stack.enter_context(Checkpoints(workdir.checkpoints, config.keep_checkpoints))
            # A resumed run keeps what its starting model was trained on, whether or not that is given again.
            start = workdir.path if checkpoints.latest else init
            write_provenance(workdir.path, store, examples.rows, data, start)
        if checkpoints and not checkpoints.latest:
            statistics = (
                None if model and "statistics" in model.variables else fit_statistics(examples, store)
            )
            state = initial_state(config, classes, statistics, model, optimiser)
        else:
            state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes())
            state = checkpoints.restore(state) if checkpoints else state
        if is_leader():
            logbook = stack.enter_context(closing(Logbook(workdir, int(state.step))))
            stack.callback(logbook.sync)

    counts = examples.photos, len(examples.rows) - examples.photos, len(held_out)
    hardware = f"{len(parallel.devices)} x {parallel.devices[0].device_kind}"
    logger.info("%d training photos, %d views, %d validation photos; %s", *counts, hardware)
    state = from_leader(state)
    if state.step < config.steps:
        decisive = {name: value for name, value in identity["config"].items() if name not in FREE_FIELDS}
        key = _digest([decisive, identity["data"]])
        examples = prepared(examples, store, state.statistics, workdir.path / "prepared.npz", key)
    vote = cache(partial(fit_vote, examples, store, state.statistics))
    run = Run(config, store, examples, held_out, parallel, workdir, checkpoints, logbook, vote)
    with together():
        if checkpoints and state.step:
            mend_model(workdir, checkpoints, state, run.model, run.metric)
        if state.step < config.steps:
            vote()
    return run, state


def fit_only(config: Config, data: Data, workdir: Workdir, init: Init) -> None:
    """For an encoder with nothing to learn: fits its statistics to the train rows, and saves the model."""
    with together():
        if is_leader():
            workdir.check_writable()
            _, store, _, examples, _ = inputs = checked_inputs(config, data, init, workdir.began_labels)
            with workdir.held():
                workdir.claim(inputs.identity())
                write_provenance(workdir.path, store, examples.rows, data, None)
                model = Model(config.model, {"statistics": fit_statistics(examples, store)}, store.tags)
                workdir.offer(model, 0, {}, config.validation.metric)


def checked_inputs(config: Config, data: Data, init: Init, began_labels: str = "") -> Inputs:
    """Makes every check of the data and of `init`. It writes nothing, and needs no accelerator."""
    ENCODERS.check(config.model)
    AUGMENTATIONS.check(config.augment)
    store = (
        open_features(os.fspath(data), config.input_memory) if isinstance(data, str | os.PathLike) else data
    )
    store = labelled_as(store, began_labels)
    if not config.model.learns:
        if init is not None:
            raise EvitError(f"the {config.model.kind} is fitted from the data alone: leave out --init")
        examples = training_examples(config, store.catalogue, photos_in(store.catalogue, "train"))
        return Inputs(config, store, None, examples, np.empty(0, int))
    model = init if init is None or isinstance(init, Model) else load_model(os.fspath(init))
    if model:
        model.check_features(store.tags)
        model.try_out()
        config = with_architecture(config, model)
    check_positions(config.model, store.tags)
    train, held_out = split_photos(store.catalogue, config.validation, config.seed)
    examples = training_examples(config, store.catalogue, train)
    config = with_epochs(config, examples.photos)
    model = model and model.starting_point(examples.classes)
    return Inputs(config, store, model, replace(examples, config=config), held_out)


def with_epochs(config: Config, photos: int) -> Config:
    """`config` with the steps that its `epochs` take over so many photos, if it has any."""
    if not config.epochs:
        return config
    steps = math.ceil(round(config.epochs * photos / config.batch_size, 6))
    if steps >= 2**31:
        raise EvitError(f"epochs={config.epochs:g} comes to {steps:,} steps, too many to count: lower it")
    return replace(config, steps=max(steps, 1))


def check_finished(init: Init, workdir: Workdir | None) -> None:
    """Refuses to begin from a run that has not ended, unless one of its checkpoints is named."""
    place = init.origin.folder if isinstance(init, Model) and init.origin else init
    if not (folder := workdir_of(init)) or Workdir(str(place)).path.parent == Workdir(folder).checkpoints:
        return
    if (left := Workdir(folder).steps_left) and not (workdir and saved_steps(workdir.checkpoints)):
        name, kept = printable_name(str(folder)), saved_steps(Workdir(folder).checkpoints)
        other = f", or name a checkpoint, as in --init {name}/checkpoints/{kept[-1]}" if kept else ""
        raise EvitError(
            f"--init is unfinished, as the run in {name} has {left:,} steps left: finish it{other}"
        )


def warn_of_settings(config: Config, has_views: bool | None, photos: int) -> None:
    """Says why the objective thinks that this run may learn little."""
    objective = config.objective_config
    for caution in objective.cautions(config, has_views) + objective.size_cautions(config, photos):
        logger.warning("warning: %s", caution)


def _check_hosts_agree(identity: Identity) -> None:
    leader, *others = map(json.loads, gather_text(json.dumps(identity)))
    for host, other in enumerate(others, 1):
        if changes := differences(leader, other, free=()):
            raise EvitError(
                f"host {host} was given another run than host 0 ({'; '.join(changes)}): "
                "start every host with the same config and data"
            )


def _digest(tree: Any) -> str:
    """Of JSON values and the shapes of arrays."""
    described = json.dumps(tree, default=lambda leaf: f"{leaf.dtype}{leaf.shape}", sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def initial_state(
    config: Config,
    classes: int,
    statistics: Variables | None = None,
    init: Model | None = None,
    optimiser: Optimiser = None,
) -> TrainState:
    """A state of NumPy arrays at step 0, from the seed or from the weights of `init`.

    Without `statistics` or `init`, the statistics are placeholders of the right shapes.
    """
    return jax.tree.map(np.array, _first_state(config, classes, statistics, init, optimiser))


def state_shapes(config: Config, classes: int, optimiser: Optimiser = None) -> TrainState:
    """The shapes of a state, found without computing one."""
    return jax.eval_shape(lambda: _first_state(config, classes, None, None, optimiser))


def _first_state(
    config: Config, classes: int, statistics: Variables | None, init: Model | None, own: Optimiser
) -> TrainState:
    encoder, objective = config.model, config.objective_config
    encoder_key, head_key = jax.random.split(jax.random.key(config.seed))
    variables: Variables = {"statistics": {}} | dict(jax.jit(encoder.build().init)(encoder_key, *ONE_IMAGE))
    if statistics and _shapes(statistics) != _shapes(variables["statistics"]):
        raise EvitError(
            f"the {encoder.kind} model's fit_statistics gives {_shapes(statistics)}, and its module declares "
            f'{_shapes(variables["statistics"])}: make them agree, with self.variable("statistics", ...)'
        )
    variables["statistics"] = statistics = statistics or variables["statistics"]
    kept = {}
    if init is not None:
        if changes := _other_architecture(config, init.config):
            raise EvitError(f"--init has another architecture ({_words(changes)}): match it with --set")
        variables |= encoder.from_saved(init.variables, statistics)
        kept = dict(init.head)
        for name in kept.keys() & objective.encoder_copies:
            kept[name] = encoder.from_saved({"params": kept[name]}, statistics)["params"]
    params = {"encoder": variables["params"], **_adopted(objective.head(config, head_key, classes), kept)}
    memory = _adopted(objective.memory(config, head_key, variables["params"]), kept)
    built = config.optimiser.build(config.steps, config.batch_size, config.dtype)
    optimiser = built if own is None else OwnOptimiser(own)
    opt_state = jax.jit(optimiser.init)(params)
    return TrainState(jnp.int32(0), params, variables["statistics"], opt_state, memory, optimiser)


def with_architecture(config: Config, init: Model) -> Config:
    """`config` with the encoder's architecture taken from `init`, and the rest left as it is."""
    if taken := _other_architecture(config, init.config):
        logger.info("taken from --init: %s", _words(taken))
    return with_architecture_of(config, init.config)


def with_architecture_of(config: Config, encoder: EncoderConfig) -> Config:
    """The same, for a model that is yet to be trained."""
    taken = _other_architecture(config, encoder)
    return replace(config, model=replace(config.model, **taken))  # type: ignore[type-var]


def state_model(config: Config, state: TrainState, tags: Tags, vote: Variables | None = None) -> Model:
    """The encoder in `state`, with the head that `--init` can go on from, and any closed-form `vote`."""
    objective = config.objective_config
    memory = {name: state.memory[name] for name in state.memory if name not in objective.unsaved}
    for name in objective.encoder_copies:
        saved = config.model.to_saved({"params": memory[name], "statistics": state.statistics})
        memory[name] = saved["params"]
    params = (
        state.optimiser.model_params(state.opt_state, state.params) if state.own_optimiser else state.params
    )
    return Model.trained(config.model, params, state.statistics, tags, memory, vote)


def _other_architecture(config: Config, init: EncoderConfig) -> Variables:
    if init.kind != config.model.kind:
        raise EvitError(
            f"--init is a {init.kind} model and the config trains a {config.model.kind}: "
            "choose a config of the same kind"
        )
    ours = config.model.architecture
    return {name: value for name, value in init.architecture.items() if ours[name] != value}


def _adopted(fresh: Variables, kept: Variables) -> Variables:
    """`fresh`, with each entry replaced by the starting model's where that has the same shapes."""
    for name in sorted(fresh.keys() & kept.keys()):
        theirs, ours = _shapes(kept[name]), _shapes(fresh[name])
        if theirs == ours:
            fresh[name] = jax.tree.map(lambda old, new: np.asarray(old, new.dtype), kept[name], fresh[name])
        else:
            logger.info(
                "the %s of --init: shape %s where %s is needed, so starting afresh", name, theirs, ours
            )
    return fresh


def _shapes(tree: Variables) -> Variables:
    return jax.tree.map(np.shape, tree)


def _words(fields: Variables) -> str:
    return ", ".join(f"model.{name}={value}" for name, value in fields.items())
