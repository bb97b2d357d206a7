"""Recall, query time and memory of an index of a million 256-d vectors, beside bare FAISS.

    python -m benchmarks.million fill SCRATCH && python -m benchmarks.million build SCRATCH
    python -m benchmarks.million query SCRATCH

Each stage is a process of its own, so that its peak memory is its own. SCRATCH takes 1.8 GB.

The vectors are synthetic. Each is one of 10,000 Gaussian centres plus Gaussian noise of the same size,
scaled to unit length; in both, coordinate i has variance 1/i, as embeddings' spectra fall. Queries are
fresh draws, and are not in the index.
"""

import argparse
import itertools
import resource
import time
from collections.abc import Callable
from pathlib import Path

import faiss
import jax
import numpy as np
from faiss.contrib.inspect_tools import get_invlist
from faiss.contrib.ivf_tools import add_preassigned

from evit_jax.models.histogram import HistogramConfig
from evit_jax.models.model import Model
from evit_jax.search.database import Entry
from evit_jax.search.index import Index
from evit_jax.search.neighbours import EXACT_LIMIT, SNAPSHOT
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Tags

DIM, CENTRES, QUERIES, K, CHUNK = 256, 10_000, 1000, 10, 10_000
TAGS = Tags("shuffled", 100)


def draw(count: int, seed: int) -> np.ndarray:
    centres = np.random.default_rng(0).standard_normal((CENTRES, DIM), np.float32)
    generator = np.random.default_rng([1, seed])
    vectors = centres[generator.integers(CENTRES, size=count)]
    vectors += generator.standard_normal((count, DIM), np.float32)
    vectors /= np.sqrt(np.arange(1, DIM + 1, dtype=np.float32))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def _model() -> Model:
    config = HistogramConfig(width=DIM)
    example = np.zeros((1, BLOCKS, LENGTHS), np.uint8), np.zeros((1, HUFFMAN), np.int32)
    return Model(config, dict(config.build().init(jax.random.key(0), *example)), TAGS)


def fill(scratch: Path, count: int) -> None:
    """Adds the vectors, and finds each query's true neighbours on the way."""
    model = _model()
    queries, truth = draw(QUERIES, 0), faiss.ResultHeap(QUERIES, K, keep_max=True)
    with Index.open(scratch / "index", model, create=True) as index:
        for start in range(0, count, CHUNK):
            vectors = draw(CHUNK, start + 1)
            index.add([Entry(f"{start + row}.jpg") for row in range(CHUNK)], vectors, model.fingerprint, TAGS)
            scores, rows = faiss.knn(queries, vectors, K, faiss.METRIC_INNER_PRODUCT)
            truth.add_result(scores, rows + start)
    truth.finalize()
    np.save(scratch / "truth.npy", truth.I)
    print(f"filled; peak {peak_gigabytes():.2f} GB")


def build(scratch: Path) -> None:
    (scratch / "index" / SNAPSHOT).unlink(missing_ok=True)
    with Index.open(scratch / "index") as index:
        wall, cpu = time.perf_counter(), time.process_time()
        index.tidy()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"built {len(index):,} in {wall:.0f} s ({cpu:.0f} s of CPU); peak {peak_gigabytes():.2f} GB")


def full_precision(ours: faiss.IndexIVF) -> faiss.IndexIVF:
    """FAISS's usual IVFFlat, over the same lists."""
    flat = faiss.IndexIVFFlat(ours.quantizer, DIM, ours.nlist)
    flat.nprobe, homes = ours.nprobe, np.empty(ours.ntotal, np.int64)
    for number in range(ours.nlist):
        homes[get_invlist(ours.invlists, number)[0] - 1] = number
    for start in range(0, ours.ntotal, CHUNK):
        add_preassigned(flat, draw(CHUNK, start + 1), homes[start : start + CHUNK])
    return flat


def query(scratch: Path) -> None:
    queries, truth = draw(QUERIES, 0), np.load(scratch / "truth.npy")
    start = time.perf_counter()
    with Index.open(scratch / "index") as index:
        index.tidy()
        opening = time.perf_counter() - start
        index.compile()
        found = [[int(hit.id.removesuffix(".jpg")) for hit in index.nearest(vector, K)] for vector in queries]
        recall = np.mean([np.isin(ours, true).mean() for ours, true in zip(found, truth, strict=True)])
        print(f"{len(index):,} vectors, open in {opening:.1f} s; recall@{K} {recall:.3f}")
        print(f"peak {peak_gigabytes():.2f} GB, with JAX and a compiled model")

        bare = faiss.read_index(str(scratch / "index" / SNAPSHOT))
        assert isinstance(bare, faiss.IndexIVF)
        flat = full_precision(bare)
        print(f"{bare.nprobe} of {bare.nlist} lists probed")
        rivals: dict[str, Callable[[np.ndarray], object]] = {
            "evit, ids included": lambda vector: index.nearest(vector, K),
            "FAISS, the same index": lambda vector: bare.search(vector[None], K),
            "FAISS, IVFFlat on the same lists": lambda vector: flat.search(vector[None], K),
        }
        faiss.omp_set_num_threads(1)
        times = np.empty((len(queries), len(rivals)))
        # Each takes its turn at 50 queries, so that none finds another's lists in the cache.
        for block, (column, search) in itertools.product(range(0, QUERIES, 50), enumerate(rivals.values())):
            for row, vector in enumerate(queries[block : block + 50], block):
                start = time.perf_counter()
                search(vector)
                times[row, column] = time.perf_counter() - start
        medians = np.median(times, axis=0)
        for name, median in zip(rivals, medians, strict=True):
            print(f"{name}: median {median * 1e3:.2f} ms; evit takes {medians[0] / median:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=["fill", "build", "query"])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--count", type=int, default=1_000_000)
    args = parser.parse_args()
    if args.count <= EXACT_LIMIT:
        parser.error(f"a smaller index is searched exactly: give a --count over {EXACT_LIMIT}")
    if args.stage == "fill":
        fill(args.scratch, args.count)
    else:
        {"build": build, "query": query}[args.stage](args.scratch)


if __name__ == "__main__":
    main()
