import dataclasses
import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from evit_base.errors import EvitError
from evit_jax import read_config
from evit_jax.baseline.checkpoints import model_state, read_checkpoint, state_model
from evit_jax.models.model import Model, made_up_images
from evit_jax.models.saved import load_model, save_model
from evit_jax.models.vit_recipe import ViTConfig
from evit_jax.training.loop import train
from evit_jax.training.run import checked_inputs
from input_pipeline.records import Catalogue, Tags
from input_pipeline.store import ArrayStore

GOLDEN = Path(__file__).parents[1] / "golden" / "baseline"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def write_pth(torch, tmp_path):
    def write(state, **more):
        tensors = {name: torch.from_numpy(array) for name, array in state.items()}
        torch.save({"epoch": 7, "state_dict": tensors, "optimizer": {}, **more}, tmp_path / "theirs.pth")
        return tmp_path / "theirs.pth"

    return write


def random_model(config, tags):
    example = np.zeros((1, 384, 128), np.uint8), np.zeros((1, 522), np.int32)
    shapes, random = (
        jax.eval_shape(config.build().init, jax.random.key(0), *example),
        np.random.default_rng(0),
    )
    return Model(config, jax.tree.map(lambda leaf: random.normal(size=leaf.shape).astype("f4"), shapes), tags)


def test_sizes_are_read_from_the_shapes():
    config = ViTConfig(12, 11, 3, 20, huffman_width=7, huffman_activation="gelu", dropout_layout="baseline")
    model = random_model(config, Tags("baseline"))
    back = state_model(model_state(model), heads=3)
    assert (back.config, back.fingerprint) == (config, model.fingerprint)


@pytest.mark.parametrize("rename", ["module.{}".format, lambda name: name.replace("net.", "module.net.", 1)])
def test_a_module_prefix_makes_no_difference(objective, their_state, rename):
    state = their_state(objective)
    wrapped = state_model({rename(name): array for name, array in state.items()})
    assert wrapped.fingerprint == state_model(state).fingerprint
    assert set(wrapped.head) >= ({"key_encoder", "queue", "pointer"} if objective == "moco" else {"centres"})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"net.pre_head_ln.bias": np.zeros(5)}, r"has shape \[5\] where the baseline has \[32\]"),
        ({"net.pre_head_ln.bias": np.full(32, np.nan)}, "not finite"),
        ({"net.mlp_head.weight": np.zeros(3)}, "such as 'net.mlp_head.weight'"),
    ],
)
def test_odd_weights_are_named(their_state, change, words):
    with pytest.raises(EvitError, match=words):
        state_model(their_state("arcface") | change)


def test_import_then_export_gives_the_same_checkpoint(
    evit, torch, objective, their_state, write_pth, tmp_path
):
    state = their_state(objective)
    assert evit("baseline", "import", write_pth(state), tmp_path / "model").status == 0
    assert evit("baseline", "export", tmp_path / "model", tmp_path / "back.pth").status == 0
    back = torch.load(tmp_path / "back.pth", weights_only=True)
    notes = ["evit_jax"] * (objective == "arcface")
    assert (list(back), back["epoch"]) == (["epoch", "state_dict", "optimizer", *notes], 7)
    assert len(back["optimizer"]["param_groups"][0]["params"]) == {"moco": 68, "arcface": 35}[objective]
    assert all(np.array_equal(back["state_dict"][name], array) for name, array in state.items())


def test_export_then_import_keeps_what_shapes_cannot_show(evit, torch, tmp_path):
    model = random_model(ViTConfig(6, 1, 3, 4, huffman_width=2), Tags("paper", 100))
    save_model(model, tmp_path / "ours")
    assert "uses ReLU" in evit("baseline", "export", tmp_path / "ours", tmp_path / "out.pth").err
    assert evit("baseline", "import", tmp_path / "out.pth", tmp_path / "back").status == 0
    back = load_model(tmp_path / "back")
    assert (back.description, back.fingerprint) == (model.description, model.fingerprint)


def test_the_golden_export_opens(torch):
    model = read_checkpoint(GOLDEN / "export-1.pth")
    assert (model.config.heads, model.config.huffman_activation, model.tags) == (
        1,
        "relu",
        Tags("paper", 100),
    )


@pytest.mark.slow
def test_training_goes_on_from_an_import(evit, their_state, make_features, tmp_path):
    model = state_model(their_state("moco"))
    save_model(model, tmp_path / "imported")
    options = [f"--set={each}" for each in ("steps=1", "batch_size=4", "moco.queue_size=16")]
    places = (
        "--data",
        make_features("baseline"),
        "--workdir",
        tmp_path / "run",
        "--init",
        tmp_path / "imported",
    )
    assert evit("train", "baseline-moco", *places, *options).status == 0
    queue = load_model(tmp_path / "run").head["queue"]
    assert np.array_equal(queue[8:], model.head["queue"][8:])
    assert not np.allclose(queue[:8], model.head["queue"][:8])


@pytest.mark.parametrize(
    ("name", "ours", "order"),
    [
        ("{}", False, [0, 1, 10, 11, *range(2, 10)]),
        ("{:02}", False, range(12)),
        ("kind {}", False, range(12)),
        ("{}", True, range(12)),
    ],
)
def test_each_numbered_class_keeps_the_centre_that_the_baseline_trained(
    evit, their_state, write_pth, tmp_path, name, ours, order
):
    centres = np.arange(12 * 32, dtype=np.float32).reshape(12, 32)
    path = write_pth(
        their_state("arcface") | {"margin.weight": centres}, optimizer={"state": {} if ours else {0: {}}}
    )
    assert evit("baseline", "import", path, tmp_path / "model").status == 0
    rows = np.arange(12)
    catalogue = Catalogue(rows.astype(str), np.array(list(map(name.format, rows))), None, rows)
    store = ArrayStore(catalogue, made_up_images(12), Tags("baseline"))
    inputs = checked_inputs(
        read_config("baseline-arcface", ["validation.fraction=0"]), store, tmp_path / "model"
    )
    assert np.array_equal(inputs.init.head["centres"], centres[list(order)])


def test_an_export_has_its_centres_by_class_number_and_comes_back_as_it_was(
    evit, torch, their_state, tmp_path
):
    classes = np.array(sorted(map(str, range(12))))
    centres = np.repeat(classes.astype(np.float32)[:, None], 32, axis=1)
    model = state_model(their_state("arcface") | {"margin.weight": centres})
    save_model(model.with_classes(classes), tmp_path / "ours")
    assert evit("baseline", "export", tmp_path / "ours", tmp_path / "out.pth").status == 0
    state = torch.load(tmp_path / "out.pth", weights_only=True)["state_dict"]
    assert state["margin.weight"][:, 0].tolist() == list(range(12))
    for start in (load_model(tmp_path / "ours"), read_checkpoint(tmp_path / "out.pth")):
        assert np.array_equal(start.starting_point(classes).head["centres"], centres)


@pytest.mark.slow
def test_a_run_on_numbered_classes_keeps_the_authors_order(evit, torch, their_state, write_pth, tmp_path):
    centres, rows = np.eye(12, 32, dtype=np.float32), np.arange(12)
    path = write_pth(their_state("arcface") | {"margin.weight": centres})
    assert evit("baseline", "import", path, tmp_path / "model").status == 0
    catalogue = Catalogue(rows.astype(str), rows.astype(str), None, rows)
    config = read_config("baseline-arcface", ["validation.fraction=0", "steps=1", "batch_size=4"])
    train(
        config,
        ArrayStore(catalogue, made_up_images(12), Tags("baseline")),
        tmp_path / "run",
        tmp_path / "model",
    )
    for source in ("run", "run/checkpoints/1"):
        assert evit("baseline", "export", tmp_path / source, tmp_path / "out.pth").status == 0
        state = torch.load(tmp_path / "out.pth", weights_only=True)["state_dict"]
        np.testing.assert_allclose(state["margin.weight"], centres, atol=0.1)


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_bad_checkpoints_get_one_line(evit, torch, their_state, write_pth, refused, tmp_path):
    def attempt(path, words, *options):
        refused(evit("baseline", "import", path, tmp_path / "model", *options), words)
        assert not (tmp_path / "model").exists()

    state = their_state("arcface")
    path = write_pth(state)
    attempt(path, "5 heads do not divide a width of 32", "--heads", 5)
    attempt(tmp_path, "give the .pth itself")
    attempt("http://127.0.0.1:1/a.pth", "give the .pth itself")
    whole = path.read_bytes()
    at = whole.index(max(state.values(), key=np.size).tobytes())
    changed = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    for content in (changed, whole[:100_000], b"", b"some text"):
        path.write_bytes(content)
        attempt(path, "cut short, damaged or not a PyTorch file")
    attempt(write_pth({"conv1.weight": np.zeros((2, 2))}), "not a checkpoint of the EViT baseline")
    attempt(write_pth(state, extra=Payload(tmp_path / "ran")), "could run code")
    assert not (tmp_path / "ran").exists()
    attempt(write_pth(state, evit_jax={"version": 2}), "export format 2")
    attempt(tmp_path / "absent.pth", "No such file")


def test_only_the_baselines_architecture_is_exported():
    config = ViTConfig(4, 1, 1, 4, huffman_token=False)
    with pytest.raises(EvitError, match="only the ViT with a Huffman token"):
        model_state(random_model(config, Tags()))


@pytest.mark.parametrize("action", [("import", "a.pth", "b"), ("export", "a", "b.pth"), ("compare",)])
def test_without_pytorch_it_says_how_to_install_it(evit, monkeypatch, refused, action):
    monkeypatch.setitem(sys.modules, "torch", None)
    refused(evit("baseline", *action), "pip install 'evit-jax[torch]'")


@pytest.mark.slow
def test_compare_reports_agreement_and_speed(evit, their_state, write_pth):
    outcome = evit("baseline", "compare", write_pth(their_state("moco")), "--set", "batch_size=2", "--json")
    report = json.loads(outcome.out)
    assert outcome.status == 0
    assert {each["quantity"] for each in report["differences"]} >= {
        "embeddings",
        "losses",
        "weights",
        "queue",
    }
    assert all(each["largest"] < 1e-4 for each in report["differences"])
    assert [list(rates) for rates in report["images_per_second"].values()] == [["jax", "twin"]] * 3


def test_compare_notices_a_twin_that_differs(torch, monkeypatch):
    from evit_jax.baseline import compare, twin

    encoder = twin.TwinEncoder

    def with_relu(config, fused):
        return encoder(dataclasses.replace(config, huffman_activation="relu"), fused)

    monkeypatch.setattr(twin, "TwinEncoder", with_relu)
    config, _ = compare.comparison_setup(overrides=["model.width=8", "model.depth=1", "model.mlp=8"])
    assert not next(compare.differences(config)).agrees


def test_export_replaces_only_a_checkpoint(evit, torch, tmp_path):
    config = ViTConfig(width=16, depth=1, heads=2, mlp=32)
    save_model(random_model(config, Tags("baseline", None)), tmp_path / "model")
    (key := tmp_path / "owner.key").write_text("a secret")
    result = evit("baseline", "export", tmp_path / "model", key)
    assert (result.status, result.err.count("\n"), key.read_text()) == (1, 1, "a secret")
    for _ in range(2):
        assert evit("baseline", "export", tmp_path / "model", tmp_path / "best.ckpt").status == 0


def test_an_import_never_replaces_another_model(evit, write_pth, their_state, tmp_path):
    folder = tmp_path / "model"
    for _ in range(2):
        assert evit("baseline", "import", write_pth(their_state("moco")), folder).status == 0
    before = load_model(folder).fingerprint
    result = evit("baseline", "import", write_pth(their_state("moco")), folder, "--heads", 4)
    assert (result.status, "holds another model" in result.err) == (1, True)
    assert load_model(folder).fingerprint == before


def test_a_trainers_checkpoint_and_a_strangers_weights_are_kept(
    evit, refused, write_pth, their_state, tmp_path
):
    theirs, folder = write_pth(their_state("arcface")), tmp_path / "model"
    before, weights = theirs.read_bytes(), folder / "model.safetensors"
    assert evit("baseline", "import", theirs, folder).status == 0
    refused(evit("baseline", "export", folder, theirs), "is not a checkpoint that evit exported")
    assert theirs.read_bytes() == before

    # An import that was cut short, or has been damaged since, is done again.
    for spoil in ((folder / "model.json").unlink, lambda: weights.write_bytes(b"other weights")):
        spoil()
        assert evit("baseline", "import", theirs, folder).status == 0
        load_model(folder)
    (folder / "model.json").unlink()
    weights.write_bytes(b"other weights")
    refused(evit("baseline", "import", theirs, folder), "is another model's")
    assert weights.read_bytes() == b"other weights"
