"""The patterns of `--exclude`."""

import logging
import os
import unicodedata
from collections.abc import Container, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, Self

from evit_jax.errors import EvitError

logger = logging.getLogger(__name__)


class Exclusion(NamedTuple):
    """One pattern.

    Attributes:
        parts: What the first parts of a path must match.
    """

    glob: str
    parts: tuple[str, ...]

    @classmethod
    def parse(cls, glob: str, source: Path) -> Self:
        """It matches at any depth, unless it starts with `/`, `./` or the source's own absolute path."""
        text = glob
        for root in (os.path.abspath(source), os.path.realpath(source)):
            if text.startswith(f"{root}/"):
                text = text.removeprefix(root)
                break
        parts = [part for part in _parts(text) if part not in ("", ".")]
        if not parts or ".." in parts:
            raise EvitError(
                f"--exclude {glob!r} names nothing inside the source: give a name, such as '*.tmp'"
            )
        start = [] if text.startswith(("/", "./")) else ["**"]
        return cls(glob, (*start, *parts, *(["*"] if text.endswith("/") else [])))

    @property
    def kind(self) -> str:
        """What its files are counted as."""
        return f"excluded by {self.glob}"

    def covers(self, path: str) -> bool:
        """Whether it matches a relative path, or a folder above that. A folder's path ends in a slash."""
        names = _parts(path)
        if not names[-1] and self.parts[-1] != "*":
            names.pop()
        return _begins_with(names, self.parts)


def warn_of_idle(exclusions: Iterable[Exclusion], skipped: Container[str]) -> None:
    """A pattern that is mistyped lets through what it was meant to keep out."""
    for exclusion in exclusions:
        if exclusion.kind not in skipped:
            logger.warning("warning: --exclude %r left nothing more out", exclusion.glob)


def _parts(path: str) -> list[str]:
    return unicodedata.normalize("NFC", path).split("/")


def _begins_with(names: Sequence[str], patterns: Sequence[str]) -> bool:
    """`**` stands for any number of names. A name such as `[2020]` also matches itself."""
    reached = {0}
    for pattern in patterns:
        if pattern == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            ahead = (at for at in reached if at < len(names))
            reached = {at + 1 for at in ahead if names[at] == pattern or fnmatchcase(names[at], pattern)}
        if not reached:
            return False
    return True
