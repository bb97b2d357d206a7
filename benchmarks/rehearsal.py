"""Takes many photos to a score through a real Slurm on this machine, and kills one task in each stage.

    python -m benchmarks.rehearsal COREL SCRATCH --photos 10000 100000

COREL holds Corel10K's images/ and splits.csv, and the photos are distinct crops of those. The result must
equal that of plain commands, unsharded and unbroken, which run meanwhile on the cores that Slurm leaves idle.
SCRATCH takes 0.2 GB for each 1,000 photos. A size that was interrupted keeps its photos, its plain stages and
a finished Slurm chain. It needs root and the Slurm of `make test-slow`, which it starts in namespaces whose
only network is loopback.
"""

import argparse
import csv
import hashlib
import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.corel import rows
from evit_base.workers import usable_cores
from evit_jax.evaluation.files import read_embeddings
from input_pipeline.store import open_features

EVIT = [sys.executable, "-m", "evit_jax"]
# Linux shares the cores among sessions first, so a session has a niceness of its own.
WHEN_IDLE = ["setsid", "--wait", "sh", "-c", 'echo 19 >/proc/self/autogroup; exec nice -n 19 "$@"', "-"]
OUTPUTS = {"encrypt": "cipher", "extract": "features", "train": "run", "embed": "vectors.parquet"}
SHARDS, AT_ONCE = 4, 2
HEADER = """| Stage | Seconds | Core-seconds | As planned | Peak MB a task | Disk, MB | As planned |
|---|--:|--:|--:|--:|--:|--:|"""


@dataclass
class Watched:
    """One stage: each process's seconds on a core, by shard, and a task's peak of resident kilobytes."""

    began: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    seconds: dict[int, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    peak: int = 0
    killed: bool = False
    restarted: bool = False

    def sample(self, shard: int, processes: list[int]) -> None:
        self.ended, kilobytes = time.monotonic(), 0
        for process in processes:
            with suppress(OSError, IndexError):
                counts = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
                self.seconds[shard][process] = (int(counts[11]) + int(counts[12])) / os.sysconf("SC_CLK_TCK")
                kilobytes += int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0])
        self.peak = max(self.peak, kilobytes)

    def used(self, shard: int) -> float:
        return sum(self.seconds[shard].values())


def crops_of(corel: Path, cuts: range, row: dict[str, str]) -> list[bytes]:
    photo, crops = Image.open(corel / "images" / row["file"]).convert("RGB"), []
    for left, top in ((2 * (cut % 10), 2 * (cut // 10)) for cut in cuts):
        box = left, top, photo.width - 20 + left, photo.height - 20 + top
        photo.crop(box).save(file := io.BytesIO(), "JPEG", quality=90)
        crops.append(file.getvalue())
    return crops


def distinct_crops(corel: Path, count: int) -> Iterator[tuple[dict[str, str], bytes]]:
    """Corel10K holds some photos twice. Their second crops are passed over, and further cuts make up."""
    # Whole classes come first, so that a small set still has photos of one kind to find.
    originals, seen = rows(corel)[:count], set()
    each = -(-count // len(originals))
    with ProcessPoolExecutor(usable_cores()) as pool:
        for first in range(0, 100, each):
            task = partial(crops_of, corel, range(first, first + each))
            with closing(pool.map(task, originals, chunksize=20)) as made:
                for row, crops in zip(originals, made, strict=True):
                    for photo in crops:
                        if (digest := hashlib.sha256(photo).digest()) not in seen:
                            seen.add(digest)
                            yield row, photo


def make_photos(corel: Path, folder: Path, count: int) -> None:
    """Writes the crops, a key and then the labels. A crop has its photo's split."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "photos").mkdir(parents=True)
    table = [["file", "label", "split"]]
    for number, (row, photo) in enumerate(itertools.islice(distinct_crops(corel, count), count)):
        (folder / "photos" / f"{number}.jpg").write_bytes(photo)
        table.append([f"{number}.jpg", row["label"], row["split_b"]])
    output_of(*EVIT, "keygen", "key", folder=folder)
    # Numba compiles the codec once for each installation, which is no stage's cost.
    output_of(*EVIT, "encrypt", "photos/0.jpg", "first", "--key=key", "--scheme=shuffled", folder=folder)
    output_of(*EVIT, "extract", "first", "first.npz", folder=folder)
    with open(folder / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows(table)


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


def run_plainly(folder: Path, config: list[str]) -> None:
    """Each stage as one command, which leaves what it printed in STAGE.done. One that was cut starts anew."""
    folder.mkdir(exist_ok=True)
    for name, command in commands(config).items():
        if not (done := folder / f"{name}.done").exists():
            shutil.rmtree(folder / OUTPUTS.get(name, name), ignore_errors=True)
            done.write_text(output_of(*WHEN_IDLE, *EVIT, *command, folder=folder))


def launch(folder: Path, config: list[str]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    sharded = [f"--shards={SHARDS}", f"--at-once={AT_ONCE}", f"--cpus={max(1, usable_cores() // AT_ONCE)}"]
    # Nothing starts until all is queued, so that every task is watched.
    output_of("scontrol", "update", "PartitionName=test", "State=DOWN")
    for name, command in commands(config).items():
        words = command[1:] if name == "train" else [*sharded * (name in OUTPUTS), "--", *command]
        output_of(*EVIT, "launch", "slurm", *words, folder=folder)
    output_of("scontrol", "update", "PartitionName=test", "State=UP")


def tasks() -> dict[tuple[str, int, bool], list[int]]:
    """The processes of each running task, by its stage, its shard and whether it was started again."""
    found, stages = defaultdict(list), {}
    # This namespace holds no processes but our own.
    for process in sorted(Path("/proc").glob("[0-9]*"), key=lambda path: int(path.name)):
        with suppress(OSError, KeyError):
            words = (process / "cmdline").read_text().split("\0")
            lines = (process / "environ").read_text(errors="replace").split("\0")
            variables = dict(line.split("=", 1) for line in lines if "=" in line)
            job = variables["SLURM_JOB_ID"], variables["SLURM_STEP_ID"]
            if words[:3] == EVIT:
                stages[job] = words[3]
            task = (
                stages[job],
                int(variables.get("SLURM_ARRAY_TASK_ID", 0)),
                "SLURM_RESTART_COUNT" in variables,
            )
            found[task].append(int(process.name))
    return found


def is_due(name: str, stage: Watched, shard: int, folder: Path) -> bool:
    """Whether a task is well into its work: a run has saved a step, or the last shard is about half done."""
    if name == "train":
        return any(path.name.isdecimal() for path in folder.glob("run/checkpoints/*"))
    if name == "evaluate":
        return stage.used(shard) > 0.2
    return shard == SHARDS - 1 and stage.used(shard) > 0.4 * stage.used(0)


def hasten(queue: list[str]) -> None:
    """Slurm would hold a requeued task for two minutes."""
    for job, start, reason in (line.split(maxsplit=2) for line in queue):
        is_held = reason == "BeginTime" and start[:1].isdigit()
        if is_held and time.mktime(time.strptime(start, "%Y-%m-%dT%X")) > time.time() + 9:
            output_of("scontrol", "update", f"JobId={job}", "StartTime=now+5")


def watch(folder: Path) -> Iterator[tuple[str, Watched]]:
    """Follows the queue until it is empty. Kills a task of each stage, and yields it once it is over."""
    stages: dict[str, Watched] = {}
    while queue := output_of("squeue", "--noheader", "--array", "--format=%i %S %r").splitlines():
        hasten(queue)
        for _ in range(5):
            for (name, shard, is_restart), processes in tasks().items():
                if name not in stages:
                    yield from stages.items()
                    stages = {name: Watched()}
                (stage := stages[name]).sample(shard, processes)
                stage.restarted |= is_restart
                if not stage.killed and is_due(name, stage, shard, folder):
                    with suppress(ProcessLookupError):
                        os.kill(processes[0], signal.SIGKILL)
                        stage.killed = True
            time.sleep(0.2)
    yield from stages.items()


def run_on_slurm(folder: Path, config: list[str], count: int) -> dict:
    """Prints the table, and returns its `rows` and whether a task was `killed` in each stage."""
    photo_kb = disk_bytes(folder.parent / "photos") / count / 1000
    sizes = f"--photos={count}", f"--photo-kb={photo_kb}", "--estimate", "--json"
    planned, table, killed = json.loads(output_of(*EVIT, "plan", *config, *sizes))["stages"], [], set()
    launch(folder, config)
    for name, stage in watch(folder):
        disk = disk_bytes(folder / OUTPUTS[name]) if name in OUTPUTS else 0
        cells = (
            stage.ended - stage.began,
            sum(map(stage.used, range(SHARDS))),
            3600 * planned[name]["core_hours"],
        )
        cells += stage.peak / 1e3, disk / 1e6, planned[name]["disk_bytes"] / 1e6
        table.append(f"| `{name}` | {' | '.join(f'{cell:,.0f}' for cell in cells)} |")
        print(table[-1], flush=True)
        if stage.killed and stage.restarted:
            killed.add(name)
    if subprocess.run([*EVIT, "status"], cwd=folder, stdout=sys.stderr).returncode:
        print(f"a stage has failed: see its log in {folder}", file=sys.stderr, flush=True)
        # This ends the namespace, and the plain commands with it.
        os._exit(1)
    return {"rows": table, "killed": killed == planned.keys()}


def rehearse(corel: Path, folder: Path, count: int, config: list[str]) -> None:
    plain, launched, noted = folder / "plain", folder / "launched", folder / "launched.json"
    if not (folder / "labels.csv").exists():
        make_photos(corel, folder, count)
    print(f"\n{count:,} photos in {SHARDS} shards, {AT_ONCE} at a time\n\n{HEADER}", flush=True)
    with ThreadPoolExecutor(1) as pool:
        reference = pool.submit(run_plainly, plain, config)
        if noted.exists():
            print(*json.loads(noted.read_text())["rows"], sep="\n", flush=True)
        else:
            noted.write_text(json.dumps(run_on_slurm(launched, config, count)))
        reference.result()

    [log] = launched.glob("evit-evaluate-*.out")
    printed = [line for line in log.read_text().splitlines() if line.startswith("{")][-1]
    scores = [
        json.loads(text)["map_at_100_hits"] for text in ((plain / "evaluate.done").read_text(), printed)
    ]
    features = [open_features(each / "features").fingerprint for each in (plain, launched)]
    vectors = [read_embeddings(each / "vectors.parquet") for each in (plain, launched)]
    checks = {
        "a task was killed and started again in each stage": json.loads(noted.read_text())["killed"],
        f"{count:,} vectors": len(vectors[1].ids) == count,
        "equal features": features[0] == features[1],
        "the same model": vectors[0].metadata["model"] == vectors[1].metadata["model"],
        "equal ids": vectors[0].ids.tolist() == vectors[1].ids.tolist(),
        # A row's place in its batch can change the rounding.
        "equal vectors, to 1e-5": np.allclose(vectors[0].embeddings, vectors[1].embeddings, 0, 1e-5),
        f"the same map_at_100_hits, {scores[1]:.4f}, to 1e-5": abs(scores[0] - scores[1]) < 1e-5,
    }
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
    parser.add_argument("--config", default="compact-arcface-open")
    parser.add_argument(
        "--set", nargs="+", default=["epochs=1", "checkpoint_every=25"], metavar="FIELD=VALUE"
    )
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
        rehearse(args.corel.resolve(), args.scratch.resolve() / f"rehearsal-{count}", count, config)


if __name__ == "__main__":
    main()
