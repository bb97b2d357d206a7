"""From a cipher file to what a sealed index needs of its photo, in memory."""

import io
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from evit_base.text import printable_name
from evit_jax.cipher.keys import OwnerKey
from evit_jax.cipher.report import DONE, SKIPPED, Outcome
from evit_jax.cipher.stored import check_place, decrypt_file
from evit_jax.client.sealed.sketches import Sketch, sketch_of
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import CipherFiles
from evit_jax.jpeg.formats import is_named_as_picture
from evit_jax.jpeg.rendition import decode, is_picture
from evit_jax.search.protocol import version_of

if TYPE_CHECKING:
    from evit_jax.models.pretrained import Pretrained

_THUMBNAIL = (256, 256)


class Photo(NamedTuple):
    """`pixels` are ready for the model."""

    id: str
    version: str
    path: str
    date: str
    thumbnail: bytes
    sketch: Sketch
    pixels: np.ndarray


def date_of(photo: bytes, mtime_ns: int) -> str:
    """When the camera says that a photo was taken, or else when its file was last changed."""
    # Pillow raises nearly every built-in exception on broken EXIF, and cameras with no clock write zeros.
    with suppress(Exception):
        taken = (
            Image.open(io.BytesIO(photo)).getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal]
        )
        return datetime.strptime(taken[:19], "%Y:%m:%d %H:%M:%S").isoformat()
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromtimestamp(mtime_ns // 10**9).isoformat()
    return datetime.min.isoformat()


def thumbnail_of(picture: Image.Image) -> bytes:
    small, jpeg = picture.copy(), io.BytesIO()
    small.thumbnail(_THUMBNAIL)
    small.info = {}
    small.save(jpeg, "JPEG", quality=70, optimize=True)
    return jpeg.getvalue()


def check_file(files: CipherFiles, key: OwnerKey, image_id: str) -> Outcome:
    """Raises unless the file verifies, and belongs under its id. The value is what it holds."""
    photo = decrypt_file(files.path(image_id), key)
    check_place(key, image_id, photo.record)
    return Outcome(image_id, DONE, "", photo)


def read_photo(files: CipherFiles, key: OwnerKey, encoder: "Pretrained", image_id: str) -> Outcome:
    """A `Photo` that is done; or the version of a sound file that is skipped, with a picture's cause."""
    photo = check_file(files, key, image_id).value
    version = version_of(photo.header)
    name = photo.path.rpartition("/")[2]
    if not is_picture(io.BytesIO(photo.data)) and (name.startswith("._") or not is_named_as_picture(name)):
        return Outcome(image_id, SKIPPED, "", version)
    try:
        picture = decode(photo.data)
    except EvitError as error:
        return Outcome(image_id, SKIPPED, f"{printable_name(photo.path)} is not searchable: {error}", version)
    date = date_of(photo.data, photo.record.mtime_ns)
    found = Photo(
        image_id,
        version,
        photo.path,
        date,
        thumbnail_of(picture),
        sketch_of(picture),
        encoder.prepare(picture),
    )
    return Outcome(image_id, DONE, "", found)
