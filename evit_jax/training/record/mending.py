"""Makes a workdir's model again from its checkpoints, if it is missing or damaged."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from evit_base.atomic import replace_file
from evit_base.text import printable_name
from evit_jax.errors import EvitError
from evit_jax.models.encoder import Variables
from evit_jax.models.model import Model
from evit_jax.models.saved import DESCRIPTION, WEIGHTS, DamagedModelError, load_model, save_model
from evit_jax.objectives.step import TrainState
from evit_jax.training.config import Config
from evit_jax.training.record.checkpoints import Checkpoints
from evit_jax.training.record.logbook import validation_scores
from evit_jax.training.record.workdir import Workdir
from evit_jax.training.state import state_model
from input_pipeline.records import Tags

logger = logging.getLogger(__name__)

# Of an array's largest number. Other hardware may have folded the preconditioner in, with other rounding.
_ROUNDING = 1e-2


def mend_model(
    workdir: Workdir,
    checkpoints: Checkpoints,
    newest: TrainState,
    config: Config,
    tags: Tags,
    vote: Callable[[], Variables | None],
) -> None:
    """Leaves a sound model alone. Otherwise the kept checkpoint that scored best takes its place."""
    scores, metric = validation_scores(workdir), f"validation_{config.validation.metric}"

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
        if _agrees(found, state_model(config, state, tags), state, whole=same_step is not None):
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
    workdir.keep(state_model(config, state, tags, vote()), step, scores.get(step, {}))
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
        if whole or name[0] == "statistics":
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
