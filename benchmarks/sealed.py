"""The sealed way on Corel10K's test photos.

    python -m benchmarks.sealed scores COREL SCRATCH --model dinov2
    python -m benchmarks.sealed words COREL SCRATCH
    python -m benchmarks.sealed copies COREL SCRATCH

Each encrypts and indexes as a user would, and reuses what is already made. With --validation, it
takes 700 photos that neither split tests on.
"""

import argparse
import io
import random
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from benchmarks.corel import evit, rows
from evit_jax.cipher.keys import OwnerKey, generate_key, load_owner_key
from evit_jax.client.sealed.index import THRESHOLD, SealedIndex, open_sealed
from evit_jax.client.sealed.storage import SKETCH_SIDE, Manifest, Row, quantised
from evit_jax.client.sealed.update import PACK_ROWS, Writer
from evit_jax.evaluation.metrics import retrieval_scores


def _key(scratch: Path) -> OwnerKey:
    path = scratch / "owner.key"
    return load_owner_key(path) if path.exists() else generate_key(path)


def _build(args: argparse.Namespace) -> Path:
    chosen = [
        row for row in rows(args.corel) if ("test" in (row["split_a"], row["split_b"])) != args.validation
    ]
    prefix = "validation-" if args.validation else ""
    photos, vault, index = (
        args.scratch / f"{prefix}{name}" for name in ("photos", "vault", f"{Path(args.model).name}.index")
    )
    photos.mkdir(parents=True, exist_ok=True)
    for row in chosen[:: 7 if args.validation else 1]:
        shutil.copy2(args.corel / "images" / row["file"], photos)
    evit("encrypt", photos, vault, "--key", args.scratch / "owner.key", "--scheme", "sealed")
    evit("index", vault, index, "--key", args.scratch / "owner.key", "--model", args.model)
    return index


def scores(index: SealedIndex, corel: Path) -> None:
    vectors, number = index.vectors(), {path: row for row, path in enumerate(index.paths)}
    indexed = [row for row in rows(corel) if row["file"] in number]
    splits = {f"split {split}": [row for row in indexed if row[f"split_{split}"] == "test"] for split in "ab"}
    for name, tested in (splits if any(splits.values()) else {"validation": indexed}).items():
        found = retrieval_scores(
            vectors[[number[row["file"]] for row in tested]], [row["label"] for row in tested]
        )
        print(f"{name}: hits {found['map_at_100_hits']:.4f}, strict {found['map_at_100']:.4f}")


def words(index: SealedIndex, corel: Path) -> None:
    """A result is right only if it is of the class that the phrase was written for."""
    labels = {row["file"]: row["label"] for row in rows(corel)}
    present, right = {labels[path] for path in index.paths}, []
    for line in Path(__file__).with_name("corel_words.txt").read_text().splitlines()[1:]:
        label, phrase = line.split(" ", 1)
        if label in present:
            hits = index.by_words(phrase)
            right.append([labels[index.describe(hit.id)["path"]] == label for hit in hits])
    print(
        f"{len(right)} phrases: first right {np.mean(right, 0)[0]:.3f}, of the first ten {np.mean(right):.3f}"
    )


def _screenshot(photo: Image.Image) -> Image.Image:
    """The photo as a post in a browser's window, of which it covers about a third."""
    page = Image.new("RGB", (1280, 800), "#f0f2f5")
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, 1280, 60), "#dee1e6")
    draw.rounded_rectangle((120, 14, 1100, 46), 16, "white")
    draw.text((140, 20), "photos.example/shared/album", "#333", font_size=18)
    for line, text in enumerate(("Home", "Albums", "Shared with me", "Favourites", "Archive", "Settings")):
        draw.text((30, 100 + 44 * line), text, "#333", font_size=20)
    scale = min(780 / photo.width, 560 / photo.height)
    shown = photo.resize((round(photo.width * scale), round(photo.height * scale)), Image.Resampling.BICUBIC)
    page.paste(shown, (700 - shown.width // 2, 110))
    draw.text((310, 700), "Posted yesterday. 14 likes, 3 comments", "#333", font_size=20)
    return page


ALTERATIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "grey": lambda photo: photo.convert("L"),
    "turned": lambda photo: photo.transpose(random.choice(list(Image.Transpose)[2:5])),
    "screenshot": _screenshot,
    "cropped": lambda photo: ImageOps.crop(photo, min(photo.size) // 20),
}


def copies(index: SealedIndex, corel: Path, count: int = 100) -> None:
    random.seed(0)
    originals = random.sample(sorted(index.paths), count)
    for name, alter in ALTERATIONS.items():
        first = near = 0
        for path in originals:
            alter(Image.open(corel / "images" / path).convert("RGB")).save(
                copy := io.BytesIO(), "JPEG", quality=80
            )
            hit = index.by_photo(copy.getvalue(), 1)[0]
            first += (right := index.describe(hit.id)["path"] == path)
            near += right and hit.score >= THRESHOLD
        print(f"{name}: the original is first for {first} of {count}, and a duplicate for {near}", flush=True)
    groups = index.duplicates()
    print(f"of the {len(index.ids)} originals, {sum(map(len, groups))} fall into {len(groups)} groups")


def synthetic_index(folder: Path, key: OwnerKey, count: int, dim: int) -> None:
    """An index of random vectors, which share one empty thumbnail pack."""
    folder.mkdir(parents=True)
    writer = Writer(folder, key, Manifest.new(key, "synthetic", "0" * 64, dim, True))
    draw = np.random.default_rng(0)
    pack = writer.pack({})
    for start in range(0, count, PACK_ROWS):
        vectors = quantised(draw.normal(size=(min(PACK_ROWS, count - start), dim)))
        writer.add(
            [
                Row(
                    f"{n:032x}.jpg",
                    f"{n:032x}",
                    f"{2000 + n % 25}/trip {n % 400}/IMG_{n:06}.jpg",
                    f"{2000 + n % 25}-06-30T12:00:00",
                    pack,
                    vector,
                    draw.integers(0, 256, (SKETCH_SIDE, SKETCH_SIDE), np.uint8),
                )
                for n, vector in enumerate(vectors, start)
            ]
        )
    writer.commit()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    jobs = {"scores": scores, "words": words, "copies": copies}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("corel", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", default="siglip")
    parser.add_argument("--validation", action="store_true")
    args = parser.parse_args()
    key = _key(args.scratch)
    with open_sealed(_build(args), key) as index:
        jobs[args.job](index, args.corel)


if __name__ == "__main__":
    main()
