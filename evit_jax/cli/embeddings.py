"""The commands that make embeddings with a model, score them, and export the model."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from evit_base.errors import EvitError, require_extra
from evit_jax.cli.arguments import (
    MEANINGS,
    MISTAKE_STATUS,
    SHARD,
    SPLIT_COLUMN,
    Arg,
    Args,
    command,
    labels_in,
    shard_in,
    values,
)
from evit_jax.cli.training import TRAINED_ON

if TYPE_CHECKING:
    from evit_jax.evaluation.evaluate import Run
    from input_pipeline.labels import Labels

logger = logging.getLogger(__name__)

MODELS = "a workdir, a saved model or histogram; if none is given, the default model"
DIM = Arg("--dim N", "shorten the embeddings to a size that the model was trained for, such as 64", type=int)


@command(
    Arg("SRC", "cipher files or features; for a pretrained model, plain photos"),
    Arg("OUT", "an .npz, .parquet or .npy file; an .npy gets NAME.ids.txt beside it"),
    Arg("--model MODEL", f"{MODELS}. For plain photos, siglip, dinov2 or a folder with one of those"),
    Arg("--key KEY", "lets a pretrained model read the photos inside cipher files", type=Path),
    DIM,
    Arg("--batch-size N", "photos in a batch (default: what suits the model and the device)", type=int),
    Arg(
        "--dtype",
        "the precision to compute in (default: float32)",
        choices=("float32", "bfloat16"),
        default="float32",
    ),
    SHARD,
    MISTAKE_STATUS,
)
def evit_embed(args: Args) -> int:
    """Turn cipher files, features or plain photos into embeddings of unit length.

    It uses every local device, and its memory does not grow with the input. The copies that encrypt --views
    made are left out. A finished shard is skipped, and the last shard to finish completes OUT. Plain photos
    need a pretrained model, such as --model siglip, and their embeddings reveal what they show. With --key,
    such a model embeds the photos inside cipher files under those files' ids, as a teacher for vit-distil.
    """
    from evit_jax.evaluation.embed import embed_shard

    shard, photos_in = shard_in(args), None
    if args.key:
        from evit_jax.client.query_vector import originals

        photos_in = originals(args.key, args.model)
    options = args.model, args.dim, args.batch_size, args.dtype
    report = embed_shard(args.src, args.out, shard, *options, photos_in=photos_in)
    failures = f"; {report.failed} failed" if report.failed else ""
    place = f"; {args.out} awaits shard {report.missing}" if report.missing else f" to {args.out}"
    skipped = f"skipped shard {shard}: it has already " * report.skipped
    logger.info("%sembedded %d in %d dimensions%s%s", skipped, report.embedded, report.dim, place, failures)
    return 1 if report.failed else 0


@command(
    Arg("EMBEDDINGS", "files from evit embed, or workdirs; give several to compare them", nargs="+"),
    Arg(
        "--labels CSV", "such as CIPHER/labels.csv (default: the labels in the features or the Parquet file)"
    ),
    Arg("--data FEATURES", "the features for a workdir's model to embed (default: those that it trained on)"),
    SPLIT_COLUMN,
    MEANINGS,
    Arg(
        "--split",
        "the rows to score (default: query rows against gallery rows if there are any, or else test)",
        choices=("test", "validation", "train", "query"),
    ),
    Arg("--queries N", "score a seeded sample of N queries, and print confidence intervals", type=int),
    TRAINED_ON,
    Arg("--rerank", "re-rank by diffusion over the gallery's nearest neighbours"),
    Arg("--intervals", "print 95% confidence intervals, and test each run against the first"),
    Arg(
        "--resample",
        "what the intervals resample (default: queries)",
        choices=("queries", "classes"),
        default="queries",
    ),
    Arg("--json", "print the scores, their intervals and each class's scores as JSON; several runs by name"),
    Arg("--key KEY", "the owner's key file, to show the classes' real names", type=Path),
    Arg("--names FILE", "with --key, your own label file or dataset, or a .txt file of class names"),
    Arg("--report FILE", "also write an HTML page of plots", type=Path),
    Arg(
        "--workdir DIR",
        "the runs whose training curves the report draws (default: those given to embed --model)",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
    ),
    MISTAKE_STATUS,
)
def evit_evaluate(args: Args) -> None:
    """Score embeddings or a trained model at retrieval.

    Each test photo is a query against the others, unless the labels mark queries and a gallery. There are two
    forms of mAP@100. The lenient one, map_at_100_hits, divides by the relevant photos that a query found, as
    the authors' code does. The strict one, map_at_100, divides by all its relevant photos, as the paper says.
    """
    from evit_base.outputs import check_page
    from evit_jax.evaluation.evaluate import load_runs
    from evit_jax.evaluation.summary import score_table, summarise

    if args.workdir and not args.report:
        raise EvitError("--workdir only adds training curves to a report: give --report FILE too")
    if args.names and not args.key:
        raise EvitError("--names are matched to the hidden labels with the owner's key: give --key too")
    if args.queries is not None and args.queries < 1:
        raise EvitError(f"--queries is {args.queries}: give 1 or more")
    if args.report:
        check_page(args.report, [*args.embeddings, *filter(None, [args.labels, args.names, args.key])])
    table = labels_in(args)
    options = values(args, "data", "rerank", "queries", "trained_on")
    runs = load_runs(args.embeddings, table, args.split_column, args.split, **options)
    runs = _with_class_names(runs, table, args) if args.key else runs
    if args.report:
        from evit_jax.evaluation.summary import write_report

        write_report(args.report, runs, args.workdir, args.resample)
        logger.info("wrote %s", args.report)
    if args.json:
        summaries = summarise(runs, args.resample)
        print(json.dumps(summaries if len(args.embeddings) > 1 else summaries[runs[0].name]))
    else:
        print(score_table(runs, summarise(runs, args.resample) if args.intervals or args.queries else None))


def _with_class_names(runs: "list[Run]", table: "Labels | None", args: Args) -> "list[Run]":
    from evit_jax.cipher.keys import load_owner_key
    from evit_jax.cipher.label_file import class_names, read_names
    from input_pipeline.tables import text_column

    classes = set(runs[0].query_labels.tolist())
    names = class_names(
        load_owner_key(args.key), classes, table, read_names(args.names) if args.names else ()
    )
    if len(names) < len(classes):
        logger.warning(
            "warning: found the names of %d of %d classes: give the key that encrypted them, with the "
            "cipher folder's labels.csv as --labels or your own label file as --names",
            *(len(names), len(classes)),
        )
    labels = text_column([names.get(label, label) for label in runs[0].labels.tolist()])
    return [dataclasses.replace(run, labels=labels) for run in runs]


@command(
    Arg("OUT", "the file to write, such as encoder.onnx or encoder.stablehlo"),
    Arg("--model MODEL", MODELS),
    DIM,
)
def evit_export(args: Args) -> None:
    """Write a model as an ONNX or StableHLO file that runs without this package.

    The file holds the weights, and takes a batch of any size. A name that ends in .onnx gets ONNX, which
    needs the onnx extra. Any other gets StableHLO for CPU, CUDA and TPU, which jax.export.deserialize opens.
    """
    from evit_jax.evaluation.export import export_encoder

    exported = export_encoder(args.out, args.model, args.dim)
    shapes = [value.str_short() for value in (*exported.in_avals, exported.out_avals[0])]
    logger.info("wrote %s: (lengths %s, huffman %s) -> %s", args.out, *shapes)


@command(
    Arg("--out DIR", "where to write (default: demo)", default="demo"),
    Arg("--photos DIR", "use your own photos, labelled by their subfolders if any; they are only read"),
    Arg("--steps N", "training steps (default: 200)", type=int),
)
def evit_demo(args: Args) -> None:
    """Encrypt a small collection, train on it, search it, and draw the results.

    It needs no network. Each run gets a new folder under --out, and earlier runs are kept.
    """
    require_extra("plots", "matplotlib")
    from evit_jax.demo import run_demo

    print(run_demo(args.out, args.photos, args.steps))


COMMANDS = evit_embed, evit_evaluate, evit_export, evit_demo
