"""The flags that `push`, `pull` and `trash` share."""

import argparse
from pathlib import Path
from typing import Any


def add_server_arguments(parser: argparse.ArgumentParser, token: str) -> None:
    parser.add_argument("--token-file", type=Path, metavar="FILE", help=f"{token} (default: $EVIT_TOKEN)")
    parser.add_argument("--ca-file", type=Path, metavar="PEM", help="trust this certificate")


def add_transfer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=4, metavar="N", help="files at a time (default: 4)")
    parser.add_argument("--retries", type=int, default=7, metavar="N", help="for each request (default: 7)")


def server_options(args: argparse.Namespace) -> dict[str, Any]:
    from evit_jax.search.protocol import client_token

    return {"token": client_token(args.token_file), "ca_file": args.ca_file}
