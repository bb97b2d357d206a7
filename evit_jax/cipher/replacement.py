"""Decides whether what is at a photo's id may give way. An original never does unasked."""

import os
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path

from evit_base.text import printable_name
from evit_jax.cipher.codec import Record
from evit_jax.cipher.keys import WrongKeyError, canonical
from evit_jax.cipher.losses import Loss, cures_of_a_clash
from evit_jax.cipher.options import Options
from evit_jax.cipher.stored import decrypt_file, read_record
from evit_jax.cipher.unrendered import Unrendered
from evit_jax.errors import EvitError
from evit_jax.jpeg.header import DamagedError, read_file_header


class State(Enum):
    """What is at a photo's id. All but the first two are to be replaced."""

    ABSENT = auto()
    CURRENT = auto()
    STALE = auto()
    #: Sealed for want of a rendition, which can now be made.
    RENDERABLE = auto()


_DAMAGED = "is damaged"
_DROPPED = "holds the original, as the new one does not"


def state_of(
    marks: Unrendered, image_id: str, record: Record, options: Options, picture: Callable[[], object]
) -> tuple[State, Loss | None]:
    """Whether a photo's cipher file must be written, and what that gives up. Raises if that was not asked.

    Args:
        marks: Of the cipher folder, under the owner's key.
        picture: Gives nothing if the photo would get no rendition.
    """
    target, is_newer = f"{marks.folder}/{image_id}", False
    if not os.path.lexists(target):
        return State.ABSENT, None
    cure, is_lost = "choose another output folder, or pass --overwrite to replace it", True
    try:
        header, stored = read_record(target, marks.key)
    except WrongKeyError:
        obstacle = "was encrypted under another key"
    except DamagedError:
        # A power cut can leave an empty file, which holds nothing to lose.
        if os.path.getsize(target) == 0:
            return State.STALE, None
        obstacle = _DAMAGED
    except (EvitError, IsADirectoryError, FileNotFoundError):
        raise EvitError(
            f"{printable_name(target)} is in the way, and is no cipher file of this version: "
            "move it, or choose another output folder"
        ) from None
    else:
        drops = options.search_only and options.overwrite and not header.search_only
        dropped = Loss(_DROPPED) if drops else None
        if canonical(stored.path) != canonical(record.path):
            obstacle = f"holds another photo, {printable_name(stored.path)}"
        elif stored.digest != record.digest:
            obstacle, is_newer = "holds another photo of that name", stored.mtime_ns > record.mtime_ns
            cure = cures_of_a_clash(stored_is_newer=is_newer)
        elif header.is_view:
            return State.STALE, None
        elif header.is_sealed and not picture():
            return _kept(target, marks, options)
        elif header.is_sealed and marks.has(image_id):
            return State.RENDERABLE, dropped
        elif dropped:
            return State.STALE, dropped
        elif not options.wrote(header):
            quality = "" if header.is_sealed else f" and quality {header.quality}"
            obstacle, is_lost = f"has scheme {header.scheme}{quality}", False
        elif header.search_only == options.search_only:
            return _kept(target, marks, options)
        else:
            return State.STALE if header.search_only else State.CURRENT, None
    if not options.overwrite:
        raise EvitError(f"its cipher file {printable_name(target)} {obstacle}: {cure}")
    return State.STALE, Loss(obstacle, is_newer) if is_lost else None


def _kept(target: str, marks: Unrendered, options: Options) -> tuple[State, Loss | None]:
    """A file that seems to hold the photo stays, unless `overwrite` finds it damaged."""
    try:
        if options.overwrite:
            decrypt_file(target, marks.key)
    except DamagedError:
        return State.STALE, Loss(_DAMAGED)
    return State.CURRENT, None


def is_view(path: str | Path) -> bool:
    """Whether a file among the views is one, or what is left of one. Any other may be an only copy."""
    try:
        with open(path, "rb", buffering=0) as file:
            return read_file_header(file).is_view
    except EvitError as error:
        return isinstance(error, DamagedError)
