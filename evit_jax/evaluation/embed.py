"""Cipher files, features or plain photos in, an embeddings file out."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from evit_base.locations import is_remote
from evit_base.workers import read_ahead
from evit_jax.errors import EvitError
from evit_jax.evaluation.embedder import Embedder
from evit_jax.evaluation.files import Batch, check_embeddings_output, write_batches
from evit_jax.evaluation.photos import OnError, list_photos, stream_pixels
from evit_jax.evaluation.provenance import workdir_of
from evit_jax.evaluation.shards import join_parts, write_part
from evit_jax.features.source import list_files, open_source, stream_features
from evit_jax.models.model import Model
from evit_jax.models.pretrained import Pretrained, is_pretrained, load_pretrained
from evit_jax.models.saved import load_model
from input_pipeline.shards import PartSet, Shard

logger = logging.getLogger(__name__)

_FEWEST_READ_AT_ONCE = 128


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


class _Job(NamedTuple):
    """`inputs` are this shard's ids, with what `embed` takes. `images` identifies those of all shards."""

    inputs: Iterator[tuple[Sequence[str], Any]]
    embed: Callable[[Any], np.ndarray]
    dim: int
    fingerprint: str
    images: Callable[[], object]
    total: int | None = None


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
    return EmbedReport(*embed_shard(src, out, Shard(), model, dim, batch_size, dtype)[:3])


def embed_shard(
    src: str | Path,
    out: str | Path,
    shard: Shard,
    model: Model | Pretrained | str | Path | None = None,
    dim: int | None = None,
    batch_size: int | None = None,
    dtype: str = "float32",
) -> ShardReport:
    """One part of `embed`. All are given the same other arguments, and the last to end completes `out`."""
    check_embeddings_output(out, [src])
    failed = 0

    def on_error(image: str, error: Exception) -> None:
        nonlocal failed
        failed += 1
        logger.error("%s: %s", image, getattr(error, "strerror", None) or error)

    make = _photos_job if isinstance(model, Pretrained) or is_pretrained(model) else _cipher_job
    job = make(src, shard, on_error, model, dim, batch_size, dtype)

    def batches() -> Iterator[Batch]:
        # While one thread waits for its last result, the other has the devices' next work queued.
        done = read_ahead(lambda each: (each[0], job.embed(each[1])), job.inputs, 2, ThreadPoolExecutor(2))
        with tqdm(desc="embed", total=job.total, unit="image", disable=None) as progress, closing(done):
            for batch in done:
                if not np.isfinite(batch[1]).all():
                    name = model if isinstance(model, str | Path) else "the model"
                    raise EvitError(f"{name} is damaged (its vectors are not finite): copy or train it again")
                yield batch
                progress.update(len(batch[0]))

    metadata = {"model": job.fingerprint}
    if (workdir := workdir_of(model)) and not is_remote(workdir) and not is_remote(out):
        # So that `evaluate` can find the run's record, even after the two folders are moved together.
        metadata["workdir"] = os.path.relpath(Path(workdir).resolve(), Path(out).resolve().parent)
    if shard.count == 1:
        return ShardReport(write_batches(out, batches(), metadata), failed, job.dim, "")
    decisive = json.dumps([job.fingerprint, job.dim, dtype, job.images()])
    run = hashlib.sha256(decisive.encode()).hexdigest()[:12]
    embedded = write_part(out, run, shard, batches())
    return ShardReport(embedded, failed, job.dim, join_parts(out, PartSet(run, shard.count), metadata))


def _cipher_job(
    src: str | Path,
    shard: Shard,
    on_error: OnError,
    model: Any,
    dim: int | None,
    size: int | None,
    dtype: str,
) -> _Job:
    model = model if isinstance(model, Model) else load_model(model)
    source, check = open_source(src), cache(model.check_features)
    embedder = Embedder(model, dim, size, dtype)
    at_once = max(2 * embedder.batch_size, _FEWEST_READ_AT_ONCE)

    def suitable() -> Iterator[tuple[Sequence[str], Any]]:
        for batch in stream_features(source, at_once, on_error, shard):
            check(batch.tags)
            yield batch.ids, batch.features

    def images() -> object:
        return list_files(source)[1] if isinstance(source, str | os.PathLike) else source.fingerprint

    return _Job(suitable(), embedder, embedder.dim, model.fingerprint, images)


def _photos_job(
    src: str | Path,
    shard: Shard,
    on_error: OnError,
    model: Any,
    dim: int | None,
    size: int | None,
    dtype: str,
) -> _Job:
    folder, ids = list_photos(src, on_error)
    if not isinstance(model, Pretrained):
        model = load_pretrained(model, batch_size=size, dtype=dtype)
    elif size is not None or dtype not in ("float32", model.dtype):
        raise EvitError("this model is open already: give batch_size and dtype to load_pretrained")
    if dim not in (None, model.dim):
        raise EvitError(f"{model.name} was trained for {model.dim} dimensions only: leave out --dim")
    own = shard.take(ids)
    inputs = stream_pixels(folder, own, model, 2 * model.batch_size, on_error)
    return _Job(inputs, model.embed_pixels, model.dim, model.revision, lambda: ids, len(own))
