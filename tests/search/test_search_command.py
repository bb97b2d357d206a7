import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from evit_jax.cli.main import main


@pytest.fixture(scope="module")
def home(tmp_path_factory, photo_folder, model):
    """`key`, and `index`, in which `whole.jpg` has its original and `small.jpg` is search-only."""
    home = tmp_path_factory.mktemp("home")
    commands = [["keygen", home / "key"]]
    for name, kind, options in (("whole", "kind0", []), ("small", "kind1", ["--search-only"])):
        (home / name).mkdir()
        shutil.copy(photo_folder / kind / "photo0.jpg", home / name / f"{name}.jpg")
        commands += [
            [
                "encrypt",
                home / name,
                home / f"{name}-cipher",
                "--key",
                home / "key",
                "--scheme",
                "shuffled",
                *options,
            ],
            ["index", home / f"{name}-cipher", home / "index", "--model", model],
        ]
    assert not any(main(list(map(str, command))) for command in commands)
    return home


@pytest.fixture
def search(evit, home):
    return lambda *more: evit(
        "search", home / "index", home / "whole" / "whole.jpg", "--key", home / "key", *more
    )


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        (".", "the query is a folder"),
        ("https://me:secret@localhost/a.jpg", "https://localhost/a.jpg: the query is an address"),
        ("absent.jpg", "absent.jpg: No such file or directory, so there is no query"),
    ],
)
def test_a_query_that_is_no_file_is_named(evit, home, query, cause):
    done = evit("search", home / "index", query)
    assert (done.status, cause in done.err, done.err.count("\n")) == (1, True, 1)


def test_a_saved_rendition_is_announced_and_replaces_nothing(search, home, tmp_path):
    done = search("--save", tmp_path)
    assert (done.status, done.err.count("rendition")) == (0, 1)
    assert "small.jpg is saved as a small rendition" in done.err
    assert (tmp_path / "whole.jpg").read_bytes() == (home / "whole" / "whole.jpg").read_bytes()
    assert "small.jpg is saved as a small rendition" in search("--save", tmp_path).err
    shutil.copy(home / "small" / "small.jpg", tmp_path)
    assert search("--save", tmp_path, "--overwrite")[::2] == (0, "")
    (tmp_path / "small.jpg").write_text("mine")
    assert search("--save", tmp_path, "--overwrite").status == 1
    assert (tmp_path / "small.jpg").read_text() == "mine"


def test_outputs_are_refused_before_the_search(search, home, tmp_path, monkeypatch):
    monkeypatch.setattr("evit_jax.client.search.open_index", None)
    monkeypatch.chdir(tmp_path)
    Path("mine.html").write_text("<!doctype html><p>My own page")
    for options, cause in [
        (["--html", "mine.html"], "not a page that evit wrote"),
        (["--html", home / "key"], "also an input"),
        (["--html", "both", "--save", "both"], "another name"),
        (["--save", "mine.html/photos"], "is a file"),
        (["--save", "s3://bucket/photos"], "local path"),
    ]:
        assert cause in search(*options).err
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert "read-only" in search("--save", "photos").err
    assert os.listdir() == ["mine.html"]


def test_embed_reads_a_servers_folder_and_passes_over_lost_and_found(
    evit, home, model, tmp_path, monkeypatch
):
    ids = sorted(path.name for path in home.glob("*-cipher/*.jpg"))
    assert evit("embed", home / "index", tmp_path / "out.npz", "--model", model, "--shard", "0/2").status == 0
    assert evit("embed", home / "index", tmp_path / "out.npz", "--model", model, "--shard", "1/2").status == 0
    assert np.load(tmp_path / "out.npz")["ids"].tolist() == ids
    cipher, scandir = shutil.copytree(home / "whole-cipher", tmp_path / "disk"), os.scandir
    (cipher / "lost+found").mkdir()

    def refusing(path):
        if "lost+found" in str(path):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    done = evit("embed", cipher, tmp_path / "out.npz", "--model", model)
    assert (done.status, done.err.count("lost+found"), "embedded 1" in done.err) == (0, 1, True)


def test_embed_refuses_a_strangers_file_before_it_opens_the_model(evit, home, tmp_path):
    np.savez(tmp_path / "theirs.npz", results=np.ones(3))
    done = evit("embed", home / "whole-cipher", tmp_path / "theirs.npz", "--model", tmp_path / "absent")
    assert (done.status, "theirs.npz exists" in done.err) == (1, True)
