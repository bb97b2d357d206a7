"""What every reader of a dataset's files gives, and how its members get safe and distinct names."""

import io
import itertools
import json
import lzma
import posixpath
import re
import tarfile
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from evit_base.tfrecord import masked_checksum
from evit_jax.cipher.report import FAILED, SKIPPED, Outcome
from evit_jax.cipher.sources import is_meant_as_photo, kind_of
from evit_jax.cipher.stored import kept_id
from evit_jax.errors import EvitError
from evit_jax.jpeg.header import MAX_ORIGINAL_BYTES
from evit_jax.jpeg.rendition import check_file_size, is_picture
from input_pipeline.labels import split_of, split_within

INFO, FEATURES = "dataset_info.json", "features.json"
IMAGE_FIELDS = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes")
LABEL_FIELDS = ("label", "labels", "fine_label", "cls", "class", "class_id")

_SUFFIXES = {b"\xff\xd8": ".jpg", b"\x89PNG": ".png", b"GIF8": ".gif", b"RIFF": ".webp", b"BM": ".bmp"}
# A file system takes 255 bytes a name, and a record 4,096 a path.
_LONGEST_PART, _DEEPEST = 200, 12


class Member(NamedTuple):
    """One entry of a dataset's file. `content` is its bytes, or the outcome, with no name, that it gets."""

    name: str
    content: bytes | Outcome = b""
    label: str = ""
    split: str = ""
    mtime_ns: int = 0


class Reader(Protocol):
    """One file of a dataset. A damaged one raises, when the damage is reached."""

    @property
    def path(self) -> str: ...

    @property
    def images(self) -> tuple[str, ...]:
        """A table's columns of pictures. The first is read."""
        ...

    @property
    def split(self) -> str:
        """The split that the dataset's description gives the file; empty if it has none."""
        ...

    def count(self) -> Iterable[int]:
        """Numbers that add up to its members."""
        ...

    def photos(self) -> Generator[Member, None, None]:
        """Every member, with its content."""
        ...

    def labels(self) -> Generator[Member, None, None]:
        """The same members, with their labels."""
        ...


@dataclass(frozen=True)
class TableReader:
    """What is common to the formats that have a schema, and that say how many rows a file has."""

    path: str
    rows: int
    images: tuple[str, ...]
    label: str | None
    class_names: tuple[str, ...]
    split: str

    def count(self) -> Iterable[int]:
        return [self.rows]


def choose_fields(kinds: Mapping[str, str | None]) -> tuple[tuple[str, ...], str | None]:
    """From the kind of each field: those of pictures, the most usual name first, and that of labels."""
    images = [name for name, kind in kinds.items() if kind == "Image"]
    labels = [name for name, kind in kinds.items() if name in LABEL_FIELDS or kind == "ClassLabel"]
    return _usual_first(images, IMAGE_FIELDS), next(iter(_usual_first(labels, LABEL_FIELDS)), None)


def _usual_first(fields: Sequence[str], usual: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name in (*usual, *fields) if name in fields))


def label_text(value: object, names: Sequence[str] = ()) -> str:
    """A label as a label file would hold it. Datasets mark an unlabelled photo with -1."""
    if isinstance(value, int) and 0 <= value < len(names):
        return str(names[value])
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    return "" if text == "-1" else text.encode(errors="backslashreplace").decode()


def row_member(number: int, name: str | None, photo: bytes | None, label: str, split: str = "") -> Member:
    """A table's row. One with no file name is called by its number."""
    suffix = next((suffix for start, suffix in _SUFFIXES.items() if photo and photo.startswith(start)), "")
    absent = Outcome(
        "", FAILED, "the dataset holds no bytes for it: save the dataset with its images embedded"
    )
    return Member(name or f"{number:06}{suffix}", photo or absent, label, split)


def safely_named(members: Iterable[Member]) -> Iterator[Member]:
    """Each member under a relative path that cannot climb. A repeated name gets `~` and its position."""
    taken: set[int] = set()
    for position, member in enumerate(members):
        parts = [part for part in re.split(r"[/\\]", member.name) if part not in ("", ".", "..")]
        name = "/".join(map(_fitted, parts[-_DEEPEST:])) or "unnamed"
        while (identity := hash(kept_id(name))) in taken:
            name = f"~{position}".join(posixpath.splitext(name))
        taken.add(identity)
        yield member._replace(name=name)


def _fitted(part: str) -> str:
    encoded = part.replace("\0", "_").encode(errors="backslashreplace")
    return encoded[-_LONGEST_PART:].decode(errors="ignore")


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


_BATCH_ROWS = 16
_BUFFER_BYTES = 1 << 20
_BYTES = ("binary", "large_binary", "binary_view")


@dataclass(frozen=True)
class ParquetReader(TableReader):
    has_splits: bool

    @classmethod
    def open(cls, path: str) -> Self | None:
        """None for a table with no pictures."""
        import pyarrow.parquet as pq

        with open(path, "rb") as stream, pq.ParquetFile(stream) as file:
            schema, rows = file.schema_arrow, file.metadata.num_rows
        described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        features = described.get("info", {}).get("features", {})
        kinds = {field.name: _kind(field, features.get(field.name)) for field in schema}
        images, label = choose_fields(kinds)
        names = features[label].get("names") or () if label and kinds[label] == "ClassLabel" else ()
        return cls(path, rows, images, label, tuple(names), "", "split" in kinds) if images else None

    def photos(self) -> Generator[Member, None, None]:
        import pyarrow.parquet as pq

        columns = [name for name in (self.images[0], self.label, "split" * self.has_splits) if name]
        with (
            open(self.path, "rb") as stream,
            pq.ParquetFile(
                stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            batches = file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                image = row[self.images[0]]
                name, photo = (
                    (image.get("path"), image["bytes"]) if isinstance(image, dict) else (None, image)
                )
                label = label_text(row.get(self.label), self.class_names)
                yield row_member(number, name, photo, label, split_of(label_text(row.get("split"))))

    labels = photos


def _kind(field: Any, feature: object) -> str | None:
    """Audio and video are stored as pictures are, and only the description tells them apart."""
    described = feature.get("_type") if isinstance(feature, dict) else None
    if str(field.type).startswith("struct"):
        has_bytes = any(part.name == "bytes" and str(part.type) in _BYTES for part in field.type)
        return (described or "Image") if has_bytes else None
    return "Image" if str(field.type) in _BYTES and field.name.lower() in IMAGE_FIELDS else described


# TensorFlow's example.proto and feature.proto, without the lists of floats.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Numbers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature"
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".Bytes" }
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


@cache
def _example_class() -> Any:
    from google.protobuf import descriptor_pb2, message_factory, text_format

    return message_factory.GetMessages([text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())])[
        "Example"
    ]


_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4


def first_values(record: bytes) -> dict[str, Any]:
    """The first bytes or whole number of each feature that has one."""
    return {
        entry.key: values[0]
        for entry in _example_class().FromString(record).features.feature
        if (values := entry.value.bytes_list.value or entry.value.int64_list.value)
    }


def tfrecords(path: str) -> Iterator[bytes | None]:
    """Each record, or None for one that fails its checksum."""
    with open(path, "rb") as file:
        while length := file.read(_LENGTH_BYTES):
            if file.read(_CHECKSUM_BYTES) != masked_checksum(length):
                raise ValueError("a record's length fails its checksum")
            if (size := int.from_bytes(length, "little")) > 2 * MAX_ORIGINAL_BYTES:
                raise ValueError("a record is over the limit of 1 GiB")
            record = file.read(size)
            yield record if file.read(_CHECKSUM_BYTES) == masked_checksum(record) else None


def array_records(path: str) -> Iterator[bytes | None]:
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


_FORMATS = {"tfrecord": tfrecords, "array_record": array_records}
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_NAME_FIELDS = ("file_name", "filename", "image/filename", "image/file_name")
_DAMAGED = Outcome("", FAILED, "its record fails its checksum: copy or prepare the dataset again")


@dataclass(frozen=True)
class TfdsReader(TableReader):
    file_format: str

    def photos(self) -> Generator[Member, None, None]:
        read = 0
        for record in _FORMATS[self.file_format](self.path):
            yield Member(f"record {read}", _DAMAGED) if record is None else self._member(read, record)
            read += 1
        if read != self.rows:
            raise ValueError(f"{INFO} gives it {self.rows:,} records")

    labels = photos

    def _member(self, number: int, record: bytes) -> Member:
        values = first_values(record)
        name = next((_text(values[field]) for field in _NAME_FIELDS if field in values), None)
        label = values.get(self.label or "")
        label = label_text(_text(label) if isinstance(label, bytes) else label, self.class_names)
        return row_member(number, name, values.get(self.images[0]), label)


def _text(value: bytes | int) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def tfds_readers(folder: Path) -> Iterator[TfdsReader]:
    """One for each file that the folder's description lists. None, if it describes no TFDS images."""
    if not (folder / FEATURES).is_file():
        return
    info, kinds = (
        json.loads((folder / INFO).read_bytes()),
        _kinds(json.loads((folder / FEATURES).read_bytes())),
    )
    images, label = choose_fields(kinds)
    if not images:
        return
    if (file_format := info.get("fileFormat") or "tfrecord") not in _FORMATS:
        raise EvitError(f"its records are {file_format!r}: prepare the dataset as tfrecord or array_record")
    listed = folder / f"{str(label).replace('/', '.')}.labels.txt"
    lines = listed.read_text("utf-8").split("\n") if listed.is_file() else []
    names = tuple(filter(None, map(str.strip, lines)))
    for split in info["splits"]:
        for index, rows in enumerate(lengths := split.get("shardLengths", [])):
            path = folder / _file_name(info["name"], split, file_format, index, len(lengths))
            yield TfdsReader(
                str(path), int(rows), images, label, names, split_within(split["name"]), file_format
            )


def _kinds(schema: dict[str, Any]) -> dict[str, str]:
    """The class of each feature, from any of the three ways in which TFDS has saved them."""
    content = schema.get("featuresDict") or schema["content"]
    return {
        name: (feature.get("pythonClassName") or feature["type"]).rpartition(".")[2]
        for name, feature in content.get("features", content).items()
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
