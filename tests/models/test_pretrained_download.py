"""Downloads, with the hub's own client, from a small hub on loopback."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from evit_base.errors import EvitError
from evit_jax.models.pretrained import load_pretrained, published

COMMIT = "c0" * 20
SCRIPT = """
import sys
from evit_jax.models.pretrained.published import PUBLISHED, Published
PUBLISHED["dinov2"] = {model!r}
try:
    from evit_jax.models.pretrained import load_pretrained
    print(load_pretrained("dinov2").name)
except ValueError as error:
    print(error)
"""


@pytest.fixture
def model(tiny_dinov2):
    sums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in tiny_dinov2.iterdir()}
    return published.Published("someone/tiny", COMMIT, 1, sums)


@pytest.fixture
def hub(tiny_dinov2, model, tmp_path):
    """`hub.load()` opens dinov2 in a new process, and gives its name or its error."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append(self.path)
            name = self.path.removeprefix(f"/someone/tiny/resolve/{COMMIT}/")
            found = name in model.checksums and not server.blocked
            content = (tiny_dinov2 / name).read_bytes() if found else b""
            self.send_response(200 if found else 403)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    def load(**settings):
        plain = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-c", SCRIPT.format(model=model)]
        return subprocess.check_output(command, env=plain | settings | {"no_proxy": "*"}, text=True).strip()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.blocked, server.load = [], False, load
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_it_downloads_once_and_a_changed_file_is_refused_until_it_is_deleted(hub, tmp_path):
    assert hub.load() == "dinov2"
    assert hub.requests
    hub.requests.clear()
    (path,) = tmp_path.glob("hub/*/snapshots/*/model.safetensors")
    path.chmod(0o600)
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    assert f"does not have the published checksum: delete {path.resolve()}," in hub.load()
    assert not hub.requests
    path.resolve().unlink()
    assert hub.load() == "dinov2"


@pytest.mark.parametrize(("offline", "cause"), [("1", "HF_HUB_OFFLINE is set"), ("0", "did not send it")])
def test_offline_or_blocked_it_says_what_to_do(hub, offline, cause):
    hub.blocked = True
    (line,) = hub.load(HF_HUB_OFFLINE=offline).splitlines()
    assert cause in line
    assert f"hf download someone/tiny --revision {COMMIT} --local-dir FOLDER" in line
    assert bool(hub.requests) == (offline == "0")


def test_a_copy_of_the_published_files_has_their_name_and_needs_no_extra(model, tiny_dinov2, monkeypatch):
    monkeypatch.setitem(published.PUBLISHED, "dinov2", model)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert load_pretrained(tiny_dinov2).name == "dinov2"
    with pytest.raises(EvitError, match=r"pip install 'evit-jax\[pretrained\]'"):
        load_pretrained("dinov2")


def test_a_large_file_is_hashed_again_only_when_it_changes(tmp_path, monkeypatch):
    reads, digest, path = [], hashlib.file_digest, tmp_path / "large"
    monkeypatch.setattr(hashlib, "file_digest", lambda *arguments: reads.append(1) or digest(*arguments))
    monkeypatch.setattr(published, "LARGE_BYTES", 3)
    path.write_bytes(b"first")
    assert published.checksum(path) == published.checksum(path) == hashlib.sha256(b"first").hexdigest()
    assert len(reads) == 1
    (other := tmp_path / "other").write_bytes(b"other")
    shutil.copystat(path, other)
    other.replace(path)
    assert published.checksum(path) == hashlib.sha256(b"other").hexdigest()
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert published.checksum(path) == hashlib.sha256(b"other").hexdigest()
