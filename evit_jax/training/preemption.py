"""Turns a signal into a request to save and stop at the end of a step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
from jax.experimental import multihost_utils

StopSignal = Callable[[int], int]


@contextmanager
def stop_requests() -> Iterator[StopSignal]:
    """Yields a function to call once a step. It returns the signal to stop for, or 0 to go on.

    A lone process takes SIGTERM and Ctrl-C, and a second Ctrl-C interrupts at once. In a cluster, JAX
    takes SIGTERM on any host and has all of them agree on one step.
    """
    if jax.distributed.is_initialized():
        yield lambda step: signal.SIGTERM if multihost_utils.reached_preemption_sync_point(step) else 0
        return
    received = 0

    def note(number: int, frame: object) -> None:
        nonlocal received
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    # Python lets only the main thread set handlers.
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda step: received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
