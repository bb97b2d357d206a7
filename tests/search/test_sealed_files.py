"""Sealed files where there is no key: in a keyless job's folder, as a query, and on the server."""

import subprocess
import tempfile
from pathlib import Path

import pytest

from evit_base.errors import EvitError
from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.client.query_vector import query_vector
from evit_jax.evaluation.files import read_embeddings
from evit_jax.jpeg.header import HEADER_BYTES, DamagedError, SealedError, read_header
from evit_jax.search.index import Index
from evit_jax.search.neighbours import SNAPSHOT
from evit_jax.search.protocol import Tally, version_of
from evit_jax.search.update import update_index
from input_pipeline.store import open_features

CURE = "evit index CIPHER INDEX --key KEY --model siglip"
PHOTO, OTHER = "kind0/photo0.jpg", "kind1/photo0.jpg"


@pytest.fixture(scope="module")
def sealed(archive):
    return encrypt_bytes((archive.photos / PHOTO).read_bytes(), archive.key, PHOTO, scheme="sealed")


@pytest.fixture
def vault(sealed, tmp_path):
    (tmp_path / "vault").mkdir()
    for name in ("a.jpg", "c.jpg"):
        (tmp_path / "vault" / name).write_bytes(sealed)
    return tmp_path / "vault"


@pytest.fixture
def job(evit, model, tmp_path):
    """Runs a keyless command on some cipher files."""
    return lambda command, source, out, *flags: evit(
        command, source, tmp_path / out, *flags, *(() if command == "extract" else ("--model", model))
    )


def files_with(folder, content):
    return [path.name for path in folder.rglob("*") if path.is_file() and content in path.read_bytes()]


@pytest.mark.parametrize("command", ["extract", "embed", "index"])
def test_a_keyless_command_names_the_cure(job, vault, tmp_path, command):
    for source in (vault, vault / "a.jpg"):
        result = job(command, source, "out.npz")
        (line,) = result.err.splitlines()
        assert result.status == 1
        assert "sealed" in line
        assert CURE in line
    assert list(tmp_path.iterdir()) == [vault]


@pytest.mark.parametrize(
    ("command", "out", "ids_in"),
    [
        ("extract", "out.npz", lambda path: open_features(path).catalogue.ids),
        ("extract", "out", lambda path: open_features(path).catalogue.ids),
        ("embed", "out.npz", lambda path: read_embeddings(path).ids),
    ],
)
def test_in_a_mixed_folder_they_are_passed_over(job, archive, vault, tmp_path, command, out, ids_in):
    (vault / "b.jpg").write_bytes(archive.files[PHOTO])
    for shard, passed in (("0/3", 1), ("1/3", 0), ("2/3", 1), ("0/1", 2)):
        result = job(command, vault, out, "--shard", shard)
        assert result.status == 0
        assert (f"passed over {passed} sealed file" in result.err) == bool(passed)
        if shard in ("2/3", "0/1"):
            assert ids_in(tmp_path / out).tolist() == ["b.jpg"]
            if command == "embed":
                # A finished output would be skipped.
                (tmp_path / out).unlink()


def test_a_cut_sealed_file_is_a_failure(job, archive, vault, sealed):
    (vault / "b.jpg").write_bytes(archive.files[PHOTO])
    (vault / "c.jpg").write_bytes(sealed[:HEADER_BYTES])
    for command, out in (("extract", "out.npz"), ("index", "out")):
        result = job(command, vault, out)
        assert result.status == 1
        assert "c.jpg: damaged" in result.err
        assert "passed over 1 sealed file," in result.err


def test_an_update_drops_the_vector_of_a_photo_that_is_now_sealed(archive, vault, sealed, index):
    for name in ("b.jpg", "d.jpg"):
        (vault / name).write_bytes(archive.files[PHOTO])
    index.put("a.jpg", [sealed])
    assert update_index(vault, index.path) == Tally(added=2, unsearchable=2)
    (vault / "b.jpg").write_bytes(sealed)
    assert update_index(vault, index.path) == Tally(removed=1, unchanged=1, unsearchable=3)
    assert [entry.id for entry in index.entries()] == ["a.jpg", "d.jpg"]


def test_a_sealed_file_is_no_keyless_query(index, http, sealed):
    for use in (index.search, index.model.embed_images):
        with pytest.raises(SealedError, match=CURE):
            use(sealed)
    answer = http.post("/search", content=sealed)
    assert answer.status_code == 400
    assert CURE in answer.json()["detail"]


def test_the_server_keeps_them_beside_keyless_files(http, archive, sealed):
    files = {"a": sealed, "b": archive.files[PHOTO], "c": sealed, "d": archive.files[OTHER], "e": sealed}
    assert {http.put(f"/images/{name}", content=data).status_code for name, data in files.items()} == {201}
    assert {name: http.get(f"/images/{name}").content for name in http.get("/images").json()} == files
    assert http.get("/images?after=a&limit=3").json() == ["b", "c", "d"]
    info = http.get("/info").json()
    assert [info[name] for name in ("images", "sealed_files", "scheme", "quality")] == [2, 3, "shuffled", 100]
    for rerank in ("false", "true"):
        hits = http.post(f"/search?rerank={rerank}", content=files["b"]).json()
        assert {hit["id"] for hit in hits} == {"b", "d"}

    assert [http.request(verb, "/images/e").status_code for verb in ("DELETE", "DELETE", "GET")] == [
        204,
        404,
        404,
    ]
    versions = dict.fromkeys("abe", version_of(read_header(sealed))) | {"c": "00"}
    assert http.post("/missing", json=versions).json() == {"b": "different", "c": "different", "e": "absent"}


def test_a_damaged_upload_leaves_the_old_file(index, sealed):
    index.put("a", [sealed])
    for bad in (sealed[:HEADER_BYTES], sealed[:-1], sealed + b"\0", sealed[:22] + b"\1" + sealed[23:]):
        with pytest.raises(DamagedError):
            index.put("a", [bad[:50], bad[50:]])
    assert index.fetch("a") == sealed
    assert len(list(index.path.rglob("*.jpg"))) == 1
    assert not list((index.path / "pending").iterdir())


def test_replacing_one_kind_by_the_other_leaves_nothing_of_it(index, archive, sealed, tmp_path):
    def left(*contents):
        # From a copy: reading the database in this process would drop its locks.
        subprocess.run(["cp", "-r", index.path, copy := Path(tempfile.mkdtemp(dir=tmp_path))], check=True)
        return [name for content in contents for name in files_with(copy, content)]

    keyless = archive.files[PHOTO]
    traces = index.embed(keyless).tobytes(), keyless[100:1000]
    index.put("a", [keyless])
    index.put("b", [archive.files[OTHER]])
    (index.path / SNAPSHOT).write_bytes(traces[0])
    assert len(left(*traces)) >= 3
    assert index.search(keyless)[0].id == "a"

    assert index.put("a", [sealed])
    assert not left(*traces)
    assert (len(index), index.sealed_files, index.fetch("a")) == (1, 1, sealed)
    assert [hit.id for hit in index.search(keyless)] == ["b"]

    assert index.put("a", [keyless])
    assert not left(sealed[100:1000])
    assert (len(index), index.sealed_files, index.fetch("a")) == (2, 0, keyless)
    assert index.search(keyless)[0].id == "a"


def test_a_restart_keeps_a_sealed_file_that_was_committed_before_a_kill(index, sealed):
    index.put("a", [sealed])
    (index.path / "pending" / index.entry("a").stored).touch()
    index.close()
    with Index.open(index.path) as restarted:
        restarted.open_disk()
        assert restarted.fetch("a") == sealed


def test_evaluate_and_query_vector_name_the_cure(evit, model, vault, sealed):
    for arguments in ([vault], [model, "--data", vault]):
        assert CURE in evit("evaluate", *arguments).err
    with pytest.raises(EvitError, match=CURE):
        query_vector(sealed, model)
