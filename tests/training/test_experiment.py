import csv
import dataclasses
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml

from evit_base.errors import EvitError
from evit_jax.cli.main import build_parser
from evit_jax.experiments import experiment as runs
from evit_jax.experiments.design import (
    Dataset,
    datasets_from,
    distinct_runs,
    expand,
    part,
    read_experiment,
    shipped_experiments,
)
from evit_jax.experiments.experiment import Stopped, result_rows
from evit_jax.training.cluster import stop_requests
from evit_jax.training.loop import Outcome
from input_pipeline.records import Tags
from input_pipeline.shards import Shard
from input_pipeline.store import write_npz

DATA = {name: Dataset(name, name, Tags()) for name in "ab"}
GRID = """
seeds = [0, 1, 2]
[set]
steps = 7
[grid]
model.depth = [1, 2]
arcface.scale = [8, 16]
[[stages]]
name = "moco"
config = "compact-moco"
[[stages]]
name = "arcface"
config = "compact-arcface"
init = "moco"
"""


@pytest.fixture
def grid(tmp_path):
    (tmp_path / "grid.toml").write_text(GRID)
    return tmp_path / "grid.toml"


@pytest.fixture(scope="module")
def features_file(make_store, tmp_path_factory):
    """Every fourth photo is a test photo."""
    store, path = (
        make_store(splits=["train", "train", "train", "test"] * 16),
        tmp_path_factory.mktemp("b") / "b.npz",
    )
    write_npz(path, store.catalogue, store.features, store.tags)
    return path


@pytest.fixture
def trained(monkeypatch):
    """Stands in for training. Lists the runs that it was given, and raises `errors[depth, seed]`."""

    class Calls(list):
        def __call__(self, run, workdir):
            self.append(run)
            if error := self.errors.get((run.config.model.depth, run.config.seed)):
                raise error
            return {
                "map_at_100_hits": run.config.model.depth / 10 + run.config.seed / 100,
                "map_at_100": 0,
                "seconds": 1,
            }

    (calls := Calls()).errors = {}
    monkeypatch.setattr(runs, "_train_and_score", calls)
    return calls


def test_two_stages_and_two_seeds_end_in_a_table(evit, experiment_file, features_file, tmp_path):
    options = "--data", f"b={features_file}", "--workdir", tmp_path, "--set=model.kind=linear"
    done = evit("experiment", experiment_file, *options)
    assert done.status == 0, done.err
    assert (tmp_path / "results.txt").read_text() == done.out
    moco, arcface = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert (arcface["stage"], arcface["seeds"], "dataset" in arcface) == ("'=arcface", "2", False)
    folders = [tmp_path / name for name in moco["folders"].split()]
    scores = [json.loads((folder / "scores.json").read_text())["map_at_100"] for folder in folders]
    assert float(moco["map_at_100_std"]) == statistics.stdev(scores)
    assert json.loads((tmp_path / arcface["folders"].split()[0] / "run.json").read_text())["init"]
    rows = (f"{row:04}.jpg,{row // 16}\n" for row in range(3, 64, 4))
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(rows))
    again = evit(
        "evaluate", folders[0] / "test-embeddings.npz", "--labels", tmp_path / "labels.csv", "--json"
    )
    assert json.loads(again.out)["map_at_100"] == pytest.approx(scores[0], abs=1e-4)
    assert "Two &lt;stages&gt;" in (tmp_path / "report.html").read_text()

    # A later stage that is still to be scored has the model that it starts from mended.
    (tmp_path / arcface["folders"].split()[0] / "scores.json").unlink()
    (folders[0] / "model" / "model.safetensors").write_bytes(b"cut")
    mended = evit("experiment", experiment_file, *options)
    assert (mended.status, mended.out, "made again" in mended.err) == (0, done.out, True)


def test_a_stage_teaches_the_next_and_published_scores_stand_beside_ours(
    evit, tiny_file, features_file, tmp_path
):
    (file := tmp_path / "e.toml").write_text(f"""
        [[stages]]
        name = "teacher"
        config = "histogram"
        grid = {{ model.width = [4, 8] }}
        published = {{ b = [0.25, 0.5], a = [0.1, 0.2] }}
        [[stages]]
        name = "student"
        config = "{tiny_file}"
        set = {{ objective = "distil", steps = 1, model.kind = "linear" }}
        teacher = "teacher"
    """)
    options = file, "--data", f"b={features_file}", "--workdir", tmp_path
    assert evit("launch", "slurm", "--dry-run", *options).status == 0
    done = evit("experiment", *options)
    assert (done.status, "| published |" in done.out, "| 0.250 " in done.out) == (0, True, True), done.err
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [row["published"] for row in rows] == ["0.25", "0.5", "", ""]
    taught = [np.load(tmp_path / row["folders"] / "teacher.npz")["embeddings"].shape for row in rows[2:]]
    assert taught == [(48, 4), (48, 8)]


def test_a_stage_may_have_seeds_and_datasets_of_its_own(tmp_path):
    (file := tmp_path / "e.toml").write_text("""
        [[stages]]
        name = "moco"
        config = "compact-moco"
        datasets = ["b"]
        grid = { seed = [3, 4], model.depth = [1, 2] }
        published = { b = [0.25, 0.5] }
    """)
    trials = expand(read_experiment(file), DATA)
    assert [(trial.dataset, trial.config.seed) for trial in trials] == [("b", 3)] * 2 + [("b", 4)] * 2
    assert [(len(row.folders), row.published) for row in result_rows(trials, {})] == [(2, 0.25), (2, 0.5)]


def test_a_student_is_trained_again_when_its_teachers_file_is_replaced(tmp_path):
    (file := tmp_path / "e.toml").write_text('[[stages]]\nname = "student"\nconfig = "vit-small-distil"')

    def folder(name, content):
        (tmp_path / "new").write_bytes(content)
        (tmp_path / "new").replace(tmp_path / name)
        return expand(read_experiment(file), DATA, [f"distil.teacher={tmp_path / name}"])[0].run.name

    assert folder("t.npz", b"first") == folder("moved.npz", b"first") != folder("t.npz", b"other")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('teacher = "moco"', "objective is distil"),
        ('teacher = "arcface"', "one stage as init and another"),
        ("published = { a = [0.1, 0.2] }", "which has 1"),
        ('published = { a = "high" }', "one number"),
        ("published = 0.5", "by dataset"),
    ],
)
def test_a_wrong_teacher_or_published_score_is_refused(grid, line, cause):
    grid.write_text(GRID + line)
    with pytest.raises(EvitError, match=cause):
        expand(read_experiment(grid), DATA)


@pytest.mark.parametrize("name", ["results.csv", "results.txt", "report.html"])
def test_anothers_results_are_refused_before_any_run(evit, grid, trained, features_file, tmp_path, name):
    (tmp_path / name).write_text("mine")
    for command in (["experiment"], ["launch", "slurm", "--dry-run"]):
        outcome = evit(*command, grid, "--data", features_file, "--workdir", tmp_path)
        assert (outcome.status, f"{name} exists" in outcome.err) == (1, True)
    assert ((tmp_path / name).read_text(), trained) == ("mine", [])


def test_a_failure_spares_the_rest_and_only_what_is_left_runs_again(
    evit, grid, trained, features_file, tmp_path
):
    command = "experiment", grid, "--data", features_file, "--workdir", tmp_path / "x"
    trained.errors = {(1, 2): EvitError("it diverged"), (2, 0): RuntimeError("a fault")}
    first = evit(*command)
    assert (first.status, len(trained)) == (1, 18)
    assert [cell.strip() for cell in first.out.splitlines()[2].split("|")[1:-1]] == [
        *(
            "moco",
            "1",
            "",
            "2",
            "0.105 ± 0.007",
            "0.000 ± 0.000",
            "it diverged",
        )
    ]
    assert evit(*command, "--report").out == first.out
    trained.errors = {}
    second = evit(*command)
    assert (second.status, len(trained), "diverged" in second.out) == (0, 24, False)


@pytest.mark.parametrize(("error", "status"), [(Stopped(15), 143), (ConnectionError("an outage"), 1)])
def test_a_signal_or_an_outage_ends_it_and_fails_no_run(
    evit, grid, trained, features_file, tmp_path, error, status
):
    trained.errors = {(1, 0): error}
    outcome = evit("experiment", grid, "--data", features_file, "--workdir", tmp_path, "--mistake-status", 2)
    assert (outcome.status, len(trained), list(tmp_path.rglob("failure.txt"))) == (status, 1, [])


def histograms(folder):
    (folder / "fit.toml").write_text(
        'seeds = [0, 1]\n[[stages]]\nname = "h"\nconfig = "histogram"\nset.model.width = 4'
    )
    return "experiment", folder / "fit.toml", "--workdir", folder / "runs", "--data", folder / "f.npz"


def test_features_with_no_split_need_trained_on(evit, store, tmp_path):
    write_npz(tmp_path / "f.npz", store.catalogue, store.features, store.tags)
    command = histograms(tmp_path)
    for refused in (evit(*command), evit("launch", "slurm", *command[1:], "--dry-run")):
        assert (refused.status, refused.out, "--trained-on" in refused.err) == (1, "", True)
    assert not (tmp_path / "runs").exists()
    assert "--trained-on" in evit("launch", "slurm", *command[1:], "--dry-run", "--trained-on").out
    assert "scored on its training photos" in evit(*command, "--trained-on").out


@pytest.mark.parametrize("in_place", [False, True])
def test_features_that_are_replaced_midway_give_no_score(
    evit, features_file, make_store, tmp_path, monkeypatch, in_place
):
    other = make_store(splits=["train", "train", "train", "test"] * 16, seed=1)
    write_npz(tmp_path / "other.npz", other.catalogue, other.features, other.tags)
    shutil.copy(features_file, tmp_path / "f.npz")
    train = runs.train

    def train_and_replace(*arguments):
        (shutil.copyfile if in_place else os.replace)(tmp_path / "other.npz", tmp_path / "f.npz")
        return train(*arguments)

    monkeypatch.setattr(runs, "train", train_and_replace)
    outcome = evit(*histograms(tmp_path))
    assert (outcome.status, "f.npz has been replaced" in outcome.out) == (1, True)
    assert not list(tmp_path.rglob("scores.json"))


@pytest.mark.thorough
def test_sigterm_saves_every_run_of_several_jobs(experiment_file, features_file, wait_for, tmp_path):
    options = "--data", features_file, "--workdir", tmp_path, "--jobs=2", "--set=steps=100000"
    command = [sys.executable, "-m", "evit_jax", "experiment", experiment_file, *options]
    with subprocess.Popen([*command, "--set=checkpoint_every=100000"]) as job:
        try:
            wait_for(
                lambda: job.poll() or sum(log.stat().st_size > 0 for log in tmp_path.glob("*/*.jsonl")) == 2
            )
        finally:
            job.terminate()
    assert job.returncode == 143
    assert len({path.parents[1] for path in tmp_path.glob("*/checkpoints/[0-9]*")}) == 2
    assert not list(tmp_path.rglob("failure.txt"))


def test_a_signal_is_passed_on_to_each_job(evit, grid, features_file, wait_for, tmp_path, monkeypatch):
    """Threads stand in for the jobs' processes."""
    told, both = [], threading.Barrier(2, lambda: signal.raise_signal(signal.SIGTERM), timeout=60)

    def train_until_told(run, workdir):
        both.wait()
        wait_for(lambda: len(told) == 2, 60)
        raise Stopped(signal.SIGTERM)

    def threads(jobs, task):
        monkeypatch.setattr(runs, "run_task", task)
        return ThreadPoolExecutor(jobs)

    monkeypatch.setattr(runs, "process_pool", threads)
    monkeypatch.setattr(runs, "_train_and_score", train_until_told)
    monkeypatch.setattr(os, "kill", lambda process, number: told.append(number))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    outcome = evit("experiment", grid, "--data", features_file, "--workdir", tmp_path, "--jobs=2")
    assert (outcome.status, told, list(tmp_path.rglob("failure.txt"))) == (143, [signal.SIGTERM] * 2, [])


def test_several_jobs_are_refused_on_a_tpu(grid, features_file, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setenv("TPU_ML_PLATFORM", "JAX")
    with pytest.raises(EvitError, match="TPU"):
        runs.run_experiment(grid, {"b": features_file}, tmp_path / "runs", jobs=2)
    assert not (tmp_path / "runs").exists()


def test_a_folder_from_before_a_recipe_was_corrected_keeps_its_runs(
    evit, grid, trained, features_file, tmp_path
):
    (new, *_) = distinct_runs(expand(read_experiment(grid), {"test": Dataset.open(features_file)}))
    old = dataclasses.replace(new, config=new.config.uncorrected)
    assert old.name != new.name
    (tmp_path / "x" / old.name).mkdir(parents=True)
    assert evit("experiment", grid, "--data", features_file, "--workdir", tmp_path / "x").status == 0
    assert trained[0].name == old.name


def test_a_first_stage_is_shared_and_parts_cover_every_run_once(grid):
    trials = expand(read_experiment(grid), DATA, ["steps=9", "model.depth=5"])
    assert {(trial.config.steps, trial.config.model.depth) for trial in trials} == {(9, 1), (9, 2)}
    all_runs = distinct_runs(trials)
    assert [sum(len(run.ancestors) == depth for run in all_runs) for depth in (0, 1)] == [12, 24]
    assert all(run.init.config.seed == run.config.seed for run in all_runs if run.init)
    families = [part(all_runs, Shard(index, 5)) for index in range(5)]
    assert all(run.init in family for family in families for run in family if run.init)
    waves = [part(all_runs, Shard(index, 5), depth) for index in range(5) for depth in (0, 1)]
    for parts in (families, waves):
        assert sorted(run.name for each in parts for run in each) == sorted(run.name for run in all_runs)


@pytest.mark.parametrize("name", shipped_experiments())
def test_a_shipped_experiment_is_valid(name):
    experiment = read_experiment(name)
    variants = {f"b-{stage.data}": Dataset(stage.data, stage.data, Tags()) for stage in experiment.stages}
    del variants["b-"]
    trials = expand(experiment, DATA | variants)
    assert {trial.stage.name for trial in trials if trial.run} == {stage.name for stage in experiment.stages}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds = [0, 1, 2]", "seeds = 3", "seeds must be a list"),
        ("seeds", "seed", "has the key 'seed'"),
        ('init = "moco"', 'init = "arcface"', "name an earlier stage"),
        ('name = "arcface"', 'name = "moco"', "two stages are named"),
        ('config = "compact-moco"', "", "stage 1 has no config"),
        ('"compact-moco"', '{ a = "compact-moco" }', "no config for the dataset b"),
        ("steps", "stepz", "the nearest is steps"),
        ("model.depth", "model.deph", "the nearest is model.depth"),
        ("[1, 2]\n", "[]\n", "no value for model.depth"),
        ("[1, 2]\n", "[1, -2]\n", "model.depth must be 0 or more"),
        ("[8, 16]", str([*range(1, 2000)]), "over the limit"),
        ("seeds", 'datasets = ["x"]\nseeds', "--data x=FEATURES"),
        ('init = "moco"', 'init = "moco"\ngrid.model.mlp = [8, 16]', "cannot change model.mlp"),
        ('"compact-arcface"', '"histogram"', "leave out its init"),
    ],
    ids=range(14),
)
def test_a_mistake_in_the_file_is_named(grid, old, new, message):
    grid.write_text(GRID.replace(old, new))
    with pytest.raises(EvitError, match=message):
        expand(read_experiment(grid), DATA)


def test_a_file_and_its_configs_travel_to_hosts_that_cannot_read_them(evit, experiment_file):
    manifest = evit("launch", "k8s", experiment_file, "--data=a=/a", "--workdir=/x", "--dry-run").out
    spec = list(yaml.safe_load_all(manifest))[1]["spec"]
    args = build_parser().parse_args(spec["template"]["spec"]["containers"][0]["command"][1:])
    assert (spec["completions"], args.shard) == (2, "$(JOB_COMPLETION_INDEX)/2")
    assert str(experiment_file.parent) not in manifest
    there, here = (
        distinct_runs(expand(read_experiment(each), DATA)) for each in (args.experiment, experiment_file)
    )
    assert there == here


def test_launch_refuses_an_experiment_whose_later_stage_must_fail(evit, grid, features_file):
    grid.write_text(GRID.replace("compact-arcface", "vit-small-arcface"))
    refused = evit("launch", "slurm", grid, "--data", features_file, "--workdir=x", "--dry-run")
    assert (refused.status, refused.out) == (1, "")
    assert "arcface, test" in refused.err
    assert "config of the same kind" in refused.err


def test_a_setting_of_an_earlier_stage_alone_still_parts_the_rows(grid):
    grid.write_text(GRID.replace("arcface.scale = [8, 16]", "moco.temperature = [0.1, 0.2]"))
    rows = result_rows(expand(read_experiment(grid), DATA), {})
    assert [len(row.folders) for row in rows] == [3] * 16


def test_a_signal_in_a_runs_last_step_ends_the_experiment(evit, grid, features_file, tmp_path, monkeypatch):
    def finishes(*_):
        with stop_requests():
            signal.raise_signal(signal.SIGTERM)
        return Outcome(7)

    monkeypatch.setattr(runs, "train", finishes)
    assert evit("experiment", grid, "--data", features_file, "--workdir", tmp_path).status == 143
    assert evit("experiment", grid, "--data", features_file, "--workdir", tmp_path, "--report").status == 0


def test_launch_warns_of_paths_that_no_volume_holds(evit, experiment_file, features_file):
    command = "launch", "k8s", experiment_file, "--data", features_file, "--workdir=/runs/x", "--dry-run"
    command += ("--set=model.kind=linear",)
    outside = evit(*command, "--volume=c:/shared").err
    inside = evit(*command, "--volume=c:/runs", f"--volume=d:{features_file.parent}").err
    for warning in ("will be lost", "is not sent"):
        assert (warning in outside, warning in inside) == (True, False)


def test_a_path_with_an_equals_sign_needs_no_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1").mkdir()
    assert datasets_from(["lr=0.1", "a=lr=0.1"]) == {"test": "lr=0.1", "a": "lr=0.1"}
