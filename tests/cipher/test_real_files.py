"""Whatever a camera or an editor wrote comes back exactly, and gives the picture that it shows."""

import csv
import io
import json
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from evit_base.errors import EvitError
from evit_jax.cipher.codec import decrypt_bytes, encrypt_bytes
from evit_jax.jpeg.rendition import decode, render, resize
from evit_jax.jpeg.walker import read_features

KINDS = {
    "JPEG": "L RGB CMYK",
    "PNG": "L LA P RGB RGBA I;16",
    "TIFF": "L LA P RGB RGBA CMYK LAB I;16 I;16B I F",
    "WEBP": "RGB RGBA",
    "GIF": "L P",
    "BMP": "L P RGB RGBA",
    "PPM": "L RGB I;16",
    "HEIF": "L RGB RGBA I;16",
    "AVIF": "RGB",
    "JPEG2000": "RGB I;16",
}
# What a camera stores under each EXIF orientation.
STORED = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
STORED |= {6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}


def in_mode(image, mode):
    grey = np.asarray(image.convert("L"))
    if mode in ("I;16", "I;16B", "I"):
        return Image.fromarray(
            (grey * np.uint16(257)).astype({"I;16": "<u2", "I;16B": ">u2", "I": "i4"}[mode])
        )
    if mode == "F":
        return Image.fromarray(grey / np.float32(255))
    return image.quantize() if mode == "P" else image.convert(mode)


def distance(first, second):
    return np.abs(np.asarray(resize(first), float) - np.asarray(resize(second), float)).mean()


def with_orientation(saved, image, orientation, kind, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = image.transpose(Image.Transpose[STORED[orientation]]) if orientation > 1 else image
    return saved(stored, kind, exif=exif.tobytes(), **options)


def png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(bytes(100)))


@pytest.fixture(scope="module")
def picture(make_photo):
    pillow_heif.register_heif_opener()
    return make_photo(0, 0).resize((24, 16)).resize((96, 64), Image.Resampling.BICUBIC)


@pytest.mark.parametrize(("kind", "mode"), [(kind, mode) for kind in KINDS for mode in KINDS[kind].split()])
def test_every_kind_round_trips_and_shows_its_picture(kind, mode, picture, saved, key):
    photo = saved(in_mode(picture, mode), kind, **({"quality": 95} if kind in "JPEG WEBP HEIF AVIF" else {}))
    data = encrypt_bytes(photo, key, scheme="shuffled")
    assert decrypt_bytes(data, key).data == photo
    assert read_features(data)[0].any()
    is_grey = mode in ("L", "LA", "F") or mode.startswith("I")
    assert distance(decode(photo), picture.convert("L").convert("RGB") if is_grey else picture) < 5


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO", "HEIF"])
def test_of_several_frames_the_first_is_shown(kind, picture, saved):
    photo = saved(picture, kind, save_all=True, append_images=[Image.new("RGB", picture.size)])
    assert distance(decode(photo), picture) < 8


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 1), (7, 9)])
@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_tiny_and_thin_pictures(size, kind, saved, run, keyless, folder_of, tmp_path, contents):
    photos = folder_of({"a": saved(Image.new("1", size, 1), kind)})
    assert keyless(photos, tmp_path / "cipher", "--views", 2).status == 0
    assert run("decrypt", tmp_path / "cipher", tmp_path / "back").status == 0
    assert contents(tmp_path / "back") == contents(photos)


def test_what_is_transparent_is_white(picture, saved):
    clear = picture.convert("RGBA")
    clear.putalpha(0)
    for photo in (saved(clear, "PNG"), saved(Image.new("P", (9, 9)), "GIF", transparency=0)):
        assert np.asarray(decode(photo)).min() == 255


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_give_the_rendition_of_eight(kind, picture, saved):
    deep, shallow = (decode(saved(in_mode(picture, mode), kind)) for mode in ("I;16", "L"))
    assert render(deep, 100) == render(shallow, 100)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "HEIF"])
def test_every_orientation_is_turned_upright(kind, picture, saved):
    for orientation in range(1, 9):
        upright = decode(with_orientation(saved, picture, orientation, kind))
        assert upright.size == picture.size
        assert distance(upright, picture) < 6


@pytest.mark.thorough
def test_orientations_and_depths_find_each_other(
    make_photo, jpegs, saved, folder_of, keyless, evit, tmp_path
):
    picture = make_photo(0, 50, (900, 600))
    files = {f"turned{n}.jpg": with_orientation(saved, picture, n, "JPEG", quality=92) for n in range(1, 9)}
    files |= {f"other{n}.jpg": photo for n, photo in enumerate(jpegs)}
    files["grey.png"] = saved(make_photo(1, 51).convert("L"), "PNG")
    photos, deep = (
        folder_of(files),
        folder_of({"a.png": saved(in_mode(make_photo(1, 51), "I;16"), "PNG")}, "deep"),
    )
    assert keyless(photos, tmp_path / "cipher", "--keep-names").status == 0
    assert evit("index", tmp_path / "cipher", tmp_path / "index").status == 0

    def best(query, k):
        return {
            hit["id"] for hit in json.loads(evit("search", tmp_path / "index", query, "-k", k, "--json").out)
        }

    turned = {f"turned{n}.jpg" for n in range(1, 9)}
    assert all(best(photos / name, 8) == turned for name in turned)
    assert best(deep / "a.png", 1) == {"grey.png.jpg"}


def test_broken_exif_does_not_stop_a_photo(picture, saved):
    assert distance(decode(saved(picture, "PNG", exif=b"Exif\0\0nonsense")), picture) == 0


@pytest.mark.parametrize("scheme", ["shuffled", "paper"])
def test_no_metadata_name_or_label_reaches_the_cipher_folder(
    scheme, picture, saved, folder_of, keyless, contents
):
    exif = Image.Exif()
    exif[0x010F], exif.get_ifd(0x8825)[0x001B] = "SECRET maker", b"SECRET place"
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    tagged = saved(
        picture.resize((192, 128)), exif=exif, comment="SECRET", xmp=b"SECRET", icc_profile=profile
    )
    photos = folder_of(
        {"SECRET/SECRET.jpg": tagged, "l.csv": b"file,label,who\nSECRET/SECRET.jpg,SECRET,SECRET"}
    )
    cipher = photos.parent / "cipher"
    assert (
        keyless(
            photos,
            cipher,
            "--labels",
            photos / "l.csv",
            "--views",
            2,
            "--scheme",
            scheme,
            "--exclude",
            "l.csv",
        ).status
        == 0
    )
    assert len(contents(cipher)) == 4
    for name, data in contents(cipher).items():
        assert not any(word in name.encode() + data for word in (b"SECRET", b"Exif", b"ICC_PROF", b"who,"))
        if name != "labels.csv":
            assert [marker for marker, _ in Image.open(io.BytesIO(data)).applist] == ["APP0", "APP9"]


@pytest.mark.parametrize(
    ("photo", "message"),
    [
        (png_header(15_812, 15_812), "250 megapixels"),
        (png_header(100_000, 100_000), "250 megapixels"),
        (png_header(100, 100), "damaged"),
        (b"", "empty"),
        (b"hello", "not an image"),
        (b"gimp xcf " + bytes(99), "GIMP"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_what_cannot_be_read_is_named(photo, message):
    with pytest.raises(EvitError, match=message):
        decode(photo)


def test_a_picture_just_under_the_limit_is_read(saved):
    # With tables made for it, each block of a plain grey picture is two zero bits.
    small = saved(Image.new("L", (8, 8), 128), optimize=True)
    at, scan = small.index(b"\xff\xc0") + 5, small.index(b"\xff\xda") + 10
    header = small[:at] + (15_811).to_bytes(2) * 2 + small[at + 4 : scan]
    assert decode(header + bytes(1977**2 // 4 + 1) + b"\xff\xd9").width >= 384


def test_the_variety_of_jpegs(shared_data, run, keyless, tmp_path, contents):
    source = shared_data("jpeg-variety")
    result = keyless(source, tmp_path / "cipher")
    (unread,) = (line for line in result.err.splitlines() if "no decoder at hand reads" in line)
    assert "baseline_32x32x8_dnl.jpg" in unread
    assert run("decrypt", tmp_path / "cipher", tmp_path / "back").status == 0
    assert contents(tmp_path / "back") == contents(source)
    for row in csv.DictReader(io.StringIO(run("list", tmp_path / "cipher").out)):
        if row["path"] not in unread and (source / row["path"]).read_bytes().startswith(b"\xff\xd8"):
            assert read_features((tmp_path / "cipher" / row["id"]).read_bytes())[1].any()


@pytest.mark.slow
def test_all_of_corel_round_trips(shared_data, run, keyless, tmp_path, contents):
    source = shared_data("corel10k") / "images"
    assert keyless(source, tmp_path / "cipher")[::2] == (0, "10,000 encrypted\n")
    assert run("decrypt", tmp_path / "cipher", tmp_path / "back").status == 0
    assert contents(tmp_path / "back") == contents(source)


@pytest.mark.parametrize("scheme", ["shuffled", "paper"])
def test_a_cut_photo_is_backed_up_and_named_but_not_searched(
    scheme, jpegs, folder_of, run, keyless, contents, tmp_path
):
    photos = folder_of({"whole.jpg": jpegs[0], "half.jpg": jpegs[1][: len(jpegs[1]) * 2 // 3]})
    encrypted = keyless(photos, tmp_path / "cipher", "--scheme", scheme)
    assert "half.jpg" in encrypted.err
    assert "damaged" in encrypted.err
    assert run("decrypt", tmp_path / "cipher", tmp_path / "back").status == 0
    assert contents(tmp_path / "back") == contents(photos)
