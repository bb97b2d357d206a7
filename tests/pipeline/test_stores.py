"""What both kinds of store do alike."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from evit_base.errors import DataError
from input_pipeline import records
from input_pipeline.labels import read_labels
from input_pipeline.records import Tags
from input_pipeline.shards import Chunk
from input_pipeline.store import ArrayStore, is_feature_store, open_features
from input_pipeline.tables import text_column

GOLDEN = Path(__file__).parents[1] / "golden" / "features"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_rows_come_in_the_order_asked(out, write, chunk):
    for index in range(3):
        write(out, 7, f"{index}/3")
    store, expected = open_features(out), chunk(range(7)).features
    batches = [np.array(rows) for rows in ([13, 0, 13, 6], [5], [1, 2, 12, 3, 3])]
    for rows, streamed in zip(batches, store.stream(batches), strict=True):
        for features in (streamed, store.read(rows)):
            np.testing.assert_array_equal(features.lengths, expected.lengths[rows], strict=True)
            np.testing.assert_array_equal(features.huffman, expected.huffman[rows], strict=True)
    assert store.catalogue.photo_rows.tolist() == list(range(0, 14, 2))
    with pytest.raises(IndexError):
        list(store.stream([np.array([14])]))


@pytest.mark.parametrize("count", [1, 2, 7])
def test_shards_in_any_order_equal_one_run(out, write, assert_holds, chunk, count):
    for index in reversed(range(count)):
        write(out, 5, f"{index}/{count}")
    assert_holds(open_features(out), 5)
    assert open_features(out).fingerprint == ArrayStore(*chunk(range(5))).fingerprint
    assert [path.name for path in out.parent.iterdir()] == [out.name]


def test_shards_may_end_at_the_same_moment(out, write, assert_holds):
    with ThreadPoolExecutor(4) as pool:
        for attempt in range(5):
            list(pool.map(lambda index, n=attempt: write(out, 8 + n, f"{index}/4", str(n) * 12), range(4)))
            assert_holds(open_features(out), 8 + attempt)


def test_the_fingerprint_follows_features_labels_and_tags(chunk):
    chunks = [chunk(range(2)) for _ in range(3)] + [chunk(range(2), Tags("paper", 100))]
    chunks[1].features.lengths[3, 200, 5] += 1
    chunks[2].catalogue.labels[0] = "other"
    assert len({ArrayStore(*one).fingerprint for one in chunks}) == 4


def test_an_incomplete_set_is_refused_by_name(out, write, assert_holds):
    assert write(out, 8, "0/4") == [0]
    assert write(out, 8, "2/4") == [0, 2]
    assert is_feature_store(out)
    with pytest.raises(DataError, match="incomplete: shard 1/4, 3/4 is missing"):
        open_features(out)
    for shard in ("1/4", "3/4", "3/4"):
        write(out, 8, shard)
    assert_holds(open_features(out), 8)


def test_shards_of_different_runs_make_no_set(out, write):
    write(out, 4, "0/2")
    write(out, 5, "1/2", run="1" * 12)
    with pytest.raises(DataError, match="same N, cipher files and labels"):
        open_features(out)


def test_shards_of_different_schemes_are_refused(out, write):
    write(out, 4, "0/2")
    with pytest.raises(DataError, match="scheme shuffled at quality 100 with scheme paper"):
        write(out, 4, "1/2", tags=Tags("paper", 100))
    with pytest.raises(DataError):
        open_features(out)


def test_old_features_stay_whole_until_the_last_new_shard_ends(out, write, assert_holds):
    write(out, 3)
    before = contents(out.parent)
    write(out, 6, "0/2", run="1" * 12)
    assert before.items() <= contents(out.parent).items()
    with pytest.raises(DataError, match="shard 1/2 is missing"):
        open_features(out)
    write(out, 6, "1/2", run="1" * 12)
    assert_holds(open_features(out), 6)
    assert not [name for name in contents(out.parent) if "0" * 12 in name]


@pytest.mark.parametrize("earlier", [False, True])
def test_a_failed_run_changes_nothing(out, write, chunk, earlier):
    def interrupted():
        yield chunk([0, 1])
        raise KeyboardInterrupt

    if earlier:
        write(out, 3)
    before = contents(out.parent)
    with pytest.raises(KeyboardInterrupt):
        write(out, 6, run="1" * 12, chunks=interrupted())
    assert contents(out.parent) == before
    assert out.exists() == earlier


def test_fewer_rows_than_planned(out, write, chunk, assert_holds):
    write(out, 9, chunks=[chunk([0, 1]), chunk([2])])
    assert_holds(open_features(out), 3)


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_other_things_are_never_replaced(out, write, kind):
    mine = out / "thesis.tex" if kind == "folder" else out
    mine.parent.mkdir(parents=True)
    mine.write_text("years of work")
    with pytest.raises(DataError, match="give"):
        write(out, 2)
    assert contents(out.parent) == {mine.name: b"years of work"}


def test_a_cut_store_is_named_and_can_be_mended(out, write, assert_holds):
    write(out, 3)
    path = out if out.is_file() else next(out.glob("*array_record*"))
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(DataError, match="cut short"):
        list(open_features(out).stream([np.arange(6)]))
    write(out, 3)
    assert_holds(open_features(out), 3)


def test_a_newer_format_is_refused(out, write, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(records, "FORMAT_VERSION", 2)
        write(out, 1)
    with pytest.raises(DataError, match=r"format 2.*upgrade"):
        open_features(out)


def test_the_golden_files_still_open(out, assert_holds):
    shutil.unpack_archive(GOLDEN / "v1.zip", out.parent)
    assert_holds(open_features(out), 2)
    assert open_features(out).fingerprint == "29551727fd2428c9da125909af289a6c"


def test_a_long_label_is_stored_once_and_whole(out, write, chunk):
    labels = ["é" * 5000, "é" * 5000 + "s", "cat", ""]
    for shard in range(2):
        catalogue, features, tags = chunk([shard])
        catalogue = replace(catalogue, labels=text_column(labels[2 * shard :][:2]))
        write(out, 2, f"{shard}/2", chunks=[Chunk(catalogue, features, tags)])
    assert open_features(out).catalogue.labels.tolist() == labels
    for path in out.parent.rglob("*.npz"):
        assert np.load(path)["labels"].nbytes < 1000


def test_the_golden_long_labels_still_open(out):
    shutil.unpack_archive(GOLDEN / "v1-long-labels.zip", out.parent)
    assert open_features(out).catalogue.labels.tolist() == ["é" * 200, "cat"]


def test_what_is_not_a_store_is_named(tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        open_features(tmp_path / "nothing")
    with pytest.raises(DataError, match="not a features folder"):
        open_features(tmp_path)


@pytest.mark.parametrize("read", [open_features, is_feature_store, read_labels])
def test_a_web_address_is_refused_by_name(read):
    with pytest.raises(DataError, match=r"give a local or gs:// path"):
        read("http://127.0.0.1:1/features")
