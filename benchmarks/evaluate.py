"""What `evit evaluate` takes on a large gallery, beside FAISS's exact top 100, and how `--rerank` grows.

    python -m benchmarks.evaluate faiss SCRATCH [--count 1000000] [--queries 10000] [--classes 1000]
    python -m benchmarks.evaluate rerank SCRATCH [--count 100000] [--queries 100]

Each side is a process of its own that starts from the same file. The vectors are synthetic: a class's centre
plus so much noise that its rows are spread through the whole ranking.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from evit_jax.evaluation.files import write_batches

FAISS = """
import sys, faiss, numpy as np
vectors = np.load(sys.argv[1])["embeddings"]
rows = np.random.default_rng(0).permutation(len(vectors))[: int(sys.argv[2])]
faiss.knn(vectors[rows], vectors, 100, faiss.METRIC_INNER_PRODUCT)
"""


def write(folder: Path, count: int, args: argparse.Namespace) -> None:
    random = np.random.default_rng(0)
    centres = random.standard_normal((args.classes, args.dim), np.float32)
    labels = random.integers(args.classes, size=count)

    def batch(rows: np.ndarray) -> tuple[list[str], np.ndarray]:
        vectors = centres[labels[rows]] + 2 * random.standard_normal((len(rows), args.dim), np.float32)
        return [f"{row}.jpg" for row in rows], vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    write_batches(folder / "e.npz", map(batch, np.array_split(np.arange(count), count // 4096 + 1)))
    with open(folder / "labels.csv", "w") as file:
        file.write("file,label\n")
        file.writelines(f"{row}.jpg,{label}\n" for row, label in enumerate(labels))


def timed(name: str, *arguments: object) -> tuple[float, float, int]:
    """Seconds on the clock and on the processor, and the peak memory in bytes."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        printed = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{name} failed"
    cost = time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    score = f", map {json.loads(printed)['map']:.4f}" if printed else ""
    print(f"{name}: {cost[0]:.1f} s, {cost[1]:.1f} s of CPU, {cost[2] / 1e9:.2f} GB{score}", flush=True)
    return cost


def evaluate(name: str, folder: Path, queries: int, *options: str) -> tuple[float, float, int]:
    files = folder / "e.npz", "--labels", folder / "labels.csv"
    return timed(name, "-m", "evit_jax", "evaluate", *files, "--queries", queries, "--json", *options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("faiss", "rerank"))
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--count", type=int)
    parser.add_argument("--queries", type=int)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--dim", type=int, default=256)
    args = parser.parse_args()
    count, queries = (1_000_000, 10_000) if args.part == "faiss" else (100_000, 100)
    count, queries = args.count or count, args.queries or queries
    args.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        write(folder := Path(scratch), count, args)
        if args.part == "faiss":
            ours = evaluate("evit evaluate", folder, queries)
            other = timed("FAISS", "-c", FAISS, folder / "e.npz", queries)
            print(f"{ours[2] / (4 * count * args.dim):.2f} times the vectors' memory")
        else:
            ours = evaluate(f"{count:,} rows", folder, queries, "--rerank")
            write(folder, count // 10, args)
            other = evaluate(f"{count // 10:,} rows", folder, queries, "--rerank")
    print(f"{ours[0] / other[0]:.2f} times the time, {ours[1] / other[1]:.2f} times the CPU time")


if __name__ == "__main__":
    main()
