"""The scripts are run by a real shell, against stand-ins for the schedulers' clients."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from typing import ClassVar

import kubernetes_validate
import pytest
import yaml

from evit_jax.cli.main import build_parser
from evit_jax.objectives.augment import AugmentConfig
from evit_jax.training.config import read_config

AWKWARD = '/a b/it\'s "$HOME" $(touch hacked) `id` $$ \\ %j: #é😀\n{{ 7 }}'
RUN = [
    "compact-moco",
    "--data",
    f"{AWKWARD}/data",
    "--workdir",
    f"{AWKWARD}/run",
    "--init",
    f"{AWKWARD}/init",
]
RUN += ["--set", "steps= 5", "--set", 'parallel="pmap"', "--set", "model.kind=linear", "--profile"]
MISTAKE = ["--mistake-status", "2"]
NEW_TPU = ["compact-moco", "--data=/f", "--workdir=/run", "--accelerator-type=v5litepod-8", "--restarts=2"]
NEW_TPU += ["--set=model.kind=linear"]
RESOURCES = {
    "local": ["--nodes", 2, "--accelerators", 2],
    "slurm": ["--nodes", 2, "--accelerators", 4, "--partition", "gpu", "--time", "1:00:00", "--cpus", 4],
    "tpu": ["--zone", "us-central2-b", "--accelerator-type", "v4-32", "--image", "registry.invalid/evit:1"],
    "k8s": [
        "--nodes",
        4,
        "--accelerators",
        8,
        "--volume",
        "photos:/a b",
        "--memory",
        64,
        "--namespace",
        "no",
    ],
}


def bash(script):
    return subprocess.run(["bash", "-c", script]).returncode


def shards(evit):
    [job] = json.loads(evit("status", "--json").out)
    return {state: job[state] for state in ("done", "running", "queued", "failed") if job[state]}


@pytest.mark.parametrize("resources", [False, True])
@pytest.mark.parametrize("target", ["local", "slurm", "tpu"])
def test_the_shell_passes_shellcheck(dry_run, target, resources, experiment_file):
    if not shutil.which("shellcheck"):
        pytest.skip("shellcheck is not installed")
    for run in (RUN, [experiment_file, *RUN[1:5], "--set=batch_size=16", "--set=model.kind=linear"]):
        script = dry_run(target, *run, *RESOURCES[target] * resources)
        result = subprocess.run(["shellcheck", "-"], input=script, text=True, capture_output=True)
        assert result.returncode == 0, result.stdout


def test_local_starts_each_process_and_returns_the_worst_status(dry_run, stand_in, tmp_path, monkeypatch):
    calls = stand_in("python", "[[ ${*: -1} == 1 && $CUDA_VISIBLE_DEVICES == 6,7 ]] && exit 3; exit 0")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert bash(dry_run("local", *RUN)) == 0
    assert calls() == [["-m", "evit_jax", "train", *RUN, *MISTAKE]]
    assert bash(dry_run("local", *RUN, *RESOURCES["local"])) == 3


@pytest.mark.parametrize(
    ("srun", "status", "requeued"),
    [
        ("exit 0", 0, False),
        ("exit 2", 2, False),
        ("exit 1", 1, True),
        ("exit 137", 137, True),
        ("exit 143", 143, True),
        ("kill $PPID; exit 143", 143, False),
    ],
    ids=["finished", "mistake", "outage", "killed", "out of time", "cancelled"],
)
def test_slurm_requeues_only_what_may_pass(dry_run, stand_in, monkeypatch, srun, status, requeued):
    tasks, requeues = stand_in("srun", srun), stand_in("scontrol")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    script = dry_run("slurm", *RUN, *RESOURCES["slurm"])
    for option in ("nodes=2", "ntasks-per-node=4", "gpus-per-node=4", "partition=gpu", "requeue"):
        assert f"\n#SBATCH --{option}\n" in script
    assert bash(script) == status
    assert tasks()[0][-len(RUN) - 2 :] == RUN + MISTAKE
    assert requeues() == [["requeue", "7"]] * requeued


@pytest.fixture
def gcloud(stand_in, tmp_path, monkeypatch):
    """A gcloud whose `ssh` is the given shell code, in which `send` runs the command as a host would."""
    monkeypatch.setenv("HOME", str(tmp_path))
    stand_in("sleep")

    def make(ssh, create="echo READY > state"):
        calls = stand_in(
            "gcloud",
            f"""last=${{*: -1}}; send() {{ bash -c "${{last#--command=}}"; }}
            case $4 in
              describe) if [[ $last == *labels* ]]; then cat label; else cat state; fi ;;
              create) {create} ;; delete) rm state ;; start) exit 1 ;; ssh) {ssh} ;;
            esac""",
        )
        return lambda: [call for call in calls() if call[3] != "describe"]

    return make


@pytest.mark.parametrize("state", ["PREEMPTED", "TERMINATED", "STOPPED"])
def test_a_dead_tpu_is_replaced_and_the_command_survives_two_shells(dry_run, stand_in, gcloud, state):
    calls = gcloud(f"if [[ -e lost ]]; then send; else touch lost; echo {state} > state; exit 1; fi")
    docker = stand_in("sudo")
    assert bash(dry_run("tpu", *RUN, *RESOURCES["tpu"])) == 0
    assert [call[3] for call in calls() if call[3] != "start"] == ["create", "ssh", "delete", "create", "ssh"]
    assert all("--zone=us-central2-b" in call for call in calls())
    assert f"{AWKWARD}/run:{AWKWARD}/run" in docker()[0]
    image = ["EVIT_ACCELERATORS=tpu", "registry.invalid/evit:1"]
    assert docker()[0][-len(RUN) - 8 :] == [*image, "evit", "train", *RUN, *MISTAKE, "--join-timeout", "900"]
    assert not os.path.exists("hacked")


def test_a_command_that_gcloud_sends_again_finds_its_trainer(dry_run, stand_in, gcloud):
    gcloud("send & until [[ -e began ]]; do /bin/sleep 0.01; done; send; send")
    sudo = stand_in("sudo", "[[ $1 == gcloud ]] && exit; touch began; /bin/sleep 0.3; exit 2")
    assert bash(dry_run("tpu", *RUN, "--image", "eu-docker.pkg.dev/p/evit")) == 2
    assert [call[:3] for call in sudo()] == [
        ["gcloud", "auth", "configure-docker"],
        ["docker", "run", "--rm"],
    ]


def test_the_end_of_another_commands_trainer_does_not_pass_for_ours(dry_run, stand_in, gcloud):
    gcloud("send 2>> told")
    sudo = stand_in(
        "sudo",
        "[[ $* == *second* ]] && exit 2; touch began\n"
        "for _ in {1..200}; do [[ -s told ]] || /bin/sleep 0.01; done",
    )
    first, second = (
        dry_run("tpu", *RUN[:3], "--workdir", workdir, "--name=one", "--image=evit")
        for workdir in ("/first", "/second")
    )
    with subprocess.Popen(["bash", "-c", first]) as earlier:
        assert bash(f"until [[ -e began ]]; do /bin/sleep 0.01; done\n{second}") == 2
    assert (earlier.returncode, len(sudo())) == (0, 2)


@pytest.mark.parametrize(
    ("ssh", "status", "attempts"),
    [
        ("exit 0", 0, 1),
        ("[[ -e once ]] || { touch once; exit 1; }", 0, 2),
        ("exit 1", 1, 3),
        ("echo 'evit ended with status 1'; echo 'evit ended with status 2'; exit 1", 2, 1),
    ],
    ids=["finished", "a passing fault", "a lasting outage", "a mistake on a later worker"],
)
@pytest.mark.parametrize("in_bucket", [True, False])
def test_a_created_tpu_outlasts_faults_and_is_deleted_once_its_results_are_safe(
    dry_run, gcloud, monkeypatch, in_bucket, ssh, status, attempts
):
    monkeypatch.setattr("evit_jax.experiments.launch.is_remote", lambda path: in_bucket)
    calls = gcloud(ssh, "[[ -e full ]] || { touch full; exit 1; }; echo READY > state")
    done = subprocess.run(["bash", "-c", dry_run("tpu", *NEW_TPU)], capture_output=True, text=True)
    assert [call[3] for call in calls()] == ["create", "create", *["ssh"] * attempts, *["delete"] * in_bucket]
    assert "--version=v2-alpha-tpuv5-lite" in calls()[0]
    # A later launch deletes any TPU with this label.
    assert ("--labels=created-by=evit" in calls()[0]) == in_bucket
    assert (done.returncode, "is billed" in done.stderr) == (status, not in_bucket)


@pytest.mark.parametrize(
    ("state", "label", "actions"),
    [("READY", "", ["ssh"]), ("READY", "evit", ["ssh", "delete"]), ("STOPPED", "", ["start"])],
)
def test_a_tpu_that_was_there_is_deleted_only_if_an_earlier_launch_made_it(
    dry_run, gcloud, monkeypatch, tmp_path, state, label, actions
):
    monkeypatch.setattr("evit_jax.experiments.launch.is_remote", lambda path: True)
    calls = gcloud("exit 0")
    (tmp_path / "state").write_text(state)
    (tmp_path / "label").write_text(label)
    assert bash(dry_run("tpu", *NEW_TPU)) == (state == "STOPPED")
    assert [call[3] for call in calls()] == actions


def test_a_tpus_own_evit_is_found_where_pip_put_it(dry_run, gcloud, tmp_path, monkeypatch):
    gcloud("send")
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    assert bash(script := dry_run("tpu", *RUN)) == 2
    (tmp_path / ".local" / "bin").mkdir(parents=True)
    (tmp_path / ".local" / "bin" / "evit").symlink_to(shutil.which("true"))
    assert bash(script) == 0


@pytest.mark.parametrize(
    ("nodes", "options", "asked"),
    [
        ("gpu* 128 1000000", ["--accelerators", 4], {"cpus-per-task": "4", "mem": "64G"}),
        ("gpu* 8 20480\\nbig 128 1000000", ["--accelerators", 4], {"cpus-per-task": "2", "mem": "20G"}),
        ("small* 2 1", [], {"cpus-per-task": "2"}),
        ("small* 2 1", ["--cpus", 6, "--memory", 3], {"cpus-per-task": "6", "mem": "3G"}),
    ],
)
def test_slurm_is_asked_for_cores_and_memory_that_its_nodes_have(
    evit, stand_in, features_file, tmp_path, nodes, options, asked
):
    stand_in("sinfo", f"printf '{nodes}'")
    stand_in("sbatch", "cat > submitted")
    assert (
        evit("launch", "slurm", "compact-moco", "--data", features_file, "--workdir=run", *options).status
        == 0
    )
    assert (
        dict(re.findall(r"#SBATCH --(cpus-per-task|mem)=(.*)", (tmp_path / "submitted").read_text())) == asked
    )


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [("k8s", [], "will be lost"), ("tpu", ["--accelerator-type=v4-8"], "--image")],
)
def test_a_run_that_would_be_in_vain_is_not_submitted(evit, stand_in, target, options, cause):
    calls = stand_in("kubectl" if target == "k8s" else "gcloud")
    refused = evit("launch", target, "compact-moco", "--data=/f", "--workdir=/run", *options)
    assert (refused.status, calls(), cause in refused.err.splitlines()[-1]) == (1, [], True)


def test_an_experiment_is_two_arrays_and_a_job_for_its_tables(
    evit, stand_in, experiment_file, features_file, tmp_path, monkeypatch
):
    sbatch = stand_in(
        "sbatch", '[[ $* == *--array* ]] && cat > task; echo "$(grep -cz END sbatch.calls);cluster"'
    )
    stand_in("python")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    stand_in("squeue", r"printf '1 1 RUNNING\n2 1 PENDING\n3 N/A PENDING\n'")
    options = "--data", features_file, "--workdir", AWKWARD, "--trained-on"
    # The second finds the first under way.
    assert [evit("launch", "slurm", experiment_file, *options).status for _ in range(2)] == [0, 0]
    first, second, tables = sbatch()
    assert first == ["--parsable", "--array=0-1", "/dev/stdin", "0", "2", "0"]
    assert (second[1][:-1], tables[1][:-1]) == ("--dependency=afterany:",) * 2
    srun, scontrol = stand_in("srun", "exit 143"), stand_in("scontrol")
    assert bash("SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=1 bash task 1 2 2") == 143
    assert srun()[0][-8:] == [
        f"--workdir={AWKWARD}",
        "--trained-on",
        *MISTAKE,
        "--depth",
        "1",
        "--shard",
        "1/2",
    ]
    assert scontrol() == [["requeue", "7_1"]]
    stand_in("srun")
    assert bash(f"SLURM_ARRAY_TASK_ID=0 bash task {' '.join(second[-3:])}") == 0
    assert shards(evit) == {"done": [2], "running": [1], "queued": [3, 4], "failed": [0]}
    assert bash(tables[-1].removeprefix("--wrap=")) == 0
    assert shards(evit)["done"] == [2, 4]


@pytest.mark.parametrize(("target", "client"), [("local", "python"), ("tpu", "gcloud")])
def test_status_follows_a_run_that_has_no_queue(
    evit, stand_in, tiny_file, features_file, tmp_path, monkeypatch, target, client
):
    stand_in(client, f"{sys.executable} -m evit_jax status > meanwhile; exit 2")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    launch = "launch", target, tiny_file, "--data", features_file, "--workdir=run", "--restarts=0"
    assert (evit(*launch).status, shards(evit)) == (2, {"failed": [0]})
    assert "1 running" in (tmp_path / "meanwhile").read_text()
    stand_in(client)
    assert (evit(*launch).status, shards(evit)) == (0, {"done": [0]})


@pytest.mark.parametrize("resources", [[], RESOURCES["k8s"]])
def test_the_manifest_is_a_valid_indexed_job(dry_run, resources):
    service, job = yaml.safe_load_all(dry_run("k8s", *RUN, *resources))
    for document in (service, job):
        kubernetes_validate.validate(document, "1.34", strict=True)
    assert (job["spec"]["completionMode"], job["spec"]["completions"]) == ("Indexed", 4 if resources else 1)
    command = job["spec"]["template"]["spec"]["containers"][0]["command"]
    expanded = [re.sub(r"\$\$|\$\(.*?\)", lambda m: "$" if m[0] == "$$" else "?", word) for word in command]
    assert expanded[: len(RUN) + 2] == ["evit", "train", *RUN]


def test_a_config_file_travels_to_hosts_that_cannot_read_it(dry_run, tmp_path):
    @dataclass(frozen=True)
    class Fade(AugmentConfig):
        kind: ClassVar[str] = "fade"
        strength: float = 0.5

    text = (
        'base = "paper-arcface"\nremat = true\nmodel.depth = 2\naugment = { kind = "fade", strength = 0.25 }'
    )
    (tmp_path / "own.toml").write_text(text)
    _, job = yaml.safe_load_all(dry_run("k8s", tmp_path / "own.toml", *RUN[1:-3]))
    args = build_parser().parse_args(job["spec"]["template"]["spec"]["containers"][0]["command"][1:])
    assert read_config(args.config, args.overrides) == read_config(
        tmp_path / "own.toml", ["steps=5", "parallel=pmap"]
    )


@pytest.mark.parametrize(("target", "client"), [("slurm", "sbatch"), ("k8s", "kubectl")])
def test_what_is_submitted_is_what_a_dry_run_prints(
    evit, dry_run, stand_in, features_file, tmp_path, target, client
):
    stand_in(client, "cat > submitted; exit 5")
    arguments = ["compact-moco", "--data", features_file, "--workdir", "/a b/run", *RESOURCES[target]]
    assert evit("launch", target, *arguments).status == 5
    assert (tmp_path / "submitted").read_text() == dry_run(target, *arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--partition", "gpu\nrm x"], "--partition"),
        (["--name", "My Run"], "--name"),
        (["--nodes", 0], "--nodes must be from 1"),
        (["--nodes", 3], "multiple of 3"),
        (["--set", "stepz=1"], "the nearest is steps"),
        ([], "does not exist"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_submitted(evit, stand_in, features_file, options, message):
    calls = stand_in("sbatch")
    run = ["compact-moco", "--data", features_file, "--workdir", "run"] if options else RUN
    result = evit("launch", "slurm", *run, *options)
    assert (result.status, calls(), result.err.count("\n")) == (1, [], 1)
    assert message in result.err


@pytest.mark.parametrize("target", ["local", "slurm"])
def test_an_option_for_another_scheduler_gets_one_warning(evit, target, features_file):
    run = ("compact-arcface", "--data", features_file, "--workdir", "run")
    result = evit("launch", target, *run, "--volume", "claim:/data", "--dry-run")
    assert result.status == 0
    assert result.err == f"warning: --volume has no meaning for {target}, so it is left out\n"


def test_data_that_cannot_be_seen_gets_a_warning(evit):
    result = evit(
        "launch", "k8s", "compact-moco", "--data=/far/f", "--workdir=/run", "--volume=c:/", "--dry-run"
    )
    assert (result.status, result.err.count("\n")) == (0, 1)
    assert "cannot see /far/f" in result.err


@pytest.mark.parametrize("target", ["slurm", "k8s"])
def test_a_job_that_was_promised_gpus_stops_without_them(
    evit, dry_run, features_file, monkeypatch, tmp_path, target
):
    run = "compact-moco", "--data", features_file, "--workdir", tmp_path / "run"
    script = dry_run(target, *run, "--nodes", 2, "--accelerators", 4)
    monkeypatch.setenv(
        "EVIT_ACCELERATORS", re.search(r"EVIT_ACCELERATORS\W+(?:value: .)?([\w:]+)", script)[1]
    )
    result = evit("train", *run)
    assert (result.status, (tmp_path / "run").exists()) == (1, False)
    assert "promised 8 GPUs" in result.err
