"""decrypt, and the other commands that read a cipher folder."""

import errno
import json
import os
import re

import pytest
from PIL import Image

from evit_base.errors import EvitError
from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.cipher.codec import decrypt_bytes, encrypt_bytes
from evit_jax.cipher.decryption import Restoration, list_photos, share_images, stage_photo
from evit_jax.cipher.keys import OwnerKey, load_key, save_key
from evit_jax.cipher.stored import opaque_id


@pytest.fixture
def photos(folder_of, jpegs):
    return folder_of({"a.jpg": jpegs[0], "b/c.jpg": jpegs[1], "=SUM(1).jpg": jpegs[2], 'd,"e.jpg': jpegs[3]})


@pytest.fixture
def cipher(photos, key, tmp_path):
    encrypt_tree(photos, tmp_path / "cipher", key, Options("shuffled"))
    return tmp_path / "cipher"


@pytest.fixture
def back(tmp_path):
    return tmp_path / "back"


@pytest.mark.parametrize("command", ["decrypt", "list", "verify"])
def test_a_wrong_key_gets_one_line(command, evit, cipher, back, tmp_path):
    save_key(OwnerKey.generate(), tmp_path / "other")
    result = evit(command, cipher, *[back][: command == "decrypt"], "--key", tmp_path / "other")
    (line,) = result.err.splitlines()
    assert (result.status, result.out, back.exists()) == (1, "", False)
    assert "wrong key" in line


def test_only_the_owner_can_read_what_is_restored(run, cipher, back):
    umask = os.umask(0)
    try:
        assert run("decrypt", cipher, back / "new").status == 0
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in (back, *back.rglob("*"))} == {0o600, 0o700}


def test_a_damaged_file_is_named_and_the_rest_come_back(run, key, photos, cipher, back, contents):
    damaged = cipher / opaque_id(key, "a.jpg")
    damaged.write_bytes(damaged.read_bytes()[:-4] + bytes(4))
    for result in (run("verify", cipher), run("decrypt", cipher, back)):
        assert result.status == 1
        assert f"{damaged.name}: damaged" in result.err
    assert contents(back) == {name: data for name, data in contents(photos).items() if name != "a.jpg"}


def test_a_different_file_is_replaced_only_when_asked(run, photos, cipher, back, contents):
    run("decrypt", cipher, back)
    assert run("decrypt", cipher, back)[::2] == (0, "4 already there\n")
    (back / "a.jpg").write_bytes(b"edited")
    assert run("decrypt", cipher, back).status == 1
    assert contents(back) == contents(photos) | {"a.jpg": b"edited"}
    assert run("decrypt", cipher, back, "--overwrite").status == 0
    assert contents(back) == contents(photos)


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_two_photos_with_one_path_do_not_hide_each_other(flags, run, key, folder_of, jpegs, back):
    cipher = folder_of({f"card{n}/x.jpg": encrypt_bytes(jpegs[n], key, "IMG.jpg") for n in range(2)})
    result = run("decrypt", cipher, back, *flags)
    assert result.status == 1
    assert "1 decrypted, 1 failed" in result.err


def test_links_do_not_lead_out_of_the_output_folder(run, cipher, back, folder_of, contents):
    outside = folder_of({"a.jpg": b"precious"}, "outside")
    back.mkdir()
    (back / "b").symlink_to(outside)
    (back / "a.jpg").symlink_to(outside / "a.jpg")
    result = run("decrypt", cipher, back, "--overwrite")
    assert (result.status, contents(outside)) == (1, {"a.jpg": b"precious"})
    assert "out of the output folder" in result.err


@pytest.mark.parametrize("mtime_ns", [-(2**63) * 10**9, (2**63 - 1) * 10**9])
def test_an_absurd_time_or_name_causes_no_crash(mtime_ns, run, key, folder_of, jpegs, back, contents):
    files = {"a.jpg": encrypt_bytes(jpegs[0], key, "a.jpg", mtime_ns=mtime_ns)}
    files["b.jpg"] = encrypt_bytes(jpegs[0], key, "n" * 300)
    assert re.match("b.jpg: .*File name too long", run("decrypt", folder_of(files), back).err)
    assert contents(back) == {"a.jpg": jpegs[0]}


def test_decrypt_spares_the_cipher_folder(run, key, cipher, folder_of, jpegs, contents):
    assert "inside the cipher folder" in run("decrypt", cipher, cipher / "plain").err
    kept = folder_of({"a.jpg": encrypt_bytes(jpegs[0], key, "a.jpg")}, "kept")
    before = contents(kept)
    assert run("decrypt", kept / "a.jpg", kept, "--overwrite").status == 1
    assert contents(kept) == before


def test_search_only_gives_a_rendition_that_replaces_nothing(run, photos, back, tmp_path, contents):
    assert "hold no originals" in run("encrypt", photos, tmp_path / "small", "--search-only").err
    assert "renditions" in run("decrypt", tmp_path / "small", back).err
    assert Image.open(back / "a.jpg").size == (192, 128)
    assert "no original is stored" in run("verify", tmp_path / "small", "--source", photos).err
    (photos / "a.jpg").write_bytes(b"edited")
    before = contents(photos)
    assert run("decrypt", tmp_path / "small", photos, "--overwrite").status == 1
    assert contents(photos) == before


def test_the_list_is_sorted_and_safe_to_open_in_a_spreadsheet(run, key, cipher):
    cells = {"a.jpg": "a.jpg", "b/c.jpg": "b/c.jpg", "=SUM(1).jpg": "'=SUM(1).jpg", 'd,"e.jpg': '"d,""e.jpg"'}
    rows = sorted(f"{opaque_id(key, path)},{cell}" for path, cell in cells.items())
    assert run("list", cipher) == (0, "\n".join(["id,path", *rows, ""]), "")


def test_verify_names_what_is_missing_or_changed(run, photos, cipher, folder_of, jpegs, tmp_path, contents):
    assert run("verify", cipher, "--source", photos)[::2] == (0, "4 verified, 4 equal to the source\n")
    folder_of({"a.jpg": jpegs[5], "new.jpg": jpegs[6], "notes.txt": b"x"})
    (photos / "b" / "c.jpg").unlink()
    before, result = contents(tmp_path), run("verify", cipher, "--source", photos)
    assert (result.status, contents(tmp_path)) == (1, before)
    for line in (
        "a.jpg: changed",
        "new.jpg: missing",
        "b/c.jpg: missing from the source",
        "notes.txt: missing",
    ):
        assert line in result.err


def test_a_file_under_another_photos_id_is_noticed(run, key, cipher, tmp_path):
    (cipher / opaque_id(key, "a.jpg")).replace(cipher / opaque_id(key, "b/c.jpg"))
    for command in (["verify"], ["list"], ["share", "b/c.jpg", "--out", tmp_path / "share"]):
        result = run(command[0], cipher, *command[1:])
        assert result.status == 1
        assert "it holds a.jpg" in result.err


@pytest.mark.parametrize("keep_names", [False, True])
def test_share_refuses_another_photo_under_the_chosen_path(keep_names, run, key, photos, tmp_path):
    cipher, share = tmp_path / "cipher", tmp_path / "share"
    encrypt_tree(photos, cipher, key, Options(keep_names=keep_names))
    (cipher / "b").mkdir(exist_ok=True)
    (cipher / ("a.jpg" if keep_names else opaque_id(key, "a.jpg"))).replace(cipher / "b" / "c.jpg")
    result = run("share", cipher, "b/c.jpg", "--out", share)
    assert (result.status, "it holds a.jpg" in result.err, share.exists()) == (1, True, False)


def test_share_takes_a_kept_id_and_a_renamed_file_by_itself(run, key, photos, tmp_path):
    encrypt_tree(photos, cipher := tmp_path / "cipher", key, Options(keep_names=True))
    assert run("share", cipher, "./b/c.jpg", "--out", tmp_path / "named").status == 0
    renamed = (cipher / "b" / "c.jpg").rename(cipher / "renamed.jpg")
    assert run("share", renamed, "--out", tmp_path / "alone").status == 0
    assert load_key(tmp_path / "named") == load_key(tmp_path / "alone")


def test_verify_fails_a_photo_that_decrypt_would_take_for_a_view(run, key, photos, cipher):
    name = opaque_id(key, "a.jpg")
    (cipher / "evit-views" / "0").mkdir(parents=True)
    (cipher / name).rename(cipher / "evit-views" / "0" / name)
    result = run("verify", cipher, "--source", photos)
    assert (result.status, "among the training views" in result.err) == (1, True)


def test_inspect_needs_no_key(evit, key, photos, cipher):
    path = cipher / opaque_id(key, "a.jpg")
    facts = json.loads(evit("inspect", path, "--json").out)
    assert (facts["scheme"], facts["width"], facts["file_bytes"]) == ("shuffled", 192, path.stat().st_size)
    assert key.fingerprint.hex() in evit("inspect", path).out
    assert "a plain JPEG" in evit("inspect", photos / "a.jpg").err


def test_a_share_opens_the_chosen_images_alone(evit, run, key, photos, cipher, back, tmp_path, contents):
    share, chosen = tmp_path / "share", tmp_path / "chosen.csv"
    chosen.write_text(f"id,score\n{opaque_id(key, 'a.jpg')},0.9\n")
    assert run("share", cipher, "--out", share, "b/c.jpg", "--from", chosen).status == 0
    assert (share.stat().st_mode & 0o777, len(load_key(share).keys)) == (0o600, 2)
    assert key.secret.hex() not in share.read_text()
    result = evit("decrypt", cipher, back, "--key", share)
    assert (result.status, "2 not shared" in result.err) == (0, True)
    assert contents(back) == {name: contents(photos)[name] for name in ("a.jpg", "b/c.jpg")}
    result = evit("decrypt", cipher / opaque_id(key, "=SUM(1).jpg"), back, "--key", share)
    assert (result.status, "not among the images shared" in result.err) == (1, True)
    assert "pass the owner's key" in evit("encrypt", photos, cipher, "--key", share).err


@pytest.mark.parametrize(
    ("names", "message"),
    [([], "no image was chosen"), (["x.jpg"], "has no image x.jpg"), ([""], "an id is empty")],
)
def test_a_mistaken_share_writes_nothing(names, message, run, cipher, tmp_path):
    assert message in run("share", cipher, *names, "--out", tmp_path / "share").err
    assert not (tmp_path / "share").exists()


@pytest.mark.parametrize("keep_names", [False, True])
@pytest.mark.parametrize("table", ["id\nb\\c.jpg", "Path;note\n./b/c.jpg;x", "file\n.\\B\\C.JPG"])
def test_share_reads_paths_as_label_files_do(table, keep_names, run, key, photos, tmp_path):
    encrypt_tree(photos, tmp_path / "cipher", key, Options(scheme="sealed", keep_names=keep_names))
    (tmp_path / "chosen.csv").write_text(table)
    run("share", tmp_path / "cipher", "--from", tmp_path / "chosen.csv", "--out", tmp_path / "share")
    assert list(list_photos(tmp_path / "cipher", load_key(tmp_path / "share"))[0].values()) == ["b/c.jpg"]


def test_share_prefers_the_exact_name_and_never_guesses_between_two(run, key, folder_of, tmp_path):
    paths = ("a\\b.jpg", "a/b.jpg", "A/B.jpg")
    cipher = folder_of({opaque_id(key, path): sealed(key, path, b"") for path in paths}, "cipher")
    for path in paths:
        assert list(list_photos(cipher, share_images(cipher, key, [path]))[0].values()) == [path]
    assert "has 3 images like a/B.JPG" in run("share", cipher, "a/B.JPG", "--out", tmp_path / "share").err


def sealed(key, path, data):
    return encrypt_bytes(data, key, path, scheme="sealed")


@pytest.mark.parametrize("command", ["decrypt", "verify", "list", "share", "inspect"])
def test_an_address_names_the_cure(command, evit, key_file, back):
    more = {"decrypt": [back], "share": ["a.jpg", "--out", back]}.get(command, [])
    flags = [] if command == "inspect" else ["--key", key_file]
    result = evit(command, "https://me:secret@localhost:8000", *more, *flags)
    assert (result.status, back.exists(), "secret" in result.err) == (1, False, False)
    assert "evit pull https://localhost:8000 CIPHER" in result.err


@pytest.mark.parametrize("command", ["keygen", "share"])
def test_a_full_disk_names_the_key_file(command, evit, key_file, cipher, back, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    result = evit(command, *([] if command == "keygen" else [cipher, "a.jpg", "--key", key_file, "-o"]), back)
    assert (result.status, back.exists()) == (1, False)
    assert f"{back}: No space left on device" in result.err


def test_any_file_comes_back_but_never_over_a_key(run, key, key_file, folder_of, back, contents):
    files = {"empty": b"", "a/notes.txt": b"words", "a/.hidden": bytes(300), "owner.key": b"an older one"}
    cipher = folder_of(
        {opaque_id(key, path): sealed(key, path, data) for path, data in files.items()}, "cipher"
    )
    assert (run("decrypt", cipher, back).status, contents(back)) == (0, files)
    (back / "owner.key").write_bytes(key_file.read_bytes())
    assert "owner.key is a key file" in run("decrypt", cipher, back, "--overwrite").err
    assert load_key(back / "owner.key") == key


def test_a_rendition_is_announced_every_time(run, key, folder_of, jpegs, back):
    cipher = folder_of({"a.jpg": encrypt_bytes(jpegs[0], key, search_only=True)}, "cipher")
    assert "1 decrypted to small renditions" in run("decrypt", cipher, back).err
    assert "1 already there as small renditions" in run("decrypt", cipher, back).err
    (back / "photo.jpg").write_bytes(jpegs[0])
    assert run("decrypt", cipher, back).err == "1 already there\n"


def test_a_photo_that_another_has_just_replaced_is_not_called_there(key, folder_of):
    out = str(folder_of({"a.txt": b"first"}))
    photos = [decrypt_bytes(sealed(key, "a.txt", data), key) for data in (b"first", b"second")]
    first, second = (stage_photo(photo, out) for photo in photos)
    restoration = Restoration(out, overwrite=True)
    restoration.finish(second)
    with pytest.raises(EvitError, match="from another of these cipher files"):
        restoration.finish(first)
