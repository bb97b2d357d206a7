"""Embeds the photos inside cipher files with a pretrained model, as a teacher for distillation."""

import io
from collections.abc import Callable
from pathlib import Path

from evit_base.errors import EvitError
from evit_jax.cipher.keys import Key, load_key
from evit_jax.cipher.sources import has_photo_name
from evit_jax.cipher.stored import check_place, decrypt_file, header_of
from evit_jax.evaluation.embed import EmbedReport, OnError, Photos, embed_shard
from evit_jax.features.source import list_files
from evit_jax.jpeg.folder import photo_of
from evit_jax.jpeg.rendition import is_picture
from evit_jax.models.pretrained import Pretrained, is_pretrained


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
            photo = decrypt_file(files.path(image_id), opened)
            check_place(opened, image_id, photo.record)
            return photo.data if has_photo_name(photo.path) or is_picture(io.BytesIO(photo.data)) else None

        return Photos([image_id for image_id in ids if not photo_of(image_id)], files.path, read)

    return photos_in
