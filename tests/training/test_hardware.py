"""The step that an accelerator takes: lowered for it, and run on the CPU."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from evit_base.errors import EvitError
from evit_jax.experiments.compiler import stand_in_for_cudnn, traced_step
from evit_jax.experiments.plan import check
from evit_jax.models import kernels
from evit_jax.models.encoder import variable_shapes
from evit_jax.models.vit_recipe import ViTConfig
from evit_jax.objectives.objective import Batch
from evit_jax.training.config import read_config
from evit_jax.training.parallel import Parallel
from evit_jax.training.run import initial_state

RECIPES = "paper-arcface", "paper-moco", "vit-arcface", "vit-distil", "vit-moco"

TINY = [f"model.{size}" for size in ("width=16", "depth=2", "heads=2", "mlp=16", "huffman_width=8")]
FORWARD, BACKWARD = "@__cudnn$fmhaSoftmax(", "@__cudnn$fmhaSoftmaxBackward("


def lowered(name, platform, *changes):
    """The second layer is the last, which has one query, so one layer can be fused."""
    config = read_config(name, ["model.depth=2", *changes])
    return (
        traced_step(config, jax.devices(), check(config).shape)
        .lower(lowering_platforms=(platform,))
        .as_text()
    )


def product_batches(text):
    """The numbers of images that go through the ViT's MLP at once."""
    return set(map(int, re.findall(r"dot_general .* -> tensor<(\d+)x(?:385|386|64)x2048x", text)))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.thorough] * (name not in ("vit-moco-gpu", "paper-arcface-tpu")))
        for name in (f"{recipe}-{line}" for recipe in RECIPES for line in ("gpu", "8gpu", "tpu"))
    ],
)
def test_a_shipped_config_lowers_for_its_hardware_without_the_cpus_tricks(name):
    text = lowered(name, "tpu" if name.endswith("tpu") else "cuda")
    assert (FORWARD in text, BACKWARD in text) == (name.endswith("gpu"),) * 2
    assert product_batches(text) == {read_config(name).batch_size // len(jax.devices())}


@pytest.mark.thorough
def test_a_cpu_takes_one_image_at_a_time_and_no_cudnn():
    text = lowered("paper-arcface-gpu", "cpu")
    assert product_batches(text) == {1}
    assert "cudnn" not in text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dtype": jnp.float32}, "needs dtype=bfloat16"),
        ({"dropout_layout": "baseline"}, "cannot drop attention weights"),
        ({"heads": 4}, "multiple of 8"),
        ({"installed": False}, "cuDNN is not detected"),
    ],
)
def test_auto_does_without_cudnn_where_insisting_on_it_is_refused(changes, cause):
    fields = {"width": 16, "depth": 2, "heads": 2, "mlp": 8} | changes
    dtype, installed = fields.pop("dtype", jnp.bfloat16), fields.pop("installed", True)

    def lower(choice):
        config, (lengths, huffman, *_) = ViTConfig(**fields, attention=choice), batch(2)
        keys = jax.random.split(jax.random.key(0), 2)
        apply = config.build(dtype).apply
        gradient = jax.jit(jax.grad(lambda weights: apply(weights, lengths[:, 0], huffman[:, 0], keys).sum()))
        with stand_in_for_cudnn() as version:
            version.side_effect = None if installed else RuntimeError("cuDNN is not detected.")
            return gradient.trace(variable_shapes(config)).lower(lowering_platforms=("cuda",)).as_text()

    assert "cudnn" not in lower("auto")
    with pytest.raises(EvitError, match=f"{cause}.*model.attention=auto"):
        lower("cudnn")


@pytest.mark.parametrize("blocks", [pytest.param(384, marks=pytest.mark.thorough), 15])
def test_the_padding_that_cudnn_needs_changes_nothing(blocks, monkeypatch):
    """JAX's own attention stands in for the kernel, with the same arguments."""
    config = ViTConfig(width=16, depth=3, heads=2, mlp=8, blocks=blocks, attention="xla")
    random, (lengths, huffman, *_) = np.random.default_rng(0), batch(2)
    weights = jax.tree.map(lambda a: random.normal(0, 0.3, a.shape).astype("f4"), variable_shapes(config))
    inputs = weights, lengths[:, 0], huffman[:, 0], jax.random.split(jax.random.key(0), 2)
    reference, lengths_seen = jax.nn.dot_product_attention, []

    def kernel(query, key, value, *, implementation, **options):
        lengths_seen.append(key.shape[1])
        return reference(query, key, value, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    monkeypatch.setattr(kernels, "cudnn_obstacle", lambda *_, **__: None)
    monkeypatch.setattr("evit_jax.models.vit_recipe.cudnn_obstacle", kernels.cudnn_obstacle)
    fused = jax.jit(dataclasses.replace(config, attention="cudnn").build().apply)(*inputs)
    assert lengths_seen == [386 if blocks == 384 else 16] * 2
    assert_allclose(fused, jax.jit(config.build().apply)(*inputs), atol=1e-5)


def batch(count):
    random = np.random.default_rng(0)
    lengths = random.integers(0, 9, (count, 1, 384, 128), np.uint8)
    labels = np.arange(count, dtype=np.int32)
    return Batch(lengths, random.integers(0, 99, (count, 1, 522), np.int32), labels, labels[:, None])


@pytest.mark.thorough
@pytest.mark.parametrize("objective", ["moco", "arcface"])
def test_parts_remat_and_bfloat16_take_the_plain_step(objective):
    shared = [*TINY, "batch_size=4", "moco.queue_size=8", "optimiser.warmup=0", "model.batching=whole"]
    start = initial_state(read_config(f"paper-{objective}", shared), 4)

    def step(*changes):
        parallel = Parallel(read_config(f"paper-{objective}", [*shared, *changes]), jax.devices()[:1])
        state, metrics = parallel.step(parallel.copies(start), parallel.shares(batch(4)))
        moves = jax.tree.map(np.subtract, parallel.fetch(state).params, start.params)
        return parallel.fetch(metrics)["loss"], np.concatenate([*map(np.ravel, jax.tree.leaves(moves))])

    loss, move = step()
    for changes, tolerance in ((("accumulate=2", "remat=true"), 2e-3), (("dtype=bfloat16",), 0.1)):
        other_loss, other_move = step(*changes)
        assert other_loss == pytest.approx(loss, rel=tolerance / 5)
        assert np.linalg.norm(other_move - move) < tolerance * np.linalg.norm(move)
