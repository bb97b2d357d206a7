"""ONNX Runtime must give what JAX gives, for every kind of model and for each primitive."""

import dataclasses
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

from evit_jax.evaluation import onnx_rules
from evit_jax.evaluation.onnx_rules import NotExportable
from evit_jax.models.model import Model
from evit_jax.models.saved import load_model, save_model
from input_pipeline.records import Tags

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "golden" / "evaluation" / "v1.onnx"


def run(content, **inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options).run(["embeddings"], inputs)[0]


@pytest.fixture(scope="module")
def small_folder(tmp_path_factory):
    """The packaged histogram's first two columns, from which the golden file was made."""
    model, folder = load_model("histogram"), tmp_path_factory.mktemp("small")
    fitted = model.variables["statistics"]["histogram"]
    variables = {"statistics": {"histogram": fitted | {"matrix": fitted["matrix"][:, :2]}}}
    save_model(Model(dataclasses.replace(model.config, width=2), variables, Tags("paper", 90)), folder)
    return folder


@pytest.mark.parametrize(
    ("name", "dim"),
    [
        ("default", 64),
        ("histogram", 128),
        ("vit", 8),
        ("resnet", 8),
        pytest.param("vote", None, marks=pytest.mark.thorough),
    ],
)
def test_every_kind_of_model_runs_at_any_batch_size(
    evit, tmp_path, monkeypatch, other_models, features, name, dim
):
    monkeypatch.chdir(tmp_path)
    if name in other_models:
        save_model(other_models[name], name)
    assert evit("export", "e.ONNX", "--model", name, *(["--dim", dim] if dim else [])).status == 0
    proto, model = onnx.load_from_string(content := Path("e.ONNX").read_bytes()), load_model(name)
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    lengths, huffman = features.lengths[:3], features.huffman[:3]
    wanted = jax.jit(model.embed, static_argnames="dim")(model.variables, lengths, huffman, dim=dim)
    assert np.abs(wanted[0] - wanted[1]).max() > 1e-3, "rows must be told apart"
    for size in (1, 3):
        found = run(content, lengths=lengths[:size], huffman=huffman[:size])
        np.testing.assert_allclose(found, wanted[:size], atol=1e-4)


@pytest.mark.thorough
def test_the_recipe_needs_neither_this_package_nor_jax(evit, tmp_path, model_folder, features, expected):
    assert evit("export", tmp_path / "encoder.onnx", "--model", model_folder).status == 0
    np.savez(tmp_path / "features.npz", lengths=features.lengths[:20], huffman=features.huffman[:20])
    page = (ROOT / "docs" / "embeddings.md").read_text("utf-8")
    recipe = re.search(r"^### ONNX$.*?^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]
    script = f"import sys; sys.modules.update(evit_jax=None, jax=None)\n{recipe}np.save('out', embeddings)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected[:20], atol=1e-4)


def test_an_export_keeps_the_golden_interface_and_replaces_an_earlier_one(
    evit, tmp_path, small_folder, features
):
    out, inputs = tmp_path / "e.onnx", {"lengths": features.lengths[:2], "huffman": features.huffman[:2]}
    assert evit("export", tmp_path / "e", "--model", small_folder).status == 0
    for earlier in (tmp_path / "e", GOLDEN):
        shutil.copy(earlier, out)
        assert evit("export", out, "--model", small_folder).status == 0
    now, then = onnx.load(out), onnx.load(GOLDEN)
    assert (now.graph.input, now.graph.output) == (then.graph.input, then.graph.output)
    assert (now.metadata_props, now.opset_import) == (then.metadata_props, then.opset_import)
    facts = {"version": 1, "model": load_model(small_folder).fingerprint, "scheme": "paper", "quality": 90}
    assert json.loads(now.metadata_props[0].value) == facts
    np.testing.assert_allclose(run(out.read_bytes(), **inputs), run(GOLDEN.read_bytes(), **inputs), atol=1e-5)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda patch: patch.setitem(sys.modules, "onnxruntime", None), "pip install 'evit-jax[onnx]'"),
        (lambda patch: patch.delitem(onnx_rules.RULES, "sqrt"), "uses JAX's sqrt"),
        (lambda patch: patch.setitem(onnx_rules.RULES, "sqrt", onnx_rules.RULES["exp"]), "are off by"),
        (lambda patch: patch.setitem(onnx_rules.RULES, "min", onnx_rules.RULES["exp"]), "cannot run"),
        (lambda patch: patch.setattr(onnx_rules, "MAX_WEIGHT_BYTES", 1000), "over the limit"),
    ],
)
def test_what_cannot_be_exported_gets_one_line(evit, tmp_path, monkeypatch, small_folder, spoil, words):
    shutil.copy(GOLDEN, out := tmp_path / "e.onnx")
    spoil(monkeypatch)
    result = evit("export", out, "--model", small_folder)
    assert (result.status, result.err.count("\n"), words in result.err) == (1, 1, True)
    assert out.read_bytes() == GOLDEN.read_bytes()


def test_another_model_is_not_replaced(evit, tmp_path, small_folder):
    theirs = onnx.load(GOLDEN)
    theirs.producer_name = "pytorch"
    onnx.save(theirs, out := tmp_path / "theirs.onnx")
    assert "is not an exported encoder" in evit("export", out, "--model", small_folder).err
    assert onnx.load(out) == theirs


def translated(function, x):
    shape = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *x.shape[1:]), x.dtype)
    return onnx_rules.to_onnx(jax.vmap(function), {"x": shape}).SerializeToString()


def convolve(x):
    layout, kernel = ("NHWC", "HWIO", "NHWC"), np.arange(12, dtype=np.float32).reshape(2, 3, 1, 2) / 9
    image = x.transpose(1, 2, 0)[None]
    return jax.lax.conv_general_dilated(image, kernel, (2, 1), ((1, 0), (2, 3)), None, (1, 2), layout, 2)


FLOATS = np.random.default_rng(0).normal(size=(3, 2, 4, 5)).astype(np.float32)
BYTES = np.random.default_rng(0).integers(0, 256, (3, 40), np.uint8)
# Each list holds what no encoder of ours shows.
PRIMITIVES = {
    "floats": (
        FLOATS,
        lambda x: [
            *(jax.nn.sigmoid(x), jax.lax.erf(-x), jnp.log(abs(x)), abs(x) ** 0.7, (x + 9) ** -2),
            *(
                jax.lax.integer_pow(x, 0),
                x.min(axis=1),
                jax.checkpoint(jnp.tanh)(x),
                (9 * x).astype(jnp.int8),
            ),
        ],
    ),
    "shapes": (
        FLOATS,
        lambda x: [
            *(x[:, 1:, ::2], x[:, np.array([[3, 0], [-1, 9]])], jnp.stack([x, -x], axis=2), convolve(x)),
            jax.lax.pad(x, 7.0, ((0, 0, 0), (-1, 2, 0), (1, 0, 0))),
            *(jax.lax.reshape(x, (40,), (2, 0, 1)), jax.lax.broadcasted_iota(jnp.int32, (2, 3, 4), 1)),
            *(jnp.einsum("abc,dbc->bda", x, x[:1]), jnp.einsum("abc,ca->b", x, FLOATS[0, :, 0].T)),
        ],
    ),
    "integers": (
        BYTES,
        lambda x: [
            *(
                x + 200,
                x - 200,
                x * x,
                x**3,
                ~x,
                x | 9,
                x ^ 9,
                x << (x & 15),
                x >> (x & 127),
                x.astype(jnp.int8),
            ),
            *(x.sum(dtype=jnp.uint8), jax.lax.div(x.astype(jnp.int32) - 99, 7)),
            ((x > 99) & (x <= 200) | (x == 3)) ^ ~(x >= 50) ^ (x != 7),
        ],
    ),
}


@pytest.mark.parametrize("name", PRIMITIVES)
def test_primitives_mean_what_they_do_in_jax(name):
    x, parts = PRIMITIVES[name]

    def function(x):
        return jnp.concatenate([part.astype(jnp.float32).ravel() for part in parts(x)])

    wanted = jax.jit(jax.vmap(function))(x)
    np.testing.assert_allclose(run(translated(function, x), x=x), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (jnp.sort, "JAX's sort"),
        (lambda x: x.astype(jnp.bfloat16), "bfloat16 values"),
        (lambda x: x[np.array([0, 1]), np.array([1, 2])], "gather"),
        (lambda x: jax.lax.pad(x[0, 0], 0.0, [(0, 0, 1)]), "padding between"),
        (lambda x: x.astype(jnp.int32) << 2, "signed"),
    ],
)
def test_what_has_no_translation_is_named(function, words):
    with pytest.raises(NotExportable, match=words):
        translated(function, FLOATS)


def test_stablehlo_replaces_only_an_encoder(evit, tmp_path, small_folder):
    theirs = bytes(jax.export.export(jax.jit(lambda x: x + 1))(1.0).serialize())
    for content in (theirs, b"notes"):
        (out := tmp_path / "e.stablehlo").write_bytes(content)
        assert "is not an exported encoder" in evit("export", out, "--model", small_folder).err
        assert out.read_bytes() == content
    out.unlink()
    assert [evit("export", out, "--model", small_folder).status for _ in range(2)] == [0, 0]
