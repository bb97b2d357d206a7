import dataclasses
from pathlib import Path

import numpy as np
import pytest

from evit_jax.baseline.checkpoints import state_model
from evit_jax.objectives.objective import Batch
from evit_jax.training.config import read_config
from input_pipeline.records import Catalogue, Features, Tags
from input_pipeline.store import write_npz

PARITY = Path(__file__).parent / "parity"
KINDS = {"moco": "unsupervised", "arcface": "supervised"}


@pytest.fixture(scope="session")
def expected():
    return dict(np.load(PARITY / "expected.npz"))


@pytest.fixture(params=KINDS)
def objective(request):
    return request.param


@pytest.fixture
def their_state():
    """Returns the baseline's state dict for an objective."""
    return lambda objective: dict(np.load(PARITY / f"{KINDS[objective]}.npz"))


@pytest.fixture
def parity_run(objective, their_state, expected):
    """The config, model and batch with which the baseline took its three steps."""
    model = state_model(their_state(objective))
    model = dataclasses.replace(model, config=dataclasses.replace(model.config, dropout=0.0))
    constant = ["optimiser.learning_rate=0.05", "optimiser.warmup=0", "optimiser.decay=constant"]
    fixed = ["augment.swap=0", "augment.splice=0", "moco.shuffle_key_huffman=false"]
    config = read_config(f"baseline-{objective}", ["batch_size=4", "moco.queue_size=16", *constant, *fixed])
    batch = Batch(
        np.stack([expected["lengths"], expected["lengths_view2"]], axis=1),
        np.stack([expected["huffman"]] * 2, axis=1),
        expected["labels"].astype(np.int32),
        expected["labels"].astype(np.int32)[:, None],
    )
    return dataclasses.replace(config, model=model.config), model, batch


@pytest.fixture
def make_features(tmp_path):
    """Writes 24 images of 3 classes, half of them test rows, and returns the file's path."""

    def write(scheme="paper", labelled=True):
        random, rows = np.random.default_rng(0), np.arange(24)
        lengths = random.integers(0, 5, (3, 1, 128))[rows % 3] + random.integers(0, 4, (24, 384, 128))
        labels, splits = (rows % 3).astype(str), np.where(rows < 12, "train", "test")
        catalogue = Catalogue(rows.astype(str), labels if labelled else None, splits, rows)
        path = tmp_path / f"{scheme}.npz"
        write_npz(path, catalogue, Features(lengths, random.integers(0, 500, (24, 522))), Tags(scheme))
        return path

    return write


@pytest.fixture(scope="session")
def refused():
    """Checks that a command failed with one line, which holds `words`."""

    def check(outcome, words):
        assert outcome.status == 1
        assert outcome.err.count("\n") == 1
        assert words in outcome.err

    return check
