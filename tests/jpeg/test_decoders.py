"""Pictures that Pillow refuses or misreads give what a viewer shows, or an error: never another picture."""

import io
import itertools
import struct
import subprocess
import sys
import zlib
from functools import cache

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from evit_base.errors import EvitError
from evit_jax.jpeg.formats import is_named_as_picture
from evit_jax.jpeg.rendition import decode, is_picture, upright
from tests.jpeg import deep_files
from tests.jpeg.deep_files import deepen, dng, drawing, photoshop, saved, stored_and_shown, tiff, tiffs

RGB = drawing()
GREY = RGB[..., 2]
NOISE = np.random.default_rng(0).integers(0, 256, (160, 240, 3), np.uint8)
LINEAR = np.where(RGB < 11, RGB / 255 / 12.92, ((RGB / 255 + 0.055) / 1.055) ** 2.4).astype("f4")
pytestmark = pytest.mark.filterwarnings("ignore:Corrupt EXIF")
PRIMARIES = (0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1)
TURNED = Image.Exif()
TURNED[0x0112] = 6


def error(photo, shown):
    """The mean difference, of 255."""
    pixels, shown = np.asarray(decode(photo), float), np.atleast_3d(shown)
    assert pixels.shape[:2] == shown.shape[:2]
    return np.abs(pixels - shown).mean()


def chunk(body):
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))


def profile(gamma):
    return imagecodecs.cms_profile("rgb", whitepoint=(0.3127, 0.329, 1), gamma=gamma, primaries=PRIMARIES)


@cache
def large_jpeg(progressive):
    """One that shrinks as it loads, and its pixels."""
    whole = saved(drawing((800, 540)), "JPEG", progressive=progressive, exif=TURNED)
    return whole, decode(whole).tobytes()


@pytest.fixture(autouse=True)
def _silent(capfd):
    yield
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(
    "ending",
    [
        b"",
        b"\xff",
        bytes(999),
        b"SEFH\xff\xd8\xff\xe0\0\2",
        b"\xff\xc0\0\4ab",
        b"\xff\xda\0\3\7",
        b"\xff\x55 more",
        b"SEFH\xff\xda\0\x08\1\1\0\0\x3f\0abcSEFT",
    ],
    ids=lambda ending: ending[:6].hex(),
)
def test_a_jpeg_without_its_end_marker_is_the_whole_one(progressive, ending):
    whole, pixels = large_jpeg(progressive)
    assert decode(whole[:-2] + ending).tobytes() == pixels


@pytest.mark.parametrize("progressive", [False, True])
def test_any_data_may_follow_a_jpegs_last_scan(progressive):
    whole = saved(NOISE, "JPEG", progressive=progressive, restart_marker_rows=1)
    pixels = decode(whole).tobytes()
    for seed in range(40):
        assert decode(whole[:-2] + np.random.default_rng(seed).bytes(3000)).tobytes() == pixels


CUT = {
    "baseline": saved(NOISE, "JPEG"),
    "progressive": saved(NOISE, "JPEG", progressive=True),
    "restarts": saved(NOISE, "JPEG", restart_marker_blocks=1),
    "grey": saved(NOISE[..., 0], "JPEG", optimize=True),
    "cmyk": saved(Image.fromarray(NOISE).convert("CMYK"), "JPEG"),
    "shrinking": saved(Image.fromarray(NOISE).resize((800, 540)), "JPEG"),
    "deep": imagecodecs.jpeg8_encode(NOISE.astype("u2") << 4, bitspersample=12),
    "lossless": imagecodecs.jpeg8_encode(NOISE, lossless=True),
}


@pytest.mark.parametrize("kind", CUT)
@pytest.mark.parametrize("ending", ["none", "marker", "zeros", "ones"])
def test_a_cut_jpeg_is_damaged_however_it_ends(kind, ending):
    whole = bytes(CUT[kind])
    for size in (len(whole) // 8, len(whole) // 2, len(whole) * 2 // 3):
        lost = len(whole) - size
        tail = {"none": b"", "marker": b"\xff\xd9", "zeros": bytes(lost), "ones": b"\xff" * lost}[ending]
        with pytest.raises(EvitError, match="damaged"):
            decode(whole[:size] + tail)


def test_a_jpeg_that_ends_well_and_lacks_only_its_last_rows_is_read_as_viewers_show_it():
    whole = saved(NOISE, "JPEG")
    short = whole[: len(whole) * 9 // 10]
    assert error(short + b"\xff\xd9", Image.open(io.BytesIO(short + b"\xff\xd9"))) == 0
    with pytest.raises(EvitError, match="cut short"):
        decode(short)


def test_a_jpeg_that_is_cut_between_scans_or_restarts_is_damaged():
    for kind, marker in (("progressive", b"\xff\xda"), ("restarts", b"\xff\xd3")):
        with pytest.raises(EvitError, match="cut short"):
            decode(CUT[kind][: CUT[kind].rindex(marker)])


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "JPEG2000", "QOI"])
def test_any_other_cut_picture_is_damaged(kind):
    whole = saved(NOISE[:64, :64], kind)
    for size in (len(whole) // 2, len(whole) - 200):
        with pytest.raises(EvitError, match="damaged"):
            decode(whole[:size])


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"progressive": True}])
def test_a_picture_that_is_truly_grey_below_is_whole(options):
    pixels = np.concatenate([NOISE[:32], np.full_like(NOISE, 128)])
    whole = saved(pixels, "JPEG", **options)
    assert error(whole, Image.open(io.BytesIO(whole))) == error(whole + bytes(99), decode(whole)) == 0


@cache
def in_wide_gamut(gamma=1.8):
    """The drawing in ProPhoto's primaries, and the profile that says so."""
    primaries = (0.7347, 0.2653, 1, 0.1596, 0.8404, 1, 0.0366, 0.0001, 1)
    wide = imagecodecs.cms_profile("rgb", whitepoint=(0.3457, 0.3585, 1), gamma=gamma, primaries=primaries)
    srgb = imagecodecs.cms_profile("srgb")
    floats = imagecodecs.cms_transform(deepen(RGB, "f4"), srgb, wide, colorspace="rgb", outcolorspace="rgb")
    return floats.clip(0, 1), wide


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_colour_profile_is_applied(kind, mode):
    pillow_heif.register_heif_opener()
    floats, wide = in_wide_gamut()
    stored = Image.fromarray((255 * floats + 0.5).astype("u1")).convert("RGB" if kind == "JPEG" else mode)
    options = {"JPEG": {"quality": 98, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    options |= {"quality": 98} if kind in ("AVIF", "HEIF") else {}
    tagged = saved(stored, kind, icc_profile=wide, **options)
    assert error(tagged, RGB) < 4 < 12 < error(saved(stored, kind, **options), RGB)
    assert upright(decode(tagged)).tobytes() == decode(tagged).tobytes()


def test_the_second_decoders_apply_a_colour_profile():
    floats, wide = in_wide_gamut()
    stored = (255 * floats + 0.5).astype("u1")
    jpeg, in_two_segments = (
        saved(stored, "JPEG", quality=98, subsampling=0, icc_profile=wide + bytes(more))
        for more in (0, 70_000)
    )
    png = saved(stored, "PNG", icc_profile=wide)
    light, linear = in_wide_gamut(1.0)
    files = [
        in_two_segments[:-2] + b"\xff\xc0\0\4ab",
        imagecodecs.jpegxl_encode_jpeg(jpeg),
        png[:33] + chunk(b"gAMAx") + png[33:],
        tiff(floats, iccprofile=wide),
        tiff(light, iccprofile=linear),
        *(photoshop(stored, 3, bits, resources=[(1039, wide)]) for bits in (8, 16)),
    ]
    assert [error(photo, RGB) < 3 for photo in files] == [True] * len(files)


def test_a_grey_profile_is_applied_and_one_that_cannot_be_is_passed_over():
    linear_grey = imagecodecs.cms_profile("gray", whitepoint=(0.3127, 0.329, 1), gamma=1.0)
    for mode in ("L", "LA"):
        stored = Image.fromarray((255 * LINEAR[..., 2] + 0.5).astype("u1")).convert(mode)
        assert error(saved(stored, "PNG", icc_profile=linear_grey), GREY) < 2
    for idle in (imagecodecs.cms_profile("srgb"), linear_grey, in_wide_gamut()[1][:200], b"nonsense"):
        assert error(saved(RGB, "PNG", icc_profile=idle), RGB) == 0


def test_broken_metadata_does_not_stop_a_jpeg():
    whole = saved(RGB, "JPEG")
    for segment in (b"\xff\xe2\0\x0eICC_PROFILE\0", b"\xff\xe0\0\6JFIF", b"\xff\x02"):
        assert error(whole[:2] + segment + whole[2:], decode(whole)) == 0


@pytest.mark.parametrize("values", [RGB, GREY], ids=["rgb", "grey"])
def test_deep_and_lossless_jpegs(values):
    deep = deepen(values, "u2")
    twelve = imagecodecs.jpeg8_encode(deep >> 4, 95, bitspersample=12)
    assert error(twelve, values) < 2
    exif = TURNED.tobytes()
    assert (
        error(
            twelve[:2] + b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif + twelve[2:-2], np.rot90(values, -1)
        )
        < 2
    )
    for bits in (12, 16):
        assert (
            error(imagecodecs.jpeg8_encode(deep >> 16 - bits, lossless=True, bitspersample=bits), values) == 0
        )
    for stored in (values, deep):
        assert error(imagecodecs.jpegls_encode(stored), values) == 0


def test_a_large_lossless_jpeg_is_not_shrunk_by_libjpeg():
    large = drawing((800, 540))
    assert error(imagecodecs.jpeg8_encode(large, lossless=True), decode(saved(large, "BMP"))) == 0


@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_a_pngs_metadata_is_not_needed(mode):
    image = Image.fromarray(RGB).convert(mode)
    whole = saved(image, "PNG", exif=TURNED, transparency=image.getpixel((0, 0)))
    packed = zlib.compress(b"ab" * 700_000)
    chunks = [chunk(name + packed) for name in (b"zTXtComment\0\0", b"iTXtXML\0\1\0\0\0", b"iCCPprofile\0\0")]
    chunks += [
        chunk(b"tEXta\0b")[:-4] + b"1234",
        chunk(b"pHYs"),
        chunk(b"gAMAx"),
        chunk(b"eXIfx")[:-4] + b"1234",
    ]
    for extra, at in itertools.product(chunks[:-1], (33, -12)):
        assert error(whole[:at] + extra + whole[at:], decode(whole)) == 0
    assert error(whole[:33] + chunks[-1] + whole[33:], decode(whole)) == 0


@pytest.mark.parametrize("model", deep_files.MODELS)
def test_every_layout_of_tiff(model):
    limit = 1 if model.endswith(("alpha", "premultiplied")) else 1e-9
    assert not {
        name: gap for name, photo, shown in tiffs(RGB, [model]) if (gap := error(photo, shown)) > limit
    }


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_a_plain_one(orientation):
    plain, deep = (
        tiff(values, extratags=[(274, "H", 1, orientation)]) for values in (RGB, deepen(RGB, "f4"))
    )
    assert error(deep, decode(plain)) == 0


@pytest.mark.parametrize("values", [RGB, GREY], ids=["rgb", "grey"])
def test_what_is_white_in_floats(values):
    unit = deepen(values, "f4")
    for odd in (1.02, 50, 1e6, -0.01, -9999, np.nan, np.inf):
        stored = unit.copy()
        stored[0, 0] = odd
        assert error(tiff(stored), values) < 0.2
    assert error(tiff(1.5 * unit), np.minimum(1.5 * values, 255)) < 1
    for other_range in (255 * unit, 2 * unit - 1, 4000 * unit + 300, 8 * unit):
        assert error(tiff(other_range), values) < 1
    assert error(tiff(unit / 4), values / 4) < 1


@pytest.mark.parametrize("values", [RGB, GREY], ids=["rgb", "grey"])
def test_hot_pixels_and_marks_for_no_data_do_not_set_the_range(values):
    marks = {"f4": (60_000, -3.4e38, -9999), "i2": (-32768, 32767), "i4": (2**31 - 1,)}
    for dtype, gain in (("f4", 1), ("f4", 1e-5), ("f4", 1 / 255), ("i2", 4), ("i4", 4)):
        for mark, where in itertools.product(marks[dtype], (np.s_[9, 9], np.s_[5:30, 25:45])):
            stored, shown = values.astype(dtype) * gain, values.copy()
            stored[where], shown[where] = mark, 255 * (mark > 0)
            assert error(tiff(stored), shown) < 1, (dtype, gain, mark, where)


@pytest.mark.parametrize("values", [RGB, GREY], ids=["rgb", "grey"])
def test_samples_that_fill_little_of_their_range(values):
    for spare in (0, 2, 4):
        files = [tiff(values.astype(dtype) << spare) for dtype in ("u2", "i2", "i4")]
        files.append(imagecodecs.png_encode(values.astype("u2") << spare))
        for opaque in (65535, 255 << spare):
            alpha = np.full_like(GREY, opaque, "u2")
            files.append(imagecodecs.png_encode(np.dstack([values.astype("u2") << spare, alpha])))
        assert [error(photo, values) for photo in files] == [0] * 6
    assert error(tiff(values.astype("f4") * 1e-5), values) == 0
    dark = values.astype("u2") * 17
    assert error(tiff(dark), dark >> 8) == error(imagecodecs.png_encode(dark), dark >> 8) == 0


def test_a_repair_keeps_an_orientation_from_anywhere():
    xmp, exif, shown = '<x tiff:Orientation="6"/>', TURNED.tobytes(), np.rot90(RGB, -1)
    assert error(saved(RGB, "JPEG", xmp=xmp.encode())[:-2] + b"\xff\xc0\0\4ab", shown) < 3
    whole, huge = saved(RGB, "PNG"), zlib.compress(b"ab" * 700_000)
    for text in (
        f"tEXtRaw profile type exif\0\nexif\n9\n{exif.hex()}",
        f"iTXtXML:com.adobe.xmp\0\0\0\0\0{xmp}",
    ):
        assert error(whole[:33] + chunk(text.encode()) + chunk(b"zTXta\0\0" + huge) + whole[33:], shown) == 0
    assert error(whole[:33] + chunk(b"zTXtRaw profile type exif\0\0" + huge) + whole[33:], RGB) == 0


def test_a_jpeg_may_start_untidily():
    whole = saved(RGB, "JPEG")
    for start in (b"\r\n\xff\xd8", b"\xff\xd8\0\0", b"\xff\xd8\xff\xd8"):
        assert is_picture(io.BytesIO(start + whole[2:]))
        assert error(start + whole[2:], decode(whole)) == 0


def test_linear_light_gets_its_curve():
    assert error(tiff(LINEAR, iccprofile=profile(1.0)), RGB) < 1
    assert error(tiff(deepen(RGB, "f4"), iccprofile=profile(2.2)), RGB) < 3
    assert error(imagecodecs.rgbe_encode(LINEAR), RGB) < 2
    layered = photoshop(RGB, 3, 32, resources=[(1039, profile(1.0))])
    assert error(layered[: -LINEAR.nbytes] + np.moveaxis(LINEAR, 2, 0).astype(">f4").tobytes(), RGB) < 1


def test_rarer_tiffs():
    for bits in (10, 12, 14):
        for values in (GREY, RGB):
            stored = deepen(values, "u2") >> 16 - bits
            assert error(tiff(stored, bitspersample=bits), values) == 0
    for stored in (GREY.astype("i4"), GREY.astype("i2") << 7, GREY.astype("u4") << 8):
        assert error(tiff(stored), GREY) == 0
    assert error(tiff(deepen(RGB, "u2") >> 4, compression="jpeg", bitspersample=12), RGB) < 3
    palette = RGB.reshape(-1, 3)[::9][:256]
    assert error(tiff(GREY, colormap=palette.T.astype("u2")), palette[GREY]) == 0


def test_lab():
    to_lab = ImageCms.buildTransform(*map(ImageCms.createProfile, ("sRGB", "LAB")), "RGB", "LAB")
    lab = np.dstack(to_lab.apply(Image.fromarray(RGB)).split())
    signed = lab ^ np.uint8([0, 128, 128])
    real = (lab - np.float32([0, 128, 128])) / np.float32([2.55, 1, 1])
    files = [tiff(values, photometric="cielab") for values in (signed, signed.astype("u2") << 8, real)]
    files += [tiff(lab, photometric="icclab"), photoshop(lab, 9), photoshop(lab, 9, 16)]
    assert max(error(photo, RGB) for photo in files) < 2


@pytest.mark.parametrize(("model", "colours"), [("grey", 1), ("rgb", 3), ("cmyk", 4)])
@pytest.mark.parametrize("extra", ["", "+alpha", "+spare"])
def test_every_layout_of_photoshop(model, colours, extra):
    stored, shown = stored_and_shown(model + extra, RGB)
    if model == "cmyk":
        stored[..., :4] ^= 255
    for layout in itertools.product((8, 16, 32), range(4), (1, 2)):
        photo = photoshop(stored, colours, *layout, [(1000, b"odd")], {"+alpha": -1}.get(extra, 1))
        assert error(photo, shown) < 0.5, layout


def test_photoshops_bitmaps_and_palettes():
    assert error(photoshop(RGB[..., 2:] < 99, 0, 1), 255 * (GREY >= 99)) == 0
    palette = RGB.reshape(-1, 3)[::9][:256]
    for version in (1, 2):
        assert (
            error(photoshop(RGB[..., 2:], 2, version=version, palette=palette.T.tobytes()), palette[GREY])
            == 0
        )


@pytest.mark.parametrize("model", ["grey", "rgb", "grey+alpha", "rgb+alpha"])
def test_jpeg_xl(model):
    stored, shown = stored_and_shown(model, RGB)
    for dtype, container in itertools.product(("u1", "u2"), (False, True)):
        photo = imagecodecs.jpegxl_encode(
            deepen(stored, dtype), effort=1, lossless=True, usecontainer=container
        )
        assert error(photo, shown) < 0.5


def test_jpeg_xl_that_is_lossy_linear_animated_or_was_a_jpeg():
    assert error(imagecodecs.jpegxl_encode(RGB, distance=1, effort=1), RGB) < 3
    assert error(imagecodecs.jpegxl_encode(LINEAR, effort=1, lossless=True), RGB) < 1
    assert error(imagecodecs.jpegxl_encode(np.stack([RGB, ~RGB]), effort=1, lossless=True), RGB) == 0
    assert (
        error(imagecodecs.jpegxl_encode(deepen(RGB, "u2") >> 4, effort=1, distance=1, bitspersample=12), RGB)
        < 3
    )
    assert error(imagecodecs.jpegxl_encode_jpeg(saved(RGB, "JPEG", exif=TURNED)), np.rot90(RGB, -1)) < 3


@pytest.mark.parametrize("kind", ["TGA", "PCX", "SGI", "DDS", "ICO"])
def test_old_formats(kind):
    assert error(saved(RGB, kind, sizes=[(15, 10), (60, 40)]), RGB) == 0


def test_a_raw_shows_its_preview():
    preview = drawing((240, 160))
    assert error(dng(preview), preview) < 2
    assert error(dng(preview, orientation=6), np.rot90(preview, -1)) < 2


def test_what_would_be_another_picture_is_refused():
    zipped = tiff(NOISE, compression="zlib")
    refused = [
        (dng(None), "camera raw"),
        (photoshop(RGB, 3, resources=[(1057, b"\0\0\0\1\0")]), "Maximize Compatibility"),
        (tiff(np.full((9, 9), np.nan, "f4")), "damaged"),
        (tiff(deepen(RGB, "f4").byteswap()), "make no sense"),
        (imagecodecs.jpeg8_encode(RGB.astype("u2"), lossless=True, bitspersample=9), "FFmpeg"),
        (tiff(GREY.astype("c8")), "TIFF with rare"),
        (zipped[:5000] + bytes(99) + zipped[5099:], "damaged"),
        (tiff(deepen(RGB, "f4"))[:-999], "cut short"),
        (imagecodecs.jpegxl_encode(NOISE, effort=1)[:-999], "damaged"),
        (b"v/1\1" + bytes(99), "OpenEXR"),
        *((photoshop(NOISE, 3, 16, compression)[:-999], "damaged") for compression in range(4)),
    ]
    for photo, message in refused:
        with pytest.raises(EvitError, match=message):
            decode(photo)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_each_decoder_takes_the_limit_from_the_header():
    def resized(photo, form, old, side=16_000):
        assert struct.pack(form, *old) in photo
        return photo.replace(struct.pack(form, *old), struct.pack(form, *(side for _ in old)))

    deep = deepen(RGB, "u2") >> 4
    png = saved(RGB, "PNG")
    huge_png = png[:8] + chunk(resized(png[12:29], ">II", (60, 40))) + png[33:]
    icon = saved(RGB, "ICO", sizes=[(60, 40)])
    floats = tiff(deepen(RGB, "f4"), tile=(48, 48))
    files = [
        resized(imagecodecs.jpeg8_encode(deep, bitspersample=12), ">HH", (40, 60)),
        resized(imagecodecs.jpegls_encode(RGB), ">HH", (40, 60)),
        resized(tiff(deep, compression="jpeg", bitspersample=12), ">HH", (40, 60)),
        resized(resized(floats, "<I", (60,)), "<I", (40,)),
        resized(floats, "<I", (48,)),
        resized(photoshop(RGB, 3, 16), ">II", (40, 60)),
        resized(saved(RGB, "TGA"), "<HH", (60, 40)),
        huge_png[:33] + chunk(b"gAMAx") + huge_png[33:],
        icon[: icon.index(b"\x89PNG")] + huge_png,
        imagecodecs.rgbe_encode(LINEAR).replace(b"-Y 40 +X 60", b"-Y 16000 +X 16000"),
        # Not small, a height in 18 bits, and square.
        b"\xff\x0a" + (2 << 1 | 15_999 << 3 | 1 << 21 | 1 << 24).to_bytes(4, "little"),
    ]
    for photo in files:
        with pytest.raises(EvitError, match="250 megapixels"):
            decode(photo)


def test_pictures_are_known_though_nothing_decodes_them():
    pictures = [
        photoshop(RGB, 3, 16)[:30],
        dng(None),
        saved(RGB, "ICO"),
        saved(RGB, "WEBP")[:20],
        b"\0\0\0\x18ftypcrx \0\0\0\1crx isom" + bytes(40) + b"CNCVCanonCR3_001",
        *(
            b"FUJIFILMCCD-RAW",
            b"IIRO\x08\0\0\0",
            b"MM\0+",
            b"v/1\1",
            b"\xff\x0a",
            b"gimp xcf v011",
            b"#?RADIANCE\n",
        ),
    ]
    others = [
        *(b"\0\0\0\x18ftyp" + brand + bytes(50) for brand in (b"isom", b"qt  ", b"mp42", b"M4A ")),
        b"\0\0\0\x18ftypcrx \0\0\0\1crx isom" + bytes(40) + b"CNCVCanonCRM0001",
        *(
            b"RIFF1234AVI LIST",
            b"\0\0\1\xba",
            b"\0\0\1\0" + bytes(40),
            b"\xff\xfb\x90",
            b"%PDF-1.7",
            b"PK\3\4",
        ),
        *(
            b"<svg/>",
            b"<?xpacket begin",
            b"BMW notes\n" * 9,
            b"\n\nnotes",
            b"PF\nnotes",
            b"icns are icons",
            b"",
        ),
    ]
    assert [start for start in pictures + others if is_picture(io.BytesIO(start))] == pictures
    assert all(is_named_as_picture(f"a.{suffix}") for suffix in ("PSD", "psb", "tga", "exr", "ico", "CR3"))
    assert not any(
        is_named_as_picture(f"a.{suffix}") for suffix in ("xmp", "mov", "pdf", "svg", "hdr", "aae")
    )


def test_ordinary_pictures_import_no_second_decoder(tmp_path):
    for kind in ("JPEG", "PNG", "TIFF"):
        (tmp_path / kind).write_bytes(saved(RGB, kind))
    program = """import pathlib, sys
from evit_jax.jpeg.rendition import decode
for path in pathlib.Path(sys.argv[1]).iterdir(): decode(path.read_bytes())
print([name for name in sys.modules if name.endswith(("jpeg.decoders", "imagecodecs", "tifffile"))])"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "[]\n"


@pytest.mark.parametrize("name", ["0_4.jpg", "58_5873.jpg"])
def test_the_two_incomplete_photos_of_corel10k_stay_in_the_benchmark(shared_data, name):
    assert decode((shared_data("corel10k") / "images" / name).read_bytes()).size == (187, 126)
