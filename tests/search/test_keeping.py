"""The server as a place to keep files: digests, compare-and-swap and the trash."""

import hashlib
import tracemalloc
from datetime import UTC, datetime

import pytest

from evit_base.errors import EvitError
from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.jpeg.header import read_header
from evit_jax.search import store as store_module
from evit_jax.search.protocol import version_of

A, B, C = (f"kind{kind}/photo0.jpg" for kind in range(3))


def sha(data):
    return hashlib.sha256(data).hexdigest()


def version(data):
    return version_of(read_header(data))


def test_each_file_is_listed_with_what_arrived(http, archive, monkeypatch):
    monkeypatch.setattr(store_module, "PAGE", 2)
    photo = (archive.photos / A).read_bytes()
    files = {
        "a": archive.files[A],
        "b": encrypt_bytes(bytes(700_000), archive.key, scheme="sealed"),
        "c": encrypt_bytes(photo, archive.key, search_only=True),
    }
    for name, data in files.items():
        assert http.put(f"/images/{name}", params={"sha256": sha(data)}, content=data).status_code == 201
    expected = [
        {"id": name, "version": version(data), "size": len(data), "sha256": sha(data), "found": None}
        | {"search_only": name == "c", "key": archive.key.fingerprint.hex(), "stored": True}
        | {"sealed": name == "b"}
        for name, data in files.items()
    ]
    assert http.get("/files").json() == expected
    assert http.get("/files?after=a&limit=1").json() == expected[1:2]
    assert http.post("/check", json={"c": "", "absent": ""}).json() == expected[2:]

    refused = http.put("/images/a", params={"sha256": sha(files["a"])}, content=archive.files[B])
    assert (refused.status_code, "SHA-256" in refused.text) == (400, True)
    assert http.get("/images/a").content == files["a"]


def test_damage_is_found_and_never_handed_out(http, index, archive, rot):
    data = archive.files[A]
    for name in ("sound", "rotten", "cut", "lost"):
        http.put(f"/images/{name}", content=data)
    paths = {entry.id: index.file_of(entry) for entry in index.entries()}
    rot(paths["rotten"])
    paths["cut"].write_bytes(data[:-1])
    paths["lost"].unlink()

    def found(read):
        states = http.post("/check", params={"read": read}, json=dict.fromkeys(paths, "")).json()
        assert {state["sha256"] for state in states} == {sha(data)}
        return {state["id"]: state["found"] for state in states}

    assert found(False) == {"sound": None, "rotten": None, "cut": "", "lost": ""}
    assert found(True) == {
        "sound": sha(data),
        "rotten": sha(paths["rotten"].read_bytes()),
        "cut": "",
        "lost": "",
    }
    for name, status in {"rotten": 410, "cut": 410, "lost": 404}.items():
        answer = http.get(f"/images/{name}")
        assert (answer.status_code, "evit push" in answer.text) == (status, True)
        with pytest.raises(EvitError, match="evit push"):
            index.fetch(name)
        http.put(f"/images/{name}", params={"replaces": version(data), "trash": True}, content=data)
        assert http.get(f"/images/{name}").content == data
    assert http.get("/trash").json() == []


def test_a_large_file_is_checked_without_being_held(index, archive):
    index.put("a", [encrypt_bytes(bytes(8 << 20), archive.key, scheme="sealed")])
    tracemalloc.start()
    index.open_file("a").close()
    index.check_files({"a": ""}, read=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20


def test_only_the_expected_version_gives_way(owner, index, archive):
    a, b, c = (archive.files[name] for name in (A, B, C))

    def put(data, replaces):
        return owner.put("/images/x", params={"replaces": replaces}, content=data).status_code

    assert [put(a, version(b)), put(a, ""), put(a, ""), put(b, ""), put(b, version(c))] == [
        409,
        201,
        200,
        409,
        409,
    ]
    assert owner.get("/images/x").content == a
    assert [put(b, version(a)), put(b, version(a)), put(c, version(a))] == [200, 200, 409]
    assert owner.post("/search", content=b).json()[0]["score"] == pytest.approx(1, abs=1e-5)
    assert len(list(index.path.rglob("*.jpg"))) == 1
    statuses = [owner.delete("/images/x", params={"version": version(d)}).status_code for d in (a, b, b)]
    assert statuses == [409, 204, 404]


def test_the_trash_keeps_what_gives_way_until_it_is_emptied(owner, index, archive):
    a, b = archive.files[A], archive.files[B]
    store = owner.get("/info").json()["store"]
    for data in (a, b, b):
        owner.put("/images/x?trash=true", content=data)
    owner.delete("/images/x?trash=true")
    owner.put("/images/kept", content=archive.files[C])

    items = owner.get("/trash").json()
    held = {item["sha256"]: owner.get(f"/trash/{item['name']}").content for item in items}
    assert (len(items), held) == (2, {sha(a): a, sha(b): b})
    for item in items:
        data = held[item["sha256"]]
        assert (item["id"], item["version"], item["size"]) == ("x", version(data), len(data))
        assert abs((datetime.now(UTC) - datetime.fromisoformat(item["time"])).total_seconds()) < 600
    assert owner.get("/trash", params={"after": items[0]["name"]}).json() == items[1:]
    assert owner.get(f"/trash/{index.entry('kept').stored}").status_code == 404
    assert [hit["id"] for hit in owner.post("/search", content=a).json()] == ["kept"]

    assert [owner.get("/info").json()[name] for name in ("trash", "store")] == [2, store]
    assert owner.delete("/trash").json() == {"files": 2}
    assert [path.read_bytes() for path in index.path.rglob("*.jpg")] == [archive.files[C]]


def test_a_deletion_is_listed_on_request_and_outlasts_the_trash(owner, archive):
    a = archive.files[A]
    for name in "xy":
        owner.put(f"/images/{name}", content=a)
    owner.delete("/images/x?trash=true")
    owner.delete("/trash")
    assert [state["id"] for state in owner.get("/files").json()] == ["y"]
    deletion, _ = owner.get("/files?deleted=true").json()
    assert (deletion["id"], deletion["version"].startswith("deleted-")) == ("x", True)
    assert owner.post("/check?deleted=true", json={"x": ""}).json() == [deletion]
    assert owner.put("/images/x", params={"replaces": deletion["version"]}, content=a).status_code == 201
    owner.delete("/images/x")
    assert owner.put("/images/x", params={"replaces": deletion["version"]}, content=a).status_code == 409


def test_keyless_files_are_listed_by_their_key(http, archive):
    http.put("/images/sealed", content=encrypt_bytes(b"notes", archive.key))
    http.put("/images/.evit-labels", content=encrypt_bytes(b"labels", archive.key))
    http.put("/images/x", content=archive.files[A])
    for key, ids in ((archive.key.fingerprint.hex(), ["x"]), ("00" * 8, [])):
        assert [state["id"] for state in http.get(f"/files?keyless=true&key={key}").json()] == ids
    assert http.get("/info").json()["sealed_files"] == 1


def test_with_no_token_no_request_erases(evit, url, http, index, archive):
    for name in (A, B):
        http.put("/images/x?trash=false", content=archive.files[name])
    http.delete("/images/x?trash=false")
    refused = evit("trash", url, "--empty", "--yes")
    assert (refused.status, f"evit trash {index.path.resolve()} --empty" in refused.err) == (1, True)
    assert sorted(item.sha256 for item in index.trashed()) == sorted(sha(archive.files[n]) for n in (A, B))
    assert (evit("trash", index.path, "--empty", "--yes").status, index.trash_files) == (0, 0)
