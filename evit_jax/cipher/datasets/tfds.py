"""An image dataset that TensorFlow Datasets prepared, read from its description and its records."""

import json
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evit_jax.cipher.datasets.examples import array_records, first_values, tfrecords
from evit_jax.cipher.datasets.members import (
    Member,
    TableReader,
    choose_fields,
    label_text,
    row_member,
)
from evit_jax.cipher.report import FAILED, Outcome
from evit_jax.errors import EvitError
from input_pipeline.split_words import split_within
from input_pipeline.tfds_store import FEATURES, INFO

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
