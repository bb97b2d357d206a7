"""Group the copies in a sealed index.

It prints each group's paths, with an empty line between groups, and deletes nothing.
"""

import argparse
import json
import logging
from pathlib import Path

from evit_jax.cli.index_arguments import add_filter_arguments, add_place_arguments, filter_of, place_options

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("index", metavar="INDEX", help="a sealed index's folder, or a server's URL")
    add("--key", required=True, type=Path, help="the owner's key file")
    add("--threshold", type=float, metavar="SCORE", help="how alike two copies are, up to 1 (default: 0.985)")
    add("--json", action="store_true", help='print a list of groups, each a list of {"id", "path", "date"}')
    add_place_arguments(parser)
    add_filter_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from evit_base.text import printable
    from evit_jax.cipher.keys import load_key
    from evit_jax.cipher.report import counted
    from evit_jax.client.sealed.copies import THRESHOLD
    from evit_jax.client.sealed.index import open_sealed

    where, threshold = filter_of(args), THRESHOLD if args.threshold is None else args.threshold
    with open_sealed(args.index, load_key(args.key), **place_options(args)) as index:
        groups = [[index.describe(image) for image in group] for group in index.duplicates(threshold, where)]
    if args.json:
        print(json.dumps(groups))
    elif groups:
        print("\n\n".join("\n".join(printable(photo["path"]) for photo in group) for group in groups))
    logger.info("%s of copies among %s", counted(len(groups), "group"), counted(len(index.ids), "photo"))
