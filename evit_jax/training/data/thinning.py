"""Picks on the host the blocks that a step would pick, so that only those travel to the devices."""

from functools import cache
from typing import Any

import jax
import numpy as np

from evit_jax.models.sampling import ranked_blocks
from evit_jax.objectives.augment import AugmentConfig
from evit_jax.objectives.step import Batch, example_keys
from evit_jax.training.config import Config
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS


def blocks_sent(config: Config, sources: int, summarised: bool) -> int:
    """The blocks that are sent for each encoding of an example, or 0 if whole images are."""
    blocks = max(_count(phase, summarised) for phase in _phases(config))
    useful = blocks < BLOCKS and blocks * len(config.goal.encodings) in range(1, sources * BLOCKS)
    return blocks if useful and config.augment == AugmentConfig() else 0


def thinned(config: Config, batch: Batch, step: int, first: int) -> Batch:
    """`batch` with only the blocks that `step` reads. `first` is its place in the global batch."""
    count, sources = batch.huffman.shape[:2]
    if not (blocks := blocks_sent(config, sources, batch.summaries is not None)):
        return batch
    encoder = _phases(config)[0 if step < config.closing_step else -1]
    shown, examples = {}, np.arange(count)
    with jax.default_device(_host()):
        for view, use in config.goal.encodings:
            lengths = batch.lengths[:, min(view, sources - 1)]
            places = _places(encoder, lengths, _keys(config.seed, step, use, first + examples))
            # Both phases of a run are one program, so the one that reads fewer blocks gets some twice.
            places = np.pad(places, ((0, 0), (0, blocks - places.shape[1])), "edge")
            shown[use] = lengths[examples[:, None], places]
    return batch._replace(lengths=shown)


def batch_shapes(config: Config, sources: int, summarised: bool) -> Batch:
    """What a step is given, as shapes."""

    def each(dtype: type, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((config.batch_size, *shape), dtype)

    blocks = blocks_sent(config, sources, summarised)
    shown = {use: each(np.uint8, blocks, LENGTHS) for _, use in config.goal.encodings}
    return Batch(
        shown if blocks else each(np.uint8, sources, BLOCKS, LENGTHS),
        each(np.int32, sources, HUFFMAN),
        each(np.int32, *[sources] * (config.goal.labels_each_source and sources > 1)),
        each(np.float32, sources, config.model.summary_width) if summarised else None,
    )


_keys = jax.jit(example_keys, static_argnums=0)
_places = jax.jit(
    lambda encoder, lengths, keys: encoder.pick_blocks(ranked_blocks(lengths), keys, True), static_argnums=0
)


@cache
def _count(encoder: Any, summarised: bool) -> int:
    ranks = np.zeros((1, BLOCKS), np.int16)
    places = jax.eval_shape(lambda: encoder.pick_blocks(ranks, _keys(0, 0, 0, np.arange(1)), summarised))
    return BLOCKS if places is None else places.shape[1]


def _phases(config: Config) -> list[Any]:
    share, closing = config.model.closing
    return [config.model, closing] if share else [config.model]


@cache
def _host() -> Any:
    """On an accelerator, the keys would wait behind the steps that are queued."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None
