"""A profiler trace of a few steps, in the workdir."""

import logging
from contextlib import ExitStack

import jax
from etils import epath

from evit_base.locations import staged_folder
from evit_base.text import printable_name
from evit_jax.models.checkpoint import first_words, plain_path

logger = logging.getLogger(__name__)

WARM_STEPS = 3
TRACED_STEPS = 5


class Profiler:
    """Traces a few of `steps` into `folder`, after the first have compiled and settled."""

    def __init__(self, folder: epath.Path, steps: range) -> None:
        self._folder, self._running, self._staging = folder, False, ExitStack()
        self._traced = steps[: WARM_STEPS + TRACED_STEPS][-TRACED_STEPS:]

    def before(self, step: int, state: object) -> None:
        """Call before each step, with the state that it starts from."""
        if step == self._traced.start:
            jax.block_until_ready(state)
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0
            local = self._staging.enter_context(staged_folder(self._folder))
            local.mkdir(parents=True, exist_ok=True)
            jax.profiler.start_trace(self._staging.enter_context(plain_path(local)), profiler_options=options)
            self._running = True
        elif step == self._traced.stop:
            jax.block_until_ready(state)
            self.close()

    def close(self) -> None:
        """Writes the trace, if one is being taken."""
        if self._running:
            self._running = False
            try:
                with self._staging:
                    jax.profiler.stop_trace()
            except RuntimeError as error:
                # The run matters more than its trace.
                logger.warning(
                    "warning: cannot write a trace in %s: %s",
                    printable_name(str(self._folder)),
                    first_words(error),
                )
                return
            logger.info("wrote a trace under %s", printable_name(str(self._folder / "plugins" / "profile")))
