"""A sealed index on a server, which may lose it, roll it back or lie."""

import json
import shutil
from pathlib import Path

import httpx
import pytest
from fastapi.responses import JSONResponse, Response

from evit_base.errors import EvitError
from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import OwnerKey, SharedKeys, save_key
from evit_jax.client.search import open_index, search
from evit_jax.jpeg.header import read_header
from evit_jax.search.protocol import digest_of
from evit_jax.search.server import create_app
from evit_jax.search.store import PartStore


@pytest.fixture
def server(index, host):
    """A server's URL, the requests that it gets, and lies that it tells in place of its own answers."""
    app, requests, lies = create_app(index), [], {}

    @app.middleware("http")
    async def meddle(request, honest):
        requests.append(f"{request.method} {request.url.path}")
        return lies.get(request.url.path) or await honest(request)

    return host(app), requests, lies


@pytest.fixture
def push(evit, vault, server):
    return lambda *options, index=vault.index: evit(
        "push", vault.cipher, server[0], "--index", index, *options
    )


@pytest.fixture
def find(evit, vault, server):
    return lambda *options: evit("search", server[0], "--key", vault.key_file, "--json", *options)


def test_any_machine_with_the_key_searches_and_fetches_only_what_it_lacks(
    evit, vault, server, push, find, new_machine, make_photo, index, tmp_path
):
    _, requests, _ = server
    assert push().status == 0
    assert "new parts: 0" in push().err
    local = evit(*vault.search, "--text", "a dog").out
    new_machine()
    assert find("--text", "a dog").out == local
    requests.clear()
    assert find("--text", "a dog").out == local
    assert requests == ["GET /info"]

    vault.put("new.jpg", make_photo(8))
    evit(*vault.update)
    assert "1 uploaded" in push().err
    assert {path.name for path in (index.path / "sealed/parts").iterdir()} == {
        path.name for path in (vault.index / "parts").iterdir()
    }
    shutil.rmtree(vault.cipher)
    for number, place in enumerate((server[0], index.path)):
        found = tmp_path / f"found{number}"
        outcome = evit(
            "search", place, vault.photos / "new.jpg", "--key", vault.key_file, "-k", 1, "--save", found
        )
        assert outcome.status == 0
        assert (found / "new.jpg").read_bytes() == (vault.photos / "new.jpg").read_bytes()
    assert "POST /search" not in requests


def test_a_rollback_is_noticed_and_push_mends_it(
    evit, vault, push, find, make_photo, index, new_machine, tmp_path
):
    push()
    served = index.path / "sealed"
    old = shutil.copytree(served, tmp_path / "old")
    vault.put("new.jpg", make_photo(8))
    evit(*vault.update)
    push()
    assert "which is older than" in push(index=old).err
    shutil.copytree(old, served, dirs_exist_ok=True)
    assert "may have been rolled back" in find("--text", "a").err
    assert "had lost or rolled back" in push().err
    assert len(json.loads(find("--text", "a").out)) == 7


@pytest.mark.parametrize("updates", [1, 2])
def test_two_lines_of_updates_do_not_overwrite_each_other(
    evit, vault, push, find, make_photo, tmp_path, updates
):
    fork = shutil.copytree(vault.index, tmp_path / "fork")
    for number in range(updates):
        vault.put(f"{number}.jpg", make_photo(8, number))
        evit("index", vault.cipher, fork, "--key", vault.key_file)
    evit(*vault.update)
    push()
    assert "has had other updates" in push(index=fork).err
    assert push("--new-index", index=fork).status == 0
    assert find("--text", "a").status == 0


def test_a_new_index_needs_the_users_word(evit, vault, push, find, tiny_siglip, index, tmp_path):
    push()
    evit("index", vault.cipher, tmp_path / "second", "--key", vault.key_file, "--model", tiny_siglip)
    assert "is another index" in push(index=tmp_path / "second").err
    shutil.copytree(tmp_path / "second", index.path / "sealed", dirs_exist_ok=True)
    assert "is another index" in find("--text", "a").err
    assert find("--text", "a", "--new-index").status == 0
    assert find("--text", "a").status == 0


def test_a_changed_part_is_noticed_whether_the_server_admits_it_or_not(push, find, server, index):
    push()
    parts = list((index.path / "sealed/parts").iterdir())
    for part, other in zip(parts, parts[::-1], strict=True):
        server[2][f"/sealed/parts/{part.name}"] = Response(other.read_bytes())
    assert "has lost or changed a part" in find("--text", "a").err
    server[2].clear()
    for part in parts:
        part.write_bytes(b"rot")
    assert "has lost or changed a part" in find("--text", "a").err
    assert "new parts: 2" in push().err
    assert find("--text", "a").status == 0


KEYLESS = {"api": 1, "images": 9, "quality": 100, "max_body": 1 << 20}


@pytest.mark.parametrize("lie", [KEYLESS, KEYLESS | {"sealed_index": None}, []])
def test_a_lying_server_gets_no_keyless_query(evit, vault, full_index, server, push, find, new_machine, lie):
    (url, requests, lies), query = server, vault.photos / "2021/b.jpg"
    push()
    assert json.loads(find(query).out)[0]["path"] == "2021/b.jpg"
    lies["/info"] = JSONResponse(lie)
    assert find(query).status == 1
    cause = "has held a sealed index" if lie else "names no version"
    assert cause in evit("search", url, query).err
    with pytest.raises(EvitError, match=cause):
        search(f"{url}/", query)
    new_machine()
    for options in ([query, "--sealed"], [query, "--since", "2000"], ["--text", "a"]):
        assert find(*options).status == 1
    assert "POST /search" not in requests


def test_failing_the_upload_gets_a_server_no_keyless_query(vault, full_index, server, push, find):
    server[2]["/sealed/missing"] = Response(status_code=400)
    assert push().status == 1
    assert find(vault.photos / "2021/b.jpg").status == 1
    assert "POST /search" not in server[1]


def test_an_index_goes_only_with_files_of_its_key(evit, vault, archive, server):
    assert "no cipher file here" in evit("push", archive.cipher, server[0], "--index", vault.index).err
    assert not any(request.startswith("PUT") for request in server[1])


def test_keyless_search_beside_a_sealed_index_is_there_for_the_asking(
    evit, archive, full_index, push, server
):
    push()
    query = archive.photos / "kind0/photo0.jpg"
    found = evit("search", server[0], query, "--key", archive.key_file, "--keyless", "--json")
    assert json.loads(found.out)[0]["path"] == "kind0/photo0.jpg"


def test_a_server_with_nothing_keyless_gets_no_query(evit, vault, server, find, new_machine):
    query = vault.photos / "2021/b.jpg"
    assert find(query).out == "[]\n"
    evit("push", vault.cipher, server[0])
    server[2]["/info"] = JSONResponse(KEYLESS)
    assert "or sealed files" in find(query).err
    server[2].clear()
    new_machine()
    assert "holds only sealed files" in find(query).err
    assert "POST /search" not in server[1]


@pytest.fixture
def ask(evit, server, vault):
    """Searches by photo, and says whether a keyless query went out. A refusal must name its cure."""

    def run(*options, url=server[0]):
        server[1].clear()
        outcome = evit("search", url, vault.photos / "2021/b.jpg", *options)
        sent = "POST /search" in server[1]
        assert sent or (outcome.status, "--keyless" in outcome.err) == (1, True), outcome.err
        return sent

    return run


def test_a_server_with_sealed_files_gets_a_query_only_from_the_owner_of_keyless_ones(
    vault, archive, full_index, ask, tmp_path
):
    header = read_header(next(iter(archive.files.values())))
    save_key(SharedKeys({header.nonce: archive.key.image_key(header)}), tmp_path / "share")
    askers = [], ["--key", tmp_path / "share"], ["--key", vault.key_file], ["--key", archive.key_file]
    assert [ask(*options) for options in askers] == [True, True, False, True]
    for number in range(5):
        full_index.put(f"{number}.jpg", [vault.file("2021/a.jpg").read_bytes()])
    assert [ask(*options) for options in askers] == [False, False, False, True]
    assert all(ask(*options, "--keyless") for options in askers)


def test_only_a_keyless_file_that_verifies_is_proof(vault, archive, full_index, server, ask):
    ours = encrypt_bytes((vault.photos / "2021/a.jpg").read_bytes(), vault.key, scheme="shuffled")
    theirs, lies = archive.files["kind0/photo0.jpg"], server[2]
    relabelled = theirs.replace(archive.key.fingerprint, vault.key.fingerprint)
    lies["/files"] = JSONResponse([7, {"id": "absent.jpg"}, {"id": "x.jpg"}])
    for shown in (vault.file("2021/a.jpg").read_bytes(), theirs, relabelled, ours[:-1], b"", ours):
        lies["/images/x.jpg"] = Response(shown)
        assert ask("--key", vault.key_file) == (shown is ours)


@pytest.mark.parametrize("met", ["pushed files", "pushed an index", "saw an index"])
def test_what_this_machine_knows_holds_by_address_and_by_store(
    met, evit, vault, archive, full_index, server, ask, new_machine
):
    url, _, lies = server
    alias, honest = url.replace("127.0.0.1", "localhost"), httpx.get(f"{url}/info").json()
    evit("push", vault.cipher, url, *(["--index", vault.index] if "index" in met else []))
    if met == "saw an index":
        new_machine()
        assert not ask()
    evit("push", archive.cipher, url)
    lies["/info"] = JSONResponse(honest)
    assert not any((ask(), ask(url=alias), ask("--key", archive.key_file, url=alias)))
    lies["/info"] = JSONResponse(honest | {"store": "0" * 32})
    assert not ask()
    assert search(url, vault.photos / "2021/b.jpg", keyless=True)
    new_machine()
    assert ask()


def test_a_rollback_is_noticed_under_another_name(evit, vault, push, server, make_photo, index, tmp_path):
    push()
    old = shutil.copytree(index.path / "sealed", tmp_path / "old")
    vault.put("new.jpg", make_photo(8))
    evit(*vault.update)
    push()
    shutil.copytree(old, index.path / "sealed", dirs_exist_ok=True)
    with pytest.raises(EvitError, match="rolled back"):
        search(server[0].replace("127.0.0.1", "localhost"), vault.photos / "new.jpg", key=vault.key)


def test_an_open_index_stops_asking_once_the_server_holds_sealed_files(vault, full_index, server):
    photo = (vault.photos / "2021/b.jpg").read_bytes()
    with open_index(server[0]) as index:
        assert index.by_photo(photo)
        full_index.put("a.jpg", [vault.file("2021/a.jpg").read_bytes()])
        with pytest.raises(EvitError, match="holds sealed files"):
            index.by_photo(photo)
    assert server[1].count("POST /search") == 1


def test_browse_gives_no_link_to_a_server_that_would_get_no_query(evit, vault, full_index, server):
    status, out, err = evit("browse", server[0], "--key", vault.key_file)
    assert (status, out, "no keyless file under your key" in err) == (1, "", True)


def test_push_names_an_index_that_is_out_of_date_and_a_damaged_manifest(vault, push, make_photo, index):
    assert "warning" not in push().err
    vault.put("new.jpg", make_photo(8))
    assert "run evit index, and push again" in push().err
    with (index.path / "sealed/manifest").open("ab") as manifest:
        manifest.write(b"!")
    assert "was damaged or changed" in push().err


def test_the_manifest_is_swapped_only_for_the_one_named_and_only_when_whole(vault, http):
    store = PartStore(vault.index)
    manifest = store.manifest()
    assert "upload them first" in http.put("/sealed/manifest", content=manifest).text
    for part in (vault.index / "parts").iterdir():
        assert http.put(f"/sealed/parts/{part.name}", content=b"other").status_code == 400
        assert http.put(f"/sealed/parts/{part.name}", content=part.read_bytes()).status_code == 204
    assert http.put("/sealed/manifest", content=manifest, params={"replaces": "0" * 64}).status_code == 409
    assert http.put("/sealed/manifest", content=manifest).status_code == 204
    assert http.put("/sealed/manifest", content=manifest + b"!").status_code == 409
    assert http.get("/info").json()["sealed_index"] == digest_of(manifest)


def test_tokens_guard_the_sealed_routes(evit, vault, index, host, monkeypatch):
    url = host(create_app(index, {"r" * 20: False}))
    assert "needs a token" in evit("search", url, "--text", "a", "--key", vault.key_file).err
    monkeypatch.setenv("EVIT_TOKEN", "r" * 20)
    assert "read-only" in evit("push", vault.cipher, url, "--index", vault.index).err


def test_a_restore_is_checked_against_the_manifest(
    evit, vault, archive, server, push, index, make_photo, new_machine, tmp_path
):
    def pull(*options):
        shutil.rmtree(tmp_path / "pulled", ignore_errors=True)
        return evit("pull", server[0], tmp_path / "pulled", *options)

    key, old = ("--key", vault.key_file), vault.file("2021/a.jpg").read_bytes()
    vault.put("2021/a.jpg", make_photo(8))
    evit(*vault.update)
    push()
    index.put("a-neighbours.jpg", [archive.files["kind0/photo0.jpg"]])
    assert (pull().status, pull(*key).status) == (0, 0)
    vault.put("unindexed.jpg", make_photo(9))
    evit("push", vault.cipher, server[0])
    assert (pull().status, pull(*key).status) == (1, 0)

    index.put(vault.file("2021/a.jpg").name, [old])
    index.delete([vault.file("old/taken.jpg").name])
    new_machine()
    status, _, err = pull(*key)
    named = [line.partition(":")[0] for line in err.splitlines() if "sealed index lists" in line]
    assert (status, sorted(named)) == (1, ["2021/a.jpg", "old/taken.jpg"])
    shutil.rmtree(index.path / "sealed")
    assert "no longer shows its sealed index" in pull().err
    assert pull("--new-index").status == 0


def test_no_command_deletes_a_strangers_file_from_a_folder_named_parts(evit, vault, server, push, tmp_path):
    push()
    (mine := tmp_path / "workshop/parts/gear.stl").parent.mkdir(parents=True)
    mine.write_text("mine")
    refused = evit("pull", server[0], tmp_path / "back", "--index", tmp_path / "workshop")
    assert (refused.status, "other files" in refused.err, mine.read_text()) == (1, True, "mine")
    kept = Path(shutil.copy(mine, vault.index / "parts"))
    assert (evit(*vault.update).status, kept.exists()) == (0, True)


def test_a_strangers_manifest_is_left_alone(evit, vault, server, push, tiny_siglip, tmp_path):
    push()
    save_key(OwnerKey.generate(), new_key := tmp_path / "new.key")
    (mine := tmp_path / "cargo" / "manifest").parent.mkdir()
    mine.write_text("12 crates")
    commands = [
        ("pull", server[0], tmp_path / "back", "--index", mine.parent, "--new-index"),
        ("index", vault.cipher, mine.parent, "--key", vault.key_file, "--model", tiny_siglip, "--new-index"),
        (
            *("rekey", vault.cipher, tmp_path / "new", "--key", vault.key_file, "--new-key", new_key),
            *("--index", vault.index, "--new-index", mine.parent),
        ),
    ]
    for command in commands:
        refused = evit(*command)
        assert (refused.status, "not a sealed index" in refused.err) == (1, True)
    assert list(mine.parent.iterdir()) == [mine]
    # Another program may also name its files by their SHA-256.
    crate = mine.with_name("parts") / PartStore(mine.parent).put(b"a crate")
    assert [evit(*command).status for command in commands] == [1, 1, 1]
    assert (mine.read_text(), crate.read_text()) == ("12 crates", "a crate")


def test_pull_mends_a_manifest_that_is_damaged_or_lost(evit, vault, server, push):
    push()
    sound = (manifest := vault.index / "manifest").read_bytes()
    for damaged in (sound[:50], bytes(len(sound)), b"", None):
        manifest.unlink() if damaged is None else manifest.write_bytes(damaged)
        assert evit("pull", server[0], vault.cipher, "--index", vault.index).status == 0
        assert manifest.read_bytes() == sound


def test_an_index_of_a_newer_format_is_named_and_never_replaced(evit, vault, server, push):
    push()
    manifest = vault.index / "manifest"
    manifest.write_bytes(newer := manifest.read_bytes().replace(b'"version":1,', b'"version":2,', 1))
    pull = "pull", server[0], vault.cipher, "--index", vault.index
    for command in (pull, (*pull, "--new-index"), vault.update, (*vault.update, "--new-index")):
        refused = evit(*command)
        assert (refused.status, "upgrade" in refused.err, manifest.read_bytes()) == (1, True, newer), command
