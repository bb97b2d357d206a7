"""From Corel10K's photos to every table and figure of the EViT paper, with the small ViT.

python -m benchmarks.reproduce COREL OUT [--only PART ...] [--jobs N]

COREL holds `images/` and `splits.csv`. Whatever OUT has already is not made again, so the same command
resumes. OUT/reproducing.md is the manual's page with your own scores in its tables.
"""

import argparse
import contextlib
import csv
import json
import logging
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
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
from evit_jax.experiments.design import Dataset, Trial, expand, read_experiment

SMALL = ("table3-small", "ablations", "distillation")
LARGE = ("table3-cpu", "distillation-large")
KEY, RUNS = Path("owner.key"), Path("runs")


def made(output: str, *command: object) -> str:
    """Runs the command unless its output is there. Every command writes its output whole or not at all."""
    if not Path(output).exists():
        corel.evit(*command)
    return output


def cipher(source: Path, name: str = "cipher") -> str:
    """`encrypt` finishes a folder that was begun, and passes quickly over one that is whole."""
    made(str(KEY), "keygen", KEY)
    photos = source / "images" if name == "cipher" else corel.without_traces(source, Path("resampled"))
    corel.evit("encrypt", photos, name, "--key", KEY, "--scheme", "paper", "--labels", source / "splits.csv")
    return name


def fewer_photos(count: int) -> Path:
    """Labels in which split b keeps only its first `count` training photos, as many of each class."""
    with open("cipher/labels.csv", newline="") as file:
        lines, kept = list(csv.DictReader(file)), Counter[str]()
    each = count // len({line["label"] for line in lines})
    for line in (line for line in lines if line["split_b"] == "train"):
        kept[line["label"]] += 1
        line["split_b"] = "train" if kept[line["label"]] <= each else ""
    results.write_lines(path := Path(f"labels-{count}.csv"), lines)
    return path


def features(source: Path, name: str) -> str:
    """The features `a` or `b`, or a variant of them such as `b-pixels`."""
    split, _, variant = name.partition("-")
    if not Path(out := f"{name}.npz").exists():
        folder = cipher(source, "cipher-harder" if variant == "harder" else "cipher")
        command = ["baseline", "pixels"] if variant == "pixels" else ["extract"]
        labels = ["--labels", fewer_photos(int(variant))] if variant.isdigit() else []
        corel.evit(*command, folder, out, "--split-column", f"split_{split}", *labels)
    return out


def inputs(source: Path, name: str) -> dict[str, str]:
    """Makes the features and the teachers that an experiment reads, and gives its `--data`."""
    stages = read_experiment(name).stages
    for teacher in {stage.set.get("distil.teacher", "") for stage in stages} - {""}:
        if not Path(teacher).exists():
            model = Path(teacher).stem
            corel.evit(
                "embed", cipher(source), teacher, "--key", KEY, "--model", model, "--dtype", "bfloat16"
            )
    names = ["a", "b", *sorted({f"b-{stage.data}" for stage in stages if stage.data})]
    return {each: features(source, each) for each in names}


def trials_of(name: str) -> list[Trial]:
    """The experiment's trials, on whichever features are there."""
    names = ["a", "b", *{f"b-{stage.data}" for stage in read_experiment(name).stages if stage.data}]
    data = {each: Dataset.open(f"{each}.npz") for each in names if Path(f"{each}.npz").exists()}
    return expand(read_experiment(name), data) if data else []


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
    key = load_owner_key(KEY)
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
        page = (results.DOCS / "reproducing.md").read_text("utf-8")
        Path("reproducing.md").write_text(results.filled(page, lines), "utf-8")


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
    logging.basicConfig(format="%(message)s")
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
