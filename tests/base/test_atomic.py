import errno
import fcntl
import os
import subprocess
import sys

from evit_base.outputs import PARTIAL_PREFIX, atomic_file, replace_file

WRITER = """
import sys
from evit_base.outputs import atomic_file
with atomic_file(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_partial_file_is_swept_only_once_its_writer_is_dead(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        replace_file(tmp_path / "a", b"beside it")
        assert len(os.listdir(tmp_path)) == 2
        writer.kill()
    replace_file(tmp_path / "b", b"after it")
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_of_two_writers_the_last_to_end_wins(tmp_path):
    with atomic_file(tmp_path / "a") as file:
        file.write(b"slow")
        replace_file(tmp_path / "a", b"quick")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"slow"]


def test_another_host_s_file_for_another_output_is_given_a_day(tmp_path):
    fresh, old = (tmp_path / f"{PARTIAL_PREFIX}{digit * 16}" for digit in "01")
    fresh.touch()
    old.touch()
    os.utime(old, (0, 0))
    replace_file(tmp_path / "a", b"")
    assert set(tmp_path.iterdir()) == {fresh, tmp_path / "a"}


def test_a_disk_without_locks_is_written_and_never_swept(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    test_of_two_writers_the_last_to_end_wins(tmp_path)
