"""Sealed files, in memory and through the owner's commands."""

import json
import random
import tarfile

import pytest
from PIL import Image

from evit_base.errors import EvitError
from evit_jax.cipher.codec import Record, decrypt_bytes, encrypt_bytes, open_record
from evit_jax.cipher.keys import SharedKeys
from evit_jax.cipher.stored import opaque_id
from evit_jax.jpeg.folder import cipher_ids
from evit_jax.jpeg.header import HEADER_BYTES, DamagedError, read_header
from tests.cipher import reference

SEALED = ("--scheme", "sealed")


@pytest.fixture
def photos(folder_of, jpegs):
    return folder_of({"a.jpg": jpegs[0], "trip/b.jpg": jpegs[1], "trip/cut.jpg": jpegs[2][:500]})


@pytest.fixture
def vault(run, photos, tmp_path):
    assert run("encrypt", photos, tmp_path / "vault", *SEALED) == (0, "", "3 encrypted\n")
    return tmp_path / "vault"


def schemes(folder):
    return [read_header((folder / name).read_bytes()).scheme for name in cipher_ids(folder)]


@pytest.mark.parametrize("size", [0, 1, 2, 255, 4097, 100_001])
def test_any_bytes_are_sealed_as_the_reference_seals_them(key, size):
    original, path = random.Random(size).randbytes(size), "é" * (size % 300) + ".mov"
    record = reference.record_of(original, path.encode(), -1, 10**9 - 5)
    data = encrypt_bytes(original, key, path, mtime_ns=-5, scheme="sealed", quality=30)
    assert data == reference.encrypt_sealed(key.secret, record, original.ljust(reference.padme(size), b"\0"))
    assert decrypt_bytes(data, key)[:3] == (path, original, Record.of(original, path, -5))


def test_the_header_shows_nothing_of_a_picture_but_its_padded_size(key, saved, make_photo):
    wide, tall = saved(make_photo(size=(90, 60))), saved(Image.new("L", (20, 900)), "PNG")
    first, second = (
        encrypt_bytes(photo.ljust(size, b"x"), key, path, scheme="sealed")
        for photo, size, path in ((wide, 20_001, "a.jpg"), (tall, 20_400, "some/longer/name.png"))
    )
    assert len(first) == len(second)
    assert read_header(first).jpeg_length == HEADER_BYTES < 100
    assert first[:41] + first[73:HEADER_BYTES] == second[:41] + second[73:HEADER_BYTES]


def test_every_flip_cut_and_swap_is_noticed(key):
    data, other = (encrypt_bytes(bytes([n]) * 40, key, scheme="sealed") for n in (1, 2))
    changed = {data + b"\0"}
    for at in range(len(data)):
        changed |= {data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :] for bit in range(8)}
        changed |= {data[:at], data[:at] + other[at:], data[:at] + data[at : at + 2][::-1] + data[at + 2 :]}
    shared = SharedKeys({read_header(data).nonce: key.image_key(read_header(data))})
    for bad in changed - {data, other}:
        for opener in (key, shared):
            with pytest.raises(EvitError):
                decrypt_bytes(bad, opener)


def test_the_owner_notices_a_file_that_a_share_holder_sealed_again(key):
    header = read_header(encrypt_bytes(b"true", key, scheme="sealed"))
    record = reference.record_of(b"fake", b"photo.jpg", 0, 0)
    forged = reference.encrypt_sealed(key.secret, record, b"fake", header.nonce)
    assert decrypt_bytes(forged, SharedKeys({header.nonce: key.image_key(header)})).data == b"fake"
    for read in (open_record, decrypt_bytes):
        with pytest.raises(DamagedError, match="sealed again"):
            read(forged, key)


def test_the_owners_commands_take_sealed_files(run, evit, key, photos, vault, contents, tmp_path):
    before, names = contents(vault), contents(photos)
    assert set(before) == {opaque_id(key, name) for name in names}
    assert run("encrypt", photos, vault, *SEALED, "--quality", 50) == (0, "", "3 already done\n")
    assert contents(vault) == before
    assert run("verify", vault, "--source", photos).err == "3 verified, 3 equal to the source\n"
    assert {line.split(",")[1] for line in run("list", vault).out.splitlines()[1:]} == set(names)
    assert run("decrypt", vault, tmp_path / "back").status == 0
    assert contents(tmp_path / "back") == names
    assert (tmp_path / "back/a.jpg").stat().st_mtime_ns == (photos / "a.jpg").stat().st_mtime_ns

    assert run("share", vault, "trip/b.jpg", "--out", tmp_path / "share").status == 0
    assert evit("decrypt", vault, tmp_path / "given", "--key", tmp_path / "share").status == 0
    assert contents(tmp_path / "given") == {"trip/b.jpg": names["trip/b.jpg"]}

    facts = json.loads(evit("inspect", vault / opaque_id(key, "a.jpg"), "--json").out)
    assert (facts["version"], facts["scheme"]) == (2, "sealed")
    assert facts["padded_original_bytes"] == reference.padme(len(names["a.jpg"]))
    assert not {"quality", "width", "blocks"} & set(facts)


def test_verify_notices_swapped_and_dropped_files(run, key, photos, vault):
    (vault / opaque_id(key, "a.jpg")).replace(vault / opaque_id(key, "trip/b.jpg"))
    result = run("verify", vault, "--source", photos)
    assert result.status == 1
    assert "it holds a.jpg" in result.err
    assert "trip/b.jpg: missing" in result.err


@pytest.mark.parametrize("both_ways", [False, True])
def test_decrypt_notices_a_swap_and_restores_what_is_there(both_ways, run, photos, vault, contents, tmp_path):
    first, second = sorted(vault.glob("*.jpg"))[:2]
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data) if both_ways else None
    result = run("decrypt", vault, tmp_path / "back")
    assert (result.status, first.name in result.err) == (1, True)
    assert len(contents(photos).items() - contents(tmp_path / "back").items()) == (not both_ways)


@pytest.mark.parametrize("flags", [["--search-only"], ["--views", 1]])
def test_what_needs_a_rendition_is_refused(run, photos, tmp_path, flags):
    result = run("encrypt", photos, tmp_path / "vault", *SEALED, *flags)
    assert result.status == 1
    assert f"drop {flags[0]}" in result.err
    assert not (tmp_path / "vault").exists()


@pytest.mark.parametrize("flags", [["--keep-names"], ["--labels", "folders"]])
def test_names_and_labels_are_warned_of(run, photos, tmp_path, flags):
    result = run("encrypt", photos, tmp_path / "vault", *SEALED, *flags)
    assert result.status == 0
    assert f"warning: {flags[0]}" in result.err


def test_a_datasets_own_labels_are_warned_of(run, folder_of, jpegs, tmp_path):
    with tarfile.open(tmp_path / "train.tar", "w") as archive:
        for path in sorted(folder_of({"0.jpg": jpegs[0], "0.cls": b"7"}).iterdir()):
            archive.add(path, path.name)
    assert "of one kind" in run("encrypt", tmp_path / "train.tar", tmp_path / "one", *SEALED).err
    assert (
        "warning" not in run("encrypt", tmp_path / "train.tar", tmp_path / "two", *SEALED, "--no-labels").err
    )
    assert schemes(tmp_path / "two") == ["sealed"]


def test_sealing_a_keyless_folder_needs_overwrite_and_drops_its_views(run, photos, contents, tmp_path):
    (photos / "trip/cut.jpg").unlink()
    run("encrypt", photos, cipher := tmp_path / "cipher", "--views", 2)
    before, refused = contents(cipher), run("encrypt", photos, cipher, *SEALED)
    assert refused.status == 1
    assert "has scheme shuffled and quality 100" in refused.err
    assert contents(cipher) == before

    (photos / "a.jpg").rename(tmp_path / "a.jpg")
    assert "also holds 3 keyless files" in run("encrypt", photos, cipher, *SEALED, "--overwrite").err
    (tmp_path / "a.jpg").rename(photos / "a.jpg")
    assert "warning" not in run("encrypt", photos, cipher, *SEALED, "--overwrite").err
    assert schemes(cipher) == ["sealed"] * 2
