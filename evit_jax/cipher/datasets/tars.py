"""WebDataset's tar files, in which the members of a sample are neighbours that differ in their endings."""

import io
import itertools
import json
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from evit_jax.cipher.datasets.members import LABEL_FIELDS, Member, label_text
from evit_jax.cipher.report import FAILED, SKIPPED, Outcome
from evit_jax.cipher.sources import is_meant_as_photo, kind_of
from evit_jax.errors import EvitError
from evit_jax.jpeg.header import MAX_ORIGINAL_BYTES
from evit_jax.jpeg.rendition import check_file_size, is_picture
from input_pipeline.split_words import split_of

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

_TEXT_FIELDS = (*LABEL_FIELDS, "split")
_DAMAGE = (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError)
_LARGEST_SIDECAR = 1 << 20
_LATEST_SECOND = 1 << 33


class _CheckedInfo(tarfile.TarInfo):
    """`tarfile` takes a damaged header for the end of the archive, and would drop the rest in silence."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from None


@dataclass(frozen=True)
class TarReader:
    path: str
    images: tuple[str, ...] = ()
    split: str = ""

    def _entries(self) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
        # Reading on past the end marks takes in archives that were joined with cat.
        with tarfile.open(self.path, tarinfo=_CheckedInfo, ignore_zeros=True, encoding="utf-8") as archive:
            end = 0
            while info := archive.next():
                # It would keep every header that it has read.
                archive.members.clear()  # type: ignore[attr-defined]
                end = archive.offset
                if not info.isdir():
                    yield archive, info
            if archive.offset == end:
                raise tarfile.ReadError("it has no end mark")

    def count(self) -> Iterable[int]:
        return (1 for _ in self._entries())

    def photos(self) -> Generator[Member, None, None]:
        for archive, info in self._entries():
            seconds = int(info.mtime) if 0 < info.mtime < _LATEST_SECOND else 0
            yield Member(info.name, _content(archive, info), mtime_ns=seconds * 10**9)

    def labels(self) -> Generator[Member, None, None]:
        for _, sample in itertools.groupby(self._entries(), lambda entry: _key_and_ending(entry[1])[0]):
            names, fields = [], dict[str, object]()
            # The last sample before any damage keeps its label. `photos` reports the damage.
            with suppress(*_DAMAGE):
                for archive, info in sample:
                    names.append(info.name)
                    fields |= _fields(archive, info)
            label = next(filter(None, (label_text(fields.get(name)) for name in LABEL_FIELDS)), "")
            for name in names:
                yield Member(name, label=label, split=split_of(label_text(fields.get("split"))))


def _key_and_ending(info: tarfile.TarInfo) -> tuple[str, str]:
    folder, base = posixpath.split(info.name)
    stem, _, ending = base.partition(".")
    return f"{folder}/{stem}", ending.lower()


def _read(archive: tarfile.TarFile, info: tarfile.TarInfo) -> bytes:
    return file.read() if (file := archive.extractfile(info)) else b""


def _content(archive: tarfile.TarFile, info: tarfile.TarInfo) -> bytes | Outcome:
    """As in a folder, a picture is what is named as one or begins as one."""
    if not info.isfile():
        return Outcome("", SKIPPED, "links and special files")
    base = posixpath.basename(info.name)
    if is_meant_as_photo(base):
        try:
            check_file_size(info.size)
        except EvitError as error:
            return Outcome("", FAILED, str(error))
        return _read(archive, info)
    if info.size <= MAX_ORIGINAL_BYTES and is_picture(io.BytesIO(content := _read(archive, info))):
        return content
    return Outcome("", SKIPPED, kind_of(base))


def _fields(archive: tarfile.TarFile, info: tarfile.TarInfo) -> dict[str, object]:
    """What a sidecar says of its sample."""
    ending = _key_and_ending(info)[1].removesuffix(".txt")
    if not info.isfile() or info.size > _LARGEST_SIDECAR:
        return {}
    if ending in _TEXT_FIELDS:
        return {ending: _read(archive, info).decode("utf-8-sig", "backslashreplace")}
    if ending == "json":
        with suppress(ValueError, RecursionError):
            if isinstance(described := json.loads(_read(archive, info)), dict):
                return {name: described[name] for name in _TEXT_FIELDS if name in described}
    return {}
