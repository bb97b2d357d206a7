"""The commands that prepare features and train on them. None of them needs a key."""

import argparse
import dataclasses
import json
import logging

from evit_base.errors import EvitError
from evit_jax.cli.arguments import (
    JSON,
    LABEL_COLUMN,
    LABEL_WORDS,
    MEANINGS,
    MISTAKE_STATUS,
    READING_LABELS,
    REPEATED,
    SHARD,
    SPLIT_COLUMN,
    Arg,
    Args,
    Group,
    command,
    given,
    labels_in,
    meanings_in,
    shard_in,
    values,
)

logger = logging.getLogger(__name__)

CONFIG = Arg(
    "CONFIG", "a TOML file, or the name of a config that comes with the package, such as compact-moco"
)
SET = Arg(
    "--set FIELD=VALUE",
    "change a config field, as in steps=500 or optimiser.learning_rate=1e-3; repeatable",
    dest="overrides",
    **REPEATED,
)
INIT = Arg("--init DIR", "start from the weights of this workdir or saved model")
PROFILE = Arg("--profile", "write a profiler's trace of a few steps to the workdir")
TRAINED_ON = Arg("--trained-on", "allow a model to be scored on photos that it was trained on")
HOSTS = Group(
    "several hosts",
    Arg("--coordinator HOST:PORT", "the address at which process 0 listens"),
    Arg("--num-processes N", "how many processes take part", type=int),
    Arg("--process-id I", "this process's number, counting from 0", type=int),
    Arg("--join-timeout SECONDS", "how long to wait for the others (default: 120)", type=int, default=120),
)


@command(
    Arg("SRC", "a label file, or with --corel10k the folder of Corel10K's images"),
    Arg("OUT", "the label file to write, for evit encrypt --labels"),
    Arg(
        "--by",
        "hold out some photos of each class (the default), or whole classes",
        choices=("photos", "classes"),
    ),
    Arg("--test SHARE", "the share to test on (default: 0.3)", type=float),
    Arg("--validation SHARE", "the share to validate on (default: 0)", type=float),
    Arg("--seed N", "another seed gives another split (default: 0)", type=int),
    Arg("--column NAME", "the new column's name (default: split)"),
    Arg("--corel10k", "write Corel10K's labels and the paper's two splits, split_a and split_b"),
    Group(READING_LABELS, LABEL_COLUMN, *LABEL_WORDS),
)
def evit_split(args: Args) -> None:
    """Divide a label file's photos into training, validation and test sets."""
    from input_pipeline.corel10k import split_corel10k
    from input_pipeline.labels import SPLITS
    from input_pipeline.splitting import split_labels

    settings = given(args, "by", "test", "validation", "seed", "column")
    if args.corel10k:
        if settings:
            raise EvitError(f"Corel10K's published splits are fixed: drop --{next(iter(settings))}")
        split_corel10k(args.src, args.out)
        logger.info("wrote Corel10K's labels, split_a and split_b to %s", args.out)
        return
    counts = split_labels(args.src, args.out, meanings=meanings_in(args), **settings)
    parts = [
        f"{counts[split]:,} {split or 'unlabelled, in no split'}" for split in (*SPLITS, "") if counts[split]
    ]
    logger.info("wrote %s: %s", args.out, ", ".join(parts))


@command(
    Arg("CIPHER", "a cipher folder, one cipher file, or a server's folder"),
    Arg("OUT", "a folder or an .npz file, local or under gs://"),
    Arg("--labels CSV", "the labels, by cipher id (default: CIPHER/labels.csv)"),
    SPLIT_COLUMN,
    MEANINGS,
    SHARD,
    Arg(
        "--compress",
        "make a TFDS dataset a third of the size, and several times slower to read",
        action=argparse.BooleanOptionalAction,
        default=False,
    ),
    MISTAKE_STATUS,
)
def evit_extract(args: Args) -> int:
    """Read the features that a model trains on from keyless cipher files.

    OUT becomes a TFDS dataset, or one file if its name ends in .npz. A finished shard is skipped.
    """
    from evit_jax.features.extract import extract

    shard, labels = shard_in(args), labels_in(args, needs_split=False)
    done = extract(args.cipher, args.out, labels, args.split_column, shard, fork=True, compress=args.compress)
    logger.info(
        "%sextracted %d photos%s to %s%s%s",
        f"skipped shard {shard}: it has already " * done.skipped,
        done.photos,
        f" and {done.views} views" if done.views else "",
        args.out,
        f"; {len(done.failed)} could not be read" if done.failed else "",
        f"; shard {done.missing} still to come" if done.missing else "",
    )
    return 1 if done.failed else 0


@command(
    CONFIG,
    Arg("--data FEATURES", "check these features as evit train would"),
    Arg("--photos N", "in place of --data, size every stage for this many photos", type=int),
    Arg("--photo-kb KB", "the mean size of their files (default: 100)", type=float, default=100),
    INIT,
    Arg(
        "--device NAME", "cpu (the default), a100, a100-80gb, h100, h200, v4, v5e, v5p or v6e", default="cpu"
    ),
    Arg("--accelerators N", "the number of devices over all hosts (default: 1)", type=int, default=1),
    SET,
    Arg("--estimate", "estimate the memory by formula, which is quicker than asking the compiler"),
    JSON,
)
def evit_plan(args: Args) -> None:
    """Say how much memory and time a run needs, and whether its data suits it.

    With --photos it sizes every stage, from encrypt to evaluate. It trains nothing, and needs no accelerator.
    """
    from evit_jax.experiments.plan import describe, plan
    from evit_jax.training.cluster import leave_accelerators
    from evit_jax.training.config import read_config

    leave_accelerators()
    config = read_config(args.config, args.overrides)
    options = values(args, "estimate", "photos", "photo_kb")
    found = plan(config, args.data, args.device, args.accelerators, args.init, **options)
    print(json.dumps(dataclasses.asdict(found)) if args.json else describe(found))


@command(
    CONFIG,
    Arg("--data FEATURES", "the features that evit extract wrote", required=True),
    Arg("--workdir DIR", "the run's folder, for its checkpoints, logs and model", required=True),
    INIT,
    SET,
    PROFILE,
    HOSTS,
    MISTAKE_STATUS,
)
def evit_train(args: Args) -> int:
    """Train a model on features, or resume the run in a workdir.

    SIGTERM or Ctrl-C saves the run and stops it, and the same command then resumes it. Under Slurm, Cloud TPU
    and Kubernetes the hosts find each other by themselves.
    """
    from evit_jax.training.config import read_config

    config = read_config(args.config, args.overrides)
    _join_hosts(args)

    from evit_jax.training.loop import train

    outcome = train(config, args.data, args.workdir, args.init, profile=args.profile)
    # A scheduler must not take a stopped run for a finished one.
    return 128 + outcome.signal if outcome.signal else 0


@command(
    Arg(
        "FILE", "a TOML file, or an experiment that comes with the package, such as table3", dest="experiment"
    ),
    Arg(
        "--data NAME=FEATURES",
        "a dataset and its name in the table; repeatable",
        required=True,
        action="append",
    ),
    Arg("--workdir DIR", "where each run's folder and the tables go", required=True),
    SET,
    Arg("--jobs N", "how many runs share the devices at a time (default: 1)", type=int, default=1),
    TRAINED_ON,
    Arg("--report", "train nothing, and write the tables of the runs that are done"),
    Group(
        "one task of a scheduler's array",
        Arg(
            "--shard I/N",
            "do part I of N of the first runs, and the runs that start from those",
            default="0/1",
        ),
        Arg("--depth D", "do that part of the runs that have D runs before them, and no others", type=int),
    ),
    HOSTS,
    MISTAKE_STATUS,
)
def evit_experiment(args: Args) -> int:
    """Train and score several runs, and print a table of the results.

    An experiment file lists stages, seeds and settings to vary, and each combination is run on each dataset.
    A second run does only what is left. evit launch takes the same file and options.
    """
    from evit_jax.experiments.design import datasets_from, read_experiment
    from evit_jax.training.cluster import leave_accelerators

    experiment, data, shard = read_experiment(args.experiment), datasets_from(args.data), shard_in(args)
    if args.report or args.jobs > 1:
        leave_accelerators()
    else:
        _join_hosts(args)

    from evit_jax.experiments.experiment import Stopped, as_text, run_experiment
    from evit_jax.training.cluster import is_leader

    options = values(args, "depth", "trained_on")
    options.update(shard=shard, train=not args.report)
    try:
        results = run_experiment(experiment, data, args.workdir, args.overrides, args.jobs, **options)
    except Stopped as stop:
        return 128 + stop.signal
    if is_leader() and (args.report or not results.left):
        print(as_text(results.rows))
        logger.info("the tables are in %s: results.txt, results.csv and report.html", args.workdir)
    return args.mistake_status if results.failed else 0


def _join_hosts(args: Args) -> None:
    """Joins the other hosts, and checks that they have the accelerators that they were promised."""
    from evit_jax.training.cluster import check_accelerators, join

    join(args.coordinator, args.num_processes, args.process_id, args.join_timeout)
    check_accelerators()


COMMANDS = evit_split, evit_extract, evit_plan, evit_train, evit_experiment
