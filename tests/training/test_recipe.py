"""The ViT's recipe, and the plain model that it leaves."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from evit_jax.evaluation.metrics import retrieval_scores
from evit_jax.models.encoder import unit, variable_shapes
from evit_jax.models.sampling import ranked_blocks, varied_places
from evit_jax.models.saved import load_model
from evit_jax.models.vit_recipe import ViTConfig
from evit_jax.objectives.objective import Batch
from evit_jax.training.config import read_config, shipped_recipes
from evit_jax.training.data import fit_statistics, training_examples
from evit_jax.training.loop import train
from evit_jax.training.parallel import Parallel
from evit_jax.training.run import initial_state, state_model
from input_pipeline.tables import text_column

SIZES = {"width": 8, "depth": 2, "heads": 2, "mlp": 8, "huffman_width": 8}
SHORT = [f"model.{name}={size}" for name, size in SIZES.items()]
SHORT += ["steps=12", "batch_size=16", "log_every=1", "checkpoint_every=6", "validation.fraction=0"]


@pytest.fixture(scope="module")
def shuffled(make_store):
    return make_store(scheme="shuffled")


@pytest.fixture(scope="module")
def run(shuffled, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("recipe")
    train(read_config("vit-arcface", SHORT), shuffled, workdir, devices=jax.devices()[:1])
    return workdir


def test_it_learns_and_saves_the_authors_architecture_alone(run, log_of):
    losses, model = [line["loss"] for line in log_of(run)], load_model(run)
    assert np.mean(losses[-3:]) < 0.8 * np.mean(losses[:3])
    plain = ViTConfig(**SIZES, huffman_activation="gelu", dropout=0.0)
    assert model.config == dataclasses.replace(plain, positions=False)
    assert jax.tree.map(np.shape, model.variables) == jax.tree.map(np.shape, variable_shapes(plain))
    assert not model.variables["params"]["positions"].any()


def test_a_vote_sorts_the_classes_that_a_barely_trained_vit_cannot(make_store, tmp_path):
    # Labels this long are kept in NumPy's other string type, which its searchsorted gets wrong.
    shuffled = make_store(scheme="shuffled", views=1)
    labels = text_column([f"{label} {'x' * 200}" for label in shuffled.catalogue.labels[::-1]])
    shuffled.catalogue = dataclasses.replace(shuffled.catalogue, labels=labels)
    voting = [*SHORT, "steps=1", "model.width=32", "model.closing_share=0"]
    voting += ["model.posterior=24", "model.vote=1"]
    train(read_config("vit-arcface", voting), shuffled, tmp_path, devices=jax.devices()[:1])
    model, rows = load_model(tmp_path), np.arange(64)

    def score(variables):
        vectors = np.asarray(jax.jit(model.embed)(variables, *shuffled.read(rows)))
        return retrieval_scores(vectors, shuffled.catalogue.labels[rows])["map_at_100"]

    assert score(model.variables) > 0.99 > score({"params": model.variables["params"]})
    softer = dataclasses.replace(model.config, posterior=12)
    assert dataclasses.replace(model, config=softer).fingerprint != model.fingerprint


def test_the_preconditioner_folds_away_and_unfolds_on_other_data(run, make_store):
    model, config, other = load_model(run), read_config("vit-arcface", SHORT), make_store(seed=1)
    statistics = fit_statistics(training_examples(config, other.catalogue, np.arange(64)), other)
    state, images = initial_state(config, 4, statistics, model), other.read(np.arange(4))
    saved = jax.jit(model.embed)(model.variables, *images)
    unfolded = {"params": state.params["encoder"], "statistics": state.statistics}
    assert_allclose(unit(jax.jit(config.model.build().apply)(unfolded, *images)), saved, atol=1e-4)
    folded = state_model(config, state, model.tags).variables
    assert_allclose(jax.jit(model.embed)(folded, *images), saved, atol=1e-4)


def test_it_goes_to_pytorch_and_back_with_equal_embeddings(run, shuffled, tmp_path):
    torch = pytest.importorskip("torch")
    from evit_jax.baseline.checkpoints import export_checkpoint, read_checkpoint
    from evit_jax.baseline.twin import TwinEncoder

    export_checkpoint(run, tmp_path / "ours.pth")
    model, images = load_model(run), shuffled.read(np.arange(4))
    twin, state = TwinEncoder(model.config).eval(), torch.load(tmp_path / "ours.pth")["state_dict"]
    twin.load_state_dict({name: state[f"net.{name}"] for name in twin.state_dict()})
    theirs = twin(*map(torch.tensor, images)).detach().numpy()
    assert_allclose(unit(theirs), jax.jit(model.embed)(model.variables, *images), atol=1e-4)
    back = read_checkpoint(tmp_path / "ours.pth")
    assert (back.config, back.fingerprint) == (model.config, model.fingerprint)


def test_any_kept_checkpoint_is_a_model(run, evit, features_file, tmp_path):
    earlier, last = (load_model(run / "checkpoints" / step) for step in ("6", "12"))
    assert last.fingerprint == load_model(run).fingerprint != earlier.fingerprint
    refused = evit("embed", features_file, tmp_path / "e.npz", "--model", run / "checkpoints" / "7")
    assert "choose a step from [6, 12]" in refused.err


@pytest.mark.thorough
def test_the_closing_steps_show_more_blocks(shuffled):
    config = read_config(
        "vit-arcface", [*SHORT, "model.depth=1", "optimiser.name=sgd", "model.closing_share=0.25"]
    )
    start, images = initial_state(config, 4), shuffled.read(np.arange(4))
    batch = Batch(images.lengths[:, None], images.huffman[:, None], np.arange(4))

    def losses(**changes):
        changed = dataclasses.replace(config, model=dataclasses.replace(config.model, **changes))
        parallel = Parallel(changed, jax.devices()[:1])
        states = (parallel.copies(start.replace(step=np.int32(at))) for at in (8, 9))
        return [parallel.step(state, parallel.shares(batch))[1]["loss"].item() for state in states]

    # A layer that starts as the identity would not look at the blocks.
    random = np.random.default_rng(0)
    start = start.replace(
        params=jax.tree.map(lambda a: random.normal(0, 0.3, a.shape).astype("f4"), start.params)
    )
    few, many = losses(closing_share=0.0), losses(closing_share=0.0, blocks=63)
    assert losses() == pytest.approx([few[0], many[1]], rel=1e-5)
    assert few[1] != pytest.approx(many[1], rel=1e-4)


def test_the_blocks_shown_range_from_flat_to_busy():
    lengths = np.zeros((2, 384, 128), np.uint8)
    lengths[:, :, :4] = np.random.default_rng(0).permutation(384)[None, :, None] // 24
    places = np.asarray(varied_places(ranked_blocks(lengths), jax.random.split(jax.random.key(0), 2), 16))
    assert (lengths[0, places, 0] == np.arange(16)).all()
    assert (places[0] != places[1]).any()


@pytest.mark.parametrize("name", shipped_recipes())
def test_no_recipe_takes_the_shortcut(name):
    config = read_config(name)
    assert not config.objective_config.cautions(config, False)


def test_the_warning_comes_before_the_first_step(evit, features_file, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("evit_jax.training.run.initial_state", interrupt)
    run = ["paper-moco-8gpu", "--data", features_file, "--workdir", tmp_path]
    run += ["--set", "moco.shuffle_key_huffman=false"]
    for command in (["train", *run], ["launch", "slurm", *run, "--dry-run"]):
        warnings = evit(*command, "--set", "moco.mask_own_keys=false").err
        assert "share their Huffman counts" in warnings
        assert "outlasts the" in warnings
