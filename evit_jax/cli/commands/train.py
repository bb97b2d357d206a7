"""Train a model on features, or resume the run in a workdir.

SIGTERM or Ctrl-C saves and stops; the same command then goes on. Under Slurm, Cloud TPU and Kubernetes
the hosts find each other by themselves.
"""

import argparse

CONFIG_HELP = "a TOML file, or a shipped name such as compact-moco"


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="change a config field, as in steps=500 or optimiser.learning_rate=1e-3; repeatable",
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """What a run may have beside its config, data and workdir. `launch` takes them too."""
    add = parser.add_argument
    add("--init", metavar="DIR", help="start from this workdir's or saved model's weights")
    add_overrides(parser)
    add("--profile", action="store_true", help="write a trace of a few steps to the workdir")


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that a scheduler's script gives to each host."""
    add = parser.add_argument_group("several hosts").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--num-processes", type=int, metavar="N", help="how many take part")
    add("--process-id", type=int, metavar="I", help="this one's number, from 0")
    add(
        "--join-timeout",
        type=int,
        default=120,
        metavar="SECONDS",
        help="how long to wait for the others (default: %(default)s)",
    )


def join_hosts(args: argparse.Namespace) -> None:
    """Joins the other hosts, and checks that they have the accelerators that they were promised."""
    from evit_jax.training.cluster import check_accelerators, join

    join(args.coordinator, args.num_processes, args.process_id, args.join_timeout)
    check_accelerators()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument("--data", required=True, metavar="FEATURES", help="what evit extract wrote")
    parser.add_argument("--workdir", required=True, metavar="DIR", help="for checkpoints, logs and the model")
    add_run_options(parser)
    add_host_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from evit_jax.training.config import read_config

    config = read_config(args.config, args.overrides)
    join_hosts(args)

    from evit_jax.training.loop import train

    outcome = train(config, args.data, args.workdir, args.init, profile=args.profile)
    # A scheduler must not take a stopped run for a finished one.
    return 128 + outcome.signal if outcome.signal else 0
