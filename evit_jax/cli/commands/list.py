"""Print a CSV of id,path, to join search results to the owner's photos."""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cipher", metavar="CIPHER", type=Path, help="a cipher folder or file")
    parser.add_argument("--key", required=True, type=Path, help="the owner's key file, or a share file")


def run(args: argparse.Namespace) -> int:
    from evit_base.workers import Workers
    from evit_jax.cipher.catalogue import list_photos
    from evit_jax.cipher.keys import load_key
    from input_pipeline.tables import write_table

    paths, report = list_photos(args.cipher, load_key(args.key), Workers(processes=True))
    if paths or report.ok:
        write_table(sys.stdout.buffer, {"id": paths, "path": paths.values()})
        sys.stdout.flush()
    if report.ok:
        return 0
    report.log()
    return 1
