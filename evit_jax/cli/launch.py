"""The commands that submit jobs and follow them, and the checks that a stage passes before it is submitted.

The checks are here, and not in `experiments`, because those of `encrypt` need the key.
"""

import dataclasses
import json
import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from evit_base.errors import EvitError
from evit_jax.cli.arguments import Arg, Args, Group, Parser, command, labels_in
from evit_jax.cli.embeddings import evit_embed, evit_evaluate
from evit_jax.cli.encryption import encrypt_arguments, evit_encrypt
from evit_jax.cli.training import INIT, PROFILE, SET, TRAINED_ON, evit_extract

if TYPE_CHECKING:
    from evit_jax.experiments.job import Facts, Stage

    Awaited = Mapping[str, Facts]

_STAGES = {each.name: each for each in (evit_encrypt, evit_extract, evit_embed, evit_evaluate)}
_NAMED_MODELS = ("default", "histogram", "siglip", "dinov2")


@command(
    Arg("TARGET", "local, slurm, tpu or k8s", choices=["local", "slurm", "tpu", "k8s"]),
    Arg(
        "CONFIG | -- COMMAND",
        "a config or an experiment, by file or name; or a stage",
        dest="words",
        nargs="+",
    ),
    Arg("--data FEATURES", "a run's features; for an experiment NAME=FEATURES, repeatable", action="append"),
    Arg("--workdir DIR", "the folder of the run or the experiment"),
    INIT,
    SET,
    PROFILE,
    TRAINED_ON,
    Arg("--shards N", "cut a stage into N tasks (default: 1)", type=int),
    Arg("--at-once N", "how many shards run at a time (default: all, or 1 for local)", type=int),
    Arg("--after JOB", "also wait for this job of your own; repeatable", action="append"),
    Arg("--dry-run", "print what would be submitted, and stop"),
    Group(
        "resources",
        Arg("--nodes N", "how many hosts, or for local how many processes (default: 1)", type=int),
        Arg("--accelerators N", "GPUs on each node", type=int),
        Arg("--device NAME", "their kind, as evit plan takes it, to check that a step fits in memory"),
        Arg(
            "--cpus N",
            "cores for each task or pod (default on Slurm: 4 for a GPU or shard, else 8)",
            type=int,
        ),
        Arg("--memory GIB", "memory on each node (default on Slurm: 4 a core, or 2 for shards)", type=int),
        Arg("--name NAME", "the name of the job or the TPU (default: made from the output's)"),
        Arg("--restarts N", "the most restarts after outages (default: 20, or 2 for local shards)", type=int),
        Arg("--image IMAGE", "a container image built from the Dockerfile, for tpu and k8s"),
        Arg(
            "--port N", "the coordinator's port, for local and k8s (default: made from the workdir)", type=int
        ),
    ),
    Group(
        "slurm",
        Arg("--partition NAME", "the partition to submit to"),
        Arg("--account NAME", "the account to charge"),
        Arg(
            "--time LIMIT", "the time limit, as sbatch takes it; the run saves and requeues shortly before it"
        ),
        Arg("--tasks-per-node N", "processes on each node (default: one for each GPU, or 1)", type=int),
    ),
    Group(
        "tpu",
        Arg("--zone ZONE", "the TPU's zone (default: gcloud's own)"),
        Arg("--project NAME", "the Google Cloud project (default: gcloud's own)"),
        Arg("--accelerator-type TYPE", "create a spot TPU such as v4-32, and replace it when it is lost"),
        Arg("--runtime VERSION", "the software of a created TPU (default: the one for its type)"),
    ),
    Group(
        "k8s",
        Arg("--namespace NAME", "the namespace to submit to"),
        Arg("--service-account NAME", "the pods' service account, for access to buckets"),
        Arg("--volume CLAIM:/PATH", "mount a volume claim; repeatable", dest="volumes", action="append"),
        Arg(
            "--secret NAME:/PATH",
            "mount a secret, such as a key; repeatable",
            dest="secrets",
            action="append",
        ),
    ),
)
def evit_launch(args: Args) -> int:
    """Start a run, an experiment or a stage on this machine, Slurm, a TPU or Kubernetes.

    A stage is one of the commands encrypt, extract, embed and evaluate, written in full after --. A job that
    is sure to fail is refused before it is submitted. A job waits for the jobs that are still to write its
    inputs, and is restarted after an outage.
    """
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


@command(
    Arg(
        "OUT", "a job's output or workdir (default: every job launched from here)", dest="outputs", nargs="*"
    ),
    Arg("--json", "print a list of the jobs, each with its shards' numbers by state"),
)
def evit_status(args: Args) -> int:
    """Say which shards of the launched jobs are done, running, queued or failed.

    Its exit status is 1 if any has failed. Repeating the evit launch command then does only what is left.
    """
    from evit_jax.experiments.job import FAILED, describe, status

    jobs = status(args.outputs)
    print(json.dumps(jobs) if args.json else "\n".join(map(describe, jobs)))
    return int(any(job[FAILED] for job in jobs))


def _stage(words: list[str], shards: int) -> "Stage":
    """The command as its own parser reads it, with its paths and its checks."""
    from evit_jax.experiments.job import Stage

    if any(word.partition("=")[0] in ("--shard", "--") for word in words):
        raise EvitError(
            "each task is given its own --shard: leave that and a second -- out, and give --shards N"
        )
    parser = Parser(prog=f"evit {words[0]}")
    _STAGES[words[0]].add_to(parser)
    args = parser.parse_args(words[1:])
    paths = [getattr(args, name, None) for name in ("src", "cipher", "data", "key", "names")]
    paths += [*getattr(args, "embeddings", []), *getattr(args, "workdir", [])]
    paths += [args.labels] if getattr(args, "labels", None) != "folders" and "labels" in args else []
    paths += [args.model] if "model" in args and args.model not in _NAMED_MODELS else []
    inputs = [os.fspath(path) for path in paths if path]
    output = os.fspath(args.out) if "out" in args else None
    report = os.fspath(args.report) if getattr(args, "report", None) else None
    return Stage(words, inputs, output, partial(_check, words[0], args, inputs, shards), report)


def _check(name: str, args: Args, inputs: list[str], shards: int, awaited: "Awaited") -> "Facts":
    """Makes the command's own checks, as far as its inputs are here. A bucket is not opened."""
    for path in inputs:
        if path not in awaited and "://" not in path and not os.path.exists(path):
            raise EvitError(
                f"{path} does not exist: correct the path, or first launch the stage that writes it"
            )
    source = awaited.get(inputs[0], {})
    if source.get("sealed") and not getattr(args, "key", None):
        raise EvitError(
            f"{inputs[0]} will be sealed, and {name} needs keyless files: encrypt with --scheme shuffled"
        )
    if getattr(args, "key", None):
        _check_key(args.key)
    is_here = not any(path in awaited or "://" in path for path in inputs)
    checks = {"encrypt": _check_encrypt, "extract": _check_extract, "embed": _check_embed}
    return (checks[name](args, shards, is_here) if name in checks else {}) or source


def _check_key(path: os.PathLike) -> None:
    from evit_jax.cipher.keys import load_owner_key

    try:
        load_owner_key(os.fspath(path), os.environ.get("EVIT_PASSPHRASE", ""))
    except EvitError as error:
        if "passphrase" not in str(error) or "EVIT_PASSPHRASE" in os.environ:
            raise
        raise EvitError(f"{path} has a passphrase, which no task can ask for: set EVIT_PASSPHRASE") from error


def _check_encrypt(args: Args, shards: int, is_here: bool) -> "Facts":
    from evit_base.outputs import check_writable
    from evit_jax.cipher.batch import check_tree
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
    files, is_sealed = check_tree(**encrypt_arguments(args), shards=shards)
    return {"photos": files, "sealed": is_sealed}


def _check_extract(args: Args, shards: int, is_here: bool) -> "Facts":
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


def _check_embed(args: Args, shards: int, is_here: bool) -> "Facts":
    from evit_jax.evaluation.embed import check_embedding
    from evit_jax.evaluation.files import check_embeddings_output
    from evit_jax.training.cluster import leave_accelerators

    leave_accelerators()
    if args.key:
        from evit_jax.client.query_vector import check_teacher

        check_teacher(args.model)
    if "://" not in args.out:
        check_embeddings_output(args.out, [args.src])
        _check_parts(args.out, shards, args.out)
    if is_here:
        check_embedding(args.src, args.model, args.dim)
    return {}


def _check_parts(out: str, shards: int, stem: str) -> None:
    from input_pipeline.shards import Parts

    found = Parts(os.path.dirname(stem) or ".", os.path.basename(stem)).found()
    unfinished = [parts.shard_count for parts, present in found.items() if len(present) < parts.shard_count]
    _check_count(out, shards, unfinished, f"{stem}-*-of-*.npz")


def _check_count(out: object, shards: int, unfinished: list[int], leftovers: object) -> None:
    if unfinished and shards not in unfinished:
        raise EvitError(
            f"{out} is partly written, in {unfinished[0]} shards and not {shards}: give --shards "
            f"{unfinished[0]} again, or delete {leftovers} to start over"
        )


COMMANDS = evit_launch, evit_status
