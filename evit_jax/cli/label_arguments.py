"""The options that say what a source's labels and split words mean, for each command that reads some."""

import argparse
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from input_pipeline.labels import Labels, Meanings


def add_meaning_arguments(
    parser: argparse.ArgumentParser, *, splits: bool = True, column: bool = True
) -> None:
    """`splits` adds `--split-word`, which goes with a `--split-column` of the command's own."""
    add = parser.add_argument_group("where labels can be read in two ways (see docs/labels.md)").add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    if column:
        add("--label-column", metavar="NAME", help="the column or field that holds the labels")
    add("--missing-label", metavar="WORD", help="this means no label; may be repeated", **repeated)
    add("--real-label", metavar="WORD", help="this is a class, as NA may be; may be repeated", **repeated)
    add("--lookalikes", choices=("merge", "keep"), help="whether Cat and cat, or 1 and 01, are one class")
    if splits:
        add(
            "--split-word",
            metavar="WORD=SPLIT",
            type=_pair,
            help="such as 0=train; may be repeated",
            **repeated,
        )


def _pair(text: str) -> tuple[str, str]:
    word, equals, split = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not WORD=SPLIT, as holdout=test is")
    return word, split.strip()


def meanings_in(args: argparse.Namespace) -> "Meanings":
    from input_pipeline.labels import Meanings

    given = vars(args)
    return Meanings(
        given.get("label_column"),
        given.get("split_column"),
        args.missing_label,
        args.real_label,
        args.lookalikes,
        dict(given.get("split_word", ())),
    )


def labels_in(args: argparse.Namespace, needs_split: bool = True) -> "Labels | None":
    """The file given as `--labels`, read as the options say."""
    from input_pipeline.labels import read_labels

    return read_labels(args.labels, None, meanings_in(args), needs_split=needs_split) if args.labels else None
