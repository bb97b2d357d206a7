import shutil
from unittest.mock import Mock

import pytest
from PIL import Image

from evit_jax import demo
from evit_jax.cipher.sources import Source
from evit_jax.demo import Tile, check_replaceable, draw


def gather(photos, run):
    return demo.own_collection(Source.open(photos), run / "photos", run / "queries")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("names", "labelled"),
    [
        (["1.jpg", "2.jpg", "3.jpg"], False),
        (["a/1.jpg", "a/2.jpg"], False),
        (["a/1.jpg", "b/1.jpg", "c/1.jpg"], False),
        (["a/1.jpg", "a/2.jpg", "b/c/1.jpg", "b/c/2.jpg", "stray.jpg"], True),
        (["Sea/1.jpg", "Sea/2.jpg", "sea/1.jpg", "sea/2.jpg"], True),
        (["a/1.jpg", "a/2.jpg", "test/1.jpg", "test/2.jpg"], False),
        (["test/a/1.jpg", "test/a/2.jpg", "test/b/1.jpg", "test/b/2.jpg"], False),
    ],
)
def test_subfolders_are_labels_if_they_can_be(tmp_path, photo_folder, names, labelled):
    for name in names:
        (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo_folder / "kind0" / "photo0.jpg", tmp_path / "mine" / name)
    collection = gather(tmp_path / "mine", tmp_path)
    assert (sorted(collection.names), collection.labelled) == (names, labelled)
    assert contents(tmp_path / "photos") == contents(tmp_path / "mine")


def test_a_large_folder_is_sampled_a_few_of_a_kind_at_a_time(tmp_path, photo_folder, monkeypatch):
    monkeypatch.setattr(demo, "MOST_PHOTOS", 9)
    monkeypatch.setattr(demo, "PHOTOS_IN_A_ROW", 3)
    kinds = [name.split("/")[0] for name in gather(photo_folder, tmp_path).names]
    assert [kinds.count(kind) for kind in set(kinds)] == [3, 3, 3]


def test_one_photo_among_junk_is_cut_into_pieces(tmp_path, make_photo, caplog):
    (tmp_path / "mine").mkdir()
    make_photo().save(tmp_path / "mine" / "only.png")
    for name in ("broken.jpg", "notes.txt"):
        (tmp_path / "mine" / name).write_text("no photo")
    collection = gather(tmp_path / "mine", tmp_path)
    assert (len(collection.names), collection.labelled, len(collection.queries)) == (16, False, 1)
    assert "broken.jpg" in caplog.text
    assert "notes.txt" not in caplog.text


def test_the_picture_takes_any_shape_and_name_and_may_be_replaced(tmp_path):
    Image.new("RGB", (3000, 1)).save(tmp_path / "strip.png")
    strip = (tmp_path / "strip.png").read_bytes()
    draw(tmp_path / "demo.png", [[Tile(strip, r"$\oops$", strip, "写真\udce9.png")] * 2], "about")
    check_replaceable(tmp_path / "demo.png")
    assert Image.open(tmp_path / "demo.png").format == "PNG"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "mine"], "not made by the demo"),
        (["--out", "mine/demo.png"], "is a file"),
        (["--photos", "absent"], "no such photo or folder"),
        (["--photos", "empty"], "holds no photo"),
        (["--photos", "empty", "--out", "empty"], "another --out"),
        (["--steps", 0], "1 or more"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(evit, tmp_path, make_photo, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    for name in ("mine", "empty"):
        (tmp_path / name).mkdir()
    make_photo().save("mine/demo.png")
    before = contents(tmp_path), set(tmp_path.rglob("*"))
    result = evit("demo", *options)
    assert result.status == 1
    assert cause in result.err.splitlines()[-1]
    assert (contents(tmp_path), set(tmp_path.rglob("*"))) == before


@pytest.mark.slow
def test_two_photos_come_back_byte_for_byte_and_other_files_stay(evit, tmp_path, photo_folder):
    (tmp_path / "run-1").mkdir()
    (tmp_path / "run-1" / "notes.txt").write_text("mine")
    (tmp_path / "mine").mkdir()
    for kind in range(2):
        shutil.copy(photo_folder / f"kind{kind}" / "photo0.jpg", tmp_path / "mine" / f"{kind}.jpg")
    result = evit("demo", "--out", tmp_path, "--photos", tmp_path / "mine", "--steps", 1)
    assert (result.status, result.out) == (0, f"{tmp_path / 'demo.png'}\n")
    assert "compact-moco" in result.err
    assert contents(tmp_path / "run-2" / "results" / "1") == contents(tmp_path / "mine")
    assert list(contents(tmp_path / "run-1").values()) == [b"mine"]


@pytest.mark.slow
def test_each_query_finds_pieces_of_its_own_photo_with_scores_that_differ(evit, tmp_path, monkeypatch):
    drawn = Mock(wraps=draw)
    monkeypatch.setattr("evit_jax.demo.draw", drawn)
    result = evit("demo", "--out", tmp_path)
    assert result.status == 0
    assert "compact-arcface" in result.err
    for number, label in enumerate(list(demo.SAMPLES)[:3], 1):
        assert len(list((tmp_path / "run-1" / "results" / str(number) / label).iterdir())) >= 4
    for _, *tiles in drawn.call_args.args[1]:
        *best, halfway = (float(tile.cipher_caption.split()[-1]) for tile in tiles)
        assert 0.995 > best[0] > best[-1] > halfway + 0.2


@pytest.mark.slow
def test_heavy_photos_are_not_sealed_and_come_back_small(evit, tmp_path, photo_folder, monkeypatch):
    monkeypatch.setattr("evit_jax.demo.MOST_SEALED_BYTES", 0)
    result = evit("demo", "--out", tmp_path, "--photos", photo_folder / "kind0" / "photo0.jpg", "--steps", 1)
    assert result.status == 0
    assert "search-only" in result.err
    assert [(tmp_path / name).stat().st_mode & 0o077 for name in ("run-1", "demo.png")] == [0, 0]
    assert [Image.open(path).size for path in tmp_path.glob("run-1/results/1/*/*")] == [(192, 128)] * 5
