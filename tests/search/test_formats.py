"""What earlier releases stored opens and syncs, and a database migrates whole or not at all."""

import hashlib
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

from evit_base.errors import EvitError
from evit_jax.search.index import Index
from evit_jax.search.protocol import Trashed
from evit_jax.search.server import create_app
from evit_jax.search.store import stored_path
from evit_jax.search.sync import RECORDS, Successor, SyncLog, successors

GOLDEN = Path(__file__).parents[1] / "golden"
IDS = {1: ["a.jpg", "trip/é.jpg"], 2: ["a.jpg", "sealed.jpg", "trip/é.jpg"]}


def golden(number, folder):
    """The later formats' databases go with the first one's model and files, and a sealed file."""
    path = shutil.copytree(GOLDEN / "search/index-1", folder / "index")
    if number > 1:
        shutil.copy(GOLDEN / f"search/index-{number}.sqlite", path / "index.sqlite")
        with Index(path) as index:
            place = stored_path(path, index.entry("sealed.jpg").stored)
        place.parent.mkdir(exist_ok=True)
        shutil.copy(GOLDEN / "cipher/sealed.jpg", place)
    return path


def rows(path, query):
    with closing(sqlite3.connect(path / "index.sqlite")) as connection:
        return connection.execute(query).fetchall()


@pytest.mark.parametrize("number", IDS)
def test_an_old_index_is_read_as_it_is_and_migrates_with_its_first_change(tmp_path, number):
    path, released = (
        golden(number, tmp_path),
        "SELECT serial, id, version, folder, stored, vector FROM images",
    )
    before = rows(path, released)
    with Index(path) as index, Index(path) as other:
        files = {image: other.fetch(image) for image in IDS[number]}
        states = list(other.files())
        assert [(s.id, s.size, s.sha256, s.found) for s in states] == [
            (image, len(data), None, None) for image, data in files.items()
        ]
        assert (len(other), other.sealed_files, other.trash_files, other.store_id) == (2, number - 1, 0, None)
        assert rows(path, "PRAGMA user_version") == [(number,)]

        digest = hashlib.sha256(files["a.jpg"]).hexdigest()
        checked = index.check_files({"a.jpg": digest, "trip/é.jpg": digest}, read=True)
        assert [state.sha256 for state in checked] == [digest, None]
        assert (rows(path, "PRAGMA user_version"), rows(path, released)) == ([(4,)], before)
        assert list(other.files()) == [states[0]._replace(sha256=digest), *states[1:]]
        assert (len(other), other.sealed_files, len(other.store_id)) == (2, number - 1, 32)

        index.delete(["trip/é.jpg"], trash=True)
        (item,) = other.trashed()
        assert (item.size, item.key) == (states[-1].size, states[-1].key)


def test_a_migration_that_fails_is_undone(tmp_path):
    with Index(path := golden(1, tmp_path)) as index:
        data = index.fetch("a.jpg")
        index._writer._execute("PRAGMA max_page_count = 1")
        with pytest.raises(OSError, match="No space"):
            index.delete(["a.jpg"])
        assert (rows(path, "PRAGMA user_version"), len(index), index.fetch("a.jpg")) == ([(1,)], 2, data)


def test_the_golden_index_of_format_3_opens(tmp_path):
    with Index(golden(3, tmp_path)) as index:
        assert (len(index), index.sealed_files, index.store_id) == (1, 1, "8b1138a4daf3de0692fb64a82fc101c7")
        for state in index.files():
            assert state.sha256 == hashlib.sha256(index.fetch(state.id)).hexdigest()
        assert [entry.id for entry in index.entries()] == ["a.jpg", "sealed.jpg"]
        (item,) = index.trashed()
        with index.open_trashed(item.name) as file:
            data = file.read()
    digest = hashlib.sha256(data).hexdigest()
    assert item == Trashed(
        item.name,
        "trip/é.jpg",
        data[41:57].hex(),
        len(data),
        digest,
        data[33:41].hex(),
        "2026-12-27T12:34:57+00:00",
    )


@pytest.fixture
def released(tmp_path, monkeypatch, host, new_machine):
    """Unpacks a key, Pictures, their cipher folder and a server's, as a release left them."""

    def unpack(number):
        shutil.unpack_archive(GOLDEN / f"search/archive-{number}.zip", tmp_path)
        monkeypatch.chdir(tmp_path)
        opened.append(index := Index.open("served"))
        return index, host(create_app(index))

    opened = []
    yield unpack
    opened[0].close()


def edit(evit, name):
    Image.new("RGB", (24, 16), "red").save(f"Pictures/{name}")
    assert evit("encrypt", "Pictures", "vault", "--key", "key", "--keep-names", "--overwrite").status == 0


def restored(evit, url):
    assert [evit("pull", url, "pulled").status, evit("decrypt", "pulled", "back", "--key", "key").status] == [
        0,
        0,
    ]
    return contents("back")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.jpg")}


def test_an_archive_of_the_first_release_syncs(evit, released):
    _, url = released(1)
    assert evit("push", "vault", url) == (0, "", "0 uploaded, 4 already there\n")
    edit(evit, "edited.jpg")
    assert evit("push", "vault", url).status == 0
    assert restored(evit, url) == contents("Pictures")


def test_an_archive_of_the_second_release_syncs(evit, released):
    """After `laptop` was copied, an edit and a deletion were pushed. Another photo was pruned since."""
    index, url = released(3)
    stale = evit("push", "laptop", url)
    assert (stale.status, stale.err.startswith("deleted.jpg: it has been deleted")) == (1, True)
    assert ("0 uploaded" in stale.err, "1 of them newer" in stale.err) == (True, True)

    shutil.copy("laptop/edited.jpg", "vault")
    assert "edited.jpg: ours has gone back" in evit("push", "vault", url).err
    edit(evit, "edited.jpg")
    assert evit("push", "vault", url, "--delete", "--yes").status == 0
    assert evit("pull", url, "laptop", "--delete", "--yes").status == 0
    assert contents("laptop") == contents("vault") | contents("card")
    assert restored(evit, url).items() > contents("Pictures").items()

    shutil.copy("vault/kept.jpg", "card/copied.jpg")
    assert "1 replaced" in evit("index", "card", "served", "--copy").err
    for place in ("vault", url):
        assert evit("trash", place, "--save", "saved").status == 0
    assert len(list(Path("saved").glob("*/deleted.jpg"))) == 2
    assert index.empty_trash() == 5


def test_records_of_both_formats_open_and_a_cut_line_spoils_no_other(tmp_path):
    shutil.copytree(GOLDEN / "search/pushed-1", tmp_path / RECORDS)
    assert successors(tmp_path) == {"a.jpg": Successor("0a" * 16, "b.jpg", "0b" * 16, "0c" * 32)}
    SyncLog(tmp_path, "store").note("a.jpg", "0d" * 16)
    SyncLog(tmp_path, "store").note("é.jpg", "0e" * 16, sending=True)
    (log,) = (tmp_path / RECORDS).glob("*.log")
    assert log.read_bytes() == (GOLDEN / "search/pushed-2.txt").read_bytes()
    log.write_bytes(log.read_bytes() + b'\n["a.jpg", "0')
    SyncLog(tmp_path, "store").note("b.jpg", "0f" * 16)
    record = SyncLog(tmp_path, "store")
    assert record.agreed == {"a.jpg": ["0a" * 16, "0d" * 16], "b.jpg": ["0f" * 16]}
    assert record.sending == {"é.jpg": {"0e" * 16}}
    log.write_bytes(log.read_bytes().replace(b'"version": 2', b'"version": 3'))
    with pytest.raises(EvitError, match="upgrade"):
        SyncLog(tmp_path, "store")
    (tmp_path / RECORDS / "rekeyed.json").write_text("{")
    with pytest.raises(EvitError, match="damaged"):
        successors(tmp_path)
