"""Bring a server up to date with a cipher folder, and repair its damaged copies.

An edit replaces the version that this folder last sent or fetched; a conflict is named and left. Broken
connections are retried, and running it again resumes. Labels are sent sealed, and views are not sent.
"""

import argparse
import logging
from pathlib import Path

from evit_jax.cli.server_arguments import add_server_arguments, add_transfer_arguments, server_options

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cipher", metavar="CIPHER", help="a cipher folder, or one cipher file")
    parser.add_argument("url", metavar="URL", help="the server, such as http://127.0.0.1:8000")
    parser.add_argument("--index", type=Path, help="also send this sealed index, from evit index --key")
    parser.add_argument(
        "--new-index", action="store_true", help="let it replace a sealed index that it did not grow from"
    )
    parser.add_argument(
        "--ignore-existing", action="store_true", help="never replace another file that has the same id"
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="settle conflicts for our copy; the server's goes to its trash",
    )
    parser.add_argument(
        "--quick", action="store_true", help="read no file that is already there, and so miss changed bytes"
    )
    parser.add_argument(
        "--delete", action="store_true", help="list the files that this folder once sent and no longer has"
    )
    parser.add_argument("--yes", action="store_true", help="with --delete, move them to the server's trash")
    add_server_arguments(parser, "a read-write token")
    add_transfer_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from evit_jax.client.push import push

    report = push(
        args.cipher,
        args.url,
        replace=not args.ignore_existing,
        jobs=args.jobs,
        retries=args.retries,
        index=args.index,
        new_index=args.new_index,
        overwrite=args.overwrite,
        quick=args.quick,
        delete=args.delete,
        yes=args.yes,
        **server_options(args),
    )
    logger.info("%s", report.summary("uploaded", "there"))
    if args.index:
        gaps = ", but it may name files that were not sent" if report.failed or args.ignore_existing else ""
        logger.info("the sealed index is in place (new parts: %d)%s", report.parts, gaps)
    return 1 if report.failed else 0
