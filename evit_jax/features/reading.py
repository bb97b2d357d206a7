"""Features of many cipher files, read on every core."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import photo_of
from evit_jax.jpeg.header import read_cipher_jpeg, read_header
from evit_jax.jpeg.walker import read_features
from input_pipeline.catalogues import describe
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Features, Tags

#: Takes the id of a file that cannot be read, and an error that says why.
OnError = Callable[[str, EvitError], None]

# Opening files holds the interpreter's lock, so more threads gain nothing: use shards instead.
_MAX_THREADS = 8


class Batch(NamedTuple):
    """The features of some images, all of one scheme and quality."""

    ids: list[str]
    features: Features
    tags: Tags


class _Outcome(NamedTuple):
    ids: list[str]
    features: Features
    tags: list[Tags]
    failures: list[tuple[str, EvitError]]


def read_many(
    folder: Path, ids: Iterable[str], batch_size: int = 64, on_error: OnError | None = None
) -> Iterator[Batch]:
    """Yields the features of the cipher files `ids` under `folder`, in order, at most `batch_size` at a time.

    A file that cannot be read goes to `on_error` and is left out; with no `on_error` it raises. Files of
    more than one scheme or quality always raise, because their features cannot be compared.
    """
    remaining = iter(ids)
    return read_groups(folder, iter(lambda: list(itertools.islice(remaining, batch_size)), []), on_error)


def read_groups(folder: Path, groups: Iterable[Sequence[str]], on_error: OnError | None) -> Iterator[Batch]:
    """`read_many`, with one batch for each group of ids of which any can be read."""
    first: tuple[str, Tags] | None = None
    for ids, features, tags, failures in _read_ahead(os.fspath(folder), groups):
        for image, error in failures:
            if on_error is None:
                raise EvitError(f"{image}: {error}")
            on_error(image, error)
        if not ids:
            continue
        first = first or (ids[0], tags[0])
        for image, own in zip(ids, tags, strict=True):
            if own != first[1]:
                raise EvitError(
                    f"{folder} mixes {describe(first[1])} ({first[0]}) with {describe(own)} ({image}): "
                    "encrypt all photos with the same --scheme and --quality"
                )
        yield Batch(ids, features, first[1])


def _read_ahead(folder: str, groups: Iterable[Sequence[str]]) -> Iterator[_Outcome]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, _MAX_THREADS)
    ahead: deque[Future[_Outcome]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for group in groups:
            ahead.append(pool.submit(_read_group, folder, group))
            if len(ahead) > threads + 1:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _read_group(folder: str, group: Sequence[str]) -> _Outcome:
    lengths, huffman = (
        np.empty((len(group), BLOCKS, LENGTHS), np.uint8),
        np.empty((len(group), HUFFMAN), np.int32),
    )
    ids: list[str] = []
    tags, failures = [], []
    for image in group:
        path = os.path.join(folder, image)
        try:
            data = read_cipher_jpeg(path)
            header = read_header(data)
            if header.is_view and photo_of(image) is None:
                raise EvitError("a training view, not a photo: give the folder that evit encrypt wrote")
            lengths[len(ids)], huffman[len(ids)] = read_features(data)
        except (EvitError, OSError) as error:
            cause = (error.strerror if isinstance(error, OSError) else None) or str(error)
            failures.append((image, EvitError(cause)))
        else:
            ids.append(image)
            tags.append(Tags(header.scheme, header.quality))
    return _Outcome(ids, Features(lengths[: len(ids)], huffman[: len(ids)]), tags, failures)


class Failures:
    """Passes bad files on to `on_error`, but only once some file has been good.

    A folder of plain photos given by mistake then costs one line, and not one for each photo.
    """

    def __init__(self, on_error: OnError | None) -> None:
        self._on_error = on_error
        self._held: list[tuple[str, EvitError]] | None = []

    def __call__(self, image: str, error: EvitError) -> None:
        if self._on_error is None:
            raise EvitError(f"{image}: {error}")
        if self._held is None:
            self._on_error(image, error)
        else:
            self._held.append((image, error))

    def release(self) -> None:
        held, self._held = self._held or [], None
        for failure in held:
            self(*failure)

    def watch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields `batches`. Raises the first failure if there was no good file at all."""
        for batch in batches:
            self.release()
            yield batch
        if self._held:
            others = f" (none of the {len(self._held)} files could be read)" if len(self._held) > 1 else ""
            image, error = self._held[0]
            raise EvitError(f"{image}: {error}{others}")
