import tracemalloc

import jax
import numpy as np
import pytest

from evit_base.errors import EvitError
from evit_jax.evaluation import diffusion, metrics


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
def test_scores_equal_a_plain_loop(rows, classes):
    vectors, labels = clusters(rows, classes)
    assert metrics.retrieval_scores(vectors, labels) == pytest.approx(loop_scores(vectors, labels), abs=1e-6)


def test_duplicates_tie_by_row_and_never_hide_the_query():
    generator = np.random.default_rng(0)
    vectors, labels = np.eye(3)[generator.integers(0, 3, 250)], generator.integers(0, 4, 250)
    assert metrics.retrieval_scores(vectors, labels) == pytest.approx(loop_scores(vectors, labels))
    assert metrics.retrieval_scores(np.ones((2, 4)), ["a", "b"])["precision_at_1"] == 0


def exact_scores(vectors, labels, queries, held):
    """From whole rankings in extended precision."""
    unit = vectors.astype(np.longdouble)
    unit /= np.sqrt((unit**2).sum(axis=1, keepdims=True))
    scores = {"map": [], "map_at_100": [], "precision_at_1": []}
    for query in queries:
        others = np.flatnonzero(held & (np.arange(len(labels)) != query))
        hits = (labels[others] == labels[query])[
            np.argsort(((unit[others] - unit[query]) ** 2).sum(axis=1), kind="stable")
        ]
        precisions = hits * hits.cumsum() / np.arange(1, len(hits) + 1) / max(hits.sum(), 1)
        for name, value in zip(scores, (precisions.sum(), precisions[:100].sum(), hits[0]), strict=True):
            scores[name].append(value)
    return scores


def hard_vectors(kind):
    vectors, labels = clusters(300, 6)
    random = np.random.default_rng(1)
    points = random.normal(size=(3, 8))
    made = {
        "spread": vectors,
        "collapsed": points[0] + 1e-6 * vectors,
        "collapsed to three points": points[np.arange(300) % 3] + 1e-6 * vectors,
        "collapsed but for one": points[(np.arange(300) == 7) * 1] + 1e-5 * vectors,
        "copies": vectors[random.integers(0, 40, 300)],
    }
    return points[0] + 1e-8 * vectors if kind == "doubles" else made[kind].astype(np.float32), labels


@pytest.mark.parametrize(
    "kind", ["spread", "collapsed", "collapsed to three points", "collapsed but for one", "copies", "doubles"]
)
@pytest.mark.parametrize("way", ["small", "large", "devices"])
def test_rounding_decides_no_rank(kind, way, monkeypatch):
    monkeypatch.setattr(metrics, "LARGE", 100 if way == "large" else metrics.LARGE)
    vectors, labels = hard_vectors(kind)
    queries = np.arange(300) % 4 == 0 if kind in ("spread", "collapsed") else None
    found = metrics.measure(vectors, labels, queries, devices=jax.devices()[:2] if way == "devices" else None)
    held = np.ones(300, bool) if queries is None else ~queries
    for name, values in exact_scores(vectors, labels, metrics.query_rows(300, queries, None), held).items():
        np.testing.assert_allclose(found.scores[name], np.array(values, float), atol=1e-12)


@pytest.mark.parametrize("unit", [False, True])
def test_a_large_gallery_is_ranked_where_it_lies(unit):
    vectors, labels = clusters(metrics.LARGE + 1, 300)
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True) if unit else vectors).astype(
        np.float32
    )
    found = metrics.measure(vectors, labels, sample=12).scores
    exact = exact_scores(vectors, labels, metrics.query_rows(len(labels), None, 12), labels >= 0)
    for name, values in exact.items():
        np.testing.assert_allclose(found[name], np.array(values, float), atol=1e-7)


def test_a_sample_of_queries_scores_as_in_the_whole_with_or_without_reranking():
    vectors, labels = clusters(200, 5)
    for queries, rerank in ((None, False), (np.arange(200) % 2 == 0, False), (None, True)):
        whole = metrics.measure(vectors, labels, queries, rerank=rerank).scores["map"]
        some = metrics.measure(vectors, labels, queries, rerank=rerank, sample=30).scores["map"]
        places = np.isin(metrics.query_rows(200, queries, None), metrics.query_rows(200, queries, 30))
        assert some.tolist() == whole[places].tolist()


def test_reranking_is_the_same_on_devices():
    vectors, labels = clusters(90, 3)
    here, there = (metrics.measure(vectors, labels, rerank=True, devices=d) for d in (None, jax.devices()))
    assert here.scores["map"].tolist() == there.scores["map"].tolist()


def test_links_sought_in_clusters_are_nearly_all_the_true_ones(monkeypatch):
    vectors = clusters(3000, 30)[0].astype(np.float32)
    exact = diffusion.nearest_links(vectors)
    gaps = np.square(vectors - vectors[5]).sum(axis=1)
    assert exact[5].tolist() == np.argsort(gaps)[1:21].tolist()
    monkeypatch.setattr(diffusion, "CLUSTER_SIZE", 50)
    assert 0.9 < (diffusion.nearest_links(vectors)[..., None] == exact[:, None]).any(axis=1).mean() < 1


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

    _, recall, precision = metrics.measure(vectors, labels, points=10)
    assert recall == pytest.approx(np.arange(1, 11) / 10)
    assert precision == pytest.approx([np.mean([precision_at(h, t) for h in rankings]) for t in range(1, 11)])


def test_the_similarity_matrix_is_never_whole():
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
