"""Spreads a job on many files over the cores, in flat memory."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from evit_jax.errors import EvitError

Item = TypeVar("Item")
Result = TypeVar("Result")

# With fewer files than this, starting processes costs more than sharing the GIL does.
PROCESS_THRESHOLD = 1000
_MAX_CHUNK = 64

_function: Callable[[Any], Any]


def _leave_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _run_chunk(chunk: list[Any], function: Callable[[Any], Any] | None) -> list[Any]:
    return [(function or _function)(item) for item in chunk]


@dataclass(frozen=True)
class Workers:
    """How to use the machine.

    Attributes:
        count: How many files to work on at once; by default, one for each core.
        processes: Whether a large job may use processes, which scale further than threads on small
            files. The calling script then needs an `if __name__ == "__main__":` guard.
    """

    count: int | None = None
    processes: bool = False

    def __post_init__(self) -> None:
        if self.count is not None and self.count < 1:
            raise EvitError(f"--jobs is {self.count}: give 1 or more")

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item], total: int
    ) -> Generator[Result, None, None]:
        """`function` of each of about `total` items, in order."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        count = min(self.count or cores or 1, total)
        if count <= 1:
            yield from map(function, items)
            return
        executor: Executor
        if self.processes and total >= PROCESS_THRESHOLD:
            # Not forked: the caller may hold threads, as it does once JAX is loaded.
            context = multiprocessing.get_context("spawn")
            executor, passed = ProcessPoolExecutor(count, context, _start_worker, (function,)), None
        else:
            executor, passed = ThreadPoolExecutor(count), function
        size, remaining = max(1, min(total // (64 * count), _MAX_CHUNK)), iter(items)
        pending: deque[Future[list[Result]]] = deque()
        try:
            while chunk := list(itertools.islice(remaining, size)):
                pending.append(executor.submit(_run_chunk, chunk, passed))
                if len(pending) > 4 * count:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        except BrokenExecutor:
            raise EvitError(
                "a worker was killed, perhaps for lack of memory: run again with fewer --jobs to finish"
            ) from None
        finally:
            executor.shutdown(cancel_futures=True)
