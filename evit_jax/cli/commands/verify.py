"""Check every seal of a cipher folder, without writing anything.

With --source, also fail for each file that is not backed up: missing, changed, or held search-only.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cipher", metavar="CIPHER", type=Path, help="a cipher folder or file")
    add("--key", required=True, type=Path, help="the owner's key file, or a share file")
    add(
        "--source",
        metavar="SRC",
        type=Path,
        help="the photos or dataset that were encrypted, to compare with",
    )
    add(
        "--all-files",
        action="store_true",
        help="compare a dataset's files as they are, not the pictures in them",
    )
    add(
        "--exclude",
        metavar="GLOB",
        action="append",
        default=[],
        help="skip the source's files and folders that match; may be repeated",
    )
    add("--jobs", metavar="N", type=int, help="files to work on at once (default: one for each core)")


def run(args: argparse.Namespace) -> int:
    from evit_base.workers import Workers
    from evit_jax.cipher.keys import load_key
    from evit_jax.cipher.verification import verify_tree

    workers = Workers(args.jobs, processes=True)
    report = verify_tree(
        args.cipher, load_key(args.key), args.source, workers, exclude=args.exclude, all_files=args.all_files
    )
    return 0 if report.ok else 1
