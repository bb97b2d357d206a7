"""Longer and wider runs of compact-arcface, several at a time on one GPU.

    python -m benchmarks.gpu_compact FEATURES.npz WORKDIR
    python -m benchmarks.gpu_compact FEATURES.npz WORKDIR steps=8000 steps=8000,model.depth=3

A variant is a list of changes to the config. Choose between them by the validation score: the test score is
only for the record.
"""

import argparse

from evit_jax.experiments.design import Experiment, Stage
from evit_jax.experiments.experiment import as_text, run_experiment
from evit_jax.training.config import parse_overrides

WIDE = "model.width=512,model.mlp=1024"
VARIANTS = ["steps=4000", "steps=16000", f"steps=4000,{WIDE}", f"steps=16000,{WIDE}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="labelled features with a split")
    parser.add_argument("workdir")
    parser.add_argument("variants", nargs="*", default=VARIANTS, metavar="VARIANT")
    parser.add_argument("--config", default="compact-arcface")
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    args = parser.parse_args()
    grids = {name: parse_overrides(name.split(",")) for name in args.variants}
    stages = [Stage(name, args.config, grid={f: [v] for f, v in grids[name].items()}) for name in grids]
    print(
        as_text(run_experiment(Experiment(stages), {"b": args.data}, args.workdir, args.set, args.jobs).rows)
    )


if __name__ == "__main__":
    main()
