import tracemalloc

import numpy as np
import pytest

from evit_jax.errors import EvitError
from evit_jax.evaluation import metrics


def ranked_hits(vectors, labels, query):
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    similarity = unit @ unit[query]
    others = sorted((row for row in range(len(labels)) if row != query), key=lambda row: -similarity[row])
    return [labels[row] == labels[query] for row in others]


def summed_precision(hits):
    return sum(sum(hits[:rank]) / rank for rank in range(1, len(hits) + 1) if hits[rank - 1])


def loop_scores(vectors, labels):
    rankings = [ranked_hits(vectors, labels, query) for query in range(len(labels))]
    return {
        "map_at_100_hits": np.mean([summed_precision(h[:99]) / max(sum(h[:99]), 1) for h in rankings]),
        "map_at_100": np.mean([summed_precision(h[:100]) / max(sum(h), 1) for h in rankings]),
        "precision_at_1": np.mean([h[0] for h in rankings]),
        "precision_at_10": np.mean([np.mean(h[:10]) for h in rankings]),
        "recall_at_100": np.mean([sum(h[:100]) / max(sum(h), 1) for h in rankings]),
        "queries": len(labels),
        "classes": len(set(labels)),
    }


def clusters(rows, classes):
    generator = np.random.default_rng(rows)
    labels = generator.integers(0, classes, rows)
    return generator.normal(size=(classes, 8))[labels] + generator.normal(size=(rows, 8)), labels


@pytest.mark.parametrize(("rows", "classes"), [(2, 1), (7, 3), (100, 4), (101, 4), (260, 2), (260, 120)])
def test_scores_equal_a_plain_loop(rows, classes, monkeypatch):
    monkeypatch.setattr(metrics, "BLOCK_SIMILARITIES", 5000)
    vectors, labels = clusters(rows, classes)
    assert metrics.retrieval_scores(vectors, labels) == pytest.approx(loop_scores(vectors, labels), abs=1e-6)


def test_duplicates_tie_by_row_and_never_hide_the_query():
    generator = np.random.default_rng(0)
    vectors, labels = np.eye(3)[generator.integers(0, 3, 250)], generator.integers(0, 4, 250)
    assert metrics.retrieval_scores(vectors, labels) == pytest.approx(loop_scores(vectors, labels))
    assert metrics.retrieval_scores(np.ones((2, 4)), ["a", "b"])["precision_at_1"] == 0


def test_only_the_strict_score_sees_the_hundredth_result_and_the_missed_ones():
    angles = np.linspace(0, 3, 120)
    labels = np.zeros(120, int)
    labels[[0, 2, 100, 119]] = 1
    scores = metrics.query_scores(np.stack([np.cos(angles), np.sin(angles)], axis=1), labels)
    assert scores["map_at_100_hits"][0] == pytest.approx(1 / 2)
    assert scores["map_at_100"][0] == pytest.approx((1 / 2 + 2 / 100) / 3)


def test_precision_recall_curve_equals_a_plain_loop():
    vectors, labels = clusters(60, 20)
    rankings = [hits for query in range(60) if any(hits := ranked_hits(vectors, labels, query))]

    def precision_at(hits, tenths):
        rank = next(rank for rank in range(1, 60) if 10 * sum(hits[:rank]) >= tenths * sum(hits))
        return np.mean(hits[:rank])

    recall, precision = metrics.precision_recall_curve(vectors, labels, points=10)
    assert recall == pytest.approx(np.arange(1, 11) / 10)
    assert precision == pytest.approx([np.mean([precision_at(h, t) for h in rankings]) for t in range(1, 11)])


def test_the_similarity_matrix_is_never_whole(monkeypatch):
    monkeypatch.setattr(metrics, "BLOCK_SIMILARITIES", 100_000)
    vectors, labels = clusters(3000, 30)
    tracemalloc.start()
    metrics.retrieval_scores(vectors, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 3000 * 4 / 10


@pytest.mark.parametrize(
    ("vectors", "labels", "cause"),
    [
        (np.ones((1, 4)), [0], "at least 2"),
        (np.ones((3, 4)), [0, 1], "one label a row"),
        (np.full((2, 4), np.nan), [0, 0], "NaN"),
    ],
)
def test_unusable_input_is_refused(vectors, labels, cause):
    with pytest.raises(EvitError, match=cause):
        metrics.retrieval_scores(vectors, labels)
