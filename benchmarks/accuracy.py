"""Retrieval accuracy on Corel10K's test rows, with each run's wall time.

    python -m benchmarks.accuracy COREL SCRATCH [--setting usual|views|harder] [--seeds 0 1 2]

COREL holds `images/` and `splits.csv`. A finished run is not repeated.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

from benchmarks import corel
from evit_jax.evaluation.metrics import retrieval_scores
from evit_jax.models.embedder import Embedder
from evit_jax.models.saved import load_model
from input_pipeline.store import open_features

RUNS = (
    *("histogram:a", "compact-moco:a", "compact-arcface-open:a"),
    *("histogram:b", "compact-moco:b", "compact-arcface:b"),
)


def test_scores(model_name: str | Path, data: Path) -> dict[str, float]:
    """Both scores, and the hits score of the first 64 dimensions and of the closed-form part alone."""
    model, store = load_model(model_name), open_features(data)
    catalogue, embedder = store.catalogue, Embedder(model)
    rows = catalogue.photo_rows[np.asarray(catalogue.splits)[catalogue.photo_rows] == "test"]
    embeddings = np.concatenate([embedder(part) for part in store.stream(np.array_split(rows, 10))])

    def scored(columns: int) -> dict[str, float]:
        prefix = embeddings[:, :columns]
        unit = prefix / np.linalg.norm(prefix, axis=1, keepdims=True)
        return retrieval_scores(unit, np.asarray(catalogue.labels)[rows])

    whole = scored(model.dims[-1])
    scores = {"hits": whole["map_at_100_hits"], "strict": whole["map_at_100"]}
    scores["hits at 64"] = scored(64)["map_at_100_hits"]
    if vars(model.config).get("anchor"):
        scores["closed form"] = scored(model.config.anchor_width)["map_at_100_hits"]
    return scores


def measure(args: argparse.Namespace, config: str, split: str, seed: int) -> dict[str, float]:
    data = corel.features(args.corel, args.scratch, args.setting, split)
    workdir = args.scratch / "-".join([args.setting, config, split, str(seed), *args.set])
    if not (result := workdir / "result.json").exists():
        changes = [f"seed={seed}", *args.set, *(["validation.by=classes"] if split == "a" else [])]
        start = time.perf_counter()
        corel.evit("train", config, "--data", data, "--workdir", workdir, *(f"--set={c}" for c in changes))
        seconds = time.perf_counter() - start
        result.write_text(json.dumps(test_scores(workdir, data) | {"seconds": seconds}))
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corel", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--setting", choices=corel.SETTINGS, default="usual")
    parser.add_argument("--runs", nargs="+", default=RUNS, metavar="CONFIG:SPLIT")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    args = parser.parse_args()
    for run in args.runs:
        config, split = run.split(":")
        seeds = args.seeds[:1] if config == "histogram" else args.seeds
        results = [measure(args, config, split, seed) for seed in seeds]
        columns = {name: [result[name] for result in results] for name in results[0]}
        cells = (f"{name} {np.mean(v):.3f} ({min(v):.3f}-{max(v):.3f})" for name, v in columns.items())
        print(args.setting, run, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
