"""Diffusion in an index, on a server and in `evaluate`."""

import json

import httpx
import numpy as np
import pytest

from evit_jax.evaluation import diffusion
from evit_jax.evaluation.metrics import measure
from evit_jax.search import neighbours
from evit_jax.search.database import Entry
from evit_jax.search.index import Index
from evit_jax.search.server import create_app
from input_pipeline.records import Tags


def arcs(count, seed=0):
    """Two long classes side by side, so that a photo is nearer the other class than its own far end."""
    random = np.random.default_rng(seed)
    angles, labels = random.uniform(0, 1.5, count), np.arange(count) % 2
    vectors = random.normal(0, 0.01, (count, 16))
    vectors[:, :3] += np.column_stack([np.cos(angles), np.sin(angles), 0.25 * labels])
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32), labels


def add(collection, names, vectors):
    collection.add([Entry(str(n)) for n in names], vectors, collection.fingerprint, Tags("shuffled", 100))


def test_it_follows_a_class_and_evaluate_scores_what_search_returns(index, monkeypatch):
    monkeypatch.setattr(diffusion, "CANDIDATES", 150)
    (vectors, labels), queries = arcs(210), np.arange(210) >= 200
    plain, reranked = (measure(vectors, labels, queries, rerank=each).scores for each in (False, True))
    assert reranked["map"].mean() > plain["map"].mean() + 0.05
    add(index, range(200), vectors[:200])
    for vector, label, expected in zip(vectors[200:], labels[200:], reranked["map"], strict=True):
        found = [int(hit.id) for hit in index.nearest(vector, 500, rerank=True)]
        ranks = np.flatnonzero(labels[found] == label) + 1
        assert (np.arange(1, 101) / ranks).mean() == pytest.approx(expected, abs=1e-3)


def test_changes_by_another_process_give_what_a_fresh_index_gives(index):
    vectors, _ = arcs(400)
    add(index, range(300), vectors[:300])
    assert [index.link(200), index.link(200)] == [True, False]
    with Index(index.path) as other:
        other.delete([str(row) for row in range(0, 300, 7)])
        add(other, range(290, 340), vectors[300:350])
        for vector in vectors[350:355]:
            kept, fresh = (each.nearest(vector, 40, rerank=True) for each in (index, other))
            assert dict(kept) == pytest.approx(dict(fresh), abs=1e-5)


@pytest.mark.parametrize("count", [0, 1, 2, 25, 1500])
def test_an_exact_copy_comes_first_in_an_index_of_any_size(index, count, monkeypatch):
    monkeypatch.setattr(neighbours, "EXACT_LIMIT", 500)
    vectors, _ = arcs(count)
    outlier = np.full(16, 0.25, np.float32)
    assert index.nearest(outlier, rerank=True) == []
    add(index, [*range(count), "outlier"], np.vstack([vectors, outlier]))
    index.tidy()
    assert len(index.nearest(outlier, 2000, rerank=True)) == count + 1
    for name, vector in [("outlier", outlier), *enumerate(vectors[:5])]:
        first, *others = index.nearest(vector, 5, rerank=True)
        assert first == (str(name), pytest.approx(1, abs=1e-5))
        assert all(-1 <= hit.score <= 0.99 for hit in others)


def test_a_server_reranks_when_asked_or_by_default(evit, full_index, archive, host):
    name, cipher = next(iter(archive.files.items()))
    plain, reranked = ([hit._asdict() for hit in full_index.search(cipher, rerank=r)] for r in (False, True))
    assert plain != reranked
    for place in (host(create_app(full_index)), full_index.path):
        found = json.loads(evit("search", place, archive.cipher / name, "--rerank", "--json").out)
        assert found == reranked
    url = host(create_app(full_index, rerank=True))
    assert httpx.post(f"{url}/search", content=cipher).json() == reranked
    assert httpx.post(f"{url}/search?rerank=false", content=cipher).json() == plain
