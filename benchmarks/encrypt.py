"""Times the whole `evit encrypt` command beside Pillow, and follows its memory. Linux only.

python -m benchmarks.encrypt speed PHOTOS     one core and two, beside Pillow's resizing in memory
python -m benchmarks.encrypt memory PHOTOS    peak memory for 10,000 and for 100,000 files
python -m benchmarks.encrypt tar PHOTOS       the same for one WebDataset tar, with its labels
python -m benchmarks.encrypt parquet PHOTOS   the same for one Parquet file
python -m benchmarks.encrypt large PHOTOS     a 50-megapixel mosaic of them, beside Pillow's decode
"""

import argparse
import io
import itertools
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.cipher.keys import generate_key, load_owner_key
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


def run_encrypt(photos: Path, scratch: Path, cores: int, *options: str) -> tuple[float, float]:
    """The command's seconds from start to exit, and the sum of its processes' peak megabytes."""
    allowed, out = sorted(os.sched_getaffinity(0))[:cores], scratch / "cipher"
    command = [
        sys.executable,
        "-m",
        "evit_jax",
        "encrypt",
        photos,
        out,
        "--key",
        scratch / "key",
        "--scheme",
        "shuffled",
        *options,
    ]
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


def memory(photos: Path, paths: list[Path], scratch: Path) -> None:
    # Only the number of files matters here, so they are links to one thumbnail, which is quick.
    Image.open(paths[0]).convert("RGB").resize((6, 4)).save(scratch / "thumbnail.jpg")
    links, made = scratch / "links", 0
    links.mkdir()
    for total in (10_000, 100_000):
        for number in range(made, total):
            (links / f"IMG_{number:06}.jpg").symlink_to(scratch / "thumbnail.jpg")
        made, (elapsed, peak) = total, run_encrypt(links, scratch, 2)
        print(f"{total:,} files in one folder, two cores: {peak:.0f} MB over all processes, {elapsed:.0f} s")


def write_tar(path: Path, photo: bytes, total: int) -> None:
    with tarfile.open(path, "w") as archive:
        for number in range(total):
            for ending, content in (("jpg", photo), ("cls", b"%d" % (number % 100))):
                info = tarfile.TarInfo(f"{number:06}.{ending}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))


def write_parquet(path: Path, photo: bytes, total: int) -> None:
    rows = [{"image": {"bytes": photo, "path": f"{n:06}.jpg"}, "label": n % 100} for n in range(total)]
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=100)


def dataset_memory(ending: str, photos: Path, paths: list[Path], scratch: Path) -> None:
    """One file is the worst case, since the names in a file are remembered while it is read."""
    Image.open(paths[0]).convert("RGB").resize((6, 4)).save(thumbnail := io.BytesIO(), "JPEG")
    cores, path = min(len(os.sched_getaffinity(0)), 2), scratch / f"train.{ending}"
    for total in (10_000, 100_000):
        {"tar": write_tar, "parquet": write_parquet}[ending](path, thumbnail.getvalue(), total)
        peak = run_encrypt(path, scratch, cores)[1]
        print(f"{total:,} labelled images in {path.name}, {cores} core(s): {peak:.0f} MB over all processes")


def large(photos: Path, paths: list[Path], scratch: Path) -> None:
    mosaic, tiles, key = (
        Image.new("RGB", (8688, 5792)),
        itertools.cycle(paths),
        load_owner_key(scratch / "key"),
    )
    for corner in itertools.product(range(0, mosaic.width, 362), range(0, mosaic.height, 242)):
        mosaic.paste(Image.open(next(tiles)).convert("RGB").resize((362, 242)), corner)
    encrypt_tree(paths[0], scratch / "warm", key, Options("shuffled"))
    kinds: dict[str, dict[str, int]] = {
        "baseline.jpg": {"quality": 95},
        "progressive.jpg": {"quality": 95, "progressive": True},
        "lossless.png": {"compress_level": 1},
    }
    for name, options in kinds.items():
        mosaic.save(path := scratch / name, None, **options)
        os.sync()
        peer = min(seconds(lambda: Image.open(path).load()) for _ in range(3))
        ours = min(
            seconds(lambda: encrypt_tree(path, tempfile.mkdtemp(dir=scratch), key, Options("shuffled")))
            for _ in range(3)
        )
        command = run_encrypt(path, scratch, 1)[0]
        print(
            f"{name}, {path.stat().st_size / 1e6:.0f} MB: Pillow's decode {peer:.2f} s; encrypt_tree "
            f"{ours:.2f} s ({ours / peer:.2f}x); the command with its start-up {command:.2f} s"
        )


def main() -> None:
    parts = {"speed": speed, "memory": memory, "large": large}
    parts |= {ending: partial(dataset_memory, ending) for ending in ("tar", "parquet")}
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
