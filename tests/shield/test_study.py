import itertools
import json
import random

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from evit_jax.shield import rivals
from evit_jax.shield.keys import HashSettings
from evit_jax.shield.study.comparison import check_report
from evit_jax.shield.study.measures import (
    Settings,
    attribute_leakage,
    draw_population,
    error_rates,
    invert_hash,
    linkability,
    privacy_gain,
    rank_1,
    suppression_rate,
    unshuffle_units,
)
from evit_jax.shield.transforms import Annotations
from evit_jax.shield.vectors import as_vectors


@pytest.mark.parametrize(("name", "sensitivity"), [("paper", 2), ("l1", 8)])
def test_laplace_scale(name, sensitivity):
    noise = rivals.laplace_noise(np.zeros((5000, 16)), 0.5, name, np.random.default_rng(0))
    assert np.abs(noise).mean() == pytest.approx(sensitivity / 0.5, rel=0.02)


def test_a_negative_template_never_holds_the_true_bin(draw):
    vectors, generator = as_vectors(draw(60, 16)).unit, np.random.default_rng(0)
    system = rivals.NegativeRecognition.fit(vectors, generator)
    probes, stored = system.positive(vectors), system.negative(vectors, generator)
    assert stored.shape == (60, 4096)
    assert np.bincount(probes[:, 0]).tolist() == [20, 20, 20]
    scores = rivals.disagreement(probes, stored)
    np.testing.assert_allclose(scores, (probes[:, None] != stored[None]).mean(axis=2), atol=1e-6)
    assert (np.diag(scores) == 1).all()


def test_units_match_by_their_best_pairing(draw, cosines):
    vectors = draw(4, 64)
    stored = rivals.shuffle_units(vectors, np.random.default_rng(0))
    assert not np.array_equal(stored.reshape(4, 64), vectors)
    orders = [
        vectors.reshape(4, 4, 16)[:, order].reshape(4, 64) for order in itertools.permutations(range(4))
    ]
    best = np.max([cosines(vectors, order) for order in orders], axis=0)
    np.testing.assert_allclose(rivals.match_units(stored), best, atol=1e-6)


def test_blocks_that_differ_in_kind_can_be_put_back(draw):
    vectors = draw(100, 64) + np.repeat([0, 3, 6, 9], 16)
    stored = rivals.shuffle_units(vectors, np.random.default_rng(0))
    np.testing.assert_array_equal(unshuffle_units(stored, vectors), vectors)


@pytest.mark.parametrize(("overlap", "least", "most"), [(4, 0.9, 1), (0, 0.3, 0.6)])
def test_overlap_decides_how_much_inversion_recovers(overlap, least, most, draw, cosines):
    unit, key = as_vectors(draw(520, 64)).unit, HashSettings(overlap=overlap).draw(random.Random(0))
    guesses = invert_hash(key, key(unit[:20]), unit[20:])
    assert least < np.diag(cosines(guesses, unit[:20])).mean() < most


def test_recognition_measures(draw):
    identities = np.repeat(np.arange(50), 4)
    same, apart, noise = identities[:, None] == identities, ~np.eye(200, dtype=bool), draw(200, 200)
    scores = noise + 2 * same
    nearest = np.where(apart, scores, -np.inf).argmax(axis=1)
    assert rank_1(scores, identities) == np.mean(identities[nearest] == identities)
    assert rank_1(np.ones((200, 200)), identities) == 0
    fmr, hits, _ = roc_curve(same[apart], scores[apart], drop_intermediate=False)
    rates = error_rates(scores, identities)
    assert rates["eer"] == pytest.approx(fmr[np.argmin(np.abs(fmr + hits - 1))], abs=0.002)
    np.testing.assert_allclose(rates["fnmr"], 1 - hits[np.searchsorted(fmr, np.add(rates["fmr"], 1e-9)) - 1])
    assert linkability(noise, identities) < 0.08
    assert linkability(noise + 20 * same, identities) > 0.9
    assert (privacy_gain(0.9, 0.6), suppression_rate(0.9, 0.6)) == pytest.approx((0.3, 1 / 3))


def test_leakage_is_measured_on_unseen_identities(draw):
    identities = np.repeat(np.arange(400), 4)
    vectors = draw(400, 16)[identities] + draw(1600, 16) / 100
    columns = {
        "shown": (vectors[:, 0] > 1).astype(str),
        # Learnable only by remembering people.
        "arbitrary": (draw(400) > 0).astype(str)[identities],
        "age": (40 + 10 * vectors[:, 1]).round(1).astype(str),
        "split": np.resize(["train", "test"], 1600),
        "name": np.char.add("n", identities.astype(str)),
    }
    population = draw_population(
        as_vectors(vectors), Annotations(identities.astype(str), columns), Settings()
    )
    assert not set(population.identities[population.fit]) & set(population.identities[population.test])
    found = attribute_leakage(population.vectors.unit, population)
    assert found.keys() == {"shown", "arbitrary", "age"}
    assert found["shown"]["auc"] > 0.95 > found["shown"]["majority_rate"] > 0.75
    assert found["arbitrary"]["balanced_accuracy"] == pytest.approx(0.5, abs=0.1)
    assert found["age"]["balanced_accuracy"] > 3 * found["age"]["chance"] == 0.75


def test_large_sets_are_thinned(draw):
    annotations = Annotations(np.repeat(np.arange(10), 100).astype(str), {})
    population = draw_population(as_vectors(draw(1000, 4)), annotations, Settings(rows=100))
    assert np.bincount(population.identities).tolist() == [20] * 10


# A window of 8 is too deep to hash under CKKS, which takes most of the time.
@pytest.mark.parametrize(("window", "schemes"), [(8, 1), pytest.param(2, 5, marks=pytest.mark.slow)])
def test_the_whole_report(window, schemes, evit, people, monkeypatch, tmp_path):
    for name, value in {
        "measures.NEWTON_STEPS": 1,
        "comparison.WINDOWS": (3,),
        "comparison.COEFFICIENT_RANGES": (50,),
    }.items():
        monkeypatch.setattr(f"evit_jax.shield.study.{name}", value)
    vectors, identities = people(24, dim=12)
    np.save(tmp_path / "people.npy", vectors)
    rows = [f"{identity},{'abb'[identity % 3]}" for identity in identities]
    (tmp_path / "labels.csv").write_text("\n".join(["identity,<b>$g$", *rows]))
    options = ("--labels", tmp_path / "labels.csv", "--out", tmp_path / "report", "--encrypted-queries", 1)
    outcome = evit("shield", "evaluate", tmp_path / "people.npy", *options, "-m", window, "--json")
    results = json.loads(outcome.out)
    assert results == json.loads((tmp_path / "report/results.json").read_text())
    found = results["protections"]
    assert found["Compressed + CKKS"]["rank_1"] == found["Compressed"]["rank_1"] > 0.5
    assert found["Laplace noise, sensitivity 2"]["rank_1"] < 0.3
    assert found["Compressed"]["attributes"]["<b>$g$"]["auc"] > 0.9
    assert found["Compressed + CKKS"]["attributes"]["<b>$g$"]["auc"] < 0.85
    errors = [result["largest_error"] for result in found.values() if "largest_error" in result]
    assert len(errors) == schemes
    assert max(errors) < 1e-3
    assert results["sweeps"].keys() == {"dimension", "m", "C", "overlap", "epsilon"}
    check_report(tmp_path / "report")
    page = (tmp_path / "report/report.html").read_text()
    assert page.count("<img") == len(list(tmp_path.glob("report/*.png"))) == 6
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


def test_what_cannot_be_compared(save, draw, refused, tmp_path):
    (labels := tmp_path / "labels.csv").write_text(
        "\n".join(["identity,kind", *(f"{n // 2},x" for n in range(16))])
    )
    step = ("evaluate", save("g", draw(16, 8)), "--labels", labels)
    refused("no attribute 'age'", *step, "--attributes", "age")
    refused("from 2 to 20 classes", *step, "--attributes", "kind")
    refused("give 1 identities", *step, "--identity-column", "kind")
    refused("epsilon is 0", *step, "--epsilon", 0)
    refused("cannot give 9", *step, "--dim", 9)
    refused("all alike", "evaluate", save("same", np.ones((16, 8))), "--labels", labels)
