import os
import shutil

import pytest

from evit_base.versions import Trash
from evit_jax.cipher.stored import opaque_id
from evit_jax.jpeg.folder import CHECKSUMS, cipher_ids, photo_of
from evit_jax.jpeg.header import read_header
from input_pipeline.tables import read_table


def test_a_folder_as_people_keep_it(run, keyless, folder_of, jpegs, saved, make_photo, tmp_path, contents):
    names = ["A.JPG", "no extension", "wrong.txt", "café/東京.jpeg", "cafe\u0301 2/x.jpg", "n" * 251 + ".jpg"]
    names += [".hidden.jpg", "line\nbreak.jpg", os.fsdecode(b"latin\xe9.jpg"), "-dash.jpg", "back\\slash.jpg"]
    pictures = dict(zip(names, jpegs, strict=False)) | {"really-png.jpg": saved(make_photo(), "PNG")}
    others = {
        "A.xmp": b"<x/>",
        ".DS_Store": b"\0\0\0\1Bud1",
        "._A.JPG": b"\0\5\x16\7",
        "BMW.txt": b"BMW and P1",
        "clip.MOV": b"\0\0\0\x14ftypqt  ",
    }
    photos = folder_of(pictures | others)
    os.mkfifo(photos / "pipe.jpg")
    for name, target in {"loop": ".", "up": "..", "self.jpg": "self.jpg", "linked.jpg": "A.JPG"}.items():
        (photos / name).symlink_to(target)
    os.utime(photos / "A.JPG", ns=(0, 1_234_567_890_123_456_789))
    for counts in (("13 encrypted", "5 other files sealed"), ("18 already done",)):
        result = keyless(photos, photos / "inside")
        assert result.status == 0
        assert all(count in result.err for count in (*counts, "4 files skipped", "2 links to"))
    assert run("decrypt", photos / "inside", tmp_path / "back").status == 0
    assert contents(tmp_path / "back") == pictures | others | {"linked.jpg": jpegs[0]}
    assert (tmp_path / "back" / "A.JPG").stat().st_mtime_ns == 1_234_567_890_123_456_789
    assert len(run("list", photos / "inside").out.splitlines()) == 20


def test_the_owners_files_in_the_output_folder_are_accounted_for(
    run, keyless, folder_of, jpegs, saved, make_photo
):
    photos = folder_of({"a.jpg": jpegs[0], "old/x/b.png": saved(make_photo(), "PNG"), "old/clip.mov": b"x"})
    for result in (
        keyless(photos, photos / "old", "--views", "1", "--keep-names"),
        run("verify", photos / "old", "--source", photos),
    ):
        assert result.status == 1
        assert "old/x/b.png: a plain picture inside the cipher folder" in result.err
        assert "old/clip.mov: a plain file inside the cipher folder" in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("empty cipher", "holds no files"),
        ("notes cipher --search-only", "holds no photos"),
        ("notes/a.txt cipher --search-only", "not an image"),
        ("absent cipher", "no such photo"),
        ("photos photos", "inside the cipher folder"),
        ("photos notes/a.txt", "must be a folder"),
        ("photos/a.jpg photos --keep-names --overwrite", "is in the way"),
        ("photos gs://bucket/cipher", "must be a local folder"),
        ("photos cipher --all-files --search-only", "drop one flag"),
        ("photos cipher --exclude ../x", "names nothing inside"),
        ("photos cipher --yes", "confirms --prune"),
        ("photos cipher --prune --shard 0/2", "whole folder"),
        ("photos/a.jpg cipher --prune --yes", "whole folder"),
        ("photos cipher --quality 0", "from 1 to 100"),
        ("photos cipher --views -1", "from 0 to"),
        ("photos cipher --jobs 0", "1 or more"),
        ("photos cipher --shard 2/2", "no shard 2/2"),
        ("photos cipher --labels absent.csv", "no such labels file"),
        ("photos cipher --labels notes/a.txt", "names none of the photos"),
        ("photos cipher --labels folders", "no photo in a subfolder"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, run, folder_of, jpegs, tmp_path, monkeypatch, contents):
    monkeypatch.chdir(tmp_path)
    folder_of({"a.jpg": jpegs[0]})
    folder_of({"a.txt": b"file,label\nb.jpg,cat\n"}, "notes")
    (tmp_path / "empty").mkdir()
    before, result = contents(tmp_path), run("encrypt", *arguments.split())
    (line,) = result.err.splitlines()
    assert result.status == 1
    assert message in line
    assert contents(tmp_path) == before
    assert not (tmp_path / "cipher").exists()


def test_kept_names_and_their_collisions(keyless, folder_of, jpegs, cipher):
    fine = ["a/b.jpg", "c.png", "D.JPG", "e\u0301e.jpg"]
    refused = ["x.png", "x.png.jpg", "\u00e9.jpg", "e\u0301.jpg"]
    result = keyless(folder_of(dict(zip(fine + refused, jpegs, strict=False))), cipher, "--keep-names")
    assert (result.status, result.err.count("collides")) == (1, 4)
    assert "4 encrypted, 4 failed" in result.err
    assert cipher_ids(cipher) == ["D.JPG.jpg", "a/b.jpg", "c.png.jpg", "\u00e9e.jpg"]


def test_another_photo_at_one_path_needs_overwrite(
    run, keyless, folder_of, saved, make_photo, cipher, contents
):
    cards = [folder_of({"IMG_0001.bmp": saved(make_photo(0, n), "BMP")}, f"card{n}") for n in range(2)]
    for card in cards:
        os.utime(card / "IMG_0001.bmp", (0, 0))
    keyless(cards[0], cipher, "--views", 2)
    before, result = contents(cipher), keyless(cards[1], cipher)
    assert (result.status, contents(cipher)) == (1, before)
    assert "another photo" in result.err
    assert keyless(cards[1], cipher, "--overwrite").status == 0
    assert len(cipher_ids(cipher)) == 1, "the old photo's views are gone"
    assert run("verify", cipher, "--source", cards[1]).status == 0


def test_a_stored_original_is_added_freely_and_never_dropped_unasked(keyless, folder_of, jpegs, cipher):
    photos = folder_of({"a.jpg": jpegs[0]})
    for flags, search_only in [
        ("--search-only", True),
        ("", False),
        ("--search-only", False),
        ("--search-only --overwrite", True),
    ]:
        assert keyless(photos, cipher, *flags.split()).status == 0
        assert [read_header((cipher / id_).read_bytes()).search_only for id_ in cipher_ids(cipher)] == [
            search_only
        ]


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_damaged_cipher_file_is_mended(has_checksums, keyless, folder_of, jpegs, cipher, contents):
    photos = folder_of({"a.jpg": jpegs[0]})
    keyless(photos, cipher, "--keep-names")
    good = contents(cipher)["a.jpg"]
    for damaged, is_unknown in [(b"", False), (good[:-9], True), (good[:-9] + bytes(9), False)]:
        (cipher / "a.jpg").write_bytes(damaged)
        if not has_checksums:
            shutil.rmtree(cipher / CHECKSUMS)
        assert keyless(photos, cipher, "--keep-names").status == is_unknown
        if is_unknown:
            assert keyless(photos, cipher, "--keep-names", "--overwrite").status == 0
        assert [item.path.read_bytes() for item in Trash(cipher).items()] == [damaged] * is_unknown
        Trash(cipher).empty()
        assert contents(cipher) == {"a.jpg": good}


def test_views_can_be_added_later_and_stay_out_of_the_way(
    run, keyless, photo_folder, cipher, tmp_path, contents
):
    photos = photo_folder / "kind0"
    keyless(photos, tmp_path / "at-once", "--views", 3)
    for views in (0, 1, 3):
        assert keyless(photos, cipher, "--views", views).status == 0
    files = contents(cipher)
    assert files == contents(tmp_path / "at-once")
    assert len({len(data) for data in files.values()}) > 18
    views = [name for name in cipher_ids(cipher) if read_header(files[name]).is_view]
    assert sorted(map(photo_of, views)) == sorted(3 * list(files.keys() - views))
    assert len(run("list", cipher).out.splitlines()) == 7
    assert run("decrypt", cipher, tmp_path / "back").status == 0
    assert contents(tmp_path / "back") == contents(photos)


def test_labels_are_opaque_in_id_order_and_keep_their_splits(keyless, key, folder_of, jpegs, cipher):
    photos = folder_of({"a/1.jpg": jpegs[0], "a/2.jpg": jpegs[1], "é.jpg": jpegs[2], "bare.jpg": jpegs[3]})
    table = "File;Label;split_a;note\r\na\\1.jpg;cat;train;x\r\n./a/2.jpg;dog;Test;y\r\n"
    table += "e\u0301.jpg;cat;test;z\r\ngone.jpg;cat;test;\r\n"
    labels = folder_of({"l.csv": table.encode("utf-8-sig")}, "notes") / "l.csv"
    result = keyless(photos, cipher, "--labels", labels)
    assert (result.status, "gone.jpg" in result.err, "bare.jpg" in result.err) == (0, True, True)
    written = read_table(cipher / "labels.csv", ["file"])
    assert list(written) == ["file", "label", "split_a"]
    assert written["file"] == sorted(written["file"])
    rows = {file: rest for file, *rest in zip(*written.values(), strict=True)}
    first, second, third = (rows.pop(opaque_id(key, name)) for name in ("a/1.jpg", "a/2.jpg", "é.jpg"))
    assert (first[1], second[1], third[1], rows) == ("train", "test", "test", {})
    assert "cat" != first[0] == third[0] != second[0]


def test_labels_of_a_second_card_join_the_first(keyless, folder_of, jpegs, cipher):
    for card in range(2):
        photos = folder_of(
            {f"cat/{card}.jpg": jpegs[card], f"dog/{card}.jpg": jpegs[6 + card]}, f"card{card}"
        )
        keyless(photos, cipher, "--labels", "folders", "--keep-names")
    written = read_table(cipher / "labels.csv", ["file"])
    assert written["file"] == ["cat/0.jpg", "cat/1.jpg", "dog/0.jpg", "dog/1.jpg"]
    assert written["label"][0] == written["label"][1] != written["label"][2] == written["label"][3]


def test_the_owners_own_labels_file_is_not_replaced(keyless, folder_of, jpegs, contents):
    photos, cipher = (
        folder_of({"a.jpg": jpegs[0]}),
        folder_of({"labels.csv": b"file,label\na.jpg,cat"}, "cipher"),
    )
    assert "would be replaced" in keyless(photos, cipher, "--labels", cipher / "labels.csv").err
    assert contents(cipher) == {"labels.csv": b"file,label\na.jpg,cat"}
