"""Makes a run's first state, and a model from any state."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np

from evit_jax.errors import EvitError
from evit_jax.models.encoder import ONE_IMAGE, EncoderConfig, Variables
from evit_jax.models.model import Model
from evit_jax.objectives.optimiser import make_optimiser
from evit_jax.objectives.step import TrainState
from evit_jax.training.config import Config
from input_pipeline.records import Tags

logger = logging.getLogger(__name__)


def initial_state(
    config: Config, classes: int, statistics: Variables | None = None, init: Model | None = None
) -> TrainState:
    """A state at step 0, from the seed or from the weights of `init`.

    Without `statistics` or `init`, the statistics are placeholders of the right shapes, which is all
    that restoring a checkpoint needs.
    """
    # Copies, because a step donates its state and no two leaves may then share a buffer.
    return jax.tree.map(np.array, _first_state(config, classes, statistics, init))


def state_shapes(config: Config, classes: int) -> TrainState:
    """The shapes of a state, found without computing one."""
    return jax.eval_shape(lambda: _first_state(config, classes, None, None))


def _first_state(
    config: Config, classes: int, statistics: Variables | None, init: Model | None
) -> TrainState:
    encoder, objective = config.model, config.goal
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
    opt_state = jax.jit(make_optimiser(config).init)(params)
    return TrainState(jnp.int32(0), params, variables["statistics"], opt_state, memory)


def with_architecture(config: Config, init: Model) -> Config:
    """`config` with the encoder's architecture taken from `init`, and the rest left as it is."""
    if taken := _other_architecture(config, init.config):
        logger.info("taken from --init: %s", _words(taken))
    return with_architecture_of(config, init.config)


def with_architecture_of(config: Config, encoder: EncoderConfig) -> Config:
    """The same, for a model that is yet to be trained."""
    taken = _other_architecture(config, encoder)
    return dataclasses.replace(config, model=dataclasses.replace(config.model, **taken))  # type: ignore[type-var]


def state_model(config: Config, state: TrainState, tags: Tags, vote: Variables | None = None) -> Model:
    """The encoder in `state`, with the head that `--init` can go on from, and any closed-form `vote`."""
    memory = {name: state.memory[name] for name in state.memory if name not in config.goal.unsaved}
    for name in config.goal.encoder_copies:
        memory[name] = config.model.to_saved({"params": memory[name], "statistics": state.statistics})[
            "params"
        ]
    return Model.trained(config.model, state.params, state.statistics, tags, memory, vote)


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
