"""What a cipher folder keeps from run to run: its scheme, quality and key, its checksums and its labels."""

import shutil
from pathlib import Path

import pytest

import evit_jax
from evit_base.versions import Trash
from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import OwnerKey, save_key
from evit_jax.cipher.stored import sync_labels
from evit_jax.jpeg import folder
from evit_jax.jpeg.header import read_header


@pytest.fixture
def encrypt(run, folder_of, jpegs, cipher):
    """Adds photos, by number, to one source, and encrypts that."""

    def go(numbers, flags="", source="photos"):
        photos = folder_of({f"kind/{n}.jpg": jpegs[n] for n in numbers}, source)
        return run("encrypt", photos, cipher, "--keep-names", *flags.split())

    return go


def headers(cipher):
    return {name: read_header((cipher / name).read_bytes()) for name in folder.cipher_ids(cipher)}


def settings(cipher):
    return [header[:2] for name, header in headers(cipher).items() if not folder.photo_of(name)]


def forget(cipher, keep=()):
    """Leaves the folder as an earlier release, or a copy of its files, would."""
    for path in cipher.glob(".evit-*"):
        if path.name not in keep:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ("sealed", 0)),
        ("--quality 80", ("sealed", 0)),
        ("--views 1", ("shuffled", 100)),
        ("--search-only --quality 70", ("shuffled", 70)),
        ("--scheme paper --quality 60", ("paper", 60)),
    ],
)
def test_a_new_folder_is_sealed_unless_asked_and_stays_as_it_is(flags, expected, encrypt, folder_of, cipher):
    first = encrypt([0, 1], flags)
    assert (first.status, "--scheme shuffled" in first.err) == (0, expected[0] == "sealed")
    forget(cipher)
    (folder_of({}) / "kind/2.jpg").write_bytes((folder_of({}) / "kind/1.jpg").read_bytes())
    (folder_of({}) / "kind/1.jpg").write_bytes((folder_of({}) / "kind/0.jpg").read_bytes())
    assert encrypt([], "--overwrite").status == 0
    assert settings(cipher) == [expected] * 3


def test_python_seals_too(key, jpegs, folder_of, cipher):
    evit_jax.encrypt_tree(folder_of({"a.jpg": jpegs[0]}), cipher, key)
    assert settings(cipher) == [("sealed", 0)]
    assert read_header(encrypt_bytes(jpegs[0], key)).is_sealed
    assert not read_header(encrypt_bytes(jpegs[0], key, search_only=True)).is_sealed


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("", "--scheme shuffled", ("shuffled", 100)),
        ("--scheme shuffled", "--scheme sealed", ("sealed", 0)),
        ("--scheme shuffled", "--quality 50", ("shuffled", 50)),
        ("--scheme shuffled --quality 50", "--scheme paper", ("paper", 50)),
    ],
)
def test_a_change_takes_the_option_and_overwrite(first, second, expected, encrypt, cipher, contents):
    encrypt([0], first)
    before, old, refused = contents(cipher), headers(cipher)["kind/0.jpg"], encrypt([1], second)
    assert (refused.status, "--overwrite" in refused.err, contents(cipher)) == (1, True, before)
    assert encrypt([], f"{second} --overwrite").status == 0
    assert (settings(cipher), list(Trash(cipher).items())) == ([expected] * 2, [])
    new = headers(cipher)["kind/0.jpg"]
    assert folder.Checksums(cipher).earlier_forms("kind/0.jpg", new.nonce) == {old.nonce[:16].hex()}


@pytest.mark.parametrize("flags", ["--views 1", "--search-only"])
def test_only_the_scheme_itself_unseals(flags, encrypt, cipher, contents):
    encrypt([0])
    before, result = contents(cipher), encrypt([1], f"{flags} --overwrite")
    assert (result.status, "--scheme shuffled" in result.err, contents(cipher)) == (1, True, before)


def test_a_folder_of_both_kinds_counts_as_sealed(encrypt, cipher):
    assert encrypt([0, 1], "--scheme shuffled").status == encrypt([2], "--scheme sealed", "card").status == 0
    result = encrypt([3], "--overwrite")
    assert (result.status, "2 keyless files" in result.err) == (0, True)
    assert [scheme for scheme, _ in settings(cipher)] == ["shuffled", "shuffled", "sealed", "sealed"]


@pytest.mark.parametrize("pulled", [False, True])
def test_other_files_do_not_make_a_keyless_folder_sealed(pulled, encrypt, folder_of, cipher):
    folder_of({"clip.mov": b"film", "kind/._0.jpg.xmp": b"fork", "README": b"words"})
    encrypt([0], "--scheme shuffled")
    forget(cipher) if pulled else None
    assert encrypt([1], "--views 1", "card").status == encrypt([2]).status == 0
    assert sorted(scheme for scheme, _ in settings(cipher)) == ["sealed"] * 3 + ["shuffled"] * 3


@pytest.mark.parametrize("name", ["clip.mov", "scan.dat"])
def test_a_folder_stays_sealed_whatever_its_files_are_called(name, encrypt, run, folder_of, jpegs, cipher):
    run("encrypt", folder_of({name: jpegs[9] if name == "scan.dat" else b"film"}, "first"), cipher)
    if name == "scan.dat":
        encrypt([0], "--scheme shuffled")
    assert encrypt([1], "--views 1", "card").status == 1
    assert (encrypt([1], "", "card").status, headers(cipher)["kind/1.jpg"].is_sealed) == (0, True)


def test_a_desktops_own_files_change_without_overwrite(encrypt, run, folder_of, cipher):
    for state in (b"icons", b"list"):
        photos = folder_of({"kind/.DS_Store": state})
        assert encrypt([0]).status == run("verify", cipher, "--source", photos).status == 0
    assert len(list(Trash(cipher).items())) == 1


def test_extract_names_the_cure(encrypt, evit, cipher, tmp_path):
    encrypt([0, 1])
    result = evit("extract", cipher, tmp_path / "features.npz")
    assert (result.status, "--scheme shuffled" in result.err) == (1, True)


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--shard", "1/2"]])
def test_another_keys_folder_is_refused(flags, encrypt, evit, folder_of, cipher, tmp_path, contents):
    encrypt([0], "--labels folders")
    save_key(OwnerKey.generate(), tmp_path / "other")
    before, result = (
        contents(cipher),
        evit("encrypt", folder_of({}), cipher, "--key", tmp_path / "other", *flags),
    )
    assert (result.status, "another key" in result.err, contents(cipher)) == (1, True, before)


def test_every_file_has_its_checksum(encrypt, cipher):
    def recorded():
        checksums = folder.Checksums(cipher)
        return {name: checksums.expected(name, header.nonce) for name, header in headers(cipher).items()}

    for shard in range(3):
        encrypt(range(6), f"--shard {shard}/3")
    assert recorded() == (true := {name: folder.sha256_of(cipher / name) for name in headers(cipher)})
    forget(cipher)
    assert set(recorded().values()) == {None}
    encrypt([])
    (log,) = (cipher / folder.CHECKSUMS).iterdir()
    log.write_bytes(log.read_bytes() + b"cut short by a kill")
    assert recorded() == true
    nonce = headers(cipher)["kind/0.jpg"].nonce
    assert folder.Checksums(cipher).expected("kind/0.jpg", bytes(2) + nonce[2:]) == true["kind/0.jpg"]


def test_a_servers_word_for_a_file_does_not_spare_it_a_check(encrypt, cipher):
    encrypt([0])
    forget(cipher)
    good = (path := cipher / "kind/0.jpg").read_bytes()
    path.write_bytes(good[:-4] + bytes(4))
    nonce = read_header(good).nonce
    folder.Checksums(cipher).add("kind/0.jpg", nonce, folder.sha256_of(path), verified=False)
    assert (encrypt([]).status, path.read_bytes()) == (0, good)
    assert folder.Checksums(cipher).expected("kind/0.jpg", nonce) == folder.sha256_of(path)


@pytest.mark.parametrize("command", ["decrypt", "encrypt"])
def test_labels_come_back_from_their_sealed_copy(command, encrypt, run, cipher, tmp_path):
    encrypt([0, 1], "--labels folders")
    labels = (cipher / "labels.csv").read_bytes()
    assert read_header((cipher / folder.SEALED_LABELS).read_bytes()).is_sealed
    forget(cipher, keep=[folder.SEALED_LABELS])
    (cipher / "labels.csv").unlink()
    if command == "decrypt":
        assert run("decrypt", cipher, tmp_path / "back").err == "2 decrypted\n"
        assert (cipher / "labels.csv").read_bytes() == labels
    else:
        encrypt([2], "--labels folders", "card")
        assert set(labels.splitlines()) < set((cipher / "labels.csv").read_bytes().splitlines())


def test_extract_does_not_overlook_labels_that_are_still_sealed(encrypt, evit, cipher, tmp_path):
    encrypt([0, 1], "--scheme shuffled --labels folders")
    (cipher / "labels.csv").unlink()
    assert evit("extract", cipher, tmp_path / "unlabelled.npz").status == 0
    forget(cipher, keep=[folder.SEALED_LABELS])
    result = evit("extract", cipher, tmp_path / "features.npz")
    assert (result.status, "evit pull --key" in result.err) == (1, True)


def test_the_side_of_the_labels_that_changed_wins(key, folder_of, jpegs, cipher, tmp_path):
    encrypt_tree(folder_of({"cat/a.jpg": jpegs[0]}), cipher, key, Options(), labels="folders")
    other = shutil.copytree(cipher, tmp_path / "other")

    def edit(place, text):
        (place / "labels.csv").write_text(text)
        assert folder.has_unsealed_labels(place)

    def receive(text):
        edit(other, text)
        sync_labels(other, key)
        shutil.copy(other / folder.SEALED_LABELS, cipher)

    receive("theirs")
    sync_labels(cipher, key)
    assert ((cipher / "labels.csv").read_text(), folder.has_unsealed_labels(cipher)) == ("theirs", False)
    edit(cipher, "ours")
    receive("theirs again")
    with pytest.raises(evit_jax.EvitError, match="both changed"):
        sync_labels(cipher, key)
    assert (cipher / "labels.csv").read_text() == "ours"


def test_the_golden_records(key, tmp_path):
    golden = shutil.copytree(Path(__file__).parents[1] / "golden/folder", tmp_path / "folder")
    checksums, nonce = folder.Checksums(golden), bytes(range(32))
    assert checksums.expected("a.jpg", nonce) == "ab" * 32
    assert checksums.expected("b.jpg", nonce, verified=True) is None
    assert checksums.expected("b.jpg", nonce) == "cd" * 32
    assert checksums.earlier_forms("a.jpg", nonce) == {"ff" * 16}
    assert folder.deletion_mark(golden, "c.jpg").exists()
    sync_labels(golden, key)
    assert (golden / "labels.csv").read_text() == "file,label\na.jpg,\n"
