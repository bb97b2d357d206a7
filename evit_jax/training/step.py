"""One training step: a pure function that each device runs on its share of the batch.

All randomness follows from the seed, the step and the example's place in the whole batch, so neither the
number of devices nor the number of parts changes the result.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from evit_base.errors import EvitError
from evit_jax.models.encoder import Variables, unit
from evit_jax.objectives.objective import AXIS, Batch, Loss, Metrics
from evit_jax.training.config import Config
from evit_jax.training.optimiser import OwnOptimiser

_OUR_METRICS = (
    *("step", "loss", "learning_rate", "gradient_norm", "spread"),
    *("images_per_second", "peak_flops_share", "input_wait_share"),
)


def train_step(
    state: "TrainState", config: Config, batch: Batch, **shared: Any
) -> tuple["TrainState", Metrics]:
    """Augments, encodes, and descends the objective's loss, which finds `shared` in its `head`."""
    objective = config.objective_config
    views = [
        _augmented(state, config, batch, view, objective.streams(view))
        for view in range(objective.trained_views)
    ]
    # A mean over examples is differentiated part by part. Any other loss must see all the parts at once.
    loss_parts, encoder_parts = (config.accumulate, 1) if objective.separable else (1, config.accumulate)

    if clash := (state.params.keys() | shared.keys()) & batch.arrays.keys():
        raise EvitError(f"the objective's head has two entries named {min(clash)!r}: rename its array")

    def loss_of(params: Variables, examples: Any) -> tuple[Array, tuple[Metrics, Array]]:
        views, labels, arrays = examples
        encoded = jnp.stack(
            [_encoded(state, config, params["encoder"], view, encoder_parts) for view in views], axis=1
        )
        if not objective.separable:
            encoded, labels, arrays = jax.lax.all_gather((encoded, labels, arrays), AXIS, tiled=True)
        head = {name: params[name] for name in params if name != "encoder"} | arrays | shared
        metrics = _named(objective.loss(config, head, encoded, labels))
        return metrics["loss"], (metrics, unit(encoded).mean(axis=(0, 1)))

    differentiate = partial(jax.grad(loss_of, has_aux=True), state.params)
    results = _mean_over_parts(differentiate, (views, batch.labels, batch.arrays), loss_parts)
    gradients, (metrics, centroid) = _mean_over_devices(results)
    updates, opt_state = state.optimiser.update(
        gradients, state.opt_state, state.params, value=metrics["loss"]
    )
    params = optax.apply_updates(state.params, updates)
    if not state.own_optimiser:
        metrics["learning_rate"] = config.optimiser.schedule(config.steps, config.batch_size)(state.step)
    metrics |= {
        "gradient_norm": optax.tree.norm(gradients),
        # The collapse monitor: near 1 when embeddings fill the sphere, 0 when they are all one point.
        "spread": jnp.sqrt(jnp.maximum(1 - jnp.sum(centroid**2), 0)),
    }
    return replace(state, step=state.step + 1, params=params, opt_state=opt_state), metrics


def _augmented(
    state: "TrainState", config: Config, batch: Batch, view: int, streams: tuple[int, int]
) -> tuple[Array, ...]:
    """The encoder's arguments for one view: lengths, counts, keys, and the summary if it is still true."""
    model, augment = config.model, config.augment
    examples, source = jnp.arange(len(batch.labels)), min(view, batch.huffman.shape[1] - 1)
    places = jax.lax.axis_index(AXIS) * len(examples) + examples
    fold = jax.vmap(jax.random.fold_in, (None, 0))
    keys, augment_keys = (fold(state.random_key(config, stream), places) for stream in streams)

    stored = batch.lengths[:, source]
    lengths, huffman = stored, batch.huffman[:, source]
    for number, alter in enumerate([config.objective_config.alter, augment.alter], 1):
        own_keys = jax.vmap(jax.random.fold_in, (0, None))(augment_keys, number)
        lengths, huffman = alter(lengths, huffman, own_keys)
    summarised = lengths is stored and batch.summaries is not None
    lengths = augment.reorder(lengths, augment_keys)

    ranked = lengths is stored and batch.ranks is not None
    if ranked and (blocks := model.pick_blocks(batch.ranks[:, source], keys, summarised)) is not None:
        # The encoder would pick these from the whole image, which now is never read.
        lengths = batch.lengths[examples[:, None], source, blocks]
    return (lengths, huffman, keys, batch.summaries[:, source]) if summarised else (lengths, huffman, keys)


def _encoded(
    state: "TrainState", config: Config, encoder: Variables, inputs: tuple[Array, ...], parts: int
) -> Array:
    """In several parts, only one part's activations are kept, and the backward pass makes them again."""
    module = config.model.build(jnp.dtype(config.dtype), config.remat)

    def apply(part: tuple[Array, ...]) -> Any:
        return module.apply({"params": encoder, "statistics": state.statistics}, *part)

    if parts == 1:
        return apply(inputs)
    return jax.lax.collapse(jax.lax.map(jax.checkpoint(apply), _cut(inputs, parts)), 0, 2)


def _mean_over_parts(function: Callable[[Any], Any], examples: Any, parts: int) -> Any:
    if parts == 1:
        return function(examples)
    # Jitted, it is traced once for the shapes and the loop.
    function, examples = jax.jit(function), _cut(examples, parts)
    zeros = optax.tree.zeros_like(function.eval_shape(jax.tree.map(lambda array: array[0], examples)))
    return jax.lax.scan(
        lambda total, part: (optax.tree.add_scale(total, 1 / parts, function(part)), None), zeros, examples
    )[0]


def _mean_over_devices(tree: Any) -> Any:
    if jax.lax.axis_size(AXIS) == 1:
        return tree
    # As one vector, since XLA would send more than 30 MB of separate arrays in several collectives.
    flat, unflatten = ravel_pytree(tree)
    return unflatten(jax.lax.pmean(flat, AXIS))


def _cut(examples: Any, parts: int) -> Any:
    return jax.tree.map(lambda array: array.reshape(parts, -1, *array.shape[1:]), examples)


def _named(result: Loss) -> Metrics:
    """An objective's loss, and the scalars that it may return beside it."""
    loss, scalars = result if isinstance(result, tuple) else (result, {})
    for name in scalars:
        if name in _OUR_METRICS or name.startswith("validation_"):
            raise EvitError(f"the objective returns a scalar {name!r}, which the log has already: rename it")
    for name, value in (metrics := {"loss": loss, **scalars}).items():
        if jnp.ndim(value):
            raise EvitError(f"the objective's {name} has shape {jnp.shape(value)}: return its mean")
    return {name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()}


@flax.struct.dataclass
class TrainState:
    """Everything that a run carries from one step to the next. It is the same on every device.

    Attributes:
        params: `encoder`, and the objective's head.
        statistics: The encoder's fitted constants.
        moco: Any objective's `memory`, under the name that checkpoints know it by.
    """

    step: Array
    params: Variables
    statistics: Variables
    opt_state: Any
    moco: Variables
    optimiser: Any = flax.struct.field(pytree_node=False, default=None)

    train_step = train_step

    @property
    def memory(self) -> Variables:
        return self.moco

    @property
    def own_optimiser(self) -> bool:
        """Whether the optimiser is a caller's, and not the config's."""
        return isinstance(self.optimiser, OwnOptimiser)

    @property
    def is_finite(self) -> bool:
        """Of a fetched state. A caller's optimiser may hold infinity, as its best loss or as a limit."""
        strict = replace(self, opt_state=None) if self.own_optimiser else self
        return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(strict)) and not any(
            np.isnan(leaf).any() for leaf in jax.tree.leaves(self.opt_state)
        )

    def remembering(self, memory: Variables) -> "TrainState":
        return replace(self, moco=memory)

    def random_key(self, config: Config, stream: int) -> Array:
        """A key that depends on the seed, the step and the number `stream`, and not on the device."""
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(config.seed), self.step), stream)

    def encode(
        self, config: Config, encoder: Variables, batch: Batch, view: int, streams: tuple[int, int]
    ) -> Array:
        """One view as in training, under the parameters `encoder`, such as those of MoCo's key encoder."""
        inputs = _augmented(self, config, batch, view, streams)
        return _encoded(self, config, encoder, inputs, config.accumulate)
