"""The routes of `evit browse`, and the command."""

import base64
import io
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import unquote

import httpx
import pytest
from PIL import Image

from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import OwnerKey, SharedKeys
from evit_jax.cipher.stored import opaque_id
from evit_jax.client.browse.listen import create_app
from evit_jax.client.push import push
from evit_jax.client.sealed.update import update_sealed_index
from evit_jax.client.search import KeylessIndex, open_index
from evit_jax.jpeg.header import MAX_CIPHER_BYTES, read_header
from evit_jax.search.index import Index
from evit_jax.search.server import create_app as create_server

FIRST = "kind0/photo0.jpg"


@pytest.fixture
def page(host):
    """Serves the page of an open index, and returns a client whose base is its link."""
    with ExitStack() as stack:

        def serve(index, key):
            app, path = create_app(KeylessIndex(index, key) if isinstance(index, Index) else index, key)
            return stack.enter_context(httpx.Client(base_url=host(app) + path, timeout=60, verify=False))

        yield serve


@pytest.fixture
def page_at(page):
    """`page`, for a folder or a URL."""
    with ExitStack() as stack:
        yield lambda place, key: page(stack.enter_context(open_index(place, key)), key)


def card(client, image_id):
    return client.get("card", params={"id": image_id})


def paths(client, answer):
    return [card(client, hit["id"]).json()["path"] for hit in answer.raise_for_status().json()["hits"]]


def size_of(picture):
    return Image.open(io.BytesIO(base64.b64decode(picture.removeprefix("data:image/jpeg;base64,")))).size


def cause(answer, status=400):
    assert answer.status_code == status
    [line] = answer.json()["detail"].splitlines()
    return line


def test_every_route_needs_the_secret_and_a_loopback_name(page, index, archive):
    index.put(FIRST, [archive.files[FIRST]])
    client, other = page(index, archive.key), page(index, archive.key)
    link, secret = client.base_url, client.base_url.path.strip("/")
    assert len(secret) >= 32
    routes = ["", "page.js", "about", "health", *(f"{name}?id={FIRST}" for name in ("card", "original"))]
    wrong = ["/", f"/{secret[:-1]}/", f"/{secret}x/", f"/x/{secret}/", "/é/", other.base_url.path]
    answers = [client.get("nothing"), client.get("card"), card(client, "absent.jpg")]
    answers.append(client.get("nothing", headers={"Accept": "text/html"}))
    assert [answer.status_code for answer in answers] == [404, 422, 400, 404]
    assert answers[-1].headers["content-type"].startswith("text/html")
    for route in routes:
        admitted = [client.get(route), client.get(route, headers={"Host": "localhost:1234"})]
        refused = [client.get(link.join(start + route)) for start in wrong]
        for name in ("rebound.example", f"127.0.0.1.rebound.example:{link.port}", "intranet"):
            refused.append(client.get(route, headers={"Host": name}))
        assert {answer.status_code for answer in admitted} == {200}
        assert {answer.status_code for answer in refused} == {403}
        answers += admitted + refused
    assert client.post(link.join("/search/photo"), content=archive.files[FIRST]).status_code == 403

    for answer in answers:
        assert secret not in f"{answer.headers.raw} {answer.text}"
        assert "set-cookie" not in answer.headers
        assert answer.headers["cache-control"] == "no-store"
        assert answer.headers["referrer-policy"] == "no-referrer"
        assert answer.headers["x-content-type-options"] == "nosniff"
        policy = dict(rule.split(" ", 1) for rule in answer.headers["content-security-policy"].split("; "))
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert policy["script-src"] == policy["connect-src"] == "'self'"


@pytest.mark.parametrize("remote", [False, True])
def test_a_keyless_index_is_searched_by_photo(remote, page_at, full_index, url, archive, new_machine):
    client = page_at(url if remote else full_index.path, archive.key)
    photo = (archive.photos / FIRST).read_bytes()

    found = client.post("search/photo", content=photo)
    assert paths(client, found)[0] == FIRST
    assert size_of(found.json()["picture"]) == size_of(card(client, FIRST).json()["picture"]) == (240, 160)
    assert client.post("search/photo", content=archive.files[FIRST]).json() == found.json()
    assert client.get("search/like", params={"id": FIRST}).json()["hits"] == found.json()["hits"]
    assert client.get("original", params={"id": FIRST}).content == photo

    reason = client.get("about").json()["no_words"]
    assert cause(client.get("search/words?words=a dog")) == cause(client.get("newest")) == reason
    assert cause(client.post("search/photo?since=2020", content=photo)) == reason


def test_a_swapped_damaged_or_foreign_file_is_not_shown(page, index, archive):
    ids = {name: opaque_id(archive.key, name) for name in ("swapped", "damaged", "foreign")}
    sound = archive.files[FIRST]
    index.put(ids["swapped"], [sound])
    index.put(ids["damaged"], [sound[:-1], bytes([sound[-1] ^ 1])])
    index.put(
        ids["foreign"],
        [encrypt_bytes((archive.photos / FIRST).read_bytes(), OwnerKey.generate(), scheme="shuffled")],
    )
    client = page(index, archive.key)
    for name, words in (
        ("swapped", f"it holds {FIRST}"),
        ("damaged", "does not verify"),
        ("foreign", "wrong key"),
    ):
        for route in ("card", "original", "search/like"):
            assert words in cause(client.get(route, params={"id": ids[name]}))


def test_a_share_file_shows_only_what_it_covers(page, full_index, archive):
    header = read_header(archive.files[FIRST])
    client = page(full_index, SharedKeys({header.nonce: archive.key.image_key(header)}))
    assert card(client, FIRST).json()["path"] == FIRST
    assert "shared with you" in cause(card(client, "kind1/photo0.jpg"))


def test_an_original_is_an_attachment_under_its_own_name(page, index, archive):
    photo = (archive.photos / FIRST).read_bytes()
    index.put(
        "a.jpg", [encrypt_bytes(photo, archive.key, 'trip/Café "1";\r\nX: \udcff.html', scheme="shuffled")]
    )
    client = page(index, archive.key)
    answer = client.get("original?id=a.jpg")
    assert (answer.content, answer.headers["content-type"]) == (photo, "application/octet-stream")
    name = re.fullmatch(r"attachment; filename\*=UTF-8''([\w%.]+)", answer.headers["content-disposition"])[1]
    assert unquote(name) == r'Café "1";\r\nX: \udcff.html'
    assert card(client, "a.jpg").json()["path"] == f"trip/{unquote(name)}"


def test_a_rendition_is_not_saved_under_its_originals_name(page, index, archive):
    index.put("a.jpg", [encrypt_bytes((archive.photos / FIRST).read_bytes(), archive.key, search_only=True)])
    answer = page(index, archive.key).get("original?id=a.jpg")
    assert answer.headers["content-disposition"].endswith("''photo.rendition.jpg")


def test_a_query_that_is_no_photo_or_too_large_is_refused(page, index, archive):
    client = page(index, archive.key)
    assert cause(client.post("search/photo?name=a.txt", content=b"words")).startswith("a.txt: not an image")
    assert cause(client.post("search/photo?name=a.jpg")).startswith("a.jpg: ")
    link = client.base_url
    with socket.create_connection((link.host, link.port), timeout=10) as connection:
        head = f"Host: {link.host}\r\nContent-Length: {MAX_CIPHER_BYTES + 1}"
        connection.sendall(f"POST {link.path}search/photo HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("remote", [False, True])
def test_a_sealed_index_is_listed_searched_and_filtered(remote, page_at, vault, url, tmp_path):
    if remote:
        push(vault.cipher, url, index=vault.index)
    client = page_at(url if remote else vault.index, vault.key)
    about, name = client.get("about").json(), "old/taken.jpg"
    assert (about["sealed"], about["photos"], about["no_words"]) == (True, 6, "")

    assert paths(client, client.get("newest")) == [*sorted(vault.names[:4]), "old/Café.jpg", name]
    assert paths(client, client.get("newest?since=2020&until=2020-12")) == ["old/Café.jpg"]
    for part, found in (
        ("AFÉ", ["old/Café.jpg"]),
        ("[x]", ["2021/[x]/c.jpg"]),
        ("ken.*", [name]),
        ("/ld", []),
        ("/old/t*", [name]),
    ):
        assert paths(client, client.get("newest", params={"path": part})) == found
    assert "not a date" in cause(client.get("newest?since=June"))
    assert sorted(paths(client, client.get("search/words?words=a dog&path=old"))) == ["old/Café.jpg", name]
    assert client.get("search/words?words=a dog").json() != client.get("search/words?words=a cat").json()

    photo, image_id = (vault.photos / name).read_bytes(), vault.file(name).name
    assert paths(client, client.post("search/photo", content=photo))[0] == name
    assert name not in paths(client, client.post("search/photo?since=2020", content=photo))
    assert paths(client, client.get(f"search/like?id={image_id}&path=old")) == [name, "old/Café.jpg"]
    shown = card(client, image_id).json()
    assert (shown["date"], size_of(shown["picture"])) == ("2019-07-04T10:30:00", (192, 256))
    assert client.get(f"original?id={image_id}").content == photo

    written = [path for path in tmp_path.rglob("*") if path.is_file() and vault.photos not in path.parents]
    plain = re.compile(b"\xff\xdb\0\x43\0|taken|a dog")
    assert plain.search(photo)
    assert not [path for path in written if plain.search(path.read_bytes())]


def test_a_model_that_reads_no_words_says_so(page_at, vault, tiny_dinov2, tmp_path):
    update_sealed_index(vault.cipher, tmp_path / "other", vault.key, tiny_dinov2)
    client = page_at(tmp_path / "other", vault.key)
    assert "reads no words" in client.get("about").json()["no_words"]
    assert "reads no words" in cause(client.get("search/words?words=a dog"))


def test_damage_to_a_sealed_index_is_one_line(page_at, vault):
    client, image_id = page_at(vault.index, vault.key), vault.file("2021/a.jpg").name
    client.get("newest").raise_for_status()
    vault.file("2021/a.jpg").write_bytes(vault.file("2021/b.jpg").read_bytes())
    for part in (vault.index / "parts").iterdir():
        part.write_bytes(part.read_bytes()[:-1])

    assert "swapped" in cause(client.get(f"original?id={image_id}"))
    shown = card(client, image_id).json()
    assert (shown["path"], bool(shown["picture"]), "damaged" in shown["error"]) == ("2021/a.jpg", False, True)
    assert "damaged" in cause(page_at(vault.index, vault.key).get("newest"))


def test_a_server_that_fails_is_told_apart_from_a_missing_file(page_at, vault, index, host):
    server, down = create_server(index), []

    async def failing(scope, receive, send):
        if not down or scope["type"] != "http":
            return await server(scope, receive, send)
        await send({"type": "http.response.start", "status": 503, "headers": []})
        await send({"type": "http.response.body"})

    push(vault.cipher, url := host(failing), index=vault.index)
    client, image_id = page_at(url, vault.key), vault.file("2021/a.jpg").name
    client.get("newest").raise_for_status()
    index.delete([image_id])
    assert "404" in cause(client.get(f"original?id={image_id}"))
    down.append(True)
    assert url in cause(card(client, image_id), 502)


def test_the_command_prints_one_link_and_logs_no_request(vault):
    command = [sys.executable, "-m", "evit_jax", "browse", vault.index, "--key", vault.key_file]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            link = re.fullmatch(r"http://127\.0\.0\.1:\d+/([\w-]+)/\n", process.stdout.readline())
            assert len(httpx.get(f"{link[0].strip()}newest?path=old", timeout=60).json()["hits"]) == 2
        finally:
            process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out, err.splitlines()[1:]) == (130, "", ["evit: interrupted"])
    assert link[1] not in err


def test_mistakes_end_the_command_before_any_link(evit, vault, archive, built):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in (
            ([vault.index, "--key", vault.key_file, "--port", taken.getsockname()[1]], "another --port"),
            ([vault.index, "--key", vault.key_file, "--port", 65536], "no port 65536"),
            ([vault.index, "--key", vault.key_file, "--host", "127.0.0.1"], "unrecognized"),
            ([vault.index, "--key", archive.key_file], "wrong key"),
            ([built, "--key", archive.key_file, "--sealed"], "no sealed index"),
        ):
            status, out, err = evit("browse", *arguments)
            assert (bool(status), out, err.count("\n"), words in err) == (True, "", 1, True), err
