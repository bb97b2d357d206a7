"""Train and score stages x datasets x seeds x a grid, and print the table.

Run again, it does only what is left. `evit launch` takes the same file and options.
"""

import argparse
import logging

from evit_jax.cli.commands.train import add_host_arguments, add_overrides, join_hosts

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("experiment", metavar="FILE", help="a TOML file, or a shipped name such as table3")
    add("--data", required=True, action="append", metavar="NAME=FEATURES", help="a dataset; repeatable")
    add("--workdir", required=True, metavar="DIR", help="for a folder for each run, and the tables")
    add_overrides(parser)
    add("--jobs", type=int, default=1, metavar="N", help="runs at a time, sharing the devices (default: 1)")
    add("--trained-on", action="store_true", help="score runs on photos that they trained on")
    add("--report", action="store_true", help="train nothing: write the tables of what is done")
    add = parser.add_argument_group("one part of a scheduler's array").add_argument
    add("--shard", default="0/1", metavar="I/N", help="part I of the first runs, and those that follow them")
    add("--depth", type=int, metavar="D", help="take that part of the runs with D before them, and no others")
    add_host_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from evit_jax.experiments.design import datasets_from, read_experiment
    from evit_jax.training.cluster import leave_accelerators
    from input_pipeline.shards import Shard

    experiment, data, shard = (
        read_experiment(args.experiment),
        datasets_from(args.data),
        Shard.parse(args.shard),
    )
    if args.report or args.jobs > 1:
        leave_accelerators()
    else:
        join_hosts(args)

    from evit_jax.experiments.experiment import Stopped, run_experiment
    from evit_jax.experiments.results import as_text
    from evit_jax.training.cluster import is_leader

    try:
        results = run_experiment(
            experiment,
            data,
            args.workdir,
            args.overrides,
            args.jobs,
            shard=shard,
            depth=args.depth,
            train=not args.report,
            trained_on=args.trained_on,
        )
    except Stopped as stop:
        return 128 + stop.signal
    if is_leader() and (args.report or not results.left):
        print(as_text(results.rows))
        logger.info("the tables are in %s: results.txt, results.csv and report.html", args.workdir)
    return args.mistake_status if results.failed else 0
