"""Start a run, an experiment or a stage in shards on this machine, Slurm, a TPU or Kubernetes.

A stage is `-- encrypt ...`, `-- extract ...`, `-- embed ...` or `-- evaluate ...`. What must fail is refused
first. A job waits for those that are still to write its inputs, and is started again after an outage.
"""

import argparse
import dataclasses
import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from evit_jax.cli.commands.train import CONFIG_HELP, add_run_options
from evit_jax.cli.label_arguments import labels_in
from evit_jax.errors import EvitError

if TYPE_CHECKING:
    from evit_jax.experiments.job import Facts, Stage

    Awaited = Mapping[str, Facts]

_STAGES = ("encrypt", "extract", "embed", "evaluate")
_NAMED_MODELS = ("default", "histogram", "siglip", "dinov2")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", choices=["local", "slurm", "tpu", "k8s"])
    add("words", nargs="+", metavar="CONFIG | -- COMMAND", help=f"{CONFIG_HELP}; an experiment; or a stage")
    add(
        "--data",
        action="append",
        metavar="FEATURES",
        help="a run's; for an experiment NAME=FEATURES, repeatable",
    )
    add("--workdir", metavar="DIR", help="a run's, for checkpoints, logs and the model")
    add_run_options(parser)
    add("--trained-on", action="store_true", help="as for evit experiment")
    add("--shards", type=int, metavar="N", help="cut a stage into N tasks (default: 1)")
    add("--at-once", type=int, metavar="N", help="shards at a time (default: all, or for local 1)")
    add("--after", action="append", metavar="JOB", help="also wait for this job of your own; repeatable")
    add("--dry-run", action="store_true", help="print what would be submitted, and stop")

    add = parser.add_argument_group("resources").add_argument
    add("--nodes", type=int, metavar="N", help="hosts; for local, processes that stand for them (default: 1)")
    add("--accelerators", type=int, metavar="N", help="GPUs on each node")
    add("--device", help="their kind, as evit plan takes it, to check that a step fits in memory")
    add(
        "--cpus",
        type=int,
        metavar="N",
        help="cores for each task or pod (default on Slurm: 4 a GPU or shard, else 8)",
    )
    add(
        "--memory", type=int, metavar="GIB", help="on each node (default on Slurm: 4 a core, or for shards 2)"
    )
    add("--name", help="of the job, or of the TPU (default: made from the output)")
    add(
        "--restarts",
        type=int,
        metavar="N",
        help="how often to start again (default: 20, or for local shards 2)",
    )
    add("--image", help="a container image built from the Dockerfile, for tpu and k8s")
    add("--port", type=int, help="the coordinator's, for local and k8s (default: made from the workdir)")

    add = parser.add_argument_group("slurm").add_argument
    add("--partition")
    add("--account")
    add("--time", help="the limit, as sbatch takes it; the run saves and requeues shortly before")
    add("--tasks-per-node", type=int, metavar="N", help="default: one for each GPU, or 1")

    add = parser.add_argument_group("tpu").add_argument
    add("--zone", help="default: gcloud's")
    add("--project", help="default: gcloud's")
    add(
        "--accelerator-type", metavar="TYPE", help="create a spot TPU such as v4-32, and replace it when lost"
    )
    add("--runtime", metavar="VERSION", help="of a created TPU (default: the one for its type)")

    add = parser.add_argument_group("k8s").add_argument
    add("--namespace")
    add("--service-account", metavar="NAME", help="for access to buckets")
    add("--volume", dest="volumes", action="append", metavar="CLAIM:/PATH", help="mount a claim; repeatable")
    add(
        "--secret",
        dest="secrets",
        action="append",
        metavar="NAME:/PATH",
        help="mount a secret, such as a key",
    )


def run(args: argparse.Namespace) -> int:
    from evit_jax.experiments.job import Job
    from evit_jax.experiments.launch import render, submit

    options = vars(args) | {"data": args.data and args.data[-1], "datasets": args.data}
    words = args.words[1:] if args.words[0] == "evit" and args.words[1:] else args.words
    if words[0] in _STAGES:
        options["stage"] = _stage(words, args.shards or 1)
    elif words[1:]:
        raise EvitError(
            f"{words[0]} is not launched after --: give one of {', '.join(_STAGES)} there, or train with "
            f"evit launch {args.target} CONFIG --data FEATURES --workdir DIR"
        )
    else:
        from evit_jax.training.cluster import leave_accelerators

        leave_accelerators()
        options["config"] = words[0]
    given = {field.name: options.get(field.name) for field in dataclasses.fields(Job)}
    job = Job(**{name: value for name, value in given.items() if value is not None})
    if args.dry_run:
        # As bytes, since a path need not be text.
        sys.stdout.buffer.write(os.fsencode(render(job)))
        return 0
    return submit(job)


def _stage(words: list[str], shards: int) -> "Stage":
    """The command as its own parser reads it, with its paths and its checks."""
    from evit_jax.cli.main import build_parser
    from evit_jax.experiments.job import Stage

    if any(word.partition("=")[0] in ("--shard", "--") for word in words):
        raise EvitError(
            "each task is given its own --shard: leave that and a second -- out, and give --shards N"
        )
    args = build_parser().parse_args(words)
    paths = [getattr(args, name, None) for name in ("src", "cipher", "data", "key", "names")]
    paths += [*getattr(args, "embeddings", []), *getattr(args, "workdir", [])]
    paths += [args.labels] if getattr(args, "labels", None) != "folders" and "labels" in args else []
    paths += [args.model] if "model" in args and args.model not in _NAMED_MODELS else []
    inputs = [os.fspath(path) for path in paths if path]
    output = os.fspath(args.out) if "out" in args else None
    report = os.fspath(args.report) if getattr(args, "report", None) else None
    return Stage(words, inputs, output, partial(_check, words[0], args, inputs, shards), report)


def _check(
    command: str, args: argparse.Namespace, inputs: list[str], shards: int, awaited: "Awaited"
) -> "Facts":
    """Makes the command's own checks, as far as its inputs are here. A bucket is not opened."""
    for path in inputs:
        if path not in awaited and "://" not in path and not os.path.exists(path):
            raise EvitError(
                f"{path} does not exist: correct the path, or first launch the stage that writes it"
            )
    source = awaited.get(inputs[0], {})
    if source.get("sealed") and not getattr(args, "key", None):
        raise EvitError(
            f"{inputs[0]} will be sealed, and {command} needs keyless files: encrypt with --scheme shuffled"
        )
    if getattr(args, "key", None):
        _check_key(args.key)
    is_here = not any(path in awaited or "://" in path for path in inputs)
    checks = {"encrypt": _check_encrypt, "extract": _check_extract, "embed": _check_embed}
    return (checks[command](args, shards, is_here) if command in checks else {}) or source


def _check_key(path: os.PathLike) -> None:
    from evit_jax.cipher.keys import load_owner_key

    try:
        load_owner_key(os.fspath(path), os.environ.get("EVIT_PASSPHRASE", ""))
    except EvitError as error:
        if "passphrase" not in str(error) or "EVIT_PASSPHRASE" in os.environ:
            raise
        raise EvitError(f"{path} has a passphrase, which no task can ask for: set EVIT_PASSPHRASE") from error


def _check_encrypt(args: argparse.Namespace, shards: int, is_here: bool) -> "Facts":
    from evit_base.guard import check_writable
    from evit_jax.cipher.batch import check_tree
    from evit_jax.cli.commands.encrypt import arguments_of
    from evit_jax.jpeg.folder import SHARDS, refuse_address, shard_jobs

    refuse_address(args.src)
    refuse_address(args.out)
    check_writable(args.out)
    unfinished = [
        count for count, jobs in shard_jobs(args.out).items() if sum(map(bool, jobs.values())) < count
    ]
    _check_count(args.out, shards, unfinished, args.out / SHARDS)
    if not is_here:
        return {}
    files, is_sealed = check_tree(**arguments_of(args), shards=shards)
    return {"photos": files, "sealed": is_sealed}


def _check_extract(args: argparse.Namespace, shards: int, is_here: bool) -> "Facts":
    from evit_jax.features.extract import check_output, make_plan
    from evit_jax.jpeg.folder import refuse_address
    from input_pipeline.tfds_store import CATALOGUE

    refuse_address(args.cipher)
    if "://" not in args.out:
        check_output(args.cipher, args.out, args.labels)
        stem, ending = os.path.splitext(args.out)
        _check_parts(args.out, shards, stem if ending.lower() == ".npz" else f"{args.out}/{CATALOGUE}")
    return (
        {"photos": len(make_plan(args.cipher, labels_in(args, False), args.split_column).photos)}
        if is_here
        else {}
    )


def _check_embed(args: argparse.Namespace, shards: int, is_here: bool) -> "Facts":
    from evit_jax.evaluation.embed import check_embedding
    from evit_jax.evaluation.files import check_embeddings_output
    from evit_jax.training.cluster import leave_accelerators

    leave_accelerators()
    if "://" not in args.out:
        check_embeddings_output(args.out, [args.src])
        _check_parts(args.out, shards, args.out)
    if is_here:
        check_embedding(args.src, args.model, args.dim)
    return {}


def _check_parts(out: str, shards: int, stem: str) -> None:
    from evit_base.locations import names_in
    from input_pipeline.shards import find_parts

    found = find_parts(names_in(os.path.dirname(stem) or "."), os.path.basename(stem))
    unfinished = [parts.shard_count for parts, present in found.items() if len(present) < parts.shard_count]
    _check_count(out, shards, unfinished, f"{stem}-*-of-*.npz")


def _check_count(out: object, shards: int, unfinished: list[int], leftovers: object) -> None:
    if unfinished and shards not in unfinished:
        raise EvitError(
            f"{out} is partly written, in {unfinished[0]} shards and not {shards}: give --shards "
            f"{unfinished[0]} again, or delete {leftovers} to start over"
        )
