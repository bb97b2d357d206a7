"""Cipher files, features or plain photos in, an embeddings file out."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from tqdm import tqdm

from evit_base.errors import EvitError, printable_name
from evit_base.locations import is_remote, locate, temporary_copy
from evit_base.outputs import replace_file
from evit_base.workers import read_ahead, usable_cores
from evit_jax.evaluation.files import (
    ROW_GROUP_ROWS,
    Batch,
    Embeddings,
    check_embeddings_output,
    describe_embeddings,
    read_embeddings,
    write_batches,
)
from evit_jax.evaluation.provenance import Provenance, read_provenance, workdir_of
from evit_jax.features.source import Failures, list_files, open_source, read_many, stream_features
from evit_jax.jpeg import rendition
from evit_jax.jpeg.folder import IGNORED_PREFIXES, LOST_AND_FOUND, photo_of
from evit_jax.jpeg.formats import CACHES, in_cache, is_named_as_picture
from evit_jax.jpeg.header import HEADER_BYTES, is_cipher
from evit_jax.models.embedder import Embedder
from evit_jax.models.model import Model
from evit_jax.models.pretrained import Pretrained, is_pretrained, load_pretrained
from evit_jax.models.saved import load_model
from input_pipeline.records import FeatureStore
from input_pipeline.shards import (
    Finished,
    Parts,
    PartSet,
    Shard,
    changed_since,
    digest_of,
    missing_shards,
    with_sizes,
)
from input_pipeline.tables import drop_pages, read_arrays

logger = logging.getLogger(__name__)

OnError = Callable[[str, Exception], None]

_FEWEST_READ_AT_ONCE = 128
_MOST_READERS = 16
_USE_THE_KEY = "give --key KEY to embed the photos inside those"


class EmbedReport(NamedTuple):
    embedded: int
    failed: int
    dim: int


class ShardReport(NamedTuple):
    """`missing` names the shards still to come, and is empty once the output is whole."""

    embedded: int
    failed: int
    dim: int
    missing: str
    skipped: bool = False


class Photos(NamedTuple):
    """What a pretrained model embeds: sorted `ids`, each one's file, and its picture, if it has one."""

    ids: Sequence[str]
    path: Callable[[str], Path]
    read: Callable[[str], bytes | None]


class _Options(NamedTuple):
    model: Any
    dim: int | None
    batch_size: int | None = None
    dtype: str = "float32"
    shard: Shard = Shard()
    on_error: OnError = lambda *_: None


class _Job(NamedTuple):
    """`inputs` are this shard's ids, with what `embed` takes. `images` identifies those of all shards.

    `is_current` says whether a file that was written for those same `images` is still what they would give.
    """

    inputs: Iterator[tuple[Sequence[str], Any]]
    embed: Callable[[Any], np.ndarray]
    dim: int
    fingerprint: str
    images: Callable[[], list[tuple[str, int]]]
    total: int | None = None
    record: Provenance = Provenance()
    columns: Mapping[str, np.ndarray] = {}
    is_current: Callable[[Finished], bool] = lambda _: False


def embed(
    src: str | Path,
    out: str | Path,
    model: Model | Pretrained | str | Path | None = None,
    dim: int | None = None,
    batch_size: int | None = None,
    dtype: str = "float32",
) -> EmbedReport:
    """Embeds every photo of `src`, but no view, in flat memory and on all local devices.

    A file that cannot be read is logged and counted, and the rest are done.

    Args:
        src: A cipher file, a folder of them, or features from `evit extract`. For a pretrained model,
            a plain photo or a folder of them.
        out: An `.npz`, `.npy` or `.parquet` file. It and features may be under `gs://`.
        model: What `load_model` or `load_pretrained` takes, or gives.
        dim: A size that the model was trained for; None is the full width.
        batch_size: Images in one call of the model, over all devices.
        dtype: What the model computes in, `float32` or `bfloat16`.
    """
    return EmbedReport(*embed_shard(src, out, None, model, dim, batch_size, dtype)[:3])


def embed_shard(
    src: str | Path,
    out: str | Path,
    part: Shard | None,
    model: Model | Pretrained | str | Path | None = None,
    dim: int | None = None,
    batch_size: int | None = None,
    dtype: str = "float32",
    *,
    photos_in: Callable[[str | Path, OnError], Photos] | None = None,
) -> ShardReport:
    """One part of `embed`. All are given the same other arguments, and the last to end completes `out`.

    A part that is written already is checked and skipped, unless the model or the images have changed.
    `photos_in` takes the place of `plain_photos`, to give a pretrained model its photos from elsewhere.
    """
    check_embeddings_output(out, [src])
    shard, failed = part or Shard(), set[str]()

    def on_error(image: str, error: Exception) -> None:
        failed.add(image)
        logger.error("%s: %s", image, getattr(error, "strerror", None) or error)

    options = _Options(model, dim, batch_size, dtype, shard, on_error)
    if isinstance(model, Pretrained) or is_pretrained(model):
        job = _photos_job((photos_in or plain_photos)(src, on_error), options)
    else:
        job = _cipher_job(src, options)

    def embed_batch(batch: tuple[Sequence[str], Any]) -> Batch:
        return Batch(batch[0], job.embed(batch[1]), None if job.record.is_empty else job.record.marks(*batch))

    def batches() -> Iterator[Batch]:
        # While one thread waits for its last result, the other has the devices' next work queued.
        done = read_ahead(embed_batch, job.inputs, 2, ThreadPoolExecutor(2))
        with tqdm(desc="embed", total=job.total, unit="image", disable=None) as progress, closing(done):
            for batch in done:
                if not np.isfinite(batch.embeddings).all():
                    name = model if isinstance(model, str | Path) else "the model"
                    raise EvitError(f"{name} is damaged (its vectors are not finite): copy or train it again")
                yield batch
                progress.update(len(batch.ids))

    metadata: dict[str, Any] = {"model": job.fingerprint}
    if (workdir := workdir_of(model)) and not is_remote(workdir) and not is_remote(out):
        # So that a report finds the run's log, and a query its model, even if both are moved.
        metadata["workdir"] = os.path.relpath(Path(workdir).resolve(), Path(out).resolve().parent)
    if part is None:
        return ShardReport(write_batches(out, batches(), metadata, job.columns), len(failed), job.dim, "")
    images, settings = job.images(), [job.fingerprint, job.dim, dtype, job.record.is_empty]
    sources = [digest_of(settings, each.take(images)) for each in Shard().divide(shard.count)]
    run = digest_of(sources, [cells.tolist() for cells in job.columns.values()])
    metadata |= {"run": run, "shards": sources}
    earlier, own = _finished(out, run, shard), _parts(out).path(run, shard)
    if earlier and job.is_current(earlier):
        embedded, skipped = len(earlier.ids), True
    elif shard.count == 1:
        embedded, skipped = write_batches(out, batches(), metadata, job.columns), False
    else:
        kept = _kept(out, shard, sources[shard.index], {image for image, _ in shard.take(images)}, job)
        embedded, skipped = (
            _write_part(own, sources[shard.index], iter([kept]) if kept else batches()),
            bool(kept),
        )

    def join(paths: list[epath.Path]) -> None:
        write_batches(out, itertools.chain.from_iterable(map(_read_part, paths)), metadata, job.columns)

    missing = ""
    # A skipped shard joins too: the one that was to do it may have been killed just before.
    if not skipped or own.exists():
        present = _parts(out).join(PartSet(run, shard.count), join, partial(_run_of, out))
        missing = missing_shards(set(present), shard.count)
    return ShardReport(embedded, len(failed), job.dim, missing, skipped)


def check_embedding(src: str | Path, model: str | Path | None, dim: int | None) -> None:
    """Refuses a source and a model of ours that do not suit each other, by their first image."""
    if not is_pretrained(model):
        next(_cipher_job(src, _Options(model, dim)).inputs, None)


def _cipher_job(src: str | Path, options: _Options) -> _Job:
    named, dim, size, dtype, shard, on_error = options
    model = named if isinstance(named, Model) else load_model(named)
    source, check = open_source(src), cache(model.check_features)
    store = source if isinstance(source, FeatureStore) else None
    embedder = Embedder(model, dim, size, dtype)
    at_once = max(2 * embedder.batch_size, _FEWEST_READ_AT_ONCE)

    def suitable() -> Iterator[tuple[Sequence[str], Any]]:
        for batch in stream_features(source, at_once, on_error, shard):
            check(batch.tags)
            yield batch.ids, batch.features

    listing = cache(partial(list_files, src))

    def photos() -> list[str]:
        return [image for image in listing()[1] if not photo_of(image)]

    def images() -> list[tuple[str, int]]:
        if not store:
            return with_sizes(photos(), listing()[0].path)
        rows = store.catalogue.photo_rows
        return list(zip(store.catalogue.ids[rows].tolist(), store.checksums[rows].tolist(), strict=True))

    def is_current(earlier: Finished) -> bool:
        if store:
            return True
        files = listing()[0]
        (failures := Failures(on_error)).release()
        return _is_current(earlier, photos(), files.path, lambda some: read_many(files, some, 1, failures))

    columns = {}
    if store:
        known = {"label": store.catalogue.labels, "split": store.catalogue.splits}
        columns = {
            name: cells[store.catalogue.photo_rows] for name, cells in known.items() if cells is not None
        }
    record = read_provenance(named, store)
    return _Job(
        suitable(), embedder, embedder.dim, model.fingerprint, images, None, record, columns, is_current
    )


def _photos_job(photos: Photos, options: _Options) -> _Job:
    model, dim, size, dtype, shard, on_error = options
    if not isinstance(model, Pretrained):
        model = load_pretrained(model, batch_size=size, dtype=dtype)
    elif size is not None or dtype not in ("float32", model.dtype):
        raise EvitError("this model is open already: give batch_size and dtype to load_pretrained")
    if dim not in (None, model.dim):
        raise EvitError(f"{model.name} was trained for {model.dim} dimensions only: leave out --dim")
    own, images = shard.take(photos.ids), partial(with_sizes, photos.ids, photos.path)
    inputs = _stream_pixels(photos, own, model, 2 * model.batch_size, on_error)
    read = partial(_stream_pixels, photos, model=model, batch_size=1, on_error=on_error)
    job = _Job(inputs, model.embed_pixels, model.dim, model.revision, images, len(own))
    return job._replace(is_current=lambda earlier: _is_current(earlier, photos.ids, photos.path, read))


def _is_current(
    earlier: Finished, ids: Sequence[str], path: Callable[[str], Path], read: Callable[[list[str]], Iterator]
) -> bool:
    """Whether no file is newer than `earlier`, and those that it left out still cannot be `read`."""
    own, stored = earlier.shard.take(ids), set(earlier.ids.tolist())
    absent = [image for image in own if image not in stored]
    return not changed_since(earlier.file, map(path, own)) and next(read(absent), None) is None


def plain_photos(src: str | Path, on_error: OnError) -> Photos:
    """The photos of `list_photos`."""
    folder, ids = list_photos(src, on_error)

    def read(name: str) -> bytes:
        rendition.check_file_size((folder / name).stat().st_size)
        return (folder / name).read_bytes()

    return Photos(ids, folder.joinpath, read)


def list_photos(src: str | Path, on_error: OnError) -> tuple[Path, list[str]]:
    """The folder that ids are relative to, and the sorted ids of a photo or of those in a tree.

    As in `evit encrypt`, a photo is a file that is named as a picture or begins as one, thumbnail caches are
    skipped, and links to folders are not followed. A folder that cannot be read goes to `on_error`.
    """
    if "://" in os.fspath(src):
        raise EvitError(f"{src}: photos are read from a local folder; copy them, or mount the bucket")
    if not (path := Path(src)).is_file() and not path.is_dir():
        raise EvitError(f"{src}: no such photo or folder; check the path")
    folder, names = (path.parent, iter([path.name])) if path.is_file() else (path, _files_in(path, on_error))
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


def _stream_pixels(
    photos: Photos, ids: Sequence[str], model: Pretrained, batch_size: int, on_error: OnError
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Yields ids and the model's input for them, in order and in flat memory."""

    def read(name: str) -> tuple[str, np.ndarray | Exception | None]:
        try:
            data = photos.read(name)
            return name, None if data is None else model.prepare(rendition.decode(data))
        except (EvitError, OSError) as error:
            return name, error

    def readable() -> Iterator[tuple[str, np.ndarray]]:
        for name, result in results:
            if isinstance(result, Exception):
                on_error(printable_name(name), result)
            elif result is not None:
                yield name, result

    pool = ThreadPoolExecutor(min(usable_cores(), _MOST_READERS))
    with closing(read_ahead(read, ids, batch_size, pool)) as results:
        remaining = readable()
        while batch := list(itertools.islice(remaining, batch_size)):
            yield [name for name, _ in batch], np.stack([pixels for _, pixels in batch])


def _files_in(folder: Path, on_error: OnError) -> Iterator[str]:
    def unreadable(error: OSError) -> None:
        if (name := os.path.relpath(error.filename, folder)) == LOST_AND_FOUND:
            logger.warning("%s: cannot be read, so it is passed over; it is the file system's own", name)
        elif not in_cache(name):
            on_error(printable_name(name), error)

    cached = 0
    for parent, _, names in os.walk(folder, onerror=unreadable):
        for path in (Path(parent, name) for name in names if not name.startswith(IGNORED_PREFIXES)):
            if in_cache(name := path.relative_to(folder).as_posix()):
                cached += 1
            elif os.path.isfile(path):
                yield name
    if cached:
        logger.info("files skipped %s: %s", CACHES, f"{cached:,}")


def _finished(out: str | Path, run: str, shard: Shard) -> Finished | None:
    """The file that holds this shard of `run` already, if every byte of it is sound."""
    with suppress(EvitError, FileNotFoundError):
        if (part := _parts(out).path(run, shard)).exists():
            return Finished(
                part, shard, read_embeddings(str(part)).ids if part.stat().length else np.array([])
            )
        if locate(out).exists() and _run_of(out) == run:
            return Finished(out, Shard(), read_embeddings(out).ids)
    return None


def _kept(out: str | Path, shard: Shard, source: str, ids: set[str], job: _Job) -> Batch | None:
    """The rows of `ids` in an earlier run's part or output, if that made them from the same `source`."""
    parts = _parts(out)
    for path in [*(str(parts.path(run, shard)) for run, _ in parts.found()), out]:
        with suppress(EvitError, FileNotFoundError):
            if source in describe_embeddings(path)[0].get("shards", ()):
                file = read_embeddings(path)
                rows, marks = np.array([image in ids for image in file.ids.tolist()]), file.marks
                if rows.any() and job.is_current(Finished(path, shard, file.ids[rows])):
                    return Batch(
                        file.ids[rows], file.embeddings[rows], marks if marks is None else marks[rows]
                    )
    return None


def _write_part(part: epath.Path, source: str, batches: Iterator[Batch]) -> int:
    """Writes one shard's embeddings, and counts them. A shard without any leaves an empty file."""
    if (first := next(batches, None)) is None:
        replace_file(part, b"")
        return 0
    return write_batches(part, itertools.chain([first], batches), {"shards": [source]})


def _parts(out: str | Path) -> Parts:
    return Parts(locate(out).parent, locate(out).name)


def _run_of(out: str | Path) -> str:
    return describe_embeddings(out)[0].get("run", "")


def _read_part(part: epath.Path) -> Iterator[Batch]:
    if not part.stat().length:
        return
    with temporary_copy(part) as local:
        arrays = read_arrays(local, (), mapped=("ids", "embeddings"))
        marks = Embeddings(arrays["ids"], arrays["embeddings"], describe_embeddings(local)[0]).marks
    for start in range(0, len(arrays["ids"]), ROW_GROUP_ROWS):
        rows = slice(start, start + ROW_GROUP_ROWS)
        yield Batch(arrays["ids"][rows], arrays["embeddings"][rows], None if marks is None else marks[rows])
        drop_pages(arrays["embeddings"])
