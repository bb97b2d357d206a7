"""The JPEG preview in a camera's raw file, which LibRaw finds. It is what viewers show first."""

import io
import warnings

import rawpy
from PIL import Image

from evit_jax.jpeg.decoders import jpeg
from evit_jax.jpeg.formats import UnreadKind

# The warning is of OpenMP, which LibRaw uses only to develop the sensor's data.
warnings.filterwarnings("ignore", "rawpy is being used in a process created by multiprocessing")


def read(photo: bytes) -> Image.Image:
    try:
        with rawpy.imread(io.BytesIO(photo)) as raw:
            preview = raw.extract_thumb()
    except rawpy.LibRawError:
        preview = None
    if preview is None or not isinstance(preview.data, bytes):
        raise UnreadKind("camera raw in which no preview was found")
    # LibRaw gives a preview that has no EXIF one with the camera's orientation.
    return jpeg.read(preview.data)
