"""The scores that reviewers ask for, beside public implementations."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score
from sklearn.neighbors import NearestNeighbors

import evit_jax
from evit_base.errors import EvitError
from evit_jax.evaluation.files import read_embeddings, write_embeddings
from evit_jax.evaluation.metrics import measure
from evit_jax.evaluation.summary import compare, intervals

RANDOM = np.random.default_rng(0)
LABELS = np.append(np.arange(150) % 10, [-1] * 50)
VECTORS = (RANDOM.normal(size=(11, 8))[LABELS] + RANDOM.normal(size=(200, 8))).astype(np.float32)
VECTORS /= np.linalg.norm(VECTORS, axis=1, keepdims=True)
QUERIES = np.arange(200) < 30
IDS = [f"{row}.jpg" for row in range(200)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Queries, a gallery with unlabelled distractors, and a training row that would be the best match."""
    monkeypatch.chdir(tmp_path)
    write_embeddings("e.npz", [*IDS, "t.jpg"], VECTORS[[*range(200), 0]])
    rows = (
        f"{name},{label if label >= 0 else ''},{'query' if query else 'gallery'}\n"
        for name, label, query in zip(IDS, LABELS, QUERIES, strict=True)
    )
    Path("l.csv").write_text("file,label,split\nt.jpg,0,train\n" + "".join(rows))
    return tmp_path


def test_queries_against_a_gallery_score_as_scikit_learn_does(evit, folder):
    result = evit("evaluate", "e.npz", "--labels", "l.csv", "--json")
    assert (result.status, result.err) == (0, "")
    scores, relevant = json.loads(result.out), LABELS[:30, None] == LABELS[30:]
    precisions = list(map(average_precision_score, relevant, VECTORS[:30] @ VECTORS[30:].T))
    assert (scores["map"], scores["queries"]) == (pytest.approx(np.mean(precisions)), 30)
    assert scores["per_class"]["3"]["map"] == pytest.approx(np.mean(precisions[3::10]))
    nearest = NearestNeighbors(n_neighbors=8).fit(VECTORS[30:]).kneighbors(VECTORS[:30])[1]
    for k in (1, 2, 4, 8):
        hit = np.take_along_axis(relevant, nearest[:, :k], axis=1).any(axis=1)
        assert scores[f"hit_at_{k}"] == pytest.approx(hit.mean())
    assert scores["intervals"]["map"][0] < scores["map"] < scores["intervals"]["map"][1]
    assert len(scores["precision_recall"]["precision"]) == 20


THEIRS = """
import json, sys, numpy
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
vectors, labels = map(numpy.array, json.load(sys.stdin))
names = "mean_average_precision", "mean_average_precision_at_r", "precision_at_1"
cases = (vectors, labels), (vectors[:30], labels[:30], vectors[30:], labels[30:])
results = (AccuracyCalculator(names).get_accuracy(*case) for case in cases)
print(json.dumps([[result[name] for name in names] for result in results]))
"""


@pytest.mark.thorough
@pytest.mark.skipif(not find_spec("pytorch_metric_learning"), reason="needs make torch")
def test_scores_equal_pytorch_metric_learnings():
    """In a process of its own, because importing it replaces FAISS's methods."""
    given = json.dumps([VECTORS.tolist(), LABELS.tolist()]).encode()
    results = json.loads(subprocess.check_output([sys.executable, "-c", THEIRS], input=given))
    for queries, theirs in zip((None, QUERIES), results, strict=True):
        scores = measure(VECTORS, LABELS, queries).scores
        assert [scores[name].mean() for name in ("map", "map_at_r", "hit_at_1")] == pytest.approx(theirs)


def test_intervals_and_the_paired_test_agree_with_scipy():
    random, each = np.random.default_rng(1), np.arange(60)
    one = random.random(60)
    other = one + random.normal(0.02, 0.1, 60)
    expected = stats.bootstrap((one,), np.mean, method="percentile", random_state=0).confidence_interval
    assert intervals({"s": one}, each)["s"] == pytest.approx(tuple(expected), abs=0.006)
    test = stats.permutation_test((other - one,), np.mean, permutation_type="samples", random_state=0)
    assert compare({"s": other}, {"s": one}, each)["s"].p == pytest.approx(test.pvalue, abs=0.03)
    assert compare({"s": one}, {"s": one}, each)["s"] == (0, (0, 0), 1)
    # Queries that repeat their class's result add no certainty, if classes are what is drawn.
    assert intervals({"s": one.repeat(9)}, each.repeat(9))["s"] == pytest.approx(tuple(expected), abs=0.006)


def test_a_worse_run_is_told_from_the_first(evit, folder):
    write_embeddings("worse.npz", IDS, VECTORS[:, :2])
    command = "evaluate", "e.npz", "worse.npz", "--labels", "l.csv"
    test = json.loads(evit(*command, "--json").out)["worse.npz"]["against"]["map"]
    assert test["interval"][0] < test["difference"] < test["interval"][1] < 0
    assert test["p"] < 0.01
    assert f"{test['difference']:+.4f}" in evit(*command, "--intervals").out


def test_scale_changes_nothing_and_zeros_are_refused(folder):
    for scale in (1e-25, 1e25):
        write_embeddings("scaled.npz", IDS, VECTORS * scale)
        assert evit_jax.evaluate("scaled.npz", "l.csv") == pytest.approx(evit_jax.evaluate("e.npz", "l.csv"))
    write_embeddings("zero.npz", IDS, VECTORS * (np.arange(200) != 40)[:, None])
    with pytest.raises(EvitError, match=r"zeros for 40\.jpg"):
        evit_jax.evaluate("zero.npz", "l.csv")


def test_doubles_beyond_the_range_of_floats_are_ranked_rightly():
    scaled = measure(VECTORS * np.logspace(-200, 200, 200)[:, None], LABELS)
    assert scaled.scores["map"] == pytest.approx(measure(VECTORS, LABELS).scores["map"], abs=1e-3)


def test_the_order_of_the_label_file_does_not_score_a_collapsed_model(evit, folder):
    write_embeddings("pairs.npz", IDS, np.eye(2)[np.arange(200) // 100])
    Path("sorted.csv").write_text("file,label\n" + "".join(f"{n}.jpg,{n // 50}\n" for n in range(200)))
    result = evit("evaluate", "pairs.npz", "--labels", "sorted.csv", "--json")
    assert "collapsed" in result.err
    # In the file's order, the first class of each pair would score 1 and the second 0.3.
    assert all(0.4 < each["map"] < 0.65 for each in json.loads(result.out)["per_class"].values())


def test_a_strangers_page_is_kept_and_an_address_is_named(evit, folder):
    Path("index.html").write_text("<!doctype html>Mine")
    assert evit("evaluate", "e.npz", "--labels", "l.csv", "--report", "index.html").status == 1
    assert Path("index.html").read_text() == "<!doctype html>Mine"
    assert "is an address" in evit("evaluate", "http://127.0.0.1:1/e.npz", "--labels", "l.csv").err


@pytest.mark.parametrize(("name", "place"), [("e.npy", 12), ("e.npy", 60), ("e.parquet", 8)])
def test_a_damaged_file_is_called_so(folder, name, place):
    write_embeddings(name, IDS, VECTORS)
    with open(name, "r+b") as file:
        file.seek(place)
        file.write(b"(\xff(\xff(")
    with pytest.raises(EvitError, match="damaged"):
        read_embeddings(name)
