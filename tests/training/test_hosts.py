"""Real processes, joined on loopback."""

import signal
import subprocess
import sys

import pytest

from evit_jax.training.loop import train
from tests.training import linear

STEPS = 100_000
# At a constant rate, a run's losses do not depend on its length, so a test may end it wherever it is.
SETTINGS = [
    f"steps={STEPS}",
    "optimiser.decay=constant",
    "optimiser.warmup=0",
    "optimiser.learning_rate=1e-4",
]


@pytest.fixture
def start(tiny_file, features_file, host_environment, free_port, tmp_path):
    """Starts `evit train` on `tmp_path` as the given ones of two hosts."""
    started = []

    def hosts(*options, ids=(0, 1), own=((), ())):
        command = [sys.executable, "-m", "evit_jax", "train", tiny_file, "--data", features_file, *options]
        command += ["--workdir", tmp_path, *(f"--set={setting}" for setting in SETTINGS)]
        command += ["--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", "2", "--process-id"]
        for index in ids:
            arguments = [*command, str(index), *own[index]]
            started.append(
                subprocess.Popen(arguments, env=host_environment, stderr=subprocess.PIPE, text=True)
            )
        return started[-len(ids) :]

    yield hosts
    for process in started:
        process.kill()
        process.communicate()


def ending(process):
    message = process.communicate(timeout=600)[1]
    assert "Traceback" not in message
    return process.returncode, message


@pytest.fixture
def assert_like_one_process(tiny, store, log_of, tmp_path_factory):
    def check(workdir, steps, names=("loss",), changes=()):
        alone = tmp_path_factory.mktemp("alone")
        train(tiny(*SETTINGS, *changes, f"steps={steps}", f"checkpoint_every={steps}"), store, alone)
        assert [line["step"] for line in log_of(workdir)] == list(range(1, steps + 1))
        for name in names:
            ours, theirs = ([line.get(name, 0) for line in log_of(path)] for path in (workdir, alone))
            assert ours == pytest.approx(theirs, rel=2e-3)

    return check


@pytest.mark.thorough
def test_two_hosts_match_one_through_a_kill_inside_a_save_and_a_sigterm(
    start, tiny, store, log_of, wait_for, assert_like_one_process, tmp_path
):
    hosts = start()
    # Each save waits for the one before, so by step 9 the first is whole.
    wait_for(
        lambda: hosts[0].poll() or (len(log_of(tmp_path)) > 8 and any(tmp_path.glob("checkpoints/*tmp*")))
    )
    for host in hosts:
        host.kill()
    assert [ending(host)[0] for host in hosts] == [-signal.SIGKILL] * 2

    logged = len(log_of(tmp_path))
    hosts = start()
    wait_for(lambda: hosts[0].poll() or len(log_of(tmp_path)) > logged)
    hosts[1].terminate()
    (first, message), (second, _) = map(ending, hosts)
    stopped = log_of(tmp_path)[-1]["step"]
    assert (first, second) == (143, 143)
    assert "resuming from step" in message
    assert f"stopped and saved at step {stopped}:" in message

    # The last steps are taken by this process, on its four devices.
    train(tiny(*SETTINGS, f"steps={stopped + 3}"), store, tmp_path)
    assert_like_one_process(tmp_path, stopped + 3)


def test_two_hosts_match_one_and_stop_together(
    start, host_environment, log_of, wait_for, assert_like_one_process, tmp_path, monkeypatch
):
    monkeypatch.setitem(host_environment, "EVIT_PLUGINS", linear.__file__)
    changes = "model.kind=linear", "moco.neighbours=2"
    hosts = start(*(f"--set={change}" for change in changes))
    wait_for(lambda: hosts[0].poll() or len(log_of(tmp_path)) > 2)
    hosts[1].terminate()
    assert [ending(host)[0] for host in hosts] == [143, 143]
    assert_like_one_process(tmp_path, log_of(tmp_path)[-1]["step"], changes=changes)


def test_a_host_that_never_arrives_ends_the_run_with_one_line(start):
    [host] = start("--join-timeout", "1", ids=[0])
    status, message = ending(host)
    assert status == 1
    assert message.splitlines()[-1].startswith("evit: timed out after 1 s waiting for the other hosts")


@pytest.mark.slow
@pytest.mark.parametrize("feed", ["devices", "stream"])
def test_two_hosts_train_and_validate_like_one_under_pmap(start, assert_like_one_process, tmp_path, feed):
    late = ["--set=parallel=pmap", "--set=steps=8", f"--set=feed={feed}"]
    assert [ending(host)[0] for host in start(own=(late, late))] == [0, 0]
    assert_like_one_process(tmp_path, 8, ("loss", "validation_map_at_100"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "cause"), [("--set=seed=1", "seed is 1 and was 0"), ("--data=absent.npz", "does not exist")]
)
def test_a_mistake_on_one_host_ends_both(start, option, cause):
    for status, message in map(ending, start(own=((), (option,)))):
        assert status == 1
        assert cause in message.splitlines()[-1]


@pytest.mark.slow
def test_a_host_that_dies_ends_the_other_with_a_message(start, log_of, wait_for, tmp_path):
    hosts = start()
    wait_for(lambda: hosts[0].poll() or len(log_of(tmp_path)) > 5)
    hosts[1].kill()
    status, message = ending(hosts[0])
    assert status == 1
    assert "lost another host" in message.splitlines()[-1]


@pytest.mark.slow
def test_two_hosts_stop_together_between_long_dispatches_and_share_what_was_prepared(
    start, tiny, store, log_of, wait_for, tmp_path, tmp_path_factory
):
    settings = ["log_every=150", "checkpoint_every=9000", "moco.neighbours=2"]
    for signalled in (0, 1):
        hosts, logged = start(*(f"--set={setting}" for setting in settings)), len(log_of(tmp_path))
        wait_for(lambda: hosts[0].poll() or len(log_of(tmp_path)) > logged)  # noqa: B023
        hosts[signalled].terminate()
        assert [ending(host)[0] for host in hosts] == [143, 143]
    stopped, alone = log_of(tmp_path)[-1]["step"], tmp_path_factory.mktemp("alone")
    train(tiny(*SETTINGS, *settings, f"steps={stopped}"), store, alone)
    ours, theirs = ([line["loss"] for line in log_of(path)] for path in (tmp_path, alone))
    assert ours == pytest.approx(theirs, rel=5e-3)
