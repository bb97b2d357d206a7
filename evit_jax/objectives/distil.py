"""Distillation: an embedding must point where a teacher's vector of the same photo does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from evit_base.errors import EvitError, printable_name
from evit_jax.models.encoder import Variables, unit
from evit_jax.models.fitting import fit_whitening, nearest
from evit_jax.objectives.objective import Files, ObjectiveConfig, RunConfig
from evit_jax.settings import setting

# More vectors would not move the principal components.
_MOST_FITTED = 50_000


@dataclass(frozen=True)
class DistilConfig(ObjectiveConfig):
    """Distillation from a file of embeddings, which needs no labels. The student needs no teacher later."""

    kind: ClassVar[str] = "distil"
    supervised: ClassVar[bool] = False
    teacher: str = setting("", "A file of embeddings, with one for each training photo's id.", late=True)
    components: int = setting(128, "The teacher's principal components that are learned.", above=0, late=True)
    power: float = setting(0.25, "Each is divided by its variance to this power.", most=0.5, late=True)
    smoothing: int = setting(0, "Each vector is averaged with this many nearest to it.", late=True)
    scale: float = setting(10.0, "Multiplies the loss.", above=0, late=True)

    def arrays(self, config: RunConfig, files: Files) -> Mapping[str, np.ndarray]:
        """Each file's vector. A view that has none of its own gets its photo's."""
        if not len(files.ids):
            return {"teacher": np.zeros((0, config.model.width), np.float32)}
        if not self.teacher:
            raise EvitError(
                f"{self.kind} needs a teacher: --set {self.kind}.teacher=FILE, as evit embed writes"
            )
        # Every config has this section, and only a run that distils needs the readers of embeddings.
        from evit_jax.evaluation.files import read_embeddings

        ids, vectors, _ = read_embeddings(self.teacher)
        name = printable_name(self.teacher)
        rows: dict[str, int] = {}
        for row, each in enumerate(ids.tolist()):
            if rows.setdefault(each, row) != row and not np.array_equal(vectors[rows[each]], vectors[row]):
                raise EvitError(f"the teacher {name} has two different vectors for {each!r}: keep one")
        if missing := sorted(set(files.photo_ids.tolist()) - rows.keys()):
            example = f", and its ids look like {str(ids[0])!r}" if len(ids) else ""
            raise EvitError(
                f"the teacher {name} has no vector for {len(missing):,} of the training photos, such as "
                f"{missing[0]!r}{example}: embed the cipher folder that the features are from"
            )
        pairs = zip(files.ids.tolist(), files.photo_ids.tolist(), strict=True)
        vectors = vectors[[rows[own if own in rows else photo] for own, photo in pairs]]
        if len(bad := files.ids[~(np.isfinite(vectors).all(axis=1) & vectors.any(axis=1))]):
            raise EvitError(
                f"the teacher {name} has a zero or non-finite vector for {str(bad[0])!r}: embed again"
            )
        return {"teacher": vectors}

    def fit_arrays(self, config: RunConfig, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Centres the vectors' directions, turns them onto their leading components, and smooths them."""
        vectors, width = arrays["teacher"], config.model.width
        if not len(vectors):
            return arrays
        # By the largest entry first, so that no square overflows.
        vectors = vectors / np.abs(vectors).max(axis=1, keepdims=True)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        if np.ptp(vectors, axis=0).max() < 1e-6:
            raise EvitError(
                f"the teacher {printable_name(self.teacher)} gives every photo one vector: use another"
            )
        components = min(self.components, width, vectors.shape[1])
        fitted = fit_whitening(vectors[:: 1 + len(vectors) // _MOST_FITTED], components, self.power)
        targets = (vectors - fitted["mean"]) @ fitted["matrix"]
        # In a small collection, a photo's nearest others are seldom of its kind.
        if count := min(self.smoothing, len(targets) // 100):
            targets /= np.maximum(np.linalg.norm(targets, axis=1, keepdims=True), 1e-12)
            targets = sum((targets[others] for others in nearest(targets, count).T), targets) / (count + 1)
        return {**arrays, "teacher": np.pad(targets, ((0, 0), (0, width - components)))}

    def example_loss(self, config: RunConfig, head: Variables, encoded: Array, labels: Array) -> Array:
        losses = [cosine_loss(encoded[..., :dim], head["teacher"][..., :dim]) for dim in config.model.dims]
        return self.scale * jnp.stack(losses).mean(axis=(0, 2))


def cosine_loss(
    embeddings: Float[Array, "*batch width"], targets: Float[Array, "*batch width"]
) -> Float[Array, "*batch"]:
    """One less the cosine between each embedding and its target."""
    return 1 - jnp.sum(unit(embeddings) * unit(targets), axis=-1)
