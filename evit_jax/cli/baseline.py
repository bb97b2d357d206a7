"""`evit baseline`: the commands that work with the authors' PyTorch code."""

import json
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from evit_base.errors import EvitError
from evit_jax.cli.arguments import (
    EXCLUDE,
    JOBS,
    JSON,
    MEANINGS,
    REPEATED,
    SPLIT_COLUMN,
    Arg,
    Args,
    command,
    labels_in,
)
from evit_jax.cli.training import SET, TRAINED_ON

if TYPE_CHECKING:
    from evit_jax.experiments.design import Stage, Trial

logger = logging.getLogger(__name__)

HEADS = Arg("--heads N", "attention heads, which a checkpoint's shapes do not show (default: 8)", type=int)
LABELS = (
    Arg("--labels CSV", "a table with the columns file and label, and any splits"),
    MEANINGS,
    SPLIT_COLUMN,
)
NPZ = Arg("OUT", "the .npz file to write")


@command(
    Arg("CKPT", "a .pth file from either of the authors' trainers", dest="checkpoint"),
    Arg("DIR", "the saved model to write, for --model and --init", dest="folder"),
    HEADS,
)
def evit_baseline_import(args: Args) -> None:
    """Make a saved model from a PyTorch checkpoint."""
    from evit_jax.baseline.checkpoints import import_checkpoint

    model = import_checkpoint(args.checkpoint, args.folder, args.heads)
    sizes = ", ".join(f"{name} {vars(model.config)[name]}" for name in ("width", "depth", "heads", "mlp"))
    kept = " and ".join(name for name in ("key_encoder", "queue", "centres") if name in model.head)
    logger.info("saved a ViT (%s) in %s%s", sizes, args.folder, kept and f", with its {kept}")


@command(
    Arg("DIR", "a workdir or a saved model", dest="model"),
    Arg("CKPT", "the .pth file to write", dest="checkpoint"),
)
def evit_baseline_export(args: Args) -> None:
    """Make a PyTorch checkpoint from a saved model."""
    from evit_jax.baseline.checkpoints import export_checkpoint

    export_checkpoint(args.model, args.checkpoint)
    logger.info("wrote %s", args.checkpoint)


@command(
    Arg(
        "SRC", "the folder that holds difffeature_matrix and huffman_feature, or our features", dest="source"
    ),
    Arg("OUT", "an .npz file, or a folder for files in the authors' format"),
    Arg(
        "--layout",
        "in the authors' format, two .npy files (the default) or two folders with a file for each photo",
        choices=("matrices", "folders"),
        default="matrices",
    ),
    *LABELS,
)
def evit_baseline_features(args: Args) -> None:
    """Convert the authors' .npy features to ours, or ours to theirs."""
    from evit_jax.baseline.features import convert_features

    count = convert_features(args.source, args.out, labels_in(args), args.split_column, args.layout)
    logger.info("wrote the features of %d images to %s", count, args.out)


@command(
    Arg("PHOTOS", "a plain photo, or a folder of them"),
    NPZ,
    *LABELS,
    Arg("--seed N", "takes the place of the keys in the authors' code (default: 0)", type=int, default=0),
    JOBS,
    EXCLUDE,
)
def evit_baseline_extract(args: Args) -> int:
    """Make features from plain photos as the authors' code does, for an imported checkpoint."""
    from evit_jax.baseline.extract import extract_features

    report = extract_features(
        args.photos, args.out, labels_in(args), args.split_column, args.seed, args.jobs, exclude=args.exclude
    )
    logger.info("wrote the features of %d images to %s: %s", report.done.total(), args.out, report.summary())
    return int(not report.ok)


@command(Arg("CIPHER", "a folder of cipher files"), NPZ, *LABELS)
def evit_baseline_pixels(args: Args) -> int:
    """Store the cipher files' scrambled pixels in place of features, for the paper's Table 7."""
    from evit_jax.baseline.extract import extract_pixels

    done = extract_pixels(args.cipher, args.out, labels_in(args), args.split_column)
    logger.info("wrote the pixels of %d images to %s", done.photos, args.out)
    return int(bool(done.failed))


@command(
    Arg("MODEL", "a .pth file or a saved model (default: the paper's model, untrained)", nargs="?"),
    Arg("--data FEATURES", "take the batch from these features (default: a random batch)"),
    HEADS,
    SET,
    Arg("--best", "also time the PyTorch model fused and compiled"),
    Arg("--only", "make only this comparison", choices=("numbers", "speed")),
    JSON,
)
def evit_baseline_compare(args: Args) -> int:
    """Compare our numbers and speed with those of a PyTorch copy of the authors' model."""
    from evit_jax.baseline import compare

    def show(line: str) -> None:
        if not args.json:
            print(line, flush=True)

    config, model = compare.comparison_setup(args.model, args.overrides, args.heads)
    found, rates, dropout = [], {}, compare.dropout_words(config)
    if args.only != "speed":
        show(
            f"Largest differences, over {config.steps} steps of {config.batch_size} images, without dropout:"
        )
        for each in compare.differences(config, model, args.data):
            found.append(each)
            verdict = "within" if each.agrees else "OUTSIDE"
            show(f"  {each.job:8}{each.quantity:17}{each.largest:.1e}  {verdict} {each.bound:.0e}")
    if args.only != "numbers":
        show(f"Images a second at batch {config.batch_size}, {config.dtype}, all with {dropout}:")
        for job in compare.JOBS:
            rates[job] = compare.speeds(config, job, compare.CONTENDERS[: None if args.best else 2])
            show(f"  {job:8}{compare.speed_words(rates[job])}")
    if args.json:
        report = {"differences": [each._asdict() for each in found], "images_per_second": rates}
        print(json.dumps({**report, "dropout": dropout, "batch_size": config.batch_size}))
    return int(not all(each.agrees for each in found))


@command(
    Arg(
        "--data [NAME=]FEATURES",
        "labelled features, for a column; repeatable",
        required=True,
        action="append",
    ),
    Arg("--pixels [NAME=]FEATURES", "that column's file from evit baseline pixels, for Table 7", **REPEATED),
    TRAINED_ON,
    Arg("--workdir DIR", "where each run's folder goes", required=True),
    Arg(
        "--tables",
        "the tables to make (default: all)",
        nargs="+",
        type=int,
        choices=(4, 5, 6, 7),
        default=[4, 5, 6, 7],
    ),
    Arg(
        "--size",
        "the model (default: small); paper needs a GPU",
        choices=("small", "paper"),
        default="small",
    ),
    Arg("--jobs N", "how many runs at a time (default: 1)", type=int, default=1),
    SET,
    Arg("--dry-run", "print each cell's folder, and train nothing"),
    Arg("--json", "print the cells as a JSON list"),
)
def evit_baseline_sweep(args: Args) -> int:
    """Run the ablations of the paper's Tables 4 to 7, or resume them, and print the tables.

    This is evit experiment ablations, or ablations-paper, for the tables that you choose.
    """
    from evit_jax.experiments.design import Dataset, datasets_from, expand, read_experiment
    from evit_jax.experiments.experiment import as_text, recorded, result_rows, run_experiment
    from evit_jax.training.cluster import leave_accelerators

    if args.dry_run or args.jobs > 1:
        leave_accelerators()
    paths, pixels = datasets_from(args.data), datasets_from(args.pixels)
    if unknown := set(pixels) - set(paths):
        raise EvitError(f"--pixels names the column {min(unknown)!r}, and no --data does: use the same NAME=")
    paths |= {f"{name}-pixels": path for name, path in pixels.items()}
    data = {name: Dataset.open(path, args.trained_on) for name, path in paths.items()}
    for name, features in data.items():
        if name.endswith("-pixels") != (features.tags.scheme == "pixels"):
            raise EvitError(f"{features.path}: give features to --data, and cipher pixels to --pixels")
    whole = read_experiment("ablations-paper" if args.size == "paper" else "ablations")
    # Here a column may have any name, and gets every table.
    whole = replace(whole, stages=[replace(stage, datasets=()) for stage in whole.stages])
    experiment = whole.only([stage.name for stage in whole.stages if _table_of(stage) in args.tables])
    trials, failed = expand(experiment, data, args.overrides, args.workdir), 0
    if not args.dry_run:
        failed = run_experiment(experiment, data, args.workdir, args.overrides, args.jobs).failed
    runs = [trial.run for trial in trials if trial.run]
    results = {run.name: run.name if args.dry_run else recorded(run, args.workdir) or "" for run in runs}
    trials = [trial for trial in trials if _table_of(trial.stage) in args.tables]
    if args.json:
        print(json.dumps([_cell(trial, trial.run and results[trial.run.name]) for trial in trials]))
    else:
        print(as_text(result_rows(trials, results)))
    return int(bool(failed))


def _table_of(stage: "Stage") -> int:
    return int(stage.table.removeprefix("Table ").partition(".")[0])


def _cell(trial: "Trial", result: object) -> dict[str, object]:
    """One entry of a table, whose row has the paper's name. `result` is its scores, or a note."""
    names = {"model.depth": "L = {}", "arcface.scale": "s = {}", "arcface.margin": "margin {}"}
    point, run = trial.point, trial.run and trial.run.name
    row = ", ".join(names[name].format(point[name]) for name in names if name in point) or trial.stage.name
    scores = result if isinstance(result, dict) else None
    return {
        "table": _table_of(trial.stage),
        "row": f"{row}, seed {point['seed']}" if "seed" in point else row,
        "column": trial.dataset,
        "run": run,
        "scores": scores,
        "note": "needs --pixels" if not run else "" if scores or result == run else "failed",
    }


@command(
    subcommands=(
        evit_baseline_import,
        evit_baseline_export,
        evit_baseline_features,
        evit_baseline_extract,
        evit_baseline_pixels,
        evit_baseline_compare,
        evit_baseline_sweep,
    )
)
def evit_baseline(args: Args) -> int | None:
    """Exchange checkpoints and features with the authors' PyTorch code, and compare results."""
    return args.subcommand.run(args)
