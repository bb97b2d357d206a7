"""The sealed index over folders that are mixed, restored, a server's own, or partly unreadable."""

import errno
import json
import os
import shutil

import pytest

from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.client.sealed import update
from evit_jax.client.sealed.index import open_sealed
from evit_jax.jpeg.folder import cipher_ids
from evit_jax.search.protocol import files_digest, peek, version_of
from evit_jax.search.store import PartStore


def test_files_with_no_picture_are_counted_once_and_never_found(evit, vault, monkeypatch):
    others = {
        "a.xmp": b"<x/>",
        "empty": b"",
        "._b.jpg": b"\0\5\x16\7",
        "clip.mp4": bytes(99),
        "cut.jpg": b"\xff",
    }
    for name, data in others.items():
        vault.file(name).write_bytes(encrypt_bytes(data, vault.key, name, scheme="sealed"))
    first = evit(*vault.update)
    warning, summary = first.err.splitlines()
    assert (first.status, summary) == (0, f"{vault.index}: 0 added, 6 unchanged, 5 unsearchable")
    assert warning.startswith("warning: cut.jpg is not searchable")
    monkeypatch.setattr(update, "decrypt_photo", None)
    assert evit(*vault.update) == (0, "", summary + "\n")
    with open_sealed(vault.index, vault.key) as index:
        assert sorted(index.paths) == sorted(vault.names)
        versions = {image: version_of(peek(vault.cipher / image)) for image in cipher_ids(vault.cipher)}
        assert index.manifest.header.files == files_digest(versions)
    vault.file("empty").unlink()
    assert "1 removed, 6 unchanged, 4 unsearchable" in evit(*vault.update).err


def test_an_index_of_no_picture_finds_nothing(evit, vault, tmp_path):
    for name in vault.names:
        vault.file(name).write_bytes(encrypt_bytes(b"words", vault.key, name, scheme="sealed"))
    assert evit(*vault.update).status == 0
    for command in ((*vault.search, "--text", "a dog"), ("duplicates", *vault.search[1:])):
        assert json.loads(evit(*command).out) == []


@pytest.mark.parametrize(("folder", "status", "left"), [("lost+found", 0, 5), ("card", 1, 6)])
def test_nothing_is_removed_that_an_unreadable_folder_may_hold(
    evit, vault, monkeypatch, folder, status, left
):
    (vault.cipher / folder).mkdir()
    vault.file("2021/a.jpg").unlink()
    scandir = os.scandir

    def guarded(path):
        if str(path).rstrip("/").endswith(folder):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    result = evit(*vault.update, "--prune")
    assert (result.status, f"{folder}: cannot be read" in result.err) == (status, True)
    with open_sealed(vault.index, vault.key) as index:
        assert len(index.ids) == left


def test_a_restored_folder_takes_the_place_of_one_that_is_gone(evit, vault, tmp_path):
    cipher = vault.cipher.rename(tmp_path / "restored")
    index = shutil.copytree(vault.index, tmp_path / "elsewhere/index")
    (few := tmp_path / "few").mkdir()
    shutil.copy(cipher / vault.file("2021/b.jpg").name, few)
    assert "would lose its photos" in evit("index", few, index, "--key", vault.key_file).err
    (cipher / vault.file("2021/a.jpg").name).unlink()
    assert "0 added, 1 removed, 5 unchanged" in evit("index", cipher, index, "--key", vault.key_file).err
    with open_sealed(index, vault.key) as opened:
        assert opened.fetch(opened.ids[0]) == (cipher / opened.ids[0]).read_bytes()


@pytest.mark.parametrize("inside", ["", "images"])
def test_a_servers_store_is_indexed_under_its_true_ids(evit, vault, index, tiny_siglip, tmp_path, inside):
    for image in cipher_ids(vault.cipher):
        index.put(image, [(vault.cipher / image).read_bytes()])
    flags = "--key", vault.key_file, "--model", tiny_siglip
    assert evit("index", index.path / inside, tmp_path / "second", *flags).status == 0
    with open_sealed(tmp_path / "second", vault.key) as second, open_sealed(vault.index, vault.key) as first:
        assert (second.manifest.versions(), second.paths) == (first.manifest.versions(), first.paths)
        assert second.fetch(second.ids[0]) == first.fetch(second.ids[0])


def test_what_a_killed_run_left_is_swept_even_if_nothing_has_changed(evit, vault):
    before = sorted(vault.index.rglob("*"))
    PartStore(vault.index).put(b"a pack that no manifest came to list")
    for folder in (vault.index, vault.index / "parts"):
        (folder / ".evit-partial-0123456789abcdef").write_bytes(b"half")
    assert evit(*vault.update).status == 0
    assert sorted(vault.index.rglob("*")) == before
