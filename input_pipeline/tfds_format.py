"""The files and records of a TFDS dataset, made without importing TFDS or TensorFlow.

Those take seconds to import, as long as it takes to extract ten thousand images. The tests hold what is
written here to what TFDS itself writes and reads.
"""

import json
import re
from collections.abc import Sequence

import numpy as np

from input_pipeline.parts import RUN_PATTERN
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Features
from input_pipeline.shards import Shard

INFO = "dataset_info.json"
FEATURES = "features.json"
CATALOGUE = "catalogue"
TEXT_FIELDS = ("id", "label", "split", "photo")
# Under the usual limit of 1,024 open files.
MAX_OPEN_FILES = 512
_NAME = "evit_features"
_LENGTHS_BYTES = BLOCKS * LENGTHS
_HUFFMAN_BYTES = HUFFMAN * 4

#: Matches the name of a file of records or of a catalogue, and gives its run.
OWN_FILE = re.compile(
    rf"(?:{_NAME}-train|{CATALOGUE})-({RUN_PATTERN})(?:\.array_record)?-\d{{5}}-of-\d{{5}}(?:\.npz)?$"
)


def records_name(run: str, file: Shard) -> str:
    return f"{_NAME}-train-{run}.array_record-{file.suffix}"


def files_per_shard(rows: int, shards: int) -> int:
    """As many processes can write a shard as it has files. Every machine must arrive at the same number."""
    files = 1
    while files < 16 and 2 * files * shards <= min(rows // 1000, MAX_OPEN_FILES):
        files *= 2
    return files


def _field(number: int, size: int) -> bytes:
    """The start of a length-delimited protobuf field."""
    encoded = bytearray([number << 3 | 2])
    while size > 0x7F:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*encoded, size])


def _entry(name: str, size: int) -> bytes:
    """What precedes a value of `size` bytes in a `tf.train.Example`: map entry, feature, list, value."""
    head = _field(1, size)
    head = _field(1, len(head) + size) + head
    head = _field(1, len(name)) + name.encode() + _field(2, len(head) + size) + head
    return _field(1, len(head) + size) + head


_HUFFMAN_HEAD = _entry("huffman", _HUFFMAN_BYTES)
_LENGTHS_HEAD = _entry("lengths", _LENGTHS_BYTES)
_TENSOR_BYTES = len(_HUFFMAN_HEAD) + _HUFFMAN_BYTES + len(_LENGTHS_HEAD) + _LENGTHS_BYTES


def serialise(texts: Sequence[str], lengths: np.ndarray, huffman: np.ndarray) -> bytes:
    """One `tf.train.Example`. `texts` go with `TEXT_FIELDS`. The tensors come last, at fixed offsets."""
    values = [text.encode(errors="backslashreplace") for text in texts]
    text = b"".join(_entry(name, len(value)) + value for name, value in zip(TEXT_FIELDS, values, strict=True))
    tensors = (_HUFFMAN_HEAD, huffman.astype("<i4", copy=False).data, _LENGTHS_HEAD, lengths.data)
    return b"".join((_field(1, len(text) + _TENSOR_BYTES), text, *tensors))


def parse(records: Sequence[bytes]) -> Features:
    """The tensors of records that `serialise` made."""
    count = len(records)
    features = Features(np.empty((count, BLOCKS, LENGTHS), np.uint8), np.empty((count, HUFFMAN), np.int32))
    for row, record in enumerate(records):
        start = len(record) - _TENSOR_BYTES
        if start < 0 or not record.startswith(_HUFFMAN_HEAD, start):
            raise ValueError("a record has other fields")
        features.huffman[row] = np.frombuffer(record, "<i4", HUFFMAN, start + len(_HUFFMAN_HEAD))
        features.lengths[row] = np.frombuffer(record, np.uint8)[-_LENGTHS_BYTES:].reshape(BLOCKS, LENGTHS)
    return features


def features_json() -> str:
    """The schema, as `tfds.features.FeaturesDict` saves it."""
    module = "tensorflow_datasets.core.features"
    text = {"pythonClassName": f"{module}.text_feature.Text", "text": {}}

    def tensor(dtype: str, *shape: int) -> dict[str, object]:
        return {
            "pythonClassName": f"{module}.tensor_feature.Tensor",
            "tensor": {"dtype": dtype, "encoding": "bytes", "shape": {"dimensions": [*map(str, shape)]}},
        }

    fields = {
        **dict.fromkeys(TEXT_FIELDS, text),
        "huffman": tensor("int32", HUFFMAN),
        "lengths": tensor("uint8", BLOCKS, LENGTHS),
    }
    schema = {"pythonClassName": f"{module}.features_dict.FeaturesDict", "featuresDict": {"features": fields}}
    return json.dumps(schema, indent=2)


def info_json(run: str, shard_lengths: Sequence[int], size: int) -> str:
    """The dataset's description. It names the run's files, so replacing it switches to them at once."""
    split = {
        "name": "train",
        "filepathTemplate": f"{{DATASET}}-{{SPLIT}}-{run}.{{FILEFORMAT}}-{{SHARD_X_OF_Y}}",
        "numBytes": str(size),
        "shardLengths": [*map(str, shard_lengths)],
    }
    return json.dumps(
        {"name": _NAME, "version": "1.0.0", "fileFormat": "array_record", "splits": [split]}, indent=2
    )


def run_named_in(info: bytes) -> str | None:
    """The run that a `dataset_info.json` names, or None if it is not one of ours."""
    try:
        described = json.loads(info)
        (split,) = described["splits"]
        (run,) = re.findall(RUN_PATTERN, split["filepathTemplate"])
        return run if described["name"] == _NAME else None
    except (ValueError, KeyError, TypeError):
        return None
