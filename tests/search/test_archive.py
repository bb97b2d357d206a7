"""Keeping a server in step with a cipher folder: `evit push`, `evit pull` and `evit trash`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi import FastAPI, Response

from evit_base.versions import Trash
from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import OwnerKey
from evit_jax.cipher.stored import opaque_id
from evit_jax.client.connection import RemoteStore
from evit_jax.client.pull import pull
from evit_jax.client.push import push
from evit_jax.client.rekey import rekey
from evit_jax.search.protocol import FileState, Tally
from evit_jax.search.server import create_app
from evit_jax.search.sync import RECORDS

A, B, C = "a.jpg", "trip/b.jpg", "trip/é #1?%41.jpg"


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
    assert push(cipher, url) == Tally(added=3)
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
    assert push(folder("stale", {"new.jpg": 4}), url) == Tally(added=1, unchanged=2, newer=1)
    assert (index.fetch(A), trashed(index)) == (photo(3), [(A, photo(0))])

    assert "another photo or edit" in evit("push", folder("stale", {A: 5}), url).err
    assert evit("push", stale, url, "--overwrite").status == 0
    assert (index.fetch(A), (A, photo(3)) in trashed(index)) == (photo(5), True)


def test_with_no_record_nothing_is_replaced_unasked(evit, cipher, url, index, folder, photo):
    outcome = evit("push", card := folder("card", {A: 3}), url)
    assert (outcome.status, outcome.err.startswith(f"{A}: "), index.fetch(A)) == (1, True, photo(0))
    assert push(card, url, replace=False) == Tally(unchanged=1)
    assert push(card, url, overwrite=True) == Tally(replaced=1)
    assert (index.fetch(A), trashed(index)) == (photo(3), [(A, photo(0))])


def test_the_record_follows_a_server_to_another_address(cipher, index, host, folder):
    assert push(folder("cipher", {A: 3}), host(create_app(index))).replaced == 1


def test_a_stale_source_does_not_undo_an_edit(evit, cipher, url, index, folder, photo):
    push(folder("cipher", {A: 3}), url)
    refused = evit("push", folder("cipher", {A: 0}), url)
    assert (refused.status, "ours has gone back" in refused.err, index.fetch(A)) == (1, True, photo(3))


def test_a_sealed_file_never_gives_way_to_a_keyless_one(evit, archive, cipher, url, index, folder):
    push(folder("cipher", {A: (sealed := encrypt_bytes(b"secret", archive.key))}), url)
    refused = evit("push", folder("cipher", {A: 4}), url)
    assert (refused.status, "keyless" in refused.err, index.fetch(A)) == (1, True, sealed)


def test_an_original_never_gives_way_to_a_rendition(evit, archive, cipher, url, index, folder, photo):
    original = (archive.photos / "kind1/photo0.jpg").read_bytes()
    rendition = encrypt_bytes(original, archive.key, search_only=True)
    refused = evit("push", folder("cipher", {A: rendition}), url)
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
    assert push(cipher, url, quick=True) == Tally(repaired=1, unchanged=2)
    outcome = evit("push", cipher, url)
    assert (outcome.status, outcome.err.splitlines()[1]) == (0, "1 uploaded (1 repaired), 2 already there")
    assert outcome.err.startswith(f"{A}: the server's copy was damaged")

    rot(cipher / A)
    refused = evit("push", cipher, url)
    assert (refused.status, "evit pull mends it" in refused.err, held(index)) == (1, True, sound)
    (cipher / B).write_bytes(b"\0" * 100)
    (cipher / C).write_bytes(b"")
    mended = pull(url, cipher)
    assert (mended.written, mended.repaired, mended.failed, files(cipher)) == (3, 2, 0, sound)

    rot(cipher / A)
    index.file_of(index.entry(A)).write_bytes(b"other damage")
    assert push(cipher, url, overwrite=True) == Tally(unchanged=2, failed=1)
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
    index.forget([B])
    for refused in (evit("pull", url, cipher), evit("push", cipher, url)):
        assert (refused.status, "has gone back" in refused.err, files(cipher)[A]) == (1, True, photo(3))
    assert index.fetch(B) == photo(1)


def test_push_makes_a_backup_of_what_the_server_only_refers_to(evit, url, index, folder, photo):
    evit("index", cipher := folder("cipher", {A: 0}), index.path)
    assert push(cipher, url) == Tally(added=1)
    shutil.rmtree(cipher)
    assert index.fetch(A) == photo(0)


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
    assert (outcome.status, "the server still has 2 files" in outcome.err) == (1, True)


@pytest.mark.parametrize("name", ["opaque", "kept"])
def test_a_copy_from_before_a_change_of_key_is_refused(evit, archive, url, index, folder, tmp_path, name):
    image = opaque_id(archive.key, "kind1/photo1.jpg") if name == "opaque" else A
    unrecorded = folder("unrecorded", {image: 1})
    push(old := folder("old", {image: 1}), url)
    rekey(old, tmp_path / "new", archive.key, OwnerKey.generate())
    assert push(tmp_path / "new", url, delete=True, yes=True).failed == 0
    assert (held(index), trashed(index)) == (files(tmp_path / "new"), [])
    assert "key may have been changed" in evit("push", folder("old", {B: 2}), url).err
    if name == "opaque":
        folder("unrecorded", {B: 2})
    assert (evit("push", unrecorded, url).status, held(index)) == (1, files(tmp_path / "new"))


def test_delete_carries_only_this_folder_s_deletions(evit, cipher, url, index, folder, photo, tmp_path):
    other = shutil.copytree(cipher, tmp_path / "other")
    push(folder("other", {B: 3, "theirs.jpg": 4}), url)
    for image in (A, B):
        (cipher / image).unlink()
    before = held(index)
    listed = evit("push", cipher, url, "--delete")
    assert (listed.status, f"{A}: would go" in listed.err, "--yes" in listed.err) == (1, True, True)
    failed = evit("push", folder("cipher", {"bad.jpg": b"?"}), url, "--delete", "--yes")
    assert (failed.status, "nothing is deleted" in failed.err, held(index)) == (1, True, before)

    (cipher / "bad.jpg").unlink()
    done = evit("push", cipher, url, "--delete", "--yes")
    assert (done.status, f"{B}: it has been deleted here" in done.err, "1 deleted" in done.err) == (
        1,
        True,
        True,
    )
    assert (set(held(index)), (A, photo(0)) in trashed(index)) == ({B, C, "theirs.jpg"}, True)

    (cipher / C).unlink()
    for arguments, cause in (
        ((cipher, url, "--delete", "--yes"), "holds no cipher files"),
        ((other / A, url, "--delete", "--yes"), "one file"),
        ((other, url, "--yes"), "only confirms"),
    ):
        refused = evit("push", *arguments)
        assert (refused.status, cause in refused.err, len(held(index))) == (1, True, 3)


def test_a_deletion_crosses_only_when_asked_and_stays(evit, cipher, url, index, photo, tmp_path):
    laptop = shutil.copytree(cipher, tmp_path / "laptop")
    (cipher / A).unlink()
    push(cipher, url, delete=True, yes=True)
    index.empty_trash()
    for command in (
        ("push", laptop, url),
        ("pull", url, laptop),
        ("pull", url, laptop, "--delete", "--overwrite"),
    ):
        outcome = evit(*command)
        assert (outcome.status, f"{A}: it has been deleted" in outcome.err) == (1, True)
        assert (A in held(index), A in files(laptop)) == (False, True)
    assert pull(url, laptop, delete=True, yes=True).removed == 1
    assert (files(laptop), [item.path.read_bytes() for item in Trash(laptop).items()]) == (
        held(index),
        [photo(0)],
    )

    # Not even a folder that never held the photo brings it back unasked.
    pull(url, fresh := tmp_path / "fresh")
    (fresh / A).write_bytes(photo(0))
    assert (push(fresh, url).failed, push(fresh, url, overwrite=True).written) == (1, 1)


@pytest.fixture
def encrypt(evit, archive, make_photo, tmp_path, monkeypatch, new_machine):
    """Encrypts three photos in Pictures into vault."""
    monkeypatch.chdir(tmp_path)
    for kind, name in enumerate(("cats/a.jpg", "cats/b.jpg", "dogs/c.jpg")):
        (path := tmp_path / "Pictures" / name).parent.mkdir(parents=True, exist_ok=True)
        make_photo(kind).save(path)

    def run(*flags):
        assert (
            evit("encrypt", "Pictures", "vault", "--key", archive.key_file, "--keep-names", *flags).status
            == 0
        )
        return tmp_path / "vault"

    return run


def test_pull_fetches_a_lost_file_but_not_a_pruned_one(encrypt, url, tmp_path):
    push(vault := encrypt(), url)
    (tmp_path / "Pictures/cats/a.jpg").unlink()
    Trash(encrypt("--prune", "--yes")).empty()
    (vault / "cats/b.jpg").unlink()
    report = pull(url, vault)
    assert (report.newer, report.failed, sorted(files(vault))) == (1, 0, ["cats/b.jpg", "dogs/c.jpg"])
    assert pull(url, vault, overwrite=True).written == 1


@pytest.mark.parametrize("quick", [False, True])
def test_rot_before_the_first_push_is_not_stored(evit, encrypt, url, index, quick):
    sound = files(vault := encrypt())
    rot(vault / "cats/a.jpg")
    assert (push(vault, url, overwrite=True, quick=quick).failed, len(held(index))) == (1, 2)
    assert (push(encrypt(), url).written, held(index)) == (1, sound)


def test_rot_that_a_server_took_for_sound_gives_way_to_the_mended_copy(encrypt, url, index, tmp_path):
    sound = files(vault := encrypt())
    rot(path := shutil.copy(vault / "cats/a.jpg", tmp_path / "rotten"))
    index.put("cats/a.jpg", [path.read_bytes()])
    pull(url, laptop := tmp_path / "laptop")
    assert (pull(url, vault).written, files(vault)) == (0, sound)
    assert (push(vault, url).repaired, held(index)) == (1, sound)
    assert (push(laptop, url).written, pull(url, laptop).repaired, files(laptop)) == (0, 1, sound)


@pytest.mark.parametrize("token", [None, "owner"])
def test_sealing_erases_the_keyless_copy_of_the_same_photo_alone(
    encrypt, archive, index, host, make_photo, tmp_path, token
):
    url = host(create_app(index, token and {token: True}))
    keyless = files(vault := encrypt("--scheme", "shuffled"))
    push(vault, url, token=token)
    pull(url, laptop := tmp_path / "laptop", token=token)
    make_photo(5).save(tmp_path / "Pictures/dogs/c.jpg")
    assert push(encrypt("--scheme", "sealed", "--overwrite"), url, token=token) == Tally(replaced=3)
    assert (len(index), trashed(index)) == (0, [("dogs/c.jpg", keyless["dogs/c.jpg"])])
    assert pull(url, laptop, token=token, key=archive.key).replaced == 3
    assert [item.id for item in Trash(laptop).items()] == ["dogs/c.jpg"]


def test_the_next_encrypt_erases_what_a_pull_could_not(evit, encrypt, archive, url, make_photo):
    push(encrypt("--scheme", "shuffled"), url)
    pull(url, "laptop")
    make_photo(5).save("Pictures/dogs/c.jpg")
    push(encrypt("--scheme", "sealed", "--overwrite"), url)
    assert pull(url, "laptop").replaced == len(list(Trash("laptop").items())) == 3
    evit("encrypt", "Pictures", "laptop", "--key", archive.key_file, "--keep-names")
    assert [item.id for item in Trash("laptop").items()] == ["dogs/c.jpg"]


def test_what_cannot_be_erased_is_a_failure(evit, encrypt, url, index, monkeypatch):
    push(encrypt("--scheme", "shuffled"), url)
    monkeypatch.setattr("evit_jax.client.connection.FileStore", lambda path: open(path / "not ours"))  # noqa: SIM115
    outcome = evit("push", encrypt("--scheme", "sealed", "--overwrite"), url)
    assert (outcome.status, "stay in its trash" in outcome.err, index.trash_files) == (1, True, 3)


def test_labels_come_back_and_the_server_cannot_read_them(evit, encrypt, archive, url, index, tmp_path):
    labels = ((vault := encrypt("--labels", "folders")) / "labels.csv").read_bytes()
    assert push(vault, url) == Tally(added=3)
    assert not [data for data in held(index).values() if labels.split(b",")[-1].strip() in data]
    assert evit("pull", url, "back", "--key", archive.key_file) == (0, "", "3 fetched, 0 already here\n")
    assert (tmp_path / "back/labels.csv").read_bytes() == labels
    (vault / "labels.csv").write_bytes(labels.replace(b"cats/a.jpg", b"cats/z.jpg"))
    outcome = evit("push", vault, url)
    assert (outcome.status, "labels.csv: has no sealed copy" in outcome.err) == (1, True)


@pytest.mark.parametrize("harm", ["dropped", "swapped", "lost", "rotted"])
def test_a_restore_is_checked_against_the_sealed_index(evit, vault, url, index, new_machine, tmp_path, harm):
    push(vault.cipher, url, index=vault.index)
    new_machine()
    assert evit("pull", url, tmp_path / "whole").status == 0
    first, second = map(vault.file, vault.names[:2])
    {
        "dropped": lambda: index.forget([first.name]),
        "swapped": lambda: index.put(first.name, [second.read_bytes()]),
        "lost": index.file_of(index.entry(first.name)).unlink,
        "rotted": lambda: rot(index.file_of(index.entry(first.name))),
    }[harm]()
    assert evit("pull", url, tmp_path / "back").status == 1
    outcome = evit("pull", url, tmp_path / "back", "--key", vault.key_file)
    assert (outcome.status, [name for name in vault.names if name in outcome.err]) == (1, vault.names[:1])


def test_a_server_that_has_dropped_every_file_has_each_named(evit, vault, url, index, tmp_path):
    push(vault.cipher, url, index=vault.index)
    index.forget([entry.id for entry in index.entries()])
    outcome = evit("pull", url, tmp_path / "back", "--key", vault.key_file)
    assert (outcome.status, [name for name in vault.names if name in outcome.err]) == (1, vault.names)


def test_labels_that_return_to_an_earlier_state_are_no_conflict(encrypt, archive, url, make_photo, tmp_path):
    labels = ((vault := encrypt("--labels", "folders")) / "labels.csv").read_bytes()
    push(vault, url)
    for _ in range(2):
        make_photo(4).save(extra := tmp_path / "Pictures/dogs/d.jpg")
        assert push(encrypt("--labels", "folders"), url) == Tally(added=1, unchanged=3)
        extra.unlink()
        assert push(encrypt("--prune", "--yes"), url, delete=True, yes=True) == Tally(removed=1, unchanged=3)
    pull(url, "back", key=archive.key)
    assert (tmp_path / "back/labels.csv").read_bytes() == labels


def test_two_machines_join_their_labels(evit, encrypt, archive, url, make_photo, tmp_path):
    push(encrypt("--labels", "folders"), url)
    pull(url, "laptop")
    for kind, name in enumerate(("Pictures/dogs/d.jpg", "Phone/owls/e.jpg"), 3):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        make_photo(kind).save(name)
    label = "encrypt", "Phone", "laptop", "--key", archive.key_file, "--keep-names", "--labels", "folders"
    assert (evit(*label).status, push(encrypt("--labels", "folders"), url).failed) == (0, 0)
    refused = evit("push", "laptop", url)
    assert (refused.status, "other labels" in refused.err) == (1, True)
    assert evit("pull", url, "laptop", "--overwrite").status == evit(*label).status == 0
    assert (push("laptop", url).failed, pull(url, "vault", key=archive.key).failed) == (0, 0)
    assert len((tmp_path / "vault/labels.csv").read_text().splitlines()) == 1 + 5


def test_a_stale_source_with_other_times_undoes_nothing(evit, encrypt, archive, url, index, make_photo):
    push(encrypt(), url)
    for path in shutil.copytree("Pictures", Path("Old")).rglob("*.jpg"):
        os.utime(path, (1e9, 1e9))
    pull(url, "laptop")
    again = "encrypt", "Old", "laptop", "--key", archive.key_file, "--keep-names", "--overwrite"
    evit(*again)
    make_photo(5).save("Pictures/cats/a.jpg")
    os.remove("Pictures/cats/b.jpg")
    push(encrypt("--overwrite", "--prune", "--yes"), url, delete=True, yes=True)
    latest = held(index)
    pull(url, "laptop", delete=True, yes=True)
    evit(*again)
    assert (push("laptop", url), held(index)) == (Tally(unchanged=1, failed=2), latest)


def test_keyless_files_that_go_to_the_trash_are_pointed_out(evit, encrypt, url, index):
    push(vault := encrypt("--scheme", "shuffled"), url)
    shutil.rmtree(vault)
    assert evit("push", encrypt(), url).status == 1
    outcome = evit("push", vault, url, "--overwrite")
    assert (outcome.status, "3 keyless files" in outcome.err, index.trash_files) == (0, True, 3)


def test_a_push_that_is_killed_before_it_hears_back_loses_no_agreement(cipher, url, index, folder, photo):
    script = """import os, sys
from evit_jax.client.push import RemoteStore, push
put = RemoteStore.put_file
RemoteStore.put_file = lambda *a, **how: put(*a, **how) or a[1] == "z.jpg" and os.kill(os.getpid(), 9)
push(*sys.argv[1:], jobs=1)"""
    killed = subprocess.run([sys.executable, "-c", script, folder("cipher", {A: 3, "z.jpg": 4}), url])
    assert (killed.returncode, index.fetch("z.jpg")) == (-9, photo(4))
    (folder("cipher", {A: 5}) / "z.jpg").unlink()
    assert push(cipher, url, delete=True, yes=True) == Tally(replaced=1, removed=1, unchanged=2)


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
    assert (report.replaced, report.newer, report.failed) == (1, 1, 1)
    assert files(copy) == {A: photo(3), B: photo(5), C: photo(5)}
    assert push(copy, url) == Tally(replaced=1, unchanged=1, failed=1)
    assert (pull(url, copy, overwrite=True).replaced, files(copy)) == (1, held(index))
    assert sorted(item.path.read_bytes() for item in Trash(copy).items()) == sorted([photo(0), photo(5)])


def test_an_interrupted_pull_stops_retrying(cipher, index, host, tmp_path, monkeypatch):
    app, gets, download = create_app(index), [], RemoteStore.download

    async def failing(scope, receive, send):
        gets.extend([scope["path"]] if (is_file := scope.get("path", "").startswith("/images/")) else [])
        await (Response(status_code=503) if is_file else app)(scope, receive, send)

    def interrupted(store, item, target):
        if item.id == A:
            raise KeyboardInterrupt
        download(store, item, target)

    monkeypatch.setattr(RemoteStore, "download", interrupted)
    monkeypatch.setattr("evit_jax.client.connection._LONGEST_PAUSE", 8)
    with pytest.raises(KeyboardInterrupt):
        pull(host(failing), tmp_path / "copy", retries=5)
    # The two other files would each be asked for six times.
    assert len(gets) < 6


def test_pull_writes_only_what_was_listed_and_only_in_its_folder(evit, host, photo, tmp_path, new_machine):
    app, listing = FastAPI(), []
    app.get("/info")(
        lambda: {"api": 1, "images": 1, "quality": 100, "max_body": 1, "records_deletions": True}
    )
    app.get("/files")(lambda after: listing if not after or len(listing) > 1 else [])
    app.get("/images/{name:path}")(lambda name: Response(photo(0)))
    url, out = host(app), tmp_path / "deep" / "out"
    state = FileState(A, photo(0)[41:57].hex(), 1, search_only=False)._asdict()
    wrong = [{"id": "../up.jpg"}, {"id": f"{RECORDS}/x.json"}, {"id": "labels.csv"}, {"id": 1}]
    for change in (*wrong, {"version": "00"}, {"sha256": "00"}, {"size": "big"}, {"sealed": True}):
        listing[:] = [state | change]
        outcome = evit("pull", url, out)
        assert (outcome.status, [path for path in tmp_path.rglob("*") if path.is_file()]) == (1, []), change
    listing[:] = [state, state | {"id": B}]
    assert "out of order" in evit("pull", url, out).err
    assert "evit pull URL CIPHER" in evit("pull", out, url).err


@pytest.mark.parametrize("where", ["server", "index", "folder"])
def test_a_trash_is_listed_saved_and_emptied(
    evit, cipher, url, owner, index, folder, photo, tmp_path, monkeypatch, where
):
    monkeypatch.setenv("EVIT_TOKEN", "owner")
    pull(url, copy := tmp_path / "copy")
    push(folder("cipher", {B: 3}), url)
    pull(url, copy)
    place = {"server": owner.base_url, "index": index.path, "folder": copy}[where]
    _, size, name = evit("trash", place).out.rstrip("\n").split("\t")
    assert (int(size), name.endswith(f"/{B}")) == (len(photo(1)), True)
    assert evit("trash", place, "--save", tmp_path / "saved").status == 0
    assert files(tmp_path / "saved") == {name: photo(1)}
    assert "--yes" in evit("trash", place, "--empty").err
    assert evit("trash", place, "--empty", "--yes") == (0, "", "1 deleted for good\n")
    assert (evit("trash", place).out, held(index), files(copy)) == ("", files(cipher), files(cipher))
