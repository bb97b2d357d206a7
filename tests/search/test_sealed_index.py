"""The sealed index in a folder: making it, searching it, and what happens when it is meddled with."""

import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from PIL import ExifTags, Image, ImageDraw, ImageOps

from evit_base.errors import EvitError
from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import OwnerKey, generate_key
from evit_jax.cipher.stored import opaque_id
from evit_jax.client.sealed import update
from evit_jax.client.sealed.index import Filter, open_sealed
from evit_jax.client.sealed.storage import Manifest, Row, quantised
from evit_jax.client.sealed.update import update_sealed_index
from evit_jax.jpeg.rendition import decode
from evit_jax.models.pretrained import Pretrained, load_pretrained
from evit_jax.search.protocol import ManifestHeader


def paths(outcome):
    assert outcome.status == 0, outcome.err
    return [hit["path"] for hit in json.loads(outcome.out)]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_results_are_the_models_own_and_the_originals_come_back(evit, vault, tiny_siglip, tmp_path):
    model, names = load_pretrained(tiny_siglip), sorted(vault.names)
    pixels = [model.prepare(decode((vault.photos / name).read_bytes())) for name in names]
    expected = dict(
        zip(names, model.embed_pixels(np.stack(pixels)) @ model.embed_words(["a dog"])[0], strict=True)
    )
    found = evit(*vault.search, "--text", "a dog", "-k", 99, "--html", tmp_path / "found.html")
    hits = json.loads(found.out)
    assert {hit["path"]: hit["score"] for hit in hits} == pytest.approx(expected, abs=0.01)
    assert [hit["score"] for hit in hits] == sorted((hit["score"] for hit in hits), reverse=True)
    assert (tmp_path / "found.html").read_text().count("<img") == len(names)

    query = vault.photos / "2021/b.jpg"
    assert paths(evit(*vault.search, query, "-k", 2, "--save", tmp_path / "found"))[0] == "2021/b.jpg"
    assert (tmp_path / "found/2021/b.jpg").read_bytes() == query.read_bytes()
    assert paths(evit(*vault.search, vault.file("2021/b.jpg"), "-k", 1)) == ["2021/b.jpg"]


def test_only_their_owner_can_read_what_a_search_writes(evit, vault, archive, built, tmp_path):
    keyless = "search", built, "--key", archive.key_file
    out, mask = tmp_path / "out", os.umask(0)
    try:
        for number, command in enumerate((vault.search, keyless)):
            outputs = "--save", out / f"{number}/found", "--html", out / f"pages/{number}.html"
            for _ in range(2):
                assert evit(*command, vault.photos / "2021/b.jpg", "-k", 2, *outputs).status == 0
    finally:
        os.umask(mask)
    assert len(files(out)) == 6
    assert {path.stat().st_mode & 0o077 for path in out.rglob("*")} == {0}


@pytest.mark.parametrize("spread", [1e-1, 1e-2, 1e-5])
def test_an_exact_copy_comes_first_among_near_copies(tmp_path, spread):
    """At the least spread they round to one vector, and only their sketches differ."""
    key, draw = OwnerKey.generate(), np.random.default_rng(0)
    vectors = draw.normal(size=64) + spread * draw.normal(size=(1500, 64))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    sketches = (draw.integers(0, 250, (16, 16)) + draw.integers(0, 2, (1500, 16, 16))).astype(np.uint8)
    writer = update.Writer(tmp_path, key, Manifest.new(key, "none", "", 64, False))
    pack = writer.pack({})
    for row, vector in enumerate(quantised(vectors)):
        writer.add([Row(str(row), "", "", "", pack, vector, sketches[row])])
    writer.commit()
    with open_sealed(tmp_path, key) as index:
        for row in range(0, 1500, 107):
            assert index.nearest(vectors[row], 1, sketches=sketches[[row]]) == [(str(row), 1)]
            assert index.like(str(row), 1) == [(str(row), 1)]


def test_words_stay_text_on_the_page(evit, shared_vault, tmp_path):
    evit(*shared_vault.search, "--text", "<script>a dog", "--html", tmp_path / "found.html")
    assert "&lt;script&gt;a dog" in (tmp_path / "found.html").read_text()


def test_nothing_plain_is_on_the_disk(evit, vault, tmp_path):
    paths(evit(*vault.search, "--text", "a dog"))
    kept = b"".join([*files(vault.index).values(), *files(tmp_path / "home").values()])
    with open_sealed(vault.index, vault.key) as index:
        secrets = [index.thumbnail(index.ids[0])[:20], index.ids[0].encode(), b".jpg", b"a dog", b"2021-"]
    assert not [secret for secret in (*secrets, os.fsencode(tmp_path)) if secret in kept]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--since", "2021"], "2021/a.jpg 2021/b.jpg 2021/[x]/c.jpg 2021-copies/a.jpg"),
        (["--until", "2019-07-04"], "old/taken.jpg"),
        (["--until", "2019-07-03"], ""),
        (["--since", "2019-08", "--until", "2020"], "old/Café.jpg"),
        (["--path", "2021/"], "2021/a.jpg 2021/b.jpg 2021/[x]/c.jpg"),
        (["--path", "2021/[x]"], "2021/[x]/c.jpg"),
        (["--path", "*/A.JPG", "--since", "2021-01-01"], "2021/a.jpg 2021-copies/a.jpg"),
        (["--path", "old/cafe\u0301.jpg"], "old/Café.jpg"),
    ],
)
def test_filters(evit, shared_vault, options, expected):
    assert set(paths(evit(*shared_vault.search, "--text", "a dog", *options))) == set(expected.split())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "give one thing"),
        (["x.jpg", "--text", "a"], "give one thing"),
        (["--text", "a", "--since", "2021-02-30"], "not a date"),
        (["--text", "a", "--since", "2022", "--until", "2021"], "swap the two"),
        (["--text", "a", "--rerank"], "not re-ranked"),
        (["--text", "a", "--keyless"], "leave --keyless out"),
        ([__file__], "test_sealed_index.py: "),
    ],
)
def test_mistakes(evit, shared_vault, options, cause):
    outcome = evit(*shared_vault.search, *options)
    assert outcome.status == 1
    assert cause in outcome.err


def test_places_that_are_refused(evit, vault, monkeypatch):
    assert "inside the cipher folder" in evit(*vault.search, "--text", "a", "--save", vault.cipher).err
    assert "evit push --index" in evit("index", vault.cipher, "http://x", "--key", vault.key_file).err
    assert "no photo passes" in evit(*vault.search, "--text", "a", "--path", "photos/2021").err
    monkeypatch.setenv("XDG_STATE_HOME", str(vault.key_file))
    assert "set XDG_STATE_HOME" in evit(*vault.search, "--text", "a").err


def test_only_the_owners_key_opens_it(evit, vault, tmp_path):
    evit("share", vault.cipher, "2021/a.jpg", "--key", vault.key_file, "--out", tmp_path / "share")
    generate_key(tmp_path / "other")
    before = files(vault.index)
    for key, cause in (
        (["--key", tmp_path / "share"], "a share file does not open"),
        (["--key", tmp_path / "other"], "wrong key"),
        ([], "give the owner's"),
    ):
        assert cause in evit("search", vault.index, vault.photos / "2021/a.jpg", *key).err
        assert cause in evit("index", vault.cipher, vault.index, *key).err
    assert files(vault.index) == before


def test_another_model_is_refused_and_a_moved_one_is_found(evit, vault, tiny_siglip, tiny_dinov2, tmp_path):
    assert "other weights" in evit(*vault.update, "--model", tiny_dinov2).err
    assert "other weights" in evit(*vault.search, "--text", "a", "--model", tiny_dinov2).err
    moved = shutil.copytree(tiny_siglip, tmp_path / "moved")
    assert evit(*vault.update, "--model", moved).status == 0
    shutil.rmtree(moved)
    assert "as --model" in evit(*vault.search, "--text", "a").err
    assert paths(evit(*vault.search, "--text", "a", "--model", tiny_siglip))


def test_an_update_embeds_only_what_changed_and_keeps_nothing_of_what_went(
    evit, vault, make_photo, monkeypatch
):
    before = files(vault.index)
    assert "0 added, 6 unchanged" in evit(*vault.update).err
    assert files(vault.index) == before

    vault.put("2021/a.jpg", make_photo(8))
    vault.put("new.jpg", make_photo(9))
    vault.file("2021/b.jpg").unlink()
    embedded, embed = [], Pretrained.embed_pixels
    monkeypatch.setattr(Pretrained, "embed_pixels", lambda self, x: embedded.append(len(x)) or embed(self, x))
    assert "1 added, 1 replaced, 1 removed, 4 unchanged" in evit(*vault.update).err
    assert embedded == [2]
    assert paths(evit(*vault.search, vault.photos / "2021/a.jpg", "-k", 1)) == ["2021/a.jpg"]
    with open_sealed(vault.index, vault.key) as index:
        assert set(index.paths) == {*vault.names, "new.jpg"} - {"2021/b.jpg"}
        held = [
            image for batch in index.manifest.batches for pack in batch.packs for image in index._pack(pack)
        ]
        assert sorted(held) == sorted(index.ids)
        assert sorted(os.listdir(vault.index / "parts")) == index.manifest.header.parts


def test_an_interrupted_update_keeps_its_work(vault, tiny_siglip, tmp_path, monkeypatch):
    for module, name, value in (
        (update, "COMMIT_SECONDS", 0),
        (update, "_EMBEDDED_AT_ONCE", 2),
        (update, "BATCH_ROWS", 4),
    ):
        monkeypatch.setattr(module, name, value)
    calls = iter([update._add])
    with monkeypatch.context() as patch:
        patch.setattr(update, "_add", lambda *arguments: next(calls, lambda *_: 1 / 0)(*arguments))
        with pytest.raises(ZeroDivisionError):
            update_sealed_index(vault.cipher, tmp_path / "second", vault.key, tiny_siglip)
    report = update_sealed_index(vault.cipher, tmp_path / "second", vault.key)
    assert (report.unchanged, report.added) == (2, 4)
    with open_sealed(tmp_path / "second", vault.key) as resumed, open_sealed(vault.index, vault.key) as whole:
        assert [len(batch.ids) for batch in resumed.manifest.batches] == [4, 2]
        assert resumed.paths == whole.paths
        np.testing.assert_allclose(
            [resumed.vector_of(image) for image in whole.ids], whole.vectors(), atol=0.01
        )


def test_bad_files_are_named_and_the_rest_are_done(evit, vault, make_photo):
    vault.put("good.jpg", make_photo(8))
    vault.put("cut.jpg", make_photo(9))
    vault.file("cut.jpg").write_bytes(vault.file("cut.jpg").read_bytes()[:-1])
    vault.file("broken.jpg").write_bytes(
        encrypt_bytes(b"\xff\xd8\xff!", vault.key, "broken.jpg", scheme="sealed")
    )
    outcome = evit(*vault.update)
    assert outcome.status == 1
    assert "1 added, 6 unchanged, 1 unsearchable, 1 failed" in outcome.err
    assert "broken.jpg is not searchable" in outcome.err
    vault.file("cut.jpg").unlink()
    assert evit(*vault.update) == (0, "", f"{vault.index}: 0 added, 7 unchanged, 1 unsearchable\n")


def test_a_row_gives_way_only_to_a_file_that_verifies(evit, vault):
    vault.file("2021/a.jpg").write_bytes(vault.file("2021/b.jpg").read_bytes())
    before = files(vault.index)
    assert "0 added, 5 unchanged, 1 failed" in evit(*vault.update).err
    assert files(vault.index) == before


def test_a_lone_thumbnail_does_not_show_its_size(evit, vault, make_photo):
    for name, picture in (("busy.jpg", make_photo(8)), ("blank.jpg", Image.new("RGB", (40, 30)))):
        vault.put(name, picture)
        evit(*vault.update)
    with open_sealed(vault.index, vault.key) as index:
        packs = index.manifest.batches[0].packs[-2:]
    assert len({(vault.index / "parts" / pack).stat().st_size for pack in packs}) == 1


def test_another_folder_takes_no_photos_away_unasked(evit, vault, tmp_path):
    other = shutil.copytree(vault.cipher, tmp_path / "other")
    (other / vault.file("2021/a.jpg").name).unlink()
    command = "index", other, vault.index, "--key", vault.key_file
    assert "would lose its photos" in evit(*command).err
    assert "1 removed" in evit(*command, "--prune").err
    assert "holds other files" in evit("index", other, vault.photos, "--key", vault.key_file).err


def test_keyless_files_can_be_indexed_with_a_warning(evit, vault, tiny_dinov2, tmp_path):
    encrypt_tree(vault.photos, tmp_path / "keyless", vault.key, Options(views=1))
    index, key = tmp_path / "second", ("--key", vault.key_file)
    made = evit("index", tmp_path / "keyless", index, *key, "--model", tiny_dinov2)
    assert "6 keyless files would show" in made.err
    assert paths(evit("search", index, vault.photos / "2021/b.jpg", *key, "--json"))[0] == "2021/b.jpg"
    assert "reads no words" in evit("search", index, "--text", "a dog", *key).err


@pytest.mark.parametrize("meddle", ["flip", "drop", "swap"])
def test_every_changed_part_is_noticed_and_mended(evit, vault, tmp_path, meddle):
    for which in ("batch", "pack"):
        with open_sealed(vault.index, vault.key) as index:
            batch = index.manifest.batches[0]
        part, other = (
            vault.index / "parts" / name
            for name in (batch.digest, batch.packs[0])[:: 1 if which == "batch" else -1]
        )
        part.write_bytes(
            other.read_bytes()
            if meddle == "swap"
            else part.read_bytes()[:-1] + bytes([part.read_bytes()[-1] ^ 1])
        )
        if meddle == "drop":
            part.unlink()
        search = *vault.search, "--text", "a dog", "--html", tmp_path / "found.html"
        assert "is missing or damaged" in evit(*search).err
        assert "was damaged" in evit(*vault.update).err
        assert len(paths(evit(*search))) == 6


def test_every_byte_of_the_manifest_counts(vault):
    path = vault.index / "manifest"
    sound = path.read_bytes()
    for place in range(0, len(sound), 3):
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        with pytest.raises(EvitError), open_sealed(vault.index, vault.key, new_index=True):
            pass


def test_a_lost_manifest_is_not_silently_replaced(evit, vault, tiny_siglip):
    (vault.index / "manifest").unlink()
    assert "no longer shows" in evit(*vault.search, vault.photos / "2021/a.jpg").err
    assert "lost its manifest" in evit(*vault.update, "--model", tiny_siglip).err
    assert "6 added" in evit(*vault.update, "--model", tiny_siglip, "--new-index").err


def test_a_swapped_or_older_file_is_not_saved(evit, vault, make_photo, tmp_path):
    old = vault.file("2021/a.jpg").read_bytes()
    vault.put("2021/a.jpg", make_photo(8))
    evit(*vault.update)
    for stand_in in (old, vault.file("2021/b.jpg").read_bytes()):
        vault.file("2021/a.jpg").write_bytes(stand_in)
        outcome = evit(*vault.search, vault.photos / "2021/a.jpg", "-k", 1, "--save", tmp_path / "found")
        assert outcome.status == 1
        assert "not the one that was indexed" in outcome.err
        assert not files(tmp_path / "found")


def test_duplicates(evit, vault, monkeypatch):
    command = "duplicates", vault.index, "--key", vault.key_file
    assert evit(*command, "--threshold", 1).out == "2021-copies/a.jpg\n2021/a.jpg\n"
    assert evit(*command, "--threshold", 1, "--path", "2021", "--json").out == "[]\n"
    assert "give a score" in evit(*command, "--threshold", "nan").err
    with open_sealed(vault.index, vault.key) as index:
        angles = np.radians([0, 40, 10, 90, 20, 50])
        index.vectors = lambda: np.stack([np.cos(angles), np.sin(angles)], axis=1)
        index.sketches = np.zeros_like(index.sketches)
        monkeypatch.setattr("evit_jax.client.sealed.index._TILE", 2)
        groups = index.duplicates(np.cos(np.radians(11)), Filter())
        assert [sorted(map(index.row, group)) for group in groups] == [[0, 2, 4], [1, 5]]


def screenshot(photo, ground):
    page = Image.new("RGB", (720, 1400), ground)
    page.paste(photo.resize((600, 400)), (60, 300))
    ImageDraw.Draw(page).text((60, 705), "Like  Comment  Share", "grey", font_size=30)
    return page


@pytest.mark.parametrize(
    "alter",
    [
        lambda photo: photo.convert("L"),
        lambda photo: photo.rotate(90, expand=True),
        lambda photo: ImageOps.mirror(photo.resize((1200, 800))),
        lambda photo: screenshot(photo, "white"),
        lambda photo: screenshot(photo, "black"),
    ],
)
def test_a_copy_is_lifted_and_no_other_photo(shared_vault, make_photo, alter):
    alter(make_photo(1)).save(copy := io.BytesIO(), "JPEG")
    with open_sealed(shared_vault.index, shared_vault.key) as index:
        vector = index.encoder.embed_pixels(index.encoder.prepare(decode(copy.getvalue()))[None])[0]
        cosines, (first, *rest) = dict(index.nearest(vector)), index.by_photo(copy.getvalue())
        assert index.describe(first.id)["path"] == "2021/b.jpg"
    assert 1 - first.score == pytest.approx(0.03 * (1 - cosines[first.id]), abs=1e-6)
    assert all(hit.score == cosines[hit.id] for hit in rest)


def test_duplicates_has_turned_grey_copies_and_not_blanks_of_two_colours(
    evit, vault, make_photo, monkeypatch
):
    monkeypatch.setattr("evit_jax.client.sealed.index._SKETCHED", 9)
    vault.put("turned.jpg", make_photo(1).convert("L").rotate(270, expand=True))
    for colour in ("black", "white"):
        vault.put(f"{colour}.png", Image.new("RGB", (60, 40), colour))
    evit(*vault.update)
    with open_sealed(vault.index, vault.key) as index:
        index.vectors = lambda: np.sqrt(0.2) * np.eye(9, 10) + np.sqrt(0.8) * np.eye(10)[-1]
        found = [[index.describe(image)["path"] for image in group] for group in index.duplicates()]
    assert found == [["2021-copies/a.jpg", "2021/a.jpg"], ["2021/b.jpg", "turned.jpg"]]


def test_a_camera_with_no_clock_gives_way_to_the_files_time(evit, vault, make_photo):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "0000:00:00 00:00:00"
    vault.put("zeros.jpg", make_photo(8), year=1999, exif=exif)
    evit(*vault.update)
    assert paths(evit(*vault.search, "--text", "a", "--until", "1999")) == ["zeros.jpg"]


def test_format_1_opens_and_is_as_the_manual_says(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "golden" / "search" / "sealed-index-1.zip") as archive:
        archive.extractall(tmp_path)
    key = OwnerKey(bytes(range(32)))
    with open_sealed(tmp_path / "index", key) as index:
        red = opaque_id(key, "red.png")
        assert index.describe(red) == {"id": red, "path": "red.png", "date": "2019-07-04T10:30:00"}
        assert Image.open(io.BytesIO(index.thumbnail(red))).getpixel((0, 0)) == pytest.approx(
            (255, 0, 0), abs=3
        )
        assert index.fetch(red) == (tmp_path / "vault" / red).read_bytes()
        vectors, sketches = index.vectors(), index.sketches
        assert set(sketches[index.row(red)].flat) == {76}

    line, box = (tmp_path / "index/manifest").read_bytes().split(b"\n", 1)

    def unseal(kind, box, public=b""):
        context = f"{kind} {ManifestHeader.read(line + bytes([10])).id}\n".encode() + public
        plain = ChaCha20Poly1305(key.hash("index", box[:32])).decrypt(bytes(12), box[32:], context)
        fields, data = plain.split(b"\n", 1)
        return json.loads(fields), data

    manifest, _ = unseal("manifest", box, line + b"\n")
    _, data = unseal("batch", (tmp_path / "index/parts" / manifest["batches"][0]["digest"]).read_bytes())
    assert data[vectors.size :].rstrip(b"\0") == sketches.tobytes()
    stored = np.frombuffer(data, np.int8, vectors.size).reshape(-1, manifest["dim"])
    np.testing.assert_allclose(stored / np.linalg.norm(stored, axis=1, keepdims=True), vectors, atol=1e-6)
