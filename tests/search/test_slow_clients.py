"""No client, and no reader of the log, can keep the server waiting."""

import logging
import os
import re
import select
import socket
import sys
import time
from contextlib import ExitStack, suppress

import httpx
import pytest

from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.search import web
from evit_jax.search.web import RequestLog, base_app

TOKEN = "s3cret/to+ken=="


def connect(url):
    return socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=20)


def put(data):
    return b"PUT /images/a HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data)


def trickle(client):
    """Sends a byte now and then, until the server speaks or hangs up."""
    with suppress(ConnectionError):
        for _ in range(200):
            if select.select([client], [], [], 0.05)[0]:
                return client.recv(12)
            client.sendall(b"x")
        pytest.fail("the server is still waiting")
    return b""


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_stalled_uploads_hold_no_other_up(url, http, index, archive):
    data, pending = encrypt_bytes(bytes(300_000), archive.key, scheme="sealed"), index.path / "pending"
    with ExitStack() as stack:
        for _ in range(80):
            stack.enter_context(connect(url)).sendall(put(data) + data[:-1])
        until(lambda: len(list(pending.iterdir())) == 80)
        assert http.put("/images/b", content=data).status_code == 201
        assert http.get("/images/b").content == data
    until(lambda: not list(pending.iterdir()))
    assert http.get("/images").json() == ["b"]


def test_a_trickling_body_is_dropped_and_a_steady_one_is_not(url, archive, monkeypatch):
    monkeypatch.setattr(web, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(web, "HEADER_SECONDS", 0.5)
    data = archive.files["kind0/photo0.jpg"]
    with connect(url) as client:
        client.sendall(put(data) + data[:-1000])
        assert trickle(client) == b"HTTP/1.1 408"
    with connect(url) as client:
        client.sendall(put(data))
        for start in range(0, len(data), step := len(data) // 14):
            time.sleep(0.05)
            client.sendall(data[start : start + step])
        assert client.recv(12) == b"HTTP/1.1 201"


@pytest.mark.parametrize(
    "before", [b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n", put(bytes(9999))]
)
def test_a_half_sent_header_or_the_rest_of_a_refused_body_is_cut_off(host, monkeypatch, before):
    monkeypatch.setattr(web, "HEADER_SECONDS", 0.2)
    with connect(host(base_app())) as client:
        client.sendall(before)
        answer = b""
        while before and not answer.endswith(b"}"):
            answer += client.recv(1000)
        client.sendall(b"GET /health HTTP/1.1\r\nX-Half: ")
        assert trickle(client) == b""


def test_the_log_has_each_request_and_no_token(host, caplog):
    caplog.set_level(logging.INFO, "evit_jax")
    url = host(RequestLog(base_app({TOKEN: True}), [TOKEN]))
    targets = {
        f"/health?token={TOKEN}&other=guess": "/health 200 0 18",
        f"/a/{TOKEN}/b": "/a/***/b 404",
        "/a/s3cret%2Fto%2Bken%3D%3D": "/a/*** 404",
        "http://me:guess@localhost/health": "localhost/health 404",
        "/a%0Aforged%1b[2J#guess": "/a%0Aforged%1B%5B2J 404",
    }
    for count, (target, shown) in enumerate(targets.items(), 1):
        with connect(url) as client:
            client.sendall(
                f"GET {target} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer guess\r\n\r\n".encode()
            )
            until(lambda count=count: len(caplog.messages) == count)
        line = rf"\d{{4}}-[\d-]+T[\d:]+Z 127\.0\.0\.1 GET {re.escape(shown)}[ \d]* \d+ms"
        assert re.fullmatch(line, caplog.messages[-1])


def test_a_log_that_nobody_reads_is_dropped_and_counted(host, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "evit_jax")
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with open(reading, "rb", 0) as out, open(writing, "wb", 0) as pipe:
        pipe.write(bytes(4 << 20))
        monkeypatch.setattr(sys, "stderr", pipe)
        url = host(log := RequestLog(base_app()))
        assert httpx.get(f"{url}/health").is_success
        until(lambda: log._dropped)
        out.read(4 << 20)
        httpx.get(f"{url}/health")
        until(lambda: len(caplog.messages) == 2)
    assert "1 requests went unlogged" in caplog.messages[0]
