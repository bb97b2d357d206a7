"""Corel10K as features, in each setting that the results use. Whatever is already made is reused."""

import csv
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageOps

SETTINGS = ("usual", "views", "harder")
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


def features(corel: Path, scratch: Path, setting: str, split: str) -> Path:
    """The `.npz` of one setting, with the labels and the split column of split `a` or `b`."""
    out, cipher, key = scratch / f"{setting}-{split}.npz", scratch / setting, scratch / "key"
    if out.exists():
        return out
    scratch.mkdir(parents=True, exist_ok=True)
    if not key.exists():
        evit("keygen", key)
    photos = without_traces(corel, scratch / "resampled") if setting == "harder" else corel / "images"
    views = ["--views", VIEWS] if setting == "views" else []
    evit("encrypt", photos, cipher, "--key", key, "--search-only", "--labels", corel / "splits.csv", *views)
    evit("extract", cipher, out, "--split-column", f"split_{split}")
    return out
