"""Every released format of the database opens, and migrates whole or not at all."""

import hashlib
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from evit_jax.search.collection import Collection
from evit_jax.search.protocol import Trashed
from evit_jax.search.store import stored_path

GOLDEN = Path(__file__).parents[1] / "golden"
IDS = {1: ["a.jpg", "trip/é.jpg"], 2: ["a.jpg", "sealed.jpg", "trip/é.jpg"]}


def golden(number, folder):
    """The later formats' databases go with the first one's model and files, and a sealed file."""
    path = shutil.copytree(GOLDEN / "search/index-1", folder / "index")
    if number > 1:
        shutil.copy(GOLDEN / f"search/index-{number}.sqlite", path / "index.sqlite")
        with Collection(path) as index:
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
    with Collection(path) as index, Collection(path) as other:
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
        assert (rows(path, "PRAGMA user_version"), rows(path, released)) == ([(3,)], before)
        assert list(other.files()) == [states[0]._replace(sha256=digest), *states[1:]]
        assert (len(other), other.sealed_files, len(other.store_id)) == (2, number - 1, 32)

        index.delete(["trip/é.jpg"], trash=True)
        (item,) = other.trashed()
        assert (item.size, item.key) == (states[-1].size, states[-1].key)


def test_a_migration_that_fails_is_undone(tmp_path):
    with Collection(path := golden(1, tmp_path)) as index:
        data = index.fetch("a.jpg")
        index._writer._execute("PRAGMA max_page_count = 1")
        with pytest.raises(OSError, match="No space"):
            index.delete(["a.jpg"])
        assert (rows(path, "PRAGMA user_version"), len(index), index.fetch("a.jpg")) == ([(1,)], 2, data)


def test_the_golden_index_of_format_3_opens(tmp_path):
    with Collection(golden(3, tmp_path)) as index:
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
