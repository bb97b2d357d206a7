"""Add a seeded split to a label file, or make Corel10K's two published splits.

Give OUT to evit encrypt --labels.
"""

import argparse
import logging

from evit_jax.cli.label_arguments import add_meaning_arguments, meanings_in
from evit_jax.errors import EvitError

logger = logging.getLogger(__name__)

_SETTINGS = ("by", "test", "validation", "seed", "column")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("src", metavar="SRC", help="a label file; with --corel10k, the folder of its images")
    add("out", metavar="OUT", help="the label file to write")
    add(
        "--by",
        choices=("photos", "classes"),
        help="hold out a share of each class's photos (the default), or whole classes",
    )
    add("--test", metavar="SHARE", type=float, help="the share to test on (default: 0.3)")
    add("--validation", metavar="SHARE", type=float, help="the share to validate on (default: 0)")
    add("--seed", metavar="N", type=int, help="another seed gives another split (default: 0)")
    add("--column", metavar="NAME", help="the new column's name (default: split)")
    add("--corel10k", action="store_true", help="write Corel10K's labels, split_a and split_b")
    add_meaning_arguments(parser, splits=False)


def run(args: argparse.Namespace) -> None:
    from input_pipeline.corel10k import split_corel10k
    from input_pipeline.labels import SPLITS
    from input_pipeline.splitting import split_labels

    settings = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    if args.corel10k:
        if settings:
            raise EvitError(f"Corel10K's published splits are fixed: drop --{next(iter(settings))}")
        split_corel10k(args.src, args.out)
        logger.info("wrote Corel10K's labels, split_a and split_b to %s", args.out)
        return
    counts = split_labels(args.src, args.out, meanings=meanings_in(args), **settings)
    parts = [
        f"{counts[split]:,} {split or 'unlabelled, in no split'}" for split in (*SPLITS, "") if counts[split]
    ]
    logger.info("wrote %s: %s", args.out, ", ".join(parts))
