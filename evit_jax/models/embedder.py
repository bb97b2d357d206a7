"""Runs a model over any number of inputs, on every local device. JAX is imported when one is made."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from evit_base.errors import EvitError
from evit_jax.models.model import Model
from input_pipeline.records import Features, FeatureStore

if TYPE_CHECKING:
    import jax
    from jax.sharding import Mesh
    from jaxtyping import Float

# On a CPU, larger batches are slower: their buffers outgrow the allocator's pool and are paged in anew.
IMAGES_PER_CPU = 16
IMAGES_PER_ACCELERATOR = 128
_SMALL_BATCH_PER_DEVICE = 8
# More would only take memory.
_MOST_PER_DEVICE = 1024


class Runner:
    """Cuts any number of rows into batches, which the devices share. Several threads may call it at once.

    Args:
        function: Takes a mesh, `params` and the arrays of a batch, all placed as `over_rows` needs them.
        sizes: The rising sizes to which a batch is padded, so that few shapes are compiled. A single row
            is not padded, and goes to one device.
    """

    def __init__(self, function: Callable[..., jax.Array], params: Any, sizes: Sequence[int]) -> None:
        import jax

        devices = np.array(jax.local_devices())
        self._one, self._all = (jax.sharding.Mesh(some, ("rows",)) for some in (devices[:1], devices))
        self._function, self._sizes, self._lock = function, sizes, threading.Lock()
        self.set_params(params)

    def set_params(self, params: Any) -> None:
        """The other devices get their copies when a batch first needs them."""
        self._params = {self._one: _placed(params, self._one)}

    def __call__(self, *arrays: np.ndarray) -> Float[np.ndarray, "rows dim"]:
        count, full, results = len(arrays[0]), self._sizes[-1], []
        try:
            for start in range(0, count, full):
                results.append(self._start([array[start : start + full] for array in arrays]))
                # The devices work on one batch while the next is copied in; a longer queue only holds memory.
                results[-2:-1] = map(np.asarray, results[-2:-1])
            return np.concatenate(results)[:count]
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise EvitError(
                "a batch does not fit in the device's memory: give a smaller --batch-size"
            ) from error

    def _start(self, batch: list[np.ndarray]) -> Any:
        mesh = self._one if (count := len(batch[0])) == 1 else self._all
        with self._lock:
            if mesh not in self._params:
                self._params[mesh] = _placed(self._params[self._one], mesh)
        if 1 < count < (size := next(size for size in self._sizes if size >= count)):
            batch = [array[np.minimum(np.arange(size), count - 1)] for array in batch]
        return self._function(mesh, self._params[mesh], *_placed(batch, mesh, "rows"))


def batch_sizes(wanted: int | None, usual: int, most: int, smaller: Sequence[int]) -> list[int]:
    """A `Runner`'s sizes, up to `wanted` rows over all devices. The other arguments are one device's."""
    import jax

    devices = jax.local_device_count()
    full = usual if wanted is None else min(-(-wanted // devices), most)
    return [size * devices for size in smaller if size < full] + [full * devices]


def over_rows(function: Callable[..., jax.Array], mesh: Mesh, inputs: int = 1) -> jax.stages.Wrapped:
    """Compiles a function of parameters, which each device has whole, and of `inputs` that they share."""
    import jax

    whole, split = jax.P(), jax.P("rows")
    specs = (whole, *[split] * inputs)
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False))


def _placed(arrays: Any, mesh: Mesh, *axes: str) -> Any:
    import jax

    return jax.device_put(arrays, jax.NamedSharding(mesh, jax.P(*axes)))


class Embedder:
    """Turns features into unit vectors. Several threads may call one embedder at once.

    It compiles few shapes, each on first use: one image on one device, a small batch and a full batch.
    Only an unusually large batch size adds the powers of two below it.

    Args:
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

        if batch_size is not None and batch_size < 1:
            raise EvitError(f"the batch size is {batch_size}: give 1 or more")
        if isinstance(dtype, str) and not hasattr(jnp, dtype):
            raise EvitError(f"there is no number type {dtype!r}: give float32 or bfloat16")
        usual = IMAGES_PER_CPU if jax.local_devices()[0].platform == "cpu" else IMAGES_PER_ACCELERATOR
        smaller = (_SMALL_BATCH_PER_DEVICE, *(usual << doublings for doublings in range(7)))
        sizes = batch_sizes(batch_size, usual, _MOST_PER_DEVICE, smaller)
        self.model, self.dim, self.batch_size = model, model.check_dim(dim), sizes[-1]
        on = cache(partial(over_rows, partial(model.embed, dim=self.dim, dtype=jnp.dtype(dtype)), inputs=2))
        self._runner = Runner(lambda mesh, *inputs: on(mesh)(*inputs), model.variables, sizes)

    def set_variables(self, variables: Any) -> None:
        """Embeds with other weights of the same shapes from now on, without compiling again."""
        self._runner.set_params(variables)

    def __call__(self, features: Features) -> Float[np.ndarray, "images dim"]:
        if not len(features.lengths):
            return np.empty((0, self.dim), np.float32)
        return self.model.check_vectors(self._runner(*features))

    def embed_rows(self, store: FeatureStore, rows: np.ndarray) -> Float[np.ndarray, "rows dim"]:
        """The embeddings of some rows of a store."""
        batches = np.split(rows, range(self.batch_size, len(rows), self.batch_size))
        return np.concatenate([self(features) for features in store.stream(batches)])
