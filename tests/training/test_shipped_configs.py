"""Each shipped config means what it meant when it was released: the same fields, and the same losses."""

import hashlib
import json
from pathlib import Path

import jax
import numpy as np
import pytest

from evit_jax import read_config, train
from evit_jax.experiments.design import Dataset, Run
from evit_jax.training.config import flat_fields
from input_pipeline.records import Catalogue, Features, Tags
from input_pipeline.store import ArrayStore

GOLDEN = Path(__file__).parents[1] / "golden" / "training"
CONFIGS = json.loads((GOLDEN / "shipped-configs.json").read_text())
FIELDS = json.loads((GOLDEN / "shipped-fields.json").read_text())
TINY = {
    "vit": "width=8 depth=2 heads=1 mlp=8 huffman_width=8",
    "compact": "width=16 depth=1 mlp=16 blocks=8 block_width=8 summary=8 matryoshka=[8]",
    "histogram": "width=8",
}
SHORT = "steps=3 batch_size=4 log_every=1 moco.queue_size=12 validation.fraction=0"


def tiny_store():
    # NumPy promises that this generator's stream never changes.
    random, photos = np.random.RandomState(0), np.arange(48) % 40
    lengths = random.randint(0, 4, (4, 1, 128))[photos % 4] + random.randint(0, 4, (40, 1, 128))[photos]
    lengths = (lengths + random.randint(0, 3, (48, 384, 128))).astype(np.uint8)
    catalogue = Catalogue(np.arange(48).astype(str), (photos % 4).astype(str), None, photos)
    features = Features(lengths, random.randint(0, 99, (48, 522)).astype(np.int32))
    return ArrayStore(catalogue, features, Tags("paper", 100))


@pytest.mark.parametrize("name", FIELDS)
def test_a_shipped_name_resolves_as_it_did_but_for_mocos_corrections(name):
    now = flat_fields(read_config(name))
    changed = {field: now[field] for field, value in FIELDS[name].items() if now[field] != value}
    if name.startswith("paper-moco"):
        assert changed == {"moco.shuffle_key_huffman": True, "moco.mask_own_keys": True}
    else:
        assert changed == ({"moco.mask_own_keys": True} if name == "compact-moco" else {})


def case(name):
    """CI trains every recipe, and one of them on every line of hardware."""
    slow = name.endswith(("gpu", "tpu")) and not name.startswith("vit-moco")
    quick = name in ("compact-arcface-open", "histogram")
    return pytest.param(name, marks=[pytest.mark.slow] * slow + [pytest.mark.thorough] * (not quick))


@pytest.mark.parametrize("name", list(map(case, CONFIGS)))
def test_a_shipped_config_keeps_its_fields_and_its_losses(name, log_of, tmp_path):
    config, then = read_config(name).uncorrected, CONFIGS[name]
    assert flat_fields(config) | then["fields"] == flat_fields(config)
    sizes = [f"model.{size}" for size in TINY[config.model.kind].split()]
    short = read_config(name, [*sizes, *SHORT.split()]).uncorrected
    train(short, tiny_store(), tmp_path, devices=jax.devices()[:1])
    tolerance = 2e-2 if config.dtype == "bfloat16" else 5e-4
    assert [line["loss"] for line in log_of(tmp_path)] == pytest.approx(then["losses"], rel=tolerance)


def test_a_sweep_finds_the_runs_that_it_finished():
    """A run's folder is named by its config, so a new field must not rename it."""
    fields = CONFIGS["paper-moco"]["fields"]
    free = ("log_every", "peak_tflops", "checkpoint_every", "keep_checkpoints")
    decisive = {name: fields[name] for name in fields if name not in free}
    digest = hashlib.sha256(json.dumps([decisive, "data", None], sort_keys=True).encode()).hexdigest()
    assert (
        Run(read_config("paper-moco").uncorrected, Dataset("", "data", None)).name
        == f"vit-moco-{digest[:10]}"
    )
