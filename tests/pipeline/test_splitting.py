from collections import Counter

import numpy as np
import pytest

from input_pipeline.labels import read_labels
from input_pipeline.splitting import split_labels
from input_pipeline.tables import read_table

ROWS = [f"{number}.jpg,class{number % 10},'=note" for number in range(200)]


@pytest.fixture
def labels(tmp_path):
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,note", *ROWS, "bare.jpg,,"]))
    return tmp_path / "labels.csv"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "split.csv"


def pairs(path):
    table = read_labels(path)
    return Counter(zip(table.labels, table.splits, strict=True))


def test_a_split_by_photos_takes_its_share_of_every_class(evit, labels, out):
    assert evit("split", labels, out, "--validation", "0.1").status == 0
    shares = {"train": 12, "validation": 2, "test": 6}
    assert pairs(out) == {("", ""): 1} | {(f"class{n}", s): shares[s] for n in range(10) for s in shares}
    assert out.read_text().count(",'=note,") == 200


def test_a_split_by_classes_keeps_each_whole(evit, labels, out):
    assert evit("split", labels, out, "--by", "classes", "--test", "0.2").status == 0
    assert Counter(split for _, split in pairs(out)) == {"train": 8, "test": 2, "": 1}


@pytest.mark.parametrize("by", ["photos", "classes"])
def test_the_seed_decides_and_the_order_of_rows_does_not(labels, out, piped, by):
    def tested(source, seed):
        out.unlink(missing_ok=True)
        split_labels(source, out, by=by, seed=seed)
        table = read_labels(out)
        return {file for file, split in zip(table.files, table.splits, strict=True) if split == "test"}

    assert (
        tested(labels, 1) != tested(labels, 0) == tested(piped("\n".join(["file,label,n", *ROWS[::-1]])), 0)
    )


def test_small_classes_add_up_and_each_trains(labels, out):
    labels.write_text("file,label\n" + "".join(f"{number},{number // 2}\n" for number in range(200)))
    assert split_labels(labels, out, test=0.1) == {"train": 180, "test": 20}
    assert split_labels(labels, out, test=0.9) == {"train": 100, "test": 100}


def test_mistakes_get_one_line_and_lose_nothing(evit, labels, out, tmp_path):
    out.write_text(own := "file,label,split\nmine.jpg,cat,test\n")
    for arguments, words in [
        ([labels, out], "not an earlier split of these labels"),
        ([labels, labels], "also an input"),
        ([out, tmp_path / "new.csv"], "--column"),
        ([labels, out, "--test", "30"], "such as 0.3"),
        ([labels, out, "--test", "nan"], "such as 0.3"),
        ([labels, out, "--test", "0.01", "--by", "classes"], "too few labelled classes"),
        ([tmp_path, out, "--corel10k"], "number 1 is missing"),
        ([tmp_path, out, "--corel10k", "--seed", "0"], "drop --seed"),
    ]:
        status, _, err = evit("split", *arguments)
        assert (status, words in err, len(err.splitlines()), out.read_text()) == (1, True, 1, own)


def test_corel_s_splits_are_scikit_learn_s(evit, tmp_path, out):
    from sklearn.model_selection import train_test_split

    names, classes = [f"{number + 1}.jpg" for number in range(10_000)], np.arange(10_000) // 100
    out.touch()
    for name in names:
        (tmp_path / name).hardlink_to(out)
    assert evit("split", tmp_path, out, "--corel10k").status == 0
    tested = set(train_test_split(names, test_size=0.3, stratify=classes, random_state=2020)[1])
    assert read_table(out, ["file"]) == {
        "file": names,
        "label": list(map(str, classes)),
        "split_a": ["train"] * 7000 + ["test"] * 3000,
        "split_b": ["test" if name in tested else "train" for name in names],
    }


def test_corel_s_splits_are_the_published_ones(evit, shared_data, out):
    evit("split", shared_data("corel10k") / "images", out, "--corel10k")
    assert out.read_bytes() == (shared_data("corel10k") / "splits.csv").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_all_else_stays_as_it_was_written(evit, labels, out, encoding):
    lines = [
        ("Survey, 2026", ""),
        (";File;LABEL;Höhe (m);Note", ";Fold 1"),
        ('0;a\\1.jpg;1.0;-7,50;"two\nlines; =A1"', ";{}"),
        (";;;;", ""),
        ("1; a\\2.jpg ;1;+03", ";;{}"),
        ("2;b.jpg;NaN;;@home", ";"),
    ]
    labels.write_bytes("".join(f"{line}\r\n" for line, _ in lines).encode(encoding))
    for _ in range(2):
        assert evit("split", labels, out, "--column", "Fold 1", "--test", "0.5").status == 0
    splits = read_labels(out).splits
    assert sorted(splits) == ["", "test", "train"]
    assert out.read_bytes() == "".join(f"{a}{b}\r\n" for a, b in lines).format(*splits).encode(encoding)


def test_a_seed_gives_the_split_that_it_always_has(labels, out):
    labels.write_text("file,label\n" + "".join(f"{number},{number}.0\n" for number in range(10)))
    split_labels(labels, out, by="classes")
    assert [row for row, split in enumerate(read_labels(out).splits) if split == "test"] == [6, 8, 9]
