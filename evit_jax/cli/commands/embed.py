"""Turn cipher files or features into unit vectors.

It needs no key, streams in flat memory, uses every local device, and leaves views out.
"""

import argparse
import logging

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("src", metavar="SRC", help="a cipher file, a cipher folder, or features")
    parser.add_argument("out", metavar="OUT", help=".npz, .parquet, or .npy (with NAME.ids.txt beside it)")
    parser.add_argument(
        "--model", metavar="DIR", help="a workdir, a saved model or 'histogram' (default: the packaged model)"
    )
    parser.add_argument("--dim", type=int, help="a smaller size that the model was trained for, such as 64")
    parser.add_argument(
        "--batch-size", type=int, metavar="N", help="images a call (default: 16 a CPU, 128 a GPU or TPU)"
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="what the model computes in (float32)",
    )


def run(args: argparse.Namespace) -> int:
    from evit_jax.evaluation.embed import embed

    report = embed(args.src, args.out, args.model, args.dim, args.batch_size, args.dtype)
    failures = f"; {report.failed} failed" if report.failed else ""
    logger.info("embedded %d in %d dimensions to %s%s", report.embedded, report.dim, args.out, failures)
    return 1 if report.failed else 0
