import subprocess
import sys

import numpy as np
import pytest

from evit_base.errors import DataError
from input_pipeline.records import Tags
from input_pipeline.store import open_features, write_npz

BARE = {"lengths": np.ones((2, 384, 128), np.uint8), "huffman": np.ones((2, 522), np.int32)}


def test_numpy_reads_it_and_we_map_it(tmp_path, chunk, assert_holds):
    catalogue, features, tags = chunk(range(2))
    write_npz(tmp_path / "f.npz", catalogue, features, tags)
    with np.load(tmp_path / "f.npz", allow_pickle=False) as saved:
        for name, array in {**vars(catalogue), **features._asdict()}.items():
            np.testing.assert_array_equal(saved[name], array, strict=True)
    store = open_features(tmp_path / "f.npz")
    assert_holds(store, 2)
    assert isinstance(store.features.lengths.base, np.memmap)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
def test_a_bare_file_opens_with_row_numbers_and_no_tags(tmp_path, chunk, save, dtype):
    lengths, huffman = chunk([0]).features
    save(tmp_path / "f.npz", lengths=np.asfortranarray(lengths, dtype), huffman=huffman.astype(float))
    store = open_features(tmp_path / "f.npz")
    assert (store.catalogue.ids.tolist(), store.catalogue.labels, store.tags) == (["0", "1"], None, Tags())
    np.testing.assert_array_equal(store.read([0, 1]).lengths, lengths, strict=True)
    np.testing.assert_array_equal(store.read([0, 1]).huffman, huffman, strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": np.ones((2, 100, 128))}, r"shape \[2, 100, 128\]; it must be \[N, 384, 128\]"),
        ({"lengths": np.full((2, 384, 128), 300)}, "whole numbers from 0 to 255"),
        ({"huffman": np.full((2, 522), np.nan)}, "whole numbers"),
        ({"huffman": np.ones((3, 522))}, "2 images and huffman for 3"),
        ({"huffman": None}, "no array 'huffman'"),
        ({"ids": np.array(["a"])}, "ids has shape"),
        ({"ids": np.array(["a", None])}, "ids is not a plain array"),
        ({"lengths": np.array([None])}, "pickled"),
        ({"splits": np.array(["train", "tset"])}, "'tset' is not a split"),
        ({"photos": np.array([1, 0])}, "row of a photo"),
        ({"quality": np.array("high")}, "not a features file"),
    ],
)
def test_wrong_arrays_are_named(tmp_path, change, message):
    np.savez(tmp_path / "f.npz", **{k: v for k, v in {**BARE, **change}.items() if v is not None})
    with pytest.raises(DataError, match=message):
        open_features(tmp_path / "f.npz")


def test_what_a_killed_run_left_is_swept_up(tmp_path, write):
    (tmp_path / ".evit-partial-0123456789abcdef-f.npz").touch()
    (other := tmp_path / ".evit-partial-0123456789abcdef-other-f.npz").touch()
    write(tmp_path / "f.npz", 1)
    assert set(tmp_path.iterdir()) == {other, tmp_path / "f.npz"}


def test_it_needs_no_tensorflow(tmp_path):
    np.savez(tmp_path / "f.npz", **BARE)
    script = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "tensorflow_datasets", "array_record", "jax"]))
import evit_jax.features.extract, evit_jax.features.source, input_pipeline.labels, input_pipeline.sampler
from input_pipeline.store import open_features
print(next(open_features(sys.argv[1]).stream([[1]])).huffman.sum())
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "f.npz"]) == b"522\n"
