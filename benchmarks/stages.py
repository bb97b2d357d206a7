"""Times `evit encrypt` and `evit extract` beside Pillow, and follows the memory of `evit embed`.

    python -m benchmarks.stages encrypt PHOTOS    on one core and two, beside Pillow's resizing in memory
    python -m benchmarks.stages extract CIPHER    the same for both kinds of store, beside Pillow's decoding
    python -m benchmarks.stages embed CIPHER      peak memory, for the folder and for ten times its files

PHOTOS must hold only photos. It runs on Linux only.
"""

import argparse
import io
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from evit_jax.cipher.keys import generate_key
from evit_jax.evaluation.files import SUFFIXES
from evit_jax.jpeg.folder import cipher_ids
from evit_jax.jpeg.rendition import FILTER, rendition_size


def run_evit(*words: str | Path, cores: int | None = None) -> tuple[float, float]:
    """The seconds and the peak megabytes of a command, from its start to its exit."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "evit_jax", *words],
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"evit {' '.join(map(str, words))} failed: run it by itself to see why")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def race(paths: list[Path], pillow: Callable[[bytes], object], words: list, out: Path, rounds: int) -> None:
    """Times `pillow` on each file, and a command that writes into `out`, by turns."""
    times = []
    # The first round is not counted, since Numba compiles once after an installation.
    for _ in range(rounds + 1):
        # This also brings the files into the page cache, so that neither side waits for the disk.
        contents = [path.read_bytes() for path in paths]
        start = time.perf_counter()
        for content in contents:
            pillow(content)
        times.append([time.perf_counter() - start])
        for cores in (1, 2):
            times[-1].append(run_evit(*words, cores=cores)[0])
            shutil.rmtree(out)
    peer, one, two = map(statistics.median, zip(*times[1:], strict=True))
    print(f"{words[0]} to {words[2].name}, {len(paths):,} files, median of {rounds}; Pillow: {peer:.1f} s")
    print(f"  one core: {one:.1f} s, {one / peer:.2f}x Pillow")
    print(f"  two cores: {two:.1f} s, {one / two:.2f}x as fast as one", flush=True)


def encrypt(args: argparse.Namespace, scratch: Path) -> None:
    def resize(content: bytes) -> None:
        image = Image.open(io.BytesIO(content)).convert("RGB")
        image.resize(rendition_size(image), FILTER).save(io.BytesIO(), "JPEG", quality=100, subsampling=0)

    generate_key(scratch / "key")
    paths, out = sorted(path for path in args.source.rglob("*") if path.is_file()), scratch / "cipher"
    words = ["encrypt", args.source, out, "--key", scratch / "key", "--scheme", "shuffled"]
    race(paths, resize, words, out, args.rounds)


def multiply(cipher: Path, out: Path, copies: int) -> list[Path]:
    """Fills `out` with hard links to each file of `cipher`, and labels them all."""
    out.mkdir()
    paths = []
    with (out / "labels.csv").open("w") as labels:
        labels.write("file,label,split\n")
        for number, image in enumerate(cipher_ids(cipher)):
            for copy in range(copies):
                paths.append(path := out / f"{copy:02d}{number:030d}.jpg")
                os.link(cipher / image, path)
                labels.write(f"{path.name},c{number % 100:016d},{'train' if number % 3 else 'test'}\n")
    return paths


def extract(args: argparse.Namespace, scratch: Path) -> None:
    paths, out = multiply(args.source, scratch / "cipher", 1), scratch / "out"
    for name in ("tfds", "features.npz"):
        words = ["extract", scratch / "cipher", out / name]
        race(paths, lambda content: Image.open(io.BytesIO(content)).load(), words, out, args.rounds)


def embed(args: argparse.Namespace, scratch: Path) -> None:
    folders = {len(multiply(args.source, scratch / f"x{n}", n)): scratch / f"x{n}" for n in (1, 10)}
    for suffix in SUFFIXES:
        out = scratch / f"out{suffix}"
        peaks = {n: run_evit("embed", path, out, "--model", args.model)[1] for n, path in folders.items()}
        small, large = peaks.values()
        sizes = ", ".join(f"{peak:.0f} MB for {count:,}" for count, peak in peaks.items())
        print(f"embed to {suffix}: {sizes} ({large / small:.2f}x)", flush=True)


def main() -> None:
    stages = {"encrypt": encrypt, "extract": extract, "embed": embed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("source", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default="default", help="for embed")
    parser.add_argument("--scratch", type=Path, help="a folder on CIPHER's file system, for the hard links")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        stages[args.stage](args, Path(scratch))


if __name__ == "__main__":
    main()
