"""A kill or a full disk leaves no half file, and the next run finishes the job."""

import errno
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from evit_base import outputs, workers
from evit_base.errors import EvitError
from evit_base.outputs import PARTIAL_PREFIX, _wait_for_disk, stage, writing_into
from evit_jax.cipher import encryption
from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.cipher.stored import decrypt_file
from evit_jax.jpeg.folder import check_complete

DIES_IN_A_WRITE = """
import itertools, os, signal, sys
from evit_jax.cli.main import main
write, calls = os.write, itertools.count()
def dying(descriptor, data):
    if next(calls) == 7:
        write(descriptor, data[:100])
        os.kill(os.getpid(), signal.SIGKILL)
    return write(descriptor, data)
os.write = dying
main()
"""


@pytest.fixture(params=["encrypt", "decrypt"])
def job(request, key, photo_folder, tmp_path, contents):
    """A command, and the files that it should end with."""
    encrypt_tree(photo_folder, tmp_path / "cipher", key)
    source, result = (photo_folder, tmp_path / "cipher")[:: 1 if request.param == "encrypt" else -1]
    return [request.param, source, tmp_path / "out"], contents(result)


def test_a_kill_inside_a_write(job, run, key_file, tmp_path, contents):
    command, expected = job
    killed = subprocess.run(
        [sys.executable, "-c", DIES_IN_A_WRITE, *command, "--key", key_file, "--jobs", "1"]
    )
    left = contents(tmp_path / "out")
    whole = {name: data for name, data in left.items() if not name.startswith(PARTIAL_PREFIX)}
    assert killed.returncode == -signal.SIGKILL
    assert 0 < len(whole) < len(left)
    assert whole.items() < expected.items()
    assert run(*command).status == 0
    assert contents(tmp_path / "out") == expected


def fill_disk(patch, room):
    write, left = os.write, [room]

    def limited(descriptor, data):
        if left[0] <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written = write(descriptor, data[: left[0]])
        left[0] -= written
        return written

    patch.setattr(os, "write", limited)


def test_a_full_disk(job, run, tmp_path, contents, monkeypatch):
    command, expected = job
    with monkeypatch.context() as patch:
        fill_disk(patch, 150_000)
        result = run(*command)
    assert result[::2] == (
        1,
        f"evit: {command[2]}: No space left on device: make room, then run again to finish\n",
    )
    assert contents(tmp_path / "out").items() < expected.items()
    assert run(*command).status == 0
    assert contents(tmp_path / "out") == expected


def test_a_read_only_output_is_named_once(job, run, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    (line,) = (result := run(*job[0])).err.splitlines()
    assert (result.status, f"{tmp_path} is read-only" in line) == (1, True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has syncfs")
def test_a_run_waits_for_its_own_disk_alone(run, photo_folder, tmp_path, monkeypatch):
    waits = []

    def syncfs(descriptor):
        waits.append((os.readlink(f"/proc/self/fd/{descriptor}"), len(list(tmp_path.glob("out/*.jpg")))))
        return 0

    with pytest.raises(OSError, match="Bad file descriptor"):
        _wait_for_disk(tmp_path, -1)
    monkeypatch.setattr(outputs, "_wait_for_disk", _wait_for_disk)
    monkeypatch.setattr(outputs.ctypes, "CDLL", lambda *_, **__: SimpleNamespace(syncfs=syncfs))
    monkeypatch.delattr(os, "sync")
    assert run("encrypt", photo_folder / "kind0", tmp_path / "out", "--scheme", "sealed").status == 0
    assert waits == [(str(tmp_path / "out"), 6)]


def test_a_shard_that_stopped_leaves_the_set_incomplete(run, photo_folder, tmp_path, monkeypatch):
    run("encrypt", photo_folder, tmp_path / "cipher", "--shard", "0/2")
    fill_disk(monkeypatch, 0)
    assert run("encrypt", photo_folder, tmp_path / "cipher", "--shard", "1/2").status == 1
    with pytest.raises(EvitError, match="shard 1/2"):
        check_complete(tmp_path / "cipher")


def test_a_live_runs_partial_file_is_left_alone(run, photo_folder, tmp_path):
    with writing_into(tmp_path / "cipher"):
        partial = stage(tmp_path / "cipher", [b"half"])
        run("encrypt", photo_folder / "kind0", tmp_path / "cipher")
        assert os.path.exists(partial)
    assert not os.path.exists(partial)


@pytest.mark.thorough
def test_processes_give_what_threads_do(job, run, tmp_path, contents, monkeypatch):
    monkeypatch.setattr(workers, "PROCESS_THRESHOLD", 1)
    assert run(*job[0], "--jobs", 2).status == 0
    assert contents(tmp_path / "out") == job[1]


def test_a_worker_that_dies_is_reported(monkeypatch):
    monkeypatch.setattr(workers, "PROCESS_THRESHOLD", 1)
    with pytest.raises(EvitError, match="a worker was killed"):
        list(workers.Workers(2, processes=True).map(signal.raise_signal, [signal.SIGKILL] * 2, 2))


def test_workers_leave_with_a_killed_parent():
    program = (
        "import time; from evit_base.workers import Workers\n"
        "for _ in Workers(2, True).map(time.sleep, [0] * 64 + [0.2] * 2000, 2064): print(flush=True)"
    )
    parent = subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    parent.stdout.readline()
    parent.kill()
    # The pipe closes only once every process that inherited it has gone.
    parent.communicate(timeout=60)
    assert parent.returncode == -signal.SIGKILL


@pytest.mark.parametrize("has_links", [True, False])
def test_two_runs_at_once_do_not_replace_each_others_photo(
    has_links, key, folder_of, jpegs, tmp_path, monkeypatch
):
    cards = [folder_of({"IMG_0001.jpg": jpegs[n]}, f"card{n}") for n in range(2)]
    decode = encryption.decode

    def overtaken(photo):
        monkeypatch.setattr(encryption, "decode", decode)
        assert encrypt_tree(cards[1], tmp_path / "cipher", key, Options("shuffled")).ok
        return decode(photo)

    def no_links(*_):
        raise PermissionError

    monkeypatch.setattr(encryption, "decode", overtaken)
    monkeypatch.setattr(os, "link", os.link if has_links else no_links)
    assert (
        "another photo"
        in encrypt_tree(cards[0], tmp_path / "cipher", key, Options("shuffled")).failed["IMG_0001.jpg"]
    )
    (stored,) = (tmp_path / "cipher").glob("*.jpg")
    assert decrypt_file(stored, key).data == jpegs[1]
