import random

import numpy as np
import pytest

from evit_jax.evaluation.files import read_embeddings
from evit_jax.shield.enrolment import enroll
from evit_jax.shield.keys import HashSettings, InverseRoot, OwnerKeys, PolyProtect, generate_keys
from evit_jax.shield.study.measures import hash_jacobian
from evit_jax.shield.vectors import as_vectors


def hash_by_loop(key, vectors):
    window, hashes = len(key.exponents), []
    for vector in np.asarray(vectors, float):
        values, row = list(vector / np.linalg.norm(vector)), []
        while True:
            row.append(
                sum(c * v**e for c, v, e in zip(key.coefficients, values, key.exponents, strict=False))
            )
            if len(values) <= window:
                break
            values = values[window - key.overlap :]
        hashes.append(row)
    return np.array(hashes)


@pytest.mark.parametrize(("overlap", "expected"), [(0, (1.08284, 0.12)), (2, (1.08284, 2.30032))])
def test_worked_example(overlap, expected):
    key = PolyProtect((2, -3, 5, 1, -4), (2, 1, 3, 5, 4), overlap)
    np.testing.assert_allclose(key(np.array([[0.5, -0.2, 0.1, 0.4, -0.3, 0.6, 0.2]]))[0], expected, atol=1e-9)


@pytest.mark.parametrize("dim", [1, 5, 6, 64])
@pytest.mark.parametrize("overlap", [0, 2, 4])
def test_hash_and_jacobian(dim, overlap, draw):
    key = HashSettings(overlap=overlap).draw(random.Random(dim))
    unit = as_vectors(draw(3, dim)).unit.astype(float)
    np.testing.assert_allclose(key(unit), hash_by_loop(key, unit), atol=1e-4)
    step = draw(3, dim, seed=1).astype(float) * 1e-7
    change = key(unit + step) - key(unit)
    np.testing.assert_allclose(hash_jacobian(key, unit) @ step.ravel(), change.ravel(), atol=1e-9)


def test_keys_have_distinct_non_zero_coefficients_and_every_exponent():
    source = random.Random(0)
    for _ in range(20):
        key = HashSettings(6, 3, 0).draw(source)
        assert sorted(key.coefficients) == [-3, -2, -1, 1, 2, 3]
        assert sorted(key.exponents) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("options", [("clear",), ("exact", "--overlap", 0), ("exact", "-m", 7, "-C", 9)])
def test_encrypted_search_equals_the_clear_hash(options, evit, save, draw, ask, cosines, as_matrix, tmp_path):
    keys, vectors = tmp_path / "keys", draw(300, 40)
    assert evit("shield", "keygen", keys, "--polyprotect", *options).status == 0
    for first in (0, 200):
        enroll(save("part", vectors[first : first + 200], first), tmp_path / "g", keys)
    hashes = hash_by_loop(OwnerKeys(keys).polyprotect, vectors)
    found = as_matrix(ask(tmp_path / "g", keys, vectors[:1]), range(300))
    np.testing.assert_allclose(found, cosines(hashes[:1], hashes), atol=1e-5)
    assert b"coefficients" not in (keys / "public").read_bytes()
    assert evit("shield", "hash", save("all", vectors), tmp_path / "hashed.npz", "--keys", keys).status == 0
    np.testing.assert_allclose(
        read_embeddings(tmp_path / "hashed.npz").embeddings, as_vectors(hashes).unit, atol=1e-5
    )


def test_the_papers_chain(save, draw, ask, cosines, as_matrix, refused, tmp_path):
    keys, vectors = tmp_path / "keys", draw(300, 64)
    key = PolyProtect((2, -30, 5, 1, -4), (2, 1, 3, 5, 4), 3)
    generate_keys(keys, "paper", key, save("sample", vectors))
    enroll(tmp_path / "sample.npz", tmp_path / "g", keys)
    hashes, root = hash_by_loop(key, vectors), OwnerKeys(keys).inverse_root
    found = as_matrix(ask(tmp_path / "g", keys, vectors[:1]), range(300))
    np.testing.assert_allclose(found, root.cosine(hashes[:1], hashes), atol=1e-4)
    assert 1e-4 < np.abs(found - cosines(hashes[:1], hashes)).max() <= root.worst_error + 1e-4
    outside = save("outside", np.eye(64)[:1])
    refused("outside the range", "query", outside, tmp_path / "out", "--keys", keys)


def test_the_polynomial_holds_only_in_its_range():
    inside, outside = np.linspace(10, 20, 50)[:, None], np.array([[30.0]])
    root = InverseRoot.fit(inside)
    assert len(root.coefficients) == 9
    assert np.abs(root.cosine(inside, inside) - 1).max() < root.worst_error < 0.15
    assert abs(root.cosine(outside, outside).item()) > 100
    assert root.covers(inside).all()
    assert not root.covers(outside).any()


def test_it_is_opt_in_and_its_settings_are_checked(keys, save, draw, refused, tmp_path):
    assert OwnerKeys(keys).polyprotect is None
    refused("no PolyProtect key", "hash", save("g", draw(2, 8)), tmp_path / "out.npz", "--keys", keys)
    for cause, options in {
        "add --polyprotect": ("--overlap", 2),
        "choose from 0 to 4": ("--polyprotect", "clear", "--overlap", 5),
        "choose from 3 to": ("--polyprotect", "clear", "-C", 2),
        "at most 7": ("--polyprotect", "exact", "-m", 8),
        "--fit EMBEDDINGS": ("--polyprotect", "paper"),
    }.items():
        refused(cause, "keygen", tmp_path / "k", *options)
    assert not (tmp_path / "k").exists()
