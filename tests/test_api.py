"""The package as a newcomer meets it: its API, its help, its wheel."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import evit_jax
from evit_base.errors import printable_name
from evit_base.workers import read_ahead
from evit_jax.cipher.batch import Options
from evit_jax.evaluation.files import read_embeddings

ROOT = Path(__file__).parents[1]
MAIN_JOB = """
import sys
from pathlib import Path

import evit_jax as evit
assert not {"jax", "numpy"} & set(sys.modules)
import evit_base, input_pipeline
assert all(Path(each.__file__).is_relative_to(Path.cwd()) for each in (evit, evit_base, input_pipeline))

key = evit.generate_key("key")
from evit_jax.cipher.batch import Options
assert evit.encrypt_tree(sys.argv[1], "cipher", key, Options("shuffled"), labels="folders").ok
evit.extract("cipher", "features.npz")
evit.train(evit.read_config("histogram", ["model.width=8"]), "features.npz", "run")
assert evit.embed("features.npz", "vectors.npz", "run").embedded == 24
assert evit.evaluate("vectors.npz", "cipher/labels.csv", trained_on=True)["map_at_100"] > 0.5
assert evit.decrypt_tree("cipher", "restored", key).ok

from evit_jax.cli.main import main
assert main(["index", "cipher", "index"]) == 0
assert main(["search", "index", "restored/kind2/photo3.jpg", "--key", "key", "-k", "1"]) == 0
assert main(["launch", "k8s", "vit-arcface-gpu", "--data", "d", "--workdir", "w", "--dry-run"]) == 0
"""


@pytest.mark.thorough
def test_the_wheel_runs_the_main_job(photo_folder, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 10 << 20
    subprocess.run([sys.executable, "-m", "zipfile", "-e", wheel, tmp_path], check=True)
    found = subprocess.check_output([sys.executable, "-c", MAIN_JOB, photo_folder], cwd=tmp_path, text=True)
    assert "kind2/photo3.jpg" in found


def test_every_name_of_the_api_is_there_and_one_error_catches_all(tmp_path):
    assert all(callable(getattr(evit_jax, name)) for name in evit_jax.__all__)
    with pytest.raises(evit_jax.EvitError, match="make features with evit extract"):
        evit_jax.train("histogram", tmp_path / "absent.npz", tmp_path)


def test_the_help_lists_every_command_once_and_there_is_a_version(evit):
    listed = re.findall(r"^  ([a-z]+) ", evit("--help").out, re.MULTILINE)
    offered = re.findall(r"\w+", evit("absent").err.partition("choose from")[2].partition(")")[0])
    defined = re.findall(r"def evit_([a-z]+)\(", "".join(map(Path.read_text, ROOT.glob("evit_jax/cli/*.py"))))
    assert "train" in listed
    assert sorted(listed) == sorted(offered) == sorted(defined)
    assert evit("--version").out == f"evit {evit_jax.__version__}\n"


def test_a_model_embeds_pictures_as_embed_does_their_cipher_files(photo_folder, tmp_path):
    path, model = photo_folder / "kind1" / "photo0.jpg", evit_jax.load_model()
    evit_jax.encrypt_tree(
        path, tmp_path / "cipher", evit_jax.generate_key(tmp_path / "key"), Options("shuffled")
    )
    evit_jax.embed(tmp_path / "cipher", tmp_path / "e.npz", model)
    (expected,), pixels = read_embeddings(tmp_path / "e.npz").embeddings, np.asarray(Image.open(path))
    np.testing.assert_allclose(model.embed_images(Image.open(path)), expected, atol=1e-4)
    for several in ([pixels, path], (path.read_bytes(), pixels), np.stack([pixels] * 2)):
        np.testing.assert_allclose(model.embed_images(several), [expected] * 2, atol=1e-4)
    assert model.embed_images(pixels[..., 0]).shape == expected.shape
    assert model.embed_images([], dim=64).shape == (0, 64)
    for bad in (pixels / 255, pixels.transpose(2, 0, 1), pixels[:0], None):
        with pytest.raises(evit_jax.EvitError, match="is no picture"):
            model.embed_images(bad)


def test_the_reference_is_up_to_date_and_has_every_top_level_name():
    folder = ROOT / "docs" / "reference"
    pages = runpy.run_path(str(folder / "generate.py"))["pages"]()
    assert {page.name: page.read_text("utf-8") for page in folder.glob("*.md")} == pages, "run make docs"
    assert set(re.findall(r"from evit_jax import (\w+)", pages["api.md"])) == set(evit_jax.__all__)


def test_reading_ahead_keeps_the_order_and_a_bounded_lead():
    items = iter(range(100))
    squares = read_ahead(lambda number: number**2, items, 3)
    assert [next(squares), next(squares)] == [0, 1]
    assert next(items) == 5


def test_only_text_that_could_mislead_is_spelled_out():
    assert printable_name("café\u00a0👩\u200d🔬.jpg") == "café\u00a0👩\u200d🔬.jpg"
    for unsafe in ("a\nb", "\x1b[2J", "\u202egpj.exe", "\udcff"):
        assert printable_name(unsafe) == ascii(unsafe)


def test_a_shortened_flag_is_refused_by_name(evit):
    done = evit("embed", "features.npz", "vectors.npz", "--batch", "2")
    assert (done.status, "--batch" in done.err, done.err.count("\n")) == (2, True, 1)
