"""A local index for a process that will ask it one thing."""

from functools import cached_property

from evit_jax.evaluation.one_image import OneImageEmbedder
from evit_jax.search.index import Index


class OneQueryIndex(Index):
    """It starts without JAX, and so answers its first query far sooner, and any others more slowly."""

    @cached_property
    def embedder(self) -> OneImageEmbedder:  # type: ignore[override]
        return OneImageEmbedder(self.model, self.dim)
