"""Brings the cipher files of one photo up to date: its own, and its training views."""

import io
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from evit_base.text import printable_name
from evit_base.trash import Trash
from evit_jax.cipher.codec import Record, seal, seal_original
from evit_jax.cipher.keys import OwnerKey, canonical
from evit_jax.cipher.options import Options, Settings, choose_settings
from evit_jax.cipher.replacement import Judge, Write
from evit_jax.cipher.report import DONE, Outcome, attempt
from evit_jax.cipher.sources import Photo, Source
from evit_jax.cipher.stored import Unrendered, id_keeping_name, opaque_id, read_record, write_cipher_file
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import VIEWS, Checksums, view_id
from evit_jax.jpeg.header import SEALED, DamagedError, read_file_header, read_header
from evit_jax.jpeg.rendition import decode, render

ENCRYPTED, ALREADY_DONE, GIVEN_VIEWS = "encrypted", "already done", "given new views"
UNSEARCHABLE, OTHER_FILES = "sealed but not searchable", "other files sealed"
MADE_SEARCHABLE = "made searchable"

_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


class Stored(NamedTuple):
    """The value of a file's outcome.

    Attributes:
        unsearchable: Why a picture has no rendition, if it needs one.
        write: How it was written, unless it was there already.
    """

    id: str
    digest: bytes
    stamp: int
    is_picture: bool
    unsearchable: str
    write: Write | None


class _Decoding:
    """A file's picture, decoded when it is first asked for. If there is none, `cause` then says why."""

    def __init__(self, found: Photo) -> None:
        self._data = found.data if found.is_picture else None
        self._image: Image.Image | None = None
        self.cause = ""

    def __call__(self) -> Image.Image | None:
        data, self._data = self._data, None
        try:
            self._image = self._image if data is None else decode(data)
        except EvitError as error:
            self.cause = str(error)
        return self._image


def make_view(image: Image.Image, draws: np.random.Generator, number: int) -> Image.Image:
    """Crops, rescales and mostly compresses an RGB picture, as happens to a photo that is passed around.

    The result depends on the arguments alone. `number` counts a photo's views from 0: the odd ones are
    mirrored, and every third is recoloured, so that a few views already cover each change.
    """
    width, height = image.size * draws.uniform(0.8, 1.0, 2)
    left, top = draws.uniform(0, image.width - width), draws.uniform(0, image.height - height)
    scale = draws.uniform(0.6, 1.5) * min(1, 512 / max(image.size))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    view = image.resize(
        size, _FILTERS[draws.integers(len(_FILTERS))], (left, top, left + width, top + height)
    )
    if number % 2 == 1:
        view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if number % 3 == 2:
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            view = enhancer(view).enhance(draws.uniform(0.9, 1.1))
    if draws.random() < 0.8:
        buffer = io.BytesIO()
        view.save(buffer, "JPEG", quality=int(draws.integers(55, 96)))
        view = Image.open(buffer).convert("RGB")
    return view


def _is_view(path: str | Path) -> bool:
    """Whether a file among the views is one, or what is left of one. Any other may be an only copy."""
    try:
        with open(path, "rb", buffering=0) as file:
            return read_file_header(file).is_view
    except EvitError as error:
        return isinstance(error, DamagedError)


class Encryption:
    """One run's fixed parts. Calling it does one file, and `settings` are those of its new files."""

    def __init__(self, source: Source, out: str, key: OwnerKey, options: Options) -> None:
        self.source, self.out, self.key, self.options = source, out, key, options
        self.trash, self.unrendered, self._checksums = Trash(out), Unrendered(out, key), Checksums(out)
        ids = ((name, self.id_of(name)) for name in source.files())
        self.settings = choose_settings(self.unrendered, options, ids)
        self._judge = Judge(self.unrendered, self._checksums, options, self.settings)

    def id_of(self, name: str) -> str:
        if self.options.keep_names:
            return id_keeping_name(self.out, self.key, name)
        return opaque_id(self.key, name)

    def __call__(self, file: str | Photo | Outcome) -> Outcome:
        """Takes a relative path, a file in hand, or an outcome to pass on."""
        if isinstance(file, Outcome):
            return file
        if isinstance(file, Photo):
            return attempt(lambda _: self._encrypt(file), file.name)
        return attempt(lambda name: self(self.source.take(name)), file)

    def _encrypt(self, found: Photo) -> Outcome:
        image_id, record = self.id_of(found.name), Record.of(found.data, found.name, found.mtime_ns)
        picture, note = _Decoding(found), ALREADY_DONE
        write = self._judge(image_id, record, picture)
        was_marked = write is not None and write.replacing and self.unrendered.has(image_id)
        if self.options.scheme == SEALED:
            self.unrendered.discard(image_id)
        if write:
            if not self._write(image_id, record, found.data, picture, write):
                # Another run has just written there, perhaps another photo.
                return self._encrypt(found)
            note = MADE_SEARCHABLE if was_marked and not write.settings.is_sealed else ENCRYPTED
            note = UNSEARCHABLE if picture.cause else note if found.is_picture else OTHER_FILES
        elif not found.is_picture and not self.settings.is_sealed and not self.unrendered.has(image_id):
            # A server keeps no marks, and without them a pulled folder counts as sealed.
            self.unrendered.add(image_id)
        stored = Stored(image_id, record.digest, found.stamp, found.is_picture, picture.cause, write)
        if not self.options.views:
            return Outcome(found.name, DONE, note, stored)
        # What was given up must be named, even if a view then fails.
        outcome = attempt(partial(self._add_views, image_id, record, picture, note), found.name)
        return outcome._replace(value=stored._replace(unsearchable=picture.cause))

    def _write(self, image_id: str, record: Record, data: bytes, picture: _Decoding, write: Write) -> bool:
        """Returns False if the id was free, and is no longer."""
        scheme, quality = write.settings
        if image := scheme != SEALED and picture():
            parts = seal(
                self.key, render(image, quality), record, None if write.search_only else data, scheme
            )
        elif write.search_only:
            cause = picture.cause or "not an image that any decoder at hand reads"
            raise EvitError(f"{cause}; or drop --search-only, to back it up as it is")
        else:
            parts = seal_original(self.key, record, data)
        if write.loss:
            self.trash.keep(image_id)
        if not image and scheme != SEALED:
            self.unrendered.add(image_id)
        # Views of the photo that is being replaced would be trained on as views of the new one.
        for view in list(self.views_of(image_id)) if write.replacing else ():
            if not self._is_current_view(view, record, write.settings):
                os.unlink(f"{self.out}/{view}")
        if write.earlier_form:
            self._checksums.add_earlier_form(image_id, read_header(parts[0]).nonce, write.earlier_form)
        written = write_cipher_file(self._checksums, image_id, parts, replacing=write.replacing)
        if self.settings.is_sealed or (image and write.replacing):
            self.unrendered.discard(image_id)
        return written

    def views_of(self, image_id: str) -> Iterator[str]:
        """The ids of the views that a photo has in the folder."""
        for folder in Path(self.out, VIEWS).glob("[0-9]*"):
            if (folder / image_id).is_file() and _is_view(folder / image_id):
                yield f"{VIEWS}/{folder.name}/{image_id}"

    def _add_views(self, image_id: str, record: Record, picture: _Decoding, note: str, name: str) -> Outcome:
        scheme, quality = self.settings
        for number in range(self.options.views):
            view = view_id(image_id, number)
            if self._is_current_view(view, record, self.settings) or (image := picture()) is None:
                continue
            if (replacing := os.path.lexists(target := f"{self.out}/{view}")) and not _is_view(target):
                raise EvitError(f"{printable_name(target)} is in the way, and is no view: move it")
            seed = int.from_bytes(self.key.hash("view", canonical(record.path), number.to_bytes(4)))
            rendition = render(make_view(image, np.random.default_rng(seed), number), quality)
            parts = seal(self.key, rendition, record, None, scheme, is_view=True)
            write_cipher_file(self._checksums, view, parts, replacing=replacing)
            note = GIVEN_VIEWS if note == ALREADY_DONE else note
        return Outcome(name, DONE, note)

    def _is_current_view(self, view: str, record: Record, settings: Settings) -> bool:
        try:
            header, stored = read_record(f"{self.out}/{view}", self.key)
        except (FileNotFoundError, EvitError):
            return False
        return stored.digest == record.digest and Settings.of(header) == settings
