"""Brings the cipher files of one photo up to date: what is done stays, and nothing else is lost."""

import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from evit_base.text import printable_name
from evit_base.trash import Trash
from evit_jax.cipher.codec import Record, seal, seal_original
from evit_jax.cipher.kept_names import id_keeping_name
from evit_jax.cipher.keys import OwnerKey, canonical
from evit_jax.cipher.lockstep import Steps, finish
from evit_jax.cipher.losses import Loss
from evit_jax.cipher.options import MAX_VIEWS, Options
from evit_jax.cipher.replacement import State, is_view, state_of
from evit_jax.cipher.report import DONE, Outcome, attempt
from evit_jax.cipher.sources import Photo, Source
from evit_jax.cipher.stored import opaque_id, read_record, write_cipher_file
from evit_jax.cipher.unrendered import Unrendered
from evit_jax.cipher.views import make_view
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import VIEWS, Checksums, view_id
from evit_jax.jpeg.header import SEALED
from evit_jax.jpeg.rendition import decode, render

__all__ = ["MAX_VIEWS", "Encryption", "Options", "Stored"]

ENCRYPTED, ALREADY_DONE, GIVEN_VIEWS = "encrypted", "already done", "given new views"
UNSEARCHABLE, OTHER_FILES, MADE_SEARCHABLE = (
    "sealed but not searchable",
    "other files sealed",
    "made searchable",
)


class Stored(NamedTuple):
    """The value of a file's outcome. `unsearchable` says why a picture has no rendition, if it needs one."""

    id: str
    digest: bytes
    stamp: int
    is_picture: bool
    unsearchable: str
    loss: Loss | None = None


class _Decoding:
    """A file's picture, decoded when it is first asked for. If there is none, `cause` then says why."""

    def __init__(self, found: Photo, scheme: str) -> None:
        self._data = found.data if found.is_picture and scheme != SEALED else None
        self._image: Image.Image | None = None
        self.cause = ""

    def __call__(self) -> Image.Image | None:
        data, self._data = self._data, None
        try:
            self._image = self._image if data is None else decode(data)
        except EvitError as error:
            self.cause = str(error)
        return self._image


@dataclass(frozen=True)
class Encryption:
    """One run's fixed parts. Calling it with a relative path does that file."""

    source: Source
    out: str
    key: OwnerKey
    options: Options
    trash: Trash = field(init=False, compare=False, repr=False)
    checksums: Checksums = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "trash", Trash(self.out))
        object.__setattr__(self, "checksums", Checksums(self.out))

    def id_of(self, name: str) -> str:
        if self.options.keep_names:
            return id_keeping_name(self.out, self.key, name)
        return opaque_id(self.key, name)

    @cached_property
    def unrendered(self) -> Unrendered:
        return Unrendered(self.out, self.key)

    def __call__(self, name: str) -> Outcome:
        return finish(self.steps(name))

    def encrypt(self, found: Photo) -> Outcome:
        """Does a file that has been read."""
        return finish(self.steps(found))

    def steps(self, file: str | Photo) -> Steps:
        """Either of those, a stage at a time."""
        if isinstance(found := self.source.take(file) if isinstance(file, str) else file, Outcome):
            return found
        image_id, options = self.id_of(found.name), self.options
        if not (found.is_picture or self.source.all_files or options.scheme == SEALED):
            raise EvitError(
                "not an image that any decoder at hand reads: pass --all-files to seal it as it is"
            )
        record, picture = Record.of(found.data, found.name, found.mtime_ns), _Decoding(found, options.scheme)
        (state, loss), note = state_of(self.unrendered, image_id, record, options, picture), ALREADY_DONE
        if options.scheme == SEALED:
            self.unrendered.discard(image_id)
        if state != State.CURRENT:
            parts = yield from self._sealed(record, found.data, picture, state)
            if loss:
                self.trash.keep(image_id)
            if not self._write(image_id, record, parts, picture, state):
                # Another run has just written there, perhaps another photo.
                return self.encrypt(found)
            note = MADE_SEARCHABLE if state == State.RENDERABLE else ENCRYPTED
            note = UNSEARCHABLE if picture.cause else note if found.is_picture else OTHER_FILES
        stored = Stored(image_id, record.digest, found.stamp, found.is_picture, picture.cause, loss)
        if not options.views:
            return Outcome(found.name, DONE, note, stored)
        add_views = partial(self._add_views, stored, record, picture, note)
        # What was given up must be named, even if a view then fails.
        return attempt(add_views, found.name)._replace(value=stored) if loss else add_views(found.name)

    def _add_views(self, stored: Stored, record: Record, picture: _Decoding, note: str, name: str) -> Outcome:
        for number in range(self.options.views):
            view = self._view(stored.id, number)
            if not self._is_current_view(view, record) and (image := picture()):
                self._write_view(image, record, number, view)
                note = GIVEN_VIEWS if note == ALREADY_DONE else note
        return Outcome(name, DONE, note, stored._replace(unsearchable=picture.cause))

    def _sealed(
        self, record: Record, data: bytes, picture: _Decoding, state: State
    ) -> Generator[int, None, list[bytes]]:
        options = self.options
        yield len(data)
        if (image := picture()) is None:
            if options.search_only:
                raise EvitError(f"{picture.cause}; or drop --search-only, to back it up as it is")
            return seal_original(self.key, record, data)
        # It loads Numba, which sealing and skipping can do without.
        from evit_jax.jpeg.resampling import resize

        yield (held := len(data) + 4 * image.width * image.height)
        small = resize(image)
        yield held
        rendition = render(small, options.quality)
        yield held
        drops = options.search_only and (state != State.RENDERABLE or options.overwrite)
        parts = seal(self.key, rendition, record, None if drops else data, options.scheme)
        yield held
        return parts

    def _write(
        self, image_id: str, record: Record, parts: list[bytes], picture: _Decoding, state: State
    ) -> bool:
        """Returns False if the id was free, and is no longer."""
        image, replacing = picture(), state != State.ABSENT
        if image is None and self.options.scheme != SEALED:
            self.unrendered.add(image_id)
        if replacing:
            # Views of the photo that is being replaced would be trained on as views of the new one.
            for view in (f"{self.out}/{view}" for view in self.views_of(image_id)):
                if not self._is_current_view(view, record):
                    os.unlink(view)
        written = write_cipher_file(self.checksums, image_id, parts, replacing=replacing)
        if image and replacing:
            self.unrendered.discard(image_id)
        return written

    def views_of(self, image_id: str) -> Iterator[str]:
        """The ids of the views that a photo has in the folder."""
        for folder in Path(self.out, VIEWS).glob("[0-9]*"):
            if (folder / image_id).is_file() and is_view(folder / image_id):
                yield f"{VIEWS}/{folder.name}/{image_id}"

    def _view(self, image_id: str, number: int) -> str:
        return f"{self.out}/{view_id(image_id, number)}"

    def _write_view(self, picture: Image.Image, record: Record, number: int, target: str) -> None:
        seed = int.from_bytes(self.key.hash("view", canonical(record.path), number.to_bytes(4)))
        view = render(make_view(picture, np.random.default_rng(seed), number), self.options.quality)
        parts = seal(self.key, view, record, None, self.options.scheme, is_view=True)
        if (replacing := os.path.lexists(target)) and not is_view(target):
            raise EvitError(f"{printable_name(target)} is in the way, and is no view: move it")
        write_cipher_file(self.checksums, target.removeprefix(f"{self.out}/"), parts, replacing=replacing)

    def _is_current_view(self, target: str | Path, record: Record) -> bool:
        try:
            header, stored = read_record(target, self.key)
        except (FileNotFoundError, EvitError):
            return False
        return stored.digest == record.digest and self.options.wrote(header)
