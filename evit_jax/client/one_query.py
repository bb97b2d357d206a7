"""A local index for a process that will ask it one thing."""

from functools import cached_property

from evit_jax.evaluation.one_image import OneImageEmbedder
from evit_jax.jpeg.header import DEFAULT_QUALITY, DEFAULT_SCHEME
from evit_jax.search.index import Index
from input_pipeline.records import Tags


class OneQueryIndex(Index):
    """It starts without JAX, and so answers its first query far sooner, and any others more slowly."""

    @cached_property
    def embedder(self) -> OneImageEmbedder:  # type: ignore[override]
        return OneImageEmbedder(self.model, self.dim)

    @property
    def query_tags(self) -> Tags:
        held = self.tags
        scheme = "paper" if self.model.outline.uses_positions else held.scheme or DEFAULT_SCHEME
        return Tags(scheme, held.quality or self.model.tags.quality or DEFAULT_QUALITY)
