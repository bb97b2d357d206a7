"""From Corel10K's photos to every table and figure of the EViT paper, with the small ViT.

python -m benchmarks.reproduce COREL OUT [--only PART ...] [--jobs N]

COREL holds `images/` and `splits.csv`. Whatever OUT has already is not made again, so the same command
resumes. OUT/reproducing.md and OUT/results.md are the manual's pages, with your own scores in their tables.
"""

import argparse
import contextlib
import json
import logging
import subprocess
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import corel, results
from evit_jax import EvitError, read_config, run_experiment
from evit_jax.cipher.keys import load_owner_key
from evit_jax.cipher.stored import opaque_id
from evit_jax.client.query_vector import QueryEncoder
from evit_jax.evaluation.files import read_embeddings
from evit_jax.evaluation.summary import map_figure
from evit_jax.experiments.design import Dataset, Experiment, Trial, expand, read_experiment
from input_pipeline.records import Tags

SMALL = ("table3-small", "ablations", "distillation", "compact", "shortcut")
LARGE = ("table3-cpu", "distillation-large")
RUNS = Path("runs")
opened = cache(Dataset.open)


def datasets_of(experiment: Experiment) -> list[str]:
    """The names of the features that it reads."""
    trials = expand(experiment, {split: Dataset(split, split, Tags()) for split in "ab"})
    return sorted({f"{trial.dataset}-{trial.stage.data}".rstrip("-") for trial in trials})


def inputs(source: Path, name: str) -> dict[str, str]:
    """Makes the features and the teachers that an experiment reads, and gives its `--data`."""
    experiment = read_experiment(name)
    for teacher in {stage.set.get("distil.teacher", "") for stage in experiment.stages} - {""}:
        if not Path(teacher).exists():
            model = ["--model", Path(teacher).stem, "--dtype", "bfloat16"]
            corel.evit("embed", corel.encrypted(source), teacher, "--key", corel.KEY, *model)
    return {each: corel.features(source, each) for each in datasets_of(experiment)}


def trials_of(name: str) -> list[Trial]:
    """The experiment's trials, on whichever features are there."""
    experiment = read_experiment(name)
    paths = {each: Path(f"{each}.npz") for each in datasets_of(experiment)}
    data = {each: opened(path) for each, path in paths.items() if path.exists()}
    return expand(experiment, data) if data else []


def figure_9() -> None:
    """The paper's learning rate, with and without its warm-up."""
    config, figure = read_config("paper-moco"), Figure((5.2, 3.1), layout="constrained")
    axes, steps = figure.subplots(), np.linspace(0, config.steps - 1, 400)
    for name, warmup in ("with warm-up", config.optimiser.warmup), ("without", 0.0):
        rate = replace(config.optimiser, warmup=warmup).schedule(config.steps, config.batch_size)
        axes.plot(steps * config.batch_size / 7000, rate(steps), label=name)
    axes.set(xlabel="Epoch", ylabel="Learning rate")
    axes.legend()
    figure.savefig("figure-9.png", dpi=110)


def figure_10(source: Path, run: Path) -> None:
    """A t-SNE map of the test photos of ten classes."""
    ids, vectors, _ = read_embeddings(run / "test-embeddings.npz")
    key = load_owner_key(corel.KEY)
    label_of = {opaque_id(key, row["file"]): f"class {row['label']}" for row in corel.rows(source)}
    labels = np.array([label_of[each] for each in ids])
    shown = np.isin(labels, np.random.default_rng(0).choice(np.unique(labels), 10, replace=False))
    map_figure(vectors[shown], labels[shown]).savefig("figure-10.png", dpi=110)


def search_seconds(run: Path, queries: int = 200) -> float:
    """Table 8's time: from a query's cipher file to the best 100 of the test photos, one query at a time."""
    ids, gallery, _ = read_embeddings(run / "test-embeddings.npz")
    encode, seconds = QueryEncoder(run), []
    for image in ids[: queries + 1]:
        start = time.perf_counter()
        np.argsort(-(gallery @ encode(Path("cipher", image))))[:100]
        seconds.append(time.perf_counter() - start)
    # The first query compiles the model.
    return float(np.mean(seconds[1:]))


def figures(source: Path) -> None:
    """Figures 9 and 10 and Table 8's time, from whichever ArcFace models of Table 3 are trained."""
    figure_9()
    timed = {}
    for name in "table3-small", "table3-cpu":
        runs = (trial.run for trial in trials_of(name) if trial.dataset == "b" and trial.stage.init)
        if (run := next(runs, None)) and (RUNS / run.name / "scores.json").exists():
            figure_10(source, RUNS / run.name)
            timed[name] = round(search_seconds(RUNS / run.name), 4)
    Path("search-seconds.json").write_text(json.dumps(timed) + "\n")


def audit(source: Path) -> None:
    """Table 8's PSNR, Table 9, and Figures 11 and 12."""
    if not Path("audit.json").exists():
        options = ["--labels", source / "splits.csv", "--limit", "10000", "--puzzles", "30", "--json"]
        command = [sys.executable, "-m", "evit_jax", "audit", source / "images", *options]
        Path("audit.json").write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def report() -> None:
    lines = [line for name in SMALL + LARGE for line in results.lines_of(name, trials_of(name), RUNS)]
    if lines:
        results.write_lines(Path("results.csv"), lines)
        results.plot_curve(lines, Path("training-photos.png"))
        for page in results.PAGES:
            Path(page.name).write_text(results.filled(page.read_text("utf-8"), lines), "utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corel", type=lambda path: Path(path).resolve())
    parser.add_argument("out", type=Path)
    parts = [*SMALL, "figures", "audit"]
    parser.add_argument("--only", nargs="*", choices=[*LARGE, *parts], default=parts, help="the parts to do")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args, failed = parser.parse_args(), 0
    if not ((args.corel / "images").is_dir() and (args.corel / "splits.csv").is_file()):
        parser.error(f"{args.corel} must hold images/ and splits.csv, which evit split --corel10k writes")
    logging.basicConfig(format="%(message)s", force=True)
    logging.getLogger("evit_jax.experiments").setLevel(logging.INFO)
    args.out.mkdir(parents=True, exist_ok=True)
    # The experiments name their teachers' files relative to this folder.
    with contextlib.chdir(args.out):
        for name in (name for name in SMALL + LARGE if name in args.only):
            failed += run_experiment(name, inputs(args.corel, name), RUNS, jobs=args.jobs).failed
            report()
        if "figures" in args.only:
            figures(args.corel)
        if "audit" in args.only:
            audit(args.corel)
        if not set(args.only) & {*SMALL, *LARGE}:
            report()
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (EvitError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
