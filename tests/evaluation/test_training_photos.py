"""A model is scored on the photos that it learned from only if that is asked for."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import evit_jax
from evit_base.errors import EvitError
from evit_jax.cipher.batch import Options
from evit_jax.evaluation.files import SUFFIXES
from evit_jax.evaluation.provenance import read_provenance
from input_pipeline.records import Catalogue, Features, Tags
from input_pipeline.store import write_npz


def fit(data, workdir):
    evit_jax.train(evit_jax.read_config("histogram", ["model.width=4"]), data, workdir)


def encrypt_and_extract(photos, root):
    key = evit_jax.generate_key(root / "key")
    evit_jax.encrypt_tree(photos, root / "cipher", key, Options("shuffled"), labels="folders")
    evit_jax.extract(root / "cipher", root / "f.npz")


def write_features(path, features, rows, prefix="p"):
    """The first half is for training. Its first photo has no label."""
    numbers = np.arange(len(rows))
    labels = np.where(numbers, (numbers % 3).astype(str), "")
    splits = np.where(numbers < len(rows) // 2, "train", "test")
    catalogue = Catalogue(np.array([f"{prefix}{number}.jpg" for number in numbers]), labels, splits, numbers)
    write_npz(
        path, catalogue, Features(features.lengths[rows], features.huffman[rows]), Tags("shuffled", 100)
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory, photo_folder):
    """A histogram that is fitted to every photo of a folder of classes."""
    encrypt_and_extract(photo_folder, root := tmp_path_factory.mktemp("trained"))
    fit(root / "f.npz", root / "run")
    return root


@pytest.fixture
def held_out(tmp_path, monkeypatch, features):
    """One test photo of the 40 is a copy of a training photo, as happens in public datasets."""
    monkeypatch.chdir(tmp_path)
    write_features("f.npz", features, [*range(79), 0])
    fit("f.npz", "run")


def test_a_workdir_is_refused_and_then_scored_as_its_embeddings_are(evit, trained):
    evit_jax.embed(trained / "f.npz", trained / "e.npz", trained / "run" / "model")
    maps = set()
    for given in ([trained / "run"], [trained / "e.npz", "--labels", trained / "cipher" / "labels.csv"]):
        status, out, err = evit("evaluate", *given)
        assert (status, out, err.count("\n"), "--trained-on" in err) == (1, "", 1, True)
        scores = json.loads(evit("evaluate", *given, "--trained-on", "--json").out)
        assert scores["trained_on"] == scores["queries"] == 24
        maps.add(scores["map"])
    assert len(maps) == 1


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_knows_without_its_workdir(evit, trained, tmp_path, suffix):
    model, out = shutil.copytree(trained / "run" / "model", tmp_path / "copy"), tmp_path / f"e{suffix}"
    for shard in ("0/2", "1/2") if suffix == ".npy" else ("0/1",):
        assert evit("embed", trained / "cipher", out, "--model", model, "--shard", shard).status == 0
    shutil.rmtree(model)
    with pytest.raises(EvitError, match="24 of the 24"):
        evit_jax.evaluate(out, data=trained / "f.npz")


def test_the_same_photos_under_another_key_are_known(trained, photo_folder, tmp_path):
    encrypt_and_extract(photo_folder, tmp_path)
    evit_jax.embed(tmp_path / "cipher", tmp_path / "e.npz", evit_jax.load_model(trained / "run"))
    for given in (trained / "run", tmp_path / "e.npz"):
        with pytest.raises(EvitError, match="24 of the 24"):
            evit_jax.evaluate(given, data=tmp_path / "f.npz")


def test_held_out_photos_are_scored_and_parquet_carries_their_labels(held_out):
    evit_jax.embed("f.npz", "e.parquet", "run")
    table = pq.read_table("e.parquet")
    assert table["label"].to_pylist()[:3] == [None, "1", "2"]
    assert table["split"].to_pylist() == ["train"] * 40 + ["test"] * 40
    assert evit_jax.evaluate("e.parquet") == pytest.approx(evit_jax.evaluate("run"))
    assert evit_jax.evaluate("run")["queries"] == 40
    pq.write_table(table.slice(20), "filtered.parquet")
    for given in ("run", "e.parquet", "filtered.parquet"):
        with pytest.raises(EvitError, match="--trained-on"):
            evit_jax.evaluate(given, split="train")


def test_a_workdir_without_a_record_knows_its_own_features(held_out):
    for record in Path("run").rglob("trained-on.npz"):
        record.unlink()
    assert evit_jax.evaluate("run", data="f.npz")["queries"] == 40
    with pytest.raises(EvitError, match="--trained-on"):
        evit_jax.evaluate("run", data="f.npz", split="train")


def test_replaced_features_are_scored_only_if_they_are_named(held_out, features):
    write_features("f.npz", features, [*range(40), *range(80, 120)])
    with pytest.raises(EvitError, match=r"f\.npz has been replaced"):
        evit_jax.evaluate("run")
    assert evit_jax.evaluate("run", data="f.npz")["queries"] == 40


def test_row_numbers_are_not_taken_for_ids(features, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in (("train.npz", slice(20)), ("test.npz", slice(20, 40))):
        np.savez(name, lengths=features.lengths[rows], huffman=features.huffman[rows])
    Path("l.csv").write_text("file,label\n" + "".join(f"{row},{row % 2}\n" for row in range(20)))
    fit("train.npz", "run")
    assert evit_jax.evaluate("run", "l.csv", data="test.npz")["queries"] == 20
    with pytest.raises(EvitError, match="--trained-on"):
        evit_jax.evaluate("run", "l.csv")


def test_the_key_names_the_classes(evit, trained, photo_folder, tmp_path):
    names = sorted(path.name for path in photo_folder.iterdir() if path.is_dir())
    (tmp_path / "names.txt").write_text("\n".join(names))
    command = "evaluate", trained / "run", "--key", trained / "key", "--json", "--trained-on"
    for source in (("--labels", trained / "cipher" / "labels.csv"), ("--names", tmp_path / "names.txt")):
        assert list(json.loads(evit(*command, *source).out)["per_class"]) == names
    assert f"the names of 0 of {len(names)} classes" in evit(*command).err


def test_a_record_of_an_earlier_release_opens():
    record = read_provenance(Path(__file__).parent / "golden" / "trained")
    assert record.marks(["a.jpg", "b.jpg"]).tolist() == [1, 0]
