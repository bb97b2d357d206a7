import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest

from benchmarks import drawn
from evit_jax.audit.attacks import detail
from evit_jax.audit.audit import audit, is_flat, verdict, verdict_text
from evit_jax.jpeg.rendition import resize


def scheme(known, accuracy):
    return {
        "known_photo": {"same": known, "resaved": known, "cropped": known, "chance": 0.01, "archive": 100},
        "label_prediction": {"accuracy": accuracy, "chance": 0.5},
        "search": {"same_label": 0.5, "chance": 0.5},
        "outline_likeness": 0.8,
        "unshuffling": {"restored": [], "tried": 20, "best_likeness_tried": 0.3},
    }


NOTHING_FOUND = {
    "photos": 100,
    "flat_photos": 0,
    "schemes": {name: scheme(0.01, 0.5) for name in ("paper", "shuffled", "sealed")},
}


def said(name="shuffled", flat=0, **changes):
    figures = copy.deepcopy(NOTHING_FOUND) | {"flat_photos": flat}
    for attack, found in changes.items():
        figures["schemes"][name][attack] = found and figures["schemes"][name][attack] | found
    return " ".join(verdict_text(verdict(figures)).split())


def test_finding_nothing_is_not_called_safe():
    assert "does not make them safe" in said()
    assert "Assume that it can" in said(label_prediction=None, search=None)
    assert "was not tried" in said(unshuffling=None)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"known_photo": {"cropped": 0.02}}, "a server can pick out a photo"),
        ({"known_photo": {"cropped": 0.0004}}, "0.04% from a cropped one"),
        ({"label_prediction": {"accuracy": 0.6}}, "a server can tell what kind"),
        ({"search": {"same_label": 0.6}}, "a server can tell what kind"),
        ({"unshuffling": {"restored": ["a.png"]}}, "a server can redraw the layout"),
        ({"unshuffling": {"restored": [*"abcd"]}}, "layout of 4 of 20 photos tried: a, b, c and others."),
        ({"flat": 7}, "7 of the 100 photos have large plain areas"),
        ({"name": "sealed", "known_photo": {"same": 0.5}}, "already helps a server"),
    ],
)
def test_each_leak_is_told_when_it_is_measured(changes, words):
    assert words in said(**changes)
    assert words not in said()


def test_a_name_cannot_steer_the_terminal():
    assert "\x1b" not in said(unshuffling={"restored": ["\x1b[2J.png"]})


def test_screenshots_and_letters_are_flat_and_a_photo_is_not(make_photo):
    pictures = [drawn.chat(random.Random(0)), drawn.letter(random.Random(0)), make_photo()]
    assert [is_flat(detail(resize(picture))) for picture in pictures] == [True, True, False]


def test_the_figures_keep_the_keys_that_programs_read(photo_folder):
    def keys(value, path=""):
        inner = value.items() if isinstance(value, dict) else ()
        return {path}.union(*(keys(each, f"{path}/{name}") for name, each in inner))

    golden = json.loads((Path(__file__).parents[1] / "golden" / "audit" / "1.json").read_text())
    figures = json.loads(json.dumps(audit(photo_folder / "kind0" / "photo0.jpg").figures))
    assert figures["format_version"] == golden["format_version"]
    assert keys(golden) <= keys(figures)


@pytest.mark.slow
def test_a_few_letters_among_photos_are_laid_out_and_named(tmp_path, make_photo):
    draws = random.Random(0)
    for number in range(24):
        make_photo(number % 3, number).save(tmp_path / f"photo{number}.jpg")
        drawn.letter(draws).reduce(2).save(tmp_path / f"letter{number}.png")
    figures = audit(tmp_path, puzzles=4).figures
    unshuffling = figures["schemes"]["shuffled"]["unshuffling"]
    assert figures["flat_photos"] == 24
    assert unshuffling["flat"]["laid_out"] >= 4
    assert unshuffling["flat"]["outline_likeness"] > 0.5
    assert np.char.startswith(unshuffling["restored"], "letter").any()
    assert unshuffling["restored"][0] in " ".join(figures["verdict"]["findings"])
