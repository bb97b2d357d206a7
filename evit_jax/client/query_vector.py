"""The vectors that are made from plain photos, on their owner's machine.

They are a query's, for searching exported embeddings in any vector store, and a teacher's for distillation.
"""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import Float

from evit_base.errors import EvitError
from evit_jax.cipher.codec import encrypt_query
from evit_jax.cipher.keys import Key, load_key
from evit_jax.cipher.sources import has_photo_name
from evit_jax.cipher.stored import decrypt_photo, header_of
from evit_jax.client.search import read_query
from evit_jax.evaluation.embed import EmbedReport, OnError, Photos, embed_shard
from evit_jax.evaluation.files import describe_embeddings
from evit_jax.features.source import list_files
from evit_jax.jpeg.folder import photo_of
from evit_jax.jpeg.header import DEFAULT_QUALITY, DEFAULT_SCHEME, is_cipher, read_header, refuse_sealed
from evit_jax.jpeg.rendition import is_picture
from evit_jax.models.embedder import Embedder
from evit_jax.models.model import Model
from evit_jax.models.pretrained import Pretrained, is_pretrained
from evit_jax.models.saved import load_model
from input_pipeline.records import Features, Tags


class QueryEncoder:
    """`query_vector` for many photos: the model is loaded and compiled once."""

    def __init__(
        self,
        model: Model | str | Path | None = None,
        dim: int | None = None,
        *,
        embeddings: str | Path | None = None,
    ) -> None:
        if embeddings is not None:
            model, dim = _maker_of(embeddings, model, dim)
        self._model = model if isinstance(model, Model) else load_model(model)
        self._embedder = Embedder(self._model, dim)

    def __call__(self, photo: str | Path | bytes) -> Float[np.ndarray, " dim"]:
        # Numba takes half a second to load, which `embed_originals` can do without.
        from evit_jax.jpeg.walker import read_features

        data = photo if isinstance(photo, bytes) else read_query(photo)
        try:
            cipher = data if is_cipher(data) else self._encrypt(data)
            refuse_sealed(header := read_header(cipher))
            self._model.check_features(Tags(header.scheme, header.quality))
            lengths, huffman = read_features(cipher)
        except EvitError as error:
            raise EvitError(f"{'the query' if isinstance(photo, bytes) else photo}: {error}") from None
        return self._embedder(Features(lengths[None], huffman[None]))[0]

    def _encrypt(self, photo: bytes) -> bytes:
        tags = self._model.tags
        scheme = "paper" if self._model.config.uses_positions else DEFAULT_SCHEME
        return encrypt_query(photo, scheme, tags.quality or DEFAULT_QUALITY)


def query_vector(
    photo: str | Path | bytes,
    model: Model | str | Path | None = None,
    dim: int | None = None,
    *,
    embeddings: str | Path | None = None,
) -> Float[np.ndarray, " dim"]:
    """The float32 unit vector that `evit embed` gives for the photo's cipher file. It needs no key.

    Args:
        photo: A photo or a cipher file: its path or its bytes.
        model: As given to `evit embed --model`; None is the default model.
        dim: As given to `evit embed --dim`.
        embeddings: The file from `evit embed` that is to be searched. It gives the defaults of `model` and
            `dim`, and a model that did not make it is refused.
    """
    return QueryEncoder(model, dim, embeddings=embeddings)(photo)


def _maker_of(embeddings: str | Path, model: Model | str | Path | None, dim: int | None) -> tuple[Model, int]:
    metadata, size = describe_embeddings(embeddings)
    if dim not in (None, size):
        raise EvitError(f"the vectors in {embeddings} have {size} dimensions, not {dim}: leave out dim")
    if "model" not in metadata and model is None:
        raise EvitError(f"{embeddings} does not say which model made it: give that as model=")
    candidates: list[Model | str | Path] = ["default", "histogram"] if model is None else [model]
    if model is None and (noted := metadata.get("workdir")):
        workdir = Path(embeddings).resolve().parent / str(noted)
        candidates = [workdir] if (workdir / "model" / "model.json").exists() else []
    for each in candidates:
        opened = each if isinstance(each, Model) else load_model(each)
        if metadata.get("model", opened.fingerprint) == opened.fingerprint:
            return opened, size
    raise EvitError(
        f"{embeddings} was made by another model, so this query would rank it wrongly: "
        "give the --model of evit embed as model="
    )


def embed_originals(
    cipher: str | Path,
    out: str | Path,
    key: Key | str | Path,
    model: Pretrained | str | Path,
    batch_size: int | None = None,
    dtype: str = "float32",
) -> EmbedReport:
    """`embed` of the photos inside `cipher`, under their cipher files' ids. No plain photo is written.

    The vectors are not encrypted, and tell what each photo shows.
    """
    report = embed_shard(cipher, out, None, model, None, batch_size, dtype, photos_in=originals(key, model))
    return EmbedReport(*report[:3])


def check_teacher(model: Pretrained | str | Path | None) -> None:
    if not (isinstance(model, Pretrained) or is_pretrained(model)):
        raise EvitError("this model reads cipher files as they are: leave out --key, or give --model dinov2")


def originals(
    key: Key | str | Path, model: Pretrained | str | Path | None
) -> Callable[[str | Path, OnError], Photos]:
    """The `photos_in` of `embed_shard` for cipher files. A backed-up file that is no picture is left out."""
    check_teacher(model)
    opened = load_key(key) if isinstance(key, str | Path) else key

    def photos_in(cipher: str | Path, on_error: OnError) -> Photos:
        files, ids = list_files(cipher)
        if not any(header_of(files.path(image_id)) for image_id in ids):
            raise EvitError(f"{cipher} holds no cipher files: for plain photos, leave out --key")
        for name, error in files.failures():
            on_error(name, error)

        def read(image_id: str) -> bytes | None:
            photo = decrypt_photo(files, image_id, opened)
            return photo.data if has_photo_name(photo.path) or is_picture(io.BytesIO(photo.data)) else None

        return Photos([image_id for image_id in ids if not photo_of(image_id)], files.path, read)

    return photos_in
