"""The files and records of a TFDS dataset. TFDS does this much without TensorFlow."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.parts import RUN_PATTERN
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS
from input_pipeline.shards import Shard

INFO = "dataset_info.json"
FEATURES = "features.json"
CATALOGUE = "catalogue"
TEXT_FIELDS = ("id", "label", "split", "photo")
# Under the usual limit of 1,024 open files.
MAX_OPEN_FILES = 512
_NAME = "evit_features"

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


@cache
def schema() -> Any:
    """What a record holds, as a `tfds.features.FeaturesDict`."""
    import tensorflow_datasets as tfds

    return tfds.features.FeaturesDict(
        {
            **{name: tfds.features.Text() for name in TEXT_FIELDS},
            "lengths": tfds.features.Tensor(shape=(BLOCKS, LENGTHS), dtype=np.uint8, encoding="bytes"),
            "huffman": tfds.features.Tensor(shape=(HUFFMAN,), dtype=np.int32, encoding="bytes"),
        }
    )


def describe(folder: Path, run: str, file_rows: list[int], size: int) -> None:
    """Has TFDS write `FEATURES` and `INFO`. The second names the run's files."""
    import tensorflow_datasets as tfds

    identity = tfds.core.DatasetIdentity(_NAME, tfds.core.Version("1.0.0"), str(folder), module_name="")
    info = tfds.core.DatasetInfo(builder=identity, features=schema())
    info.set_file_format("array_record")
    template = f"{{DATASET}}-{{SPLIT}}-{run}.{{FILEFORMAT}}-{{SHARD_X_OF_Y}}"
    names = tfds.core.ShardedFileTemplate(folder, template, _NAME, "train", "array_record")
    info.set_splits(tfds.core.SplitDict([tfds.core.SplitInfo("train", file_rows, size, names)]))
    info.write_to_directory(folder)


def run_named_in(info: bytes) -> str | None:
    """The run that a `dataset_info.json` names, or None if it is not one of ours."""
    try:
        described = json.loads(info)
        (split,) = described["splits"]
        (run,) = re.findall(RUN_PATTERN, split["filepathTemplate"])
        return run if described["name"] == _NAME else None
    except (ValueError, KeyError, TypeError):
        return None
