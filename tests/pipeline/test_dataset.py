"""Features through tf.data."""

from dataclasses import replace

import numpy as np
import pytest

import input_pipeline
from evit_base.errors import DataError
from input_pipeline.store import ArrayStore, open_features
from input_pipeline.tf_data import import_tensorflow, read_rows


def rows_of(dataset):
    return [row for batch in dataset.as_numpy_iterator() for row in batch["row"].tolist()]


def test_an_epoch_has_each_training_row_once_with_its_features_and_class(out, write, chunk):
    write(out, 9)
    catalogue, features, _ = chunk(range(9))
    dataset = input_pipeline.dataset(out, split="train", batch_size=4, seed=3)
    assert isinstance(dataset, import_tensorflow().data.Dataset)
    assert dataset.element_spec["lengths"].shape.as_list() == [None, 384, 128]
    assert len(dataset) == 3
    assert sorted(rows_of(dataset)) == np.flatnonzero(catalogue.splits == "train").tolist()
    for batch in dataset.as_numpy_iterator():
        np.testing.assert_array_equal(batch["lengths"], features.lengths[batch["row"]], strict=True)
        np.testing.assert_array_equal(batch["huffman"], features.huffman[batch["row"]], strict=True)
        assert [f"class{number}" for number in batch["label"]] == catalogue.labels[batch["row"]].tolist()


def test_the_seed_decides_the_order_and_each_epoch_has_its_own(chunk):
    store = ArrayStore(*chunk(range(12)))
    first, again, other = (
        rows_of(input_pipeline.dataset(store, None, 5, seed).repeat(2)) for seed in (0, 0, 1)
    )
    assert first == again != other
    assert first[:24] != first[24:]
    assert rows_of(input_pipeline.dataset(store, "test", 4, None)) == [2, 6, 10, 14, 18, 22]
    assert rows_of(input_pipeline.dataset(store, "test", 4, None, drop_remainder=True)) == [2, 6, 10, 14]


@pytest.mark.parametrize(
    ("labels", "numbers"), [(None, [-1] * 4), (np.array(["b", "", "a", "b"]), [1, -1, 0, 1])]
)
def test_a_row_without_a_label_is_in_no_class(chunk, labels, numbers):
    catalogue, *rest = chunk(range(2))
    store = ArrayStore(replace(catalogue, labels=labels, splits=None), *rest)
    assert next(input_pipeline.dataset(store, seed=None).as_numpy_iterator())["label"].tolist() == numbers
    with pytest.raises(DataError, match="'test': their splits are train"):
        input_pipeline.dataset(store, "test")


def test_the_trainer_s_rows_come_in_their_order_and_shape(out, write, chunk):
    write(out, 4)
    wanted = np.random.default_rng(0).integers(0, 8, (5, 3, 2))
    for rows, found in zip(wanted, read_rows(open_features(out), wanted), strict=True):
        np.testing.assert_equal(tuple(found), tuple(array[rows] for array in chunk(range(4)).features))


def test_damage_comes_through_tf_data_as_the_store_s_own_error(tmp_path, write, capfd):
    write(tmp_path, 3)
    path = next(tmp_path.glob("*array_record*"))
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(DataError, match="cut short"):
        list(read_rows(open_features(tmp_path), [np.arange(6)]))
    assert "Traceback" not in capfd.readouterr().err
