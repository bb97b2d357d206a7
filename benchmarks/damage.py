"""What finding damage costs: each job with its check, and with the check taken out, by turns.

python -m benchmarks.damage FEATURES.npz
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq

from evit_jax.evaluation.embed import embed
from evit_jax.evaluation.files import read_embeddings, write_embeddings
from evit_jax.features.source import stream_features
from evit_jax.models import saved
from evit_jax.models.saved import PACKAGED, load_model

Job = Callable[[], object]


def compare(name: str, checked: Job, unchecked: Job, repeats: int) -> None:
    """Prints a row of the table, from the best of `repeats` runs after one that warms up."""
    checked()
    best = [float("inf")] * 2
    for _ in range(repeats):
        for side, job in enumerate((checked, unchecked)):
            start = time.perf_counter()
            job()
            best[side] = min(best[side], time.perf_counter() - start)
    print(f"| {name} | {best[0]:.3f} s | {best[1]:.3f} s | {best[0] / best[1]:.2f}x |", flush=True)


def under(change: Callable[[], AbstractContextManager], job: Job) -> Job:
    def run() -> None:
        with change():
            job()

    return run


def no_zip_check() -> AbstractContextManager:
    return patch("input_pipeline.archives._read_to_end", lambda _: None)


def features(path: Path, scratch: Path, repeats: int) -> None:
    def read() -> int:
        return sum(len(batch.ids) for batch in stream_features(path))

    run = partial(embed, path, scratch / "embedded.npz", load_model())
    compare(f"Embed {read():,} photos from an `.npz`", run, under(no_zip_check, run), repeats)
    compare("Only read them", read, under(no_zip_check, read), repeats)


def embeddings(rows: int, scratch: Path, repeats: int) -> None:
    """An `.npz` has no row: `zipfile` cannot read one unchecked."""
    ids = [f"{row:032x}.jpg" for row in range(rows)]
    vectors = np.random.default_rng(0).normal(size=(rows, 128)).astype(np.float32)
    for name in ("e.npy", "bare.npy", "e.parquet"):
        write_embeddings(scratch / name, ids, vectors)
    np.save(scratch / "bare.npy", vectors)
    pq.write_table(pq.read_table(scratch / "e.parquet"), scratch / "bare.parquet", 4096, use_dictionary=False)
    for suffix in (".npy", ".parquet"):
        checked, bare = (partial(read_embeddings, scratch / f"{name}{suffix}") for name in ("e", "bare"))
        compare(f"Read {rows:,} vectors from `{suffix}`", checked, bare, repeats)


def model(repeats: int) -> None:
    weights = (PACKAGED / "default" / saved.WEIGHTS).read_bytes()
    real = saved._sha256
    known = real(weights)

    def no_hash() -> AbstractContextManager:
        return patch.object(saved, "_sha256", lambda data: known if len(data) == len(weights) else real(data))

    compare("Open the packaged model", under(nullcontext, load_model), under(no_hash, load_model), repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", type=Path)
    parser.add_argument("--rows", type=int, default=100_000, help="vectors in each embeddings file")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print("| Job | Checked | Unchecked | Ratio |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        features(args.features, Path(scratch), args.repeats)
        embeddings(args.rows, Path(scratch), args.repeats)
    model(args.repeats)


if __name__ == "__main__":
    main()
