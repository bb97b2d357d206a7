"""`evit index` never loses a file that the index holds, and mends those that rot."""

import errno
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.search import index as index_module
from evit_jax.search.index import Index
from evit_jax.search.protocol import Tally
from evit_jax.search.update import update_index


@pytest.fixture(autouse=True)
def _compile_once(monkeypatch, _compiled):
    monkeypatch.setattr(index_module, "Embedder", lambda *_: _compiled)


@pytest.fixture(scope="module")
def files(archive):
    """Four photos, the first also as a rendition and sealed."""
    photo = (archive.photos / "kind0/photo0.jpg").read_bytes()
    return {name: archive.files[f"kind{kind}/photo0.jpg"] for kind, name in enumerate("abcd")} | {
        "rendition": encrypt_bytes(photo, archive.key, search_only=True),
        "sealed": encrypt_bytes(photo, archive.key, scheme="sealed"),
    }


@pytest.fixture
def card(tmp_path, files):
    """Writes `files` into a cipher folder, under the ids that the keywords give."""

    def write(folder, **content):
        (tmp_path / folder).mkdir(exist_ok=True, parents=True)
        for name, which in content.items():
            (tmp_path / folder / f"{name}.jpg").write_bytes(files[which])
        return tmp_path / folder

    return write


@pytest.fixture
def holds(index, files):
    """Which of `files` the index hands out for each id, and which are in its trash."""
    names = {data: name for name, data in files.items()}

    def look():
        trash = []
        for item in index.trashed():
            with index.open_trashed(item.name) as file:
                trash.append(names.get(file.read(), "other"))
        return {entry.id[:-4]: names[index.fetch(entry.id)] for entry in index.entries()}, sorted(trash)

    return look


@pytest.mark.parametrize("flags", [["--copy"], []])
@pytest.mark.parametrize(("folder", "rival"), [("one", "rendition"), ("two", "rendition"), ("two", "c")])
def test_an_original_gives_way_only_to_overwrite(evit, index, card, holds, flags, folder, rival):
    update_index(card("one", x="a", y="b"), index.path, copy=True)
    command = "index", card(folder, x=rival, z="d"), index.path, *flags
    for _ in range(2):
        outcome = evit(*command)
        assert (outcome.status, outcome.err[:7], "--overwrite" in outcome.err) == (1, "x.jpg: ", True)
        assert holds() == ({"x": "a", "y": "b", "z": "d"}, [])
    assert evit(*command, "--overwrite").status == 0
    assert holds() == ({"x": rival, "y": "b", "z": "d"}, ["a"])


def test_every_conflict_is_named_even_if_nothing_else_is_left(evit, index, card):
    update_index(card("one", x="a", y="b"), index.path, copy=True)
    lines = evit("index", card("two", x="c", y="d"), index.path, "--copy").err.splitlines()
    assert [line.split(": ")[0] for line in lines[:2]] == ["x.jpg", "y.jpg"]


def test_an_edit_replaces_wherever_its_folder_moves_and_a_stale_copy_does_not(
    index, card, holds, tmp_path, caplog
):
    caplog.set_level("INFO")
    update_index(card("one", x="a", y="b"), index.path, copy=True)
    stale = shutil.copytree(tmp_path / "one", tmp_path / "stale")
    (tmp_path / "one").rename(tmp_path / "moved")
    assert update_index(card("moved", x="c"), index.path, copy=True) == Tally(replaced=1, unchanged=1)
    assert "evit trash" in caplog.text
    stale.rename(tmp_path / "one")
    assert update_index(tmp_path / "one", index.path, copy=True) == Tally(unchanged=1, newer=1)
    assert holds() == ({"x": "c", "y": "b"}, ["a"])


def test_a_second_card_at_the_same_path_is_no_edit(index, card, holds):
    update_index(folder := card("one", x="a", y="b"), index.path, copy=True)
    shutil.rmtree(folder)
    card("one", x="c", z="d")
    assert [update_index(folder, index.path, copy=True).failed for _ in range(2)] == [1, 1]
    assert holds() == ({"x": "a", "y": "b", "z": "d"}, [])


@pytest.mark.parametrize(("copy", "failed"), [(True, 1), (False, 0)])
def test_only_an_index_that_copies_records_its_deletions(index, card, holds, copy, failed):
    update_index(stale := card("stale", x="a", y="b"), index.path, copy=copy)
    assert update_index(card("one", y="b"), index.path, copy=copy, prune=True).removed == 1
    index.empty_trash()
    assert (update_index(stale, index.path, copy=copy).failed, "x" in holds()[0]) == (failed, not copy)


def test_without_copy_the_index_follows_the_last_folder(index, card, holds, caplog):
    update_index(card("one", x="a"), index.path)
    assert update_index(two := card("two", x="b"), index.path, copy=True).failed == 1
    caplog.clear()
    caplog.set_level("INFO")
    assert update_index(two, index.path) == Tally(replaced=1)
    assert (holds(), "x.jpg" in caplog.text) == (({"x": "b"}, []), True)


def test_without_copy_a_stored_file_stays_stored(index, card, files, holds):
    update_index(card("one", x="a", y="b"), index.path, copy=True)
    index.put("uploaded.jpg", [files["c"]])
    index.put("w.jpg", [files["d"]])
    report = update_index(folder := card("one", w="sealed", x="sealed", y="d"), index.path, prune=True)
    assert report == Tally(replaced=2, removed=1, failed=1)
    shutil.rmtree(folder)
    assert holds() == ({"w": "d", "x": "sealed", "y": "d"}, ["a", "b", "c"])


def test_sealed_files_are_copied_too(index, card, holds):
    assert update_index(card("vault", v="sealed"), index.path, copy=True) == Tally(added=1)
    update_index(card("one", x="a"), index.path, copy=True)
    assert update_index(card("one", x="sealed"), index.path, copy=True) == Tally(replaced=1)
    assert (holds(), len(index)) == (({"v": "sealed", "x": "sealed"}, ["a"]), 0)


def test_a_copy_is_mended_only_from_a_source_that_matches_its_digest(index, card, files, holds, rot):
    folder = card("one", w="sealed", x="a", y="b", z="c")
    update_index(folder, index.path, copy=True)
    w, x, y, _ = map(index.file_of, index.entries())
    w.unlink()
    for path in (x, y, folder / "y.jpg", folder / "z.jpg"):
        rot(path)
    assert update_index(folder, index.path, copy=True) == Tally(failed=2, repaired=2)
    assert update_index(card("one", y="b", z="c"), index.path, copy=True) == Tally(unchanged=3, repaired=1)
    assert holds() == ({"w": "sealed", "x": "a", "y": "b", "z": "c"}, [])


def test_a_file_that_was_damaged_before_it_arrived_can_be_overwritten(index, card, holds, rot):
    rot(card("one", x="a") / "x.jpg")
    update_index(card("one"), index.path, copy=True)
    assert update_index(card("one", x="a"), index.path, copy=True) == Tally(failed=1)
    assert update_index(card("one"), index.path, copy=True, overwrite=True) == Tally(repaired=1)
    assert holds() == ({"x": "a"}, ["other"])


def test_a_copy_with_no_digest_is_compared_with_its_source(index, card, holds, rot):
    update_index(folder := card("one", x="a", y="b", z="c"), index.path, copy=True)
    with closing(sqlite3.connect(index.path / "index.sqlite")) as connection, connection:
        connection.execute("UPDATE images SET sha256 = NULL")
    _, y, z = map(index.file_of, index.entries())
    rot(y)
    z.write_bytes(z.read_bytes()[:-1])
    assert update_index(folder, index.path, copy=True) == Tally(unchanged=1, failed=1, repaired=1)
    assert [bool(entry.sha256) for entry in index.entries()] == [True, False, True]
    update_index(folder, index.path, copy=True, overwrite=True)
    assert holds() == ({"x": "a", "y": "b", "z": "c"}, ["other", "other"])


@pytest.mark.parametrize(("closed", "status", "left"), [("trip", 1, 3), ("lost+found", 0, 1)])
def test_an_unreadable_folder_is_named_and_hides_no_deletion(
    evit, index, card, monkeypatch, closed, status, left
):
    card(f"one/{closed}", z="c")
    update_index(folder := card("one", x="a", y="b"), index.path)
    (folder / "y.jpg").unlink()
    scandir = os.scandir

    def guarded(path):
        if str(path).rstrip("/").endswith(closed):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", guarded)
        outcome = evit("index", folder, index.path, "--prune")
    assert (outcome.status, closed in outcome.err, len(index)) == (status, True, left)


@pytest.mark.parametrize("part", ["", "images"])
def test_a_servers_folder_is_a_source_with_true_ids(evit, index, files, model, tmp_path, rot, part):
    for name in ("a", "b", "sealed"):
        index.put(f"trip/{name}", [files[name]])
    rot(index.file_of(index.entry("trip/b")))
    outcome = evit("index", index.path / part, tmp_path / "new", "--model", model)
    assert (outcome.status, outcome.err.startswith("trip/b: damaged")) == (1, True)
    with Index(tmp_path / "new") as new:
        assert {e.id: new.fetch(e.id) for e in new.entries()} == {
            f"trip/{n}": files[n] for n in ("a", "sealed")
        }
        assert new.store_id != index.store_id
