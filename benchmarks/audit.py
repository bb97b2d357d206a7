"""Times the whole `evit audit` command, and gives what each attack found, beside an earlier checkout's.

    python -m benchmarks.audit corel COREL SCRATCH [--peer CHECKOUT]     400 of Corel10K's photos
    python -m benchmarks.audit camera COREL SCRATCH [--peer CHECKOUT]    as many, of 12 megapixels
    python -m benchmarks.audit screens COREL SCRATCH [--peer CHECKOUT]   drawn screenshots and letters

The photos are those that neither split tests on. The pages are left in SCRATCH.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import drawn
from benchmarks.corel import rows
from benchmarks.sealed import ALTERATIONS

_CLASSES = 20
_ATTACKS = {
    "known_photo": ("same", "resaved", "cropped"),
    "search": ("same_label",),
    "label_prediction": ("accuracy",),
    "unshuffling": ("right_neighbours_guessed", "outline_likeness", "likeness_to_another_photo"),
}


def gather(kind: str, corel: Path, folder: Path, count: int) -> None:
    """Fills `folder`, with a subfolder for each label."""
    usable = [row for row in rows(corel) if "test" not in (row["split_a"], row["split_b"])]
    labels, draws = sorted({row["label"] for row in usable})[:_CLASSES], random.Random(0)
    # Without a sensor's grain, an enlarged photo would be far smaller and quicker to decode than a camera's.
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3024, 4032, 3), np.uint8))
    for number, row in enumerate(draws.sample([row for row in usable if row["label"] in labels], count)):
        original, path = corel / "images" / row["file"], folder / row["label"] / row["file"]
        photo = Image.open(original).convert("RGB")
        if kind == "screens":
            label = ("browser", "post", "chat", "letter")[number % 4]
            path = folder / label / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "corel":
            path.symlink_to(original.resolve())
        elif kind == "camera":
            Image.blend(photo.resize(grain.size), grain, 0.06).save(path, quality=92)
        elif label == "browser":
            ALTERATIONS["screenshot"](photo).save(path, compress_level=1)
        else:
            picture = drawn.post(photo, draws) if label == "post" else getattr(drawn, label)(draws)
            picture.save(path, compress_level=1)


def run(checkout: Path, photos: Path, page: Path) -> tuple[float, float, dict]:
    """The command's seconds, its seconds of processor time, and its figures, on two cores."""
    cores = sorted(os.sched_getaffinity(0))[:2]

    def audit(source: Path) -> bytes:
        command = [sys.executable, "-m", "evit_jax", "audit", source, "-o", page, "--json"]
        return subprocess.check_output(
            command, cwd=checkout, preexec_fn=lambda: os.sched_setaffinity(0, cores)
        )

    # Fills Numba's cache.
    audit(next(photos.glob("*/*")))
    start, used = time.perf_counter(), sum(os.times()[2:4])
    figures = json.loads(audit(photos))
    return time.perf_counter() - start, sum(os.times()[2:4]) - used, figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=("corel", "camera", "screens"))
    parser.add_argument("corel", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--peer", type=Path, help="a checkout of an earlier commit")
    parser.add_argument("--count", type=int, default=400)
    args = parser.parse_args()
    photos = args.scratch.resolve() / f"{args.kind}-{args.count}"
    if not photos.exists():
        gather(args.kind, args.corel, photos.with_suffix(".partial"), args.count)
        photos.with_suffix(".partial").rename(photos)
    checkouts = {"this": Path(__file__).parents[1]} | ({"peer": args.peer} if args.peer else {})
    results = {
        name: run(path, photos, photos.with_suffix(f".{name}.html")) for name, path in checkouts.items()
    }
    for name, (seconds, used, figures) in results.items():
        print(f"{name}: {seconds:.1f} s, and {used:.1f} s of processor time")
        for scheme, found in figures["schemes"].items():
            cells = [
                f"{figure} {found[attack][figure]:.3f}"
                for attack, names in _ATTACKS.items()
                for figure in names
                if found.get(attack)
            ]
            print(f"  {scheme}:", ", ".join(cells))
    print(
        "this, of pictures with plain areas:",
        results["this"][2]["schemes"]["shuffled"]["unshuffling"]["flat"],
    )
    if args.peer:
        print(f"{results['peer'][0] / results['this'][0]:.1f}x as fast as the peer")


if __name__ == "__main__":
    main()
