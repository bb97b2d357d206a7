"""Whatever can be backed up is, decoded or not, and `verify --source` fails for the rest."""

import errno
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from evit_base.errors import EvitError
from evit_base.versions import Trash
from evit_jax.cipher import encryption
from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.sources import Exclusion, Source
from evit_jax.evaluation.embed import list_photos
from evit_jax.jpeg.folder import cipher_ids
from evit_jax.jpeg.formats import in_cache
from evit_jax.jpeg.header import MAX_ORIGINAL_BYTES, read_header
from input_pipeline.tables import read_table

UNDECODABLE = {
    "a/text.jpg": b"hello",
    "a/empty.png": b"",
    "a/raw.CR2": b"II*\0\x10\0\0\0CR",
    "a/x": b"\xff\xd8\xff",
}
OTHERS = {"a/1.xmp": b"<x/>", "a/empty.txt": b"", "clip.mov": b"\0\0\0\x14ftypqt  ", "old.tar": bytes(1024)}


def header(path):
    return read_header(path.read_bytes())


def no_decoder(_):
    raise EvitError("no decoder yet")


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("scheme", ["shuffled", "paper"])
def test_what_cannot_be_decoded_is_sealed(scheme, run, keyless, folder_of, jpegs, cipher, tmp_path, contents):
    photos = folder_of(UNDECODABLE | {"a/good.jpg": jpegs[0]})
    flags = "--scheme", scheme, "--views", 1, "--labels", "folders", "--keep-names"
    first, files, second = (
        keyless(photos, cipher, *flags),
        contents(cipher),
        keyless(photos, cipher, *flags),
    )
    assert (first.status, second.status, contents(cipher)) == (0, 0, files)
    assert all(f"{name} is backed up whole, but not searchable" in first.err for name in UNDECODABLE)
    assert ("5 already done" in second.err, "holds sealed files" in second.err) == (True, False)
    assert len(cipher_ids(cipher)) == 6
    assert read_table(cipher / "labels.csv", ["file"])["file"] == ["a/good.jpg"]
    assert (
        run("verify", cipher, "--source", photos).status
        == run("decrypt", cipher, tmp_path / "back").status
        == 0
    )
    assert contents(tmp_path / "back") == contents(photos)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_picture_past_the_pixel_limit_is_sealed(keyless, folder_of, cipher):
    result = keyless(folder_of({"a.jpg": b"P5 20000 20000 255\n" + bytes(99)}), cipher, "--keep-names")
    assert (result.status, "megapixels" in result.err, header(cipher / "a.jpg").is_sealed) == (0, True, True)


@pytest.mark.parametrize("flags", [[], ["--search-only"], ["--shard", "0/1", "--views", 1]])
def test_a_later_decoder_makes_it_searchable(flags, keyless, folder_of, jpegs, cipher, monkeypatch, contents):
    photos = folder_of({"a.jpg": jpegs[0]})
    with monkeypatch.context() as patch:
        patch.setattr(encryption, "decode", no_decoder)
        keyless(photos, cipher, "--keep-names")
    result = keyless(photos, cipher, "--keep-names", *flags)
    assert (result.status, "1 made searchable" in result.err) == (0, True)
    assert header(cipher / "a.jpg")[:3] == ("shuffled", 100, False)
    assert len(contents(cipher)) == 1 + ("--views" in flags)


@pytest.mark.parametrize("schemes", [["sealed", "shuffled"], ["shuffled", "sealed"]])
def test_a_file_sealed_on_purpose_stays_so(schemes, keyless, folder_of, jpegs, cipher, monkeypatch):
    photos = folder_of({"a.jpg": jpegs[0]})
    with monkeypatch.context() as patch:
        patch.setattr(encryption, "decode", no_decoder)
        for scheme in schemes:
            keyless(photos, cipher, "--keep-names", "--scheme", scheme)
    assert "has scheme sealed" in keyless(photos, cipher, "--keep-names").err
    assert header(cipher / "a.jpg").is_sealed


def test_search_only_neither_stores_nor_drops_what_it_cannot_decode(keyless, folder_of, cipher, contents):
    photos = folder_of({"a.jpg": b"hello"})
    result = keyless(photos, cipher, "--search-only")
    assert (result.status, "drop --search-only" in result.err, cipher.exists()) == (1, True, False)
    keyless(photos, cipher)
    before = contents(cipher)
    assert keyless(photos, cipher, "--search-only", "--overwrite").status == 0
    assert contents(cipher) == before


def test_a_photo_that_rotted_does_not_destroy_its_backup(keyless, folder_of, jpegs, cipher):
    keyless(folder_of({"a.jpg": jpegs[0]}), cipher, "--keep-names")
    good, photos = (cipher / "a.jpg").read_bytes(), folder_of({"a.jpg": bytes(len(jpegs[0]))})
    assert keyless(photos, cipher, "--keep-names").status == 1
    assert keyless(photos, cipher, "--keep-names", "--overwrite").status == 0
    assert [item.path.read_bytes() for item in Trash(cipher).items()] == [good]


def test_a_photo_among_the_views_gives_way_to_none(keyless, folder_of, jpegs, cipher):
    keyless(folder_of({"a.jpg": jpegs[0]}), cipher, "--keep-names", "--views", 1)
    only_copy = Path(shutil.copy(cipher / "a.jpg", cipher / "evit-views/0"))
    before = only_copy.read_bytes()
    result = keyless(folder_of({"a.jpg": jpegs[1]}), cipher, "--keep-names", "--views", 1, "--overwrite")
    assert (result.status, "is no view" in result.err, only_copy.read_bytes()) == (1, True, before)


@pytest.mark.parametrize("flags", [[], ["--scheme", "shuffled"], ["--all-files"]])
def test_every_file_is_backed_up(flags, run, key, folder_of, jpegs, cipher, tmp_path, contents):
    photos = folder_of(OTHERS | {"a/1.jpg": jpegs[0], "a/from Anna.jpg": encrypt_bytes(b"hers", key)})
    run("encrypt", photos, cipher, "--exclude", "*.mov", "--exclude", "*.xmp", *flags)
    result = run("verify", cipher, "--source", photos, "--exclude", "*.xmp")
    assert (result.status, result.err.count("missing"), "clip.mov: missing" in result.err) == (1, 1, True)
    result = run("encrypt", photos, cipher, *flags)
    assert (result.status, "2 other files sealed" in result.err, "warning" in result.err) == (0, True, False)
    assert run("verify", cipher, "--source", photos).status == 0
    assert run("decrypt", cipher, tmp_path / "back").status == 0
    assert contents(tmp_path / "back") == contents(photos)
    (photos / "a/1.xmp").write_text("<y/>")
    result = run("verify", cipher, "--source", photos)
    assert (result.status, "a/1.xmp: changed" in result.err) == (1, True)


def test_search_only_skips_other_files(run, folder_of, jpegs, cipher):
    result = run("encrypt", folder_of(OTHERS | {"a/1.jpg": jpegs[0]}), cipher, "--search-only")
    assert (result.status, "4 files skipped" in result.err, len(cipher_ids(cipher))) == (0, True, 1)


def test_what_lies_beside_a_dataset_is_backed_up(run, folder_of, jpegs, cipher, tmp_path, contents):
    source = folder_of({"clip.mov": b"film"})
    for name, (member, data) in {"pictures.tar": ("0.jpg", jpegs[0]), "notes.tar": ("a.doc", b"x")}.items():
        with tarfile.open(source / name, "w") as archive:
            archive.add(folder_of({member: data}, "members") / member, member)
    assert run("encrypt", source, cipher).status == run("verify", cipher, "--source", source).status == 0
    run("decrypt", cipher, tmp_path / "back")
    assert contents(tmp_path / "back").keys() == {"clip.mov", "notes.tar", "pictures.tar/0.jpg"}
    (source / "new.mov").write_bytes(b"more")
    with tarfile.open(source / "pictures.tar", "a") as archive:
        archive.add(source / "clip.mov", "0.mp4")
    failures = run("verify", cipher, "--source", source).err
    assert ("new.mov: missing" in failures, "pictures.tar/0.mp4: not backed up" in failures) == (True, True)


def test_a_cipher_folder_is_not_encrypted_again(run, folder_of, jpegs, cipher):
    run("encrypt", photos := folder_of({"a.jpg": jpegs[0]}), photos / "inner")
    assert "cipher folder already" in run("encrypt", photos / "inner", cipher).err
    for command in (["encrypt", photos, cipher], ["verify", cipher, "--source", photos]):
        result = run(*command)
        assert (result.status, "inner/: a cipher folder" in result.err) == (1, True)
        assert run(*command, "--exclude", "inner").status == 0


def test_all_files_takes_a_tar_as_it_is(keyless, folder_of, cipher):
    assert "4 other files sealed" in keyless(folder_of(OTHERS), cipher, "--all-files").err


@pytest.mark.parametrize("name", ["huge.tif", "film.mov"])
def test_a_file_past_the_limit_fails_until_it_is_excluded(name, run, folder_of, jpegs, cipher):
    photos = folder_of({name: b"", "a.jpg": jpegs[0]})
    os.truncate(photos / name, MAX_ORIGINAL_BYTES + 1)
    for command in (["encrypt", photos, cipher], ["verify", cipher, "--source", photos]):
        result = run(*command)
        assert (result.status, result.err.startswith(name), "512 MiB" in result.err) == (1, True, True)
        assert run(*command, "--exclude", name).status == 0


@pytest.mark.slow
def test_a_servers_own_store_verifies_and_decrypts(
    run, keyless, evit, folder_of, jpegs, cipher, tmp_path, contents
):
    photos, index = folder_of({"a.jpg": jpegs[0], "b/c.jpg": b"no picture"}), tmp_path / "index"
    keyless(photos, cipher)
    assert evit("index", cipher, index, "--copy").status == 0
    for store in (index, index / "images"):
        assert "2 verified, 2 equal to the source" in run("verify", store, "--source", photos).err
        assert run("decrypt", store, back := tmp_path / f"from {store.name}").status == 0
        assert contents(back) == contents(photos)


def test_a_rendition_is_no_backup(run, keyless, folder_of, jpegs, cipher):
    photos = folder_of({"a.jpg": jpegs[0]})
    keyless(photos, cipher, "--search-only")
    result = run("verify", cipher, "--source", photos)
    assert (run("verify", cipher).status, result.status, "a.jpg: not backed up" in result.err) == (0, 1, True)


def test_caches_are_told_from_what_may_hold_an_only_copy():
    caches = "a/@eaDir/1.jpg/M.jpg .@__thumb/s1.jpg .thumbnails/normal/1.png me/.cache/thumbnails/large/1.png"
    caches += " a/.sh_thumbnails/1.png .AppleDouble/1.jpg Previews.lrdata/0/1 a/Thumbs.db THUMBS.DB a/@eaDir/"
    kept = "thumbnails/1.jpg thumbs/1.jpg #recycle/1.jpg @Recycle/1.jpg $RECYCLE.BIN/1.jpg .Trash-1000/1.jpg"
    kept += " .picasaoriginals/1.jpg .cache/1.jpg my.thumbnails/1.jpg @eaDir.jpg a.lrdata.jpg Thumbs.db.jpg"
    assert [path for path in f"{caches} {kept}".split() if in_cache(path)] == caches.split()


def test_every_reader_of_photos_skips_caches_unless_given_one(
    run, keyless, folder_of, jpegs, cipher, tmp_path
):
    names = ["a/1.jpg", "b/2.jpg", "a/@eaDir/1.jpg/M.jpg", "b/.@__thumb/s2.jpg", "b/Thumbs.db"]
    photos = folder_of(dict(zip(names, jpegs, strict=False)))
    for result in (
        keyless(photos, cipher, "--labels", "folders", "--all-files"),
        run("verify", cipher, "--source", photos),
    ):
        assert (result.status, "3 files skipped (3 in thumbnail caches)" in result.err) == (0, True)
    assert len(set(read_table(cipher / "labels.csv", ["file"])["label"])) == len(cipher_ids(cipher)) == 2
    assert sorted(Source.open(photos).files()) == list_photos(photos, pytest.fail)[1] == names[:2]
    assert "1 encrypted" in keyless(photos / "a/@eaDir", tmp_path / "cache").err


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("*.png", "x.png raw/x.png"),
        ("raw", "raw/x.png a/raw/y.jpg b/raw"),
        ("raw/", "raw/x.png a/raw/y.jpg"),
        ("**/raw/*", "raw/x.png a/raw/y.jpg"),
        ("/raw", "raw/x.png"),
        ("./raw/", "raw/x.png"),
        ("/photos/raw", "raw/x.png"),
        ("a/**/*.jpg", "a/raw/y.jpg"),
        ("a*.jpg", ""),
        ("[2020]", "[2020]/z.jpg"),
        ("cafe\u0301.jpg", "caf\u00e9.jpg"),
    ],
)
def test_patterns(glob, expected):
    paths = "x.png raw/x.png a/raw/y.jpg b/raw [2020]/z.jpg caf\u00e9.jpg"
    assert list(filter(Exclusion.parse(glob, Path("/photos")).covers, paths.split())) == expected.split()


def test_exclusions_are_counted_and_a_stored_file_is_not_called_missing(
    run, keyless, folder_of, jpegs, cipher
):
    photos = folder_of({"a.jpg": jpegs[0], "raw/b.jpg": jpegs[1], "raw/c/d.jpg": jpegs[2]})
    result = keyless(photos, cipher, "--exclude", "raw", "--exclude", "rwa")
    assert ("1 encrypted, 2 files skipped (2 excluded by raw)" in result.err, "'rwa'" in result.err) == (
        True,
        True,
    )
    assert run("verify", cipher, "--source", photos).status == 1
    keyless(photos, cipher)
    assert "missing" not in run("verify", cipher, "--source", photos, "--exclude", "raw").err


@pytest.mark.parametrize(("locked", "status"), [("lost+found", 0), ("private", 1)])
def test_an_unreadable_folder_is_named(locked, status, run, folder_of, jpegs, cipher, tmp_path, monkeypatch):
    photos, scandir = folder_of({"a.jpg": jpegs[0]}), os.scandir
    for folder in (photos, cipher):
        (folder / locked).mkdir(parents=True)

    def guarded(path):
        if Path(str(path)).name == locked:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    for command in (["encrypt", photos, cipher], ["verify", cipher], ["decrypt", cipher, tmp_path / "back"]):
        result = run(*command)
        assert (result.status, locked in result.err) == (status, True)
    assert (tmp_path / "back/a.jpg").read_bytes() == jpegs[0]
