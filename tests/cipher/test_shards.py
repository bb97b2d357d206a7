from concurrent.futures import ThreadPoolExecutor

import pytest

from evit_base.errors import EvitError
from evit_jax.cipher.batch import Options, encrypt_tree
from evit_jax.jpeg.folder import SHARDS, check_complete
from input_pipeline.shards import Shard


@pytest.mark.parametrize("count", [3, 30])
def test_shards_at_once_equal_one_run(count, key, photo_folder, tmp_path, contents):
    def encrypt(out, shard=None):
        return encrypt_tree(
            photo_folder, tmp_path / out, key, Options(views=1), labels="folders", shard=shard
        )

    encrypt("whole")
    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(lambda index: encrypt("parts", Shard(index, count)), range(count)))
    assert sum(report.done["encrypted"] for report in reports) == 24
    encrypt("parts", Shard(1, count))
    check_complete(tmp_path / "parts")
    parts = {name: data for name, data in contents(tmp_path / "parts").items() if not name.startswith(SHARDS)}
    assert parts == contents(tmp_path / "whole")


def test_an_incomplete_set_is_named_but_can_be_decrypted(run, photo_folder, tmp_path, contents):
    for index in (0, 2):
        assert run("encrypt", photo_folder, tmp_path / "cipher", "--shard", f"{index}/4").status == 0
    with pytest.raises(EvitError, match="shard 1/4, 3/4 is missing"):
        check_complete(tmp_path / "cipher")
    for command in (["verify"], ["list"], ["decrypt", tmp_path / "back"]):
        result = run(command[0], tmp_path / "cipher", *command[1:])
        assert result.status == 1
        assert "1/4, 3/4" in result.err
    assert 0 < len(contents(tmp_path / "back")) < 24
    run("encrypt", photo_folder, tmp_path / "cipher")
    check_complete(tmp_path / "cipher")


def test_shards_of_different_jobs_are_no_set(run, folder_of, jpegs, tmp_path):
    for index in range(2):
        photos = folder_of({f"{index}.jpg": jpegs[index]})
        run("encrypt", photos, tmp_path / "cipher", "--shard", f"{index}/2")
    with pytest.raises(EvitError, match="shard 1/2 ran on other photos"):
        check_complete(tmp_path / "cipher")
    run("encrypt", photos, tmp_path / "cipher", "--shard", "0/2")
    check_complete(tmp_path / "cipher")
