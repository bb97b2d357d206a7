"""The paper's model on one GPU, in images a second, beside the PyTorch twin.

    python -m benchmarks.gpu_speed
    python -m benchmarks.gpu_speed jax jax,model.attention=xla jax,batch_size=512 --jobs arcface --profile

A variant is a contender (jax, twin or twin-best) and any changes to paper-moco with a symmetric loss, in
bfloat16. Each variant and job gets a process. They all warm up at once, and are then timed one by one.
"""

import argparse
import collections
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

AS_WRITTEN = "twin,dtype=float32,model.dropout_layout=baseline,batch_size=64"
VARIANTS = ["jax", "twin-best", AS_WRITTEN]
SHARED = ["moco.symmetric=true", "dtype=bfloat16", "batch_size=128"]


def measure(variant: str, job: Any, args: argparse.Namespace, parent: Connection) -> None:
    """Warms up, reports, waits for its turn, and reports again."""
    contender, *changes = variant.split(",")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if contender != "jax" or args.cpu:
        os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    from evit_jax.baseline.compare import images_per_second, job_config, prepare
    from evit_jax.training.config import read_config
    from evit_jax.training.log import PEAK_TFLOPS, step_flops

    try:
        config = read_config("paper-moco", [*SHARED, *args.set, *changes])
        run = prepare(contender, job, config, "cpu" if args.cpu else "cuda")
        if contender == "jax" or args.cpu:
            card = jax.devices()[0].device_kind
        else:
            import torch

            torch.cuda.empty_cache()
            card = torch.cuda.get_device_name()
        parent.send("")
        parent.recv()
        run(2)
        count = 1 + int(args.seconds / 3 * images_per_second(run, 1))
        rate = statistics.median(images_per_second(run, config.batch_size, count) for _ in range(3))
        # What the JAX code computes. The twin does more, since its last layer has all tokens.
        step = step_flops(job_config(config, job)) / config.batch_size
        tflops = rate * (config.model.saved.training_flops() if job == "embed" else step) / 1e12
        peak = next((peak for name, peak in PEAK_TFLOPS.items() if name in card), None)
        share = f", {tflops / peak:.1%} of peak" if peak else ""
        line = f"{rate:,.0f} images/s, {tflops:.0f} TFLOP/s{share} (batch {config.batch_size}, {card})"
        parent.send(line + (kernels(run, args.profile) if args.profile and contender == "jax" else ""))
    except Exception as error:
        parent.send(f"FAILED: {type(error).__name__}: {str(error)[:600]}")


def kernels(run: Any, count: int) -> str:
    """The kinds of kernel that one batch spends longest in."""
    import jax

    times: dict[str, list[float]] = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run(1)
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        for plane in trace.planes:
            for line in plane.lines:
                for event in line.events if "GPU" in plane.name and "Stream" in line.name else ():
                    times[event.name.rstrip("0123456789_.")[:70]].append(event.duration_ns / 1e6)
    longest = sorted(times.items(), key=lambda item: -sum(item[1]))[:count]
    lines = [f"{sum(ms):7.2f} ms in {len(ms):3} (longest {max(ms):.2f}) {name}" for name, ms in longest]
    return "".join(f"\n  {line}" for line in [*lines, f"{sum(map(sum, times.values())):7.2f} ms in all"])


def answer(child: Connection, seconds: float) -> str:
    try:
        return child.recv() if child.poll(max(seconds, 0)) else "FAILED: out of time"
    except EOFError:
        return "FAILED: its process ended"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="*", default=VARIANTS, metavar="VARIANT")
    parser.add_argument("--jobs", nargs="+", default=["moco", "arcface", "embed"])
    parser.add_argument("--set", action="append", default=[], help="a change to every variant")
    parser.add_argument("--seconds", type=float, default=0.75, help="how long to time each")
    parser.add_argument("--wait", type=float, default=300, help="drop whatever is not warm by then")
    parser.add_argument("--profile", type=int, nargs="?", const=16, help="list JAX's longest kernels")
    parser.add_argument("--cpu", action="store_true", help="try it without a GPU")
    args = parser.parse_args()
    context, start = multiprocessing.get_context("spawn"), time.monotonic()
    waiting, ready = [], []
    for job in args.jobs:
        for variant in args.variants:
            ours, theirs = context.Pipe()
            process = context.Process(target=measure, args=(variant, job, args, theirs))
            process.start()
            theirs.close()
            waiting.append((f"{job} {variant}", process, ours))
    for name, process, child in waiting:
        if failure := answer(child, start + args.wait - time.monotonic()):
            print(f"{name}: {failure}", flush=True)
            process.kill()
        else:
            ready.append((name, process, child))
    print(f"warm after {time.monotonic() - start:.0f} s", flush=True)
    for name, process, child in ready:
        child.send("go")
        print(f"{name}: {answer(child, 120)}", flush=True)
        process.kill()
        process.join()


if __name__ == "__main__":
    main()
