"""Readers of a dataset's files: WebDataset's tars, Hugging Face's Parquet files and TFDS's records.

They give labels and other fields as text. `input_pipeline.labels` says what the text means.
"""

import io
import itertools
import json
import lzma
import posixpath
import re
import sqlite3
import struct
import tarfile
import unicodedata
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import google_crc32c

from evit_base.errors import DataError, EvitError, printable_name
from evit_jax.cipher.report import FAILED, SKIPPED, Outcome
from evit_jax.cipher.sources import has_photo_name, skipped
from evit_jax.jpeg.header import MAX_ORIGINAL_BYTES
from evit_jax.jpeg.rendition import check_file_size, is_picture
from input_pipeline.labels import Meanings, is_named_as_split, split_of, tidy

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
INFO, FEATURES = "dataset_info.json", "features.json"

_IMAGE_FIELDS = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes")
_LABEL_FIELDS = ("label", "labels", "fine_label", "cls", "class", "class_id")
_NAME_FIELDS = ("file_name", "filename", "image/filename", "image/file_name")
_SUFFIXES = {b"\xff\xd8": ".jpg", b"\x89PNG": ".png", b"GIF8": ".gif", b"RIFF": ".webp", b"BM": ".bmp"}
# Enough of any other field to tell whether it is a split.
_LONGEST_FIELD = 41
_NO_BYTES = Outcome("", FAILED, "the dataset holds no bytes for it: save it with its images embedded")


class Member(NamedTuple):
    """One entry of a dataset's file.

    Attributes:
        content: Its bytes or, if it is skipped or has failed, its outcome.
        is_declared: Whether the label is a name from the dataset's list of classes.
        fields: What else is said of it, by lower-cased name. None for what is known to be no photo.
        is_orphan: Whether it is a label that belongs to no photo of its file.
    """

    name: str
    content: bytes | Outcome = b""
    mtime_ns: int = 0
    label: str = ""
    is_declared: bool = False
    fields: Mapping[str, str] | None = None
    is_orphan: bool = False


def _text(value: object) -> str:
    """A value as a label file would hold it. A list is no label."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if value is None or isinstance(value, list | dict):
        return ""
    return tidy(str(value)).encode(errors="backslashreplace").decode()


_DAMAGE = (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError)
_LARGEST_SIDECAR = 1 << 24
_LATEST_SECOND = 1 << 33
_OTHER_LABELS = "or use --no-labels, or --labels with a split or --split-column none"
_NO_PICTURES = (".txt", ".xml", ".npy", ".npz", ".pth", ".pyd", ".pkl", ".pickle")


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
    """A damaged file raises when the damage is reached, here and in the other readers."""

    path: str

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

    def names(self) -> Iterator[Member]:
        return (Member(info.name) for _, info in self._entries())

    def labels(self, meanings: Meanings, labelled: bool) -> Iterator[Member]:
        """The members, each photo with what its sidecars say, wherever in the file those lie."""
        # A database with no name lies on disk, and is gone once closed.
        with closing(sqlite3.connect("")) as table:
            samples, damage = _Samples(self.path, meanings, table, labelled), None
            try:
                for archive, info in self._entries():
                    samples.add(archive, info)
            except _DAMAGE as error:
                damage = error
            yield from samples.members(is_whole=damage is None)
        if damage:
            raise damage


def _read(archive: tarfile.TarFile, info: tarfile.TarInfo) -> bytes:
    return file.read() if (file := archive.extractfile(info)) else b""


def _content(archive: tarfile.TarFile, info: tarfile.TarInfo) -> bytes | Outcome:
    """As in a folder, a picture is what is named as one or begins as one."""
    if not info.isfile():
        return Outcome("", SKIPPED, "links and special files")
    if has_photo_name(info.name):
        try:
            check_file_size(info.size)
        except EvitError as error:
            return Outcome("", FAILED, str(error))
        return _read(archive, info)
    if info.size <= MAX_ORIGINAL_BYTES and is_picture(io.BytesIO(content := _read(archive, info))):
        return content
    return skipped(info.name)


class _Entry(NamedTuple):
    """A tar's member, under its normal name. A sidecar has a `key`, and `fields` unless it cannot be read."""

    position: int
    name: str
    is_photo: bool
    key: str = ""
    fields: dict[str, str] | None = None


class _Samples:
    """Pairs a tar's photos with their sidecars, by name. It sorts on disk, so memory stays flat.

    WebDataset's key is a name up to its first dot. If a tar has `a.1.jpg` with `a.1.cls`, its keys hold dots.
    """

    def __init__(self, path: str, meanings: Meanings, table: sqlite3.Connection, labelled: bool) -> None:
        self._path, self._table, self._positions = path, table, itertools.count()
        # The number in a `.cls` tells apart two classes to which a `.json` gives one name.
        self._labels = [meanings.label_column] if meanings.label_column else ["cls", *_LABEL_FIELDS]
        self._sidecars = ("json", meanings.split_column, *(self._labels if labelled else ()))
        self._may_have_dots = False
        table.execute("CREATE TABLE entries (position INTEGER PRIMARY KEY, family, normal, name, entry)")
        table.execute("CREATE INDEX families ON entries (family, normal)")
        table.execute("CREATE TABLE found (position INTEGER PRIMARY KEY, member)")

    def add(self, archive: tarfile.TarFile, info: tarfile.TarInfo) -> None:
        name = _normal(info.name)
        # `a.cls.txt` is read as `a.cls`.
        key, _, field = (name[:-4] if name.lower().endswith(".txt") else name).rpartition(".")
        field, is_macs = field.lower(), posixpath.basename(name).startswith("._")
        is_field = field in self._sidecars or is_named_as_split(field)
        if is_field and not is_macs and "/" not in field and posixpath.basename(key):
            entry = _Entry(next(self._positions), name, False, key, self._sidecar(archive, info, field))
            self._may_have_dots |= len(_keys_of(key)) > 1
        else:
            is_photo = info.isfile() and not is_macs and not name.lower().endswith(_NO_PICTURES)
            entry = _Entry(next(self._positions), name, is_photo)
        row = entry.position, _family(name), json.dumps(name), json.dumps(info.name), json.dumps(entry)
        self._table.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", row)

    def _sidecar(self, archive: tarfile.TarFile, info: tarfile.TarInfo, field: str) -> dict[str, str] | None:
        if info.islnk() or info.issym():
            # tar stores the second of two hard links as a link, and equal labels are often linked.
            target = _normal(posixpath.join(posixpath.dirname(info.name) * info.issym(), info.linkname))
            query = "SELECT entry FROM entries WHERE family = ? AND normal = ? ORDER BY position DESC"
            row = self._table.execute(query, (_family(target), json.dumps(target))).fetchone()
            return _Entry(*json.loads(row[0])).fields if row else None
        if info.size > _LARGEST_SIDECAR:
            return None
        content = _read(archive, info)
        try:
            text = content.decode(json.detect_encoding(content), "backslashreplace")
            values = json.loads(text or "{}") if field == "json" else {field: text}
        except (ValueError, RecursionError):
            return None
        pairs = values.items() if isinstance(values, dict) else ()
        texts = ((name.strip().lower(), _text(value)) for name, value in pairs)
        return {name: text if name in self._labels else text[:_LONGEST_FIELD] for name, text in texts}

    def _families(self) -> Iterator[list[_Entry]]:
        """The entries whose names agree up to the first dot."""
        rows = self._table.execute("SELECT family, entry FROM entries ORDER BY family, position")
        for _, family in itertools.groupby(rows, lambda row: row[0]):
            yield [_Entry(*json.loads(entry)) for _, entry in family]

    def members(self, is_whole: bool) -> Iterator[Member]:
        """In the tar's order. Unless it `is_whole`, a label's photo may lie beyond the damage."""
        has_dots = self._may_have_dots and any(map(_has_dotted_key, self._families()))
        for family in self._families():
            sidecars_of = _pair(family, has_dots)
            found: dict[int, tuple[dict[str, str] | None, bool]] = {}
            claimed = {name for names in sidecars_of.values() for name in names}
            for entry in family:
                if is_whole and entry.fields and entry.name not in claimed:
                    found[entry.position] = None, not entry.fields.keys().isdisjoint(self._labels)
            found |= {position: (fields, False) for position, fields in self._fields(family, sidecars_of)}
            rows = ((position, json.dumps(member)) for position, member in found.items())
            self._table.executemany("INSERT INTO found VALUES (?, ?)", rows)
        query = "SELECT name, member FROM entries LEFT JOIN found USING (position) ORDER BY position"
        for name, member in self._table.execute(query):
            fields, is_orphan = json.loads(member) if member else (None, False)
            labels = [fields.pop(field, "") for field in self._labels] if fields else []
            yield Member(
                json.loads(name), label=next(filter(None, labels), ""), fields=fields, is_orphan=is_orphan
            )

    def _fields(
        self, family: Sequence[_Entry], sidecars_of: Mapping[str, list[str]]
    ) -> Iterator[tuple[int, dict[str, str]]]:
        """By each photo's position. Joined tars repeat their keys, and the nth photo has the nth sidecar."""
        photos = [entry for entry in family if entry.is_photo]
        copies, uses = Counter(photo.name for photo in photos), Counter[tuple[str, str]]()
        sharing = Counter(sidecar for photo in photos for sidecar in sidecars_of[photo.name])
        versions_of: dict[str, list[dict[str, str] | None]] = {}
        for entry in family:
            versions_of.setdefault(entry.name, []).append(entry.fields)
        for photo in photos:
            fields: dict[str, str] = {}
            for sidecar in sidecars_of[photo.name]:
                versions, nth = versions_of[sidecar], 0
                if versions[1:] and len(versions) in (copies[photo.name], sharing[sidecar]):
                    counted = sidecar, photo.name * (len(versions) == copies[photo.name])
                    nth, uses[counted] = uses[counted] % len(versions), uses[counted] + 1
                elif copies[photo.name] > 1 or versions.count(versions[0]) < len(versions):
                    raise DataError(
                        f"{self._path} holds {printable_name(photo.name)} and {printable_name(sidecar)} "
                        f"different numbers of times: give each sample a key of its own, {_OTHER_LABELS}"
                    )
                if (values := versions[nth]) is None:
                    raise DataError(
                        f"{self._path}: {printable_name(sidecar)} cannot be read: mend it, {_OTHER_LABELS}"
                    )
                fields |= {field: text for field, text in values.items() if not fields.get(field)}
            yield photo.position, fields


def _has_dotted_key(family: Sequence[_Entry]) -> bool:
    keys = {entry.key for entry in family if entry.key}
    return any(key in keys for entry in family if entry.is_photo for key in _keys_of(entry.name)[:-1])


def _pair(family: Sequence[_Entry], has_dots: bool) -> dict[str, list[str]]:
    """Each photo's sidecars: those of its own key, or else of a shorter one that no photo owns."""
    sidecars = {entry.name: entry.key for entry in family if entry.key}
    photos = {entry.name: _keys_of(entry.name) for entry in family if entry.is_photo}
    if not has_dots:
        return {photo: list(sidecars) for photo in photos}
    by_key: dict[str, list[str]] = {}
    for name, key in sidecars.items():
        by_key.setdefault(key, []).append(name)
    shared = by_key.keys() - {key for keys in photos.values() for key in keys[:2]}
    return {
        photo: [name for key in keys[:2] for name in by_key.get(key, ())]
        or next((by_key[key] for key in keys if key in shared), [])
        for photo, keys in photos.items()
    }


def _family(name: str) -> bytes:
    folder, base = posixpath.split(name)
    return f"{folder}/{base.partition('.')[0]}".encode(errors="surrogateescape")


def _normal(name: str) -> str:
    return posixpath.normpath("/" + unicodedata.normalize("NFC", name).lstrip("/"))[1:]


def _keys_of(name: str) -> list[str]:
    """`name`, and what is left of it as each ending comes off, of eight at most."""
    keys = [name]
    while len(keys) <= 8 and (dot := keys[-1].rfind(".")) > name.rfind("/") + 1:
        keys.append(name[:dot])
    return keys


@dataclass(frozen=True)
class TableReader(ABC):
    """What is common to the formats that have a schema, and that say how many rows a file has.

    Attributes:
        kinds: Each field's class, such as `Image` or `ClassLabel`, or `Value` for any other single value.
        class_names: Those of each `ClassLabel` that has them.
    """

    path: str
    rows: int
    kinds: Mapping[str, str]
    class_names: Mapping[str, Sequence[str]]

    @property
    def images(self) -> tuple[str, ...]:
        """The fields of pictures, the most usual name first. That one is read."""
        images = [name for name, kind in self.kinds.items() if kind == "Image"]
        return tuple(dict.fromkeys(name for name in (*_IMAGE_FIELDS, *images) if name in images))

    @abstractmethod
    def _read(self, fields: Sequence[str]) -> Iterator[tuple[Member, Mapping[str, object]]]:
        """Each row, and its values of `fields`."""

    def count(self) -> Iterable[int]:
        return [self.rows]

    def photos(self) -> Generator[Member, None, None]:
        yield from (member for member, _ in self._read([]))

    names = photos

    def labels(self, meanings: Meanings, labelled: bool) -> Iterator[Member]:
        fields = [name for name, kind in self.kinds.items() if kind in ("Value", "ClassLabel")]
        column = self._label_column(fields, meanings) if labelled else None
        fields = [name for name in fields if labelled or name.lower() not in _LABEL_FIELDS]
        names = {name: _distinct(self.class_names.get(name, ())) for name in fields}
        classes = set(names[column].values()) if column else set()
        for member, row in self._read(fields):
            texts = {name: _text(row.get(name)) for name in fields}
            label = texts.pop(column or "", "")
            if column and label in names[column] and label not in meanings.missing:
                label = names[column][label]
            elif classes and re.fullmatch("-[0-9]+", label):
                label = "#N/A"
            elif classes and label.isdecimal() and label not in (*meanings.missing, *meanings.real):
                raise DataError(
                    f"{self.path} names {len(classes):,} classes, and has the label {label}: "
                    "say what that is, with --missing-label or --real-label"
                )
            others = {
                name.lower(): names[name].get(text, text)[:_LONGEST_FIELD] for name, text in texts.items()
            }
            yield member._replace(label=label, is_declared=label in classes, fields=others)

    def _label_column(self, fields: Sequence[str], meanings: Meanings) -> str | None:
        by_name = {name.lower(): name for name in fields}
        if chosen := meanings.label_column:
            if chosen not in by_name:
                raise DataError(f"{self.path} has no column {chosen!r}: choose one of {', '.join(fields)}")
            return by_name[chosen]
        usual = [by_name[name] for name in _LABEL_FIELDS if name in by_name]
        others = [
            name
            for name in fields
            if self.kinds[name] == "ClassLabel"
            and not (is_named_as_split(name.lower()) or name.lower() == meanings.split_column)
            and not all(map(split_of, self.class_names.get(name) or [""]))
        ]
        if not usual and others[1:]:
            raise DataError(f"{self.path} has classes in {', '.join(others)}: choose one with --label-column")
        return next(iter(usual + others), None)


def _distinct(names: Sequence[str]) -> dict[str, str]:
    """The name of each class number. Two that share one, as ImageNet's cranes do, keep their numbers."""
    texts = list(map(_text, names))
    counts = Counter(texts)
    return {
        str(number): text if text and counts[text] == 1 else f"{text} (class {number})".strip()
        for number, text in enumerate(texts)
    }


def _row_member(number: int, name: str | None, photo: bytes | None) -> Member:
    """A table's row. One with no file name is called by its number."""
    suffix = next((suffix for start, suffix in _SUFFIXES.items() if photo and photo.startswith(start)), "")
    return Member(name or f"{number:06}{suffix}", photo or _NO_BYTES)


_BATCH_ROWS = 16
_BUFFER_BYTES = 1 << 20
_BYTES = ("binary", "large_binary", "binary_view")


class ParquetReader(TableReader):
    @classmethod
    def open(cls, path: str) -> Self:
        import pyarrow.parquet as pq

        with open(path, "rb") as stream, pq.ParquetFile(stream) as file:
            schema, rows = file.schema_arrow, file.metadata.num_rows
        described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        features = described.get("info", {}).get("features") or {}
        kinds = {field.name: _kind(field, features.get(field.name)) for field in schema}
        names = {
            name: features[name].get("names") or () for name, kind in kinds.items() if kind == "ClassLabel"
        }
        return cls(path, rows, kinds, names)

    def named_as(self, other: TableReader) -> Self:
        """With the class names of `other` where it has none, as when pandas has rewritten one file."""
        shared = {name: names for name, names in other.class_names.items() if self.kinds.get(name) == "Value"}
        kinds = {**self.kinds, **dict.fromkeys(shared, "ClassLabel")}
        return replace(self, kinds=kinds, class_names={**self.class_names, **shared})

    def _read(self, fields: Sequence[str]) -> Iterator[tuple[Member, Mapping[str, object]]]:
        import pyarrow.parquet as pq

        column = self.images[0]
        with (
            open(self.path, "rb") as stream,
            pq.ParquetFile(
                stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            batches = file.iter_batches(_BATCH_ROWS, columns=[column, *fields], use_threads=False)
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                image = row[column] if isinstance(row[column], dict) else {"bytes": row[column]}
                yield _row_member(number, image.get("path"), image["bytes"]), row


def _kind(field: Any, feature: object) -> str:
    """Audio and video are stored as pictures are, and only the description tells them apart."""
    import pyarrow as pa

    described, kind = feature.get("_type") if isinstance(feature, dict) else None, field.type
    if pa.types.is_struct(kind):
        has_bytes = any(part.name == "bytes" and str(part.type) in _BYTES for part in kind)
        return (described or "Image") if has_bytes else ""
    if str(kind) in _BYTES and field.name.lower() not in (*_LABEL_FIELDS, "split"):
        return "Image" if field.name.lower() in _IMAGE_FIELDS else ""
    return "" if pa.types.is_nested(kind) or pa.types.is_temporal(kind) else described or "Value"


# TensorFlow's example.proto and feature.proto.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Numbers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type {
  name: "Feature"
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".Bytes" }
  field { name: "float_list" number: 2 type: TYPE_MESSAGE type_name: ".Floats" }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".Numbers" }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Entry" }
}
message_type {
  name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" }
}
"""
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_DAMAGED = Outcome("", FAILED, "its record fails its checksum: copy or prepare the dataset again")


@cache
def _example_class() -> Any:
    """`tf.train.Example`, without TensorFlow."""
    from google.protobuf import descriptor_pb2, message_factory, text_format

    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["Example"]


def masked_checksum(data: bytes) -> bytes:
    """The four bytes that follow `data` in a TFRecord's frame."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _tfrecords(path: str) -> Iterator[bytes | None]:
    """Each record, or None for one that fails its checksum."""
    with open(path, "rb") as file:
        while length := file.read(_LENGTH_BYTES):
            if file.read(_CHECKSUM_BYTES) != masked_checksum(length):
                raise ValueError("a record's length fails its checksum")
            if (size := int.from_bytes(length, "little")) > 2 * MAX_ORIGINAL_BYTES:
                raise ValueError("a record is over the limit of 1 GiB")
            record = file.read(size)
            yield record if file.read(_CHECKSUM_BYTES) == masked_checksum(record) else None


def _array_records(path: str) -> Iterator[bytes | None]:
    """Each record."""
    from array_record.python.array_record_module import ArrayRecordReader

    # ArrayRecord would not tell a file that may not be read from a damaged one.
    open(path, "rb").close()
    reader = ArrayRecordReader(path, "readahead_buffer_size:0")
    try:
        for _ in range(reader.num_records()):
            yield reader.read()
    finally:
        reader.close()


_FORMATS = {"tfrecord": _tfrecords, "array_record": _array_records}


@dataclass(frozen=True)
class TfdsReader(TableReader):
    """`split` is the name that the description lists the file under."""

    split: str
    file_format: str

    def _read(self, fields: Sequence[str]) -> Iterator[tuple[Member, Mapping[str, object]]]:
        read, column = 0, self.images[0]
        for read, record in enumerate(_FORMATS[self.file_format](self.path), 1):
            if record is None:
                yield Member(f"record {read - 1}", _DAMAGED), {}
                continue
            row = {}
            for entry in _example_class().FromString(record).features.feature:
                lists = entry.value.bytes_list, entry.value.int64_list, entry.value.float_list
                if len(values := [value for each in lists for value in each.value]) == 1:
                    row[entry.key] = values[0]
            name = next((row[field] for field in _NAME_FIELDS if field in row), "")
            name = name.decode(errors="backslashreplace") if isinstance(name, bytes) else str(name)
            yield _row_member(read - 1, name, row.get(column)), row
        if read != self.rows:
            raise ValueError(f"{INFO} gives it {self.rows:,} records")


def tfds_readers(folder: Path) -> Iterator[TfdsReader]:
    """One for each file that the folder's description lists. None, if it describes no TFDS images."""
    if not (folder / FEATURES).is_file():
        return
    info = json.loads((folder / INFO).read_bytes())
    kinds = _kinds(json.loads((folder / FEATURES).read_bytes()))
    if "Image" not in kinds.values():
        return
    if (file_format := info.get("fileFormat") or "tfrecord") not in _FORMATS:
        raise EvitError(f"its records are {file_format!r}: prepare the dataset as tfrecord or array_record")
    names = {
        name: list(filter(None, map(str.strip, listed.read_text("utf-8").split("\n"))))
        for name in kinds
        if (listed := folder / f"{name.replace('/', '.')}.labels.txt").is_file()
    }
    for split in info["splits"]:
        for index, rows in enumerate(lengths := split.get("shardLengths", [])):
            path = folder / _file_name(info["name"], split, file_format, index, len(lengths))
            yield TfdsReader(str(path), int(rows), kinds, names, split["name"], file_format)


def _kinds(schema: dict[str, Any]) -> dict[str, str]:
    """The class of each feature, from any of the three ways in which TFDS has saved them."""
    content = schema.get("featuresDict") or schema["content"]
    classes = {
        name: (feature.get("pythonClassName") or feature["type"]).rpartition(".")[2]
        for name, feature in content.get("features", content).items()
    }
    return {
        name: "Value" if kind in ("Text", "Tensor", "Scalar", "Optional") else kind
        for name, kind in classes.items()
    }


def _file_name(dataset: str, split: dict[str, Any], file_format: str, index: int, count: int) -> str:
    values = {
        "DATASET": dataset,
        "SPLIT": split["name"],
        "FILEFORMAT": file_format,
        "SHARD_INDEX": f"{index:05}",
        "NUM_SHARDS": f"{count:05}",
        "SHARD_X_OF_Y": f"{index:05}-of-{count:05}",
    }
    name = re.sub(r"\{(\w+)\}", lambda match: values[match[1]], split.get("filepathTemplate") or _TEMPLATE)
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise EvitError(f"it lists {name!r}, which is outside its folder: do not trust this dataset")
    return name
