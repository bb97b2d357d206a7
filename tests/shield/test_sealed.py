"""From a sealed index to photos again, through a gallery."""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from evit_base.errors import EvitError
from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import load_owner_key
from evit_jax.cli.main import main
from evit_jax.client.sealed.index import open_sealed
from evit_jax.evaluation.files import read_embeddings
from evit_jax.search.index import Index
from evit_jax.search.server import create_app
from evit_jax.shield.files import read_manifest, write_manifest
from evit_jax.shield.hosts import open_host
from evit_jax.shield.keys import OwnerKeys, generate_keys
from evit_jax.shield.matching import mount
from evit_jax.shield.photos import PhotoGallery

PHOTO = "kind1/photo2.jpg"


class Archive(NamedTuple):
    vault: Path
    index: Path
    key: Path
    gallery: Path


@pytest.fixture(scope="module")
def made(tmp_path_factory, photo_folder, tiny_siglip, keys):
    folder = tmp_path_factory.mktemp("archive")
    vault, index, key, gallery = archive = Archive(*(folder / name for name in Archive._fields))
    for command in (
        ("keygen", key),
        ("encrypt", photo_folder, vault, "--key", key, "--scheme", "sealed"),
        ("index", vault, index, "--key", key, "--model", tiny_siglip),
        ("shield", "enroll", index, gallery, "--key", key, "--keys", keys, "--dim", 24),
    ):
        assert main(list(map(str, command))) == 0
    return archive


@pytest.fixture
def copy(made, tmp_path):
    shutil.copytree(made.key.parent, tmp_path / "copy")
    return Archive(*(tmp_path / "copy" / name for name in Archive._fields))


@pytest.fixture
def store(tmp_path):
    with Index.open(tmp_path / "server", "histogram", create=True) as index:
        yield index


@pytest.fixture
def find(evit, keys):
    def search(gallery, *options, status=0):
        outcome = evit("shield", "search", gallery, "--keys", keys, "--json", *options)
        assert outcome.status == status, outcome.err
        return json.loads(outcome.out)[0]

    return search


def test_words_and_photos_rank_as_in_the_index(made, find, evit, keys, photo_folder, tmp_path):
    assert evit("shield", "enroll", made.index, tmp_path / "g", "--key", made.key, "--keys", keys).status == 0
    for query in (["--text", "a dog"], [photo_folder / PHOTO]):
        plain = json.loads(evit("search", made.index, *query, "--key", made.key, "-k", 24, "--json").out)
        expected = {(hit["id"], hit["path"]): hit["score"] for hit in plain}
        found = find(tmp_path / "g", "-k", 24, *query)
        assert {(hit["id"], hit["path"]): hit["score"] for hit in found} == pytest.approx(expected, abs=1e-4)
        # 24 directions span 24 photos, so only the query's length changes.
        small = find(made.gallery, "-k", 24, *query)
        scores = np.array([[hit["score"], expected[hit["id"], hit["path"]]] for hit in small]).T
        np.testing.assert_allclose(*(each / np.linalg.norm(each) for each in scores), atol=2e-3)
    line = evit("shield", "search", made.gallery, photo_folder / PHOTO, "--keys", keys, "-k", 1).out
    assert line.split("\t")[::3] == ["photo2.jpg", PHOTO + "\n"]


def test_the_results_are_saved_and_shown_with_no_index(copy, find, photo_folder, tmp_path):
    shutil.rmtree(copy.index)
    outputs = ("--key", copy.key, "--save", tmp_path / "out", "--html", tmp_path / "page.html", "-k", 3)
    found = find(copy.gallery, "--text", "<b>dog", *outputs, "--from", copy.vault)
    page = (tmp_path / "page.html").read_text()
    assert (len(found), page.count("<img"), "&lt;b&gt;dog" in page) == (3, 3, True)
    for hit in found:
        assert (tmp_path / "out" / hit["path"]).read_bytes() == (photo_folder / hit["path"]).read_bytes()
    assert find(copy.gallery, copy.vault / found[1]["id"], *outputs)[0]["id"] == found[1]["id"]


def test_through_a_server(copy, find, evit, keys, serve, store, photo_folder, tmp_path):
    mount(app := create_app(store), copy.gallery, keys / "public")
    requests = []

    async def noting(scope, receive, send):
        requests.append(scope.get("path"))
        await app(scope, receive, send)

    url = serve(noting)
    assert evit("push", copy.vault, url, "--index", copy.index).status == 0
    assert evit("shield", "enroll", url, tmp_path / "g", "--key", copy.key, "--keys", keys).status == 0
    shutil.rmtree(copy.vault)
    requests.clear()
    (hit,) = find(url, photo_folder / PHOTO, "-k", 1, "--key", copy.key, "--save", tmp_path / "out")
    assert (tmp_path / "out" / PHOTO).read_bytes() == (photo_folder / PHOTO).read_bytes()
    assert requests == ["/shield", "/shield/legend", "/shield/match", f"/images/{hit['id']}"]
    requests.clear()
    assert len(find(url, "--text", "a dog", "-k", 99, "--key", copy.key)) == 24
    assert requests == ["/shield", "/shield/match"]
    evit("shield", "remove", copy.gallery, hit["id"], "--keys", keys)
    assert len(find(url, "--text", "a dog", "-k", 99)) == 23
    find(tmp_path / "g", photo_folder / PHOTO, "--key", copy.key, "--html", tmp_path / "page.html")

    with open_sealed(copy.index, load_owner_key(copy.key)) as index:
        secrets = [PHOTO.encode(), index.model_name.encode(), index.vectors()[0].tobytes()[:16], b"weights"]
    cached = list(Path(os.environ["XDG_CACHE_HOME"]).glob("evit-jax/legends/*"))
    assert cached
    for path in [*copy.gallery.iterdir(), *cached]:
        assert not any(secret in path.read_bytes() for secret in secrets)


def test_results_come_from_a_servers_own_folder(made, find, store, photo_folder, tmp_path):
    for path in made.vault.glob("*.jpg"):
        store.put(path.name, [path.read_bytes()])
    saving = ("--key", made.key, "--save", tmp_path / "out", "--from", store.path)
    find(made.gallery, photo_folder / PHOTO, "-k", 1, *saving)
    assert (tmp_path / "out" / PHOTO).read_bytes() == (photo_folder / PHOTO).read_bytes()


def test_a_gallery_follows_its_index(copy, find, evit, refused, keys, photo_folder, make_photo, tmp_path):
    enrolling = ("enroll", copy.index, copy.gallery, "--key", copy.key, "--keys", keys)
    evit("shield", *enrolling)
    before = sorted(copy.gallery.iterdir())
    assert "found 24 already" in evit("shield", *enrolling, "--dim", 24).err
    assert sorted(copy.gallery.iterdir()) == before
    refused("has 24 dimensions", *enrolling, "--dim", 8)
    refused("no prefix", *enrolling, "--prefix", "a/")

    gone = find(copy.gallery, photo_folder / "kind0/photo0.jpg")[0]
    (tmp_path / "more/kind1").mkdir(parents=True)
    make_photo(7).save(tmp_path / "more/new.jpg")
    make_photo(8).save(tmp_path / "more" / PHOTO)
    evit("encrypt", tmp_path / "more", tmp_path / "later", "--key", copy.key, "--scheme", "sealed")
    for path in (tmp_path / "later").glob("*.jpg"):
        shutil.copy(path, copy.vault)
    (copy.vault / gone["id"]).unlink()
    assert evit("index", copy.vault, copy.index, "--key", copy.key).status == 0
    refused("pass --replace", *enrolling)
    assert "1 items are not in" in evit("shield", *enrolling, "--replace").err
    assert "holds 24" in evit("shield", *enrolling, "--prune").err
    for path in ("new.jpg", PHOTO):
        found = find(
            copy.gallery, tmp_path / "more" / path, "--key", copy.key, "--save", tmp_path / "out", "-k", 99
        )
        assert found[0]["path"] == path
        assert gone["id"] not in {hit["id"] for hit in found}
    assert len(list(copy.gallery.glob("*.legend"))) == 1


def test_another_version_of_a_file_is_not_saved(copy, find, photo_folder, tmp_path):
    key, (first, second) = load_owner_key(copy.key), find(copy.gallery, photo_folder / PHOTO, "-k", 2)
    other = encrypt_bytes((photo_folder / "kind0/photo0.jpg").read_bytes(), key, path=PHOTO, scheme="sealed")
    (copy.vault / first["id"]).write_bytes(other)
    saving = ("--key", copy.key, "--save", tmp_path / "out", "--from", copy.vault)
    find(copy.gallery, photo_folder / PHOTO, "-k", 2, *saving, status=1)
    assert list((tmp_path / "out").rglob("*.jpg")) == [tmp_path / "out" / second["path"]]


def test_a_changed_gallery_is_noticed(copy, evit, refused, keys):
    searching = ("search", copy.gallery, "--text", "a dog", "--keys", keys)
    manifest = read_manifest(copy.gallery, OwnerKeys(keys).fingerprint, "")
    write_manifest(copy.gallery, manifest._replace(blocks=manifest.blocks * 2))
    refused("leaves out or adds items", *searching)
    write_manifest(copy.gallery, manifest)
    old = (copy.gallery / manifest.legend).read_bytes()
    evit("shield", "remove", copy.gallery, next(copy.vault.glob("*.jpg")).name, "--keys", keys)
    (legend,) = copy.gallery.glob("*.legend")
    legend.write_bytes(old)
    refused("is damaged", *searching)
    legend.rename(copy.gallery / manifest.legend)
    refused("lacks its legend", *searching)
    later = read_manifest(copy.gallery, manifest.key, "")
    write_manifest(copy.gallery, later._replace(legend=manifest.legend))
    refused("leaves out or adds items", *searching)
    refused("other items than", "enroll", copy.index, copy.gallery, "--key", copy.key, "--keys", keys)


def test_an_earlier_answer_is_noticed(made, keys):
    secret, answers = OwnerKeys(keys), []
    with open_host(made.gallery, secret) as host:

        def replay(queries):
            answers.append(host.match(queries))
            return answers[0]

        gallery = PhotoGallery(host._replace(match=replay), secret)
        assert len(gallery.by_words("a dog")) == 10
        with pytest.raises(EvitError, match="for other queries"):
            gallery.by_words("a dog")


def test_only_the_gallerys_model_is_used(made, find, refused, evit, keys, tiny_siglip, tiny_dinov2, tmp_path):
    moved = shutil.copytree(tiny_siglip, tmp_path / "moved")
    assert find(made.gallery, "--text", "a dog", "--model", moved)
    refused("other weights", "search", made.gallery, "--text", "a", "--keys", keys, "--model", tiny_dinov2)
    one, key = next(made.vault.glob("*.jpg")), ("--key", made.key)
    assert evit("index", one, tmp_path / "i", *key, "--model", tiny_dinov2).status == 0
    refused("another model", "enroll", tmp_path / "i", made.gallery, *key, "--keys", keys)
    evit("shield", "enroll", tmp_path / "i", tmp_path / "g", *key, "--keys", keys)
    refused("reads no words", "search", tmp_path / "g", "--text", "a", "--keys", keys)


def test_the_other_steps_take_an_index(made, evit, refused, keys, tmp_path):
    source, small = (made.index, "--key", made.key), tmp_path / "small.npz"
    refused("--plain", "compress", *source, small, "--dim", 8)
    refused("--plain", "hash", *source, small, "--keys", keys)
    assert not list(tmp_path.iterdir())
    rows = [f"kind{kind}/photo{seed}.jpg,{kind % 2}" for kind in range(4) for seed in range(6)]
    (tmp_path / "l.csv").write_text("\n".join(["file,label", *rows]))
    assert evit("shield", "compress", *source, small, "--labels", tmp_path / "l.csv", "--plain").status == 0
    assert read_embeddings(small).embeddings.shape == (24, 32)
    for step in (
        ("query", *source, tmp_path / "q", "--keys", keys, "--gallery", made.gallery),
        ("match", made.gallery, tmp_path / "q", tmp_path / "s", "--public", keys / "public"),
        ("reveal", tmp_path / "s", "--keys", keys, "-k", 1),
    ):
        outcome = evit("shield", *step)
    assert [line.split("\t")[1] for line in outcome.out.splitlines()] == ["1.000000"] * 24


def test_mistakes(made, refused, evit, keys, save, draw, photo_folder, tmp_path):
    searching, photo = ("search", made.gallery, "--keys", keys), photo_folder / PHOTO
    refused("only with a key", "enroll", made.index, tmp_path / "g", "--keys", keys)
    refused("holds no sealed index", "enroll", made.vault, tmp_path / "g", "--keys", keys, "--key", made.key)
    refused(
        "from 1 to 32", "enroll", made.index, tmp_path / "g", "--keys", keys, "--key", made.key, "--dim", 0
    )
    assert not (tmp_path / "g").exists()
    refused("one thing", *searching)
    refused("one thing", *searching, photo, "--text", "a")
    refused("give --key too", *searching, photo, "--save", tmp_path)
    refused("inside the gallery", *searching, photo, "--key", made.key, "--save", made.gallery / "out")
    refused("is also an input", *searching, photo, "--key", made.key, "--html", made.key)
    refused("no folder", *searching, photo, "--key", made.key, "--save", tmp_path, "--from", tmp_path / "no")
    refused("give its key", *searching, next(made.vault.glob("*.jpg")))
    refused("leave them out", *searching, save("q", draw(1, 32)), "--key", made.key, "--save", tmp_path)
    generate_keys(tmp_path / "other")
    refused("another key", "search", made.gallery, photo, "--keys", tmp_path / "other")
    evit("shield", "enroll", tmp_path / "q.npz", tmp_path / "g", "--keys", keys)
    refused("names no model", "search", tmp_path / "g", photo, "--keys", keys)
