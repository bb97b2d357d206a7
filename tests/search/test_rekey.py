"""evit rekey: every kind of file, the labels and the sealed index, and what may be deleted."""

import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from evit_base.errors import EvitError
from evit_base.versions import Trash
from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.cipher.codec import decrypt_bytes, encrypt_bytes
from evit_jax.cipher.keys import OwnerKey, SharedKeys, save_key
from evit_jax.cipher.label_file import opaque_label, read_label_rows
from evit_jax.cipher.stored import opaque_id, read_origins, short_id
from evit_jax.client import rekey as rekeying
from evit_jax.client.rekey import rekey
from evit_jax.client.sealed.index import open_sealed
from evit_jax.client.sealed.update import update_sealed_index
from evit_jax.jpeg.folder import cipher_ids, photo_of
from evit_jax.jpeg.header import read_header
from evit_jax.search.protocol import ManifestHeader, files_digest, peek, version_of
from evit_jax.search.sync import SyncLog, successors

OLD, NEW, THIRD = (OwnerKey(bytes([number] * 32)) for number in range(3))
NAMES = ("cats/a.jpg", "cats/b.png", "dogs/c.jpg")


def files(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def cipher_files(folder):
    return {image: (folder / image).read_bytes() for image in cipher_ids(folder)}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, make_photo):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(NAMES):
        (tmp_path / "plain" / name).parent.mkdir(parents=True, exist_ok=True)
        make_photo(number, size=(40 + 10 * number, 48)).save(tmp_path / "plain" / name)
    save_key(OLD, "old.key")
    save_key(NEW, "new.key")
    return tmp_path


@pytest.fixture
def old(here):
    encrypt_tree("plain", "old", OLD, Options(scheme="sealed"))
    return here / "old"


@pytest.fixture
def run(evit):
    return lambda *flags: evit("rekey", "old", "new", "--key", "old.key", "--new-key", "new.key", *flags)


@pytest.mark.parametrize(
    "options",
    [
        Options(views=2),
        Options(scheme="paper", quality=80, keep_names=True, views=1),
        Options(search_only=True),
        Options(scheme="sealed", keep_names=True),
    ],
)
def test_it_writes_what_encrypt_would_and_decodes_nothing(run, here, options, monkeypatch):
    encrypt_tree("plain", "old", OLD, options, labels="folders")
    encrypt_tree("plain", "fresh", NEW, options, labels="folders")
    before = files(here / "old")
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        assert run("--jobs", 2).status == 0
    new, fresh = cipher_files(here / "new"), cipher_files(here / "fresh")
    assert new.keys() == fresh.keys()
    assert [image for image in new if new[image] != fresh[image]] == list(filter(photo_of, new))
    pictures = [
        sorted(decrypt_bytes(data, key).data for data in cipher_files(here / name).values())
        for name, key in (("old", OLD), ("new", NEW))
    ]
    assert pictures[0] == pictures[1]
    assert (here / "new/labels.csv").read_text() == (here / "fresh/labels.csv").read_text()
    assert files(here / "old") == before
    traces = (OLD.fingerprint, OLD.fingerprint.hex().encode())
    assert not [
        name for name, data in files(here / "new").items() for t in traces if t in name.encode() + data
    ]
    assert encrypt_tree("plain", "new", NEW, options).done == {"already done": 3}


def test_classes_keep_their_names_or_at_least_their_photos(run, here):
    (here / "mine.csv").write_text(
        "file,label,split\ncats/a.jpg,Tom,train\ncats/b.png,Tom,test\ndogs/c.jpg,7,test\n"
    )
    encrypt_tree("plain", "old", OLD, Options(scheme="sealed"), labels="mine.csv")

    def rows():
        table = dict(read_label_rows(here / "new"))
        return [tuple(table[opaque_id(NEW, name)].values()) for name in NAMES]

    assert "no name for 1 of 2 classes" in run().err
    assert rows()[0][0] == rows()[1][0] != opaque_label(OLD, "Tom")
    assert rows()[2] == (opaque_label(NEW, "7"), "test")
    for flags in (["--names", "mine.csv"], ["--delete", "--yes"]):
        assert "no name" not in run(*flags).err
        assert rows()[:2] == [(opaque_label(NEW, "Tom"), split) for split in ("train", "test")]
    assert not (here / "old").exists()


def test_it_resumes_and_mends_what_a_crash_left(run, here, old):
    run()
    whole = cipher_files(here / "new")
    gone, empty, rotten = (here / "new" / image for image in whole)
    gone.unlink()
    empty.write_bytes(b"")
    rotten.write_bytes(rotten.read_bytes()[:-4] + b"rot!")
    (here / "new/.evit-partial-0123.part").write_bytes(b"half")
    assert "3 rekeyed" in run().err
    assert cipher_files(here / "new") == whole
    assert not list((here / "new").glob(".evit-partial*"))
    assert "3 already done" in run().err


def test_nothing_is_deleted_if_the_disk_changes_what_is_written(run, old, monkeypatch):
    write, before = rekeying.write_cipher_file, files(old)
    monkeypatch.setattr(
        rekeying,
        "write_cipher_file",
        lambda sums, image, parts, **how: write(sums, image, [*parts[:2], parts[2][::-1]], **how),
    )
    result = run("--delete", "--yes")
    assert (result.status, files(old)) == (1, before)
    assert "deleted nothing" in result.err


def test_another_version_in_the_new_folder_is_not_replaced(run, here, old):
    (here / "new").mkdir()
    edit = encrypt_bytes(b"an edit", NEW, NAMES[0], scheme="sealed")
    (target := here / "new" / opaque_id(NEW, NAMES[0])).write_bytes(edit)
    result = run("--delete", "--yes")
    assert (result.status, target.read_bytes(), len(cipher_ids(old))) == (1, edit, 3)
    assert f"holds another version of {NAMES[0]}" in result.err


def test_bad_files_are_named_and_hold_the_deletion_up(run, here, old):
    (old / "third.jpg").write_bytes(encrypt_bytes(b"x", THIRD, "third.jpg", scheme="sealed"))
    (old / "rotten.jpg").write_bytes(encrypt_bytes(b"x", OLD, "rotten.jpg", scheme="sealed")[:-1] + b"?")
    before = files(old)
    result = run("--delete", "--yes")
    assert (result.status, files(old), len(cipher_ids(here / "new"))) == (1, before, 3)
    assert "third.jpg: under neither key" in result.err
    assert "rotten.jpg: damaged" in result.err


def test_deleting_needs_a_yes_and_spares_what_is_not_ours(run, here, old):
    kept = {"notes.txt": b"mine", "labels.csv": b"file,label\na.jpg,cat\n"}
    (old / "third.jpg").write_bytes(third := encrypt_bytes(b"x", THIRD, "third.jpg", scheme="sealed"))
    (old / "early.jpg").write_bytes(early := encrypt_bytes(b"x", NEW, "early.jpg", scheme="sealed"))
    for image in ("third.jpg", opaque_id(OLD, NAMES[0])):
        Trash(old).put(image)
    for name, data in kept.items():
        (old / name).write_bytes(data)
    before, asked = files(old), run("--delete")
    assert (asked.status, files(old)) == (0, before)
    assert "3 files in old; 1 file in its trash" in asked.err
    done = run("--delete", "--yes")
    assert (done.status, sorted(files(old).values())) == (0, sorted([*kept.values(), third]))
    assert "labels.csv, notes.txt" in done.err
    assert "evit push new URL --delete --yes" in done.err
    assert (here / "new/early.jpg").read_bytes() == early


def test_the_trash_and_the_sealed_labels_are_carried_over(evit, run, here, make_photo):
    first, encrypt = (
        files(here / "plain"),
        ("encrypt", "plain", "old", "--key", "old.key", "--labels", "folders"),
    )
    evit(*encrypt)
    make_photo(7).save(here / "plain" / NAMES[0])
    (here / "plain" / NAMES[2]).unlink()
    assert evit(*encrypt, "--overwrite", "--prune", "--yes").status == 0
    (here / "old/labels.csv").unlink()
    assert (run("--delete", "--yes").status, (here / "old").exists()) == (0, False)
    assert dict(read_label_rows(here / "new")).keys() == {opaque_id(NEW, name) for name in NAMES[:2]}
    evit("trash", "new", "--save", "saved")
    assert evit("decrypt", "saved", "back", "--key", "new.key").status == 0
    assert files(here / "back") == {name: first[name] for name in (NAMES[0], NAMES[2])}


def test_a_pruned_photo_does_not_cost_its_class_its_name(evit, run, here, make_photo):
    encrypt = "encrypt", "cats", "old", "--key", "old.key", "--labels", "folders", "--prune", "--yes"
    (here / "cats/tabby").mkdir(parents=True)
    names = sorted((f"tabby/{number}.jpg" for number in range(3)), key=lambda name: opaque_id(OLD, name))
    for kind, name in enumerate(names):
        make_photo(kind).save(here / "cats" / name)
    evit(*encrypt)
    (here / "cats" / names[-1]).unlink()
    assert evit(*encrypt).status == 0
    outcome = run()
    assert (outcome.status, "no name" in outcome.err) == (0, False)


def test_the_records_of_sources_and_servers_follow(here, old):
    record = SyncLog(old, "server")
    record.note(image := opaque_id(OLD, NAMES[0]), version := version_of(peek(old / image)))
    report = rekey("old", "new", OLD, NEW, delete=True)
    assert report.new_ids == {opaque_id(OLD, name): opaque_id(NEW, name) for name in NAMES}
    assert (report.deleted, report.remaining, old.exists()) == (True, [], False)
    assert SyncLog(here / "new", "server").agreed == {image: [version]}
    assert successors(here / "new")[image][:2] == (version, report.new_ids[image])
    (origin,) = read_origins("new", NEW)
    assert set(origin.entries["id"].tolist()) == set(map(short_id, report.new_ids.values()))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("old new --key old.key --new-key old.key", "are the same key"),
        ("old new --key new.key --new-key old.key", "swap --key and --new-key"),
        ("old new --key third.key --new-key new.key", "wrong key"),
        ("old new --key share --new-key new.key", "share is a share file"),
        ("old new --key old.key --new-key share", "share is a share file"),
        ("old old/new", "lies inside, CIPHER"),
        ("old old", "lies inside"),
        ("old .", "lies inside, NEW"),
        ("old plain", "no cipher file under the new key"),
        ("old copy", "no cipher file under the new key"),
        ("old old.key", "old.key is a file"),
        ("old new --new-index x", "as --index too"),
        ("old new --index plain", "plain is not a sealed index"),
        ("old new --index x --new-index new/x", "lies inside, NEW"),
        ("old new --yes", "only confirms --delete"),
        ("plain new", "holds no cipher files"),
        ("http://localhost new", "evit pull http://localhost CIPHER"),
        ("old http://localhost", "must be a folder here"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(evit, here, old, arguments, cause):
    save_key(THIRD, "third.key")
    save_key(SharedKeys({}), "share")
    shutil.copytree(old, "copy")
    before = sorted(here.rglob("*"))
    result = evit("rekey", "--key", "old.key", "--new-key", "new.key", *arguments.split())
    (line,) = result.err.splitlines()
    assert (result.status, sorted(here.rglob("*"))) == (1, before)
    assert cause in line


def test_each_key_has_its_own_passphrase(evit, old, monkeypatch):
    monkeypatch.setattr("evit_jax.cipher.keys.SCRYPT_COST", 1)
    for name, key, variable in (("a", OLD, "EVIT_PASSPHRASE"), ("b", NEW, "EVIT_NEW_PASSPHRASE")):
        save_key(key, name, variable.lower())
        monkeypatch.setenv(variable, variable.lower())
    assert evit("rekey", "old", "new", "--key", "a", "--new-key", "b").status == 0


def test_a_servers_folder_is_rekeyed_but_never_deleted(evit, here, archive, index):
    for name in list(archive.files)[:3]:
        index.put(image := opaque_id(archive.key, name), [archive.files[name]])
    index.delete([image], trash=True)
    command = "rekey", index.path, "new", "--key", archive.key_file, "--new-key", "new.key"
    assert "use evit push --delete" in evit(*command, "--delete", "--yes").err
    assert evit(*command).status == 0
    assert cipher_ids(here / "new") == sorted(opaque_id(NEW, name) for name in list(archive.files)[:2])


@pytest.fixture
def indexed(old, tiny_siglip):
    (old / "notes.jpg").write_bytes(encrypt_bytes(b"words", OLD, "notes.txt", scheme="sealed"))
    update_sealed_index("old", "old.index", OLD, tiny_siglip)


def held(place, key):
    with open_sealed(place, key) as index:
        rows = zip(index.ids, index.paths, index.dates, index.vectors(), index.sketches, strict=True)
        return {
            path: (date, index.thumbnail(image), *map(np.ndarray.tobytes, rest))
            for image, path, date, *rest in rows
        }


def test_the_index_follows_with_no_model(evit, run, here, indexed, monkeypatch):
    before = held("old.index", OLD)
    assert "old.index is this folder's sealed index: to carry it over" in run().err
    assert "or remove it first" in run("--delete", "--yes").err
    with monkeypatch.context() as patch:
        patch.setattr("evit_jax.models.pretrained.Pretrained.embed_pixels", None)
        assert "the sealed index old.index" in run("--index", "old.index").err
        manifest = (here / "new.index/manifest").read_bytes()
        assert run("--index", "old.index", "--delete", "--yes").status == 0
        assert evit("index", "new", "new.index", "--key", "new.key").status == 0
    assert (here / "new.index/manifest").read_bytes() == manifest
    assert not (here / "old").exists()
    assert not (here / "old.index").exists()
    assert held("new.index", NEW) == before
    versions = {image: version_of(read_header(data)) for image, data in cipher_files(here / "new").items()}
    assert ManifestHeader.read(manifest).files == files_digest(versions)
    found = evit(
        "search", "new.index", f"plain/{NAMES[1]}", "--key", "new.key", "-k", 1, "--json", "--save", "got"
    )
    assert json.loads(found.out)[0]["id"] == opaque_id(NEW, NAMES[1])
    assert files(here / "got") == {NAMES[1]: (here / "plain" / NAMES[1]).read_bytes()}


def test_a_stale_row_is_not_carried_and_a_late_file_gets_its_row(run, old, indexed, make_photo):
    make_photo(9).save(edit := io.BytesIO(), "JPEG")
    (old / opaque_id(OLD, NAMES[0])).write_bytes(
        encrypt_bytes(edit.getvalue(), OLD, NAMES[0], scheme="sealed")
    )
    sound = (late := old / opaque_id(OLD, NAMES[1])).read_bytes()
    late.write_bytes(sound[:-1])
    assert run("--index", "old.index", "--new-index", "second").status == 1
    assert list(held("second", NEW)) == [NAMES[2]]
    late.write_bytes(sound)
    assert (
        "lacked 1 of the files, so add those: evit index new second"
        in run("--index", "old.index", "--new-index", "second").err
    )
    assert sorted(held("second", NEW)) == list(NAMES[1:])


@pytest.mark.parametrize("survivors", [1, 3, 8])
def test_a_run_that_is_killed_while_deleting_can_go_on(run, here, indexed, monkeypatch, survivors):
    flags, before, unlink = ("--index", "old.index", "--delete", "--yes"), held("old.index", OLD), os.unlink
    run(*flags[:2])
    origins, allowed = files(here / "new/.evit-origins"), iter(range(survivors))

    def dying(path, **how):
        if str(path).startswith("old") and next(allowed, None) is None:
            raise KeyboardInterrupt
        unlink(path, **how)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", dying)
        assert run(*flags).status == 130
    assert run(*flags).status == 0
    assert (held("new.index", NEW), len(cipher_ids(here / "new"))) == (before, 4)
    assert files(here / "new/.evit-origins") == origins
    assert not list(here.glob("old*/**/*.jpg"))
    assert not list(here.glob("old.index/**/[0-9a-fm]*"))


@pytest.mark.parametrize("table", ["file,label\ncats/a.jpg,Tom\n", "file,label,note\ncats/a.jpg,,ask Ann\n"])
def test_the_owners_own_labels_outlast_encrypt_and_rekey(old, table):
    (mine := old / "labels.csv").write_text(table)
    with pytest.raises(EvitError, match="not written by evit encrypt"):
        encrypt_tree("plain", old, OLD, labels="folders")
    encrypt_tree("plain", old, OLD)
    # As after a pull with no key, only the sealed copy is left.
    mine.unlink()
    assert rekey(old, "new", OLD, NEW, delete=True).deleted
    assert mine.read_text() == table
