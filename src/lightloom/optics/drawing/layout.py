"""The column and label of each gate in a diagram, shared by the text and figure renderers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from lightloom.optics.analysis import collect_weights, count_gates
from lightloom.optics.angles import Feature, Weight, fold_gain
from lightloom.optics.gates import (
    AngledGate,
    BeamSplitter,
    Detection,
    Gate,
    Injection,
    InputBlock,
    LinearGate,
    Permutation,
    PhaseShifter,
    walk_gates,
)

_MAX_PREVIEW_MODES = 32
_MAX_PREVIEW_GATES = 2_000


class Symbol(NamedTuple):
    """One element of a diagram.

    Attributes:
        shape: A gate's `shape`, "detector", or a column of the frame around a branch: "open",
            "inside" or "close".
        modes: The modes that it spans.
        label: Its text.
        source: Where its value comes from: "fixed", "trained" or "data".
        order: The targets of a permutation.
    """

    shape: str
    modes: range
    label: str = ""
    source: str = "fixed"
    order: tuple[int, ...] = ()


def is_previewable(mode_count: int, gates: Sequence[Gate]) -> bool:
    """Return whether a circuit is small enough for `print`, notebooks and reports to draw it."""
    return mode_count <= _MAX_PREVIEW_MODES and count_gates(gates) <= _MAX_PREVIEW_GATES


def build_columns(mode_count: int, gates: Sequence[Gate]) -> list[list[Symbol]]:
    """Assign each symbol to the leftmost free column. In a column, frames precede their content."""
    weight_indices = {weight: index for index, weight in enumerate(collect_weights(gates))}
    layout = DiagramLayout(mode_count, weight_indices)
    layout.add_gates(gates)
    return layout.columns


def wrap_columns(widths: Sequence[float], max_width: float) -> list[range]:
    """Split the columns into rows of similar width. Each row has at least one column."""
    row_count = len(_wrap_greedily(widths, max_width))
    balanced_width = sum(widths) / row_count + max(widths, default=0)
    return _wrap_greedily(widths, min(max_width, balanced_width))


def _wrap_greedily(widths: Sequence[float], max_width: float) -> list[range]:
    starts = [0]
    row_width = 0.0
    for column, width in enumerate(widths):
        if row_width and row_width + width > max_width:
            starts.append(column)
            row_width = 0.0
        row_width += width
    return [range(start, stop) for start, stop in pairwise([*starts, len(widths)])]


class DiagramLayout:
    """Accumulates `columns` of symbols from left to right."""

    def __init__(self, mode_count: int, weight_indices: Mapping[Weight, int]) -> None:
        self.columns: list[list[Symbol]] = []
        self._next_free_column = [0] * mode_count
        self._weight_indices = weight_indices

    def add_gates(self, gates: Sequence[Gate]) -> None:
        previous = None
        for group in _group_phases(gates):
            gate = group[0]
            if isinstance(gate, Detection):
                self._add_detection(gate)
            else:
                members = [member for member in group if not isinstance(member, Detection)]
                column = self._add_symbols([self._build_symbol(member) for member in members])
                if isinstance(previous, BeamSplitter) and isinstance(gate, PhaseShifter):
                    self._extend_cell(previous, gate, column)
            previous = gate

    def _extend_cell(self, splitter: BeamSplitter, phase: PhaseShifter, column: int) -> None:
        """Reserve a phase's column on both modes of its cell, which aligns a mesh's rows."""
        if phase.mode in splitter.modes:
            for mode in splitter.modes:
                self._next_free_column[mode] = max(self._next_free_column[mode], column + 1)

    def _add_detection(self, gate: Detection) -> None:
        marker = "*" if gate.record else ""
        self._add_symbols(
            [Symbol("detector", range(mode, mode + 1), f"n{mode}{marker}") for mode in gate.modes]
        )
        modes = [mode for nested in walk_gates([gate]) for mode in nested.modes]
        span = range(min(modes), max(modes) + 1)
        for caption, branch in _label_branches(gate):
            first_column = self._add_symbols([Symbol("open", span, caption)])
            self.add_gates(branch)
            last_column = self._add_symbols([Symbol("close", span)])
            for column in self.columns[first_column + 1 : last_column]:
                column.insert(0, Symbol("inside", span))

    def _add_symbols(self, symbols: Sequence[Symbol]) -> int:
        """Add symbols to one column, and return its index."""
        modes = [mode for symbol in symbols for mode in symbol.modes]
        column = max(self._next_free_column[mode] for mode in modes)
        if column == len(self.columns):
            self.columns.append([])
        self.columns[column] += symbols
        for mode in modes:
            self._next_free_column[mode] = column + 1
        return column

    def _build_symbol(self, gate: LinearGate | InputBlock | Injection) -> Symbol:
        angle_text = ""
        source = "data" if isinstance(gate, InputBlock) else "fixed"
        if isinstance(gate, AngledGate):
            angle, gain = fold_gain(gate.angle, gate.gain)
            if isinstance(angle, Weight):
                angle_text = _format_product(gain, f"w{self._weight_indices[angle]}")
                source = "trained"
            elif isinstance(angle, Feature):
                angle_text = _format_product(angle.scale, f"x{angle.index}")
                source = "data"
            else:
                angle_text = _format_number(angle)
        order = gate.order if isinstance(gate, Permutation) else ()
        return Symbol(gate.shape, gate.modes, gate.format_label(angle_text), source, order)


def _group_phases(gates: Sequence[Gate]) -> list[list[Gate]]:
    """Group consecutive phases of one kind on increasing modes, which share a column.

    Every other gate is a group of its own.
    """
    groups: list[list[Gate]] = []
    for previous, gate in zip([None, *gates], gates, strict=False):
        if (
            isinstance(previous, PhaseShifter)
            and isinstance(gate, PhaseShifter)
            and previous.mode < gate.mode
            and type(previous.angle) is type(gate.angle)
            and not _starts_next_cell(groups, gate)
        ):
            groups[-1].append(gate)
        else:
            groups.append([gate])
    return groups


def _starts_next_cell(groups: Sequence[Sequence[Gate]], phase: PhaseShifter) -> bool:
    """Return whether the last group is the final phase of a cell that `phase` lies outside."""
    if len(groups) < 2 or len(groups[-1]) > 1:
        return False
    splitter = groups[-2][0]
    if not isinstance(splitter, BeamSplitter):
        return False
    return groups[-1][0].modes[0] == splitter.mode and phase.mode not in splitter.modes


def _label_branches(gate: Detection) -> Iterator[tuple[str, tuple[Gate, ...]]]:
    """Yield captions and gates. An empty branch is omitted unless an "else" refers to it."""
    names = ",".join(f"n{mode}" for mode in gate.modes)
    keys = [",".join(map(str, counts)) for counts, _ in gate.branches]
    has_else = bool(gate.otherwise) and len(keys) > 1
    for key, (_, branch) in zip(keys, gate.branches, strict=True):
        if branch or has_else:
            yield f"if {names}={key}", branch
    if has_else:
        yield "else", gate.otherwise
    elif gate.otherwise:
        yield f"if {names}≠{keys[0]}" if keys else "always", gate.otherwise


def _format_product(factor: float, name: str) -> str:
    if abs(factor) == 1:
        return name if factor > 0 else f"-{name}"
    return f"{_format_number(factor)}·{name}"


def _format_number(value: float) -> str:
    """Format as a simple fraction of π, or else with three significant digits."""
    multiple = Fraction(value / math.pi).limit_denominator(8)
    if 0 < abs(multiple) <= 4 and math.isclose(multiple * math.pi, value, rel_tol=1e-12):
        numerator = {1: "", -1: "-"}.get(multiple.numerator, multiple.numerator)
        denominator = "" if multiple.denominator == 1 else f"/{multiple.denominator}"
        return f"{numerator}π{denominator}"
    return f"{value:z.3g}"
