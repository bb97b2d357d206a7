"""Errors that a user can put right."""

import errno
import os

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class EvitError(ValueError):
    """A mistake in the input. The message is one line that names the cause and the cure."""


class DataError(EvitError):
    """Labels or features are wrong."""


class Unreachable(EvitError, ConnectionError):
    """Another host cannot be reached, or cannot reach something itself."""


def explained(error: Exception) -> str:
    """The message for a user."""
    if not isinstance(error, OSError) or not error.filename:
        return str(error)
    # One that says more than the system's own words has its cure already.
    is_full = error.errno in NO_ROOM and error.strerror == os.strerror(error.errno or 0)
    return f"{error.filename}: {error.strerror}{': make room, and run again' if is_full else ''}"


def may_pass(error: Exception) -> bool:
    """Whether the same command may succeed later, as after an outage, with nothing put right."""
    lasting = EvitError, FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError
    return isinstance(error, ConnectionError) or not isinstance(error, lasting)
