"""The JAX code, and the twin, against numbers that the baseline itself produced."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from evit_jax.baseline.checkpoints import model_state, state_model
from evit_jax.objectives.arcface import arcface_logits
from evit_jax.training.parallel import Parallel
from evit_jax.training.run import initial_state


def encode(config, params, expected):
    return jax.jit(config.build().apply)({"params": params}, expected["lengths"], expected["huffman"])


def test_embeddings_and_logits(their_state, expected):
    model = state_model(their_state("arcface"))
    encoded = encode(model.config, model.variables["params"], expected)
    assert_allclose(encoded, expected["embeddings"], atol=1e-4, rtol=0)
    logits = arcface_logits(encoded, model.head["centres"], expected["labels"], 32, 0.4)
    assert_allclose(logits, expected["arcface_logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("objective", "batching"),
    [
        ("moco", "whole"),
        ("arcface", "auto"),
        pytest.param("moco", "auto", marks=pytest.mark.thorough),
        pytest.param("arcface", "whole", marks=pytest.mark.thorough),
    ],
)
def test_three_steps(objective, batching, parity_run, expected):
    config, model, batch = parity_run
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, batching=batching))
    parallel = Parallel(config, jax.devices()[:2])
    state, losses = parallel.copies(initial_state(config, 5, init=model)), []
    for _ in range(3):
        state, metrics = parallel.step(state, parallel.shares(batch))
        losses.append(parallel.fetch(metrics)["loss"])
    state = parallel.fetch(state)
    assert_allclose(losses, expected[f"{objective}_losses"], atol=1e-3, rtol=0)
    after = encode(config.model, state.params["encoder"], expected)
    assert_allclose(after, expected[f"{objective}_embeddings_after"], atol=1e-3, rtol=0)
    if objective == "moco":
        assert_allclose(state.moco["queue"].T, expected["moco_queue_after"], atol=1e-3, rtol=0)


def test_the_twins_three_steps(objective, parity_run, expected):
    pytest.importorskip("torch")
    from evit_jax.baseline.twin import Twin

    config, model, batch = parity_run
    twin = Twin(config, model)
    inputs = twin.tensor(expected["lengths"]), twin.tensor(expected["huffman"])
    assert_allclose(twin.embed(*inputs), expected["embeddings"], atol=1e-4, rtol=0)
    losses = [twin.step(*twin.tensors(batch)) for _ in range(3)]
    assert_allclose(losses, expected[f"{objective}_losses"], atol=1e-3, rtol=0)
    assert_allclose(twin.embed(*inputs), expected[f"{objective}_embeddings_after"], atol=1e-3, rtol=0)


def test_a_state_dict_comes_back_unchanged(objective, their_state):
    state = their_state(objective)
    back = model_state(state_model(state))
    assert set(back) == set(state)
    for name, array in state.items():
        np.testing.assert_array_equal(back[name], array, strict=True)
