"""Corel10K as features, in each setting that the results use. They are made once, in the current folder."""

import csv
import subprocess
import sys
from collections import Counter
from pathlib import Path

from PIL import Image, ImageOps

from benchmarks.results import write_lines

KEY = Path("owner.key")
VIEWS = 4


def evit(*arguments: object) -> None:
    """Runs a command in a process of its own, as a user would."""
    subprocess.run([sys.executable, "-m", "evit_jax", *map(str, arguments)], check=True, stdout=sys.stderr)


def rows(corel: Path) -> list[dict[str, str]]:
    """The lines of `splits.csv`."""
    with open(corel / "splits.csv", newline="") as file:
        return list(csv.DictReader(file))


def without_traces(corel: Path, folder: Path) -> Path:
    """Crops and resamples every photo alike, so that its size, which goes with its class, leaves no mark."""
    folder.mkdir(parents=True, exist_ok=True)
    for row in rows(corel):
        photo = Image.open(corel / "images" / row["file"]).convert("RGB")
        size = (110, 165) if photo.height > photo.width else (165, 110)
        # Stored without loss under the old name, so that the labels file still applies.
        ImageOps.fit(photo, size, Image.Resampling.BICUBIC, bleed=0.03).save(folder / row["file"], "BMP")
    return folder


def encrypted(corel: Path, variant: str = "", scheme: str = "paper") -> str:
    """The cipher folder of the photos, of their `harder` copies, or of the photos with `views`."""
    if not KEY.exists():
        evit("keygen", KEY)
    photos = without_traces(corel, Path("resampled")) if variant == "harder" else corel / "images"
    folder, views = f"cipher-{variant}".rstrip("-"), ["--views", VIEWS] if variant == "views" else []
    # This finishes a folder that was begun, and passes quickly over one that is whole.
    evit(
        "encrypt", photos, folder, "--key", KEY, "--scheme", scheme, "--labels", corel / "splits.csv", *views
    )
    return folder


def fewer_photos(column: str, count: int) -> Path:
    """Labels in which a split keeps only its first `count` training photos, as many of each class."""
    with open("cipher/labels.csv", newline="") as file:
        lines, kept = list(csv.DictReader(file)), Counter[str]()
    training = [line for line in lines if line[column] == "train"]
    each = count // len({line["label"] for line in training})
    for line in training:
        kept[line["label"]] += 1
        line[column] = "train" if kept[line["label"]] <= each else ""
    write_lines(path := Path(f"labels-{count}.csv"), lines)
    return path


def features(corel: Path, name: str, scheme: str = "paper") -> str:
    """The features `a` or `b`, or a variant: `b-harder`, `b-views`, `b-pixels`, or `b-900` photos."""
    split, _, variant = name.partition("-")
    if not Path(out := f"{name}.npz").exists():
        folder = encrypted(corel, variant if variant in ("harder", "views") else "", scheme)
        command = ["baseline", "pixels"] if variant == "pixels" else ["extract"]
        labels = ["--labels", fewer_photos(f"split_{split}", int(variant))] if variant.isdigit() else []
        evit(*command, folder, out, "--split-column", f"split_{split}", *labels)
    return out
