"""A parser that reports a mistake in one line, and never guesses at a flag in silence."""

import argparse
import itertools
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

# Version 0.1.0 let these be shortened. No new name may be, so none can change what a script's words mean.
_SHORTENED = """
accelerator-type accelerators account allow-paper attributes batch-size best ca-file coefficient-range
coordinator copy cpus data dim dry-run dtype encrypted-queries epsilon fit from heads help host html
identity-column ignore-existing image init jobs join-timeout json keep-names key keys labels layout limit
max-body memory model name namespace no-compress no-sweeps nodes num-processes only out overlap overwrite
partition passphrase photos pixels polyprotect port prefix process-id profile project projection prune public
puzzles quality replace report restarts retries rows runtime save scheme search-only seed service-account set
shard shield shield-public size source split split-column steps tables tasks-per-node time tls-cert tls-key
token-file views volume window workdir zone
""".split()  # noqa: SIM905
# Steps of `shield` gained these later, so there they give way to any other flag that begins the same.
_LATER_IN_SHIELD = ("--ca-file", "--html", "--key", "--prune")


class Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.allow_abbrev = False

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help\n")

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        # What follows a sub-command's name is for that one's parser.
        own = itertools.takewhile(
            lambda word: word != "--" and (word[:1] == "-" or not self._subparsers), words
        )
        spelled = list(map(self._in_full, own))
        return super().parse_known_args(spelled + words[len(spelled) :], namespace)

    def _in_full(self, word: str) -> str:
        start, equals, value = word.partition("=")
        flags = [flag for flag in self._option_string_actions if flag.startswith(start)]
        if not start.startswith("--") or start == "--" or start in flags or not flags:
            return word
        meant = [flag for flag in flags if flag[2:] in _SHORTENED]
        if "shield" in self.prog.split():
            meant = [flag for flag in meant if flag not in _LATER_IN_SHIELD] or meant
        if len(meant) != 1:
            self.error(f"there is no flag {start}: write {' or '.join(flags)} in full")
        print(f"warning: {self.prog} has no flag {start}, and takes it for {meant[0]}", file=sys.stderr)
        return meant[0] + equals + value
