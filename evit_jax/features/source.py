"""Features of the photos in a cipher file, a cipher folder or a feature store."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from evit_base.locations import Location
from evit_base.workers import read_ahead, usable_cores
from evit_jax.errors import EvitError
from evit_jax.features.reading import Batch, Failures, OnError, read_many, unreadable
from evit_jax.jpeg.folder import (
    CipherFiles,
    check_complete,
    cipher_ids,
    photo_of,
    refuse_only_sealed,
)
from evit_jax.jpeg.served import IMAGES, refuse_address
from input_pipeline.records import FeatureStore
from input_pipeline.shards import Shard
from input_pipeline.store import is_feature_store, open_features

_MOST_READERS = 8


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


def list_cipher(cipher: Location) -> tuple[Path, list[str]]:
    """`list_files` for a caller that must see every file, and joins each id to the folder."""
    return _joinable(*list_files(cipher))


def list_keyless(cipher: Location) -> tuple[Path, list[str]]:
    """`list_cipher` for a job with no key."""
    return _joinable(*list_files(cipher, keyless=True))


def _joinable(files: CipherFiles, ids: list[str]) -> tuple[Path, list[str]]:
    if failures := files.failures():
        raise unreadable(failures)
    if files.served is not None:
        return files.folder / IMAGES, cipher_ids(files.folder / IMAGES)
    return files.folder, ids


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
    def read(rows: np.ndarray) -> Batch:
        return Batch(store.catalogue.ids[rows].tolist(), store.read(rows), store.tags)

    photos = store.catalogue.photo_rows
    photos = photos[shard.take(range(len(photos)))]
    batches = (photos[start : start + batch_size] for start in range(0, len(photos), batch_size))
    threads = min(usable_cores(), _MOST_READERS)
    return read_ahead(read, batches, threads, ThreadPoolExecutor(threads))


def _from_cipher(src: Location, batch_size: int, on_error: OnError | None, shard: Shard) -> Iterator[Batch]:
    files, ids = list_files(src, keyless=True)
    photos, failures = shard.take([image for image in ids if not photo_of(image)]), Failures(on_error)
    if shard.count > 1:
        # A shard with no readable file must still be written, or its set could never be whole.
        failures.release()
    for failure in files.failures():
        failures(*failure)
    yield from failures.watch(read_many(files, photos, batch_size, failures))
