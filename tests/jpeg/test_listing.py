"""The one listing of cipher files: folders that cannot be read, a server's folder, and addresses."""

import errno
import os
import shutil

import pytest

from evit_base.errors import EvitError
from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.cipher.keys import OwnerKey, save_key
from evit_jax.features.source import list_files, stream_features
from evit_jax.jpeg.folder import CipherFiles, cipher_ids
from evit_jax.search.database import Database, Entry
from evit_jax.search.store import stored_path

KEY = OwnerKey(bytes(range(32)))


@pytest.fixture
def cipher(tmp_path, make_photo):
    for number, name in enumerate(("a/1.jpg", "a/2.jpg", "b/3.jpg")):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        make_photo(seed=number, size=(48, 32)).save(path)
    encrypt_tree(tmp_path / "photos", tmp_path / "cipher", KEY, Options(keep_names=True, scheme="shuffled"))
    save_key(KEY, tmp_path / "key")
    return tmp_path / "cipher"


@pytest.fixture
def forbid(monkeypatch):
    """Makes a folder unreadable, even to root."""
    forbidden, scandir = set(), os.scandir

    def guarded(path="."):
        if not isinstance(path, int) and os.path.normpath(path) in forbidden:
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    def add(folder):
        folder.mkdir(exist_ok=True)
        forbidden.add(str(folder))

    monkeypatch.setattr(os, "scandir", guarded)
    return add


@pytest.fixture
def served(tmp_path, cipher):
    """A server's folder with two files in its store, one that no row names, and one left where it was."""
    (index := tmp_path / "index").mkdir()
    (index / "index.sqlite").write_bytes(Database.serialised({}))
    for name, image in {"a" * 32: "a/1.jpg", "b" * 32: "a/2.jpg", "c" * 32: "a/1.jpg"}.items():
        stored_path(index, name).parent.mkdir(parents=True)
        shutil.copy(cipher / image, stored_path(index, name))
    database = Database(index / "index.sqlite")
    with database.writing():
        for row in ("a/1.jpg", None, "a" * 32), ("a/2.jpg", None, "b" * 32), ("b/3.jpg", cipher, None):
            database.insert_sealed(Entry(row[0], "version", *row[1:]))
    yield index, database
    database.close()


def test_lost_and_found_is_named_and_is_no_failure(evit, tmp_path, cipher, forbid):
    forbid(cipher / "lost+found")
    for command in (["list", cipher], ["verify", cipher], ["decrypt", cipher, tmp_path / "out"]):
        result = evit(*command, "--key", tmp_path / "key")
        assert (result.status, result.err.count("lost+found: cannot be read")) == (0, 1)
    assert len(list((tmp_path / "out").rglob("*.jpg"))) == 3
    assert len(list_files(cipher)[1]) == 3


def test_an_unreadable_folder_is_named_and_the_rest_are_done(evit, tmp_path, cipher, forbid):
    forbid(cipher / "a")
    result = evit("list", cipher, "--key", tmp_path / "key")
    assert (result.status, "b/3.jpg" in result.out) == (1, True)
    assert "a: cannot be read (Permission denied)" in result.err
    failed = []
    (batch,) = stream_features(cipher, on_error=lambda name, _: failed.append(name))
    assert (batch.ids, failed) == (["b/3.jpg"], ["a"])
    with pytest.raises(EvitError, match="a: cannot be read"):
        list(stream_features(cipher))


@pytest.mark.parametrize("inside", ["", "images"])
@pytest.mark.parametrize("running", [True, False])
def test_a_servers_folder_has_its_true_ids(evit, tmp_path, cipher, served, inside, running):
    index, database = served
    if not running:
        database.close()
    before = sorted(index.rglob("*"))
    files = CipherFiles.open(index / inside)
    assert sorted(files.ids()) == cipher_ids(cipher)
    assert all(files.path(image).read_bytes() == (cipher / image).read_bytes() for image in files.ids())
    assert [batch.ids for batch in stream_features(index / inside)] == [cipher_ids(cipher)]
    listed = [evit("list", place, "--key", tmp_path / "key") for place in (index / inside, cipher)]
    assert listed[0] == listed[1]
    assert sorted(index.rglob("*")) == before


def test_a_store_whose_database_is_damaged_still_decrypts(evit, tmp_path, served):
    index, database = served
    database.close()
    (index / "index.sqlite").write_bytes(b"rot" * 4000)
    refused = evit("decrypt", index, tmp_path / "out", "--key", tmp_path / "key")
    assert (refused.status, f"evit decrypt {index / 'images'}" in refused.err) == (1, True)
    assert evit("decrypt", index / "images", tmp_path / "out", "--key", tmp_path / "key").status == 0
    assert (tmp_path / "out/a/2.jpg").read_bytes() == (tmp_path / "photos/a/2.jpg").read_bytes()
