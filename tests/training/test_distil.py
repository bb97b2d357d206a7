"""Distillation from a file of embeddings."""

import json

import numpy as np
import pytest

from evit_jax import EvitError, load_model, read_config, train

TINY = [f"model.{size}" for size in ("width=8", "depth=1", "heads=1", "mlp=8", "huffman_width=8")]
TINY += ["batch_size=16", "steps=30", "log_every=1", "model.closing_share=0", "optimiser.name=adamw"]


@pytest.fixture(scope="module")
def photos(make_store):
    """Even photos train, each with a view."""
    return make_store(views=1, labelled=False, splits=["train", "test"] * 32)


def teacher(path, photos, change=lambda ids, vectors: (ids, vectors)):
    """A config whose teacher knows the kinds of the training photos alone, in another order."""
    random = np.random.default_rng(0)
    rows = random.permutation(np.arange(0, 64, 2))
    vectors = 3 + random.normal(size=(4, 6))[rows // 16] + random.normal(0, 0.01, (32, 6))
    ids, vectors = change(photos.catalogue.ids[rows], vectors.astype(np.float32))
    np.savez(path, ids=ids, embeddings=vectors)
    return read_config("vit-small-distil", [*TINY, f"distil.teacher={path}"])


def test_a_student_learns_its_teachers_kinds_and_is_tied_to_its_vectors(photos, log_of, tmp_path):
    train(teacher(tmp_path / "t.npz", photos), photos, run := tmp_path / "run")
    losses = [line["loss"] for line in log_of(run)]
    assert np.mean(losses[-5:]) < 0.5 * losses[0]
    (tmp_path / "t.npz").unlink()
    assert load_model(run).dims == (8,)

    moved = teacher(tmp_path / "moved.npz", photos, lambda ids, vectors: (ids[::-1], vectors[::-1]))
    assert train(moved, photos, run).step == 30
    with pytest.raises(EvitError, match="teacher's vectors"):
        train(teacher(tmp_path / "moved.npz", photos, lambda ids, vectors: (ids, -vectors)), photos, run)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda ids, vectors: (ids[1:], vectors[1:]), "no vector for 1 of the training photos"),
        (
            lambda ids, vectors: (np.resize(ids, 33), np.vstack([vectors, vectors[5]])),
            "two different vectors",
        ),
        (lambda ids, vectors: (ids, np.where(ids[:, None] == "0002.jpg", np.nan, vectors)), "'0002.jpg'"),
        (lambda ids, vectors: (ids, np.ones_like(vectors)), "one vector"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused_before_anything_is_written(change, cause, photos, tmp_path):
    with pytest.raises(EvitError, match=cause):
        train(teacher(tmp_path / "t.npz", photos, change), photos, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_smoothing_draws_the_vectors_of_a_kind_together_and_keeps_the_kinds_apart():
    random, kinds = np.random.default_rng(0), np.arange(1200) % 4
    vectors = (np.eye(16)[kinds] + random.normal(0, 0.2, (1200, 16))).astype(np.float32)

    def cosines(smoothing):
        config = read_config("vit-small-distil", [f"distil.smoothing={smoothing}"])
        targets = config.distil.fit_arrays(config, {"teacher": vectors})["teacher"]
        targets /= np.linalg.norm(targets, axis=1, keepdims=True)
        alike = kinds[:, None] == kinds[None]
        return (targets @ targets.T)[alike].mean(), (targets @ targets.T)[~alike].mean()

    (plain, _), (smooth, across) = cosines(0), cosines(10)
    assert smooth > plain + 0.1
    assert across < 0


def test_a_plan_needs_the_teacher_only_with_the_data(evit, features_file):
    quick = "--set=model.depth=1", "--set=model.batching=whole"
    assert json.loads(evit("plan", "vit-small-distil-tpu", "--device=v5e", "--json", *quick).out)["fits"]
    assert "distil.teacher=" in evit("plan", "vit-small-distil", "--data", features_file).err
