"""The hosts of a run: how they join, what they tell each other outside a step, and how they stop together.

With one host, none of it costs anything. Whether there are others is read from options and environment
variables alone. JAX's own search may ask a cloud's metadata server, so it is started only on a TPU host.
"""

import itertools
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from evit_base.errors import EvitError, Unreachable, explained, may_pass

logger = logging.getLogger(__name__)

Tree = TypeVar("Tree")
StopSignal = Callable[[], int]

JOIN_SECONDS = 120
_CURES = {
    "gpu": "install 'evit-jax[cuda]' on the hosts, and check that nvidia-smi works there",
    "tpu": "install 'evit-jax[tpu]' on the hosts, and check the TPU's --runtime",
}
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_enclosing: ContextVar[StopSignal | None] = ContextVar("stop_requests", default=None)
# JAX stops at the number after the last that it was given, so the numbers go on from one run to the next.
_calls = itertools.count(1)


def cluster_arguments(
    environment: Mapping[str, str],
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> dict[str, Any] | None:
    """The arguments for `jax.distributed.initialize`, or None for a process that is alone."""
    if (coordinator, num_processes, process_id) != (None, None, None):
        return _given(coordinator, num_processes, process_id)
    # GKE runs TPU slices as indexed Jobs too, and tells their pods of each other itself.
    on_tpu = "TPU_WORKER_HOSTNAMES" in environment and "EVIT_NUM_PROCESSES" not in environment
    if "JOB_COMPLETION_INDEX" in environment and not on_tpu:
        if "EVIT_NUM_PROCESSES" not in environment:
            raise EvitError(
                "this pod of an indexed Job cannot find the others: set EVIT_COORDINATOR and "
                "EVIT_NUM_PROCESSES as evit launch k8s does, or pass --num-processes 1 to train alone"
            )
        count, index = (_whole(environment, name) for name in ("EVIT_NUM_PROCESSES", "JOB_COMPLETION_INDEX"))
        return _given(environment.get("EVIT_COORDINATOR"), count, index) if count != 1 else None
    # A batch script has SLURM_NTASKS too, but only the tasks that srun starts have a step.
    if {"SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"} <= environment.keys():
        return _slurm(environment)
    if "TPU_WORKER_HOSTNAMES" in environment:
        return {} if "," in environment["TPU_WORKER_HOSTNAMES"] else None
    # JAX sets this as it is imported, if the machine has TPU chips.
    return {} if "TPU_ML_PLATFORM" in environment and "TPU_SKIP_MDS_QUERY" not in environment else None


def join(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    timeout: int = JOIN_SECONDS,
) -> None:
    """Joins the cluster that the arguments or the environment describe, if there is one.

    Call it before any other use of JAX. If a host is still missing after `timeout` seconds, it ends this
    process with a message and status 1: JAX's wait cannot be interrupted, and would end in an abort.
    """
    arguments = cluster_arguments(os.environ, coordinator, num_processes, process_id)
    if arguments is None:
        return
    if timeout < 1:
        raise EvitError(f"--join-timeout must be 1 second or more, not {timeout}")
    address = arguments.get("coordinator_address", "on host 0")
    late = (
        f"timed out after {timeout} s waiting for the other hosts to join: check that all were started and "
        f"can reach the coordinator {address}, or raise --join-timeout"
    )
    watchdog = threading.Timer(timeout, abandon, [late])
    watchdog.daemon = True
    watchdog.start()
    try:
        jax.distributed.initialize(
            **arguments, initialization_timeout=timeout + 30, shutdown_timeout_seconds=30
        )
    except (ValueError, RuntimeError) as error:
        raise Unreachable(f"cannot join the cluster ({error}): check --coordinator and its port") from error
    finally:
        watchdog.cancel()
    logger.info("joined as host %d of %d", jax.process_index(), jax.process_count())
    if jax.process_index():
        logging.getLogger("evit_jax").setLevel(logging.WARNING)


def check_accelerators(environment: Mapping[str, str] = os.environ) -> None:
    """Refuses to go on with less than `EVIT_ACCELERATORS`, such as `gpu:8` or `tpu`, over all hosts."""
    if not (promise := environment.get("EVIT_ACCELERATORS")):
        return
    platform, _, count = promise.partition(":")
    if platform not in _CURES or not (count or "1").isdecimal():
        raise EvitError(f"EVIT_ACCELERATORS is {promise!r}: write gpu or tpu, with a count as in gpu:8")
    try:
        found = sum(device.platform == platform for device in jax.devices())
    except RuntimeError as error:
        raise EvitError(f"JAX cannot start ({str(error).splitlines()[0]}): {_CURES[platform]}") from error
    if found < int(count or 1):
        raise EvitError(
            f"this job was promised {count or 'a'} {platform.upper()}{'s' * (int(count or 1) > 1)}, and JAX "
            f"finds {found or 'no such accelerator'}: {_CURES[platform]}"
        )


def leave_accelerators() -> None:
    """Keeps this process to the CPU, so that the devices stay free. Its children are not affected."""
    jax.config.update("jax_platforms", "cpu")


def abandon(message: str) -> NoReturn:
    """Ends this process at once with status 1. At a normal exit, JAX would wait for the missing hosts."""
    logger.error("evit: %s", message)
    os._exit(1)


def _given(coordinator: str | None, count: int | None, index: int | None) -> dict[str, Any] | None:
    if count == 1 and not index:
        return None
    if coordinator is None or count is None or index is None:
        raise EvitError("--coordinator, --num-processes and --process-id go together: give all three")
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise EvitError(f"--coordinator must be HOST:PORT, as in node0:8476, not {coordinator!r}")
    if not 0 <= index < count:
        raise EvitError(f"--process-id counts from 0 and must be below --num-processes {count}, not {index}")
    return {
        "coordinator_address": coordinator,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
        # JAX would listen on every interface, which a run on one machine has no need of.
        "coordinator_bind_address": coordinator if host in _LOOPBACK else None,
    }


def _slurm(environment: Mapping[str, str]) -> dict[str, Any] | None:
    tasks = _whole(environment, "SLURM_NTASKS")
    if tasks == 1 or environment.get("SLURM_STEP_NUM_TASKS") == "1":
        return None
    arguments: dict[str, Any] = {"cluster_detection_method": "slurm"}
    # JAX gives the n-th task of a node its n-th GPU. That is wrong for a task that has the node to
    # itself, and for one that Slurm has bound to a single GPU.
    gpus = [gpu for gpu in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    if len(gpus) == 1 or (gpus and environment.get("SLURM_STEP_NUM_NODES") == str(tasks)):
        arguments["local_device_ids"] = list(range(len(gpus)))
    return arguments


def _whole(environment: Mapping[str, str], name: str) -> int:
    if not environment[name].isdecimal():
        raise EvitError(f"{name} must be a whole number, not {environment[name]!r}")
    return int(environment[name])


def is_leader() -> bool:
    """Whether this is the one host that reads and writes the workdir."""
    return jax.process_index() == 0


def gather(array: np.ndarray) -> np.ndarray:
    """Every host's array, stacked."""
    return np.asarray(multihost_utils.process_allgather(array)) if jax.process_count() > 1 else array[None]


def gather_text(text: str) -> list[str]:
    """Every host's text."""
    encoded = np.frombuffer(text.encode(errors="replace"), np.uint8)
    sizes = gather(np.array(len(encoded), np.int32))
    if not sizes.any():
        return [""] * len(sizes)
    rows = gather(np.pad(encoded, (0, sizes.max() - len(encoded))))
    return [row[:size].tobytes().decode() for row, size in zip(rows, sizes, strict=True)]


def shared_out(work: Callable[[np.ndarray], np.ndarray], items: np.ndarray) -> np.ndarray:
    """`work(items)`, of which each host does a share. It must give one row for each item."""
    hosts = jax.process_count()
    # Shares must be of one size, so the last is filled with repeats, which are cut off below.
    with together():
        own = work(np.resize(items, (hosts, -(-len(items) // hosts)))[jax.process_index()])
    return gather(own).reshape(-1, *own.shape[1:])[: len(items)]


def from_leader(tree: Tree) -> Tree:
    """The leader's arrays. The other hosts pass any arrays of the same shapes."""
    return multihost_utils.broadcast_one_to_all(tree) if jax.process_count() > 1 else tree


@contextmanager
def together() -> Iterator[None]:
    """Waits for all hosts to finish the block. A mistake on one ends them all, with its message."""
    try:
        yield
    except (EvitError, OSError) as error:
        gather_text(f"{may_pass(error):d}{explained(error)}")
        raise
    for host, message in enumerate(gather_text("")):
        if message:
            raise (Unreachable if int(message[0]) else EvitError)(f"on host {host}: {message[1:]}")


@contextmanager
def stop_requests() -> Iterator[StopSignal]:
    """Yields a function to call once a dispatch. It returns the signal to stop for, from then on, or 0.

    A lone process takes SIGTERM and Ctrl-C, and a second Ctrl-C interrupts at once. In a cluster, JAX
    takes SIGTERM on any host and has all of them agree on one call.
    A block within another shares its requests.
    """
    if enclosing := _enclosing.get():
        yield enclosing
        return
    received, cluster = 0, jax.distributed.is_initialized()

    def note(number: int, frame: object) -> None:
        nonlocal received
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    def requested() -> int:
        if cluster and multihost_utils.reached_preemption_sync_point(next(_calls)):
            note(signal.SIGTERM, None)
        return received

    # Python lets only the main thread set handlers.
    handles = not cluster and threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT) if handles}
    token = _enclosing.set(requested)
    try:
        yield requested
    finally:
        _enclosing.reset(token)
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
