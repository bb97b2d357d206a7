import json
import os
import re
import shutil
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pytest

from evit_jax.audit.attacks import (
    FileDescriptors,
    Logits,
    _chamfer_distances,
    best_mirror,
    describe,
    found_by_lengths,
    grid_shape,
    likeness,
    own_features,
    predict_labels,
    reassemble,
    right_neighbours,
    share_of_right_pairs,
)
from evit_jax.audit.audit import examine, histogram_overlap, npcr, psnr, uaci
from evit_jax.cipher.codec import encrypt_bytes
from evit_jax.cipher.keys import OwnerKey
from evit_jax.cli.main import main
from evit_jax.jpeg.header import read_scan
from evit_jax.jpeg.walker import read_features
from evit_jax.models.histogram import root_histograms
from input_pipeline.records import Features

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def audited(tmp_path_factory, make_photo):
    """The status, figures, messages and page for twelve photos of two kinds, a bad photo and a note."""
    folder = tmp_path_factory.mktemp("audit")
    for kind, label in enumerate([HOSTILE, "plain"]):
        (folder / "photos" / label).mkdir(parents=True)
        for seed in range(6):
            photo = make_photo(kind, seed)
            photo.paste("grey", (20 * seed, 0, 20 * seed + 90, 100))
            photo.save(folder / "photos" / label / f"{seed}.png")
    (folder / "photos" / "bad.jpg").write_text("not a picture")
    (folder / "photos" / "notes.txt").write_text("nor this")
    make_photo().save(folder / "photos" / "draft.png")
    shutil.copytree(folder / "photos" / "plain", folder / "photos" / "plain" / "@eaDir")
    arguments = [str(folder / "photos"), "-o", str(folder / "audit.html"), "--steps", "10", "--puzzles", "1"]
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        status = main(["audit", *arguments, "--exclude", "draft.*", "--json"])
    return status, json.loads(out.getvalue()), err.getvalue(), (folder / "audit.html").read_text()


def test_a_bad_photo_is_named_and_the_rest_are_audited(audited):
    status, figures, err, _ = audited
    assert (status, figures["photos"]) == (1, 12)
    assert "bad.jpg: " in err
    assert "8 files skipped (6 " in err


def test_progress_is_shown_and_the_verdict_ends_it_heads_the_page_and_is_in_the_json(audited):
    _, figures, err, page = audited
    summary = figures["verdict"]["summary"]
    assert "do not keep these photos secret" in summary
    assert re.findall(r"(?m)^(\d)/3 ", err) == ["1", "2", "3"]
    assert " ".join(err.split()).endswith(summary)
    assert page.index(summary) < page.index("<table")


def test_the_leaks_are_found(audited):
    paper, shuffled = (audited[1]["schemes"][scheme] for scheme in ("paper", "shuffled"))
    assert paper["outline_likeness"] > 0.8
    assert abs(shuffled["outline_likeness"]) < 0.1
    assert shuffled["unshuffling"]["trained_on"] == shuffled["unshuffling"]["guessed_for"] == 6
    for figures in (paper, shuffled):
        assert figures["known_photo"]["same"] == 1
        assert figures["label_prediction"]["accuracy"] == figures["search"]["same_label"] == 1
        assert figures["psnr_db"] < 15 < 70 < min(figures["npcr_percent"], figures["key_npcr_percent"])
        assert figures["wrong_key_psnr_db"] < 15
        assert {label: row["photos"] for label, row in figures["per_class"].items()} == {
            HOSTILE: 6,
            "plain": 6,
        }


def test_sealed_files_are_attacked_by_the_sizes_that_encrypt_gives(evit, make_photo, tmp_path, monkeypatch):
    """Three photos are filled out to one padded size, and a fourth to a size of its own."""
    monkeypatch.chdir(tmp_path)
    for seed, (name, size) in enumerate(
        {"a/0": 400_000, "a/1": 400_100, "b/0": 400_200, "b/1": 900_000}.items()
    ):
        (path := tmp_path / "photos" / f"{name}.jpg").parent.mkdir(parents=True, exist_ok=True)
        make_photo(0, seed).save(path)
        os.truncate(path, size)
    # Nothing is laid out: the attack on the shuffle is slow, and is tested elsewhere.
    monkeypatch.setattr("evit_jax.audit.audit.unshuffle", lambda *_: None)
    sealed = json.loads(evit("audit", "photos", "--json")[1])["schemes"]["sealed"]
    evit("keygen", "owner.key")
    assert evit("encrypt", "photos", "vault", "--key", "owner.key", "--scheme", "sealed")[0] == 0
    sizes = [path.stat().st_size for path in (tmp_path / "vault").glob("[0-9a-f]*")]
    assert sealed["cipher_file_bytes"] == sum(sizes) / 4
    assert (sealed["sizes"]["distinct"], sealed["sizes"]["alone"]) == (2, 0.25)
    assert sealed["known_photo"]["same"] in (pytest.approx(1 / 3), pytest.approx(2 / 3))
    assert sealed["known_photo"]["chance"] == 0.25
    assert sealed["search"]["same_label"] == pytest.approx((1 / 2 + 1 / 2 + 0 + 1 / 3) / 4)
    assert re.search(r"size of their own</td><td[^>]*>25.0%", (tmp_path / "audit.html").read_text())


def test_the_page_stands_alone_and_names_stay_text(audited):
    page = audited[3]
    assert HOSTILE not in page
    assert "&lt;img src=x" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) > 30
    assert all(source.startswith("data:") for source in sources)


def test_one_photo_gets_what_needs_no_training(evit, photo_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, _ = evit("audit", photo_folder / "kind0" / "photo0.jpg", "--json")
    assert Path("audit.html").stat().st_mode & 0o077 == 0
    shuffled = json.loads(out)["schemes"]["shuffled"]
    assert (status, shuffled["unshuffling"], shuffled["label_prediction"]) == (0, None, None)
    sealed = json.loads(out)["schemes"]["sealed"]
    assert (sealed["search"], sealed["label_prediction"], sealed["known_photo"]["chance"]) == (None, None, 1)
    assert "needs a second photo" in (tmp_path / "audit.html").read_text()


def test_mistakes_get_one_line(evit, photo_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "labels.csv").write_text("file,label\nother.jpg,cat\n")
    (tmp_path / "mine.html").write_text("<!doctype html>my own page")
    photo = shutil.copy(photo_folder / "kind0" / "photo0.jpg", tmp_path)
    for arguments, words in [
        (["empty"], "holds no photo"),
        (["nothing"], "no such photo"),
        ([photo, "-o", photo], "ends in .html"),
        ([photo, "-o", "mine.html"], "not a page that evit wrote"),
        ([photo, "-o", "labels.csv/audit.html"], "is a file"),
        ([photo_folder, "--labels", "labels.csv"], "names none of the photos"),
        ([photo_folder, "--limit", "0"], "--limit is 0"),
    ]:
        status, _, err = evit("audit", *arguments)
        assert (status, len(err.splitlines())) == (1, 1)
        assert words in err
    assert not (tmp_path / "audit.html").exists()


def test_the_measures_on_values_worked_out_by_hand():
    black, half = np.zeros((2, 2, 3), np.uint8), np.zeros((2, 2, 3), np.uint8)
    half[0] = 255
    assert psnr(black, half) == pytest.approx(10 * np.log10(2))
    assert psnr(black, black) == 100
    assert (npcr(black, half), uaci(black, half)) == (50, 50)
    assert (npcr(black, black + 51), uaci(black, black + 51)) == (100, 20)
    assert histogram_overlap(black, half) == 0.5
    ramp = np.arange(6.0).reshape(2, 3)
    assert likeness(best_mirror(ramp[::-1], ramp), 3 * ramp + 1) == pytest.approx(1)
    assert likeness(ramp, np.ones((2, 3))) == 0


def test_attacks_are_scored_against_the_true_shuffle(photo_folder):
    sample = examine("a", (photo_folder / "kind0" / "photo0.jpg").read_bytes(), OwnerKey(bytes(32)), 100)
    paper, shuffled = sample.schemes["paper"].lengths, sample.schemes["shuffled"].lengths
    np.testing.assert_array_equal(paper[sample.order], shuffled)


def test_the_short_cuts_give_what_encrypting_does(photo_folder):
    photo, key = (photo_folder / "kind0" / "photo0.jpg").read_bytes(), OwnerKey(bytes(32))
    sample, cipher = examine("a", photo, key, 100), encrypt_bytes(photo, key, "a", scheme="paper")
    assert sample.schemes["paper"].figures["cipher_file_bytes"] == len(cipher)
    assert read_scan(sample.schemes["paper"].jpeg)[1] == read_scan(cipher)[1]
    features = Features(*(part[None] for part in read_features(cipher)))
    for ours, theirs in zip(own_features(sample.plain), read_features(cipher), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    histogram = root_histograms(features.lengths)
    np.testing.assert_allclose(describe(features, "paper").descriptors[:, : histogram.size], histogram, 1e-6)


def test_blocks_are_matched_as_a_plain_loop_would():
    draws = np.random.default_rng(0)
    blocks, candidates = draws.integers(0, 9, (16, 3)), draws.integers(0, 9, (20, 16, 3))
    candidates[0] = blocks[::-1]
    between = [((blocks[:, None] - other) ** 2).sum(axis=2) for other in candidates]
    expected = [each.min(axis=0).mean() + each.min(axis=1).mean() for each in between]
    assert _chamfer_distances(blocks, candidates).tolist() == expected


@pytest.mark.parametrize("portrait", [False, True])
def test_good_guesses_solve_the_jigsaw(portrait):
    """So a poor layout means that the cipher hides the neighbours, and not that the solver is broken."""
    order = np.random.default_rng(0).permutation(384)
    rows, columns = np.divmod(order, grid_shape(portrait)[1])
    down, across = rows[None] - rows[:, None], columns[None] - columns[:, None]
    vague = [-(((np.arange(24)[None] - places[:, None]) / 6) ** 2) for places in (rows, columns)]
    guess = Logits(8.0 * ((down == 0) & (across == 1)), 8.0 * ((down == 1) & (across == 0)), *vague)
    assert share_of_right_pairs(order, order[right_neighbours(guess)], portrait) == 1
    assert order[reassemble(guess, portrait)].tolist() == list(range(384))


def test_attacks_find_nothing_in_noise():
    draws = np.random.default_rng(0)
    archive, copies = (
        FileDescriptors(draws.normal(size=(200, 30)), draws.integers(0, 9, (200, 8, 4), np.uint8))
        for _ in range(2)
    )
    assert found_by_lengths(archive, copies, 50) < 0.1
    assert found_by_lengths(archive, archive, 50) == 1
    result = predict_labels(archive.descriptors, [str(row % 10) for row in range(200)])
    assert result["chance"] == 0.1
    assert result["accuracy"] < 0.25
