"""A pretrained model from a folder: its batches, devices, framing, words and refusals."""

import hashlib
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import Mesh
from PIL import Image

from evit_base.errors import EvitError
from evit_jax.models import compilation
from evit_jax.models.pretrained import is_pretrained, load_pretrained, towers
from evit_jax.models.pretrained.published import Framing, Weights, describe
from evit_jax.models.saved import PACKAGED, load_model

PIXELS = np.random.default_rng(0).integers(0, 256, (11, 32, 32, 3), np.uint8)
BICUBIC = Image.Resampling.BICUBIC


@pytest.fixture
def copy(tiny_siglip, tmp_path):
    return shutil.copytree(tiny_siglip, tmp_path / "copy")


def test_a_vector_does_not_depend_on_its_batch_and_all_devices_share_the_work(tiny_siglip, monkeypatch):
    model, shares, run = load_pretrained(tiny_siglip), set(), towers.run

    def watched(*arguments):
        result = run(*arguments)
        shares.add(tuple(len(shard.data) for shard in result.addressable_shards))
        return result

    monkeypatch.setattr(towers, "run", watched)
    with ThreadPoolExecutor(4) as pool:
        alone = np.concatenate(list(pool.map(model.embed_pixels, PIXELS[:, None])))
    np.testing.assert_allclose(model.embed_pixels(PIXELS), alone, atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(alone, axis=1), 1, atol=1e-6)
    assert (alone @ alone.T - np.eye(len(alone))).max() < 0.99
    assert shares == {(1,), (2, 2, 2, 2), (1, 1, 1, 1)}
    assert model.embed_pixels(PIXELS[:0]).shape == model.embed_words([]).shape == (0, model.dim)
    with pytest.raises(EvitError, match="stack what prepare gives"):
        model.embed_pixels(PIXELS / 255)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_multiply_in_full_precision(tiny_siglip, platform):
    x, mesh = PIXELS[:4], Mesh(np.array(jax.devices()), ("rows",))
    for module, params in towers.siglip_image_tower(describe(tiny_siglip), Weights(tiny_siglip)):
        traced = towers.jitted(module, mesh).trace(params, x)
        text, x = traced.lower(lowering_platforms=(platform,)).as_text(), np.zeros(traced.out_info.shape, "f")
        assert text.count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]") > 0


def test_half_precision_is_near_but_not_equal(tiny_siglip, copy):
    arrays = safetensors.numpy.load_file(tiny_siglip / "model.safetensors")
    halved = {name: array.astype(jnp.bfloat16) for name, array in arrays.items()}
    safetensors.numpy.save_file(halved, copy / "model.safetensors")
    exact = load_pretrained(tiny_siglip).embed_pixels(PIXELS[:1])
    for model in load_pretrained(tiny_siglip, dtype="bfloat16"), load_pretrained(copy):
        assert 1e-4 < np.linalg.norm(model.embed_pixels(PIXELS[:1]) - exact) < 0.05


@pytest.mark.parametrize("size", [(2001, 100), (30, 1999)])
def test_a_long_picture_is_cropped_as_if_it_were_resized_whole(make_photo, size):
    picture = make_photo(size=size)
    whole = np.asarray(picture.resize([36 * side // min(size) for side in size], BICUBIC), int)
    top, left = ((side - 32) // 2 for side in whole.shape[:2])
    assert np.abs(Framing(32, 36, BICUBIC)(picture) - whole[top : top + 32, left : left + 32]).max() <= 1


@pytest.mark.skipif(sys.platform != "linux", reason="it reads its memory from /proc")
def test_a_sliver_takes_little_memory():
    script = """
from PIL import Image
from evit_jax.models.pretrained.published import Framing
for size in (1, 4_000_000), (4_000_000, 1), (1, 1):
    for shortest in None, 256:
        assert (Framing(224, shortest, Image.Resampling.BICUBIC)(Image.new("L", size, 9)) == 9).all()
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 250_000


def test_words_are_cut_with_a_warning_and_must_not_be_empty(tiny_siglip, tiny_dinov2, caplog):
    model = load_pretrained(tiny_siglip)
    plain, loud, other = model.embed_words(["a dog", " A\nDOG!\udcff", "a cat"])
    assert np.abs(plain - loud).max() < 1e-6 < 1e-3 < np.abs(plain - other).max()
    assert not caplog.text
    long, longer = model.embed_words(["a dog " * 40 + "snow", "a dog " * 10**6])
    np.testing.assert_allclose(long, longer, atol=1e-6)
    assert caplog.text.count("the model reads 64 tokens, so the text is cut") == 2
    model.embed_words(["雪"])
    assert "does not know some of these characters" in caplog.text
    for empty in "", " ?! ":
        with pytest.raises(EvitError, match="has no words"):
            model.embed_words(["a dog", empty])
    with pytest.raises(EvitError, match="put the one in a list"):
        model.embed_words("a dog")
    with pytest.raises(EvitError, match="reads no words"):
        load_pretrained(tiny_dinov2).embed_words(["a dog"])


def test_the_revision_follows_the_files_and_not_the_folder(tiny_siglip, copy):
    lines = "".join(
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in sorted(copy.iterdir())
    )
    model = load_pretrained(copy)
    assert (model.name, model.dim, model.reads_words) == (str(copy), 32, True)
    assert (
        model.revision == hashlib.sha256(lines.encode()).hexdigest() == load_pretrained(tiny_siglip).revision
    )


def _vision(**changes):
    def change(content):
        config = json.loads(content)
        return json.dumps(config | {"vision_config": config["vision_config"] | changes}).encode()

    return change


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", None, "holds no pretrained model"),
        ("config.json", lambda old: old[:-9], "damaged"),
        ("config.json", lambda old: b"[]", "damaged"),
        ("config.json", lambda old: b'{"model_type": "bert"}', "of type 'bert': give a SigLIP or a DINOv2"),
        ("config.json", _vision(num_attention_heads=0), "num_attention_heads is 0"),
        ("config.json", _vision(hidden_act="relu"), "the activation 'relu', which evit cannot run"),
        ("config.json", _vision(intermediate_size=8), "disagree about"),
        ("config.json", _vision(num_hidden_layers=10**9), "disagree about vision_model.encoder.layers.2"),
        ("preprocessor_config.json", lambda old: old.replace(b"32", b"64"), "do not fit its patches"),
        ("model.safetensors", None, "lacks model.safetensors"),
        ("model.safetensors", lambda old: old[:-9], "cut short"),
        ("model.safetensors", lambda old: b"", "cut short"),
        ("model.safetensors", lambda old: old[:-999] + b"\xff" * 999, "not finite"),
        ("spiece.model", lambda old: b"nonsense", "spiece.model is no tokenizer"),
        ("spiece.model", lambda old: b"", "spiece.model is no"),
    ],
)
def test_a_wrong_or_damaged_folder_gets_one_line(copy, name, change, message):
    if change:
        (copy / name).write_bytes(change((copy / name).read_bytes()))
    else:
        (copy / name).unlink()

    def use():
        model = load_pretrained(copy)
        model.embed_pixels(PIXELS[:1])
        model.embed_words(["a dog"])

    with pytest.raises(EvitError, match=message) as caught:
        use()
    assert str(copy) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_keyless_commands_say_why_not_but_a_saved_model_may_have_any_name(copy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for model in "siglip", "dinov2", copy:
        assert is_pretrained(model)
        with pytest.raises(EvitError, match=r"reads plain photos and not cipher files.*--key KEY"):
            load_model(model)
    shutil.copytree(PACKAGED / "histogram", "siglip")
    shutil.copy(copy / "config.json", "siglip")
    assert not any(map(is_pretrained, ["siglip", None, "histogram", "gs://bucket/run", "a" * 999]))
    assert load_model("siglip").fingerprint == load_model("histogram").fingerprint
    copy.rename("dinov2")
    assert (
        load_pretrained("./dinov2").name == load_pretrained(Path("dinov2")).name == str(tmp_path / "dinov2")
    )


def test_opening_a_folder_loads_neither_jax_nor_the_hubs_client(tiny_siglip):
    script = (
        "import sys; from evit_jax.models.pretrained import load_pretrained; load_pretrained(sys.argv[1]);"
        "assert not {'jax', 'huggingface_hub', 'sentencepiece'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tiny_siglip], check=True)


def test_a_text_reads_no_weights_into_memory_of_its_own(tiny_siglip):
    model, weights = describe(tiny_siglip), Weights(tiny_siglip)
    stages = towers.siglip_text_tower(model.text, 32, weights)
    assert not any(array.flags.writeable for array in jax.tree.leaves([stage.params for stage in stages]))


def test_programs_are_kept_for_the_next_process_and_jaxs_settings_are_put_back(
    tiny_dinov2, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(towers, "_programs", {})
    shared = {"jax_compilation_cache_dir": jax.config.values["jax_compilation_cache_dir"]}
    compilation._configure({"jax_compilation_cache_dir": None})
    try:
        load_pretrained(tiny_dinov2).embed_pixels(PIXELS[:1])
        assert jax.config.values["jax_compilation_cache_dir"] is None
    finally:
        compilation._configure(shared)
    assert len(list(tmp_path.glob("evit-jax/compiled/jit_stage*-cache"))) == 4
