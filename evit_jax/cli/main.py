"""The `evit` entry point."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from evit_base.errors import explained, may_pass
from evit_jax import __version__
from evit_jax.cli import commands
from evit_jax.errors import EvitError


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, and takes flags only in full."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help\n")


def build_parser() -> argparse.ArgumentParser:
    """Gathers the modules of `commands`. They import their libraries inside `run`, to keep this quick."""
    parser = Parser(
        prog="evit",
        description="Search photos that stay encrypted.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"evit {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True, help="one of those below")
    lines = []
    for title, names in commands.GROUPS.items():
        lines += ["", f"{title}:"]
        for name in names.split():
            module = importlib.import_module(f"{commands.__name__}.{name}")
            subparser = subparsers.add_parser(name, description=module.__doc__)
            lines.append(f"  {name:12}{str(module.__doc__).splitlines()[0]}")
            module.add_arguments(subparser)
            if name in commands.LAUNCHED:
                subparser.add_argument(
                    "--mistake-status",
                    type=int,
                    choices=range(1, 126),
                    metavar="N",
                    help="the exit status for a failure that starting again cannot cure (default: 1)",
                )
            subparser.set_defaults(run=module.run, mistake_status=1)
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
