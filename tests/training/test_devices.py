"""One run, however its rows reach the devices and its steps are dispatched."""

import logging
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

from evit_jax import EvitError, load_model, read_config, train
from evit_jax.experiments.compiler import traced_step
from evit_jax.experiments.plan import check
from evit_jax.training import feed

VIT = [f"model.{size}" for size in ("width=8", "depth=1", "heads=1", "mlp=8", "huffman_width=8")]
VIT += ["model.zero_branches=false", "optimiser.name=sgd", "batch_size=8", "validation.fraction=0"]


@pytest.fixture
def run(log_of, tmp_path_factory):
    """Trains, and returns the losses by step and the weights."""

    def run(config, store, devices=1):
        workdir = tmp_path_factory.mktemp("run")
        train(config, store, workdir, devices=jax.devices()[:devices])
        weights = jax.tree.leaves(load_model(workdir).variables["params"])
        return {line["step"]: line["loss"] for line in log_of(workdir)}, np.concatenate(weights, axis=None)

    return run


def assert_alike(ours, theirs):
    assert ours[0] == pytest.approx({step: theirs[0][step] for step in ours[0]}, rel=1e-4)
    np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("objective", ["moco", pytest.param("arcface", marks=pytest.mark.thorough)])
def test_one_device_matches_four_under_both_wrappers(run, tiny, make_store, objective):
    store = make_store((4, 4), views=1)
    settings = f"objective={objective}", "steps=3", "moco.shuffle_key_huffman=true"
    alone = run(tiny(*settings), store)
    assert len(set(alone[0].values())) == 3
    assert_alike(run(tiny(*settings), store, 4), alone)
    assert_alike(run(tiny(*settings, "parallel=pmap"), store, 4), alone)


@pytest.mark.parametrize("recipe", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_rows_give_the_same_run_on_the_devices_packed_and_streamed(run, linear, make_store, caplog, recipe):
    """25 rows take 1.3 MiB, or half that packed. The recipe is MoCo with neighbours and a closing phase."""
    store = make_store((12, 13), scheme="shuffled")
    settings = [*VIT, "steps=3", "log_every=1", "moco.queue_size=16", "moco.symmetric=true"]
    config = read_config("vit-small-moco", settings) if recipe else linear("steps=3", "moco.neighbours=2")
    resident, packed = run(config, store), replace(config, input_memory=1)
    with caplog.at_level(logging.INFO, "evit_jax"):
        assert_alike(run(packed, store), resident)
        assert "stream" not in caplog.text
        assert_alike(run(packed, store, 2), resident)
        assert "stream" in caplog.text


@pytest.mark.parametrize("encoder", ["linear", pytest.param("compact", marks=pytest.mark.thorough)])
def test_summaries_stream_too_and_lengths_too_large_to_pack_do(run, tiny, make_store, caplog, encoder):
    store = make_store((12, 13))
    settings = f"model.kind={encoder}", "steps=4", "parallel=pmap", "validation.fraction=0"
    store.features.lengths[-1] += 16
    with caplog.at_level(logging.INFO, "evit_jax"):
        assert_alike(run(tiny(*settings, "input_memory=1"), store), run(tiny(*settings), store))
    assert "stream" in caplog.text


def test_many_steps_a_dispatch_are_the_same_steps_and_compile_once(
    run, linear, store, log_of, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(feed, "DRAWN_STEPS", 7)
    monkeypatch.setattr(feed, "_LOADED_AT_ONCE", 24)
    monkeypatch.setattr("evit_jax.training.loop.DISPATCH_SECONDS", 1e4)
    # The rate and the augmentation both follow from the step's number.
    settings = "steps=20", "checkpoint_every=11", "augment.splice=0.5"
    with jax.log_compiles():
        train(linear(*settings, "log_every=6"), store, tmp_path, devices=jax.devices()[:1])
    assert sum("Compiling" in line and "int32[1,2]" in line for line in caplog.messages) == 1
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["11", "20"]
    monkeypatch.undo()
    one_by_one = run(linear(*settings), store)[0]
    assert {line["step"]: line["loss"] for line in log_of(tmp_path)} == pytest.approx(
        {step: one_by_one[step] for step in (6, 12, 18, 20)}, rel=1e-5
    )


@pytest.mark.thorough
def test_a_step_reads_only_its_blocks_and_never_copies_the_rows():
    config = read_config("vit-small-moco", [*VIT, "batch_size=64", "model.closing_blocks=20"])
    program = traced_step(config, jax.devices()[:1], check(config).shape).lower().compile()
    assert program.memory_analysis().temp_size_in_bytes < 64 * 2 * 384 * 128


@pytest.mark.parametrize(("change", "multiple"), [("batch_size=6", 4), ("accumulate=3", 12)])
def test_a_batch_that_the_devices_do_not_divide_is_refused(tiny, store, tmp_path, change, multiple):
    with pytest.raises(EvitError, match=f"over 4 devices.*multiple of {multiple}"):
        train(tiny(change), store, tmp_path)


@pytest.mark.thorough
def test_an_npz_that_fits_trains_without_tensorflow_or_pytorch(tiny_file, features_file, tmp_path):
    script = "import sys, evit_jax; evit_jax.train(*sys.argv[1:]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, tiny_file, features_file, tmp_path])
    assert {"jax", "tensorflow", "torch"} & set(output.decode().split()) == {"jax"}
