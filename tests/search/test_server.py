"""The routes, over real HTTP on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import quote

import httpx
import pytest

from evit_jax.cipher.codec import Record, encrypt_bytes, seal
from evit_jax.jpeg.header import read_header
from evit_jax.jpeg.rendition import decode, render
from evit_jax.search import web
from evit_jax.search.server import create_app
from evit_jax.search.update import update_index

A, B = "kind0/photo0.jpg", "kind1/photo0.jpg"


def kept_files(index):
    return [
        path for name in ("images", "pending") for path in (index.path / name).rglob("*") if path.is_file()
    ]


def test_put_get_search_replace_and_delete(owner, index, archive):
    a, b = archive.files[A], archive.files[B]
    assert owner.get("/health").status_code == 200
    assert owner.post("/search", content=a).json() == []
    assert owner.put("/images/x.jpg", content=a).status_code == 201
    assert owner.get("/images/x.jpg").content == a
    assert owner.post("/search", content=a).json() == [{"id": "x.jpg", "score": pytest.approx(1, abs=1e-5)}]

    assert owner.put("/images/x.jpg", content=b).status_code == 200
    assert owner.get("/images/x.jpg").content == b
    only_jpeg = b[: read_header(b).jpeg_length]
    assert owner.post("/search", content=only_jpeg).json() == [
        {"id": "x.jpg", "score": pytest.approx(1, abs=1e-5)}
    ]
    assert len(kept_files(index)) == 1

    assert owner.delete("/images/x.jpg").status_code == 204
    assert owner.get("/images/x.jpg").status_code == owner.delete("/images/x.jpg").status_code == 404
    assert owner.post("/search", content=b).json() == []
    assert not kept_files(index)


def test_awkward_ids_stay_apart(http, archive):
    ids = ["a", "a/b", "A", "images/a", "é 100%?#+.jpg", "e\u0301", "a%2Fb", "<b>'; --", "x" * 4096]
    stored = dict(zip(ids, archive.files.values(), strict=False))
    for image_id, data in stored.items():
        assert http.put(f"/images/{quote(image_id)}", content=data).json() == {"id": image_id}
    assert {image_id: http.get(f"/images/{quote(image_id)}").content for image_id in ids} == stored
    assert http.get("/images").json() == sorted(ids)
    assert http.get("/images", params={"after": "a", "limit": 2}).json() == ["a%2Fb", "a/b"]


def test_ids_never_escape_the_store(url, index, archive):
    connection = HTTPConnection(url.removeprefix("http://"))
    for raw in (
        "../index.sqlite",
        "%2e%2e%2findex.sqlite",
        "/x",
        "..%5Cx",
        "a%00",
        "a%0A",
        "%FF",
        "",
        "x" * 4097,
    ):
        for method in ("PUT", "GET", "DELETE"):
            connection.request(method, f"/images/{raw}", archive.files[A] if method == "PUT" else None)
            response = connection.getresponse()
            assert (response.status, b"an id" in response.read()) == (400, True), raw
    connection.close()
    assert len(index) == 0
    assert list(index.path.parent.iterdir()) == [index.path]


def test_bad_bodies_get_the_cause_and_change_nothing(http, index, archive):
    good, photo = archive.files[A], (archive.photos / A).read_bytes()
    view = seal(
        archive.key, render(decode(photo), 100), Record.of(photo, "v"), None, "shuffled", is_view=True
    )
    http.put("/images/a", content=good)
    unsearchable = {
        photo: "plain JPEG",
        b"": "empty",
        b"hello": "not a JPEG",
        good[:5000]: "cut short",
        good[:2000] + b"\xff\xd0" + good[2002:]: "damaged",
        encrypt_bytes(photo, archive.key, quality=60, scheme="shuffled"): "quality",
    }
    unstorable = {good[:-1]: "cut short", good + b"!": "too long", b"".join(view): "view"}
    for body, cause in (unsearchable | unstorable).items():
        answers = [http.put("/images/a", content=body)]
        answers += [http.post("/search", content=body)] if body in unsearchable else []
        assert [(a.status_code, cause in a.json()["detail"]) for a in answers] == [(400, True)] * len(answers)
    assert http.get("/images/a").content == good
    assert len(kept_files(index)) == 1


def test_k_has_limits(http, full_index, archive):
    for k in (0, -1, 1001, "many", 10**30):
        answer = http.post("/search", params={"k": k}, content=archive.files[A])
        assert (answer.status_code, answer.json()["detail"][:3]) == (422, "k: ")
    assert len(http.post("/search", content=archive.files[A]).json()) == 10
    assert len(http.post("/search?k=1000", content=archive.files[A]).json()) == 24


def test_the_body_limit_holds_with_and_without_a_length(host, index, archive):
    data = archive.files[A]
    url = host(create_app(index, max_body=len(data) - 1))
    for method, path in (("PUT", "/images/a"), ("POST", "/search")):
        for body in (data, iter([data[:50_000], data[50_000:]])):
            answer = httpx.request(method, url + path, content=body)
            assert (answer.status_code, f"{len(data) - 1:,}" in answer.text) == (413, True)
    assert not kept_files(index)


def test_a_stalled_upload_is_dropped(http, index, archive, monkeypatch):
    monkeypatch.setattr(web, "STALL_SECONDS", 0.2)
    data = archive.files[A]
    with socket.create_connection((http.base_url.host, http.base_url.port)) as client:
        client.sendall(b"PUT /images/a HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data))
        client.sendall(data[:-100])
        assert client.recv(12) == b"HTTP/1.1 408"
    assert len(index) == 0
    assert not kept_files(index)


def test_tokens_have_roles(host, index, archive):
    url = host(create_app(index, {"reader": False, "writer": True}))
    calls = [
        ("PUT", "/images/a", archive.files[A]),
        ("POST", "/missing", b"{}"),
        ("POST", "/search", archive.files[A]),
        ("GET", "/images/a", None),
        ("GET", "/images", None),
        ("GET", "/info", None),
        ("DELETE", "/images/a", None),
        ("GET", "/files", None),
        ("POST", "/check", b"{}"),
        ("GET", "/trash", None),
        ("GET", "/trash/a", None),
        ("DELETE", "/trash", None),
        ("GET", "/health", None),
    ]

    def statuses(authorization):
        headers = {"Authorization": authorization} if authorization else {}
        with httpx.Client(base_url=url, headers=headers, verify=False) as client:
            return [client.request(method, path, content=body).status_code for method, path, body in calls]

    for stranger in (None, "Bearer write", "Bearer", "Basic writer", b"Bearer \xe9"):
        assert statuses(stranger) == [401] * 12 + [200]
    assert statuses("Bearer reader") == [403, 403, 200, 404, 200, 200, 403, 200, 403, 403, 403, 403, 200]
    assert statuses("Bearer writer") == [201, 200, 200, 200, 200, 200, 204, 200, 200, 200, 404, 200, 200]


def test_with_no_token_only_local_names_are_answered(http):
    for name, status in {
        "photos.example": 403,
        "localhost:80": 200,
        "[::1]:80": 200,
        "127.0.0.1": 200,
    }.items():
        assert http.get("/images", headers={"Host": name}).status_code == status


def test_a_folder_indexed_meanwhile_is_served_but_its_files_are_never_deleted(http, index, archive):
    update_index(archive.cipher, index.path)
    assert http.post("/search?k=1", content=archive.files[B]).json()[0]["id"] == B
    assert http.get(f"/images/{B}").content == archive.files[B]
    assert http.delete(f"/images/{B}").status_code == 204
    assert (archive.cipher / B).exists()


def test_racing_writers_of_one_id_leave_its_file_and_vector_in_step(owner, index, archive):
    files = list(archive.files.values())
    owner.put("/images/one", content=files[0])

    def race(data):
        assert owner.put("/images/one", content=data).status_code == 200
        assert owner.get("/images/one").content in files

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(race, files * 2))
    hits = owner.post("/search", content=owner.get("/images/one").content).json()
    assert hits == [{"id": "one", "score": pytest.approx(1, abs=1e-5)}]
    assert len(kept_files(index)) == 1


@pytest.mark.parametrize("body", [b"{", b"[1]"])
def test_a_list_of_ids_that_is_no_json_object_is_refused(http, body):
    answer = http.post("/missing", content=body)
    assert (answer.status_code, "JSON object" in answer.json()["detail"]) == (400, True)
