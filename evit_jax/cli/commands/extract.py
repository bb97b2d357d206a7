"""Read features from cipher files, with no key.

OUT becomes a TFDS dataset of ArrayRecord shards, or one file if it ends in .npz.
"""

import argparse
import logging

from evit_jax.cli.label_arguments import add_meaning_arguments, labels_in

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cipher", metavar="CIPHER", help="a cipher folder or file, or a server's folder")
    parser.add_argument("out", metavar="OUT", help="a folder or an .npz file, local or under gs://")
    parser.add_argument("--labels", metavar="CSV", help="labels by id (default: CIPHER/labels.csv)")
    parser.add_argument(
        "--split-column", metavar="NAME", help="the split to keep, if the labels have several"
    )
    add_meaning_arguments(parser)
    parser.add_argument(
        "--shard",
        metavar="I/N",
        help="do part I of N, from 0, unless it is done; give every part the same OUT",
    )
    parser.add_argument(
        "--compress",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="make a TFDS dataset a third of the size, and several times slower to read",
    )


def run(args: argparse.Namespace) -> int:
    from evit_jax.features.extract import extract
    from input_pipeline.shards import Shard

    shard = None if args.shard is None else Shard.parse(args.shard)
    labels = labels_in(args, needs_split=False)
    done = extract(args.cipher, args.out, labels, args.split_column, shard, fork=True, compress=args.compress)
    logger.info(
        "%sextracted %d photos%s to %s%s%s",
        f"skipped shard {shard}: it has already " * done.skipped,
        done.photos,
        f" and {done.views} views" if done.views else "",
        args.out,
        f"; {len(done.failed)} could not be read" if done.failed else "",
        f"; shard {done.missing} still to come" if done.missing else "",
    )
    return 1 if done.failed else 0
