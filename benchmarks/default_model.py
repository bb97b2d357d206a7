"""Retrains the packaged models, and scores them on kinds of photo that they have never seen.

    python -m benchmarks.default_model COREL SCRATCH [--retrain] [--photos FOLDER] [--model WORKDIR]

They are trained on the 70 training classes of Corel10K's split a, and scored on its other 30.
`--photos` looks for altered copies in another collection instead. `--model` measures only the finding of
copies, with that model beside them.
"""

import argparse
import contextlib
import dataclasses
import io
import random
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import corel, drawn
from benchmarks.sealed import ALTERATIONS
from evit_jax import evaluate
from evit_jax.cipher.codec import encrypt_query
from evit_jax.jpeg.rendition import decode
from evit_jax.jpeg.walker import read_features
from evit_jax.models.embedder import Embedder
from evit_jax.models.saved import PACKAGED, load_model, save_model
from input_pipeline.records import Features

MODELS = {"default": ("default-model", "a-views"), "histogram": ("histogram", "a")}
FEW_COPIES = 300


def features(images: Path, scratch: Path, name: str) -> Path:
    scratch.mkdir(parents=True, exist_ok=True)
    images = images.resolve()
    with contextlib.chdir(scratch):
        return scratch / corel.features(images, name, "shuffled")


def retrain(images: Path, scratch: Path) -> None:
    for name, (config, data) in MODELS.items():
        workdir = scratch / f"packaged-{name}"
        corel.evit("train", config, "--data", features(images, scratch, data), "--workdir", workdir)
        save_model(dataclasses.replace(load_model(workdir), head={}), PACKAGED / name, half=True)


def altered(photo: bytes, draws: np.random.Generator) -> bytes:
    """Up to 15% cut from the width and from the height, rescaled by 0.75 to 1.25, saved at quality 70."""
    picture = decode(photo)
    kept = np.rint(picture.size * draws.uniform(0.85, 1, 2))
    corner = np.rint(draws.uniform(0, picture.size - kept))
    size = np.rint(kept * draws.uniform(0.75, 1.25)).astype(int).tolist()
    buffer = io.BytesIO()
    picture.crop((*corner, *(corner + kept))).resize(size, Image.Resampling.BICUBIC).save(
        buffer, "JPEG", quality=70
    )
    return buffer.getvalue()


def features_of(photos: list[bytes]) -> Features:
    return Features(
        *map(np.stack, zip(*(read_features(encrypt_query(photo)) for photo in photos), strict=True))
    )


def copies_of(photos: list[bytes]) -> dict[str, tuple[np.ndarray, Features]]:
    """By kind, the rows of some originals and the features of their copies."""
    draws, rows = np.random.default_rng(0), np.arange(len(photos))
    copies = {"altered": (rows, features_of([altered(photo, draws) for photo in photos]))}
    random.seed(0)
    few = np.sort(draws.permutation(rows)[:FEW_COPIES])
    makers = {
        "grey": ALTERATIONS["grey"],
        "turned": ALTERATIONS["turned"],
        "browser screenshot": ALTERATIONS["screenshot"],
        "phone screenshot": partial(drawn.post, draws=random.Random(0)),
    }
    for kind, make in makers.items():
        files = []
        for row in few:
            make(decode(photos[row])).save(file := io.BytesIO(), "JPEG", quality=80)
            files.append(file.getvalue())
        copies[kind] = few, features_of(files)
    return copies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corel", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--retrain", action="store_true", help="replace the packaged models first")
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--model", type=Path)
    args = parser.parse_args()
    if args.retrain:
        retrain(args.corel, args.scratch)
    unseen = [
        args.corel / "images" / row["file"] for row in corel.rows(args.corel) if row["split_a"] == "test"
    ]
    photos = [path.read_bytes() for path in (sorted(args.photos.iterdir()) if args.photos else unseen)]
    gallery, copies = features_of(photos), copies_of(photos)
    for name in (*MODELS, *filter(None, [args.model])):
        model = load_model(name)
        for dim in model.dims:
            embedder = Embedder(model, dim)
            originals, cells = embedder(gallery), []
            for kind, (rows, queries) in copies.items():
                first = (embedder(queries) @ originals.T).argmax(axis=1) == rows
                cells.append(f"{first.mean():.1%} of {len(rows)} {kind}")
            print(f"{name} at {dim}: the original is first for", ", ".join(cells), flush=True)
        for data in () if args.photos or args.model else ("a", "a-harder"):
            path = features(args.corel, args.scratch, data)
            scores = evaluate(PACKAGED / name, data=path)
            print(
                f"{name} on {data}: {scores['map_at_100_hits']:.3f} / {scores['map_at_100']:.3f}", flush=True
            )


if __name__ == "__main__":
    main()
