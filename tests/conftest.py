"""Settings and fixtures for the whole suite."""

import gc
import logging
import os
import tempfile
import uuid
from contextlib import ExitStack
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from evit_base import outputs
from evit_jax.cli.main import main
from tests import tiny_pretrained

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
# The models here are tiny, so compiling takes far longer than running.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# These two cut what is left of that time to a quarter. XLA aborts on a flag that it no longer has.
if version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
# Naming where each operation came from takes a third of the time of tracing and lowering.
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
os.environ["FLAX_PROFILE"] = "false"
# One cache for every worker, subprocess and later run.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ.pop("EVIT_PLUGINS", None)
os.environ["NO_GCE_CHECK"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# What a client remembers and caches stays out of the user's home. Downloaded weights are still found.
os.environ.setdefault(
    "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser())
)
_HOME = tempfile.TemporaryDirectory(prefix="evit-tests-")
os.environ["XDG_STATE_HOME"] = f"{_HOME.name}/state"
os.environ["XDG_CACHE_HOME"] = f"{_HOME.name}/cache"
# Tracing makes millions of small objects, and each full collection walks all of JAX, TensorFlow and PyTorch.
gc.set_threshold(100_000, 20, 100)


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(outputs, "_wait_for_disk", lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def _shapes_traced_once():
    """`load_model` traces the encoder to check the weights' shapes, and the tests load a few models often."""
    from evit_jax.models import encoder

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoder, "variable_shapes", cache(encoder.variable_shapes))
        yield


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def evit(capsys):
    """Runs a command in this process and returns its status and output."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def _plain_loggers():
    """Undoes `main`'s logging set-up, whose handler holds the stream of a test that has ended."""
    yield
    for name in ("evit_jax", "input_pipeline"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True


@pytest.fixture(autouse=True)
def _fresh_memory(monkeypatch):
    """Another test's server may have had the same port, and a sealed index."""
    monkeypatch.setenv("XDG_STATE_HOME", f"{_HOME.name}/{uuid.uuid4()}")


@pytest.fixture
def piped():
    """Gives a short text the path of a pipe, as a shell's `<(...)` does."""
    with ExitStack() as stack:

        def pipe(text):
            reading, writing = os.pipe()
            stack.callback(os.close, reading)
            with open(writing, "w") as file:
                file.write(text)
            return f"/dev/fd/{reading}"

        yield pipe


@pytest.fixture(scope="session")
def shared_data():
    """Returns a folder of the public data beside the checkout, or skips the test."""

    def folder(name):
        path = Path(__file__).parents[2] / "shared" / "data" / name
        if not path.is_dir():
            pytest.skip(f"../shared/data/{name} is absent")
        return path

    return folder


@pytest.fixture(scope="session")
def make_photo():
    """Draws a textured picture. Pictures of one `kind` look alike; `seed` tells them apart."""

    @lru_cache(64)
    def draw(kind, seed, size):
        style, own = np.random.default_rng([0, kind]), np.random.default_rng([1, kind, seed])
        picture = np.zeros((size[1], size[0], 3))
        for cells in (3, 8, 20, 50, 120):
            shape = (int(cells * style.uniform(0.5, 2)), int(cells * style.uniform(0.5, 2)), 3)
            noise = Image.fromarray(own.integers(0, 256, shape, dtype=np.uint8))
            layer = np.asarray(noise.resize(size, Image.Resampling.BICUBIC)) - 127.5
            picture += layer @ style.normal(0, style.uniform(0.03, 0.3), (3, 3)) * own.uniform(0.7, 1.3)
        return Image.fromarray(np.clip(picture + 128, 0, 255).astype(np.uint8))

    return lambda kind=0, seed=0, size=(240, 160): draw(kind, seed, tuple(size)).copy()


@pytest.fixture(scope="session")
def photo_folder(tmp_path_factory, make_photo):
    """24 JPEGs, `kind<k>/photo<n>.jpg`, six of each of four kinds. Tests must not change it."""
    folder = tmp_path_factory.mktemp("photos")
    for kind in range(4):
        (folder / f"kind{kind}").mkdir()
        for seed in range(6):
            make_photo(kind, seed).save(folder / f"kind{kind}" / f"photo{seed}.jpg", quality=90)
    return folder


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    """A SigLIP folder with tiny random weights, and vectors of 32. Tests must not change it."""
    return tiny_pretrained.write_siglip(tmp_path_factory.mktemp("tiny-siglip"))


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """A DINOv2 folder with tiny random weights, and vectors of 32. Tests must not change it."""
    return tiny_pretrained.write_dinov2(tmp_path_factory.mktemp("tiny-dinov2"))
