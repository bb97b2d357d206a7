"""Say what a run needs: memory, hours, and whether its data suits it.

With --photos it sizes every stage, from encrypt to evaluate. It trains nothing, and needs no accelerator.
"""

import argparse
import dataclasses
import json

from evit_jax.cli.commands.train import CONFIG_HELP, add_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help=CONFIG_HELP)
    add("--data", metavar="FEATURES", help="check it as evit train would")
    add("--photos", type=int, metavar="N", help="in place of --data: size every stage for so many photos")
    add(
        "--photo-kb",
        type=float,
        default=100,
        metavar="KB",
        help="the mean size of their files (default: 100)",
    )
    add("--init", metavar="DIR", help="the model that the run would start from")
    add("--device", default="cpu", help="cpu (the default), a100, a100-80gb, h100, h200, v4, v5e, v5p or v6e")
    add("--accelerators", type=int, default=1, metavar="N", help="devices over all hosts (default: 1)")
    add_overrides(parser)
    add("--estimate", action="store_true", help="estimate the memory, and do not wait for the compiler")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    from evit_jax.experiments.plan import describe, plan
    from evit_jax.training.cluster import leave_accelerators
    from evit_jax.training.config import read_config

    leave_accelerators()
    config = read_config(args.config, args.overrides)
    options = {name: getattr(args, name) for name in ("estimate", "photos", "photo_kb")}
    found = plan(config, args.data, args.device, args.accelerators, args.init, **options)
    print(json.dumps(dataclasses.asdict(found)) if args.json else describe(found))
