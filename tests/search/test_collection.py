"""SQLite as the truth, with FAISS following it."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from evit_base.errors import EvitError
from evit_jax.jpeg.folder import check_id
from evit_jax.search import neighbours
from evit_jax.search.database import Entry
from evit_jax.search.index import Index
from input_pipeline.records import Tags

TAGS = Tags("shuffled", 100)


def unit_vectors(count, seed=0):
    vectors = np.random.default_rng(seed).normal(size=(count, 16)).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def add(collection, names, vectors):
    return collection.add([Entry(str(name)) for name in names], vectors, collection.fingerprint, TAGS)


@pytest.fixture
def builds(monkeypatch):
    """Makes 500 vectors a large collection, and lists the size at each build of an inverted file."""
    sizes, build = [], neighbours.build_inverted
    monkeypatch.setattr(neighbours, "EXACT_LIMIT", 500)
    monkeypatch.setattr(
        neighbours, "build_inverted", lambda db, dim: sizes.append(db.position().size) or build(db, dim)
    )
    return sizes


@pytest.fixture
def large(index, builds):
    add(index, range(4000), unit_vectors(4000))
    index.tidy()
    return index


def test_any_run_of_changes_matches_a_plain_dictionary(index):
    generator, truth = np.random.default_rng(0), {}
    with Index(index.path) as other:
        for step in range(80):
            writer = (index, other)[step % 2]
            names = [str(name) for name in generator.choice(30, 4, replace=False)]
            known = len(truth.keys() & set(names))
            if generator.random() < 0.6:
                vectors = unit_vectors(4, step)
                assert add(writer, names, vectors) == known
                truth |= dict(zip(names, vectors, strict=True))
            else:
                assert writer.delete(names) == known
                truth = {name: vector for name, vector in truth.items() if name not in names}
            if step % 3 == 0:
                query = unit_vectors(1, 1000 + step)[0]
                expected = sorted(truth, key=lambda name: -truth[name] @ query)
                assert [hit.id for hit in other.nearest(query, 100)] == expected
                assert len(other) == len(truth)


def test_a_large_collection_gets_an_inverted_file_with_high_recall(large, builds):
    vectors, found = unit_vectors(4000), 0
    for query in unit_vectors(200, 1):
        exact = {str(row) for row in np.argsort(-vectors @ query)[:10]}
        found += len(exact & {hit.id for hit in large.nearest(query)})
    assert builds == [4000]
    assert 0.95 <= found / 2000 < 1
    assert len({hit.id for hit in large.nearest(vectors[0], 5000)}) == 4000


def test_changes_need_no_rebuild_even_after_reopening(large, builds):
    old, new = unit_vectors(4000), unit_vectors(2, 1)
    add(large, ["new", "7"], new)
    large.delete(["9"])
    with Index(large.path) as reopened:
        for collection in (large, reopened):
            assert [collection.nearest(vector, 1)[0].id for vector in new] == ["new", "7"]
            assert collection.nearest(old[7], 1)[0].id != "7"
            assert collection.nearest(old[9], 1)[0].id != "9"
    assert builds == [4000]


@pytest.mark.parametrize("damage", ["deleted", "cut", "flipped"])
def test_a_damaged_snapshot_is_rebuilt(large, builds, damage):
    path = large.path / neighbours.SNAPSHOT
    data = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        path.write_bytes(
            data[:5000] if damage == "cut" else data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]
        )
    for _ in range(2):
        with Index(large.path) as reopened:
            reopened.tidy()
            assert reopened.nearest(unit_vectors(4000)[5], 1)[0].id == "5"
    assert builds == [4000, 4000]


def test_a_database_restored_from_a_backup_wins_over_a_newer_snapshot(large, tmp_path):
    large.close()
    shutil.copy(large.path / "index.sqlite", tmp_path / "backup")
    with Index(large.path) as later:
        later.delete([str(row) for row in range(1000)])
        later.tidy()
    shutil.copy(tmp_path / "backup", large.path / "index.sqlite")
    with Index(large.path) as restored:
        assert restored.nearest(unit_vectors(4000)[5], 1)[0].id == "5"


def test_the_kind_of_search_follows_the_size(index, builds):
    for start, stop in ((0, 400), (400, 800), (800, 1200), (1200, 2000)):
        add(index, range(start, stop), unit_vectors(stop - start, start))
        index.tidy()
    assert builds == [800, 2000]
    index.delete([str(row) for row in range(100, 2000)])
    index.tidy()
    assert index.nearest(unit_vectors(400)[3], 1) == [("3", pytest.approx(1, abs=1e-6))]


def test_searches_go_on_among_writes_and_rebuilds(large, builds):
    vectors = unit_vectors(4000)

    def write():
        for step in range(30):
            add(large, [f"{step}-{row}" for row in range(150)], unit_vectors(150, step + 1))
            large.tidy()

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            assert large.nearest(vectors[11], 3)[0].id == "11"
        writing.result()
    assert len(builds) == 2


def test_wrong_vectors_are_refused(index):
    vectors = unit_vectors(2)
    with pytest.raises(EvitError, match="another model"):
        index.add([Entry("a"), Entry("b")], vectors, "0" * 32, TAGS)
    for names, wrong, cause in (
        ("ab", vectors[:, :8], "16 numbers"),
        ("ab", vectors * 2, "unit length"),
        ("ab", vectors * np.nan, "finite"),
        ("aa", vectors, "same id"),
    ):
        with pytest.raises(EvitError, match=cause):
            add(index, names, wrong)
    with pytest.raises(EvitError, match="finite"):
        index.nearest(vectors[0] * np.nan)
    assert len(index) == 0
    assert index.nearest(vectors[0]) == []


@pytest.mark.parametrize(
    "bad", ["", "/a", "a/", "a//b", "..", "a/../b", "./a", "..\\a", "a\0", "a\x1b[2J", "\udcff", "é" * 2049]
)
def test_ids_that_could_escape_or_act_on_a_terminal_are_refused(bad):
    with pytest.raises(EvitError):
        check_id(bad)


@pytest.mark.parametrize("spread", [1e-2, 1e-4, 1e-6])
@pytest.mark.parametrize(("others", "late"), [(0, 0), (1000, 0), (1000, 1500)])
def test_an_exact_copy_comes_first_among_near_copies(index, builds, spread, others, late):
    """`late` ones arrive after the lists and the rounding were chosen."""
    near = unit_vectors(1, 5) + spread * unit_vectors(2000, 6)
    vectors = np.vstack([unit_vectors(others), near / np.linalg.norm(near, axis=1, keepdims=True)])
    early = len(vectors) - late
    for start, stop in ((0, 400), (400, early), (early, len(vectors))):
        if start < stop:
            add(index, range(start, stop), vectors[start:stop])
            index.tidy()
        for row in range(start, stop, 131):
            for rerank in (False, True):
                assert index.nearest(vectors[row], 1, rerank=rerank) == [(str(row), 1)]
    assert builds == [early]
