"""How fast tf.data delivers batches, and in how much memory, from each kind of store in the page cache.

python -m benchmarks.input_rate FEATURES.npz SCRATCH

The peer is TFDS's own data source, reading random rows of the same dataset.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import input_pipeline
from input_pipeline import tfds_store
from input_pipeline.records import Catalogue
from input_pipeline.sampler import batch_positions
from input_pipeline.shards import Chunk, Shard
from input_pipeline.store import open_features

BATCH = 128
FILES = 8


def write_copies(features: str, out: Path, copies: int, compress: bool) -> None:
    """`copies` of each row, in as many files as `evit extract` makes of Corel10K."""
    store = open_features(features)
    size = len(store.catalogue.ids)

    def chunks(rows: np.ndarray) -> Iterator[Chunk]:
        for numbers in np.array_split(rows, len(rows) // BATCH):
            ids = np.array([f"{number:032d}.jpg" for number in numbers])
            catalogue = Catalogue(ids, (numbers % 2).astype(str), None, numbers - numbers[0])
            yield Chunk(catalogue, store.read(numbers % size), store.tags)

    for index, rows in enumerate(np.array_split(np.arange(copies * size), FILES)):
        tfds_store.write(out, chunks(rows), "0" * 12, Shard(index, FILES), compress)


def ours(path: Path, steps: int) -> tuple[float, float, float]:
    """After one epoch: rows a second, microseconds of CPU a row, and the peak megabytes."""
    epoch = input_pipeline.dataset(path, None, BATCH, drop_remainder=True)
    for _ in epoch:
        pass
    start, cpu = time.perf_counter(), time.process_time()
    rows = sum(len(batch["row"]) for batch in epoch.repeat().take(steps).as_numpy_iterator())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return rows / (time.perf_counter() - start), 1e6 * (time.process_time() - cpu) / rows, peak


def peer(folder: Path, steps: int) -> float:
    import tensorflow_datasets as tfds

    source = tfds.builder_from_directory(folder).as_data_source(split="train")
    source[0]
    start = time.perf_counter()
    for step in range(steps):
        examples = source.__getitems__(batch_positions(0, step, len(source), BATCH).tolist())
        np.stack([example["lengths"] for example in examples])
    return steps * BATCH / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features")
    parser.add_argument("scratch", type=Path, help="keeps the datasets, to be used again")
    parser.add_argument("--copies", type=int, default=10, help="of each row, in the larger dataset")
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    datasets = {
        "TFDS": (1, False),
        f"TFDS x{args.copies}": (args.copies, False),
        "TFDS compressed": (1, True),
    }
    # A fresh process for each measurement, so that each has a peak of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, settings in datasets.items():
            if not (args.scratch / name).exists():
                pool.submit(write_copies, args.features, args.scratch / name, *settings).result()
        theirs = pool.submit(peer, args.scratch / "TFDS", max(args.steps // 10, 1)).result()
        print(f"TFDS's data source: {theirs:,.0f} rows a second")
        for name, path in {".npz": args.features, **{name: args.scratch / name for name in datasets}}.items():
            rate, cpu, peak = pool.submit(ours, path, args.steps).result()
            print(
                f"{name}: {rate:,.0f} ({rate / theirs:.1f}x), {cpu:.0f} us of CPU a row, peak {peak:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
