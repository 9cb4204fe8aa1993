"""Applying a table of gates to columns of amplitudes, and the adjoint of that.

`state[mode * width + column]` holds the columns. Gates are unitary, so the backward pass recovers
each gate's input by applying its inverse. Only dense blocks save their input, on a stack that
follows the state. `shared` holds the weights, then the matrices as (real, imaginary) pairs.
"""

from collections.abc import Sequence

import numpy as np

from lightloom.backends.cpu.simd.kernel import CpuKernel, subroutine
from lightloom.backends.cpu.simd.language import Complex, Pointer, Real, Record
from lightloom.backends.cpu.simd.records import PackedRecords, build_record_array, pack_record
from lightloom.backends.cpu.simd.vectors import (
    as_complex,
    broadcast,
    cis,
    conj,
    fma,
    multiply_by_i,
    reduce_sum,
)
from lightloom.backends.cpu.threads import KernelJob, is_cancelled
from lightloom.backends.program import (
    BLOCK,
    FEATURE,
    FIXED,
    LOAD,
    MIX,
    PHASE,
    SWAP,
    WEIGHT,
    Instruction,
    build_instruction_table,
)

_ANGLE_COST = 64  # The cost of decoding one gate and evaluating `cis`.
_MAX_UNPOLLED_SPAN = 64  # Larger dense blocks poll for cancellation after each row.


class GateRecord(Record):
    """An `Instruction`, with the cosine and the sine of its angle if that is fixed."""

    kind: int
    mode: int
    other_mode: int
    angle_source: int
    slot: int  # For a matrix, the index of its first scalar in `shared`.
    scale: float
    cos: float
    sin: float
    off_diagonal_real: float
    off_diagonal_imag: float


class GateTable(Record):
    """A sequence of gates, and the shape of the state that they act on."""

    gates: GateRecord
    gate_count: int
    mode_count: int
    width: int  # Complex vectors for each mode.
    stack_size: int


def pack_gates(
    instructions: Sequence[Instruction], mode_count: int, width: int, matrix_indices: Sequence[int]
) -> tuple[PackedRecords, int]:
    """Return a `GateTable`, and the size of its state and stack together.

    `matrix_indices` has the index in `shared` of the first scalar of each matrix.
    """
    table = build_instruction_table(instructions)
    has_matrix = np.isin(table["kind"], (BLOCK, LOAD))
    table["slot"][has_matrix] = np.array(matrix_indices, np.int64)[table["slot"][has_matrix]]
    gates = build_record_array(
        GateRecord,
        kind=table["kind"],
        mode=table["mode"],
        other_mode=table["other"],
        angle_source=table["source"],
        slot=table["slot"],
        scale=table["scale"],
        cos=np.cos(table["scale"]),
        sin=np.sin(table["scale"]),
        off_diagonal_real=table["off_diagonal_phase"].real,
        off_diagonal_imag=table["off_diagonal_phase"].imag,
    )
    stack_size = width * sum(gate.span for gate in instructions if gate.kind == BLOCK)
    gate_table = pack_record(
        GateTable,
        gates=gates,
        gate_count=len(instructions),
        mode_count=mode_count,
        width=width,
        stack_size=stack_size,
    )
    return gate_table, mode_count * width + stack_size


def estimate_gate_cost(instructions: Sequence[Instruction], width: int) -> int:
    """Estimate the duration of one call of `apply_gates`, in vector multiply-adds."""
    return sum(_ANGLE_COST + width * max(gate.multiplications, 4) for gate in instructions)


@subroutine
def _compute_phasor(gate: GateRecord, shared: Pointer[float], features: Pointer[Real]) -> Complex:
    """Return cos θ + i·sin θ for the gate's angle θ."""
    if gate.angle_source == FIXED:
        phasor: Complex = broadcast(features, gate.cos, gate.sin)
    else:
        is_feature = gate.angle_source == FEATURE
        angle = features[gate.slot] if is_feature else broadcast(features, shared[gate.slot])
        phasor = cis(angle, gate.scale)
    return phasor


@subroutine
def _multiply_matrix(
    job: KernelJob,
    matrix: Pointer[float],
    row_stride: int,
    column_stride: int,
    size: int,
    source: Pointer[Complex],
    target: Pointer[Complex],
    width: int,
) -> None:
    """Set `target` to a strided (size, size) matrix times `source`, which is (size, width)."""
    for row in range(size):
        if size > _MAX_UNPOLLED_SPAN and is_cancelled(job):
            return
        for column in range(width):
            real_sum = broadcast(target, 0.0, 0.0)
            imag_sum = real_sum
            for inner in range(size):
                entry = matrix + (row * row_stride + inner * column_stride)
                value = source[inner * width + column]
                real_sum = fma(value, entry[0], real_sum)
                imag_sum = fma(value, entry[1], imag_sum)
            target[row * width + column] = real_sum + multiply_by_i(imag_sum)


@CpuKernel
def apply_gates(
    job: KernelJob,
    table: GateTable,
    state: Pointer[Complex],
    shared: Pointer[float],
    features: Pointer[Real],
) -> None:
    """Apply the gates to `state` in order. `program` defines each kind of gate."""
    width = table.width
    state_size = table.mode_count * width
    stack = state + state_size
    for gate_index in range(table.gate_count):
        if is_cancelled(job):
            return
        gate = table.gates[gate_index]
        x_row = state + gate.mode * width
        y_row = state + gate.other_mode * width
        if gate.kind <= MIX:
            phasor = _compute_phasor(gate, shared, features)
            if gate.kind == PHASE:
                for column in range(width):
                    x_row[column] = x_row[column] * phasor
            else:
                # The gate's matrix is [[cos, upper], [lower, cos]].
                phase = broadcast(state, gate.off_diagonal_real, gate.off_diagonal_imag)
                upper = phase * phasor.imag
                lower = conj(upper) * -1.0
                for column in range(width):
                    x = x_row[column]
                    y = y_row[column]
                    x_row[column] = fma(upper, y, x * phasor.real)
                    y_row[column] = fma(lower, x, y * phasor.real)
        elif gate.kind == SWAP:
            for column in range(width):
                x_row[column], y_row[column] = y_row[column], x_row[column]
        elif gate.kind == BLOCK:
            span = gate.other_mode - gate.mode + 1
            for index in range(span * width):
                stack[index] = x_row[index]
            _multiply_matrix(job, shared + gate.slot, 2 * span, 2, span, stack, x_row, width)
            stack += span * width
        elif gate.kind == LOAD:
            matrix = shared + gate.slot
            for index in range(state_size):
                state[index] = broadcast(state, matrix[2 * index], matrix[2 * index + 1])
        else:  # The features are the columns.
            for index in range(state_size):
                state[index] = as_complex(features)[index]


@CpuKernel
def backpropagate_gates(
    job: KernelJob,
    table: GateTable,
    state: Pointer[Complex],
    shared: Pointer[float],
    features: Pointer[Real],
    cotangent: Pointer[Complex],
    shared_gradient: Pointer[float],
    feature_gradient: Pointer[Real],
) -> None:
    """Take `state` and `cotangent` back through the gates, and accumulate both gradients.

    The derivative by a gate's angle is Re(cotangentᵀ·G·state) for the gate's generator G.
    """
    width = table.width
    state_size = table.mode_count * width
    stack = state + (state_size + table.stack_size)
    for gate_index in range(table.gate_count - 1, -1, -1):
        if is_cancelled(job):
            return
        gate = table.gates[gate_index]
        x_row = state + gate.mode * width
        y_row = state + gate.other_mode * width
        dx_row = cotangent + gate.mode * width
        dy_row = cotangent + gate.other_mode * width
        if gate.kind <= MIX:
            phasor = _compute_phasor(gate, shared, features)
            overlap = broadcast(state, 0.0, 0.0)
            if gate.kind == PHASE:
                for column in range(width):
                    x = x_row[column]
                    dx = dx_row[column]
                    overlap = fma(dx, x, overlap)
                    x_row[column] = x * conj(phasor)
                    dx_row[column] = dx * phasor
                derivative = multiply_by_i(overlap).real
            else:
                phase = broadcast(state, gate.off_diagonal_real, gate.off_diagonal_imag)
                upper = phase * phasor.imag
                lower = conj(upper) * -1.0
                for column in range(width):
                    x = x_row[column]
                    y = y_row[column]
                    dx = dx_row[column]
                    dy = dy_row[column]
                    overlap += dx * y - conj(dy * x)
                    x_row[column] = fma(conj(lower), y, x * phasor.real)
                    y_row[column] = fma(conj(upper), x, y * phasor.real)
                    dx_row[column] = fma(lower, dy, dx * phasor.real)
                    dy_row[column] = fma(upper, dx, dy * phasor.real)
                derivative = (overlap * phase).real
            if gate.angle_source == WEIGHT:
                shared_gradient[gate.slot] += reduce_sum(derivative * gate.scale)
            elif gate.angle_source == FEATURE:
                feature_gradient[gate.slot] += derivative * gate.scale
        elif gate.kind == SWAP:
            for column in range(width):
                x_row[column], y_row[column] = y_row[column], x_row[column]
                dx_row[column], dy_row[column] = dy_row[column], dx_row[column]
        elif gate.kind == BLOCK:
            span = gate.other_mode - gate.mode + 1
            stack += -span * width
            # Restore the block's input, and reuse its stack entry for the output's cotangent.
            for index in range(span * width):
                x_row[index] = stack[index]
                stack[index] = dx_row[index]
            _multiply_matrix(job, shared + gate.slot, 2, 2 * span, span, stack, dx_row, width)
            for row in range(span):
                if span > _MAX_UNPOLLED_SPAN and is_cancelled(job):
                    return
                for inner in range(span):
                    overlap = broadcast(state, 0.0, 0.0)
                    for column in range(width):
                        overlap += stack[row * width + column] * x_row[inner * width + column]
                    entry = shared_gradient + (gate.slot + 2 * (row * span + inner))
                    entry[0] += reduce_sum(overlap.real)
                    entry[1] += reduce_sum(overlap.imag)
        elif gate.kind == LOAD:
            for index in range(state_size):
                shared_gradient[gate.slot + 2 * index] += reduce_sum(cotangent[index].real)
                shared_gradient[gate.slot + 2 * index + 1] += reduce_sum(cotangent[index].imag)
        else:
            for index in range(state_size):
                as_complex(feature_gradient)[index] = conj(cotangent[index])
