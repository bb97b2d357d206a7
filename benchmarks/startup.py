"""The processor time of one local search and of embedding one photo, beside an earlier commit's.

    git worktree add ../earlier COMMIT
    python -m benchmarks.startup ../earlier

Each command is a whole process, and its time is user plus system, of all threads. Both sides use this
Python and the same files, run once to fill their caches, and then take turns. The median is printed.
A model is a folder, a packaged model's name, or `vit`, an untrained ViT of the paper's size.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parents[1]
MODELS = ["default", "histogram", "vit"]
# The peer writes it, so that both sides can open it. Training would not change its cost.
SAVE_VIT = """
import sys, jax, numpy as np
from evit_jax.models.model import Model
from evit_jax.models.saved import save_model
from evit_jax.models.vit import ViTConfig
from input_pipeline.records import Tags
image = np.zeros((1, 384, 128), np.uint8), np.zeros((1, 522), np.int32)
variables = ViTConfig().build().init(jax.random.key(0), *image)
save_model(Model(ViTConfig(), variables, Tags("paper", 100)), sys.argv[1])
"""


def evit(checkout, work, *arguments):
    """Runs a command of `checkout`, and returns its processor seconds and its output."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(
        [sys.executable, "-m", "evit_jax", *map(str, arguments)],
        cwd=checkout,
        env=os.environ | {"XDG_CACHE_HOME": str(work / "cache"), "XDG_STATE_HOME": str(work / "state")},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{checkout}: evit {arguments[0]} failed: {done.stderr}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stdout


def make_archive(peer, work, count=24):
    """Under the `paper` scheme, which every model reads, and under the default."""
    random = np.random.default_rng(0)
    (work / "photos").mkdir()
    for number in range(count):
        noise = Image.fromarray(random.integers(0, 256, (4 + 3 * number, 6 + 4 * number, 3), np.uint8))
        noise.resize((384, 256), Image.Resampling.BICUBIC).save(work / "photos" / f"{number}.jpg", quality=90)
    evit(peer, work, "keygen", work / "key")
    for scheme in ("paper", "shuffled"):
        evit(peer, work, "encrypt", work / "photos", work / scheme, "--key", work / "key", "--scheme", scheme)


def cipher_folder(work, model):
    return work / ("shuffled" if model in MODELS[:2] else "paper")


def jobs(work, side, model):
    photo, cipher = work / "photos" / "12.jpg", min(cipher_folder(work, model).glob("*.jpg"))
    search, opened = (
        ["search", side / "index", "--json"],
        ["--key", work / "key", "--html", side / "page.html"],
    )
    return {
        "search, photo": [*search, photo],
        "search, cipher file": [*search, cipher],
        "search --key --html --save": [*search, photo, *opened, "--save", side / "saved"],
        "embed, cipher file": ["embed", cipher, side / "vector.npz", "--model", model],
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("peer", type=Path, help="a checkout of an earlier commit")
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="MODEL")
    parser.add_argument("--jobs", nargs="+", default=[""], metavar="WORD", help="only jobs with one of these")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(f"{'model':16}{'job':28}{'peer':>8}{'ours':>8}{'ratio':>7}  largest difference")
    with tempfile.TemporaryDirectory() as folder:
        make_archive(args.peer, work := Path(folder))
        for number, name in enumerate(args.models):
            model = Path(name).resolve() if Path(name).exists() else name
            if model == "vit":
                subprocess.run(
                    [sys.executable, "-c", SAVE_VIT, model := work / "vit"], cwd=args.peer, check=True
                )
            sides = {args.peer: work / f"peer{number}", ROOT: work / f"ours{number}"}
            for checkout, side in sides.items():
                evit(checkout, work, "index", cipher_folder(work, model), side / "index", "--model", model)
                evit(checkout, work, *jobs(work, side, model)["search, photo"])
            for job in (job for job in jobs(work, work, model) if any(word in job for word in args.jobs)):
                seconds, numbers = {checkout: [] for checkout in sides}, {}
                for checkout, side in [*sides.items()] * args.repeats:
                    spent, printed = evit(checkout, work, *jobs(work, side, model)[job])
                    seconds[checkout].append(spent)
                    scores = printed and [hit["score"] for hit in json.loads(printed)]
                    numbers[checkout] = np.array(scores or np.load(side / "vector.npz")["embeddings"])
                theirs, ours = map(statistics.median, seconds.values())
                gap = np.abs(np.subtract(*numbers.values())).max()
                row = f"{Path(name).name:16}{job:28}{theirs:7.2f}s{ours:7.2f}s{ours / theirs:7.2f}  {gap:.0e}"
                print(row, flush=True)


if __name__ == "__main__":
    main()
