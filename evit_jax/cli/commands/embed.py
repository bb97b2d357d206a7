"""Turn cipher files, features or plain photos into unit vectors.

It needs no key, streams in flat memory, uses every local device, and leaves views out.
Plain photos need a pretrained model, such as --model siglip, and their vectors tell what they show.
"""

import argparse
import logging

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("src", metavar="SRC", help="cipher files or features; for a pretrained model, photos")
    parser.add_argument("out", metavar="OUT", help=".npz, .parquet, or .npy (with NAME.ids.txt beside it)")
    parser.add_argument(
        "--model",
        metavar="DIR",
        help="a workdir, a saved model or 'histogram' (default: the packaged model); "
        "for plain photos, 'siglip', 'dinov2' or a folder with one",
    )
    parser.add_argument("--dim", type=int, help="a smaller size that the model was trained for, such as 64")
    parser.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help="images a call (default: what suits the model and the device)",
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="what the model computes in (float32)",
    )
    parser.add_argument(
        "--shard",
        metavar="I/N",
        help="do part I of N, from 0, unless it is done; the last to end completes OUT",
    )


def run(args: argparse.Namespace) -> int:
    from evit_jax.evaluation.embed import embed_shard
    from input_pipeline.shards import Shard

    shard = None if args.shard is None else Shard.parse(args.shard)
    report = embed_shard(args.src, args.out, shard, args.model, args.dim, args.batch_size, args.dtype)
    failures = f"; {report.failed} failed" if report.failed else ""
    place = f"; {args.out} awaits shard {report.missing}" if report.missing else f" to {args.out}"
    skipped = f"skipped shard {shard}: it has already " * report.skipped
    logger.info("%sembedded %d in %d dimensions%s%s", skipped, report.embedded, report.dim, place, failures)
    return 1 if report.failed else 0
