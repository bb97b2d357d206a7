import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from evit_jax.baseline import extract
from evit_jax.baseline import features as conversion
from input_pipeline.records import Catalogue, Features, Tags
from input_pipeline.store import open_features, write_npz

LENGTHS = np.random.default_rng(0).integers(0, 11, (11, 384, 128))
HUFFMAN = np.random.default_rng(1).integers(0, 9000, (11, 522))
GOLDEN = Path(__file__).parents[1] / "golden" / "baseline" / "origin-1.json"


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(conversion, "CHUNK", 4)
    monkeypatch.setattr(extract, "CHUNK", 3)


def matrices(folder, lengths=LENGTHS, huffman=HUFFMAN):
    folder.mkdir(exist_ok=True)
    np.save(folder / "difffeature_matrix.npy", lengths)
    np.save(folder / "huffman_feature.npy", huffman)
    return folder


def folders(folder):
    for name, arrays in (("difffeature_matrix", LENGTHS[:, None]), ("huffman_feature", HUFFMAN)):
        (folder / name).mkdir(parents=True)
        for row, array in enumerate(arrays):
            np.save(folder / name / f"0_{row}.npy", array.astype(float))
    return folder


@pytest.mark.parametrize(
    ("write", "layout", "id_"), [(matrices, "matrices", "{}"), (folders, "folders", "0_{}")]
)
def test_there_and_back(evit, tmp_path, write, layout, id_):
    rows = [f"{id_.format(row)}{'.jpg' * (row % 2)},c{row % 3},test" for row in reversed(range(11))]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,split", *rows]))
    theirs, ours, back = write(tmp_path / "theirs"), tmp_path / "ours.npz", tmp_path / "back"
    assert evit("baseline", "features", theirs, ours, "--labels", tmp_path / "labels.csv").status == 0
    store = open_features(str(ours))
    assert store.tags == Tags("baseline")
    assert store.catalogue.ids.tolist() == [id_.format(row) for row in range(11)]
    assert store.catalogue.labels.tolist() == [f"c{row % 3}" for row in range(11)]
    assert all(map(np.array_equal, store.read(np.arange(11)), (LENGTHS, HUFFMAN)))

    assert evit("baseline", "features", ours, back, "--layout", layout).status == 0
    for path in theirs.rglob("*.npy"):
        assert np.array_equal(np.load(back / path.relative_to(theirs)), np.load(path))
    assert (
        evit("baseline", "features", back, tmp_path / "again.npz", "--labels", back / "rows.csv").status == 0
    )
    assert open_features(str(tmp_path / "again.npz")).fingerprint == store.fingerprint


def exported(evit, tmp_path, tags, layout="matrices"):
    catalogue = Catalogue(np.arange(11).astype(str), None, None, np.arange(11))
    write_npz(tmp_path / "ours.npz", catalogue, Features(LENGTHS, HUFFMAN), tags)
    assert (
        evit("baseline", "features", tmp_path / "ours.npz", tmp_path / "out", "--layout", layout).status == 0
    )
    return tmp_path / "out"


@pytest.mark.parametrize("layout", ["matrices", "folders"])
@pytest.mark.parametrize("tags", [Tags("shuffled", 90), Tags("pixels"), Tags()])
def test_our_tags_survive_the_way_out_and_back(evit, tmp_path, tags, layout):
    folder = exported(evit, tmp_path, tags, layout)
    for path in folder.glob("*/3.npy"):
        path.unlink()
    outcome = evit("baseline", "features", next(folder.glob("huffman_feature*")), tmp_path / "back.npz")
    assert (outcome.status, "warning" in outcome.err) == (0, False)
    assert open_features(str(tmp_path / "back.npz")).tags == tags


def test_the_record_of_tags_keeps_its_format(evit, tmp_path):
    assert (exported(evit, tmp_path, Tags("paper", 90)) / "evit.json").read_bytes() == GOLDEN.read_bytes()


def test_a_record_that_does_not_fit_is_refused(evit, refused, tmp_path):
    folder, back = (
        matrices(tmp_path / "in", LENGTHS + (np.arange(11) == 9)[:, None, None]),
        tmp_path / "b.npz",
    )
    text = GOLDEN.read_text()
    for record, words in [
        (text, "written for other features"),
        (text[:-9], "is damaged"),
        (text.replace("90", "[]", 1), "is damaged"),
        (text.replace('"version": 1', '"version": 2'), "upgrade"),
    ]:
        (folder / "evit.json").write_text(record)
        refused(evit("baseline", "features", folder, back), words)
    assert not back.exists()


def test_only_an_earlier_record_is_replaced(evit, refused, tmp_path):
    (folder := tmp_path / "out").mkdir()
    shutil.copy(GOLDEN, folder / "evit.json")
    exported(evit, tmp_path, Tags("baseline"))
    (other := tmp_path / "other").mkdir()
    (other / "evit.json").write_text("my settings")
    refused(evit("baseline", "features", tmp_path / "ours.npz", other), "evit.json exists")
    assert [path.read_text() for path in other.iterdir()] == ["my settings"]


@pytest.mark.parametrize("theirs", [True, False])
def test_our_counts_without_their_record_get_a_warning(evit, tmp_path, theirs):
    huffman = HUFFMAN * (np.arange(522) % 174 < 140) if theirs else HUFFMAN
    outcome = evit("baseline", "features", matrices(tmp_path / "in", LENGTHS, huffman), tmp_path / "o.npz")
    assert (outcome.status, "never makes" in outcome.err) == (0, not theirs)


def test_ids_stay_inside_the_folder(evit, tmp_path):
    ids = np.array(["../up", "a/b.jpg", "a%2Fb.jpg", ".hidden"])
    catalogue = Catalogue(ids, None, None, np.arange(4))
    write_npz(tmp_path / "ours.npz", catalogue, Features(LENGTHS[:4], HUFFMAN[:4]), Tags("paper"))
    outcome = evit("baseline", "features", tmp_path / "ours.npz", tmp_path / "out", "--layout", "folders")
    assert "counts differently" in outcome.err
    assert len(list((tmp_path / "out" / "huffman_feature").glob("[!.]*.npy"))) == 4


@pytest.mark.parametrize(
    ("lengths", "huffman", "words"),
    [
        (LENGTHS[:, :192], HUFFMAN, "has shape [11, 192, 128]"),
        (LENGTHS.swapaxes(1, 2), HUFFMAN, "have [N, 384, 128]"),
        (LENGTHS, HUFFMAN[:, :348], "have [N, 522]"),
        (LENGTHS, HUFFMAN[:10], "has 11 images"),
        (LENGTHS / 16, HUFFMAN, "whole numbers"),
        (LENGTHS, -HUFFMAN, "whole numbers"),
        (LENGTHS, HUFFMAN.astype(object), "not an .npy file of numbers"),
        (LENGTHS[:0], HUFFMAN[:0], "no image"),
    ],
)
def test_wrong_features_get_one_line(evit, refused, tmp_path, lengths, huffman, words):
    refused(
        evit("baseline", "features", matrices(tmp_path / "in", lengths, huffman), tmp_path / "o.npz"), words
    )
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_missing_and_cut_files_get_one_line(evit, refused, tmp_path):
    out, path = tmp_path / "o.npz", matrices(tmp_path / "m") / "huffman_feature.npy"
    (tmp_path / "other.csv").write_text("file,label\nx,1\n")
    refused(evit("baseline", "features", path.parent, out, "--labels", tmp_path / "other.csv"), "names none")
    path.write_bytes(path.read_bytes()[:-8])
    refused(evit("baseline", "features", path.parent, out), "cut short")
    path.unlink()
    refused(evit("baseline", "features", path.parent, out), "huffman_feature.npy is missing")
    (folders(tmp_path / "f") / "huffman_feature" / "0_3.npy").unlink()
    refused(evit("baseline", "features", tmp_path / "f", out), "0_3.npy is in only one")
    refused(evit("baseline", "features", tmp_path, out), "holds neither")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ([f"{row}.jpg" for row in range(1, 12)], "from 0"),
        ([f"{kind}/{row}.jpg" for kind in ("cat", "dog") for row in range(11)], "dog/0.jpg"),
    ],
)
def test_labels_that_could_go_to_other_rows_are_refused(evit, refused, tmp_path, files, words):
    (labels := tmp_path / "labels.csv").write_text("file,label\n" + "".join(f"{file},a\n" for file in files))
    refused(
        evit("baseline", "features", matrices(tmp_path / "in"), tmp_path / "o.npz", "--labels", labels), words
    )


def test_pixels_are_what_a_viewer_shows(evit, photo_folder, tmp_path):
    cipher, out = tmp_path / "cipher", tmp_path / "pixels.npz"
    evit("keygen", tmp_path / "key")
    evit("encrypt", photo_folder / "kind0", cipher, "--key", tmp_path / "key", "--scheme", "paper")
    (cipher / "bad.jpg").write_bytes(b"no picture")
    outcome = evit("baseline", "pixels", cipher, out)
    assert (outcome.status, "bad.jpg" in outcome.err) == (1, True)
    store = open_features(str(out))
    assert (len(store.catalogue.ids), store.tags.scheme) == (6, "pixels")
    image = Image.open(io.BytesIO((cipher / store.catalogue.ids[0]).read_bytes()))
    image.draft("L", None)
    assert np.array_equal(store.read([0]).lengths[0, 26, :64], np.asarray(image)[8:16, 16:24].ravel())


def test_pixels_pass_over_sealed_files(evit, photo_folder, tmp_path):
    cipher, key = tmp_path / "cipher", ("--key", tmp_path / "key")
    evit("keygen", key[1])
    evit("encrypt", photo_folder / "kind0" / "photo0.jpg", cipher, *key, "--scheme", "paper")
    evit("encrypt", photo_folder / "kind0" / "photo1.jpg", cipher / "more", *key, "--scheme", "sealed")
    outcome = evit("baseline", "pixels", cipher, tmp_path / "pixels.npz")
    assert (outcome.status, "passed over 1 sealed file" in outcome.err) == (0, True)
    assert len(open_features(tmp_path / "pixels.npz").catalogue.ids) == 1


@pytest.mark.parametrize("place", [8, 12, 22, 60])
def test_a_damaged_header_gets_one_line(evit, refused, tmp_path, place):
    with open(matrices(tmp_path / "m") / "huffman_feature.npy", "r+b") as file:
        file.seek(place)
        file.write(b"(\xff(\xff(")
    refused(evit("baseline", "features", tmp_path / "m", tmp_path / "o.npz"), "huffman_feature.npy is cut")


def test_what_a_killed_export_left_is_swept(evit, make_features, tmp_path):
    (left := tmp_path / "out" / ".evit-partial-0123456789abcdef-difffeature_matrix").parent.mkdir()
    left.touch()
    Path(f"{left}.files", "huffman_feature").mkdir(parents=True)
    assert evit("baseline", "features", make_features(), left.parent, "--layout", "folders").status == 0
    assert not list(left.parent.glob(".*"))
