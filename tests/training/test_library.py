"""The trainer as a library: what a caller passes to `train`, and what a plug-in's hooks are given."""

import json
import runpy
import shutil
import signal
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from evit_jax import EvitError, load_model, plan, read_config, train
from evit_jax.objectives.arcface import ArcFaceConfig
from evit_jax.objectives.augment import AugmentConfig
from evit_jax.objectives.moco import MocoConfig
from evit_jax.objectives.objective import ObjectiveConfig
from evit_jax.settings import setting
from evit_jax.training.config import config_from_fields, flat_fields


@pytest.fixture
def lines(tmp_path_factory):
    """Trains, and returns what the callback was given."""

    def lines(config, store, devices=1):
        seen, workdir = [], tmp_path_factory.mktemp("run")
        train(
            config,
            store,
            workdir,
            devices=jax.devices()[:devices],
            callback=lambda _, line: seen.append(line),
        )
        return seen

    return lines


def test_any_optimiser_trains_and_only_one_of_its_shapes_resumes(linear, store, log_of, tmp_path):
    # The first holds a random key, and the last is given the loss.
    noisy = optax.chain(
        optax.add_noise(0.01, 0.5, key=0), optax.adam(0.01), optax.contrib.reduce_on_plateau()
    )
    config, seen = linear("steps=4"), {}
    train(config, store, tmp_path / "whole", optimiser=noisy, callback=seen.__setitem__)
    whole = log_of(tmp_path / "whole")
    assert [{"step": step, **line} for step, line in seen.items()] == whole
    assert "learning_rate" not in whole[0]

    def stop(step, metrics):
        signal.raise_signal(signal.SIGTERM)

    assert train(config, store, tmp_path / "cut", optimiser=noisy, callback=stop).step < 4
    for other in (None, optax.sgd(0.01, 0.9)):
        with pytest.raises(EvitError, match="optimiser"):
            train(config, store, tmp_path / "cut", optimiser=other)
    train(config, store, tmp_path / "cut", optimiser=noisy)
    assert [line["loss"] for line in log_of(tmp_path / "cut")] == [line["loss"] for line in whole]


def test_a_given_optimiser_is_the_one_that_moves_the_weights(linear, store, tmp_path):
    for steps in (1, 2):
        train(linear(f"steps={steps}"), store, tmp_path, optimiser=optax.set_to_zero())
    first, second = (load_model(tmp_path / "checkpoints" / step) for step in "12")
    assert first.fingerprint == second.fingerprint


@dataclass(frozen=True)
class Spiky(ArcFaceConfig):
    """Its loss is always finite, and its gradients are not at step 2."""

    kind: ClassVar[str] = "spiky"

    def step(self, config, state, batch):
        return state.train_step(config, batch, smooth=state.step != 1)

    def loss(self, config, head, encoded, labels):
        zero = encoded[0, 0, 0] - jax.lax.stop_gradient(encoded[0, 0, 0])
        return super().loss(config, head, encoded, labels) + jnp.sqrt(head["smooth"] + zero)


def test_an_optimiser_may_skip_a_step_hold_infinity_and_average_its_weights(linear, store, log_of, tmp_path):
    unclipped = optax.inject_hyperparams(optax.clip)(np.inf)
    inner = optax.chain(unclipped, optax.contrib.schedule_free_sgd(0.05))
    parts = {"encoder": inner, "centres": optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation()}
    optimiser = optax.apply_if_finite(optax.partition(parts, {name: name for name in parts}), 2)
    config = linear("objective=spiky", "steps=4", "checkpoint_every=3")

    def fail(step, metrics):
        if step == 3:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        train(config, store, tmp_path, optimiser=optimiser, callback=fail, devices=jax.devices()[:1])
    assert (tmp_path / "checkpoints" / "3").exists()
    assert train(config, store, tmp_path, optimiser=optimiser, devices=jax.devices()[:1]).step == 4
    assert [line["gradient_norm"] is None for line in log_of(tmp_path)] == [False, True, False, False]
    kept, last = load_model(tmp_path), load_model(tmp_path / "checkpoints" / "4")
    assert kept.fingerprint != last.fingerprint
    assert np.array_equal(kept.head["centres"], last.head["centres"])


def test_epochs_win_over_a_recipes_steps_and_can_be_raised(linear, store, tmp_path):
    assert train(linear("steps=2", "epochs=0.3"), store, tmp_path).step == 3
    assert train(linear("steps=2", "epochs=0.5"), store, tmp_path).step == 4
    assert plan(linear("steps=2", "epochs=5"), store, estimate=True).epochs == 5


class Spreading:
    """Adds a term that depends on every pair of the batch."""

    def loss(self, config, head, encoded, labels):
        term = encoded[:, 0].var(axis=0).sum()
        return super().loss(config, head, encoded, labels) - term, {"term": term, "seen": len(labels)}


@dataclass(frozen=True)
class SpreadArcFace(Spreading, ArcFaceConfig):
    kind: ClassVar[str] = "spread_arcface"


@dataclass(frozen=True)
class SpreadMoco(Spreading, MocoConfig):
    kind: ClassVar[str] = "spread_moco"


@pytest.mark.parametrize("base", ["arcface", "moco"])
def test_the_loss_of_a_subclass_sees_the_whole_batch_and_its_bases_settings(base, lines, linear, store):
    settings = "steps=2", "arcface.scale=5", "moco.temperature=0.7"
    plain = lines(linear(*settings, f"objective={base}"), store)
    whole = lines(linear(*settings, f"objective=spread_{base}"), store)
    parts = lines(linear(*settings, f"objective=spread_{base}", "accumulate=2"), store, 2)
    assert whole[0]["loss"] + whole[0]["term"] == pytest.approx(plain[0]["loss"], 1e-4)
    for name in ("loss", "term", "gradient_norm"):
        assert [line[name] for line in parts] == pytest.approx([line[name] for line in whole], 1e-3)
    assert parts[0]["seen"] == 8


def test_a_subclass_takes_its_bases_section_unless_its_own_says_otherwise():
    recipe = read_config("vit-arcface")
    own = read_config("vit-arcface", ["objective=spread_arcface", "spread_arcface.margin=0.1"])
    assert (own.plugin.scale, own.plugin.margin) == (recipe.arcface.scale, 0.1)
    assert replace(recipe, objective="spread_arcface").plugin.scale == recipe.arcface.scale != 32
    assert read_config("paper-moco", ["objective=spread_moco"]).plugin.shuffle_key_huffman


@dataclass(frozen=True)
class Sharp(ArcFaceConfig):
    kind: ClassVar[str] = "sharp"
    scale: float = 64.0


def test_a_default_that_a_subclass_declares_wins_over_the_recipe_and_not_over_set():
    recipe = read_config("vit-arcface")
    for config in (read_config("vit-arcface", ["objective=sharp"]), replace(recipe, objective="sharp")):
        assert (config.plugin.scale, config.plugin.margin) == (64, recipe.arcface.margin)
    assert read_config("vit-arcface", ["objective=sharp", "arcface.scale=9"]).plugin.scale == 9


def test_a_subclass_takes_its_bases_queue_on_any_hardware(tmp_path):
    (tmp_path / "mine.toml").write_text('base = "vit-moco"\nobjective = "spread_moco"')
    assert read_config(tmp_path / "mine-tpu").plugin.queue_size == read_config("vit-moco-tpu").moco.queue_size
    assert read_config(tmp_path / "mine-tpu", ["moco.queue_size=9000"]).plugin.queue_size == 9000


def test_a_subclass_that_began_without_its_bases_settings_goes_on_without(linear, store, tmp_path):
    settings = "steps=2", "objective=spread_arcface", "arcface.scale=5"
    config = linear(*settings)
    train(replace(config, plugin=SpreadArcFace()), store, tmp_path)
    assert train(config, store, tmp_path).step == 2
    assert json.loads((tmp_path / "run.json").read_text())["config"]["spread_arcface.scale"] == 32
    with pytest.raises(EvitError, match="scale is 6"):
        train(linear(*settings, "spread_arcface.scale=6"), store, tmp_path)


@pytest.mark.parametrize("name", ["checkpoints/moco", "checkpoints/4", "checkpoints"])
def test_an_unfinished_start_is_known_whatever_its_folders_are_called(name, tiny, store, finished, tmp_path):
    shutil.rmtree(finished / "checkpoints" / "8")
    moved = shutil.copytree(finished, tmp_path / name)
    for start in (moved, moved / "model"):
        with pytest.raises(EvitError, match="unfinished"):
            train(tiny(), store, tmp_path / "new", start)


@dataclass(frozen=True)
class Reporting(ObjectiveConfig):
    """Logs what its batches hold. The tests' ids begin with their rows."""

    kind: ClassVar[str] = "reporting"
    supervised: ClassVar[bool] = False
    views: ClassVar[int] = 2
    neighbours: int = 0

    def arrays(self, config, files):
        numbers = [[int(name[:4]) for name in names] for names in (files.ids, files.photo_ids)]
        return {"rows": files.rows, "ids": numbers[0], "photos": numbers[1]}

    def loss(self, config, head, encoded, labels):
        rows, photos = head["rows"], head["photos"]
        return jnp.mean(encoded**2), {
            "by_id": (head["ids"] == rows).all(),
            "labels_are_rows": (labels == photos[:, 0]).all(),
            "test_photos": (photos % 2).sum(),
            "one_photo": (photos[:, 0] == photos[:, 1]).mean(),
            "one_class": (photos[:, 0] // 16 == photos[:, 1] // 16).mean(),
            "one_file": (rows[:, 0] == rows[:, 1]).mean(),
        }


@pytest.mark.parametrize("feed", ["devices", "stream"])
def test_a_loss_gets_its_rows_and_its_arrays_and_a_view_is_its_photos_positive(
    feed, lines, linear, make_store
):
    store = make_store(views=1, splits=["train", "test"] * 32)
    for line in lines(linear("steps=2", "objective=reporting", "batch_size=32", f"feed={feed}"), store, 2):
        assert [line[name] for name in ("by_id", "labels_are_rows", "test_photos", "one_photo")] == [
            1,
            1,
            0,
            1,
        ]
        assert 0 < line["one_file"] < 1


def test_neighbours_are_of_a_photos_kind_and_a_restart_does_not_search_again(
    tiny, store, log_of, tmp_path, monkeypatch
):
    settings = "objective=reporting", "reporting.neighbours=3", "batch_size=64", "validation.fraction=0"
    config = tiny(*settings, "steps=4", "checkpoint_every=1")

    def train_until(last):
        def cut(step, metrics):
            if step == last:
                raise ConnectionError

        with pytest.raises(ConnectionError):
            train(config, store, tmp_path, callback=cut)

    train_until(2)
    with monkeypatch.context() as patch:
        for name in ("nearest", "in_chunks"):
            patch.setattr(f"evit_jax.training.data.{name}", None)
        train_until(3)
    kept = (tmp_path / "prepared.npz").read_bytes()
    (tmp_path / "prepared.npz").write_bytes(kept[:900] + bytes(200) + kept[1100:])
    train(config, store, tmp_path)
    assert np.load(tmp_path / "prepared.npz")["summaries"].all()
    assert [line["one_photo"] < 0.5 < line["one_class"] for line in log_of(tmp_path)] == [True] * 4


class Halving:
    def alter(self, lengths, huffman, keys):
        return lengths // 2, huffman


@dataclass(frozen=True)
class Dividing(AugmentConfig):
    kind: ClassVar[str] = "dividing"
    by: int = setting(1, above=0)

    def alter(self, lengths, huffman, keys):
        return lengths // self.by, huffman


@dataclass(frozen=True)
class Altering(Halving, ArcFaceConfig):
    kind: ClassVar[str] = "altering"


@dataclass(frozen=True)
class Stepping(ArcFaceConfig):
    """Changes the batch, and counts its steps in its memory."""

    kind: ClassVar[str] = "stepping"

    def memory(self, config, key, encoder):
        return {"count": 0}

    def step(self, config, state, batch):
        state, metrics = super().step(config, state, batch._replace(lengths=batch.lengths // 2))
        memory = {"count": state.memory["count"] + 1}
        return state.remembering(memory), metrics | memory


@pytest.mark.parametrize("encoder", ["linear", pytest.param("compact", marks=pytest.mark.thorough)])
def test_every_way_to_change_an_image_is_seen_by_its_summary_and_its_blocks(encoder, lines, tiny, make_store):
    """A run of one step caches no summary, and a streamed one ranks no blocks."""
    store, shared = make_store((4, 4)), (f"model.kind={encoder}", "objective=arcface", "steps=2")
    dividing = *shared, "augment.kind=dividing", "augment.by=2"
    expected = lines(tiny(*dividing, "steps=1", "feed=stream"), store)[0]["loss"]
    assert lines(tiny(*shared), store)[0]["loss"] != pytest.approx(expected, 1e-3)
    for settings in (dividing, (*shared, "objective=altering"), (*shared, "objective=stepping")):
        assert (log := lines(tiny(*settings), store))[0]["loss"] == pytest.approx(expected, 1e-4)
    assert [line["count"] for line in log] == [1, 2]


def test_an_augmentation_is_part_of_the_config_and_of_the_run(tiny, store, finished, tmp_path):
    config = tiny("augment.kind=dividing", "augment.by=3", "augment.swap=0.5")
    assert config_from_fields(json.loads(json.dumps(flat_fields(config)))) == config
    with pytest.raises(EvitError, match=r"augment\.kind is dividing and was paper"):
        train(tiny("augment.kind=dividing"), store, finished)

    class Nameless(Halving, AugmentConfig):
        pass

    with pytest.raises(EvitError, match="a kind of its own"):
        train(replace(config, augment=Nameless()), store, tmp_path / "other")


@pytest.mark.parametrize(
    ("hooks", "cause"),
    [
        ({"loss": lambda *given: given[3].sum(axis=(1, 2))}, "loss has shape"),
        ({"loss": lambda *given: (given[3].sum(), {"spread": 0})}, "'spread', which the log has"),
        ({"arrays": lambda *_: {"few": np.zeros(3)}}, "'few'.*each of the 64 files"),
        ({"arrays": lambda *_: {"centres": np.zeros(64)}}, "two entries named 'centres'"),
    ],
)
def test_what_a_hook_returns_wrongly_is_named(hooks, cause, linear, store, tmp_path):
    config = replace(linear("objective=arcface"), arcface=type("Wrong", (ArcFaceConfig,), hooks)())
    with pytest.raises(EvitError, match=cause):
        train(config, store, tmp_path)


@pytest.mark.thorough
def test_the_example_loop_learns_and_saves_a_model(features_file, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_loop.py"))
    small = [f"--set=model.{size}" for size in ("width=8", "depth=1", "heads=1", "mlp=8", "huffman_width=8")]
    losses = example["main"]([str(features_file), str(tmp_path), "--epochs=5", "--set=batch_size=16", *small])
    assert np.mean(losses[-4:]) < 0.9 * np.mean(losses[:4])
    assert load_model(tmp_path).dims == (8,)
