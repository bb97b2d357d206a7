"""`train` again makes a damaged model anew from the checkpoints."""

import dataclasses
import json
import shutil

import jax
import pytest

from evit_jax.models.saved import DamagedModelError, load_model, save_model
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


@pytest.mark.parametrize("comparable", [True, False])
def test_a_sound_model_gets_checksums_if_its_checkpoint_is_kept(tiny, store, finished, caplog, comparable):
    whole = files_of(finished)
    drop_checksums(finished / "model")
    if not comparable:
        (finished / "best.json").write_text(json.dumps(best_of(finished) | {"step": 2}))
    expected = whole if comparable else files_of(finished)
    train(tiny(), store, finished)
    assert (files_of(finished), "made again" in caplog.text) == (expected, False)


def test_an_old_model_that_overflows_is_named_and_starts_no_run(tiny, store, finished, tmp_path):
    model = load_model(finished)
    huge = jax.tree.map(lambda array: array * 0 + 3e38, model.variables)
    save_model(dataclasses.replace(model, variables=huge), tmp_path / "old")
    drop_checksums(tmp_path / "old")
    with pytest.raises(DamagedModelError, match=r"old is damaged \(its vectors are not finite"):
        train(tiny(), store, tmp_path / "next", tmp_path / "old")
    assert not (tmp_path / "next").exists()


def test_another_step_stands_in_for_a_best_one_that_is_gone(tiny, store, finished, caplog):
    (finished / "best.json").write_text(json.dumps({"step": 2, "validation_map_at_100_hits": 1.0}))
    shutil.rmtree(finished / "checkpoints" / "8")
    cut(finished / "model")
    train(tiny("steps=4"), store, finished)
    assert "from the checkpoint of step 4, since that of step 2 is gone" in caplog.text
    assert best_of(finished)["step"] == 4
    assert load_model(finished).fingerprint == load_model(finished / "checkpoints" / "4").fingerprint
