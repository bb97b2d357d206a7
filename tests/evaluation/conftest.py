"""Small features and an untrained model, made without the cipher."""

from pathlib import Path

import jax
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from evit_jax.cli.main import main
from evit_jax.jpeg.folder import view_id
from evit_jax.models.compact import CompactConfig
from evit_jax.models.model import Model
from evit_jax.models.resnet import ResNetConfig
from evit_jax.models.saved import load_model, save_model
from evit_jax.models.vit_recipe import ViTConfig
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Catalogue, Features, Tags
from input_pipeline.store import write_npz

TAGS = Tags("shuffled", 100)


@pytest.fixture(scope="module", autouse=True)
def _one_blas_thread():
    """On products this small, more threads only spin."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def features():
    """130 images, all different."""
    generator = np.random.default_rng(0)
    rates = generator.uniform(0.05, 0.6, (130, 1, LENGTHS))
    lengths = generator.binomial(9, rates, (130, BLOCKS, LENGTHS)).astype(np.uint8)
    return Features(lengths, generator.integers(0, 200, (130, HUFFMAN), np.int32))


def random_model(config, tags):
    """Drawn by NumPy, which spares compiling the initialisers."""
    example = np.zeros((1, BLOCKS, LENGTHS), np.uint8), np.zeros((1, HUFFMAN), np.int32)
    shapes = jax.eval_shape(config.build().init, jax.random.key(0), *example)
    generator = np.random.default_rng(0)
    return Model(
        config, jax.tree.map(lambda x: generator.normal(0, 0.3, x.shape).astype(x.dtype), shapes), tags
    )


@pytest.fixture(scope="session")
def model():
    return random_model(
        CompactConfig(width=32, depth=1, mlp=32, summary=8, block_width=8, matryoshka=(8,)), TAGS
    )


@pytest.fixture(scope="session")
def paper_model():
    return random_model(ViTConfig(width=8, depth=2, heads=1, mlp=8), Tags("paper", 75))


@pytest.fixture(scope="session")
def other_models(paper_model):
    resnet = random_model(ResNetConfig(width=8, stages=(1,), channels=4), Tags("paper", 75))
    vote = load_model(Path(__file__).parents[1] / "golden" / "models" / "compact-1-vote")
    return {"vit": paper_model, "resnet": resnet, "vote": vote}


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("model")
    save_model(model, folder)
    return folder


@pytest.fixture(scope="session")
def expected(model, features):
    """The embeddings of `features`, from one call of the model."""
    embeddings = np.asarray(jax.jit(model.embed)(model.variables, *features))
    assert np.abs(np.diff(embeddings, axis=0)).max(axis=1).min() > 1e-3, "rows must be told apart"
    return embeddings


@pytest.fixture(scope="session")
def feature_file(tmp_path_factory, features):
    """Rows `0.jpg` to `119.jpg` are photos, and the last ten are views of the first."""
    path = tmp_path_factory.mktemp("features") / "features.npz"
    ids = [f"{row}.jpg" for row in range(120)] + [view_id("0.jpg", view) for view in range(10)]
    photos = np.array([*range(120), *[0] * 10])
    write_npz(path, Catalogue(np.array(ids), None, None, photos), features, TAGS)
    return path


@pytest.fixture(scope="session")
def cipher_folder(tmp_path_factory, photo_folder):
    """The 24 photos of `photo_folder` under their own names, with a view of each."""
    root = tmp_path_factory.mktemp("owner")
    assert main(["keygen", str(root / "key")]) == 0
    options = ["--key", str(root / "key"), "--keep-names", "--views", "1"]
    assert main(["encrypt", str(photo_folder), str(root / "cipher"), *options]) == 0
    return root / "cipher"
