"""A model as a Flax module: fresh or loaded, looked into, and on an accelerator's arithmetic."""

import dataclasses
import json
import re
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import evit_jax as evit
from evit_jax.models.encoder import variable_shapes
from input_pipeline.records import Catalogue, Features, Tags
from input_pipeline.store import ArrayStore

ROOT = Path(__file__).parents[2]
TINY = [f"model.{size}" for size in ("width=8", "depth=2", "heads=2", "mlp=8", "huffman_width=8")]
CONFIG = evit.read_config("vit-arcface", [*TINY, "model.zero_branches=false"])


def store_of(features, splits):
    rows = np.arange(len(splits))
    catalogue = Catalogue(rows.astype(str), (rows // 8).astype(str), np.array(splits), rows)
    return ArrayStore(catalogue, features, Tags("shuffled", 100))


@pytest.fixture(scope="module")
def model(features):
    return evit.create_model(CONFIG, store_of(features, ["train", "test"] * 16))


@pytest.fixture(scope="module")
def images(features):
    return Features(features.lengths[:2], features.huffman[:2])


def test_a_fresh_model_is_fitted_to_training_photos_alone(model, features):
    fitted = model.variables["statistics"]["preconditioner"]["huffman"]["mean"]
    assert_allclose(fitted, features.huffman[::2].mean(axis=0), rtol=1e-5)
    with pytest.raises(evit.EvitError, match="two training photos"):
        evit.create_model(CONFIG, store_of(features, ["test"] * 32))


def test_a_fresh_model_is_saved_as_the_plain_vit_that_gives_its_vectors(model, images, tmp_path):
    evit.save_model(model, tmp_path)
    loaded = evit.load_model(tmp_path)
    assert (list(loaded.variables), loaded.fingerprint) == (["params"], model.fingerprint)
    fresh, saved = (jax.jit(each.module.apply)(each.variables, *images) for each in (model, loaded))
    assert_allclose(saved, fresh, atol=1e-3)


def test_activations_are_the_tokens_and_attention_behind_the_output(model, images):
    found = model.activations(*images)
    assert {name: array.shape for name, array in found.items()} == {
        "tokens": (2, 385, 8),
        "attention": (2, 2, 2, 385, 385),
    }
    assert_allclose(found["tokens"][:, 0], jax.jit(model.module.apply)(model.variables, *images), atol=1e-5)

    capture = jax.jit(lambda *inputs: model.module.apply(*inputs, capture_intermediates=True)[1])
    captured = capture(model.variables, *images)["intermediates"]
    assert captured["huffman_token"]["__call__"][-1].shape == (2, 8)
    for index, attention in enumerate(found["attention"]):
        layer = captured[f"layer_{index}"]
        assert layer["__call__"][0].shape == (2, 385, 8)
        query, key, _ = (np.reshape(each, (2, 385, 2, 4)) for each in layer["qkv"]["__call__"][0])
        scores = np.exp(np.einsum("bqhw,bkhw->bhqk", query, key) / 2)
        assert_allclose(attention, scores / scores.sum(axis=-1, keepdims=True), rtol=1e-3)


def test_one_image_can_be_differentiated_in_forward_mode(model, images):
    def encode(lengths):
        return model.module.apply(model.variables, lengths, images.huffman[:1])

    lengths = images.lengths[:1].astype(np.float32)
    assert jax.eval_shape(lambda: jax.jvp(encode, (lengths,), (lengths,)))[1].shape == (1, 8)


def test_a_cpus_quick_backward_pass_gives_the_plain_gradients(images):
    plain = evit.read_config("baseline-arcface", [*TINY, "model.mlp=16", "model.batching=whole"]).model
    random, keys = np.random.default_rng(0), jax.random.split(jax.random.key(0), 1)
    weights = jax.tree.map(lambda a: random.normal(0, 0.3, a.shape).astype("f4"), variable_shapes(plain))

    def gradients(config):
        apply, image = config.build().apply, [array[:1] for array in images]
        return jax.jit(jax.grad(lambda weights: (apply(weights, *image, keys) ** 3).sum()))(weights)

    quick = gradients(dataclasses.replace(plain, batching="auto"))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-3, atol=1e-5), quick, gradients(plain))


def tpu_products(function, *arguments):
    """For each product in a TPU's program, its factors' types and whether it is done in full float32."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    lines = re.findall(r"stablehlo.dot_general.*", text)
    return [(line.partition(" : ")[2].partition("->")[0], "[HIGHEST, HIGHEST]" in line) for line in lines]


@pytest.mark.parametrize(("name", "count"), [("paper-arcface", 1), ("vit-arcface", 3)])
def test_a_tpu_does_not_round_the_huffman_counts(name, count, images):
    config = evit.read_config(name, TINY).model
    products = tpu_products(config.build("bfloat16").apply, variable_shapes(config), *images)
    assert [full for types, full in products if re.search("<2x(522|96)x", types)] == [True] * count


def test_a_tpu_fits_and_uses_summaries_in_full_float32(features, images, monkeypatch):
    fitting = []

    def in_chunks(function, fitted, lengths):
        fitting.extend(tpu_products(function, fitted, lengths))
        return np.array(jax.jit(function)(fitted, lengths))

    monkeypatch.setattr("evit_jax.models.compact.in_chunks", in_chunks)
    config = evit.read_config("compact-arcface", ["model.summary=8"]).model
    using = tpu_products(config.summarise, config.fit_statistics(features), images.lengths)
    histogram = evit.load_model("histogram")
    for products in (fitting, using, tpu_products(histogram.embed, histogram.variables, *images)):
        assert {full for _, full in products} == {True}


@pytest.mark.thorough
def test_the_notebook_runs_and_is_committed_without_outputs(model, photo_folder, tmp_path, monkeypatch):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pytest.importorskip("skimage")
    cells = json.loads((ROOT / "examples" / "attention.ipynb").read_text())["cells"]
    assert not any(cell.get("outputs") for cell in cells)
    parameters, *steps = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(parameters, names := {})
    assert (ROOT / "examples" / names["MODEL"] / "model.json").exists()

    evit.save_model(model, tmp_path / "tiny")
    names |= {"MODEL": tmp_path / "tiny", "PHOTOS": photo_folder, "STEPS": 4}
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(pyplot, "show", pyplot.close)
    for step in steps:
        exec(step, names)
    assert names["axes"].shape == (4, 3)
    assert list(names["losses"])[-1] == 4
    assert evit.load_model(names["work"] / "run").fingerprint != model.fingerprint
    assert all(0 < score <= 1 for score in names["scores"].values())
