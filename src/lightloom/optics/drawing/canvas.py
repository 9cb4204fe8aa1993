"""Drawing primitives, batched so that matplotlib renders each style in one call.

Text is drawn as glyph outlines in data coordinates, so it scales with the diagram on any axes.
"""

import io
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import Collection, LineCollection, PathCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from numpy.typing import ArrayLike

from lightloom.optics.files import check_path, write_file

_FONT_SIZE = 0.36  # In units of the distance between neighbouring modes.
CHARACTER_WIDTH = 0.602 * _FONT_SIZE
_SCREEN_DPI = 96
_SHADING_COLOUR = "#7e57c2"


class DiagramFigure(Figure):
    """A figure that is saved atomically, and that a notebook shows without pyplot."""

    def savefig(self, fname: Any, **options: Any) -> None:
        """Save as `Figure.savefig` does, but expand `~` and never leave a partial file."""
        if not isinstance(fname, str | os.PathLike):
            return super().savefig(fname, **options)
        path = check_path(fname)
        if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
            return super().savefig(path, **options)
        image_format = options.pop("format", None) or path.suffix.removeprefix(".")
        if not image_format:
            image_format = matplotlib.rcParams["savefig.format"]
            path = path.with_name(f"{path.name.rstrip('.')}.{image_format}")
        buffer = io.BytesIO()
        super().savefig(buffer, format=image_format, **options)
        write_file(path, buffer.getvalue(), overwrite=True)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return render_png(self)


def render_png(figure: Figure) -> tuple[bytes, dict[str, int]]:
    """Return an image and its display width, as IPython's `_repr_png_` protocol expects."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=1.5 * _SCREEN_DPI, pil_kwargs={"compress_level": 3})
    return buffer.getvalue(), {"width": round(figure.get_figwidth() * _SCREEN_DPI)}


class Canvas:
    """Collects primitives and renders them back to front: shading, lines, polygons, text."""

    def __init__(self) -> None:
        self._shading: list[ArrayLike] = []
        self._lines: dict[str, list[ArrayLike]] = defaultdict(list)
        self._polygons: dict[tuple[str, str], list[ArrayLike]] = defaultdict(list)
        self._glyphs: dict[str, list[Path]] = defaultdict(list)

    def add_shading(self, vertices: ArrayLike) -> None:
        self._shading.append(vertices)

    def add_line(self, points: ArrayLike, colour: str) -> None:
        self._lines[colour].append(points)

    def add_polygon(self, vertices: ArrayLike, face_colour: str, edge_colour: str) -> None:
        self._polygons[face_colour, edge_colour].append(vertices)

    def add_text(self, text: str, x: float, y: float, colour: str, align: float = 0.5) -> None:
        """Add `text` with its left end (`align` 0), centre (0.5) or right end (1) at `x`."""
        baseline = y - 0.35 * _FONT_SIZE
        for index, character in enumerate(text.replace("-", "−")):
            if character != " ":
                glyph = _get_glyph(character)
                origin = (x + (index - align * len(text)) * CHARACTER_WIDTH, baseline)
                self._glyphs[colour].append(Path(np.add(glyph.vertices, origin), glyph.codes))

    def render(self, ax: Axes, line_width: float) -> None:
        # Antialiasing would show seams between the columns of a frame.
        shading = PolyCollection(
            self._shading, facecolors=_SHADING_COLOUR, alpha=0.13, linewidths=0, antialiaseds=False
        )
        collections: list[Collection] = [shading]
        collections += [
            LineCollection(
                lines, colors=colour, linewidths=line_width, capstyle="round", snap=False
            )
            for colour, lines in self._lines.items()
        ]
        collections += [
            PolyCollection(
                polygons, facecolors=face, edgecolors=edge, linewidths=0.8 * line_width, snap=False
            )
            for (face, edge), polygons in self._polygons.items()
        ]
        collections += [
            PathCollection(glyphs, facecolors=colour, linewidths=0, snap=False)
            for colour, glyphs in self._glyphs.items()
        ]
        for collection in collections:
            collection.set_zorder(2)
            ax.add_collection(collection, autolim=False)


def build_rectangle(
    left: float, right: float, bottom: float, top: float
) -> Sequence[tuple[float, float]]:
    return [(left, bottom), (right, bottom), (right, top), (left, top)]


@cache
def _get_glyph(character: str) -> Path:
    font = FontProperties(family=["DejaVu Sans Mono"])  # Bundled with matplotlib.
    return TextPath((0, 0), character, size=_FONT_SIZE, prop=font, usetex=False)
