"""Which photos train, which validate, and which are each other's neighbours."""

import logging

import jax
import numpy as np
import pytest

from evit_base.errors import EvitError
from evit_jax import train
from evit_jax.models import fitting
from evit_jax.training.config import ValidationConfig
from evit_jax.training.data import MOST_HELD_OUT, split_photos
from input_pipeline.records import Catalogue
from input_pipeline.store import ArrayStore


def catalogue(sizes, splits=None):
    rows = np.arange(sum(sizes))
    labels = np.repeat(np.arange(len(sizes)), sizes).astype(str)
    return Catalogue(rows.astype(str), labels, None if splits is None else np.resize(splits, len(rows)), rows)


def test_the_cut_is_seeded_stratified_and_from_train_rows_only():
    data = catalogue([40, 80, 120], ["train", "test"])
    kept, held = split_photos(data, ValidationConfig(0.2), seed=0)
    assert list(np.bincount(data.labels[held].astype(int))) == [4, 8, 12]
    assert sorted([*kept, *held]) == list(np.flatnonzero(data.splits == "train"))
    assert list(split_photos(data, ValidationConfig(0.2), seed=0).validation) == list(held)
    assert list(split_photos(data, ValidationConfig(0.2), seed=1).validation) != list(held)


def test_a_cut_by_classes_shares_none_with_training():
    data = catalogue([10] * 20)
    kept, held = split_photos(data, ValidationConfig(0.2, "classes"), seed=0)
    assert (len(set(data.labels[held])), len(set(data.labels[kept])), len(held)) == (4, 16, 40)


def test_small_classes_give_pairs_up_to_the_fraction():
    data = catalogue([10] * 100)
    held = split_photos(data, ValidationConfig(0.1), seed=0).validation
    assert list(np.unique(data.labels[held], return_counts=True)[1]) == [2] * 50


def test_the_cut_stops_growing():
    assert len(split_photos(catalogue([100_000] * 2), ValidationConfig(), seed=0).validation) == MOST_HELD_OUT


def test_the_datas_own_validation_rows_are_used_and_never_trained_on():
    data = catalogue([9, 9], ["train", "validation", "test"])
    kept, held = split_photos(data, ValidationConfig(), seed=0)
    assert (list(kept), list(held)) == (list(range(0, 18, 3)), list(range(1, 18, 3)))
    off = split_photos(data, ValidationConfig(0), seed=0)
    assert (list(off.train), len(off.validation)) == (list(kept), 0)


@pytest.mark.parametrize("by", ["images", "classes"])
@pytest.mark.parametrize("sizes", [[3, 3, 1], [50], [1] * 40])
def test_too_little_data_goes_without_and_says_so(caplog, sizes, by):
    with caplog.at_level(logging.INFO, "evit_jax"):
        kept, held = split_photos(catalogue(sizes), ValidationConfig(by=by), seed=0)
    assert (len(kept), len(held)) == (sum(sizes), 0)
    assert "no validation" in caplog.text


def test_query_and_gallery_rows_neither_train_nor_validate():
    data = catalogue([90, 90], ["train", "query", "gallery"])
    kept, held = split_photos(data, ValidationConfig(0.2), seed=0)
    assert (len(held), sorted([*kept, *held])) == (12, list(range(0, 180, 3)))


def test_data_without_train_rows_is_refused():
    with pytest.raises(EvitError, match="no train rows"):
        split_photos(catalogue([4, 4], ["test"]), ValidationConfig(), seed=0)


@pytest.mark.parametrize(("batch_size", "validated"), [(8, [3, 6, 9, 12]), (1, [12])])
def test_evaluations_scale_with_the_run_and_fall_on_logged_steps(
    linear, store, log_of, tmp_path, batch_size, validated
):
    config = linear(
        "steps=12",
        "validation.fraction=0.1",
        "log_every=3",
        "validation.evaluations=10",
        f"batch_size={batch_size}",
    )
    train(config, store, tmp_path, devices=jax.devices()[:1])
    assert [line["step"] for line in log_of(tmp_path) if "validation_map_at_100" in line] == validated


def test_a_test_row_is_never_read_and_a_held_out_photo_only_to_validate(
    tiny, make_store, tmp_path, monkeypatch
):
    store = make_store((40, 40), views=1, splits=["train", "test"] * 40)
    config = tiny("validation.fraction=0.2", "validation.evaluations=1", "moco.neighbours=1")
    read, rows, before_validation = ArrayStore.read, set(), set()
    monkeypatch.setattr(ArrayStore, "read", lambda self, some: rows.update(some.flat) or read(self, some))
    train(config, store, tmp_path, callback=lambda step, _: step == 7 and before_validation.update(rows))
    held = rows - before_validation
    allowed = set(range(0, 80, 2)) - held
    assert (len(held), len(allowed)) == (8, 32)
    assert before_validation == allowed | {row + 80 for row in allowed}


def test_neighbours_are_found_across_a_large_collection(monkeypatch):
    random = np.random.default_rng(0)
    vectors = np.tile(random.normal(size=(400, 16)), (5, 1)) + random.normal(0, 0.05, (2000, 16))
    exact = fitting.nearest(vectors, 4)
    monkeypatch.setattr(fitting, "GROUP", 500)
    assert (fitting.nearest(vectors, 4, np.arange(700, 2000)) == exact[700:]).mean() > 0.99
