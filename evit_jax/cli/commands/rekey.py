"""Change the key of a cipher folder, its trash and its sealed index.

It needs no originals, writes nothing plain, and verifies every new file. Run again, it goes on where it
stopped. The old folder stays unless you pass --delete --yes.
"""

import argparse
import logging
import os
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING

from evit_jax.errors import EvitError

if TYPE_CHECKING:
    from evit_jax.client.rekey import RekeyReport

logger = logging.getLogger(__name__)

NEW_PASSPHRASE_VARIABLE = "EVIT_NEW_PASSPHRASE"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cipher", metavar="CIPHER", help="the cipher folder, or a server's folder")
    add("new", metavar="NEW", help="a new folder, for the files under the new key")
    add("--key", required=True, type=Path, help="the old key file")
    add(
        "--new-key",
        required=True,
        type=Path,
        help=f"the new key file; its passphrase may be in {NEW_PASSPHRASE_VARIABLE}",
    )
    add("--index", help="the sealed index of CIPHER, to carry over with no embedding")
    add("--new-index", help="a new folder for that (default: NEW.index)")
    add(
        "--names",
        metavar="FILE",
        type=Path,
        help="your label file or dataset, so that classes keep their names",
    )
    add("--delete", action="store_true", help="once all is verified, delete the old files and index")
    add("--yes", action="store_true", help="let --delete go ahead; without it, it only says what would go")
    add("--jobs", metavar="N", type=int, help="files to work on at once (default: one for each core)")


def run(args: argparse.Namespace) -> int:
    from evit_base.workers import Workers
    from evit_jax.cipher.keys import load_owner_key
    from evit_jax.cipher.label_file import read_names
    from evit_jax.client.rekey import rekey

    if args.yes and not args.delete:
        raise EvitError("--yes only confirms --delete: give both, or neither")
    key = load_owner_key(args.key)
    new_key = load_owner_key(args.new_key, os.environ.get(NEW_PASSPHRASE_VARIABLE))
    report = rekey(
        *(args.cipher, args.new, key, new_key),
        index=args.index,
        new_index=args.new_index,
        names=read_names(args.names) if args.names else (),
        delete=args.delete and args.yes,
        workers=Workers(args.jobs, processes=True),
    )
    if report.deleted:
        logger.info("deleted the old files of %s%s", args.cipher, f", and {args.index}" if args.index else "")
    elif args.delete:
        cause = "it needs --yes" if report.ok else "some files failed"
        logger.warning("--delete has deleted nothing, since %s", cause)
    if report.remaining:
        logger.info("still under the old key: %s", "; ".join(report.remaining))
    logger.info("next:\n  %s", "\n  ".join(_next_steps(args, report)))
    return 0 if report.ok else 1


def _next_steps(args: argparse.Namespace, report: "RekeyReport") -> list[str]:
    if not report.ok:
        return [
            "keep the old key; restore each failed file, as evit pull does, or move it out; then run again"
        ]
    new, index = quote(args.new), report.new_index and quote(str(report.new_index))
    steps = []
    if report.unindexed:
        command = f"evit index {new} {index} --key {quote(str(args.new_key))}"
        steps.append(f"the old index lacked {report.unindexed:,} of the files, so add those: {command}")
    if not report.deleted:
        steps.append("to delete the old files here, and --index, run again with --delete --yes")
    with_index = f" --index {index} --new-index" if index else ""
    return [
        *steps,
        f"each server has the old files until: evit push {new} URL --delete --yes{with_index}",
        "and those in its trash until: evit trash INDEX --empty --yes, on its folder or with a token",
        "share files open only the old files: make new ones with evit share",
        "features, embeddings and keyless indexes have the old ids: make them again",
        "keep the old key for as long as you need any copy that is still under it",
    ]
