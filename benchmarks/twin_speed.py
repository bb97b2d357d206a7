"""The paper's model on this machine's cores, beside the PyTorch twin as written and at its best.

    python -m benchmarks.twin_speed [--jobs embed] [--set model.dropout=0]

All three have the same settings: those of baseline-moco, at a small batch. Training is also timed with the
paper's dropout, as jax-paper.
"""

import argparse

from evit_jax.baseline.compare import CONTENDERS, JOBS, comparison_setup, dropout_words, speed_words, speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", nargs="+", default=JOBS, choices=JOBS)
    parser.add_argument("--twins", nargs="+", default=CONTENDERS[1:], choices=CONTENDERS[1:])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    args = parser.parse_args()
    config, _ = comparison_setup(overrides=args.set)
    paper, _ = comparison_setup(overrides=[*args.set, "model.dropout_layout=vit"])
    print(f"Images a second at batch {config.batch_size}, {config.dtype}, {dropout_words(config)}")
    for job in args.jobs:
        variants = {} if job == "embed" else {"jax-paper": paper}
        rates = speeds(config, job, ["jax", *args.twins], args.rounds, variants)
        for ours in ("jax", *variants):
            shown = {name: rates[name] for name in (ours, *args.twins)}
            print(f"{job:8}{speed_words(shown, ours)}", flush=True)


if __name__ == "__main__":
    main()
