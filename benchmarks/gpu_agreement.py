"""Whether the accelerator computes what the CPU does: both steps, a resumed run, and embedding.

    python -m benchmarks.gpu_agreement [--data FEATURES.npz] [--set model.depth=2]

Each case trains for a few steps through the real loop, with dropout and augmentation on. The reference is
float32 on the CPU. The exit status is 1 if any case is out of bounds.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

STEPS, IMAGES = 4, 16
SHORT = [f"steps={STEPS}", "batch_size=4", "log_every=1", "checkpoint_every=2", "validation.fraction=0"]
# The largest differences allowed in a loss (relative, above 1) and in an entry of a unit embedding.
# Matrix products in float32 use TF32 on recent GPUs, which keeps 10 bits.
BOUNDS = {"float32": (1e-2, 5e-3), "bfloat16": (5e-2, 3e-2)}


def losses(workdir: Path) -> list[float]:
    return [json.loads(line)["loss"] for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def case(name: str, dtype: str, reference: bool, args: argparse.Namespace) -> dict[str, np.ndarray]:
    """Trains and embeds. On the accelerator it then goes back to the middle checkpoint and resumes."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if reference:
        os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    from evit_jax.baseline.compare import random_batch
    from evit_jax.models.saved import load_model
    from evit_jax.training.config import read_config
    from evit_jax.training.loop import train
    from input_pipeline.records import Catalogue, Features, Tags
    from input_pipeline.store import ArrayStore, open_features

    rows, batch = np.arange(IMAGES), random_batch(IMAGES)
    features = Features(batch.lengths[:, 0], batch.huffman[:, 0])
    features = open_features(args.data).read(rows) if args.data else features
    store = ArrayStore(
        Catalogue(rows.astype(str), (rows % 4).astype(str), None, rows), features, Tags("paper")
    )
    config = read_config(name, [*SHORT, f"dtype={dtype}", *args.set])
    result = {"device": np.array(jax.devices()[0].device_kind)}
    with tempfile.TemporaryDirectory() as folder:
        workdir = Path(folder)
        for run in ("",) if reference else ("", "resumed "):
            if run:
                shutil.rmtree(workdir / "checkpoints" / str(STEPS))
            train(config, store, workdir, devices=jax.devices()[:1])
            model = load_model(workdir)
            if not run:
                embed = jax.jit(model.embed, static_argnames="dtype")
            result[run + "embeddings"] = np.asarray(embed(model.variables, *features, dtype=dtype))
            result[run + "losses"] = np.array(losses(workdir))
    return result


def differences(ours: dict, theirs: dict, run: str = "") -> tuple[float, float]:
    loss = np.abs(ours[run + "losses"] - theirs["losses"]) / np.maximum(theirs["losses"], 1)
    return loss.max(), np.abs(ours[run + "embeddings"] - theirs["embeddings"]).max()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="features to take 16 images from (default: random ones)")
    parser.add_argument("--configs", nargs="+", default=["paper-moco", "paper-arcface"])
    parser.add_argument("--dtypes", nargs="+", default=list(BOUNDS), choices=list(BOUNDS))
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    args = parser.parse_args()
    failures, cases = 0, [(name, dtype) for name in args.configs for dtype in args.dtypes]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as pool:
        references = {name: pool.submit(case, name, "float32", True, args) for name in args.configs}
        futures = [pool.submit(case, name, dtype, False, args) for name, dtype in cases]
        for (name, dtype), future in zip(cases, futures, strict=True):
            if error := future.exception() or references[name].exception():
                print(f"{name} {dtype}: FAILED: {type(error).__name__}: {str(error)[:600]}", flush=True)
                failures += 1
                continue
            result = future.result()
            cpu, resumed = (
                differences(result, references[name].result()),
                differences(result, result, "resumed "),
            )
            agrees = np.all(np.array([cpu, resumed]) <= BOUNDS[dtype])
            failures += not agrees
            print(
                f"{name} {dtype} on {result['device']}: {'agrees' if agrees else 'DIFFERS'}. "
                f"Against the CPU: losses {cpu[0]:.1e}, embeddings {cpu[1]:.1e}. "
                f"Resumed against unbroken: losses {resumed[0]:.1e}, embeddings {resumed[1]:.1e}",
                flush=True,
            )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
