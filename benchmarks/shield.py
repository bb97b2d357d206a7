"""Times encrypted search and encrypted PolyProtect, beside TenSEAL's own vectors.

python -m benchmarks.shield [--part search|scale|hash] [--items 10000]
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tenseal

from evit_jax.evaluation.files import write_embeddings
from evit_jax.shield.enrolment import enroll
from evit_jax.shield.keys import HashSettings, OwnerKeys, generate_keys
from evit_jax.shield.matching import match
from evit_jax.shield.queries import encrypt_queries
from evit_jax.shield.scores import reveal
from evit_jax.shield.vectors import Vectors, as_vectors, normalise

PEER_ITEMS = 20
# A child's peak memory starts at its parent's, so a small process stands between this one and the command.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def seconds(action: Callable[[], object], repeats: int = 1) -> float:
    def once() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(repeats))


def command(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak MiB of one whole `evit shield` process."""
    line = [sys.executable, "-c", MEASURE, sys.executable, "-m", "evit_jax", "shield", *map(str, arguments)]
    elapsed, memory = subprocess.run(line, check=True, capture_output=True).stdout.split()
    return float(elapsed), float(memory)


def random_vectors(items: int, dim: int, seed: int = 0) -> Vectors:
    return as_vectors(np.random.default_rng(seed).normal(size=(items, dim)))


def revealed(folder: Path, keys: OwnerKeys, items: int) -> np.ndarray:
    scores = dict(reveal(folder / "scores", keys, items)[0].matches)
    return np.array([scores[str(item)] for item in range(items)])


def peer_seconds_an_item(dim: int) -> float:
    """One `CKKSVector.dot` for each item, with the same parameters."""
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 8192, coeff_mod_bit_sizes=[60, 40, 60], n_threads=1)
    context.global_scale = 2.0**40
    context.generate_galois_keys()
    query, *items = (
        tenseal.ckks_vector(context, row.tolist()) for row in random_vectors(PEER_ITEMS + 1, dim).unit
    )
    return seconds(lambda: [query.dot(item) for item in items], 3) / PEER_ITEMS


def search(folder: Path, items: int, dim: int) -> None:
    gallery, query = random_vectors(items, dim), random_vectors(1, dim, 1)
    write_embeddings(folder / "items.npz", gallery.ids, gallery.unit)
    generate_keys(folder)
    keys, files = OwnerKeys(folder), (folder / "gallery", folder / "query", folder / "scores")
    enrolling = command("enroll", folder / "items.npz", files[0], "--keys", folder)

    def round_trip() -> None:
        encrypt_queries(query, files[1], keys)
        match(*files, folder / "public")
        reveal(files[2], keys)

    whole = seconds(round_trip, 3)
    matching = sorted(command("match", *files, "--public", folder / "public") for _ in range(3))[1]
    error = np.abs(revealed(folder, keys, items) - gallery.unit.astype(float) @ query.unit[0]).max()
    stored = sum(path.stat().st_size for path in files[0].iterdir())
    peer = peer_seconds_an_item(dim) * items
    print(
        f"{items:,} x {dim}: query + match + reveal {whole:.3f} s; "
        f"match process {matching[0]:.3f} s, {matching[1]:.0f} MiB; "
        f"enroll process {enrolling[0]:.1f} s, {enrolling[1]:.0f} MiB; error {error:.1e}; "
        f"query {files[1].stat().st_size / 1e3:.0f} KB, item {stored / items / 1e3:.2f} KB; "
        f"TenSEAL vectors {peer:.0f} s (scaled from {PEER_ITEMS} items), {peer / whole:.0f} times as long"
    )


def hashing(folder: Path, items: int, variant: str, overlap: int) -> None:
    gallery = random_vectors(items, 64)
    query = gallery._replace(ids=gallery.ids[:1], unit=gallery.unit[:1])
    key = HashSettings(overlap=overlap).draw(random.Random(0))
    generate_keys(folder, variant, key, gallery if variant == "paper" else None)
    keys, files = OwnerKeys(folder), (folder / "gallery", folder / "query", folder / "scores")
    enrolling = seconds(lambda: enroll(gallery, files[0], keys))
    encrypt_queries(query, files[1], keys)
    matching = seconds(lambda: match(*files, folder / "public"))
    hashes = normalise(key(gallery.unit.astype(float)))
    error = np.abs(revealed(folder, keys, items) - hashes @ hashes[0]).max()
    print(
        f"{items:,} x 64, {variant}, overlap {overlap}: enroll {enrolling / items * 1e3:.2f} ms "
        f"a template; match {matching:.2f} s; error {error:.1e}; query {files[1].stat().st_size / 1e3:.0f} KB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=("search", "scale", "hash"), help="default: all three")
    parser.add_argument("--items", type=int, default=10_000)
    args = parser.parse_args()
    runs: dict[str, list[tuple]] = {
        "search": [(search, args.items, 64), (search, args.items, 256)],
        "scale": [(search, 10 * args.items, 64)],
        "hash": [
            (hashing, args.items, variant, overlap)
            for variant in ("clear", "exact", "paper")
            for overlap in (0, 4)
        ],
    }
    for part in [args.part] if args.part else runs:
        for run, *settings in runs[part]:
            with tempfile.TemporaryDirectory() as folder:
                run(Path(folder), *settings)


if __name__ == "__main__":
    main()
