"""What is where in a folder of cipher files."""

import logging
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from evit_base.text import printable_name
from evit_jax.errors import EvitError
from evit_jax.jpeg.header import HEADER_BYTES, SEALED_CAUSE, SealedError, is_cipher, read_file_header
from evit_jax.jpeg.served import IMAGES, refuse_address, served_files, server_folder
from input_pipeline.shards import missing_shards

logger = logging.getLogger(__name__)

Unreadable = list[tuple[str, OSError]]

LABELS = "labels.csv"
VIEWS = "evit-views"
SHARDS = ".evit-shards"
LOST_AND_FOUND = "lost+found"
# Our bookkeeping and partial files, and the resource forks that macOS leaves on other file systems.
PASSED_OVER = (".evit-", "._")

_VIEW_ID = re.compile(rf"{VIEWS}/[0-9]+/(.+)", re.DOTALL)
_MARKER = re.compile(r"([0-9]{1,5})-of-([1-9][0-9]{0,4})")


def view_id(photo_id: str, number: int) -> str:
    """The id of a photo's view. Views are numbered from 0."""
    return f"{VIEWS}/{number}/{photo_id}"


def photo_of(image_id: str) -> str | None:
    """The id of the photo that a view was made from; None for a photo."""
    match = _VIEW_ID.fullmatch(image_id)
    return match[1] if match else None


def _is_candidate(entry: os.DirEntry[str]) -> bool:
    if not entry.is_file():
        return False
    if entry.name.lower().endswith((".jpg", ".jpeg")):
        return True
    with open(entry.path, "rb") as file:
        return is_cipher(file.read(HEADER_BYTES))


def iter_cipher_ids(folder: str | Path, unreadable: Unreadable | None = None) -> Generator[str, None, None]:
    """`cipher_ids` in the file system's order, without holding them all.

    What cannot be looked into raises, unless there is an `unreadable` to add it to.
    """

    def note(name: str, error: OSError) -> None:
        if unreadable is None or not name:
            raise error
        unreadable.append((name, error))

    pending = [""]
    while pending:
        prefix = pending.pop()
        try:
            with os.scandir(os.path.join(folder, prefix) if prefix else folder) as entries:
                for entry in entries:
                    if entry.name.startswith(PASSED_OVER):
                        continue
                    try:
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(f"{prefix}{entry.name}/")
                        elif _is_candidate(entry):
                            yield prefix + entry.name
                    except OSError as error:
                        note(prefix + entry.name, error)
        except OSError as error:
            note(prefix.removesuffix("/"), error)


def cipher_ids(folder: str | Path) -> list[str]:
    """The sorted ids in a tree, views included: files named as JPEGs, and others that begin as ours do."""
    return sorted(iter_cipher_ids(folder))


@dataclass(frozen=True)
class CipherFiles:
    """The cipher files at a path: a cipher folder, the file `only` in one, or a server's folder.

    Attributes:
        served: For a server's folder, the path of each file, by the id that its database gives it.
        unreadable: What `ids` could not look into, by its path in `folder`. It may hide cipher files.
    """

    folder: Path
    only: str | None = None
    served: Mapping[str, str] | None = field(default=None, repr=False, compare=False)
    unreadable: Unreadable = field(default_factory=list, repr=False, compare=False)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        refuse_address(path)
        path = Path(path)
        if path.is_file():
            return cls(path.parent, path.name)
        if not path.is_dir():
            raise EvitError(f"{path}: no such cipher file or folder; check the path")
        if (index := server_folder(path)) is None:
            return cls(path)
        try:
            return cls(index, served=served_files(index))
        except OSError as error:
            # Originals must stay within reach of decrypt, which needs no ids.
            if path != index:
                logger.warning(
                    "%s: %s; so the files are read without their ids", error.filename, error.strerror
                )
                return cls(path)
            raise EvitError(
                f"{error.filename}: {error.strerror}; restore it from a backup, "
                f"or get the photos back with evit decrypt {index / IMAGES} OUT"
            ) from None

    def ids(self) -> Iterator[str]:
        """In no set order, views included."""
        if self.only is not None:
            return iter([self.only])
        self.unreadable.clear()
        return iter_cipher_ids(self.folder, self.unreadable) if self.served is None else iter(self.served)

    def path(self, image_id: str) -> Path:
        """Where the file of one of `ids` is."""
        return self.folder / image_id if self.served is None else Path(self.served[image_id])

    def holds(self, image_id: str) -> bool:
        return os.path.isfile(self.folder / image_id) if self.served is None else image_id in self.served

    @property
    def is_whole(self) -> bool:
        """Whether `ids` has seen every file, so that one which it did not yield is gone."""
        return all(name == LOST_AND_FOUND for name, _ in self.unreadable)

    def failures(self) -> list[tuple[str, EvitError]]:
        """`unreadable`, for the caller to name as failed. The file system's own folder is only logged."""
        failures = []
        for name, error in self.unreadable:
            cause = f"cannot be read ({error.strerror}), so "
            if name == LOST_AND_FOUND:
                logger.warning("%s: %sit is passed over; it is the file system's own", name, cause)
            else:
                cure = "any cipher files there are left out: get the right to read it, and run again"
                failures.append((name, EvitError(cause + cure)))
        return failures


def as_files(folder: str | Path | CipherFiles) -> CipherFiles:
    """`folder`, which if it is a path holds each file under its id."""
    return folder if isinstance(folder, CipherFiles) else CipherFiles(Path(folder))


def refuse_only_sealed(folder: str | Path | CipherFiles, ids: Iterable[str]) -> None:
    """Raises if some of these photos are sealed and none is keyless. It reads up to the first that is."""
    files, sealed = as_files(folder), []
    for image_id in ids:
        with suppress(EvitError, OSError), open(files.path(image_id), "rb", buffering=0) as file:
            if not read_file_header(file).is_sealed:
                return
            sealed.append(image_id)
    if len(sealed) == 1:
        raise SealedError(f"{printable_name(str(files.path(sealed[0])))} is sealed, {SEALED_CAUSE}")
    if sealed:
        raise SealedError(f"all {len(sealed):,} cipher files in {files.folder} are sealed, {SEALED_CAUSE}")


def label_files(folder: str | Path) -> list[Path]:
    """The folder's labels file, if it has one. It lists photos only: a view inherits its photo's row."""
    path = Path(folder, LABELS)
    return [path] if path.is_file() else []


def shard_marker(folder: str | Path, index: int, count: int) -> Path:
    """The file that is empty while a shard runs, and names its job once it is done."""
    return Path(folder, SHARDS, f"{index}-of-{count}")


def shard_jobs(folder: str | Path) -> dict[int, dict[int, str]]:
    """The content of every marker, by number of shards and then by shard."""
    jobs: dict[int, dict[int, str]] = {}
    for marker in Path(folder, SHARDS).glob("*"):
        if match := _MARKER.fullmatch(marker.name):
            jobs.setdefault(int(match[2]), {})[int(match[1])] = marker.read_text("ascii", "replace")
    return jobs


def check_complete(folder: str | Path) -> None:
    """Raises if `encrypt --shard` has written here and some shard is missing, unfinished or different."""
    for count, jobs in shard_jobs(folder).items():
        if missing := missing_shards({index for index, job in jobs.items() if job}, count):
            raise EvitError(
                f"{folder} is incomplete: shard {missing} is missing or unfinished; "
                "run evit encrypt with that --shard"
            )
        if odd := missing_shards({index for index, job in jobs.items() if job == jobs[0]}, count):
            raise EvitError(
                f"{folder} is incomplete: shard {odd} ran on other photos, key or options than "
                f"shard 0/{count}; run every shard with the same command"
            )
