"""Encrypt a file, every file of a tree, or a dataset into a folder of cipher files.

A new folder is sealed unless keyless files are asked for, and a folder keeps its scheme and quality. Run
again, it skips what is done. Thumbnail caches are left out.
"""

import argparse
import logging
from pathlib import Path
from typing import Any

from evit_jax.cli.label_arguments import add_meaning_arguments, meanings_in
from evit_jax.jpeg.header import ALL_SCHEMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "src",
        metavar="SRC",
        type=Path,
        help="a photo or a folder of them; tar or Parquet files; a TFDS dataset",
    )
    add("out", metavar="OUT", type=Path, help="the cipher folder")
    add("--key", required=True, type=Path, help="the owner's key file, from evit keygen")
    add(
        "--scheme",
        choices=ALL_SCHEMES,
        help="sealed shows a server only sizes; shuffled files can be searched and trained on with no key, "
        "and show what is alike; paper also shows outlines (default: the folder's own, or sealed)",
    )
    add(
        "--quality",
        type=int,
        help="of a keyless file's picture, 1 to 100 (default: the folder's own, or 100)",
    )
    add("--keep-names", action="store_true", help="use paths as ids, which shows them to the server")
    add("--search-only", action="store_true", help="keyless files without originals: no backup")
    labels = parser.add_mutually_exclusive_group().add_argument
    labels(
        "--labels", metavar="CSV|folders", help="write OUT/labels.csv from a CSV file, or from folder names"
    )
    labels("--no-labels", action="store_true", help="leave a dataset's own labels and splits out")
    add("--split-column", metavar="NAME", help="the one split to keep, or none (default: all that are found)")
    add_meaning_arguments(parser)
    add("--views", metavar="N", type=int, default=0, help="add N altered, keyless copies of each photo")
    add("--shard", metavar="I/N", help="do only part I (from 0) of N; all parts write to the same OUT")
    add(
        "--overwrite",
        action="store_true",
        help="store edits, or apply --scheme and --quality; what would be lost goes to the trash",
    )
    add(
        "--all-files",
        action="store_true",
        help="seal a dataset's files as they are, not the pictures in them",
    )
    add(
        "--exclude",
        metavar="GLOB",
        action="append",
        default=[],
        help="skip the files and folders that match, such as '*.tmp' or drafts; may be repeated",
    )
    add("--prune", action="store_true", help="list the cipher files whose photos have left this source")
    add("--yes", action="store_true", help="with --prune, move them to the cipher folder's trash")
    add("--jobs", metavar="N", type=int, help="files to work on at once (default: one for each core)")


def arguments_of(args: argparse.Namespace) -> dict[str, Any]:
    """What every shard gives `encrypt_tree`."""
    from evit_jax.cipher.batch import Options
    from evit_jax.cipher.keys import load_owner_key

    options = Options(
        args.scheme, args.quality, args.keep_names, args.search_only, args.views, args.overwrite
    )
    key = load_owner_key(args.key)
    if args.key.resolve().is_relative_to(args.out.resolve()):
        logging.getLogger(__name__).warning("warning: the key lies inside %s: never upload it", args.out)
    given = {
        name: getattr(args, name) for name in ("src", "out", "labels", "exclude", "all_files", "prune", "yes")
    }
    return given | {
        "key": key,
        "options": options,
        "own_labels": not args.no_labels,
        "meanings": meanings_in(args),
    }


def run(args: argparse.Namespace) -> int:
    from evit_jax.cipher.batch import Workers, encrypt_tree
    from input_pipeline.shards import Shard

    shard = None if args.shard is None else Shard.parse(args.shard)
    workers = Workers(args.jobs, processes=True)
    return 0 if encrypt_tree(**arguments_of(args), shard=shard, workers=workers).ok else 1
