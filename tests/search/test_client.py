"""`evit push`, and `evit search` with a URL or a key."""

import json
import shutil
import socket

import pytest
from fastapi import FastAPI, Request, Response

from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import SharedKeys, generate_key, save_key
from evit_jax.cipher.stored import opaque_id
from evit_jax.client.push import push
from evit_jax.jpeg.folder import view_id
from evit_jax.jpeg.header import read_header
from evit_jax.search.protocol import FileState, Tally
from evit_jax.search.server import create_app

PHOTO, OTHER = "kind2/photo3.jpg", "kind2/photo1.jpg"
INFO = {"api": 1, "images": 5, "quality": 100, "scheme": "shuffled", "max_body": 10**6}


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def held(index):
    return {entry.id: index.fetch(entry.id) for entry in index.entries()}


@pytest.fixture
def meddled(host, index):
    """The real server, where `status_for(n)` may give the nth upload an error status instead."""

    def start(status_for):
        app, puts = create_app(index), []

        async def meddling(scope, receive, send):
            if scope.get("method") == "PUT":
                puts.append(scope["path"])
                if status := status_for(len(puts)):
                    return await Response(status_code=status)(scope, receive, send)
            await app(scope, receive, send)

        return host(meddling), puts

    return start


@pytest.fixture
def mock(host):
    """A server that gives the answers in a dictionary by first path part, and lists the bodies it gets."""
    app, answers, bodies = FastAPI(), {"info": INFO}, []

    @app.api_route("/{path:path}", methods=["GET", "POST", "PUT"])
    async def answer(path: str, request: Request):
        bodies.append(await request.body())
        given = answers[path.split("/")[0]]
        if isinstance(given, Response):
            return given
        return Response(given if isinstance(given, bytes) else json.dumps(given))

    return host(app), answers, bodies


def test_push_sends_only_what_is_missing_or_changed(evit, archive, index, meddled, tmp_path):
    url, puts = meddled(lambda n: None)
    cipher = shutil.copytree(archive.cipher, tmp_path / "cipher")
    (cipher / view_id(PHOTO, 0)).parent.mkdir(parents=True)
    (cipher / view_id(PHOTO, 0)).write_bytes(archive.files[PHOTO])
    assert evit("push", cipher, url + "/") == (0, "", "24 uploaded, 0 already there\n")
    assert held(index) == archive.files

    (cipher / "é #1?%41.jpg").write_bytes(archive.files[PHOTO])
    (cipher / OTHER).write_bytes(archive.files[PHOTO])
    assert push(cipher, url, replace=False) == Tally(added=1, unchanged=24)
    assert push(cipher, url) == Tally(replaced=1, unchanged=24)
    assert puts[24:] == ["/images/é #1?%41.jpg", f"/images/{OTHER}"]


def test_push_retries_passing_failures(archive, index, meddled):
    url, puts = meddled(lambda n: 503 if n in (1, 2, 9) else None)
    assert push(archive.cipher, url) == Tally(added=24)
    assert len(puts) == 27
    assert held(index) == archive.files


def test_push_stops_at_a_full_disk_and_resumes(evit, archive, index, meddled):
    full = [True]
    url, _ = meddled(lambda n: 507 if n > 5 and full[0] else None)
    stopped = evit("push", archive.cipher, url, "--jobs", 1)
    assert (stopped.status, stopped.err.count("\n")) == (1, 1)
    assert "5 uploaded; push again" in stopped.err
    full[0] = False
    assert push(archive.cipher, url) == Tally(added=19, unchanged=5)


def test_push_names_bad_files_and_never_sends_a_plain_photo(evit, archive, meddled, tmp_path):
    url, puts = meddled(lambda n: None)
    refused = evit("push", archive.photos, url)
    assert (refused.status, refused.err.count("\n"), puts) == (1, 1, [])

    (cipher := tmp_path / "cipher").mkdir()
    good = archive.files[PHOTO]
    (cipher / "good.jpg").write_bytes(good)
    (cipher / "broken.jpg").write_bytes(good[:2000] + b"\xff\xd0" + good[2002:])
    shutil.copy(archive.photos / PHOTO, cipher / "plain.jpg")
    outcome = evit("push", cipher, url)
    assert outcome.status == 1
    assert [line.split(":")[0] for line in outcome.err.splitlines()] == [
        "plain.jpg",
        "broken.jpg",
        "1 uploaded, 0 already there, 2 failed",
    ]
    assert "/images/plain.jpg" not in puts


def test_tokens_come_from_a_file_or_the_environment(evit, archive, index, host, tmp_path, monkeypatch):
    url = host(create_app(index, {"reader": False, "writer": True}))
    assert "needs a token" in evit("search", url, archive.photos / PHOTO).err
    monkeypatch.setenv("EVIT_TOKEN", "reader")
    assert "read-only" in evit("push", archive.cipher / PHOTO, url).err
    (tmp_path / "token").write_text("writer\n")
    assert evit("push", archive.cipher / PHOTO, url, "--token-file", tmp_path / "token").status == 0
    assert evit("search", url, archive.photos / PHOTO).out == "1.0000\tphoto3.jpg\n"


def test_a_server_that_is_down_gets_one_line(evit, archive):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        outcomes = (
            evit("push", archive.cipher, url, "--retries", 1),
            evit("search", url, archive.photos / PHOTO),
        )
    for outcome in outcomes:
        assert (outcome.status, outcome.err.count("\n"), f"no answer from {url}" in outcome.err) == (
            1,
            1,
            True,
        )
    assert "not a server's address" in evit("push", archive.cipher, "no-scheme").err


@pytest.mark.parametrize("where", ["server", "folder"])
def test_results_are_saved_byte_for_byte(evit, archive, request, tmp_path, where):
    target = request.getfixturevalue("url" if where == "server" else "built")
    if where == "server":
        push(archive.cipher, target)
    command = ["search", target, archive.photos / PHOTO, "--json", "--key", archive.key_file]
    for _ in range(2):
        outcome = evit(*command, "-k", 3, "--save", tmp_path / "out")
        paths = [hit["path"] for hit in json.loads(outcome.out)]
        assert (outcome.status, len(paths), paths[0]) == (0, 3, PHOTO)
        assert contents(tmp_path / "out") == {path: (archive.photos / path).read_bytes() for path in paths}

    (tmp_path / "out" / PHOTO).write_bytes(b"another photo")
    outcome = evit(*command, "-k", 5000, "--save", tmp_path / "out")
    assert (outcome.status, PHOTO in outcome.err, len(contents(tmp_path / "out"))) == (1, True, 24)
    assert (tmp_path / "out" / PHOTO).read_bytes() == b"another photo"
    assert evit(*command, "-k", 1, "--save", tmp_path / "out", "--overwrite").status == 0
    assert contents(tmp_path / "out") == contents(archive.photos)


def test_a_share_file_opens_only_its_images(evit, archive, built, tmp_path):
    header = read_header(archive.files[OTHER])
    save_key(SharedKeys({header.nonce: archive.key.image_key(header)}), tmp_path / "share")
    command = [
        "search",
        built,
        archive.photos / PHOTO,
        "--key",
        tmp_path / "share",
        "--save",
        tmp_path / "out",
    ]
    outcome = evit(*command, "-k", 6)
    assert (outcome.status, outcome.err.count("not shared")) == (0, 5)
    assert list(contents(tmp_path / "out")) == [OTHER]
    assert "none of the results" in evit(*command, "-k", 1).err


def test_mistakes_with_keys_and_outputs_get_one_line(evit, archive, built, tmp_path):
    generate_key(wrong := tmp_path / "wrong")
    for options, cause in (
        (["--save", tmp_path / "out"], "give --key"),
        (["--key", wrong, "--save", tmp_path / "out", "--html", tmp_path / "page.html"], "wrong key"),
        (["--key", archive.key_file, "--html", wrong], "not a page"),
        (["--key", archive.key_file, "--save", built / "out"], "inside the index"),
    ):
        outcome = evit("search", built, archive.photos / PHOTO, *options)
        assert (outcome.status, outcome.err.count("\n"), cause in outcome.err) == (1, 1, True)
    assert list(tmp_path.iterdir()) == [wrong]


def test_a_server_gets_only_a_shuffled_jpeg_under_a_fresh_key(evit, archive, mock):
    url, answers, bodies = mock
    answers |= {"info": INFO | {"scheme": "paper", "quality": 80}, "search": []}
    for _ in range(2):
        assert evit("search", url, archive.photos / PHOTO, "--key", archive.key_file, "--keyless").status == 0
    sent = [body for body in bodies if body]
    headers = [read_header(body) for body in sent]
    assert [(h.scheme, h.quality, h.jpeg_length) for h in headers] == [
        ("shuffled", 80, len(body)) for body in sent
    ]
    assert len({archive.key.fingerprint, *(header.fingerprint for header in headers)}) == 3

    answers["info"] = INFO | {"uses_positions": True}
    assert "--allow-paper" in evit("search", url, archive.photos / PHOTO).err
    assert evit("search", url, archive.photos / PHOTO, "--allow-paper").status == 0
    assert [read_header(body).scheme for body in bodies if body] == ["shuffled", "shuffled", "paper"]


def test_wrong_answers_get_one_harmless_line(evit, archive, mock, tmp_path):
    url, answers, _ = mock
    hit = {"id": "a.jpg", "score": 0.5}
    wrong = [
        {"search": b"<html>"},
        {"search": b"[" * 10_000},
        {"search": b" " * 100_000 + b"[]"},
        {"search": {"id": "a"}},
        {"search": [hit, hit]},
        {"search": [hit | {"id": str(n)} for n in range(3)]},
        {"search": [hit | {"id": "../../key"}]},
        {"search": [hit | {"id": "\x1b[2J"}]},
        {"search": [hit | {"score": float("nan")}]},
        {"search": [hit | {"score": "1"}]},
        {"search": Response(status_code=307, headers={"Location": "/info"})},
        {"search": Response(json.dumps({"detail": "\x1b[2J\nno"}), 400)},
        {"search": [hit], "images": (archive.photos / PHOTO).read_bytes()},
        {"search": [hit], "images": archive.files[PHOTO][:-1] + b"?"},
        {
            "search": [hit],
            "images": encrypt_bytes(
                (archive.photos / PHOTO).read_bytes(), archive.key, "../up.jpg", scheme="shuffled"
            ),
        },
        {"search": [hit | {"id": opaque_id(archive.key, OTHER)}], "images": archive.files[PHOTO]},
        {"info": INFO | {"quality": 10**6}},
        {"info": INFO | {"api": 2}},
        {"info": INFO | {"sealed_files": "many"}},
        {"info": []},
    ]
    for change in wrong:
        answers |= change
        outcome = evit(
            "search",
            url,
            archive.photos / PHOTO,
            "-k",
            2,
            "--keyless",
            "--key",
            archive.key_file,
            "--save",
            tmp_path / "o",
        )
        assert (outcome.status, outcome.err.count("\n"), "\x1b" in outcome.err + outcome.out) == (
            1,
            1,
            False,
        ), change
    assert not contents(tmp_path)


def test_a_server_cannot_ask_for_other_files_and_an_old_one_is_refused(evit, archive, mock, tmp_path):
    url, answers, bodies = mock
    (cipher := tmp_path / "cipher").mkdir()
    (cipher / "a.jpg").write_bytes(archive.files[PHOTO])
    (tmp_path / "b.jpg").write_bytes(archive.files[OTHER])
    assert ("upgrade" in evit("push", cipher, url).err, any(bodies)) == (True, False)
    lost = FileState("b.jpg", "00", found="")._asdict()
    answers |= {"info": INFO | {"records_deletions": True}, "files": [], "check": [lost], "images": {}}
    assert push(cipher, url) == Tally(added=1)
    assert [body for body in bodies if body][1:] == [archive.files[PHOTO]]


def test_a_misplaced_or_incomplete_address_gets_one_line(evit, archive, index, meddled, tmp_path):
    url, _ = meddled(lambda n: None)
    for arguments, cure in [
        (("push", url, archive.cipher), "give their folder"),
        (("embed", url, tmp_path / "e.npz"), "give their folder"),
        (("search", url.removeprefix("http://"), archive.photos / PHOTO), "with http://"),
        (("search", archive.cipher, archive.photos / PHOTO), "`evit index CIPHER INDEX`"),
    ]:
        outcome = evit(*arguments)
        assert (outcome.status, outcome.err.count("\n")) == (1, 1)
        assert cure in outcome.err
