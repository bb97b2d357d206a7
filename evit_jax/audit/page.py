"""An audit as one HTML page."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from evit_base.errors import EvitError
from evit_base.outputs import PRIVATE, check_page
from evit_jax.audit.attacks import Sample, outline
from evit_jax.audit.audit import Audit, colour_histograms, pixels
from evit_jax.evaluation.pages import image_uri, write_page
from evit_jax.jpeg.header import SCHEMES

_EXAMPLES, _BEST = 8, 4
_CHANNEL_COLOURS = ("#c62828", "#2e7d32", "#1565c0")


def check_page_path(path: str | Path) -> None:
    """Refuses a name that is not a page's, a file that evit did not write, and a folder that is read-only."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise EvitError(f"{path} is no name for the page: give a file that ends in .html")
    check_page(path)


def write_audit_page(audit: Audit, path: str | Path) -> None:
    """Saves the figures, with pictures. Only its owner may read the page, which shows plain photos."""
    check_page_path(path)
    layouts = [*map(_outline_uri, audit.layouts[:_EXAMPLES]), *[None] * _EXAMPLES]
    examples = [_example(*pair) for pair in zip(audit.examples[:_EXAMPLES], layouts, strict=False)]
    first = audit.examples[0]
    jpegs = {"plain": first.plain.jpeg(), **{scheme: first.schemes[scheme].jpeg for scheme in SCHEMES}}
    write_page(
        path,
        "What the server can learn from these photos",
        (Path(__file__).parent / "templates" / "audit.html").read_text("utf-8"),
        mode=PRIVATE,
        **audit.figures,
        examples=examples,
        best_layouts=[_example(one, _outline_uri(drawn)) for one, drawn in audit.best_layouts[:_BEST]],
        histograms={name: _histogram_uri(jpeg) for name, jpeg in jpegs.items()},
    )


def _example(sample: Sample, layout: str | None) -> dict[str, object]:
    portrait = sample.plain.portrait
    return {
        "name": sample.name,
        "plain": image_uri(sample.plain.jpeg()),
        "cipher": {scheme: image_uri(one.jpeg) for scheme, one in sample.schemes.items()},
        "outline": {
            name: _outline_uri(outline(one.lengths, portrait)) for name, one in sample.schemes.items()
        },
        "layout": layout,
    }


def _png_uri(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return image_uri(file.getvalue())


def _outline_uri(values: np.ndarray) -> str:
    image = Image.fromarray((255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8))
    return _png_uri(image.resize((8 * image.width, 8 * image.height), Image.Resampling.NEAREST))


def _histogram_uri(jpeg: bytes) -> str:
    width, height, margin = 768, 300, 12
    image = Image.new("RGB", (width + 2 * margin, height + 2 * margin), "#f3f5f8")
    roots = np.sqrt(colour_histograms(pixels(jpeg, "RGB")))
    across = margin + np.linspace(0, width, 256)
    for channel, colour in zip(roots / roots.max(), _CHANNEL_COLOURS, strict=True):
        points = np.stack([across, margin + height * (1 - channel)], axis=1)
        ImageDraw.Draw(image).line(points.ravel().tolist(), colour, 2)
    return _png_uri(image)
