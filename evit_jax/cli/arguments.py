"""How a command is declared, and the arguments that many commands share.

A command is a function named `evit_NAME`, whose docstring is its help. It imports its libraries in its body,
so that no command waits for another's, and so that one that needs no key never loads the cipher.
"""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

if TYPE_CHECKING:
    from input_pipeline.labels import Labels, Meanings
    from input_pipeline.shards import Shard

Args = argparse.Namespace


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, and takes flags only in full."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help\n")


class Arg:
    """An argument, spelled as the help shows it: `SRC`, `[QUERY]`, `--jobs N`, or a switch such as `--json`.

    `settings` go to argparse's `add_argument`.
    """

    def __init__(self, spelling: str, help: str, **settings: Any) -> None:
        self.spelling, self.help, self.settings = spelling, help, settings

    def add_to(self, parser: Any) -> None:
        settings = {"help": self.help.replace("%", "%%")} | self.settings
        if not self.spelling.startswith("-"):
            settings = {"dest": self.spelling.strip("[]").lower(), "metavar": self.spelling} | settings
            # With nargs="?" or "*", argparse would refuse a value that follows an option.
            parser.add_argument(**settings).required &= not self.spelling.startswith("[")
            return
        flags = self.spelling.split()
        if not flags[-1].startswith("-"):
            settings["metavar"] = flags.pop()
        elif "choices" not in settings:
            settings.setdefault("action", "store_true")
        parser.add_argument(*flags, **settings)


class Group:
    """Arguments that the help shows under a title."""

    def __init__(self, title: str, *arguments: Arg) -> None:
        self.title, self.arguments = title, arguments

    def add_to(self, parser: Parser) -> None:
        group = parser.add_argument_group(self.title)
        for argument in self.arguments:
            argument.add_to(group)


class OneOf:
    """Options that exclude each other."""

    def __init__(self, *arguments: Arg) -> None:
        self.arguments = arguments

    def add_to(self, parser: Parser) -> None:
        group = parser.add_mutually_exclusive_group()
        for argument in self.arguments:
            argument.add_to(group)


class Command(NamedTuple):
    """`run` returns the exit status, where None is 0. It finds a chosen subcommand in `args.subcommand`."""

    name: str
    description: str
    run: Callable[[Args], int | None]
    arguments: tuple[Arg | Group | OneOf, ...]
    subcommands: tuple["Command", ...]

    @property
    def summary(self) -> str:
        return self.description.splitlines()[0]

    def add_to(self, parser: Parser) -> None:
        for argument in self.arguments:
            argument.add_to(parser)
        if self.subcommands:
            choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
            for each in self.subcommands:
                subparser = choices.add_parser(each.name, help=each.summary, description=each.description)
                subparser.set_defaults(subcommand=each)
                each.add_to(subparser)


def command(
    *arguments: Arg | Group | OneOf, subcommands: tuple[Command, ...] = ()
) -> Callable[[Callable[[Args], int | None]], Command]:
    """Makes a function into the command that has the last word of its name."""
    return lambda run: Command(
        run.__name__.rpartition("_")[2], inspect.getdoc(run) or run.__name__, run, arguments, subcommands
    )


def values(args: Args, *names: str) -> dict[str, Any]:
    """The arguments of these names, as keywords for a function."""
    return {name: getattr(args, name) for name in names}


def given(args: Args, *names: str) -> dict[str, Any]:
    """As `values`, less those that are None, so that the function's own defaults hold."""
    return {name: value for name, value in values(args, *names).items() if value is not None}


REPEATED: dict[str, Any] = {"action": "append", "default": []}

OWNER_KEY = Arg("--key KEY", "the owner's key file, from evit keygen", required=True, type=Path)
ANY_KEY = Arg("--key KEY", "the owner's key file, or a file from evit share", required=True, type=Path)
JOBS = Arg("--jobs N", "how many files to work on at once (default: one for each core)", type=int)
EXCLUDE = Arg("--exclude GLOB", "skip files and folders that match, such as '*.tmp'; repeatable", **REPEATED)
JSON = Arg("--json", "print the result as JSON")
SHARD = Arg("--shard I/N", "do only part I of N, counting from 0; give every part the same OUT")
#: For the commands that `evit launch` runs. A scheduler must be able to tell their mistakes from outages.
MISTAKE_STATUS = Arg(
    "--mistake-status N",
    "the exit status for a failure that a restart cannot cure (default: 1)",
    type=int,
    choices=range(1, 126),
    default=1,
)


def shard_in(args: Args) -> "Shard | None":
    from input_pipeline.shards import Shard

    return None if args.shard is None else Shard.parse(args.shard)


def _word_and_split(text: str) -> tuple[str, str]:
    word, equals, split = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not WORD=SPLIT, as holdout=test is")
    return word, split.strip()


READING_LABELS = "how to read labels (see docs/labels.md)"
LABEL_COLUMN = Arg("--label-column NAME", "the column or field that holds the labels")
LABEL_WORDS = (
    Arg("--missing-label WORD", "read this word as no label; repeatable", **REPEATED),
    Arg("--real-label WORD", "read this word, such as NA, as the name of a class; repeatable", **REPEATED),
    Arg("--lookalikes", "whether Cat and cat, or 1 and 01, are one class", choices=("merge", "keep")),
)
SPLIT_COLUMN = Arg("--split-column NAME", "the column that holds the split, if the labels have several")
SPLIT_WORD = Arg(
    "--split-word WORD=SPLIT",
    "read this word as that split, as in 0=train; repeatable",
    type=_word_and_split,
    **REPEATED,
)
MEANINGS = Group(READING_LABELS, LABEL_COLUMN, *LABEL_WORDS, SPLIT_WORD)


def meanings_in(args: Args) -> "Meanings":
    from input_pipeline.labels import Meanings

    return Meanings(
        getattr(args, "label_column", None),
        getattr(args, "split_column", None),
        args.missing_label,
        args.real_label,
        args.lookalikes,
        dict(getattr(args, "split_word", ())),
    )


def labels_in(args: Args, needs_split: bool = True) -> "Labels | None":
    """The file given as `--labels`, read as the options say."""
    from input_pipeline.labels import read_labels

    return read_labels(args.labels, None, meanings_in(args), needs_split=needs_split) if args.labels else None
