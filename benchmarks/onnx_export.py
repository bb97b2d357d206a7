"""How far ONNX Runtime's vectors are from `embed`'s on real features, and how long each takes.

python -m benchmarks.onnx_export FEATURES MODEL[:DIM]...
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

from evit_base.workers import usable_cores
from evit_jax.evaluation.export import export_encoder
from evit_jax.models.embedder import IMAGES_PER_CPU, Embedder
from evit_jax.models.saved import load_model
from input_pipeline.records import Features
from input_pipeline.store import open_features


def timed(embed: Callable[[Features], np.ndarray], batches: list[Features]) -> tuple[np.ndarray, float]:
    """The vectors, and the processor's milliseconds for each, after a first batch."""
    embed(batches[0])
    start = time.process_time()
    vectors = np.concatenate([embed(batch) for batch in batches])
    return vectors, 1000 * (time.process_time() - start) / len(vectors)


def compare(model: str, dim: int | None, batches: list[Features]) -> str:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    with tempfile.TemporaryDirectory() as folder:
        export_encoder(path := Path(folder, "encoder.onnx"), model, dim)
        session = onnxruntime.InferenceSession(path, options)
    found, theirs = timed(lambda batch: session.run(None, batch._asdict())[0], batches)
    wanted, ours = timed(Embedder(load_model(model), dim), batches)
    gap = np.abs(found - wanted).max()
    return f"largest difference {gap:.0e} | ms an image: {theirs:.1f}, in JAX {ours:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features")
    parser.add_argument("models", nargs="+", metavar="MODEL[:DIM]")
    parser.add_argument("--batches", type=int, default=8, help=f"of {IMAGES_PER_CPU} images, evenly spread")
    args = parser.parse_args()
    store = open_features(args.features)
    rows = np.linspace(0, len(store.catalogue.ids) - 1, args.batches * IMAGES_PER_CPU, dtype=int)
    batches = list(store.stream(np.split(rows, args.batches)))
    for name in args.models:
        model, _, dim = name.partition(":")
        print(name, compare(model, int(dim) if dim else None, batches), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
