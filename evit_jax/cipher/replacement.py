"""Decides whether what is at a photo's id may give way. An original never does unasked."""

import os
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path

from evit_base.text import printable_name
from evit_jax.cipher.codec import Record
from evit_jax.cipher.keys import WrongKeyError, canonical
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
    OTHER_PHOTO = auto()
    #: Sealed for want of a rendition, which can now be made.
    RENDERABLE = auto()


def state_of(
    marks: Unrendered, image_id: str, record: Record, options: Options, picture: Callable[[], object]
) -> State:
    """Whether a photo's cipher file must be written. Raises if that would destroy something.

    Args:
        marks: Of the cipher folder, under the owner's key.
        picture: Gives nothing if the photo would get no rendition.
    """
    target, state = f"{marks.folder}/{image_id}", State.STALE
    if not os.path.lexists(target):
        return State.ABSENT
    try:
        header, stored = read_record(target, marks.key)
    except WrongKeyError:
        obstacle = "was encrypted under another key"
    except DamagedError:
        # A power cut can leave an empty file, which holds nothing to lose.
        if os.path.getsize(target) == 0:
            return State.STALE
        obstacle = "is damaged"
    except (EvitError, IsADirectoryError, FileNotFoundError):
        raise EvitError(
            f"{printable_name(target)} is in the way, and is no cipher file of this version: "
            "move it, or choose another output folder"
        ) from None
    else:
        if stored.digest != record.digest or canonical(stored.path) != canonical(record.path):
            obstacle, state = "holds another photo of that name", State.OTHER_PHOTO
        elif header.is_view:
            return State.STALE
        elif header.is_sealed and not picture():
            return _kept(target, marks, options)
        elif header.is_sealed and marks.has(image_id):
            return State.RENDERABLE
        elif not options.wrote(header):
            quality = "" if header.is_sealed else f" and quality {header.quality}"
            obstacle = f"has scheme {header.scheme}{quality}"
        elif header.search_only == options.search_only:
            return _kept(target, marks, options)
        else:
            return State.STALE if header.search_only or options.overwrite else State.CURRENT
    if not options.overwrite:
        raise EvitError(
            f"its cipher file {printable_name(target)} {obstacle}: "
            "choose another output folder, or pass --overwrite to replace it"
        )
    return state


def _kept(target: str, marks: Unrendered, options: Options) -> State:
    """A file that seems to hold the photo stays, unless `overwrite` finds it damaged."""
    try:
        if options.overwrite:
            decrypt_file(target, marks.key)
    except DamagedError:
        return State.STALE
    return State.CURRENT


def is_view(path: str | Path) -> bool:
    """Whether a file among the views is one, or what is left of one. Any other may be an only copy."""
    try:
        with open(path, "rb", buffering=0) as file:
            return read_file_header(file).is_view
    except EvitError as error:
        return isinstance(error, DamagedError)
