import json
import logging
import shutil
import signal
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from evit_base.errors import EvitError
from evit_jax import embed, evaluate, read_config
from evit_jax.evaluation.metrics import retrieval_scores
from evit_jax.experiments.plan import check
from evit_jax.models.saved import load_model
from evit_jax.objectives.objective import ObjectiveConfig
from evit_jax.training.loop import Outcome, train
from input_pipeline.records import to_arrays
from input_pipeline.store import ArrayStore, open_features

GOLDEN = Path(__file__).parents[1] / "golden" / "training"


def checkpoints(workdir):
    return sorted(path.name for path in (workdir / "checkpoints").iterdir())


def column(lines, name):
    return [line.get(name) for line in lines]


def test_a_run_leaves_its_log_model_checkpoints_and_trace(unbroken, log_of):
    lines = log_of(unbroken)
    assert column(lines, "step") == list(range(1, 9))
    assert [line["step"] for line in lines if "validation_map_at_100_hits" in line] == [4, 8]
    for line in lines:
        assert min(line[name] for name in ("loss", "spread", "images_per_second", "peak_flops_share")) > 0
        assert 0 <= line["input_wait_share"] <= 1
    assert checkpoints(unbroken) == ["4", "8"]
    assert load_model(unbroken).tags.scheme == "paper"
    assert list(unbroken.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_tensorflow_reads_the_same_numbers_from_the_event_file(unbroken, log_of):
    import tensorflow as tf

    [path] = unbroken.glob("tensorboard/events.out.tfevents.*")
    records = tf.compat.v1.io.tf_record_iterator(str(path))
    version, start, *events = (tf.compat.v1.Event.FromString(record) for record in records)
    assert (version.file_version, start.session_log.status, start.step) == ("brain.Event:2", 1, 1)
    for event, line in zip(events, log_of(unbroken), strict=True):
        values = {value.tag: value.simple_value for value in event.summary.value}
        assert {"step": event.step, **values} == pytest.approx(line)


def test_sigterm_saves_and_the_resumed_run_equals_an_unbroken_one(tiny, store, unbroken, log_of, tmp_path):
    def signal_at_step_four(step, metrics):
        if step == 4:
            signal.raise_signal(signal.SIGTERM)

    outcome = train(tiny("keep_checkpoints=1"), store, tmp_path, callback=signal_at_step_four)
    assert outcome == Outcome(5, signal.SIGTERM)
    assert checkpoints(tmp_path) == ["5"]

    # What a later kill would leave: lines past the checkpoint, half a line, and half a checkpoint.
    with open(tmp_path / "metrics.jsonl", "a") as log:
        log.write('{"step": 6, "loss": 0}\n{"step": 7, "lo')
    (tmp_path / "checkpoints" / "8.orbax-checkpoint-tmp" / "default").mkdir(parents=True)
    assert train(tiny(), store, tmp_path) == Outcome(8)
    for name in ("step", "loss", "validation_map_at_100"):
        assert column(log_of(tmp_path), name) == column(log_of(unbroken), name)
    assert load_model(tmp_path).fingerprint == load_model(unbroken).fingerprint
    assert checkpoints(tmp_path) == ["5", "8"]


def test_the_best_model_outlives_worse_ones_and_a_resume(tiny, store, finished, monkeypatch):
    best, model = (finished / "best.json").read_text(), load_model(finished)
    monkeypatch.setattr("evit_jax.training.loop.retrieval_scores", lambda *_: defaultdict(float))
    assert train(tiny("steps=9", "log_every=4"), store, finished) == Outcome(9)
    assert ((finished / "best.json").read_text(), load_model(finished).fingerprint) == (
        best,
        model.fingerprint,
    )
    assert checkpoints(finished) == ["8", "9"]


def test_a_finished_run_is_left_as_it_is(tiny, store, finished, unbroken, log_of):
    assert train(tiny(), store, finished) == Outcome(8)
    assert log_of(finished) == log_of(unbroken)


@pytest.mark.parametrize(
    ("overrides", "data", "message"),
    [
        (["seed=1", "moco.temperature=0.5"], {}, "seed is 1 and was 0; moco.temperature is 0.5 and was 0.1"),
        ([], {"seed": 1}, r"the dataset differs \(other features\)"),
        ([], {"sizes": (16, 16, 16, 17)}, r"images: 65, not 64"),
        ([], {"sizes": (16, 16, 15, 17)}, r"other labels"),
    ],
)
def test_another_run_is_refused_by_name(tiny, make_store, finished, unbroken, overrides, data, message):
    with pytest.raises(EvitError, match=message):
        train(tiny(*overrides), make_store(**data), finished)
    for name in ("run.json", "metrics.jsonl"):
        assert (finished / name).read_bytes() == (unbroken / name).read_bytes()


def test_a_damaged_checkpoint_is_named(tiny, store, finished):
    for path in (finished / "checkpoints" / "8").rglob("d/*"):
        path.write_bytes(b"")
    with pytest.raises(EvitError, match=r"checkpoints/8 is damaged.*delete it"):
        train(tiny(), store, finished)


def test_a_non_finite_loss_stops_the_run_and_leaves_the_last_good_checkpoint(linear, store, log_of, tmp_path):
    with pytest.raises(EvitError, match=r"non-finite .* at step") as caught:
        train(
            linear("optimiser.learning_rate=1e30", "checkpoint_every=1"),
            store,
            tmp_path,
        )
    good = log_of(tmp_path)[-1]["step"]
    assert f"at step {good + 1}," in str(caught.value)
    assert checkpoints(tmp_path)[-1] == str(good)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(load_model(tmp_path).variables))


def test_init_fine_tunes_on_fewer_photos_than_a_batch(tiny, make_store, unbroken, log_of, tmp_path):
    config, few = tiny("objective=arcface", "steps=3", "log_every=2"), make_store((3, 1))
    train(config, few, tmp_path, init=unbroken)
    assert column(log_of(tmp_path), "step") == [2, 3]
    before, after = load_model(unbroken).variables, load_model(tmp_path).variables
    assert 0 < max(jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max(), before, after))) < 0.2
    with pytest.raises(EvitError, match="--init is not the model that the run began from"):
        train(config, few, tmp_path, init=tmp_path)


def test_a_model_with_positions_is_refused_on_shuffled_features(tiny, make_store, tmp_path):
    with pytest.raises(EvitError, match="block positions"):
        train(tiny("model.kind=vit"), make_store((2, 2), scheme="shuffled"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_histogram_is_fitted_to_train_rows_without_labels(make_store, tmp_path):
    store = make_store((4, 4), labelled=False, splits=["train", "test"] * 4)
    train("histogram", store, tmp_path)
    model = load_model(tmp_path)
    expected = model.config.fit_statistics(store.read(np.arange(0, 8, 2)))
    jax.tree.map(np.testing.assert_array_equal, model.variables["statistics"], expected)


def test_the_golden_workdir_resumes_with_its_recorded_losses(make_store, log_of, tmp_path):
    workdir = shutil.copytree(GOLDEN / "workdir-v1", tmp_path / "run")
    assert checkpoints(workdir) == ["2"]
    expected = column(log_of(workdir), "loss")
    train(GOLDEN / "vit.toml", make_store((4, 4)), workdir, devices=jax.devices()[:1])
    assert column(log_of(workdir), "loss") == pytest.approx(expected, rel=1e-3)
    assert checkpoints(workdir) == ["2", "4"]


def test_a_newer_workdir_is_refused(tiny, store, finished):
    record = json.loads((finished / "run.json").read_text())
    (finished / "run.json").write_text(json.dumps(record | {"version": 2}))
    with pytest.raises(EvitError, match="workdir format 2: upgrade"):
        train(tiny(), store, finished)


@dataclass(frozen=True)
class Failing(ObjectiveConfig):
    """Its loss is NaN at one step."""

    kind: ClassVar[str] = "failing"
    at: int = 13

    def step(self, config, state, batch):
        return state.train_step(config, batch, poison=jnp.where(state.step + 1 == self.at, jnp.nan, 0))

    def loss(self, config, head, encoded, labels):
        return jnp.mean(encoded**2) + head["poison"]


def test_a_non_finite_loss_inside_a_dispatch_is_named_by_its_own_step(linear, store, tmp_path, monkeypatch):
    monkeypatch.setattr("evit_jax.training.loop.DISPATCH_SECONDS", 1e4)
    settings = "steps=30", "log_every=10", "checkpoint_every=10"
    with pytest.raises(EvitError, match=r"non-finite loss .* at step 13,"):
        train(linear("objective=failing", *settings), store, tmp_path, devices=jax.devices()[:1])
    assert checkpoints(tmp_path) == ["10"]


def test_embeddings_that_are_one_point_after_the_warm_up_are_warned_of_once(make_store, tmp_path, caplog):
    store = make_store((2, 2))
    for array in store.features:
        array[:] = array[0]
    config = read_config(GOLDEN / "vit.toml", ["model.dropout=0", "optimiser.warmup=0.5"])
    with caplog.at_level(logging.WARNING):
        train(config, store, tmp_path, devices=jax.devices()[:1])
    [warning] = [message for message in caplog.messages if "collapsed" in message]
    assert "at step 3" in warning


def test_only_training_rows_vote_and_a_resumed_run_has_the_same_voters(tiny, make_store, tmp_path):
    store = make_store(views=1, splits=["train", "train", "validation", "test"] * 16)
    settings = "objective=arcface", "model.posterior=24", "model.vote=0.9"
    train(tiny(*settings, "steps=4"), store, tmp_path)
    first = load_model(tmp_path)
    assert first.variables["classes"]["vote"]["weights"].shape == (2 * 32, 4)
    shutil.rmtree(tmp_path / "model")
    train(tiny(*settings, "steps=4"), store, tmp_path)
    again = load_model(tmp_path)
    np.testing.assert_allclose(*(m.variables["classes"]["vote"]["voters"] for m in (first, again)), atol=1e-4)

    # After four steps the network knows little, and the vote already sorts the photos that it was fitted to.
    rows = np.flatnonzero(store.catalogue.splits[:64] == "train")

    def score():
        vectors = np.asarray(jax.jit(first.embed)(first.variables, *store.read(rows)))
        return retrieval_scores(vectors, store.catalogue.labels[rows])["map_at_100"]

    assert score() > 0.99
    first.variables["classes"].pop("vote")
    assert score() < 0.9


def test_an_unfinished_start_is_refused_unless_a_checkpoint_is_named(
    evit, tiny_file, features_file, finished, tmp_path
):
    shutil.rmtree(finished / "checkpoints" / "8")
    run = tiny_file, "--data", features_file, "--init"
    for command in (["train", "--workdir", tmp_path / "run"], ["plan"]):
        for start in (finished, finished / "model"):
            refused = evit(*command, *run, start)
            assert (refused.status, "4 steps left" in refused.err) == (1, True)
            assert f"{finished}/checkpoints/4" in refused.err
    assert not (tmp_path / "run").exists()
    assert evit("train", "--workdir", tmp_path / "run", *run, finished / "checkpoints" / "4").status == 0


def test_an_opened_checkpoint_may_start_a_run_and_knows_its_training_photos(
    tiny, features_file, finished, tmp_path
):
    shutil.rmtree(finished / "checkpoints" / "8")
    with pytest.raises(EvitError, match="unfinished"):
        check(tiny(), init=load_model(finished), data=features_file)
    check(tiny(), init=(model := load_model(finished / "checkpoints" / "4")), data=features_file)
    embed(features_file, tmp_path / "e.parquet", model)
    with pytest.raises(EvitError, match="--trained-on"):
        evaluate(tmp_path / "e.parquet")


def test_a_run_that_began_with_minus_one_as_a_class_goes_on_so(linear, store, tmp_path):
    labels = np.where(store.catalogue.labels == "0", "-1", store.catalogue.labels)
    earlier = ArrayStore(replace(store.catalogue, labels=labels), store.features, store.tags)
    arrays = to_arrays(earlier.catalogue, store.tags) | store.features._asdict()
    del arrays["real_labels"]
    np.savez(features := tmp_path / "f.npz", **arrays)
    train(linear("objective=arcface", "steps=1"), earlier, tmp_path / "old")
    assert open_features(features).fingerprint == earlier.fingerprint
    for name, classes in (("old", 4), ("new", 3)):
        assert train(linear("objective=arcface", "steps=2"), features, tmp_path / name).step == 2
        assert classes in load_model(tmp_path / name).head["centres"].shape
        assert evaluate(tmp_path / name, trained_on=True)["classes"] == 3


def test_without_checkpoints_the_log_tells_whether_a_start_is_finished(evit, tiny_file, finished):
    shutil.rmtree(finished / "checkpoints")
    command = "plan", tiny_file, "--estimate", "--init", finished / "model"
    assert evit(*command).status == 0
    (finished / "metrics.jsonl").write_text('{"step": 3}\n')
    assert "5 steps left" in evit(*command).err
