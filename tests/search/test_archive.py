"""Keeping a server in step with a cipher folder: `evit push`, `evit pull` and `evit trash`."""

import json
import shutil
from pathlib import Path

import pytest
from fastapi import FastAPI, Response

from evit_base.trash import Trash
from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import OwnerKey
from evit_jax.cipher.stored import opaque_id
from evit_jax.client.pull import pull
from evit_jax.client.push import PushReport, push
from evit_jax.client.rekey import rekey
from evit_jax.client.successors import Successor, successors
from evit_jax.search.record import PUSHED, Record
from evit_jax.search.server import create_app

A, B, C = "a.jpg", "trip/b.jpg", "trip/é #1?%41.jpg"
GOLDEN = Path(__file__).parents[1] / "golden" / "search" / "pushed-1"


@pytest.fixture
def photo(archive):
    """`photo(n)` is one of six cipher files."""
    return lambda n: archive.files[f"kind1/photo{n}.jpg"]


@pytest.fixture
def folder(tmp_path, photo):
    """`folder(name, {id: n})` makes a cipher folder, or changes one."""

    def make(name, files):
        for image, n in files.items():
            (path := tmp_path / name / image).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(photo(n) if isinstance(n, int) else n)
        return tmp_path / name

    return make


@pytest.fixture
def cipher(folder, url, new_machine):
    """Three files that have been pushed."""
    cipher = folder("cipher", {A: 0, B: 1, C: 2})
    assert push(cipher, url) == PushReport(uploaded=3)
    return cipher


def held(index):
    return {entry.id: index.fetch(entry.id) for entry in index.entries()}


def trashed(index):
    with_names = [(item.id, index.open_trashed(item.name)) for item in index.trashed()]
    contents = sorted((image, file.read()) for image, file in with_names)
    for _, file in with_names:
        file.close()
    return contents


def files(folder):
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if not name.startswith(".evit-")}


def rot(path):
    data = bytearray(path.read_bytes())
    data[-40:-36] = bytes(byte ^ 0xFF for byte in data[-40:-36])
    path.write_bytes(data)


def test_an_edit_replaces_and_a_stale_copy_does_not_undo_it(
    evit, cipher, url, index, folder, photo, tmp_path
):
    stale = shutil.copytree(cipher, tmp_path / "stale")
    folder("cipher", {A: 3})
    assert evit("push", cipher, url) == (0, "", "1 uploaded (1 replaced another file), 2 already there\n")
    refused = evit("push", folder("stale", {"new.jpg": 4}), url)
    assert (refused.status, refused.err.splitlines()[1]) == (1, "1 uploaded, 2 already there, 1 failed")
    assert refused.err.startswith(f"{A}: the server's has been replaced since")
    assert (index.fetch(A), trashed(index)) == (photo(3), [(A, photo(0))])

    assert "another photo or edit" in evit("push", folder("stale", {A: 5}), url).err
    assert evit("push", stale, url, "--overwrite").status == 0
    assert (index.fetch(A), (A, photo(3)) in trashed(index)) == (photo(5), True)


def test_with_no_record_each_replaced_file_is_named_and_kept(evit, cipher, url, index, folder, photo):
    outcome = evit("push", card := folder("card", {A: 3}), url)
    assert (outcome.status, outcome.err.startswith(f"{A}: replaced another file")) == (0, True)
    assert (index.fetch(A), trashed(index)) == (photo(3), [(A, photo(0))])
    assert push(folder("card", {B: 4}), url) == PushReport(present=1, failed=1)
    assert push(card, url, replace=False) == PushReport(present=2)


def test_the_record_follows_a_server_to_another_address(cipher, index, host, folder):
    push(folder("card", {A: 3}), moved := host(create_app(index)))
    assert push(cipher, moved) == PushReport(present=2, failed=1)


def test_an_original_never_gives_way_to_a_rendition(evit, archive, cipher, url, index, folder, photo):
    original = (archive.photos / "kind1/photo0.jpg").read_bytes()
    rendition = encrypt_bytes(original, archive.key, search_only=True)
    for name in ("unrecorded", "cipher"):
        refused = evit("push", folder(name, {A: rendition}), url)
        assert (refused.status, "search-only" in refused.err, index.fetch(A)) == (1, True, photo(0))
    assert "holds an original" in evit("pull", url, cipher).err
    pull(url, copy := cipher.with_name("copy"))
    index.put(B, [rendition])
    assert trashed(index) == [(B, photo(1))]
    assert evit("push", cipher, url, "--overwrite").status == 0
    refused = evit("pull", url, copy)
    assert (refused.status, "search-only" in refused.err, files(copy)[A]) == (1, True, photo(0))


def test_push_repairs_only_a_copy_that_fails_its_digest(evit, cipher, url, index):
    sound = files(cipher)
    rot(index.file_of(index.entry(A)))
    index.file_of(index.entry(B)).unlink()
    assert push(cipher, url, quick=True) == PushReport(uploaded=1, repaired=1, present=2)
    outcome = evit("push", cipher, url)
    assert (outcome.status, outcome.err.splitlines()[1]) == (0, "1 uploaded (1 repaired), 2 already there")
    assert outcome.err.startswith(f"{A}: the server's copy was damaged")

    rot(cipher / A)
    refused = evit("push", cipher, url)
    assert (refused.status, "evit pull mends it" in refused.err, held(index)) == (1, True, sound)
    (cipher / B).write_bytes(b"\0" * 100)
    (cipher / C).write_bytes(b"")
    mended = pull(url, cipher)
    assert (mended.fetched, mended.repaired, mended.failed, files(cipher)) == (3, 2, 0, sound)

    rot(cipher / A)
    index.file_of(index.entry(A)).write_bytes(b"other damage")
    assert "neither our copy" in evit("push", cipher, url).err
    before = files(cipher)
    assert (evit("pull", url, cipher).status, files(cipher)) == (1, before)


def test_damage_to_a_version_is_not_taken_for_an_edit(evit, cipher, url, index, folder, photo, tmp_path):
    assert evit("index", cipher, index.path, "--copy").status == 0
    folder("cipher", {A: photo(0)[:43] + b"rot!" + photo(0)[47:]})
    for refused in (evit("push", cipher, url), evit("index", cipher, index.path, "--copy")):
        assert (refused.status, "damaged" in refused.err, index.fetch(A)) == (1, True, photo(0))
    assert (pull(url, cipher).repaired, files(cipher)[A]) == (1, photo(0))


def test_a_folder_that_never_agreed_with_the_server_is_not_mended_from_it(evit, url, folder, photo):
    rot((first := folder("first", {A: 0})) / A)
    push(first, url)
    refused = evit("pull", url, sound := folder("sound", {A: 0}))
    assert (refused.status, "evit verify" in refused.err, files(sound)) == (1, True, {A: photo(0)})


def test_a_server_that_has_gone_back_does_not_undo_an_edit(evit, cipher, url, index, folder, photo):
    push(folder("cipher", {A: 3}), url)
    index.put(A, [photo(0)])
    index.delete([B])
    for refused in (evit("pull", url, cipher), pushed := evit("push", cipher, url)):
        assert (refused.status, "has gone back" in refused.err, files(cipher)[A]) == (1, True, photo(3))
    assert (f"{B}: had gone from the server" in pushed.err, index.fetch(B)) == (True, photo(1))


def test_push_says_when_the_server_only_refers_to_the_folder(evit, url, index, folder):
    assert evit("index", cipher := folder("cipher", {A: 0}), index.path).status == 0
    assert "holds no copy of 1" in evit("push", cipher, url).err


def test_a_change_of_key_takes_no_last_original(evit, archive, cipher, url, index, folder, photo, tmp_path):
    original = (archive.photos / "kind1/photo0.jpg").read_bytes()
    whole, reduced = (
        encrypt_bytes(original, archive.key, "x.jpg", search_only=only, scheme="shuffled")
        for only in (False, True)
    )
    for image in (A, B, C):
        (cipher / image).unlink()
    lost, shrunk = (opaque_id(archive.key, name) for name in ("kind1/photo1.jpg", "x.jpg"))
    push(folder("cipher", {lost: 1, shrunk: whole}), url, delete=True, yes=True)
    index.empty_trash()
    (folder("cipher", {shrunk: reduced}) / lost).unlink()
    assert rekey(cipher, tmp_path / "new", archive.key, OwnerKey.generate()).ok
    outcome = evit("push", tmp_path / "new", url, "--delete", "--yes")
    assert (index.fetch(lost), index.fetch(shrunk), trashed(index)) == (photo(1), whole, [])
    assert "the server still has 2 files" in outcome.err


def test_a_copy_from_before_a_change_of_key_is_refused(evit, archive, url, index, folder, tmp_path):
    push(old := folder("old", {opaque_id(archive.key, "kind1/photo1.jpg"): 1}), url)
    rekey(old, tmp_path / "new", archive.key, OwnerKey.generate())
    assert push(tmp_path / "new", url, delete=True, yes=True) == PushReport(uploaded=1, deleted=1)
    assert ("key may have been changed" in evit("push", old, url).err, len(held(index))) == (True, 1)


def test_delete_carries_only_this_folder_s_deletions(evit, cipher, url, index, folder, photo, tmp_path):
    other = shutil.copytree(cipher, tmp_path / "other")
    push(folder("other", {B: 3, "theirs.jpg": 4}), url)
    for image in (A, B):
        (cipher / image).unlink()
    before = held(index)
    listed = evit("push", cipher, url, "--delete")
    assert (listed.status, f"{A}: would go" in listed.err, "--yes" in listed.err) == (0, True, True)
    failed = evit("push", folder("cipher", {"bad.jpg": b"?"}), url, "--delete", "--yes")
    assert (failed.status, "nothing is deleted" in failed.err, held(index)) == (1, True, before)

    (cipher / "bad.jpg").unlink()
    done = evit("push", cipher, url, "--delete", "--yes")
    assert (done.status, f"{B}: stays" in done.err, done.err.endswith("1 deleted\n")) == (0, True, True)
    assert (set(held(index)), (A, photo(0)) in trashed(index)) == ({B, C, "theirs.jpg"}, True)

    (cipher / C).unlink()
    for arguments, cause in (
        ((cipher, url, "--delete", "--yes"), "holds no cipher files"),
        ((other / A, url, "--delete", "--yes"), "one file"),
        ((other, url, "--yes"), "only confirms"),
    ):
        refused = evit("push", *arguments)
        assert (refused.status, cause in refused.err, len(held(index))) == (1, True, 3)


def test_pull_resumes_and_keeps_both_sides_edits(evit, cipher, index, host, url, folder, photo, tmp_path):
    app, gets = create_app(index), []

    async def failing(scope, receive, send):
        gets.extend([scope["path"]] if scope.get("path", "").startswith("/images/") else [])
        await (Response(status_code=500) if len(gets) == 3 else app)(scope, receive, send)

    flaky, copy = host(failing), tmp_path / "copy"
    stopped = evit("pull", flaky, copy, "--jobs", 1, "--retries", 0)
    assert (stopped.status, "2 fetched; pull again" in stopped.err) == (1, True)
    gets.append(None)
    assert evit("pull", flaky, copy) == (0, "", "1 fetched, 2 already here\n")
    assert files(copy) == files(cipher)

    push(folder("cipher", {A: 3, C: 4}), url)
    report = pull(url, folder("copy", {B: 5, C: 5}))
    assert (report.replaced, report.ahead, report.failed) == (1, 1, 1)
    assert files(copy) == {A: photo(3), B: photo(5), C: photo(5)}
    assert push(copy, url) == PushReport(uploaded=1, replaced=1, present=1, failed=1)
    assert (pull(url, copy, overwrite=True).replaced, files(copy)) == (1, held(index))
    assert sorted(item.path.read_bytes() for item in Trash(copy).items()) == sorted([photo(0), photo(5)])


def test_pull_writes_only_what_was_listed_and_only_in_its_folder(evit, host, photo, tmp_path, new_machine):
    app, listing = FastAPI(), []
    app.get("/info")(lambda: {"api": 1, "images": 1, "quality": 100, "max_body": 1, "store": "s"})
    app.get("/files")(lambda after: listing if not after or len(listing) > 1 else [])
    app.get("/images/{name:path}")(lambda name: Response(photo(0)))
    url, out = host(app), tmp_path / "deep" / "out"
    state = {"id": A, "version": photo(0)[41:57].hex(), "size": 1, "search_only": False}
    state |= dict.fromkeys(("sha256", "key", "found")) | {"stored": True}
    wrong = [{"id": "../up.jpg"}, {"id": f"{PUSHED}/x.json"}, {"id": "labels.csv"}, {"id": 1}]
    for change in (*wrong, {"version": "00"}, {"sha256": "00"}, {"size": "big"}):
        listing[:] = [state | change]
        outcome = evit("pull", url, out)
        assert (outcome.status, [path for path in tmp_path.rglob("*") if path.is_file()]) == (1, []), change
    listing[:] = [state, state | {"id": B}]
    assert "out of order" in evit("pull", url, out).err
    assert "evit pull URL CIPHER" in evit("pull", out, url).err


@pytest.mark.parametrize("where", ["server", "index", "folder"])
def test_a_trash_is_listed_saved_and_emptied(evit, cipher, url, index, folder, photo, tmp_path, where):
    pull(url, copy := tmp_path / "copy")
    push(folder("cipher", {B: 3}), url)
    pull(url, copy)
    place = {"server": url, "index": index.path, "folder": copy}[where]
    _, size, name = evit("trash", place).out.rstrip("\n").split("\t")
    assert (int(size), name.endswith(f"/{B}")) == (len(photo(1)), True)
    assert evit("trash", place, "--save", tmp_path / "saved").status == 0
    assert files(tmp_path / "saved") == {name: photo(1)}
    assert "--yes" in evit("trash", place, "--empty").err
    assert evit("trash", place, "--empty", "--yes") == (0, "", "1 deleted for good\n")
    assert (evit("trash", place).out, held(index), files(copy)) == ("", files(cipher), files(cipher))


def test_a_server_of_the_first_release_still_takes_pushes(evit, index, host, folder, photo, new_machine):
    app, upgraded = create_app(index), []

    async def first_release(scope, receive, send):
        if upgraded:
            return await app(scope, receive, send)
        if scope.get("path") == "/info":
            info = {"api": 1, "images": 0, "quality": 100, "max_body": 10**6}
            return await Response(json.dumps(info))(scope, receive, send)
        assert scope.get("path") not in ("/check", "/files")
        await app(scope | {"query_string": b""}, receive, send)

    url = host(first_release)
    stale = folder("stale", {A: 0})
    assert push(stale, url) == PushReport(uploaded=1)
    shutil.copytree(stale, stale.with_name("cipher"))
    assert push(folder("cipher", {A: 1}), url) == PushReport(uploaded=1, replaced=1)
    assert (push(stale, url), index.fetch(A)) == (PushReport(failed=1), photo(1))
    assert push(folder("card", {A: 2}), url) == PushReport(failed=1)
    assert "upgrade" in evit("push", stale, url, "--delete").err
    upgraded.append(True)
    assert (push(stale, url), index.fetch(A)) == (PushReport(failed=1), photo(1))


def test_records_of_version_1_open(evit, folder, url, tmp_path):
    shutil.copytree(GOLDEN, (cipher := folder("cipher", {A: 0})) / PUSHED)
    assert Record(cipher, "store").versions == {"a.jpg": "0a" * 16}
    assert successors(cipher) == {"a.jpg": Successor("0a" * 16, "b.jpg", "0b" * 16, "0c" * 32)}
    (cipher / PUSHED / "rekeyed.json").write_text("{")
    assert "rekeyed.json, a record of what this folder has sent, is damaged" in evit("push", cipher, url).err
