"""A run's log: `metrics.jsonl`, and the same numbers for TensorBoard."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from etils import epath

from evit_base.atomic import replace_file
from evit_base.locations import is_remote
from evit_jax.training.record import events
from evit_jax.training.workdir import Workdir

UPLOAD_SECONDS = 60


class Logbook:
    """Continues the log after step `start`. Later lines, from a run that was lost, are dropped."""

    def __init__(self, workdir: Workdir, start: int) -> None:
        kind = _BucketLog if is_remote(workdir.path) else _LocalLog
        self._lines = kind(workdir.metrics, b"".join(_lines_up_to(workdir.metrics, start)))
        name = f"events.out.tfevents.{time.time():.6f}.evit"
        self._events = kind(workdir.tensorboard / name, events.opening(start + 1))

    def write(self, step: int, values: dict[str, float]) -> None:
        """Adds one line."""
        self._lines.append(json.dumps({"step": step, **values}).encode() + b"\n")
        self._events.append(events.scalars(step, values))

    def sync(self) -> None:
        """Makes the lines so far durable. A checkpoint must never be ahead of the log."""
        self._lines.sync()
        self._events.sync()


class _LocalLog:
    def __init__(self, path: epath.Path, content: bytes) -> None:
        self._path = path
        replace_file(path, content)

    def append(self, content: bytes) -> None:
        with self._opened() as file:
            file.write(content)

    def sync(self) -> None:
        with self._opened() as file:
            os.fsync(file.fileno())

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with open(self._path, "ab") as file:
                yield file
        except OSError as error:
            # A failed write does not say which file it was to.
            raise OSError(error.errno, error.strerror, str(self._path)) from error


class _BucketLog:
    """An object store cannot append, so the whole file is uploaded now and then."""

    def __init__(self, path: epath.Path, content: bytes) -> None:
        self._path, self._content, self._uploaded = path, bytearray(content), 0.0
        self.sync()

    def append(self, content: bytes) -> None:
        self._content += content
        if time.monotonic() > self._uploaded + UPLOAD_SECONDS:
            # Training need not stop for this: the lines go up with the next.
            with suppress(ConnectionError):
                self.sync()
            self._uploaded = time.monotonic()

    def sync(self) -> None:
        replace_file(self._path, bytes(self._content))
        self._uploaded = time.monotonic()


def _lines_up_to(path: epath.Path, step: float) -> Iterator[bytes]:
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            if json.loads(line)["step"] <= step:
                yield line + b"\n"
        except (ValueError, KeyError, TypeError):
            continue  # A kill can cut a line short.
