import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from evit_base.errors import EvitError
from evit_jax.cipher.encryption import make_view
from evit_jax.models.embedder import Embedder
from evit_jax.models.model import Model
from evit_jax.models.saved import PACKAGED, load_model, save_model
from evit_jax.models.vit_recipe import ViTConfig
from input_pipeline.records import Tags

GOLDEN = Path(__file__).parents[1] / "golden" / "models"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(GOLDEN / "compact-1", tmp_path / "model")


@pytest.mark.parametrize("name", ["compact-1", "compact-1-vote"])
def test_a_version_1_model_gives_the_embeddings_it_gave(name):
    model, expected = load_model(GOLDEN / name), np.load(GOLDEN / f"{name}.npz")
    found = jax.jit(model.embed)(model.variables, expected["lengths"], expected["huffman"])
    np.testing.assert_allclose(found, expected["embeddings"], atol=1e-3)
    assert model.fingerprint == expected["fingerprint"]


def test_saving_keeps_everything(tmp_path):
    model = load_model(GOLDEN / "compact-1")
    save_model(model, tmp_path)
    again = load_model(tmp_path)
    assert (again.config, again.tags, again.fingerprint) == (model.config, model.tags, model.fingerprint)
    np.testing.assert_array_equal(again.head["centres"], model.head["centres"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade evit-jax"),
        ({"format": "other"}, "another project"),
        ({"encoder": {"kind": "compact"}}, "disagree about"),
        ({"encoder": {"kind": "unheard-of"}}, "unknown model kind"),
    ],
)
def test_a_wrong_description_is_named(folder, change, message):
    path = folder / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(EvitError, match=message):
        load_model(folder)


def test_cut_weights_and_an_empty_folder_are_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(EvitError, match="damaged"):
        load_model(folder)
    with pytest.raises(EvitError, match="holds no model"):
        load_model(folder / "nothing")


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        (Tags("shuffled", 100), "block positions"),
        (Tags("paper", 90), "quality"),
        (Tags("baseline"), "counted"),
    ],
)
def test_features_that_would_give_wrong_results_are_refused(tags, message):
    with pytest.raises(EvitError, match=message):
        Model(ViTConfig(), {}, Tags("paper", 100)).check_features(tags)


def test_untagged_features_get_a_warning(caplog):
    load_model("histogram").check_features(Tags())
    assert "untagged" in caplog.text


def test_the_default_model_is_small_and_knows_altered_copies(features, features_of, make_photo):
    assert sum(path.stat().st_size for path in (PACKAGED / "default").iterdir()) < 10_000_000
    model, random = load_model(), np.random.default_rng(0)
    assert model.dims == (64, 128, 256)
    copies = features_of(
        make_view(make_photo(kind, seed), random, 0) for kind in range(4) for seed in range(8)
    )
    embedder = Embedder(model)
    first = (embedder(copies) @ embedder(features).T).argmax(axis=1)
    assert np.mean(first // 8 == np.arange(32) // 8) > 0.9


@pytest.mark.thorough
def test_the_published_vit_has_the_papers_size_and_sorts_photos_of_the_default_cipher(features):
    model = load_model(Path(__file__).parents[2] / "weights" / "vit-arcface-b")
    model.check_features(Tags("shuffled", 100))
    weights = sum(array.size for array in jax.tree.leaves(model.variables["params"]))
    assert weights == pytest.approx(8.4e6, rel=0.02)
    rows = [0, 1, 8, 9]
    vectors = jax.jit(model.embed)(model.variables, features.lengths[rows], features.huffman[rows])
    assert np.argsort(-(vectors @ vectors.T))[:, 1].tolist() == [1, 0, 3, 2]
