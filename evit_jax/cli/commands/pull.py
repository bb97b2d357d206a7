"""Fetch a server's cipher files, to restore an archive or to mend one.

Each file is checked against the server's digest, and all against its sealed index, if it has one. A conflict
is named and left, and running it again resumes. Then evit decrypt gives the photos back.
"""

import argparse
import logging
import shlex
from pathlib import Path

from evit_jax.cli.server_arguments import add_server_arguments, add_transfer_arguments, server_options

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="the server, such as http://127.0.0.1:8000")
    add("cipher", metavar="CIPHER", help="the cipher folder, made if there is none")
    add("--index", help="also fetch the server's sealed index, into this folder")
    add("--new-index", action="store_true", help="take it even if it does not follow the last one seen")
    add("--overwrite", action="store_true", help="settle conflicts for the server; ours go to the trash")
    add(
        "--delete",
        action="store_true",
        help="with --yes, move files that the server has deleted to the trash",
    )
    add("--yes", action="store_true", help="let --delete go ahead")
    add(
        "--key", type=Path, help="the owner's key, to name the files that a restore lacks and open labels.csv"
    )
    add_server_arguments(parser, "a token to read with")
    add_transfer_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from evit_jax.cipher.keys import load_owner_key
    from evit_jax.client.pull import pull

    report = pull(
        args.url,
        args.cipher,
        index=args.index,
        new_index=args.new_index,
        overwrite=args.overwrite,
        jobs=args.jobs,
        retries=args.retries,
        key=load_owner_key(args.key) if args.key else None,
        delete=args.delete,
        yes=args.yes,
        **server_options(args),
    )
    logger.info("%s", report.summary("fetched", "here"))
    if args.index:
        logger.info("the sealed index is in %s (new parts: %d)", args.index, report.parts)
        update = shlex.join(["evit", "index", args.cipher, args.index, "--key", "KEY"])
        logger.info("to check it, and tell it where its files now are, run: %s", update)
    return 1 if report.failed else 0
