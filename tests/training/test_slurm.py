"""A real Slurm, in a network namespace that has loopback alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from evit_jax.training.loop import train

pytestmark = pytest.mark.slow
STEPS = 160
# The saves keep a fast machine from finishing before it is interrupted.
SETTINGS = [f"steps={STEPS}", "checkpoint_every=2", "optimiser.learning_rate=1e-5"]


@pytest.fixture
def _needs_slurm():
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "ip"))):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2")


@pytest.fixture
def slurm(_needs_slurm, tmp_path_factory, host_environment, wait_for):
    """Returns a function that runs a client command on the cluster, in the cluster's folder."""
    folder = tmp_path_factory.mktemp("slurm")
    unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    cluster = subprocess.Popen([*unshare, "bash", Path(__file__).with_name("one_node_slurm.sh"), folder])
    environment = host_environment | {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(*command):
        inside = ["nsenter", "--target", str(cluster.pid), "--net", "--uts", *map(str, command)]
        return subprocess.run(inside, env=environment, cwd=folder, stdout=subprocess.PIPE, text=True).stdout

    try:
        wait_for(lambda: (folder / "slurmd.pid").exists() and "idle" in run("sinfo"), 60)
        yield run
    finally:
        cluster.kill()
        cluster.wait()


def test_a_job_of_two_tasks_ends_through_two_requeues(
    slurm, tiny, tiny_file, store, features_file, log_of, wait_for, tmp_path
):
    workdir = tmp_path / "it's a $run"
    launch = [sys.executable, "-m", "evit_jax", "launch", "slurm", tiny_file, "--data", features_file]
    launch += ["--workdir", workdir, "--tasks-per-node", 2, "--partition", "test", "--name", "job"]
    job = slurm(*launch, *(f"--set={setting}" for setting in SETTINGS)).split()[-1]

    def state():
        return slurm("squeue", "--states=all", "--noheader", "--format=%T", "--job", job).strip()

    # As a pre-emption does, Slurm itself ends the first attempt. As the time limit does, a signal to the
    # tasks ends the second, and the script has to ask for the requeue.
    for interruption in (["scontrol", "requeue", job], ["scancel", "--signal=TERM", job]):
        logged = len(log_of(workdir))
        wait_for(lambda: len(log_of(workdir)) > logged + 3 or state() == "FAILED")  # noqa: B023
        slurm(*interruption)
        wait_for(lambda: state() not in ("RUNNING", "COMPLETING"))
        assert state() == "PENDING"
        # Slurm would hold the job for two minutes. It refuses one that starts in the second of its end.
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now+5")
    wait_for(lambda: state() in ("COMPLETED", "FAILED"))

    output = slurm("cat", f"job-{job}.out")
    assert state() == "COMPLETED", output
    for message, count in (("as host 1 of 2", 3), ("stopped and saved", 2), ("resuming from step", 2)):
        assert output.count(message) == count, output
    train(tiny(*SETTINGS, f"checkpoint_every={STEPS}"), store, tmp_path / "alone")
    ours, theirs = ([line["loss"] for line in log_of(path)] for path in (workdir, tmp_path / "alone"))
    assert ours == pytest.approx(theirs, rel=2e-3)


def test_two_stages_and_two_seeds_end_in_a_table_through_a_requeue(
    slurm, experiment_file, features_file, log_of, wait_for, tmp_path
):
    workdir = tmp_path / "it's $1"
    launch = [sys.executable, "-m", "evit_jax", "launch", "slurm", experiment_file, "--data", features_file]
    launch += [
        "--trained-on",
        "--workdir",
        workdir,
        "--name",
        "job",
        "--cpus=1",
        "--set=steps=60",
        "--set=checkpoint_every=2",
    ]
    first, second, tables = (line.split()[-1] for line in slurm(*launch).splitlines())

    def states(job):
        return slurm("squeue", "--states=all", "--array", "--noheader", "--format=%T", "--job", job).split()

    wait_for(lambda: sum(bool(log_of(run)) for run in workdir.glob("*")) == 2 or "FAILED" in states(first))
    task = next(f"{first}_{n}" for n in (1, 0) if states(f"{first}_{n}") == ["RUNNING"])
    slurm("scancel", "--signal=TERM", task)
    wait_for(lambda: sorted(states(first)) == ["COMPLETED", "PENDING"] or "FAILED" in states(first), 300)
    assert states(second) == ["PENDING"] * 2
    slurm("scontrol", "update", f"JobId={task}", "StartTime=now+5")
    wait_for(lambda: states(tables) in (["COMPLETED"], ["FAILED"]))

    output = slurm("sh", "-c", "cat job-*.out")
    assert states(first) + states(second) + states(tables) == ["COMPLETED"] * 5, output
    assert (output.count("stopped and saved"), output.count("resuming from step")) == (1, 1)
    assert (workdir / "results.txt").read_text().count("| 2     |") == 2
    assert "--array" not in slurm(*launch, "--dry-run")


@pytest.mark.usefixtures("_needs_slurm")
def test_photos_become_a_score_through_a_killed_task_in_each_stage(
    photo_folder, tiny_file, host_environment, tmp_path, request
):
    (tmp_path / "images").mkdir()
    lines = ["file,label,split_b"]
    for number, photo in enumerate(sorted(photo_folder.rglob("*.jpg"))):
        shutil.copy(photo, tmp_path / "images" / f"{number}.jpg")
        lines.append(f"{number}.jpg,{photo.parent.name},{'test' if number % 3 == 0 else 'train'}")
    (tmp_path / "splits.csv").write_text("\n".join(lines))
    command = [sys.executable, "-m", "benchmarks.rehearsal", tmp_path, tmp_path, "--photos=120"]
    command += ["--config", tiny_file, "--set", "steps=600", "checkpoint_every=20", SETTINGS[-1]]
    subprocess.run(command, cwd=request.config.rootpath, env=host_environment, check=True)
