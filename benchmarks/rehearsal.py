"""Takes many photos to a score through a real Slurm on this machine, and kills one task in each stage.

    python -m benchmarks.rehearsal COREL SCRATCH --photos 10000 100000

COREL holds Corel10K's images/ and splits.csv, and the photos are distinct crops of those. The result must
equal that of plain commands, unsharded and unbroken. SCRATCH takes 0.2 GB for each 1,000 photos. It needs
root and the Slurm of `make test-slow`, which it starts in namespaces whose only network is loopback.
"""

import argparse
import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.corel import rows
from evit_jax.evaluation.files import read_embeddings
from input_pipeline.store import open_features

EVIT = [sys.executable, "-m", "evit_jax"]
OUTPUTS = {
    "encrypt": "cipher",
    "extract": "features",
    "train": "run",
    "embed": "vectors.parquet",
    "evaluate": "",
}


@dataclass
class Watched:
    """One stage's processes: each one's seconds on a core, and each task's peak of resident kilobytes."""

    seconds: dict[int, float] = field(default_factory=dict)
    peak: int = 0
    began: float = 0.0
    ended: float = 0.0
    killed: bool = False


def make_photos(corel: Path, folder: Path, count: int) -> float:
    """Writes the crops and their labels, and returns their mean kilobytes. A crop has its photo's split."""
    # Whole classes come first, so that a small set still has photos of one kind to find.
    originals = rows(corel)[:count]
    (folder / "photos").mkdir(parents=True)
    with open(folder / "labels.csv", "w", newline="") as file:
        (table := csv.writer(file)).writerow(["file", "label", "split"])
        for number in range(count):
            cut, row = number // len(originals), originals[number % len(originals)]
            photo = Image.open(corel / "images" / row["file"]).convert("RGB")
            left, top = 2 * (cut % 10), 2 * (cut // 10 % 10)
            crop = photo.crop((left, top, photo.width - 20 + left, photo.height - 20 + top))
            crop.save(folder / "photos" / f"{number}.jpg", quality=90)
            table.writerow([f"{number}.jpg", row["label"], row["split_b"]])
    return disk_bytes(folder / "photos") / count / 1000


def commands(config: list[str]) -> dict[str, list[str]]:
    sources = ["../photos", "cipher", "--key", "../key", "--labels", "../labels.csv"]
    return {
        "encrypt": ["encrypt", *sources, "--scheme", "shuffled"],
        "extract": ["extract", "cipher", "features"],
        "train": ["train", *config, "--data", "features", "--workdir", "run"],
        "embed": ["embed", "features", "vectors.parquet", "--model", "run"],
        "evaluate": ["evaluate", "vectors.parquet", "--queries", "10000", "--json"],
    }


def output_of(*command: str, folder: Path | None = None) -> str:
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def disk_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def tasks() -> dict[tuple[str, str], list[int]]:
    """The processes of each running task, by stage and job. This namespace holds none but our own."""
    found, stages = defaultdict(list), {}
    for process in sorted(Path("/proc").glob("[0-9]*"), key=lambda path: int(path.name)):
        with suppress(OSError, KeyError):
            words = (process / "cmdline").read_text().split("\0")
            lines = (process / "environ").read_text(errors="replace").split("\0")
            variables = dict(line.split("=", 1) for line in lines if "=" in line)
            job = f"{variables['SLURM_JOB_ID']}.{variables['SLURM_STEP_ID']}"
            if words[:3] == EVIT:
                stages[job] = words[3]
            found[stages[job], job].append(int(process.name))
    return found


def watch(folder: Path, planned: dict, shards: int) -> dict[str, Watched]:
    """Follows the queue until it is empty. A task is killed once it is well into its work."""
    stages = {name: Watched() for name in OUTPUTS}
    while queue := output_of("squeue", "--noheader", "--array", "--format=%i %r").splitlines():
        for job, reason in (line.split(maxsplit=1) for line in queue):
            # Slurm would hold a requeued task for two minutes.
            start = (
                output_of("squeue", "--noheader", "--format=%S", f"--job={job}")
                if reason == "BeginTime"
                else ""
            )
            if (
                start[:1].isdigit()
                and time.mktime(time.strptime(start.strip(), "%Y-%m-%dT%X")) > time.time() + 9
            ):
                output_of("scontrol", "update", f"JobId={job}", "StartTime=now+5")
        for _ in range(10):
            for (name, _), processes in tasks().items():
                stage = stages[name]
                used = sample(stage, processes)
                due = used > max(0.2, 0.3 * 3600 * planned[name]["core_hours"] / shards)
                if name == "train":
                    due = any(path.name.isdecimal() for path in folder.glob("run/checkpoints/*"))
                if due and not stage.killed:
                    stage.killed = True
                    os.kill(processes[0], signal.SIGKILL)
            time.sleep(0.2)
    return stages


def sample(stage: Watched, processes: list[int]) -> float:
    """Notes one task's memory and time, and returns its seconds so far."""
    stage.began, stage.ended, kilobytes = stage.began or time.monotonic(), time.monotonic(), 0
    for process in processes:
        with suppress(OSError, IndexError):
            counts = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
            stage.seconds[process] = (int(counts[11]) + int(counts[12])) / os.sysconf("SC_CLK_TCK")
            kilobytes += int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0])
    stage.peak = max(stage.peak, kilobytes)
    return sum(stage.seconds.get(process, 0) for process in processes)


def rehearse(corel: Path, folder: Path, count: int, config: list[str], shards: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    size, (plain, launched) = make_photos(corel, folder, count), (folder / "plain", folder / "launched")
    output_of(*EVIT, "keygen", "key", folder=folder)
    plan = output_of(
        *EVIT, "plan", *config, f"--photos={count}", f"--photo-kb={size}", "--estimate", "--json"
    )
    planned = json.loads(plan)["stages"]

    plain.mkdir()
    score = json.loads(
        [output_of(*EVIT, *command, folder=plain) for command in commands(config).values()][-1]
    )
    launched.mkdir()
    # Nothing starts until all is queued, so that every task is watched.
    output_of("scontrol", "update", "PartitionName=test", "State=DOWN")
    for name, command in commands(config).items():
        words = (
            command[1:]
            if name == "train"
            else [*[f"--shards={shards}"] * bool(OUTPUTS[name]), "--", *command]
        )
        output_of(*EVIT, "launch", "slurm", *words, folder=launched)
    output_of("scontrol", "update", "PartitionName=test", "State=UP")
    stages = watch(launched, planned, shards)
    print(output_of(*EVIT, "status", folder=launched), file=sys.stderr)

    [log] = launched.glob("evit-evaluate-*.out")
    ours = json.loads([line for line in log.read_text().splitlines() if line.startswith("{")][-1])
    vectors = [read_embeddings(each / "vectors.parquet") for each in (plain, launched)]
    checks = {
        "a task was killed in each stage": all(stage.killed for stage in stages.values()),
        "equal features": len({open_features(each / "features").fingerprint for each in (plain, launched)})
        == 1,
        "the same model": vectors[0].metadata["model"] == vectors[1].metadata["model"],
        "equal ids": vectors[0].ids.tolist() == vectors[1].ids.tolist(),
        # A row's place in its batch can change the rounding.
        "equal vectors, to 1e-5": np.allclose(vectors[0].embeddings, vectors[1].embeddings, 0, 1e-5),
        "the same score, to 1e-5": abs(ours["map_at_100_hits"] - score["map_at_100_hits"]) < 1e-5,
    }
    print(f"\n{count:,} photos in {shards} shards: map_at_100_hits {ours['map_at_100_hits']:.4f}\n")
    print("| Stage | Seconds | Core-seconds | As planned | Peak MB a task | Disk, MB | As planned |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, stage in stages.items():
        disk = disk_bytes(launched / OUTPUTS[name]) if OUTPUTS[name] else 0
        cells = stage.ended - stage.began, sum(stage.seconds.values()), 3600 * planned[name]["core_hours"]
        cells += stage.peak / 1e3, disk / 1e6, planned[name]["disk_bytes"] / 1e6
        print(f"| `{name}` |", " | ".join(f"{cell:,.0f}" for cell in cells), "|")
    if failed := [check for check, holds in checks.items() if not holds]:
        sys.exit(f"not so: {'; '.join(failed)}; see {folder}")
    print("\nChecked:", "; ".join(checks), flush=True)
    shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corel", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--photos", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--config", default="compact-arcface-open")
    parser.add_argument("--set", action="append", default=["checkpoint_every=100"], metavar="FIELD=VALUE")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:
        cluster = Path(__file__).parents[1] / "tests" / "training" / "one_node_slurm.sh"
        unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "bash", cluster]
        itself = [sys.executable, "-m", "benchmarks.rehearsal", *sys.argv[1:], "--inside"]
        with tempfile.TemporaryDirectory() as state:
            environment = os.environ | {"XDG_STATE_HOME": state}
            sys.exit(subprocess.run([*unshare, state, *itself], env=environment).returncode)
    config = [args.config, *(f"--set={setting}" for setting in args.set)]
    for count in args.photos:
        rehearse(
            args.corel.resolve(), args.scratch.resolve() / f"rehearsal-{count}", count, config, args.shards
        )


if __name__ == "__main__":
    main()
