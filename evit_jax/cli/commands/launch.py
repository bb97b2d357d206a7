"""Start a run or an experiment on this machine, Slurm, a TPU or Kubernetes.

It first makes the checks of `evit plan`. A pre-empted run saves, is queued again, and resumes.
"""

import argparse
import dataclasses
import os
import sys

from evit_jax.cli.commands.train import add_run_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", choices=["local", "slurm", "tpu", "k8s"])
    add_run_arguments(parser, experiments=True)
    parser.add_argument("--trained-on", action="store_true", help="as for evit experiment")
    parser.add_argument("--dry-run", action="store_true", help="print what would be submitted, and stop")

    add = parser.add_argument_group("resources").add_argument
    add("--nodes", type=int, metavar="N", help="hosts; for local, processes that stand for them (default: 1)")
    add("--accelerators", type=int, metavar="N", help="GPUs on each node")
    add("--device", help="their kind, as evit plan takes it, to check that a step fits in memory")
    add("--cpus", type=int, metavar="N", help="cores for each task or pod")
    add("--memory", type=int, metavar="GIB", help="memory on each node")
    add("--name", help="of the job, or of the TPU (default: made from the workdir)")
    add("--restarts", type=int, metavar="N", help="how often to start again (default: 20)")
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


def run(args: argparse.Namespace) -> int:
    from evit_jax.experiments.job import Job
    from evit_jax.experiments.launch import render, submit
    from evit_jax.training.cluster import leave_accelerators

    leave_accelerators()
    options = vars(args) | {"data": args.data[-1], "datasets": args.data}
    given = {field.name: options[field.name] for field in dataclasses.fields(Job)}
    job = Job(**{name: value for name, value in given.items() if value is not None})
    if args.dry_run:
        # As bytes, since a path need not be text.
        sys.stdout.buffer.write(os.fsencode(render(job)))
        return 0
    return submit(job)
