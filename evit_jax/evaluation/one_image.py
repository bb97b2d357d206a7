"""An embedder for a process that has one image to embed, and so cannot wait for JAX to start."""

from functools import cached_property
from typing import Any

import numpy as np

from evit_jax.evaluation.embedder import Embedder
from evit_jax.models.memo import remembered
from evit_jax.models.model import Model
from evit_jax.models.replay import replay
from evit_jax.models.trees import flattened
from input_pipeline.records import Features


class OneImageEmbedder:
    """Gives `Embedder`'s vectors, to the rounding of float32, and the same with or without its cache.

    The model is traced once for this machine's cache, and NumPy runs the trace. What it cannot run, such as
    a plug-in or a batch, goes to `Embedder`.
    """

    def __init__(self, model: Model, dim: int | None = None) -> None:
        self.model, self.dim = model, model.check_dim(dim)

    def __call__(self, features: Features) -> np.ndarray:
        if len(features.lengths) != 1 or not self._program:
            return self._embedder(features)
        weights = {name: np.asarray(array) for name, array in flattened(self.model.variables).items()}
        return self.model.check_vectors(replay(self._program, weights | features._asdict()))

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self.model, self.dim)

    @cached_property
    def _program(self) -> dict[str, Any] | None:
        def traced() -> dict[str, Any] | None:
            from evit_jax.models.tracing import trace

            return trace(self.model, self.dim)

        if not self.model.outline.built_in:
            return None
        return remembered(["program", self.model.outline, self.model.fingerprint, self.dim], traced)
