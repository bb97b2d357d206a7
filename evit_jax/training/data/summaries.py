"""Work on an encoder's summaries of the training images that is done once, before the first step."""

import dataclasses
from functools import partial

import numpy as np

from evit_jax.models.encoder import EncoderConfig, Variables, in_chunks
from evit_jax.models.nearest import nearest
from evit_jax.training.config import Config
from evit_jax.training.data.examples import STATISTICS_SAMPLE, Examples, fit_statistics, sample_rows
from evit_jax.training.hosts import shared_out, together
from input_pipeline.records import FeatureStore

CACHE_BYTES = 1 << 29
_READ = 1024


def caches_summaries(config: Config, rows: int, trained: int) -> bool:
    """Whether a run that trains on `trained` of a store's `rows` keeps their summaries."""
    useful = config.steps * config.batch_size > trained and config.augment.keeps_summary(config.model)
    return useful and 0 < 4 * rows * config.model.summary_width <= CACHE_BYTES


def neighbour_count(config: Config, photos: int) -> int:
    """In a small collection, a photo's nearest others are seldom of its kind."""
    return min(config.goal.neighbours, photos // 20)


def with_summaries(examples: Examples, store: FeatureStore, statistics: Variables) -> Examples:
    """Adds the objective's neighbours, and a cache of the summaries where that saves time.

    Every host calls it, and does its share.
    """
    config, encoder, photos = examples.config, examples.config.model, np.arange(len(examples.labels))
    cache = None
    if caches_summaries(config, len(store.catalogue.ids), len(examples.rows)):
        cache = np.zeros((len(store.catalogue.ids), encoder.summary_width), np.float32)
        rows = np.sort(examples.rows)
        cache[rows] = shared_out(partial(_summaries, encoder, statistics, store), rows)
    neighbours = photos[:, None]
    if count := neighbour_count(config, len(photos)):
        vectors = _likenesses(examples, store, statistics, cache)
        others = shared_out(lambda own: nearest(vectors, count, own).astype(np.int32), photos)
        neighbours = np.column_stack([photos, others])
    return dataclasses.replace(examples, neighbours=neighbours, summaries=cache)


def _likenesses(
    examples: Examples, store: FeatureStore, statistics: Variables, cache: np.ndarray | None
) -> np.ndarray:
    config, rows = examples.config, store.catalogue.photos[examples.rows[examples.starts[:-1]]]
    guide = config.goal.guide(config.model)
    if guide is not config.model:
        guided = dataclasses.replace(examples, config=dataclasses.replace(config, model=guide))
        with together():
            statistics = fit_statistics(guided, store)
    elif cache is not None:
        return guide.likeness(statistics, cache[rows])
    return shared_out(lambda own: guide.likeness(statistics, _summaries(guide, statistics, store, own)), rows)


def training_vote(examples: Examples, store: FeatureStore, statistics: Variables) -> Variables | None:
    """The encoder's vote, if it has one. It follows from the seed, so no checkpoint holds it."""
    encoder, catalogue, cache = examples.config.model, store.catalogue, examples.summaries
    if not (examples.config.supervised and encoder.votes(len(examples.classes))):
        return None
    photos, views = sample_rows(examples, store)
    rows = np.sort(np.concatenate([photos, views])[:STATISTICS_SAMPLE])
    summaries = _summaries(encoder, statistics, store, rows) if cache is None else cache[rows]
    labels = np.asarray(catalogue.labels)[catalogue.photos[rows]][:, None] == examples.classes[None]
    owners = np.searchsorted(rows, catalogue.photos[rows])
    return encoder.fit_vote(summaries, owners, labels, len(photos) / len(examples.labels))


def _summaries(
    encoder: EncoderConfig, statistics: Variables, store: FeatureStore, rows: np.ndarray
) -> np.ndarray:
    batches = store.stream(rows[start : start + _READ] for start in range(0, len(rows), _READ))
    summarise = encoder.summarise
    return np.concatenate([in_chunks(summarise, statistics, batch.lengths) for batch in batches])
