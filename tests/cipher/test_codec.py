import io
import random
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from evit_base.errors import EvitError
from evit_jax.cipher.codec import (
    Record,
    decrypt_bytes,
    encrypt_bytes,
    encrypt_query,
    mcu_order,
    padme,
    scramble,
    seal,
    unscramble,
)
from evit_jax.cipher.keys import OwnerKey
from evit_jax.jpeg.header import SCHEMES, read_header
from evit_jax.jpeg.rendition import Rendition, decode, render
from evit_jax.jpeg.walker import fisher_yates, read_features
from tests.cipher import reference

seeded = settings(derandomize=True, deadline=None, database=None)
SCAN = reference.random_scan(random.Random(0), 0.1)
# Any character but NUL and a slash. `st.text` would first spend seconds on tables of Unicode.
RANGES = (1, 0x2E), (0x30, 0x7F), (0x80, 0xD7FF), (0xE000, 0x10FFFF)
CHARACTERS = st.one_of(st.integers(*bounds) for bounds in RANGES).map(chr)
PARTS = st.lists(CHARACTERS, min_size=1).map("".join).filter(lambda part: part not in (".", ".."))


@settings(seeded, max_examples=12)
@given(st.integers(0, 1000), st.floats(0, 1), st.binary(min_size=32, max_size=32), st.sampled_from(SCHEMES))
def test_scrambling_matches_the_reference_and_is_undone(seed, density, image_key, scheme):
    scan = reference.random_scan(random.Random(seed), density)
    scrambled = scramble(scan, image_key, scheme)
    assert scrambled == reference.scramble(scan, image_key, scheme == "shuffled")
    assert unscramble(scrambled, image_key, scheme) == scan


@settings(seeded, max_examples=60)
@given(st.binary(max_size=3000), st.lists(PARTS, min_size=1, max_size=4), st.integers(-(2**70), 2**70))
def test_any_original_path_and_time_come_back(key, original, parts, mtime_ns):
    record = Record.of(original, "/".join(parts), mtime_ns)
    opened = decrypt_bytes(b"".join(seal(key, Rendition(SCAN, 50, True), record, original, "shuffled")), key)
    assert opened[:3] == (record.path, original, record)


def test_every_changed_byte_and_every_cut_is_refused(key):
    data = b"".join(seal(key, Rendition(SCAN, 50, False), Record.of(b"photo", "a"), b"photo", "shuffled"))
    assert decrypt_bytes(data, key).data == b"photo"
    for at in range(len(data)):
        for changed in (data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]):
            with pytest.raises(EvitError):
                decrypt_bytes(changed, key)


@settings(seeded, max_examples=200)
@given(st.integers(0, 512 << 20))
def test_padding_is_padme(length):
    assert padme(length) == reference.padme(length)
    assert length <= padme(length) <= min(1.12 * length + 1, 512 << 20)


def test_a_biased_draw_is_rejected():
    draws = np.arange(1000, 1400)
    np.testing.assert_equal(fisher_yates(np.r_[2**32 - 1, draws]), fisher_yates(draws))
    assert fisher_yates(np.r_[2**32 - 257, draws])[383] == 383


def test_features_depend_on_the_key_only_through_the_order(jpegs):
    lengths, huffman = read_features(encrypt_query(jpegs[0], "paper"))
    np.testing.assert_equal(read_features(encrypt_query(jpegs[0], "paper")), (lengths, huffman))
    for key in (OwnerKey(bytes(32)), OwnerKey(b"k" * 32)):
        data = encrypt_bytes(jpegs[0], key, scheme="shuffled")
        order = mcu_order(key.image_key(read_header(data)))
        np.testing.assert_equal(read_features(data), (lengths[order], huffman))


def test_all_that_is_encrypted_changes_the_nonce(key, jpegs):
    record, rendition = Record.of(jpegs[0], "a"), render(decode(jpegs[0]), 100)
    base = {"rendition": rendition, "record": record, "original": jpegs[0], "scheme": "shuffled"}
    changes = [
        {},
        {"scheme": "paper"},
        {"original": None},
        {"original": None, "is_view": True},
        {"rendition": rendition._replace(scan=SCAN)},
        {"rendition": rendition._replace(quality=99)},
        {"rendition": rendition._replace(portrait=True)},
        {"record": record._replace(path="b")},
        {"record": record._replace(mtime_ns=1)},
        {"record": Record.of(jpegs[0][:-1] + b"x", "a"), "original": jpegs[0][:-1] + b"x"},
    ]
    assert len({read_header(seal(key, **base | change)[0]).nonce for change in changes}) == len(changes)
    assert read_header(encrypt_query(jpegs[0])).nonce != read_header(encrypt_query(jpegs[0])).nonce


@pytest.mark.parametrize("scheme", SCHEMES)
def test_pillow_opens_a_cipher_file_and_shows_noise(scheme, key, jpegs):
    with warnings.catch_warnings(action="error"):
        shown = np.asarray(Image.open(io.BytesIO(encrypt_bytes(jpegs[0], key, scheme=scheme))), float)
    plain = np.asarray(decode(jpegs[0]).resize((192, 128)), float)
    assert np.abs(shown - plain).mean() > 50


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "command", ["djpeg -strict -outfile /dev/null {}", "ffmpeg -v warning -i {} -f null -"]
)
def test_other_decoders_give_no_warning(scheme, command, key, jpegs, tmp_path):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{command.split()[0]} is not installed")
    (tmp_path / "a.jpg").write_bytes(encrypt_bytes(jpegs[0], key, scheme=scheme))
    done = subprocess.run(command.format("a.jpg").split(), cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_encrypting_needs_no_learning_library_and_sealed_files_no_numba(folder_of, jpegs, key_file, tmp_path):
    program = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["jax", "tensorflow", "pillow_heif", "etils"]))
        from evit_jax.cli.main import main
        photos, key = sys.argv[1], ["--key", sys.argv[2]]
        assert main(["encrypt", photos, "vault", "--scheme", "sealed", "--keep-names", *key]) == 0
        assert main(["decrypt", "vault", "back", *key]) == main(["inspect", "vault/a.jpg"]) == 0
        assert "numba" not in sys.modules
        print("keyless:", file=sys.stderr)
        sys.exit(main(["encrypt", photos, "out", "--views", "1", *key]))
    """
    photos = folder_of({"a.jpg": jpegs[0], "trip/b.jpg": jpegs[1]})
    command = [sys.executable, "-c", program, photos, key_file]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.partition("keyless:\n")[2]) == (0, "2 encrypted\n"), done.stderr
