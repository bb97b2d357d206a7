import numpy as np
import pytest

from input_pipeline import tfds_store
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Catalogue, Features, Tags
from input_pipeline.shards import Chunk, Shard
from input_pipeline.store import check_npz_target, write_chunks

TAGS = Tags("shuffled", 100)


def _chunk(numbers, tags=TAGS):
    """Each of `numbers` gives a photo and then one view of it, with features that follow from the number."""
    numbers = np.repeat(np.array(numbers, int), 2)
    rows = np.arange(len(numbers))
    seeds = 2 * numbers + rows % 2
    lengths = (np.arange(BLOCKS * LENGTHS)[None] + seeds[:, None]) % 11
    catalogue = Catalogue(
        np.array([f"é{seed // 2}{'v' * (seed % 2)}.jpg" for seed in seeds], str),
        np.array([f"class{number % 3}" for number in numbers], str),
        np.where(numbers % 2, "test", "train"),
        rows - rows % 2,
    )
    huffman = np.arange(HUFFMAN)[None] * 100 + seeds[:, None]
    features = Features(lengths.reshape(-1, BLOCKS, LENGTHS).astype(np.uint8), huffman.astype(np.int32))
    return Chunk(catalogue, features, tags)


@pytest.fixture(scope="session")
def chunk():
    return _chunk


@pytest.fixture(params=["features.npz", "features"])
def out(request, tmp_path):
    """A place for each kind of store."""
    return tmp_path / "output" / request.param


@pytest.fixture(scope="session")
def write():
    """Writes a shard of `photos` photos, three to a chunk."""

    def run(out, photos, shard="0/1", run="0" * 12, tags=TAGS, chunks=None):
        shard = Shard.parse(shard)
        numbers = shard.take(range(photos))
        chunks = chunks or (_chunk(numbers[start : start + 3], tags) for start in range(0, len(numbers), 3))
        if str(out).endswith(".npz"):
            check_npz_target(out)
            return write_chunks(out, chunks, 2 * len(numbers), run, shard)
        tfds_store.check_target(out)
        return tfds_store.write(out, chunks, run, shard)

    return run


@pytest.fixture(scope="session")
def assert_holds():
    """Checks that a store is exactly `photos` photos and their views."""

    def check(store, photos):
        expected = _chunk(range(photos))
        np.testing.assert_equal(vars(store.catalogue), vars(expected.catalogue))
        np.testing.assert_equal(store.read(np.arange(2 * photos)), expected.features)
        assert store.tags == TAGS

    return check
