import io
import os
import shutil

import numpy as np
import pytest

from evit_base.errors import EvitError
from evit_jax.evaluation.files import write_embeddings
from evit_jax.shield.files import Reader, Writer


@pytest.fixture
def steps(evit, keys, save, draw, ask, tmp_path):
    """A finished search, in `tmp_path`, and the arguments that would repeat each step."""
    own = shutil.copytree(keys, tmp_path / "keys")
    gallery, queries, embeddings = tmp_path / "gallery", tmp_path / "queries", save("g", draw(9, 8))
    evit("shield", "enroll", embeddings, gallery, "--keys", own)
    ask(gallery, own, draw(2, 8))
    return {
        "enroll": ("enroll", embeddings, gallery, "--keys", own),
        "query": ("query", embeddings, tmp_path / "out", "--keys", own),
        "match": ("match", gallery, queries, tmp_path / "out", "--public", own / "public"),
        "reveal": ("reveal", tmp_path / "scores", "--keys", own),
    }


def rewrite(path, kind, change):
    """Changes a file's header or frames and mends its checksums, as a faulty host might."""
    with path.open("rb") as file:
        reader, frames = Reader(file, kind, path), []
        while file.peek(1):
            frames.append(reader.read())
    change(reader.header, frames)
    with path.open("wb") as file:
        writer = Writer(file, kind, reader.header)
        for frame in frames:
            writer.write(frame)


def test_a_wrong_key(steps, evit, refused, tmp_path):
    evit("shield", "keygen", other := tmp_path / "other")
    refused("another key", *steps["enroll"][:-1], other)
    refused("another key", *steps["reveal"][:-1], other)
    refused("another key", *steps["match"][:-1], other / "public")
    evit("shield", "query", tmp_path / "g.npz", tmp_path / "queries", "--keys", other)
    refused("queries was made with another key", *steps["match"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("pattern", "step"),
    [
        ("keys/secret", "query"),
        ("keys/public", "match"),
        ("gallery/manifest", "match"),
        ("gallery/*.block", "match"),
        ("gallery/*.block", "enroll"),
        ("queries", "match"),
        ("scores", "reveal"),
    ],
)
def test_cut_damaged_and_newer_files(pattern, step, steps, refused, tmp_path):
    (path,) = tmp_path.glob(pattern)
    data = path.read_bytes()
    middle = len(data) // 2
    for cause, changed in [
        *(("is cut short", data[:length]) for length in (0, 5, 20, middle, len(data) - 1)),
        ("is damaged", data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]),
        ("is damaged", data + data),
        ("has shield format 2", data[:8] + b"\2" + data[9:]),
        ("is not a shield file", b"\xff\xd8" + data),
    ]:
        path.write_bytes(changed)
        refused(f"{path.name} {cause}", *steps[step])
        assert not (tmp_path / "out").exists()


def test_every_cut_and_flip_of_an_envelope_is_refused():
    Writer(file := io.BytesIO(), "scores", {}).write(b"frame")
    data = file.getvalue()
    for place in range(len(data)):
        for changed in (data[:place], data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]):
            with pytest.raises(EvitError):
                Reader(io.BytesIO(changed), "scores", "it").read()


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "non-finite"), (np.inf, "non-finite"), (0, "zero")])
@pytest.mark.parametrize("step", ["enroll", "query"])
def test_vectors_with_no_direction(value, cause, step, keys, save, draw, refused, tmp_path):
    vectors = draw(4, 8)
    vectors[2] = value
    arguments = (step, save("bad", vectors), tmp_path / "out", "--keys", keys)
    refused(cause, *arguments)
    refused("'item2' (row 2)", *arguments)
    assert not (tmp_path / "out").exists()


def test_mixed_dimensions_even_when_padded_alike(steps, evit, keys, save, draw, refused, tmp_path):
    other = save("other", draw(2, 7), first=50)
    refused("has 7 dimensions and", "enroll", other, *steps["enroll"][2:])
    evit("shield", "query", other, tmp_path / "queries", "--keys", keys)
    refused("has 7 dimensions and", *steps["match"])


def test_embeddings_of_another_model(evit, keys, draw, refused, tmp_path):
    for name in "ab":
        write_embeddings(tmp_path / f"{name}.npz", [name], draw(1, 8), {"model": name})
    evit("shield", "enroll", tmp_path / "a.npz", tmp_path / "g", "--keys", keys)
    refused("another model", "enroll", tmp_path / "b.npz", tmp_path / "g", "--keys", keys)


def test_limits_and_repeated_ids(keys, save, draw, refused, tmp_path):
    for cause, path in {
        "the limit is 4096": save("wide", draw(1, 4097)),
        "over 512 characters": save("long", draw(1, 8), ids=["x" * 513]),
        "'a' 2 times": save("twice", draw(2, 8), ids=["a", "a"]),
        "at least one row": save("none", draw(0, 8)),
    }.items():
        refused(cause, "enroll", path, tmp_path / "g", "--keys", keys)


def test_slips_in_the_arguments_destroy_nothing(steps, refused, tmp_path):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/.lock").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for target in ("keys/secret", "g.npz", "gallery", "gallery/manifest"):
        refused("name a new file", "query", tmp_path / "g.npz", tmp_path / target, *steps["query"][-2:])
        refused("name a new file", *steps["match"][:3], tmp_path / target, *steps["match"][-2:])
    refused("holds a secret key, not a public key", *steps["match"][:-1], tmp_path / "keys/secret")
    refused(
        "holds encrypted queries, not encrypted scores", "reveal", tmp_path / "queries", *steps["reveal"][2:]
    )
    for folder in (tmp_path / "keys", tmp_path / "hidden"):
        refused("no gallery's manifest", "enroll", tmp_path / "g.npz", folder, *steps["enroll"][3:])
    refused("1 or more", *steps["reveal"], "-k", 0)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_missing_block_or_manifest(steps, refused, tmp_path):
    (block,) = tmp_path.glob("gallery/*.block")
    manifest = (tmp_path / "gallery/manifest").rename(tmp_path / "manifest")
    refused("no gallery's manifest", *steps["enroll"])
    manifest.rename(tmp_path / "gallery/manifest")
    block.unlink()
    refused(f"lacks its block {block.name}", *steps["match"])


def test_a_block_that_the_host_changed_is_not_built_on(steps, refused, tmp_path):
    (block,) = tmp_path.glob("gallery/*.block")
    stolen = []
    rewrite(tmp_path / "queries", "queries", lambda _, frames: stolen.append(frames[1]))
    rewrite(block, "block", lambda _, frames: frames.__setitem__(2, stolen[0]))
    refused("is damaged", *steps["enroll"])


def test_frames_that_are_not_the_right_ciphertexts(steps, refused, tmp_path):
    answers = []
    rewrite(tmp_path / "scores", "scores", lambda _, frames: answers.append(frames[-1]))
    for frame in (b"", b"not SEAL's", answers[0], answers[0][:5000]):
        rewrite(tmp_path / "queries", "queries", lambda _, frames, frame=frame: frames.__setitem__(1, frame))
        refused("queries is damaged", *steps["match"])


def test_scores_computed_with_the_wrong_evaluation_keys(steps, evit, refused, tmp_path):
    evit("shield", "keygen", tmp_path / "other")
    mine = {}
    rewrite(tmp_path / "keys/public", "public", lambda header, _: mine.update(header))
    rewrite(tmp_path / "other/public", "public", lambda header, _: header.update(mine))
    assert evit("shield", *steps["match"][:-1], tmp_path / "other/public").status == 0
    refused("does not decrypt to cosines", "reveal", tmp_path / "out", *steps["reveal"][2:])


def test_no_step_replaces_a_stranger_s_file(keys, save, draw, refused, tmp_path):
    ours, theirs = save("ours", draw(9, 8)), save("theirs", draw(2, 8))
    names = "results.json", "report.html", "fmr-fnmr.png"
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / name).write_text("<!doctype html> mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    refused("exists and", "compress", ours, theirs, "--dim", 2)
    refused("exists and", "hash", ours, theirs, "--keys", keys)
    for name in names:
        refused(f"{name} exists and", "evaluate", ours, "--labels", "none.csv", "--out", tmp_path / name)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_every_step_names_a_read_only_folder_first(keys, refused, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)
    out = tmp_path / "out.npz"
    for step in (
        ("keygen", out),
        ("compress", "e.npz", out, "--dim", 2),
        ("match", "gallery", "queries", out, "--public", keys / "public"),
        ("evaluate", "e.npz", "--labels", "l.csv", "--out", out),
        *((name, "e.npz", out, "--keys", keys) for name in ("enroll", "query", "hash")),
    ):
        refused(f"{tmp_path} is read-only", *step)


@pytest.mark.parametrize(
    "step", ["enroll a b", "remove a b", "query a b", "reveal a", "search a b", "hash a b"]
)
def test_key_is_not_short_for_keys(step, evit):
    status, _, err = evit("shield", *step.split(), "--key", "owner.key")
    assert (status, "--keys" in err) == (2, True)
