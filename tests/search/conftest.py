"""A small archive, a model fitted to it, and servers on loopback."""

import asyncio
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import httpx
import numpy as np
import pytest
import uvicorn
from PIL import ExifTags, Image
from selenium import webdriver

from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import OwnerKey, generate_key
from evit_jax.cipher.stored import opaque_id
from evit_jax.client.sealed.update import update_sealed_index
from evit_jax.jpeg.walker import read_features
from evit_jax.models.histogram import HistogramConfig
from evit_jax.models.model import Model
from evit_jax.models.saved import save_model
from evit_jax.search.index import Index
from evit_jax.search.server import create_app
from evit_jax.search.update import update_index
from evit_jax.search.web import configured
from input_pipeline.records import Features, Tags


class Archive(NamedTuple):
    """Ids are the photos' own relative paths. Tests must not change any of it."""

    photos: Path
    cipher: Path
    key_file: Path
    key: OwnerKey
    files: dict[str, bytes]


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv("EVIT_TOKEN", raising=False)


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    """Those between a client's retries, and the two of 0.1 s with which uvicorn shuts down."""
    monkeypatch.setattr("evit_jax.client.connection._LONGEST_PAUSE", 0.01)
    hurried = vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)}
    monkeypatch.setattr("uvicorn.server.asyncio", SimpleNamespace(**hurried))


@pytest.fixture(scope="session")
def archive(tmp_path_factory, photo_folder):
    root = tmp_path_factory.mktemp("archive")
    key, files = generate_key(root / "key"), {}
    for photo in sorted(photo_folder.rglob("*.jpg")):
        name = photo.relative_to(photo_folder).as_posix()
        files[name] = encrypt_bytes(
            photo.read_bytes(), key, name, mtime_ns=photo.stat().st_mtime_ns, scheme="shuffled"
        )
        (root / "cipher" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "cipher" / name).write_bytes(files[name])
    return Archive(photo_folder, root / "cipher", root / "key", key, files)


@pytest.fixture(scope="session")
def fit_model(archive, tmp_path_factory):
    """Saves a small histogram model, so that nothing here depends on the packaged weights."""
    features = Features(*map(np.stack, zip(*map(read_features, archive.files.values()), strict=True)))

    def fit(width=16, quality=None):
        config, folder = HistogramConfig(width=width), tmp_path_factory.mktemp("model")
        save_model(
            Model(config, {"statistics": config.fit_statistics(features)}, Tags("shuffled", quality)), folder
        )
        return folder

    return fit


@pytest.fixture(scope="session")
def model(fit_model):
    return fit_model()


@pytest.fixture(scope="session")
def built(archive, model, tmp_path_factory):
    """An index of the archive. Tests must not change it."""
    folder = tmp_path_factory.mktemp("built") / "index"
    update_index(archive.cipher, folder, model)
    return folder


@pytest.fixture(scope="session")
def _compiled(built):
    with Index.open(built) as index:
        index.compile()
        return index.embedder


@pytest.fixture
def index(tmp_path, _compiled):
    """An empty index, which borrows an embedder that is already compiled."""
    with Index.open(tmp_path / "index", _compiled.model, create=True) as index:
        index.embedder = _compiled
        yield index


@pytest.fixture
def full_index(index, archive):
    """An index that holds the archive's files itself."""
    for name, data in archive.files.items():
        index.put(name, [data])
    return index


@pytest.fixture
def rot():
    """Changes four bytes near the end of a file, where only a digest or the key can tell."""

    def change(path):
        data = path.read_bytes()
        path.write_bytes(data[:-40] + bytes(byte ^ 1 for byte in data[-40:-36]) + data[-36:])

    return change


@contextmanager
def _listening(app):
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        server = uvicorn.Server(configured(app, log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def host():
    """Runs an ASGI application in a thread, and returns its URL."""
    with ExitStack() as stack:
        yield lambda app: stack.enter_context(_listening(app))


@pytest.fixture
def url(index, host):
    """A server with no token over `index`."""
    return host(create_app(index))


@pytest.fixture
def http(url):
    # Loading the certificate authorities would take longer than most tests' requests.
    with httpx.Client(base_url=url, verify=False) as client:
        yield client


@pytest.fixture
def owner(index, host):
    """A client with a token, at a server over `index` that therefore erases what it is told to."""
    url = host(create_app(index, {"owner": True}))
    with httpx.Client(base_url=url, headers={"Authorization": "Bearer owner"}, verify=False) as client:
        yield client


@pytest.fixture
def serve():
    """Starts `evit serve` as a process of its own on a free port, and returns it with its URL."""
    processes = []

    def start(*arguments, prefix=()):
        command = [*prefix, sys.executable, "-m", "evit_jax", "serve", "--port", "0", *map(str, arguments)]
        processes.append(process := subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        said = ""
        for line in process.stderr:
            if found := re.match(r"serving \d+ images at (\S+)", line):
                return process, found[1]
            said += line
        pytest.fail(f"the server did not start: {said}")

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    """Gives the test a client's memory and cache of its own, and returns a function that wipes them."""
    for name in ("STATE", "CACHE"):
        monkeypatch.setenv(f"XDG_{name}_HOME", str(tmp_path / "home" / name))
    return lambda: shutil.rmtree(tmp_path / "home", ignore_errors=True)


class Vault:
    """Photos, their sealed files and their sealed index. `search` and `update` begin those commands."""

    def __init__(self, root):
        self.photos, self.cipher, self.index = root / "photos", root / "vault", root / "photos.index"
        self.key_file, self.key, self.names = root / "owner.key", generate_key(root / "owner.key"), []
        self.search = "search", self.index, "--key", self.key_file, "--json"
        self.update = "index", self.cipher, self.index, "--key", self.key_file
        self.cipher.mkdir()

    def file(self, name):
        return self.cipher / opaque_id(self.key, name)

    def put(self, name, picture, year=2021, **options):
        path, time = self.photos / name, int(datetime(year, 6, 30).timestamp()) * 10**9
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, **options)
        os.utime(path, ns=(time, time))
        self.file(name).write_bytes(
            encrypt_bytes(path.read_bytes(), self.key, name, mtime_ns=time, scheme="sealed")
        )
        self.names.append(name)


@pytest.fixture
def vault(tmp_path, new_machine, make_photo, tiny_siglip):
    return _six_photos(tmp_path, make_photo, tiny_siglip)


@pytest.fixture(scope="session")
def shared_vault(tmp_path_factory, make_photo, tiny_siglip):
    """`vault`, for tests that change nothing in it."""
    return _six_photos(tmp_path_factory.mktemp("vault"), make_photo, tiny_siglip)


def _six_photos(root, make_photo, model):
    vault, exif = Vault(root), Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2019:07:04 10:30:00"
    for kind, name in enumerate(("2021/a.jpg", "2021/b.jpg", "2021/[x]/c.jpg")):
        vault.put(name, make_photo(kind))
    vault.put("2021-copies/a.jpg", make_photo(0))
    vault.put("old/Café.jpg", make_photo(3), year=2020)
    vault.put("old/taken.jpg", make_photo(4, size=(900, 1200)), exif=exif)
    update_sealed_index(vault.cipher, vault.index, vault.key, model)
    return vault


@pytest.fixture
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not chromium or not driver:
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in ("headless", "disable-gpu", "disable-background-networking", "disable-component-update"):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome
