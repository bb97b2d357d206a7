"""One archive from its first photo to its return on a new machine, by commands alone."""

import json
import shutil

import pytest

from evit_jax.cipher.keys import load_key
from evit_jax.search.server import create_app


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


@pytest.mark.parametrize("way", ["keyless", "kept names", "sealed"])
def test_nothing_is_lost(evit, index, host, make_photo, new_machine, tiny_siglip, tmp_path, monkeypatch, way):
    def run(*arguments):
        outcome = evit(*arguments)
        assert outcome.status == 0, outcome.err
        return outcome

    def back_up(cipher, key, *flags):
        run("encrypt", photos, cipher, "--key", key, "--all-files", "--prune", "--yes", *scheme, *flags)
        run("verify", cipher, "--key", key, "--source", photos, "--all-files")
        if is_sealed:
            run("index", cipher, f"{cipher}.index", "--key", key, "--model", tiny_siglip)
        return run("push", cipher, url, "--delete", "--yes", *with_index(cipher))

    def with_index(cipher):
        return ("--index", f"{cipher}.index") if is_sealed else ()

    scheme = (
        "--scheme",
        "sealed" if way == "sealed" else "shuffled",
        *["--keep-names"] * (way == "kept names"),
    )
    url, laptop, is_sealed = host(create_app(index)), tmp_path / "laptop", way == "sealed"
    (photos := laptop / "Pictures").joinpath("trip").mkdir(parents=True)
    monkeypatch.chdir(laptop)
    run("keygen", "old.key")

    # Add, with a sidecar and a picture that nothing decodes.
    for kind, name in enumerate(("kept.jpg", "edited.png", "moved.jpg", "trip/deleted.jpg")):
        make_photo(kind).save(photos / name)
    (photos / "kept.xmp").write_text("<rating>5</rating>")
    (photos / "broken.jpg").write_bytes(b"\xff\xd8\xff" + bytes(500))
    assert back_up("vault", "old.key").err.startswith("6 uploaded")

    # Edit, move and delete.
    first = contents(photos)
    make_photo(4).save(photos / "edited.png")
    (photos / "moved.jpg").rename(photos / "trip" / "Café.jpg")
    (photos / "trip" / "deleted.jpg").unlink()
    summary = "2 uploaded (1 replaced another file), 3 already there, 2 deleted"
    assert summary in back_up("vault", "old.key", "--overwrite").err
    run("trash", url, "--save", "saved")
    run("decrypt", "saved", "regretted", "--key", "old.key")
    given_up = ("edited.png", "moved.jpg", "trip/deleted.jpg")
    assert contents(laptop / "regretted") == {name: first[name] for name in given_up}

    # Damage every copy on the server.
    for entry in index.entries():
        data = (path := index.file_of(entry)).read_bytes()
        path.write_bytes(data[:-8] + bytes(4) + data[-4:])
    assert "5 uploaded (5 repaired)" in run("push", "vault", url).err

    # Change keys, with the originals gone.
    expected, old = contents(photos), load_key("old.key").fingerprint
    times = {name: (photos / name).stat().st_mtime_ns for name in expected}
    shutil.rmtree(photos)
    shutil.rmtree("saved")
    run("keygen", key := tmp_path / "new.key")
    run(
        "rekey",
        "vault",
        "new",
        "--key",
        "old.key",
        "--new-key",
        key,
        "--delete",
        "--yes",
        *with_index("vault"),
    )
    pushed = run("push", "new", url, "--delete", "--yes", *with_index("new"), "--new-index")
    assert "under another key, the server still has 3 files in its trash" in pushed.err
    run("trash", index.path, "--empty", "--yes")
    for place in (index.path, laptop):
        for name, data in contents(place).items():
            assert old not in data, name
            assert old.hex().encode() not in data, name

    # Lose the laptop, and restore with the new key alone.
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(laptop)
    new_machine()
    assert run("pull", url, "back", *with_index("back")).err.startswith("5 fetched")
    run("decrypt", "back", "restored", "--key", key)
    assert contents(tmp_path / "restored") == expected
    assert {name: (tmp_path / "restored" / name).stat().st_mtime_ns for name in expected} == times

    # The restored archive is searched, and carries on.
    if is_sealed:
        assert "0 added" in run("index", "back", "back.index", "--key", key).err
    found = run(
        "search",
        "back.index" if is_sealed else url,
        "restored/kept.jpg",
        "--key",
        key,
        "--json",
        "--save",
        "hits",
    )
    assert json.loads(found.out)[0]["path"] == "kept.jpg"
    make_photo(5).save((photos := tmp_path / "restored") / "kept.jpg")
    assert "1 uploaded (1 replaced another file), 4 already there" in back_up("back", key, "--overwrite").err
