"""The package against the vectors, which the reference implementation wrote."""

import hashlib
import json
from pathlib import Path

import pytest

from evit_jax.cipher.codec import Record, decrypt_bytes, encrypt_bytes, mcu_order, seal
from evit_jax.cipher.keys import load_key
from evit_jax.cipher.label_file import opaque_label
from evit_jax.cipher.stored import opaque_id
from evit_jax.jpeg.header import read_header
from evit_jax.jpeg.rendition import Rendition
from evit_jax.jpeg.walker import read_features

GOLDEN = Path(__file__).parents[1] / "golden" / "cipher"
VECTORS = json.loads((GOLDEN / "vectors.json").read_text())
ORIGINAL, RENDITION = bytes.fromhex(VECTORS["original"]), (GOLDEN / "rendition.jpg").read_bytes()
KEY = load_key(GOLDEN / "key.json")


@pytest.mark.parametrize("name", ["shuffled", "paper", "search-only", "view"])
def test_a_vector_is_reproduced_and_opened(name):
    expected, whole = (GOLDEN / f"{name}.jpg").read_bytes(), name in ("shuffled", "paper")
    record = Record.of(ORIGINAL, VECTORS["path"], VECTORS["seconds"] * 10**9 + VECTORS["nanoseconds"])
    rendition = Rendition(RENDITION[623:-2], VECTORS["quality"], False)
    scheme = "paper" if name == "paper" else "shuffled"
    parts = seal(KEY, rendition, record, ORIGINAL if whole else None, scheme, is_view=name == "view")
    assert b"".join(parts) == expected
    opened = decrypt_bytes(expected, KEY)
    assert opened.record == record
    assert opened[:2] == ((record.path, ORIGINAL) if whole else (record.path + ".jpg", RENDITION))


def test_the_sealed_vector_is_reproduced_and_opened():
    expected = (GOLDEN / "sealed.jpg").read_bytes()
    record = Record.of(ORIGINAL, VECTORS["path"], VECTORS["seconds"] * 10**9 + VECTORS["nanoseconds"])
    assert encrypt_bytes(ORIGINAL, KEY, record.path, mtime_ns=record.mtime_ns, scheme="sealed") == expected
    opened = decrypt_bytes(expected, KEY)
    assert opened[:3] == (record.path, ORIGINAL, record)
    assert opened.header.nonce.hex() == VECTORS["sealed"]["nonce"]
    assert KEY.image_key(opened.header).hex() == VECTORS["sealed"]["image_key"]


def test_the_values_on_the_way():
    data, expected = (GOLDEN / "shuffled.jpg").read_bytes(), VECTORS["shuffled"]
    image_key, (lengths, huffman) = KEY.image_key(read_header(data)), read_features(data)
    assert image_key.hex() == expected["image_key"]
    assert mcu_order(image_key)[:8].tolist() == expected["order_starts"]
    assert hashlib.sha256(lengths).hexdigest() == expected["lengths_sha256"]
    assert hashlib.sha256(huffman.astype("<i4")).hexdigest() == expected["huffman_sha256"]
    assert opaque_id(KEY, VECTORS["path"]) == VECTORS["id"]
    assert opaque_label(KEY, "cat") == VECTORS["label"]["cat"]


def test_the_key_files():
    assert KEY.secret.hex() == VECTORS["key"]
    assert load_key(GOLDEN / "wrapped-key.json", VECTORS["passphrase"]) == KEY
    shared = load_key(GOLDEN / "share.json")
    assert decrypt_bytes((GOLDEN / "shuffled.jpg").read_bytes(), shared).data == ORIGINAL


@pytest.mark.parametrize("name", VECTORS["failures"])
def test_each_failure_gets_one_line_and_writes_nothing(name, evit, tmp_path):
    path = GOLDEN / "failures" / f"{name}.bin"
    result = evit("decrypt", path, tmp_path / "a" / "out", "--key", GOLDEN / "key.json")
    assert result.status == 1
    (line,) = result.err.splitlines()
    assert VECTORS["failures"][name]["message"] in line.partition(": ")[2]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
