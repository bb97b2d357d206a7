"""`--overwrite` destroys nothing, and names what it replaces."""

import errno
import os

import pytest

from evit_base.versions import Trash
from evit_jax.cipher import encryption
from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import OwnerKey

SEALED = "--scheme", "sealed"


@pytest.fixture
def encrypt(keyless, cipher):
    return lambda photos, *flags: keyless(photos, cipher, "--keep-names", *flags)


def trashed(cipher):
    return {item.id: item.path.read_bytes() for item in Trash(cipher).items()}


@pytest.mark.parametrize("scheme", ["shuffled", "sealed"])
def test_other_photos_and_rotted_ones_are_named(scheme, encrypt, run, folder_of, jpegs, cipher, contents):
    before = {"card.jpg": jpegs[0], "a/cut.jpg": jpegs[1], "empty.jpg": jpegs[2], "clip.mov": b"film"}
    flags = "--scheme", scheme, "--all-files", "--overwrite"
    assert "trash" not in encrypt(folder_of(before | {"same.jpg": jpegs[4]}), *flags).err
    after = {"card.jpg": jpegs[3], "a/cut.jpg": jpegs[1][:-200], "empty.jpg": b"", "clip.mov": b""}
    result = encrypt(photos := folder_of(after), *flags)
    assert (result.status, result.err.count(": replaced"), "leaks" in result.err) == (0, 4, False)
    assert all(f"\n{name}: replaced" in f"\n{result.err}" for name in before)
    (batch,) = Trash(cipher).path.iterdir()
    assert result.err.splitlines()[-1].startswith(f"4 replaced files went to the trash: evit decrypt {batch}")
    assert run("decrypt", batch, back := cipher.parent / "back").status == 0
    assert contents(back) == before
    assert run("verify", cipher, "--source", photos).status == 0


@pytest.mark.parametrize(
    ("first", "second", "is_kept"),
    [
        ("", "--search-only", True),
        ("", "--search-only --quality 50", True),
        ("--scheme sealed", "--search-only", True),
        ("", "--scheme sealed", False),
        ("", "--quality 50", False),
        ("--search-only", "--scheme sealed", False),
    ],
)
def test_the_same_photo_is_trashed_only_with_its_original(
    first, second, is_kept, encrypt, folder_of, jpegs, cipher
):
    encrypt(photos := folder_of({"a.jpg": jpegs[0]}), *first.split())
    old, result = (cipher / "a.jpg").read_bytes(), encrypt(photos, "--overwrite", *second.split())
    assert (result.status, "a.jpg: replaced" in result.err) == (0, is_kept)
    assert (cipher / "a.jpg").read_bytes() != old
    assert trashed(cipher) == ({"a.jpg": old} if is_kept else {})


def test_a_stray_file_under_another_key_is_kept_and_said_to_leak(encrypt, folder_of, jpegs, cipher):
    encrypt(folder_of({"b.jpg": jpegs[1]}))
    folder_of({"a.jpg": (old := encrypt_bytes(jpegs[0], OwnerKey.generate(), scheme="shuffled"))}, "cipher")
    result = encrypt(folder_of({"a.jpg": jpegs[0]}), "--overwrite", *SEALED)
    assert trashed(cipher) == {"a.jpg": old}
    assert "the trash leaks what is pictured in 1 keyless file" in result.err


def test_sealing_points_out_an_earlier_keyless_trash(encrypt, folder_of, jpegs):
    for photo in jpegs[:2]:
        assert "leaks" not in encrypt(photos := folder_of({"a.jpg": photo}), "--overwrite").err
    assert "leaks what is pictured in 1 keyless file" in encrypt(photos, "--overwrite", *SEALED).err


@pytest.mark.parametrize("has_links", [True, False])
def test_a_run_that_dies_leaves_the_old_file_in_place(has_links, encrypt, folder_of, cipher, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EIO, "gone")

    encrypt(folder_of({"a.jpg": b"old"}), *SEALED)
    old, photos = (cipher / "a.jpg").read_bytes(), folder_of({"a.jpg": b"new"})
    monkeypatch.setattr(encryption, "write_cipher_file", refuse)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    assert encrypt(photos, "--overwrite", *SEALED).status == 1
    assert ((cipher / "a.jpg").read_bytes(), trashed(cipher)) == (old, {"a.jpg": old})


def test_a_loss_is_named_though_a_view_fails(encrypt, folder_of, jpegs, cipher):
    encrypt(folder_of({"a.jpg": jpegs[0]}))
    folder_of({"evit-views/0/a.jpg": b"notes"}, cipher.name)
    result = encrypt(folder_of({"a.jpg": jpegs[1]}), "--overwrite", "--views", 1)
    assert (result.status, "a.jpg: replaced" in result.err) == (1, True)


@pytest.mark.parametrize("is_older", [True, False])
def test_each_cause_of_a_clash_is_named(is_older, encrypt, run, folder_of, cipher):
    encrypt(folder_of({"a.jpg": b"stored"}), *SEALED)
    photos = folder_of({"a.jpg": b"in the source"})
    if is_older:
        os.utime(photos / "a.jpg", (1, 1))
    for result in (encrypt(photos, *SEALED), run("verify", cipher, "--source", photos)):
        assert result.status == 1
        assert all(cure in result.err for cure in ("folder above the cards", "if it is an edit"))
        assert ("decrypt --overwrite" in result.err) == is_older
    result = encrypt(photos, "--overwrite", *SEALED)
    (line,) = (line for line in result.err.splitlines() if "a.jpg: replaced" in line)
    assert (line.startswith("warning"), "older" in line, "decrypt --overwrite" in line) == (is_older,) * 3
    assert run("verify", cipher, "--source", photos).status == result.status == 0


def test_a_stale_source_is_told_from_an_edit_whatever_the_clocks_say(encrypt, key, folder_of, cipher):
    encrypt(photos := folder_of({"a.jpg": b"first"}), *SEALED)
    # As a pull would bring it, from a machine whose clock is behind.
    (cipher / "a.jpg").write_bytes(edit := encrypt_bytes(b"an edit", key, "a.jpg", mtime_ns=1))
    result = encrypt(photos, *SEALED)
    assert (result.status, "decrypt --overwrite" in result.err) == (1, True)
    assert (cipher / "a.jpg").read_bytes() == edit
