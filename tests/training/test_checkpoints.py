"""Checkpoints under any name, on a full disk, and with changed bytes."""

import errno
import json
import os
import resource
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from etils import epath

from evit_base.errors import EvitError
from evit_jax.models.checkpoint import CHECKSUMS, UNFINISHED, write_checksums
from evit_jax.models.saved import load_model
from evit_jax.training.checkpoints import Checkpoints
from evit_jax.training.log import Logbook
from evit_jax.training.loop import Outcome, train
from evit_jax.training.step import TrainState
from evit_jax.training.workdir import Workdir

GOLDEN = Path(__file__).parents[1] / "golden" / "training"
ODD = "sweep[1] *?%41#:|'\"é中\n\\\udcff.__lock"


def state_at(step, size=2000):
    weights = np.random.default_rng(step).random(size, np.float32)
    return TrainState(np.array(step, np.int32), {"weights": weights}, {}, (), {})


def saved(folder, *states):
    with Checkpoints(epath.Path(folder), 2) as checkpoints:
        for state in states:
            checkpoints.save(state)
    return checkpoints


def restores(checkpoints, step):
    return np.array_equal(
        checkpoints.restore(state_at(0)).params["weights"], state_at(step).params["weights"]
    )


@contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_run_resumes_and_is_started_from_under_any_name(
    evit, tiny_file, features_file, unbroken, log_of, tmp_path
):
    workdir = shutil.copytree(unbroken, tmp_path / ODD / "run")
    data = shutil.copy(features_file, tmp_path / ODD / "features[1].npz")
    shutil.rmtree(workdir / "checkpoints" / "8")
    command = "train", tiny_file, "--data", data, "--workdir", workdir
    assert train(tiny_file, data, workdir, profile=True) == Outcome(8)
    assert [line["loss"] for line in log_of(workdir)] == [line["loss"] for line in log_of(unbroken)]
    assert "already trained to step 8" in evit(*command).err
    assert [path.name for path in tmp_path.iterdir()] == [ODD]
    assert load_model(workdir).fingerprint == load_model(unbroken).fingerprint
    assert len({load_model(run / "checkpoints" / "8").fingerprint for run in (workdir, unbroken)}) == 1


@pytest.mark.parametrize("name", ["sweep[1]", "a\\b"])
def test_what_the_first_release_left_unfinished_is_restored(tmp_path, name):
    checkpoints = saved(tmp_path / name, state_at(3))
    step = tmp_path / name / "3"
    for path in (step / CHECKSUMS, step / "default" / "manifest.ocdbt"):
        path.unlink()
    shutil.rmtree(step / "default" / "d")
    if "\\" in name:
        (astray := tmp_path / "a" / "b" / f"3{UNFINISHED}" / f"default{UNFINISHED}").mkdir(parents=True)
        shutil.move(step / "default" / "ocdbt.process_0", astray)
    assert restores(checkpoints, 3)


def test_a_change_to_any_file_is_found(tmp_path):
    checkpoints = saved(tmp_path, state_at(1), state_at(2))
    files = [path for path in (tmp_path / "2").rglob("*") if path.is_file()]
    notes = {tmp_path / "2" / name for name in ("commit_success.txt", "_CHECKPOINT_METADATA")}
    for path in set(files) - notes:
        whole = path.read_bytes()
        middle = len(whole) // 2
        path.write_bytes(whole[:middle] + bytes([whole[middle] ^ 0x80]) + whole[middle + 1 :])
        with pytest.raises(EvitError, match=r"/2 is damaged \(.*\): delete it to resume from the one before"):
            checkpoints.restore(state_at(0))
        path.write_bytes(whole)
    for path in notes:
        path.write_bytes(b"\xff")
    assert restores(saved(tmp_path), 2)
    assert saved(tmp_path, state_at(3), state_at(4)).steps == [3, 4]


def test_without_checksums_what_no_run_saves_is_still_refused(tmp_path):
    (state := state_at(1)).params["weights"][7] = np.nan
    checkpoints = saved(tmp_path, state)
    (tmp_path / "1" / CHECKSUMS).unlink()
    with pytest.raises(EvitError, match=r"damaged \(it holds NaN or infinity\): delete it to train from the"):
        checkpoints.restore(state)


def test_the_checksums_keep_their_format_and_a_newer_one_is_refused(tmp_path):
    step = shutil.copytree(GOLDEN / "workdir-v1" / "checkpoints" / "2", tmp_path / "2")
    write_checksums(step)
    released = json.loads((GOLDEN / "checksums-v1.json").read_text())
    del released["sha256"]["_CHECKPOINT_METADATA"]
    assert json.loads((step / CHECKSUMS).read_text()) == released
    (step / CHECKSUMS).write_text(json.dumps({"version": 2}))
    with pytest.raises(EvitError, match="has format 2: upgrade"):
        saved(tmp_path).restore(state_at(0))


def test_a_failed_save_is_named_and_spares_the_last_checkpoint(tmp_path, caplog):
    checkpoints = saved(tmp_path, state_at(1))
    with files_up_to(1 << 20), pytest.raises(OSError, match="too large") as caught:
        saved(tmp_path, state_at(2, 1 << 20))
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path / "2"))
    assert not [record for record in caplog.records if record.exc_info]
    assert restores(checkpoints, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["1"]
    saved(tmp_path, state_at(2), state_at(3))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "3"]


def test_a_save_goes_on_in_the_background_and_asks_nothing_about_preemption(tmp_path, monkeypatch):
    asked, may_commit = [], threading.Event()
    monkeypatch.setattr("jax.experimental.multihost_utils.reached_preemption_sync_point", asked.append)
    monkeypatch.setattr("evit_jax.training.checkpoints.write_checksums", lambda _: may_commit.wait(60))
    with Checkpoints(epath.Path(tmp_path), 1) as checkpoints:
        checkpoints.save(state_at(1))
        assert checkpoints.steps == []
        may_commit.set()
    assert (checkpoints.steps, asked) == ([1], [])


def test_whatever_a_kill_leaves_holds_only_whole_checkpoints(tmp_path, monkeypatch):
    """The folder is copied as it stands before each renaming and each deletion."""
    saved(folder := tmp_path / "run", state_at(1))
    moments = []

    def after_a_copy(change):
        def changed(*args, **options):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return change(*args, **options)

        return changed

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        with Checkpoints(epath.Path(folder), 1) as checkpoints:
            checkpoints.save(state_at(2))
    found = [saved(moment) for moment in moments]
    assert {tuple(checkpoints.steps) for checkpoints in found} == {(1,), (1, 2), (2,)}
    for moment, checkpoints in zip(moments, found, strict=True):
        assert sorted(int(path.name) for path in moment.iterdir()) == checkpoints.steps
        for step in checkpoints.steps:
            assert (moment / str(step) / CHECKSUMS).exists()
            assert checkpoints.restore(state_at(0), step).step == step


def test_a_full_disk_is_not_taken_for_a_lack_of_memory(evit, tiny_file, features_file, finished, monkeypatch):
    def fail(*_, **__):
        raise ValueError("RESOURCE_EXHAUSTED: Error writing local file [os_error_code='28']")

    shutil.rmtree(finished / "checkpoints" / "8")
    monkeypatch.setattr("orbax.checkpoint.CheckpointManager.save", fail)
    outcome = evit("train", tiny_file, "--data", features_file, "--workdir", finished, "--mistake-status", 2)
    line = f"evit: {finished}/checkpoints/8: No space left on device: make room, and run the same command"
    assert (outcome.status, outcome.err.splitlines()[-1].startswith(line)) == (1, True)


def test_a_failed_write_names_the_log(tmp_path):
    logbook = Logbook(Workdir(tmp_path), 0)
    with files_up_to(1 << 20), pytest.raises(OSError, match=r"too large.*metrics\.jsonl"):
        logbook.write(1, {"x" * (1 << 20): 0})


# It fills the disk but for some kilobytes, which is too little for each of the run's files in turn.
FULL_DISK = """
import os, shutil, sys
from evit_jax.cli.main import main
disk, *command = sys.argv[1:]
assert main([*command, "--set=steps=4"]) == 0
for room in map(int, os.environ["ROOMS"].split()):
    with open(f"{disk}/filling", "wb") as filling:
        filling.write(bytes(shutil.disk_usage(disk).free - room * 1024))
    print("== status", main(command), file=sys.stderr)
    os.unlink(filling.name)
sys.exit(main(command))
"""


@pytest.mark.slow
def test_a_full_disk_gets_one_line_and_the_run_goes_on_once_there_is_room(
    tiny_file, features_file, host_environment, tmp_path
):
    script = 'mount -t tmpfs -o size=32m small "$0" && exec "$@"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("no file system can be mounted here")
    command = ["train", tiny_file, "--data", features_file, "--workdir", tmp_path / "run"]
    done = subprocess.run(
        [*mounted, sys.executable, "-c", FULL_DISK, tmp_path, *command],
        env=host_environment | {"ROOMS": "0 12 400"},
        capture_output=True,
        text=True,
    )
    *failures, last = done.stderr.split("== status 1\n")
    assert (done.returncode, len(failures), "resuming from step 4" in last) == (0, 3, True), done.stderr
    assert "Traceback" not in done.stderr
    for failure in failures:
        assert failure.splitlines()[-1].startswith(f"evit: {tmp_path}/run/")
        assert "No space left on device: make room" in failure.splitlines()[-1]
