"""An index moves to another model in place, even while it is served."""

import dataclasses
import json
from functools import cache

import httpx
import jax
import numpy as np
import pytest
from filelock import FileLock

from evit_base.errors import EvitError
from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.models.embedder import Embedder
from evit_jax.models.saved import load_model, save_model
from evit_jax.search import index as index_module
from evit_jax.search import model_change, neighbours
from evit_jax.search.database import Database
from evit_jax.search.index import Index
from evit_jax.search.model_change import change_model
from evit_jax.search.protocol import Tally
from evit_jax.search.update import update_index

A, B = "kind0/photo0.jpg", "kind1/photo0.jpg"


class KilledError(Exception):
    pass


@pytest.fixture(scope="module")
def other(fit_model):
    return fit_model(12)


@pytest.fixture(scope="module")
def embedder_of(model, other):
    models = {loaded.fingerprint: loaded for loaded in map(load_model, (model, other))}
    return cache(lambda fingerprint: Embedder(models[fingerprint]))


@pytest.fixture(autouse=True)
def _compile_once(monkeypatch, embedder_of):
    for module in (index_module, model_change):
        monkeypatch.setattr(module, "Embedder", lambda model, _: embedder_of(model.fingerprint))


@pytest.fixture
def small(index, archive):
    for name in list(archive.files)[::6]:
        index.put(name, [archive.files[name]])
    return index


def check_vectors(path, model, count):
    """Each image's score for a query is what `model` alone gives."""
    with Index.open(path, model) as index:
        vectors = {e.id: index.embed(index.fetch(e.id)) for e in index.entries() if index.has_vector(e.id)}
        query = next(iter(vectors.values()))
        expected = {name: pytest.approx(float(vector @ query), abs=1e-4) for name, vector in vectors.items()}
        assert (dict(index.nearest(query, 100)), len(vectors)) == (expected, count)


def test_a_running_server_takes_the_change_up_and_keeps_everything(evit, http, small, archive, other):
    small.put("sealed", [encrypt_bytes(b"notes", archive.key, scheme="sealed")])
    small.put(A, [archive.files["kind0/photo1.jpg"]], trash=True)
    routes = "/files", "/trash"
    before, info = [http.get(route).json() for route in routes], http.get("/info").json()
    inodes = {path: path.stat().st_ino for path in small.path.rglob("*.jpg")}
    http.post("/search?rerank=true", content=archive.files[B])

    with Index(small.path) as stale:
        assert evit("index", small.path, small.path, "--model", other).status == 0
        with pytest.raises(EvitError, match="changed its model"):
            stale.nearest(np.eye(16)[0])
    for rerank in (False, True):
        assert http.post(f"/search?rerank={rerank}", content=archive.files[B]).json()[0]["id"] == B
    assert http.get("/info").json() == info | {"model": load_model(other).fingerprint, "dim": 12}
    assert [http.get(route).json() for route in routes] == before
    assert {path: path.stat().st_ino for path in small.path.rglob("*.jpg")} == inodes
    assert load_model(small.path).fingerprint == load_model(other).fingerprint
    check_vectors(small.path, other, 4)


def test_uploads_and_deletions_during_the_change_are_carried_over(small, archive, other, monkeypatch):
    embed, jobs = model_change._Reembedding._embed, [True]

    def busy(work, entries):
        done = embed(work, entries)
        if jobs and jobs.pop():
            small.put("late", [archive.files[B]])
            small.put(A, [archive.files[B]])
            small.delete([B])
        return done

    monkeypatch.setattr(model_change._Reembedding, "_embed", busy)
    assert change_model(small.path, other) == Tally(replaced=4)
    check_vectors(small.path, other, 4)


@pytest.mark.parametrize("method", ["put", "search"])
def test_a_vector_made_just_before_the_switch_is_made_again(small, archive, other, method):
    embedder = small.embedder
    small.embedder = lambda features: change_model(small.path, other) and embedder(features)
    if method == "put":
        small.put(B, [archive.files[B]])
    assert small.search(archive.files[B])[0] == (B, pytest.approx(1, abs=1e-5))
    check_vectors(small.path, other, 4)


def test_the_old_models_snapshot_is_never_used(index, archive, other, monkeypatch):
    monkeypatch.setattr(neighbours, "EXACT_LIMIT", 8)
    update_index(archive.cipher, index.path)
    old = (index.path / neighbours.SNAPSHOT).read_bytes()
    change_model(index.path, other)
    (index.path / neighbours.SNAPSHOT).write_bytes(old)
    check_vectors(index.path, other, 24)


@pytest.mark.parametrize(
    ("owner", "name", "call", "switched", "embedded"),
    [
        (Database, "insert_next", 2, False, 4),
        (Database, "switch", 1, False, 4),
        (model_change, "keep_model", 2, True, 0),
    ],
)
def test_a_kill_leaves_one_model_or_the_other(
    small, model, other, monkeypatch, owner, name, call, switched, embedded
):
    monkeypatch.setattr(model_change, "_BATCH", 2)
    real, calls = getattr(owner, name), []

    def dying(*arguments):
        calls.append(real(*arguments))
        if len(calls) == call:
            if switched:
                (small.path / "model/model.safetensors").write_bytes(b"half")
            raise KilledError

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, dying)
        with pytest.raises(KilledError):
            change_model(small.path, other)
    check_vectors(small.path, other if switched else model, 4)
    assert change_model(small.path, other) == Tally(replaced=embedded, unchanged=4 - embedded)
    check_vectors(small.path, other, 4)
    assert load_model(small.path).fingerprint == load_model(other).fingerprint
    assert not (small.path / ".evit-next-model").exists()


def test_damaged_and_lost_files_are_named_and_wait_for_repair(evit, small, archive, other, rot, tmp_path):
    paths = {entry.id: small.file_of(entry) for entry in small.entries()}
    rot(paths[A])
    paths[B].rename(tmp_path / "away")
    outcome = evit("index", small.path / "images", small.path, "--model", other)
    assert (outcome.status, [line.split(": ")[0] for line in outcome.err.splitlines()[:2]]) == (1, [A, B])
    assert ([entry.id for entry in small.entries()], small.sealed_files) == (list(paths), 0)
    assert paths[A].exists()
    check_vectors(small.path, other, 2)

    (tmp_path / "away").rename(paths[B])
    assert change_model(small.path) == Tally(replaced=1, unchanged=2, failed=1)
    assert update_index(archive.cipher, small.path).repaired == 1
    check_vectors(small.path, other, 24)


def test_a_change_that_cannot_work_changes_nothing(small, model, other, fit_model, tmp_path):
    with pytest.raises(EvitError, match="quality 70"):
        change_model(small.path, fit_model(12, quality=70))
    with FileLock(small.path / ".evit-changing"), pytest.raises(EvitError, match="another process"):
        change_model(small.path, other)
    (small.path / "images").rename(tmp_path / "unmounted")
    with pytest.raises(EvitError, match="4 files"):
        change_model(small.path, other)
    (tmp_path / "unmounted").rename(small.path / "images")
    check_vectors(small.path, model, 4)


@pytest.mark.slow
def test_serve_changes_the_model_when_asked(serve, small, other):
    process, url = serve(small.path, "--model", other, "--change-model", "--quiet")
    assert [httpx.get(f"{url}/info").json()[name] for name in ("dim", "images")] == [12, 4]
    process.terminate()
    assert process.stderr.read() == ""


@pytest.mark.parametrize("name", ["model.json", "model.safetensors"])
def test_the_cure_for_an_indexs_damaged_model_works(evit, small, archive, model, name):
    (small.path / "model" / name).unlink()
    cure = f"evit index {small.path} {small.path} --model MODEL"
    assert cure in evit("index", archive.cipher, small.path, "--model", model).err
    assert evit("index", small.path, small.path, "--model", model).status == 0
    check_vectors(small.path, model, 4)


def test_an_old_model_that_overflows_is_named(evit, archive, model, tmp_path, monkeypatch):
    monkeypatch.setattr(index_module, "Embedder", Embedder)
    sound = load_model(model)
    huge = jax.tree.map(lambda array: array * 0 + 3e38, sound.variables)
    save_model(broken := dataclasses.replace(sound, variables=huge), old := tmp_path / "old")
    description = json.loads((old / "model.json").read_text())
    del description["sha256"]
    (old / "model.json").write_text(json.dumps(description))
    assert f"{old} is damaged" in evit("index", archive.cipher, tmp_path / "new", "--model", old).err
    assert not (tmp_path / "new").exists()

    Index.open(bound := tmp_path / "bound", broken, create=True).close()
    for command in (("index", archive.cipher, bound), ("search", bound, archive.cipher / A)):
        assert f"not finite): mend the index with evit index {bound} {bound}" in evit(*command).err
