"""What `--overwrite` gives up: it goes to the trash, and the owner is told."""

import logging
from typing import NamedTuple

from evit_base.text import printable_name
from evit_base.trash import Trash
from evit_jax.cipher.report import counted

logger = logging.getLogger(__name__)

_AFTER_A_PULL = (
    "after a pull, first run evit decrypt --overwrite into the source, with your own edits set aside"
)


class Loss(NamedTuple):
    """A cipher file that gives way, and may hold what its successor does not.

    Attributes:
        what: Says so of the file, as in "is damaged".
        is_newer: Its photo was modified later than the one that takes its place.
    """

    what: str
    is_newer: bool = False


def cures_of_a_clash(*, stored_is_newer: bool) -> str:
    """For a photo that differs from the one stored under its path. Only the owner can tell why it does."""
    older = f"this one is the older, so replacing that may undo an edit: {_AFTER_A_PULL}; "
    return (
        f"{older if stored_is_newer else ''}if this is another photo, as from a second card, encrypt the "
        "folder above the cards; if it is an edit, evit encrypt --overwrite stores it and trashes the other"
    )


def announce(trash: Trash, count: int) -> None:
    """The closing line of a run that gave up `count` files."""
    logger.info(
        "%s went to the trash: evit decrypt %s OUT gets photos back, "
        "and evit trash %s --empty --yes deletes them for good",
        counted(count, "replaced file"),
        *(printable_name(str(folder)) for folder in (trash.batch, trash.folder)),
    )


def name_loss(name: str, loss: Loss) -> None:
    """The line for the photo whose cipher file was replaced."""
    line = f"{printable_name(name)}: replaced a cipher file that {loss.what}, which is now in the trash"
    if loss.is_newer:
        cure = f"if that undid an edit, decrypt it from the trash; {_AFTER_A_PULL}"
        logger.warning("warning: %s; the source's file is the older: %s", line, cure)
    else:
        logger.info("%s", line)
