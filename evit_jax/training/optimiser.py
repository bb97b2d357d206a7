"""The optimiser and its learning-rate schedule."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from evit_base.errors import EvitError
from evit_jax.settings import Section, setting


@dataclass(frozen=True)
class OptimiserConfig(Section):
    """The optimiser and its schedule, which is laid out in fractions of the run."""

    section: ClassVar[str] = "optimiser"
    name: Literal["sgd", "adamw", "muon"] = setting("adamw", "Muon orthogonalises each matrix's update.")
    learning_rate: float = setting(3e-3, "The peak, at `reference_batch`.")
    reference_batch: int = setting(0, "If set, the rate grows with the batch: as its root, or for SGD as it.")
    momentum: float = setting(0.9, "SGD's and Muon's momentum, or Adam's first beta.", most=1)
    weight_decay: float = setting(0.1, "Of every weight under SGD, and otherwise of matrices.")
    warmup: float = setting(0.1, "The fraction of the run over which the rate rises from zero.", most=1)
    decay: Literal["cosine", "constant", "linear"] = setting("cosine", "How the rate falls after that.")
    horizon: float = setting(1.0, "Where the decay reaches zero, as a multiple of the run's length.", above=0)
    stairs: int = setting(0, "If set, the rate changes only this many times in the run.")
    clip: float = setting(0.0, "If set, the largest global gradient norm.")

    def peak_rate(self, batch_size: int) -> float:
        """The configured rate, scaled to the batch size: in proportion for SGD, else by the root."""
        growth = batch_size / (self.reference_batch or batch_size)
        return self.learning_rate * growth ** (1.0 if self.name == "sgd" else 0.5)

    def schedule(self, steps: int, batch_size: int) -> Callable[[ArrayLike], jax.Array]:
        """The rate at each step, counted from 0: a linear warm-up, then the decay."""
        peak, stairs = self.peak_rate(batch_size), min(self.stairs or steps, steps)

        def rate(step: ArrayLike) -> jax.Array:
            stair = jnp.floor((jnp.asarray(step) + 0.5) * (stairs / steps))
            rising = (stair + 1) / max(self.warmup * stairs, 1)
            along = jnp.clip((stair / stairs - self.warmup) / max(self.horizon - self.warmup, 1e-9), 0, 1)
            falling = {"cosine": (1 + jnp.cos(jnp.pi * along)) / 2, "linear": 1 - along}.get(self.decay, 1.0)
            return peak * jnp.minimum(rising, falling)

        return rate

    def build(self, steps: int, batch_size: int, dtype: str) -> optax.GradientTransformationExtraArgs:
        """SGD decays every weight through its gradient, as PyTorch's does; the others decay matrices only."""
        rate, decay = self.schedule(steps, batch_size), self.weight_decay
        clip = optax.clip_by_global_norm(self.clip) if self.clip else optax.identity()
        if self.name == "sgd":
            return optax.chain(clip, optax.add_decayed_weights(decay), optax.sgd(rate, self.momentum))
        if self.name == "muon":
            # Muon's matrix products are in the type of the gradients and the momentum. The model's is enough.
            rounded = optax.stateless_with_tree_map(lambda g, _: g.astype(dtype) if g.ndim == 2 else g)
            muon = optax.contrib.muon(rate, beta=self.momentum, weight_decay=decay, mu_dtype=dtype)
            return optax.chain(clip, rounded, muon)
        return optax.chain(clip, optax.adamw(rate, self.momentum, 0.99, weight_decay=decay, mask=_matrices))


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda array: array.ndim > 1, params)


class OwnOptimiser:
    """Any Optax transformation. Its state may hold any class, or random keys, so is kept as plain arrays."""

    def __init__(self, optimiser: optax.GradientTransformation) -> None:
        if not (hasattr(optimiser, "init") and hasattr(optimiser, "update")):
            raise EvitError(
                f"optimiser is {optimiser!r}: give an Optax transformation, such as optax.adam(1e-3)"
            )
        self._optimiser = optax.with_extra_args_support(optimiser)

    def init(self, params: Any) -> dict[str, Any]:
        return _numbered(self._optimiser.init(params))

    def update(self, gradients: Any, stored: Any, params: Any, **more: Any) -> tuple[Any, dict[str, Any]]:
        updates, state = self._optimiser.update(gradients, self._state(stored, params), params, **more)
        return updates, _numbered(state)

    def model_params(self, stored: Any, params: Any) -> Any:
        """A schedule-free optimiser takes its gradients at one point, and means the model to be another."""

        def is_schedule_free(node: Any) -> bool:
            return isinstance(node, optax.contrib.ScheduleFreeState)

        def is_masked(node: Any) -> bool:
            return isinstance(node, optax.MaskedNode)

        def averaged(state: Any, z: Any, y: Any) -> Any:
            return y if is_masked(z) else optax.contrib.schedule_free_eval_params(state._replace(z=z), y)

        for node in jax.tree.leaves(self._state(stored, params), is_schedule_free):
            if is_schedule_free(node):
                # Under `optax.partition`, it holds a placeholder for each weight that is another's.
                params = jax.tree.map(partial(averaged, node), node.z, params, is_leaf=is_masked)
        return jax.device_get(params)

    def _state(self, stored: Any, params: Any) -> Any:
        shapes, structure = jax.tree.flatten(jax.eval_shape(self._optimiser.init, params))
        leaves = [
            jax.random.wrap_key_data(stored[str(number)]) if _is_key(shape) else stored[str(number)]
            for number, shape in enumerate(shapes)
        ]
        return jax.tree.unflatten(structure, leaves)


def _numbered(state: Any) -> dict[str, Any]:
    leaves = (jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in jax.tree.leaves(state))
    return {str(number): leaf for number, leaf in enumerate(leaves)}


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
