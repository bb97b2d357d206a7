"""What the hosts prepare: only the blocks that a step reads, and neighbours among many photos."""

import dataclasses

import jax
import numpy as np
import pytest

from evit_jax.models import nearest
from evit_jax.objectives.arcface import ArcFaceConfig
from evit_jax.objectives.step import Batch
from evit_jax.training.config import read_config
from evit_jax.training.data.thinning import batch_shapes, blocks_sent, thinned
from evit_jax.training.parallel import make_parallel
from evit_jax.training.state import initial_state

SMALL = ["model.width=16", "model.mlp=8", "model.depth=1", "batch_size=8", "moco.queue_size=16", "steps=2"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("vit-small-moco", ["moco.symmetric=true", "model.closing_share=0.5", "model.zero_branches=false"]),
        ("compact-arcface", ["model.matryoshka=8", "model.summary=8"]),
    ],
)
def test_a_step_on_the_chosen_blocks_is_the_step_on_whole_images(name, changes, store):
    config = read_config(name, [*SMALL, "optimiser.name=sgd", *changes])
    lengths, huffman = (array[:16].reshape(8, 2, *array.shape[1:]) for array in store.features)
    summaries = np.ones((8, 2, 8), np.float32) if config.model.summary_width else None
    labels = (
        np.arange(8, dtype=np.int32) if config.supervised else np.arange(16, dtype=np.int32).reshape(8, 2)
    )
    whole, parallel = Batch(lengths, huffman, labels, summaries), make_parallel(config, jax.devices()[:2])
    start = initial_state(config, 8)
    for step in (0, 1):
        thin = thinned(config, whole, step, 0)
        assert jax.tree.map(np.shape, thin) == jax.tree.map(
            np.shape, batch_shapes(config, 2, summaries is not None)
        )
        assert sum(blocks.nbytes for blocks in thin.lengths.values()) <= lengths.nbytes / 3
        state = start.replace(step=np.int32(step))
        ours, theirs = (
            parallel.step(parallel.place_state(state), parallel.place_batch(b))[1] for b in (thin, whole)
        )
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_whole_images_go_to_a_step_that_may_need_them():
    config = read_config("vit-arcface")
    assert blocks_sent(config, 1, False) == 63
    for change in ("model.positions=true", "augment.swap=0.5", "model.closing_blocks=384"):
        assert not blocks_sent(read_config("vit-arcface", [change]), 1, False)
    assert not blocks_sent(read_config("compact-arcface"), 1, False)

    class Altering(ArcFaceConfig):
        def alter(self, lengths, huffman, keys):
            return lengths + 1, huffman

    assert not blocks_sent(dataclasses.replace(config, arcface=Altering()), 1, False)


def test_neighbours_are_found_across_a_large_collection(monkeypatch):
    random = np.random.default_rng(0)
    vectors = np.tile(random.normal(size=(400, 16)), (5, 1)) + random.normal(0, 0.05, (2000, 16))
    exact = nearest.nearest(vectors, 4)
    monkeypatch.setattr(nearest, "GROUP", 500)
    assert (nearest.nearest(vectors, 4, np.arange(700, 2000)) == exact[700:]).mean() > 0.99
