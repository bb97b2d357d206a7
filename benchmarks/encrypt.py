"""Times the whole `evit encrypt` command beside Pillow, and follows its memory. Linux only.

python -m benchmarks.encrypt speed PHOTOS   one core and two, beside Pillow's resizing in memory
python -m benchmarks.encrypt tar PHOTOS     peak memory for a labelled tar of 10,000 and of 100,000 images
"""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from evit_jax.cipher.keys import generate_key
from evit_jax.jpeg.rendition import FILTER, rendition_size


def _peak_kilobytes(pid: int) -> dict[int, int]:
    """The high-water marks of a process and its children."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        peaks = {pid: int(status.partition("VmHWM:")[2].split()[0])}
    except (OSError, IndexError):
        return {}
    for child in children:
        peaks |= _peak_kilobytes(int(child))
    return peaks


def run_encrypt(photos: Path, scratch: Path, cores: int) -> tuple[float, float]:
    """The command's seconds from start to exit, and the sum of its processes' peak megabytes."""
    allowed, out = sorted(os.sched_getaffinity(0))[:cores], scratch / "cipher"
    flags = "--key", scratch / "key", "--scheme", "shuffled"
    command = [sys.executable, "-m", "evit_jax", "encrypt", photos, out, *flags]
    os.sync()
    peaks: dict[int, int] = {}
    start = time.perf_counter()
    process = subprocess.Popen([*map(str, command)], preexec_fn=lambda: os.sched_setaffinity(0, allowed))
    while process.poll() is None:
        peaks |= _peak_kilobytes(process.pid)
        time.sleep(0.05)
    elapsed = time.perf_counter() - start
    if process.returncode:
        sys.exit("evit encrypt failed")
    out.rename(tempfile.mkdtemp(dir=scratch))
    return elapsed, sum(peaks.values()) / 1024


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def speed(photos: Path, paths: list[Path], scratch: Path) -> None:
    contents = [path.read_bytes() for path in paths]

    def pillow() -> None:
        for content in contents:
            image = Image.open(io.BytesIO(content)).convert("RGB")
            image.resize(rendition_size(image), FILTER).save(io.BytesIO(), "JPEG", quality=100, subsampling=0)

    rounds = [(seconds(pillow), *(run_encrypt(photos, scratch, n)[0] for n in (1, 2))) for _ in range(5)]
    peer, one, two = map(statistics.median, zip(*rounds, strict=True))
    print("each round's ratio on one core:", *(f"{ours / theirs:.2f}" for theirs, ours, _ in rounds))
    print(f"{len(paths):,} files, the median of five rounds; Pillow in memory: {peer:.1f} s")
    print(f"evit encrypt, one core: {one:.1f} s, {one / peer:.2f}x Pillow")
    print(f"evit encrypt, two cores: {two:.1f} s, {one / two:.2f}x as fast as one")


def write_tar(path: Path, photo: bytes, total: int) -> None:
    with tarfile.open(path, "w") as archive:
        for number in range(total):
            for ending, content in (("jpg", photo), ("cls", b"%d" % (number % 100))):
                info = tarfile.TarInfo(f"{number:06}.{ending}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))


def tar_memory(photos: Path, paths: list[Path], scratch: Path) -> None:
    """One file is the worst case, since the names in a file are remembered while it is read."""
    Image.open(paths[0]).convert("RGB").resize((6, 4)).save(thumbnail := io.BytesIO(), "JPEG")
    cores, path = min(len(os.sched_getaffinity(0)), 2), scratch / "train.tar"
    for total in (10_000, 100_000):
        write_tar(path, thumbnail.getvalue(), total)
        peak = run_encrypt(path, scratch, cores)[1]
        print(f"{total:,} labelled images in {path.name}, {cores} core(s): {peak:.0f} MB over all processes")


def main() -> None:
    parts = {"speed": speed, "tar": tar_memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("photos", type=Path, help="a folder that holds only photos")
    args = parser.parse_args()
    paths = sorted(path for path in args.photos.rglob("*") if path.is_file())
    for path in paths:
        path.read_bytes()
    with tempfile.TemporaryDirectory() as scratch:
        generate_key(Path(scratch, "key"))
        # Fills Numba's cache.
        run_encrypt(paths[0], Path(scratch), 1)
        parts[args.part](args.photos, paths, Path(scratch))


if __name__ == "__main__":
    main()
