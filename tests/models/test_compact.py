import dataclasses

import jax
import numpy as np
import pytest

from evit_base.errors import EvitError
from evit_jax.models.compact import CompactConfig, summarise
from evit_jax.models.encoder import in_chunks
from evit_jax.models.model import Model
from evit_jax.models.posterior import posterior_embedding
from input_pipeline.records import Tags

CONFIG = CompactConfig(16, 1, 2, 16, 8, 8, summary=12, anchor=0.75, matryoshka=(4,))


@pytest.fixture(scope="module")
def variables(features):
    fresh = jax.jit(CONFIG.build().init)(jax.random.key(0), *features)
    return {"params": fresh["params"], "statistics": CONFIG.fit_statistics(features)}


@pytest.fixture(scope="module")
def encode(variables):
    return jax.jit(lambda *inputs: CONFIG.build().apply(variables, *inputs))


def test_block_order_does_not_matter(encode, features):
    shuffled = features.lengths[:, np.random.default_rng(0).permutation(384)]
    np.testing.assert_allclose(encode(shuffled, features.huffman), encode(*features), atol=1e-3)


def test_the_anchor_leads_with_its_share(encode, features):
    squares = np.square(encode(*features))
    np.testing.assert_allclose(squares[:, :8].sum(axis=1), 0.75, atol=1e-5)
    np.testing.assert_allclose(squares[:, 8:].sum(axis=1), 0.25, atol=1e-5)


def test_training_randomness_follows_the_example_and_a_cached_summary_changes_nothing(
    encode, variables, features
):
    keys = jax.random.split(jax.random.key(0), 32)
    noisy = np.asarray(encode(*features, keys))
    assert np.abs(noisy - encode(*features)).max() > 0.1
    lengths, huffman = (array[::-1] for array in features)
    cached = in_chunks(summarise, variables["statistics"]["summary"], lengths)
    np.testing.assert_allclose(encode(lengths, huffman, keys[::-1], cached), noisy[::-1], atol=1e-3)


def test_a_closed_set_model_ranks_by_class_and_then_by_likeness():
    config = dataclasses.replace(CONFIG, posterior=24.0)
    encoded = np.array([[0.5, 0.2, 1, 0], [0.5, 0.2, 0.8, 0.3], [1, 0, 0, 1], [0.2, 0.5, 1, 0]], np.float32)
    classes = {"centres": np.eye(2, 4, dtype=np.float32)}
    finished = np.array(posterior_embedding(config, {"classes": classes}, encoded, None))
    finished /= np.linalg.norm(finished, axis=1, keepdims=True)
    assert np.argsort(-finished @ finished[0]).tolist() == [0, 1, 2, 3]
    assert encoded[3] @ encoded[0] > encoded[2] @ encoded[0]


def test_an_untrained_dim_is_refused_by_name(variables):
    with pytest.raises(EvitError, match="not trained for --dim 5: choose from 4, 16"):
        Model(CONFIG, variables, Tags()).check_dim(5)


@pytest.mark.parametrize(("field", "value"), [("blocks", 385), ("anchor", 1.5), ("anchor_columns", 0.0)])
def test_settings_out_of_range_are_named(field, value):
    with pytest.raises(EvitError, match=rf"model\.{field}"):
        CompactConfig(**{field: value})
