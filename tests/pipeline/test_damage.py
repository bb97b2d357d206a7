"""Changed features are found before they are used."""

import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from evit_base.errors import DataError
from input_pipeline import tables
from input_pipeline.shards import Chunk
from input_pipeline.store import open_features
from tests.pipeline.test_stores import GOLDEN


def change(path, place, bit=1):
    data = bytearray(path.read_bytes())
    data[place] ^= bit
    path.write_bytes(data)


@pytest.mark.thorough
@pytest.mark.parametrize("compressed", [False, True])
def test_no_changed_byte_of_an_npz_gives_other_features(tmp_path, write, assert_holds, compressed):
    write(path := tmp_path / "f.npz", 1)
    if compressed:
        np.savez_compressed(path, **dict(np.load(path)))
    size, refusals = path.stat().st_size, set()
    for place in {*range(0, 180, 3), *range(0, size, size // 60), *range(size - 600, size, 3)}:
        change(path, place, bit := 1 << place % 8)
        try:
            assert_holds(open_features(path), 1)
        except DataError as error:
            refusals.add(str(error))
        change(path, place, bit)
    assert len(refusals) == 1
    assert f"{path} is cut short, damaged" in refusals.pop()


def test_damage_to_a_released_store_is_named_and_can_be_mended(out, write, assert_holds):
    shutil.unpack_archive(GOLDEN / "v1.zip", out.parent)
    change(out if out.is_file() else next(out.glob("*array_record*")), 400)
    with pytest.raises(DataError, match="damaged"):
        open_features(out).read(np.arange(4))
    write(out, 2, run="1" * 12)
    assert_holds(open_features(out), 2)


def test_sound_records_in_another_file_s_place_are_damage(tmp_path, write):
    for index in range(2):
        write(tmp_path, 4, f"{index}/2")
    shutil.copy(*sorted(tmp_path.glob("*array_record*")))
    with pytest.raises(DataError, match=r"00001-of-00002 is cut short or damaged"):
        open_features(tmp_path).read(np.array([7]))


def test_checking_takes_flat_memory(tmp_path, write):
    write(tmp_path / "f.npz", 100)
    tracemalloc.start()
    open_features(tmp_path / "f.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "f.npz").stat().st_size / 5


def test_a_stranger_s_lengths_are_not_taken_for_features(tmp_path, write):
    np.savez(tmp_path / "f.npz", lengths=[3, 1, 4])
    with pytest.raises(DataError, match="not a features file"):
        write(tmp_path / "f.npz", 1)


@pytest.mark.parametrize("letter", ["é", "\udce9"])
def test_one_long_id_widens_no_other(out, write, chunk, letter, monkeypatch):
    monkeypatch.setattr(tables, "_SMALL_BYTES", 100_000)
    chunks, ids = [chunk([0]), chunk(range(1, 20))], [letter * 5000, "view"]
    chunks[0] = Chunk(replace(chunks[0].catalogue, ids=np.array(ids)), *chunks[0][1:])
    write(out, 20, chunks=chunks)
    found = open_features(out).catalogue.ids
    assert found.tolist() == [*ids, *chunks[1].catalogue.ids]
    assert found.nbytes < 1000
    (path,) = out.parent.rglob("*.npz")
    with np.load(path) as stored:
        assert stored["ids"].tolist() == found.tolist()
        assert stored.zip.getinfo("ids.npy").compress_size < 10_000
