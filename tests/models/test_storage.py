import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from evit_jax.models import saved
from evit_jax.models.saved import PACKAGED, DamagedModelError, load_model, save_model
from input_pipeline.records import Tags

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "golden" / "models" / "histogram-1-sha256"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "model")


def edit(folder, change):
    description = json.loads((folder / "model.json").read_text())
    change(description)
    (folder / "model.json").write_text(json.dumps(description))


def without_checksums(folder):
    edit(folder, lambda description: description.pop("sha256"))


def other_model(scale):
    model = load_model(GOLDEN)
    variables = jax.tree.map(lambda array: array * scale, model.variables)
    return dataclasses.replace(model, variables=variables, tags=Tags("paper", 50 + scale))


def test_the_golden_model_is_saved_as_it_was(tmp_path):
    model = load_model(GOLDEN)
    assert model.fingerprint == "de585ee0e6124cb0a19d38a3afa0d054"
    save_model(model, tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        path.name: path.read_bytes() for path in GOLDEN.iterdir()
    }


@pytest.mark.parametrize(
    "shipped", [*PACKAGED.iterdir(), *(ROOT / "weights").glob("*/")], ids=lambda p: p.name
)
def test_shipped_models_have_checksums(shipped):
    assert saved.read_files(shipped)[0] == json.loads((shipped / "model.json").read_text())


@pytest.mark.parametrize(
    "spoil",
    [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:-4], lambda data: b"", None],
    ids=["bit", "cut", "empty", "missing"],
)
def test_changed_weights_are_named(folder, spoil):
    load_model(folder)
    path = folder / "model.safetensors"
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    with pytest.raises(DamagedModelError, match=r"model\.safetensors is damaged .*copy the model again"):
        load_model(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda description: description["encoder"].update(power=0.45),
        lambda description: description["tags"].update(quality=90),
        lambda description: description.update(sha256=None),
        lambda description: description.pop("version"),
    ],
)
def test_a_changed_setting_is_named(folder, change):
    load_model(folder)
    edit(folder, change)
    with pytest.raises(DamagedModelError, match=r"model\.json is damaged"):
        load_model(folder)


def test_the_descriptions_layout_is_free(folder):
    path = folder / "model.json"
    path.write_bytes(json.dumps(json.loads(path.read_text()), sort_keys=True, indent=4).encode() + b"\r\n")
    assert load_model(folder).tags == Tags("shuffled", 100)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_without_checksums_a_model_opens_if_it_is_finite(folder, value):
    without_checksums(folder)
    assert load_model(folder).fingerprint == load_model(GOLDEN).fingerprint
    arrays = safetensors.numpy.load_file(folder / "model.safetensors")
    arrays["statistics/histogram/mean"][7] = value
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    with pytest.raises(DamagedModelError, match=r"model\.safetensors is damaged .*not finite"):
        load_model(folder)


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("kills", [(0, 1), (1, 2), (2, 0), (2, 1), (2, 2)], ids=str)
def test_killed_saves_leave_a_whole_model(folder, monkeypatch, kills, checksums):
    if not checksums:
        without_checksums(folder)
    whole, replace_file = load_model(folder), saved.replace_file
    for scale, writes in enumerate(kills, 2):
        count = itertools.count()

        def dying(path, content, count=count, writes=writes):
            if next(count) == writes:
                raise KeyboardInterrupt
            replace_file(path, content)

        monkeypatch.setattr(saved, "replace_file", dying)
        with pytest.raises(KeyboardInterrupt):
            save_model(other_model(scale), folder)
        whole = other_model(scale) if writes == 2 else whole
        found = load_model(folder)
        assert (found.fingerprint, found.tags) == (whole.fingerprint, whole.tags)


def test_a_model_that_is_replaced_while_it_is_read_is_not_called_damaged(folder, monkeypatch):
    new, parse = other_model(2), saved._parse

    def overtaken(*arguments):
        monkeypatch.setattr(saved, "_parse", parse)
        save_model(new, folder)
        return parse(*arguments)

    monkeypatch.setattr(saved, "_parse", overtaken)
    assert load_model(folder).fingerprint == new.fingerprint


def test_an_older_model_that_gives_no_numbers_is_called_damaged(tmp_path, photo_folder):
    model = load_model("histogram")
    save_model(
        dataclasses.replace(model, variables=jax.tree.map(lambda x: x * 1e37, model.variables)), tmp_path
    )
    description = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps({k: v for k, v in description.items() if k != "sha256"}))
    with pytest.raises(DamagedModelError, match="not finite"):
        load_model(tmp_path).embed_images(photo_folder / "kind0" / "photo0.jpg")
