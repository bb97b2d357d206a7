import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from evit_base.errors import EvitError
from evit_base.outputs import check_output, check_page, check_replaceable
from evit_jax.evaluation.pages import write_page

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.mark.parametrize("kind", ["cipher/key.json", "shield/secret", "JPEG", "PNG", "TIFF", "WEBP"])
def test_a_key_or_a_photo_is_kept_under_any_name(kind, tmp_path):
    out = tmp_path / "out.pth"
    if kind.isupper():
        Image.new("RGB", (8, 8)).save(out, kind)
    else:
        shutil.copy(GOLDEN / kind, out)
    with pytest.raises(EvitError, match="exists"):
        check_output(out)
    with pytest.raises(EvitError, match="is not a checkpoint"):
        check_replaceable(out, b"/data.pkl", "a checkpoint")


def test_a_page_replaces_only_one_of_ours(tmp_path):
    write_page(page := tmp_path / "page.html", "Title", "body")
    check_page(page)
    page.write_text("<!doctype html><title>Mine</title>")
    with pytest.raises(EvitError, match="not a page that evit wrote"):
        check_page(page)


def test_what_cannot_be_written_is_named(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("file")
    for out, words in [("pipe", "a pipe"), ("file/a/b", "file is a file"), ("link", "also an input")]:
        with pytest.raises(EvitError, match=words):
            check_output(tmp_path / out, [tmp_path / "file"])
    with pytest.raises(EvitError, match="a device"):
        check_output("/dev/stdout")
    check_output(tmp_path / "new" / "out")
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)
    with pytest.raises(EvitError, match=f"{tmp_path} is read-only"):
        check_output(tmp_path / "new" / "out")
