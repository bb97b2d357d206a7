"""Brings the cipher files of one photo up to date: its own, and its training views."""

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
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
from evit_jax.jpeg.rendition import Rendition, decode, render

ENCRYPTED, ALREADY_DONE, GIVEN_VIEWS = "encrypted", "already done", "given new views"
UNSEARCHABLE, OTHER_FILES = "sealed but not searchable", "other files sealed"
MADE_SEARCHABLE = "made searchable"

_PENDING = "pending"
_GROUP_FILES, _GROUP_BYTES = 16, 8 << 20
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


@dataclass
class _File:
    """A file on its way through the stages. `cause` says why it has no picture, once one was asked for."""

    found: Photo
    id: str
    record: Record
    write: Write | None = None
    cause: str = ""
    image: Image.Image | None = None
    rendition: Rendition | None = None
    parts: list[bytes] = field(default_factory=list)

    def picture(self) -> Image.Image | None:
        """Decoded when it is first asked for."""
        if self.image is None and self.found.is_picture and not self.cause:
            try:
                self.image = decode(self.found.data)
            except EvitError as error:
                self.cause = str(error)
        return self.image

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        return len(self.found.data) + (4 * self.image.width * self.image.height if self.image else 0)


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
    """One run's fixed parts. Calling it does some files, and `settings` are those of its new files."""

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

    def __call__(self, files: Iterable[str | Photo | Outcome]) -> Iterator[Outcome]:
        """The outcome of each, in order. A file is a relative path, is in hand, or has its outcome already.

        For a small photo, a stage takes about as long as getting its code back into the processor's caches.
        So a few are decoded, then all of those rendered, and so on.
        """
        group: list[Outcome] = []
        for file in files:
            name = file if isinstance(file, str) else file.name
            group.append(attempt(partial(self._begin, file), name))
            held = sum(each.value.size for each in group if each.state == _PENDING)
            if len(group) >= _GROUP_FILES or held >= _GROUP_BYTES:
                yield from self._complete(group)
                group = []
        yield from self._complete(group)

    def _complete(self, group: list[Outcome]) -> list[Outcome]:
        for stage in (self._render, self._seal, self._finish):
            for at, each in enumerate(group):
                if each.state == _PENDING:
                    group[at] = attempt(partial(stage, each.value), each.name)
        return group

    def _begin(self, given: str | Photo | Outcome, name: str) -> Outcome:
        if isinstance(found := self.source.take(given) if isinstance(given, str) else given, Outcome):
            return found
        file = _File(found, self.id_of(name), Record.of(found.data, name, found.mtime_ns))
        file.write = self._judge(file.id, file.record, file.picture)
        if file.write and not file.write.earlier_form:
            file.record = self._judge.as_before(file.id, file.record)
        if file.write and not file.write.settings.is_sealed and not file.picture() and file.write.search_only:
            cause = file.cause or "not an image that any decoder at hand reads"
            raise EvitError(f"{cause}; or drop --search-only, to back it up as it is")
        return Outcome(name, _PENDING, "", file)

    def _render(self, file: _File, name: str) -> Outcome:
        if file.write and file.image and not file.write.settings.is_sealed:
            file.rendition = render(file.image, file.write.settings.quality)
        return Outcome(name, _PENDING, "", file)

    def _seal(self, file: _File, name: str) -> Outcome:
        if file.write and file.rendition:
            original = None if file.write.search_only else file.found.data
            file.parts = seal(self.key, file.rendition, file.record, original, file.write.settings.scheme)
        elif file.write:
            file.parts = seal_original(self.key, file.record, file.found.data)
        return Outcome(name, _PENDING, "", file)

    def _finish(self, file: _File, name: str) -> Outcome:
        found, write, note = file.found, file.write, ALREADY_DONE
        if write:
            was_marked = write.replacing and self.unrendered.has(file.id)
            if not self._write(file, write):
                # Another run has just written there, perhaps another photo.
                return next(self([found]))
            note = MADE_SEARCHABLE if was_marked and file.rendition else ENCRYPTED
            note = UNSEARCHABLE if file.cause else note if found.is_picture else OTHER_FILES
        elif self.options.scheme == SEALED:
            self.unrendered.discard(file.id)
        elif not found.is_picture and not self.settings.is_sealed and not self.unrendered.has(file.id):
            # A server keeps no marks, and push, which has no key, tells a keyless folder by them.
            self.unrendered.add(file.id)
        # What was given up must be named, even if a view then fails.
        outcome = attempt(partial(self._add_views, file, note), name)
        stored = Stored(file.id, file.record.digest, found.stamp, found.is_picture, file.cause, write)
        return outcome._replace(value=stored)

    def _write(self, file: _File, write: Write) -> bool:
        """Returns False if the id was free, and is no longer."""
        if write.loss:
            self.trash.keep(file.id)
        if self.settings.is_sealed:
            self.unrendered.discard(file.id)
        elif not file.rendition and not write.settings.is_sealed:
            self.unrendered.add(file.id)
        # Views of the photo that is being replaced would be trained on as views of the new one.
        for view in list(self.views_of(file.id)) if write.replacing else ():
            if not self._is_current_view(view, file.record, write.settings):
                os.unlink(f"{self.out}/{view}")
        if write.earlier_form:
            self._checksums.add_earlier_form(file.id, read_header(file.parts[0]).nonce, write.earlier_form)
        written = write_cipher_file(self._checksums, file.id, file.parts, replacing=write.replacing)
        if file.rendition and write.replacing:
            self.unrendered.discard(file.id)
        return written

    def views_of(self, image_id: str) -> Iterator[str]:
        """The ids of the views that a photo has in the folder."""
        for folder in Path(self.out, VIEWS).glob("[0-9]*"):
            if (folder / image_id).is_file() and _is_view(folder / image_id):
                yield f"{VIEWS}/{folder.name}/{image_id}"

    def _add_views(self, file: _File, note: str, name: str) -> Outcome:
        record, (scheme, quality) = file.record, self.settings
        for number in range(self.options.views):
            view = view_id(file.id, number)
            if self._is_current_view(view, record, self.settings) or (image := file.picture()) is None:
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
