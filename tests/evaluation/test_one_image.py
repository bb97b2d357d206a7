import dataclasses
import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest

from evit_jax.evaluation.embedder import Embedder
from evit_jax.evaluation.one_image import OneImageEmbedder
from evit_jax.models import memo, replay, tracing
from evit_jax.models.histogram import HistogramConfig
from evit_jax.models.saved import load_model, save_model
from input_pipeline.records import Features

SMALL = Path(__file__).parents[1] / "golden" / "models" / "histogram-1-sha256"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(memo, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "models"


@pytest.fixture
def image(features):
    return Features(features.lengths[:1], features.huffman[:1])


@pytest.fixture
def traces(monkeypatch):
    """What each tracing gave."""
    programs, trace = [], tracing.trace
    monkeypatch.setattr(tracing, "trace", lambda *given: programs.append(trace(*given)) or programs[-1])
    return programs


@pytest.mark.parametrize(("name", "dim"), [("compact", 8), ("vote", None), ("vit", None), ("resnet", None)])
def test_numpy_gives_the_vectors_of_jax(model, other_models, image, traces, name, dim):
    model = other_models.get(name, model)
    found = OneImageEmbedder(model, dim)(image)
    assert traces[0], "a rule is missing or wrong, and the model went to JAX"
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, Embedder(model, dim)(image), atol=2e-5)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path, other: path.write_bytes(
            path.read_bytes().replace(b"384", b"192").replace(b"[2]", b"[3]")
        ),
        lambda path, other: path.write_bytes(path.read_bytes()[:100]),
        lambda path, other: path.write_bytes(other),
        lambda path, other: path.unlink() or path.mkdir(),
    ],
    ids=["changed", "cut", "another's", "unwritable"],
)
def test_a_spoiled_cache_costs_only_time(cache, image, traces, spoil):
    first = OneImageEmbedder(load_model(SMALL))(image)
    np.testing.assert_array_equal(OneImageEmbedder(load_model(SMALL))(image), first)
    assert len(traces) == 1
    entries = {path: path.read_bytes() for path in cache.iterdir()}
    for path, other in zip(entries, reversed(entries.values()), strict=True):
        spoil(path, other)
    np.testing.assert_array_equal(OneImageEmbedder(load_model(SMALL))(image), first)
    assert len(traces) == 2


def test_a_known_model_is_the_same_model(tmp_path, model):
    save_model(dataclasses.replace(model, head={"centres": np.ones(3, np.float32)}), tmp_path / "model")
    first, again = load_model(tmp_path / "model"), load_model(tmp_path / "model")
    assert "config" not in vars(again)
    for name in ("fingerprint", "dims", "tags", "config", "description"):
        assert getattr(again, name) == getattr(first, name) == getattr(model, name)
    jax.tree.map(np.testing.assert_array_equal, (again.variables, again.head), (first.variables, first.head))
    assert dataclasses.replace(again, variables={}).fingerprint != first.fingerprint


def test_an_edit_of_the_source_is_noticed_even_by_a_running_process(tmp_path, monkeypatch, cache):
    (source := tmp_path / "source" / "vit" / "layer.py").parent.mkdir(parents=True)
    source.write_text("SCALE = 1")
    monkeypatch.setattr(memo, "__file__", str(tmp_path / "source" / "memo.py"))
    monkeypatch.setattr(memo, "_CODE", memo._code())
    assert [memo.remembered("scale", lambda n=n: n) for n in (1, 2)] == [1, 1]
    source.write_text("SCALE = 3")
    memo.remembered("other", lambda: 1)
    assert len(list(cache.iterdir())) == 1
    monkeypatch.setattr(memo, "_CODE", memo._code())
    assert memo.remembered("scale", lambda: 3) == 3
    monkeypatch.setattr(memo.importlib.metadata, "version", lambda name: "99")
    assert memo._code() != memo._CODE


def test_the_cache_drops_what_was_used_longest_ago(cache, monkeypatch):
    monkeypatch.setattr(memo, "MOST_BYTES", 3 * 4096)
    for question in (0, 1, 2, 0, 3):
        memo.remembered(question, lambda: "kept")
        for path in cache.iterdir():
            os.utime(path, (path.stat().st_mtime - 10,) * 2)
    assert len(list(cache.iterdir())) == 3
    assert [memo.remembered(question, lambda: "lost") for question in (0, 2, 3, 1)] == [*["kept"] * 3, "lost"]


@pytest.mark.parametrize("rule", [None, lambda step, x: x], ids=["missing", "wrong"])
def test_a_program_that_numpy_gets_wrong_is_left_to_jax(monkeypatch, image, traces, rule):
    monkeypatch.setitem(replay.RULES, "sqrt", rule) if rule else monkeypatch.delitem(replay.RULES, "sqrt")
    model = load_model(SMALL)
    np.testing.assert_array_equal(OneImageEmbedder(model)(image), Embedder(model)(image))
    assert traces == [None]


def test_nothing_of_a_plug_in_is_remembered(tmp_path, monkeypatch, image):
    monkeypatch.setattr("evit_jax.models.encoder.ENCODERS._classes", {"histogram": HistogramConfig})

    @dataclasses.dataclass(frozen=True)
    class Signed(HistogramConfig):
        kind = "signed"

    save_model(dataclasses.replace(load_model(SMALL), config=Signed(width=2)), tmp_path / "model")
    first = OneImageEmbedder(load_model(tmp_path / "model"))(image)
    monkeypatch.setattr(Signed, "finish", lambda self, variables, encoded, lengths: -encoded)
    np.testing.assert_allclose(OneImageEmbedder(load_model(tmp_path / "model"))(image), -first, atol=1e-6)


def test_an_older_model_that_gives_no_numbers_is_called_damaged(evit, tmp_path, cipher_folder):
    model = load_model(SMALL)
    save_model(
        dataclasses.replace(model, variables=jax.tree.map(lambda x: x * 1e37, model.variables)), tmp_path
    )
    description = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps({k: v for k, v in description.items() if k != "sha256"}))
    done = evit("embed", cipher_folder / "kind0" / "photo0.jpg", tmp_path / "out.npz", "--model", tmp_path)
    assert (done.status, "is damaged" in done.err, (tmp_path / "out.npz").exists()) == (1, True, False)
