import dataclasses

import jax
import numpy as np
import pytest

from evit_base.errors import EvitError
from evit_jax.objectives.moco import MocoConfig
from evit_jax.objectives.objective import Batch
from evit_jax.training.config import Config
from evit_jax.training.optimiser import OptimiserConfig
from evit_jax.training.parallel import Parallel
from evit_jax.training.run import initial_state, state_model
from input_pipeline.records import Tags
from tests.training.linear import LinearConfig

MODEL = LinearConfig(width=8)


def moco(**settings):
    """It takes one image at a time, as a CPU does with the paper's ViT."""
    optimiser = OptimiserConfig("sgd", 0.5, warmup=0.0, decay="constant")
    return Config(
        "moco", batch_size=3, accumulate=3, model=MODEL, optimiser=optimiser, moco=MocoConfig(**settings)
    )


def batch(seed, photos=(0, 1, 2)):
    random = np.random.default_rng(seed)
    lengths = random.integers(0, 9, (3, 2, 384, 128), dtype=np.uint8)
    photos = np.array(photos, np.int32)
    return Batch(lengths, random.integers(0, 99, (3, 2, 522), dtype=np.int32), photos, photos[:, None])


def on_one_device(config):
    parallel = Parallel(config, jax.devices()[:1])
    return lambda state, batch: parallel.fetch(parallel.step(parallel.copies(state), parallel.shares(batch)))


@jax.jit
def embed(params, lengths, huffman):
    encoded = MODEL.build().apply({"params": params}, lengths, huffman)
    return encoded / jax.numpy.linalg.norm(encoded, axis=1, keepdims=True)


def embed_view(params, examples, view):
    return np.asarray(embed(params, examples.lengths[:, view], examples.huffman[:, view]))


def test_the_queue_wraps_when_its_size_is_no_multiple_of_the_batch():
    config = moco(queue_size=7, momentum=0.9)
    step, state = on_one_device(config), initial_state(config, 0)
    expected, pointer = np.array(state.memory["queue"]), 0
    for seed in range(5):
        moved = jax.tree.map(
            lambda k, q: 0.9 * k + 0.1 * q, state.memory["key_encoder"], state.params["encoder"]
        )
        for key in embed_view(moved, batch(seed), 1):
            expected[pointer], pointer = key, (pointer + 1) % 7
        state, _ = step(state, batch(seed))
        np.testing.assert_allclose(state.memory["queue"], expected, atol=1e-5)
        assert state.memory["pointer"] == pointer


@pytest.mark.parametrize(("symmetric", "batch_negatives"), [(False, False), (True, False), (True, True)])
def test_a_steps_own_keys_are_never_among_its_negatives(symmetric, batch_negatives):
    """The queue counts as it stood before the step; of the batch, only other photos may count."""
    config = moco(queue_size=7, symmetric=symmetric, batch_negatives=batch_negatives)
    state, examples = initial_state(config, 0), batch(0, photos=(4, 9, 4))
    views = [embed_view(state.params["encoder"], examples, view) for view in (0, 1)]
    expected = 0.0
    for queries, keys in [views, views[::-1]][: 1 + symmetric]:
        for query, key, photo in zip(queries, keys, examples.labels, strict=True):
            others = keys[(examples.labels != photo) & batch_negatives]
            odds = np.exp(np.vstack([key, others, state.memory["queue"]]) @ query / 0.1)
            expected -= np.log(odds[0] / odds.sum()) / 3
    _, metrics = on_one_device(config)(state, examples)
    assert metrics["loss"] == pytest.approx(expected, abs=1e-4)


def test_a_photos_old_keys_are_masked_in_the_queue():
    config = moco(queue_size=7, batch_negatives=False, mask_own_keys=True, momentum=1.0)
    step, start = on_one_device(config), initial_state(config, 0)
    state, examples = step(start, batch(0, photos=(4, 9, 5)))[0], batch(1, photos=(9, 2, 4))
    assert state.memory["photos"].tolist() == [4, 9, 5, -1, -1, -1, -1]
    queries, keys = (
        embed_view(state.params["encoder"], examples, 0),
        embed_view(start.params["encoder"], examples, 1),
    )
    expected = 0.0
    for query, key, own in zip(queries, keys, ([1], [], [0]), strict=True):
        odds = np.exp(np.vstack([key, np.delete(state.memory["queue"], own, axis=0)]) @ query / 0.1)
        expected -= np.log(odds[0] / odds.sum()) / 3
    assert step(state, examples)[1]["loss"] == pytest.approx(expected, abs=1e-4)


def test_a_queue_smaller_than_one_steps_keys_is_refused():
    with pytest.raises(EvitError, match="queue_size is 5 but one step makes 6 keys"):
        initial_state(moco(queue_size=5, symmetric=True), 0)


def test_init_keeps_the_weights_and_names_a_difference():
    config = moco(queue_size=7)
    model = state_model(config, initial_state(config, 0), Tags("paper", 100))
    tuning = dataclasses.replace(config, objective="arcface", seed=1)
    adopted = initial_state(tuning, 3, init=model).params["encoder"]
    jax.tree.map(np.testing.assert_array_equal, adopted, model.variables["params"])
    with pytest.raises(EvitError, match=r"model\.width=8"):
        initial_state(dataclasses.replace(tuning, model=dataclasses.replace(MODEL, width=4)), 3, init=model)


def test_the_rate_warms_up_and_then_follows_a_cosine():
    rates = OptimiserConfig(learning_rate=2.0, warmup=0.2).schedule(100, 128)(np.arange(100))
    np.testing.assert_allclose(rates[:20], np.arange(1, 21) / 10, rtol=1e-5)
    np.testing.assert_allclose(rates[20:], 1 + np.cos(np.pi * np.arange(80) / 80), atol=1e-5)


@pytest.mark.parametrize(("name", "expected"), [("sgd", 4.0), ("adamw", 2.0)])
def test_the_rate_grows_with_the_batch(name, expected):
    assert OptimiserConfig(name, 1.0, reference_batch=64).peak_rate(256) == expected
