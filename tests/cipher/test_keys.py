import json

import pytest

from evit_base.errors import EvitError
from evit_jax.cipher import keys


def test_a_key_is_private_fresh_and_never_overwritten(evit, tmp_path):
    assert evit("keygen", tmp_path / "a").status == evit("keygen", tmp_path / "new" / "b").status == 0
    first = keys.load_key(tmp_path / "a")
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600
    assert first != keys.load_key(tmp_path / "new" / "b")
    assert first.secret.hex() not in repr(first)
    (tmp_path / "link").symlink_to("nowhere")
    for name in ("a", "link"):
        result = evit("keygen", tmp_path / name)
        assert result.status == 1
        assert "never overwritten" in result.err
    assert keys.load_key(tmp_path / "a") == first


def test_a_wrapped_key_needs_its_passphrase(evit, tmp_path, monkeypatch, photo_folder):
    monkeypatch.setattr(keys, "SCRYPT_COST", 8)
    monkeypatch.delenv("EVIT_PASSPHRASE", raising=False)
    path = tmp_path / "key"
    assert "set EVIT_PASSPHRASE" in evit("keygen", path, "--passphrase").err
    assert not path.exists()
    monkeypatch.setenv("EVIT_PASSPHRASE", "caf\u00e9")
    assert evit("keygen", path, "--passphrase").status == 0
    assert keys.load_key(path, "cafe\u0301").secret.hex() not in path.read_text()
    assert evit("encrypt", photo_folder / "kind0", tmp_path / "cipher", "--key", path).status == 0
    monkeypatch.setenv("EVIT_PASSPHRASE", "cafe")
    assert "wrong passphrase" in evit("list", tmp_path / "cipher", "--key", path).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2 is newer"),
        ({"version": "1"}, "not a key file"),
        ({"format": "other"}, "not a key file"),
        ({"secret": "00" * 32}, "damaged"),
        ({"wrapped": "00", "salt": "00", "cost": 40}, "damaged"),
    ],
)
def test_a_changed_key_file_is_named(change, message, key_file, tmp_path):
    (tmp_path / "key").write_text(json.dumps(json.loads(key_file.read_text()) | change))
    with pytest.raises(EvitError, match=message):
        keys.load_key(tmp_path / "key", "passphrase")


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\xd8\xff", b"[" * 100_000], ids=len)
def test_another_file_is_no_key(content, tmp_path):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(EvitError, match="not a key file"):
        keys.load_key(tmp_path / "key")


def test_a_key_survives_a_windows_editor(key, key_file, tmp_path):
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "key").write_text(key_file.read_text(), encoding, newline="\r\n")
        assert keys.load_key(tmp_path / "key") == key
