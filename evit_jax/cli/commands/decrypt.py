"""Restore the original files from a cipher file or a tree of them, for you alone to read."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("src", metavar="SRC", type=Path, help="a cipher file, or a folder of them")
    add("out", metavar="OUT", type=Path, help="the folder in which the photos get their paths back")
    add("--key", required=True, type=Path, help="the owner's key file, or a file from evit share")
    add("--overwrite", action="store_true", help="replace files in OUT that differ")
    add("--jobs", metavar="N", type=int, help="files to work on at once (default: one for each core)")


def run(args: argparse.Namespace) -> int:
    from evit_jax.cipher.batch import Workers, decrypt_tree
    from evit_jax.cipher.keys import load_key

    workers = Workers(args.jobs, processes=True)
    report = decrypt_tree(args.src, args.out, load_key(args.key), overwrite=args.overwrite, workers=workers)
    return 0 if report.ok else 1
