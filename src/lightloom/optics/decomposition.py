"""Decomposition of a unitary into a mesh of Mach-Zehnder interferometers.

Both schemes null the off-diagonal entries with Givens rotations of neighbouring modes, which leaves
a diagonal of phases. A pass from the output to the input then converts each rotation to a cell, and
commutes the residual phases to the input.
"""

import cmath
import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightloom import _checks
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import Gate, PhaseShifter
from lightloom.optics.meshes import (
    MAX_MESH_GATES,
    MZI,
    SHAPES,
    get_balanced_splitter,
    get_cell_offsets,
)
from lightloom.optics.unitaries import to_unitary_array

type _Matrix = NDArray[np.complex128]
# Pairs of a first mode and a 2×2 unitary, in the order that they were factored out.
type _Rotations = list[tuple[int, _Matrix]]

_MAX_MODES = math.isqrt(2 * MAX_MESH_GATES // len(MZI))


def decompose(U: Any, shape: str = "rectangular") -> Circuit:
    """Decompose a unitary into 50:50 beam splitters and fixed phases, global phase included.

    Args:
        U: A unitary, indexed [output, input], as a nested list, an array or a tensor.
        shape: "rectangular" (Clements et al.) or "triangular" (Reck et al.).

    Returns:
        A circuit of one phase on each mode, followed by the gates of `Circuit.mesh(shape)` in
        their order. Phases lie in [0, 2π).

    Raises:
        ValueError: If an entry of U†U is more than 1e-5 from the identity's, or `U` requires a
            gradient.

    Shape:
        `U` is (m, m), with m at most 1,581.

    Example:
        >>> fourier = torch.fft.fft(torch.eye(3, dtype=torch.float64), norm="ortho")
        >>> torch.allclose(ll.decompose(fourier).unitary(), fourier)
        True

    References:
        Clements et al., "Optimal design for universal multiport interferometers", Optica 3, 1460
        (2016). Reck et al., "Experimental realization of any discrete unitary operator", Physical
        Review Letters 73, 58 (1994).
    """
    _checks.check_choice("shape", shape, SHAPES)
    residual = to_unitary_array("U", U, _MAX_MODES).copy()
    mode_count = len(residual)
    eliminate = _eliminate_clements if shape == "rectangular" else _eliminate_reck
    input_rotations, output_rotations = eliminate(residual)
    phase_factors = np.exp(1j * np.angle(residual.diagonal()))

    rotations_by_mode: dict[int, list[_Matrix]] = defaultdict(list)
    for mode, rotation in input_rotations:
        rotations_by_mode[mode].append(rotation)
    for mode, rotation in reversed(output_rotations):
        # Conjugating by the diagonal moves it to the output side of this rotation.
        pair = phase_factors[mode : mode + 2]
        rotations_by_mode[mode].append(pair.conj()[:, None] * rotation * pair)

    reversed_gates: list[Gate] = []
    for mode in reversed(get_cell_offsets(shape, mode_count)):
        cell_matrix = phase_factors[mode : mode + 2, None] * rotations_by_mode[mode].pop()
        inner, outer, input_factors = _solve_cell(cell_matrix)
        phase_factors[mode : mode + 2] = input_factors
        splitter = get_balanced_splitter(mode)
        reversed_gates += [PhaseShifter(mode, outer), splitter, PhaseShifter(mode, inner), splitter]
    input_phases = [
        PhaseShifter(mode, _compute_phase(factor)) for mode, factor in enumerate(phase_factors)
    ]
    return Circuit.from_gates(mode_count, [*input_phases, *reversed(reversed_gates)])


def _eliminate_clements(matrix: _Matrix) -> tuple[_Rotations, _Rotations]:
    """Null the lower triangle in place by diagonals, alternating between the two sides."""
    size = len(matrix)
    input_rotations = []
    output_rotations = []
    for diagonal in range(size - 1):
        for step in range(diagonal + 1):
            if diagonal % 2:
                mode = size - 2 - diagonal + step
                output_rotations.append((mode, _null_entry(matrix[mode : mode + 2], 1, step)))
            else:
                mode = diagonal - step
                rotation = _null_entry(matrix.T[mode : mode + 2], 0, size - 1 - step)
                input_rotations.append((mode, rotation.T))
    return input_rotations, output_rotations


def _eliminate_reck(matrix: _Matrix) -> tuple[_Rotations, _Rotations]:
    """Null the upper triangle in place by columns, from the output side only."""
    output_rotations = [
        (row, _null_entry(matrix[row : row + 2], 0, column))
        for column in reversed(range(len(matrix)))
        for row in range(column)
    ]
    return [], output_rotations


def _null_entry(rows: _Matrix, row: int, column: int) -> _Matrix:
    """Rotate two rows in place so that `rows[row, column]` is 0. Return the inverse rotation."""
    target = complex(rows[row, column])
    pivot = complex(rows[1 - row, column])
    # Angles instead of ratios keep the rotation unitary where both entries are zero or subnormal.
    angle = math.atan2(abs(target), abs(pivot))
    cosine = math.cos(angle)
    sine = cmath.rect(math.sin(angle), _compute_phase(target) - _compute_phase(pivot))
    upper_right = -sine.conjugate() if row else sine
    rotation = np.array([[cosine, upper_right], [-upper_right.conjugate(), cosine]])
    rows[:] = rotation.conj().T @ rows
    return rotation


def _solve_cell(matrix: _Matrix) -> tuple[float, float, tuple[complex, complex]]:
    """Return the inner angle, outer angle and two input phase factors that give a 2×2 `matrix`.

    With s = sin(inner / 2) and c = cos(inner / 2), the matrix of a cell is
    diag(exp(i·outer), 1) · i·exp(i·inner / 2) · [[s, c], [c, −s]].
    """
    (a, b), (c, d) = matrix.tolist()
    half_inner = math.atan2(abs(a), abs(c))
    outer = _compute_phase(a * c.conjugate() - b * d.conjugate())
    sine = math.sin(half_inner)
    cosine = math.cos(half_inner)
    inverse_outer = cmath.rect(1, -outer)
    inverse_common = -1j * cmath.rect(1, -half_inner)
    first = inverse_common * (sine * inverse_outer * a + cosine * c)
    second = inverse_common * (cosine * inverse_outer * b - sine * d)
    return 2 * half_inner, outer, (first / abs(first), second / abs(second))


def _compute_phase(value: complex) -> float:
    """Return the argument of `value` in [0, 2π)."""
    # The first remainder rounds a tiny negative angle up to 2π itself.
    return math.atan2(value.imag, value.real) % math.tau % math.tau
