"""`published.zip` holds five pictures of noise as webdataset, datasets and TFDS themselves wrote them."""

import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evit_base.workers import Workers
from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.cipher.decryption import list_photos
from evit_jax.cipher.label_file import opaque_label
from evit_jax.jpeg.folder import SHARDS, check_complete, cipher_ids
from input_pipeline.labels import read_labels
from input_pipeline.shards import Shard

TFDS = {
    **{f"{n}.jpg": (n, ("cat", "dog")[n % 2], "train" if n < 3 else "test") for n in range(4)},
    "4.jpg": (4, "", "test"),
}


@pytest.fixture
def published(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("published.zip"), tmp_path / "published")
    return tmp_path / "published"


@pytest.fixture
def noise(published):
    with tarfile.open(published / "wds/pets-train-0000.tar") as first:
        photos = [first.extractfile(f"00{n}.jpg").read() for n in range(3)]
    with tarfile.open(published / "wds/pets-train-0001.tar") as second:
        return photos + [second.extractfile(f"00{n}.jpg").read() for n in (3, 4)]


@pytest.fixture
def cipher(tmp_path):
    return tmp_path / "cipher"


@pytest.fixture
def labels_of(key, cipher):
    """Each photo's label, out of `words`, and its split, by its path."""

    def read(*words):
        table, paths = read_labels(cipher / "labels.csv"), list_photos(cipher, key)[0]
        plain = {opaque_label(key, word): word for word in ("", *words)}
        rows = zip(table.files, table.labels, table.splits or [None] * len(table.files), strict=True)
        return {paths[file]: (plain[label], split) for file, label, split in rows}

    return read


@pytest.fixture
def restored(run, cipher, contents, tmp_path):
    def decrypt():
        assert run("decrypt", cipher, tmp_path / "deep" / "back").status == 0
        return contents(tmp_path / "deep" / "back")

    return decrypt


def write_tar(path, members):
    """A member whose content is text is a link to that."""
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def test_webdataset_shards(run, published, cipher, noise, restored, labels_of):
    assert run("encrypt", published / "wds", cipher).status == 0
    expected = {
        f"pets-{word}-000{n // 3}.{ending}/00{n}.jpg": (noise[n], (str(n % 2), split))
        for word, ending, split in (("train", "tar", "train"), ("val", "tar.gz", "validation"))
        for n in range(5)
    }
    assert restored() == {name: photo for name, (photo, _) in expected.items()}
    assert labels_of("0", "1") == {name: row for name, (_, row) in expected.items()}


def test_members_that_are_undecodable_cached_or_excluded(run, cipher, noise, restored, labels_of, tmp_path):
    kept = {"a.jpg": noise[0], "b.jpg": b"no picture"}
    others = {"a.cls": b"cat", "b.cls": b"dog", "@eaDir/a.jpg/M.jpg": noise[1], "c.png": noise[2]}
    tar = write_tar(tmp_path / "set.tar", sorted((kept | others).items()))
    for command in (["encrypt", tar, cipher], ["verify", cipher, "--source", tar]):
        result = run(*command, "--exclude", "*.png", *["--scheme", "shuffled"] * (command[0] == "encrypt"))
        assert (result.status, "1 in thumbnail caches, 1 excluded by *.png" in result.err) == (0, True)
    assert restored() == {f"set.tar/{name}": data for name, data in kept.items()}
    assert labels_of("cat") == {"set.tar/a.jpg": ("cat", None)}
    assert "a dataset is not one" in run("encrypt", tar, cipher, "--prune").err


def test_hugging_face_parquet(run, published, cipher, noise, restored, labels_of):
    assert run("encrypt", published / "hf", cipher).status == 0
    labels, photos = labels_of("cat", "dog"), restored()
    assert len(labels) == len(photos) == 6
    for split in ("train", "test"):
        names = [f"data/{split}-00000-of-00001.parquet/{n}" for n in ("a.jpg", "000001.png", "a~2.jpg")]
        assert [labels[name] for name in names] == [("cat", split), ("dog", split), ("", split)]
        assert [photos[name] for name in names[::2]] == [noise[0], noise[2]]


@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
def test_tfds(run, published, cipher, noise, restored, labels_of, kind):
    assert run("encrypt", published / kind, cipher).status == 0
    labels = labels_of("cat", "dog")
    found = {Path(name).name: (noise.index(photo), *labels[name]) for name, photo in restored().items()}
    assert found == TFDS


def test_an_older_tfds_description(run, published, cipher, labels_of):
    folder = published / "tfrecord/pets/1.0.0"
    info = json.loads((folder / "dataset_info.json").read_text())
    del info["fileFormat"], info["splits"][0]["filepathTemplate"]
    content = {"image": {"type": "tfds.Image"}, "label": {"type": "tfds.ClassLabel"}}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_text(json.dumps({"type": "tfds.FeaturesDict", "content": content}))
    assert run("encrypt", folder, cipher).status == 0
    assert sorted(labels_of("cat", "dog").values()) == sorted(row[1:] for row in TFDS.values())


@pytest.mark.parametrize("count", [2, 17])
def test_shards_of_every_kind_equal_one_run(key, published, tmp_path, contents, count):
    whole = encrypt_tree(published, tmp_path / "whole", key, workers=Workers(2))
    parts = [encrypt_tree(published, tmp_path / "parts", key, shard=Shard(n, count)) for n in range(count)]
    assert sum(part.done["encrypted"] for part in parts) == whole.done["encrypted"] == 26
    assert sum(part.done.total() + part.skipped.total() for part in parts) == 26 + whole.skipped.total()
    check_complete(tmp_path / "parts")
    files = {name: data for name, data in contents(tmp_path / "parts").items() if not name.startswith(SHARDS)}
    assert files == contents(tmp_path / "whole")


def test_verify_names_what_is_missing_and_a_second_run_does_only_that(run, key, published, cipher, contents):
    encrypt_tree(published, cipher, key, Options(keep_names=True))
    before = contents(cipher)
    (cipher / "wds/pets-val-0000.tar.gz/001.jpg").unlink()
    status, _, err = run("verify", cipher, "--source", published)
    assert (status, "0000.tar.gz/001.jpg: missing" in err, "25 equal to the source" in err) == (1, True, True)
    assert encrypt_tree(published, cipher, key, Options(keep_names=True)).done == {
        "encrypted": 1,
        "already done": 25,
    }
    assert contents(cipher) == before


@pytest.mark.parametrize("options", [[], ["--keep-names"]])
def test_no_name_leads_outside_or_hides_another(run, noise, tmp_path, cipher, restored, options):
    names = [
        "../../up.jpg",
        f"{tmp_path}/root.jpg",
        "..\\..\\back.jpg",
        "a.jpg",
        "./a.jpg",
        "a~4.jpg",
        "a.jpg",
    ]
    names += ["é.jpg", "e\u0301.jpg", "b.png", "b.png.jpg", "猫" * 300 + ".jpg", "d/" * 3000 + "e.jpg", ".."]
    photos = [noise[0] + bytes([number]) for number in range(len(names))]
    write_tar(tmp_path / "in" / "x.tar", [*zip(names, photos, strict=True), ("link.jpg", "../key")])
    status, _, err = run("encrypt", tmp_path / "in" / "x.tar", cipher, *options)
    assert (status, "1 links" in err) == (0, True)
    assert sorted(restored().values()) == photos
    assert sorted(os.listdir(tmp_path)) == ["cipher", "deep", "in", "published"]
    assert os.listdir(tmp_path / "deep") == ["back"]


def cut(at):
    return lambda data: data[:at]


def flipped(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("wds/pets-train-0000.tar", cut(0)),
        ("wds/pets-train-0000.tar", cut(2048)),
        ("wds/pets-train-0000.tar", cut(2100)),
        ("wds/pets-train-0000.tar", flipped(2050)),
        ("wds/pets-val-0000.tar.gz", cut(-6)),
        ("hf/data/test-00000-of-00001.parquet", cut(-20)),
        ("tfrecord/pets/1.0.0/pets-test.tfrecord-00000-of-00001", cut(0)),
        ("tfrecord/pets/1.0.0/pets-test.tfrecord-00000-of-00001", flipped(700)),
        ("tfrecord/pets/1.0.0/pets-test.tfrecord-00000-of-00001", flipped(5)),
        ("tfrecord/pets/1.0.0/dataset_info.json", cut(50)),
        ("array_record/pets/1.0.0/pets-test.array_record-00000-of-00001", cut(500)),
    ],
)
def test_a_damaged_file_is_named_and_the_rest_are_done(run, published, cipher, file, damage):
    (published / file).write_bytes(damage((published / file).read_bytes()))
    status, _, err = run("encrypt", published, cipher, "--scheme", "shuffled")
    assert (status, err.startswith(file), "1 failed" in err, len(err.splitlines())) == (1, True, True, 2)
    # Records that have lost their description are sealed as they are.
    unread = 2 * file.endswith("dataset_info.json")
    assert len(read_labels(cipher / "labels.csv").files) == len(cipher_ids(cipher)) - unread >= 21


def test_a_row_without_bytes_is_not_fetched_and_other_pictures_are_named(
    run, noise, tmp_path, cipher, labels_of
):
    (tmp_path / "own.jpg").write_bytes(noise[1])
    images = [{"bytes": noise[0], "path": None}, {"bytes": None, "path": str(tmp_path / "own.jpg")}]
    table = pa.table({"mask": images, "image": images, "label": ["=cat", "dog"], "split": ["query", "test"]})
    pq.write_table(table, tmp_path / "train.parquet")
    status, _, err = run("encrypt", tmp_path / "train.parquet", cipher)
    assert (status, "own.jpg: the dataset holds no bytes" in err, "not those in mask" in err) == (
        1,
        True,
        True,
    )
    assert labels_of("=cat") == {"train.parquet/000000.jpg": ("=cat", "query")}


def test_other_labels_or_none_take_the_place_of_its_own(run, noise, tmp_path, cipher, labels_of):
    names = ["train/cat/1.jpg", "val/cat/2.jpg"]
    sidecar = ("train/cat/1.json", b'{"label": "own", "split": "gallery"}')
    source = write_tar(tmp_path / "x.tar", [sidecar, *zip(names, noise, strict=False)])
    (tmp_path / "l.csv").write_text(f"file,label\n{names[0]},a\nx.tar/{names[1]},b\n")
    run("encrypt", source, cipher, "--no-labels")
    assert not (cipher / "labels.csv").exists()
    for options, rows in [
        ([], [("own", "gallery"), ("", "validation")]),
        (["--labels", "folders"], [("cat", "gallery"), ("cat", "validation")]),
        (["--labels", tmp_path / "l.csv", "--split-column", "none"], [("a", None), ("b", None)]),
        (["--labels", tmp_path / "l.csv"], [("a", "gallery"), ("b", "validation")]),
    ]:
        assert run("encrypt", source, cipher, *options).status == 0
        assert [row for _, row in sorted(labels_of("own", "cat", "a", "b").items())] == rows


@pytest.mark.parametrize("name", ["holiday.jpg", "scans/no-ending", "picture.tar"])
def test_a_folder_with_a_photo_is_no_dataset(run, published, noise, cipher, restored, contents, name):
    (published / "scans").mkdir()
    (published / name).write_bytes(noise[0])
    assert run("encrypt", published, cipher).status == 0
    assert restored() == contents(published)
    assert not (cipher / "labels.csv").exists()


def test_labels_may_come_through_a_pipe(run, folder_of, noise, cipher, labels_of, piped):
    run("encrypt", folder_of({"a.jpg": noise[0]}), cipher, "--labels", piped("file,label\na.jpg,cat\n"))
    assert labels_of("cat") == {"a.jpg": ("cat", None)}
