import io

import numpy as np
import pytest

from evit_jax.cipher.codec import encrypt_query
from evit_jax.jpeg.walker import read_features
from input_pipeline.records import Features


@pytest.fixture(scope="session")
def features_of():
    """The features of pictures, each encrypted under a key of its own."""

    def extract(pictures, scheme="shuffled"):
        found = []
        for picture in pictures:
            picture.save(buffer := io.BytesIO(), "BMP")
            found.append(read_features(encrypt_query(buffer.getvalue(), scheme)))
        return Features(*map(np.stack, zip(*found, strict=True)))

    return extract


@pytest.fixture(scope="session")
def features(features_of, make_photo):
    """Eight pictures of each of four kinds, in that order."""
    return features_of(make_photo(kind, seed) for kind in range(4) for seed in range(8))
