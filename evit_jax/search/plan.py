"""Compares cipher files with an index, and decides what each may replace. It changes nothing."""

import logging
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from tqdm import tqdm

from evit_base.text import printable
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import CipherFiles, check_id
from evit_jax.jpeg.header import Header
from evit_jax.models.model import Model
from evit_jax.search.bad_files import BadFiles
from evit_jax.search.collection import Collection, check_quality
from evit_jax.search.database import Entry
from evit_jax.search.protocol import ConflictError, is_garbled, peek, refuse_view, version_of
from evit_jax.search.soundness import sha256_of, state_of
from input_pipeline.records import Tags

logger = logging.getLogger(__name__)

_CURE = "so it was kept: add --overwrite to replace it"


class Copy(NamedTuple):
    """A file to store: its version, the one that it replaces, and its digest if it mends a stored copy."""

    version: str
    replaces: str
    mends: str | None = None


@dataclass
class Plan:
    """What to do, by id.

    Attributes:
        refer: To embed, and leave where they are.
        unchanged: Their versions.
        moved: Unchanged, but in another folder than the index noted.
        digests: Of stored copies that have no recorded digest, and equal their sources.
        now_sealed: Entries to drop, because their files can no longer be searched.
        copied: What still holds of the folder's record.
        sealed: How many sealed files are passed over.
    """

    refer: dict[Tags, dict[str, Entry]] = field(default_factory=dict)
    copy: dict[str, Copy] = field(default_factory=dict)
    unchanged: dict[str, str] = field(default_factory=dict)
    moved: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
    now_sealed: list[str] = field(default_factory=list)
    copied: dict[str, str] = field(default_factory=dict)
    sealed: int = 0


class Planner:
    """Makes one plan. `index` is None if there is none yet, and the options are `update_index`'s."""

    def __init__(
        self, files: CipherFiles, index: Collection | None, model: Model, *, copy: bool, overwrite: bool
    ) -> None:
        self._files, self._index, self._copy, self._overwrite = files, index, copy, overwrite
        self._folder, self._check_model = files.folder.resolve(), cache(model.check_features)
        self._tags, self._plan = index.tags if index else Tags(), Plan()

    def plan(self, photos: list[str], copied: dict[str, str], fail: BadFiles) -> Plan:
        """`copied` has the version of each file when this folder and the index's store last agreed on it."""
        changed: list[tuple[Collection, Entry, Header]] = []
        for image in tqdm(photos, desc="comparing", unit="file", disable=None, leave=False, delay=1):
            try:
                header = self._header(image)
                if not self._index or not (entry := self._index.entry(image)):
                    self._take(image, header, "")
                elif header.is_sealed and not self._copy and not self._index.has_vector(image):
                    self._plan.sealed += 1
                elif entry.version != version_of(header):
                    changed.append((self._index, entry, header))
                else:
                    self._keep(self._index, entry, header)
            except (EvitError, OSError) as error:
                fail(image, error)
        copied = self._plan.copied = self._still_ours(photos, copied)
        for index, entry, header in changed:
            try:
                self._check_replacing(index, entry, header, copied.get(entry.id))
                self._take(entry.id, header, entry.version)
            except ConflictError as error:
                fail(entry.id, error)
        return self._plan

    def _header(self, image: str) -> Header:
        header = peek(self._files.path(check_id(image)), whole=self._copy)
        if not header.is_sealed:
            refuse_view(header)
            self._check_model(tags := Tags(header.scheme, header.quality))
            check_quality(self._tags, tags)
            self._tags = self._tags if self._tags.quality else tags
        return header

    def _take(self, image: str, header: Header, replaces: str) -> None:
        if self._copy:
            self._plan.copy[image] = Copy(version_of(header), replaces)
        elif header.is_sealed:
            self._plan.sealed += 1
            self._plan.now_sealed += [image] if replaces else []
        else:
            entry = Entry(image, folder=self._folder).described(header)
            self._plan.refer.setdefault(Tags(header.scheme, header.quality), {})[image] = entry

    def _keep(self, index: Collection, entry: Entry, header: Header) -> None:
        """For a file that the index has at this version."""
        waiting = not header.is_sealed and not index.has_vector(entry.id)
        if not entry.stored and (self._copy or waiting):
            self._take(entry.id, header, entry.version)
        elif (self._copy or waiting) and (digest := self._mending(index, entry, waiting)):
            self._plan.copy[entry.id] = Copy(entry.version, entry.version, digest)
        else:
            self._plan.unchanged[entry.id] = entry.version
            if not entry.stored and entry.folder != self._folder:
                self._plan.moved.append(entry.id)

    def _mending(self, index: Collection, entry: Entry, waiting: bool) -> str | None:
        """The SHA-256 of our file, if it is to take the place of the stored copy."""
        found = state_of(entry, index.file_of(entry), read=True).found
        with self._files.path(entry.id).open("rb") as file:
            ours = sha256_of(file)
        if ours == (entry.sha256 or found or ours):
            if ours != found or waiting:
                return ours
            self._plan.digests |= {} if entry.sha256 else {entry.id: ours}
            return None
        if not entry.sha256:
            cause = "it differs from the index's copy, and no digest tells which is damaged"
        elif found == entry.sha256:
            cause = (
                "it differs from the index's copy, which is as it arrived, so this one is probably damaged"
            )
        else:
            cause = "the index's copy is damaged, but this file is not what the index was given either"
        if not self._overwrite:
            raise ConflictError(f"{cause}: restore it, or if evit verify passes it, add --overwrite")
        logger.warning("warning: %s: %s; the copy goes to the trash", printable(entry.id), cause)
        return ours

    def _still_ours(self, photos: list[str], copied: dict[str, str]) -> dict[str, str]:
        """Whatever later comes under the id of a file that has left the folder is another photo."""
        if self._files.only is not None or not self._files.is_whole:
            return copied
        left = {image: copied[image] for image in photos if image in copied}
        # A folder that has lost some files and kept none was emptied, and filled from another card.
        return left if len(left) == len(copied) or left.keys() & self._plan.unchanged.keys() else {}

    def _check_replacing(self, index: Collection, entry: Entry, header: Header, copied: str | None) -> None:
        """Raises unless the file that has `header` may take the place of another version."""
        if self._overwrite or (not entry.stored and entry.folder in (self._folder, None)):
            return
        held, name = state_of(entry, index.file_of(entry)), printable(entry.id)
        if not entry.stored:
            other = printable(str(entry.folder))
            if self._copy and held.found != "":
                raise ConflictError(f"the index has another file under this id, in {other}, {_CURE}")
            logger.warning("warning: %s now takes the place of the file that was indexed in %s", name, other)
        elif is_garbled(version_of(header), entry.version):
            raise ConflictError(
                f"its header is damaged, unless evit verify shows that the index's is, {_CURE}"
            )
        elif header.search_only and not held.search_only:
            raise ConflictError(f"this is only a rendition and the index holds an original, {_CURE}")
        elif copied == entry.version:
            return
        elif copied == version_of(header):
            raise ConflictError(f"the index's file has changed since this one was copied, {_CURE}")
        elif held.search_only and not header.search_only:
            logger.warning("warning: %s now takes the place of a rendition from elsewhere", name)
        else:
            raise ConflictError(
                f"the index holds another file under this id, which may be another photo, {_CURE}"
            )
