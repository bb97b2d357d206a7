"""An embeddings file is never misread, and never replaces a stranger's."""

import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evit_base.errors import EvitError
from evit_jax.evaluation import files
from input_pipeline import tables
from tests.evaluation.test_files import GOLDEN, IDS, VECTORS, each_format


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["e.npz", "e.npy", "e.ids.txt", "e.parquet"])
def test_no_changed_byte_gives_other_vectors_or_ids(name, tmp_path):
    path, refusals = tmp_path / name.replace("ids.txt", "npy"), []
    files.write_embeddings(path, IDS, VECTORS)
    sound = (tmp_path / name).read_bytes()
    for place in range(0, len(sound), 1 + len(sound) // 400):
        changed = bytearray(sound)
        changed[place] ^= 1 << place % 8
        (tmp_path / name).write_bytes(changed)
        try:
            ids, embeddings, _ = files.read_embeddings(path)
        except EvitError as error:
            refusals.append(str(error))
        else:
            assert (ids.tolist(), embeddings.tolist()) == (IDS, VECTORS.tolist())
    assert refusals
    assert all(name in words and ("damaged" in words or "upgrade" in words) for words in refusals)


@each_format
def test_damaged_vectors_are_mended_by_writing_again(suffix, tmp_path):
    files.write_embeddings(path := tmp_path / f"e{suffix}", IDS, VECTORS)
    path.write_bytes(path.read_bytes().replace(VECTORS[1, 1].tobytes(), b"oops"))
    with pytest.raises(EvitError, match="damaged"):
        files.read_embeddings(path)
    files.write_embeddings(path, IDS, VECTORS)
    assert files.read_embeddings(path).ids.tolist() == IDS


@pytest.mark.parametrize("shape", [b"(3, 3)", b"(3, 4 ", b"(99999999999, 4)"])
def test_a_damaged_header_is_found_without_a_checksum(shape, tmp_path):
    changed = (GOLDEN / "v1.npy").read_bytes().replace(b"(3, 4), }".ljust(20), (shape + b", }").ljust(20))
    (tmp_path / "e.npy").write_bytes(changed)
    with pytest.raises(EvitError, match="damaged"):
        files.read_embeddings(tmp_path / "e.npy")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-8-sig"])
def test_ids_saved_by_an_editor_and_vectors_saved_by_numpy_still_open(encoding, tmp_path):
    files.write_embeddings(tmp_path / "e.npy", IDS, VECTORS)
    (tmp_path / "e.ids.txt").write_bytes("\r\n".join([*IDS, " ", ""]).encode(encoding))
    assert files.read_embeddings(tmp_path / "e.npy").ids.tolist() == IDS
    np.save(tmp_path / "e.npy", -np.load(tmp_path / "e.npy"))
    np.testing.assert_array_equal(files.read_embeddings(tmp_path / "e.npy").embeddings, -VECTORS)


@pytest.mark.parametrize("name", ["v1.npz", "v1.parquet", "v1-checked.npy", "v1-checked.parquet"])
def test_golden_files_open_and_are_known_as_ours(name, tmp_path):
    path = shutil.copytree(GOLDEN, tmp_path / "golden") / name
    assert files.read_embeddings(path).ids.tolist() == IDS
    files.write_embeddings(path, ["new"], VECTORS[:1])
    assert files.read_embeddings(path).ids.tolist() == ["new"]


def test_a_stranger_s_files_are_never_replaced(tmp_path):
    np.savez(tmp_path / "a.npz", ids=IDS, embeddings=VECTORS)
    pq.write_table(pa.table({"id": IDS, "embedding": VECTORS.tolist()}), tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", VECTORS)
    np.save(tmp_path / "b.npy", 2 * VECTORS)
    for name in ("b.ids.txt", "c.ids.txt", "d.npz", "d.npy", "d.parquet"):
        (tmp_path / name).write_text("x\ny\nz\n")
    files.write_embeddings(tmp_path / "e.parquet", IDS, VECTORS)
    pq.write_table(
        pq.read_table(tmp_path / "e.parquet").append_column("label", [IDS]), tmp_path / "e.parquet"
    )
    before = contents(tmp_path)
    for name in {*before, "c.npy"} - {"b.ids.txt", "c.ids.txt"}:
        with pytest.raises(EvitError, match="exists and"):
            files.write_embeddings(tmp_path / name, IDS, VECTORS)
    assert contents(tmp_path) == before


@each_format
def test_one_long_id_widens_no_other(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_SMALL_BYTES", 0)
    ids, path = ["é" * 5000, *map(str, range(999))], tmp_path / f"e{suffix}"
    files.write_embeddings(path, IDS, VECTORS)
    files.read_embeddings(path)
    tracemalloc.start()
    files.write_embeddings(path, ids, np.ones((1000, 2)))
    found = files.read_embeddings(path).ids
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.tolist() == ids
    assert max(peak, path.stat().st_size) < 1000 * 5000 * 4 / 5
    assert suffix != ".npz" or np.load(path)["ids"].tolist() == ids
