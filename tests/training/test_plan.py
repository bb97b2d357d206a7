import json
import sys

import pytest

from evit_base.errors import EvitError
from evit_jax.experiments.job import tpu_slice
from evit_jax.experiments.plan import plan
from evit_jax.training.config import read_config
from evit_jax.training.log import seconds_left
from input_pipeline.store import write_npz

SHALLOW = "model.depth=2"
# An accelerator's plan is the same without the CPU's step, which would be traced beside its own.
QUICK_VIT = f"--set={SHALLOW}", "--set=model.batching=whole"


def test_a_cpu_plan_is_compiled_and_counts_the_training_photos(evit, tiny_file, features_file):
    found = json.loads(evit("plan", tiny_file, "--data", features_file, "--json").out)
    assert (found["memory_from"], found["fits"], found["config"]["steps"]) == ("compiler", True, 8)
    assert found["epochs"] == 8 * 8 / found["photos"]
    assert found["memory_bytes"] > 3 * 4 * found["parameters"]
    assert found["hours"] > 0


def test_a_plan_that_does_not_fit_is_still_printed_and_its_cures_help(evit):
    def planned(*options):
        command = "plan", "paper-arcface-tpu", "--device=v5e", *QUICK_VIT, "--set=batch_size=4096"
        return evit(*command, *options).out

    whole = json.loads(planned("--json"))
    assert (whole["fits"], whole["memory_from"]) == (False, "estimate")
    assert "Fits             no: raise accumulate" in planned()
    parts, spread = (
        json.loads(planned("--json", cure)) for cure in ("--set=accumulate=16", "--accelerators=16")
    )
    assert (parts["fits"], spread["fits"]) == (True, True)
    assert spread["hours"] == pytest.approx(whole["hours"] / 16)


def test_a_gpus_memory_is_estimated_without_the_cuda_extra(evit, tiny_file, monkeypatch):
    for version in 12, 13:
        monkeypatch.setitem(sys.modules, f"jax_cuda{version}_plugin", None)
    found = json.loads(evit("plan", tiny_file, "--device=h100", "--set=model.kind=linear", "--json").out)
    assert (found["fits"], found["memory_from"]) == (True, "estimate")


@pytest.mark.parametrize(
    ("config", "change", "data", "message"),
    [
        ("paper-arcface", SHALLOW, {"scheme": "shuffled"}, "uses block positions"),
        ("compact-arcface", SHALLOW, {"labelled": False}, "needs labels"),
        ("compact-moco", "moco.queue_size=4", {}, "raise moco.queue_size"),
    ],
)
def test_plan_and_launch_refuse_what_train_refuses(evit, make_store, tmp_path, config, change, data, message):
    store = make_store(**data)
    write_npz(tmp_path / "f.npz", store.catalogue, store.features, store.tags)
    run = config, "--data", tmp_path / "f.npz", "--set", change
    for outcome in (evit("plan", *run), evit("launch", "slurm", *run, "--workdir=run", "--dry-run")):
        assert (outcome.status, outcome.out) == (1, "")
        assert message in outcome.err


def test_launch_refuses_another_runs_workdir_and_a_step_that_cannot_fit(
    evit, tiny_file, features_file, finished
):
    launch = "launch", "slurm", tiny_file, "--data", features_file, "--workdir", finished, "--dry-run"
    assert evit(*launch, "--set=accumulate=2", "--set=remat=true").status == 0
    assert "holds a different run" in evit(*launch, "--set=seed=1").err
    tpu = (
        "launch",
        "tpu",
        "paper-arcface-tpu",
        "--data=/f",
        "--workdir=/run",
        "--accelerator-type=v5litepod-1",
    )
    refused = evit(*tpu, *QUICK_VIT, "--set=batch_size=8192", "--dry-run")
    assert (refused.status, "on each v5e: raise accumulate" in refused.err) == (1, True)


def test_a_plan_counts_the_rows_and_says_where_they_go(tiny):
    whole, packed, streamed = (
        plan(tiny(f"input_memory={mebibytes}"), estimate=True) for mebibytes in (400, 200, 100)
    )
    assert (whole.feed, packed.feed, streamed.feed) == ("devices", "packed", "stream")
    assert [each.rows_bytes / 7000 for each in (whole, packed, streamed)] == pytest.approx(
        [52e3, 27.5e3, 0], 0.01
    )
    assert whole.memory_bytes - streamed.memory_bytes == pytest.approx(whole.rows_bytes, 0.02)


def test_a_plan_for_photos_sizes_every_stage_and_says_if_an_epoch_is_not_reached(evit):
    def planned(photos, *options):
        command = (
            "plan",
            "vit-moco-8gpu",
            *QUICK_VIT,
            "--device=h100",
            "--accelerators=8",
            "--estimate",
        )
        return evit(*command, "--photos", photos, *options)

    assert "0.41 of an epoch" in planned(1_000_000).err
    done = [planned(photos, "--set=epochs=10", "--json") for photos in (100_000, 1_000_000, 10_000_000)]
    assert not any("epoch" in each.err for each in done)
    small, large, huge = (json.loads(each.out) for each in done)
    assert (small["feed"], huge["feed"]) == ("devices", "stream")
    assert large["stages"]["train"]["accelerator_hours"] == pytest.approx(8 * large["hours"])
    assert large["stages"]["extract"]["disk_bytes"] == pytest.approx(52e9, 0.02)
    for stage in ("encrypt", "extract", "train", "embed", "evaluate"):
        assert large["stages"][stage]["core_hours"] == pytest.approx(
            10 * small["stages"][stage]["core_hours"], 0.01
        )
    for refused in (planned(0), planned(10**12), planned(9, "--data=f.npz"), planned(9, "--photo-kb=nan")):
        assert (refused.status, "--photo" in refused.err) == (1, True)


def test_an_unknown_device_is_named(tiny):
    with pytest.raises(EvitError, match="choose cpu or one of a100"):
        plan(tiny(), device="h1000")


def test_a_tpu_type_counts_chips():
    assert [tpu_slice(name).devices for name in ("v4-32", "v5litepod-16", "v5p-8", "v6e-4")] == [16, 16, 4, 4]


def test_the_time_left_allows_for_a_closing_phase():
    config = read_config("vit-arcface", ["steps=100", "model.closing_share=0.5"])
    assert seconds_left(config, 10, 128) == pytest.approx(40 + 50 * 4, rel=0.1)
    assert seconds_left(config, 60, 128) == 40
