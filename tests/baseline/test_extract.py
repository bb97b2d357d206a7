import shutil

import numpy as np
import pytest
import scipy.fft
from PIL import Image

from evit_jax.baseline import extract
from evit_jax.baseline.checkpoints import state_model
from evit_jax.models.saved import save_model
from input_pipeline.records import Tags
from input_pipeline.store import open_features

DC = [0, 64, 96]


def read(path):
    store = open_features(str(path))
    return store.catalogue, store.read(np.arange(len(store.catalogue.ids)))


def ac_in_order(lengths):
    return np.sort(np.delete(lengths, DC, axis=1), axis=0).astype(int)


def test_a_photo_gives_what_the_baseline_gave(evit, shared_data, tmp_path):
    theirs = np.load(shared_data("baseline-features") / "features.npz")
    lengths, huffman = theirs["lengths"][0], theirs["huffman"][0]
    photo = shared_data("corel10k") / "images" / theirs["files"][0]
    assert evit("baseline", "extract", photo, tmp_path / "o.npz").status == 0
    ours = read(tmp_path / "o.npz")[1]
    assert np.abs(ac_in_order(ours.lengths[0]) - ac_in_order(lengths)).mean() < 0.001
    # The rest depends on its keys, or on how ties were rounded.
    np.testing.assert_allclose(ours.lengths[0][:, DC].mean(axis=0), lengths[:, DC].mean(axis=0), atol=0.15)
    assert np.abs(ours.huffman[0] - huffman).reshape(3, -1)[:, 12:].sum() < 0.005 * huffman.sum()
    assert np.array_equal(extract.huffman_counts(lengths[:, :64]), huffman[:174])


def test_lengths_are_those_of_padded_studio_range_blocks(make_photo):
    from skimage.color import rgb2ycbcr

    photo = make_photo(size=(187, 126))
    planes = np.pad(np.rint(rgb2ycbcr(np.asarray(photo))), ((0, 2), (0, 5), (0, 0)), "edge") - 128
    blocks = planes.reshape(16, 8, 24, 8, 3).transpose(4, 0, 2, 1, 3).reshape(3, 384, 8, 8)
    wanted = scipy.fft.dctn(blocks, axes=(2, 3), norm="ortho").reshape(3, 384, 64)
    found = extract.coefficients(extract.studio_planes(extract.padded(photo)))
    zigzag = {0: 0, 1: 1, 2: 8, 3: 16, 4: 9, 5: 2, 6: 3, 31: 28, 35: 56, 62: 62, 63: 63}
    assert np.abs(found[..., list(zigzag)] - wanted[..., list(zigzag.values())]).max() < 0.5001


def test_each_component_is_shuffled_alone_before_dc_steps_are_taken():
    blocks = np.zeros((3, 384, 64), np.int16)
    blocks[:, :, :2] = np.arange(384)[None, :, None]
    mixed = extract.shuffled(blocks, 0)
    assert np.array_equal(np.sort(mixed, axis=1), blocks)
    assert len({tuple(order) for order in (*mixed[:, :, 1], blocks[0, :, 1])}) == 4
    steps = np.diff(mixed[1, :, 0], prepend=0).tolist()
    assert extract.length_sequence(extract.code_sizes(mixed))[:, 64].tolist() == [
        s.bit_length() for s in steps
    ]


def test_symbols_are_counted_as_the_baseline_counts_them():
    sizes = np.zeros((384, 64), np.uint8)
    # Runs of 0, 2, 17 and 13 zeros, then in the next block 12, 15 and 12.
    sizes[0, [0, 1, 4, 22, 36]] = 5, 3, 1, 2, 1
    sizes[1, [13, 29, 42]] = 8, 1, 9
    counts = extract.huffman_counts(sizes)
    assert {row: counts[row] for row in np.flatnonzero(counts)} == {
        **{0: 383, 5: 1},
        **{12 + row: 1 for row in (2, 20, 21, 127)},
    }


@pytest.fixture
def photos(tmp_path, make_photo, monkeypatch):
    monkeypatch.setattr(extract, "CHUNK", 2)
    (folder := tmp_path / "photos" / "cats").mkdir(parents=True)
    for seed, size in enumerate([(187, 126), (128, 192), (500, 300)]):
        make_photo(0, seed, size).save(folder / f"{seed}.jpg")
    make_photo(1).convert("L").save(folder.parent / "grey", "PNG")
    return folder.parent


def test_a_bad_photo_is_named_and_the_rest_suit_an_imported_model(evit, photos, tmp_path, their_state):
    (photos / "cats" / "0 cut.jpg").write_bytes((photos / "cats" / "0.jpg").read_bytes()[:300])
    rows = ["cats/0 cut.jpg,x,test", "cats/0.jpg,a,train", "cats/1,b,test", "cats/2.jpg,c,val", "grey,d,test"]
    (labels := photos / "labels.csv").write_text("\n".join(["file,label,part", *rows]))
    out = tmp_path / "o.npz"
    outcome = evit("baseline", "extract", photos, out, "--labels", labels, "--split-column", "part")
    assert (outcome.status, outcome.err.count("\n")) == (1, 2)
    assert outcome.err.startswith("cats/0 cut.jpg: ")
    assert "2 taken at their own size, 2 resized to 384 blocks, 1 failed, 1 file skipped" in outcome.err
    catalogue, features = read(out)
    assert open_features(str(out)).tags == Tags("baseline")
    assert catalogue.ids.tolist() == ["cats/0.jpg", "cats/1.jpg", "cats/2.jpg", "grey"]
    assert catalogue.labels.tolist() == list("abcd")
    assert catalogue.splits.tolist() == ["train", "test", "validation", "test"]
    with Image.open(photos / "cats" / "1.jpg") as image:
        assert all(
            np.array_equal(a[1], b[0])
            for a, b in zip(features, extract.baseline_features(image), strict=True)
        )
    save_model(state_model(their_state("arcface")), tmp_path / "theirs")
    assert evit("embed", out, tmp_path / "e.npz", "--model", tmp_path / "theirs").status == 0


def test_only_the_picture_and_the_seed_decide(evit, photos, tmp_path):
    alone = shutil.copy(photos / "cats" / "1.jpg", tmp_path / "other name.jpg")
    found = []
    for source, *options in [(photos, "--jobs", 2), (alone,), (alone, "--seed", 1)]:
        assert evit("baseline", "extract", source, tmp_path / "o.npz", *options).status == 0
        found.append(read(tmp_path / "o.npz")[1].lengths.copy())
    assert np.array_equal(found[0][1], found[1][0])
    assert not np.array_equal(found[1], found[2])
    assert np.array_equal(ac_in_order(found[1][0]), ac_in_order(found[2][0]))


def test_mistakes_get_one_line_and_nothing_is_lost(evit, refused, photos, tmp_path):
    np.savez(out := tmp_path / "o.npz", mine=1)
    refused(evit("baseline", "extract", photos, out), "is not a features file")
    out.unlink()
    refused(evit("baseline", "extract", tmp_path / "absent", out), "no such photo or folder")
    refused(evit("baseline", "extract", photos, out, "--split-column", "x"), "give --labels too")
    (empty := tmp_path / "empty").mkdir()
    refused(evit("baseline", "extract", empty, out), "holds no plain photo")
    assert evit("baseline", "extract", photos, out).status == 0
    before = out.read_bytes()
    (empty / "bad.jpg").write_bytes(b"no picture")
    assert "could be read" in evit("baseline", "extract", empty, out).err
    assert out.read_bytes() == before


def test_thumbnail_caches_and_what_is_excluded_are_counted_and_skipped(evit, photos, tmp_path):
    shutil.copytree(photos / "cats", photos / "@eaDir")
    outcome = evit("baseline", "extract", photos, tmp_path / "o.npz", "--exclude", "cats")
    assert (outcome.status, "3 in thumbnail caches" in outcome.err) == (0, True)
    assert read(tmp_path / "o.npz")[0].ids.tolist() == ["grey"]
