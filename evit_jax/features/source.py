"""Features of the photos in a cipher file, a cipher folder or a feature store, or of pictures in memory."""

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from evit_base.errors import EvitError, printable_name
from evit_base.locations import Location
from evit_base.workers import read_ahead, usable_cores
from evit_jax.jpeg.folder import (
    CipherFiles,
    as_files,
    check_complete,
    photo_of,
    refuse_address,
    refuse_only_sealed,
)
from evit_jax.jpeg.header import SealedError, is_cipher, read_cipher_jpeg, read_header, refuse_sealed
from evit_jax.jpeg.rendition import check_file_size, decode, render, upright
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Features, FeatureStore, Tags, describe
from input_pipeline.shards import Shard
from input_pipeline.store import is_feature_store, open_features

logger = logging.getLogger(__name__)

#: Takes the id of a file that cannot be read, and an error that says why: SealedError, if it is only sealed.
OnError = Callable[[str, EvitError], None]
Failure = tuple[str, EvitError]
Picture = Image.Image | np.ndarray | bytes | str | Path

# Opening files holds the interpreter's lock, so more threads gain nothing.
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
    failures: list[Failure]


def read_many(
    folder: Path | CipherFiles, ids: Iterable[str], batch_size: int = 64, on_error: OnError | None = None
) -> Iterator[Batch]:
    """Yields the features of the cipher files `ids` under `folder`, in order, at most `batch_size` at a time.

    A file that cannot be read goes to `on_error` and is left out; with no `on_error` it raises. Files of
    more than one scheme or quality always raise, because their features cannot be compared.
    """
    remaining = iter(ids)
    groups = iter(lambda: list(itertools.islice(remaining, batch_size)), [])
    return read_groups(folder, groups, on_error, usable_cores())


def read_groups(
    folder: Path | CipherFiles, groups: Iterable[Sequence[str]], on_error: OnError | None, threads: int
) -> Iterator[Batch]:
    """`read_many`, with one batch for each group of ids of which any can be read."""
    first: tuple[str, Tags] | None = None
    files = as_files(folder)
    read, threads = partial(_read_group, files), min(threads, _MAX_THREADS)
    pool = ThreadPoolExecutor(threads)
    outcomes = read_ahead(read, groups, threads + 1, pool) if threads > 1 else map(read, groups)
    for ids, features, tags, failures in outcomes:
        for failure in failures:
            if on_error is None:
                raise unreadable([failure])
            on_error(*failure)
        if ids:
            first = first or (ids[0], tags[0])
            refuse_mixed(files.folder, [first, *zip(ids, tags, strict=True)])
            yield Batch(ids, features, first[1])


def refuse_mixed(folder: Path, images: Sequence[tuple[str, Tags]]) -> None:
    """Raises unless all of the images, each an id and its tags, were encrypted alike."""
    for image, tags in images:
        if tags != images[0][1]:
            raise EvitError(
                f"{folder} mixes {describe(images[0][1])} ({images[0][0]}) with {describe(tags)} ({image}): "
                "encrypt all photos with the same --scheme and --quality"
            )


def unreadable(failures: Sequence[Failure]) -> EvitError:
    """One error for a job with no good file, such as a folder of plain photos, rather than one for each."""
    image, error = failures[0]
    others = f" ({len(failures):,} files could not be read)" if len(failures) > 1 else ""
    return EvitError(f"{printable_name(image)}: {error}{others}")


def log_sealed(count: int) -> None:
    """Says how many sealed files a keyless job has left out, if any."""
    if count:
        files = "1 sealed file" if count == 1 else f"{count:,} sealed files"
        logger.warning("passed over %s, which only a sealed index can search: see evit index --key", files)


class Failures:
    """An `OnError` that passes bad files on to `on_error`, but only once some file has been good.

    Sealed files are not bad, and are only counted.
    """

    def __init__(self, on_error: OnError | None) -> None:
        self._on_error = on_error
        self._held: list[Failure] | None = []
        self._sealed = 0

    def __call__(self, image: str, error: EvitError) -> None:
        if isinstance(error, SealedError):
            self._sealed += 1
        elif self._on_error is None:
            raise unreadable([(image, error)])
        elif self._held is None:
            self._on_error(image, error)
        else:
            self._held.append((image, error))

    def release(self) -> None:
        """Says that a file was good."""
        held, self._held = self._held or [], None
        for failure in held:
            self(*failure)

    def watch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields `batches`, and raises if there were failures and no batch at all."""
        for batch in batches:
            self.release()
            yield batch
        if self._held:
            raise unreadable(self._held)
        log_sealed(self._sealed)


def _read_group(files: CipherFiles, group: Sequence[str]) -> _Outcome:
    # Numba takes most of a second to load, which those who read stored features can do without.
    from evit_jax.jpeg.walker import read_features

    lengths = np.empty((len(group), BLOCKS, LENGTHS), np.uint8)
    huffman = np.empty((len(group), HUFFMAN), np.int32)
    ids: list[str] = []
    failures: list[Failure] = []
    tags = []
    for image in group:
        try:
            data = read_cipher_jpeg(files.path(image))
            header = read_header(data)
            if header.is_view and photo_of(image) is None:
                raise EvitError("a training view, not a photo: give the folder that evit encrypt wrote")
            lengths[len(ids)], huffman[len(ids)] = read_features(data)
        except SealedError as error:
            failures.append((image, SealedError(str(error))))
        except (EvitError, OSError) as error:
            cause = (error.strerror if isinstance(error, OSError) else None) or str(error)
            failures.append((image, EvitError(cause)))
        else:
            ids.append(image)
            tags.append(Tags(header.scheme, header.quality))
    return _Outcome(ids, Features(lengths[: len(ids)], huffman[: len(ids)]), tags, failures)


def list_files(cipher: Location, *, keyless: bool = False) -> tuple[CipherFiles, list[str]]:
    """The files of a cipher file, a cipher folder or a server's folder, and their sorted ids, views included.

    The caller names the files' `failures`.

    Args:
        keyless: For a job with no key, which can pass over sealed files but needs some other.
    """
    refuse_address(cipher)
    if not os.path.exists(cipher):
        raise EvitError(f"{cipher} does not exist: give a folder that evit encrypt wrote")
    if (files := CipherFiles.open(cipher)).only is None:
        check_complete(files.folder)
    ids = sorted(files.ids())
    if all(photo_of(image) for image in ids):
        if failures := files.failures():
            raise unreadable(failures)
        raise EvitError(f"{cipher} holds no cipher files: make some with evit encrypt")
    if keyless:
        refuse_only_sealed(files, (image for image in ids if not photo_of(image)))
    return files, ids


def stream_features(
    src: Location | FeatureStore,
    batch_size: int = 256,
    on_error: OnError | None = None,
    shard: Shard | None = None,
) -> Iterator[Batch]:
    """Yields `(ids, features, tags)` for every photo of `src` or its `shard`, and never for a view.

    Memory stays flat. A cipher file that cannot be read goes to `on_error` and is left out. It raises
    instead if there is no `on_error`, or if no file at all can be read. Sealed files are passed over.
    """
    source = open_source(src)
    if isinstance(source, str | os.PathLike):
        return _from_cipher(source, batch_size, on_error, shard or Shard())
    return _from_store(source, batch_size, shard or Shard())


def open_source(src: Location | FeatureStore) -> Location | FeatureStore:
    """The store that `src` names, or `src` itself if it names cipher files."""
    if not isinstance(src, str | os.PathLike):
        return src
    if not os.fspath(src).startswith("gs:"):
        refuse_address(src)
    if not is_feature_store(src):
        return src
    if not len((store := open_features(src)).catalogue.ids):
        raise EvitError(f"{src} holds no images: extract it again")
    return store


def _from_store(store: FeatureStore, batch_size: int, shard: Shard) -> Iterator[Batch]:
    photos = store.catalogue.photo_rows
    photos = photos[shard.take(range(len(photos)))]
    for place, features in store.in_batches(photos, batch_size):
        yield Batch(store.catalogue.ids[photos[place]].tolist(), features, store.tags)


def _from_cipher(src: Location, batch_size: int, on_error: OnError | None, shard: Shard) -> Iterator[Batch]:
    files, ids = list_files(src, keyless=True)
    photos, failures = shard.take([image for image in ids if not photo_of(image)]), Failures(on_error)
    if shard.count > 1:
        # A shard with no readable file must still be written, or its set could never be whole.
        failures.release()
    for failure in files.failures():
        failures(*failure)
    yield from failures.watch(read_many(files, photos, batch_size, failures))


def picture_features(picture: Picture, quality: int) -> Features:
    """A batch of one: what `evit extract` would read from its cipher file, up to the order of the blocks.

    The cipher keeps code lengths, so nothing is encrypted.
    """
    from evit_jax.jpeg.walker import Scan

    lengths, huffman, _ = Scan.unstuff(render(_pixels(picture), quality).scan).measure()
    return Features(lengths[None], huffman[None])


def _pixels(picture: Picture) -> Image.Image:
    if isinstance(picture, str | Path):
        check_file_size(Path(picture).stat().st_size)
        picture = Path(picture).read_bytes()
    if isinstance(picture, bytes):
        if is_cipher(picture):
            refuse_sealed(read_header(picture))
        return decode(picture)
    if isinstance(picture, Image.Image):
        return upright(picture)
    array = np.asarray(picture)
    if (
        array.dtype != np.uint8
        or array.ndim < 2
        or array.shape[2:] not in ((), (1,), (3,), (4,))
        or not array.size
    ):
        raise EvitError(
            f"an array of {array.dtype} {list(array.shape)} is no picture: give uint8 [height, width], "
            "or [height, width, 3 or 4]"
        )
    return upright(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))
