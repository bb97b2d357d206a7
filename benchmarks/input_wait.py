"""How long training waits for input, beside the same step on a batch that never leaves the device.

python -m benchmarks.input_wait FEATURES [FEATURES ...] [--config compact-arcface] [--steps 200]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from evit_jax.training.config import Config, read_config
from evit_jax.training.data.examples import fit_statistics, training_examples
from evit_jax.training.data.feed import host_batches
from evit_jax.training.data.holdout import photos_in
from evit_jax.training.data.summaries import with_summaries
from evit_jax.training.loop import train
from evit_jax.training.parallel import make_parallel
from evit_jax.training.state import initial_state
from input_pipeline.store import open_features

LINES = 5


def resident_rate(config: Config, features: str) -> float:
    """Images a second with no input and no loop."""
    store, parallel = open_features(features), make_parallel(config)
    examples = training_examples(config, store, photos_in(store.catalogue, "train"))
    state = initial_state(config, len(examples.classes), fit_statistics(examples, store))
    examples = with_summaries(examples, store, state.statistics)
    batch = parallel.place_batch(next(host_batches(examples, store, range(1))))
    state = parallel.place_state(state)
    state, _ = jax.block_until_ready(parallel.step(state, batch))
    start = time.perf_counter()
    for _ in range(config.steps):
        state, _ = parallel.step(state, batch)
    jax.block_until_ready(state)
    return config.steps * config.batch_size / (time.perf_counter() - start)


def loop_rates(config: Config, features: str, workdir: Path) -> tuple[float, float]:
    """Images a second and the share of time spent waiting, after the line that includes compiling."""
    train(config, features, workdir)
    lines = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()[1:]]
    times = np.array([1 / line["images_per_second"] for line in lines])
    return 1 / times.mean(), float(np.average([line["input_wait_share"] for line in lines], weights=times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="+")
    parser.add_argument("--config", default="compact-arcface")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    settings = [f"steps={args.steps}", f"log_every={args.steps // LINES}", "validation.fraction=0"]
    config = read_config(args.config, settings)
    with tempfile.TemporaryDirectory() as scratch:
        jax.config.update("jax_compilation_cache_dir", f"{scratch}/compiled")
        resident = resident_rate(config, args.features[0])
        print(f"resident batch: {resident:,.0f} images/s", flush=True)
        for number, features in enumerate(args.features):
            rate, waiting = loop_rates(config, features, Path(scratch, str(number)))
            print(
                f"{features}: {rate:,.0f} images/s ({rate / resident:.2f}x), waiting {waiting:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
