import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from evit_base.errors import EvitError
from evit_jax.experiments import experiment as runs
from evit_jax.experiments.design import Dataset, distinct_runs, expand, read_experiment

TINY = ["steps=4", "batch_size=4", "model.width=8", "model.mlp=8", "moco.queue_size=8"]
# The classes differ in their lengths, and the counts are noise.
LEARNING = ["steps=30", "model.huffman_token=false", "model.heads=1"]
OPTIONS = [f"--set={option}" for option in TINY]


def planned(features, name="ablations", overrides=()):
    return expand(read_experiment(name), {"b": Dataset.open(features)}, overrides)


@pytest.mark.parametrize(("size", "counts"), [("small", (4, 12, 13, 8)), ("paper", (4, 4, 12, 8))])
def test_every_row_of_a_table_is_another_run(evit, make_features, tmp_path, size, counts):
    places = "--data", make_features(), "--pixels", make_features("pixels"), "--workdir", tmp_path / "sweep"
    outcome = evit("baseline", "sweep", *places, "--size", size, "--set=model.heads=2", "--dry-run", "--json")
    cells = json.loads(outcome.out)
    assert [len({cell["run"] for cell in cells if cell["table"] == n}) for n in (4, 5, 6, 7)] == [*counts]
    assert {"L = 4", "s = 32, margin 0.4"} <= {cell["row"] for cell in cells}


def test_at_the_papers_size_arcface_starts_from_the_matching_moco_run(make_features):
    trials = planned(make_features(), "ablations-paper")
    named = {trial.stage.name: trial.run for trial in trials}
    assert {trial.run.init for trial in trials if trial.stage.name == "arcface"} == {trials[2].run}
    assert trials[2].point == {"model.depth": 6}
    assert named["arcface, ResNet-50, lengths"].init == named["moco, ResNet-50, lengths"]


def test_a_dry_run_names_each_folder_and_what_is_missing(evit, make_features, tmp_path):
    places = "--data", make_features(), "--workdir", tmp_path / "sweep"
    out = evit("baseline", "sweep", *places, "--size=paper", "--tables", 6, 7, "--dry-run").out
    assert (out.count("test-pixels"), out.count("vit-arcface-"), "Table 5" in out) == (4, 13, False)
    assert not (tmp_path / "sweep").exists()


def test_mistakes_are_refused_before_any_run(evit, make_features, refused, tmp_path):
    def attempt(words, *options):
        refused(evit("baseline", "sweep", "--workdir", tmp_path / "sweep", *options), words)

    attempt("no labelled test rows", "--data", make_features(labelled=False))
    attempt("model.depth", "--data", make_features(), "--set", "model.deph=2")
    attempt("one name", "--data", make_features(), "--data", make_features())
    attempt("cipher pixels to --pixels", "--data", make_features(), "--pixels", make_features())


def test_a_sweep_goes_on_after_a_failure_and_resumes(evit, make_features, monkeypatch, tmp_path):
    started, broken = [], {2}

    def stand_in(run, workdir):
        started.append(depth := run.config.model.depth)
        if depth in broken:
            raise EvitError("it diverged")
        return {"map_at_100_hits": depth / 10, "map_at_100": 0, "first_loss": 2, "last_loss": 1, "seconds": 1}

    monkeypatch.setattr(runs, "_train_and_score", stand_in)
    command = (
        "baseline",
        "sweep",
        "--data",
        f"b={make_features()}",
        "--workdir",
        tmp_path / "s",
        "--tables",
        4,
    )
    first = evit(*command)
    assert (first.status, "it diverged" in first.err, "it diverged" in first.out) == (1, True, True)
    broken.clear()
    second = evit(*command, "--json")
    assert (second.status, started) == (0, [1, 2, 3, 4, 2])
    cell = json.loads(second.out)[2]
    assert (cell["row"], cell["column"], cell["scores"]["map_at_100_hits"], cell["note"]) == (
        "L = 3",
        "b",
        0.3,
        "",
    )
    evit(*command, "--set", "seed=1")
    assert len(started) == 9


def test_two_jobs_run_side_by_side_and_each_run_waits_for_its_start(make_features, monkeypatch, tmp_path):
    both, ended = threading.Barrier(2, timeout=30), set()

    def stand_in(run, workdir):
        assert not run.init or run.init.name in ended
        both.wait()
        ended.add(run.name)
        return run.name

    monkeypatch.setattr(runs, "process_pool", lambda jobs, task: ThreadPoolExecutor(jobs))
    monkeypatch.setattr(runs, "run_task", stand_in)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    trials = [trial for trial in planned(make_features(), "ablations-paper") if "lengths" in trial.stage.name]
    results = {
        run.name: result for run, result in runs.run_all(distinct_runs(trials)[::-1], tmp_path, jobs=2)
    }
    assert len(results) == 4
    assert results == {name: name for name in ended}


@pytest.mark.thorough
def test_a_run_is_trained_and_scored_on_test_rows(make_features, tmp_path):
    run = planned(make_features(), overrides=[*TINY, *LEARNING])[0].run
    ((_, scores),) = runs.run_all([run], tmp_path / "sweep")
    assert scores["queries"] == 12
    assert scores["map_at_100_hits"] > 0.5


def test_the_golden_scores_open_and_newer_ones_are_refused(tmp_path):
    golden = Path(__file__).parents[1] / "golden" / "baseline" / "scores-1.json"
    assert runs.read_scores(golden)["queries"] == 12
    (tmp_path / "scores.json").write_text('{"version": 2}')
    with pytest.raises(EvitError, match="scores format 2"):
        runs.read_scores(tmp_path / "scores.json")


@pytest.mark.slow
def test_the_papers_table_7_in_two_processes(evit, make_features, tmp_path):
    places = "--data", make_features(), "--workdir", tmp_path / "sweep"
    outcome = evit("baseline", "sweep", *places, *OPTIONS, "--size=paper", "--tables=7", "--jobs=2", "--json")
    assert outcome.status == 0
    assert sum(cell["scores"] is not None for cell in json.loads(outcome.out)) == 4
