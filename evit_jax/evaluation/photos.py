"""Plain photos for a pretrained model: which files of a folder they are, and their pixels."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from evit_base.text import printable_name
from evit_base.workers import read_ahead, usable_cores
from evit_jax.errors import EvitError
from evit_jax.jpeg import rendition
from evit_jax.jpeg.folder import LOST_AND_FOUND, PASSED_OVER
from evit_jax.jpeg.formats import CACHES, in_cache, is_named_as_picture
from evit_jax.jpeg.header import HEADER_BYTES, is_cipher
from evit_jax.models.pretrained import Pretrained

logger = logging.getLogger(__name__)

OnError = Callable[[str, Exception], None]

_MOST_READERS = 16
_USE_THE_KEY = "to search those, run evit index CIPHER INDEX --key KEY with this --model"


def list_photos(src: str | Path, on_error: OnError) -> tuple[Path, list[str]]:
    """The folder that ids are relative to, and the sorted ids of a photo or of those in a tree.

    As in `evit encrypt`, a photo is a file that is named as a picture or begins as one, thumbnail caches are
    skipped, and links to folders are not followed. A folder that cannot be read goes to `on_error`.
    """
    if "://" in os.fspath(src):
        raise EvitError(f"{src}: photos are read from a local folder; copy them, or mount the bucket")
    if not (path := Path(src)).is_file() and not path.is_dir():
        raise EvitError(f"{src}: no such photo or folder; check the path")
    folder, names = (path.parent, iter([path.name])) if path.is_file() else (path, _files(path, on_error))
    photos, ciphers = [], 0
    for name in names:
        try:
            with open(folder / name, "rb") as file:
                if is_cipher(file.read(HEADER_BYTES)):
                    ciphers += 1
                    continue
                file.seek(0)
                wanted = is_named_as_picture(name) or rendition.is_picture(file)
        except OSError:
            # It may be a photo, so it is tried again, and named if it fails.
            wanted = True
        if wanted:
            photos.append(name)
    if ciphers and not photos:
        raise EvitError(f"a pretrained model reads plain photos, and {src} has cipher files: {_USE_THE_KEY}")
    if not photos:
        raise EvitError(f"a pretrained model reads plain photos, and {src} has none: give a folder of them")
    if ciphers:
        logger.warning("warning: passed over %d cipher files: %s", ciphers, _USE_THE_KEY)
    return folder, sorted(photos)


def stream_pixels(
    folder: Path, ids: Sequence[str], model: Pretrained, batch_size: int, on_error: OnError
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Yields ids and the model's input for them, in order and in flat memory."""

    def read(name: str) -> tuple[str, np.ndarray | Exception]:
        try:
            rendition.check_file_size((folder / name).stat().st_size)
            return name, model.prepare(rendition.decode((folder / name).read_bytes()))
        except (EvitError, OSError) as error:
            return name, error

    def readable() -> Iterator[tuple[str, np.ndarray]]:
        for name, result in results:
            if isinstance(result, Exception):
                on_error(printable_name(name), result)
            else:
                yield name, result

    pool = ThreadPoolExecutor(min(usable_cores(), _MOST_READERS))
    with closing(read_ahead(read, ids, batch_size, pool)) as results:
        remaining = readable()
        while batch := list(itertools.islice(remaining, batch_size)):
            yield [name for name, _ in batch], np.stack([pixels for _, pixels in batch])


def _files(folder: Path, on_error: OnError) -> Iterator[str]:
    def unreadable(error: OSError) -> None:
        if (name := os.path.relpath(error.filename, folder)) == LOST_AND_FOUND:
            logger.warning("%s: cannot be read, so it is passed over; it is the file system's own", name)
        elif not in_cache(name):
            on_error(printable_name(name), error)

    cached = 0
    for parent, _, names in os.walk(folder, onerror=unreadable):
        for path in (Path(parent, name) for name in names if not name.startswith(PASSED_OVER)):
            if in_cache(name := path.relative_to(folder).as_posix()):
                cached += 1
            elif os.path.isfile(path):
                yield name
    if cached:
        logger.info("files skipped %s: %s", CACHES, f"{cached:,}")
