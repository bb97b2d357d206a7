"""Work with the authors' PyTorch baseline: its checkpoints, its feature files and its tables."""

import argparse
import json
import logging
from functools import partial

from evit_jax.cli.label_arguments import add_meaning_arguments, labels_in

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    for add, act in [
        (_import_arguments, _import),
        (_export_arguments, _export),
        (_features_arguments, _features),
        (_extract_arguments, _extract),
        (_pixels_arguments, _pixels),
        (_compare_arguments, _compare),
        (_sweep_arguments, _sweep),
    ]:
        action = actions.add_parser(act.__name__[1:], help=act.__doc__, description=act.__doc__)
        add(action)
        action.set_defaults(act=act)


def run(args: argparse.Namespace) -> int | None:
    return args.act(args)


def _add_heads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--heads", type=int, help="attention heads, which shapes do not show (default: 8)")


def _add_labels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--labels", metavar="CSV", help="columns file (the id) and label, and any splits")
    add_meaning_arguments(parser)
    parser.add_argument("--split-column", metavar="NAME", help="the column of train, validation and test")


def _add_set(parser: argparse.ArgumentParser, example: str) -> None:
    text = f"change a config field, as in {example}; repeatable"
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE", help=text)


def _import_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CKPT", help="a .pth from either of the baseline's trainers")
    parser.add_argument("folder", metavar="DIR", help="the saved model, for --model and --init")
    _add_heads(parser)


def _import(args: argparse.Namespace) -> None:
    """Make a saved model from a PyTorch checkpoint."""
    from evit_jax.baseline.checkpoints import import_checkpoint

    model = import_checkpoint(args.checkpoint, args.folder, args.heads)
    sizes = ", ".join(f"{name} {vars(model.config)[name]}" for name in ("width", "depth", "heads", "mlp"))
    kept = " and ".join(name for name in ("key_encoder", "queue", "centres") if name in model.head)
    logger.info("saved a ViT (%s) in %s%s", sizes, args.folder, kept and f", with its {kept}")


def _export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR", help="a workdir or a saved model")
    parser.add_argument("checkpoint", metavar="CKPT", help="the .pth to write")


def _export(args: argparse.Namespace) -> None:
    """Make a PyTorch checkpoint from a saved model."""
    from evit_jax.baseline.checkpoints import export_checkpoint

    export_checkpoint(args.model, args.checkpoint)
    logger.info("wrote %s", args.checkpoint)


def _features_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SRC", help="the folder that holds difffeature_matrix and huffman_feature, or ours"
    )
    parser.add_argument("out", metavar="OUT", help="an .npz, or a folder for the baseline's files")
    parser.add_argument(
        "--layout",
        choices=("matrices", "folders"),
        default="matrices",
        help="going to the baseline: two .npy files (the default), or two folders with a file for each image",
    )
    _add_labels(parser)


def _features(args: argparse.Namespace) -> None:
    """Convert the baseline's .npy features to ours, or ours to the baseline's."""
    from evit_jax.baseline.features import convert_features

    count = convert_features(args.source, args.out, labels_in(args), args.split_column, args.layout)
    logger.info("wrote the features of %d images to %s", count, args.out)


def _extract_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", metavar="PHOTOS", help="a plain photo, or a folder of them")
    parser.add_argument("out", metavar="OUT", help="the .npz to write")
    _add_labels(parser)
    parser.add_argument("--seed", type=int, default=0, help="stands in for the baseline's keys (default: 0)")
    parser.add_argument("--jobs", type=int, metavar="N", help="photos at a time (default: one for each core)")
    parser.add_argument(
        "--exclude", action="append", default=[], metavar="GLOB", help="leave out, as evit encrypt does"
    )


def _extract(args: argparse.Namespace) -> int:
    """Make features from plain photos as the baseline does, for an imported checkpoint."""
    from evit_jax.baseline.extract import extract_features

    report = extract_features(
        args.photos, args.out, labels_in(args), args.split_column, args.seed, args.jobs, exclude=args.exclude
    )
    logger.info("wrote the features of %d images to %s: %s", report.done.total(), args.out, report.summary())
    return int(not report.ok)


def _pixels_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cipher", metavar="CIPHER", help="a folder of cipher files")
    parser.add_argument("out", metavar="OUT", help="the .npz to write")
    _add_labels(parser)


def _pixels(args: argparse.Namespace) -> int:
    """Store the cipher files' decoded pixels in place of features, for Table 7."""
    from evit_jax.baseline.extract import extract_pixels

    count, failed = extract_pixels(args.cipher, args.out, labels_in(args), args.split_column)
    logger.info("wrote the pixels of %d images to %s", count, args.out)
    return int(failed > 0)


def _compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a .pth or a saved model (default: the paper's, untrained)"
    )
    parser.add_argument("--data", metavar="FEATURES", help="take the batch from here (default: random)")
    _add_heads(parser)
    _add_set(parser, "batch_size=8 or model.depth=2")
    parser.add_argument("--best", action="store_true", help="also time the twin fused and compiled")
    parser.add_argument("--only", choices=("numbers", "speed"), help="leave out the other half")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _compare(args: argparse.Namespace) -> int:
    """Compare numbers and speed with a PyTorch twin of the baseline."""
    from evit_jax.baseline.compare import (
        CONTENDERS,
        JOBS,
        comparison_setup,
        differences,
        dropout_words,
        speed_words,
        speeds,
    )

    def show(line: str) -> None:
        if not args.json:
            print(line, flush=True)

    config, model = comparison_setup(args.model, args.set, args.heads)
    found, rates = [], {}
    if args.only != "speed":
        show(
            f"Largest differences, over {config.steps} steps of {config.batch_size} images, without dropout:"
        )
        for each in differences(config, model, args.data):
            found.append(each)
            verdict = "within" if each.agrees else "OUTSIDE"
            show(f"  {each.job:8}{each.quantity:17}{each.largest:.1e}  {verdict} {each.bound:.0e}")
    if args.only != "numbers":
        show(
            f"Images a second at batch {config.batch_size}, {config.dtype}, all with {dropout_words(config)}:"
        )
        for job in JOBS:
            rates[job] = speeds(config, job, CONTENDERS if args.best else CONTENDERS[:2])
            show(f"  {job:8}{speed_words(rates[job])}")
    if args.json:
        report = {"differences": [each._asdict() for each in found], "images_per_second": rates}
        print(json.dumps({**report, "dropout": dropout_words(config), "batch_size": config.batch_size}))
    return int(not all(each.agrees for each in found))


def _sweep_arguments(parser: argparse.ArgumentParser) -> None:
    add_column = partial(parser.add_argument, action="append", metavar="[NAME=]FEATURES")
    add_column("--data", required=True, help="labelled features: one column; repeatable")
    add_column("--pixels", default=[], help="cipher pixels for that column, for Table 7")
    parser.add_argument("--trained-on", action="store_true", help="allow features with no split")
    parser.add_argument("--workdir", required=True, metavar="DIR", help="holds a folder for each run")
    parser.add_argument("--tables", nargs="+", type=int, choices=(4, 5, 6, 7), default=[4, 5, 6, 7])
    parser.add_argument("--size", choices=("compact", "paper"), default="compact", help="paper needs a GPU")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at a time (default: 1)")
    _add_set(parser, "steps=200")
    parser.add_argument("--dry-run", action="store_true", help="print each cell's folder, and train nothing")
    parser.add_argument("--json", action="store_true", help="print the cells as a JSON list")


def _sweep(args: argparse.Namespace) -> int:
    """Run the ablations of the paper's Tables 4 to 7, or resume them, and print the tables."""
    from evit_jax.baseline.sweep import format_tables, plan, sweep
    from evit_jax.experiments.design import datasets_from

    cells = plan(
        datasets_from(args.data),
        datasets_from(args.pixels),
        args.tables,
        args.size,
        args.set,
        args.trained_on,
        args.workdir,
    )
    cells = cells if args.dry_run else sweep(cells, args.workdir, args.jobs)
    if args.json:
        print(json.dumps([cell._asdict() | {"run": cell.run and cell.run.name} for cell in cells]))
    else:
        print(format_tables(cells))
    return int(any(cell.run and cell.note for cell in cells))
