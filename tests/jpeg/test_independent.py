"""Renditions agree with what FFmpeg decodes, which shares no JPEG, TIFF, PNG or Photoshop code with us.

Run with -s, each test prints its differences, which docs/photos.md sums up.
"""

import io
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image, ImageCms, UnidentifiedImageError

from evit_base.errors import EvitError
from evit_jax.jpeg.rendition import decode, resize
from tests.jpeg.deep_files import drawing, photoshop, saved, stored_and_shown, tiffs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("ffmpeg") and shutil.which("djpeg")), reason="needs ffmpeg and djpeg"
    ),
]
RGB = drawing((240, 160))
# FFmpeg takes the first one's RGB for YCbCr, and scales up the second one's colours differently.
NOT_FOR_FFMPEG = ("weird_sampling_2.jpeg", "baseline_32x32x8_ycbcr_2x2_2x1_1x2_interleaved.jpg")


@pytest.fixture
def ffmpeg(tmp_path):
    """Converts a picture, by default to PNG. Returns nothing if FFmpeg has a complaint."""

    def convert(photo, output="-pix_fmt rgba -c:v png -compression_level 0"):
        # It knows a TGA, and a JPEG that is bare or rare, only by name.
        path = tmp_path / ("in.jpg" if photo.startswith(b"\xff\xd8") else "in.tga" if photo[0] == 0 else "in")
        path.write_bytes(photo)
        command = [
            "ffmpeg",
            "-v",
            "error",
            "-i",
            path,
            "-sws_flags",
            "accurate_rnd+full_chroma_int",
        ]
        result = subprocess.run(
            [*command, "-frames:v", "1", *output.split(), "-f", "image2", "-"], capture_output=True
        )
        return b"" if result.returncode or result.stderr else result.stdout

    return convert


def djpeg(photo):
    return subprocess.run(["djpeg"], input=photo, capture_output=True).stdout


def gap(photo, reference):
    """The mean difference between the renditions' pixels, of 255."""
    theirs = Image.open(io.BytesIO(reference)).convert("RGBA")
    theirs = Image.alpha_composite(Image.new("RGBA", theirs.size, "white"), theirs).convert("RGB")
    # FFmpeg and djpeg leave a colour profile unapplied.
    with suppress(UnidentifiedImageError):
        stored = Image.open(io.BytesIO(photo), formats=["JPEG"])
        if stored.mode == "RGB" and (profile := stored.info.get("icc_profile")):
            theirs = ImageCms.profileToProfile(theirs, io.BytesIO(profile), ImageCms.createProfile("sRGB"))
    return np.abs(np.asarray(resize(decode(photo)), float) - np.asarray(resize(theirs))).mean()


def check(title, gaps, limit):
    values = list(gaps.values())
    print(f"\n{title}: {len(values)} files, median {np.median(values):.2f}, most {max(values):.2f}")
    assert not {name: value for name, value in gaps.items() if value > limit}


def test_the_variety_of_jpegs(shared_data, ffmpeg):
    by_ffmpeg, by_djpeg, unread = {}, {}, []
    for path in sorted(shared_data("jpeg-variety").glob("*/*.[jm]p*")):
        photo = path.read_bytes()
        try:
            whole = decode(photo)
        except EvitError:
            unread.append(path.name)
            continue
        if path.name not in NOT_FOR_FFMPEG and (reference := ffmpeg(photo)):
            by_ffmpeg[path.name] = gap(photo, reference)
        else:
            by_djpeg[path.name] = gap(photo, djpeg(photo))
        # A picture that is all mid-grey cannot be told from one whose data is missing.
        if photo.endswith(b"\xff\xd9") and "zero_coefficients" not in path.name:
            assert decode(photo[:-2]).tobytes() == whole.tobytes(), path.name
    assert unread == ["baseline_32x32x8_dnl.jpg"]
    assert len(by_ffmpeg) >= 65
    check("djpeg", by_djpeg, 3)
    check("FFmpeg", by_ffmpeg, 3)


def test_files_that_others_wrote(ffmpeg):
    source = saved(RGB, "PNG")
    outputs = [
        *(f"-c:v tiff -pix_fmt {form} -compression_algo raw" for form in ("yuv420p", "yuv422p", "rgba64le")),
        *(f"-c:v ljpeg -strict -1 -pix_fmt {form}" for form in ("yuvj444p", "yuvj420p")),
        *(f"-c:v jpegls -pix_fmt {form}" for form in ("rgb24", "gray16le")),
        *(f"-c:v {codec} -pix_fmt rgb48be" for codec in ("png", "ppm", "sgi -rle 0")),
        *(f"-c:v {codec}" for codec in ("targa", "pcx", "sunrast")),
    ]
    check(
        "written by FFmpeg", {name: gap(photo := ffmpeg(source, name), ffmpeg(photo)) for name in outputs}, 3
    )
    large = saved(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8), "PPM")
    arithmetic = subprocess.check_output(["cjpeg", "-arithmetic", "-quality", "95"], input=large)
    assert len(arithmetic) > 1 << 16
    assert gap(arithmetic, djpeg(arithmetic)) < 1


def test_deep_files(ffmpeg):
    # FFmpeg takes deep CMYK for RGBA, and reads no floats.
    models = ("grey", "negative", "rgb", "grey+alpha", "rgb+alpha")
    files = {name: photo for name, photo, _ in tiffs(RGB, models, ("u2",), ("plain", "zip"))}
    for bits, compression in ((8, 0), (8, 1), (16, 0), (16, 1)):
        for model, colours in (("grey", 1), ("rgb", 3), ("grey+alpha", 1), ("rgb+alpha", 3)):
            stored, _ = stored_and_shown(model, RGB)
            files[f"{model} {bits} {compression}"] = photoshop(stored, colours, bits, compression)
    gaps = {name: gap(photo, reference) for name, photo in files.items() if (reference := ffmpeg(photo))}
    assert len(gaps) >= 40
    check("deep", gaps, 3)
