"""Make a new key file.

Keep a copy somewhere safe: without it, nothing that it encrypted can be recovered.
"""

import argparse
import logging
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("key", metavar="KEY", type=Path, help="the file to make; never overwritten")
    parser.add_argument(
        "--passphrase",
        action="store_true",
        help="wrap the key under a passphrase, typed at the terminal or taken from EVIT_PASSPHRASE",
    )


def run(args: argparse.Namespace) -> None:
    from evit_jax.cipher.keys import ask_passphrase, check_new, generate_key

    check_new(args.key)
    key = generate_key(args.key, ask_passphrase(confirm=True) if args.passphrase else None)
    logging.getLogger(__name__).info(
        "wrote key %s to %s; keep a copy, since nothing decrypts without it", key.fingerprint.hex(), args.key
    )
