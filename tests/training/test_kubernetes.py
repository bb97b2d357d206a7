"""A real API server and Job controller. The test stands in for the scheduler and the kubelet."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.training.isolation import isolated

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")


def kubectl(*arguments, body=None):
    text = body and json.dumps(body)
    return subprocess.run(
        ["kubectl", *arguments], input=text, text=True, capture_output=True, check=True
    ).stdout


@pytest.fixture
def _cluster(tmp_path, monkeypatch, wait_for):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    subprocess.run(["openssl", "genrsa", "-out", "accounts.key", "2048"], check=True)
    Path("tokens.csv").write_text("secret,admin,1,system:masters\n")
    kubectl("config", "set-cluster", "c", "--server=https://127.0.0.1:6443", "--insecure-skip-tls-verify")
    kubectl("config", "set-credentials", "admin", "--token=secret")
    kubectl("config", "set-context", "c", "--cluster=c", "--user=admin")
    kubectl("config", "use-context", "c")
    server = (
        "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=tls --bind-address=127.0.0.1 "
        "--advertise-address=10.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.1.0.0/24 "
        "--token-auth-file=tokens.csv --service-account-issuer=test --service-account-key-file=accounts.key "
        "--service-account-signing-key-file=accounts.key --disable-admission-plugins=ServiceAccount "
        "--authorization-mode=RBAC"
    )
    controller = (
        "kube-controller-manager --kubeconfig=config --controllers=job --leader-elect=false --secure-port=0"
    )
    with ExitStack() as stack, open("cluster.log", "w") as log:
        for command in ("etcd --data-dir=etcd", server, controller):
            process = stack.enter_context(subprocess.Popen(command.split(), stdout=log, stderr=log))
            stack.callback(process.kill)
            if command == server:
                ready = "sleep 1; kubectl get namespace default"
                wait_for(
                    lambda ready=ready: not subprocess.run(ready, shell=True, capture_output=True).returncode,
                    180,
                )
        yield


def pods(job):
    return json.loads(kubectl("get", "pods", f"--selector=job-name={job}", "--output=json"))["items"]


def status_of(job):
    status = json.loads(kubectl("get", "job", job, "--output=json"))["status"]
    return status | {condition["type"]: condition for condition in status.get("conditions", [])}


def set_status(pod, status):
    patch = json.dumps({"status": status})
    kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", f"--patch={patch}")


def post(pod, action, version, body):
    name = pod["metadata"]["name"]
    body = {"apiVersion": version, "kind": action.title(), "metadata": {"name": name}, **body}
    kubectl("create", f"--raw=/api/v1/namespaces/default/pods/{name}/{action}", "--filename=-", body=body)


@pytest.fixture
def start_pod(_cluster, host_environment, wait_for):
    """Runs the container of a Job's next pod. The function that it returns waits, and reports the exit."""

    def start(job):
        def waiting():
            return [pod for pod in pods(job) if pod["status"]["phase"] == "Pending"]

        wait_for(waiting, 120)
        pod = waiting()[0]
        post(pod, "binding", "v1", {"target": {"kind": "Node", "name": "node"}})
        set_status(pod, {"phase": "Running"})
        container = pod["spec"]["containers"][0]
        if account := pod["spec"].get("serviceAccountName"):
            # A gate has only the rights that its manifest gives it.
            token = kubectl("create", "token", account)
            Path(account).write_text(Path("config").read_text().replace("secret", token))
            process = subprocess.Popen(container["command"], env=os.environ | {"KUBECONFIG": account})
        else:
            index = pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"]
            fields = [each for each in container["env"] if "secretKeyRef" not in each.get("valueFrom", {})]
            variables = {each["name"]: each.get("value", index) for each in fields}
            words = [
                re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], "$"), w)
                for w in container["command"]
            ]
            process = subprocess.Popen(
                [sys.executable, "-m", "evit_jax", *words[1:]], env=host_environment | variables
            )

        def finish():
            state = {"terminated": {"exitCode": (code := process.wait())}}
            ended = {
                "name": container["name"],
                "state": state,
                "image": "",
                "imageID": "",
                "ready": False,
                "restartCount": 0,
            }
            set_status(pod, {"phase": "Failed" if code else "Succeeded", "containerStatuses": [ended]})
            return code

        return pod, process, finish

    return start


@isolated(*PROGRAMS)
def test_an_evicted_pod_is_replaced_and_a_mistake_fails_the_job(
    start_pod, evit, tiny_file, experiment_file, features_file, log_of, wait_for, tmp_path
):
    def launch(name, source, data, *options):
        done = evit(
            "launch",
            "k8s",
            source,
            "--data",
            data,
            "--workdir",
            tmp_path / name,
            "--name",
            name,
            "--volume=all:/",
            *options,
        )
        assert done.status == 0, done.err

    slowly = ["--set=steps=60", "--set=checkpoint_every=1", "--set=optimiser.learning_rate=1e-5"]
    launch("evicted", tiny_file, features_file, "--restarts", 0, *slowly)
    pod, process, finish = start_pod("evicted")
    wait_for(lambda: log_of(tmp_path / "evicted") or process.poll() is not None)
    post(pod, "eviction", "policy/v1", {})
    os.kill(process.pid, signal.SIGTERM)
    assert finish() == 143
    assert start_pod("evicted")[2]() == 0
    wait_for(lambda: "Complete" in status_of("evicted"), 60)
    assert [line["step"] for line in log_of(tmp_path / "evicted")] == [*range(1, 61)]

    for name, data, options in (
        ("mistyped", "nothing.npz", []),
        ("no-gpu", features_file, ["--accelerators", 1]),
    ):
        launch(name, tiny_file, data, *options)
        assert start_pod(name)[2]() == 2
        wait_for(lambda name=name: "Failed" in status_of(name), 60)
        assert (status_of(name)["Failed"]["reason"], len(pods(name))) == ("PodFailurePolicy", 1)

    launch("seeds", experiment_file, features_file, "--trained-on")
    assert start_pod("seeds")[2]() == 0
    assert not (tmp_path / "seeds" / "results.csv").exists()
    assert start_pod("seeds")[2]() == 0
    wait_for(lambda: "Complete" in status_of("seeds"), 60)
    assert (tmp_path / "seeds" / "results.txt").read_text().count("| 2     |") == 2


@isolated(*PROGRAMS)
def test_photos_become_a_score_through_a_chain_of_jobs_and_a_killed_pod(
    start_pod, evit, photo_folder, tiny_file, wait_for, tmp_path
):
    key, cipher, features, run, vectors = (
        tmp_path / name for name in ("keys/k", "c", "f.npz", "run", "v.npz")
    )
    photos = sorted(path.relative_to(photo_folder) for path in photo_folder.rglob("*.jpg"))
    lines = [
        f"{path},{path.parent},{'train' if number % 3 else 'test'}" for number, path in enumerate(photos)
    ]
    Path("labels.csv").write_text("\n".join(["file,label,split", *lines]))
    key.parent.mkdir()
    assert evit("keygen", key).status == 0
    kubectl("create", "secret", "generic", "owner", f"--from-file={key}")
    encrypt = [
        "encrypt",
        photo_folder,
        cipher,
        "--key",
        key,
        "--scheme=shuffled",
        "--labels",
        tmp_path / "labels.csv",
    ]
    launches = {
        "encrypt": ["--shards=2", f"--secret=owner:{key.parent}", "--", *encrypt],
        "extract": ["--shards=2", "--", "extract", cipher, features],
        "train": [tiny_file, "--data", features, "--workdir", run],
        "embed": ["--shards=2", "--", "embed", features, vectors, "--model", run],
        "evaluate": ["--", "evaluate", vectors, "--data", features],
    }

    def launch(name):
        done = evit("launch", "k8s", "--volume=all:/", "--name", name, *launches[name])
        assert done.status == 0, done.err

    def shards(name):
        [job] = [job for job in json.loads(evit("status", "--json").out) if job["job"] == name]
        return {state: len(job[state]) for state in ("done", "running", "queued", "failed") if job[state]}

    for name in launches:
        launch(name)
    gates = [start_pod(f"{name}-gate")[2] for name in list(launches)[1:]]
    _, process, finish = start_pod("encrypt")
    assert (shards("encrypt"), pods("extract")) == ({"running": 1, "queued": 1}, [])
    process.kill()
    assert finish() == -signal.SIGKILL
    for name, count in zip(launches, (2, 2, 1, 2, 1), strict=True):
        assert [start_pod(name)[2]() for _ in range(count)] == [0] * count
        wait_for(lambda name=name: "Complete" in status_of(name), 60)
        assert shards(name) == {"done": count}
    assert [finish() for finish in gates] == [0] * 4

    launch("extract")
    written = features.stat().st_mtime_ns
    assert [start_pod("extract")[2]() for _ in range(2)] == [0, 0]
    assert features.stat().st_mtime_ns == written
