import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from evit_jax.shield import files as gallery_module
from evit_jax.shield.enrolment import enroll, remove
from evit_jax.shield.keys import OwnerKeys

# Kills itself just before or after the first rename or deletion of a file whose name ends so.
KILLED = """
import os, signal, sys
from pathlib import Path
from evit_jax.cli.main import main
method, ending, when, *arguments = sys.argv[1:]
real = getattr(Path, method)
def act(*paths, **options):
    if when == "after" or not paths[-1].name.endswith(ending):
        real(*paths, **options)
    if paths[-1].name.endswith(ending):
        os.kill(os.getpid(), signal.SIGKILL)
setattr(Path, method, act)
main(arguments)
"""


def blocks(gallery):
    return {path.name for path in gallery.glob("*.block")}


def test_adding_fills_the_last_block_and_keeps_full_ones(keys, save, draw, ask, cosines, as_matrix, tmp_path):
    vectors, gallery, seen = draw(8300, 4), tmp_path / "g", []
    for start, stop in [(0, 1), (1, 30), (30, 4100), (4100, 4101), (4101, 8300)]:
        assert enroll(save("part", vectors[start:stop], start), gallery, keys) == (stop - start, 0, 0, stop)
        seen.append(blocks(gallery))
    assert [len(names) for names in seen] == [1, 1, 2, 2, 3]
    assert len(seen[2] & seen[4]) == 1
    found = as_matrix(ask(gallery, keys, vectors[:2]), range(8300))
    np.testing.assert_allclose(found, cosines(vectors[:2], vectors), atol=2e-6)


def test_enrolling_again_changes_nothing(keys, save, draw, tmp_path):
    embeddings = save("g", draw(10, 8))
    enroll(embeddings, tmp_path / "g", keys)
    before = blocks(tmp_path / "g")
    assert enroll(embeddings, tmp_path / "g", keys) == (0, 0, 10, 10)
    assert blocks(tmp_path / "g") == before


def test_a_changed_vector_needs_a_decision(evit, keys, save, draw, ask, refused, tmp_path):
    old, new = draw(3, 8), draw(1, 8)
    enroll(save("old", old), tmp_path / "g", keys)
    step = ("enroll", save("new", new, first=1), tmp_path / "g", "--keys", keys)
    refused("another vector for id 'item1'", *step)
    assert evit("shield", *step, "--replace").status == evit("shield", *step, "--prefix", "b/").status == 0
    (answer,) = ask(tmp_path / "g", keys, new)
    assert (len(answer), answer["item1"], answer["b/item1"]) == (4, 1, 1)


def test_removal(evit, keys, save, draw, ask, cosines, as_matrix, refused, tmp_path):
    vectors, gallery = draw(8200, 4), tmp_path / "g"
    enroll(save("g", vectors), gallery, keys)
    refused("has no id 'nobody'", "remove", gallery, "item1", "nobody", "--keys", keys)
    assert evit("shield", "remove", gallery, "item1", "item5000", "--keys", keys).status == 0
    kept = np.delete(np.arange(8200), [1, 5000])
    found = as_matrix(ask(gallery, keys, vectors[:1]), kept)
    np.testing.assert_allclose(found, cosines(vectors[:1], vectors[kept]), atol=2e-6)
    assert remove(gallery, [f"item{row}" for row in kept], keys) == 0
    assert not blocks(gallery)
    refused("is empty", "match", gallery, tmp_path / "queries", tmp_path / "out", "--public", keys / "public")


@pytest.mark.parametrize(
    ("moment", "items"),
    [
        (("replace", ".block", "before"), 10),
        (("replace", "manifest", "before"), 10),
        (("replace", "manifest", "after"), 4200),
    ],
)
def test_a_kill_loses_nothing(moment, items, keys, save, draw, ask, cosines, as_matrix, tmp_path):
    vectors, gallery = draw(4200, 4), tmp_path / "g"
    enroll(save("first", vectors[:10]), gallery, keys)
    more = save("more", vectors[10:], first=10)
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, *moment, "shield", "enroll", more, gallery, "--keys", keys]
    )
    assert killed.returncode == -signal.SIGKILL
    found = as_matrix(ask(gallery, keys, vectors[:1]), range(items))
    np.testing.assert_allclose(found, cosines(vectors[:1], vectors[:items]), atol=2e-6)
    assert enroll(more, gallery, keys).total == 4200
    assert len(set(os.listdir(gallery)) - {".lock", "manifest"}) == 2


def test_enrolments_at_once_all_count(keys, save, draw, ask, tmp_path):
    parts = [save(f"part{first}", draw(5, 8, seed=first), first) for first in range(0, 20, 5)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda part: enroll(part, tmp_path / "g", keys), parts))
    assert len(ask(tmp_path / "g", keys, draw(1, 8))[0]) == 20


def test_a_reader_survives_an_enrolment_under_it(keys, save, draw, monkeypatch, tmp_path):
    gallery, read_manifest = tmp_path / "g", gallery_module.read_manifest
    enroll(save("first", draw(5, 8)), gallery, keys)

    def read_then_enroll(*arguments):
        manifest = read_manifest(*arguments)
        monkeypatch.undo()
        enroll(save("more", draw(2, 8), first=5), gallery, keys)
        return manifest

    monkeypatch.setattr(gallery_module, "read_manifest", read_then_enroll)
    with gallery_module.open_gallery(gallery, OwnerKeys(keys).fingerprint, "key") as opened:
        assert opened.manifest.items == 7
