"""A label or a split word means the same in a label file, a tar, Parquet, TFDS and folders."""

import io
import json
import shutil
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from evit_jax.cipher.dataset_formats import masked_checksum
from evit_jax.cipher.decryption import list_photos
from evit_jax.cipher.label_file import class_names, read_names
from input_pipeline.labels import read_labels
from input_pipeline.store import open_features

Image.new("RGB", (16, 16), "teal").save(_file := io.BytesIO(), "JPEG")
PHOTO = _file.getvalue()
APPLE_DOUBLE = b"\0\5\x16\7" + bytes(60)


@pytest.fixture
def src(tmp_path):
    return tmp_path / "src"


@pytest.fixture
def outcome(run, key, src, tmp_path):
    """Encrypts `src`. Gives the message if that is refused, or else a word for each photo, by its path.

    A word is a letter for its class or a dash, and then its split, if it has one.
    """

    def encrypt(*options, keep=False):
        if not keep:
            shutil.rmtree(tmp_path / "cipher", ignore_errors=True)
        status, _, err = run("encrypt", src, tmp_path / "cipher", "--jobs", 1, *options)
        if status:
            assert keep or not list(tmp_path.glob("cipher/*.jpg"))
            return err.splitlines()[-1]
        rows, letters = {}, {"": "-"}
        if (tmp_path / "cipher/labels.csv").exists():
            table = read_labels(tmp_path / "cipher/labels.csv")
            splits = table.splits or [""] * len(table.files)
            rows = dict(zip(table.files, zip(table.labels, splits, strict=True), strict=True))
        paths = list_photos(tmp_path / "cipher", key)[0]
        photos = sorted(
            (path, id) for id, path in paths.items() if path.endswith(".jpg") and "._" not in path
        )
        found = (rows.get(id, ("", "")) for _, id in photos)
        return " ".join(letters.setdefault(label, chr(64 + len(letters))) + split for label, split in found)

    return encrypt


def put(path, content=PHOTO):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def tar(path, *members, **options):
    """A member is a photo's name, `name=text`, or `name->name` for a hard link."""
    with tarfile.open(put(path), "w", **options) as archive:
        for member in members:
            name, equals, text = member.partition("=")
            content = text.encode() if equals else APPLE_DOUBLE if "._" in name else PHOTO
            info = tarfile.TarInfo(name.partition("->")[0])
            if "->" in name:
                info.type, info.linkname, content = tarfile.LNKTYPE, name.partition("->")[2], b""
            info.size, info.pax_headers = len(content), {"SCHILY.xattr.com.apple.provenance": "1"}
            archive.addfile(info, io.BytesIO(content))


def parquet(path, names=None, **columns):
    rows = range(len(next(iter(columns.values()))))
    kinds = {column: {"_type": "ClassLabel", "names": listed} for column, listed in (names or {}).items()}
    table = pa.table({"image": [{"bytes": PHOTO, "path": f"{row}.jpg"} for row in rows], **columns})
    note = {"huggingface": json.dumps({"info": {"features": kinds}})}
    pq.write_table(table.replace_schema_metadata(note if kinds else None), put(path))


def field(number, body):
    size, length = len(body), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + body


def tfds(folder, splits, names=None, kind="Text"):
    """`splits` has the labels of each. A whole number takes its longest form, of ten bytes."""

    def feature(value):
        if isinstance(value, int):
            return field(
                3, field(1, bytes([value % 2**64 >> 7 * at & 127 | 128 * (at < 9) for at in range(10)]))
            )
        return field(1, field(1, value if isinstance(value, bytes) else value.encode()))

    for split, labels in splits.items():
        frames = b""
        for label in labels:
            entries = (
                field(1, field(1, name) + field(2, feature(v)))
                for name, v in ((b"image", PHOTO), (b"label", label))
            )
            record = field(1, b"".join(entries))
            frames += b"".join(
                part + masked_checksum(part) for part in (struct.pack("<Q", len(record)), record)
            )
        put(folder / f"train_set-{split}.tfrecord-00000-of-00001", frames)
    listed = [{"name": split, "shardLengths": [len(labels)]} for split, labels in splits.items()]
    content = {"image": {"type": "Image"}, "label": {"type": "ClassLabel" if names else kind}}
    put(folder / "dataset_info.json", json.dumps({"name": "train_set", "splits": listed}).encode())
    put(folder / "features.json", json.dumps({"content": content}).encode())
    if names:
        put(folder / "label.labels.txt", "\n".join(names).encode())


def labelled(src, kind, labels):
    """Makes a source of this kind with these labels, and returns the options that read them."""
    if kind == "csv":
        rows = (f"{put(src / f'{row}.jpg').name},{label}\n" for row, label in enumerate(labels))
        return "--labels", put(src.with_suffix(".csv"), "".join(["file,label\n", *rows]).encode())
    if kind == "folders":
        for row, label in enumerate(labels):
            put(src / "all" / label / f"{row}.jpg")
        return "--labels", "folders"
    if kind == "tar":
        tar(
            src / "a.tar",
            *(m for row, label in enumerate(labels) for m in (f"{row}.jpg", f"{row}.cls={label}\n")),
        )
    elif kind == "parquet":
        parquet(src / "a.parquet", label=labels)
    else:
        tfds(src, {"all": labels})
    return ()


@pytest.mark.parametrize("kind", ["csv", "tar", "parquet", "tfds", "folders"])
@pytest.mark.parametrize(
    ("labels", "expected", "options", "then"),
    [
        (
            "0 0.0e+00 1 -1 -1.0 -100 NULL None nan",
            "A A B - - - - - -",
            "--real-label None",
            "A A B - - - - C -",
        ),
        ("Asia Europe NA NaN unlabeled", "A B - - -", "--missing-label Asia", "- A - - -"),
        ("AF EU NA", "'NA'", "--real-label NA", "A B C"),
        ("Crack Dent None", "'None'", "--missing-label None", "A B -"),
        ("+1 -1", "'-1'", "--real-label -1", "A B"),
        ("-1 -2 0", "'-2'", "--real-label -1 --real-label -2", "A B C"),
        ("007 7 8", "'007'", "--lookalikes merge", "A A B"),
        ("Q q r", "'q'", "--lookalikes keep", "A B C"),
    ],
)
def test_a_label_means_the_same_in_every_source(outcome, src, kind, labels, expected, options, then):
    source = labelled(src, kind, sorted(labels.split(), key=lambda label: f"{label}/"))
    order = np.argsort(np.argsort([f"{label}/" for label in labels.split()]))

    def in_given_order(found):
        letters = {"-": "-"}
        return " ".join(letters.setdefault(found.split()[at], chr(64 + len(letters))) for at in order)

    first = outcome(*source)
    assert (
        (expected in first and options.split()[0] in first)
        if "'" in expected
        else in_given_order(first) == expected
    )
    assert in_given_order(outcome(*source, *options.split())) == then


@pytest.mark.parametrize("kind", ["parquet", "tfds"])
def test_each_number_in_a_list_of_classes_is_a_class(outcome, src, kind):
    names, numbers = (
        ["maillot", "Cardigan", "maillot", "cardigan", "None", "N/A"],
        [0, 1, 2, 3, 4, 5, -7, 255],
    )
    if kind == "tfds":
        tfds(src, {"all": numbers}, names)
    else:
        parquet(src / "a.parquet", {"label": names}, label=numbers)
    assert "label 255" in outcome()
    assert outcome("--missing-label", "255") == "A B C D E F - -"


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_name_with_two_class_numbers_needs_a_choice(outcome, src, kind):
    def source(*numbers):
        names = ["crane", "crane", "NULL", "NULL"]
        if kind == "parquet":
            parquet(src / "a.parquet", label=names, class_id=numbers)
            return ()
        rows = (f"{put(src / f'{n}.jpg').name},{names[n]},{numbers[n]}" for n in range(4))
        return label_file(src, *rows, header="file,label,class_id")

    assert outcome(*source(134, 134, 1, 2)) == "A A - -"
    assert "--label-column class_id" in outcome(*(options := source(134, 517, 1, 1)))
    assert outcome(*options, "--label-column", "class_id") == "A B C C"
    assert outcome(*options, "--label-column", "label") == "A A - -"


def test_parquet_files_share_their_classes(outcome, src):
    parquet(src / "0.parquet", {"label": ["cat", "dog"]}, label=[0, 1])
    parquet(src / "1.parquet", {"label": ["dog", "cat"]}, label=[0, 1])
    parquet(src / "2.parquet", label=[1.0, None, float("nan")])
    parquet(src / "3.parquet", label=pa.array(["cat"]).dictionary_encode())
    assert outcome() == "A B B A B - - A"


def test_several_columns_of_classes_need_a_choice(outcome, src):
    names = {"subset": ["train", "test"], "artist": ["a", "b"], "genre": ["c"]}
    parquet(src / "train-0.parquet", names, subset=[0, 1], artist=[0, 1], genre=[0, 0])
    assert "artist, genre" in outcome()
    assert outcome("--label-column", "Artist") == "Atrain Btest"


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ("._x.cls x.cls=1 ._x.jpg x.jpg __MACOSX/._y.cls y.jpg ._y.jpg y.cls=2", "A B"),
        ("z.cls=1 y.cls=2 x.cls=1 ./x.jpg ./y.jpg ./z.jpg", "A B A"),
        ("cat.1.jpg cat.1.cls=1 cat.2.jpg cat.2.cls=2 cat.3.jpg", "A B -"),
        ("1.jpg 1.cls=1 1.5.jpg 2.5.jpg 2.5.CLS=2", "- A B"),
        ('x.left.jpg x.right.jpg x.meta.json={"Label":1} y.jpg y.label.txt=2 y.txt=caption', "A A B"),
        ('x.jpg x.jpg.json={"label":3.0} y.jpg y.json={"cls":3} z.jpg z.json={"label":[3,4]}', "A A -"),
        ('x.jpg x.cls=134 x.json={"label":"crane"} y.jpg y.cls=517 y.json={"label":"crane"}', "A B"),
        ("a/1.jpg b/1.jpg b/1.cls=2 a/1.cls=1 c/1.jpg", "A B -"),
        ("x.jpg x.cls=1 y.jpg y.cls=2 x.jpg x.cls=2", "A B B"),
        ("x.jpg x.cls=1 y.jpg y.cls->x.cls", "A A"),
        (f"{'é' * 150}.jpg {'é' * 150}.cls=1", "A"),
        (
            'x.jpg x.json={"split":"val"} y.jpg y.split=Test z.jpg z.json={"split":null}',
            "-validation -test -",
        ),
        ("train/cat/1.jpg train/cat/1.cls=1 test/cat/1.jpg test/cat/1.cls=1", "Atest Atrain"),
        ("x.jpg x.jpg x.cls=1", "x.cls different"),
        ("x.jpg x.cls=1 x.cls=2", "x.cls different"),
        ('x.jpg x.json={"split":"te', "x.json cannot be read"),
        ("images/x.jpg labels/x.cls=1", "labels/x.cls is beside no photo"),
        ("x.jpg x.split=holdout", "'holdout'"),
    ],
)
def test_a_tar_s_labels_find_their_photos(outcome, src, members, expected):
    tar(src / "set.tar", *members.split(), format=tarfile.PAX_FORMAT)
    found = outcome()
    assert found == expected if expected[0] in "A-" else expected in found


@pytest.mark.parametrize(
    ("files", "expected", "options", "then"),
    [
        ("train2017/0 val2017/0", "Atrain Avalidation", "", ""),
        ("petsTestSet-0 train_val/train-0", "Atest Atrain", "", ""),
        ("test/gallery-0 test/query-0", "Agallery Aquery", "", ""),
        ("extra-0 train-0", "A Atrain", "extra=train", "Atrain Atrain"),
        ("test/train-0", "test, train", "test=test", "Atest"),
        ("train/pets-train-test-0", "train, test", "test=", "A"),
        ("fit-0 holdout-0", "(holdout)", "holdout=test --split-word =train", "Atrain Atest"),
        ("train_eval-0", "train, eval", "eval=val", "Avalidation"),
    ],
)
def test_a_path_names_one_split(outcome, src, files, expected, options, then):
    for file in files.split():
        parquet(src / f"{file}.parquet", label=[1])
    found = outcome()
    assert found == expected if expected[0] == "A" else expected in found
    assert not options or outcome("--split-word", *options.split()) == then


@pytest.mark.parametrize(
    ("file", "columns", "expected", "options", "then"),
    [
        ("train", {"Split": ["train", None]}, "Atrain A", "--split-column none", "Atrain Atrain"),
        ("train", {"is_test": [False, True]}, "Atrain Atest", "", ""),
        (
            "train",
            {"split": [0, 2]},
            "split is '0'",
            "--split-word 0=train --split-word 2=test",
            "Atrain Atest",
        ),
        ("train", {"split": ["train", "ood"]}, "'ood'", "--split-word ood=test", "Atrain Atest"),
        (
            "train",
            {"fold": [1, 2]},
            "'fold'",
            "--split-word 1=train --split-word 2=val",
            "Atrain Avalidation",
        ),
        ("test", {"fold": [1, 2]}, "Atest Atest", "", ""),
        ("test", {"split": ["train", "test"]}, "by its path", "--split-column split", "Atrain Atest"),
    ],
)
def test_a_dataset_s_columns_are_read_as_a_label_file_s(outcome, src, file, columns, expected, options, then):
    parquet(src / f"{file}-0.parquet", label=[1, 1], **columns)
    found = outcome()
    assert found == expected if expected[0] == "A" else expected in found
    assert not options or outcome(*options.split()) == then


def test_tfds_goes_by_its_own_splits_and_not_by_its_name(outcome, src):
    tfds(src, {"seen": ["a"], "unseen": ["b"]})
    assert "seen, unseen" in outcome()
    assert outcome("--split-word", "seen=train") == "Atrain B"


def test_the_first_shard_refuses_before_it_works(outcome, src):
    tar(src / "a.tar", "x.jpg", "x.cls=Cat", "y.jpg", "y.cls=cat")
    assert "--lookalikes" in outcome("--shard", "0/2")


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("car train", "A B"),
        ("bullet_train car gallery test_tube train", "A B C D E"),
        ("car/red train/steam", "A B"),
        ("gallery/2024", "A"),
        ("invalid valid", "A B"),
        ("pets/Train/cat pets/valid/cat", "Atrain Avalidation"),
        ("cat/test cat/train dog/train", "Atest Atrain Btrain"),
        ("test train/car train/train", "-test Atrain Btrain"),
        ("train/cat", "Atrain"),
        ("kaggle/test kaggle/train", "-test -train"),
        (".Trashes/501 __MACOSX/cat cat cat/.cache dog", "- - - A B"),
        ("test/cat/.ipynb_checkpoints train/cat", "- Atrain"),
        ("test/images train/n1/images train/n2/images val/images", "-test Atrain Btrain -validation"),
        ("seg_test/seg_test/sea seg_train/seg_train/ice seg_train/seg_train/sea", "Atest Btrain Atrain"),
        ("train2017/cat val2017/cat", "Atrain Avalidation"),
        ("test/gallery/1 test/query/1 train/2", "Agallery Aquery Btrain"),
        ("extra gallery/-1 gallery/1 query/1", "A -gallery Bgallery Bquery"),
        ("cub/images/1 cub/images/2 cub/segmentations/1", "A B -"),
        ("train/drawings train/photos val/photos", "Atrain Btrain Bvalidation"),
        ("masks no_masks", "A B"),
        ("pets/annotations/trimaps pets/images", "names a class"),
        ("oxbuild_images", "names a class"),
        ("data_256/a/abbey test_256 val_256", "'test_256'"),
        ("bounding_box_test bounding_box_train gt_bbox query", "'query'"),
        ("cat dog test/cat", "'test'"),
        ("test/cat train/cat train/cat/val", "'val'"),
        ("test/cat train/train/cat train/val/cat", "train, val"),
        ("holdout/cat train/cat", "holdout"),
        ("ood/cat train/cat train/dog", "train and ood"),
        ("x/fold1/cat x/fold2/cat", "fold1 and fold2"),
        ("car/images train/images", "A B"),
        ("RECYCLER _unlabeled cat", "- - A"),
    ],
)
def test_folders(outcome, src, folders, expected):
    for folder in folders.split():
        put(src / folder / "1.jpg")
    found = outcome("--labels", "folders")
    assert found == expected if expected[0] in "A-" else expected in found


def test_the_owner_says_what_a_train_beside_an_unknown_word_is(outcome, src):
    put(src / "ood/cat/1.jpg"), put(src / "train/cat/1.jpg")
    assert outcome("--labels", "folders", "--real-label", "train") == "A B"
    for labels in (("--labels", "folders"), label_file(src, "ood/cat/1.jpg,a", "train/cat/1.jpg,a")):
        assert "may be splits" in outcome(*labels)
        assert outcome(*labels, "--split-word", "ood=test") == "Atest Atrain"


def test_places_training_folder_is_named_by_the_owner(outcome, src):
    for folder in ("data_256/a/abbey", "data_256/a/alley", "test_256", "val_256"):
        put(src / folder / "1.jpg")
    assert (
        outcome("--labels", "folders", "--split-word", "data_256=train") == "Atrain Btrain -test -validation"
    )


def test_the_owner_says_what_a_folder_is(outcome, src):
    for folder in ("cat", "dog", "test/cat"):
        put(src / folder / "1.jpg")
    assert outcome("--labels", "folders", "--real-label", "test") == "A B C"
    said = "--split-word", "test=test", "--split-word", "=train"
    assert outcome("--labels", "folders", *said) == "Atrain Btrain Atest"


@pytest.mark.parametrize("lists", ["Ebay_test.txt Ebay_train.txt", "train_test_split.txt"])
def test_folders_beside_a_benchmark_s_lists_are_refused(outcome, src, lists):
    put(src / "bicycle_final/1.jpg"), put(src / "chair_final/1.jpg")
    for name in ("Split, Croatia.txt", "train.jpg.json", "test.jpg.json"):
        put(src / name, b"{}")
    assert outcome("--labels", "folders") == "A B"
    for name in lists.split():
        put(src / name, b"1 1")
    assert lists.split()[-1] in outcome("--labels", "folders")
    assert outcome("--labels", "folders", "--split-column", "none") == "A B"


def test_folders_in_shards_keep_the_shards_splits(outcome, src):
    tar(src / "pets-test-0.tar", "cat/1.jpg", "2.jpg")
    tar(src / "pets-train-0.tar", "cat/1.jpg")
    assert outcome("--labels", "folders") == "-test Atest Atrain"


def test_a_tar_for_each_class(outcome, src, key, tmp_path):
    for name in ("train/n01", "train/n02", "val/n01"):
        tar(src / f"{name}.tar", "1.jpg")
    assert outcome("--labels", "folders") == "Atrain Btrain Avalidation"
    table = read_labels(tmp_path / "cipher/labels.csv")
    assert sorted(class_names(key, table.labels, table).values()) == ["n01.tar", "n02.tar"]
    assert "one row for both" in outcome("--labels", put(tmp_path / "l.csv", b"file,label\n1.jpg,cat"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_names_is_read_as_a_windows_editor_saves_it(encoding, tmp_path):
    assert read_names(put(tmp_path / "names.txt", "cat\r\ncafé\r\n".encode(encoding))) == ["café", "cat"]


def label_file(src, *rows, header="file,label"):
    return "--labels", put(src.with_suffix(".csv"), "\n".join([header, *rows]).encode())


def test_labels_with_no_split_leave_a_dataset_its_own(outcome, src):
    tar(src / "train-0.tar", "x.jpg", "x.cls=Cat", "x.cls=cat")
    tfds(src / "more", {"test": ["unknown", "dog"]})
    names = {"artist": ["a"], "genre": ["b"]}
    parquet(src / "all.parquet", names, artist=[0, 0], genre=[0, 0], is_val=[False, True])
    labels = label_file(src, "x.jpg,1", "0.jpg,1", "1.jpg,2", "000000.jpg,2")
    assert outcome(*labels) == "Atrain Bvalidation Btest -test Atrain"
    assert outcome(*labels, "--split-column", "none") == "A B B - A"
    assert outcome(*labels, "--split-column", "is_val") == outcome(*labels)
    assert outcome(*label_file(src, "x.jpg,1,test", header="file,label,split")) == "- - - - Atest"


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("Test train", "Atest Atrain"),
        ("a/val/1 a/train/1", "Atrain Avalidation"),
        ("car test train", "A A A"),
    ],
)
def test_labels_with_no_split_leave_folders_theirs(outcome, src, folders, expected):
    rows = (f"{put(src / folder / '1.jpg').relative_to(src)},cat" for folder in folders.split())
    assert outcome(*label_file(src, *rows)) == expected


def test_labels_with_no_split_leave_a_cipher_folder_its_own(outcome, evit, src, tmp_path):
    def extracted(*options):
        assert evit("extract", tmp_path / "cipher", tmp_path / "f.npz", *labels, *options).status == 0
        return open_features(tmp_path / "f.npz").catalogue.splits

    put(src / "1.jpg"), put(src / "2.jpg")
    split = label_file(src, "1.jpg,a,train", "2.jpg,a,test", header="file,label,split")
    assert outcome(*split, "--keep-names", "--scheme", "shuffled") == "Atrain Atest"
    labels = label_file(src, "1.jpg,a", "2.jpg,b")
    assert outcome(*labels, "--keep-names", keep=True) == "Atrain Btest"
    assert extracted().tolist() == extracted("--split-column", "split").tolist() == ["train", "test"]
    assert extracted("--split-column", "none") is None
    assert outcome(*labels, "--keep-names", "--split-column", "none", keep=True) == "A B"


@pytest.mark.parametrize(
    ("column", "cells", "is_split"),
    [
        ("class_name", "car train", False),
        ("seen", "bus car train van", False),
        ("use", "ood ood train", True),
    ],
)
def test_a_train_among_vehicles_is_no_split(outcome, src, column, cells, is_split):
    parquet(src / "a.parquet", label=[1] * len(cells.split()), **{column: cells.split()})
    assert ("may be a split" in outcome()) == is_split


def test_a_later_run_does_not_respell_a_class_unasked(outcome, src, tmp_path):
    def labels(row):
        return label_file(src, row)

    put(src / "1.jpg"), put(src / "2.jpg")
    assert outcome(*labels("1.jpg,Red Fox")) == "A -"
    assert "--lookalikes" in outcome(*labels("2.jpg,red_fox"), keep=True)
    assert outcome(*labels("2.jpg,red_fox"), "--lookalikes", "merge", keep=True) == "A A"
    assert outcome(*labels("2.jpg,NULL"), keep=True) == "A -"


@pytest.mark.parametrize("name", ["features.npz", "features"])
def test_features_keep_a_class_that_was_called_real(run, evit, src, tmp_path, name):
    labels = labelled(src, "csv", ["NA", "NULL", "3"])
    assert run("encrypt", src, tmp_path / "cipher", "--scheme", "shuffled", "--keep-names").status == 0
    assert evit("extract", tmp_path / "cipher", tmp_path / name, *labels, "--real-label", "NA").status == 0
    assert open_features(tmp_path / name).catalogue.labels.tolist() == ["NA", "", "3"]


@pytest.mark.parametrize("labels", [[0, 1, -1, -100], [0, 1, np.nan, -1], ["Cat", "cat", "NA", "#N/A"]])
def test_features_made_elsewhere_have_no_class_of_the_unlabelled(tmp_path, labels):
    arrays = {"lengths": np.zeros((4, 384, 128), np.uint8), "huffman": np.zeros((4, 522), np.int32)}
    np.savez(tmp_path / "f.npz", **arrays, labels=labels, splits=["Train", "val", "test", ""])
    catalogue = open_features(tmp_path / "f.npz").catalogue
    assert catalogue.class_numbers.tolist() == [0, 1, -1, -1]
    assert catalogue.splits.tolist() == ["train", "validation", "test", ""]
