"""The options of the commands that open an index of either kind."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evit_base.guard import check_page, check_writable
from evit_jax.errors import EvitError

if TYPE_CHECKING:
    from evit_jax.client.sealed.index import Filter


def add_place_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--token-file", type=Path, metavar="FILE", help="the server's token (default: $EVIT_TOKEN)")
    add("--ca-file", type=Path, metavar="PEM", help="trust this certificate")
    add(
        "--new-index",
        action="store_true",
        help="accept a sealed index that does not follow the last one seen",
    )


def place_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `open_sealed`."""
    from evit_jax.search.protocol import client_token

    return {"token": client_token(args.token_file), "ca_file": args.ca_file, "new_index": args.new_index}


def add_index_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="DIR", help="the index's model; an index that was made with another is refused")
    add_place_arguments(parser)
    add(
        "--allow-paper",
        action="store_true",
        help="let a server ask for the paper scheme, which shows outlines",
    )
    way = parser.add_mutually_exclusive_group().add_argument
    way("--sealed", action="store_true", help="use a sealed index or fail: never send a keyless query")
    way("--keyless", action="store_true", help="send a keyless query, which leaks, to any server")


def index_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `open_index`."""
    return place_options(args) | {
        name: getattr(args, name) for name in ("model", "allow_paper", "sealed", "keyless")
    }


def add_filter_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("filters, for a sealed index").add_argument
    add("--since", metavar="DATE", help="only photos from this year, month or day on, such as 2024-06")
    add("--until", metavar="DATE", help="only photos up to the end of this year, month or day")
    add("--path", metavar="FOLDER|GLOB", help="only photos in this folder of the archive, or that match")


def filter_of(args: argparse.Namespace) -> "Filter | None":
    if not (args.since or args.until or args.path):
        return None
    from evit_jax.client.sealed.index import Filter

    return Filter(args.since, args.until, args.path)


def check_outputs(
    args: argparse.Namespace, folder: str | Path, kind: str = "index", inputs: Iterable[Path | None] = ()
) -> None:
    """Refuses a --save or an --html that could not be written, or would put photos inside `folder`."""
    if (args.save or args.html) and not args.key:
        raise EvitError("--save and --html decrypt the results: give --key too")
    if args.save and args.save.is_file():
        raise EvitError(f"{args.save} is a file: give --save a folder")
    if args.save:
        check_writable(args.save)
    if args.html:
        check_page(args.html, filter(None, (args.key, *inputs)))
    if args.save and args.html and args.save.resolve().is_relative_to(args.html.resolve()):
        raise EvitError(f"--save needs {args.html} as a folder: give --html another name")
    for output in filter(None, (args.save, args.html)):
        if re.match(r"(gs|s3|https?):/", str(output)):
            raise EvitError(
                "--save and --html write plain photos, so only on this machine: give a local path"
            )
        if output.resolve().is_relative_to(Path(folder).resolve()):
            raise EvitError(
                f"{output} is inside the {kind}, which is meant to hold no plain photo: put it elsewhere"
            )
