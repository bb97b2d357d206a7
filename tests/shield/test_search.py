import json
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest

from evit_jax.evaluation.files import write_embeddings
from evit_jax.shield.files import BlockLayout
from evit_jax.shield.vectors import pack_block, unpack_block


@pytest.mark.parametrize(
    ("items", "dim"), [(1, 64), (3, 1), (65, 64), (700, 100), (4097, 8), (8192, 3), (40, 1024), (2, 4096)]
)
def test_scores_are_the_plain_cosines(items, dim, evit, keys, save, draw, ask, cosines, as_matrix, tmp_path):
    gallery, queries = draw(items, dim) * 7, draw(2, dim, seed=1)
    # All of a vector's weight in one slot meets the most of a rotation's noise.
    gallery[0] = queries[0] = np.eye(dim)[0]
    assert evit("shield", "enroll", save("g", gallery), tmp_path / "g", "--keys", keys).status == 0
    answers = ask(tmp_path / "g", keys, queries)
    np.testing.assert_allclose(as_matrix(answers, range(items)), cosines(queries, gallery), atol=2e-6)
    assert all(list(answer.values()) == sorted(answer.values(), reverse=True) for answer in answers)


def test_many_queries_keep_their_order_and_k(evit, keys, save, draw, ask, cosines, tmp_path):
    gallery, queries = draw(4200, 4), draw(35, 4)
    evit("shield", "enroll", save("g", gallery), tmp_path / "g", "--keys", keys)
    answers = ask(tmp_path / "g", keys, queries, k=3)
    best = -np.sort(-cosines(queries, gallery))[:, :3]
    np.testing.assert_allclose([list(answer.values()) for answer in answers], best, atol=2e-6)


def test_sizes_and_that_the_host_sees_no_id(evit, keys, save, draw, ask, tmp_path):
    evit("shield", "enroll", save("g", draw(10_000, 64)), tmp_path / "g", "--keys", keys)
    ask(tmp_path / "g", keys, draw(1, 64), k=1)
    files = list((tmp_path / "g").iterdir())
    assert sum(path.stat().st_size for path in files) <= 2500 * 10_000
    assert (tmp_path / "queries").stat().st_size <= 128_000
    for path in (*files, tmp_path / "queries", tmp_path / "scores"):
        assert b"item0" not in path.read_bytes()


def test_the_host_loads_no_code_for_secrets(evit, keys, save, draw, tmp_path):
    embeddings = save("g", draw(5, 8))
    evit("shield", "enroll", embeddings, tmp_path / "g", "--keys", keys)
    evit("shield", "query", embeddings, tmp_path / "q", "--keys", keys)
    shutil.copy(keys / "public", tmp_path)
    code = (
        "import sys; from evit_jax.cli.main import main\n"
        "assert main('shield match g q s --public public'.split()) == 0\n"
        "assert not {'evit_jax.shield.keys', 'cryptography', 'numpy', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    lines = evit("shield", "reveal", tmp_path / "s", "--keys", keys, "-k", 1).out.splitlines()
    assert lines == [f"item{row}\t1.000000\titem{row}" for row in range(5)]


@pytest.mark.parametrize("suffix", ["npz", "parquet", "npy"])
def test_every_embeddings_format_and_odd_ids(suffix, evit, keys, draw, ask, tmp_path):
    ids, gallery = ["café/写真.jpg", '"=1+1"', "bell\x07"], draw(3, 8)
    write_embeddings(tmp_path / f"g.{suffix}", ids, gallery)
    evit("shield", "enroll", tmp_path / f"g.{suffix}", tmp_path / "g", "--keys", keys)
    assert [next(iter(answer)) for answer in ask(tmp_path / "g", keys, gallery)] == ids
    assert "\x07" not in evit("shield", "reveal", tmp_path / "scores", "--keys", keys).out


def test_a_bare_array_is_numbered_and_may_be_huge_or_tiny(evit, keys, draw, ask, tmp_path):
    gallery = draw(3, 8)
    np.save(tmp_path / "g.npy", gallery * np.array([[1e30], [1e-30], [1]], np.float32))
    evit("shield", "enroll", tmp_path / "g.npy", tmp_path / "g", "--keys", keys)
    assert ask(tmp_path / "g", keys, gallery, k=1) == [{"0": 1.0}, {"1": 1.0}, {"2": 1.0}]


@pytest.mark.parametrize("items", [1, 5, 17, 64])
def test_unpacking_undoes_packing(items, draw):
    vectors = draw(items, 50)
    unpacked = unpack_block(pack_block(vectors, 64), BlockLayout(64, 50, items))
    np.testing.assert_array_equal(unpacked, vectors)


def test_keygen_guards_the_secret(evit, refused, tmp_path):
    assert evit("shield", "keygen", tmp_path / "k").status == 0
    secret = tmp_path / "k" / "secret"
    before = secret.read_bytes()
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    refused("never overwritten", "keygen", tmp_path / "k")
    assert secret.read_bytes() == before
    assert sorted(path.name for path in (tmp_path / "k").iterdir()) == ["public", "secret"]


def test_json_has_only_id_and_score(evit, keys, save, draw, ask, tmp_path):
    evit("shield", "enroll", save("g", draw(20, 8)), tmp_path / "g", "--keys", keys)
    ask(tmp_path / "g", keys, draw(2, 8))
    answers = json.loads(evit("shield", "reveal", tmp_path / "scores", "--keys", keys, "--json").out)
    assert [[set(match) for match in matches] for matches in answers] == [[{"id", "score"}] * 10] * 2
