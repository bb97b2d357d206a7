"""Momentum contrast: a query must pick its own key from other photos' keys."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from evit_base.errors import EvitError
from evit_jax.models.encoder import Variables, unit
from evit_jax.objectives.objective import AXIS, Batch, Metrics, ObjectiveConfig, RunConfig, State
from evit_jax.settings import setting


@dataclass(frozen=True)
class MocoConfig(ObjectiveConfig):
    """Momentum contrast, which needs no labels."""

    kind: ClassVar[str] = "moco"
    supervised: ClassVar[bool] = False
    views: ClassVar[int] = 2
    encoder_copies: ClassVar[tuple[str, ...]] = ("key_encoder",)
    unsaved: ClassVar[tuple[str, ...]] = ("photos",)
    queue_size: int = setting(4096, "Earlier keys that are kept as negatives: one step's or more.", above=0)
    momentum: float = setting(0.99, "The share of the key encoder that a step leaves as it is.", most=1)
    temperature: float = setting(0.1, "Divides the cosines.", above=0)
    symmetric: bool = setting(False, "Each view serves as query and as key, and the two losses are summed.")
    batch_negatives: bool = setting(True, "The batch's other images are negatives beside the queue.")
    shuffle_key_huffman: bool = setting(False, "Keys get another image's Huffman counts, as in the baseline.")
    neighbours: int = setting(0, "A positive may be any of this many nearest training photos.")
    mask_own_keys: bool = setting(False, "A photo's old keys in the queue are not its negatives.", late=True)

    def memory(self, config: RunConfig, key: Array, encoder: Variables) -> Variables:
        """The key encoder, the queue, where its next key goes, and the photo that each key is of."""
        if self.queue_size < (count := config.batch_size * self.trained_views):
            raise EvitError(
                f"{self.kind}.queue_size is {self.queue_size} but one step makes {count} keys: "
                f"raise {self.kind}.queue_size or lower batch_size"
            )
        queue = unit(jax.random.normal(key, (self.queue_size, config.model.width)))
        photos = {"photos": np.full(self.queue_size, -1, np.int32)} if self.mask_own_keys else {}
        return {"key_encoder": encoder, "queue": queue, "pointer": np.int32(0)} | photos

    def step(self, config: RunConfig, state: State, batch: Batch) -> tuple[State, Metrics]:
        """Moves the key encoder, contrasts queries with keys, and only then adds those keys to the queue."""
        memory, key_views = state.memory, [0, 1] if self.symmetric else [1]
        key_encoder = optax.incremental_update(
            state.params["encoder"], memory["key_encoder"], 1 - self.momentum
        )
        keys = jnp.stack([self._keys(config, state, key_encoder, batch, view) for view in key_views], 1)
        photos = batch.owners if self.mask_own_keys else batch.owners[:, :1]
        new_keys, new_photos = _from_all_devices(keys, jnp.stack([photos[:, -view] for view in key_views], 1))

        queue, queued = memory["queue"], memory.get("photos", jnp.full(self.queue_size, -1))
        count = config.batch_size if self.batch_negatives else 0
        negatives = [
            (jnp.concatenate([some[:count], queue]), jnp.concatenate([owners[:count], queued]))
            for some, owners in zip(new_keys, new_photos, strict=True)
        ]
        batch = batch._replace(arrays=batch.arrays | {"keys": keys, "photos": photos})
        state, metrics = state.train_step(config, batch, negatives=negatives)

        places = (memory["pointer"] + jnp.arange(new_photos.size)) % self.queue_size
        memory = memory | {
            "key_encoder": key_encoder,
            "queue": queue.at[places].set(jnp.concatenate(new_keys), unique_indices=True),
            "pointer": (places[-1] + 1) % self.queue_size,
        }
        if self.mask_own_keys:
            memory["photos"] = queued.at[places].set(new_photos.ravel(), unique_indices=True)
        return state.remembering(memory), metrics

    def example_loss(self, config: RunConfig, head: Variables, encoded: Array, labels: Array) -> Array:
        """Each view's query against the other view's key. No key of the query's own photo is a negative."""
        losses, pairs = [], zip(encoded.swapaxes(0, 1)[::-1], head["keys"].swapaxes(0, 1), strict=True)
        for (queries, keys), (negatives, owners) in zip(pairs, head["negatives"], strict=True):
            own = (head["photos"][:, :, None] == owners[None, None]).any(axis=1)
            losses += [
                info_nce(queries[:, :dim], keys[:, :dim], negatives[:, :dim], self.temperature, own)
                for dim in config.model.dims
            ]
        return jnp.stack(losses).sum(axis=0) / len(config.model.dims)

    def _keys(self, config: RunConfig, state: State, encoder: Variables, batch: Batch, view: int) -> Array:
        """One view through the key encoder: augmented as its query is, and under other dropout."""
        if self.shuffle_key_huffman:
            order = jax.random.permutation(state.random_key(config, 6 + view), config.batch_size)
            own = order.reshape(-1, len(batch.huffman))[jax.lax.axis_index(AXIS)]
            batch = batch._replace(huffman=jax.lax.all_gather(batch.huffman, AXIS, tiled=True)[own])
        return unit(state.encode(config, encoder, batch, view, (4 + view, self.streams(view)[1])))

    def streams(self, view: int) -> tuple[int, int]:
        return view, 2 + view

    @property
    def trained_views(self) -> int:
        return 2 if self.symmetric else 1

    @property
    def passes(self) -> int:
        return 4 * self.trained_views

    def cautions(self, config: RunConfig, has_views: bool | None) -> list[str]:
        if not config.model.matches_on_counts or self.shuffle_key_huffman or self.neighbours or has_views:
            return []
        return [
            f"{'unless the features have views, ' if has_views is None else ''}a query and its key share "
            "their Huffman counts, so the model will match on those and learn little else: use a vit-moco "
            "config, or --set moco.shuffle_key_huffman=true as the authors' code does"
        ]

    def size_cautions(self, config: RunConfig, photos: int) -> list[str]:
        if self.mask_own_keys or self.queue_size <= photos * self.trained_views:
            return []
        return [
            f"the queue of {self.queue_size:,} keys outlasts the {photos:,} training photos, so a photo's "
            "own old keys are its negatives: --set moco.mask_own_keys=true"
        ]


def info_nce(
    queries: Float[Array, "batch width"],
    positives: Float[Array, "batch width"],
    negatives: Float[Array, "count width"],
    temperature: float = 0.1,
    excluded: Bool[Array, "batch count"] | None = None,
) -> Float[Array, " batch"]:
    """MoCo's loss: -log(exp(q.k+ / t) / (exp(q.k+ / t) + sum of exp(q.k- / t))), on cosines.

    `excluded` marks the pairs of query and negative that do not count.
    """
    queries = unit(queries)
    positive = jnp.sum(queries * unit(positives), axis=-1) / temperature
    negative = queries @ unit(negatives).T / temperature
    if excluded is not None:
        negative = jnp.where(excluded, -1e9, negative)
    return jnp.logaddexp(positive, jax.nn.logsumexp(negative, axis=-1)) - positive


def _from_all_devices(
    keys: Float[Array, "share views width"], photos: Int[Array, "share views"]
) -> tuple[Float[Array, "views batch width"], Int[Array, "views batch"]]:
    """The whole batch's keys and photos, in one collective: the keys travel as bits."""
    bits = jax.lax.bitcast_convert_type
    both = jnp.concatenate([bits(keys, jnp.int32), photos[..., None]], axis=2)
    both = jax.lax.all_gather(both, AXIS, tiled=True).swapaxes(0, 1)
    return bits(both[..., :-1], jnp.float32), both[..., -1]
