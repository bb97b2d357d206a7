"""Saves a run's state in the background, restores it, and makes a damaged model again from it."""

import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import flatten_dict

from evit_base.errors import EvitError, printable_name
from evit_base.locations import bucket_path
from evit_base.outputs import replace_file, sync_folder
from evit_jax.models.checkpoint import (
    COMMITTED,
    UNFINISHED,
    first_words,
    opened_checkpoint,
    plain_path,
    saved_steps,
    without_tracebacks,
    write_checksums,
)
from evit_jax.models.model import Model
from evit_jax.models.saved import DESCRIPTION, WEIGHTS, DamagedModelError, load_model, save_model
from evit_jax.training.step import TrainState
from evit_jax.training.workdir import Workdir

logger = logging.getLogger(__name__)

_ALONE = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
# Of an array's largest number. Other hardware may have folded the preconditioner in, with other rounding.
_ROUNDING = 1e-2


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """Orbax would give JAX its step, on one host only, and spoil the count at which all agree to stop."""
        return False


class Checkpoints:
    """The newest `keep` states of a run. Leaving a `with` block waits for the last save.

    Every device holds the whole state, so one host saves it as plain arrays. That is what lets a run come
    back on any number of hosts and devices. Orbax commits each save whole or not at all, and only then drops
    the oldest. For a bucket it works in a local folder, so that one client does all of the bucket's traffic.
    """

    def __init__(self, folder: epath.Path, keep: int) -> None:
        self._folder, self._keep, self._bucket = folder, keep, bucket_path(folder)
        self._pending: Future[None] | None = None
        with ExitStack() as stack:
            local = Path(stack.enter_context(tempfile.TemporaryDirectory()) if self._bucket else folder)
            local.mkdir(parents=True, exist_ok=True)
            self._local = Path(stack.enter_context(plain_path(local)))
            self._sweep()
            options = ocp.CheckpointManagerOptions(
                max_to_keep=keep,
                create=False,
                lightweight_initialize=True,
                # Moved first, so that a kill leaves no half of a checkpoint under a step's name.
                todelete_subdir=f"old{UNFINISHED}",
                multiprocessing_options=_ALONE,
                async_options=ocp.AsyncOptions(
                    post_finalization_callback=self._seal, create_directories_asynchronously=False
                ),
            )
            self._handler = ocp.StandardCheckpointHandler(multiprocessing_options=_ALONE)
            self._manager = _Manager(self._local, options=options, item_handlers=self._handler)
            self._worker = stack.enter_context(ThreadPoolExecutor(1, "checkpoints"))
            # Orbax raises a save's error once in each thread that waits, so only the worker does.
            stack.callback(self._worker.submit, self._manager.close)
            stack.callback(self.wait)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def steps(self) -> list[int]:
        """The steps that are saved whole, oldest first."""
        return saved_steps(self._folder)

    @property
    def latest(self) -> int:
        """The newest of those, or 0."""
        return max(self.steps, default=0)

    def save(self, state: TrainState) -> None:
        """Begins to save `state`, once the save before it has ended well. Its arrays must not change."""
        self.wait()
        self._pending = self._worker.submit(self._save, state)

    def wait(self) -> None:
        """Waits for the save that is under way, and raises its error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def restore(self, like: TrainState, step: int | None = None) -> TrainState:
        """The state at `step`, or the newest. It must have the structure of `like`."""
        steps = self.steps
        step = step or max(steps, default=0)
        cure = "delete it to " + ("resume from the one before" if steps[1:] else "train from the start")
        with opened_checkpoint(self._folder / str(step), cure) as item:
            state = self._handler.restore(epath.Path(item), args=ocp.args.StandardRestore(like))
            state = jax.tree.map(lambda old, new: np.asarray(new, old.dtype).reshape(old.shape), like, state)
            # Neither is ever saved, and these are all that shows damage where there are no checksums.
            if not state.is_finite:
                raise ValueError("it holds NaN or infinity")
            if state.step != step:
                raise ValueError(f"it holds step {state.step}")
        return state

    def _save(self, state: TrainState) -> None:
        step = int(state.step)
        try:
            with without_tracebacks():
                self._manager.save(step, args=ocp.args.StandardSave(state), force=True)
                self._manager.wait_until_finished()
            sync_folder(self._local)
        except (ValueError, OSError) as error:
            name = (self._local if self._bucket else self._folder) / str(step)
            # TensorStore reports any failed write as a ValueError, with the system's number in its text.
            told = re.search(r"os_error_code='(\d+)'", str(error))
            if number := int(told[1]) if told else getattr(error, "errno", None):
                raise OSError(number, os.strerror(number), str(name)) from error
            words = first_words(error)
            raise EvitError(f"cannot save {name} ({words}): make room there and run again") from error
        finally:
            self._sweep()
        if self._bucket:
            self._upload(self._local / str(step))
            self._manager.delete(step)
            self._sweep()

    def _seal(self) -> None:
        """Runs between Orbax's last write and its commit. Orbax itself does not wait for the disk."""
        for unfinished in self._local.glob(f"[0-9]*{UNFINISHED}"):
            write_checksums(unfinished)
            for path in [*unfinished.rglob("*"), unfinished]:
                sync_folder(path)

    def _sweep(self) -> None:
        """Frees the room of failed saves and of dropped checkpoints."""
        for unfinished in self._local.glob(f"*{UNFINISHED}*"):
            shutil.rmtree(unfinished, ignore_errors=True)

    def _upload(self, local: Path) -> None:
        """A bucket cannot rename a folder. As in Orbax's own buckets, a marker says that a step is whole."""
        assert self._bucket
        earlier = self.steps
        self._delete_all_but(earlier)
        (local / COMMITTED).unlink(missing_ok=True)
        (self._bucket / local.name).upload(local)
        (local / COMMITTED).touch()
        (self._bucket / local.name / COMMITTED).upload(local / COMMITTED)
        self._delete_all_but([*earlier, int(local.name)][-self._keep :])

    def _delete_all_but(self, steps: list[int]) -> None:
        assert self._bucket
        for file in sorted(self._bucket.files(), key=lambda file: file.name != COMMITTED):
            if (step := file.parts[len(self._bucket.parts)]).isdecimal() and int(step) not in steps:
                file.unlink(missing_ok=True)


def mend_model(
    workdir: Workdir,
    checkpoints: Checkpoints,
    newest: TrainState,
    make_model: Callable[[TrainState], Model],
    metric: str,
) -> None:
    """Leaves a sound model alone. Otherwise the kept checkpoint with the best `metric` takes its place."""
    scores = {
        int(line["step"]): {name: line[name] for name in line if name.startswith("validation_")}
        for line in workdir.log()
        if metric in line
    }

    def rank(step: int) -> tuple[float, int]:
        return scores.get(step, {}).get(metric, -math.inf), step

    def state_at(step: int) -> TrainState | None:
        with suppress(EvitError):
            return newest if step == newest.step else checkpoints.restore(newest, step)
        return None

    try:
        own = dict(workdir.best)
    except EvitError:
        step = max([*scores, int(newest.step)], key=rank)
        workdir.note_best(step, scores.get(step, {}))
        logger.warning(
            "warning: best.json in %s was damaged, so it was made again from the log",
            printable_name(str(workdir.path)),
        )
        own = dict(workdir.best)
    best = own.pop("step", None) or max([*scores, int(newest.step)], key=rank)
    scores |= {best: own} if own else {}

    try:
        found = load_model(workdir.model)
        if found.origin and found.origin.vouched:
            return
        same_step = state_at(best) if best in checkpoints.steps else None
        state = same_step or newest
        if _agrees(found, make_model(state), state, whole=same_step is not None):
            # Only a model that was compared in full has earned its checksums.
            if same_step is not None:
                save_model(found, workdir.model)
            return
        fault = f"did not match the checkpoints, and is now in {_set_aside(workdir)}"
    except DamagedModelError:
        fault = "was damaged"
    except EvitError:
        fault = f"did not open, and is now in {_set_aside(workdir)}" if workdir.has_model else "was missing"

    state = next(filter(None, map(state_at, sorted(checkpoints.steps, key=rank, reverse=True))))
    step = int(state.step)
    workdir.keep(make_model(state), step, scores.get(step, {}))
    logger.warning(
        "warning: the model in %s %s: it was made again from the checkpoint of step %d%s",
        *(
            printable_name(str(workdir.model)),
            fault,
            step,
            f", since that of step {best} is gone" * (step != best),
        ),
    )


def _agrees(found: Model, made: Model, state: TrainState, whole: bool) -> bool:
    """For a model without checksums. Unless `whole`, `state` is another step's, with the same statistics."""
    copied = set(map(id, jax.tree.leaves(state)))
    theirs, ours = (flatten_dict({**model.variables, "head": model.head}) for model in (found, made))
    for name in ours.keys() & theirs.keys():
        # The vote is fitted anew, and is no part of a checkpoint.
        if (whole and "vote" not in name) or name[0] == "statistics":
            bound = 0 if id(ours[name]) in copied else _ROUNDING * np.abs(ours[name]).max(initial=0)
            if ours[name].shape != theirs[name].shape or not np.allclose(ours[name], theirs[name], 0, bound):
                return False
    return (found.config, found.tags) == (made.config, made.tags)


def _set_aside(workdir: Workdir) -> str:
    """Nothing proves that such a model is the one at fault, so it is kept."""
    folder = workdir.path / "model-replaced"
    for name in (WEIGHTS, DESCRIPTION):
        if (workdir.model / name).exists():
            replace_file(folder / name, (workdir.model / name).read_bytes())
    return folder.name
