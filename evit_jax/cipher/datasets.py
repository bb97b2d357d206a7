"""A dataset's files as one stream of photos, each named by its file and its own name in that."""

import itertools
import logging
import posixpath
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from evit_base.text import printable, printable_name
from evit_jax.cipher.dataset_formats import (
    INFO,
    SUFFIXES,
    Member,
    ParquetReader,
    Reader,
    TarReader,
    safely_named,
    tfds_readers,
)
from evit_jax.cipher.report import DONE, FAILED, SKIPPED, Outcome, attempt
from evit_jax.cipher.sources import Photo, Source, is_meant_as_photo, kind_of
from evit_jax.errors import EvitError
from input_pipeline.labels import split_of, split_within
from input_pipeline.shards import Shard

logger = logging.getLogger(__name__)

_PARQUET = ".parquet"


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

    def photos(self, shard: Shard | None = None) -> Iterator[Photo | Outcome]:
        """A shard's run of the members. It opens only the files that the run touches."""
        shard, start = shard or Shard(), 0
        yield from (outcome for outcome in self.others if shard.holds(outcome.name))
        # Each file's end counts as one more, so that exactly one shard reaches it and checks it.
        run = shard.take(range(sum(self.counts.values()) + len(self.counts)))
        for file, count in self.counts.items():
            if run and start <= run[-1] and run[0] <= start + count:
                stop = None if run[-1] >= start + count else run[-1] + 1 - start
                yield from self._photos(file, max(run[0] - start, 0), stop)
            start += count + 1

    def _photos(self, file: str, start: int, stop: int | None) -> Iterator[Photo | Outcome]:
        try:
            with _reading(), closing(self.readers[file].photos()) as members:
                for member in itertools.islice(safely_named(members), start, stop):
                    name, content = f"{file}/{member.name}", member.content
                    if kind := self.source.passes_over(name):
                        yield Outcome(name, SKIPPED, kind)
                    elif isinstance(content, Outcome):
                        yield content._replace(name=name)
                    else:
                        yield Photo(name, content, member.mtime_ns)
        except EvitError as error:
            yield Outcome(file, FAILED, str(error))

    def labels(self) -> Iterator[tuple[str, Member]]:
        """Each member, with its label and split, after the path of its file. `photos` reports any damage."""
        for file, reader in self.readers.items():
            split = reader.split or self._split_of(file)
            with suppress(EvitError), _reading():
                for member in safely_named(reader.labels()):
                    if not self.source.passes_over(f"{file}/{member.name}"):
                        yield file, Member(member.name, label=member.label, split=member.split or split)

    def _split_of(self, file: str) -> str:
        """The innermost name decides. The source's own is the user's, so it must be a split and no more."""
        splits = [
            *map(split_within, reversed(file.split("/"))),
            split_of(Path(self.source.root).resolve().name),
        ]
        return next(filter(None, splits), "")


@contextmanager
def _reading() -> Iterator[None]:
    """Whatever a library raises of a file that it cannot read, as one line."""
    try:
        yield
    except (EvitError, MemoryError, ImportError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise EvitError(f"{error.strerror}: make it readable, and run again") from None
        cause = printable(" ".join(str(error).split()))[:120]
        raise EvitError(
            f"it is damaged or cut short ({cause}), and was not read to its end: copy it again"
        ) from None


def is_dataset_file(name: str) -> bool:
    """Whether a file of this name would be read, in a folder with no photos."""
    base = posixpath.basename(name)
    return not base.startswith("._") and (base == INFO or base.lower().endswith((*SUFFIXES, _PARQUET)))


def find_dataset(source: Source) -> Dataset | None:
    """The dataset that `source` is. A source with a photo of its own is none, whatever else it holds.

    Nor is one of which all files are wanted: they are taken as they are.
    """
    if source.all_files:
        return None
    tree, has_datasets = Source(source.root), False
    for name in source.files():
        if is_meant_as_photo(posixpath.basename(name)) and _is_photo(tree, name):
            return None
        has_datasets |= is_dataset_file(name)
    if not has_datasets or any(_is_photo(tree, name) for name in source.files()):
        return None
    readers: dict[str, Reader] = {}
    others = list(source.strays())
    for entry in source.walk():
        outcome = entry if isinstance(entry, Outcome) else attempt(lambda name: _open(tree, name), entry)
        if outcome.state == DONE:
            readers |= outcome.value
        else:
            others.append(outcome)
    if source.only is None:
        # A TFDS description names its files, be they excluded or not.
        readers = {file: reader for file, reader in readers.items() if not source.passes_over(file)}
    _warn_of_other_pictures(readers)
    return Dataset(
        source, dict(sorted(readers.items())), [other for other in others if other.name not in readers]
    )


def _is_photo(tree: Source, name: str) -> bool:
    try:
        return not isinstance(tree.read(name), Outcome)
    except (OSError, EvitError):
        return is_meant_as_photo(posixpath.basename(name))


def _open(tree: Source, name: str) -> Outcome:
    """The readers of a file, or of the files that it describes. Each format loads its own libraries."""
    path, base, readers = Path(tree.root, name), posixpath.basename(name), list[Reader]()
    skipped = Outcome(name, SKIPPED, kind_of(base))
    if not is_dataset_file(name):
        return skipped
    with _reading():
        if base == INFO:
            readers += tfds_readers(path.parent)
        elif base.lower().endswith(_PARQUET):
            readers += filter(None, [ParquetReader.open(str(path))])
        else:
            readers.append(TarReader(str(path)))
    if not readers:
        return skipped
    return Outcome(
        name, DONE, "", {Path(each.path).relative_to(tree.root).as_posix(): each for each in readers}
    )


def _warn_of_other_pictures(readers: dict[str, Reader]) -> None:
    for images in dict.fromkeys(reader.images for reader in readers.values() if reader.images[1:]):
        logger.warning(
            "warning: only the pictures in %s are read, and not those in %s",
            *(printable_name(images[0]), ", ".join(map(printable_name, images[1:]))),
        )
