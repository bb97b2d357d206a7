"""Say which shards of the launched jobs are done, running, queued or failed.

It ends with status 1 if any has failed. The same `evit launch` again then does only what is left.
"""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "outputs",
        nargs="*",
        metavar="OUT",
        help="a job's output or workdir (default: every job that was launched from this folder)",
    )
    parser.add_argument("--json", action="store_true", help="print a list, with the shards' numbers by state")


def run(args: argparse.Namespace) -> int:
    from evit_jax.experiments.status import FAILED, describe, status

    jobs = status(args.outputs)
    print(json.dumps(jobs) if args.json else "\n".join(map(describe, jobs)))
    return int(any(job[FAILED] for job in jobs))
