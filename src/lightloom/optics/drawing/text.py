"""Text diagrams.

Each mode takes two lines: a gap, then its wire. A symbol's lines start at the gap above its first
mode.
"""

import math
from collections.abc import Sequence

from lightloom import _checks
from lightloom.optics.drawing.layout import Symbol, build_columns, wrap_columns
from lightloom.optics.gates import Gate

_MIN_WIDTH = 20


def render_text(mode_count: int, gates: Sequence[Gate], width: int | None) -> str:
    """Return the diagram of a circuit, wrapped at `width` characters."""
    max_width = math.inf if width is None else _checks.check_integer("width", width, _MIN_WIDTH)
    digit_count = len(str(mode_count - 1))
    margin = []
    for mode in range(mode_count):
        margin += [" " * (digit_count + 2), f"{mode:>{digit_count}} ─"]
    columns = [_render_column(symbols, mode_count) for symbols in build_columns(mode_count, gates)]
    rows = wrap_columns([len(column[0]) for column in columns], max_width - len(margin[0]) - 1)
    row_texts = []
    for row in rows:
        line_ends = ["", "─" if row is rows[-1] else "»"] * mode_count
        lines = zip(margin, *columns[row.start : row.stop], line_ends, strict=True)
        row_texts.append("\n".join("".join(line).rstrip() for line in lines).lstrip("\n"))
    return "\n\n".join(row_texts)


def _render_column(symbols: Sequence[Symbol], mode_count: int) -> list[str]:
    lines = [""] * (2 * mode_count)
    fill_characters = [" ", "─"] * mode_count
    for symbol in symbols:
        first_line = 2 * symbol.modes.start
        if symbol.shape in ("open", "inside"):
            fill_characters[first_line] = "╌"
        for index, line in enumerate(_render_symbol(symbol), first_line):
            lines[index] = line
    width = max(map(len, lines)) + 1
    return [line.ljust(width, fill) for line, fill in zip(lines, fill_characters, strict=True)]


def _render_symbol(symbol: Symbol) -> list[str]:
    line_count = 2 * len(symbol.modes) - 1  # From the first wire to the last.
    match symbol.shape:
        case "splitter":
            return ["", "┬", f"╳{symbol.label}", "┴"]
        case "phase":
            return ["", f"[{symbol.label}]"]
        case "source":
            return ["", symbol.label]
        case "detector":
            return ["", f"◗{symbol.label}"]
        case "box" if line_count == 1:
            return ["", f"┤{symbol.label}├"]
        case "box":
            content = [""] * line_count
            content[line_count // 2] = symbol.label
            return _render_box(content)
        case "crossing":
            content = [""] * line_count
            content[::2] = [f"→{symbol.modes.start + target}" for target in symbol.order]
            return _render_box(content)
        case "open":
            return [f"┌{symbol.label}", *"┆" * line_count]
        case "close":
            return ["┐", *"┆" * line_count]
        case _:  # Inside a frame, `_render_column` draws the top edge.
            return []


def _render_box(content: Sequence[str]) -> list[str]:
    width = max(map(len, content)) + 2
    lines = [""]
    for index, text in enumerate(content):
        lines.append(f"│{text:^{width}}│" if index % 2 else f"┤{text:^{width}}├")
    return lines
