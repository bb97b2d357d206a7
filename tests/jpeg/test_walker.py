import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evit_base.errors import EvitError
from evit_jax.cipher.codec import encrypt_query
from evit_jax.jpeg.header import HEADER_BYTES, frame_segments, read_cipher_jpeg, read_header
from evit_jax.jpeg.rendition import decode, render
from evit_jax.jpeg.walker import Scan, read_features
from tests.cipher import reference

SPARSE = reference.random_scan(random.Random(0), 0.1)
ZIG_ZAG = sorted(range(64), key=lambda n: (n // 8 + n % 8, n // 8 if (n // 8 + n % 8) % 2 else n % 8))
SIZES = np.frexp(np.arange(1 << 16).astype(np.int16).astype(float))[1].astype(np.uint8)


def walked(scan):
    try:
        return tuple(array.tolist() for array in Scan.unstuff(scan).measure()[:2])
    except EvitError:
        return None


def expected(scan):
    try:
        return reference.features(scan)
    except ValueError:
        return None


def through_jpegio(path):
    """The features computed from a JPEG's coefficients."""
    jpeg = pytest.importorskip("jpegio").read(str(path))
    planes = np.stack(jpeg.coef_arrays)
    blocks = planes.reshape(3, -1, 8, planes.shape[2] // 8, 8).swapaxes(2, 3).reshape(3, -1, 64)[..., ZIG_ZAG]
    blocks[..., 0] = np.diff(blocks[..., 0], prepend=0)
    # A cipher's DC values overflow 16 bits, and their differences are right modulo that.
    sizes = SIZES[blocks.astype(np.uint16)]
    counts = np.zeros((3, 174), np.int32)
    for row, plane in zip(counts, sizes, strict=True):
        row[:12] = np.bincount(plane[:, 0], minlength=12)
        marked = plane.copy()
        marked[:, 0] = 1
        coded = np.flatnonzero(marked)
        is_ac = coded[1:] & 63 > 0
        runs, ac_sizes = np.diff(coded)[is_ac] - 1, marked.ravel()[coded[1:][is_ac]]
        row[12:172] = np.bincount((runs & 15) * 10 + ac_sizes - 1, minlength=160)
        row[172:] = (plane[:, 63] == 0).sum(), (runs >> 4).sum()
    return np.concatenate([sizes[0], sizes[1, :, :32], sizes[2, :, :32]], axis=1), counts.ravel()


def test_the_tables_are_libjpegs_at_every_quality():
    for quality in range(1, 101):
        assert frame_segments(quality, 128, 192) == reference.libjpeg_header(quality, (128, 192))[20:]


@pytest.mark.parametrize("density", [0, 0.5, 0.9, 1])
def test_any_valid_scan_matches_the_reference(density):
    scan = reference.random_scan(random.Random(1), density)
    assert walked(scan) == reference.features(scan)
    assert Scan.unstuff(scan).stuff() == scan


def test_the_longest_scan_is_walked():
    luma_dc, luma_ac, chroma_dc, chroma_ac = (
        {s: code for code, s in codes.items()} for codes in reference.CODES
    )
    luma = luma_dc[11] + "1" * 11 + (luma_ac[10] + "1" * 10) * 63
    chroma = chroma_dc[11] + "1" * 11 + (chroma_ac[10] + "1" * 10) * 63
    lengths, huffman = walked(reference.pack_bits((luma + 2 * chroma) * 384))
    assert lengths == [[11, *[10] * 63, *[11, *[10] * 31] * 2]] * 384
    assert sum(huffman) == 384 * 3 * 64


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(0, len(SPARSE)), st.integers(0, 3), st.binary(max_size=3))
def test_a_changed_scan_is_judged_as_the_reference_judges_it(at, cut, inserted):
    scan = SPARSE[:at] + inserted + SPARSE[at + cut :]
    assert walked(scan) == expected(scan)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.binary(min_size=1, max_size=4), st.integers(0, 3000))
def test_repeated_bytes_never_crash_the_walk(pattern, times):
    found = walked(pattern * times)
    assert found is None or found == expected(pattern * times)


def test_features_equal_those_of_the_plain_rendition(photo_folder):
    photo = (photo_folder / "kind0" / "photo0.jpg").read_bytes()
    lengths, huffman = read_features(encrypt_query(photo, "paper"))
    assert (lengths.dtype, lengths.shape, huffman.dtype, huffman.shape) == (
        "uint8",
        (384, 128),
        "int32",
        (522,),
    )
    assert (lengths.tolist(), huffman.tolist()) == reference.features(render(decode(photo), 100).scan)


@pytest.mark.parametrize(("size", "quality"), [((240, 160), 100), ((160, 240), 100), ((240, 160), 40)])
def test_features_equal_those_from_jpegio(size, quality, make_photo, tmp_path):
    make_photo(1, 2, size).save(tmp_path / "photo.png")
    photo = (tmp_path / "photo.png").read_bytes()
    (tmp_path / "plain.jpg").write_bytes(render(make_photo(1, 2, size), quality).jpeg())
    lengths, huffman = through_jpegio(tmp_path / "plain.jpg")
    np.testing.assert_equal(read_features(encrypt_query(photo, "paper", quality)), (lengths, huffman))
    shuffled = read_features(encrypt_query(photo, "shuffled", quality))
    assert sorted(shuffled[0].tolist()) == sorted(lengths.tolist()) != shuffled[0].tolist()
    np.testing.assert_equal(shuffled[1], huffman)


def test_only_the_jpeg_part_is_read_and_a_cut_file_is_refused(photo_folder, tmp_path):
    data = encrypt_query((photo_folder / "kind0" / "photo0.jpg").read_bytes())
    jpeg, path = data[: read_header(data[:HEADER_BYTES]).jpeg_length], tmp_path / "a.jpg"
    for whole in (data, jpeg):
        path.write_bytes(whole)
        assert read_cipher_jpeg(path) == jpeg
    for length in (1, 10, 25, 60, 700, len(jpeg) - 1, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(EvitError, match="cut short"):
            read_cipher_jpeg(path)


@pytest.mark.slow
def test_a_short_fuzz_with_bounds_checks():
    command = [sys.executable, "-m", "tests.jpeg.fuzz", "--seconds", "20"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "no finding" in done.stdout, done.stderr
