"""The shell of every HTML page: one file, with no scripts, that asks nothing of the network."""

import base64
import io
import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from evit_base.outputs import atomic_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TABLE = re.compile(r"(?s)<table\b.*?</table>")
_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("evit_jax.evaluation"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_page(title: str, body: str, /, **values: Any) -> str:
    """Fills the Jinja template `body` with `values`, escaping them, under the heading `title`.

    `body` is code: users' text goes in `values`. The shell styles tables (`number` cells align right),
    figures, a `grid` of thumbnails, `panels` of plots, and `note`, `good` and `bad` text. A table has
    at most one row of headings, and no merged cells, so that a phone can show it row by row.
    """
    shell = _environment.get_template("page.html")
    return _TABLE.sub(
        _with_headings, shell.render(values, title=title, page_body=_environment.from_string(body))
    )


def _with_headings(table: re.Match[str]) -> str:
    """Gives each cell its column's heading, for a phone to show with it where a row would not fit."""
    headings = [
        re.sub("<[^>]*>", "", text).strip() for text in re.findall(r"(?s)<th\b[^>]*>(.*?)</th>", table[0])
    ]
    if len(headings) < 3:
        return table[0]
    # The headings are escaped already, and every row has a cell for each.
    column = itertools.cycle(headings)
    return re.sub(r"<td\b", lambda _: f'<td data-heading="{next(column)}"', table[0])


def write_page(path: str | Path, title: str, body: str, /, *, mode: int = 0o666, **values: Any) -> None:
    """Saves `render_page`'s result."""
    page = render_page(title, body, **values)
    with atomic_file(Path(path), mode=mode) as file:
        # A file name that is not UTF-8 reaches us with lone surrogates.
        file.write(page.encode(errors="replace"))


def image_uri(data: bytes) -> str:
    """A PNG or JPEG file as the `src` of an image."""
    kind = "png" if data.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def figure_uri(figure: "Figure") -> str:
    """A Matplotlib figure as the `src` of an image."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=144, bbox_inches="tight", metadata={"Software": None})
    return image_uri(png.getvalue())
