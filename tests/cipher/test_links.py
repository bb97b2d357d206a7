"""Links to folders are not followed, and what lies behind one never passes for backed up."""

import pytest


@pytest.mark.parametrize(
    ("target", "flags", "fails"),
    [
        ("../else", "", True),
        ("../hop", "", True),
        ("..", "", True),
        ("../else", "--exclude 2019", False),
        ("../else", "--exclude 2019/", False),
        ("../else", "--exclude deep", False),
        ("../notes", "", True),
        ("../notes", "--exclude *.txt", False),
        ("inner", "", False),
        ("../cipher", "", False),
    ],
)
def test_a_link_to_a_folder(target, flags, fails, run, folder_of, jpegs, tmp_path):
    photos, cipher = folder_of({"inner/a.jpg": jpegs[0]}), tmp_path / "cipher"
    folder_of({"deep/no extension": jpegs[1]}, "else")
    folder_of({"a.txt": b"text", "@eaDir/thumb.jpg": jpegs[2]}, "notes")
    (tmp_path / "hop").mkdir()
    links = {"notes/loop": ".", "notes/back": "../photos", "notes/self": "self", "hop/on": "../else"}
    for name, leads_to in (links | {"photos/2019": target}).items():
        (tmp_path / name).symlink_to(leads_to)
    encrypted = run("encrypt", photos, cipher, "--scheme", "sealed", *flags.split())
    verified = run("verify", cipher, "--source", photos, *flags.split())
    assert (encrypted.status, "2019: a link" in encrypted.err) == (fails, fails)
    assert (verified.status, "2019: a link" in verified.err) == (fails, fails)
    assert ("--exclude the link" in verified.err) == fails
