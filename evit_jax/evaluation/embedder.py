"""Runs a model over any number of images, on every local device. JAX is imported when one is made."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from evit_base.errors import EvitError
from evit_jax.models.model import Model
from input_pipeline.records import Features, FeatureStore

if TYPE_CHECKING:
    import jax
    from jaxtyping import Float

# On a CPU, larger batches are slower: their buffers outgrow the allocator's pool and are paged in anew.
IMAGES_PER_CPU = 16
IMAGES_PER_ACCELERATOR = 128
_SMALL_BATCH_PER_DEVICE = 8
# More would only take memory.
_MOST_PER_DEVICE = 1024


class Embedder:
    """Turns features into unit vectors. Several threads may call one embedder at once.

    It compiles few shapes, each on first use: one image on one device, a small batch and a full batch.
    Other counts are cut up and padded. Only an unusually large batch size adds the powers of two below it.

    Args:
        model: The encoder.
        dim: One of `model.dims`; None is the full width.
        batch_size: Images in one call over all devices, rounded up to a multiple of their number. A
            device takes at most 1,024.
        dtype: What the model computes in, `float32` or `bfloat16`. The result is always float32.
    """

    def __init__(
        self, model: Model, dim: int | None = None, batch_size: int | None = None, dtype: str = "float32"
    ) -> None:
        import jax
        import jax.numpy as jnp
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        if batch_size is not None and batch_size < 1:
            raise EvitError(f"the batch size is {batch_size}: give 1 or more")
        if isinstance(dtype, str) and not hasattr(jnp, dtype):
            raise EvitError(f"there is no number type {dtype!r}: give float32 or bfloat16")
        devices = jax.local_devices()
        usual = IMAGES_PER_CPU if devices[0].platform == "cpu" else IMAGES_PER_ACCELERATOR
        per_device = usual if batch_size is None else min(-(-batch_size // len(devices)), _MOST_PER_DEVICE)
        self.model = model
        self.dim = model.check_dim(dim)
        self.batch_size = per_device * len(devices)
        sizes = (_SMALL_BATCH_PER_DEVICE, *(usual << doublings for doublings in range(7)))
        self._sizes = [size * len(devices) for size in sizes if size < per_device] + [self.batch_size]

        mesh = Mesh(np.array(devices), ("images",))
        whole, split = PartitionSpec(), PartitionSpec("images")
        embed = partial(model.embed, dim=self.dim, dtype=jnp.dtype(dtype))
        self._replicated, self._split = NamedSharding(mesh, whole), NamedSharding(mesh, split)
        self._embed_one = jax.jit(embed)
        self._embed_many = jax.jit(
            jax.shard_map(embed, mesh=mesh, in_specs=(whole, split, split), out_specs=split, check_vma=False)
        )
        self.set_variables(model.variables)

    def set_variables(self, variables: Any) -> None:
        """Embeds with other weights of the same shapes from now on, without compiling again."""
        import jax

        self._variables = jax.device_put(variables, self._replicated)
        self._first_device_variables = jax.tree.map(lambda leaf: leaf.addressable_data(0), self._variables)

    def __call__(self, features: Features) -> Float[np.ndarray, "images dim"]:
        count = len(features.lengths)
        if count == 1:
            return self.model.check_vectors(
                np.array(self._embed_one(self._first_device_variables, *features))
            )
        embeddings = np.empty((count, self.dim), np.float32)
        # The devices work on one batch while the next is copied in; a longer queue would only hold memory.
        running: list[tuple[slice, jax.Array]] = []
        try:
            for start in range(0, count, self.batch_size):
                rows = slice(start, min(start + self.batch_size, count))
                running.append((rows, self._start(Features(features.lengths[rows], features.huffman[rows]))))
                if len(running) == 2:
                    _collect(*running.pop(0), embeddings)
            for rows, result in running:
                _collect(rows, result, embeddings)
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise EvitError(
                "a batch does not fit in the device's memory: give a smaller --batch-size"
            ) from error
        return self.model.check_vectors(embeddings)

    def embed_rows(self, store: FeatureStore, rows: np.ndarray) -> Float[np.ndarray, "rows dim"]:
        """The embeddings of some rows of a store."""
        batches = np.split(rows, range(self.batch_size, len(rows), self.batch_size))
        return np.concatenate([self(features) for features in store.stream(batches)])

    def _start(self, batch: Features) -> jax.Array:
        import jax

        count = len(batch.lengths)
        size = next(size for size in self._sizes if size >= count)
        if count < size:
            repeat_last = np.minimum(np.arange(size), count - 1)
            batch = Features(batch.lengths[repeat_last], batch.huffman[repeat_last])
        return self._embed_many(self._variables, *jax.device_put(batch, self._split))


def _collect(rows: slice, padded: jax.Array, embeddings: Float[np.ndarray, "images dim"]) -> None:
    embeddings[rows] = np.asarray(padded)[: rows.stop - rows.start]
