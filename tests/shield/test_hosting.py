import json

import numpy as np
import pytest
from fastapi.testclient import TestClient

from evit_base.errors import EvitError
from evit_jax.search.web import base_app
from evit_jax.shield.enrolment import enroll
from evit_jax.shield.keys import generate_keys
from evit_jax.shield.matching import mount
from evit_jax.shield.queries import encrypt_queries

TOKEN = "0123456789abcdef0123456789abcdef"


@pytest.fixture
def app(keys, save, draw, tmp_path):
    enroll(save("g", draw(30, 8)), tmp_path / "g", keys)
    app = base_app({TOKEN: False})
    mount(app, tmp_path / "g", keys / "public")
    return app


@pytest.fixture
def url(app, serve, monkeypatch):
    monkeypatch.setenv("EVIT_TOKEN", TOKEN)
    return serve(app)


def test_one_command_searches_and_sees_later_enrolments(url, evit, keys, save, draw, tmp_path):
    queries = save("q", draw(30, 8)[:10])
    answers = json.loads(evit("shield", "search", url, queries, "--keys", keys, "-k", 1, "--json").out)
    assert answers == [[{"id": f"item{row}", "score": 1.0}] for row in range(10)]
    enroll(late := save("late", np.ones((1, 8)), first=99), tmp_path / "g", keys)
    assert evit("shield", "search", url, late, "--keys", keys, "-k", 1).out == "item99\t1.000000\titem99\n"


def test_the_client_names_what_is_wrong(url, keys, save, draw, refused, monkeypatch, tmp_path):
    generate_keys(tmp_path / "other")
    refused("another key", "search", url, tmp_path / "g.npz", "--keys", tmp_path / "other")
    refused("has 9 dimensions", "search", url, save("wide", draw(1, 9)), "--keys", keys)
    refused("hosts no gallery", "search", url + "/elsewhere", tmp_path / "g.npz", "--keys", keys)
    monkeypatch.delenv("EVIT_TOKEN")
    refused("needs a token", "search", url, tmp_path / "g.npz", "--keys", keys)


def test_routes_check_tokens_and_bodies(app, keys, tmp_path):
    client = TestClient(app)
    assert client.get("/shield").status_code == client.post("/shield/match").status_code == 401
    client.headers["Authorization"] = f"Bearer {TOKEN}"
    assert client.get("/shield").json().items() >= {"scheme": "unit", "dim": 8, "items": 30}.items()
    encrypt_queries(tmp_path / "g.npz", tmp_path / "q", keys)
    many = (tmp_path / "q").read_bytes()
    for body, cause in [(b"", "cut short"), (b"hello", "not a shield file"), (many, "at most 16")]:
        answer = client.post("/shield/match", content=body)
        assert answer.status_code == 400
        assert cause in answer.json()["detail"]
    app.state.max_body = 1000
    assert client.post("/shield/match", content=many).status_code == 413


def test_a_server_will_not_start_with_the_wrong_key(app, tmp_path):
    generate_keys(tmp_path / "other")
    with pytest.raises(EvitError, match="another key"):
        mount(app, tmp_path / "g", tmp_path / "other/public")
