"""Runs the code in docs/embeddings.md as it is written there."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest

from evit_base.errors import EvitError
from evit_jax.client.query_vector import QueryEncoder
from evit_jax.evaluation.embed import embed
from evit_jax.evaluation.files import read_embeddings, write_embeddings
from evit_jax.models.saved import load_model, save_model

QUERY = "kind2/photo3.jpg"


def recipe(heading):
    page = (Path(__file__).parents[2] / "docs" / "embeddings.md").read_text("utf-8")
    return re.search(rf"^#+ {heading}$.*?^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]


@pytest.fixture(scope="module")
def exported(tmp_path_factory, cipher_folder):
    path = tmp_path_factory.mktemp("exported") / "photos.npz"
    embed(cipher_folder, path, batch_size=24)
    return read_embeddings(path)


@pytest.fixture
def folder(tmp_path, monkeypatch, exported, photo_folder):
    """The files that the recipes name."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(photo_folder / QUERY, "query.jpg")
    for name in ("photos.npz", "photos.parquet"):
        write_embeddings(name, *exported)
    return tmp_path


@pytest.fixture
def database_url():
    """A server of our own, on a socket in a private folder."""
    if not shutil.which("initdb"):
        pytest.skip("initdb is not on the PATH: install conda-forge's postgresql and pgvector")
    with tempfile.TemporaryDirectory() as home:
        # PostgreSQL refuses to run as root.
        user = "nobody" if os.geteuid() == 0 else None
        shutil.chown(home, user or os.geteuid())

        def run(*command):
            subprocess.run([*command, "-D", "data"], cwd=home, user=user, check=True)

        run("initdb", "--username=evit", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        run("pg_ctl", "start", "--wait", "--log=log", f"--options=-k {home} -c listen_addresses=")
        yield f"host={home} user=evit dbname=postgres"
        run("pg_ctl", "stop", "--mode=immediate")


def assert_true_neighbours(printed, exported):
    similarity = exported.embeddings @ exported.embeddings[exported.ids == QUERY][0]
    best = np.argsort(-similarity)[:10]
    ids, scores = zip(*(line.split() for line in printed.splitlines()), strict=True)
    assert ids[0] == QUERY
    assert list(ids) == exported.ids[best].tolist()
    np.testing.assert_allclose(np.array(scores, float), similarity[best], atol=1e-4)


def test_faiss(folder, exported, capsys):
    exec(recipe("FAISS"), {})
    assert_true_neighbours(capsys.readouterr().out, exported)


@pytest.mark.slow
def test_pgvector(folder, exported, database_url, monkeypatch, capsys):
    monkeypatch.setenv("DATABASE_URL", database_url)
    exec(recipe("PostgreSQL with pgvector"), {})
    assert_true_neighbours(capsys.readouterr().out, exported)


def test_the_query_is_made_by_the_model_that_made_the_file(folder, cipher_folder, model, capsys):
    save_model(model, "run/model")
    Path("run/metrics.jsonl").touch()
    embed(cipher_folder, "photos.npz", "run", dim=8)
    exec(recipe("FAISS"), {})
    assert_true_neighbours(capsys.readouterr().out, read_embeddings("photos.npz"))
    Path("run").rename("moved")
    np.save("bare.npy", np.eye(8))
    for given in ({}, {"model": "histogram"}, {"model": "moved", "dim": 32}, {"embeddings": "bare.npy"}):
        with pytest.raises(EvitError, match=r"photos\.npz|bare\.npy"):
            QueryEncoder(**{"embeddings": "photos.npz"} | given)
    assert QueryEncoder("moved", embeddings="photos.npz")("query.jpg").shape == (8,)


def test_a_photo_and_its_cipher_file_give_the_exported_vector(exported, photo_folder, cipher_folder):
    encode = QueryEncoder()
    for query in (photo_folder / QUERY, (photo_folder / QUERY).read_bytes(), str(cipher_folder / QUERY)):
        np.testing.assert_allclose(encode(query), exported.embeddings[exported.ids == QUERY][0], atol=1e-4)
    with pytest.raises(EvitError, match="the query: "):
        encode(b"no photo")


def test_a_query_is_encrypted_as_the_model_needs(photo_folder, cipher_folder, paper_model):
    encode = QueryEncoder(paper_model)
    np.testing.assert_array_equal(encode(photo_folder / QUERY), encode(photo_folder / QUERY))
    with pytest.raises(EvitError, match="block positions"):
        encode(cipher_folder / QUERY)


@pytest.mark.thorough
def test_stablehlo_runs_at_any_batch_size_without_this_package(
    evit, tmp_path, model_folder, features, expected
):
    assert evit("export", tmp_path / "encoder.stablehlo", "--model", model_folder, "--dim", 8).status == 0
    np.savez(tmp_path / "features.npz", lengths=features.lengths[:7], huffman=features.huffman[:7])
    script = (
        "import sys; sys.modules.update(evit_jax=None, input_pipeline=None, flax=None)\n"
        + recipe("StableHLO")
        + "one = encoder.call(lengths[:1], huffman[:1])\n"
        + "np.savez('out.npz', seven=embeddings, one=one, on=encoder.platforms)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    prefix = expected[:7, :8] / np.linalg.norm(expected[:7, :8], axis=1, keepdims=True)
    with np.load(tmp_path / "out.npz") as out:
        assert out["on"].tolist() == ["cpu", "cuda", "tpu"]
        np.testing.assert_allclose(out["seven"], prefix, atol=1e-5)
        np.testing.assert_allclose(out["one"], prefix[:1], atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "histogram",
        "vit",
        "resnet",
        *(pytest.param(name, marks=pytest.mark.thorough) for name in ("default", "vote")),
    ],
)
def test_every_kind_of_export_runs_and_holds_no_cpu_loop(
    evit, tmp_path, monkeypatch, other_models, features, name
):
    monkeypatch.chdir(tmp_path)
    if name in other_models:
        save_model(other_models[name], name)
    assert evit("export", "encoder", "--model", name).status == 0
    encoder, model = jax.export.deserialize(bytearray(Path("encoder").read_bytes())), load_model(name)
    images = features.lengths[:3], features.huffman[:3]
    np.testing.assert_allclose(
        encoder.call(*images), jax.jit(model.embed)(model.variables, *images), atol=1e-4
    )
    assert "stablehlo.while" not in encoder.mlir_module()


def test_export_spares_its_own_model(evit, model_folder):
    result = evit("export", model_folder / "model.safetensors", "--model", model_folder)
    assert result.status == 1
    assert "is also an input" in result.err


def test_export_replaces_only_an_earlier_export(evit, tmp_path, model_folder):
    (key := tmp_path / "owner.key").write_text("a secret")
    result = evit("export", key, "--model", model_folder)
    assert (result.status, result.err.count("\n"), key.read_text()) == (1, 1, "a secret")
    for _ in range(2):
        assert evit("export", tmp_path / "encoder", "--model", model_folder).status == 0
