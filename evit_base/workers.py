"""Spreads work over threads and processes, in order and in flat memory."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from evit_base.errors import EvitError

Item = TypeVar("Item")
Result = TypeVar("Result")

# With fewer files than this, starting processes costs more than sharing the GIL does.
PROCESS_THRESHOLD = 1000
_MAX_CHUNK = 64

_task: Callable[..., Any]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_ahead(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: int,
    pool: AbstractContextManager[Executor] | None = None,
) -> Generator[Result, None, None]:
    """`function` of each item, in order, while `pool` or one thread works on the next `ahead`."""
    pending: deque[Future[Result]] = deque()
    with pool or ThreadPoolExecutor(1) as executor:
        try:
            for item in items:
                pending.append(executor.submit(function, item))
                if len(pending) > ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


@contextmanager
def process_pool(count: int, task: Callable[..., Any], *, fork: bool = False) -> Iterator[Executor]:
    """Processes that each get `task` once, call it when `run_task` is submitted, and end with this one.

    `fork` starts them at once, and needs no pickling, but is only for a caller that has no threads.
    """
    context = multiprocessing.get_context("fork" if fork else "spawn")
    try:
        with ProcessPoolExecutor(count, context, _start_worker, (task,)) as pool:
            yield pool
    except BrokenExecutor:
        raise EvitError(
            "a worker was killed, perhaps for lack of memory: run again, with fewer --jobs or cores"
        ) from None


def run_task(*arguments: Any) -> Any:
    """Calls the task of the `process_pool` that it is submitted to."""
    return _task(*arguments)


def _start_worker(task: Callable[..., Any]) -> None:
    global _task
    _task = task
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _listed(function: Callable[[Iterable[Item]], Iterable[Result]], chunk: list[Item]) -> list[Result]:
    return list(function(chunk))


@dataclass(frozen=True)
class Workers:
    """How a job on many files uses the machine.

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
        return self.map_runs(partial(map, function), items, total)

    def map_runs(
        self, function: Callable[[Iterable[Item]], Iterable[Result]], items: Iterable[Item], total: int
    ) -> Generator[Result, None, None]:
        """`map`, for a function that takes a run of the items and gives the results of those."""
        count = min(self.count or usable_cores(), total)
        if count <= 1:
            yield from function(items)
            return
        size, remaining = max(1, min(total // (64 * count), _MAX_CHUNK)), iter(items)
        chunks, task = iter(lambda: list(itertools.islice(remaining, size)), []), partial(_listed, function)
        if self.processes and total >= PROCESS_THRESHOLD:
            results = read_ahead(run_task, chunks, 4 * count, process_pool(count, task))
        else:
            results = read_ahead(task, chunks, 4 * count, ThreadPoolExecutor(count))
        with closing(results):
            yield from itertools.chain.from_iterable(results)
