"""Times SigLIP and DINOv2 beside `transformers`, in turns and on the same cores. It needs the weights.

python -m benchmarks.pretrained                   photos and words, and a new process's first answer
python -m benchmarks.pretrained --drift PHOTOS    how far the quick decoding of large photos moves vectors
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from evit_base.errors import EvitError
from evit_base.workers import usable_cores
from evit_jax.evaluation.embed import list_photos
from evit_jax.jpeg import rendition
from evit_jax.models.pretrained import Pretrained, load_pretrained

WORDS = "a dog on a beach"
OUR_START = f"""
from evit_jax.models.pretrained import load_pretrained
load_pretrained("siglip").embed_words([{WORDS!r}])
"""
THEIR_START = f"""
import sys, torch, transformers
tokenizer = transformers.SiglipTokenizer(sys.argv[1] + "/spiece.model")
ids = tokenizer([{WORDS!r}], padding="max_length", return_tensors="pt").input_ids
with torch.inference_mode():
    transformers.SiglipTextModel.from_pretrained(sys.argv[1])(ids)
"""


class Peer:
    """The same model in `transformers`, from pictures to unit vectors."""

    def __init__(self, model: Pretrained) -> None:
        self.whole = transformers.AutoModel.from_pretrained(model.folder)
        self.tower = getattr(self.whole, "vision_model", self.whole)
        kind = (
            transformers.SiglipImageProcessorPil if model.reads_words else transformers.BitImageProcessorPil
        )
        self.processor = kind.from_pretrained(model.folder)

    def __call__(self, pictures: list[Image.Image], batch_size: int = 1) -> np.ndarray:
        batches = self.processor(pictures, return_tensors="pt").pixel_values.split(batch_size)
        vectors = torch.cat([self.tower(batch).pooler_output for batch in batches])
        return torch.nn.functional.normalize(vectors).numpy()


def embed(model: Pretrained, pictures: list[Image.Image]) -> np.ndarray:
    return model.embed_pixels(np.stack([model.prepare(picture) for picture in pictures]))


def race(rounds: int, clock: Callable[[], float], *rivals: Callable[[], object]) -> list[float]:
    """The best seconds of each rival. A first round, in which they compile, does not count."""
    seconds = np.zeros((1 + rounds, len(rivals)))
    for turn, rival in np.ndindex(seconds.shape):
        start = clock()
        rivals[rival]()
        seconds[turn, rival] = clock() - start
    return seconds[1:].min(axis=0).tolist()


def show(what: str, ours: float, theirs: float, note: str = "") -> None:
    print(f"{what:34}{ours * 1e3:9.0f}{theirs * 1e3:14.0f}{theirs / ours:8.2f}x  {note}", flush=True)


def speed(name: str, count: int, rounds: int, clock: Callable[[], float]) -> None:
    model, half = load_pretrained(name), load_pretrained(name, dtype="bfloat16")
    peer, noise = Peer(model), np.random.default_rng(0).integers(0, 256, (count, 8, 12, 3), np.uint8)
    pictures = [Image.fromarray(each).resize((500, 375), Image.Resampling.BICUBIC) for each in noise]
    found = {}
    ours, halved, *theirs = race(
        rounds,
        clock,
        lambda: found.update(ours=embed(model, pictures)),
        lambda: found.update(half=embed(half, pictures)),
        lambda: found.update(theirs=peer(pictures, 2)),
        lambda: peer(pictures, count),
    )
    for kind, what, seconds in [("ours", "", ours), ("half", ", ours in bfloat16", halved)]:
        apart = np.linalg.norm(found[kind] - found["theirs"], axis=1).max()
        note = f"vectors {apart:.0e} apart, cosine {1 - apart**2 / 2:.5f}"
        show(f"{name}: a photo{what}", seconds / count, min(theirs) / count, note)
    if model.reads_words:
        tokenizer = transformers.SiglipTokenizer(str(model.folder / "spiece.model"))
        ids = tokenizer([WORDS], padding="max_length", return_tensors="pt").input_ids
        rivals = lambda: model.embed_words([WORDS]), lambda: peer.whole.text_model(ids)
        show(f"{name}: a text", *race(3 * rounds, clock, *rivals))


def start() -> None:
    folder = load_pretrained("siglip").folder

    def process(script: str) -> Callable[[], object]:
        return lambda: subprocess.run([sys.executable, "-c", script, folder], check=True, capture_output=True)

    show(
        "siglip: a text, in a new process",
        *race(1, time.perf_counter, process(OUR_START), process(THEIR_START)),
    )


def drift(name: str, photos: Path) -> None:
    model, cosines = load_pretrained(name), []
    peer, (folder, ids) = Peer(model), list_photos(photos, print)
    for path in (folder / each for each in ids):
        try:
            shrunk, whole = rendition.decode(path.read_bytes()), ImageOps.exif_transpose(Image.open(path))
        except (EvitError, OSError):
            continue
        if shrunk.size != whole.size:
            cosines.append(float(embed(model, [shrunk])[0] @ peer([whole.convert("RGB")])[0]))
    if not cosines:
        sys.exit(f"no photo in {photos} is large enough to be shrunk: give some of 768 x 512 or more")
    print(f"{name}: {len(cosines)} shrunk; cosine median {np.median(cosines):.4f}, least {min(cosines):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["dinov2", "siglip"])
    parser.add_argument("--photos", type=int, default=8, help="in each round")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, under taskset")
    parser.add_argument("--drift", type=Path, metavar="PHOTOS")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(usable_cores())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if args.drift:
        for name in args.models:
            drift(name, args.drift)
        return
    print(f"{f'Milliseconds on {usable_cores()} cores':34}{'evit':>9}{'transformers':>14}{'speed':>9}")
    for name in args.models:
        speed(name, args.photos, args.rounds, time.process_time if args.cpu_time else time.perf_counter)
    if "siglip" in args.models and not args.cpu_time:
        start()


if __name__ == "__main__":
    main()
