"""Times the whole `evit extract` command beside Pillow's decode, and follows its memory.

python -m benchmarks.extract speed CIPHER     one core and two, to both kinds of store
python -m benchmarks.extract memory CIPHER    peak memory, for the folder and for ten times its files
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from evit_jax.jpeg.folder import cipher_ids


def run_extract(cipher: Path, out: Path, cores: int, *options: str) -> tuple[float, float]:
    """The seconds and the peak megabytes of the command, from its start to its exit."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "evit_jax", "extract", cipher, out, *options],
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"evit extract {cipher} failed: run it by itself to see why")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def warm(paths: list[Path]) -> None:
    """Brings the files into the page cache, so that neither side waits for the disk."""
    for path in paths:
        path.read_bytes()


def pillow_seconds(paths: list[Path]) -> float:
    start = time.perf_counter()
    for path in paths:
        with Image.open(path) as image:
            image.load()
    return time.perf_counter() - start


def multiply(cipher: Path, out: Path, copies: int) -> None:
    """Fills `out` with hard links to each file of `cipher`, and labels them all."""
    out.mkdir()
    with (out / "labels.csv").open("w") as labels:
        labels.write("file,label,split\n")
        for number, image in enumerate(cipher_ids(cipher)):
            for copy in range(copies):
                name = f"{copy:02d}{number:030d}.jpg"
                os.link(cipher / image, out / name)
                labels.write(f"{name},c{number % 100:016d},{'train' if number % 3 else 'test'}\n")


def speed(cipher: Path, scratch: Path, repeats: int) -> None:
    multiply(cipher, cipher := scratch / "cipher", 1)
    paths = [cipher / image for image in cipher_ids(cipher)]
    # Numba compiles once after an installation.
    run_extract(paths[0], scratch / "warm.npz", 1)
    best: dict[tuple[str, int], float] = {}
    pillow = float("inf")
    for _ in range(repeats):
        warm(paths)
        pillow = min(pillow, pillow_seconds(paths))
        for name in ("tfds", "features.npz"):
            for cores in (1, 2):
                warm(paths)
                seconds, _ = run_extract(cipher, scratch / "out" / name, cores)
                best[name, cores] = min(seconds, best.get((name, cores), seconds))
                shutil.rmtree(scratch / "out")
    print(f"{len(paths):,} files, best of {repeats}; Pillow decodes them in {pillow:.2f} s")
    for name in ("tfds", "features.npz"):
        one, two = best[name, 1], best[name, 2]
        print(f"{name}, one core: {one:.2f} s, {one / pillow:.2f}x Pillow")
        print(f"{name}, two cores: {two:.2f} s, {one / two:.2f}x as fast")


def memory(cipher: Path, scratch: Path) -> None:
    peaks = []
    for copies in (1, 10):
        multiply(cipher, scratch / f"cipher{copies}", copies)
        peaks.append(run_extract(scratch / f"cipher{copies}", scratch / f"tfds{copies}", 2)[1])
        print(f"{copies * len(cipher_ids(cipher)):,} files: {peaks[-1]:.0f} MB ({peaks[-1] / peaks[0]:.2f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("speed", "memory"))
    parser.add_argument("cipher", type=Path)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--scratch", type=Path, help="a folder on CIPHER's file system, for the hard links")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        if args.part == "speed":
            speed(args.cipher, Path(scratch), args.repeats)
        else:
            memory(args.cipher, Path(scratch))


if __name__ == "__main__":
    main()
