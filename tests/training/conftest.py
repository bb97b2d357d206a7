"""Small synthetic features, and runs on them."""

import json
import os
import shutil
import socket
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from evit_jax.training.config import read_config
from input_pipeline.records import Catalogue, Features, Tags
from input_pipeline.store import ArrayStore, write_npz
from tests.training.linear import LinearConfig

TINY = Path(__file__).with_name("tiny.toml")


@pytest.fixture(scope="session")
def make_store():
    """Features whose classes differ in their mean code lengths. Views follow the photos."""

    def make(sizes=(16, 16, 16, 16), *, views=0, splits=None, labelled=True, scheme="paper", seed=0):
        # NumPy promises that this generator's stream never changes, which the golden run relies on.
        random = np.random.RandomState(seed)
        photos = np.tile(np.arange(sum(sizes)), 1 + views)
        classes = np.repeat(np.arange(len(sizes)), sizes)[photos]
        means = random.randint(0, 3, (len(sizes), 1, 128))[classes] + random.randint(
            0, 5, (len(photos), 1, 128)
        )
        lengths = (means + random.randint(0, 3, (len(photos), 384, 128))).astype(np.uint8)
        catalogue = Catalogue(
            np.array([f"{row:04}.jpg" for row in range(len(photos))]),
            classes.astype(str) if labelled else None,
            None if splits is None else np.asarray(splits)[photos],
            photos,
        )
        huffman = random.randint(0, 99, (len(photos), 522)).astype(np.int32)
        return ArrayStore(catalogue, Features(lengths, huffman), Tags(scheme, 100))

    return make


@pytest.fixture(scope="session")
def store(make_store):
    return make_store()


@pytest.fixture(scope="session")
def features_file(store, tmp_path_factory):
    path = tmp_path_factory.mktemp("features") / "features.npz"
    write_npz(path, store.catalogue, store.features, store.tags)
    return path


@pytest.fixture(scope="session")
def tiny_file():
    return TINY


@pytest.fixture(scope="session")
def experiment_file():
    return TINY.with_name("two_stages.toml")


@pytest.fixture(scope="session")
def tiny():
    """The config of tiny.toml, with `--set` changes."""
    return lambda *overrides: read_config(TINY, overrides)


@pytest.fixture(scope="session")
def linear(tiny):
    """`tiny` with an encoder of one layer, and no validation."""
    return partial(tiny, f"model.kind={LinearConfig.kind}", "validation.fraction=0")


@pytest.fixture(scope="session")
def unbroken(tiny, store, tmp_path_factory):
    """A finished run of tiny.toml. Tests must not change it."""
    from evit_jax.training.loop import Outcome, train

    workdir = tmp_path_factory.mktemp("unbroken")
    assert train(tiny(), store, workdir, profile=True) == Outcome(8)
    return workdir


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "finished")


@pytest.fixture(scope="session")
def log_of():
    """The whole lines of a workdir's log."""

    def read(workdir):
        path = Path(workdir, "metrics.jsonl")
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    return read


@pytest.fixture(scope="session")
def wait_for():
    """Polls until a condition holds."""

    def wait(condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.005)

    return wait


@pytest.fixture(scope="session")
def free_port():
    def find():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return server.getsockname()[1]

    return find


@pytest.fixture(scope="session")
def host_environment():
    """For a real process with one device, which no scheduler around the suite can draw into a cluster."""
    own = {
        name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "TPU_", "JOB_"))
    }
    return own | {"JAX_NUM_CPU_DEVICES": "1"}


@pytest.fixture
def dry_run(evit):
    def run(target, *arguments):
        result = evit("launch", target, "--dry-run", *arguments)
        assert result.status == 0, result.err
        return result.out

    return run


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a shell script on PATH, and returns a function that lists the arguments of each of its calls."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)

    def make(name, body=""):
        path, calls = tmp_path / name, tmp_path / f"{name}.calls"
        path.write_text(f"#!/bin/bash\nprintf '%s\\0' \"$@\" END >> {calls}\n{body}\n")
        path.chmod(0o755)
        calls.touch()
        return lambda: [call.split("\0")[:-1] for call in calls.read_text().split("END\0")[:-1]]

    # A real client would look for its cluster.
    make("sinfo")
    return make
