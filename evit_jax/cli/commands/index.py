"""Build or update a search index from cipher files.

With no key it makes a keyless index, which carries its model. With --key it makes a sealed one, from
the plain photos and a pretrained model. Run again, it embeds only what is new or changed, and removes the
images whose files have gone from the folder. The index notes where the cipher files are.
To move a keyless index to another model, even while it is served: evit index INDEX INDEX --model MODEL.
"""

import argparse
import logging
from pathlib import Path

from evit_jax.errors import EvitError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cipher", metavar="CIPHER", help="a cipher folder, one cipher file, or an index")
    parser.add_argument("index", metavar="INDEX", help="the index's folder, made if there is none")
    parser.add_argument(
        "--model",
        metavar="DIR",
        help="for a new index: a workdir, a saved model or 'histogram' (default: the packaged model); "
        "with --key, 'siglip' (the default), 'dinov2' or a folder of either's files",
    )
    parser.add_argument("--key", type=Path, help="the owner's key file, to make a sealed index")
    parser.add_argument(
        "--dim", type=int, help="for a new index: a smaller size that the model was trained for"
    )
    parser.add_argument(
        "--copy", action="store_true", help="keep copies of the files in the index, and mend damaged ones"
    )
    parser.add_argument(
        "--prune", action="store_true", help="remove every image that is not in CIPHER, uploaded ones too"
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="settle conflicts for our copy; the index's goes to its trash",
    )
    parser.add_argument(
        "--new-index",
        action="store_true",
        help="accept a sealed index that does not follow the last one seen",
    )


def run(args: argparse.Namespace) -> int:
    tally = _sealed(args) if args.key else _keyless(args)
    counts = [f"{count} {name}" for name, count in tally.items() if count or name == "added"]
    logger.info("%s: %s", args.index, ", ".join(counts))
    return 1 if tally["failed"] else 0


def _sealed(args: argparse.Namespace) -> dict[str, int]:
    from evit_jax.cipher.keys import load_key
    from evit_jax.client.sealed.update import update_sealed_index

    if args.dim is not None or args.copy or args.overwrite:
        raise EvitError("--dim, --copy and --overwrite are for a keyless index: leave them out, or --key")
    key = load_key(args.key)
    return vars(
        update_sealed_index(
            args.cipher, args.index, key, args.model, prune=args.prune, new_index=args.new_index
        )
    )


def _keyless(args: argparse.Namespace) -> dict[str, int]:
    from evit_jax.search.parts import is_sealed_index

    if is_sealed_index(args.index):
        raise EvitError(f"{args.index} is a sealed index: give the owner's key as --key")

    from evit_jax.search.update import update_index

    options = {name: getattr(args, name) for name in ("dim", "copy", "prune", "overwrite")}
    return vars(update_index(args.cipher, args.index, args.model, **options))
