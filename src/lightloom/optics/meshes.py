"""Rectangular and triangular meshes of two-mode cells."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from lightloom import _checks
from lightloom.optics.angles import Angle, Feature, Weight
from lightloom.optics.gates import BeamSplitter, Gate, PhaseShifter, check_modes

MAX_MESH_GATES = 5_000_000
MZI = ("50:50", "ps", "50:50", "ps")
SHAPES = ("rectangular", "triangular")

_SPLITTER_CONVENTIONS = {"bs": "rx", "ry": "ry", "h": "h"}
_PHASE_OFFSETS = {"ps": 0, "ps2": 1}
_CELL_PARTS = ("50:50", *_SPLITTER_CONVENTIONS, *_PHASE_OFFSETS)


def build_mesh(
    mode_count: int, shape: Any, depth: Any, cell: Any, modes: Any, angles: Iterator[Angle]
) -> list[Gate]:
    """Validate the arguments of `Circuit.mesh` and build its gates, which consume `angles`."""
    _checks.check_choice("shape", shape, SHAPES)
    if isinstance(cell, str) or not isinstance(cell, Sequence) or not cell:
        raise TypeError(f"cell must be a sequence of parts such as {MZI}, got {cell!r}")
    for part in cell:
        _checks.check_choice("each part of cell", part, _CELL_PARTS)
    mesh_modes = check_modes(mode_count, modes)
    width = len(mesh_modes)
    if not width or mesh_modes != tuple(range(mesh_modes[0], mesh_modes[0] + width)):
        raise ValueError(f"modes must be consecutive, got {list(mesh_modes)}")
    if depth is not None:
        depth = _checks.check_integer("depth", depth)
    gate_count = (width if depth is None else depth) * width // 2 * len(cell)
    if gate_count > MAX_MESH_GATES:
        raise ValueError(
            f"depth and modes give about {gate_count:,} gates; a mesh may have {MAX_MESH_GATES:,}"
        )
    return [
        _build_cell_part(part, mesh_modes[offset], angles)
        for offset in get_cell_offsets(shape, width, depth)
        for part in cell
    ]


def get_cell_offsets(shape: str, width: int, depth: int | None = None) -> list[int]:
    """Return the first mode of each cell, in order, for a mesh of `width` modes."""
    if shape == "rectangular":
        rows = range(width if depth is None else depth)
        return [mode for row in rows for mode in range(row % 2, width - 1, 2)]
    if depth is not None and depth >= width:
        raise ValueError(
            f"depth must be at most {width - 1} in a triangular mesh of {width} modes, got {depth}"
        )
    diagonals = range(width - 1 if depth is None else depth)
    return [mode for diagonal in diagonals for mode in range(diagonal, -1, -1)]


def generate_weights() -> Iterator[Weight]:
    while True:
        yield Weight()


def generate_features(first_index: int, scale: float) -> Iterator[Feature]:
    return (Feature(index, scale) for index in itertools.count(first_index))


@cache
def get_balanced_splitter(mode: int) -> BeamSplitter:
    """Return the shared 50:50 splitter on `mode`. Half of a default mesh's gates are these."""
    return BeamSplitter(mode, math.pi / 2, "rx")


def _build_cell_part(part: str, mode: int, angles: Iterator[Angle]) -> Gate:
    if part == "50:50":
        return get_balanced_splitter(mode)
    if part in _PHASE_OFFSETS:
        return PhaseShifter(mode + _PHASE_OFFSETS[part], next(angles))
    return BeamSplitter(mode, next(angles), _SPLITTER_CONVENTIONS[part])
