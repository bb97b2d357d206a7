"""Brings one photo's cipher file and training views up to date, under the options of `evit encrypt`."""

import io
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageEnhance

from evit_base.errors import EvitError, printable_name
from evit_base.locations import sha256_of
from evit_base.versions import TRASH, Copy, Trash, Verdict, decide
from evit_jax.cipher.codec import Record, check_settings, seal, seal_original
from evit_jax.cipher.keys import OwnerKey, WrongKeyError, canonical
from evit_jax.cipher.report import DONE, Outcome, attempt
from evit_jax.cipher.sources import Photo, Source, has_photo_name, is_desktop_file
from evit_jax.cipher.stored import (
    KnownVersions,
    Unrendered,
    decrypt_file,
    header_of,
    headers_in,
    id_keeping_name,
    opaque_id,
    read_record,
    write_cipher_file,
)
from evit_jax.jpeg.folder import VIEWS, Checksums, photo_of, view_id
from evit_jax.jpeg.formats import is_named_as_picture
from evit_jax.jpeg.header import (
    DEFAULT_QUALITY,
    DEFAULT_SCHEME,
    SEALED,
    DamagedError,
    Header,
    read_file_header,
    read_header,
)
from evit_jax.jpeg.rendition import Rendition, decode, is_picture, render

MAX_VIEWS = 1000

STALE_CURE = (
    "evit decrypt --overwrite into the source brings that up to date (set your own edits aside first)"
)

ENCRYPTED, ALREADY_DONE, GIVEN_VIEWS = "encrypted", "already done", "given new views"
UNSEARCHABLE, OTHER_FILES = "sealed but not searchable", "other files sealed"
MADE_SEARCHABLE = "made searchable"

_PENDING = "pending"
_GROUP_FILES, _GROUP_BYTES = 16, 8 << 20
_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


class Settings(NamedTuple):
    """A scheme, and the quality of its renditions. Sealed files have none, so theirs is 0."""

    scheme: str
    quality: int = 0

    @classmethod
    def of(cls, header: Header) -> Self:
        return cls(header.scheme, header.quality)

    @property
    def is_sealed(self) -> bool:
        return self.scheme == SEALED

    def __str__(self) -> str:
        return f"scheme {self.scheme}" + ("" if self.is_sealed else f" and quality {self.quality}")


@dataclass(frozen=True)
class Options:
    """How to encrypt.

    Attributes:
        scheme: `sealed`; or, for keyless files, `shuffled` or `paper`, which shows outlines. By default a
            folder keeps its own, and a new one is sealed unless `search_only` or `views` needs keyless files.
        quality: A keyless file's JPEG quality. By default the folder's own, or 100.
        keep_names: Use the photos' paths as ids, which shows them to the server.
        search_only: Leave the originals out.
        views: How many altered, search-only copies of each photo to add for training.
        overwrite: Replace a cipher file that holds another photo or cannot be read, which goes to the
            folder's trash; and one whose scheme or quality is not the one given, which is erased.
    """

    scheme: str | None = None
    quality: int | None = None
    keep_names: bool = False
    search_only: bool = False
    views: int = 0
    overwrite: bool = False

    def __post_init__(self) -> None:
        scheme = DEFAULT_SCHEME if self.scheme is None else self.scheme
        check_settings(scheme, DEFAULT_QUALITY if self.quality is None else self.quality, self.search_only)
        if self.scheme == SEALED and self.views:
            raise EvitError("a view shows what a sealed file hides: drop --views, or choose another scheme")
        if not 0 <= self.views <= MAX_VIEWS:
            raise EvitError(f"--views is {self.views}: choose from 0 to {MAX_VIEWS}")

    def applied_to(self, held: Settings) -> Settings:
        """`held`, with what these options change."""
        if (scheme := self.scheme or held.scheme) == SEALED:
            return Settings(SEALED)
        return Settings(scheme, self.quality or held.quality or DEFAULT_QUALITY)


def _may_be_picture(marks: Unrendered, image_id: str, *, by_content: bool) -> bool:
    """Whether a sealed file's original is named, or else begins, as a picture. A damaged one may be."""
    path = Path(marks.folder, image_id)
    with suppress(EvitError, OSError):
        if by_content:
            return is_picture(io.BytesIO(decrypt_file(path, marks.key).data))
        return has_photo_name(read_record(path, marks.key)[1].path)
    return True


def _stored_settings(marks: Unrendered, options: Options) -> Counter[Settings]:
    """Those of a folder's files, counted until the rest could change nothing. Refuses another key's.

    A keyless folder seals what has no rendition, which says nothing of the folder. Such a file has a mark or,
    if a pull brought it, is seen to be no picture.
    """
    held, other_key, is_ours, unmarked = Counter[Settings](), None, False, []
    for image_id, header in headers_in(marks.folder):
        if header.fingerprint != marks.key.fingerprint:
            other_key = header.fingerprint
            continue
        is_ours, found = True, Settings.of(header)
        if photo_of(image_id) or (found.is_sealed and marks.has(image_id)):
            continue
        if found.is_sealed and not _may_be_picture(marks, image_id, by_content=False):
            unmarked.append(image_id)
            continue
        held[found] += 1
        if found == (options.applied_to(found) if options.scheme else Settings(SEALED)):
            break
    else:
        if any(not held or _may_be_picture(marks, image_id, by_content=True) for image_id in unmarked):
            held[Settings(SEALED)] += 1
    if other_key and not is_ours:
        raise EvitError(
            f"{marks.folder} holds cipher files under another key, {other_key.hex()}: pass that key's file "
            "as --key, or choose another output folder; evit rekey changes a folder's key"
        )
    return held


def _choose_settings(marks: Unrendered, options: Options, ids: Iterable[tuple[str, str]]) -> Settings:
    """What the new files of a folder get. Raises if the options would change its files unasked.

    Args:
        marks: Of the cipher folder, under the owner's key.
        ids: The source's paths, each with its id. They are read only if the options are not the folder's.
    """
    folder, held = marks.folder, _stored_settings(marks, options)
    needs_keyless = "--search-only" if options.search_only else "--views" if options.views else ""
    if not held:
        own = Settings(DEFAULT_SCHEME if needs_keyless else SEALED)
    elif options.scheme:
        own = max(held, key=lambda found: (found == options.applied_to(found), held[found]))
    else:
        # Where it is unclear, the folder counts as sealed.
        own = max(held, key=held.__getitem__) if len({s.scheme for s in held}) == 1 else Settings(SEALED)
    chosen = options.applied_to(own)
    if chosen.is_sealed and needs_keyless:
        raise EvitError(
            f"{folder} counts as sealed, and {needs_keyless} makes keyless files: choose another output "
            f"folder, or pass --scheme {DEFAULT_SCHEME} if you do want them there"
        )
    if held and chosen not in held and not options.overwrite and (options.scheme or not chosen.is_sealed):
        for name, image_id in ids:
            if is_named_as_picture(name) and header_of(Path(folder, image_id)) and not marks.has(image_id):
                raise EvitError(
                    f"{folder} has {own}: leave --scheme and --quality out to keep that, or add --overwrite "
                    f"to give its files {chosen}"
                )
    return chosen


class WritePlan(NamedTuple):
    """How a photo's cipher file is to be written.

    Attributes:
        replacing: There is a file at its id.
        loss: Says of that file, as in "is damaged", why it goes to the trash. Empty if nothing is lost.
        is_stale: That file holds a later version of the photo than the source does.
        earlier_form: The nonce of that file, if it holds the very same photo.
    """

    settings: Settings
    search_only: bool
    replacing: bool = True
    loss: str = ""
    is_stale: bool = False
    earlier_form: bytes = b""


def conflict_advice(*, is_stale: bool) -> str:
    """For a photo that differs from the one stored under its path."""
    stale = f"the source's is the older, and after a pull {STALE_CURE}; " if is_stale else ""
    return (
        f"{stale}if this is another photo, as from a second card, encrypt the folder above the cards; "
        "if it is an edit, evit encrypt --overwrite stores it and trashes the other"
    )


class _Planner:
    """Decides what to write for each photo of a run, whose new files get `settings`.

    It follows `evit_base.versions`, with the source as our side, but is stricter than a push in one thing.
    An edit looks just like another card's photo of that name, or a corrupted one, so it needs `--overwrite`.
    """

    def __init__(self, marks: Unrendered, checksums: Checksums, options: Options, settings: Settings) -> None:
        self._marks, self._checksums, self._options, self._settings = marks, checksums, options, settings

    def _path(self, image_id: str) -> str:
        return f"{self._marks.folder}/{image_id}"

    @cached_property
    def _recorded(self) -> KnownVersions:
        return KnownVersions(self._marks.folder, self._marks.key)

    def __call__(self, image_id: str, record: Record, picture: Callable[[], object]) -> WritePlan | None:
        """None if the file is there and intact. Raises at a conflict that `overwrite` does not settle.

        Args:
            picture: Gives nothing if the photo would get no rendition.
        """
        target, new = self._path(image_id), WritePlan(self._settings, self._options.search_only)
        if not os.path.lexists(target):
            return new._replace(replacing=False)
        try:
            header, stored = read_record(target, self._marks.key)
        except WrongKeyError:
            return self._confirm(target, new._replace(loss="was encrypted under another key"))
        except DamagedError:
            # A power cut can leave an empty file, which holds nothing to lose.
            return self._confirm(target, new._replace(loss="is damaged")) if os.path.getsize(target) else new
        except (EvitError, IsADirectoryError, FileNotFoundError):
            raise EvitError(
                f"{printable_name(target)} is in the way, and is no cipher file of this version: "
                "move it, or choose another output folder"
            ) from None
        if canonical(stored.path) != canonical(record.path):
            other = f"holds another photo, {printable_name(stored.path)}"
            return self._confirm(target, new._replace(loss=other))
        if stored.digest != record.digest:
            return self._other_version(image_id, record, stored, new)
        return new if header.is_view else self._same_photo(image_id, header, picture)

    def with_earlier_time(self, image_id: str, record: Record) -> Record:
        """`record` or, for a stale photo whose cipher file a pull has sent to the trash, that file's.

        The photo's time may differ from machine to machine, and would make a new version of an old one.
        """
        trash = Path(self._marks.folder, TRASH)
        if trash.is_dir() and self._recorded.has(image_id, record.digest):
            for batch in trash.iterdir():
                with suppress(EvitError, OSError):
                    if (before := read_record(batch / image_id, self._marks.key)[1]).digest == record.digest:
                        return record._replace(mtime_ns=before.mtime_ns)
        return record

    def _other_version(self, image_id: str, record: Record, stored: Record, new: WritePlan) -> WritePlan:
        """The version that a source was last known to have is the one agreed on."""
        agreed = [each.digest.hex() for each in (record, stored) if self._recorded.has(image_id, each.digest)]
        verdict = decide(Copy(record.digest.hex()), Copy(stored.digest.hex()), agreed)
        is_stale = verdict is Verdict.THEIRS or stored.mtime_ns > record.mtime_ns
        write = new._replace(loss="holds another photo of that name", is_stale=is_stale)
        if is_desktop_file(record.path):
            # Merely looking at a folder changes these.
            return write._replace(loss="holds an earlier state of it", is_stale=False)
        return self._confirm(self._path(image_id), write, conflict_advice(is_stale=is_stale))

    def _same_photo(self, image_id: str, header: Header, picture: Callable[[], object]) -> WritePlan | None:
        """The stored file is the last agreed version, and ours is what the options make of it."""
        options, held, target = self._options, Settings.of(header), self._path(image_id)
        awaits_rendition = header.is_sealed and self._marks.has(image_id)
        wanted = self._settings if awaits_rendition else options.applied_to(held)
        if header.is_sealed and not wanted.is_sealed and not picture():
            wanted = Settings(SEALED)
        search_only = (
            options.search_only and not wanted.is_sealed and (header.search_only or options.overwrite)
        )
        ours = Copy(repr((wanted, search_only)), wanted.is_sealed, search_only)
        is_secret = header.is_sealed and not awaits_rendition
        theirs = Copy(repr((held, header.search_only)), is_secret, header.search_only)
        if ours.version == theirs.version:
            theirs = theirs._replace(damaged=not self._is_intact(image_id, header))
        verdict = decide(ours, theirs, [theirs.version])
        write = WritePlan(wanted, search_only, earlier_form=header.nonce)
        if verdict is Verdict.EQUAL:
            return None
        if verdict is Verdict.DROPS_ORIGINAL:
            return self._confirm(target, write._replace(loss="holds the original, as the new one does not"))
        if verdict is Verdict.OURS and (wanted == held or awaits_rendition):
            return write
        return self._confirm(target, write, obstacle=f"has {held}")

    def _is_intact(self, image_id: str, header: Header) -> bool:
        """A file with no checksum, as from an earlier release, gets one if its seals verify."""
        digest = sha256_of(target := self._path(image_id))
        if expected := self._checksums.expected(image_id, header.nonce, verified=True):
            return digest == expected
        try:
            decrypt_file(target, self._marks.key)
        except DamagedError:
            return False
        self._checksums.add(image_id, header.nonce, digest)
        return True

    def _confirm(self, target: str, write: WritePlan, cure: str = "", obstacle: str = "") -> WritePlan:
        """`write`, if `--overwrite` allows it. Otherwise raises, with the conflict and its cure."""
        if self._options.overwrite:
            return write
        cure = cure or "choose another output folder, or pass --overwrite to replace it"
        raise EvitError(f"its cipher file {printable_name(target)} {obstacle or write.loss}: {cure}")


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
    write: WritePlan | None


@dataclass
class _File:
    """A file on its way through the stages. `cause` says why it has no picture, once one was asked for."""

    found: Photo
    id: str
    record: Record
    write: WritePlan | None = None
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
        self.settings = _choose_settings(self.unrendered, options, ids)
        self._plan = _Planner(self.unrendered, self._checksums, options, self.settings)

    def id_of(self, name: str) -> str:
        if self.options.keep_names:
            return id_keeping_name(self.out, self.key, name)
        return opaque_id(self.key, name)

    def __call__(self, files: Iterable[str | Photo | Outcome]) -> Iterator[Outcome]:
        """The outcome of each, in order. A file is a relative path, is in hand, or has its outcome already.

        For a small photo, a stage takes about as long as getting its code back into the processor's caches.
        So a few are decoded, then all of those rendered, and so on, which takes a quarter less time.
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
        if isinstance(found := self.source.read(given) if isinstance(given, str) else given, Outcome):
            return found
        file = _File(found, self.id_of(name), Record.of(found.data, name, found.mtime_ns))
        file.write = self._plan(file.id, file.record, file.picture)
        if file.write and not file.write.earlier_form:
            file.record = self._plan.with_earlier_time(file.id, file.record)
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

    def _write(self, file: _File, write: WritePlan) -> bool:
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
