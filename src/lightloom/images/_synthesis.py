"""Synthesis of real states and orthogonal matrices from uniformly controlled rotations."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import cossin, null_space

from lightloom.images._gates import (
    Float64Array,
    Hadamard,
    QubitGate,
    UniformlyControlledRy,
    check_gate_count,
)
from lightloom.images._pixels import count_index_bits


def synthesise_vector(amplitudes: Float64Array, first_qubit: int = 0) -> list[QubitGate]:
    """Prepare a real vector on the qubits from `first_qubit` on, as Möttönen et al. do."""
    gates: list[QubitGate] = []
    qubit_count = amplitudes.size.bit_length() - 1
    for target in reversed(range(first_qubit, first_qubit + qubit_count)):
        lower, upper = amplitudes.reshape(-1, 2).T
        angles = 2 * np.arctan2(upper, lower)
        gates.append(UniformlyControlledRy(target, range(first_qubit, target), angles))
        amplitudes = np.hypot(lower, upper)
    return gates[::-1]


def synthesise_colours(angles: Float64Array, shape: Sequence[int]) -> list[QubitGate]:
    """Superpose the positions of `shape`, then apply Ry(angles[c, position]) to each qubit c."""
    gates: list[QubitGate] = []
    colour_qubit_count = len(angles)
    next_qubit = colour_qubit_count
    for size, bit_count in zip(shape, count_index_bits(shape), strict=True):
        if size == 1 << bit_count:
            gates += [Hadamard(next_qubit + bit) for bit in range(bit_count)]
        else:
            is_position = np.arange(1 << bit_count) < size
            gates += synthesise_vector(is_position.astype(float), next_qubit)
        next_qubit += bit_count
    position_qubits = range(colour_qubit_count, next_qubit)
    for qubit, qubit_angles in enumerate(angles):
        gates.append(UniformlyControlledRy(qubit, position_qubits, qubit_angles))
    return gates


def synthesise_mps(sites: Sequence[Float64Array]) -> list[QubitGate]:
    """Prepare a right-canonical matrix product state without ancillas.

    Each site is one isometry. Its right bond is stored in the qubits of the following sites.
    """
    check_gate_count(sum(site[0].size ** 2 for site in sites[1:]))
    gates: list[QubitGate] = []
    first_qubit = sum(count_index_bits([site.shape[1] for site in sites]))
    # Each gate is exact only up to the signs of its inputs, which the previous site absorbs.
    signs = np.ones(1)
    for index, site in reversed(list(enumerate(sites))):
        left_bond, _, right_bond = site.shape
        left_bits, physical_bits, right_bits = count_index_bits(site.shape)
        first_qubit -= physical_bits
        padding = [(0, 0), (0, 0), (0, (1 << right_bits) - right_bond)]
        columns = np.pad(site * signs[:right_bond], padding).reshape(left_bond, -1)
        if index == 0:
            return synthesise_vector(columns[0]) + gates
        if np.array_equal(columns, np.eye(left_bond)):
            signs = np.ones(left_bond)
            continue
        # With the qubits that start at |0⟩ put first, the left bond selects the first columns.
        qubits = list(range(first_qubit, first_qubit + physical_bits + right_bits))
        qubits = qubits[left_bits:] + qubits[:left_bits]
        reordered = columns.reshape(left_bond, 1 << left_bits, -1).swapaxes(1, 2)
        columns = reordered.reshape(left_bond, -1)
        matrix = np.hstack([columns.T, null_space(columns)])
        site_gates, signs = _decompose_orthogonal(matrix[None], [], qubits, len(qubits) - left_bits)
        gates = site_gates + gates
    return gates


def _decompose_orthogonal(
    blocks: Float64Array, controls: list[int], qubits: list[int], zero_qubit_count: int
) -> tuple[list[QubitGate], Float64Array]:
    """Find rotations R and signs D such that R·D applies `blocks[i]` when `controls` hold i.

    The method is a recursive cosine-sine decomposition. The first `zero_qubit_count` qubits start
    at |0⟩ and are left out of D; `controls` must then be empty.
    """
    if not qubits:
        return [], np.sign(blocks.ravel())
    target, *others = qubits
    half = blocks.shape[-1] // 2
    inner_controls = [*controls, target]
    factors = [cossin(block, half, half, separate=True) for block in blocks]
    left, angles, right = map(np.array, zip(*factors, strict=True))
    last, signs = _decompose_orthogonal(left.reshape(-1, half, half), inner_controls, others, 0)
    signs = signs.reshape(-1, 2, half)
    signed_angles = 2 * angles * signs[:, 0] * signs[:, 1]
    middle = UniformlyControlledRy(target, controls + others, signed_angles.ravel())
    right = signs[..., None] * right
    if zero_qubit_count:
        first, signs = _decompose_orthogonal(right[:, 0], controls, others, zero_qubit_count - 1)
    else:
        right = right.reshape(-1, half, half)
        first, signs = _decompose_orthogonal(right, inner_controls, others, 0)
    return [*first, middle, *last], signs
