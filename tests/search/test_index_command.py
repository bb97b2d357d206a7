"""`evit index`, and `evit search` on a folder."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from evit_base.errors import EvitError
from evit_jax.cipher.codec import Record, encrypt_bytes, seal
from evit_jax.client.results import open_results
from evit_jax.client.search import search
from evit_jax.jpeg.folder import view_id
from evit_jax.jpeg.rendition import decode, render
from evit_jax.models.embedder import Embedder
from evit_jax.search.index import Index
from evit_jax.search.protocol import Tally
from evit_jax.search.update import update_index

PHOTO = "kind2/photo3.jpg"


def one_line(outcome, *words):
    assert outcome.status == 1
    assert len(outcome.err.splitlines()) == 1, outcome.err
    assert all(word in outcome.err for word in words), outcome.err


def ids_of(path):
    with Index.open(path) as index:
        return [entry.id for entry in index.entries()]


@pytest.fixture
def cipher(archive, tmp_path):
    return Path(shutil.copytree(archive.cipher, tmp_path / "cipher"))


def test_a_photo_and_its_cipher_file_find_the_same_images(evit, archive, built):
    by_photo = json.loads(evit("search", built, archive.photos / PHOTO, "-k", 4, "--json").out)
    by_cipher = search(built, archive.cipher / PHOTO, 4)
    assert by_photo[0] == {"id": PHOTO, "score": pytest.approx(1, abs=1e-5)}
    assert [hit["id"] for hit in by_photo] == [hit.id for hit in by_cipher]
    with Index.open(built) as index:
        vectors = {name: index.embed(data) for name, data in archive.files.items()}
    cosines = {name: float(vector @ vectors[PHOTO]) for name, vector in vectors.items()}
    best = sorted(cosines, key=cosines.get, reverse=True)[:4]
    assert by_cipher == [(name, pytest.approx(cosines[name], abs=1e-5)) for name in best]


def test_k_larger_than_the_index_gives_every_image_once(evit, archive, built):
    lines = [
        line.split("\t")
        for line in evit("search", built, archive.photos / PHOTO, "-k", 10**12).out.splitlines()
    ]
    assert sorted(name for _, name in lines) == list(archive.files)
    assert [float(score) for score, _ in lines] == sorted((float(score) for score, _ in lines), reverse=True)


@pytest.mark.thorough
def test_the_packaged_model_is_the_default(evit, archive, tmp_path):
    assert (
        evit(
            "encrypt",
            archive.photos / "kind2",
            tmp_path / "c",
            "--scheme",
            "shuffled",
            "--key",
            archive.key_file,
        ).status
        == 0
    )
    assert "6 added" in evit("index", tmp_path / "c", tmp_path / "i").err
    found = evit("search", tmp_path / "i", archive.photos / PHOTO, "--json", "--key", archive.key_file)
    assert json.loads(found.out)[0]["path"] == "photo3.jpg"


def test_an_update_embeds_only_what_is_new(archive, cipher, model, tmp_path, monkeypatch):
    assert update_index(cipher, tmp_path / "i", model) == Tally(added=24)
    (cipher / "kind0/photo0.jpg").rename(cipher / "renamed.jpg")
    (cipher / "kind1/photo0.jpg").write_bytes(archive.files[PHOTO])
    (cipher / "kind3/photo0.jpg").touch()
    embedded, call = [], Embedder.__call__
    monkeypatch.setattr(
        Embedder, "__call__", lambda self, f: embedded.append(len(f.lengths)) or call(self, f)
    )

    assert update_index(cipher, tmp_path / "i") == Tally(added=1, replaced=1, removed=1, unchanged=22)
    assert update_index(cipher, tmp_path / "i") == Tally(unchanged=24)
    assert embedded == [2]
    assert {hit.id for hit in search(tmp_path / "i", archive.cipher / PHOTO, 2)} == {
        PHOTO,
        "kind1/photo0.jpg",
    }


def test_other_sources_stay_unless_pruned(archive, cipher, index):
    index.put("uploaded.jpg", [archive.files[PHOTO]])
    update_index(cipher / "kind0/photo0.jpg", index.path)
    assert update_index(cipher, index.path) == Tally(added=24)
    assert update_index(cipher, index.path, prune=True) == Tally(removed=2, unchanged=24)
    assert [item.id for item in index.trashed()] == ["uploaded.jpg"]
    assert index.empty_trash() == 1
    assert not list(index.path.rglob("*.jpg"))


def test_a_moved_folder_is_found_again_and_a_copy_needs_none(archive, cipher, index, tmp_path):
    update_index(cipher, index.path)
    moved = cipher.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="run evit index"):
        index.fetch(PHOTO)
    assert update_index(moved, index.path) == Tally(unchanged=24)
    assert index.fetch(PHOTO) == archive.files[PHOTO]
    update_index(moved, index.path, copy=True)
    shutil.rmtree(moved)
    assert index.fetch(PHOTO) == archive.files[PHOTO]


def test_bad_files_are_named_and_views_never_enter(evit, archive, cipher, model, tmp_path):
    photo = (archive.photos / PHOTO).read_bytes()
    view = b"".join(
        seal(archive.key, render(decode(photo), 100), Record.of(photo, "v"), None, "shuffled", is_view=True)
    )
    (cipher / view_id(PHOTO, 0)).parent.mkdir(parents=True)
    (cipher / view_id(PHOTO, 0)).write_bytes(view)
    bad = {
        "plain.jpg": photo,
        "cut.jpg": archive.files[PHOTO][:-1],
        "scan.jpg": archive.files[PHOTO][:2000] + b"\xff\xd0" + archive.files[PHOTO][2002:],
        "stray-view.jpg": view,
        "other-quality.jpg": encrypt_bytes(photo, archive.key, quality=80, scheme="shuffled"),
        "two\nlines.jpg": archive.files[PHOTO],
    }
    for name, data in bad.items():
        (cipher / name).write_bytes(data)
    outcome = evit("index", cipher, tmp_path / "i", "--model", model)
    assert outcome.status == 1
    assert {line.split(": ")[0] for line in outcome.err.splitlines()[:-1]} == {ascii(n)[1:-1] for n in bad}
    assert ids_of(tmp_path / "i") == list(archive.files)


def test_a_query_photo_is_encrypted_at_the_quality_of_the_index(evit, archive, index):
    data = encrypt_bytes((archive.photos / PHOTO).read_bytes(), archive.key, scheme="paper", quality=80)
    index.put("a.jpg", [data])
    assert search(index.path, archive.photos / PHOTO) == [("a.jpg", pytest.approx(1, abs=1e-5))]
    one_line(evit("search", index.path, archive.cipher / PHOTO), "--quality 80")


def test_the_index_carries_its_model_and_refuses_another(evit, archive, fit_model, tmp_path):
    first, other = fit_model(8), fit_model(12)
    update_index(archive.cipher, tmp_path / "i", first)
    shutil.rmtree(first)
    moved = (tmp_path / "i").rename(tmp_path / "what? #1 100%")
    assert search(moved, archive.photos / PHOTO, 1)[0].id == PHOTO
    one_line(evit("index", archive.cipher, moved, "--model", other), f"evit index {moved} {moved} --model")
    shutil.copytree(other, moved / "model", dirs_exist_ok=True)
    one_line(evit("search", moved, archive.photos / PHOTO), "not the model")


def test_mistakes_get_one_line_and_leave_nothing(evit, archive, built, model, fit_model, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    (notes := tmp_path / "notes.txt").write_text("not a picture")
    new = tmp_path / "new"
    one_line(evit("index", empty, new, "--model", model), "no cipher files")
    one_line(evit("index", archive.photos, new, "--model", model), "plain JPEG", "24 files")
    one_line(evit("index", archive.cipher, new, "--model", fit_model(quality=70)), "--quality 70")
    one_line(evit("index", archive.cipher, new, "--model", model, "--dim", 5), "--dim 5")
    one_line(evit("index", archive.cipher, tmp_path, "--model", model), "other files")
    one_line(evit("index", archive.cipher, notes, "--model", model), "is a file")
    one_line(evit("index", archive.cipher, archive.cipher / "i", "--model", model), "inside")
    one_line(evit("index", archive.cipher, "http://127.0.0.1:1", "--model", model), "evit push")
    one_line(evit("index", built, archive.cipher), "the order is")
    one_line(evit("search", new, archive.photos / PHOTO), "no index")
    one_line(evit("search", built, notes), "notes.txt")
    one_line(evit("search", built, tmp_path / "absent.jpg"), "absent.jpg")
    one_line(evit("search", built, archive.photos / PHOTO, "-k", 0), "-k")
    assert set(tmp_path.rglob("*")) == {empty, notes}


def test_a_damaged_or_newer_database_is_refused_by_name(evit, archive, built, tmp_path):
    copy = shutil.copytree(built, tmp_path / "i")
    with closing(sqlite3.connect(copy / "index.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 5")
    one_line(evit("search", copy, archive.photos / PHOTO), "format 5", "upgrade")
    for content in (b"garbage" * 1000, b""):
        (copy / "index.sqlite").write_bytes(content)
        one_line(evit("search", copy, archive.photos / PHOTO), "index.sqlite", "damaged")


@pytest.mark.parametrize("version", [0, 2])
def test_another_programs_database_is_left_alone(evit, tmp_path, version):
    with closing(sqlite3.connect(theirs := tmp_path / "index.sqlite")) as connection:
        connection.executescript(f"CREATE TABLE books (title); PRAGMA user_version = {version}")
    before = theirs.read_bytes()
    one_line(evit("trash", tmp_path, "--empty", "--yes"), "index.sqlite")
    assert (list(tmp_path.iterdir()), theirs.read_bytes()) == ([theirs], before)


def test_a_results_page_replaces_no_other_page(archive, tmp_path):
    (mine := tmp_path / "page.html").write_text("<title>Mine</title>")
    with pytest.raises(EvitError, match="not a page that evit wrote"):
        open_results(None, [], archive.key, html=mine)


def test_the_golden_index_still_opens(tmp_path):
    with Index.open(
        shutil.copytree(Path(__file__).parents[1] / "golden/search/index-1", tmp_path / "i")
    ) as index:
        assert [entry.id for entry in index.entries()] == ["a.jpg", "trip/é.jpg"]
        hits = index.search(index.fetch("trip/é.jpg"))
    assert [hit.id for hit in hits] == ["trip/é.jpg", "a.jpg"]
    assert hits[0].score == pytest.approx(1, abs=1e-4)
