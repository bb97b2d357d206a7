import json
from html.parser import HTMLParser

import numpy as np
import pytest

from evit_base.errors import EvitError
from evit_jax.evaluation.evaluate import evaluate
from evit_jax.evaluation.files import write_embeddings
from evit_jax.evaluation.metrics import BASIC_SCORES, retrieval_scores
from evit_jax.evaluation.summary import map_rows, read_log
from evit_jax.jpeg.folder import view_id
from evit_jax.models.saved import save_model
from input_pipeline.tables import write_table

IDS = np.array([f"{row}.jpg" for row in range(40)])
LABELS = np.array(["<script>alert(1)</script>", r"$\oops$", "_写真", "d"] * 10)
VECTORS = np.random.default_rng(0).normal(size=(40, 6)) + 2 * np.eye(6)[np.arange(40) % 4]
TURN = np.linalg.qr(np.random.default_rng(1).normal(size=(7, 7)))[0]
FIRST_HALF = np.arange(40) < 20


def basic(scores):
    return {name: scores[name] for name in (*BASIC_SCORES, "queries", "classes")}


def write_labels(path, **columns):
    with path.open("wb") as file:
        write_table(
            file, {name: list(cells) for name, cells in {"file": IDS, "label": LABELS, **columns}.items()}
        )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Embeddings in another order than their labels, with no split in one label file and two in another."""
    monkeypatch.chdir(tmp_path)
    write_embeddings("e.npz", IDS[::-1], VECTORS[::-1])
    write_labels(tmp_path / "all.csv")
    splits = {"a": np.where(FIRST_HALF, "test", "train"), "b": np.where(FIRST_HALF, "validation", "test")}
    write_labels(tmp_path / "two.csv", **splits)
    return tmp_path


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources, self.pictures = set(), [], [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]
        self.pictures += [value for name, value in attrs if name == "alt"]

    def handle_data(self, data):
        self.text.append(data)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        (["all.csv"], np.s_[:]),
        (["two.csv", "--split-column", "a"], FIRST_HALF),
        (["two.csv", "--split-column", "b"], ~FIRST_HALF),
        (["two.csv", "--split-column", "b", "--split", "validation"], FIRST_HALF),
    ],
)
def test_only_the_rows_of_the_split_are_ranked(evit, folder, options, rows):
    result = evit("evaluate", "e.npz", "--json", "--labels", *options)
    assert (result.status, result.err) == (0, "")
    assert basic(json.loads(result.out)) == pytest.approx(retrieval_scores(VECTORS[rows], LABELS[rows]))


def test_a_sample_of_queries_is_seeded_and_gets_its_intervals(evit, folder):
    command = "evaluate", "e.npz", "--labels", "all.csv", "--queries"
    some = json.loads(evit(*command, 12, "--json").out)
    assert (some["queries"], some["map"]) == (12, evaluate("e.npz", "all.csv", queries=12)["map"])
    assert "{:.4f} to {:.4f}".format(*some["intervals"]["map"]) in evit(*command, 12).out
    assert evaluate("e.npz", "all.csv", queries=999) == evaluate("e.npz", "all.csv")
    assert evit(*command, 0).status == 1


def test_a_nearly_collapsed_file_gets_its_exact_score(folder):
    np.savez("doubles.npz", ids=IDS, embeddings=np.hstack([np.ones((40, 1)), 1e-9 * VECTORS]) @ TURN)
    nearest = np.square(VECTORS[:, None] - VECTORS).sum(axis=2).argsort(axis=1)[:, 1]
    assert evaluate("doubles.npz", "all.csv")["precision_at_1"] == np.mean(LABELS[nearest] == LABELS)


def test_both_definitions_are_printed_by_name(evit, folder):
    lines = dict(
        line.split() for line in evit("evaluate", "e.npz", "--labels", "all.csv").out.splitlines()[1:]
    )
    for name in ("map_at_100_hits", "map_at_100"):
        assert lines[name] == f"{retrieval_scores(VECTORS, LABELS)[name]:.4f}"


def test_views_and_unlabelled_rows_are_left_out(folder):
    ids = [*IDS, view_id("0.jpg", 1), "unlabelled.jpg", "unlisted.jpg"]
    write_embeddings("more.npz", ids, np.concatenate([VECTORS, VECTORS[:3]]))
    write_labels(folder / "more.csv", file=ids[:-1], label=[*LABELS, LABELS[0], ""])
    assert evaluate("more.npz", "more.csv") == evaluate("e.npz", "all.csv")


def test_an_array_without_ids_is_labelled_by_row_number(folder):
    np.save("bare.npy", VECTORS)
    write_labels(folder / "rows.csv", file=map(str, range(40)))
    assert evaluate("bare.npy", "rows.csv") == evaluate("e.npz", "all.csv")


def test_runs_are_compared_on_the_rows_that_all_have(evit, folder):
    write_embeddings("half/e.npz", IDS[:20], VECTORS[:20])
    result = evit("evaluate", "e.npz", "half/e.npz", "--labels", "all.csv", "--json")
    assert "20 of 40 rows, such as 20.jpg, have no embedding" in result.err
    half = pytest.approx(retrieval_scores(VECTORS[:20], LABELS[:20]))
    scores = {name: basic(each) for name, each in json.loads(result.out).items()}
    assert scores == {f"{folder.name}/e.npz": half, "half/e.npz": half}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["e.npz"], "--labels"),
        (["e.npz", "--labels", "absent.csv"], "absent.csv"),
        (["absent.npz", "--labels", "all.csv"], "absent.npz"),
        (["e.npz", "--labels", "two.csv"], "--split-column"),
        (["e.npz", "--labels", "all.csv", "--split", "validation"], "no labelled validation rows"),
        (["strangers.npz", "--labels", "all.csv"], "none of the rows"),
        (["bare.npy", "--labels", "all.csv"], "bare.ids.txt"),
        (["twice.npz", "--labels", "all.csv"], "0.jpg more than once"),
        (["e.npz", "--labels", "all.csv", "--report", "all.csv"], "is also an input"),
        (["--report", "strangers.npz", "e.npz", "--labels", "all.csv"], "is not a page"),
        (["e.npz", "--labels", "all.csv", "--report", "r.html", "--workdir", "."], "no metrics.jsonl"),
    ],
)
def test_mistakes_get_one_line(evit, folder, arguments, cause):
    write_embeddings("strangers.npz", ["x", "y"], VECTORS[:2])
    np.save("bare.npy", VECTORS)
    write_embeddings("twice.npz", [*IDS[:-1], IDS[0]], VECTORS)
    result = evit("evaluate", *arguments)
    assert result.status != 0
    assert (result.out, result.err.count("\n")) == ("", 1)
    assert cause in result.err


def test_the_report_stands_alone_and_keeps_names_as_text(evit, folder, model, feature_file):
    save_model(model, folder / "run" / "model")
    records = [{"step": 1, "loss": 3.0}, {"step": 2, "loss": 2.0, "validation_map": 0.5}]
    (folder / "run" / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert evit("embed", feature_file, "out/<i>.parquet", "--model", "run").status == 0
    result = evit("evaluate", "e.npz", "out/<i>.parquet", "--labels", "all.csv", "--report", "r.html")
    assert result.status == 0
    page = Page(folder / "r.html")
    assert not page.tags & {"script", "i"}
    assert all(source.startswith("data:") for source in page.sources)
    assert {*LABELS, "<i>.parquet", f"{evaluate('e.npz', 'all.csv')['map_at_100']:.4f}"} <= set(page.text)
    assert page.pictures == [
        "Precision against recall for each run",
        "map_at_100_hits of each class for each run",
        "map_at_100 of each class for each run",
        "t-SNE map of e.npz",
        "t-SNE map of <i>.parquet",
        "loss against the step",
        "validation_map against the step",
    ]


def test_two_equal_images_still_get_a_report(evit, folder):
    write_embeddings("two.npz", IDS[:2], np.ones((2, 4)))
    result = evit("evaluate", "two.npz", "--labels", "all.csv", "--report", "r.html")
    assert result.status == 0
    assert "alone in their class" in result.err
    assert "t-SNE map of two.npz" in Page(folder / "r.html").pictures


def test_the_map_shows_thirty_images_of_ten_full_classes():
    labels = np.repeat(np.arange(30), [50, 3] * 15)
    rows = map_rows(labels)
    assert len(set(rows)) == 300
    assert np.unique(labels[rows], return_counts=True)[1].tolist() == [30] * 10


def test_a_log_may_repeat_steps_and_end_halfway_through_a_line(tmp_path):
    lines = ['{"step": 1, "loss": 4}', '{"step": 2, "loss": 9}', '{"step": 2, "loss": 3, "x": NaN}', '{"st']
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    log = read_log(tmp_path)
    assert {name: np.array(curve).tolist() for name, curve in log.items()} == {"loss": [[1, 2], [4, 3]]}
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines[::-1]))
    with pytest.raises(EvitError, match="line 1"):
        read_log(tmp_path)
