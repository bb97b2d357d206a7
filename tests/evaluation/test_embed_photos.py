"""`evit embed` with a pretrained model, on plain photos."""

import json
import shutil

import numpy as np
import pytest

import evit_jax
from evit_base.errors import EvitError
from evit_jax.cipher.batch import Options
from evit_jax.cipher.stored import opaque_id
from evit_jax.evaluation.files import SUFFIXES, read_embeddings
from evit_jax.jpeg import rendition
from evit_jax.models.pretrained import load_pretrained

IDS = [f"kind{kind}/photo{number}.jpg" for kind in range(4) for number in range(6)]


@pytest.fixture(scope="module")
def expected(tiny_siglip, photo_folder):
    model = load_pretrained(tiny_siglip)
    pictures = [rendition.decode((photo_folder / name).read_bytes()) for name in IDS]
    return model.embed_pixels(np.stack([model.prepare(picture) for picture in pictures]))


@pytest.fixture(scope="module")
def cipher(tmp_path_factory, photo_folder):
    folder = tmp_path_factory.mktemp("cipher")
    evit_jax.encrypt_tree(
        photo_folder / "kind0", folder / "files", evit_jax.generate_key(folder / "key"), Options("shuffled")
    )
    return folder / "files"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_photos_are_embedded_and_scored(evit, tiny_siglip, photo_folder, expected, tmp_path, suffix):
    out, labels = tmp_path / f"out{suffix}", tmp_path / "labels.csv"
    assert evit("embed", photo_folder, out, "--model", tiny_siglip, "--batch-size", 3).status == 0
    ids, vectors, metadata = read_embeddings(out)
    assert ids.tolist() == IDS
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert metadata["model"] == load_pretrained(tiny_siglip).revision
    labels.write_text("file,label\n" + "".join(f"{name},{name[:5]}\n" for name in IDS))
    assert json.loads(evit("evaluate", out, "--labels", labels, "--json").out)["queries"] == 24


def test_one_photo_with_an_open_model_or_in_bfloat16(tiny_siglip, photo_folder, expected, tmp_path):
    photo, out, model = photo_folder / IDS[7], tmp_path / "one.npz", load_pretrained(tiny_siglip)
    assert evit_jax.embed(photo, out, model) == (1, 0, 32)
    assert read_embeddings(out).ids.tolist() == ["photo1.jpg"]
    np.testing.assert_allclose(read_embeddings(out).embeddings[0], expected[7], atol=1e-5)
    evit_jax.embed(photo, out, tiny_siglip, dtype="bfloat16")
    assert 1e-4 < np.linalg.norm(read_embeddings(out).embeddings[0] - expected[7]) < 0.05
    with pytest.raises(EvitError, match="open already"):
        evit_jax.embed(photo, out, model, dtype="bfloat16")


def test_shards_join_even_inside_the_folder_of_photos(evit, tiny_siglip, photo_folder, expected, tmp_path):
    photos = shutil.copytree(photo_folder, tmp_path / "photos")
    for shard in "2/3", "0/3", "1/3":
        assert not (photos / "out.npz").exists()
        assert evit("embed", photos, photos / "out.npz", "--model", tiny_siglip, "--shard", shard).status == 0
    ids, vectors, _ = read_embeddings(photos / "out.npz")
    assert ids.tolist() == IDS
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


@pytest.mark.parametrize("options", [Options("shuffled", views=1), Options()])
def test_a_key_gives_the_originals_vectors_under_their_cipher_ids(
    evit, tiny_siglip, photo_folder, expected, tmp_path, options
):
    photos = shutil.copytree(photo_folder / "kind0", tmp_path / "photos")
    (photos / "notes.txt").write_text("no picture")
    cipher, out, key = tmp_path / "cipher", tmp_path / "out.npz", evit_jax.generate_key(tmp_path / "key")
    evit_jax.encrypt_tree(photos, cipher, key, options)
    ids = [opaque_id(key, f"photo{number}.jpg") for number in range(6)]
    for shard in "1/2", "0/2":
        outcome = evit(
            "embed", cipher, out, "--key", tmp_path / "key", "--model", tiny_siglip, "--shard", shard
        )
        assert outcome.status == 0
    found = read_embeddings(out)
    assert found.ids.tolist() == sorted(ids)
    np.testing.assert_allclose(found.embeddings, expected[np.argsort(ids)], atol=1e-5)

    # A file under another photo's id would teach that photo the wrong vector.
    shutil.copyfile(cipher / ids[0], cipher / ids[1])
    assert evit_jax.embed_originals(cipher, out, key, tiny_siglip) == (5, 1, 32)
    assert ids[1] not in read_embeddings(out).ids


def test_bad_files_are_named_and_the_rest_done(evit, tiny_siglip, photo_folder, cipher, tmp_path):
    photos, photo = shutil.copytree(cipher, tmp_path / "photos"), (photo_folder / IDS[0]).read_bytes()
    files = {
        "good.JPG": photo,
        "no ending": photo,
        "cut\n.jpg": photo[:900],
        "._fork.jpg": b"?",
        "a.txt": b"?",
    }
    for name, content in files.items():
        (photos / name).write_bytes(content)
    (photos / "loop").symlink_to(photos)
    with open(photos / "huge.png", "wb") as file:
        file.truncate(1 << 30)
    status, _, err = evit("embed", photos, tmp_path / "out.npz", "--model", tiny_siglip)
    assert status == 1
    assert read_embeddings(tmp_path / "out.npz").ids.tolist() == ["good.JPG", "no ending"]
    for part in (
        "'cut\\n.jpg': a damaged",
        "huge.png: 1,073,741,824 bytes is over",
        "over 6 cipher",
        "2 failed",
    ):
        assert part in err


def test_mistakes_are_told_before_a_download(evit, tiny_siglip, photo_folder, cipher, tmp_path, monkeypatch):
    monkeypatch.setattr("evit_jax.models.pretrained.fetch", pytest.fail)
    np.savez(features := tmp_path / "features.npz", lengths=[1])
    out, absent = tmp_path / "out.npz", tmp_path / "absent"
    for arguments, message in [
        ((cipher, out, "--model", "siglip"), "--key KEY"),
        ((next(cipher.glob("*.jpg")), out, "--model", "dinov2"), "--key KEY"),
        ((cipher, out, "--key", cipher.parent / "key"), "leave out --key"),
        ((photo_folder, out, "--key", cipher.parent / "key", "--model", "dinov2"), "no cipher files"),
        ((features, out, "--model", "siglip"), "reads plain photos"),
        ((absent, out, "--model", "siglip"), "no such photo or folder"),
        ((photo_folder, features, "--model", "siglip"), "holds features"),
        ((photo_folder, out, "--model", tiny_siglip, "--dim", 8), "32 dimensions only"),
        ((photo_folder, out, "--model", tiny_siglip, "--batch-size", 0), "give 1 or more"),
    ]:
        status, _, err = evit("embed", *arguments)
        assert (status, len(err.splitlines())) == (1, 1)
        assert message in err
    assert not out.exists()


def test_a_huge_batch_size_does_not_hold_a_whole_folder_in_memory(tiny_siglip):
    assert load_pretrained(tiny_siglip, batch_size=100_000).batch_size < 10_000
