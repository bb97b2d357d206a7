"""`gs://` paths, with a local folder in the bucket's place. Nothing here opens a socket."""

import pytest
from etils.epath import backend, gpath

from input_pipeline import tfds_store
from input_pipeline.labels import read_labels
from input_pipeline.locations import is_remote
from input_pipeline.store import open_features


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    def local(path):
        return path.replace("gs://bucket", str(tmp_path))

    class Folder:
        def __getattr__(self, name):
            return lambda path, *rest, **named: getattr(backend.os_backend, name)(local(path), *rest, **named)

    reader = tfds_store.ArrayRecordReader
    monkeypatch.setattr(gpath._GPath, "_backend", Folder())
    monkeypatch.setattr(
        tfds_store, "ArrayRecordReader", lambda path, *rest, **named: reader(local(path), *rest, **named)
    )
    (tmp_path / "features").mkdir()
    return tmp_path


@pytest.mark.parametrize("name", ["features", "features.npz"])
def test_shards_are_uploaded_and_read_back(bucket, write, assert_holds, name):
    for index in range(2):
        write(f"gs://bucket/{name}", 4, f"{index}/2")
    assert_holds(open_features(f"gs://bucket/{name}"), 4)
    assert_holds(open_features(bucket / name), 4)


def test_labels_are_read_from_a_bucket(bucket):
    (bucket / "labels.csv").write_text("file,label\na,cat\n")
    assert read_labels("gs://bucket/labels.csv").labels == ["cat"]
    assert is_remote("gs://bucket/labels.csv")
    assert not is_remote(bucket)
