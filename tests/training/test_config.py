import dataclasses

import pytest

from evit_base.errors import EvitError
from evit_jax.training.config import config_from_fields, flat_fields, read_config, shipped_configs


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_is_valid_and_survives_flattening(name):
    config = read_config(name)
    assert config_from_fields(flat_fields(config)) == config
    assert (
        config.objective != "moco" or config.moco.queue_size >= config.batch_size * config.moco.trained_views
    )


def test_a_file_builds_on_its_base_and_set_wins(tmp_path):
    (tmp_path / "parent.toml").write_text('base = "paper-moco"\nseed = 3\n[model]\ndepth = 2')
    (tmp_path / "child.toml").write_bytes(
        b'\xef\xbb\xbfbase = "parent.toml"\r\nsteps = 7\r\nmodel.heads = 4\r\n'
    )
    config = read_config(tmp_path / "child.toml", ["steps=9", "steps=1e3"])
    assert (config.objective, config.seed, config.steps) == ("moco", 3, 1000)
    assert (config.model.kind, config.model.depth, config.model.heads) == ("vit", 2, 4)


@pytest.mark.parametrize(
    ("hardware", "steps", "queue"), [("gpu", 32, 512), ("8gpu", 7, 2048), ("tpu", 4, 4096)]
)
def test_any_recipe_takes_a_line_of_hardware(tiny_file, tmp_path, hardware, steps, queue):
    (tmp_path / "mine.toml").write_text(f'base = "{tiny_file}"\nsteps = 500\n[hardware]\n8gpu.steps = 7')
    config = read_config(tmp_path / f"mine-{hardware}")
    assert (config.steps, config.moco.queue_size, config.dtype) == (steps, queue, "bfloat16")
    assert (config.optimiser.reference_batch, read_config(tmp_path / "mine").steps) == (8, 500)


def test_a_file_wins_over_what_its_base_says_of_hardware(tmp_path):
    (tmp_path / "mine.toml").write_text('base = "vit-arcface"\nsteps = 400\nmodel.blocks = 31')
    config = read_config(tmp_path / "mine-8gpu")
    assert (config.steps, config.model.blocks, config.model.closing_share) == (100, 31, 0)
    assert read_config("vit-arcface-8gpu", ["steps=400"]).steps == 400


def test_another_kind_of_model_starts_from_its_own_defaults(tiny):
    assert tiny("model.kind=vit").model == read_config("paper-moco").model


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("parallel=pmap", "pmap"),
        ('parallel="pmap"', "pmap"),
        ("remat=True", True),
        ("optimiser.learning_rate=.5", 0.5),
        ("optimiser.clip=1", 1.0),
        ("steps=10_000", 10000),
        ("model.matryoshka=[4, 8]", [4, 8]),
        ("model.matryoshka=4,8", [4, 8]),
        ("model.matryoshka=[]", []),
    ],
)
def test_set_gives_a_value_its_fields_type(tiny, override, value):
    found = flat_fields(tiny(override))[override.partition("=")[0]]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stpes=3", "unknown config field 'stpes': the nearest is steps"),
        ("learning_rate=3", "the nearest is optimiser.learning_rate"),
        ("optimizer.warmup=0", "the nearest is optimiser.warmup"),
        ("model=vit", "model is a section"),
        ("model.kind=cnn", "unknown model kind 'cnn'"),
        ("steps", "has no value"),
        ("steps=many", "steps must be a whole number, not 'many'"),
        ("steps=2.5", "whole number"),
        ("steps=0", "steps must be above 0"),
        ("seed=-1", "seed must be 0 or more"),
        ("seed=4294967296", "seed must be at most"),
        ("optimiser.learning_rate=nan", "finite"),
        ("arcface.margin=28.6", "in radians"),
        ("validation.fraction=1", "below 1"),
        ("remat=1", "true or false"),
        ("parallel=mpi", "shard_map or pmap"),
    ],
)
def test_a_bad_override_is_named(tiny, override, message):
    with pytest.raises(EvitError, match=message):
        tiny(override)


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("", {"steps": 0}, "steps must be above 0"),
        ("", {"parallel": "mpi"}, "shard_map or pmap"),
        ("", {"objective": "triplet"}, "unknown objective 'triplet'.*EVIT_PLUGINS"),
        ("moco", {"momentum": 1.5}, "moco.momentum must be at most 1"),
        ("optimiser", {"learning_rate": float("nan")}, "optimiser.learning_rate must be"),
        ("model", {"matryoshka": (4, 0)}, "model.matryoshka must be above 0"),
    ],
)
def test_ranges_hold_from_python_too(tiny, section, change, message):
    with pytest.raises(EvitError, match=message):
        dataclasses.replace(getattr(tiny(), section, tiny()), **change)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"steps: 3", "not valid TOML.*line 1"),
        ("seed = 1\nsteps =\u00a03".encode(), r"line 2.*reads 'steps =\\xa03'"),
        (b"", "sets nothing"),
        (b"steps = true", "whole number"),
        (b'steps = "8"', "without quotes"),
        (b"base = 3", "base must be text"),
        (b'hardware = "gpu"', "end the name with it, as in bad-gpu"),
        (b"hardware.gpus.steps = 3", "one of any, gpu, 8gpu, tpu"),
        (b'base = "bad-gpu"', "its own base"),
        (b'base = "bad"', "its own base"),
        (b'base = "compact-mocco"', "did you mean compact-moco"),
        ("steps = 3".encode("utf-16"), "UTF-8"),
        pytest.param(b"#" * 2**21, "too large", id="large"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(EvitError, match=message):
        read_config(tmp_path / "bad.toml")


def test_a_mistake_is_one_line_and_leaves_no_workdir(evit, tiny_file, features_file, tmp_path):
    result = evit(
        "train", tiny_file, "--data", features_file, "--workdir", tmp_path / "run", "--set", "sede=1"
    )
    assert (result.status, result.err) == (1, "evit: unknown config field 'sede': the nearest is seed\n")
    assert not (tmp_path / "run").exists()
