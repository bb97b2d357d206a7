"""Under `--keep-names`, no backup is refused over a name."""

from evit_jax.cipher.keys import OwnerKey, save_key
from evit_jax.cipher.stored import opaque_id
from evit_jax.jpeg.folder import check_id, cipher_ids

FLAGS = "--keep-names", "--all-files", "--scheme", "sealed"
UNFIT = ["Icon\r", "x\\..\\y.jpg", "._a.jpg", "a/._b", "a/._b.jpg", ".evit-x/a.jpg", "evit-views/0/a.jpg"]
UNFIT += ["labels.csv/a.jpg", "n" * 255, "\udce9.jpg", "/".join(["d" * 200] * 16)]


def test_a_name_that_cannot_be_an_id(run, evit, key, folder_of, tmp_path, contents):
    files = {name: b"%d" % number for number, name in enumerate(["a.jpg", *UNFIT])}
    photos, cipher, new = folder_of(files), tmp_path / "cipher", tmp_path / "new"
    first, second = (run("encrypt", photos, cipher, *FLAGS) for _ in range(2))
    assert (first.status, f"an opaque id for {len(UNFIT)} files" in first.err) == (0, True)
    assert (f"{len(files)} already done" in second.err, "opaque" in second.err) == (True, False)
    assert {*map(check_id, cipher_ids(cipher))} == {"a.jpg", *(opaque_id(key, name) for name in UNFIT)}
    assert run("verify", cipher, "--source", photos, "--all-files").status == 0
    assert all(image_id in run("list", cipher).out for image_id in cipher_ids(cipher))

    save_key(OwnerKey.generate(), new_key := tmp_path / "new.key")
    assert run("rekey", cipher, new, "--new-key", new_key).status == 0
    (photos / "Icon\r").unlink()
    pruned = evit("encrypt", photos, new, *FLAGS, "--prune", "--yes", "--key", new_key)
    assert f"{len(UNFIT)} already done, 1 moved to the trash" in pruned.err
    assert evit("decrypt", new, tmp_path / "back", "--key", new_key).status == 0
    assert contents(tmp_path / "back") == contents(photos)


def test_a_file_that_is_stored_under_an_unfit_id_is_done(run, key, folder_of, tmp_path):
    photos, cipher = folder_of({name: b"x" for name in ("a.jpg", "b\r.jpg")}), tmp_path / "cipher"
    run("encrypt", photos, cipher, *FLAGS)
    (cipher / opaque_id(key, "b\r.jpg")).rename(cipher / "b\r.jpg")
    assert "2 already done" in run("encrypt", photos, cipher, *FLAGS, "--prune", "--yes").err
    assert cipher_ids(cipher) == ["a.jpg", "b\r.jpg"]
    assert run("verify", cipher, "--source", photos).status == 0
