"""The sealed way on Corel10K's test photos, and its speed among 100,000.

    python -m benchmarks.sealed scores COREL SCRATCH --model dinov2
    python -m benchmarks.sealed words COREL SCRATCH
    python -m benchmarks.sealed copies COREL SCRATCH
    python -m benchmarks.sealed speed SCRATCH
    python -m benchmarks.sealed exact SCRATCH

The first three encrypt and index as a user would, and reuse what is already made. With --validation, they
take 700 photos that neither split tests on.
"""

import argparse
import io
import json
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from benchmarks.corel import evit, rows
from evit_jax.cipher.keys import OwnerKey, generate_key, load_owner_key
from evit_jax.client.sealed.format import SKETCH_SIDE, Manifest, Row, quantised
from evit_jax.client.sealed.index import THRESHOLD, Filter, SealedIndex, open_sealed
from evit_jax.client.sealed.update import PACK_ROWS, Writer
from evit_jax.evaluation.metrics import retrieval_scores
from evit_jax.models.pretrained import Pretrained, load_pretrained


def _key(scratch: Path) -> OwnerKey:
    path = scratch / "owner.key"
    return load_owner_key(path) if path.exists() else generate_key(path)


def _build(args: argparse.Namespace) -> Path:
    chosen = [
        row for row in rows(args.corel) if ("test" in (row["split_a"], row["split_b"])) != args.validation
    ]
    prefix = "validation-" if args.validation else ""
    photos, vault, index = (
        args.scratch / f"{prefix}{name}" for name in ("photos", "vault", f"{args.model}.index")
    )
    photos.mkdir(parents=True, exist_ok=True)
    for row in chosen[:: 7 if args.validation else 1]:
        shutil.copy2(args.corel / "images" / row["file"], photos)
    evit("encrypt", photos, vault, "--key", args.scratch / "owner.key", "--scheme", "sealed")
    evit("index", vault, index, "--key", args.scratch / "owner.key", "--model", args.model)
    return index


def scores(index: SealedIndex, corel: Path) -> None:
    vectors, number = index.vectors(), {path: row for row, path in enumerate(index.paths)}
    for split in "ab":
        tested = [row for row in rows(corel) if row[f"split_{split}"] == "test"]
        found = retrieval_scores(
            vectors[[number[row["file"]] for row in tested]], [row["label"] for row in tested]
        )
        print(f"split {split}: hits {found['map_at_100_hits']:.4f}, strict {found['map_at_100']:.4f}")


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


def synthetic_index(
    folder: Path, key: OwnerKey, count: int, dim: int, encoder: Pretrained | None = None
) -> None:
    """An index of random vectors, which share one empty thumbnail pack."""
    made_by = (encoder.name, encoder.revision) if encoder else ("synthetic", "0" * 64)
    folder.mkdir(parents=True)
    writer, draw = Writer(folder, key, Manifest.new(key, *made_by, dim, True)), np.random.default_rng(0)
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


def exact(scratch: Path, count: int = 60_000, dim: int = 768, queries: int = 200) -> None:
    """Near-copies with one sketch, each one photo's vector plus noise of a hundredth of its length."""
    key, draw = _key(scratch), np.random.default_rng(0)
    vectors = draw.standard_normal(dim, np.float32) + 0.01 * draw.standard_normal((count, dim), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    sketches = draw.integers(0, 256, (1, SKETCH_SIDE, SKETCH_SIDE), np.uint8)
    (folder := scratch / "near-copies.index").mkdir()
    writer = Writer(folder, key, Manifest.new(key, "synthetic", "0" * 64, dim, False))
    pack = writer.pack({})
    for row, vector in enumerate(quantised(vectors)):
        writer.add([Row(str(row), "", "", "", pack, vector, sketches[0])])
    writer.commit()
    with open_sealed(folder, key) as index:
        rows = range(0, count, count // queries)
        first = sum(index.nearest(vectors[row], 1, sketches=sketches)[0].id == str(row) for row in rows)
    print(f"an exact copy is first {first} times of {queries}")


def _median(work: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def speed(scratch: Path, count: int = 100_000) -> None:
    key, encoder, folder = _key(scratch), load_pretrained("siglip"), scratch / "synthetic.index"
    if not folder.exists():
        synthetic_index(folder, key, count, encoder.dim, encoder)
    with open_sealed(folder, key) as index:
        query, plain, where = (
            encoder.embed_words(["a dog on a beach"])[0],
            index.vectors(),
            Filter("2010", path="*trip 1*"),
        )
        peer = _median(lambda: np.argpartition(plain @ query, -10), 30)
        for name, work in {
            "a warm query": lambda: index.nearest(query),
            "with a date and a pattern": lambda: index.nearest(query, where=where),
        }.items():
            seconds = _median(work, 30)
            print(f"{name}: {seconds * 1e3:.1f} ms, {seconds / peer:.1f}x plain NumPy ({peer * 1e3:.1f} ms)")
        print(f"the encoder, for words: {_median(lambda: encoder.embed_words(['a cat']), 10) * 1e3:.0f} ms")
    command = [sys.executable, "-m", "evit_jax", "search", str(folder), "--key", f"{scratch}/owner.key"]
    command.append("--json")
    whole = _median(lambda: json.loads(subprocess.check_output([*command, "--text", "a dog on a beach"])), 5)
    peer = _median(lambda: subprocess.check_call([sys.executable, "-c", "import jax"]), 5)
    print(f"evit search --text: {whole:.1f} s, {whole / peer:.1f}x importing JAX ({peer:.1f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    jobs = {"scores": scores, "words": words, "copies": copies}
    synthetic: dict[str, Callable[[Path], None]] = {"speed": speed, "exact": exact}
    parser.add_argument("job", choices=[*jobs, *synthetic])
    parser.add_argument("corel", type=Path, nargs="?")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", default="siglip")
    parser.add_argument("--validation", action="store_true")
    args = parser.parse_args()
    if args.job in synthetic:
        return synthetic[args.job](args.scratch)
    key = _key(args.scratch)
    with open_sealed(_build(args), key) as index:
        jobs[args.job](index, args.corel)


if __name__ == "__main__":
    main()
