"""Matplotlib diagrams. Coordinates are in units of the distance between neighbouring modes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightloom import _checks
from lightloom.optics.analysis import count_gates
from lightloom.optics.drawing.canvas import CHARACTER_WIDTH, Canvas, DiagramFigure, build_rectangle
from lightloom.optics.drawing.layout import Symbol, build_columns, wrap_columns
from lightloom.optics.gates import Gate

MAX_DRAWN_MODES = 256
MAX_DRAWN_GATES = 20_000

# Face and edge colours by `Symbol.source`. Colour-blind readers can tell blue from orange.
SOURCE_COLOURS = {
    "fixed": ("#eceff1", "#607d8b"),
    "trained": ("#cfe4fa", "#1565c0"),
    "data": ("#ffe0b2", "#e65100"),
}
_TEXT_COLOUR = "#1c252b"
_WIRE_COLOUR = "#455a64"
_FRAME_COLOUR = "#5e35b1"
_DETECTOR_COLOURS = ("#d9ccf0", _FRAME_COLOUR)
_INJECTION_COLOURS = ("#dcedc8", "#33691e")

_INCHES_PER_UNIT = 0.32
_WIRE_MARGIN = 0.3  # The bare wire at each end of a row.
_MIN_WIDTHS = {"splitter": 0.95, "box": 1.4, "source": 1.15, "detector": 1.0}
_SHAPES_IN_LEGEND = ("splitter", "phase", "box")

# Curves, sampled along a parameter that runs from 0 to 1.
_CURVE_PARAMETER = np.linspace(0, 1, 21)
_S_BEND = (1 - np.cos(np.pi * _CURVE_PARAMETER)) / 2
_COUPLER_BEND = np.sin(np.pi * _CURVE_PARAMETER) ** 2
_SEMICIRCLE_ANGLES = np.pi * (_CURVE_PARAMETER - 0.5)


class BoundingBox(NamedTuple):
    """For a symbol, the edges of its column and the heights of its last and first wire."""

    left: float
    right: float
    bottom: float
    top: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.top - self.bottom

    @property
    def centre(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2


def draw_circuit(
    mode_count: int,
    gates: Sequence[Gate],
    state: Sequence[int] | None,
    ax: Axes | None,
    width: float | None,
) -> Figure:
    """Validate the arguments of `Circuit.draw`, and draw the diagram."""
    if state is not None:
        state = _checks.check_integers("state", state)
        if len(state) != mode_count:
            raise ValueError(
                f"state must hold {mode_count} counts, one for each mode, got {len(state)}"
            )
    if not isinstance(ax, Axes | None):
        raise TypeError(f"ax must be a matplotlib Axes, got {_checks.format_type(ax)}")
    width = math.inf if width is None else _checks.check_finite("width", width)
    if width < 2:
        raise ValueError(f"width must be at least 2 inches, got {width}")
    gate_count = count_gates(gates)
    if gate_count > MAX_DRAWN_GATES or mode_count > MAX_DRAWN_MODES:
        raise ValueError(
            f"draw() takes up to {MAX_DRAWN_MODES} modes and {MAX_DRAWN_GATES:,} gates, "
            f"got {mode_count} and {gate_count:,}: use to_text()"
        )

    canvas = Canvas()
    columns = build_columns(mode_count, gates)
    bounds = _draw_rows(canvas, mode_count, columns, state, width / _INCHES_PER_UNIT)
    if ax is None:
        ax = _create_axes(bounds)
    figure = ax.get_figure(root=True)
    if figure is None:
        raise ValueError("ax must belong to a figure, but it was removed from its own")
    ax.set(xlim=(bounds.left, bounds.right), ylim=(bounds.bottom, bounds.top), aspect="equal")
    ax.set_axis_off()
    pixels_per_unit = min(ax.bbox.width / bounds.width, ax.bbox.height / bounds.height)
    canvas.render(ax, line_width=pixels_per_unit / figure.dpi / _INCHES_PER_UNIT)
    return figure


def _create_axes(bounds: BoundingBox) -> Axes:
    size = (bounds.width * _INCHES_PER_UNIT, bounds.height * _INCHES_PER_UNIT)
    figure = DiagramFigure(figsize=size, dpi=150, facecolor="white")
    figure.set_layout_engine("none")  # The axes fill the figure, whatever the user's style is.
    return figure.add_axes((0, 0, 1, 1))


def _draw_rows(
    canvas: Canvas,
    mode_count: int,
    columns: Sequence[Sequence[Symbol]],
    state: Sequence[int] | None,
    max_width: float,
) -> BoundingBox:
    """Draw the wrapped rows and the legend, and return the bounds of the whole diagram."""
    kets = [f" |{count}⟩" for count in state] if state else [""] * mode_count
    ket_width = max(map(len, kets))
    left = -0.45 - CHARACTER_WIDTH * (len(str(mode_count - 1)) + ket_width)
    widths = [max(map(_compute_width, symbols)) for symbols in columns]
    rows = wrap_columns(widths, max_width + left - 2 * _WIRE_MARGIN - 0.5)
    top = 0.0
    right = 0.0
    for row in rows:
        row_widths = [_WIRE_MARGIN, *widths[row.start : row.stop], _WIRE_MARGIN]
        edges = [0.0, *np.cumsum(row_widths).tolist()]
        for index, symbols in enumerate([[], *columns[row.start : row.stop], []]):
            box = BoundingBox(edges[index], edges[index + 1], top - mode_count + 1, top)
            _draw_column(canvas, symbols, box)
        for mode in range(mode_count):
            ket = kets[mode].rjust(ket_width) if row is rows[0] else ""
            canvas.add_text(str(mode) + " " * len(ket), -0.15, top - mode, _WIRE_COLOUR, align=1)
            canvas.add_text(ket, -0.15, top - mode, _TEXT_COLOUR, align=1)
            if row is not rows[-1]:
                canvas.add_text("»", edges[-1] + 0.08, top - mode, _WIRE_COLOUR, align=0)
        top = top - mode_count - 0.8
        right = max(right, edges[-1] + 0.5)

    sources = {
        symbol.source
        for symbols in columns
        for symbol in symbols
        if symbol.label and symbol.shape in _SHAPES_IN_LEGEND
    }
    if sources <= {"fixed"}:
        return BoundingBox(left, right, top + 1.1, 0.8)
    legend_right = _draw_legend(canvas, sources, top + 0.8)
    return BoundingBox(left, max(right, legend_right), top + 0.3, 0.8)


def _draw_legend(canvas: Canvas, sources: set[str], y: float) -> float:
    """Draw a colour sample for each of `sources`, and return the legend's right edge."""
    x = 0.0
    for source, colours in SOURCE_COLOURS.items():
        if source in sources:
            canvas.add_polygon(build_rectangle(x, x + 0.3, y - 0.15, y + 0.15), *colours)
            canvas.add_text(source, x + 0.45, y, _WIRE_COLOUR, align=0)
            x += 0.9 + CHARACTER_WIDTH * len(source)
    return x


def _draw_column(canvas: Canvas, symbols: Sequence[Symbol], box: BoundingBox) -> None:
    curved_modes = {
        mode
        for symbol in symbols
        if symbol.shape in ("splitter", "crossing")
        for mode in symbol.modes
    }
    for mode in range(round(box.height) + 1):
        if mode not in curved_modes:
            y = box.top - mode
            canvas.add_line([(box.left, y), (box.right, y)], _WIRE_COLOUR)
    for symbol in symbols:
        symbol_box = box._replace(top=box.top - symbol.modes[0], bottom=box.top - symbol.modes[-1])
        _DRAW_FUNCTIONS[symbol.shape](canvas, symbol, symbol_box)


def _compute_width(symbol: Symbol) -> float:
    if symbol.shape == "crossing":
        max_distance = max(abs(target - index) for index, target in enumerate(symbol.order))
        return min(0.9 + 0.35 * max_distance, 4.0)
    return max(_MIN_WIDTHS.get(symbol.shape, 0.0), CHARACTER_WIDTH * len(symbol.label) + 0.34)


def _draw_label(
    canvas: Canvas,
    symbol: Symbol,
    box: BoundingBox,
    half_height: float = 0.25,
    min_half_width: float = 0.0,
) -> None:
    x, y = box.centre
    half_width = max(min_half_width, CHARACTER_WIDTH * len(symbol.label) / 2 + 0.1)
    outline = build_rectangle(x - half_width, x + half_width, y - half_height, y + half_height)
    canvas.add_polygon(outline, *SOURCE_COLOURS[symbol.source])
    canvas.add_text(symbol.label, x, y, _TEXT_COLOUR)


def _draw_splitter(canvas: Canvas, symbol: Symbol, box: BoundingBox) -> None:
    """Draw a directional coupler: two waveguides that bend towards each other."""
    x, y = box.centre
    half_width = _compute_width(symbol) / 2
    xs = [box.left, *(x + half_width * (2 * _CURVE_PARAMETER - 1)), box.right]
    bend = np.pad(0.44 * _COUPLER_BEND, 1)
    canvas.add_line(np.column_stack([xs, box.top - bend]), _WIRE_COLOUR)
    canvas.add_line(np.column_stack([xs, box.bottom + bend]), _WIRE_COLOUR)
    if symbol.label:
        _draw_label(canvas, symbol, box)
    else:
        outline = build_rectangle(x - 0.13, x + 0.13, y - 0.05, y + 0.05)
        canvas.add_polygon(outline, _WIRE_COLOUR, _WIRE_COLOUR)


def _draw_crossing(canvas: Canvas, symbol: Symbol, box: BoundingBox) -> None:
    xs = box.left + box.width * _CURVE_PARAMETER
    for index, target in enumerate(symbol.order):
        ys = box.top - index - (target - index) * _S_BEND
        canvas.add_line(np.column_stack([xs, ys]), _WIRE_COLOUR)


def _draw_block(canvas: Canvas, symbol: Symbol, box: BoundingBox) -> None:
    _draw_label(canvas, symbol, box, half_height=box.height / 2 + 0.3, min_half_width=0.5)


def _draw_injection(canvas: Canvas, symbol: Symbol, box: BoundingBox) -> None:
    arc = _build_right_arc(symbol.label)
    canvas.add_polygon(np.concatenate([arc, -arc]) + box.centre, *_INJECTION_COLOURS)
    canvas.add_text(symbol.label, *box.centre, _TEXT_COLOUR)


def _draw_detector(canvas: Canvas, symbol: Symbol, box: BoundingBox) -> None:
    x, y = box.centre
    arc = _build_right_arc(symbol.label)
    half_width, half_height = arc.max(0)
    left_edge = [(-half_width, half_height), (-half_width, -half_height)]
    canvas.add_polygon(np.concatenate([arc, left_edge]) + box.centre, *_DETECTOR_COLOURS)
    canvas.add_text(symbol.label, x - 0.03, y, _TEXT_COLOUR)


def _build_right_arc(label: str) -> np.ndarray:
    """Return the semicircle that closes the right end of a label centred on the origin."""
    radius = 0.3
    offset = max(CHARACTER_WIDTH * len(label) / 2 + 0.14 - radius, 0)
    xs = offset + radius * np.cos(_SEMICIRCLE_ANGLES)
    return np.column_stack([xs, radius * np.sin(_SEMICIRCLE_ANGLES)])


def _draw_frame(canvas: Canvas, symbol: Symbol, box: BoundingBox) -> None:
    """Draw one column of the shading behind a branch. The first column has its condition."""
    left = box.left + (0.05 if symbol.shape == "open" else 0)
    right = box.left + 0.15 if symbol.shape == "close" else box.right
    canvas.add_shading(build_rectangle(left, right, box.bottom - 0.36, box.top + 0.54))
    canvas.add_text(symbol.label, left + 0.12, box.top + 0.29, _FRAME_COLOUR, align=0)


_DRAW_FUNCTIONS: dict[str, Callable[[Canvas, Symbol, BoundingBox], None]] = {
    "splitter": _draw_splitter,
    "phase": _draw_label,
    "crossing": _draw_crossing,
    "box": _draw_block,
    "source": _draw_injection,
    "detector": _draw_detector,
    "open": _draw_frame,
    "inside": _draw_frame,
    "close": _draw_frame,
}
