"""Audits drawn screenshots and letters, and gives what each attack found.

    python -m benchmarks.audit COREL SCRATCH

The photos within them are those of Corel10K that neither split tests on. The page is left in SCRATCH.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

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


def gather(corel: Path, folder: Path, count: int) -> None:
    """Fills `folder`, with a subfolder for each label."""
    usable = [row for row in rows(corel) if "test" not in (row["split_a"], row["split_b"])]
    labels, draws = sorted({row["label"] for row in usable})[:_CLASSES], random.Random(0)
    for number, row in enumerate(draws.sample([row for row in usable if row["label"] in labels], count)):
        photo = Image.open(corel / "images" / row["file"]).convert("RGB")
        label = ("browser", "post", "chat", "letter")[number % 4]
        path = folder / label / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        if label == "browser":
            ALTERATIONS["screenshot"](photo).save(path, compress_level=1)
        else:
            picture = drawn.post(photo, draws) if label == "post" else getattr(drawn, label)(draws)
            picture.save(path, compress_level=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corel", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--count", type=int, default=400)
    args = parser.parse_args()
    photos = args.scratch.resolve() / f"screens-{args.count}"
    if not photos.exists():
        gather(args.corel, photos.with_suffix(".partial"), args.count)
        photos.with_suffix(".partial").rename(photos)
    command = [sys.executable, "-m", "evit_jax", "audit", photos, "-o", photos.with_suffix(".html"), "--json"]
    schemes = json.loads(subprocess.check_output(command))["schemes"]
    for scheme, found in schemes.items():
        cells = [
            f"{figure} {found[attack][figure]:.3f}"
            for attack, names in _ATTACKS.items()
            for figure in names
            if found.get(attack)
        ]
        print(f"{scheme}:", ", ".join(cells))
    print("shuffled, of pictures with plain areas:", schemes["shuffled"]["unshuffling"]["flat"])


if __name__ == "__main__":
    main()
