"""Runs that write to one folder take turns."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def turn_in(folder: Path, on_wait: Callable[[], object], *, shared: bool = False) -> Iterator[None]:
    """Makes `folder`, and holds it alone, or `shared` with others that share. Without locks, none waits."""
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with suppress(OSError):
                try:
                    fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
                except BlockingIOError:
                    on_wait()
                    fcntl.flock(descriptor, kind)
            # The run before may have failed, and removed the folder that it had made.
            if folder.exists() and os.path.samestat(folder.stat(), os.fstat(descriptor)):
                yield
                return
        finally:
            os.close(descriptor)
