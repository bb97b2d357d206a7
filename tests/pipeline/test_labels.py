import io
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evit_base.errors import DataError
from input_pipeline.labels import Meanings, read_labels
from input_pipeline.tables import read_table, write_table

CLEAN = "file,label,split\ntrip/café.jpg,plage d'été,train\n猫/b.png,cat,test\nc.jpg,cat,validation\n"

SAVED_AS = {
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 big-endian": CLEAN.encode("utf-16-be"),
    "semicolons": CLEAN.replace(",", ";"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": 'My "labels, 2026",,\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "capitals": CLEAN.replace("file,label,split", "File,LABEL,Split").replace("train", "Train"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "backslashes": CLEAN.replace("/", "\\").replace("c.jpg", ".\\c.jpg"),
    "nfd": unicodedata.normalize("NFD", CLEAN),
    "twice over": CLEAN + "\ufeff" + CLEAN,
    "padded with nul": CLEAN.replace("cat,", "cat\0,"),
    "short word": CLEAN.replace("validation", "val"),
    "other columns": CLEAN.replace("\n", ",note\n", 1).replace("train", "train,blurred"),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="labels.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_spreadsheets_save_them(saved, way):
    labels = read_labels(saved(SAVED_AS[way]))
    assert labels.files == ["trip/café.jpg", "猫/b.png", "c.jpg"]
    assert labels.labels == ["plage d'été", "cat", "cat"]
    assert labels.split_columns == {"split": ["train", "test", "validation"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("file,label\n", "no rows"),
        ("file,class\na,b\n", "no column 'label'.*'file,class'"),
        ("a.jpg,cat\n", "no column 'file' or 'label'"),
        ("file,label,Label\na,b,c\n", "two columns named 'label'"),
        ("file,label\na,b\nc,d,e\n", "line 3: more cells"),
        ('file,label\na,b\n"c,d\ne,f\n', "line 3.*quotes"),
        ("file,label\na,b\n,c\n", "line 3: no file"),
        ("title\nfile,label\nx/a,cat\nb,cat\nx\\a,dog\n", "lines 3 and 5: x/a has label 'cat' and 'dog'"),
        ("file,label,s\na,b,train\na,b,test\n", "has s 'train' and 'test'"),
        ("file,label,fold\na,b,train\nc,d,test\ne,f,tset\n", "line 4: fold is 'tset'"),
        ("file,label\né,a\n".encode("cp1252"), "save it as CSV UTF-8"),
        (b"PK\x03\x04\x14\x00", "workbook"),
    ],
)
def test_what_cannot_be_read_names_the_cause(saved, content, message):
    with pytest.raises(DataError, match=message):
        read_labels(saved(content))


def test_several_splits_need_a_choice(saved):
    path = saved("file,label,split_a,split_b,camera\na,x,train,test,one\n")
    assert list(read_labels(path).split_columns) == ["split_a", "split_b"]
    with pytest.raises(DataError, match=r"split_a, split_b.*--split-column"):
        read_labels(path).select(["a"])
    assert read_labels(path, "Split_B").splits == ["test"]
    with pytest.raises(DataError, match="no split column 'split_c': choose one of split_a"):
        read_labels(path, "split_c")
    assert read_labels(saved("file,label\na,x\n")).splits is None


def test_names_match_exactly_before_they_match_loosely(saved):
    labels = read_labels(saved("file,label\na.jpg,0\nB.JPG,1\nc.png,2\né.jpg,3\nDd.jpg,4\ndD.jpg,5\n"))
    names = ["A.jpg", "a.jpg", "b.jpg", "c.png.jpg", unicodedata.normalize("NFD", "é.jpg"), "dd.jpg", "z.jpg"]
    assert labels.rows_of(names).tolist() == [-1, 0, 1, 2, 3, -1, -1]


@pytest.mark.parametrize(
    "pair", [["Cat", "cat"], ["red fox", "red-fox"], ["1", "01"], ["+1", "001.0"], ["id_7", "id 07"]]
)
def test_labels_that_look_alike_need_a_decision(pair, saved):
    path = saved("file,label\na,{}\nb,{}\n".format(*pair))
    with pytest.raises(DataError, match=r"line \d.*--lookalikes"):
        read_labels(path)
    assert len({*read_labels(path, meanings=Meanings(lookalikes="keep")).labels}) == 2
    assert len({*read_labels(path, meanings=Meanings(lookalikes="merge")).labels}) == 1


def test_labels_that_differ_stay_apart(saved):
    labels = ["2", "10", "100", "1.000", "1.1", "1.01", "1_1", "11", "0"]
    path = saved("file,label\n" + "".join(f"{label}.jpg,{label}\n" for label in labels))
    assert read_labels(path).labels == labels


def test_one_long_label_widens_no_other_row(saved):
    table = read_labels(saved("file,label\na," + "x" * 5000 + "\nb,cat\n"))
    labels, _ = table.select(["a", "c", *["b"] * 1000])
    assert (labels[:3].tolist(), labels.nbytes < 100_000) == (["x" * 5000, "", "cat"], True)


def test_formulas_are_written_as_text():
    file = io.StringIO()
    write_table(file, {"path": ["=1+1", "@x", "'-a", "plain"], "score": [-1, 2, 3, 4]})
    assert file.getvalue() == "path,score\n'=1+1,-1\n'@x,2\n''-a,3\nplain,4\n"


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text("=+-@'\",;\t\r\n a猫", min_size=1).map(str.strip), min_size=1, max_size=5))
def test_what_is_written_reads_back(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    columns = {"id": [str(row) for row in range(len(cells))], "path": cells}
    with path.open("wb") as file:
        write_table(file, columns)
    assert read_table(path, ["id", "path"]) == columns


def with_columns(saved, **columns):
    rows = [
        ",".join([f"{row}.jpg", "cat", *cells])
        for row, cells in enumerate(zip(*columns.values(), strict=True))
    ]
    return saved("\n".join([",".join(["file", "label", *columns]), *rows]))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"status": ["Train", "Query", "gallery"]}, "train query gallery"),
        ({"part": ["trn", "trn", "test"]}, "train train test"),
        ({"is_test": "010"}, "train test train"),
        ({"Test?": ["", "x", ""]}, "train test train"),
        ({"is_training_image": ["TRUE", "FALSE", "TRUE"]}, "train test train"),
        ({"is_val": "100", "is_test": "010"}, "validation test train"),
        ({"isQuery": "ynn"}, "query gallery gallery"),
        ({"is_test": ["1.0", "0.0", "", "NaN"]}, "test train - -"),
        ({"is_test": "110", "is_query": "100"}, "query test train"),
        ({"split": ["train", "NA", "", "#N/A"]}, "train - - -"),
        ({"split": ["val", "test"], "fold": "01", "is_test": "10"}, "validation test"),
        ({"part": ["train", "test"], "fold": "01"}, "train test"),
    ],
)
def test_splits_as_people_write_them(saved, columns, expected):
    assert [split or "-" for split in read_labels(with_columns(saved, **columns)).splits] == expected.split()


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("part", ["fit", "fit", "test"]),
        ("part", ["a", "a", "held-out"]),
        ("usage", ["Training", "Training", "PublicTest"]),
        ("usage", ["OwnTrain", "OwnTrain", "PublicTest"]),
        ("split", "001"),
        ("split_2", ["0.0", "0.0", "1.0"]),
        ("partition", "002"),
        ("fold", "112"),
        ("is_valid", ["False", "False", "True"]),
        ("is_test", "002"),
    ],
)
def test_a_column_that_may_be_a_split_is_refused_until_it_is_explained(saved, name, cells):
    path = with_columns(saved, **{name: cells}, blurred="010")
    with pytest.raises(DataError, match=rf"{name}.*--split-word"):
        read_labels(path)
    said = Meanings(splits={cells[0]: "train", cells[2]: "Test"})
    assert read_labels(path, meanings=said).splits == ["train", "train", "test"]
    assert read_labels(path, "none").splits is None


def test_other_columns_are_no_splits(saved):
    columns = {"folder": "aabb", "note": ["test shot", "", "", ""], "test_score": "1234", "offset": "0101"}
    assert read_labels(with_columns(saved, **columns)).splits is None


def test_columns_that_disagree_need_a_choice(saved):
    path = with_columns(saved, part=["train", "test"], role=["query", "gallery"], is_test="10")
    with pytest.raises(DataError, match="part, role, is_test"):
        read_labels(path).select(["0.jpg"])
    assert read_labels(path, "role").splits == ["query", "gallery"]
    assert read_labels(path, "is_test").splits == ["test", "train"]
    with pytest.raises(DataError, match=r"line 3.*test and validation"):
        read_labels(with_columns(saved, is_val="11", is_test="01"))


def test_labels_may_be_in_another_column(saved):
    path = saved("file,label,Species\na,0,cat\nb,0,dog\n")
    assert read_labels(path, meanings=Meanings(label_column="species")).labels == ["cat", "dog"]
