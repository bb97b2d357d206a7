import numpy as np
import pytest

from evit_jax.audit.attacks import (
    accuracy_with_ties,
    found_by_size,
    predict_by_size,
    search_by_size,
    size_anonymity,
)


def different(count):
    return [str(number).encode() for number in range(count)]


def test_a_tie_counts_for_the_odds_of_a_draw():
    costs = np.array([[1.0, 1, 1, 2], [0, 5, 5, 5], [3, 3, 3, 3]])
    right = np.array([[0, 0, 1, 1], [0, 1, 1, 1], [1, 1, 0, 1]], bool)
    assert accuracy_with_ties(costs, right) == pytest.approx((1 / 3 + 0 + 3 / 4) / 3)


def test_crowding_on_values_worked_out_by_hand():
    assert size_anonymity(np.array([5, 7, 5, 9])) == {
        "distinct": 3,
        "median_sharing": 1.5,
        "alone": 0.5,
        "bits": 1.5,
    }


def test_files_of_one_size_give_exactly_chance():
    """The targets and the first class come first, so taking the first of a tie would score above it."""
    sizes, labels = np.full(40, 4096), ["a"] * 20 + ["b"] * 10 + ["c"] * 10
    assert found_by_size(sizes, sizes, different(40), 1) == pytest.approx(1 / 40)
    search, prediction = search_by_size(sizes, labels), predict_by_size(sizes, labels)
    assert search["same_label"] == pytest.approx(search["chance"])
    assert search["chance"] == pytest.approx((20 * 19 + 2 * 10 * 9) / (40 * 39))
    assert prediction["accuracy"] == prediction["chance"] == 0.5


def test_a_second_file_of_the_same_photo_is_no_rival():
    sizes = np.array([1000, 1000, 1000, 2000])
    assert found_by_size(sizes, sizes[:1], [b"a", b"a", b"b", b"c"], 1) == pytest.approx(2 / 3)


def test_the_attacker_learns_how_a_copy_changes_in_size():
    sizes = np.random.default_rng(0).permutation(np.geomspace(1e4, 1e7, 60).astype(int))
    copies = (3 * sizes**0.8).astype(int)
    assert found_by_size(sizes, copies, different(60), 30) == 1
    assert found_by_size(sizes, copies[:30], different(60), 30) < 0.1


def test_classes_are_told_apart_even_where_their_mean_sizes_agree():
    sizes = np.tile([10_000, 100_000, 1_000_000, 100_000], 20) + np.arange(80)
    labels = ["outer", "inner"] * 40
    assert predict_by_size(sizes, labels)["accuracy"] == search_by_size(sizes, labels)["same_label"] == 1


def test_sizes_that_tell_nothing_score_about_chance():
    sizes, labels = np.random.default_rng(0).permutation(600) + 1000, [str(row % 10) for row in range(600)]
    assert predict_by_size(sizes, labels)["accuracy"] < 0.2
    assert search_by_size(sizes, labels)["same_label"] < 0.2


def test_photos_with_no_label_or_no_classmate_take_no_part():
    sizes, labels = np.array([100, 101, 110, 500, 501, 510]), ["a", "", "a", "b", "alone", "b"]
    assert search_by_size(sizes, labels) == {"same_label": 1, "chance": 1 / 3, "queries": 4, "archive": 4}
    assert search_by_size(sizes[:3], labels[:3]) is predict_by_size(sizes[:3], labels[:3]) is None
