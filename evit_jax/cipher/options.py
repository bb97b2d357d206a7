"""The options of `evit encrypt`, and the scheme and quality that they come to in a given folder."""

import io
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from evit_jax.cipher.codec import check_settings
from evit_jax.cipher.sources import is_meant_as_photo
from evit_jax.cipher.stored import Unrendered, decrypt_file, header_of, headers_in, read_record
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import photo_of
from evit_jax.jpeg.formats import is_named_as_picture
from evit_jax.jpeg.header import DEFAULT_QUALITY, DEFAULT_SCHEME, SEALED, Header
from evit_jax.jpeg.rendition import is_picture

MAX_VIEWS = 1000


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
        return is_meant_as_photo(read_record(path, marks.key)[1].path.rpartition("/")[2])
    return True


def _held_settings(marks: Unrendered, options: Options) -> Counter[Settings]:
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


def choose_settings(marks: Unrendered, options: Options, ids: Iterable[tuple[str, str]]) -> Settings:
    """What the new files of a folder get. Raises if the options would change its files unasked.

    Args:
        marks: Of the cipher folder, under the owner's key.
        ids: The source's paths, each with its id. They are read only if the options are not the folder's.
    """
    folder, held = marks.folder, _held_settings(marks, options)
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
