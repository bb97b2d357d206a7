import json
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evit_base.errors import EvitError
from evit_jax.evaluation import files

GOLDEN = Path(__file__).parents[1] / "golden" / "evaluation"
IDS = ["a.jpg", '=1+1, "b".jpg', "été/写真 2.jpg"]
VECTORS = np.array([[1, 0, 0, 0], [0, 0.6, 0.8, 0], [0.5, -0.5, 0.5, -0.5]], np.float32)
each_format = pytest.mark.parametrize("suffix", files.SUFFIXES)


def test_plain_numpy_and_pyarrow_read_what_was_streamed(tmp_path):
    for suffix in files.SUFFIXES:
        batches = [(IDS[:1], VECTORS[:1]), ([], VECTORS[:0]), (np.array(IDS[1:]), VECTORS[1:].astype(float))]
        assert files.write_batches(tmp_path / f"e{suffix}", batches) == 3
    with np.load(tmp_path / "e.npz") as archive:
        assert archive["ids"].tolist() == IDS
        np.testing.assert_array_equal(archive["embeddings"], VECTORS, strict=True)
    np.testing.assert_array_equal(np.load(tmp_path / "e.npy", mmap_mode="r"), VECTORS, strict=True)
    assert (tmp_path / "e.ids.txt").read_text("utf-8").splitlines() == IDS
    table = pq.read_table(tmp_path / "e.parquet")
    assert table.to_pydict() == {"id": IDS, "embedding": VECTORS.tolist()}
    assert table["embedding"].type.value_type == pa.float32()


@each_format
def test_golden_files_open(suffix):
    ids, embeddings, _ = files.read_embeddings(GOLDEN / f"v1{suffix}")
    assert ids.tolist() == IDS
    np.testing.assert_array_equal(embeddings, VECTORS, strict=True)


@each_format
def test_many_batches_keep_their_order_and_are_not_held(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "ROW_GROUP_ROWS", 250)
    rows = np.arange(20_000)
    batches = ((part.astype(str), np.repeat(part[:, None], 256, axis=1)) for part in np.split(rows, 200))
    files.write_embeddings(tmp_path / f"warm{suffix}", IDS, VECTORS)
    tracemalloc.start()
    files.write_batches(tmp_path / f"e{suffix}", batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(rows) * 256 * 4 / 10
    ids, embeddings, _ = files.read_embeddings(tmp_path / f"e{suffix}")
    np.testing.assert_array_equal(ids.astype(int), rows)
    np.testing.assert_array_equal(embeddings[:, -1], rows)


@each_format
def test_a_failure_leaves_the_old_file_and_nothing_else(suffix, tmp_path):
    def batches():
        yield ["new"], VECTORS[:1]
        raise KeyboardInterrupt

    files.write_embeddings(tmp_path / f"e{suffix}", IDS, VECTORS)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(KeyboardInterrupt):
        files.write_batches(tmp_path / f"e{suffix}", batches())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@each_format
@pytest.mark.parametrize("kept", [0, 0.1, 0.5, 0.97])
def test_a_cut_file_is_named(suffix, kept, tmp_path):
    path = tmp_path / f"e{suffix}"
    files.write_embeddings(path, IDS, VECTORS)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(EvitError, match="is cut"):
        files.read_embeddings(path)


def test_a_newer_format_is_refused(tmp_path):
    note = {files.METADATA_KEY: json.dumps({"version": 2})}
    np.savez(tmp_path / "e.npz", ids=IDS, embeddings=VECTORS, **note)
    table = pa.table({"id": IDS, "embedding": VECTORS.tolist()}, metadata=note)
    pq.write_table(table, tmp_path / "e.parquet")
    for name in ("e.npz", "e.parquet"):
        with pytest.raises(EvitError, match="format 2"):
            files.read_embeddings(tmp_path / name)


def test_other_programs_files_are_read(tmp_path):
    np.savez_compressed(tmp_path / "e.npz", ids=np.char.encode(IDS), embeddings=VECTORS.astype(float))
    pq.write_table(pa.table({"id": IDS, "embedding": VECTORS.tolist(), "x": IDS}), tmp_path / "e.parquet")
    np.save(tmp_path / "e.npy", np.asfortranarray(VECTORS))
    (tmp_path / "e.ids.txt").write_text("\r\n".join(IDS), "utf-8-sig", newline="")
    for suffix in files.SUFFIXES:
        ids, embeddings, _ = files.read_embeddings(tmp_path / f"e{suffix}")
        assert ids.tolist() == IDS
        np.testing.assert_array_equal(embeddings, VECTORS, strict=True)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"lengths": VECTORS}, "lacks the arrays"),
        ({"ids": IDS[:2], "embeddings": VECTORS}, "one row of numbers for each id"),
        ({"ids": np.array(IDS, object), "embeddings": VECTORS}, "pickled"),
    ],
)
def test_the_wrong_arrays_are_refused(arrays, cause, tmp_path):
    np.savez(tmp_path / "e.npz", **arrays)
    with pytest.raises(EvitError, match=cause):
        files.read_embeddings(tmp_path / "e.npz")


@pytest.mark.parametrize(("name", "image"), [("e.npy", "two\nlines.jpg"), ("e.parquet", "caf\udce9.jpg")])
def test_an_id_that_a_format_cannot_hold_is_refused_and_fits_npz(name, image, tmp_path):
    with pytest.raises(EvitError, match=r"write \.npz"):
        files.write_embeddings(tmp_path / name, [image], VECTORS[:1])
    assert not list(tmp_path.iterdir())
    files.write_embeddings(tmp_path / "e.npz", [image], VECTORS[:1])
    assert files.read_embeddings(tmp_path / "e.npz").ids.tolist() == [image]


def test_an_unmarked_pair_is_not_replaced(tmp_path):
    np.save(tmp_path / "clip.npy", VECTORS[:1])
    (tmp_path / "clip.ids.txt").write_text("theirs")
    with pytest.raises(EvitError, match="exists and"):
        files.write_embeddings(tmp_path / "clip.npy", IDS, VECTORS)
    assert files.read_embeddings(tmp_path / "clip.npy").ids.tolist() == ["theirs"]


@each_format
def test_the_note_is_read_without_the_vectors(suffix, tmp_path):
    files.write_batches(
        path := tmp_path / f"e{suffix}", [(IDS, VECTORS, np.uint8([0, 1, 2]))], {"model": "m"}
    )
    file = files.read_embeddings(path)
    assert files.describe_embeddings(path) == (file.metadata, 4)
    assert (file.metadata["model"], file.marks.tolist()) == ("m", [0, 1, 2])
    assert file._replace(ids=file.ids[::-1]).marks is None
    assert files.describe_embeddings(GOLDEN / f"v1{suffix}")[1] == 4


@each_format
def test_golden_files_with_marks_open(suffix):
    file = files.read_embeddings(GOLDEN / f"v1-marked{suffix}")
    assert (file.ids.tolist(), file.marks.tolist(), file.metadata["model"]) == (IDS, [0, 1, 2], "m")
    assert files.read_columns(GOLDEN / "v1-marked.parquet")["label"] == ["a", "", "b"]


def test_an_array_keeps_its_marks_without_its_ids(tmp_path):
    (tmp_path / "e.npy").write_bytes((GOLDEN / "v1-marked.npy").read_bytes())
    assert files.read_embeddings(tmp_path / "e.npy").marks.tolist() == [0, 1, 2]


def test_rows_that_float32_cannot_hold_keep_their_direction(tmp_path):
    np.save(tmp_path / "e.npy", np.array([[1e-60], [1e60], [4], [0]]) * [0.5, -1])
    assert files.read_embeddings(tmp_path / "e.npy").embeddings.tolist() == [
        [0.5, -1],
        [0.5, -1],
        [2, -4],
        [0, 0],
    ]
