"""Kills and full disks lose nothing that was acknowledged, and leave nothing half stored."""

import errno
import hashlib
import itertools
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.jpeg.header import read_header
from evit_jax.search.index import Index
from evit_jax.search.store import Disk, stored_path
from evit_jax.search.update import update_index

WRITERS = 4
TOKEN = "0123456789abcdef"


@pytest.fixture(autouse=True)
def _token(_no_token, monkeypatch):
    """Only a server with a token erases."""
    monkeypatch.setenv("EVIT_TOKEN", TOKEN)


def check_folder(path, count):
    with closing(sqlite3.connect(path / "index.sqlite")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert len(list((path / "images").rglob("*.jpg"))) == count
    assert not list((path / "pending").iterdir())


def write_until_killed(url, prefix, files, possible, busy, seed):
    """Adds, replaces and deletes. `possible[id]` is what the server may hold, with None for nothing."""
    draws = random.Random(seed)
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, verify=False) as client:
        for step in itertools.count():
            image_id = f"{prefix}/{draws.randrange(12)}.jpg"
            data = draws.choice(files) if draws.random() < 0.85 else None
            possible.setdefault(image_id, {None}).add(data)
            try:
                route = f"/images/{image_id}?trash={draws.random() < 0.5}"
                answer = client.request("PUT" if data else "DELETE", route, content=data)
                if step % 16 == 15:
                    assert client.delete("/trash").is_success
            except httpx.TransportError:
                return step
            assert answer.is_success or (answer.status_code, data) == (404, None)
            possible[image_id] = {data}
            if step == 3:
                busy.set()


def check_server(url, path, possible):
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, verify=False) as client:
        held = {}
        for image_id, allowed in possible.items():
            answer = client.get(f"/images/{image_id}")
            data = None if answer.status_code == 404 else answer.content
            assert data in allowed, f"{image_id} is neither what was acknowledged nor what was being sent"
            possible[image_id] = {data}
            if data:
                held.setdefault(data, set()).add(image_id)
        keyless = {data: ids for data, ids in held.items() if not read_header(data).is_sealed}
        for data, ids in keyless.items():
            hits = client.post("/search?k=1000", content=data).json()
            assert {hit["id"] for hit in hits if hit["score"] > 0.9999} == ids
            assert {hit["id"] for hit in hits} == set().union(*keyless.values())
        for item in (trash := client.get("/trash").json()):
            assert hashlib.sha256(client.get(f"/trash/{item['name']}").content).hexdigest() == item["sha256"]
    check_folder(path, sum(map(len, held.values())) + len(trash))


@pytest.mark.thorough
@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_kills_during_uploads(serve, archive, index, kills):
    index.close()
    files, possible, draws = list(archive.files.values()), {}, random.Random(0)
    files += [encrypt_bytes(bytes(9000 * n), archive.key, scheme="sealed") for n in range(12)]
    process, url = serve(index.path)
    for kill in range(kills):
        busy = threading.Event()
        with ThreadPoolExecutor(WRITERS) as pool:
            writers = [
                pool.submit(write_until_killed, url, n, files, possible, busy, kill * WRITERS + n)
                for n in range(WRITERS)
            ]
            busy.wait(60)
            time.sleep(draws.uniform(0, 0.3))
            process.kill()
            assert sum(writer.result() for writer in writers) > 3
        process.wait()
        process, url = serve(index.path)
        check_server(url, index.path, possible)


def test_what_a_kill_at_each_step_leaves_is_cleared_up(index, archive):
    data = archive.files["kind0/photo0.jpg"]
    index.put("kept", [data])
    uncommitted, stranger = stored_path(index.path, "aa1"), stored_path(index.path, "aa2")
    uncommitted.parent.mkdir(exist_ok=True)
    notes = [index.path / "pending" / name for name in ("bb.part", "aa1", index.entry("kept").stored)]
    for path in (*notes, uncommitted, stranger):
        path.write_bytes(data[:100])

    with Index.open(index.path) as while_the_writer_lives:
        while_the_writer_lives.open_disk()
    assert all(path.exists() for path in (*notes, uncommitted))
    index.close()
    with Index.open(index.path) as restarted:
        restarted.open_disk()
        assert restarted.fetch("kept") == data
    assert not any(path.exists() for path in (*notes, uncommitted))
    assert stranger.exists()


def test_a_kill_on_the_way_into_or_out_of_the_trash(index, archive, monkeypatch):
    first, second = archive.files["kind0/photo0.jpg"], archive.files["kind1/photo0.jpg"]
    index.put("a", [first])
    # Once committed, before any note is settled.
    with monkeypatch.context() as killed:
        killed.setattr(Disk, "settle", lambda *_: None)
        index.put("a", [second], trash=True)
        (item,) = index.trashed()
        (index.path / "pending" / item.name).touch()
    index.tidy()
    check_folder(index.path, 2)
    with index.open_trashed(item.name) as file:
        assert (file.read(), index.fetch("a")) == (first, second)

    with monkeypatch.context() as killed:
        killed.setattr(Disk, "settle", lambda *_: None)
        assert index.empty_trash() == 1
    assert stored_path(index.path, item.name).exists()
    index.tidy()
    check_folder(index.path, 1)


def test_a_running_server_clears_up_after_a_killed_update_but_not_its_own_upload(index, archive):
    data = archive.files["kind0/photo0.jpg"]

    def slowly():
        yield data[:-1]
        index.tidy()
        yield data[-1:]

    index.put("a", slowly())
    (index.path / "pending" / "bb.part").write_bytes(data[:100])
    index.tidy()
    assert index.fetch("a") == data
    check_folder(index.path, 1)


def test_an_update_removes_the_partial_files_of_a_killed_one(archive, model, built, tmp_path):
    script = "import os, sys; from evit_base.outputs import atomic_path\n"
    script += "with atomic_path(sys.argv[1]), atomic_path(sys.argv[2]): os.kill(os.getpid(), 9)"
    (unfinished := tmp_path / "new").mkdir()
    (unfinished / ".evit-creating").touch()
    for path, names in (
        (unfinished, ("index.sqlite", "model/model.safetensors")),
        (shutil.copytree(built, tmp_path / "old"), ("vectors.faiss", "vectors.faiss")),
    ):
        subprocess.run([sys.executable, "-c", script, *(path / name for name in names)])
        assert list(path.rglob(".evit-partial-*"))
        update_index(archive.cipher, path, model)
        assert not list(path.rglob(".evit-*"))


def test_a_database_that_cannot_grow_keeps_the_old_file(index, archive):
    first, second = archive.files["kind0/photo0.jpg"], archive.files["kind1/photo0.jpg"]
    index.put("old", [first])
    index._writer._execute("PRAGMA max_page_count = 1")
    with pytest.raises(OSError, match="No space") as caught:
        list(map(index.put, (f"{n:03}" * 1000 for n in range(50)), itertools.repeat([second])))
    assert caught.value.errno == errno.ENOSPC
    assert index.fetch("old") == first
    assert len(index.search(first, 100)) == len(index)
    check_folder(index.path, len(index))


@pytest.mark.thorough
def test_a_really_full_disk(serve, archive, model, tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("a small private file system cannot be mounted here")
    _, url = serve(tmp_path, "--model", model, prefix=mount)
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, verify=False) as client:
        answers = {name: client.put(f"/images/{name}", content=data) for name, data in archive.files.items()}
        stored = [name for name, answer in answers.items() if answer.is_success]
        refused = [name for name, answer in answers.items() if answer.status_code == 507]
        assert stored
        assert refused
        assert len(stored) + len(refused) == len(answers)
        assert "disk is full" in answers[refused[0]].json()["detail"]

        assert client.put(f"/images/{stored[0]}", content=archive.files[refused[-1]]).status_code == 507
        assert all(client.get(f"/images/{name}").content == archive.files[name] for name in stored)
        assert all(client.get(f"/images/{name}").status_code == 404 for name in refused)
        hits = client.post("/search?k=100", content=archive.files[stored[0]]).json()
        assert sorted(hit["id"] for hit in hits) == stored

        assert all(client.delete(f"/images/{name}").status_code == 204 for name in stored)
        assert client.put(f"/images/{refused[0]}", content=archive.files[refused[0]]).status_code == 201
