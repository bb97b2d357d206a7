"""`encrypt --prune` carries one source's deletions and moves, and touches nothing else."""

import hashlib
import shutil
from pathlib import Path

import pytest

from evit_base.versions import Trash
from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.cipher.keys import OwnerKey
from evit_jax.cipher.stored import Unrendered, carry_origins, opaque_id, read_origins, write_origin
from evit_jax.jpeg.folder import ORIGINS, cipher_ids, deletion_mark
from input_pipeline.tables import read_table

NAMES = ["a/1.jpg", "a/2.jpg", "b/3.jpg", "b/4.jpg"]


@pytest.fixture
def card(folder_of, jpegs, tmp_path):
    """Mounts a card at one path. A file's number says which photo it holds.

    The card is the last one, less or plus some files, unless it is `new`: then every file is a copy.
    """

    def mount(names, at="card", new=False):
        for path in list((tmp_path / at).rglob("*.*")):
            if new or path.relative_to(tmp_path / at).as_posix() not in names:
                path.unlink()
        absent = (name for name in names if not (tmp_path / at / name).exists())
        return folder_of({name: jpegs[int(Path(name).stem)] for name in absent}, at)

    return mount


@pytest.fixture
def encrypt(keyless, cipher):
    return lambda photos, *flags: keyless(photos, cipher, "--keep-names", *flags)


@pytest.fixture
def prune(encrypt, cipher):
    """Prunes, and returns what went."""

    def go(photos, *flags):
        before = cipher_ids(cipher)
        encrypt(photos, "--prune", "--yes", *flags)
        return sorted({*before} - {*cipher_ids(cipher)})

    return go


def test_deletions_and_moves_are_listed_and_then_go_to_the_trash(
    card, keyless, key, cipher, tmp_path, contents
):
    photos, flags = card(NAMES), ["--views", 1, "--labels", "folders"]
    keyless(photos, cipher, *flags)
    before = contents(cipher)
    (photos / "a/1.jpg").unlink()
    (photos / "b/3.jpg").rename(photos / "a/3.jpg")
    listed = keyless(photos, cipher, *flags, "--prune")
    assert (listed.status, before.keys() < contents(cipher).keys()) == (0, True)
    assert all(text in listed.err for text in ("a/1.jpg: gone", "b/3.jpg: gone", "2 files would go", "--yes"))
    assert "2 moved to the trash" in keyless(photos, cipher, *flags, "--prune", "--yes").err
    gone = [opaque_id(key, name) for name in ("a/1.jpg", "b/3.jpg")]
    trashed = {item.id: item.path.read_bytes() for item in Trash(cipher).items()}
    assert gone[0].encode() in trashed.pop("labels.csv")
    assert trashed == {name: data for name, data in before.items() if Path(name).name in gone}
    keyless(photos, tmp_path / "fresh", *flags)
    assert {n: data for n, data in contents(cipher).items() if n[0] != "."} == contents(tmp_path / "fresh")
    assert "nothing to prune" in keyless(photos, cipher, "--prune").err


def test_rows_go_even_when_labels_are_not_given(card, encrypt, prune, cipher):
    encrypt(card(NAMES), "--labels", "folders")
    assert prune(card(NAMES[:1])) == NAMES[1:]
    assert [deletion_mark(cipher, name).exists() for name in NAMES] == [False, True, True, True]
    assert read_table(cipher / "labels.csv", ["file"])["file"] == NAMES[:1]


@pytest.mark.parametrize("at", ["card", "elsewhere"])
@pytest.mark.parametrize("shared", [[], ["a/1.jpg"]])
def test_each_card_prunes_only_its_own(at, shared, card, encrypt, prune):
    second = [*shared, "c/5.jpg", "c/6.jpg", "c/7.jpg"]
    encrypt(card(NAMES))
    assert prune(card(second, at, new=True)) == []
    assert prune(card(NAMES[1:], new=True)) == ([] if shared else ["a/1.jpg"])
    assert prune(card(second[-2 - len(shared) :], at, new=True)) == second[:1]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1.jpg 2.jpg 3.jpg", "1.jpg"),
        ("1.jpg 2.jpg", "1.jpg 5.jpg"),
        ("1.jpg 2.jpg 3.jpg", "1.jpg 2.jpg 5.jpg 6.jpg"),
        ("1.jpg 2.jpg 3.jpg", "1.jpg 2.jpg 5.jpg"),
        ("1.jpg 2.mov", "1.jpg"),
    ],
)
def test_a_second_card_with_copies_leaves_the_firsts_others(first, second, card, encrypt, prune, folder_of):
    def mount(names):
        card([name for name in names.split() if name.endswith(".jpg")], new=True)
        return folder_of({name: b"film" for name in names.split() if name.endswith(".mov")}, "card")

    encrypt(mount(first))
    assert prune(mount(second)) == []


def test_a_copy_at_another_path_is_another_source(card, encrypt, prune):
    encrypt(card(NAMES))
    assert prune(card(NAMES[:3], "copy")) == []


def test_a_card_is_not_known_by_its_cameras_own_files(card, encrypt, prune, folder_of):
    def mount(names):
        card(names)
        return folder_of({"x.dat": b"1", "y.dat": b"2"}, "card")

    encrypt(mount(NAMES[:1]), "--all-files")
    assert prune(mount(NAMES[1:2]), "--all-files") == []


def test_one_untouched_photo_tells_a_source_that_has_mostly_changed(card, encrypt, prune, folder_of, jpegs):
    encrypt(photos := card(NAMES))
    for name in NAMES[1:]:
        (photos / name).unlink()
    assert prune(folder_of({f"{n}.jpg": jpegs[n] for n in range(5, 9)}, "card")) == NAMES[1:]


def test_a_move_of_everything_is_carried(card, encrypt, prune):
    encrypt(card(NAMES))
    assert prune(card([f"2020/{name}" for name in NAMES])) == NAMES


def test_a_file_that_another_source_replaced_is_left(card, encrypt, prune, folder_of, jpegs):
    encrypt(card(NAMES))
    encrypt(folder_of({"a/1.jpg": jpegs[9]}, "other"), "--overwrite")
    assert prune(card(NAMES[1:])) == []


def test_files_from_before_the_record_are_adopted_once_seen(card, encrypt, prune, cipher):
    encrypt(card(NAMES))
    shutil.rmtree(cipher / ORIGINS)
    assert "leaves 1 file of no recorded source" in encrypt(card(NAMES[1:]), "--prune", "--yes").err
    assert prune(card(NAMES[2:])) == ["a/2.jpg"]


@pytest.mark.parametrize("change", ["excluded", "link", "broken link", "failure", "empty", "search-only"])
def test_what_may_not_be_gone_stays(change, card, encrypt, prune, tmp_path):
    encrypt(photos := card(NAMES))
    (photos / "b").rename(tmp_path / "disk")
    if change.endswith("link"):
        (photos / "b").symlink_to(tmp_path / ("disk" if change == "link" else "unmounted"))
    elif change == "failure":
        (photos / "a/1.jpg").write_bytes(b"edited")
    elif change == "empty":
        shutil.rmtree(photos / "a")
    flags = {"excluded": ["--exclude", "b"], "search-only": ["--search-only"]}.get(change, [])
    assert prune(photos, *flags) == []
    shutil.rmtree(photos)
    encrypt(card(NAMES))
    assert prune(card(NAMES[:2])) == NAMES[2:]


def test_other_files_are_pruned_too(card, encrypt, prune, folder_of):
    card(NAMES)
    encrypt(photos := folder_of({"clip.mov": b"film"}, "card"))
    (photos / "clip.mov").rename(photos / "a/clip.mov")
    assert prune(photos, "--search-only") == []
    assert prune(photos) == ["clip.mov.jpg"]


@pytest.mark.parametrize(("at", "message"), [(13, "newer than this program"), (-1, "is damaged")])
def test_a_record_that_cannot_be_read_stops_only_pruning(at, message, card, encrypt, cipher):
    encrypt(card(NAMES))
    (path,) = (cipher / ORIGINS).iterdir()
    data = bytearray(path.read_bytes())
    assert not any(word in data or word.decode() in path.name for word in (b"card", b".jpg"))
    data[at] ^= 2
    path.write_bytes(data)
    for flags, status in (["--prune", "--yes"], 1), ([], 0):
        result = encrypt(card(NAMES[1:]), *flags)
        assert (result.status, message in result.err, len(cipher_ids(cipher))) == (status, True, 4)


def test_the_record_outlives_a_change_of_key(card, key, cipher, tmp_path):
    photos, new_key, new = card(NAMES), OwnerKey.generate(), tmp_path / "new"
    (photos / "b/4.jpg").write_bytes(b"not yet readable")
    encrypt_tree(photos, cipher, key, Options("shuffled"))
    encrypt_tree(photos, new, new_key, Options("shuffled"))
    for hidden in list(new.glob(".evit-*")):
        shutil.rmtree(hidden)
    ids = {opaque_id(key, name): opaque_id(new_key, name) for name in NAMES}
    carry_origins(cipher, new, key, new_key, ids)
    assert [*map(Unrendered(new, new_key).has, ids.values())] == [False, False, False, True]
    (photos / "a/1.jpg").unlink()
    assert encrypt_tree(photos, new, new_key, prune=True, yes=True).ok
    assert [item.id for item in Trash(new).items()] == [opaque_id(new_key, "a/1.jpg")]


def test_the_golden_record(key, tmp_path):
    golden = Path(__file__).parents[1] / "golden/origins"
    (origin,) = read_origins(golden, key, strict=True)
    short = [int.from_bytes(hashlib.sha256(data).digest()[:8]) for data in (b"a.jpg", b"photo")]
    assert (origin.place, origin.entries.tolist()) == (hashlib.sha256(b"/card").digest(), [(*short, 7, True)])
    assert Unrendered(golden, key).has("a.jpg")
    write_origin(tmp_path, key, origin)
    (written,) = (tmp_path / ORIGINS).iterdir()
    assert written.read_bytes() == (golden / ORIGINS / written.name).read_bytes()
