"""A self-contained HTML page, without scripts or external resources, and its embedded figures."""

import base64
import io
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import jinja2
import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from lightloom._errors import escape_controls

PHOTONIC_COLOUR = "#1f5fb0"
CLASSICAL_COLOUR = "#d9822b"
EMPTY_CELL = "–"
_MAX_LABEL_LENGTH = 18


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1
    """The number of leading columns that are left-aligned. The others hold numbers."""
    highlighted_rows: Collection[int] = ()
    """The indices of the rows that start a group."""


@dataclass(frozen=True)
class EmbeddedImage:
    data_uri: str
    caption: str
    is_scrollable: bool = False
    """Whether it keeps its size, and scrolls, on a narrower page."""


type Block = str | Table | EmbeddedImage
"""A paragraph, a table or an image. Consecutive images share a line if they fit."""


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


def render_page(title: str, sections: Sequence[Section]) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape_controls(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(title=title, sections=sections).encode()


def create_figure(width: float, height: float) -> Figure:
    """Create a figure of this size in inches, outside pyplot. The page is about 12 inches wide."""
    return Figure((width, height), layout="constrained")


def embed_svg(figure: Figure, caption: str) -> EmbeddedImage:
    buffer = io.BytesIO()
    # Text is not converted to paths, so the browser renders scripts that matplotlib's font lacks.
    svg_settings = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lightloom"})
    with svg_settings, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return EmbeddedImage(_encode_data_uri("svg+xml", buffer), caption)


def embed_png(figure: Figure, caption: str) -> EmbeddedImage:
    """Embed a diagram of thousands of shapes in few colours, at a tenth of its size as SVG."""
    true_colour = io.BytesIO()
    figure.savefig(true_colour, format="png", dpi=96, pil_kwargs={"compress_level": 1})
    paletted = io.BytesIO()
    image = Image.open(true_colour).convert("RGB")
    image.quantize(64, Image.Quantize.MAXCOVERAGE).save(paletted, "png")
    return EmbeddedImage(_encode_data_uri("png", paletted), caption, is_scrollable=True)


def format_label(text: str) -> str:
    """Truncate a user's text for a plot, and stop matplotlib from parsing it as mathtext."""
    text = escape_controls(text)
    if len(text) > _MAX_LABEL_LENGTH:
        text = f"{text[: _MAX_LABEL_LENGTH - 1]}…"
    return text.replace("$", r"\$")


def format_number(value: float | None, decimals: int = 0) -> str:
    return EMPTY_CELL if value is None else f"{value:,.{decimals}f}"


def format_percentage(fraction: float, error: float | None = None) -> str:
    """Format a fraction in percent without the sign, as "91.2" or "91.2 ± 0.4"."""
    return f"{100 * fraction:.1f}" + ("" if error is None else f" ± {100 * error:.1f}")


def _encode_data_uri(subtype: str, buffer: io.BytesIO) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(buffer.getvalue()).decode()}"
