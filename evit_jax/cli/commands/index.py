"""Build or update a search index from cipher files.

It needs no key. Run again, it embeds only what is new or changed, and removes the images whose files
have gone from the folder. The index carries its model, and notes where the cipher files are.
"""

import argparse
import logging

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cipher", metavar="CIPHER", help="a cipher folder, or one cipher file")
    parser.add_argument("index", metavar="INDEX", help="the index's folder, made if there is none")
    parser.add_argument(
        "--model",
        metavar="DIR",
        help="for a new index: a workdir, a saved model or 'histogram' (default: the packaged model)",
    )
    parser.add_argument(
        "--dim", type=int, help="for a new index: a smaller size that the model was trained for"
    )
    parser.add_argument(
        "--copy", action="store_true", help="keep copies of the cipher files inside the index"
    )
    parser.add_argument(
        "--prune", action="store_true", help="remove every image that is not in CIPHER, uploaded ones too"
    )


def run(args: argparse.Namespace) -> int:
    from evit_jax.search.update import update_index

    report = update_index(args.cipher, args.index, args.model, dim=args.dim, copy=args.copy, prune=args.prune)
    counts = [f"{count} {name}" for name, count in vars(report).items() if count or name == "added"]
    logger.info("%s: %s", args.index, ", ".join(counts))
    return 1 if report.failed else 0
