"""List, save or empty the files that a cipher folder, an index or a server has given up.

Replaced, pruned and deleted files wait in a trash until it is emptied. To get one back, --save them, and
give that folder, or the one file, to evit list and evit decrypt.
"""

import argparse
import logging
from pathlib import Path

from evit_jax.cli.server_arguments import add_server_arguments, server_options
from evit_jax.errors import EvitError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("place", metavar="PLACE", help="a cipher folder, an index's folder, or a server's address")
    add("--save", type=Path, metavar="FOLDER", help="copy the files there, each as NAME/ID")
    add("--empty", action="store_true", help="delete them for good; it needs --yes")
    add("--yes", action="store_true", help="let --empty go ahead")
    add_server_arguments(parser, "a read-write token")


def run(args: argparse.Namespace) -> int:
    from evit_base.text import printable
    from evit_jax.client.trash import open_trash, save_trash

    if args.yes and not args.empty:
        raise EvitError("--yes only confirms --empty: give both, or neither")
    if args.save and args.empty:
        raise EvitError("--save and --empty are two runs: verify what was saved before you empty the trash")
    if args.save and args.save.resolve().is_relative_to(Path(args.place).resolve()):
        raise EvitError(
            f"{args.save} is inside {args.place}, where its files would count again: go beside it"
        )
    with open_trash(args.place, **server_options(args)) as trash:
        if args.yes:
            logger.info("%d deleted for good", trash.empty_trash())
            return 0
        if args.save:
            saved, failed = save_trash(trash, args.save)
            logger.info("%d saved in %s%s", saved, args.save, f", {failed} failed" if failed else "")
            return 1 if failed else 0
        items = sorted(trash.trashed(), key=lambda item: (item.time, item.id))
    for item in items:
        print(printable(item.time), item.size, printable(f"{item.name}/{item.id}"), sep="\t")
    size = sum(item.size or 0 for item in items) / 1e6
    cure = ": run again with --yes to delete them for good" if args.empty and items else ""
    logger.info("%d in the trash, %.1f MB%s", len(items), size, cure)
    return 0
