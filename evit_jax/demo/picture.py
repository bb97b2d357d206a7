"""The demo's picture: each search as the server saw it, and as the owner sees it."""

import io
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps

from evit_base.atomic import PRIVATE, replace_file
from evit_base.guard import check_output
from evit_jax.jpeg.rendition import decode

SIGNATURE = {"Software": "evit demo"}

# The layout, in pixels.
_DPI = 100
_TILE = (192, 128)
_GAP = 10
_CAPTION = 26
_LEFT = 130
_ARROW = 44
_TOP = 128
_BETWEEN_SEARCHES = 22
_INK, _FAINT, _SERVER = "#1c2330", "#566072", "#e9ecf2"


class Tile(NamedTuple):
    """One image's `cipher` file and `plain` file, with a caption for each."""

    cipher: bytes
    cipher_caption: str
    plain: bytes
    plain_caption: str


def check_replaceable(path: Path) -> None:
    """Refuses a file that is not an earlier picture of the demo's, and a folder that is read-only."""

    def is_ours(path: Path) -> bool:
        with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as picture:
            return SIGNATURE.items() <= picture.info.items()
        return False

    check_output(path, (), is_ours, "was not made by the demo")


def draw(path: Path, searches: Sequence[Sequence[Tile]], about: str, *, results: int | None = None) -> None:
    """Writes a PNG. A search is the query's tile, and then the results', best first.

    Tiles after that many `results` are set apart, for comparison.
    """
    columns = max(map(len, searches))
    apart = 1 + results if results and columns > 1 + results else None

    def left_of(column: int) -> int:
        return _LEFT + column * (_TILE[0] + _GAP) + sum(_ARROW for gap in (1, apart) if gap and column >= gap)

    row = _TILE[1] + _CAPTION + _GAP
    width = left_of(max(5, columns)) + 2 * _GAP
    height = _TOP + len(searches) * (2 * row + _BETWEEN_SEARCHES)
    figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    axes.set_axis_off()

    def write(x: float, y: float, text: str, size: float, colour: str = _INK, weight: str = "normal") -> None:
        axes.text(x, y, text, size=size, color=colour, weight=weight, va="center", parse_math=False)

    def show(x: int, y: int, file: bytes, caption: str) -> None:
        picture = ImageOps.contain(_at_most_four_to_one(decode(file)), _TILE)
        left, top = x + (_TILE[0] - picture.width) // 2, y + (_TILE[1] - picture.height) // 2
        box = (left, left + picture.width, top + picture.height, top)
        axes.imshow(picture, extent=box, aspect="auto", interpolation="none", zorder=2)
        write(x, y + _TILE[1] + _CAPTION / 2, _short(caption), 9, _FAINT)

    write(2 * _GAP, 36, "Searching photos that stay encrypted", 18, weight="bold")
    write(2 * _GAP, 70, about, 11, _FAINT)
    write(left_of(0), _TOP - 16, "Query", 12, weight="bold")
    write(left_of(1), _TOP - 16, "Results, best first", 12, weight="bold")
    if apart:
        write(left_of(apart), _TOP - 16, "For comparison", 12, weight="bold")
    for number, tiles in enumerate(searches):
        server = _TOP + number * (2 * row + _BETWEEN_SEARCHES) + _GAP
        owner = server + row
        axes.add_patch(Rectangle((_GAP, server - _GAP), width - 2 * _GAP, row, color=_SERVER))
        write(2 * _GAP, server + _TILE[1] / 2, "The server\nsaw", 12)
        write(2 * _GAP, owner + _TILE[1] / 2 + _GAP / 2, "The owner\nsees", 12)
        write(left_of(0) + _TILE[0] + 14, server + _TILE[1] / 2, "→", 22, _FAINT)
        for column, tile in enumerate(tiles):
            show(left_of(column), server, tile.cipher, tile.cipher_caption)
            show(left_of(column), owner, tile.plain, tile.plain_caption)

    png = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(png, format="png", metadata=SIGNATURE)
    replace_file(path, png.getvalue(), PRIVATE)


def _at_most_four_to_one(picture: Image.Image) -> Image.Image:
    """A thin strip would shrink to no pixels at all."""
    width, height = picture.size
    return picture.crop((0, 0, min(width, 4 * height), min(height, 4 * width)))


def _short(caption: str) -> str:
    printable = "".join(letter if letter.isprintable() else "?" for letter in caption)
    return printable if len(printable) <= 24 else "…" + printable[-23:]
