"""What the host does for one training step at batch 512: CPU time, bytes sent, and Python calls.

python -m benchmarks.host_cost [FEATURES] [--set parallel=pmap] [--set feed=stream]

It runs `evit.train` on MoCo with neighbours, which sends the most row numbers. The ViT is so small that a
CPU takes a step about as soon as an accelerator takes the paper's. The time and the calls are those of the
loop's own thread, so they leave out the arithmetic, and tf.data's threads under `feed=stream`.
Without FEATURES the rows are random.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from unittest import mock

import jax
import numpy as np

from evit_jax import read_config, train
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Catalogue, Features, Tags
from input_pipeline.store import ArrayStore

# The steps that are left to compile and settle, then timed, and then counted: counting takes time.
STAGE = 400
SETTINGS = f"""
    batch_size=512 steps={3 * STAGE + 200} checkpoint_every=10000 validation.fraction=0 optimiser.name=sgd
    model.width=4 model.depth=1 model.heads=1 model.mlp=2 model.huffman_width=2 model.blocks=1
    model.closing_share=0 model.precondition=false model.huffman_noise=0 model.batching=whole
    moco.queue_size=512 moco.batch_negatives=false optimiser.learning_rate=0
"""
TARGETS = {"cpu_ms": 0.3, "kilobytes": 8, "python_calls": 60}


def random_store(rows: int = 2000) -> ArrayStore:
    random, numbers = np.random.default_rng(0), np.arange(rows)
    lengths = random.integers(0, 9, (rows, BLOCKS, LENGTHS), np.uint8)
    features = Features(lengths, random.integers(0, 99, (rows, HUFFMAN), np.int32))
    return ArrayStore(Catalogue(numbers.astype(str), None, None, numbers), features, Tags("shuffled", 100))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", nargs="?")
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    args = parser.parse_args()
    totals, marks, send = Counter(), {}, jax.make_array_from_process_local_data

    def counted_send(sharding, tree):
        totals["bytes"] += sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
        return send(sharding, tree)

    def count_call(frame, event, argument):
        totals[event] += 1

    def mark(step, metrics):
        marks[step] = Counter(totals, seconds=time.thread_time())
        sys.setprofile(count_call if 2 * STAGE <= step < 3 * STAGE else None)

    config = read_config("vit-small-moco", [*SETTINGS.split(), *args.set])
    with (
        tempfile.TemporaryDirectory() as workdir,
        mock.patch("jax.make_array_from_process_local_data", counted_send),
    ):
        train(config, args.features or random_store(), workdir, callback=mark)
    timed, counted = marks[2 * STAGE] - marks[STAGE], marks[3 * STAGE] - marks[2 * STAGE]
    found = {
        "cpu_ms": 1e3 * timed["seconds"] / STAGE,
        "kilobytes": timed["bytes"] / 1e3 / STAGE,
        "python_calls": counted["call"] / STAGE,
        "built_in_calls": counted["c_call"] / STAGE,
    }
    print(json.dumps({name: round(value, 3) for name, value in found.items()} | {"targets": TARGETS}))
    sys.exit(any(found[name] >= most for name, most in TARGETS.items()))


if __name__ == "__main__":
    main()
