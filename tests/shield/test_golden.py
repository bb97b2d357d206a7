"""Files of format 1, from synthetic vectors, which every later version must still open.

To stay small, the public key has no rotation keys, which three short vectors do not need.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from evit_jax.shield.enrolment import digest_of_ids, enroll, open_legend
from evit_jax.shield.keys import OwnerKeys, PolyProtect
from evit_jax.shield.matching import match
from evit_jax.shield.scores import reveal
from evit_jax.shield.vectors import as_vectors, load_projection, pack_block

GOLDEN = Path(__file__).parents[1] / "golden" / "shield"
VECTORS = as_vectors(np.sin(np.arange(36.0).reshape(3, 12) ** 2), ["a", "b", "ç"])


def test_keys_gallery_queries_and_scores(cosines, tmp_path):
    hashes = PolyProtect((2, -3, 5, 1, -4), (2, 1, 3, 5, 4), 4)(VECTORS.unit)
    expected = dict(zip(VECTORS.ids, cosines(hashes[1:2], hashes)[0], strict=True))
    match(GOLDEN / "gallery", GOLDEN / "queries", tmp_path / "scores", GOLDEN / "public")
    for scores in (GOLDEN / "scores", tmp_path / "scores"):
        (answer,) = reveal(scores, GOLDEN)
        assert answer.query == "q"
        assert dict(answer.matches) == pytest.approx(expected, abs=1e-5)


def test_the_gallery_can_be_added_to(tmp_path):
    gallery = shutil.copytree(GOLDEN / "gallery", tmp_path / "gallery")
    assert enroll(VECTORS, gallery, GOLDEN, prefix="again/").total == 6
    match(gallery, GOLDEN / "queries", tmp_path / "scores", GOLDEN / "public")
    assert dict(reveal(tmp_path / "scores", GOLDEN, 2)[0].matches) == {"b": 1, "again/b": 1}


def test_the_order_of_a_full_blocks_diagonals():
    vectors = np.arange(64 * 32.0).reshape(64, 32)
    for number, diagonal in enumerate(pack_block(vectors, 64)):
        giant, baby = 16 * (1 - number // 16), number % 16
        assert diagonal.tolist() == [vectors[(slot - giant) % 64, (slot + baby) % 32] for slot in range(64)]


def test_legend():
    legend = open_legend((GOLDEN / "legend").read_bytes(), OwnerKeys(GOLDEN), "g")
    assert legend.photos == ("siglip", "0" * 64, True, "/index", ["../vault"], {"ç": ["trip/1.jpg", "ab"]})
    assert legend.id_digest == digest_of_ids(["ç", "b", "a"])
    assert legend.projection.fingerprint == load_projection(GOLDEN / "projection.safetensors").fingerprint


def test_projection():
    projection = load_projection(GOLDEN / "projection.safetensors")
    assert projection.origin == {"model": "m"}
    np.testing.assert_allclose(projection.apply(as_vectors(np.eye(3)[:1])).unit, [[-(0.5**0.5), 0.5**0.5]])
