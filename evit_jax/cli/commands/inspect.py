"""Show what anyone can read from a cipher file without a key."""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="a cipher file")
    parser.add_argument("--json", action="store_true", help="print a JSON object")


def run(args: argparse.Namespace) -> None:
    from evit_jax.jpeg.inspection import inspect_file

    facts = inspect_file(args.file)
    if args.json:
        print(json.dumps(facts))
        return
    for name, value in facts.items():
        print(f"{name.replace('_', ' '):<23}{('no', 'yes')[value] if isinstance(value, bool) else value}")
