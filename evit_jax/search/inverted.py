"""Builds the inverted-file (IVF) index of a large collection, and chooses its settings."""

import faiss
import numpy as np
from tqdm import tqdm

from evit_jax.search.database import Database, Position

# Above the 0.95 that is promised, because 1,000 stored vectors only estimate what queries will get.
TARGET_RECALL = 0.975
_PROBE_QUERIES = 1000
_NEIGHBOURS = 10
_SAMPLES_A_LIST = 48


def build_inverted(database: Database, dim: int) -> faiss.IndexIVF:
    """Indexes every vector, at a byte a number, probing as many lists as `TARGET_RECALL` takes."""
    count = database.position().size
    lists = max(1, min(2 * int(count**0.5), count // _SAMPLES_A_LIST))
    sample = _sample(database, count, min(count, lists * _SAMPLES_A_LIST + _PROBE_QUERIES))
    held_out = min(_PROBE_QUERIES, len(sample) // 8)
    queries = sample[:held_out].copy()

    index = faiss.IndexIVFScalarQuantizer(
        faiss.IndexFlatIP(dim), dim, lists, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT, False
    )
    index.cp.min_points_per_centroid = 1
    # Room on both sides of each coordinate's range, for later photos that are unlike the sample.
    index.sq.rangestat_arg = 0.25
    index.train(sample[held_out:])
    del sample

    nearest = faiss.ResultHeap(held_out, _NEIGHBOURS + 1, keep_max=True)
    with tqdm(total=count, desc="arranging", unit="image", disable=None, leave=False) as progress:
        for serials, vectors in database.added_since(Position()):
            homes = index.quantizer.assign(vectors, 1).ravel()
            index.add_core(len(serials), faiss.swig_ptr(vectors), *map(faiss.swig_ptr, (serials, homes)))
            scores, rows = faiss.knn(queries, vectors, _NEIGHBOURS + 1, faiss.METRIC_INNER_PRODUCT)
            nearest.add_result(scores, homes[rows])
            progress.update(len(serials))
    nearest.finalize()
    # Each query's best match is itself, which any setting finds.
    index.nprobe = _probes_needed(index, queries, nearest.I[:, 1:])
    return index


def _sample(database: Database, count: int, size: int) -> np.ndarray:
    generator = np.random.default_rng(0)
    chosen = generator.permutation(count) < size
    parts, start = [], 0
    for _, vectors in database.added_since(Position()):
        parts.append(vectors[chosen[start : start + len(vectors)]])
        start += len(vectors)
    sample = np.concatenate(parts)
    generator.shuffle(sample)
    return sample


def _probes_needed(index: faiss.IndexIVF, queries: np.ndarray, homes: np.ndarray) -> int:
    """`homes[q]` are the lists that hold query q's true neighbours."""
    visiting_order = index.quantizer.assign(queries, index.nlist)
    turns = np.take_along_axis(np.argsort(visiting_order, axis=1), homes, axis=1)
    return int(np.quantile(turns, TARGET_RECALL, method="higher")) + 1
