import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from evit_jax.models.resnet import ResNetConfig, convolve_in_training
from evit_jax.models.sampling import Dropout, LayerDropout, dropouts
from evit_jax.models.vit_recipe import ViTConfig
from evit_jax.objectives.augment import AugmentConfig
from evit_jax.training.config import read_config

VIT = ViTConfig(width=8, depth=2, heads=2, mlp=16, huffman_width=8, dropout_layout="baseline")
RESNET = ResNetConfig(width=8, stages=(1, 1), channels=4)


@pytest.fixture
def inputs(expected):
    return expected["lengths"], expected["huffman"], jax.random.split(jax.random.key(0), 4)


def shapes(config, inputs):
    return jax.eval_shape(config.build().init, jax.random.key(0), *inputs[:2])


def weights(config, inputs):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: random.normal(0, 0.3, leaf.shape).astype("f4"), shapes(config, inputs))


def test_the_papers_size(inputs):
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes(ViTConfig(), inputs))) == 8_418_048


@pytest.mark.parametrize("config", [dataclasses.replace(VIT, width=256, mlp=2048), ResNetConfig()])
def test_flops_are_what_the_compiler_counts(config, inputs):
    one = [array[:1] for array in inputs]
    counted = jax.jit(config.build().apply).lower(shapes(config, inputs), *one).cost_analysis()["flops"]
    # The compiler counts elementwise work too, and leaves out a convolution's products with padding.
    assert config.training_flops() == pytest.approx(counted, rel=0.25)


@pytest.mark.parametrize("config", [VIT, RESNET])
def test_an_example_is_treated_alike_in_any_batch_and_near_enough_in_bfloat16(config, inputs):
    variables = weights(config, inputs)
    whole = jax.jit(config.build().apply)(variables, *inputs)
    alone = jax.jit(config.build(remat=True).apply)(variables, *(array[2:3] for array in inputs))
    assert_allclose(alone[0], whole[2], atol=1e-5)
    rough = jax.jit(config.build(jnp.bfloat16).apply)(variables, *inputs)
    assert rough.dtype == jnp.float32
    assert 0 < np.abs(rough - whole).max() < 0.05


def test_keys_turn_dropout_on_and_the_token_can_be_dropped(inputs):
    config = dataclasses.replace(VIT, huffman_token=False)
    apply, variables, (lengths, huffman, _) = (
        jax.jit(config.build().apply),
        weights(config, inputs),
        inputs,
    )
    assert np.array_equal(apply(variables, lengths, huffman), apply(variables, lengths, huffman[::-1]))
    assert not np.allclose(apply(variables, lengths, huffman), apply(variables, *inputs), atol=1e-3)


def test_dropout_masks_are_fair_and_independent(inputs):
    first, (layer,) = dropouts(inputs[2], 0.1, LayerDropout(0.1, 0.1, 0.1, 0.1), depth=1)
    ones = jnp.ones((4, 385, 256))
    dropped = np.concatenate([jax.jit(Dropout.__call__)(drop, ones) for drop in (first, layer.hidden)])
    assert_allclose(np.unique(dropped), [0, 1 / 0.9])
    assert_allclose((dropped == 0).mean(axis=(1, 2)), 0.1, atol=0.004)
    masks = [*dropped, np.roll(dropped[0], 1, axis=0), np.roll(dropped[0], 1, axis=1)]
    assert_allclose(np.corrcoef(np.reshape(masks, (10, -1))), np.eye(10), atol=0.015)


def test_swap_and_splice():
    order = np.tile(np.arange(200, dtype=np.uint8)[None, :, None], (1000, 1, 128))
    keys = jax.random.split(jax.random.key(0), 1000)
    reorder = jax.jit(AugmentConfig.reorder, static_argnums=0)
    swapped = np.asarray(reorder(AugmentConfig(swap=0.3), order, keys))[..., 0]
    spliced = np.asarray(reorder(AugmentConfig(splice=0.3), order, keys))[..., 0].astype(int)
    assert set((swapped != order[..., 0]).sum(axis=1)) == {0, 2}
    assert np.array_equal(np.sort(swapped), order[..., 0])
    assert (np.diff(spliced) % 200 == 1).all()
    for changed in (swapped, spliced):
        assert (changed != order[..., 0]).any(axis=1).mean() == pytest.approx(0.3, abs=0.05)


def test_the_baselines_rate_is_stepped_by_epoch_along_a_cosine_over_500():
    config = read_config("baseline-moco")
    rate, epoch = config.optimiser.schedule(config.steps, config.batch_size), 7000 // 32
    assert rate(0) == rate(epoch - 1) < rate(epoch)
    assert rate(19 * epoch) == pytest.approx(1e-3, rel=1e-3)
    assert rate(199 * epoch - 1) == pytest.approx(5e-4 * (1 + np.cos(np.pi * 178 / 480)), rel=1e-3)


def test_each_split_has_its_margin():
    assert [read_config(f"paper-arcface-{split}").arcface.margin for split in "ab"] == [0.1, 0.4]


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 2)])
def test_the_resnets_convolution_in_training_is_the_plain_one(size, stride):
    random = np.random.default_rng(0)
    x, kernel = random.normal(size=(2, 4, 3, 5)), random.normal(size=(size, size, 5, 6))

    def value_and_gradients(convolve):
        def loss(x, kernel):
            options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
            return jnp.sin(convolve(x, kernel, (stride, stride), "SAME", **options)).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss, (0, 1)))(x, kernel))

    both = map(value_and_gradients, (convolve_in_training, jax.lax.conv_general_dilated))
    for ours, plain in zip(*both, strict=True):
        assert_allclose(ours, plain, atol=1e-3)
