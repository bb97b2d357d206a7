"""Write the keys of chosen images to a file that opens those and no others.

Its holder passes it as --key to decrypt or search. It opens each image whole, with its EXIF and path, and
cannot be revoked.
"""

import argparse
import logging
from pathlib import Path

_COLUMNS = ("id", "path", "file")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cipher", metavar="CIPHER", type=Path, help="the cipher folder, or the one cipher file to share")
    names = add("names", metavar="ID", nargs="+", default=[], help="an id, or a path as evit list shows it")
    # With nargs="*", argparse would refuse ids that follow an option.
    names.required = False
    add("--key", required=True, type=Path, help="the owner's key file")
    add("-o", "--out", required=True, type=Path, help="the share file to make; never overwritten")
    add(
        "--from",
        dest="table",
        metavar="CSV",
        type=Path,
        help="also share a CSV file's id, path or file column",
    )


def run(args: argparse.Namespace) -> None:
    from evit_jax.cipher.catalogue import share_images
    from evit_jax.cipher.keys import check_new, load_owner_key, save_key
    from evit_jax.cipher.report import counted
    from input_pipeline.tables import read_table

    check_new(args.out)
    table = read_table(args.table, [_COLUMNS]) if args.table else {}
    names = args.names + next((table[column] for column in _COLUMNS if column in table), [])
    shared = share_images(args.cipher, load_owner_key(args.key), names)
    save_key(shared, args.out)
    logging.getLogger(__name__).info(
        "wrote the keys of %s to %s; they cannot be revoked", counted(len(shared.keys), "image"), args.out
    )
