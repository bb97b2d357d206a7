"""Score embeddings or a trained model: rank each test row against the others, or queries against a gallery.

map_at_100_hits divides by the hits found, as the PyTorch baseline does. map_at_100 divides by the
relevant images, as equation 17 of the paper does. Give several files or workdirs to compare them.
"""

import argparse
import dataclasses
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from evit_jax.cli.label_arguments import add_meaning_arguments, labels_in

if TYPE_CHECKING:
    from evit_jax.evaluation.evaluate import Run
    from input_pipeline.labels import Labels

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("embeddings", metavar="EMBEDDINGS", nargs="+", help="files from evit embed, or workdirs")
    add(
        "--labels",
        metavar="CSV",
        help="such as CIPHER/labels.csv (default: those in the features or Parquet)",
    )
    add("--data", metavar="FEATURES", help="what a workdir's model embeds (default: what it was trained on)")
    add("--split-column", metavar="NAME", help="needed if the CSV has several")
    add_meaning_arguments(parser)
    add(
        "--split",
        choices=("test", "validation", "train", "query"),
        help="the rows to score (default: query rows against gallery rows if there are any, or else test)",
    )
    add("--queries", type=int, metavar="N", help="score a seeded sample of N queries, with its intervals")
    add("--trained-on", action="store_true", help="score photos that the model was trained on")
    add("--rerank", action="store_true", help="rank by diffusion over the gallery's nearest neighbours")
    add("--intervals", action="store_true", help="print 95%% intervals, and test each run against the first")
    add("--resample", choices=("queries", "classes"), default="queries", help="what those draw (queries)")
    add("--json", action="store_true", help="print all that, with each class's scores; of several, by name")
    add("--key", type=Path, help="the owner's key, to give classes their real names")
    add("--names", metavar="FILE", help="for --key: your own label file or dataset, or a .txt of names")
    add("--report", metavar="FILE", type=Path, help="also write an HTML page of plots")
    add(
        "--workdir",
        metavar="DIR",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        help="runs whose training curves the report draws (default: those given to embed --model)",
    )


def run(args: argparse.Namespace) -> None:
    from evit_base.guard import check_page
    from evit_jax.errors import EvitError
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
    runs = load_runs(
        args.embeddings,
        table,
        args.split_column,
        args.split,
        data=args.data,
        rerank=args.rerank,
        queries=args.queries,
        trained_on=args.trained_on,
    )
    runs = _named(runs, table, args) if args.key else runs
    if args.report:
        from evit_jax.evaluation.report import write_report

        write_report(args.report, runs, args.workdir, args.resample)
        logger.info("wrote %s", args.report)
    if args.json:
        summaries = summarise(runs, args.resample)
        print(json.dumps(summaries if len(args.embeddings) > 1 else summaries[runs[0].name]))
    else:
        print(score_table(runs, summarise(runs, args.resample) if args.intervals or args.queries else None))


def _named(runs: "list[Run]", table: "Labels | None", args: argparse.Namespace) -> "list[Run]":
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
