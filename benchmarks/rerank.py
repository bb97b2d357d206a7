"""What re-ranking gains for trained runs, and what it costs an index.

    python -m benchmarks.rerank scores WORKDIR...
    python -m benchmarks.rerank cost SCRATCH [--count 100000]

`cost` uses the synthetic vectors of `benchmarks.million`.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import million
from evit_jax.evaluation.evaluate import load_runs
from evit_jax.evaluation.metrics import measure
from evit_jax.search.database import Entry
from evit_jax.search.index import Index


def scores(args: argparse.Namespace) -> None:
    for name, run in zip(args.runs, load_runs(args.runs), strict=True):
        for outside, rerank in itertools.product((False, True), repeat=2):
            queries = np.arange(len(run.labels)) % 5 == 0 if outside else None
            found = measure(run.embeddings, run.labels, queries, rerank=rerank).scores
            hits, strict, first = (
                found[s].mean() for s in ("map_at_100_hits", "map_at_100", "precision_at_1")
            )
            words = "queries outside" if outside else "queries inside", "re-ranked" if rerank else "cosine"
            print(name, *words, f"{hits:.3f} / {strict:.3f}, precision at 1 {first:.3f}", sep=" | ")


def cost(args: argparse.Namespace) -> None:
    def seconds(vector: np.ndarray, rerank: bool) -> float:
        start = time.perf_counter()
        index.nearest(vector, rerank=rerank)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        million.fill(Path(scratch), args.count)
        with Index.open(Path(scratch, "index")) as index:
            index.tidy()
            index.compile()
            queries = million.draw(300, 0)
            print(
                f"{len(index):,} vectors; the first re-ranked query {seconds(queries[0], True) * 1e3:.0f} ms"
            )
            start = time.perf_counter()
            index.link(len(index))
            print(f"linking all {time.perf_counter() - start:.1f} s")
            plain, reranked = (
                np.median([(seconds(q, False), seconds(q, True)) for q in queries], axis=0) * 1e3
            )
            print(f"median {plain:.2f} ms, re-ranked {reranked:.2f} ms ({reranked / plain:.1f}x)")
            changed = []
            for number, vector in enumerate(queries[:50]):
                index.add([Entry(f"new{number}")], vector[None], index.fingerprint, million.TAGS)
                index.delete([f"{number}.jpg"])
                changed.append(seconds(vector, True))
            print(f"after an addition and a deletion {np.median(changed) * 1e3:.1f} ms")
    print(f"peak {million.peak_gigabytes():.2f} GB, with JAX and a compiled model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(required=True)
    first, second = parts.add_parser("scores"), parts.add_parser("cost")
    first.add_argument("runs", nargs="+", type=Path)
    first.set_defaults(run=scores)
    second.add_argument("scratch", type=Path)
    second.add_argument("--count", type=int, default=10_000)
    second.set_defaults(run=cost)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
