"""What one step asks of a cluster, as a Markdown table. It is computed, not measured.

python -m benchmarks.cluster_arithmetic
"""

import jax
import numpy as np

from evit_jax.experiments.plan import READING
from evit_jax.training.config import read_config
from evit_jax.training.log import step_flops
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS

# Assumed rates, each a second. docs/clusters.md gives them in words.
ACCELERATOR_FLOPS = 0.3 * 989e12
LINK_BYTES, NETWORK_BYTES = 450e9, 50e9
PER_HOST, PER_ACCELERATOR = 8, 64


def row(name: str, accelerators: int) -> list[str]:
    batch, hosts = accelerators * PER_ACCELERATOR, accelerators // PER_HOST
    config = read_config(name, [f"batch_size={batch}"])
    example = np.zeros((1, BLOCKS, LENGTHS), np.uint8), np.zeros((1, HUFFMAN), np.int32)
    weights = jax.eval_shape(config.model.build().init, jax.random.key(0), *example)["params"]
    gradients = 4 * sum(leaf.size for leaf in jax.tree.leaves(weights))
    keys = 4 * batch * config.model.width * (config.objective == "moco")
    # A ring sends nearly all of an array twice to sum it, and once to gather it.
    sent = 2 * gradients + keys
    compute = step_flops(config) / accelerators / ACCELERATOR_FLOPS
    seconds = {
        "compute": compute,
        "exchange": sent * ((1 - 1 / PER_HOST) / LINK_BYTES + (1 - 1 / hosts) / NETWORK_BYTES),
        "reading": PER_ACCELERATOR * (2 if config.objective_config.neighbours else 1) / READING,
    }
    limit = max(("compute", "exchange"), key=seconds.__getitem__)
    sizes = [f"{step_flops(config) / 1e12:.3g}", f"{sent / 1e6:.0f}"]
    times = [f"{time * 1e3:.2f}" for time in seconds.values()]
    return [f"`{name}`", str(accelerators), *sizes, *times, limit]


def main() -> None:
    header = ["Config", "Accelerators", "TFLOP", "MB sent", "Compute", "Exchange", "Reading, if streamed"]
    header += ["Runs out first"]
    rows = [
        row(name, count)
        for name in ("paper-moco", "vit-arcface-gpu", "compact-arcface")
        for count in (8, 256)
    ]
    for cells in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
