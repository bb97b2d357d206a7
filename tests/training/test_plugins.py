"""Encoders and objectives of a user's own, through the two in `examples/`."""

import importlib
import json
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import jax
import numpy as np
import pytest
import yaml

import evit_jax
from evit_base.errors import EvitError
from evit_jax import plugins
from evit_jax.models.compact import CompactConfig
from evit_jax.models.encoder import ENCODERS, EncoderConfig
from evit_jax.models.vit_recipe import ViTConfig
from evit_jax.settings import setting
from evit_jax.training.config import Config, config_from_fields, flat_fields
from evit_jax.training.run import initial_state

EXAMPLES = ",".join(str(Path(__file__).parents[2] / "examples" / name) for name in ("pooled.py", "supcon.py"))
OWN = ["objective=supcon", "supcon.temperature=0.2", "model.kind=pooled", "model.width=8", "batch_size=16"]


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.setenv("EVIT_PLUGINS", EXAMPLES)


def test_the_examples_train_resume_and_embed(
    examples, evit, tiny_file, features_file, store, log_of, tmp_path
):
    run = ["train", tiny_file, "--data", features_file, "--workdir", tmp_path, *(f"--set={x}" for x in OWN)]
    run += ["--set=optimiser.name=adamw", "--set=optimiser.learning_rate=0.03", "--set=validation.fraction=0"]
    assert evit(*run, "--set=steps=20").status == 0
    assert "resuming from step 20" in evit(*run, "--set=steps=21").err
    assert "supcon.temperature is 0.3 and was 0.2" in evit(*run, "--set=supcon.temperature=0.3").err
    losses = [line["loss"] for line in log_of(tmp_path)]
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:5])
    mean = evit_jax.load_model(tmp_path).variables["statistics"]["mean"]
    np.testing.assert_allclose(mean, store.features.lengths.mean(axis=(0, 1)), rtol=1e-5)
    assert evit_jax.embed(features_file, tmp_path / "e.npz", tmp_path) == (64, 0, 8)
    assert json.loads((tmp_path / "run.json").read_text())["versions"]["jax"] == jax.__version__


@pytest.mark.thorough
def test_a_loss_over_the_whole_batch_is_the_same_on_any_devices_and_in_any_parts(
    examples, tiny, store, log_of, tmp_path
):
    for name, devices, parts in (("one", 1, 1), ("four", 4, 2)):
        config = tiny(*OWN, "steps=3", f"accumulate={parts}", "validation.fraction=0")
        evit_jax.train(config, store, tmp_path / name, devices=jax.devices()[:devices])
    for one, four in zip(log_of(tmp_path / "one"), log_of(tmp_path / "four"), strict=True):
        assert (four["loss"], four["gradient_norm"]) == pytest.approx(
            (one["loss"], one["gradient_norm"]), 1e-4
        )


def test_a_plug_ins_fields_are_like_any_other(examples, tiny):
    config = tiny(*OWN)
    assert config_from_fields(flat_fields(config)) == config
    with pytest.raises(EvitError, match=r"supcon\.temperature must be above 0"):
        tiny(*OWN, "supcon.temperature=0")


def test_a_saved_model_cannot_name_code(tmp_path):
    (tmp_path / "model.json").write_text(
        '{"format": "evit-model", "version": 1, "encoder": {"kind": "this"}}'
    )
    with pytest.raises(EvitError, match=r"unknown model kind 'this'.*EVIT_PLUGINS"):
        evit_jax.load_model(tmp_path)
    assert "this" not in sys.modules


@pytest.mark.parametrize("name", ["no_such_module", "no/such/file.py"])
def test_a_plug_in_that_is_not_there_is_named(name, tiny, monkeypatch):
    monkeypatch.setenv("EVIT_PLUGINS", name)
    with pytest.raises(EvitError, match=f"the plug-in {name} cannot be imported"):
        tiny()


def test_an_installed_package_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "lab-1.dist-info").mkdir()
    (tmp_path / "lab-1.dist-info" / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (tmp_path / "lab-1.dist-info" / "entry_points.txt").write_text("[evit_jax.plugins]\nlab = lab_models\n")
    (tmp_path / "lab_models.py").write_text(
        "from evit_jax.models.compact import CompactConfig\nclass Lab(CompactConfig):\n    kind = 'lab'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "_installed", plugins._installed.__wrapped__)
    assert ENCODERS["lab"].__module__ == "lab_models"


@pytest.mark.parametrize("target", ["local", "slurm", "tpu", "k8s"])
def test_every_launcher_passes_them_on(target, examples, evit, tiny_file):
    run = [tiny_file, "--data", "d", "--workdir", "gs://b/w", *(f"--set={x}" for x in OWN), "--dry-run"]
    text = evit("launch", target, *run).out
    if target == "k8s":
        (container,) = list(yaml.safe_load_all(text))[1]["spec"]["template"]["spec"]["containers"]
        assert {"name": "EVIT_PLUGINS", "value": EXAMPLES} in container["env"]
    else:
        subprocess.run(["bash", "-n"], input=text, text=True, check=True)
        assert f"EVIT_PLUGINS={EXAMPLES}" in " ".join(shlex.split(text, comments=True))
    assert "supcon.temperature=0.2" in text


def test_mistakes_in_an_encoder_are_refused_before_the_first_step(store, tmp_path):
    @dataclass(frozen=True)
    class Impostor(EncoderConfig):
        kind: ClassVar[str] = "vit"

    with pytest.raises(EvitError, match="give yours a kind of its own"):
        evit_jax.train(Config(model=Impostor()), store, tmp_path)
    with pytest.raises(EvitError, match="its module declares"):
        initial_state(Config(model=CompactConfig(width=8, summary=4)), 2, {"other": np.zeros(3)})


def test_a_variant_with_no_kind_may_change_only_defaults():
    @dataclass(frozen=True)
    class Narrow(ViTConfig):
        width: int = 8

    @dataclass(frozen=True)
    class Gained(ViTConfig):
        gain: float = 2.0

    class Rebuilt(ViTConfig):
        def build(self, dtype=None, remat=False):
            return CompactConfig().build()

    ENCODERS.check(Narrow())
    for variant in (Gained, Rebuilt):
        with pytest.raises(EvitError, match="a kind of its own"):
            ENCODERS.check(variant())


@pytest.mark.parametrize("base", [ViTConfig, CompactConfig])
def test_a_variants_own_fields_and_statistics_count(base):
    @dataclass(frozen=True)
    class Variant(base):
        gain: float = setting(1.0)
        noise: float = setting(1.0, free=True)

        def fit_statistics(self, sample, photos=None, classes=None):
            return {"mean": sample.lengths.mean()}

    assert Variant().fits
    assert Variant(noise=0).signature == Variant().signature != Variant(gain=0).signature


def test_a_field_without_a_default_is_refused():
    @dataclass(frozen=True)
    class Required(EncoderConfig):
        kind: ClassVar[str] = "required"
        width: int

    with pytest.raises(EvitError, match="no default for width"):
        ENCODERS.check(Required(8))


@pytest.mark.parametrize("changes", [{"steps": 2.5}, {"steps": "3"}, {"remat": "false"}, {"model": "vit"}])
def test_a_value_of_the_wrong_type_is_refused_from_python(changes):
    with pytest.raises(EvitError, match=f"{next(iter(changes))} must be"):
        Config(**changes)
    assert range(Config(steps=1e3).steps) == range(1000)


def test_a_file_that_the_program_imported_is_not_run_again(tmp_path, monkeypatch):
    (tmp_path / "twice.py").write_text(
        "from evit_jax.models.compact import CompactConfig\nclass Twice(CompactConfig):\n    kind = 'twice'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("EVIT_PLUGINS", str(tmp_path / "twice.py"))
    own = importlib.import_module("twice").Twice
    assert ENCODERS["twice"] is own
