"""Names and counts the files that an update or a push has to leave out."""

import logging

from evit_base.text import printable
from evit_jax.errors import EvitError
from evit_jax.features.source import Failures
from evit_jax.search.protocol import ConflictError

logger = logging.getLogger(__name__)


class BadFiles(Failures):
    """Logs each failure, but only once some file has been good."""

    def __init__(self) -> None:
        super().__init__(self._log)
        self.count = 0

    def __call__(self, image: str, error: Exception) -> None:
        if isinstance(error, ConflictError):
            # The file itself is good, and each conflict must be named.
            self.release()
        cause = error.strerror if isinstance(error, OSError) else None
        super().__call__(image, EvitError(cause or str(error)))

    def _log(self, image: str, error: EvitError) -> None:
        logger.error("%s: %s", printable(image), error)
        self.count += 1

    def finish(self, any_good: bool) -> None:
        """Logs what was held back. If no file was good, raises one error for them all instead."""
        if any_good:
            self.release()
        list(self.watch([]))
