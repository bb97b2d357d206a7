import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from evit_base.errors import EvitError
from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.cipher.codec import encrypt_query
from evit_jax.cipher.keys import OwnerKey
from evit_jax.features.extract import extract
from evit_jax.features.source import read_many, stream_features
from evit_jax.jpeg.folder import cipher_ids, photo_of, view_id
from evit_jax.jpeg.walker import read_features
from evit_jax.search.database import Database, Entry
from evit_jax.search.store import stored_path
from input_pipeline import tfds_store
from input_pipeline.records import Tags
from input_pipeline.shards import Shard
from input_pipeline.store import open_features

PHOTOS = [f"kind{kind}/photo{number}.jpg" for kind in range(4) for number in range(6)]
KEY = OwnerKey(bytes(32))


@pytest.fixture(scope="module")
def pristine(tmp_path_factory, photo_folder):
    """24 photos under their own names, with two views each and the splits `one` and `two`."""
    folder = tmp_path_factory.mktemp("extract")
    rows = [f"{name},{name[:5]},{'test' if '0.' in name else 'train'},test\n" for name in PHOTOS]
    (folder / "labels.csv").write_text("file,label,one,two\n" + "".join(rows))
    options = Options(keep_names=True, views=2)
    assert encrypt_tree(photo_folder, folder / "cipher", KEY, options, labels=folder / "labels.csv").ok
    return folder / "cipher"


@pytest.fixture
def cipher(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "cipher")


@pytest.fixture(params=["features.npz", "features"])
def out(request, tmp_path):
    return tmp_path / request.param


def assert_refused(outcome, out, words):
    assert outcome.status == 1
    assert len(outcome.err.splitlines()) == 1
    assert words in outcome.err
    assert not out.exists()
    assert not list(out.parent.glob(".evit-partial*"))


def test_rows_hold_the_features_labels_and_splits_of_their_files(evit, pristine, out):
    assert evit("extract", pristine, out, "--split-column", "one").status == 0
    store = open_features(out)
    catalogue = store.catalogue
    assert store.tags == Tags("shuffled", 100)
    assert catalogue.ids[catalogue.photo_rows].tolist() == PHOTOS
    assert sorted(catalogue.ids) == cipher_ids(pristine)
    owners = [photo_of(image) or image for image in catalogue.ids]
    assert catalogue.ids[catalogue.photos].tolist() == owners
    assert catalogue.splits.tolist() == ["test" if "0." in owner else "train" for owner in owners]
    assert len({(owner[:5], label) for owner, label in zip(owners, catalogue.labels, strict=True)}) == 4
    for image, *features in zip(catalogue.ids, *store.read(np.arange(72)), strict=True):
        np.testing.assert_equal(features, read_features((pristine / image).read_bytes()))


@pytest.mark.parametrize("count", [3, 30])
def test_shards_equal_one_run(evit, pristine, out, tmp_path, count):
    extract(pristine, tmp_path / "whole.npz", split_column="one")
    for index in range(1, count):
        done = extract(pristine, out, split_column="one", shard=Shard(index, count))
    assert done.missing == f"0/{count}"
    with pytest.raises(ValueError, match=f"shard 0/{count} is missing"):
        list(stream_features(out))
    assert evit("extract", pristine, out, "--split-column", "one", "--shard", f"0/{count}").status == 0
    assert open_features(out).fingerprint == open_features(tmp_path / "whole.npz").fingerprint


def test_an_uncompressed_dataset_is_larger_and_holds_the_same(evit, pristine, tmp_path):
    small, large = tmp_path / "small", tmp_path / "large"
    evit("extract", pristine, small, "--split-column", "one", "--compress")
    evit("extract", pristine, large, "--split-column", "one")
    sizes = [sum(path.stat().st_size for path in folder.iterdir()) for folder in (small, large)]
    assert sizes[1] > 2 * sizes[0]
    np.testing.assert_equal(*(open_features(folder).read(np.arange(72)) for folder in (small, large)))


def test_shards_given_other_labels_make_no_set(pristine, out):
    extract(pristine, out, split_column="one", shard=Shard(0, 2))
    assert extract(pristine, out, split_column="two", shard=Shard(1, 2)).missing == "0/2"


def test_an_incomplete_cipher_folder_is_refused(evit, photo_folder, out, tmp_path):
    encrypt_tree(photo_folder, tmp_path / "half", KEY, Options("shuffled"), shard=Shard(0, 2))
    assert_refused(evit("extract", tmp_path / "half", out), out, "shard 1/2")


def test_bad_files_are_named_and_the_rest_are_done(evit, cipher, out, photo_folder):
    shutil.copy(photo_folder / PHOTOS[0], cipher / "a\nplain.jpg")
    os.truncate(cipher / PHOTOS[7], 5000)
    (cipher / view_id(PHOTOS[9], 0)).write_bytes(b"")
    (cipher / PHOTOS[12]).unlink()
    status, _, err = evit("extract", cipher, out, "--split-column", "one")
    assert status == 1
    assert "'a\\nplain.jpg': a plain JPEG" in err
    assert f"{PHOTOS[7]}: damaged" in err
    assert "22 photos and 43 views" in err
    catalogue = open_features(out).catalogue
    assert catalogue.ids[catalogue.photos].tolist() == [photo_of(i) or i for i in catalogue.ids]
    assert set(catalogue.ids[catalogue.photo_rows]) == set(PHOTOS) - {PHOTOS[7], PHOTOS[12]}


def test_mistakes_get_one_line(evit, pristine, photo_folder, out, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "other.csv").write_text("file,label\nelsewhere.jpg,cat\n")
    for arguments, words in [
        ([photo_folder], "a plain JPEG"),
        ([photo_folder / PHOTOS[0]], "a plain JPEG"),
        ([pristine / view_id(PHOTOS[0], 0)], "a training view"),
        ([tmp_path / "empty"], "no cipher files"),
        ([tmp_path / "nothing"], "does not exist"),
        (["gs://bucket/cipher"], "local folder"),
        ([pristine, "--labels", tmp_path / "nothing.csv"], "nothing.csv"),
        ([pristine, "--labels", tmp_path / "other.csv"], "labels none of the cipher files"),
        ([pristine, "--labels", pristine / "labels.csv"], "choose one with --split-column"),
        ([pristine, "--split-column", "three"], "choose one of one, two"),
        ([photo_folder, "--split-column", "one"], "no labels.csv"),
        ([pristine, "--shard", "2/2"], "no shard 2/2"),
    ]:
        assert_refused(evit("extract", arguments[0], out, *arguments[1:]), out, words)


@pytest.mark.parametrize(
    ("setting", "words"), [({"scheme": "paper"}, "scheme paper"), ({"quality": 90}, "90")]
)
def test_mixed_files_are_refused(evit, cipher, out, photo_folder, setting, words):
    (cipher / PHOTOS[-1]).write_bytes(encrypt_query((photo_folder / PHOTOS[0]).read_bytes(), **setting))
    assert_refused(evit("extract", cipher, out, "--split-column", "one"), out, words)


def test_the_folder_s_own_labels_are_left_out_rather_than_guessed_at(evit, pristine, tmp_path):
    status, _, err = evit("extract", pristine, tmp_path / "f.npz")
    assert status == 0
    assert "several splits (one, two)" in err
    catalogue = open_features(tmp_path / "f.npz").catalogue
    assert (catalogue.labels, set(catalogue.splits)) == (None, {""})


def test_unlabelled_photos_are_counted(evit, pristine, tmp_path):
    (tmp_path / "few.csv").write_text(f"file,label\n{PHOTOS[0]},cat\n")
    err = evit("extract", pristine, tmp_path / "f.npz", "--labels", tmp_path / "few.csv").err
    assert "23 of 24 photos have no label" in err
    catalogue = open_features(tmp_path / "f.npz").catalogue
    assert (catalogue.labels.tolist(), set(catalogue.splits)) == (["cat"] * 3 + [""] * 69, {""})
    assert "several splits" in err


def test_the_cipher_folder_is_no_place_for_a_dataset(evit, cipher):
    assert "cipher folder itself" in evit("extract", cipher, cipher).err


def test_every_source_streams_the_same_photos_and_no_view(pristine, out):
    extract(pristine, out)
    for ours, stored in zip(stream_features(pristine, 7), stream_features(out, 7), strict=True):
        np.testing.assert_equal(ours, stored)
    assert [image for batch in stream_features(out, 7) for image in batch.ids] == PHOTOS
    assert [batch.ids for batch in stream_features(pristine / PHOTOS[0])] == [["photo0.jpg"]]


def test_a_bad_file_goes_to_the_callback_or_raises(pristine):
    failed, ids = [], [PHOTOS[3], "gone.jpg", PHOTOS[1]]
    (batch,) = read_many(pristine, ids, 8, lambda image, error: failed.append((image, str(error))))
    assert (batch.ids, failed) == (ids[::2], [("gone.jpg", "No such file or directory")])
    with pytest.raises(EvitError, match=r"gone\.jpg: No such"):
        list(read_many(pristine, ids))


@pytest.mark.thorough
def test_forked_workers_write_what_one_process_does_and_stop_together(pristine, photo_folder, tmp_path):
    (many := tmp_path / "many").mkdir()
    for number in range(2000):
        os.link(pristine / PHOTOS[number % 24], many / f"{number:04d}.jpg")
    (many / "1500-empty.jpg").touch()
    command = [sys.executable, "-m", "evit_jax", "extract", many]
    done = subprocess.run([*command, tmp_path / "forked"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.split(":")[0]) == (1, "1500-empty.jpg")
    assert len(list((tmp_path / "forked").glob("*array_record*"))) == 2
    store = open_features(tmp_path / "forked")
    assert store.catalogue.ids.tolist() == [f"{number:04d}.jpg" for number in range(2000)]
    rows = np.array([1999, 0, 1000, 999, 1001])
    (expected,) = read_many(many, store.catalogue.ids[rows].tolist())
    np.testing.assert_equal(store.read(rows), expected.features)

    (many / "0040-odd.jpg").write_bytes(encrypt_query((photo_folder / PHOTOS[0]).read_bytes(), "paper"))
    done = subprocess.run([*command, tmp_path / "mixed"], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "scheme paper" in done.stderr
    assert not (tmp_path / "mixed").exists()


def test_a_shard_has_a_file_for_each_thousand_rows_up_to_sixteen():
    sizes = (1999, 1), (2000, 1), (8000, 2), (10**6, 1)
    assert [tfds_store.files_per_shard(rows, shards) for rows, shards in sizes] == [1, 2, 4, 16]


def test_query_and_gallery_rows_reach_the_store_with_or_without_a_label(photo_folder, out, tmp_path, caplog):
    rows = [("a", "train"), ("a", "query"), ("a", "gallery"), ("", "gallery")] * 6
    lines = [f"{name},{label},{split}\n" for name, (label, split) in zip(PHOTOS, rows, strict=True)]
    (tmp_path / "l.csv").write_text("file,label,split\n" + "".join(lines))
    encrypt_tree(
        photo_folder,
        tmp_path / "cipher",
        KEY,
        Options(keep_names=True, scheme="shuffled"),
        labels=tmp_path / "l.csv",
    )
    extract(tmp_path / "cipher", out)
    catalogue = open_features(out).catalogue
    assert catalogue.splits.tolist() == [split for _, split in rows]
    assert (catalogue.labels != "").tolist() == [bool(label) for label, _ in rows]
    assert "no label" not in caplog.text


def test_a_second_run_waits_for_the_first(pristine, tmp_path, monkeypatch):
    out, waiting, finish = tmp_path / "features", threading.Event(), tfds_store.finish

    def finish_late(*arguments):
        monkeypatch.setattr(tfds_store, "finish", finish)
        second.append(pool.submit(extract, pristine, out, split_column="two"))
        assert waiting.wait(60)
        return finish(*arguments)

    monkeypatch.setattr(tfds_store.logger, "info", lambda *_: waiting.set())
    monkeypatch.setattr(tfds_store, "finish", finish_late)
    with ThreadPoolExecutor() as pool:
        second = []
        assert extract(pristine, out, split_column="one").photos == second[0].result().photos == 24
    store = open_features(out)
    assert (set(store.catalogue.splits), len(store.read(np.arange(72)).lengths)) == ({"test"}, 72)


@pytest.mark.parametrize(("folder", "status"), [("lost+found", 0), ("kind0", 1)])
def test_an_unreadable_folder_is_named_and_the_rest_are_done(evit, cipher, out, monkeypatch, folder, status):
    def scandir(path, real=os.scandir):
        if str(path).rstrip("/") == str(cipher / folder):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    (cipher / folder).mkdir(exist_ok=True)
    monkeypatch.setattr(os, "scandir", scandir)
    outcome = evit("extract", cipher, out, "--split-column", "one")
    assert (outcome.status, f"{folder}: cannot be read" in outcome.err) == (status, True)
    assert len(open_features(out).catalogue.photo_rows) == 24 - 6 * status


def test_a_read_only_folder_is_named_before_any_file_is_read(evit, out, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: path != out.parent)
    assert_refused(evit("extract", "nothing", out), out, f"{out.parent} is read-only")


def test_a_server_s_store_is_extracted_under_its_true_ids(evit, pristine, out, tmp_path):
    (index := tmp_path / "index").mkdir()
    (index / "index.sqlite").write_bytes(Database.serialised({}))
    with closing(Database(index / "index.sqlite")) as database, database.writing():
        for image, name in zip(PHOTOS, ["b" * 32, "a" * 32], strict=False):
            stored_path(index, name).parent.mkdir(parents=True)
            shutil.copy(pristine / image, stored_path(index, name))
            database.insert_sealed(Entry(image, "version", None, name))
    for place in (index, index / "images"):
        assert evit("extract", place, out).status == 0
        np.testing.assert_equal(*stream_features(out), *read_many(pristine, PHOTOS[:2]))
