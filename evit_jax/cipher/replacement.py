"""Puts a photo and its cipher file to the rule in `evit_base.versions`, and says what is to be written.

The source is our side, and the cipher folder theirs. One thing is stricter than in a push: an edit looks
just like another card's photo of that name, or a photo that has rotted, so it too waits for `--overwrite`.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from evit_base.text import printable_name
from evit_base.trash import TRASH
from evit_base.versions import Copy, Verdict, decide
from evit_jax.cipher.codec import Record
from evit_jax.cipher.keys import WrongKeyError, canonical
from evit_jax.cipher.options import Options, Settings
from evit_jax.cipher.origins import Recorded
from evit_jax.cipher.sources import DESKTOPS_OWN
from evit_jax.cipher.stored import Unrendered, decrypt_file, read_record
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import Checksums, sha256_of
from evit_jax.jpeg.header import SEALED, DamagedError, Header

STALE_CURE = (
    "evit decrypt --overwrite into the source brings that up to date (set your own edits aside first)"
)


class Write(NamedTuple):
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


def cures_of_a_clash(*, is_stale: bool) -> str:
    """For a photo that differs from the one stored under its path."""
    stale = f"the source's is the older, and after a pull {STALE_CURE}; " if is_stale else ""
    return (
        f"{stale}if this is another photo, as from a second card, encrypt the folder above the cards; "
        "if it is an edit, evit encrypt --overwrite stores it and trashes the other"
    )


class Judge:
    """Decides for the files of one run, whose new files get `settings`."""

    def __init__(self, marks: Unrendered, checksums: Checksums, options: Options, settings: Settings) -> None:
        self._marks, self._checksums, self._options, self._settings = marks, checksums, options, settings

    @cached_property
    def _recorded(self) -> Recorded:
        return Recorded(self._marks.folder, self._marks.key)

    def __call__(self, image_id: str, record: Record, picture: Callable[[], object]) -> Write | None:
        """None if the file is there and sound. Raises at a conflict that `overwrite` does not settle.

        Args:
            picture: Gives nothing if the photo would get no rendition.
        """
        target, anew = f"{self._marks.folder}/{image_id}", Write(self._settings, self._options.search_only)
        if not os.path.lexists(target):
            return anew._replace(replacing=False)
        try:
            header, stored = read_record(target, self._marks.key)
        except WrongKeyError:
            return self._settle(target, anew._replace(loss="was encrypted under another key"))
        except DamagedError:
            # A power cut can leave an empty file, which holds nothing to lose.
            return self._settle(target, anew._replace(loss="is damaged")) if os.path.getsize(target) else anew
        except (EvitError, IsADirectoryError, FileNotFoundError):
            raise EvitError(
                f"{printable_name(target)} is in the way, and is no cipher file of this version: "
                "move it, or choose another output folder"
            ) from None
        if canonical(stored.path) != canonical(record.path):
            other = f"holds another photo, {printable_name(stored.path)}"
            return self._settle(target, anew._replace(loss=other))
        if stored.digest != record.digest:
            return self._other_version(image_id, record, stored, anew)
        return anew if header.is_view else self._same_photo(image_id, header, picture)

    def as_before(self, image_id: str, record: Record) -> Record:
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

    def _other_version(self, image_id: str, record: Record, stored: Record, anew: Write) -> Write:
        """The version that a source was last known to have is the one agreed on."""
        agreed = [each.digest.hex() for each in (record, stored) if self._recorded.has(image_id, each.digest)]
        verdict = decide(Copy(record.digest.hex()), Copy(stored.digest.hex()), agreed)
        is_stale = verdict is Verdict.THEIRS or stored.mtime_ns > record.mtime_ns
        write = anew._replace(loss="holds another photo of that name", is_stale=is_stale)
        if record.path.rpartition("/")[2].startswith(DESKTOPS_OWN):
            # Merely looking at a folder changes these.
            return write._replace(loss="holds an earlier state of it", is_stale=False)
        return self._settle(f"{self._marks.folder}/{image_id}", write, cures_of_a_clash(is_stale=is_stale))

    def _same_photo(self, image_id: str, header: Header, picture: Callable[[], object]) -> Write | None:
        """The stored file is the last agreed version, and ours is what the options make of it."""
        options, held, target = self._options, Settings.of(header), f"{self._marks.folder}/{image_id}"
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
            theirs = theirs._replace(damaged=not self._is_sound(image_id, header))
        verdict = decide(ours, theirs, [theirs.version])
        write = Write(wanted, search_only, earlier_form=header.nonce)
        if verdict is Verdict.EQUAL:
            return None
        if verdict is Verdict.DROPS_ORIGINAL:
            return self._settle(target, write._replace(loss="holds the original, as the new one does not"))
        if verdict is Verdict.OURS and (wanted == held or awaits_rendition):
            return write
        return self._settle(target, write, obstacle=f"has {held}")

    def _is_sound(self, image_id: str, header: Header) -> bool:
        """A file with no checksum, as from an earlier release, gets one if its seals verify."""
        digest = sha256_of(target := f"{self._marks.folder}/{image_id}")
        if expected := self._checksums.expected(image_id, header.nonce, verified=True):
            return digest == expected
        try:
            decrypt_file(target, self._marks.key)
        except DamagedError:
            return False
        self._checksums.add(image_id, header.nonce, digest)
        return True

    def _settle(self, target: str, write: Write, cure: str = "", obstacle: str = "") -> Write:
        if self._options.overwrite:
            return write
        cure = cure or "choose another output folder, or pass --overwrite to replace it"
        raise EvitError(f"its cipher file {printable_name(target)} {obstacle or write.loss}: {cure}")
