import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from evit_jax.models.embedder import Embedder
from evit_jax.models.model import Model
from input_pipeline.records import Features


def take(features, rows):
    return Features(features.lengths[rows], features.huffman[rows])


@pytest.fixture(scope="module")
def traced():
    """The batch size of each program that `embedder` has compiled, as one device sees it."""
    return []


@pytest.fixture(scope="module")
def embedder(model, traced):
    class CountingModel(Model):
        def embed(self, variables, lengths, *rest, **options):
            traced.append(len(lengths))
            return super().embed(variables, lengths, *rest, **options)

    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    return Embedder(CountingModel(**fields), batch_size=45)


def test_any_count_is_split_over_the_devices_in_three_shapes(embedder, traced, features, expected):
    assert jax.local_device_count() == 4
    assert embedder.batch_size == 48
    for count in (0, 1, 2, 31, 33, 48, 49, 130):
        embeddings = embedder(take(features, slice(count)))
        assert (embeddings.shape, embeddings.dtype) == ((count, 32), np.float32)
        np.testing.assert_allclose(embeddings, expected[:count], atol=1e-5)
    assert sorted(traced) == [1, 8, 12]


def test_threads_share_an_embedder(embedder, features, expected):
    with ThreadPoolExecutor(8) as pool:
        vectors = list(pool.map(lambda row: embedder(take(features, [row]))[0], range(64)))
    np.testing.assert_allclose(vectors, expected[:64], atol=1e-5)


@pytest.mark.parametrize("count", [1, 5])
def test_new_weights_take_effect_without_compiling(embedder, traced, model, features, expected, count):
    batch = take(features, slice(count))
    embedder(batch)
    compiled = len(traced)
    changed = {**model.variables, "params": jax.tree.map(np.negative, model.variables["params"])}
    embedder.set_variables(changed)
    embeddings = embedder(batch)
    embedder.set_variables(model.variables)
    assert len(traced) == compiled
    assert np.abs(embeddings - expected[:count]).max() > 0.1
