"""`train` again makes a damaged model anew from the checkpoints."""

import json
import shutil

import pytest

from evit_jax.models.saved import load_model
from evit_jax.training.loop import train


def cut(model):
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-100])


def change(model):
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-8] ^= 1
    (model / "model.safetensors").write_bytes(weights)


def drop_checksums(model):
    description = json.loads((model / "model.json").read_text())
    del description["sha256"]
    (model / "model.json").write_text(json.dumps(description))


def change_an_old_one(model):
    drop_checksums(model)
    change(model)


def cut_the_record_of_the_best(model):
    (model.parent / "best.json").write_text("{")


def files_of(workdir):
    return [(workdir / name).read_bytes() for name in ("model/model.json", "model/model.safetensors")]


def best_of(workdir):
    return json.loads((workdir / "best.json").read_text())


@pytest.mark.parametrize("spoil", [cut, change, shutil.rmtree, change_an_old_one, cut_the_record_of_the_best])
def test_the_same_model_comes_back(tiny, store, finished, unbroken, caplog, spoil):
    spoil(finished / "model")
    train(tiny(), store, finished)
    assert (files_of(finished), best_of(finished)) == (files_of(unbroken), best_of(unbroken))
    assert "was made again from" in caplog.text
    assert (finished / "model-replaced").exists() == (spoil is change_an_old_one)


def test_a_sound_model_without_checksums_is_left_alone(tiny, store, finished, caplog):
    drop_checksums(finished / "model")
    before = files_of(finished)
    train(tiny(), store, finished)
    assert (files_of(finished), "made again" in caplog.text) == (before, False)


def test_another_step_stands_in_for_a_best_one_that_is_gone(tiny, store, finished, caplog):
    (finished / "best.json").write_text(json.dumps({"step": 2, "validation_map_at_100_hits": 1.0}))
    shutil.rmtree(finished / "checkpoints" / "8")
    cut(finished / "model")
    train(tiny("steps=4"), store, finished)
    assert "from the checkpoint of step 4, since that of step 2 is gone" in caplog.text
    assert best_of(finished)["step"] == 4
    assert load_model(finished).fingerprint == load_model(finished / "checkpoints" / "4").fingerprint
