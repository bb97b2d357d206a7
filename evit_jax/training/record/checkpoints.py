"""Training state on a disk or in a bucket, through Orbax."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from evit_base.atomic import replace, sync_folder
from evit_base.locations import bucket_path, names_in
from evit_jax.errors import EvitError
from evit_jax.models.checkpoint import saved_steps
from evit_jax.models.checkpoint_files import (
    COMMITTED,
    UNFINISHED,
    first_words,
    opened_checkpoint,
    plain_path,
    without_tracebacks,
    write_checksums,
)
from evit_jax.objectives.step import TrainState

_ALONE = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})


class Checkpoints:
    """The newest `keep` states of a run.

    Every device holds the whole state, so one host saves it as plain arrays. That is what lets a run
    come back on any number of hosts and devices. A save appears whole or not at all.
    """

    def __init__(self, folder: epath.Path, keep: int) -> None:
        self._folder, self._keep, self._bucket = folder, keep, bucket_path(folder)
        if not self._bucket:
            Path(folder).mkdir(parents=True, exist_ok=True)
            self._sweep()

    @property
    def steps(self) -> list[int]:
        """The saved steps, oldest first."""
        return saved_steps(self._folder)

    @property
    def latest(self) -> int:
        """The newest saved step, or 0."""
        return max(self.steps, default=0)

    def save(self, state: TrainState) -> None:
        """Saves a state of NumPy arrays, then deletes the oldest."""
        if self._bucket:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as staging:
                self._upload(_write(Path(staging), state, Path(staging)))
            return
        folder, step = Path(self._folder), int(state.step)
        try:
            written = _write(folder / f"{step}{UNFINISHED}", state, folder / str(step))
            for path in written.rglob("*"):
                sync_folder(path)
            replace(written, folder / str(step))
            sync_folder(folder)
            # Renamed first, so that a kill leaves no half of a checkpoint under a step's name.
            for old in self.steps[: -self._keep]:
                (folder / str(old)).rename(folder / f"{old}{UNFINISHED}-old")
        finally:
            self._sweep()

    def _sweep(self) -> None:
        for name in names_in(self._folder):
            if re.match(rf"\d+{re.escape(UNFINISHED)}", name):
                shutil.rmtree(Path(self._folder, name), ignore_errors=True)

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

    def restore(self, like: TrainState, step: int | None = None) -> TrainState:
        """The state at `step`, or the newest. It must have the structure of `like`."""
        steps = self.steps
        step = step or max(steps, default=0)
        cure = "delete it to " + ("resume from the one before" if steps[1:] else "train from the start")
        with opened_checkpoint(self._folder / str(step), cure) as item:
            handler = ocp.StandardCheckpointHandler(multiprocessing_options=_ALONE)
            state = handler.restore(epath.Path(item), args=ocp.args.StandardRestore(like))
            state = jax.tree.map(lambda old, new: np.asarray(new, old.dtype).reshape(old.shape), like, state)
            # Neither is ever saved, and these are all that shows damage where there are no checksums.
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
                raise ValueError("it holds NaN or infinity")
            if state.step != step:
                raise ValueError(f"it holds step {state.step}")
        return state


def _write(staging: Path, state: TrainState, name: Path) -> Path:
    """Returns the checkpoint, which is inside `staging`. A failure speaks of it as `name`."""
    options = ocp.CheckpointManagerOptions(
        create=False, enable_async_checkpointing=False, multiprocessing_options=_ALONE
    )
    handlers = ocp.StandardCheckpointHandler(multiprocessing_options=_ALONE)
    try:
        staging.mkdir(exist_ok=True)
        with plain_path(staging) as plain, without_tracebacks():
            manager = ocp.CheckpointManager(plain, options=options, item_handlers=handlers)
            manager.save(int(state.step), args=ocp.args.StandardSave(state), force=True)
        write_checksums(written := staging / str(int(state.step)))
    except (ValueError, OSError) as error:
        # TensorStore reports any failed write as a ValueError, with the system's number in its text.
        told = re.search(r"os_error_code='(\d+)'", str(error))
        if number := int(told[1]) if told else getattr(error, "errno", None):
            raise OSError(number, os.strerror(number), str(name)) from error
        raise EvitError(
            f"cannot save {name} ({first_words(error)}): make room there and run again"
        ) from error
    return written
