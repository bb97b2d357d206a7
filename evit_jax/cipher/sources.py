"""Finds the files of a folder as people keep one, and accounts for whatever is left out."""

import logging
import os
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, Self

from evit_base.errors import EvitError, printable_name
from evit_base.outputs import PARTIAL_PREFIX
from evit_jax.cipher.report import DONE, FAILED, SKIPPED, Outcome, attempt
from evit_jax.jpeg.folder import CHECKSUMS, LABELS, LOST_AND_FOUND, ORIGINS
from evit_jax.jpeg.formats import CACHES, in_cache, is_named_as_picture
from evit_jax.jpeg.header import HEADER_BYTES, MAX_ORIGINAL_BYTES, is_cipher
from evit_jax.jpeg.rendition import is_picture

logger = logging.getLogger(__name__)

FOLDER_LINKS = "links to folders"

_OTHER_BACKUP = "a cipher folder, which is not encrypted again: copy it as it is, and --exclude it"
# What a cipher folder holds that its name alone accounts for.
_OURS = re.compile(rf"(.*/)?[0-9a-f]{{32}}\.jpg|{re.escape(LABELS)}|\.evit-.*", re.DOTALL)


class Exclusion(NamedTuple):
    """One `--exclude` pattern. `parts` are what the first parts of a path must match."""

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


def warn_of_unused(exclusions: Iterable[Exclusion], kinds: Container[str]) -> None:
    """Warns of each pattern that is not among the `kinds` of files skipped, since it may be mistyped."""
    for exclusion in exclusions:
        if exclusion.kind not in kinds:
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


class Photo(NamedTuple):
    """A file in hand, with its relative path.

    Attributes:
        is_picture: Whether it is named as one or begins as one, be it readable or not.
        stamp: 64 bits that a copy of the file would not share.
    """

    name: str
    data: bytes
    mtime_ns: int
    is_picture: bool = True
    stamp: int = 0


def has_photo_name(path: str) -> bool:
    """Whether a file at this path is backed up as a picture, whatever it holds."""
    return is_named_as_picture(path) and not os.path.basename(path).startswith("._")


def is_desktop_file(path: str) -> bool:
    """Whether macOS or Windows keeps this file for itself."""
    return os.path.basename(path).startswith(("._", ".DS_Store", "Thumbs.db", "desktop.ini"))


def skipped(path: str) -> Outcome:
    """The outcome of a file that is no picture, which is counted under its extension."""
    name = os.path.basename(path)
    kind = name if name == ".DS_Store" else os.path.splitext(name)[1].lower() or "with no extension"
    return Outcome(path, SKIPPED, "._*" if name.startswith("._") else kind)


def is_cipher_folder(path: str) -> bool:
    """Whether `evit encrypt` has left its records in a folder."""
    return any(os.path.isdir(f"{path}/{record}") for record in (CHECKSUMS, ORIGINS))


def _other_kind(entry: os.DirEntry[str]) -> str | None:
    """What an entry is counted as, unless it is a file to read."""
    if entry.name.startswith(PARTIAL_PREFIX):
        return "partial files"
    if not entry.is_symlink():
        return None if entry.is_file() else "special files"
    if os.path.isfile(entry.path):
        return None
    return FOLDER_LINKS if os.path.isdir(entry.path) else "broken links"


@dataclass(frozen=True)
class Source:
    """A tree of photos, or the file `only` in `root`.

    Attributes:
        exclude: The cipher folder, if it lies inside.
        exclusions: What else to leave out, besides thumbnail caches.
        all_files: Whether `read` also reads what is no picture.
    """

    root: str
    only: str | None = None
    exclude: str | None = None
    exclusions: tuple[Exclusion, ...] = ()
    all_files: bool = False

    @classmethod
    def open(
        cls,
        path: str | Path,
        cipher_folder: str | Path | None = None,
        *,
        globs: str | Iterable[str] = (),
        all_files: bool = False,
    ) -> Self:
        path, globs = Path(path), [globs] if isinstance(globs, str) else globs
        exclusions = tuple(Exclusion.parse(glob, path) for glob in globs)
        if path.is_file():
            return cls(str(path.parent), path.name, None, exclusions, all_files)
        if not path.is_dir():
            raise EvitError(f"{path}: no such photo or folder; check the path")
        inside = os.path.realpath(cipher_folder) if cipher_folder else None
        return cls(str(path.resolve()), None, inside, exclusions, all_files)

    def skip_reason(self, path: str) -> str | None:
        """Why a path is left out unread, if it is. A folder's path ends in a slash."""
        if in_cache(path):
            return CACHES
        return next((each.kind for each in self.exclusions if each.covers(path)), None)

    def walk(self, *, counting: bool = True) -> Iterator[str | Outcome]:
        """Each file's relative path, or the outcome for what is not to be read, in the file system's order.

        Links to files are followed. Links to folders are not: they may loop, or lead anywhere.

        Args:
            counting: Also go through the folders that are left out, for the outcomes of their files.
        """
        if self.only is not None:
            yield self.only
            return
        pending = [""]
        while pending:
            prefix = pending.pop()
            if (left_out := prefix and self.skip_reason(prefix)) and not counting:
                continue
            try:
                with os.scandir(os.path.join(self.root, prefix)) as entries:
                    for entry in entries:
                        name = prefix + entry.name
                        if entry.is_dir(follow_symlinks=False):
                            if entry.path == self.exclude:
                                continue
                            if self._is_other_backup(name):
                                yield Outcome(f"{name}/", FAILED, _OTHER_BACKUP)
                            else:
                                pending.append(name + "/")
                        elif kind := left_out or self.skip_reason(name) or _other_kind(entry):
                            as_folder = kind == FOLDER_LINKS and self.skip_reason(f"{name}/")
                            yield Outcome(name, SKIPPED, as_folder or kind)
                        else:
                            yield name
            except OSError as error:
                if left_out:
                    yield Outcome(prefix, SKIPPED, left_out)
                elif prefix == f"{LOST_AND_FOUND}/":
                    yield Outcome(LOST_AND_FOUND, SKIPPED, f"{LOST_AND_FOUND}, which cannot be read")
                else:
                    cure = "make it readable, or leave it out with --exclude"
                    yield Outcome(
                        prefix or "./", FAILED, f"this folder cannot be read: {error.strerror}; {cure}"
                    )

    def _is_other_backup(self, name: str) -> bool:
        """Two cipher folders in one source would back each other up without end."""
        return self.all_files and is_cipher_folder(f"{self.root}/{name}") and not self.skip_reason(f"{name}/")

    def files(self) -> Iterator[str]:
        """The relative paths alone."""
        return (found for found in self.walk(counting=False) if isinstance(found, str))

    def plain_files_in_output(self) -> Iterator[Outcome]:
        """The owner's own files in the excluded folder, which would otherwise pass for backed up."""
        if not self.exclude or not os.path.isdir(self.exclude):
            return
        if not (folder := Path(self.exclude)).parent.is_relative_to(self.root):
            return
        prefix = folder.relative_to(self.root).as_posix()
        for name in Source(self.exclude).files():
            if not _OURS.fullmatch(name) and not self.skip_reason(f"{prefix}/{name}"):
                outcome = attempt(self._check_in_output, f"{prefix}/{name}")
                if outcome.state != DONE:
                    yield outcome

    def _check_in_output(self, name: str) -> Outcome:
        with open(f"{self.root}/{name}", "rb") as file:
            start = file.read(HEADER_BYTES)
            if not start or is_cipher(start):
                return Outcome(name, DONE, "")
            file.seek(0)
            if is_desktop_file(name):
                return skipped(name)
            if is_named_as_picture(name) or is_picture(file):
                raise EvitError("a plain picture inside the cipher folder, and not encrypted: move it out")
        if self.all_files:
            raise EvitError("a plain file inside the cipher folder, and not encrypted: move it out")
        return skipped(name)

    def read(self, name: str) -> Photo | Outcome:
        """A picture, a file that was given alone or, with `all_files`, any; else the outcome of a skip."""
        named = has_photo_name(name)
        with open(f"{self.root}/{name}", "rb", buffering=0 if named else -1) as file:
            picture = named or is_picture(file)
            if not (picture or self.all_files or self.only is not None):
                return skipped(name)
            status = os.fstat(file.fileno())
            if status.st_size > MAX_ORIGINAL_BYTES:
                raise EvitError(
                    f"{status.st_size:,} bytes is over the limit of 512 MiB a file: "
                    "back it up another way, and leave it out with --exclude"
                )
            data = file.read(status.st_size + 1)
        if len(data) != status.st_size:
            raise EvitError("it changed while it was read: run again once it is written")
        if is_cipher(data):
            if self.only is not None:
                raise EvitError("already a cipher file: give the photo")
            if not self.all_files:
                return Outcome(name, SKIPPED, "cipher files")
            picture = False
        stamp = (status.st_ino << 20 ^ status.st_ctime_ns) % 2**64
        return Photo(name, data, status.st_mtime_ns, picture, stamp)


def _would_encrypt(source: Source, entry: os.DirEntry[str]) -> bool:
    wanted = source.all_files or has_photo_name(entry.name)
    # The system's own files, which may never answer, claim to be empty.
    if not entry.stat().st_size:
        return wanted
    with open(entry.path, "rb") as file:
        if is_cipher(file.read(HEADER_BYTES)):
            return source.all_files
        file.seek(0)
        return wanted or is_picture(file)


def _first_file_behind(source: Source, link: str) -> str | None:
    """The first path under a link that would be encrypted. Raises OSError where it cannot tell."""
    accounted_for = [folder for folder in (source.root, source.exclude) if folder]

    def is_outside(real: str) -> bool:
        return not any(map(Path(real).is_relative_to, accounted_for))

    pending, visited = [(f"{link}/", f"{source.root}/{link}")], set()
    while pending:
        prefix, path = pending.pop()
        if (real := os.path.realpath(path)) in visited or not is_outside(real) or source.skip_reason(prefix):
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
                    and not source.skip_reason(name)
                    and is_outside(os.path.realpath(entry.path))
                    and _would_encrypt(source, entry)
                ):
                    return name
    return None


def check_link(source: Source, outcome: Outcome) -> Outcome:
    """`outcome`, unless that skips a link with something to back up behind it: then a failure."""
    if outcome.state != SKIPPED or outcome.note != FOLDER_LINKS:
        return outcome
    try:
        if (first := _first_file_behind(source, outcome.name)) is None:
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
