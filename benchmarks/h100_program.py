"""Compiles a config's loop of steps for eight H100s, with no GPU, and says what the program holds.

    make .venv/cuda
    PYTHONPATH=.venv/cuda python -m benchmarks.h100_program paper-moco-8gpu [--set ...] [--text FILE]

Nothing is run, so there are no times. It prints one JSON object; sizes are those on one card.
"""

import argparse
import collections
import json
import math
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import jax

from evit_jax.experiments.compiler import (
    absent_cards,
    compiler_environment,
    estimated_memory,
    find_device,
    memory_of,
    one_device_step,
    traced_step,
)
from evit_jax.experiments.plan import check
from evit_jax.training.config import read_config
from evit_jax.training.run import state_shapes

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", re.MULTILINE)
_MOVES = {"parameter", "constant", "tuple", "bitcast", "copy", "transpose", "slice", "pad", "concatenate"}
# Every way for a program to reach the host: its operations, a callback, or an array in the host's memory.
_HOST = r" (?:infeed|outfeed|send|recv|copy-start)\(|custom_call_target=\"[^\"]*(?:callback|[Hh]ost)|S\(5\)"
_BYTES = {"f32": 4, "s32": 4, "u32": 4, "bf16": 2}


def extent(sizes: Iterable[int]) -> tuple[int, ...]:
    """What a transposition, or a new axis, leaves of a shape."""
    return tuple(sorted(size for size in sizes if size > 1))


def arrays(shape: str) -> list[tuple[str, tuple[int, ...]]]:
    """The type and `extent` of each array in an instruction's shape."""
    found = re.findall(r"(\w+)\[([\d,]*)\]", shape)
    return [(kind, extent(int(size) for size in sizes.split(",") if size)) for kind, sizes in found]


def contents(text: str, weights: set[tuple[int, ...]]) -> dict:
    """Counts each instruction once, even in a loop. `weights` holds the parameters' `extent`s."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    shapes = {name: shape for name, shape, *_ in _INSTRUCTION.findall(text)}
    fused = set(re.findall(r"fusion\(.*calls=%([\w.-]+)", text))
    calls, flops, moved = collections.Counter(), collections.Counter(), collections.Counter()
    for body in (bodies[name] for name in bodies.keys() - fused):
        for _, shape, operation, operands, rest in _INSTRUCTION.findall(body):
            inner = re.search(r"calls=%([\w.-]+)", rest) if operation == "fusion" else None
            if "__cublas" in rest:
                (kind, left), (_, right) = (
                    arrays(shapes[name])[0] for name in re.findall(r"%([\w.-]+)", operands)[:2]
                )
                # Exact for one matrix product. For a stack of them it is too high, never too low.
                flops[kind] += 2e-9 * math.sqrt(math.prod(left + right + arrays(shape)[0][1]))
            elif target := re.search(r'custom_call_target="__cudnn\$(\w+)"', rest):
                calls[target[1]] += 1
            elif re.match("all-|collective-|reduce-scatter", operation) and not operation.endswith("-done"):
                calls[operation.removesuffix("-start")] += 1
            elif operation == "copy" or (
                inner and {m[2] for m in _INSTRUCTION.findall(bodies[inner[1]])} <= _MOVES
            ):
                for kind, sizes in arrays(shape):
                    moved["weights" if sizes in weights else kind] += (
                        math.prod(sizes) * _BYTES.get(kind, 1) / 1e6
                    )
    transfers = len(re.findall(_HOST, text))
    loops = len(re.findall(r" while\(", bodies[re.search(r"^ENTRY %([\w.-]+)", text, re.MULTILINE)[1]]))
    return {
        "loops": loops,
        "host_transfers": transfers,
        "calls": calls,
        "product_gflop": flops,
        "copied_mb": moved,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    parser.add_argument("--text", type=Path, help="also write the compiled program here")
    parser.add_argument("--cards", type=int, default=8)
    args = parser.parse_args()
    if not os.environ.items() >= (wanted := compiler_environment()).items():
        os.execve(sys.executable, sys.orig_argv, os.environ | wanted)
    run, device = check(read_config(args.config, args.set)), find_device("h100")
    config, step = run.config, traced_step(run.config, absent_cards(device, args.cards), run.shape)
    compiled = step.lower().compile()
    weights = {extent(leaf.shape) for leaf in jax.tree.leaves(state_shapes(config, 100).params)}
    if args.text:
        args.text.write_text(compiled.as_text())
    sizes = {
        "temporaries_mb": compiled.memory_analysis().temp_size_in_bytes / 1e6,
        "memory_mb": memory_of(compiled) / 1e6,
        "estimate_mb": estimated_memory(one_device_step(config, args.cards, run.shape, "devices"), "cuda")
        / 1e6,
    }
    print(json.dumps(contents(compiled.as_text(), weights) | sizes))


if __name__ == "__main__":
    main()
