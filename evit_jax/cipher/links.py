"""Looks behind a source's links to folders, which are not followed, for what would be left with no backup."""

import logging
import os
from pathlib import Path

from evit_base.text import printable_name
from evit_jax.cipher.report import FAILED, SKIPPED, Outcome
from evit_jax.cipher.sources import FOLDER_LINKS, Source, is_meant_as_photo
from evit_jax.jpeg.folder import LOST_AND_FOUND
from evit_jax.jpeg.header import HEADER_BYTES, is_cipher
from evit_jax.jpeg.rendition import is_picture

logger = logging.getLogger(__name__)


def _would_take(source: Source, entry: os.DirEntry[str]) -> bool:
    wanted = source.all_files or is_meant_as_photo(entry.name)
    # The system's own files, which may never answer, claim to be empty.
    if not entry.stat().st_size:
        return wanted
    with open(entry.path, "rb") as file:
        if is_cipher(file.read(HEADER_BYTES)):
            return False
        file.seek(0)
        return wanted or is_picture(file)


def _first_behind(source: Source, link: str) -> str | None:
    """The first path under a link that would be encrypted. Raises OSError where it cannot tell."""
    accounted_for = [folder for folder in (source.root, source.exclude) if folder]

    def is_outside(real: str) -> bool:
        return not any(map(Path(real).is_relative_to, accounted_for))

    pending, visited = [(f"{link}/", f"{source.root}/{link}")], set()
    while pending:
        prefix, path = pending.pop()
        if (real := os.path.realpath(path)) in visited or not is_outside(real) or source.passes_over(prefix):
            continue
        visited.add(real)
        if os.path.basename(real) == LOST_AND_FOUND and not os.access(real, os.R_OK):
            continue
        with os.scandir(real) as entries:
            for entry in entries:
                name = prefix + entry.name
                if os.path.isdir(entry.path):
                    pending.append((f"{name}/", entry.path))
                elif (
                    os.path.isfile(entry.path)
                    and not source.passes_over(name)
                    and is_outside(os.path.realpath(entry.path))
                    and _would_take(source, entry)
                ):
                    return name
    return None


def check_link(source: Source, outcome: Outcome) -> Outcome:
    """`outcome`, unless that skips a link with something to back up behind it: then a failure."""
    if outcome.state != SKIPPED or outcome.note != FOLDER_LINKS:
        return outcome
    try:
        if (first := _first_behind(source, outcome.name)) is None:
            return outcome
        found = f"such as {printable_name(first)}"
    except OSError as error:
        found = f"which cannot all be read ({error.strerror})"
    target = printable_name(os.path.realpath(f"{source.root}/{outcome.name}"))
    cause = (
        f"a link to a folder is not followed, so the files behind it, {found}, are not backed up "
        f"with this source: encrypt {target} too, and --exclude the link"
    )
    return Outcome(outcome.name, FAILED, cause)


def warn_of_link(source: Source, outcome: Outcome) -> None:
    """Warns where `check_link` would fail."""
    if (checked := check_link(source, outcome)) is not outcome:
        logger.warning("warning: %s: %s", printable_name(checked.name), checked.note)
