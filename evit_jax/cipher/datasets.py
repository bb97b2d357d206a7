"""A dataset's files as one stream of photos, each named by its file and its own name in that."""

import itertools
import logging
import posixpath
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from evit_base.errors import EvitError, printable, printable_name
from evit_jax.cipher.dataset_formats import (
    INFO,
    TAR_SUFFIXES,
    Member,
    ParquetReader,
    TableReader,
    TarReader,
    TfdsReader,
    tfds_readers,
)
from evit_jax.cipher.report import DONE, FAILED, SKIPPED, Outcome, attempt
from evit_jax.cipher.sources import Photo, Source, has_photo_name, skipped
from evit_jax.cipher.stored import kept_id
from input_pipeline.labels import Meanings
from input_pipeline.shards import Shard

logger = logging.getLogger(__name__)

_PARQUET = ".parquet"
# A file system takes 255 bytes a name, and a record 4,096 a path.
_LONGEST_PART, _DEEPEST = 200, 12
# What TFDS writes beside its records is a part of the dataset.
_DESCRIPTIONS = ("features.json", ".labels.txt")

Reader = TarReader | TableReader


@dataclass(frozen=True)
class Dataset:
    """The readers of a source's files by relative path, in order, and what became of its other files."""

    source: Source
    readers: dict[str, Reader]
    others: list[Outcome]

    @cached_property
    def counts(self) -> dict[str, int]:
        """How many members each file has, or has before it is damaged."""
        counts = dict.fromkeys(self.readers, 0)
        for file, reader in self.readers.items():
            with suppress(EvitError), _reading():
                for number in reader.count():
                    counts[file] += number
        return counts

    def positions(self, shard: Shard) -> Sequence[int]:
        """A shard's members, numbered through all the files.

        Each file's end counts as one more, so that exactly one shard reaches it and checks it.
        """
        return shard.take(range(sum(self.counts.values()) + len(self.counts)))

    def files(self, shard: Shard) -> Iterator[str | Photo | Outcome]:
        """A shard's part of a dataset's members, and the paths of the files that are to be taken as they are.

        Those are the files that lie beside the dataset's own and, without shards, any that held no picture.
        """
        source = self.source
        loose = {name for name in source.files() if not name.endswith(_DESCRIPTIONS)} - self.readers.keys()
        is_whole = shard.count == 1 and source.only is None
        # The skipped members of each file that has given no picture yet.
        held: dict[str, list[Outcome]] = {name: [] for name in self.readers if is_whole}
        for file in self._run_of_photos(shard):
            paths = itertools.accumulate(file.name.split("/"), "{}/{}".format)
            inside = next((path for path in paths if path in held), "")
            if not isinstance(file, Outcome) or file.state != SKIPPED or source.skip_reason(file.name):
                yield from held.pop(inside, ())
                yield file
            elif inside:
                held[inside].append(file)
            else:
                yield file.name if file.name in loose else file
        yield from held

    def _run_of_photos(self, shard: Shard) -> Iterator[Photo | Outcome]:
        """A shard's run of the members. It opens only the files that the run touches."""
        run, start = self.positions(shard), 0
        yield from (outcome for outcome in self.others if shard.holds(outcome.name))
        for file, count in self.counts.items():
            if run and start <= run[-1] and run[0] <= start + count:
                stop = None if run[-1] >= start + count else run[-1] + 1 - start
                yield from self._photos(file, max(run[0] - start, 0), stop)
            start += count + 1

    def _photos(self, file: str, start: int, stop: int | None) -> Iterator[Photo | Outcome]:
        try:
            with _reading(), closing(self.readers[file].photos()) as members:
                for member in itertools.islice(_safely_named(members), start, stop):
                    name, content = f"{file}/{member.name}", member.content
                    if kind := self.source.skip_reason(name):
                        yield Outcome(name, SKIPPED, kind)
                    elif isinstance(content, Outcome):
                        yield content._replace(name=name)
                    else:
                        yield Photo(name, content, member.mtime_ns)
        except EvitError as error:
            yield Outcome(file, FAILED, str(error))

    def members(
        self, meanings: Meanings | None = None, labelled: bool = True
    ) -> Iterator[tuple[str, Member]]:
        """Each member after the path of its file and, given `meanings`, with its label and other fields.

        Unless `labelled`, no fault of the labels is refused. It is `files` that reports any damage.
        """
        for file, reader in self.readers.items():
            with suppress(_Unreadable), _reading():
                members = reader.labels(meanings, labelled) if meanings else reader.names()
                for member in _safely_named(members):
                    if not self.source.skip_reason(f"{file}/{member.name}"):
                        yield file, member

    def split_names(self, file: str) -> list[str]:
        """The names that may give a file's split: the one that TFDS lists it under, or those of its path."""
        reader = self.readers[file]
        return [reader.split] if isinstance(reader, TfdsReader) else file.split("/")


class _Unreadable(EvitError):
    """A file is damaged, or may not be read."""


def _safely_named(members: Iterable[Member]) -> Iterator[Member]:
    """Each member under a relative path that cannot climb. A repeated name gets `~` and its position."""
    taken: set[int] = set()
    for position, member in enumerate(members):
        parts = [part for part in re.split(r"[/\\]", member.name) if part not in ("", ".", "..")]
        name = "/".join(map(_shortened, parts[-_DEEPEST:])) or "unnamed"
        while (identity := hash(kept_id(name))) in taken:
            name = f"~{position}".join(posixpath.splitext(name))
        taken.add(identity)
        yield member._replace(name=name)


def _shortened(part: str) -> str:
    encoded = part.replace("\0", "_").encode(errors="backslashreplace")
    return encoded[-_LONGEST_PART:].decode(errors="ignore")


@contextmanager
def _reading() -> Iterator[None]:
    """Whatever a library raises of a file that it cannot read, as one line."""
    try:
        yield
    except (EvitError, MemoryError, ImportError):
        raise
    except sqlite3.Error as error:
        raise EvitError(
            f"the labels cannot be sorted ({error}): make room in TMPDIR, and run again"
        ) from None
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise _Unreadable(f"{error.strerror}: make it readable, and run again") from None
        cause = printable(" ".join(str(error).split()))[:120]
        raise _Unreadable(
            f"it is damaged or cut short ({cause}), and was not read to its end: copy it again"
        ) from None


def is_dataset_file(name: str) -> bool:
    """Whether a file of this name would be read, in a folder with no photos."""
    base = posixpath.basename(name)
    return not base.startswith("._") and (base == INFO or base.lower().endswith((*TAR_SUFFIXES, _PARQUET)))


def find_dataset(source: Source) -> Dataset | None:
    """The dataset that `source` is. A source with a photo of its own is none, whatever else it holds.

    Nor is one of which all files are wanted: they are taken as they are.
    """
    if source.all_files:
        return None
    tree, has_datasets = Source(source.root), False
    for name in source.files():
        if has_photo_name(name) and _is_photo(tree, name):
            return None
        has_datasets |= is_dataset_file(name)
    if not has_datasets or any(_is_photo(tree, name) for name in source.files()):
        return None
    readers: dict[str, Reader] = {}
    others = list(source.plain_files_in_output())
    for entry in source.walk():
        outcome = entry if isinstance(entry, Outcome) else attempt(lambda name: _open(tree, name), entry)
        if outcome.state == DONE:
            readers |= outcome.value
        else:
            others.append(outcome)
    if source.only is None:
        # A TFDS description names its files, be they excluded or not.
        readers = {file: reader for file, reader in readers.items() if not source.skip_reason(file)}
    _warn_of_other_pictures(readers)
    readers = _sharing_class_names(dict(sorted(readers.items())))
    return Dataset(source, readers, [other for other in others if other.name not in readers])


def _is_photo(tree: Source, name: str) -> bool:
    try:
        return not isinstance(tree.read(name), Outcome)
    except (OSError, EvitError):
        return has_photo_name(name)


def _open(tree: Source, name: str) -> Outcome:
    """The readers of a file, or of the files that it describes. Each format loads its own libraries."""
    path, base, readers = Path(tree.root, name), posixpath.basename(name), list[Reader]()
    if not is_dataset_file(name):
        return skipped(name)
    with _reading():
        if base == INFO:
            readers += tfds_readers(path.parent)
        elif base.lower().endswith(_PARQUET):
            readers += [table] if (table := ParquetReader.open(str(path))).images else []
        else:
            readers.append(TarReader(str(path)))
    if not readers:
        return skipped(name)
    by_path = {Path(each.path).relative_to(tree.root).as_posix(): each for each in readers}
    return Outcome(name, DONE, "", by_path)


def _sharing_class_names(readers: dict[str, Reader]) -> dict[str, Reader]:
    """A Parquet file that names no classes takes the names of the first in its folder that does."""
    tables = {file: reader for file, reader in readers.items() if isinstance(reader, ParquetReader)}
    named = {posixpath.dirname(file): table for file, table in reversed(tables.items()) if table.class_names}
    return readers | {
        file: table.named_as(named.get(posixpath.dirname(file), table)) for file, table in tables.items()
    }


def _warn_of_other_pictures(readers: dict[str, Reader]) -> None:
    tables = (reader for reader in readers.values() if isinstance(reader, TableReader))
    for images in dict.fromkeys(table.images for table in tables if table.images[1:]):
        logger.warning(
            "warning: only the pictures in %s are read, and not those in %s",
            *(printable_name(images[0]), ", ".join(map(printable_name, images[1:]))),
        )
