"""Runs numbered tasks in forked processes, under one progress bar.

ArrayRecord compresses while it holds the interpreter's lock, so threads cannot share that work. A forked
process starts with the walker already loaded, which would take a fresh one a second.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, ProcessPoolExecutor, wait
from typing import Any, TypeVar

from evit_jax.errors import EvitError

Result = TypeVar("Result")
#: Takes the number of files just done.
Advance = Callable[[int], object]

_inherited: Callable[[int], Any]


def _adopt(task: Callable[[int], Any]) -> None:
    global _inherited
    _inherited = task
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_leave_if_orphaned, daemon=True).start()


def _leave_if_orphaned() -> None:
    """A worker would otherwise wait for ever once its parent is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(number: int) -> Any:
    return _inherited(number)


def fork_map(
    task: Callable[[int, Advance], Result], count: int, processes: int, advance: Advance
) -> list[Result]:
    """`task(number, advance)` for each number below `count`. If one raises, the others stop too."""
    context = multiprocessing.get_context("fork")
    done, stopping = context.RawArray("q", count), context.RawValue("b", 0)

    def counted(number: int) -> Result:
        def add(files: int) -> None:
            if stopping.value:
                raise EvitError("stopped")
            done[number] += files

        return task(number, add)

    shown = 0
    with ProcessPoolExecutor(processes, context, _adopt, (counted,)) as pool:
        try:
            pending = set(futures := [pool.submit(_run, number) for number in range(count)])
            while pending:
                ended, pending = wait(pending, 0.2, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                advance((total := sum(done)) - shown)
                shown = total
            return [future.result() for future in futures]
        except BrokenExecutor:
            raise EvitError("a worker was killed, perhaps for lack of memory: run it again") from None
        finally:
            stopping.value = 1
