import json

import numpy as np
import pytest
import safetensors.numpy

from evit_base.errors import EvitError
from evit_jax.evaluation.files import read_embeddings
from evit_jax.shield.study.measures import rank_1
from evit_jax.shield.transforms import (
    TEMPERATURE,
    fit_projection,
    identity_groups,
    matryoshka_loss,
    prefixes,
    read_annotations,
)
from evit_jax.shield.vectors import Projection, as_vectors, load_vectors
from input_pipeline.labels import Meanings


def test_the_loss_against_a_loop(draw, cosines):
    weights, centred, rows = draw(20, 12), draw(8, 20), np.array([0, 1, 0, 1, 2, 3, 4, 5])
    expected = 0
    for size in (8, 12):
        nearness = np.exp(cosines(centred @ weights[:, :size], centred @ weights[:, :size]) / TEMPERATURE)
        for i in range(8):
            others = [j for j in range(8) if rows[j] != rows[i]]
            mates = [j for j in others if j // 4 == i // 4]
            expected -= np.log(nearness[i, mates].sum() / nearness[i, others].sum()) / 8
    assert float(matryoshka_loss(weights, centred, rows)) == pytest.approx(expected, rel=1e-4)
    assert [prefixes(dim) for dim in (4, 8, 64)] == [[4], [8], [8, 16, 32, 64]]


def test_fit_then_apply_to_unseen_identities(evit, keys, save, people, cosines, refused, tmp_path):
    vectors, identities = people(160)
    known, unseen = save("known", vectors[:600]), save("unseen", vectors[600:], first=600)
    rows = [f"item{row},p{identities[row]}" for row in reversed(range(600))]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    fitting = ("compress", known, tmp_path / "small.npz", "--labels", tmp_path / "labels.csv", "--dim", 16)
    assert evit("shield", *fitting).status == 0
    projection = tmp_path / "small.projection.safetensors"
    for dim in (8, 16):
        assert (
            evit(
                "shield", "compress", unseen, tmp_path / "new.npz", "--projection", projection, "--dim", dim
            ).status
            == 0
        )
        ids, small, _ = read_embeddings(tmp_path / "new.npz")
        assert (ids[0], small.shape) == ("item600", (200, dim))
        np.testing.assert_allclose(np.linalg.norm(small, axis=1), 1, atol=1e-5)
        # Principal components would keep the loud noise.
        assert rank_1(cosines(small, small), identities[600:]) > 0.9
    assert rank_1(cosines(vectors[600:], vectors[600:]), identities[600:]) < 0.4

    refused("exists: apply it", *fitting)
    refused("at most 16", "compress", unseen, tmp_path / "x.npz", "--projection", projection, "--dim", 17)
    refused(
        "projection takes 32",
        "compress",
        tmp_path / "new.npz",
        tmp_path / "x.npz",
        "--projection",
        projection,
    )
    refused("also an input", "compress", unseen, unseen, "--projection", projection)
    refused("give --labels", "compress", unseen, tmp_path / "x.npz")
    Projection(np.zeros(32), np.eye(32)[:, :16], {}).save(other := tmp_path / "other")
    evit("shield", "compress", unseen, tmp_path / "new.npz", "--projection", other)
    evit("shield", "enroll", tmp_path / "small.npz", tmp_path / "g", "--keys", keys)
    refused("another projection", "enroll", tmp_path / "new.npz", tmp_path / "g", "--keys", keys)


def test_without_labels_words_still_find_their_photos(evit, keys, save, draw, cosines, refused, tmp_path):
    """As in SigLIP, photos and words each have a cone of their own, and share only faint directions."""
    axes = np.linalg.qr(draw(64, 64))[0]
    subjects = as_vectors(draw(200, 10)).unit @ axes[2:12]
    photos = (3 + 0.2 * draw(200, 1)) * axes[:1] + 2 * subjects + 0.01 * draw(200, 64)
    words = 4 * axes[1:2] + 0.4 * subjects[:20]
    assert evit("shield", "compress", save("p", photos), tmp_path / "s.npz", "--dim", 12).status == 0
    projection = tmp_path / "s.projection.safetensors"
    assert projection.stat().st_mode & 0o777 == 0o600
    evit("shield", "compress", save("w", words), tmp_path / "t.npz", "--projection", projection)
    small = cosines(*(read_embeddings(tmp_path / name).embeddings for name in ("t.npz", "s.npz")))
    assert np.mean(small.argmax(axis=1) == np.arange(20)) >= 0.9
    mean = as_vectors(photos).unit.mean(axis=0, keepdims=True)
    centred = cosines(as_vectors(words).unit - mean, as_vectors(photos).unit - mean)
    assert np.mean(centred.argmax(axis=1) == np.arange(20)) < 0.5
    refused("exists: apply it", "compress", tmp_path / "w.npz", tmp_path / "s.npz", "--dim", 12)

    evit("shield", "enroll", tmp_path / "p.npz", tmp_path / "g", "--keys", keys, "--dim", 12)
    found = evit("shield", "search", tmp_path / "g", tmp_path / "w.npz", "--keys", keys, "-k", 1, "--json")
    assert [hits[0]["id"] for hits in json.loads(found.out)] == [f"item{row}" for row in small.argmax(axis=1)]


def test_bad_projection_files(save, draw, refused, tmp_path):
    Projection(draw(8), draw(8, 4), {}).save(path := tmp_path / "p")
    data = path.read_bytes()
    newer = safetensors.numpy.save({}, {"evit_projection": json.dumps({"version": 2})})
    for cause, changed in [
        ("is cut", data[:-9]),
        ("is cut", data[:-1] + b"x"),
        ("is cut", b""),
        ("format 2", newer),
    ]:
        path.write_bytes(changed)
        refused(cause, "compress", save("g", draw(2, 8)), tmp_path / "out.npz", "--projection", path)


@pytest.mark.parametrize(
    ("ids", "text", "expected"),
    [
        (["a", "b", "c"], "identity,sex\nx,f\ny,m\nx,f\n", "xyx"),
        (["a", "b", "c"], "\ufeffID;Label\r\nc;z\r\na;x\r\nb;y\r\nd;w\r\n", "xyz"),
        (["a", "b", "c"], "file,label\nc,z\na,x\na,x\n", "xz"),
        (["a", "b", "c"], "filename,label\nc,z\na,x\nb,y\n", "xyz"),
        (["a", "b", "c"], "grade,shot,label\na,./c,z\nb,./a,x\na,./b,y\n", "xyz"),
        (None, "age,label\n2,x\n0,y\n1,z\n", "xyz"),
        (None, "id,label\n2,z\n0,x\n1,y\n", "xyz"),
        (None, "id,label\n1,x\n2,y\n3,z\n", "xyz"),
        (None, "file,label\nc.jpg,x\nb.jpg,y\na.jpg,z\n", "xyz"),
    ],
)
def test_labels_match_by_id_or_in_row_order(ids, text, expected, draw, tmp_path):
    (tmp_path / "l.csv").write_text(text)
    assert "".join(read_annotations(tmp_path / "l.csv", as_vectors(draw(3, 4), ids)).identities) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("identity\nx\ny\n", "has 2 rows and"),
        ("file,identity\n", "no rows"),
        ("person\nx\ny\nz\n", "--identity-column"),
        ("file,label\nd,x\ne,y\nf,z\n", "does not name the ids"),
        ("file,label\nitem0,x\nitem0,y\n", "two different rows"),
    ],
)
def test_labels_that_do_not_fit(text, cause, save, draw, tmp_path):
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(EvitError, match=cause):
        read_annotations(tmp_path / "l.csv", load_vectors(save("g", draw(3, 4))))


def test_row_order_is_no_fallback_for_a_column_of_other_names(draw, piped):
    vectors = as_vectors(draw(3, 4), ["a", "b", "c"])
    with pytest.raises(EvitError, match="image_path"):
        read_annotations(piped("image_path,label\nd,x\ne,y\nf,y\n"), vectors)
    identities = read_annotations(piped(f"camera_id,age,label\n1,7,{'x' * 5000}\n1,8,y\n2,9,y\n"), vectors)[0]
    assert (identities.tolist(), identities.nbytes < 1000) == (["x" * 5000, "y", "y"], True)


def test_identities_and_attributes_mean_what_labels_do(draw, tmp_path):
    (tmp_path / "l.csv").write_text("identity,smiling,sex\nBob,-1,f\nbob,1,NA\n-1,1,m\nNULL,-1,#N/A\n")
    vectors = as_vectors(draw(4, 4))
    with pytest.raises(EvitError, match="--lookalikes"):
        read_annotations(tmp_path / "l.csv", vectors)
    identities, others = read_annotations(tmp_path / "l.csv", vectors, meanings=Meanings(lookalikes="merge"))
    assert identities.tolist() == ["Bob", "Bob", "", ""]
    assert (others["smiling"].tolist(), others["sex"].tolist()) == (
        ["-1", "1", "1", "-1"],
        ["f", "", "m", ""],
    )


@pytest.mark.thorough
def test_the_recommended_setting_on_the_faces(shared_data, cosines):
    faces = load_vectors(shared_data("faces") / "embeddings.npy")
    identities = read_annotations(shared_data("faces") / "labels.csv", faces).identities
    groups = identity_groups(identities)
    small = fit_projection(faces, groups[::2], 64).apply(faces).unit
    rows = np.concatenate(groups[1::2])
    before, after = (rank_1(cosines(x[rows], x[rows]), identities[rows]) for x in (faces.unit, small))
    assert before - after <= 0.01
