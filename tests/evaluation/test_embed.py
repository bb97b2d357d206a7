import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import pytest

from evit_jax.evaluation.files import SUFFIXES, read_embeddings
from evit_jax.models.saved import load_model, save_model
from input_pipeline.records import Tags


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_photo_and_no_view_is_embedded(evit, feature_file, model_folder, expected, tmp_path, suffix):
    out = tmp_path / "new" / f"e{suffix}"
    result = evit("embed", feature_file, out, "--model", model_folder, "--batch-size", 16)
    assert (result.status, result.out) == (0, "")
    ids, embeddings, _ = read_embeddings(out)
    assert ids.tolist() == [f"{row}.jpg" for row in range(120)]
    np.testing.assert_allclose(embeddings, expected[:120], atol=1e-5)


def test_a_batch_size_beyond_all_reason_gives_the_vectors(
    evit, feature_file, model_folder, expected, tmp_path
):
    result = evit("embed", feature_file, tmp_path / "e.npz", "--model", model_folder, "--batch-size", 10**9)
    assert result.status == 0
    np.testing.assert_allclose(read_embeddings(tmp_path / "e.npz").embeddings, expected[:120], atol=1e-5)


def test_a_trained_dim_is_a_prefix_at_unit_length(evit, feature_file, model_folder, expected, tmp_path):
    assert evit("embed", feature_file, tmp_path / "e.npz", "--model", model_folder, "--dim", 8).status == 0
    prefix = expected[:120, :8] / np.linalg.norm(expected[:120, :8], axis=1, keepdims=True)
    np.testing.assert_allclose(read_embeddings(tmp_path / "e.npz").embeddings, prefix, atol=1e-5)


def test_bfloat16_comes_close_to_float32(evit, feature_file, model_folder, expected, tmp_path):
    options = ["--model", model_folder, "--dtype", "bfloat16"]
    assert evit("embed", feature_file, tmp_path / "e.npz", *options).status == 0
    errors = np.linalg.norm(read_embeddings(tmp_path / "e.npz").embeddings - expected[:120], axis=1)
    assert 1e-5 < np.median(errors) < 0.05


def test_bare_features_are_embedded_with_a_warning(evit, features, model_folder, expected, tmp_path):
    np.savez(tmp_path / "bare.npz", lengths=features.lengths[:9], huffman=features.huffman[:9].astype(float))
    result = evit(
        "embed", tmp_path / "bare.npz", tmp_path / "e.npz", "--model", model_folder, "--batch-size", 1
    )
    assert (result.status, result.err.count("untagged")) == (0, 1)
    np.testing.assert_allclose(read_embeddings(tmp_path / "e.npz").embeddings, expected[:9], atol=1e-5)


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [
        ("e.npz", ["--dim", 16], "not trained for --dim 16: choose from 8, 32"),
        ("e.npz", ["--dim", 0], "not trained for --dim 0"),
        ("e.npz", ["--batch-size", 0], "1 or more"),
        ("e.csv", [], "must end in .npz"),
        ("mine.npz", [], "is also an input"),
        ("other.npz", [], "holds features"),
    ],
)
def test_mistakes_get_one_line_and_change_nothing(
    evit, feature_file, model_folder, tmp_path, out, options, cause
):
    for name in ("mine.npz", "other.npz"):
        shutil.copy(feature_file, tmp_path / name)
    result = evit("embed", tmp_path / "mine.npz", tmp_path / out, "--model", model_folder, *options)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert cause in result.err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [feature_file.read_bytes()] * 2


def test_a_model_of_another_quality_is_refused(evit, feature_file, model, tmp_path):
    save_model(dataclasses.replace(model, tags=Tags("shuffled", 75)), tmp_path / "model")
    result = evit("embed", feature_file, tmp_path / "e.npz", "--model", tmp_path / "model")
    assert result.status == 1
    assert "quality 75" in result.err
    assert not (tmp_path / "e.npz").exists()


def test_cipher_files_give_the_vectors_of_their_features(evit, cipher_folder, tmp_path):
    assert evit("extract", cipher_folder, tmp_path / "f.npz").status == 0
    assert evit("embed", tmp_path / "f.npz", tmp_path / "a.npz").status == 0
    assert evit("embed", cipher_folder, tmp_path / "b.npz").status == 0
    a, b = read_embeddings(tmp_path / "a.npz"), read_embeddings(tmp_path / "b.npz")
    assert len(a.ids) == 24
    assert a.ids.tolist() == b.ids.tolist()
    assert b.metadata["model"] == load_model().fingerprint
    np.testing.assert_allclose(a.embeddings, b.embeddings, atol=1e-5)


def test_a_bad_file_is_named_and_the_rest_are_done(evit, cipher_folder, photo_folder, tmp_path):
    shutil.copytree(cipher_folder, tmp_path / "cipher")
    shutil.copy(photo_folder / "kind0" / "photo0.jpg", tmp_path / "cipher" / "plain.jpg")
    result = evit("embed", tmp_path / "cipher", tmp_path / "e.npz", "--model", "histogram")
    assert (result.status, result.err.count("plain.jpg")) == (1, 1)
    assert len(read_embeddings(tmp_path / "e.npz").ids) == 24


@pytest.mark.thorough
def test_commands_import_only_what_they_use(feature_file, model_folder, tmp_path):
    (tmp_path / "labels.csv").write_text("file,label\n0.jpg,a\n1.jpg,a\n")
    unused = {"tensorflow", "tensorflow_datasets", "pyarrow", "faiss", "cryptography", "matplotlib", "numba"}
    script = "import sys; from evit_jax.cli.main import main; assert not main(); print(*sys.modules)"
    for arguments, also_unused in [
        (["embed", feature_file, "e.npz", "--model", model_folder], {"jinja2", "orbax"}),
        (["evaluate", "e.npz", "--labels", "labels.csv"], {"jax", "jinja2", "sklearn"}),
    ]:
        loaded = subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=tmp_path, text=True)
        assert "numpy" in loaded.split()
        assert not set(loaded.split()) & (unused | also_unused)


@pytest.mark.parametrize(
    "suffix", [SUFFIXES[0], *(pytest.param(suffix, marks=pytest.mark.thorough) for suffix in SUFFIXES[1:])]
)
def test_the_last_shard_completes_the_output(evit, feature_file, model_folder, expected, tmp_path, suffix):
    out = tmp_path / f"e{suffix}"

    def shard(part, *options):
        return evit("embed", feature_file, out, "--model", model_folder, "--shard", part, *options)

    assert "awaits shard 0/3, 1/3" in shard("2/3").err
    assert "awaits shard 0/3, 2/3" in shard("1/3", "--dim", 8).err
    assert "awaits shard 1/3" in shard("0/3").err
    with pytest.raises(ValueError, match="shard 1/3 is missing; run evit embed"):
        read_embeddings(out)
    assert shard("1/3").status == 0
    ids, embeddings, _ = read_embeddings(out)
    assert ids.tolist() == [f"{row}.jpg" for row in range(120)]
    np.testing.assert_allclose(embeddings, expected[:120], atol=1e-5)
    assert not list(tmp_path.glob("*-of-*"))


def test_a_shard_may_be_empty_or_hold_only_a_bad_file(evit, cipher_folder, model_folder, tmp_path):
    (tmp_path / "cipher").mkdir()
    (tmp_path / "cipher" / "a.jpg").write_bytes(b"not a photo")
    shutil.copy(next(cipher_folder.rglob("*.jpg")), tmp_path / "cipher" / "b.jpg")
    command = "embed", tmp_path / "cipher", tmp_path / "e.npz", "--model", model_folder
    assert [evit(*command, "--shard", f"{index}/3").status for index in range(3)] == [0, 1, 0]
    assert read_embeddings(tmp_path / "e.npz").ids.tolist() == ["b.jpg"]
