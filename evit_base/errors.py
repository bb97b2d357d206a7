"""Errors that a user can put right, and untrusted text made safe to show in a message."""

import errno
import importlib.util
import os
import re

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG

# Controls, line breaks, marks that reverse text, and surrogates, which stand for bytes that are not UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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


def require_extra(extra: str, *modules: str) -> None:
    """Raises, saying how to install `extra`, unless all of `modules` can be imported."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise EvitError(f"this needs {module}: install it with pip install 'evit-jax[{extra}]'")


def printable(text: str) -> str:
    """`text`, with whatever could break a line or steer a terminal spelled out."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_name(name: str) -> str:
    """The same for a file's name, in quotes if it needed that, to show where it ends."""
    return name if (shown := printable(name)) == name else f"'{shown}'"
