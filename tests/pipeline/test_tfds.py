"""Features as a TFDS dataset."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from array_record.python import array_record_module

from evit_base.errors import DataError
from input_pipeline.store import open_features
from input_pipeline.tf_data import import_tensorflow


@pytest.fixture
def tfds(monkeypatch):
    import_tensorflow()
    import tensorflow_datasets
    from tensorflow_datasets.core.utils import gcs_utils

    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    return tensorflow_datasets


@pytest.mark.parametrize("count", [1, 3, 7])
def test_tfds_opens_the_folder(tmp_path, write, chunk, tfds, count):
    for index in range(count):
        write(tmp_path, 5, f"{index}/{count}")
    builder = tfds.builder_from_directory(tmp_path)
    source = builder.as_data_source(split="train")
    catalogue, features, _ = chunk(range(5))
    assert len(source) == builder.info.splits["train"].num_examples == 10
    for row in range(10):
        expected = {
            "id": catalogue.ids[row].encode(),
            "label": catalogue.labels[row].encode(),
            "split": catalogue.splits[row].encode(),
            "photo": catalogue.ids[catalogue.photos[row]].encode(),
            "lengths": features.lengths[row],
            "huffman": features.huffman[row],
        }
        np.testing.assert_equal(source[row], expected)


def test_a_lost_shard_is_named(tmp_path, write):
    for index in range(3):
        write(tmp_path, 6, f"{index}/3")
    next(tmp_path.glob("*array_record-00001-*")).unlink()
    with pytest.raises(DataError, match="shard 1/3 is missing"):
        open_features(tmp_path)


def test_shards_written_apart_can_be_copied_together(tmp_path, write, assert_holds):
    for index in range(2):
        write(tmp_path / str(index), 4, f"{index}/2")
        shutil.copytree(tmp_path / str(index), tmp_path / "all", dirs_exist_ok=True)
    assert_holds(open_features(tmp_path / "all"), 4)


def test_files_put_beside_the_features_outlive_a_new_run(tmp_path, write):
    write(tmp_path, 2)
    (tmp_path / "notes.txt").write_text("mine")
    write(tmp_path, 3, run="1" * 12)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_another_dataset_is_left_alone(tmp_path, write):
    (tmp_path / "dataset_info.json").write_text('{"name": "mnist", "splits": []}')
    with pytest.raises(DataError, match="holds other files"):
        write(tmp_path, 2)


@pytest.mark.thorough
def test_an_endless_stream_starts_and_stops_in_silence(tmp_path, write):
    write(tmp_path, 2)
    script = """
import itertools, sys
from input_pipeline.store import open_features
from input_pipeline.tf_data import dataset, read_rows
store = open_features(sys.argv[1])
store.read([0])
assert "tensorflow" not in sys.modules
stream = read_rows(store, itertools.repeat([3, 0]))
print(next(stream).lengths.shape)
batches = iter(dataset(store, batch_size=1).repeat())
next(batches)
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, env=environment, timeout=300
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "(2, 384, 128)\n", "")


def test_a_full_disk_has_its_cure(tmp_path, write, monkeypatch):
    writer = array_record_module.ArrayRecordWriter
    monkeypatch.setattr(
        array_record_module, "ArrayRecordWriter", lambda _, options: writer("/dev/full", options)
    )
    with pytest.raises(DataError, match=r"out: No space left on device: make room, and run again$"):
        write(tmp_path / "out", 3)
