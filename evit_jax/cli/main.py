"""The `evit` entry point: the list of commands, and what becomes of their errors."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from functools import cache

from evit_base.errors import EvitError, explained, may_pass
from evit_jax import __version__
from evit_jax.cli import archive, baseline, embeddings, encryption, launch, shield, training
from evit_jax.cli.arguments import Parser

COMMANDS = {
    "Encrypt photos": encryption.COMMANDS,
    "Train a model, with no key": (*training.COMMANDS, *launch.COMMANDS),
    "Use a model and its embeddings": (*embeddings.COMMANDS, shield.evit_shield),
    "Compare with the paper's code": (baseline.evit_baseline,),
    "Keep and search an archive": archive.COMMANDS,
}


@cache
def build_parser() -> Parser:
    parser = Parser(
        prog="evit",
        description="Search photos that stay encrypted.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"evit {__version__}")
    choices = parser.add_subparsers(metavar="COMMAND", required=True, help="one of those below")
    lines = []
    for title, commands in COMMANDS.items():
        lines += ["", f"{title}:"]
        for each in commands:
            lines.append(f"  {each.name:12}{each.summary}")
            subparser = choices.add_parser(each.name, description=each.description)
            subparser.set_defaults(run=each.run, mistake_status=1)
            each.add_to(subparser)
    parser.epilog = "\n".join(lines[1:])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    args = build_parser().parse_args(argv)
    handler = logging.StreamHandler()
    for name in ("evit_jax", "input_pipeline"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
    try:
        # A command that ends with 1 by itself has named its bad files, which would only fail again.
        return args.mistake_status if (status := args.run(args) or 0) == 1 else status
    except BrokenPipeError:
        # Python flushes standard output as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (EvitError, OSError) as error:
        print("evit:", *explained(error).splitlines(), file=sys.stderr)
        return 1 if may_pass(error) else args.mistake_status
    except KeyboardInterrupt:
        print("evit: interrupted", file=sys.stderr)
        return 130
