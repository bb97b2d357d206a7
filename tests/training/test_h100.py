"""What XLA makes of the 8-GPU configs for eight H100s. `make test-slow` installs the compiler."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from evit_jax.training.config import read_config

RECIPES = "paper-arcface", "paper-moco", "vit-arcface", "vit-distil", "vit-moco"


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs make test-slow")
@pytest.mark.parametrize("name", [f"{recipe}-8gpu" for recipe in RECIPES])
def test_the_compiled_loop_never_reaches_the_host_and_wastes_no_card(name):
    command = [sys.executable, "-m", "benchmarks.h100_program", name]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    print(name, output.decode())
    program, config = json.loads(output), read_config(name)
    fused, contrasts = config.model.depth - 1, config.objective == "moco"
    assert (program["loops"], program["host_transfers"]) == (1, 0)
    # One all-reduce is of the gradients. The other, once a dispatch, is the hosts' agreement on its length.
    calls = {"fmhaSoftmax": fused * (1 + contrasts), "fmhaSoftmaxBackward": fused, "all-reduce": 2}
    assert program["calls"] == calls | (
        {"all-gather": 1 + config.moco.shuffle_key_huffman} if contrasts else {}
    )
    assert program["product_gflop"]["f32"] < 0.01 * program["product_gflop"]["bf16"]
    # Copying the tokens even once in each layer would come to more than this. Weights are counted apart.
    tokens_mb = config.batch_size // 8 * (config.model.blocks + 1) * config.model.width * 2 / 1e6
    assert program["copied_mb"].get("bf16", 0) < config.model.depth * tokens_mb
    assert program["temporaries_mb"] < 4000
    assert program["estimate_mb"] == pytest.approx(program["memory_mb"], rel=0.3)
