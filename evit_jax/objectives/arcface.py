"""ArcFace: pulls each image towards its class's centre, by an angular margin."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from evit_jax.models.encoder import Variables, unit
from evit_jax.objectives.objective import ObjectiveConfig, RunConfig
from evit_jax.settings import setting


@dataclass(frozen=True)
class ArcFaceConfig(ObjectiveConfig):
    """ArcFace, which needs labels."""

    kind: ClassVar[str] = "arcface"
    scale: float = setting(32.0, "Multiplies the cosines to the centres.", above=0)
    margin: float = setting(
        0.4, "Is added to the angle to the own centre.", below=math.pi / 2, unit="radians"
    )
    label_smoothing: float = setting(0.0, "The share of the target that is spread over all classes.", below=1)

    def head(self, config: RunConfig, key: Array, classes: int) -> Variables:
        return {"centres": unit(jax.random.normal(key, (classes, config.model.width)))}

    def example_loss(self, config: RunConfig, head: Variables, encoded: Array, labels: Array) -> Array:
        settings = self.scale, self.margin, self.label_smoothing
        losses = [
            arcface_loss(encoded[:, 0, :dim], head["centres"][:, :dim], labels, *settings)
            for dim in config.model.dims
        ]
        return jnp.stack(losses).mean(axis=0)

    def streams(self, view: int) -> tuple[int, int]:
        return 4 * view, 4 * view + 2


def arcface_loss(
    embeddings: Float[Array, "batch width"],
    centres: Float[Array, "classes width"],
    labels: Int[Array, " batch"],
    scale: float = 32.0,
    margin: float = 0.4,
    label_smoothing: float = 0.0,
) -> Float[Array, " batch"]:
    """The cross-entropy of `arcface_logits`, with `label_smoothing` of the target spread over all classes."""
    targets = optax.smooth_labels(jax.nn.one_hot(labels, len(centres)), label_smoothing)
    return optax.softmax_cross_entropy(arcface_logits(embeddings, centres, labels, scale, margin), targets)


def arcface_logits(
    embeddings: Float[Array, "batch width"],
    centres: Float[Array, "classes width"],
    labels: Int[Array, " batch"],
    scale: float,
    margin: float,
) -> Float[Array, "batch classes"]:
    """s * cos(angle + m) for the true class and s * cos(angle) for the others.

    Past an angle of pi - m that would rise again, so there the logit is s * (cos - m * sin(m)).
    """
    cosine = unit(embeddings) @ unit(centres).T
    # The floor keeps the root's gradient finite at cosines of 1 and -1.
    sine = jnp.sqrt(jnp.maximum(1 - cosine**2, 1e-12))
    widened = cosine * math.cos(margin) - sine * math.sin(margin)
    widened = jnp.where(cosine > math.cos(math.pi - margin), widened, cosine - margin * math.sin(margin))
    return scale * jnp.where(jax.nn.one_hot(labels, len(centres), dtype=bool), widened, cosine)
